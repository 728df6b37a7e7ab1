"""How much the files in some folders have grown since a moment, with no record of them from before it."""

from __future__ import annotations

import os
import stat

from ..linux.paths import birth_time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable, Iterator

    Identity = tuple[int, int]  # device and inode

_BLOCK = 512
_SMALL = 4096  # bytes; a large tree's small files take no entry each


def identity(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


def space_of(status: os.stat_result) -> int:
    """The bytes that a file takes, without its holes, or the room that is set aside beyond its end."""
    return min(status.st_blocks * _BLOCK, status.st_size + _SMALL)


class Baseline:
    """The size of each older file when it was first seen.

    A newer one counts from nothing, and so does one in `credited`, whose old size the call has been given.
    """

    def __init__(self, since: int, credited: Container[Identity]) -> None:
        self._credited = credited
        self.since = since  # in nanoseconds, by the clock that stamps files
        self.is_complete = False
        self.seen_late = 0  # the size of older files that had already changed when they were first seen
        self._sizes: dict[Identity, int] = {}

    def growth_of(self, path: str, status: os.stat_result) -> int:
        space, has_changed = space_of(status), status.st_ctime_ns >= self.since
        # Asked first, as a new file can have the inode of an older one that was removed.
        if identity(status) in self._credited or (has_changed and birth_time(path) >= self.since):
            return space
        if (before := self._sizes.get(identity(status))) is not None:
            return max(space - before, 0)
        if self.is_complete:
            return max(space - _SMALL, 0)
        if has_changed or space > _SMALL:
            self._sizes[identity(status)] = space
        self.seen_late += space if has_changed else 0
        return 0


class Credit:
    """What the files that a call has opened for writing, moved or removed held before it did.

    The call may add that much more, and is charged in full for what is left of those files. So it gains
    only what they have really lost.
    """

    def __init__(self) -> None:
        self.files: dict[Identity, int] = {}
        self.total = 0
        self._for_changed = 0

    def add_unchanged(self, file: Identity, space: int) -> None:
        """Credit a file that is as it was when the count began."""
        if file not in self.files:
            self.files[file] = space
            self.total += space

    def add_changed(self, file: Identity, not_its_own: int) -> None:
        """Credit a new or changed file with what it holds beyond all that the call has written.

        Only the largest counts, since on some filesystems a call can copy a file without writing.
        """
        if file not in self.files and not_its_own > self._for_changed:
            self.files[file] = not_its_own
            self.total += not_its_own - self._for_changed
            self._for_changed = not_its_own


class Survey:
    """One walk through the folders, which can be made a little at a time."""

    def __init__(self, baseline: Baseline, roots: list[str]) -> None:
        self.grown: dict[Identity, tuple[str, int]] = {}  # each file's path and growth
        self.has_gaps = False  # a folder was locked, moved or too deep, so files may have been missed
        self._baseline = baseline
        self._visited: set[Identity] = set()
        # The folders still to visit. A new file changes its folder, so the unchanged ones come last.
        self._changed = list(roots)
        self._unchanged: list[str] = []
        self._likely: set[str] = set()
        self.steps = self._walk()

    def look_next_in(self, folders: Iterable[str]) -> None:
        """Visit these before the rest, even those that have been visited."""
        self._likely.update(folders)

    def _walk(self) -> Iterator[None]:
        while pending := self._likely or self._changed or self._unchanged:
            is_extra = pending is self._likely
            try:
                yield from self._visit(pending.pop(), even_again=is_extra)
            except OSError:
                self.has_gaps |= not is_extra
            yield

    def _visit(self, path: str, *, even_again: bool) -> Iterator[None]:
        status = os.stat(path)
        if identity(status) in self._visited and not even_again:
            return
        self._visited.add(identity(status))
        self._count(path, status)
        if not stat.S_ISDIR(status.st_mode):
            return  # a grant of one file
        with os.scandir(path) as entries:
            for entry in entries:
                try:
                    status = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                if stat.S_ISDIR(status.st_mode) and identity(status) not in self._visited:
                    has_changed = status.st_ctime_ns >= self._baseline.since
                    (self._changed if has_changed else self._unchanged).append(entry.path)
                elif stat.S_ISREG(status.st_mode):
                    self._count(entry.path, status)
                yield

    def _count(self, path: str, status: os.stat_result) -> None:
        if growth := self._baseline.growth_of(path, status):
            self.grown[identity(status)] = path, growth
