"""The loops that the proxy is tested on. The tests' own clients and servers always run on trio."""

import asyncio
import threading
from contextlib import contextmanager

import trio
import trio.testing

from cavetrio import loops

_PASSES = 50  # more than the proxy needs to act on what has reached it


class SameLoop:
    """The test's own trio loop."""

    async def run(self, function, *arguments):
        await function(*arguments)

    async def settle(self, cushion):
        await trio.testing.wait_all_tasks_blocked(cushion)


class AsyncioThread:
    """An asyncio loop in another thread."""

    def __init__(self, loop):
        self._loop = loop

    async def run(self, function, *arguments):
        """Runs it on that loop. A cancellation is passed on by a scope, as the supervisor's is."""
        token, done, scopes = trio.lowlevel.current_trio_token(), trio.Event(), []
        cancelled = threading.Event()

        async def run_in_scope():
            with loops.cancel_scope() as scope:
                scopes.append(scope)
                if cancelled.is_set():
                    scope.cancel()
                await function(*arguments)

        future = asyncio.run_coroutine_threadsafe(run_in_scope(), self._loop)
        future.add_done_callback(lambda _: token.run_sync_soon(done.set))
        try:
            await done.wait()
        finally:
            if not done.is_set():
                cancelled.set()
                self._loop.call_soon_threadsafe(lambda: [scope.cancel() for scope in scopes])
                with trio.CancelScope(shield=True):
                    await done.wait()
            future.result()

    async def settle(self, cushion):
        async def let_others_run():
            for _ in range(_PASSES):
                await asyncio.sleep(0)

        await trio.testing.wait_all_tasks_blocked(cushion)
        await self.run(let_others_run)
        await trio.testing.wait_all_tasks_blocked()


@contextmanager
def asyncio_thread():
    loop, errors = asyncio.new_event_loop(), []
    loop.set_exception_handler(lambda _, context: errors.append(context))
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield AsyncioThread(loop)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        left = asyncio.all_tasks(loop)
        loop.close()
    assert (errors, left) == ([], set())


PROXY_LOOP = trio.lowlevel.RunVar("PROXY_LOOP", default=SameLoop())


async def settle(cushion=0.0):
    """Waits until the clients, the servers and the proxy have all done what they can."""
    await PROXY_LOOP.get().settle(cushion)
