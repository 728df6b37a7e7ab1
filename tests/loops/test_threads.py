import asyncio
import os
import threading
import time

import anyio
import pytest

from cavetrio import loops

pytestmark = pytest.mark.host_only
PATIENCE = 30


def test_the_value_or_the_error_comes_back_from_another_thread(run_async):
    async def main():
        assert await loops.in_thread(divmod, 7, 2) == (3, 1)
        assert await loops.in_thread(threading.get_ident) != threading.get_ident()
        with pytest.raises(ZeroDivisionError):
            await loops.in_thread(divmod, 7, 0)

    run_async(main)


def test_a_cancelled_task_starts_no_thread(run_async):
    async def main():
        calls = []
        with loops.cancel_scope() as scope:
            scope.cancel()
            await loops.in_thread(calls.append, "called")
        assert (scope.cancelled_caught, calls) == (True, [])

    run_async(main)


@pytest.mark.parametrize("abandon", [False, True])
def test_a_cancellation_waits_for_the_thread_unless_it_may_abandon_it(run_async, abandon):
    async def main():
        started, may_end, values = loops.ThreadEvent(), threading.Event(), []

        def work():
            started.set()
            return may_end.wait(PATIENCE)

        async def call():
            values.append(await loops.in_thread(work, abandon_on_cancel=abandon))

        async with loops.open_nursery() as nursery:
            nursery.start_soon(call)
            await started.wait()
            nursery.cancel_scope.cancel()
            if not abandon:
                with loops.cancel_scope(shield=True):
                    await loops.sleep(0.02)
                may_end.set()
        may_end.set()
        assert values == ([] if abandon else [True])

    run_async(main)


def test_with_no_room_for_a_thread_the_work_is_done_on_the_loop(run_async, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    async def main():
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            assert await loops.in_thread(threading.get_ident) == threading.get_ident()

    run_async(main)


def test_an_abandoned_thread_keeps_its_place_until_it_ends(run_async):
    async def main():
        places, may_end = loops.Semaphore(1), threading.Event()
        with loops.move_on_after(PATIENCE) as scope:
            loop = loops.current_loop()
            await loops.in_limited_thread(
                places, lambda: loop.call_soon(scope.cancel) and may_end.wait(PATIENCE)
            )
        assert not places.try_acquire()
        may_end.set()
        with anyio.fail_after(PATIENCE):
            assert await loops.in_limited_thread(places, lambda: "next") == "next"

    run_async(main)


@pytest.mark.parametrize("spin", [0.00005, 0.0005, 0.002])
def test_many_system_calls_finish_beside_a_task_that_keeps_the_loop_busy(spin):
    def work():
        return len([os.stat("/") for _ in range(20_000)])

    async def keep_busy():
        gives_up = time.monotonic() + PATIENCE
        while (now := time.monotonic()) < gives_up:
            while time.monotonic() < now + spin:
                pass
            await asyncio.sleep(0)

    async def main():
        busy = asyncio.create_task(keep_busy())
        assert await loops.in_thread(work) == 20_000
        assert not busy.done()
        busy.cancel()

    asyncio.run(main())
