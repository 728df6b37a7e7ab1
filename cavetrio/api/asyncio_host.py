"""The asyncio side of the bridge."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from ..supervisor.core import Supervisor
from ..supervisor.host_functions import OnHost, call_here
from .bridge import Bridge

if TYPE_CHECKING:
    from .sandbox import Runner

T = TypeVar("T")


@asynccontextmanager
async def beside_asyncio(supervisor: Supervisor) -> AsyncIterator[Runner]:
    bridge = Bridge(supervisor)

    async def run(work: Callable[[], Awaitable[T]], *, shield: bool = False) -> T:
        done = _Flag()
        errand = bridge.submit(work, done.set, shield=shield)
        await done.wait(errand.cancel)
        return errand.unwrap()

    try:
        yield run
    finally:
        closed = _Flag()
        bridge.close(closed.set)
        try:
            await closed.wait(lambda: None)
        finally:
            bridge.join()


class _Flag:
    """Set from the supervisor's thread."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._is_set = False
        self._future: asyncio.Future[None] = self._loop.create_future()

    def set(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self._is_set = True
        if not self._future.done():
            self._future.set_result(None)

    async def wait(self, on_cancel: Callable[[], object]) -> None:
        """A cancellation goes on up only once the flag is set, however often it is repeated."""
        try:
            await self._future
        except asyncio.CancelledError:
            on_cancel()
            while not self._is_set:
                self._future = self._loop.create_future()
                with suppress(asyncio.CancelledError):
                    await self._future
            raise


def on_running_loop() -> OnHost:
    loop = asyncio.get_running_loop()

    async def on_host(function: Callable[[], Any]) -> Any:
        token, done = trio.lowlevel.current_trio_token(), trio.Event()
        tasks: list[asyncio.Task[Any]] = []

        def start() -> None:  # in the context of the call, which `call_soon_threadsafe` copies
            tasks.append(loop.create_task(_without_exiting(function)))
            tasks[0].add_done_callback(lambda _: token.run_sync_soon(done.set))

        loop.call_soon_threadsafe(start)
        try:
            await done.wait()
        except trio.Cancelled:
            with trio.CancelScope(shield=True), suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(lambda: tasks[0].cancel())
                await done.wait()
                if not tasks[0].cancelled():
                    tasks[0].exception()  # nobody is left to tell
            raise
        if tasks[0].cancelled():
            raise RuntimeError("it was cancelled on the host")
        return tasks[0].result()

    return on_host


async def _without_exiting(function: Callable[[], Any]) -> Any:
    try:
        return await call_here(function)
    except SystemExit as error:  # it would stop the host's loop
        raise RuntimeError("it tried to exit") from error
