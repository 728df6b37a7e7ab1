"""Under asyncio, the supervisor runs on the caller's loop, and each call in a task of its own.

`Task.cancel` passes through every shield. So it is the caller's task that takes it, however often it comes,
while the call's task is cancelled through its scope and cleans up undisturbed.
"""

from __future__ import annotations

import asyncio
import contextvars
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import anyio

from .. import loops
from ..errors import CallRefused
from ..loops.with_asyncio import on_native_cancel
from ..supervisor.host_functions import call_here
from .bridge import Bridge, BridgeTask
from .dispatcher import Dispatcher

T = TypeVar("T")


@asynccontextmanager
async def serving(dispatcher: Dispatcher) -> AsyncIterator[Bridge]:
    bridge, has_ended = _OwnTasks(dispatcher), _Completion()
    task = bridge.start(dispatcher.serve(), has_ended)
    try:
        yield bridge
    finally:
        if dispatcher.supervisor.is_ours:
            bridge.soon(dispatcher.close)
            await has_ended.wait(lambda: None)
            if not task.cancelled():
                task.result()


class _OwnTasks:
    """The bridge from a caller's task to one of ours. It also serves callers on another thread's loop."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._loop = asyncio.get_running_loop()
        self._owner = os.getpid()
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds them only weakly

    async def run(self, work: Callable[[], Awaitable[T]], *, shield: bool = False) -> T:
        task, done = BridgeTask(work, is_clean_up=shield), _Completion()
        if os.getpid() != self._owner:
            pass  # a fork of the host must leave its parent's sandbox alone
        elif asyncio.get_running_loop() is self._loop:
            self.start(task.run(done.set), done)
            await done.wait(task.cancel)
        elif self._loop.is_running() and self.soon(lambda: self.start(task.run(done.set), done)):
            await done.wait(partial(self.soon, task.cancel))
        elif not self._loop.is_closed():
            message = "the event loop that opened the sandbox is not running"
            raise CallRefused("cave_sandbox_closed", message, "Open a sandbox on the loop that uses it.")
        return task.unwrap()

    def start(self, work: Coroutine[Any, Any, None], done: _Completion) -> asyncio.Task[None]:
        context = contextvars.copy_context()
        # A host that cancels tasks which it did not start is shutting down, and may go on to wait for them.
        context.run(on_native_cancel.set, self._dispatcher.close)
        task = self._loop.create_task(work, name="cavetrio", context=context)
        self._tasks.add(task)
        task.add_done_callback(partial(self._forget, done))
        return task

    def _forget(self, done: _Completion, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if task.cancelled():  # before its first step
            self._dispatcher.close()
        done.set()

    def soon(self, function: Callable[[], object]) -> bool:
        if os.getpid() != self._owner or self._loop.is_closed():
            return False
        if asyncio._get_running_loop() is self._loop:
            self._loop.call_soon(function)
        else:
            self._loop.call_soon_threadsafe(function)
        return True


class _Completion:
    """Says that a task of ours has ended, to a task that may be on another loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._is_set = False
        self._future: asyncio.Future[None] = self._loop.create_future()

    def set(self) -> None:
        if asyncio.get_running_loop() is not self._loop:
            with suppress(RuntimeError):  # that loop has closed
                self._loop.call_soon_threadsafe(self.set)
        elif not self._is_set:
            self._is_set = True
            if not self._future.done():
                self._future.set_result(None)

    async def wait(self, on_cancel: Callable[[], object]) -> None:
        """A cancellation goes on up only once it is set, however often that is repeated."""
        try:
            await self._future
        except asyncio.CancelledError:
            on_cancel()
            with anyio.CancelScope(shield=True):  # or a cancelled scope of the host's would spin the loop
                while not self._is_set:
                    self._future = self._loop.create_future()
                    with suppress(asyncio.CancelledError):
                        await self._future
            raise


async def call_in_a_plain_task(function: Callable[[], Any]) -> Any:
    """Run a host function outside our scopes, so that it is cancelled once, as asyncio code expects."""
    done = loops.new_event()
    task = asyncio.get_running_loop().create_task(_without_exiting(function))
    task.add_done_callback(lambda _: done.set())
    try:
        await done.wait()
    except asyncio.CancelledError:
        task.cancel()
        with loops.cancel_scope(shield=True):
            await done.wait()
        if not task.cancelled():
            task.exception()  # nobody is left to tell
        raise
    if task.cancelled():
        raise RuntimeError("it was cancelled on the host")
    return task.result()


async def _without_exiting(function: Callable[[], Any]) -> Any:
    try:
        return await call_here(function)
    except SystemExit as error:  # it would stop the host's loop
        raise RuntimeError("it tried to exit") from error
