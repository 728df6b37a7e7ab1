"""Measures what a call's whole process tree uses, and names the limit that it has passed.

Resource limits cannot do this: they hold for one process, count reservations, and ignore root.
"""

from __future__ import annotations

import os
import resource

from ..linux.processes import proc_field, read_proc, share_memory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..wire.blueprint import Caps

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_KIB = 1024
_WORTH_MEASURING = 1.1  # growth in resident memory, since its shares were last added up
_DISK_NOISE = 1 << 20  # what others may free on the same filesystem while a call writes


class _Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.folder = f"/proc/{pid}"
        fields = _read_stat(self.folder)
        self.parent = int(fields[1])
        self.identity = (pid, fields[19])
        self.own_ticks = int(fields[11]) + int(fields[12])
        self.reaped_ticks = int(fields[13]) + int(fields[14])
        self.threads = int(fields[17])
        self.is_live = fields[0] != b"Z" or self.threads > 1
        if fields[0] == b"Z" and self.is_live:
            # Once the first thread has left, the process's memory shows only under the others.
            self.folder += "/task/" + os.listdir(self.folder + "/task")[-1]
            fields = _read_stat(self.folder)
        self.resident = int(fields[21]) * _PAGE

    def memory_share(self) -> int:
        """Its part of the memory that only swap could free. Pages that others map too are divided."""
        try:
            shares = read_proc(self.folder + "/smaps_rollup")
        except PermissionError:
            return self.resident
        except OSError:
            return 0  # it has just ended
        return _KIB * sum(proc_field(shares, name) for name in (b"Pss_Anon", b"Pss_Shmem", b"SwapPss"))


def _look_at(pids: list[int]) -> list[_Process]:
    tree = []
    for pid in pids:
        try:
            tree.append(_Process(pid))
        except (OSError, IndexError):
            continue  # it has just ended
    return tree


def _read_stat(folder: str) -> list[bytes]:
    return read_proc(folder + "/stat").rpartition(b")")[2].split()  # the name may hold anything


class Meter:
    def __init__(self, limits: Caps, host_folders: list[str], own_processes: int) -> None:
        """`own_processes` of the tree are the sandbox's, and do not count."""
        self._limits = limits
        self._own_processes = own_processes
        self._filesystems = {os.stat(folder).st_dev: folder for folder in host_folders}
        # Only a filesystem on a block device is sure to count the pages that a process dirties.
        on_blocks = all(os.major(device) for device in self._filesystems)
        self._write_counters = (b"write_bytes",) if on_blocks else (b"write_bytes", b"wchar")
        self.reset()

    def reset(self) -> None:
        """Start on a new tree."""
        self.cpu_seconds = 0.0
        self.peak_memory = 0
        self._cpu_before = 0.0
        self._was_full = False
        self._resident_when_measured = 0
        self._ticks: dict[tuple[int, bytes], int] = {}
        self._ticks_of_the_gone = 0
        self._written = 0
        self._reaped_before = self._reaped_seconds()
        self._written_before = self._written_by("/proc/self")
        self.begin()

    def begin(self) -> None:
        """Count the host's disk from now, not from when the worker began to wait."""
        self._used_before = self._host_disk_used()

    def begin_step(self, pids: list[int], scratch_is_full: bool) -> None:
        """Each step has its CPU time afresh, and a full disk must not end the step that clears it."""
        self._cpu_before = self._measure_cpu(_look_at(pids))
        self._was_full = scratch_is_full

    def check(self, pids: list[int], scratch_used: int, scratch_is_full: bool) -> str | None:
        tree = _look_at(pids)
        live = [process for process in tree if process.is_live]
        limits = self._limits
        if len(live) - self._own_processes > limits["processes"]:
            return "processes"
        if sum(process.threads for process in tree) - self._own_processes > limits["threads"]:
            return "threads"
        if self._measure_cpu(tree) - self._cpu_before > limits["cpu"]:
            return "cpu"
        if self._measure_memory(live) > limits["memory"]:
            return "memory"
        if (scratch_is_full and not self._was_full) or self._has_written(tree, limits["disk"] - scratch_used):
            return "disk"
        return None

    def adopted_seconds(self) -> float:
        return self._reaped_seconds() - self._reaped_before

    @staticmethod
    def _reaped_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    def _measure_cpu(self, tree: list[_Process]) -> float:
        # The kernel's count misses children that nobody waits for; ours, those that fit between two looks.
        ticks = {process.identity: process.own_ticks for process in tree}
        self._ticks_of_the_gone += sum(spent for who, spent in self._ticks.items() if who not in ticks)
        self._ticks = ticks
        own = sum(ticks.values())
        seen = (own + self._ticks_of_the_gone) / _TICKS_A_SECOND
        waited_for = (own + sum(process.reaped_ticks for process in tree)) / _TICKS_A_SECOND
        self.cpu_seconds = max(self.cpu_seconds, seen, waited_for + self.adopted_seconds())
        return self.cpu_seconds

    def _measure_memory(self, live: list[_Process]) -> int:
        """Adding up shares walks every page table, so it waits until the answer could matter."""
        resident = sum(process.resident for process in live)
        has_grown = resident > self._resident_when_measured * _WORTH_MEASURING
        if len(live) == 1:
            self.peak_memory = max(self.peak_memory, resident)
        if resident <= self._limits["memory"] and not (has_grown and len(live) > 1):
            return 0
        self._resident_when_measured = resident
        # Asked before the shares are read: by then a child may have left its parent's memory, not joined it.
        distinct = [process for process in live if not share_memory(process.pid, process.parent)]
        memory = sum(process.memory_share() for process in distinct)
        self.peak_memory = max(self.peak_memory, memory)
        return memory

    def _has_written(self, tree: list[_Process], allowance: int) -> bool:
        """Either figure alone is too high: writes count overwriting, and growth counts the neighbours."""
        if not self._filesystems:
            return False
        adopted = self._written_by("/proc/self") - self._written_before
        self._written = max(self._written, adopted + sum(self._written_by(each.folder) for each in tree))
        if self._written < allowance:
            return False
        return self._host_disk_used() - self._used_before >= allowance - min(_DISK_NOISE, allowance // 4)

    def _written_by(self, folder: str) -> int:
        if not self._filesystems:
            return 0
        try:
            counters = read_proc(folder + "/io")
        except OSError:
            return 0
        return max(proc_field(counters, name) for name in self._write_counters)

    def _host_disk_used(self) -> int:
        spaces = map(os.statvfs, self._filesystems.values())
        return sum((space.f_blocks - space.f_bfree) * space.f_frsize for space in spaces)
