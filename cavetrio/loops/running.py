"""Passes each operation to the library of the loop that is running."""

from __future__ import annotations

import functools
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager

from .types import CancelScope, Flag, HasDescriptor, Library, Loop, Nursery, T


def is_trio() -> bool:
    """Whether this is a trio task. A program that has not imported trio has none."""
    lowlevel = getattr(sys.modules.get("trio"), "lowlevel", None)
    return lowlevel is not None and bool(lowlevel.in_trio_task())


@functools.cache
def _load(for_trio: bool) -> Library:
    if for_trio:
        from . import with_trio

        return with_trio
    from . import with_asyncio

    return with_asyncio


def _library() -> Library:
    return _load(is_trio())


def cancellation_type() -> type[BaseException]:
    return _library().cancellation


def protected(work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
    """Run work so that Ctrl-C can reach it only where it waits."""
    return _library().protected(work)


def cancel_scope(*, shield: bool = False) -> CancelScope:
    return _library().cancel_scope(shield=shield)


def move_on_at(deadline: float) -> CancelScope:
    """A scope that is cancelled at this `current_time`."""
    return _library().cancel_scope(deadline=deadline)


def move_on_after(seconds: float, *, shield: bool = False) -> CancelScope:
    library = _library()
    return library.cancel_scope(deadline=library.current_time() + seconds, shield=shield)


def open_nursery() -> AbstractAsyncContextManager[Nursery]:
    return _library().open_nursery()


def new_event() -> Flag:
    return _library().new_event()


def current_time() -> float:
    """The loop's own clock, which other processes do not share."""
    return _library().current_time()


def current_loop() -> Loop:
    return _library().current_loop()


def sleep(seconds: float) -> Awaitable[None]:
    return _library().sleep(seconds)


def checkpoint() -> Awaitable[None]:
    """Let other tasks run, and raise if this one has been cancelled."""
    return _library().sleep(0)


def checkpoint_if_cancelled() -> Awaitable[None]:
    return _library().checkpoint_if_cancelled()


def wait_readable(source: int | HasDescriptor) -> Awaitable[None]:
    """Raises OSError: EBADF after `notify_closing`, or EBUSY if another task waits for the same."""
    return _library().wait_readable(source)


def wait_writable(sink: int | HasDescriptor) -> Awaitable[None]:
    """Raises as `wait_readable` does."""
    return _library().wait_writable(sink)


def notify_closing(descriptor: int | HasDescriptor) -> None:
    """Wake the tasks that wait for a descriptor which is about to be closed."""
    _library().notify_closing(descriptor)
