"""asyncio's own `Task.cancel`, which no shield of anyio's holds against."""

import asyncio
import socket
import threading

import pytest

from cavetrio import loops
from cavetrio.loops.with_asyncio import on_native_cancel

pytestmark = pytest.mark.host_only


async def start(function, reports):
    async def run():
        on_native_cancel.set(lambda: reports.append("cancelled"))
        return await function()

    task = asyncio.create_task(run())
    await asyncio.sleep(0)
    return task


@pytest.mark.parametrize("message", [None, "shutting down"])
@pytest.mark.parametrize("kind", ["event", "descriptor", "sleep", "thread"])
def test_a_shielded_wait_outlasts_it_and_reports_it(kind, message):
    async def main():
        event, flag, reports = loops.new_event(), threading.Event(), []
        waits = {
            "event": event.wait,
            "descriptor": lambda: loops.wait_readable(near),
            "sleep": lambda: loops.sleep(0.05),
            "thread": lambda: loops.in_thread(flag.wait, 30),
        }

        async def wait():
            with loops.cancel_scope(shield=True):
                await waits[kind]()
            with loops.move_on_after(0) as later:
                await loops.sleep(30)
            return later.cancelled_caught

        task = await start(wait, reports)
        task.cancel(message)
        await asyncio.sleep(0)
        assert (reports, task.done()) == (["cancelled"], False)
        event.set()
        flag.set()
        far.send(b"x")
        assert await task

    near, far = socket.socketpair()
    with near, far:
        asyncio.run(main())


@pytest.mark.parametrize("message", [None, "shutting down"])
@pytest.mark.parametrize("scope_first", [True, False])
def test_it_is_reported_even_if_a_scope_is_cancelled_in_the_same_pass(scope_first, message):
    async def main():
        scope, reports = loops.cancel_scope(), []

        async def wait():
            with loops.cancel_scope(shield=True), scope:
                await loops.sleep(30)
            return scope.cancelled_caught

        task = await start(wait, reports)
        steps = [scope.cancel, lambda: task.cancel(message)]
        for step in steps if scope_first else reversed(steps):
            step()
        await asyncio.wait([task])
        assert (task.cancelled(), reports) == (False, ["cancelled"])
        assert task.result()

    asyncio.run(main())


def test_with_nobody_to_report_to_it_cancels_as_usual():
    async def main():
        task = asyncio.ensure_future(loops.sleep(30))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())
