"""P6: however a call ends, nothing that it started still runs, and nothing is left on disk."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

import cavetrio
from tests.support import descendants, eventually, running, write_files

# Every process here ends by itself within a minute.
TOOLS = """
import ctypes, os, signal, tempfile, threading, time
from cavetrio import tool

def take_name(marker):
    assert ctypes.CDLL(None).prctl(15, marker.encode(), 0, 0, 0) == 0

@tool
def spread(marker: str, gate: str = "", ending: str = "return"):
    "Becomes three processes with that name, two of them orphans in a session of their own."
    take_name(marker)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for folder in (".", tempfile.gettempdir(), os.path.expanduser("~")):
        open(f"{folder}/left.txt", "w").close()
    if os.fork() == 0:
        os.setsid()
        if os.fork():
            os._exit(0)
        os.fork()
        time.sleep(60)
        os._exit(0)
    os.wait()
    print("so far")
    for _ in range(12_000):
        if os.path.exists(gate):
            break
        time.sleep(0.005)
    if ending == "raise":
        raise ValueError
    if ending == "exit":
        os._exit(1)

@tool
def leave_thread(marker: str):
    threading.Thread(target=lambda: take_name(marker) or time.sleep(60)).start()
    take_name(marker)

@tool
def ping():
    return "pong"
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The host's temporary folder."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


@pytest.fixture
def entry(tmp_path):
    return write_files(tmp_path / "project", {"tools.py": TOOLS}) / "tools.py"


@pytest.fixture
def opening(entry, tmp_path, temporary):
    """Opens the sandbox. Afterwards, checks that no process, descriptor or file has outlived it."""
    (tmp_path / "signals").mkdir()
    policy = {"subprocesses": True, "filesystem": {"read": [str(tmp_path / "signals")]}}
    processes, descriptors = set(descendants()), open_descriptors()
    yield lambda **options: cavetrio.open_sandbox(entry, **{"policy": policy} | options)
    assert set(descendants()) <= processes
    assert open_descriptors() <= descriptors
    assert (os.listdir(temporary), os.listdir(entry.parent)) == ([], ["tools.py"])


def open_descriptors():
    found = {os.readlink(path) for path in list(Path("/proc/self/fd").iterdir()) if os.path.lexists(path)}
    return found - {"anon_inode:inotify"}  # a process keeps one for all its sandboxes


def has_spread(marker):
    return len(running(marker)) >= 3


async def until_spread(marker):
    await anyio.to_thread.run_sync(eventually, lambda: has_spread(marker))


async def code_of(call):
    try:
        await call
    except cavetrio.SandboxError as error:
        return error.code
    return None


def test_p6_nothing_runs_after_a_call_returns_raises_or_exits(run_async, opening, marker, tmp_path):
    endings = {"return": None, "raise": "cave_sandbox_tool_failed", "exit": "cave_sandbox_failed"}

    async def open_gate(gate):
        await until_spread(marker)
        gate.touch()

    async def host():
        async with opening() as box, anyio.create_task_group() as tasks:
            for ending, code in endings.items():
                tasks.start_soon(open_gate, gate := tmp_path / "signals" / ending)
                params = {"marker": marker, "gate": str(gate), "ending": ending}
                assert await code_of(box.call("spread", params)) == code
                assert running(marker) == []

    run_async(host)


def test_p6_a_thread_does_not_outlive_its_call(run_async, opening, marker):
    async def host():
        async with opening(policy="strict") as box:
            await box.call("leave_thread", {"marker": marker})
            eventually(lambda: not running(marker))  # it has been killed; the kernel is still freeing it

    run_async(host)


def test_p6_nothing_runs_after_a_timeout(run_async, opening, marker):
    async def host():
        async with opening() as box:
            await box.call("ping")  # so that none of the timeout goes on starting the template
            with pytest.raises(cavetrio.LimitExceeded, match="cave_sandbox_timeout") as caught:
                await box.call("spread", {"marker": marker}, timeout=3)
            assert running(marker) == []
            assert caught.value.result.stdout == b"so far\n"
            assert (await box.call("ping")).value == "pong"

    run_async(host)


def test_p6_nothing_runs_once_a_cancellation_goes_on_up(run_async, opening, marker):
    seen = []

    async def call(box):
        try:
            await box.call("spread", {"marker": marker})
        except anyio.get_cancelled_exc_class():
            seen.append(running(marker))
            raise

    async def host():
        async with opening() as box:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(call, box)
                await until_spread(marker)
                tasks.cancel_scope.cancel()
            assert (await box.call("ping")).value == "pong"

    run_async(host)
    assert seen == [[]]


@pytest.mark.host_only
def test_p6_holds_however_often_asyncio_cancels(opening, marker):
    async def whole_block():
        async with opening() as box:
            await box.call("spread", {"marker": marker})

    async def keep_cancelling(work):
        task = asyncio.ensure_future(work)
        await until_spread(marker)
        while task.cancel():
            await asyncio.sleep(0)
        assert task.cancelled()
        assert running(marker) == []

    async def host():
        async with opening() as box:
            await keep_cancelling(box.call("spread", {"marker": marker}))
        await keep_cancelling(whole_block())

    asyncio.run(host())


def test_p6_holds_at_whatever_moment_a_call_is_cancelled(run_async, opening, marker):
    async def host():
        async with opening() as box:
            for step in range(25):
                with anyio.move_on_after(step * 0.0004) as scope:
                    await box.call("spread", {"marker": marker})
                assert (scope.cancelled_caught, running(marker)) == (True, [])
            assert (await box.call("ping")).value == "pong"

    run_async(host)


def test_p6_holds_at_whatever_moment_opening_is_cancelled(run_async, opening):
    async def host():
        before = set(descendants())
        for delay in (0, 0.002, 0.01, 0.03, 0.06, 0.09, 0.12):
            with anyio.move_on_after(delay) as scope:
                async with opening():
                    await anyio.sleep_forever()
            assert scope.cancelled_caught
            assert set(descendants()) <= before

    run_async(host)


def test_p6_closing_ends_running_and_waiting_calls(run_async, opening, marker):
    codes = []

    async def call(box):
        codes.append(await code_of(box.call("spread", {"marker": marker})))

    async def host():
        async with anyio.create_task_group() as tasks:
            async with opening(max_concurrency=1) as box:
                for _ in range(3):
                    tasks.start_soon(call, box)
                await until_spread(marker)
            assert running(marker) == []
        await call(box)

    run_async(host)
    assert codes == ["cave_sandbox_closed"] * 4


def test_p6_a_deadline_fires_while_the_hosts_loop_is_stalled(run_async, opening, marker):
    codes = []

    async def call(box):
        codes.append(await code_of(box.call("spread", {"marker": marker}, timeout=1)))

    async def host():
        async with opening() as box, anyio.create_task_group() as tasks:
            tasks.start_soon(call, box)
            await until_spread(marker)
            eventually(lambda: not running(marker))  # this blocks the loop
            assert codes == []

    run_async(host)
    assert codes == ["cave_sandbox_timeout"]


HOST = """
import sys, anyio, cavetrio

async def main(entry, marker):
    async with cavetrio.open_sandbox(entry, policy={"subprocesses": True}) as box:
        await box.call("spread", {"marker": marker[::-1]})

if sys.argv[1] == "blocking":
    with cavetrio.open_sandbox_sync(sys.argv[2], policy={"subprocesses": True}) as box:
        box.call("spread", {"marker": sys.argv[3][::-1]})
else:
    anyio.run(main, *sys.argv[2:], backend=sys.argv[1])
"""


def is_alive(pid):
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b") ")[2][:1] not in b"ZX"
    return False


@pytest.mark.parametrize(
    ("loop", "number"),
    [
        ("trio", signal.SIGKILL),
        ("trio", signal.SIGINT),
        pytest.param("asyncio", signal.SIGKILL, marks=pytest.mark.host_only),
        pytest.param("asyncio", signal.SIGINT, marks=pytest.mark.host_only),
        pytest.param("blocking", signal.SIGINT, marks=pytest.mark.host_only),
    ],
)
def test_p6_nothing_outlives_the_host(entry, temporary, marker, loop, number):
    # The marker goes backwards, so that the host's own command line does not bear it.
    command = [sys.executable, "-c", HOST, loop, entry, marker[::-1]]
    restore = "import os, signal, sys; signal.signal(2, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
    with subprocess.Popen([sys.executable, "-c", restore, *command], stderr=subprocess.PIPE) as host:
        try:
            eventually(lambda: has_spread(marker))
            beneath = descendants(host.pid)
            host.send_signal(number)
            assert host.wait(20) == -number
        finally:
            host.kill()
    assert len(beneath) > 3
    eventually(lambda: not any(map(is_alive, beneath)))
    assert running(marker) == []
    assert (os.listdir(temporary), os.listdir(entry.parent)) == ([], ["tools.py"])
