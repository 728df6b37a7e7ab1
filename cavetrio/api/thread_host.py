"""For a host with no loop, the supervisor runs on a trio thread of its own."""

from __future__ import annotations

import contextvars
import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import trio

from .. import loops
from ..supervisor import failures
from .bridge import BridgeTask
from .dispatcher import Dispatcher

T = TypeVar("T")


class SupervisorThread:
    """The thread, and the means to give it work from any other."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._owner = os.getpid()
        self._running = threading.Event()
        self._lock = threading.RLock()  # a finalizer may close it at any moment
        self._on_exit: list[Callable[[], object]] | None = []
        self._failure = ""
        self._thread = threading.Thread(target=self._run_thread, name="cavetrio", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            raise failures.host_exhausted(error) from None
        self._running.wait()
        if self._on_exit is None:
            self._thread.join()
            raise failures.host_exhausted(self._failure)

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
        self._loop = loops.current_loop()
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._dispatcher.serve)
            self._running.set()

    def submit(self, task: BridgeTask[T], on_done: Callable[[], object]) -> None:
        """`on_done` is called, from any thread, once the work has ended or turns out never to start."""
        context = contextvars.copy_context()  # for spans and host functions, as if in the caller's task

        def start() -> None:
            try:
                context.run(lambda: self._nursery.start_soon(task.run, on_done, name="call"))
            except RuntimeError:  # the nursery has closed
                on_done()

        if not self.soon(start):
            on_done()

    def soon(self, function: Callable[[], object]) -> bool:
        return os.getpid() == self._owner and self._loop.call_soon(function)  # a fork has no such thread

    def begin_closing(self, on_done: Callable[[], object] = lambda: None) -> None:
        if os.getpid() == self._owner:
            with self._lock:
                if self._on_exit is not None:
                    self._on_exit.append(on_done)
                    self.soon(self._dispatcher.close)
                    return
        on_done()

    def close(self) -> None:
        closed = _Latch()
        self.begin_closing(closed.set)
        closed.wait(lambda: None)
        self._thread.join()


class BlockingBridge:
    """The bridge to that thread. Its `run` blocks, and so never yields."""

    def __init__(self, thread: SupervisorThread) -> None:
        self._thread = thread
        self.soon = thread.soon

    async def run(self, work: Callable[[], Awaitable[T]], *, shield: bool = False) -> T:
        task, done = BridgeTask(work, is_clean_up=shield), _Latch()
        self._thread.submit(task, done.set)
        done.wait(lambda: self.soon(task.cancel))
        return task.unwrap()


class _Latch:
    """A flag that the supervisor's thread sets, and whose wait outlasts Ctrl-C."""

    def __init__(self) -> None:
        self._is_set = False
        self._pending = threading.Lock()
        self._pending.acquire()

    def set(self) -> None:
        self._is_set = True
        self._pending.release()

    def wait(self, on_interrupt: Callable[[], object]) -> None:
        try:
            self._pending.acquire()
        except BaseException:  # Ctrl-C, or whatever else a signal handler raises
            on_interrupt()
            while not self._is_set:
                with suppress(KeyboardInterrupt):
                    self._pending.acquire()
            raise
