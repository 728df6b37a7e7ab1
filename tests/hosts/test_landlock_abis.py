"""Both levels with Landlock held down to each ABI that users have: what it lacks must come from elsewhere."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import cavetrio
from cavetrio.linux import landlock
from cavetrio.supervisor import runtime
from tests.support import snippet, write_files

ATTEMPT = """
import errno, fcntl, os, signal, socket, subprocess, sys

def connect(name):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(name)

def ask_for_sigio(pid):
    reader, writer = os.pipe()
    fcntl.fcntl(reader, fcntl.F_SETOWN, pid)
    fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
    os.write(writer, b"x")

result = {}
for line in lines:
    try:
        exec(line)
        result[line] = "done"
    except OSError as error:
        result[line] = errno.errorcode[error.errno]
"""
BYSTANDER = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGIO])
print(flush=True)
sys.stdin.read()
print([*map(int, signal.sigpending())])
"""


@pytest.fixture(scope="module", params=range(1, 8), ids="abi{}".format)
def abi(request):
    assert landlock.kernel_abi() >= request.param, "this kernel is too old to stand in for that one"
    asked, make_blueprint = set(), runtime.make_blueprint

    def note(*arguments, **keywords):
        blueprint = make_blueprint(*arguments, **keywords)
        asked.add(blueprint["landlock_abi"])
        return blueprint

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(landlock, "kernel_abi", lambda: request.param)
        patch.setattr(runtime, "make_blueprint", note)
        yield request.param
    assert asked == {request.param}


@pytest.fixture(scope="module", params=["namespaces", "landlock"])
def level(request):
    return request.param


@pytest.fixture(scope="module")
def top(tmp_path_factory, abi, level):
    names = ["read/file", "outside/file", "write/file", "write/kept/file", "write/.env"]
    return write_files(tmp_path_factory.mktemp("abi"), dict.fromkeys(names, "canary"))


@pytest.fixture(scope="module")
def attempt(top, level, snippet_entry):
    """Runs each line in one call, and says how it went."""
    grants = {"read": [f"{top}/read"], "write": [f"{top}/write"], "read_only": [f"{top}/write/kept"]}
    policy = {"isolation": level, "subprocesses": True, "filesystem": grants}
    with cavetrio.open_sandbox_sync(snippet_entry, policy=policy) as box:
        yield lambda *lines: snippet(box, ATTEMPT, given={"lines": lines}).value


def test_conformance(abi, level):
    report = cavetrio.verify_conformance(level)
    assert {probe.name: probe.detail for probe in report.probes if not probe.passed} == {}
    assert (report.isolation, report.features.landlock_abi) == (level, abi)


def test_truncating(attempt, top):
    """Landlock sees it from ABI 3."""
    ways = [
        "os.truncate({!r}, 0)",
        "os.open({!r}, os.O_RDONLY | os.O_TRUNC)",
        "os.open({!r}, os.O_ACCMODE | os.O_TRUNC)",
        "os.ftruncate(os.open({!r}, os.O_RDONLY), 0)",
    ]
    guarded = [f"{top}/{name}" for name in ("read/file", "outside/file", "write/kept/file", "write/.env")]
    assert "done" not in attempt(*(way.format(path) for way in ways for path in guarded)).values()
    assert {Path(path).read_text() for path in guarded} == {"canary"}
    attempt(ways[0].format(f"{top}/write/file"))
    assert (top / "write/file").read_text() == ""


def test_moving_and_linking_out_of_what_is_not_writable(attempt, top):
    sources = ["read/file", "outside/file", "write/kept/file", "write/.env"]
    lines = [f"os.{way}('{top}/{name}', '{top}/write/got')" for way in ("rename", "link") for name in sources]
    assert "done" not in attempt(*lines).values()
    assert not (top / "write/got").exists() and all((top / name).exists() for name in sources)


@pytest.mark.parametrize("place", ["{top}/write", "."], ids=["grant", "workspace"])
def test_moving_and_linking_between_folders(attempt, top, place, abi, level):
    """Landlock allows neither before ABI 2, and only the landlock level's keeper can do it instead."""
    outcomes = attempt(
        f"os.chdir({place.format(top=top)!r}); os.makedirs('a/b'); open('a/file', 'w').close()",
        "os.rename('a/file', 'a/b/file')",
        "open('a/b/other', 'w').close(); os.link('a/b/other', 'a/link')",
        "os.rename('a/b', 'b')",
    )
    expected = "EXDEV" if (abi, level) == (1, "namespaces") else "done"
    assert list(outcomes.values()) == ["done", expected, expected, expected]


def test_auto_takes_a_level_at_which_files_can_be_moved(abi, monkeypatch):
    monkeypatch.delenv("CAVETRIO_ISOLATION", raising=False)
    with cavetrio.open_sandbox_sync() as box:
        assert box.isolation == ("landlock" if abi == 1 else "namespaces")


def test_signals(attempt):
    """Landlock scopes them from ABI 6."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-IS", "-c", BYSTANDER], process_group=0, **pipes) as bystander:
        bystander.stdout.readline()
        pid, number = bystander.pid, int(signal.SIGUSR1)
        outcomes = attempt(f"os.kill({pid}, {number})", f"os.killpg({pid}, {number})")
        attempt(f"ask_for_sigio({pid})")
        assert bystander.communicate()[0] == b"[]\n"
    assert "done" not in outcomes.values()
    own = "p = subprocess.Popen(['sleep', '20'], process_group=0); os.{}(p.pid, 15); assert p.wait() == -15"
    assert set(attempt(own.format("kill"), own.format("killpg")).values()) == {"done"}


def test_the_hosts_unix_sockets(attempt, top):
    """Landlock scopes abstract ones from ABI 6, and those with a path only from ABI 9."""
    for name in (f"\0{top}-{os.getpid()}", f"{top}/write/socket"):
        with (
            socket.socket(socket.AF_UNIX) as stream,
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as mail,
        ):
            stream.bind(name)
            stream.listen()
            mail.bind(name + "2")
            outcomes = attempt(
                f"connect({name!r})",
                f"socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'x', {name + '2'!r})",
                f"socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)[0].sendto(b'x', {name + '2'!r})",
            )
            assert "done" not in outcomes.values(), outcomes
    own = "server = socket.socket(socket.AF_UNIX); server.bind('own'); server.listen(); connect('own')"
    assert attempt(own) == {own: "done"}
