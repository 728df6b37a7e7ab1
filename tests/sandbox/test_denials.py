"""A call that the policy stops says what was refused, and the hint makes it pass."""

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


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("denials"), {"tools.py": TOOLS}) / "tools.py"


@pytest.fixture(scope="module")
def strict(entry):
    with open_sandbox_sync(entry) as box:
        yield box


@pytest.fixture
def host(tmp_path):
    files = {"data/in file": "text", "data/.env": "key", "data/.bashrc": "", "data/run": "#!/bin/sh\n"}
    write_files(tmp_path, files)
    (tmp_path / "data/run").chmod(0o755)
    (tmp_path / "link").symlink_to("data")
    return tmp_path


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


def follow_hint(entry, strict, policy, work):
    """Fails under the policy with one denial, which it returns, and passes once the hint is added."""
    if policy:
        with open_sandbox_sync(entry, policy=policy) as box:
            passed, denials = attempt(box, work)
    else:
        passed, denials = attempt(strict, work)
    assert not passed and len(denials) == 1, denials
    hint = YAML(typ="safe").load(denials[0].hint.removeprefix("add "))
    with open_sandbox_sync(entry, policy=merged(policy, hint)) as box:
        assert attempt(box, work) == (True, ())
    return denials[0]


def work_on(how, path):
    return ["sh", "-c", how.format(f"'{path}'")] if "{}" in how else (how, {"path": str(path)})


@pytest.mark.parametrize(
    ("how", "name", "granted", "kind"),
    [
        ("read", "data/in file", None, "read"),
        ("read_text", "link/in file", None, "read"),
        ("wrapped", "data", None, "read"),
        ("read", "data/.env", "read", "read"),
        ("store", "data/new", None, "write"),
        ("write_text", "data/in file", None, "write"),
        ("store", "data/new", "read", "write"),
        ("store", "data/.bashrc", "write", "write"),
        ("remove", "data/in file", "read", "write"),
        ("cat {}", "data/in file", None, "read"),
        ("{}", "data/run", None, "read"),
        ("python3 -c \"open({}, 'w')\"", "data/new", "read", "write"),
        ("echo > {}", "data/new", None, "write"),
        ('bash -c "echo > {}"', "data/new", None, "write"),
        ("touch {}", "data/new", None, "write"),
        ("rm {}", "data/in file", "read", "write"),
    ],
)
def test_the_hint_for_a_path_works(entry, strict, host, how, name, granted, kind):
    policy = {"filesystem": {granted: [str(host / "data")]}} if granted else {}
    denial = follow_hint(entry, strict, policy, work_on(how, host / name))
    assert (denial.kind, denial.target) == (kind, str(host / name))


def test_a_command_outside_the_grants(entry, strict, host):
    assert follow_hint(entry, strict, {}, [str(host / "data/run")]).kind == "read"


def test_the_hint_for_a_program_works(entry, strict):
    assert follow_hint(entry, strict, {}, ("start", {"path": "true"})).kind == "exec"
    listed = {"subprocesses": ["env"]}
    assert follow_hint(entry, strict, listed, ("start", {"path": "true"})).hint == 'subprocesses: ["true"]'
    assert follow_hint(entry, strict, listed, ["env", "true"]).hint == 'commands: {subprocesses: ["true"]}'


def test_the_hint_for_a_system_call_works(entry, strict):
    denial = follow_hint(entry, strict, {}, ("tune",))
    assert (denial.kind, denial.target) == ("syscall", "personality")


def test_the_hint_for_a_destination_works(entry, strict):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        denial = follow_hint(entry, strict, {}, ("dial", {"port": port}))
    assert (denial.kind, denial.target) == ("network", f"127.0.0.1:{port}")


def test_the_hints_for_side_effects_work(entry, strict, host):
    frozen = {"side_effects": False}
    granted = frozen | {"filesystem": {"write": [str(host)]}}
    assert follow_hint(entry, strict, granted, work_on("store", host / "new")).hint == "side_effects: true"
    assert follow_hint(entry, strict, frozen, work_on("touch {}", host / "data/new")).kind == "write"
    with open_sandbox_sync(entry, policy=frozen) as box, pytest.raises(CallRefused) as refusal:
        box.call("notify")
    hint = YAML(typ="safe").load(refusal.value.hint.removeprefix("To allow it: "))
    with open_sandbox_sync(entry, policy=frozen | hint) as box:
        box.call("notify")


def test_a_written_rule_is_named_since_no_grant_lifts_it(entry, host):
    policy = write_files(host, {"policy.yaml": "filesystem:\n  deny: [data]\n"}) / "policy.yaml"
    with open_sandbox_sync(entry, policy=policy) as box, pytest.raises(ToolFailed) as failure:
        box.call("read", {"path": str(host / "data/run")})
    assert "remove or narrow the rule" in failure.value.hint and "policy.yaml:2:10" in failure.value.hint


@pytest.mark.parametrize(
    ("how", "name"),
    [
        ("read", "data/missing"),
        ("read_text", "missing/too"),
        ("remove", "data/missing"),
        ("store", "missing/new"),
        ("cat {}", "data/missing"),
        ("cat < {}", "data/missing"),
        ("ls {}", "data/writer.lock"),
        ("rm {}", "data/missing"),
        ("echo {} is fine >&2; exit 1", "data/run"),
        ("cat missing; touch own; chmod 0 own; cat own # {}", "data"),
    ],
)
def test_what_no_grant_would_help_is_not_a_denial(strict, host, how, name):
    assert attempt(strict, work_on(how, host / name)) == (False, ())


def test_a_name_that_no_file_could_have_is_not_a_denial(strict):
    assert attempt(strict, ("forge",)) == (False, ())


def test_a_files_own_mode_is_not_a_denial(entry, host):
    (host / "data/run").chmod(0)
    with open_sandbox_sync(entry, policy={"filesystem": {"read": [str(host)]}, "subprocesses": True}) as box:
        for how, name in [("read", "run"), ("cat {}", "run"), ("start", "in file"), ("{}", "in file")]:
            assert attempt(box, work_on(how, host / "data" / name)) == (False, ()), how
