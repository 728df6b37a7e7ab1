"""Lets a thread sleep in such a way that others can tell, without its help, when it needs to run.

A Python thread that is denied the interpreter's lock cannot ask for it. So all that would wake such a thread
is also in one epoll for the whole process, which an event loop can watch.
"""

from __future__ import annotations

import ctypes
import os
import select
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_AT_ONCE = 1e-9  # no time at all would disarm the timer
_Setting = ctypes.c_long * 4  # a timer's interval and first expiry, each in seconds and nanoseconds

_libc = ctypes.PyDLL(None, use_errno=True)  # keeps the interpreter's lock, which may be hard to get back
_demand: select.epoll | None = None
_holders = 0
_watchers: Counter[int] = Counter()  # of each descriptor in it
_sharing = threading.Lock()


@contextmanager
def demand() -> Iterator[select.epoll]:
    """An epoll that is readable while the thread of any `Sleeper` is awake, or has a reason to wake."""
    global _demand, _holders
    with _sharing:
        held = _demand = _demand or select.epoll()
        _holders += 1
    try:
        yield held
    finally:
        with _sharing:
            _holders -= held is _demand  # in a fork, it is the parent's
            if held is _demand and not _holders:
                _demand = None
                held.close()


def _leave_to_the_parent() -> None:
    global _demand, _holders, _sharing
    if _demand:
        _demand.close()
    _watchers.clear()
    _demand, _holders, _sharing = None, 0, threading.Lock()


os.register_at_fork(after_in_child=_leave_to_the_parent)


class Sleeper:
    """One thread's wait for its descriptors, a timeout or `wake`. Other threads may only call `wake`."""

    def __init__(self) -> None:
        self._events = select.poll()
        self._watched: set[int] = set()
        self._ringing = threading.Lock()  # keeps the alarm from being closed meanwhile
        self._holding = ExitStack()
        with ExitStack() as on_failure:
            self._demand = on_failure.enter_context(self._holding).enter_context(demand())
            self._alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            on_failure.callback(os.close, self._alarm)
            self._timer: int = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
            if self._timer < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            on_failure.pop_all()
        self.watch(self._alarm)
        self.watch(self._timer)
        self._set_timer(_AT_ONCE)  # the thread starts awake

    def watch(self, descriptor: int) -> None:
        """Wake when it is readable. `ignore` it before it is closed."""
        self._events.register(descriptor, select.POLLIN)
        self._watched.add(descriptor)
        # It may be there already. If the kernel has no room, the thread still wakes when it gets a turn.
        with _sharing, suppress(OSError):
            _watchers[descriptor] += 1
            self._demand.register(descriptor, select.EPOLLIN)

    def ignore(self, descriptor: int) -> None:
        self._watched.remove(descriptor)
        self._events.unregister(descriptor)
        with _sharing, suppress(FileNotFoundError):
            _watchers[descriptor] -= 1
            if not _watchers[descriptor]:
                self._demand.unregister(descriptor)

    def sleep(self, seconds: float | None = None) -> bool:
        """Returns whether `wake` has been called since the last sleep."""
        self._set_timer(0 if seconds is None else max(seconds, _AT_ONCE))
        ready = dict(self._events.poll())
        self._set_timer(_AT_ONCE)  # it stands for the work in hand, once the cause of that has been read
        return self._alarm in ready and bool(os.eventfd_read(self._alarm))

    def _set_timer(self, seconds: float) -> None:
        """It is readable from its expiry until it is set again."""
        setting = _Setting(0, 0, *divmod(round(seconds * 1e9), 10**9))
        _libc.timerfd_settime(self._timer, 0, setting, None)

    def wake(self) -> None:
        with self._ringing:
            if self._alarm >= 0:
                os.eventfd_write(self._alarm, 1)

    def close(self) -> None:
        for descriptor in list(self._watched):
            self.ignore(descriptor)
        with self._ringing:
            alarm, self._alarm = self._alarm, -1
        os.close(alarm)
        os.close(self._timer)
        self._holding.close()
