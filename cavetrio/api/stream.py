"""A request that runs in the background while its caller reads its events."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Self

from .. import loops
from ..errors import CallRefused
from ..results import Event, Result
from ..supervisor.request import Request
from ..supervisor.run import Run
from .bridge import Bridge

# What may wait for a slow reader before the worker is made to wait too.
_MOST_EVENTS = 256
_MOST_BYTES = 256 << 10


class Stream:
    """The supervisor's side of `Events`."""

    def __init__(self, request: Request) -> None:
        self._run = Run(request, listener=self._offer)
        self._undelivered = self._run.transcript.undelivered
        self._readers = loops.WaitQueue()
        self._writer = loops.WaitQueue()
        self._done = loops.new_event()
        self._outcome: Result | Exception = Result()
        # The reader takes from here on its own thread, so that cancelling a wait can lose no event.
        self.ready: deque[Event | Exception] = deque()
        self.has_concluded = False  # the result or the error has been put in `ready`

    async def perform(self, perform: Callable[[Run], Awaitable[Result]]) -> None:
        try:
            with loops.cancel_scope(shield=True):  # closing the sandbox stops the run, with its own error
                self._outcome = await loops.protected(lambda: perform(self._run))
        except Exception as error:
            self._outcome = error
        self._hand_over()
        outcome = self._outcome
        self.ready.append(Event("result", outcome) if isinstance(outcome, Result) else outcome)
        self.has_concluded = True
        self._done.set()
        self._readers.wake_all()

    async def _offer(self) -> None:
        self._readers.wake_all()
        if len(self._undelivered) >= _MOST_EVENTS or sum(map(_size, self._undelivered)) >= _MOST_BYTES:
            await self._writer.wait()

    def _hand_over(self) -> None:
        self.ready += self._undelivered
        self._undelivered.clear()
        self._writer.wake_all()

    async def refill(self) -> None:
        """Wait for more in `ready`, or for the end."""
        while not (self._undelivered or self.ready or self.has_concluded):
            await self._readers.wait()
        self._hand_over()

    async def stop(self) -> None:
        """Returns once nothing that the request started still runs."""
        self._run.stop("cancelled")
        with loops.cancel_scope(shield=True):
            await self._done.wait()

    def result(self) -> Result:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


def _size(event: Event) -> int:
    text = event.data.message if event.kind == "progress" else event.data
    return len(text) if isinstance(text, str | bytes) else 0


class Events:
    """A running call's events, in order. The last is the result; a failure is raised in its place."""

    def __init__(self, stream: Stream, bridge: Bridge) -> None:
        self._stream = stream
        self._bridge = bridge

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        stream = self._stream
        while True:
            has_concluded = stream.has_concluded  # read first: the supervisor's thread may be adding the end
            try:
                event = stream.ready.popleft()
            except IndexError:
                pass
            else:
                if isinstance(event, Event):
                    return event
                raise event
            if has_concluded:
                raise StopAsyncIteration
            try:
                await self._bridge.run(stream.refill)
            except CallRefused:
                if not stream.has_concluded:  # otherwise the sandbox has just closed, and the end is ready
                    raise

    async def cancel(self) -> Result:
        """End the call, and return its result so far."""
        await self._bridge.run(self._stream.stop, shield=True)
        return self._stream.result()
