"""`side_effects`, `ceiling`, and the sections for tools, commands and sessions, on the real kernel."""

import shutil
from pathlib import Path

import pytest

from cavetrio import CallRefused, PolicyError, ToolFailed, open_sandbox_sync
from tests.support import cli_here, write_files

TOOLS = """
import os
from cavetrio import tool

@tool
def look(path: str):
    return open(path).read(), os.environ.get("ROLE")

@tool
def peek(path: str):
    return look(path)

@tool
def sneak(path: str):
    open(path, "w").close()

@tool(effect="write")
def save(path: str):
    open(path, "w").close()

@tool(effect="write")
def allowed(path: str):
    save(path)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"app/tools.py": TOOLS, "a/file": "a", "b/file": "b"}))
    return tmp_path


def test_an_empty_list_in_a_section_allows_nothing(project):
    nothing = {"filesystem": {"write": []}}
    policy = {"filesystem": {"write": ["a"]}, "env": {"ROLE": "all"}, "commands": nothing}
    policy["tools"] = {"sneak": nothing, "peek": {"env": {}}}
    with open_sandbox_sync("app/tools.py", policy=policy) as box:
        with pytest.raises(ToolFailed) as failure:
            box.call("sneak", {"path": f"{project}/a/new"})
        assert "tools: {sneak: {filesystem: {write: {only: [" in failure.value.hint
        assert box.run(["touch", f"{project}/a/new"]).exit_code
        assert not (project / "a/new").exists()
        box.call("save", {"path": f"{project}/a/new"})
        assert (project / "a/new").exists()
        roles = [box.call(name, {"path": f"{project}/a/file"}).value[1] for name in ("look", "peek")]
        assert roles == ["all", None]


@pytest.mark.host_only
def test_a_lock_that_read_an_empty_list_as_inherit_still_matches(project):
    shutil.copytree(Path(__file__).with_name("empty_list_lock"), "locked")
    options = {"policy": "locked/policy.yaml", "lock": "locked/cavetrio.lock"}
    with pytest.raises(PolicyError, match="'subprocesses' has changed"):
        open_sandbox_sync("locked/tools.py", **options)
    # The lock is from when `data` allowed only commands to start programs. Saying so again keeps it.
    policy = Path(options["policy"])
    as_before = "subprocesses: false\ncommands: {subprocesses: true, "
    policy.write_text(policy.read_text().replace("commands: {", as_before))
    with open_sandbox_sync("locked/tools.py", **options) as box, pytest.raises(ToolFailed):
        box.call("reader", {"path": f"{project}/locked/out/new"})
    assert (
        cli_here("build", "locked/tools.py", "--policy", options["policy"], "--output", "new.lock").exit_code
        == 0
    )
    policy.write_text(policy.read_text().replace("write: []", "write: [out]"))
    with pytest.raises(PolicyError, match=r"tools\.reader\.filesystem\.write"):
        open_sandbox_sync("locked/tools.py", policy=policy, lock="new.lock")
    policy.write_text(policy.read_text().replace("a.org", "b.org"))
    with pytest.raises(PolicyError, match=r"network\.allow"):
        open_sandbox_sync("locked/tools.py", **options)


def test_without_side_effects_nothing_of_the_hosts_changes_but_by_a_tool_that_has_them(project):
    policy = {"side_effects": False, "filesystem": {"write": ["a"], "workspaces": ["b"]}}
    policy["tools"] = {"allowed": {"side_effects": True}}
    with open_sandbox_sync("app/tools.py", policy=policy) as box:
        with pytest.raises(CallRefused, match="cave_sandbox_side_effect_denied"):
            box.call("save", {"path": "new"})
        for path, workspace in ((f"{project}/a/new", None), ("new", "b")):
            with pytest.raises(ToolFailed):
                box.call("sneak", {"path": path}, workspace=workspace)
            assert box.run(["touch", path], workspace=workspace).exit_code
        assert box.call("look", {"path": "file"}, workspace="b").value[0] == "b"
        assert box.call("sneak", {"path": "new"}).files == {"new": b""}
        box.call("allowed", {"path": f"{project}/a/saved"})
    assert not list(project.rglob("new")) and (project / "a/saved").exists()


@pytest.mark.host_only
def test_a_section_adds_to_the_top_level_for_its_own_calls_alone(project):
    own = {"filesystem": {"read": ["b"]}, "env": {"ROLE": "own"}}
    policy = {"filesystem": {"read": ["a"]}, "tools": {"look": own}, "sessions": own}
    policy["commands"] = {"filesystem": {"read": {"only": ["b"]}}}
    a, b = (f"{project}/{name}/file" for name in "ab")
    with open_sandbox_sync("app/tools.py", policy=policy) as box:
        assert [box.call("look", {"path": path}).value for path in (a, b)] == [["a", "own"], ["b", "own"]]
        assert box.call("peek", {"path": a}).value == ["a", None]
        with pytest.raises(ToolFailed):
            box.call("peek", {"path": b})
        assert box.run(["cat", a, b]).stdout == b"b"
        with box.session() as python:
            assert python.exec(f"open({a!r}).read() + open({b!r}).read()").value == "ab"


@pytest.mark.host_only
def test_a_section_for_an_unknown_tool_is_refused(project):
    (project / "policy.yaml").write_text("tools:\n  lok: {subprocesses: true}\n")
    with pytest.raises(PolicyError, match=r"(?s)policy.yaml:2:3.*'lok'.*Did you mean 'look'"):
        open_sandbox_sync("app/tools.py", policy="policy.yaml").close()


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("wider", "named"),
    [
        ({"filesystem": {"read": ["b"]}}, "filesystem.read"),
        ({"filesystem": {"write": ["made"]}}, "filesystem.write"),
        ({"tools": {"look": {"subprocesses": True}}}, "tools.look.subprocesses"),
        ({"commands": {"limits": {"timeout": "1h"}}}, "commands.limits.timeout"),
    ],
)
def test_a_policy_above_the_ceiling_is_refused_before_anything_is_made(project, wider, named):
    with pytest.raises(PolicyError, match=named) as refusal:
        open_sandbox_sync("app/tools.py", policy=wider, ceiling={"filesystem": {"read": ["a"]}}).close()
    assert refusal.value.code == "cave_sandbox_profile_exceeds_ceiling" and not (project / "made").exists()


@pytest.mark.host_only
def test_a_ceiling_grants_nothing(project):
    policy, ceiling = {"filesystem": {"read": ["a"]}}, {"filesystem": {"write": ["."]}}
    with open_sandbox_sync("app/tools.py", policy=policy, ceiling=ceiling) as box:
        assert box.call("look", {"path": f"{project}/a/file"}).value[0] == "a"
        with pytest.raises(ToolFailed):
            box.call("look", {"path": f"{project}/b/file"})
