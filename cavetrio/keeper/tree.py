"""What /proc says of a call's processes."""

from __future__ import annotations

import os

from ..linux.processes import ProcStat, proc_field, read_proc, share_memory

PAGE = os.sysconf("SC_PAGE_SIZE")
KIB = 1024
_VAST = 4 << 30  # bytes of address space, whose page tables could take 8 MiB
_ANONYMOUS = b" /dev/zero (deleted)\n"


class ProcessState:
    """One process's parent, CPU time and memory, as /proc showed them at one moment."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.folder = f"/proc/{pid}"
        stat = ProcStat(self.folder)
        self.name = stat.name
        self.parent = stat.parent
        self.identity = (pid, stat.start_tick)
        self.start_tick = stat.start_tick
        self.own_ticks = stat.user_ticks + stat.system_ticks
        self.reaped_ticks = stat.reaped_ticks
        self.faults = stat.faults  # with those of the children that it has reaped
        self.threads = stat.threads
        self.is_live = stat.state != b"Z" or self.threads > 1
        if stat.state == b"Z" and self.is_live:
            # Once the first thread has left, the process's memory shows only under the others.
            self.folder += "/task/" + os.listdir(self.folder + "/task")[-1]
            stat = ProcStat(self.folder)
        self.resident = stat.resident_pages * PAGE
        # Reading a vast reservation fills page tables and nothing else.
        is_vast = stat.virtual_bytes > _VAST
        self.page_tables = KIB * proc_field(read_proc(self.folder + "/status"), b"VmPTE") if is_vast else 0

    def shares_memory(self, parent: ProcessState) -> bool:
        """Whether it runs in its parent's memory, as between a `vfork` and its `exec`."""
        try:
            return share_memory(self.pid, parent.pid)
        except OSError:
            # Containers refuse the question. A fork of its own would lack its parent's file pages.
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
        return KIB * private + self.page_tables, KIB * proc_field(shares, b"Pss_Shmem")

    def unshared_memory(self) -> int:
        """The bytes that would be freed if it ended."""
        try:
            shares = read_proc(self.folder + "/smaps_rollup")
        except OSError:
            return 0
        dirty = min(proc_field(shares, b"Private_Dirty"), proc_field(shares, b"Pss_Anon"))
        return KIB * dirty + self.page_tables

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


def look_at(pids: list[int]) -> list[ProcessState]:
    tree = []
    for pid in pids:
        try:
            tree.append(ProcessState(pid))
        except (OSError, IndexError):
            continue  # it has just ended
    return tree
