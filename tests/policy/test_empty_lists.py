"""A written `[]` or `{}` allows nothing, and `policy check` warns of rules that do nothing."""

import json
from pathlib import Path

import pytest

from cavetrio.policy import load_policy
from cavetrio.policy.explaining.ceiling import widenings
from tests.support import cli_here

WIDE = """\
sources: {preload: [json]}
filesystem: {read: [a], write: [b], workspaces: [c], read_only: [b/kept], deny: [a/secret]}
network: {allow: [a.org, b.org]}
credentials: {KEY: {host: a.org}}
env: {A: b}
subprocesses: [sh, cat]
syscalls: {allow: [personality], deny: [mkdir]}
"""
EMPTIED = [
    ("sources: {preload: []}", {"preload"}),
    ("filesystem: {read: []}", {"read"}),
    ("filesystem: {write: []}", {"write"}),
    ("filesystem: {workspaces: []}", {"workspaces"}),
    ("filesystem: {}", {"read", "write", "workspaces"}),
    ("network: {allow: []}", {"network"}),
    ("network: {}", {"network"}),
    ("credentials: {}", {"credentials"}),
    ("env: {}", {"env"}),
    ("subprocesses: []", {"subprocesses"}),
    ("syscalls: {allow: []}", {"allow_syscalls"}),
    ("syscalls: {}", {"allow_syscalls"}),
    ("filesystem: {deny: [], read_only: []}", set()),
    ("syscalls: {deny: []}", set()),
    ("filesystem: {write: }", set()),
    ("limits: {}", set()),
]
PLACES = {
    "tools.t": "tools: {{t: {{{}}}}}",
    "commands": "commands: {{{}}}",
    "sessions": "sessions: {{{}}}",
    "": "{}",
}
FIELDS = "preload read write workspaces read_only deny network credentials env subprocesses"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a/inner", "b", "c", "d"):
        Path(name).mkdir(parents=True)
    Path("wide.yaml").write_text(WIDE)


def over_wide(text):
    Path("p.yaml").write_text(f"extends: wide.yaml\n{text}\n")
    return load_policy("p.yaml")


@pytest.mark.parametrize("section", PLACES)
@pytest.mark.parametrize(("written", "emptied"), EMPTIED)
def test_empty_drops_its_own_grants_and_nothing_else(section, written, emptied):
    policy, wide = over_wide(PLACES[section].format(written)), load_policy("wide.yaml")
    for field in [*FIELDS.split(), "allow_syscalls", "deny_syscalls"]:
        expected = () if field in emptied else getattr(wide.base, field)
        assert getattr(policy.sections()[section], field) == expected, field
    assert not section or policy.base == wide.base
    assert load_policy(policy.to_mapping()) == policy
    assert not widenings(policy, wide)
    assert bool(widenings(wide, policy)) == bool(emptied - {"env"})  # a ceiling does not bound `env`


def test_empty_drops_a_presets_grants_and_a_later_file_adds_to_what_is_left():
    assert load_policy({"extends": "coding", "filesystem": {"workspaces": []}}).base.workspaces == ()
    over_wide("tools: {t: {env: {}, filesystem: {write: []}}}")
    later = load_policy(
        {"extends": "p.yaml", "tools": {"t": {"env": {"B": "c"}, "filesystem": {"write": ["/x"]}}}}
    )
    assert (later.tools["t"].env, [rule.value for rule in later.tools["t"].write]) == ((("B", "c"),), ["/x"])
    assert load_policy(later.to_mapping()) == later


def test_explain_and_diff_see_it():
    over_wide("tools: {t: {filesystem: {write: []}}}")
    assert cli_here("policy", "explain", "write", "b/new", "p.yaml").exit_code == 0
    assert cli_here("policy", "explain", "write", "b/new", "p.yaml", "--tool", "t").exit_code == 1
    assert "tools.t.filesystem.write grants" in cli_here("policy", "diff", "p.yaml", "wide.yaml").stdout


@pytest.mark.parametrize(
    ("idle", "said", "twin"),
    [
        ("filesystem: {read: [a/inner]}", "narrows nothing", "filesystem: {read: [d]}"),
        ("filesystem: {read: [b]}", "stays writable", "filesystem: {read: [b], write: []}"),
        ("filesystem: {write: [b/x]}", "narrows nothing", "filesystem: {write: [b/.git/hooks]}"),
        ("filesystem: {workspaces: [c]}", "narrows nothing", "filesystem: {workspaces: [b]}"),
        ("network: {allow: [a.org]}", "narrows nothing", "network: {allow: {only: [a.org]}}"),
        (
            "network: {allow: [c.org, {host: a.org, methods: [GET]}]}",
            "narrows nothing",
            "network: {allow: [a.org, {host: c.org, methods: [GET]}]}",
        ),
        ("subprocesses: [sh]", "narrows nothing", "subprocesses: [ls]"),
        ("filesystem: {read: []}", "readable", "filesystem: {read: [], write: []}"),
        ("filesystem: {write: }", "keeps all", "filesystem: {write: []}"),
        ("filesystem: {deny: []}", "lifts none", "filesystem: {deny: [d]}"),
        (
            "syscalls: {allow: [read, sched_setattr]}",
            "default allowlist",
            "syscalls: {allow: [sched_setattr]}",
        ),
        ("credentials: {B: {host: c.org}}", "never sent", "credentials: {B: {host: b.org}}"),
    ],
)
@pytest.mark.parametrize("section", PLACES)
def test_check_warns_of_a_rule_that_does_nothing(section, idle, said, twin):
    over_wide(PLACES[section].format(idle))
    result = cli_here("policy", "check", "p.yaml")
    assert result.exit_code == 0
    assert result.stdout.startswith("p.yaml:2:") and said in result.stdout
    assert result.stdout.endswith("p.yaml: no problems, 1 warning\n")
    over_wide(PLACES[section].format(twin))
    assert json.loads(cli_here("policy", "check", "p.yaml", "--json").stdout)["warnings"] == []
