"""The operations under trio."""

from __future__ import annotations

import errno
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

from .types import HasDescriptor, Loop

T = TypeVar("T")

cancellation = trio.Cancelled
cancel_scope = trio.CancelScope
open_nursery = trio.open_nursery
new_event = trio.Event
current_time = trio.current_time
sleep = trio.sleep
checkpoint_if_cancelled = trio.lowlevel.checkpoint_if_cancelled
notify_closing = trio.lowlevel.notify_closing


class _TrioLoop:
    """A call of `trio.run`."""

    def __init__(self) -> None:
        self._token = trio.lowlevel.current_trio_token()

    def call_soon(self, function: Callable[[], object]) -> bool:
        try:
            self._token.run_sync_soon(function)
        except trio.RunFinishedError:
            return False
        return True


@trio.lowlevel.enable_ki_protection
async def protected(work: Callable[[], Awaitable[T]]) -> T:
    return await work()


def current_loop() -> Loop:
    return _TrioLoop()


def wait_readable(source: int | HasDescriptor) -> Awaitable[None]:
    return _with_os_errors(trio.lowlevel.wait_readable, source)


def wait_writable(sink: int | HasDescriptor) -> Awaitable[None]:
    return _with_os_errors(trio.lowlevel.wait_writable, sink)


async def _with_os_errors(wait: Callable[[Any], Awaitable[None]], descriptor: object) -> None:
    try:
        await wait(descriptor)
    except trio.ClosedResourceError as error:
        raise OSError(errno.EBADF, str(error)) from None
    except trio.BusyResourceError as error:
        raise OSError(errno.EBUSY, str(error)) from None
