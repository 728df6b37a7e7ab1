"""A hint that is a rule loads, allows the thing, and makes nothing writable that the host runs."""

import os
import random
import site
import sys
import sysconfig

import pytest
from ruamel.yaml import YAML

import cavetrio
from cavetrio import PolicyError
from cavetrio.linux.pathnames import is_beneath
from cavetrio.policy.explaining import hints
from cavetrio.policy.explaining.access import explain_connect, explain_exec, explain_path, explain_workspace
from cavetrio.policy.syscalls.checks import explain_syscall
from cavetrio.supervisor.setup import Options, prepare
from tests.support import cli_here, write_files

FILES = ["app/tools.py", "app/pkg/__init__.py", "app/out/a", "home/.bashrc", "home/notes/a", "kit/bin/run"]
FILES += ["data/a", "data/in/b", "data/in/run", "data/k.pem", "data/é #: x", "data/a\\b/c", "data/${x}/c"]
MISSING = ["data/new", "data/deep/er", "data/[ab]/new", "data/a/under", "app/new", "home/.local/bin/x"]
ELSEWHERE = ["/", "/proc/1/environ", "/sys/kernel/x", "/dev/nothing", "/etc/x", "/usr/local/bin/x", "/x"]
HOSTS = [("a.org", 443), ("b.org", 80), ("0.0.0.0", 80), ("::1", 8080)]
CALLS = ["personality", "sched_setattr", "mkdir", "bpf", "vfork"]


@pytest.fixture(autouse=True)
def top(tmp_path, monkeypatch):
    write_files(tmp_path, dict.fromkeys(FILES, ""))
    for name in ("kit/bin/run", "data/in/run"):
        (tmp_path / name).chmod(0o755)
    (tmp_path / "data/link").symlink_to("../kit/bin")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", f"{tmp_path}/home")
    monkeypatch.setenv("PATH", f"{tmp_path}/kit/bin:{os.environ['PATH']}")
    return tmp_path


def plan_for(section, policy, ceiling=None):
    setup = prepare(Options("app/tools.py", policy, ceiling=ceiling))
    if section in ("commands", "sessions"):
        return setup.plans[section, setup.policy.sections()[section]]
    return setup.plans["tools", setup.policy.for_tool(section)].for_tool(section)


def merged(policy, more):
    """As someone would edit the file."""
    if isinstance(policy, dict) and isinstance(more, dict) and "only" not in more:
        return policy | {key: merged(policy.get(key), value) for key, value in more.items()}
    if isinstance(policy, dict) and isinstance(more, list):
        return {"only": policy["only"] + more}
    return policy + more if isinstance(policy, list) and isinstance(more, list) else more


def draw_rules(chance):
    def some(*choices):
        listed = chance.sample(choices, chance.randint(0, 2))
        return chance.choice([listed, listed, {"only": listed}])

    options = [
        {"filesystem": {"read": some("data", "data/in", "home")}},
        {"filesystem": {"write": some("data", "data/in", "app/out")}},
        {"filesystem": {"workspaces": some("data", "app/out")}},
        {"filesystem": {chance.choice(["deny", "read_only"]): [chance.choice(["**/*.pem", "data/in"])]}},
        {"network": chance.choice([False, {"allow": some("a.org", "c.org")}])},
        {"subprocesses": chance.choice([True, False, some("cat", "ls")])},
        {"side_effects": chance.random() < 0.5},
        {"syscalls": {"allow": some("personality", "sched_setattr")}},
        {"syscalls": {"deny": [chance.choice(["personality", "mkdir"])]}},
    ]
    rules = {}
    for option in chance.sample(options, chance.randint(0, 4)):
        rules = merged(rules, option)
    return rules


def draw_policy(chance):
    return draw_rules(chance) | {"commands": draw_rules(chance), "tools": {"named": draw_rules(chance)}}


def ask(plan, kind, target):
    if kind == "syscall":
        return explain_syscall(plan.rules, target)[0], hints.syscall_hint(plan, target)
    if kind in ("read", "write", "remove"):
        verdict = explain_path(plan, "read" if kind == "read" else "write", target, by_name=kind == "remove")
    elif kind == "connect":
        verdict = explain_connect(plan, *target)
    else:
        verdict = (explain_exec if kind == "exec" else explain_workspace)(plan, target)
    return verdict.allowed, verdict.hint


@pytest.mark.parametrize("seed", range(40))
def test_a_hint_that_is_a_rule_loads_and_allows_the_thing(seed, top):
    chance = random.Random(seed)
    policy, ceiling = draw_policy(chance), None
    if seed % 2:
        ceiling = merged(policy, draw_policy(chance))
        try:
            plan_for("named", policy, ceiling)
        except PolicyError:
            ceiling = policy
    paths = [f"{top}/{name}" for name in (*FILES, *MISSING, "data/link/run")] + ELSEWHERE
    probes = [(kind, path) for kind in ("read", "write", "remove") for path in chance.sample(paths, 8)]
    probes += [("workspace", f"{top}/{name}") for name in ("data/in", "app", "gone", "home/notes")]
    probes += [("exec", each) for each in ("cat", "env", f"{top}/data/in/run")]
    probes += [*(("connect", each) for each in HOSTS), *(("syscall", each) for each in CALLS)]
    section = chance.choice(["named", "named", "other", "commands", "sessions"])
    plan, followed = plan_for(section, policy, ceiling), 0
    run_by_host = [f"{top}/{name}" for name in ("app/tools.py", "app/pkg", "home/.bashrc", "kit/bin/run")]
    for probe in probes:
        allowed, hint = ask(plan, *probe)
        assert allowed or hint, probe
        if allowed or not hints.is_rule(hint):
            continue
        wider = plan_for(section, merged(policy, YAML(typ="safe").load(hint)), ceiling)
        now_allowed, next_hint = ask(wider, *probe)
        # A program's folder may need a grant of its own, which the next hint gives.
        assert now_allowed or (probe[0] == "exec" and "read:" in next_hint), (probe, hint, next_hint)
        for rule in set(wider.rules.write) - set(plan.rules.write):
            assert is_beneath(os.path.realpath(probe[1]), rule.value), (probe, hint)
            assert not any(is_beneath(path, rule.value) for path in run_by_host), (probe, hint)
        followed += 1
    assert followed or ceiling


@pytest.mark.parametrize(
    ("path", "instead"),
    [
        (f"{sysconfig.get_path('purelib')}/new/__init__.py", "--target"),
        (f"{site.getusersitepackages()}/new.pth", "--target"),
        (f"{sysconfig.get_path('stdlib')}/os.py", "--target"),
        (sys.executable, "--target"),
        (cavetrio.__file__, "--target"),
        ("other/lib/python3.9/site-packages/new.pth", "--target"),
        ("kit/lib/node_modules/new", "npm install --prefix"),
        ("home/.cargo/bin/new", "cargo install --root"),
        ("kit/bin/new", "PREFIX="),
        ("data/link/run", "PREFIX="),
        ("/etc/profile.d/new.sh", "PREFIX="),
        ("/usr/local/share/new", "PREFIX="),
        ("home/.bashrc", "$HOME"),
        ("home/new", "$HOME"),
        ("app/tools.py", "only output"),
        ("app/json.py", "only output"),
        ("app/pkg/new", "only output"),
        ("new", "only output"),
        ("data/.git/hooks/new", "on the host"),
    ],
)
def test_no_rule_is_proposed_for_what_the_host_runs(path, instead):
    said = cli_here("policy", "explain", "write", path, "--entry", "app/tools.py").stdout
    assert "hint: no rule is safe" in said and instead in said


@pytest.mark.parametrize("folder", ["app/out", "home/notes", "data"])
def test_a_rule_is_proposed_for_a_folder_of_data(folder, top):
    said = cli_here("policy", "explain", "write", f"{folder}/new", "--entry", "app/tools.py").stdout
    assert said.endswith(f'hint: filesystem: {{write: ["{top}/{folder}"]}}\n')


def test_a_rule_goes_where_the_ceiling_allows_it():
    ceiling = {"tools": {"fetch": {"network": {"allow": ["a.org"]}}}}
    hint = explain_connect(plan_for("fetch", {}, ceiling), "a.org", 443).hint
    assert hint == 'tools: {fetch: {network: {allow: ["a.org"]}}}'
    assert "ceiling does not allow it" in explain_connect(plan_for("other", {}, ceiling), "a.org", 443).hint


def test_a_rule_for_an_emptied_list_brings_nothing_else_back(top):
    policy = {"filesystem": {"write": ["app/out"]}, "tools": {"reader": {"filesystem": {"write": []}}}}
    hint = explain_path(plan_for("reader", policy), "write", "data/new").hint
    assert hint == f'tools: {{reader: {{filesystem: {{write: {{only: ["{top}/data"]}}}}}}}}'


def test_the_proxys_hints_are_fitted_to_the_policy():
    entry = {"host": "a.org", "private": True, "methods": ["GET"]}
    plan = plan_for("any", {"network": {"allow": [entry]}})
    hint = 'network: {allow: [{host: "a.org", port: 443, methods: ["PUT"], paths: ["/a"]}]}'
    assert hints.network_hint(plan, hint) == hint.replace("]}]", "], private: true}]")
    assert hints.network_hint(plan, hint.replace("/a", "/a//b")).startswith("no rule can name it")
    assert hints.network_hint(plan, "close some connections") == "close some connections"
