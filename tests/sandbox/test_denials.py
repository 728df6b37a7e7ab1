"""A call that the policy stops says what was refused, and the hint makes it pass."""

import functools
import socket

import pytest
from ruamel.yaml import YAML

from cavetrio import CallRefused, SandboxError, ToolFailed, open_sandbox_sync
from tests.support import write_files

TOOLS = """
import ctypes, os, shutil, socket, subprocess
from pathlib import Path
from cavetrio import ToolError, tool

@tool
def read(path: str):
    with open(path) as file:
        return file.read()

@tool
def read_text(path: str):
    return Path(path).read_text()

@tool
def wrapped(path: str):
    try:
        os.listdir(path)
    except OSError as error:
        raise ToolError("no_data", "there is no data") from error

@tool
def store(path: str):
    with open(path, "w") as file:
        file.write("new")

@tool
def write_text(path: str):
    Path(path).write_text("new")

@tool
def remove(path: str):
    os.remove(path)

@tool
def start(path: str):
    subprocess.run([path], check=True)

@tool
def forge():
    names = ["/" + chr(0xD800), "/a" + chr(0)]
    raise ExceptionGroup("", [OSError(13, "Permission denied", name) for name in names])

@tool
def tune():
    assert ctypes.CDLL(None).personality(0xFFFFFFFF) != -1

@tool
def dial(port: int):
    socket.create_connection(("127.0.0.1", port)).close()

@tool(effect="external")
def notify():
    pass
"""
# How a path is used, what its folder is granted for, and the kind of denial.
PATHS = [
    ("read", "data/in file", None, "read"),
    ("read_text", "link/in file", None, "read"),
    ("wrapped", "data", None, "read"),
    ("read", "data/.env", "read", "read"),
    ("read", "data/.ssh/id", "read", "read"),
    ("store", "data/new", None, "write"),
    ("write_text", "data/in file", None, "write"),
    ("store", "data/new", "read", "write"),
    ("store", "data/.netrc", "write", "write"),
    ("remove", "data/in file", "read", "write"),
    ("cat {}", "data/in file", None, "read"),
    ("{}", "data/run", None, "read"),
    ("python3 -ISc \"open({}, 'w')\"", "data/new", "read", "write"),
    ("echo > {}", "data/new", None, "write"),
    ('bash -c "echo > {}"', "data/new", None, "write"),
    ("touch {}", "data/new", None, "write"),
    ("mkdir {}", "data/new", "read", "write"),
    ("rm {}", "data/in file", "read", "write"),
]


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("denials"), {"tools.py": TOOLS}) / "tools.py"


def make_host(folder):
    files = {"data/in file": "text", "data/.env": "key", "data/.ssh/id": "", "data/.netrc": ""}
    write_files(folder, files | {"data/run": "#!/bin/sh\n"})
    (folder / "data/run").chmod(0o755)
    (folder / "link").symlink_to("data")
    return folder


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """A folder for each case, so that one sandbox can serve them all."""
    base = tmp_path_factory.mktemp("hosts")
    names = [*PATHS, "program", "outside", "granted", "denied"]
    return {name: make_host(base / str(number)) for number, name in enumerate(names)}


@pytest.fixture(scope="module")
def policy(hosts):
    rules = {"read": [str(hosts["granted"])], "write": [], "deny": [f"{hosts['denied']}/data"]}
    for case in filter(lambda case: case[2], PATHS):
        rules[case[2]].append(f"{hosts[case]}/data")
    return {"filesystem": rules}


@pytest.fixture(scope="module")
def box(entry, policy):
    with open_sandbox_sync(entry, policy=policy) as box:
        yield box


def merged(policy, more):
    if isinstance(policy, dict):
        return policy | {key: merged(policy.get(key), value) for key, value in more.items()}
    return policy + more if isinstance(policy, list) else more


def attempt(box, work):
    """Whether it passed, and what was denied."""
    try:
        result = box.run(work) if isinstance(work, list) else box.call(*work)
    except SandboxError as error:
        assert all(each.hint in error.hint for each in error.result.denials)
        return False, error.result.denials
    return not result.exit_code, result.denials


def follow_hints(entry, box, policy, works):
    """Each fails in `box` with one denial, which is returned, and passes once the hints are added."""
    outcomes = [attempt(box, work) for work in works]
    assert [(passed, len(denials)) for passed, denials in outcomes] == [(False, 1)] * len(works), outcomes
    hints = (YAML(typ="safe").load(denials[0].hint) for _, denials in outcomes)
    with open_sandbox_sync(entry, policy=functools.reduce(merged, hints, policy)) as wider:
        assert [attempt(wider, work) for work in works] == [(True, ())] * len(works)
    return [denials[0] for _, denials in outcomes]


def work_on(how, path):
    return ["sh", "-c", how.format(f"'{path}'")] if "{}" in how else (how, {"path": str(path)})


def test_the_hints_for_paths_work(entry, box, policy, hosts):
    works = [work_on(case[0], hosts[case] / case[1]) for case in PATHS]
    denials = follow_hints(entry, box, policy, [*works, [f"{hosts['program']}/data/run"]])
    expected = [(case[3], str(hosts[case] / case[1])) for case in PATHS]
    assert [(each.kind, each.target) for each in denials] == [
        *expected,
        ("read", f"{hosts['program']}/data/run"),
    ]


def test_the_hints_for_a_process_a_system_call_and_a_destination_work(entry, box):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        works = [("start", {"path": "true"}), ("tune",), ("dial", {"port": port})]
        started, *others = follow_hints(entry, box, {}, works)
    assert started.kind == "exec"
    assert [(each.kind, each.target) for each in others] == [
        ("syscall", "personality"),
        ("network", f"127.0.0.1:{port}"),
    ]


@pytest.mark.host_only
def test_the_hint_for_an_unlisted_program_works(entry):
    listed = {"subprocesses": ["env"]}
    with open_sandbox_sync(entry, policy=listed) as box:
        assert attempt(box, ("start", {"path": "true"}))[1][0].hint == 'subprocesses: ["true"]'
        [denial] = follow_hints(None, box, listed, [["env", "true"]])
    assert denial.hint == 'commands: {subprocesses: ["true"]}'


@pytest.mark.host_only
def test_the_hints_for_side_effects_work(entry, tmp_path):
    write_files(tmp_path, {"granted/old": "", "other/old": ""})
    frozen = {"side_effects": False, "filesystem": {"write": [f"{tmp_path}/granted"]}}
    with open_sandbox_sync(entry, policy=frozen) as box:
        assert attempt(box, work_on("store", tmp_path / "granted/new"))[1][0].hint == "side_effects: true"
        assert (
            follow_hints(None, box, frozen, [work_on("touch {}", tmp_path / "other/new")])[0].kind == "write"
        )
        with pytest.raises(CallRefused) as refusal:
            box.call("notify")
    hint = YAML(typ="safe").load(refusal.value.hint.removeprefix("To allow it: "))
    with open_sandbox_sync(entry, policy=frozen | hint) as box:
        box.call("notify")


def test_hints_fit_the_tools_own_section_and_the_ceiling(entry, tmp_path):
    closed = {"network": False, "subprocesses": False, "filesystem": {"workspaces": []}}
    policy = {"side_effects": False, "tools": dict.fromkeys(("dial", "start"), closed)}
    with socket.create_server(("127.0.0.1", 0)) as server:
        works = [("dial", {"port": server.getsockname()[1]}), ("start", {"path": "true"})]
        with open_sandbox_sync(entry, policy=policy) as box:
            follow_hints(entry, box, policy, works)
            with pytest.raises(CallRefused) as refusal:
                box.call(*works[1], workspace=tmp_path)
            assert refusal.value.hint.startswith("tools: {start: ")
        with open_sandbox_sync(entry, policy=policy, ceiling=policy) as box:
            for work in works:
                assert "ceiling does not allow it" in attempt(box, work)[1][0].hint
            with pytest.raises(CallRefused) as refusal:
                box.call("notify")
            assert "ceiling does not allow it" in refusal.value.hint


def test_a_written_rule_is_named_since_no_grant_lifts_it(box, hosts):
    with pytest.raises(ToolFailed) as failure:
        box.call("read", {"path": f"{hosts['denied']}/data/run"})
    assert f"remove or narrow the rule '{hosts['denied']}/data', at " in failure.value.hint


@pytest.mark.parametrize(
    ("how", "name"),
    [
        ("read", "data/missing"),
        ("read_text", "missing/too"),
        ("store", "missing/new"),
        ("cat {}", "data/missing"),
        ("cat < {}", "data/missing"),
        ("ls {}", "data/writer.lock"),
        ("rm {}", "data/missing"),
        ("echo {} is fine >&2; echo GET /api/users: not found >&2; exit 1", "../outside"),
        ("cat missing; touch own; chmod 0 own; cat own # {}", "data"),
    ],
)
def test_what_no_grant_would_help_is_not_a_denial(box, hosts, how, name):
    assert attempt(box, work_on(how, hosts["granted"] / name)) == (False, ())


@pytest.mark.level("namespaces")  # elsewhere, `stat` tells it all
@pytest.mark.parametrize(
    "how", ["read", "store", "remove", "mkdir -p {}", "echo x: {}: Permission denied >&2; false"]
)
def test_a_denial_tells_no_more_of_the_host_than_the_tool_can_see(box, hosts, how):
    def denials(path):
        found = attempt(box, work_on(how, path))[1]
        return [f"{each.kind} {each.target} {each.hint}".replace(str(path), "PATH") for each in found]

    outside, hidden = hosts["outside"], hosts["granted"] / "data/.ssh"
    assert denials(outside / "data") == denials(outside / "link") == denials(outside / "missing")
    assert denials(hidden / "id") == denials(hidden / "missing")
    assert denials(outside / "data/run") == [
        each.replace(f"{outside}/missing", f"{outside}/data") for each in denials(outside / "missing/run")
    ]


@pytest.mark.level("landlock")
def test_a_path_that_the_tool_can_see_to_be_missing_is_not_a_denial(box, hosts):
    for how in ("read", "remove", "cat {}"):
        assert attempt(box, work_on(how, hosts["outside"] / "missing")) == (False, ())


def test_a_name_that_no_file_could_have_is_not_a_denial(box):
    assert attempt(box, ("forge",)) == (False, ())


def test_a_files_own_mode_is_not_a_denial(box, hosts):
    (hosts["granted"] / "data/run").chmod(0)
    for how, name in [("read", "run"), ("cat {}", "run"), ("{}", "in file")]:
        assert attempt(box, work_on(how, hosts["granted"] / "data" / name)) == (False, ()), how
