"""The operations under asyncio, by anyio.

No shield holds against `Task.cancel`, and hosts that shut down often cancel every task of the loop. So each
wait here outlasts such a cancellation, and reports it to `on_native_cancel`.
"""

from __future__ import annotations

import asyncio
import errno
import math
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import anyio
import anyio.lowlevel

from .types import Event, HasDescriptor, Loop

# Set by whoever starts a task, and inherited by that task's children. It should end them by their scopes.
on_native_cancel: ContextVar[Callable[[], object]] = ContextVar("on_native_cancel")

cancel_scope = anyio.CancelScope
open_nursery = anyio.create_task_group
notify_closing = anyio.notify_closing


class _AsyncioLoop:
    """An asyncio event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    def call_soon(self, function: Callable[[], object]) -> bool:
        try:
            self._loop.call_soon_threadsafe(function)
        except RuntimeError:
            return False
        return True


class _AsyncioEvent(asyncio.Event):
    """An event whose wait only a scope can cancel."""

    async def wait(self) -> Any:
        await _outlast(super().wait)


def current_loop() -> Loop:
    return _AsyncioLoop()


def new_event() -> Event:
    return _AsyncioEvent()


def current_time() -> float:
    return asyncio.get_running_loop().time()


def sleep(seconds: float) -> Awaitable[None]:
    end = current_time() + seconds
    return _outlast(lambda: asyncio.sleep(end - current_time()))


def checkpoint_if_cancelled() -> Awaitable[None]:
    return _outlast(anyio.lowlevel.checkpoint_if_cancelled)


def wait_readable(source: int | HasDescriptor) -> Awaitable[None]:
    return _outlast(anyio.wait_readable, source)


def wait_writable(sink: int | HasDescriptor) -> Awaitable[None]:
    return _outlast(anyio.wait_writable, sink)


async def _outlast(wait: Callable[..., Awaitable[object]], *arguments: object) -> None:
    while True:
        try:
            await wait(*arguments)
        except anyio.ClosedResourceError as error:
            raise OSError(errno.EBADF, str(error)) from None
        except anyio.BusyResourceError as error:
            raise OSError(errno.EBUSY, str(error)) from None
        except asyncio.CancelledError as error:
            is_from_a_scope = error.args and anyio.current_effective_deadline() == -math.inf
            if is_from_a_scope or not (report := on_native_cancel.get(None)):
                raise
            report()
            if task := asyncio.current_task():
                task.uncancel()  # or anyio would no longer let its scopes catch their own
        else:
            return
