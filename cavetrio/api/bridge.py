"""Runs the supervisor on a trio thread of its own, and carries work, results and cancellation across.

So deadlines fire and processes are killed even while the caller's own loop or thread is stalled.
"""

from __future__ import annotations

import contextvars
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import trio

from ..supervisor import endings
from ..supervisor.core import Supervisor

T = TypeVar("T")


class Errand(Generic[T]):
    def __init__(self, work: Callable[[], Awaitable[T]], bridge: Bridge, *, is_clean_up: bool) -> None:
        self._work = work
        self._bridge = bridge
        self._is_clean_up = is_clean_up
        self._scope = trio.CancelScope()
        self._values: list[T] = []
        self._error: BaseException | None = None

    async def run(self, on_done: Callable[[], object]) -> None:
        try:
            with self._scope:
                self._values.append(await self._work())
        except BaseException as error:  # whatever it is, the caller must hear of it
            self._error = error
        on_done()

    def cancel(self) -> None:
        if not self._is_clean_up:
            self._bridge.soon(self._scope.cancel)

    def unwrap(self) -> T:
        if self._values:
            return self._values.pop()
        if self._error is None and self._is_clean_up:
            return None  # type: ignore[return-value]  # closing the sandbox has cleaned up already
        raise self._error or endings.closed()


class Bridge:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._owner = os.getpid()
        self._running = threading.Event()
        self._lock = threading.RLock()  # a finalizer may close the bridge at any moment
        self._on_exit: list[Callable[[], object]] | None = []
        self._failure = ""
        self._thread = threading.Thread(target=self._run_thread, name="cavetrio", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            raise endings.host_exhausted(error) from None
        self._running.wait()
        if self._on_exit is None:
            self._thread.join()
            raise endings.host_exhausted(self._failure)

    def _run_thread(self) -> None:
        try:
            trio.run(self._serve)
        except Exception as error:
            if self._running.is_set():
                raise
            self._failure = str(error.__cause__ or error)
        finally:
            with self._lock:
                callbacks, self._on_exit = self._on_exit or [], None
            self._running.set()
            for callback in callbacks:
                callback()

    async def _serve(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        async with trio.open_nursery() as self._nursery:
            await self._nursery.start(self._supervisor.serve)
            self._running.set()

    def submit(
        self, work: Callable[[], Awaitable[T]], on_done: Callable[[], object], *, shield: bool
    ) -> Errand[T]:
        """`on_done` is called, from any thread, once the work has ended or turns out never to start."""
        errand = Errand(work, self, is_clean_up=shield)
        context = contextvars.copy_context()  # for spans and host functions, as if in the caller's task

        def start() -> None:
            try:
                context.run(lambda: self._nursery.start_soon(errand.run, on_done, name="call"))
            except RuntimeError:  # the nursery has closed
                on_done()

        if not self.soon(start):
            on_done()
        return errand

    def soon(self, function: Callable[[], object]) -> bool:
        if os.getpid() != self._owner:
            return False  # a fork of the host has no such thread
        try:
            self._token.run_sync_soon(function)
        except trio.RunFinishedError:
            return False
        return True

    def close(self, on_done: Callable[[], object]) -> None:
        if os.getpid() == self._owner:
            with self._lock:
                if self._on_exit is not None:
                    self._on_exit.append(on_done)
                    self.soon(self._supervisor.close)
                    return
        on_done()

    def join(self) -> None:
        """After `close` has reported, this takes no time."""
        self._thread.join()
