"""The shapes that trio's objects and anyio's have in common."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Protocol, Self, TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class HasDescriptor(Protocol):
    """A socket, or the like."""

    def fileno(self) -> int: ...


class CancelScope(Protocol):
    """A block that can be cancelled. Once it is, every wait inside it raises, unless that is shielded."""

    deadline: float

    @property
    def cancelled_caught(self) -> bool: ...
    @property
    def cancel_called(self) -> bool: ...
    def cancel(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None, /
    ) -> bool: ...


class TaskStarter(Protocol):
    """Something that owns tasks."""

    def start_soon(
        self, function: Callable[[*Arguments], Coroutine[Any, Any, object]], /, *arguments: *Arguments
    ) -> object: ...


class Nursery(TaskStarter, Protocol):
    """A block that owns tasks, and ends only once they all have."""

    @property
    def cancel_scope(self) -> CancelScope: ...


class Flag(Protocol):
    """A flag that tasks can wait for. It is set once, on the loop's own thread."""

    def set(self) -> None: ...
    def is_set(self) -> bool: ...
    def wait(self) -> Awaitable[object]: ...


class Loop(Protocol):
    """One running event loop."""

    def call_soon(self, function: Callable[[], object]) -> bool:
        """Have the loop call this, from any thread. False if the loop has ended."""


class Library(Protocol):
    """What `with_trio` and `with_asyncio` each provide."""

    @property
    def cancellation(self) -> type[BaseException]: ...
    def protected(self, work: Callable[[], Awaitable[T]], /) -> Awaitable[T]: ...
    def cancel_scope(self, *, deadline: float = ..., shield: bool = ...) -> CancelScope: ...
    def open_nursery(self) -> AbstractAsyncContextManager[Nursery]: ...
    def new_event(self) -> Flag: ...
    def current_time(self) -> float: ...
    def current_loop(self) -> Loop: ...
    def sleep(self, seconds: float, /) -> Awaitable[None]: ...
    def checkpoint_if_cancelled(self) -> Awaitable[None]: ...
    def wait_readable(self, source: int | HasDescriptor, /) -> Awaitable[None]: ...
    def wait_writable(self, sink: int | HasDescriptor, /) -> Awaitable[None]: ...
    def notify_closing(self, descriptor: int | HasDescriptor, /) -> None: ...
