"""The supervisor does not depend on the host's supply of threads, or on how it takes SIGPIPE."""

import signal
import threading

import pytest
import trio

import cavetrio
from tests.support import snippet

pytestmark = pytest.mark.host_only


async def use(entry, folder):
    policy = {"filesystem": {"read": [str(folder)]}}
    async with cavetrio.open_sandbox(entry, policy=policy, audit=folder / "audit") as box:
        for _ in range(2):
            assert (await snippet(box, "open('made', 'w').write('a')")).files == {"made": b"a"}


def refuse_threads(monkeypatch, name):
    refused, start = [], threading.Thread.start

    def start_or_refuse(thread):
        if thread.name == name:
            refused.append(thread)
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_or_refuse)
    return refused


async def test_the_host_holds_all_of_trios_threads(snippet_entry, tmp_path):
    trio.to_thread.current_default_thread_limiter().total_tokens = 1
    with trio.fail_after(20):
        await trio.to_thread.run_sync(trio.from_thread.run, use, snippet_entry, tmp_path)


async def test_no_thread_can_be_started(snippet_entry, tmp_path, monkeypatch):
    refused = refuse_threads(monkeypatch, "cavetrio work")
    await use(snippet_entry, tmp_path)
    assert refused


async def test_an_audit_log_that_can_get_no_thread_is_a_clear_error(snippet_entry, tmp_path, monkeypatch):
    refuse_threads(monkeypatch, "cavetrio audit")
    with pytest.raises(cavetrio.WorkerFailed, match="cave_sandbox_host_exhausted"):
        await use(snippet_entry, tmp_path)


async def test_stdin_that_is_not_read_raises_no_sigpipe():
    caught = []
    before = signal.signal(signal.SIGPIPE, lambda *_: caught.append(True))
    try:
        async with cavetrio.open_sandbox() as box:
            result = await box.run(["sh", "-c", "exec <&-; sleep 0.05"], stdin=bytes(4 << 20))
    finally:
        signal.signal(signal.SIGPIPE, before)
    assert (result.exit_code, caught) == (0, [])
