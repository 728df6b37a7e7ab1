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
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from .types import Flag, HasDescriptor, Loop

# Set by whoever starts a task, and inherited by that task's children. It should end them by their scopes.
on_native_cancel: ContextVar[Callable[[], object]] = ContextVar("on_native_cancel")

T = TypeVar("T")

cancellation = asyncio.CancelledError
cancel_scope = anyio.CancelScope
open_nursery = anyio.create_task_group

# Not anyio's waits: one that ends unregisters its descriptor's number, even if that was closed meanwhile and
# another task now waits for a new descriptor of the same number. That task would never wake.
_Watch = tuple[asyncio.AbstractEventLoop, int, bool]  # the loop, the descriptor, and whether for writing
_waiters: dict[_Watch, asyncio.Future[bool]] = {}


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


def protected(work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
    return work()  # `asyncio.run` turns Ctrl-C into a cancellation


def current_loop() -> Loop:
    return _AsyncioLoop()


def new_event() -> Flag:
    return _AsyncioEvent()


def current_time() -> float:
    return asyncio.get_running_loop().time()


def sleep(seconds: float) -> Awaitable[None]:
    end = current_time() + seconds
    return _outlast(lambda: asyncio.sleep(end - current_time()))


def checkpoint_if_cancelled() -> Awaitable[None]:
    return _outlast(anyio.lowlevel.checkpoint_if_cancelled)


def wait_readable(source: int | HasDescriptor) -> Awaitable[None]:
    return _outlast(_wait_ready, source, False)


def wait_writable(sink: int | HasDescriptor) -> Awaitable[None]:
    return _outlast(_wait_ready, sink, True)


def notify_closing(descriptor: int | HasDescriptor) -> None:
    for writing in (False, True):
        _end_watch((asyncio.get_running_loop(), _number(descriptor), writing), False)


def _number(descriptor: int | HasDescriptor) -> int:
    return descriptor if isinstance(descriptor, int) else descriptor.fileno()


async def _wait_ready(descriptor: int | HasDescriptor, writing: bool) -> None:
    loop, number = asyncio.get_running_loop(), _number(descriptor)
    watch = loop, number, writing
    if number < 0:
        raise OSError(errno.EBADF, "the descriptor is closed")
    if watch in _waiters and not _waiters[watch].done():
        raise OSError(errno.EBUSY, "another task waits for this descriptor")
    (loop.add_writer if writing else loop.add_reader)(number, _end_watch, watch, True)
    waiter = _waiters[watch] = loop.create_future()
    try:
        is_ready = await waiter
    finally:
        if _waiters.get(watch) is waiter:
            _end_watch(watch, False)
    if not is_ready:
        raise OSError(errno.EBADF, "another task closed this descriptor")


def _end_watch(watch: _Watch, is_ready: bool) -> None:
    if (waiter := _waiters.pop(watch, None)) is not None:
        loop, number, writing = watch
        (loop.remove_writer if writing else loop.remove_reader)(number)
        if not waiter.done():
            waiter.set_result(is_ready)


async def _outlast(wait: Callable[..., Awaitable[object]], *arguments: object) -> None:
    task = asyncio.current_task()
    assert task is not None
    while True:
        earlier = task.cancelling()
        try:
            await wait(*arguments)
            return
        except asyncio.CancelledError as error:
            if not (report := on_native_cancel.get(None)):
                raise
            is_from_a_scope = "cancel scope" in str(error) and anyio.current_effective_deadline() == -math.inf
            # Requests that come before the task next runs share one error, and at most one is a scope's.
            native_requests = max(task.cancelling() - earlier, 1) - is_from_a_scope
            for _ in range(native_requests):
                task.uncancel()  # or anyio would no longer let its scopes catch their own
            if native_requests:
                report()
            if is_from_a_scope:
                raise
