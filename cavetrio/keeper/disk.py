"""How much a call has added to the host's folders.

It is at most what its processes have written, which the kernel counts for nothing, but which includes
overwriting. It is also at most what the files in those folders have grown by, which takes a walk. So the
folders are looked at only once the first figure is large. What the call has emptied or removed is set against
the second.
"""

from __future__ import annotations

import os
import time
import weakref

from ..linux.processes import proc_field, read_proc
from ..wire import packets
from . import size_notes
from .growth import Baseline, Credit, Survey, identity
from .held_files import HeldFiles
from .tree import PAGE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .growth import Identity
    from .tree import ProcessState

_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, which no new file's times are behind
_PARTS = 16  # one such part of the limit is written before the first walk, and between two
# Seconds of walking in one look: at first and while the disk is filling, and otherwise.
_LONG_STRETCH, _SHORT_STRETCH = 0.025, 0.0015


class DiskGauge:
    """A gauge of the bytes that one call has added to the host's folders."""

    def __init__(self, limit: int, folders: list[str], scratch: str | None, notes: int | None) -> None:
        """`scratch` is where the cell's own filesystem is mounted, whose files are counted elsewhere.

        `notes` is the pipe of `size_notes`.
        """
        self._notes = notes
        self._part = limit // _PARTS
        self._folders = folders
        self._scratch = scratch
        self._roots: list[int] = []  # descriptors, as the host may rename or remove a folder
        weakref.finalize(self, packets.close_all, self._roots)
        self._roots.extend(os.open(folder, os.O_PATH) for folder in folders)
        self._paths = [f"/proc/self/fd/{root}" for root in self._roots]
        self._filesystems = {os.fstat(root).st_dev: root for root in self._roots}
        # Only a filesystem on a block device is sure to count the pages that a process dirties.
        self._counts_pages = all(map(os.major, self._filesystems))

    def reset(self) -> None:
        """Start on a new process tree."""
        for folder, root in zip(self._folders, self._roots, strict=True):
            if not os.fstat(root).st_nlink and os.path.isdir(folder):  # scratch space is made anew
                fresh = os.open(folder, os.O_PATH)
                os.dup2(fresh, root, inheritable=False)
                os.close(fresh)
        self._written = self._last_total = 0
        while self._notes is not None and list(size_notes.receive(self._notes)):
            pass  # they are about the last tree's files
        self._credit = Credit()
        self.begin()

    def begin(self) -> None:
        """Count from now."""
        self._baseline = Baseline(time.clock_gettime_ns(_FILE_CLOCK), self._credit.files)
        self._used_before = self._disk_used()
        self._survey: Survey | None = None
        self._grown: dict[Identity, tuple[str, int]] = {}  # by the last walk, and among held files since
        self._unseen = self._seen_late = 0
        self._last_figures = (0, 0)
        self._written_at_survey = self._written_at_detour = self._credit_at_survey = 0
        self._places: set[str] = set()

    def has_passed(self, allowance: int, tree: list[ProcessState], orphans_written: int) -> bool:
        if not self._roots:
            return False
        self._take_notes()
        total = orphans_written + sum(map(self._written_by, tree))
        self._written += max(total - self._last_total, 0)  # it falls when nobody waits for a child
        written, self._last_total, unseen_writes = self._written, total, 0
        if not self._counts_pages:
            # There a write shows only when it has returned, and one through a mapping only as page faults.
            unseen_writes = self._disk_growth()
            written = max(written, min(unseen_writes, PAGE * sum(process.faults for process in tree)))
        figures = written, unseen_writes
        if max(figures) <= min(self._part, allowance) or (figures == self._last_figures and not self._survey):
            return False
        self._last_figures = figures
        held = HeldFiles(tree, os.stat(self._scratch).st_dev if self._scratch else None)
        growing = self._growth_of(held)
        if not self._counts_pages:
            gains = (space - self._credit.files.get(file, 0) for file, (_, space) in growing.items())
            written = max(written, sum(gain for gain in gains if gain > 0))
        self._grown |= growing
        self._places |= held.places
        has_gaps = held.has_gaps
        if not self._exceeds(growing, allowance) and (survey := self._walk(written, allowance, held)):
            found = survey.grown | growing
            if self._exceeds(found, allowance):
                # A walk can meet temporary files that never existed together.
                growing |= self._measure_again(found)
                has_gaps |= _sum(growing) < _sum(found) // 2
            else:
                growing = found
            has_gaps |= survey.has_gaps
        self._estimate_unseen(written)
        if written <= allowance:
            return False
        self._take_notes()  # of what the call has removed during this look
        # Where files may be hidden from us, the growth of the whole filesystem has to stand in for theirs.
        return self._exceeds(growing, allowance) or (has_gaps and self._disk_growth() > allowance)

    def _take_notes(self) -> None:
        if self._notes is None:
            return
        for file, space, changed, discards in size_notes.receive(self._notes):
            if changed < self._baseline.since:
                self._credit.add_unchanged(file, space)
            elif discards:
                self._credit.add_changed(file, space - max(self._written, self._last_figures[0]))

    def _exceeds(self, grown: dict[Identity, tuple[str, int]], allowance: int) -> bool:
        return self._unseen + _sum(grown) > allowance + self._credit.total

    def _measure_again(self, found: dict[Identity, tuple[str, int]]) -> dict[Identity, tuple[str, int]]:
        """Measure the files again, leaving out those that have gone."""
        still = {}
        for file, (path, _) in found.items():
            try:
                status = os.stat(path)
            except OSError:
                continue
            if identity(status) == file:
                still[file] = path, self._baseline.growth_of(path, status)
        return still

    def _growth_of(self, held: HeldFiles) -> dict[Identity, tuple[str, int]]:
        growing = {file: last for file, last in self._grown.items() if file[1] in held.nameless}
        for file, (path, status) in held.files.items():
            growing[file] = path, self._baseline.growth_of(path, status)
        return growing

    def _walk(self, written: int, allowance: int, held: HeldFiles) -> Survey | None:
        """Walk on, if a walk is due. Returns it if it has ended, or has found enough."""
        stretch = _LONG_STRETCH
        if self._survey is None:
            since_survey = written - self._written_at_survey
            # A credit that is newer than the last walk may be for a file that has lost nothing.
            spent = self._unseen + _sum(self._grown) - self._credit_at_survey
            room = allowance - spent if self._baseline.is_complete else 0
            if since_survey <= max(room, min(self._part, allowance)):
                return None
            self._survey = Survey(self._baseline, self._paths)
            self._survey.look_next_in(self._take_likely_places())
            self._written_at_survey, self._credit_at_survey = written, self._credit.total
        elif min(written, self._disk_growth()) <= allowance:
            stretch = _SHORT_STRETCH
        elif written - self._written_at_detour > allowance // 2:
            # In a large tree, the walk may have passed the folder that is filling.
            self._survey.look_next_in(self._take_likely_places())
            self._written_at_detour = written
        survey, until = self._survey, time.thread_time() + stretch
        for count, _ in enumerate(survey.steps):
            if count % 64 == 0 and time.thread_time() > until:
                return survey if self._exceeds(survey.grown, allowance) or survey.has_gaps else None
        self._grown = survey.grown | self._growth_of(held)
        self._survey, self._baseline.is_complete = None, True
        return survey

    def _take_likely_places(self) -> list[str]:
        """The folders where the call has lately been at work, and those where its files have grown."""
        assert self._survey
        places, self._places = self._places, set()
        places |= {os.path.dirname(path) for path, _ in (self._grown | self._survey.grown).values()}
        own = (*(folder + "/" for folder in self._folders), *(path + "/" for path in self._paths))
        return [place for place in places if (place + "/").startswith(own)]

    def _estimate_unseen(self, written: int) -> None:
        """Bound what older files gained before they were first seen, by the least of three figures."""
        if late := self._baseline.seen_late - self._seen_late:
            self._seen_late += late
            self._unseen = max(self._unseen, min(self._unseen + late, written, self._disk_growth()))

    def _written_by(self, process: ProcessState) -> int:
        try:
            counters = read_proc(process.folder + "/io")
        except OSError:
            return 0
        dirtied = proc_field(counters, b"write_bytes")
        return dirtied if self._counts_pages else max(dirtied, proc_field(counters, b"wchar"))

    def _disk_growth(self) -> int:
        return self._disk_used() - self._used_before

    def _disk_used(self) -> int:
        spaces = map(os.statvfs, self._filesystems.values())
        return sum((space.f_blocks - space.f_bfree) * space.f_frsize for space in spaces)


def _sum(grown: dict[Identity, tuple[str, int]]) -> int:
    return sum(growth for _, growth in grown.values())
