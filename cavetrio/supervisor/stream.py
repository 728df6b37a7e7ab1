"""A job that runs in the background while its caller reads its events."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

import trio

from .call import run_call
from .job import Job
from .result import Event, Result
from .transcript import Transcript

if TYPE_CHECKING:
    from .core import Runner, Supervisor


class Stream:
    def __init__(self, supervisor: Supervisor, job: Job, runner: Runner = run_call) -> None:
        self._job = job
        job.listener = self._until_taken
        self._transcript = Transcript(job)
        self._has_news = trio.Event()
        self._was_taken = trio.Event()
        self._done = trio.Event()
        self._outcome: Result | Exception = Result()
        # The reader takes from here on its own thread, so that cancelling a wait can lose no event.
        self.ready: deque[Event | Exception | None] = deque()
        self._has_concluded = False
        supervisor.nursery.start_soon(self._run, supervisor, runner)

    async def _run(self, supervisor: Supervisor, runner: Runner) -> None:
        try:
            with trio.CancelScope(shield=True):  # closing the sandbox stops the job, with its own error
                self._outcome = await supervisor.run(self._job, runner, self._transcript)
        except Exception as error:
            self._outcome = error
        self._done.set()
        self._has_news.set()

    async def _until_taken(self) -> None:
        self._was_taken = trio.Event()
        self._has_news.set()
        await self._was_taken.wait()

    async def refill(self) -> None:
        """Wait for more in `ready`. After the result or the error comes None."""
        pending = self._transcript.undelivered
        while not (pending or self._done.is_set()):
            self._has_news = trio.Event()
            await self._has_news.wait()
        self.ready += pending
        pending.clear()
        self._was_taken.set()
        if self._done.is_set():
            if not self._has_concluded:
                self.ready.append(
                    Event("result", self._outcome) if isinstance(self._outcome, Result) else self._outcome
                )
            self._has_concluded = True
            self.ready.append(None)

    async def stop(self) -> None:
        """Returns once nothing that the job started still runs."""
        self._job.stop("cancelled")
        with trio.CancelScope(shield=True):
            await self._done.wait()

    @property
    def is_done(self) -> bool:
        return self._done.is_set()

    def result(self) -> Result:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome
