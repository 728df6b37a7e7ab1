"""Waiting for a thread from a loop, even a busy one.

A busy loop lets go of the interpreter's lock at each poll and has it back at once, so no other thread ever
gets a turn. Whoever needs a thread therefore holds the loop still, now and then, while that thread works.
"""

from __future__ import annotations

import contextvars
import os
import resource
import select
import threading
import time
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from .running import (
    cancel_scope,
    checkpoint_if_cancelled,
    current_loop,
    move_on_after,
    new_event,
    sleep,
    wait_readable,
)
from .waiting import Semaphore

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# In seconds.
_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.02
_SLICE = 0.0002
_LONGEST_LOAN = 0.003
_ROUND_TRIP = 0.001  # in which a thread that has asked another process usually has its answer
_BUSY_SHARE = 0.5  # of the time, above which a loop counts as busy


class _Lender(threading.local):
    """A loop's thread, as a lender of the interpreter: whether it is busy, and how much time it can spare."""

    def __init__(self) -> None:
        self._is_busy = False
        self._credit = _LONGEST_LOAN
        self._credited = time.monotonic()
        self._start_measuring()

    def _start_measuring(self) -> None:
        self._since, self._cpu, self._sleeps = time.monotonic(), time.thread_time(), _count_sleeps()

    def is_busy(self) -> bool:
        """Judged by the time since it was last asked, or last lent."""
        if (passed := time.monotonic() - self._since) >= _FIRST_PAUSE:
            cpu, sleeps = self._cpu, self._sleeps
            self._start_measuring()
            # On a crowded machine, even a loop that never sleeps gets a small share of a core.
            self._is_busy = self._cpu - cpu > _BUSY_SHARE * passed or self._sleeps == sleeps
        return self._is_busy

    def lend(self, wait_until_done: Callable[[float], bool], patience: float) -> bool:
        """`lend_interpreter`, given a function that waits for so many seconds at most."""
        began = last_active = time.monotonic()
        self._credit = min(self._credit + began - self._credited, _LONGEST_LOAN)
        is_done, cpu = wait_until_done(0), _cpu_of_other_threads()
        while not is_done and time.monotonic() < min(began + self._credit, last_active + patience):
            is_done, before, cpu = wait_until_done(_SLICE), cpu, _cpu_of_other_threads()
            if cpu - before > _SLICE / 10:
                last_active = time.monotonic()
        self._credited = time.monotonic()
        self._credit -= self._credited - began
        self._start_measuring()
        return is_done


def _count_sleeps() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def _cpu_of_other_threads() -> float:
    return time.process_time() - time.thread_time()


_lender = _Lender()


def lend_interpreter(is_done: Callable[[], bool], patience: float = _SLICE) -> bool:
    """Hold the loop still while other threads work, for half of its time at most. True if they are done.

    It also ends once they have been idle for `patience` seconds.
    """

    def wait_until_done(seconds: float) -> bool:
        if seconds:
            time.sleep(seconds)
        return is_done()

    return _lender.lend(wait_until_done, patience)


async def lend_on_demand(demand: int, is_needed: Callable[[], bool]) -> None:
    """Keep a busy loop from starving other threads, which have work whenever `demand` is readable.

    It returns when there is such work and `is_needed` says no.
    """
    own = os.dup(demand)  # a loop lets only one task wait for each descriptor
    try:
        readable = select.poll()
        readable.register(own, select.POLLIN)
        pause, patience = _FIRST_PAUSE, _ROUND_TRIP
        while is_needed():
            began = time.monotonic()
            await wait_readable(own)
            if not _lender.is_busy():
                # The threads get their turns anyway, so the loop looks less often while their work goes on.
                is_new_work = time.monotonic() - began > _LONGEST_PAUSE
                pause = _FIRST_PAUSE if is_new_work else min(2 * pause, _LONGEST_PAUSE)
                await sleep(pause)
            elif lend_interpreter(lambda: not readable.poll(0), patience):
                patience = _ROUND_TRIP
            else:
                pause, patience = _FIRST_PAUSE, _SLICE
                await sleep(pause)
    finally:
        os.close(own)


class ThreadEvent:
    """A flag that any thread can set, and that tasks wait for on the loop where it was made."""

    def __init__(self) -> None:
        self._loop = current_loop()
        self._event = new_event()
        self._flag = threading.Event()

    def set(self) -> None:
        self._flag.set()
        self._loop.call_soon(self._event.set)

    def is_set(self) -> bool:
        return self._flag.is_set()

    async def wait(self) -> None:
        pause, patience = _FIRST_PAUSE, _ROUND_TRIP
        while not self.is_set():
            if _lender.is_busy():
                if _lender.lend(self._flag.wait, patience):
                    return
                pause, patience = _FIRST_PAUSE, _SLICE
            with move_on_after(pause):
                await self._event.wait()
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
