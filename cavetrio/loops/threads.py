"""Waiting for a thread from a loop, even a busy one.

A busy loop lets go of the interpreter's lock at each poll and has it back at once, so no other thread ever
gets a turn. Whoever waits for a thread therefore holds the loop still, now and then, while that thread works.
"""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from .running import cancel_scope, checkpoint_if_cancelled, current_loop, move_on_after, new_event
from .waiting import Semaphore

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# In seconds.
_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.02
_SLICE = 0.0002
_LONGEST_LOAN = 0.005  # what the interpreter lets any thread keep its lock for
_BUSY_SHARE = 0.3  # of the time, above which a loop counts as busy

_lender = threading.local()


def lend_interpreter(is_done: Callable[[], bool]) -> None:
    """Hold the loop still while other threads work, for half of its time at most."""
    began = time.monotonic()
    if began < getattr(_lender, "next_loan", 0.0):
        return
    while not is_done() and time.monotonic() < began + _LONGEST_LOAN:
        before = _cpu_of_other_threads()
        time.sleep(_SLICE)
        if _cpu_of_other_threads() - before < _SLICE / 10:
            break  # they wait for something else
    _lender.next_loan = 2 * time.monotonic() - began


def _cpu_of_other_threads() -> float:
    return time.process_time() - time.thread_time()


class ThreadEvent:
    """A flag that any thread can set, and that tasks wait for on the loop where it was made."""

    def __init__(self) -> None:
        self._loop = current_loop()
        self._event = new_event()
        self._is_set = False

    def set(self) -> None:
        self._is_set = True
        self._loop.call_soon(self._event.set)

    def is_set(self) -> bool:
        return self._is_set

    async def wait(self) -> None:
        pause = _FIRST_PAUSE
        while not self._is_set:
            began, cpu_before = time.monotonic(), time.thread_time()
            with move_on_after(pause):
                await self._event.wait()
            if time.thread_time() - cpu_before > _BUSY_SHARE * (time.monotonic() - began):
                lend_interpreter(self.is_set)
                pause = _FIRST_PAUSE
            else:
                pause = min(2 * pause, _LONGEST_PAUSE)


async def in_thread(
    function: Callable[[*Arguments], T], *arguments: *Arguments, abandon_on_cancel: bool = False
) -> T:
    """Call it in a new thread. No pool is used, since the host's threads may fill one while they wait for us.

    Once it has started, a cancellation waits for it unless `abandon_on_cancel` says otherwise.
    """
    await checkpoint_if_cancelled()
    return await _call_in_thread(lambda: function(*arguments), abandon_on_cancel)


async def in_limited_thread(places: Semaphore, function: Callable[[], T]) -> T:
    """`in_thread`, once it has a place. A cancellation abandons the thread, which keeps its place."""
    await checkpoint_if_cancelled()
    loop = current_loop()

    def call_and_release() -> T:
        try:
            return function()
        finally:
            loop.call_soon(places.release)

    await places.acquire()
    return await _call_in_thread(call_and_release, abandon_on_cancel=True)


async def _call_in_thread(function: Callable[[], T], abandon_on_cancel: bool) -> T:
    done = ThreadEvent()
    values: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            values.append(function())
        except BaseException as error:
            errors.append(error)
        done.set()

    thread = threading.Thread(
        target=contextvars.copy_context().run, args=[run], name="cavetrio work", daemon=True
    )
    try:
        thread.start()
    except RuntimeError:
        return function()  # the machine has no room for a thread, and a stall beats a failure
    with cancel_scope(shield=not abandon_on_cancel):
        await done.wait()
    thread.join()
    if errors:
        raise errors.pop()
    return values.pop()
