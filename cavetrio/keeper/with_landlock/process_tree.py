"""Tells one cell's processes from all others by their mark, and kills them."""

from __future__ import annotations

import _thread
import os
import resource

from ...linux import processes
from ...linux.marks import RLIMIT_LOCKS, cell_mark

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterator

_MOST_WALKS = 4
# The list of a process's children can skip one while another is being reaped.
_orphans_lock = _thread.allocate_lock()


def first_mark() -> int:
    """Choose this keeper's first mark, far from other keepers'.

    Later marks count down from it, since a limit can only be lowered.
    """
    ceiling = resource.getrlimit(RLIMIT_LOCKS)[1]
    ceiling = 1 << 62 if ceiling == resource.RLIM_INFINITY else ceiling
    return ceiling - 1 - int.from_bytes(os.urandom(8)) % (ceiling // 2)


def _children_of_thread(pid: int, thread: int | str) -> list[int]:
    with open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as listing:
        return [int(child) for child in listing.readall().split()]


def _children(pid: int) -> Iterator[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return
    for thread in threads:
        try:
            yield from _children_of_thread(pid, thread)
        except OSError:
            continue  # it has just ended


def _own_children() -> list[int]:
    return _children_of_thread(os.getpid(), os.getpid())


def _has_ended(child: int) -> bool:
    """Ask without collecting it, which would take a traced child's stop from the thread that awaits it."""
    event = os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return event is not None and event.si_code != os.CLD_TRAPPED


def _signal_group_of(pid: int, number: int) -> None:
    """Signal a process's whole group at once, so that no fork slips past.

    Each worker has a session of its own.
    """
    try:
        group = os.getpgid(pid)
    except ProcessLookupError:
        return
    if group > 1 and group != os.getpgrp():
        processes.send_signal(-group, number)


def kill_descendants() -> None:
    """Kill every descendant of this process, which must be a subreaper.

    The calls that make new groups are no longer answered by then.
    """
    with _orphans_lock:
        while children := _own_children():
            for pid in children:
                _signal_group_of(pid, processes.SIGKILL)
                processes.send_signal(pid, processes.SIGKILL)
            for pid in children:
                os.waitpid(pid, 0)


class ProcessTree:
    """The processes that carry one cell's mark."""

    def __init__(self, mark: int) -> None:
        self.mark = mark
        self.is_dying = False  # the keeper then refuses it new process groups
        self._worker = 0

    def __contains__(self, pid: int) -> bool:
        return cell_mark(pid) == self.mark

    def admit(self, worker: int) -> None:
        resource.prlimit(worker, RLIMIT_LOCKS, (self.mark, self.mark))
        self._worker = worker

    def processes(self) -> list[int]:
        # The worker's line first: whatever drops out of it meanwhile is among the orphans by then.
        found = dict.fromkeys(self._with_descendants([self._worker]))
        seen: set[int] = set()
        for _ in range(_MOST_WALKS):  # likewise for an orphan's line
            with _orphans_lock:
                orphans = [pid for pid in _own_children() if pid not in seen]
            seen.update(orphans)
            if not (more := self._with_descendants(orphans)):
                break
            found |= dict.fromkeys(more)
        return list(found)

    def _with_descendants(self, roots: list[int]) -> list[int]:
        found = [pid for pid in roots if pid in self]
        for pid in found:
            found += _children(pid)
        return found

    def reap(self) -> list[tuple[int, int, resource.struct_rusage]]:
        with _orphans_lock:
            return [os.wait4(pid, 0) for pid in _own_children() if pid in self and _has_ended(pid)]

    def kill(self, *, but: Collection[int]) -> None:
        """Kill the processes, and wait until they have gone."""
        self.is_dying = True
        gone = set(but)
        while left := [pid for pid in self.processes() if pid not in gone]:
            for pid in filter(self.__contains__, left):
                _signal_group_of(pid, processes.SIGSTOP if but else processes.SIGKILL)
                processes.send_signal(pid, processes.SIGKILL)
            for pid in filter(self.__contains__, left):
                processes.wait_for_exit(pid)
            gone.update(left)
        self.is_dying = False
