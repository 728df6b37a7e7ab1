"""How a caller's work reaches the supervisor's loop, and how its result and its cancellation get across."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Generic, Protocol, TypeVar

from .. import loops
from ..supervisor import failures

T = TypeVar("T")


class Bridge(Protocol):
    """One for each kind of host: `trio_host`, `asyncio_host` and `thread_host`."""

    def run(self, work: Callable[[], Awaitable[T]], *, shield: bool = False) -> Awaitable[T]:
        """A cancellation goes on up only once the work has ended. Shielded work is not cancelled."""

    def soon(self, function: Callable[[], object]) -> object:
        """Have the supervisor's loop call this, unless it has ended."""


class BridgeTask(Generic[T]):
    """Work that runs in a task of its own, so that only its scope can cancel it."""

    def __init__(self, work: Callable[[], Awaitable[T]], *, is_clean_up: bool) -> None:
        self._work = work
        self._is_clean_up = is_clean_up
        self._is_cancelled = False
        self._scope: loops.CancelScope | None = None
        self._values: list[T] = []
        self._error: BaseException | None = None

    async def run(self, on_done: Callable[[], object]) -> None:
        try:
            with loops.cancel_scope() as self._scope:
                if self._is_cancelled:
                    self._scope.cancel()
                self._values.append(await self._work())
        except BaseException as error:  # whatever it is, the caller must hear of it
            self._error = error
        on_done()

    def cancel(self) -> None:
        """On the supervisor's loop."""
        if not self._is_clean_up:
            self._is_cancelled = True
            if self._scope:
                self._scope.cancel()

    def unwrap(self) -> T:
        if self._values:
            return self._values.pop()
        if self._error is None and self._is_clean_up:
            return None  # type: ignore[return-value]  # closing the sandbox has cleaned up already
        raise self._error or failures.closed()
