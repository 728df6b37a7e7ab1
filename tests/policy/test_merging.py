import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cavetrio.errors import PolicyError
from cavetrio.policy import PRESETS, Policy, load_policy
from cavetrio.policy.language.model import Condition, Credential, Destination, Limits, Origin, Rules
from cavetrio.policy.language.schema import json_schema


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


def listed(rules):
    return [rule.value for rule in rules]


def refusal(source, **options):
    with pytest.raises(PolicyError) as caught:
        load_policy(source, **options)
    return caught.value


def test_the_default_grants_nothing_but_subprocesses_for_commands():
    policy = load_policy(None)
    assert policy.base == policy.sessions == policy.for_tool("any") == Rules()
    assert policy.commands == Rules(subprocesses=True)
    assert policy == load_policy("strict") == load_policy({}) == Policy.load()
    assert load_policy(policy) is policy


def test_a_preset_follows_the_current_folder_though_it_is_cached(tmp_path, monkeypatch):
    assert listed(load_policy("coding").base.workspaces) == [str(tmp_path)]
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir("inner")
    assert listed(load_policy("coding").base.workspaces) == [str(tmp_path / "inner")]


def test_a_presets_name_is_a_file_only_as_a_path():
    write("data", "env: {FROM: file}")
    assert load_policy("data").base.limits.memory == 4 << 30
    assert load_policy("./data").base.env == load_policy(Path("data")).base.env == (("FROM", "file"),)


def test_paths_start_at_the_file_that_names_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/[me]")
    write("shared/base.yaml", "filesystem: {read: [a/, ~, ~/b], deny: ['*.key', '**/*.pem', ~/c]}")
    write("[app]/p.yaml", "extends: ../shared/base.yaml\nfilesystem: {write: [./x/../out], deny: ['*.db']}")
    policy = load_policy("[app]/p.yaml")
    assert listed(policy.base.read) == [f"{tmp_path}/shared/a", "/home/[me]", "/home/[me]/b"]
    assert listed(policy.base.write) == [f"{tmp_path}/[app]/out"]
    denied = [f"{tmp_path}/shared/*.key", "/**/*.pem", "/home/[[]me]/c", f"{tmp_path}/[[]app]/*.db"]
    assert listed(policy.base.deny) == denied
    assert policy.base.write[0].origin == Origin("[app]/p.yaml", 2, 22)
    assert policy.files[1:] == (f"{tmp_path}/[app]/p.yaml", f"{tmp_path}/shared/base.yaml")
    assert os.listdir("[app]") == ["p.yaml"]


def test_maps_merge_scalars_replace_and_lists_add_up():
    write(
        "base.yaml", "filesystem: {read: [/a], write: [/w]}\nenv: {A: 1, B: 1}\nlimits: {cpu: 1s, disk: 1MB}"
    )
    changes = {"filesystem": {"read": ["/b", "/a"], "write": {"only": ["/x"]}}, "env": {"B": 2}}
    rules = load_policy({"extends": "base.yaml", "limits": {"cpu": "2s"}, **changes}).base
    assert (listed(rules.read), listed(rules.write)) == (["/a", "/b"], ["/x"])
    assert rules.env == (("A", "1"), ("B", "2"))
    assert rules.limits == Limits(cpu=2, disk=10**6)
    assert rules.origins["limits.disk"] == Origin("base.yaml", 3, 25)


def test_sections_start_from_the_whole_top_level():
    write("base.yaml", "tools: {fetch: {network: {allow: [b.example.com]}}, local: {network: false}}")
    policy = load_policy(write("p.yaml", "extends: base.yaml\nnetwork: {allow: [a.example.com]}"))
    assert policy.for_tool("fetch").network == (Destination("a.example.com"), Destination("b.example.com"))
    assert policy.for_tool("local").network == ()
    assert policy.for_tool("other").network == policy.sessions.network == (Destination("a.example.com"),)
    assert policy.tool_origins["fetch"] == Origin("base.yaml", 1, 9)


@pytest.mark.parametrize(
    ("written", "for_tools", "for_commands"),
    [
        ({}, False, True),
        ({"subprocesses": False}, False, False),
        ({"subprocesses": ["git"]}, ["git"], ["git"]),
        ({"subprocesses": []}, [], []),
        ({"commands": {"subprocesses": ["sh"]}}, False, ["sh"]),
        ({"subprocesses": ["git"], "commands": {"subprocesses": ["sh"]}}, ["git"], ["git", "sh"]),
        ({"subprocesses": False, "commands": {"subprocesses": True}}, False, True),
        ({"extends": "coding", "subprocesses": ["git"]}, ["git"], ["git"]),
    ],
)
def test_a_top_level_subprocesses_holds_for_commands_too(written, for_tools, for_commands):
    policy = load_policy(written)
    found = (policy.base.subprocesses, policy.commands.subprocesses)
    assert [each if isinstance(each, bool) else listed(each) for each in found] == [for_tools, for_commands]


def test_credentials_merge_and_can_be_withdrawn():
    key = {"host": "a.example.com", "header": "X-Key"}
    changes = {"moved": {"host": "b.example.com"}, "held": {"expose": True}, "none": False}
    tools = {name: {"credentials": {"KEY": change}} for name, change in changes.items()}
    policy = load_policy({"credentials": {"KEY": key}, "tools": tools})
    assert policy.tools["moved"].credentials == (Credential("KEY", "b.example.com", "X-Key"),)
    assert policy.tools["held"].credentials == (Credential("KEY", expose=True),)
    assert policy.tools["none"].credentials == ()


def test_system_call_conditions():
    text = (
        "syscalls: {deny: [{name: fchmod, args: {1: '& 0o7 == 2', 0: '<= 5'}}, {name: kill, args: {0: -1}}]}"
    )
    fchmod, kill = load_policy(write("p.yaml", text)).base.deny_syscalls
    assert fchmod.conditions == (Condition(0, "<=", 5), Condition(1, "==", 2, 7))
    assert kill.conditions == (Condition(0, "==", -1),)


def test_a_file_reached_twice_does_not_undo_what_came_between():
    write("base.yaml", "limits: {timeout: 1m}")
    write("a.yaml", "extends: base.yaml\nlimits: {timeout: 1s}")
    write("b.yaml", "extends: base.yaml")
    assert load_policy({"extends": ["a.yaml", "b.yaml"]}).base.limits.timeout == 1
    assert "list it first" in refusal({"extends": ["a.yaml", "base.yaml"]}).hint


def test_a_cycle_is_named():
    write("b.yaml", "\nextends: link.yaml")
    os.symlink(write("a.yaml", "extends: b.yaml"), "link.yaml")
    assert "b.yaml:2:10: `extends` goes in a circle: a.yaml -> b.yaml -> a.yaml" in refusal("a.yaml").message


def test_a_chain_of_files_is_bounded():
    write("0.yaml", "env: {A: b}")
    for index in range(1, 80):
        write(f"{index}.yaml", f"extends: [{index - 1}.yaml]")
    assert load_policy("50.yaml").base.env == (("A", "b"),)
    assert "more than 64 files" in refusal("79.yaml").message


@pytest.mark.parametrize("link", ["../../outside.yaml", "link.yaml"])
def test_extends_stays_in_the_project(tmp_path, link):
    write("outside.yaml", "env: {A: b}")
    write("project/tools/p.yaml", f"extends: {link}")
    os.mkdir("project/.git")
    os.symlink(tmp_path / "outside.yaml", "project/tools/link.yaml")
    assert refusal("project/tools/p.yaml", root="project").code == "cave_sandbox_profile_escapes_root"
    assert load_policy("project/tools/p.yaml", root=tmp_path).base.env == (("A", "b"),)


def test_a_shared_base_above_the_root_needs_a_project_around_both():
    write("project/base.yaml", "env: {A: b}")
    policy = write("project/tools/p.yaml", "extends: ../base.yaml")
    assert refusal(policy, root="project/tools").code == "cave_sandbox_profile_escapes_root"
    os.mkdir("project/.git")
    assert load_policy(policy, root="project/tools").base.env == (("A", "b"),)


def test_a_policy_that_is_not_there():
    os.mkfifo("pipe")
    for source in ("none.yaml", "", ".", "pipe", "env:\n  A: b", {"extends": "none.yaml"}):
        assert refusal(source).code == "cave_sandbox_profile_missing"
    assert "`coding`" in refusal("codng").hint


def test_loading_needs_nothing_of_linux_or_the_supervisor():
    code = "import sys, cavetrio.policy as p; p.load_policy('data'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "ruamel.yaml" in modules.split()
    assert not {"trio", "pyseccomp", "fcntl", "resource", "cavetrio.linux.libc", "rich"} & set(
        modules.split()
    )


def some(*options):
    return st.lists(st.sampled_from(options), max_size=3)


def some_or_only(*options):
    return some(*options) | st.fixed_dictionaries({"only": some(*options)})


def any_of(**keys):
    return st.fixed_dictionaries({}, optional=keys)


PATHS = some_or_only("/a", "b", "../c", "\u00e9 x")
SYSCALLS = ("mkdir", "@group", {"name": "kill", "args": {"0": -1, "1": "& 0xff == 3", "2": "< 4"}})
SECTION = {
    "filesystem": any_of(
        read=PATHS, write=PATHS, workspaces=PATHS, read_only=PATHS, deny=some("**/x", "*.y")
    ),
    "network": st.just(False)
    | any_of(
        allow=some_or_only("a.org", "[::1]:80", "[::1]", {"host": "*.b.org", "methods": [], "paths": ["/*"]})
    ),
    "credentials": any_of(KEY=st.sampled_from([False, {"expose": True}, {"host": "::1", "format": "a {}"}])),
    "env": any_of(A=st.sampled_from(["", "$B", "1.10", "true", "a\nb"]), only=st.just("x"))
    | st.just({"only": {"B": "1"}}),
    "subprocesses": st.booleans() | some_or_only("git", "./x"),
    "side_effects": st.booleans(),
    "syscalls": any_of(allow=some_or_only(*SYSCALLS), deny=some(*SYSCALLS)),
    "limits": any_of(
        timeout=st.floats(0.001, 1e6),
        memory=st.integers(1, 1 << 50).map("{}B".format),
        threads=st.integers(1, 9),
    ),
}
POLICIES = any_of(
    extends=st.sampled_from(PRESETS),
    sources=any_of(include=some_or_only("*.txt", "**/*.md"), roots=PATHS, preload=some_or_only("a.b")),
    isolation=st.sampled_from(["auto", "landlock"]),
    commands=any_of(**SECTION),
    sessions=any_of(**SECTION),
    tools=any_of(one=any_of(**SECTION)),
    **SECTION,
)


@settings(
    derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
@given(POLICIES)
def test_the_merged_form_loads_to_the_same_policy_and_fits_the_schema(written):
    policy = load_policy(written)
    merged = policy.to_mapping()
    assert load_policy(merged) == policy
    assert load_policy(write("elsewhere/merged.json", json.dumps(merged))).to_mapping() == merged
    validator = jsonschema.Draft202012Validator(json_schema())
    validator.validate(written)
    validator.validate(merged)
