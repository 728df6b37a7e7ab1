"""Shares the loop between a connection that never has to wait and the host's other tasks."""

from __future__ import annotations

import time

from .. import loops

_SECONDS = 0.001
_FEWEST_STEPS = 4  # the time may have passed in a wait for something else, which a short exchange often has


class Turn:
    """The work done on a stream since it last let other tasks run.

    To yield costs a whole pass of the loop, which on a busy host is milliseconds, so a turn is timed.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._ends = 0.0

    def restart(self) -> None:
        """For a task that is about to wait anyway."""
        self._steps = 0

    async def step(self) -> None:
        """Counts a small piece of work, and lets other tasks run if the turn is over."""
        self._steps += 1
        if self._steps == 1:
            self._ends = time.monotonic() + _SECONDS
        elif self._steps >= _FEWEST_STEPS and time.monotonic() > self._ends:
            self.restart()
            await loops.checkpoint()
