"""Measures what a call's whole process tree uses, and names the limit that it has passed.

Resource limits cannot do this: they hold for one process, count reservations, and ignore root.
"""

from __future__ import annotations

import os

from ..linux.processes import proc_field, read_proc, share_memory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from resource import struct_rusage

    from ..wire.blueprint import Caps

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_KIB = 1024
_BLOCK = 512
_VAST = 4 << 30  # bytes of address space, whose page tables could take 8 MiB
_ANONYMOUS = b" /dev/zero (deleted)\n"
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
        # Reading a vast reservation fills page tables and nothing else.
        is_vast = int(fields[20]) > _VAST
        self.page_tables = _KIB * proc_field(read_proc(self.folder + "/status"), b"VmPTE") if is_vast else 0

    def shares_memory(self, parent: _Process) -> bool:
        """True between a `vfork` and its `exec`."""
        try:
            return share_memory(self.pid, parent.pid)
        except (
            OSError
        ):  # containers refuse the question. A fork of its own would lack its parent's file pages.
            return self.resident == parent.resident

    def memory_share(self) -> tuple[int, int]:
        """Its part of the private and the shared memory that only swap could free."""
        try:
            shares = read_proc(self.folder + "/smaps_rollup")
        except PermissionError:
            return self.resident, 0
        except OSError:
            return 0, 0  # it has just ended
        private = proc_field(shares, b"Pss_Anon") + proc_field(shares, b"SwapPss")
        return _KIB * private + self.page_tables, _KIB * proc_field(shares, b"Pss_Shmem")

    def shared_mappings(self) -> dict[bytes, int]:
        """For each shared anonymous object, by inode, how far into it this process maps."""
        sizes: dict[bytes, int] = {}
        try:
            with open(self.folder + "/maps", "rb") as maps:
                for span, _, offset, _, inode, *_ in (
                    line.split() for line in maps if line.endswith(_ANONYMOUS)
                ):
                    start, end = (int(each, 16) for each in span.split(b"-"))
                    sizes[inode] = max(sizes.get(inode, 0), int(offset, 16) + end - start)
        except OSError:
            pass  # it has just ended
        return sizes


def _machines_shared_memory() -> int:
    return _KIB * proc_field(read_proc("/proc/meminfo"), b"Shmem")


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
        self._resident_when_measured = self._resident_at_last_look = 0
        self._ticks: dict[tuple[int, bytes], int] = {}
        self._ticks_of_the_gone = 0
        self._written = 0
        self.orphans_seconds = 0.0
        self._orphans_written = 0
        self.begin()

    def begin(self) -> None:
        """Count the host's disk and shared memory from now, not from when the worker began to wait."""
        self._used_before = self._host_disk_used()
        self._shared_before = _machines_shared_memory()

    def begin_step(self, pids: list[int]) -> None:
        """Each step has its CPU time afresh."""
        self._cpu_before = self._measure_cpu(_look_at(pids))

    def excuse_full_disk(self) -> None:
        """After a rollback, until there is room again: it must not end the step that is to clear it."""
        self._was_full = True

    def check(self, pids: list[int], scratch_used: int, scratch_is_full: bool) -> str | None:
        self._was_full &= scratch_is_full
        tree = _look_at(pids)
        live = [process for process in tree if process.is_live]
        limits = self._limits
        if len(live) - self._own_processes > limits["processes"]:
            return "processes"
        if sum(process.threads for process in tree) - self._own_processes > limits["threads"]:
            return "threads"
        if self._measure_cpu(tree) - self._cpu_before > limits["cpu"]:
            return "cpu"
        if self._measure_memory(live, scratch_used) > limits["memory"]:
            return "memory"
        if (scratch_is_full and not self._was_full) or self._has_written(tree, limits["disk"] - scratch_used):
            return "disk"
        return None

    @property
    def figures(self) -> tuple[float, int]:
        """A step's CPU seconds, and the peak memory."""
        return self.cpu_seconds - self._cpu_before, self.peak_memory

    def add_orphan(self, usage: struct_rusage) -> None:
        """One that has ended, and that no process of the tree was left to wait for."""
        self.orphans_seconds += usage.ru_utime + usage.ru_stime
        self._orphans_written += usage.ru_oublock * _BLOCK

    def _measure_cpu(self, tree: list[_Process]) -> float:
        # The kernel's count misses children that nobody waits for; ours, those that fit between two looks.
        ticks = {process.identity: process.own_ticks for process in tree}
        self._ticks_of_the_gone += sum(spent for who, spent in self._ticks.items() if who not in ticks)
        self._ticks = ticks
        own = sum(ticks.values())
        seen = (own + self._ticks_of_the_gone) / _TICKS_A_SECOND
        waited_for = (own + sum(process.reaped_ticks for process in tree)) / _TICKS_A_SECOND
        self.cpu_seconds = max(self.cpu_seconds, seen, waited_for + self.orphans_seconds)
        return self.cpu_seconds

    def _measure_memory(self, live: list[_Process], scratch_used: int) -> int:
        """Adding up shares walks every page table, so it waits until the answer could matter."""
        resident = sum(process.resident + process.page_tables for process in live)
        # Shared pages that no page table shows, such as those filled by a child that has since ended, are
        # at most what the machine has gained, and at most what the tree's shared mappings can hold.
        gained = _machines_shared_memory() - self._shared_before - scratch_used
        if resident + gained > self._limits["memory"]:
            mappings = {inode: size for process in live for inode, size in process.shared_mappings().items()}
            if unseen := max(min(gained, sum(mappings.values())), 0):
                return self._add_up_shares(live, unseen)
        # While it climbs, in steps; and once more when it has come to rest.
        margin = 1 if resident == self._resident_at_last_look else _WORTH_MEASURING
        has_grown = resident > self._resident_when_measured * margin
        self._resident_at_last_look = resident
        if len(live) == 1:
            self.peak_memory = max(self.peak_memory, resident)
        if resident <= self._limits["memory"] and not (has_grown and len(live) > 1):
            return 0
        self._resident_when_measured = resident
        return self._add_up_shares(live, 0)

    def _add_up_shares(self, live: list[_Process], least_shared: int) -> int:
        # Asked before the shares are read: by then a child may have left its parent's memory, not joined it.
        by_pid = {process.pid: process for process in live}
        distinct = [
            each for each in live if each.parent not in by_pid or not each.shares_memory(by_pid[each.parent])
        ]
        shares = [process.memory_share() for process in distinct]
        memory = sum(own for own, _ in shares) + max(sum(shared for _, shared in shares), least_shared)
        self.peak_memory = max(self.peak_memory, memory)
        return memory

    def _has_written(self, tree: list[_Process], allowance: int) -> bool:
        """Either figure alone is too high: writes count overwriting, and growth counts the neighbours."""
        if not self._filesystems:
            return False
        self._written = max(
            self._written, self._orphans_written + sum(self._written_by(each.folder) for each in tree)
        )
        if self._written < allowance:
            return False
        return self._host_disk_used() - self._used_before >= allowance - min(_DISK_NOISE, allowance // 4)

    def _written_by(self, folder: str) -> int:
        try:
            counters = read_proc(folder + "/io")
        except OSError:
            return 0
        return max(proc_field(counters, name) for name in self._write_counters)

    def _host_disk_used(self) -> int:
        spaces = map(os.statvfs, self._filesystems.values())
        return sum((space.f_blocks - space.f_bfree) * space.f_frsize for space in spaces)
