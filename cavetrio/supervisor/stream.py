"""A job that runs in the background while its caller reads its events."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

import trio

from ..results import Event, Result
from .call import run_call
from .job import Job
from .transcript import Transcript

if TYPE_CHECKING:
    from .core import Runner, Supervisor

# What may wait for a slow reader before the worker is made to wait too.
_MOST_EVENTS = 256
_MOST_BYTES = 256 << 10


class Stream:
    def __init__(self, supervisor: Supervisor, job: Job, runner: Runner = run_call) -> None:
        self._job = job
        job.listener = self._offer
        self._transcript = Transcript(job)
        self._readers = trio.lowlevel.ParkingLot()
        self._writer = trio.lowlevel.ParkingLot()
        self._done = trio.Event()
        self._outcome: Result | Exception = Result()
        # The reader takes from here on its own thread, so that cancelling a wait can lose no event.
        self.ready: deque[Event | Exception] = deque()
        self.has_concluded = False  # the result or the error has been put in `ready`
        supervisor.nursery.start_soon(self._run, supervisor, runner)

    async def _run(self, supervisor: Supervisor, runner: Runner) -> None:
        try:
            with trio.CancelScope(shield=True):  # closing the sandbox stops the job, with its own error
                self._outcome = await supervisor.run(self._job, runner, self._transcript)
        except Exception as error:
            self._outcome = error
        self._hand_over()
        outcome = self._outcome
        self.ready.append(Event("result", outcome) if isinstance(outcome, Result) else outcome)
        self.has_concluded = True
        self._done.set()
        self._readers.unpark_all()

    async def _offer(self) -> None:
        self._readers.unpark_all()
        waiting = self._transcript.undelivered
        if len(waiting) >= _MOST_EVENTS or sum(map(_size, waiting)) >= _MOST_BYTES:
            await self._writer.park()

    def _hand_over(self) -> None:
        self.ready += self._transcript.undelivered
        self._transcript.undelivered.clear()
        self._writer.unpark_all()

    async def refill(self) -> None:
        """Wait for more in `ready`, or for the end."""
        while not (self._transcript.undelivered or self.ready or self.has_concluded):
            await self._readers.park()
        self._hand_over()

    async def stop(self) -> None:
        """Returns once nothing that the job started still runs."""
        self._job.stop("cancelled")
        with trio.CancelScope(shield=True):
            await self._done.wait()

    def result(self) -> Result:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


def _size(event: Event) -> int:
    text = event.data.message if event.kind == "progress" else event.data
    return len(text) if isinstance(text, str | bytes) else 0
