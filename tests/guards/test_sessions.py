"""The guards hold, and get in no program's way, while the folder of an open session changes."""

import shutil
import time

import pytest

from cavetrio import open_sandbox_sync
from tests.support import eventually, write_files

HIDDEN = pytest.mark.parametrize("name", [".env", ".ssh/program"])
STEP = """
import subprocess
try:
    print(subprocess.run([{!r}, "ran"], capture_output=True, text=True).stdout, end="")
except OSError:
    pass
"""


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    policy = {"subprocesses": True, "filesystem": {"workspaces": [str(tmp_path_factory.getbasetemp())]}}
    with open_sandbox_sync(policy=policy) as box:
        yield box


def put_program(path, mode=0o755):
    path.parent.mkdir(exist_ok=True)
    shutil.copyfile("/bin/echo", path)
    path.chmod(mode)


def ways_that_run(session, name):
    outputs = {
        "shell": session.shell(f"./{name} ran").stdout,
        "run": session.run(["env", f"./{name}", "ran"]).stdout,
        "step": session.exec(STEP.format(f"./{name}")).stdout,
    }
    return [way for way, output in outputs.items() if output == b"ran\n"]


ALL = ["shell", "run", "step"]


@HIDDEN
def test_a_hidden_file_that_becomes_executable_between_calls_does_not_run(box, tmp_path, name):
    for each in (name, "plain"):
        put_program(tmp_path / each, 0o644)
    for _ in range(4):  # so that there are spare workers
        box.run(["true"], workspace=tmp_path)
    for each in (name, "plain"):
        (tmp_path / each).chmod(0o755)
    assert box.run(["sh", "-c", f"./{name} hidden; ./plain shown"], workspace=tmp_path).stdout == b"shown\n"


@HIDDEN
@pytest.mark.parametrize("was_there", [True, False])
def test_a_hidden_program_that_turns_up_in_a_session_does_not_run(box, tmp_path, name, was_there):
    if was_there:
        put_program(tmp_path / name, 0o644)
    put_program(tmp_path / "plain")
    with box.session(workspace=tmp_path) as session:
        assert ways_that_run(session, "plain") == ALL
        for each in (name, "new", "out/new"):
            put_program(tmp_path / each)
        assert ways_that_run(session, name) == []
        assert ways_that_run(session, "new") == ways_that_run(session, "out/new") == ALL


@pytest.mark.parametrize(
    "line",
    [
        "ln -s NAME link; ./link ran",
        "printf '#!./NAME ran\\n' >script; chmod +x script; ./script",
        "ln -s /proc/self/cwd here; here/NAME ran",
        "/proc/thread-self/cwd/NAME ran",
        "python3 -c \"import os; os.execve(os.open('NAME', os.O_PATH), ['echo', 'ran'], {})\"",
    ],
    ids=["symlink", "interpreter", "link to proc", "proc", "descriptor"],
)
@pytest.mark.parametrize("name", [".env", "plain"])
def test_a_hidden_program_does_not_run_by_another_name(box, tmp_path, line, name):
    write_files(tmp_path, {"other.env": ""})
    with box.session(workspace=tmp_path) as session:
        session.shell("true")
        put_program(tmp_path / name)
        assert session.shell(line.replace("NAME", name)).stdout.startswith(b"ran") == (name == "plain")


@pytest.mark.parametrize("name", [".env", "plain"])
def test_a_hidden_file_is_no_programs_loader(box, tmp_path, name):
    with open("/proc/self/maps") as maps:
        loader = next(line.split()[-1] for line in maps if "/ld-" in line)
    write_files(tmp_path, {"main.c": "int main(void) { return 42; }"})
    with box.session(workspace=tmp_path) as session:
        assert session.shell(f"gcc main.c -Wl,--dynamic-linker=./{name}").exit_code == 0
        shutil.copy(loader, tmp_path / name)
        assert session.shell("./a.out").exit_code == (42 if name == "plain" else 126)


@HIDDEN
def test_a_session_runs_what_is_made_beside_a_hidden_program(box, tmp_path, name):
    put_program(tmp_path / name)
    with box.session(workspace=tmp_path) as session:
        session.exec("1")
        session.shell("mkdir out; cp /bin/echo out/new")
        put_program(tmp_path / "users/new")
        assert ways_that_run(session, "out/new") == ways_that_run(session, "users/new") == ALL
        assert session.shell("cp /bin/echo new; ./new ran").stdout == b"ran\n"
        assert ways_that_run(session, name) == []


@pytest.mark.parametrize("writing", ["echo line >>log", "echo line >new; mv new log", ": >log; sleep 0.01"])
def test_a_request_returns_promptly_beside_a_job_that_keeps_writing(box, tmp_path, writing):
    write_files(tmp_path, {".env": ""})
    with box.session(workspace=tmp_path) as session:
        session.shell(f"for n in $(seq 300000); do {writing}; done &")
        began = time.monotonic()
        for _ in range(10):
            assert session.shell("echo a").stdout == session.run(["echo", "a"]).stdout == b"a\n"
        assert time.monotonic() - began < 5
        assert session.shell("kill %1").exit_code == 0


def test_a_startup_file_that_a_background_job_makes_is_set_aside_and_reported(box, tmp_path):
    with box.session(workspace=tmp_path) as session:
        session.shell("(until [ -e go ]; do sleep 0.01; done; echo a >plain; echo a >.envrc) &")
        (tmp_path / "go").touch()
        eventually(lambda: list(tmp_path.glob(".envrc.set-aside-*")))
        denials = session.shell("wait").denials
    assert [(each.kind, each.target) for each in denials] == [("write", f"{tmp_path}/.envrc")]
    assert (tmp_path / "plain").exists() and not (tmp_path / ".envrc").exists()
