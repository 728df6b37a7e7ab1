"""One piece of work, checked and ready to send."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import attrs
import trio

from .files import Workspace

if TYPE_CHECKING:
    from ..results import Usage
    from .host_functions import HostFunctions
    from .lane import Lane
    from .session import SessionState

Kind = Literal["describe", "call", "run", "step", "save"]


@attrs.define(eq=False)
class Job:
    lane: Lane
    kind: Kind
    name: str  # of the tool or the program
    request: dict[str, Any]  # what the worker gets
    timeout: float
    host_functions: HostFunctions
    workspace: str | None = None
    collect: Sequence[str] | None = None
    secrets: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    stdin: bytes | memoryview | None = None
    descriptors: Sequence[int] = ()  # sent with the request; the caller keeps and closes them
    # Told of the transcript's new events. Until it returns, nothing more is read from the worker.
    listener: Callable[[], Awaitable[None]] | None = None
    borrow_scratch: Callable[[], Awaitable[int]] | None = None  # a session's, for its commands
    known_files: Workspace = attrs.Factory(Workspace)
    connections: dict[tuple[str, int], None] = attrs.Factory(dict)  # an ordered set, filled as they are made
    session: SessionState | None = None  # in which it takes its turn
    usage: Usage | None = None  # for the record of a job whose cancellation leaves no result
    stopped: Literal["cancelled", "closed"] | None = None
    _scope: trio.CancelScope | None = None

    def stoppable(self, scope: trio.CancelScope | None = None) -> trio.CancelScope:
        """The scope that `stop` cancels from here on."""
        self._scope = scope or trio.CancelScope()
        if self.stopped:
            self._scope.cancel()
        return self._scope

    def stop(self, reason: Literal["cancelled", "closed"]) -> None:
        """End it from outside the task that runs it."""
        self.stopped = self.stopped or reason
        if self._scope:
            self._scope.cancel()
