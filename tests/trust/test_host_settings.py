"""The supervisor does not depend on the host's supply of threads, or on how it takes SIGPIPE."""

import signal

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


async def test_the_host_holds_all_of_trios_threads(snippet_entry, tmp_path):
    trio.to_thread.current_default_thread_limiter().total_tokens = 1
    with trio.fail_after(20):
        await trio.to_thread.run_sync(trio.from_thread.run, use, snippet_entry, tmp_path)


async def test_no_thread_can_be_started(snippet_entry, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("trio._threads.start_thread_soon", refuse)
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
