"""How much memory a call's processes really use, each page counted once."""

from __future__ import annotations

from ..linux.processes import SIGKILL, proc_field, read_proc, send_signal, wait_for_exit
from .buffers import Buffers
from .roles import find_copy
from .tree import KIB, PAGE, ProcessState

_WORTH_MEASURING = 1.1  # growth in resident memory, since its shares were last added up
# The part of the limit by which a session may pass it for the sake of its sleeping copy, or while a step is
# being interrupted. With none, a step whose memory runs away would always lose the copy just before its need.
_LEEWAY = 1 / 8


class MemoryGauge:
    """A gauge of the memory that counts against one call's limit."""

    def __init__(self, limit: int, *, has_own_network: bool) -> None:
        self.peak = self.current = 0
        self.is_published = False  # to other cells, so that `current` must be kept up
        self.is_session = False
        self.is_interrupting = False
        self.limit = limit
        self._buffers = Buffers(has_own_network=has_own_network)
        self._resident_when_measured = self._resident_at_last_look = 0
        self.begin()

    def begin(self) -> None:
        self._shared_before = _machines_shared_memory()
        self._gained = self._faults = self._filled = 0

    def measure(self, live: list[ProcessState], scratch_used: int) -> int:
        """What counts against the limit. A session's sleeping copy is killed if it takes too much."""
        memory = self._measure_all(live, scratch_used)
        if memory <= self.limit or not self.is_session:
            return memory
        leeway = int(self.limit * _LEEWAY)
        if self.is_interrupting and memory <= self.limit + leeway:
            return self.limit
        if (copy := find_copy(live)) is None:
            return memory
        without_copy = memory - copy.unshared_memory()
        if without_copy <= self.limit and memory > self.limit + leeway:
            send_signal(copy.pid, SIGKILL)
            wait_for_exit(copy.pid)
        return without_copy

    def _measure_all(self, live: list[ProcessState], scratch_used: int) -> int:
        """The memory in use, or 0 while far below the limit: adding up shares walks every page table."""
        buffered = self._buffers.measure(live)
        resident = buffered + sum(process.resident + process.page_tables for process in live)
        if unseen := self._unseen_shared(live, scratch_used, self.limit - resident):
            return self._add_up_shares(live, buffered, unseen)
        # While it climbs, in steps; and once more when it has come to rest.
        margin = 1 if resident == self._resident_at_last_look else _WORTH_MEASURING
        has_grown = resident > self._resident_when_measured * margin
        self._resident_at_last_look, self.current = resident, min(self.current, resident)
        if self.is_published:
            self._resident_when_measured = min(self._resident_when_measured, resident)
        if len(live) == 1:
            self.peak = max(self.peak, resident)
        if resident <= self.limit and not (has_grown and (len(live) > 1 or self.is_published)):
            return 0
        self._resident_when_measured = resident
        return self._add_up_shares(live, buffered, 0)

    def _unseen_shared(self, live: list[ProcessState], scratch_used: int, room: int) -> int:
        """Shared pages that no page table shows, such as those filled by a child that has since ended.

        They are at most what the machine has gained, and at most what the tree's shared mappings can hold.
        """
        gained = _machines_shared_memory() - self._shared_before - scratch_used
        faults = sum(process.faults for process in live)
        # An object that is mapped only in part hides its size, but each page of it took a fault to fill.
        self._filled += max(min(gained - self._gained, (faults - self._faults) * PAGE), 0)
        self._gained, self._faults, self._filled = gained, faults, max(min(self._filled, gained), 0)
        if gained <= max(room, 0):
            return 0
        mappings = {inode: size for process in live for inode, size in process.shared_mappings().items()}
        return max(min(gained, sum(mappings.values())), self._filled) if mappings else 0

    def _add_up_shares(self, live: list[ProcessState], buffered: int, least_shared: int) -> int:
        # Asked before the shares are read: by then a child may have left its parent's memory, not joined it.
        by_pid = {process.pid: process for process in live}
        distinct = [
            each for each in live if each.parent not in by_pid or not each.shares_memory(by_pid[each.parent])
        ]
        shares = [process.memory_share() for process in distinct]
        private, shared = sum(own for own, _ in shares), sum(shared for _, shared in shares)
        memory = buffered + private + max(shared, least_shared)
        self.peak, self.current = max(self.peak, memory), memory
        return memory


def _machines_shared_memory() -> int:
    return KIB * proc_field(read_proc("/proc/meminfo"), b"Shmem")
