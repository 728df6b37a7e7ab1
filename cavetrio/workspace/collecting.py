"""Reads the files that a request left in its temporary workspace. It follows no link and opens no pipe."""

from __future__ import annotations

import errno
import hashlib
import os
import stat
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from .. import loops
from ..linux.processes import Descriptor
from ..policy.language.globs import GlobNode

if TYPE_CHECKING:
    from .open_watch import Coverage, OpenWatch

MOST_FILES = 10_000
DEEPEST = 64
_MOST_NAMED = 1000  # of those left out
_LARGE = 1 << 20
_MANY = 100  # files; fewer are quicker to read again than to watch
_LONGEST_ON_THE_LOOP = 0.002  # seconds
_CACHES = "__pycache__"
_SECOND = 10**9
_CLOCK_TICK = 20_000_000  # nanoseconds; twice the longest step of the clock that files get their times from
# What a session's running processes can cause, by removing, replacing, locking or leasing an entry.
_CHANGED_MEANWHILE = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EAGAIN)

Summary = tuple[int, bytes]  # size and digest
_Stamp = tuple[int, int, int, int]


class Collected(NamedTuple):
    """The files that have changed, and the names of those that there was no room for."""

    files: dict[str, bytes]
    left_out: list[str]


class _Seen(NamedTuple):
    """What is known of one file."""

    summary: Summary | None  # None if it has not been read
    stamp: _Stamp | None = None
    # While this is its folder's coverage, and nothing has opened it, the same stamp means the same contents.
    settled_under: Coverage | None = None


class KnownContents:
    """What the files held when the caller last saw them, so that only changes are returned."""

    def __init__(self, *, is_kept: bool) -> None:
        self.is_kept = is_kept
        self.seen: dict[str, _Seen] = {}
        self.too_deep: set[str] = set()  # the folders that have been named as left out
        self.in_hosts_hands: list[str] = []  # the files and folders that the host is writing or moving
        self.watch: OpenWatch | None = None
        self._turn = loops.Semaphore(1)

    def summarise(self, content: bytes) -> Summary:
        # A session must not hold all its files in the host's memory. One call has them there anyway.
        return len(content), hashlib.sha256(content).digest() if self.is_kept else content

    async def collect(
        self, folder: int, given: Mapping[str, bytes], globs: Sequence[str] | None, room: int
    ) -> Collected:
        """The changes since the last time. It cannot be cancelled."""
        walk = _Collection(self, globs, room)
        if given or globs is None or globs:
            await self._in_turn(walk.run(folder, given))
        return Collected(walk.files, walk.left_out)

    async def note_written(self, name: str, summary: Summary) -> None:
        def steps() -> Iterator[int]:
            yield 0
            self.seen[name] = _Seen(summary)

        await self._in_turn(steps())

    async def note_moved(self, folder: int, source: str | None, target: str | None) -> None:
        """The host has moved a file or a folder. None stands for anywhere outside the workspace."""

        def steps() -> Iterator[int]:
            yield _LARGE + 1 if len(self.seen) > MOST_FILES else 0
            moved = self._take_out(source) if source else {}
            if target:
                self._take_out(target)
                self.seen |= {target + rest: seen for rest, seen in moved.items()}
                # A file that was never read is known by its stamp alone, which a move changes.
                if source is None or ("" in moved and moved[""].summary is None):
                    yield from _Collection(self, None, -1, only=target).run(folder, {})

        await self._in_turn(steps())

    def _take_out(self, top: str) -> dict[str, _Seen]:
        """Forget a file or a folder. Returns what was known, by the rest of each name."""
        inside = top + "/"
        names = [name for name in self.seen if name == top or name.startswith(inside)]
        return {name.removeprefix(top): self.seen.pop(name) for name in names}

    async def _in_turn(self, steps: Iterator[int]) -> None:
        """A little work is done on the loop, and the rest in a thread."""
        if not self._turn.try_acquire():
            with loops.cancel_scope(shield=True):
                await self._turn.acquire()
        try:
            deadline = time.monotonic() + _LONGEST_ON_THE_LOOP
            for next_size in steps:
                if next_size > _LARGE or time.monotonic() > deadline:
                    with loops.cancel_scope(shield=True):
                        await loops.in_thread(deque, steps, 0)
        finally:
            self._turn.release()

    def start_watching(self) -> None:
        if self.is_kept and not self.watch:
            from .open_watch import OpenWatch

            self.watch = OpenWatch.start()

    def close(self) -> None:
        """Once nothing is being collected."""
        if watch := self.watch:
            self.watch = None
            watch.close()


def is_empty(folder: int) -> bool:
    try:
        with os.scandir(folder) as entries:
            return next(entries, None) is None
    except OSError:
        return False


def _stamp_of(status: os.stat_result) -> _Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_recent(status: os.stat_result) -> bool:
    """Whether a further change could get the same time. Some file systems keep only whole seconds."""
    step = _CLOCK_TICK if status.st_ctime_ns % _SECOND else 2 * _SECOND
    return status.st_ctime_ns + step >= time.time_ns()


def _matcher(globs: Sequence[str]) -> Callable[[str], bool | None]:
    """A function that says whether the globs cover a path, or None if they may cover something in it."""
    trie: GlobNode[bool] = GlobNode()
    for glob in globs:
        trie.add((), (part for part in glob.split("/") if part not in ("", ".")), True)

    def covers(path: str) -> bool | None:
        for nodes in trie.walk(((name,) for name in path.split("/")), or_spelt=False):
            if any(node.values for node in nodes):
                return True
        return None if nodes else False

    return covers


class _Collection:
    """One walk of a workspace. It pauses before each piece of work, with the bytes that this will take."""

    def __init__(
        self, known: KnownContents, globs: Sequence[str] | None, room: int, *, only: str | None = None
    ) -> None:
        """With `only`, it looks at that one file or folder, even if the host has it in its hands."""
        self._known = known
        self._seen = known.seen
        self._globs = globs
        self._only = only
        self._covers = self._is_the_only if only else None if globs is None else _matcher(globs)
        self._present: set[str] = set()
        self._passed_over: set[str] = set()  # what the globs rule out
        self._room = room
        self.files: dict[str, bytes] = {}
        self.left_out: list[str] = []

    def _is_the_only(self, path: str) -> bool | None:
        if f"{path}/".startswith(f"{self._only}/"):
            return True
        return None if f"{self._only}/".startswith(f"{path}/") else False

    def _is_in_hosts_hands(self, path: str) -> bool:
        return not self._only and any(f"{path}/".startswith(f"{top}/") for top in self._known.in_hosts_hands)

    def run(self, root: int, given: Mapping[str, bytes]) -> Iterator[int]:
        for name, content in given.items():
            yield len(content) if self._known.is_kept else 0
            self._seen[name] = _Seen(self._known.summarise(content))
        if self._globs is not None and not self._globs:
            return
        if len(self._seen) > _MANY:
            self._known.start_watching()
        if not is_empty(root):
            yield from self._visit(root, "", 1, is_covered=self._covers is None)
        yield from self._forget_the_missing()

    def _forget_the_missing(self) -> Iterator[int]:
        for name in [*self._seen, *self._known.too_deep]:
            if name in self._present or name.partition("/")[0] in self._passed_over:
                continue
            yield 0
            if (not self._covers or self._covers(name)) and not self._is_in_hosts_hands(name):
                self._seen.pop(name, None)
                self._known.too_deep.discard(name)

    def _visit(self, folder: int, prefix: str, depth: int, *, is_covered: bool) -> Iterator[int]:
        with _reopened(folder, os.O_DIRECTORY, stat.S_IRUSR | stat.S_IXUSR) as listing:
            coverage, opened = self._known.watch.visit(listing) if self._known.watch else (None, [])
            for name in opened:
                if seen := self._seen.get(prefix + name):
                    self._seen[prefix + name] = seen._replace(settled_under=None)
            for name in sorted(os.listdir(listing)):
                yield 0
                path = prefix + name
                is_wanted = True if is_covered or not self._covers else self._covers(path)
                if is_wanted is False:
                    self._passed_over.add(path)
                    continue
                try:
                    status = os.lstat(name, dir_fd=listing)
                    if stat.S_ISDIR(status.st_mode):
                        yield from self._enter(listing, name, path, depth, is_covered=bool(is_wanted))
                    elif is_wanted and stat.S_ISREG(status.st_mode):
                        self._present.add(path)
                        if not self._is_unchanged(path, status, coverage):
                            yield status.st_size
                            self._take(listing, name, path, coverage)
                except OSError as error:
                    if error.errno not in _CHANGED_MEANWHILE:
                        raise

    def _enter(self, parent: int, name: str, path: str, depth: int, *, is_covered: bool) -> Iterator[int]:
        if depth >= DEEPEST:
            self._present.add(path)
            if path not in self._known.too_deep:
                self._known.too_deep.add(path)
                self._leave_out(path)
        elif name != _CACHES or self._covers:
            with Descriptor(
                os.open(name, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY, dir_fd=parent)
            ) as folder:
                yield from self._visit(folder, path + "/", depth + 1, is_covered=is_covered)

    def _is_unchanged(self, path: str, status: os.stat_result, coverage: Coverage | None) -> bool:
        if (seen := self._seen.get(path)) is None or seen.stamp != _stamp_of(status):
            return False
        if seen.summary is None:
            return True  # it has been named as left out
        return seen.settled_under == coverage if coverage else status.st_size > _LARGE

    def _take(self, folder: int, name: str, path: str, coverage: Coverage | None) -> None:
        if self._is_in_hosts_hands(path):
            return
        with Descriptor(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)) as entry:
            status = os.fstat(entry)
            if not stat.S_ISREG(status.st_mode):
                return
            size, before = status.st_size, self._seen.get(path, _Seen(None)).summary
            fits = size <= self._room and len(self.files) < MOST_FILES
            # A sparse file costs a worker nothing, so what does not fit is read only if it may be unchanged.
            if not fits and (before is None or before[0] != size):
                self._seen[path] = _Seen(None, _stamp_of(status))
                self._leave_out(path)
                return
            is_recent = _is_recent(status)
            with _reopened(entry, 0, stat.S_IRUSR) as descriptor:
                is_settled = (
                    coverage is not None and not is_recent and self._settle(descriptor, name, coverage)
                )
                with open(descriptor, "rb", closefd=False) as file:
                    content = file.read(size)
        if self._is_in_hosts_hands(path):
            return  # it began to write as the file was read
        summary = self._known.summarise(content)
        stamp = None if is_recent else _stamp_of(status)
        self._seen[path] = _Seen(summary, stamp, coverage if is_settled else None)
        if size > _LARGE or len(self._seen) == _MANY:
            self._known.start_watching()
        if summary == before:
            return
        if fits:
            self.files[path] = content
            self._room -= size
        else:
            self._leave_out(path)

    def _settle(self, file: int, name: str, coverage: Coverage) -> bool:
        """Before a file is read: whether it must be opened again, and so be heard of, in order to change."""
        from .open_watch import may_have_a_writer

        assert self._known.watch
        self._known.watch.forget(coverage, name)
        return not may_have_a_writer(file)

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
    try:
        # Without O_NONBLOCK, a lease that a program holds would keep the host waiting.
        with Descriptor(os.open(path, os.O_RDONLY | os.O_NONBLOCK | flags)) as descriptor:
            yield descriptor
    finally:
        if is_locked:
            with suppress(OSError):
                os.chmod(path, mode)
