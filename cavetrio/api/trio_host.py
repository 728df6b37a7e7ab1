"""Under trio, the supervisor is part of the caller's task tree, and a call runs in the caller's own task."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import trio

from .. import loops
from .bridge import Bridge
from .dispatcher import Dispatcher

T = TypeVar("T")


class _SameTask:
    """The bridge that has nothing to cross. Work that must not be cancelled shields itself."""

    def __init__(self) -> None:
        self.soon = loops.current_loop().call_soon

    def run(self, work: Callable[[], Awaitable[T]], *, shield: bool = False) -> Awaitable[T]:
        return loops.protected(work)


@asynccontextmanager
async def serving(dispatcher: Dispatcher) -> AsyncIterator[Bridge]:
    failure: BaseException | None = None
    try:
        async with trio.open_nursery() as nursery:
            try:
                nursery.start_soon(dispatcher.serve)
                yield _SameTask()
            except BaseException as error:
                failure = error  # raised outside, or the nursery would wrap the caller's error in a group
            finally:
                dispatcher.close()
    except BaseException:
        if failure is None or isinstance(failure, trio.Cancelled):
            raise  # that cancellation may be the nursery's own, after a fault in the supervisor
    if failure is not None:
        raise failure
