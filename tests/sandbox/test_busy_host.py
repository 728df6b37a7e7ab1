"""Requests finish, and guards keep up, beside a task of the host's that never lets its loop sleep."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import threading
import time

import anyio
import pytest

from cavetrio import loops, open_sandbox
from tests.support import snippet, write_files

PATIENCE = 20
WRITE = "open('out', 'w').write('text')"

# Each runs in a session's background, so that no task waits for the guard. It is repeated, as a starved
# thread does get a turn now and then.
ROUNDS = 80
IN_THE_BACKGROUND = {
    "hiding a secret": "echo > save$n; until [ -e $n.env ] && ! true < $n.env; do sleep 0.002; done",
    "setting a start-up file aside": "echo $n > .envrc; while [ -e .envrc ]; do sleep 0.002; done",
    "answering a write": "echo own > $n.env",
}
# The user saves each secret once the session has asked for it.
USER = f"""
import os, time
for n in range(1, {ROUNDS} + 1):
    while not os.path.exists(f"save{{n}}"):
        time.sleep(0.002)
    open(f"{{n}}.env", "w").write("secret")
"""


@pytest.fixture(params=[0.00005, 0.002])
def busy_loop(request):
    @contextlib.asynccontextmanager
    async def busy_loop():
        """The block must end while the busy task still runs."""

        async def keep_busy():
            gives_up = time.monotonic() + PATIENCE
            while (now := time.monotonic()) < gives_up:
                while time.monotonic() < now + request.param:
                    pass
                await (loops.checkpoint() if loops.is_trio() else asyncio.sleep(0))
            pytest.fail("it did not finish beside the busy task")

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(keep_busy)
            yield
            tasks.cancel_scope.cancel()

    return busy_loop


@contextlib.contextmanager
def loop_on_a_core_of_its_own():
    """A thread that shares the loop's core can preempt it, and so gets its turns by luck."""
    first, *others = cores = os.sched_getaffinity(0)
    threads = {each.native_id: others or cores for each in threading.enumerate()}
    threads[threading.get_native_id()] = [first]
    try:
        for thread, allowed in threads.items():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread, allowed)
        yield
    finally:
        for each in threading.enumerate():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(each.native_id, cores)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_files(tmp_path / "project", {".env": "secret"})


@pytest.mark.parametrize("is_live", [False, True])
def test_a_call_a_command_and_a_step_finish(run_async, busy_loop, snippet_entry, workspace, is_live):
    where, log = {"workspace": workspace} if is_live else {}, workspace.parent / "audit.jsonl"

    async def main():
        async with busy_loop(), open_sandbox(snippet_entry, policy="coding", audit=log) as box:
            results = [await snippet(box, WRITE, **where)]
            results.append(await box.run(["sh", "-c", "printf text > out"], **where))
            async with box.session(**where) as session:
                results.append(await session.exec(f"{WRITE}; None"))
        assert [each.files for each in results] == [{} if is_live else {"out": b"text"}] * 3

    run_async(main)
    assert (workspace / "out").exists() == is_live
    assert len([json.loads(line) for line in log.read_text().splitlines()]) >= 3


@pytest.mark.parametrize("work", IN_THE_BACKGROUND)
def test_the_guard_keeps_up_with_a_background_process(run_async, busy_loop, workspace, work):
    rounds = f"for n in $(seq {ROUNDS}); do {IN_THE_BACKGROUND[work]}; done"
    line = f"until [ -e go ]; do sleep 0.01; done; {rounds}; echo > done"

    async def main():
        async with open_sandbox(policy="coding") as box, box.session(workspace=workspace) as session:
            await session.exec(f"import subprocess; job = subprocess.Popen(['sh', '-c', {line!r}])")
            with loop_on_a_core_of_its_own():
                async with busy_loop():
                    await anyio.sleep(0.05)
                    (workspace / "go").touch()
                    while not (workspace / "done").exists():
                        await anyio.sleep(0.1)

    with contextlib.ExitStack() as stack:
        if work == "hiding a secret":
            user = subprocess.Popen([sys.executable, "-c", USER], cwd=workspace)
            stack.enter_context(user)
            stack.callback(user.kill)
        run_async(main)


def test_an_idle_session_does_not_wake_the_loop(run_async, workspace, monkeypatch):
    looks, real_sleep = [], loops.threads.sleep
    monkeypatch.setattr(
        loops.threads, "sleep", lambda seconds: (looks.append(seconds), real_sleep(seconds))[1]
    )

    async def main():
        async with open_sandbox(policy="coding") as box, box.session(workspace=workspace) as session:
            await session.exec(WRITE)
            assert looks
            with anyio.fail_after(PATIENCE):
                while looks:
                    looks.clear()
                    await anyio.sleep(0.2)

    run_async(main)
