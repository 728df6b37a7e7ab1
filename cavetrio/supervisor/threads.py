"""Runs the supervisor's blocking work."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import trio

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


async def in_thread(
    function: Callable[[*Arguments], T], *arguments: *Arguments, abandon_on_cancel: bool = False
) -> T:
    """Not under trio's default limiter: the host's threads may hold all of that while they wait for us."""
    has_started = False

    def run() -> T:
        nonlocal has_started
        has_started = True
        return function(*arguments)

    try:
        return await trio.to_thread.run_sync(
            run, abandon_on_cancel=abandon_on_cancel, limiter=trio.CapacityLimiter(1)
        )
    except RuntimeError:
        if has_started:
            raise
    return function(*arguments)  # the machine has no room for a thread, and a stall is better than a failure
