"""Interrupts a step as Ctrl-C would, and ends the threads that it has started."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` turns each mask into enums, which is slow
import _thread
import os
import sys
import time
from contextlib import suppress
from typing import Any

_PATIENCE = 0.25  # seconds for the step's threads to end
# A pool's process that is interrupted in these would die holding a lock, and its pool could never close.
_FRAGILE = ("multiprocessing.synchronize", "multiprocessing.popen_fork")


class Interrupts:
    """A session's SIGINT handler, which raises KeyboardInterrupt only inside a step.

    A signal that comes just before a step is held until the step starts.
    """

    def __init__(self) -> None:
        self.has_come = False
        self._is_in_step = False
        self._owner = 0
        self._earlier_threads: set[Any] = set()
        _signal.signal(_signal.SIGINT, self._on_signal)
        self.leave_step()

    def _on_signal(self, _: int, frame: Any) -> None:
        self.has_come = True
        if os.getpid() == self._owner:
            if self._is_in_step:
                raise KeyboardInterrupt
        elif not (frame and frame.f_globals.get("__name__") in _FRAGILE):
            raise KeyboardInterrupt

    def prepare(self) -> None:
        """Get ready for the next step."""
        self.has_come, self._owner = False, os.getpid()
        self._earlier_threads = python_threads()

    def leave_step(self) -> None:
        # A call of ours that waits for the keeper, such as `stat`, would otherwise fail with EINTR.
        _signal.siginterrupt(_signal.SIGINT, False)
        self._is_in_step = False

    def enter_step(self) -> None:
        _signal.siginterrupt(_signal.SIGINT, True)
        self._is_in_step = True
        if self.has_come:
            raise KeyboardInterrupt

    def stop_threads(self) -> set[Any] | None:
        """Raise SystemExit in each of the step's threads. Returns them, or None if one has caught it.

        One that is blocked gets the exception when it wakes, before it runs another line.
        """
        import ctypes

        threads = python_threads() - self._earlier_threads
        reached = set()

        class Stop(SystemExit):
            """The exception that ends one of an interrupted step's threads."""

            def __init__(self) -> None:
                reached.add(_thread.get_ident())

        queues = _executor_queues()
        for thread in threads & set(queues):
            _cancel_waiting_work(queues[thread])
        for thread in threads - idle_executor_threads():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(Stop))
        threads -= set(queues)  # an executor's thread catches it, and is then idle
        deadline = time.monotonic() + _PATIENCE
        for thread in threads:
            thread._invoke_excepthook = lambda _: None
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return None if any(each.is_alive() and each.ident in reached for each in threads) else threads


def cancel_tasks(loop: Any, tasks: set[Any]) -> None:
    """Cancel some tasks of an asyncio loop that is not running, and wait for them."""
    if tasks:
        for task in tasks:
            task.cancel()
        loop.run_until_complete(sys.modules["asyncio"].gather(*tasks, return_exceptions=True))


def python_threads() -> set[Any]:
    """All that `threading` has started."""
    threading = sys.modules.get("threading")
    if not (_thread._count() and threading):
        return set()
    others = set(threading.enumerate()) - {threading.main_thread()}
    return {each for each in others if each.ident and not isinstance(each, threading._DummyThread)}


def idle_executor_threads() -> set[Any]:
    """Those of a ThreadPoolExecutor that wait for work."""
    if not (queues := _executor_queues()):
        return set()
    frames, loop = sys._current_frames(), sys.modules["concurrent.futures.thread"]._worker.__code__
    return {each for each in queues if each.ident in frames and frames[each.ident].f_code is loop}


def _executor_queues() -> dict[Any, Any]:
    module = sys.modules.get("concurrent.futures.thread")
    return (
        {thread: queue for thread, queue in module._threads_queues.items() if thread.is_alive()}
        if module
        else {}
    )


def _cancel_waiting_work(queue: Any) -> None:
    with suppress(sys.modules["queue"].Empty):
        while item := queue.get_nowait():
            item.future.cancel()
        queue.put(None)  # which tells the threads that their executor has shut down
