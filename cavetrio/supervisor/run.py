"""A request in flight."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from ..loops import CancelScope
from .outcome import StopReason
from .request import Request
from .transcript import Transcript

# Told of a transcript's new events. Until it returns, nothing more is read from the worker.
Listener = Callable[[], Awaitable[None]]


class Run:
    """A request, the transcript of what has come of it so far, and the means to stop it."""

    def __init__(
        self, request: Request, transcript: Transcript | None = None, listener: Listener | None = None
    ) -> None:
        self.request = request
        self.transcript = transcript or Transcript(request, is_streamed=listener is not None)
        self.listener = listener
        self.stopped: StopReason | None = None
        self._scope: CancelScope | None = None

    def stoppable(self, scope: CancelScope) -> CancelScope:
        """Make this the scope that `stop` cancels from here on."""
        self._scope = scope
        if self.stopped:
            scope.cancel()
        return scope

    def stop(self, reason: StopReason) -> None:
        """End it from outside the task that runs it."""
        self.stopped = self.stopped or reason
        if self._scope:
            self._scope.cancel()
