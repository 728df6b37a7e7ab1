"""Reads the files that a call left in its temporary workspace. It follows no link and opens no pipe."""

from __future__ import annotations

import hashlib
import os
import stat
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from .. import loops
from ..policy.language.globs import relative_glob

MOST_FILES = 10_000
DEEPEST = 64
_MOST_NAMED = 1000  # of those left out
_LARGE = 1 << 20
_LONGEST_ON_THE_LOOP = 0.002  # seconds
_CACHES = "__pycache__"
_Summary = tuple[int, bytes]  # size and digest


class Collected(NamedTuple):
    """The files that have changed, and the names of those that there was no room for."""

    files: dict[str, bytes]
    left_out: list[str]


class KnownContents:
    """What the files held when the caller last saw them, so that only changes are returned."""

    def __init__(self, *, keeps_digests: bool) -> None:
        # A session must not hold all its files in the host's memory. One call has them there anyway.
        self._summarise = _digest if keeps_digests else lambda content: (len(content), content)
        self._known: dict[str, _Summary] = {}
        # Of large files, to spare a session reading them each step.
        self._stamps: dict[str, tuple[int, ...]] = {}

    async def collect(
        self, folder: int, given: Mapping[str, bytes], globs: Sequence[str] | None, room: int
    ) -> Collected:
        """A few small files are read on the loop, and the rest in a thread. It cannot be cancelled."""
        if is_empty(folder):
            self._known.clear()
            return Collected({}, [])
        walk = _Collection(self._known, self._stamps, globs, room, self._summarise)
        steps, deadline = walk.run(folder, given), time.monotonic() + _LONGEST_ON_THE_LOOP
        for next_size in steps:
            if next_size > _LARGE or time.monotonic() > deadline:
                with loops.cancel_scope(shield=True):
                    await loops.in_thread(deque, steps, 0)
        return Collected(walk.files, walk.left_out)


def is_empty(folder: int) -> bool:
    try:
        with os.scandir(folder) as entries:
            return next(entries, None) is None
    except OSError:
        return False


def _digest(content: bytes) -> _Summary:
    return len(content), hashlib.sha256(content).digest()  # times would miss a write through a mapping


class _Collection:
    """One walk of a workspace. It pauses before each piece of work, with the bytes that this will take."""

    def __init__(
        self,
        known: dict[str, _Summary],
        stamps: dict[str, tuple[int, ...]],
        globs: Sequence[str] | None,
        room: int,
        summarise: Callable[[bytes], _Summary],
    ) -> None:
        self._summarise = summarise
        self._known = known
        self._stamps = stamps
        self._present: set[str] = set()
        self._globs = None if globs is None else [relative_glob(glob) for glob in globs]
        self._room = room
        self.files: dict[str, bytes] = {}
        self.left_out: list[str] = []

    def run(self, root: int, given: Mapping[str, bytes]) -> Iterator[int]:
        for name, content in given.items():
            yield len(content) if self._summarise is _digest else 0
            self._known[name] = self._summarise(content)
        yield from self._visit(root, ())
        for name in self._known.keys() - self._present:
            del self._known[name]

    def _visit(self, folder: int, names: tuple[str, ...]) -> Iterator[int]:
        with _reopened(folder, os.O_DIRECTORY, stat.S_IRUSR | stat.S_IXUSR) as listing:
            for name in sorted(os.listdir(listing)):
                try:
                    entry = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=listing)
                except FileNotFoundError:
                    continue  # a session's processes still run
                try:
                    yield from self._consider(entry, (*names, name))
                finally:
                    os.close(entry)

    def _consider(self, entry: int, names: tuple[str, ...]) -> Iterator[int]:
        status = os.fstat(entry)
        yield 0
        if stat.S_ISDIR(status.st_mode):
            if len(names) >= DEEPEST:
                self._leave_out("/".join(names))
            elif names[-1] != _CACHES or self._globs:
                yield from self._visit(entry, names)
        elif stat.S_ISREG(status.st_mode):
            self._present.add(name := "/".join(names))
            is_wanted = self._globs is None or any(glob.covers(names) for glob in self._globs)
            stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if is_wanted and self._stamps.get(name) != stamp:
                yield status.st_size
                self._take(entry, name, status.st_size)
                if status.st_size > _LARGE:
                    self._stamps[name] = stamp

    def _take(self, entry: int, name: str, size: int) -> None:
        fits = size <= self._room and len(self.files) < MOST_FILES
        # A sparse file costs a worker nothing, so what does not fit is read only if it may be unchanged.
        if not fits and (name not in self._known or self._known[name][0] != size):
            self._known.pop(name, None)
            return self._leave_out(name)
        with _reopened(entry, 0, stat.S_IRUSR) as descriptor, open(descriptor, "rb", closefd=False) as file:
            content = file.read(size)
        if self._known.get(name) == (summary := self._summarise(content)):
            return None
        self._known[name] = summary
        if not fits:
            return self._leave_out(name)
        self.files[name] = content
        self._room -= size
        return None

    def _leave_out(self, name: str) -> None:
        if len(self.left_out) < _MOST_NAMED:
            self.left_out.append(name)


@contextmanager
def _reopened(entry: int, flags: int, needed: int) -> Iterator[int]:
    """Open the very file that was examined, even if the tool has taken its permissions away."""
    path, mode = f"/proc/self/fd/{entry}", stat.S_IMODE(os.fstat(entry).st_mode)
    is_locked = mode & needed != needed
    if is_locked:
        os.chmod(path, mode | needed)
    descriptor = os.open(path, os.O_RDONLY | flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
        if is_locked:
            os.chmod(path, mode)
