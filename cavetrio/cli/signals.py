"""Runs a command's async half, which a signal may cancel."""

from __future__ import annotations

import signal
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")


def run_until_signalled(work: Callable[[], Awaitable[T]]) -> T:
    """Run the work until it ends, or Ctrl-C, SIGTERM or SIGHUP cancels it.

    The exit waits until its processes have gone.
    """
    import trio

    endings: list[T | BaseException] = []

    async def watch(scope: trio.CancelScope, signals: Any) -> None:
        endings.append(SystemExit(128 + await anext(signals)))
        scope.cancel()

    async def supervise() -> None:
        watched = [
            each
            for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
            if signal.getsignal(each) != signal.SIG_IGN or each == signal.SIGINT
        ]
        with trio.open_signal_receiver(*watched) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch, nursery.cancel_scope, signals)
                try:
                    endings.append(await work())
                except Exception as error:
                    endings.append(error)
                nursery.cancel_scope.cancel()

    trio.run(supervise)
    if isinstance(endings[0], BaseException):
        raise endings[0]
    return endings[0]
