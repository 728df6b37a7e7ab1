"""A host that is too busy to read a result changes nothing about how the work ended."""

import ctypes
import socket
import threading
import time

import anyio
import pytest

import cavetrio
from cavetrio.wire.frames import frame
from tests.support import running, snippet

LIMIT = 1.5
POLICY = {"subprocesses": True, "limits": {"output": "4MiB"}}
LARGE = 3 << 20
KINDS = ["tool", "step", "command"]


def hold_the_gil():
    ctypes.PyDLL(None).usleep(int((LIMIT + 0.5) * 1e6))


def start(box, python, kind, code, marker, **arguments):
    """`code` runs once the host has had time to see a process named `marker`, and to stall."""
    code = f"import ctypes, os, time; ctypes.CDLL(None).prctl(15, b'{marker}'); time.sleep(0.3)\n{code}"
    if kind == "tool":
        return snippet(box, code, timeout=LIMIT)
    if kind == "step":
        return python.exec(f"{code}\nresult", timeout=LIMIT)
    return box.run(["python", "-Sc", code], timeout=LIMIT, **arguments)


def while_stalled(run_async, entry, kind, code, marker, policy=POLICY, **arguments):
    """The result or the error, and the session's `result` afterwards."""

    async def stall():
        while not running(marker):
            await anyio.sleep(0.01)
        hold_the_gil()

    async def main():
        async with cavetrio.open_sandbox(entry, policy=policy) as box, box.session() as python:
            await python.exec("result = 'before'")
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(stall)
                try:
                    outcome = await start(box, python, kind, code, marker, **arguments)
                except cavetrio.SandboxError as error:
                    outcome = error
            return outcome, (await python.exec("result")).value

    return run_async(main)


@pytest.mark.parametrize("kind", KINDS)
def test_work_that_ended_in_time_has_its_result(run_async, snippet_entry, marker, kind):
    result, kept = while_stalled(run_async, snippet_entry, kind, "result = 5; print(5)", marker)
    assert (result.stdout, result.value) == (b"5\n", None if kind == "command" else 5)
    assert kept == (5 if kind == "step" else "before")


@pytest.mark.parametrize(
    ("kind", "printed", "returned"),
    [("tool", 0, LARGE), ("step", 0, LARGE), *((kind, LARGE, 1) for kind in KINDS)],
)
def test_waiting_for_the_host_to_read_does_not_count(
    run_async, snippet_entry, marker, kind, printed, returned
):
    code = f"print('x' * {printed}); result = 'x' * {returned}"
    result, _ = while_stalled(run_async, snippet_entry, kind, code, marker)
    assert len(result.stdout) == printed + 1 and (kind == "command" or len(result.value) == returned)


@pytest.mark.parametrize("wait", ["", "select.select([0], [], []) and"])
@pytest.mark.parametrize("run_async", ["trio"], indirect=True)
def test_waiting_for_the_host_to_feed_stdin_does_not_count(run_async, snippet_entry, marker, wait):
    code = f"import select; print(sum(iter(lambda: {wait} len(os.read(0, 1 << 16)), 0)))"
    result, _ = while_stalled(run_async, snippet_entry, "command", code, marker, stdin=bytes(LARGE))
    assert int(result.stdout) == LARGE


@pytest.mark.parametrize(("kind", "timeout"), [("tool", None), ("step", 20), ("command", 20)])
@pytest.mark.parametrize("run_async", ["trio"], indirect=True)
def test_waiting_for_the_proxy_does_not_count(run_async, snippet_entry, marker, kind, timeout):
    def answer():
        with server.accept()[0] as link:
            link.sendall(link.recv(9))

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        (thread := threading.Thread(target=answer, daemon=True)).start()
        policy = POLICY | {"network": {"allow": [f"127.0.0.1:{server.getsockname()[1]}"]}}
        code = f"import socket; link = socket.create_connection({server.getsockname()}, {timeout})\n"
        code += "link.send(b'hi\\n'); result = print(link.recv(9).decode(), end='')"
        result, _ = while_stalled(run_async, snippet_entry, kind, code, marker, policy)
        assert result.stdout == b"hi\n"
        thread.join()


@pytest.mark.parametrize("run_async", ["trio"], indirect=True)
def test_p9_work_that_only_seems_to_wait_gets_no_more_than_the_stall_took(run_async):
    """The host stalls for the last half second of three, and the work needs two and a half more."""
    code = "import socket, select; idle = socket.socket(); select.select([], [], [], 5.5); result = 1"

    async def stall():
        await anyio.sleep(2.5)
        ctypes.PyDLL(None).usleep(1_000_000)

    async def main():
        async with (
            cavetrio.open_sandbox() as box,
            box.session() as python,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(stall)
            with pytest.raises(cavetrio.LimitExceeded, match="within 3s"):
                await python.exec(code, timeout=3)

    run_async(main)


FORGED = frame(b'{"type":"value","value":1,"text":null,"displays":[],"cut":[]}')


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        *((kind, f"time.sleep({LIMIT}); result = 1") for kind in KINDS),
        ("tool", f"print('x' * {LARGE}); time.sleep({LIMIT + 0.3}); result = 1"),
        ("step", f"import asyncio; await asyncio.sleep({LIMIT}); result = 1"),
        ("tool", f"os.write(3, {FORGED!r}); time.sleep(60)"),
        ("step", f"os.write(3, {FORGED!r}); time.sleep(60)"),
    ],
)
@pytest.mark.parametrize("run_async", ["trio"], indirect=True)
def test_p9_work_that_ran_past_its_limit_is_a_timeout(run_async, snippet_entry, marker, kind, code):
    error, kept = while_stalled(run_async, snippet_entry, kind, code, marker)
    assert (error.code, kept) == ("cave_sandbox_timeout", "before")


@pytest.mark.parametrize("run_async", ["trio"], indirect=True)
def test_p7_nothing_runs_on_behind_a_thread_that_waits_for_the_host(run_async, snippet_entry, marker):
    code = f"""
import threading
threading.Thread(target=print, args=['x' * {LARGE}]).start()
longest = 0
for _ in range(190):
    last = time.monotonic(); time.sleep(0.01); longest = max(longest, time.monotonic() - last)
result = longest"""
    result, _ = while_stalled(run_async, snippet_entry, "tool", code, marker)
    assert result.value > 0.25


@pytest.mark.parametrize("run_async", ["trio"], indirect=True)
def test_a_crash_in_time_is_told_as_one(run_async, snippet_entry, marker):
    error, _ = while_stalled(run_async, snippet_entry, "tool", "os._exit(3)", marker)
    assert "exited with status 3" in error.message


@pytest.mark.host_only
def test_the_blocking_interface_too(snippet_entry, marker):
    def stall():
        while not running(marker):
            time.sleep(0.01)
        hold_the_gil()

    with cavetrio.open_sandbox_sync(snippet_entry) as box:
        (thread := threading.Thread(target=stall, daemon=True)).start()
        assert start(box, None, "tool", "result = 5", marker).value == 5
        thread.join()
