"""Measures what a call's whole process tree uses, and names the limit that it has passed.

Resource limits cannot do this: they hold for one process, count reservations, and ignore root.
"""

from __future__ import annotations

import os

from ..linux.processes import proc_field, read_proc
from ..wire import layout
from .disk import DiskGauge
from .memory import MemoryGauge
from .tree import ProcessState, look_at

TYPE_CHECKING = False
if TYPE_CHECKING:
    from resource import struct_rusage

    from ..wire.blueprint import Blueprint, CellPlan
    from .totals import SessionTotals

TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
NOTABLE_WRITE = 1 << 16  # bytes; what has written less is not blamed for a full disk that it shares
_NOTABLE_WORK = 0.05  # CPU seconds, in which a step can fill a disk with empty files
_BLOCK = 512
_QUICKEST_LOOK, _SLOWEST_LOOK = 0.005, 0.05  # seconds
_SHARE_OF_A_CORE = 0.03


class Meter:
    """One cell's account of what its call has used, against each limit."""

    def __init__(
        self, blueprint: Blueprint, plan: CellPlan, host_folders: list[str], size_notes: int | None
    ) -> None:
        self._limits = plan
        self._own_processes = int(blueprint["role"] != "tools")  # a command's parent, or a session's copy
        self._has_own_network = blueprint["level"] == "namespaces"
        own_filesystem = layout.SCRATCH if blueprint["level"] == "namespaces" else None
        self._disk = DiskGauge(self._limits["disk"], host_folders, own_filesystem, size_notes)
        self._totals: SessionTotals | None = None
        self.reset()

    def reset(self) -> None:
        """Start on a new process tree."""
        self.cpu_seconds = 0.0
        self.memory = MemoryGauge(self._limits["memory"], has_own_network=self._has_own_network)
        self._cpu_before = 0.0
        self._was_full = False
        self._ticks: dict[tuple[int, int], int] = {}
        self._ticks_of_the_gone = 0
        self.orphans_seconds = 0.0
        self._orphans_written = self._written = self._lately_written = 0
        self._disk.reset()

    def begin(self) -> None:
        """Count the host's disk and shared memory from now, not from when the worker began to wait."""
        self._disk.begin()
        self.memory.begin()

    def begin_step(self, pids: list[int]) -> None:
        """Start counting a step's CPU time from zero."""
        self._cpu_before = self._measure_cpu(look_at(pids))

    def excuse_full_disk(self) -> None:
        """Ignore a full disk until there is room again, so that a step after a rollback can clear it."""
        self._was_full = True

    def start_disk_afresh(self) -> None:
        self._disk.reset()
        self._orphans_written = 0
        self.excuse_full_disk()

    def join_totals(self, totals: SessionTotals | None) -> None:
        if self._totals:
            self._totals.close()
        self._totals = totals

    def check(
        self, pids: list[int], scratch_used: int, scratch_is_full: bool, *, is_in_step: bool
    ) -> str | None:
        """The limit that the tree has passed, if any."""
        tree = look_at(pids)
        if self._measure_cpu(tree) - self._cpu_before > self._limits["cpu"]:
            return "cpu"
        if self._totals:  # so another of the session's cells may be the one that has filled the disk
            before, self._written = self._written, sum(map(bytes_written_by, tree))
            has_worked = is_in_step and self.figures[0] >= _NOTABLE_WORK
            self._lately_written = self._lately_written // 2 + max(self._written - before, 0)
            if scratch_is_full and not has_worked and self._lately_written < NOTABLE_WRITE:
                self.excuse_full_disk()
        return self.check_holdings(tree, self._own_processes, scratch_used, scratch_is_full)

    def check_holdings(
        self, tree: list[ProcessState], own_processes: int, scratch_used: int, scratch_is_full: bool
    ) -> str | None:
        """`check`, but for CPU time. So many of the processes are the sandbox's own."""
        self._was_full &= scratch_is_full
        live = [process for process in tree if process.is_live]
        allowed = [self._limits["memory"], self._limits["processes"], self._limits["threads"]]
        if self._totals:
            allowed = list(map(min, allowed, self._totals.room()))
        self.memory.limit, most_processes, most_threads = allowed
        processes = max(len(live) - own_processes, 0)
        threads = max(sum(process.threads for process in tree) - own_processes, 0)
        if processes > most_processes:
            return "processes"
        if threads > most_threads:
            return "threads"
        self.memory.is_published = self._totals is not None
        if self.memory.measure(live, scratch_used) > self.memory.limit:
            return "memory"
        if self._totals:
            self._totals.publish(min(self.memory.current, self.memory.limit), processes, threads)
        if scratch_is_full and not self._was_full:
            return "disk" if self._limits["scratch"] == self._limits["disk"] else "scratch"
        if self._disk.has_passed(self._limits["disk"] - scratch_used, tree, self._orphans_written):
            return "disk"
        return None

    @property
    def figures(self) -> tuple[float, int]:
        """A step's CPU seconds, and the peak memory."""
        return self.cpu_seconds - self._cpu_before, self.memory.peak

    def add_orphan(self, usage: struct_rusage) -> None:
        """Count a process that has ended with no process of the call left to wait for it."""
        self.orphans_seconds += usage.ru_utime + usage.ru_stime
        self._orphans_written += usage.ru_oublock * _BLOCK

    def _measure_cpu(self, tree: list[ProcessState]) -> float:
        # The kernel's count misses children that nobody waits for; ours, those that fit between two looks.
        ticks = {process.identity: process.own_ticks for process in tree}
        self._ticks_of_the_gone += sum(spent for who, spent in self._ticks.items() if who not in ticks)
        self._ticks = ticks
        own = sum(ticks.values())
        seen = (own + self._ticks_of_the_gone) / TICKS_A_SECOND
        waited_for = (own + sum(process.reaped_ticks for process in tree)) / TICKS_A_SECOND
        self.cpu_seconds = max(self.cpu_seconds, seen, waited_for + self.orphans_seconds)
        return self.cpu_seconds


def bytes_written_by(process: ProcessState) -> int:
    try:
        return proc_field(read_proc(process.folder + "/io"), b"wchar")
    except OSError:
        return 0


def pause_after_look(cost: float) -> float:
    """The seconds until the next look at running work, after one that took so much CPU time."""
    return max(_QUICKEST_LOOK, min(cost / _SHARE_OF_A_CORE, _SLOWEST_LOOK))
