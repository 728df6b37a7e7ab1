"""The walk behind `GuardIndex`: the folders of the granted trees, watched, and the guarded paths in them.

A symlink that takes a pattern further starts a walk of its own at its target, with that pattern alone.
So what one walk finds never depends on another, and dropping the link drops just what it caused.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Literal

from ..errors import CallRefused
from ..linux import inotify
from ..linux.pathnames import ancestors, is_beneath, lineage, trace
from ..policy.guards import Alias, Guards, Matches
from .guard_entries import NO_SCOPE, Entry, Link

# A folder with a longer path is hidden. This leaves room, under PATH_MAX, for a name and a new root.
MAX_FOLDER_PATH = 3072
MAX_DEPTH = 128  # likewise. Each folder above a hidden one may have to be pinned
MAX_LINKS = 20_000

_ENTRIES = inotify.REPLACED | inotify.ATTRIB
_CONTENTS = inotify.MODIFY | inotify.CLOSE_WRITE
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC
_BATCH = 500  # names matched at once; a whole large folder would hold the interpreter's lock for long

Mark = Literal["hidden", "read_only", "writable", "pinned"]


class Abandoned(Exception):
    """The index was closed during the walk."""


def too_many(what: str, limit: int, example: str) -> CallRefused:
    return CallRefused(
        "cave_sandbox_guard_limit",
        f"filesystem.deny, read_only and their defaults match over {limit:,} {what}, such as {example!r}",
        "Name the folders that hold them rather than each file, grant less, or remove the files.",
    )


def lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def _probe(path: str) -> tuple[int, ...] | None:
    """Stands in for the events of one entry, where its folder cannot be watched."""
    if (found := lstat(path)) is None:
        return None
    return found.st_dev, found.st_ino, found.st_mode, 0 if stat.S_ISDIR(found.st_mode) else found.st_ctime_ns


class Walk:
    def __init__(
        self, guards: Guards, trees: Mapping[str, bool], abandoned: Callable[[], bool], *, blind: bool
    ) -> None:
        self.watcher: inotify.Watcher[Entry] = inotify.Watcher(exhausted=blind)
        self._mounts = inotify.MountWatcher()
        self.marks: dict[Entry, Mark] = {}
        self.polled: set[Entry] = set()  # folders that deliver no events
        self.changed = True  # set when marks may have changed; the reader clears it
        self._guards = guards
        self._trees = trees
        self._abandoned = abandoned
        self._probes: dict[Entry, dict[str, tuple[int, ...] | None]] = {}
        self._unlisted: set[Entry] = set()
        self._links = 0
        self._queue: list[tuple[Entry, bool]] = []  # to list or follow, and whether a folder above is polled
        # A tree inside another is met on the way, unless it lies in a folder that is not walked.
        self._roots = [
            path
            for path in trees
            if trees.keys().isdisjoint(ancestors(path)) or guards.scope_at(path, True).spared
        ]
        self._above_trees = {folder for path in trees for folder in ancestors(path)}

    def start(self) -> None:
        self._queue += [(Link(root, None, None), False) for root in self._roots]
        self._work()

    def close(self) -> None:
        self.watcher.close()
        self._mounts.close()

    def is_sound(self, *, block: bool) -> bool:
        """Whether the events tell all that has happened since the walk began."""
        if not self.watcher.reliable or (not block and self._mounts.changed()):
            return False
        if block and any(at in self._above_trees or self._is_in_tree(at) for at in self._mounts.take()):
            self.watcher.lost = True
        return not self.watcher.lost

    def _is_in_tree(self, path: str) -> bool:
        return not self._trees.keys().isdisjoint(lineage(path))

    def is_writable(self, path: str) -> bool:
        return any(self._trees.get(folder) for folder in lineage(path))

    def vacancies(self) -> set[str]:
        """The missing paths in writable repositories that the host would run."""
        return {
            path
            for entry in self.marks
            if (folder := entry.parent) and folder.writable and not folder.scope.verdict
            for path in self._guards.kept_vacant(folder.scope, folder.path, os.path.basename(entry.path))
            if path not in folder.children
        }

    def stale(self) -> list[Entry]:
        """The entries to redo although no event says so."""
        moved = [link for link, seen in self._probes.items() if any(_probe(at) != seen[at] for at in seen)]
        return [*moved, *self.polled]

    def matters(self, listener: Entry, name: str, mask: int) -> bool:
        """False for the comings and goings of ordinary files."""
        if not listener.alive:
            return False
        if isinstance(listener, Link) or not listener.listed:
            return True
        path = os.path.join(listener.path, name)
        if not mask & inotify.REPLACED:
            return path in listener.children and self._access_changed(listener.children[path])
        if mask & inotify.IS_FOLDER or path in listener.children or path in self._trees:
            return True
        if listener.scope.denies_beneath or self._guards.match(listener.scope, listener.path, (name,)):
            return True
        return not listener.writable and (found := lstat(path)) is not None and stat.S_ISFIFO(found.st_mode)

    def apply(self, listener: Entry, name: str, mask: int) -> None:
        if not self.matters(listener, name, mask):
            return
        if isinstance(listener, Link):
            tops = listener.children.values()
            if mask & inotify.REPLACED or listener.parent or not tops or any(map(self._access_changed, tops)):
                self.redo(listener)
        elif listener.listed:
            self._revisit(listener, os.path.join(listener.path, name))
        else:
            self.changed = True  # a hidden file, whose size, time or mode may differ

    def _access_changed(self, entry: Entry) -> bool:
        """Whether a change of mode can matter. It may have been undone, after stopping a walk beneath."""
        if entry.listed is None:
            return False
        if not os.access(entry.path, os.R_OK | os.X_OK, effective_ids=True):
            return True
        return any(is_beneath(other.path, entry.path) for other in self._unlisted)

    def redo(self, entry: Entry) -> None:
        if not entry.alive:
            return
        if isinstance(entry.parent, Link):
            self.redo(entry.parent)
        elif entry.parent is not None:
            self._revisit(entry.parent, entry.path)
        else:
            self.changed = True
            self._queue.append((Link(entry.path, None, None), False))
            self._work()
            self._drop(entry)

    def _revisit(self, folder: Entry, path: str) -> None:
        old = folder.children.pop(path, None)
        try:
            found = os.lstat(path)
        except OSError as error:
            self._hide_unlisted(folder, error)
        else:
            name = path.rpartition("/")[2]
            matches = self._guards.match(folder.scope, folder.path, (name,)).get(name, {})
            self._add(folder, path, found.st_mode, matches, polled=False)
            self._work()
        if old:  # last, so that the watches that both need are kept
            self._drop(old)

    def _drop(self, top: Entry) -> None:
        entries = [top]
        while entries:
            entry = entries.pop()
            entries += entry.children.values()
            entry.children.clear()
            entry.alive = False
            self.watcher.forget(entry)
            self.polled.discard(entry)
            self._unlisted.discard(entry)
            self._probes.pop(entry, None)
            self._links -= isinstance(entry, Link) and entry.parent is not None
            if self.marks.pop(entry, None):
                self.changed = True

    def _work(self) -> None:
        while self._queue:
            if self._abandoned():
                raise Abandoned
            entry, polled = self._queue.pop()
            if isinstance(entry, Link):
                self._follow(entry)
            else:
                self._list(entry, polled)

    def _follow(self, link: Link) -> None:
        for step, _ in trace(link.path):  # each is watched before it is read
            if step not in link.steps[-1:]:
                link.steps.append(step)
                if step != "/" and not self._watch_name(step, _ENTRIES, link):
                    self._probes.setdefault(link, {})[step] = _probe(step)
        target = link.path if link.matches is None else link.steps[-1]
        tops = [target] if self._is_in_tree(target) else [at for at in self._roots if target in ancestors(at)]
        via = None if link.matches is None else Alias(target, link.path, link.matches)
        for top in tops:
            if (found := lstat(top)) and not stat.S_ISLNK(found.st_mode):
                scope = self._guards.scope_at(top, stat.S_ISDIR(found.st_mode), via)
                self._place(Entry(top, link, scope, self.is_writable(top)), link, found.st_mode, False)

    def _watch_name(self, path: str, mask: int, listener: Entry) -> bool:
        folder, name = os.path.split(path)
        found = lstat(folder)
        if found is None or not stat.S_ISDIR(found.st_mode):
            return True  # the step before this one reports when there is such a folder
        return self.watcher.watch(folder, found.st_dev, mask, listener, name)

    def _list(self, folder: Entry, polled: bool) -> None:
        try:
            fd = os.open(folder.path, _OPEN_FOLDER)
            try:
                self._read(folder, fd, polled)
            finally:
                os.close(fd)
        except OSError as error:
            self._hide_unlisted(folder, error)

    def _hide_unlisted(self, folder: Entry, error: OSError) -> None:
        """What cannot be listed may hold anything."""
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise error
        if error.errno in (errno.ENOENT, errno.ENOTDIR):
            return  # it is gone, and an event will say so
        folder.listed = False
        folder.scope = NO_SCOPE
        self._unlisted.add(folder)
        self._mark(folder, "hidden")
        if error.errno not in (errno.EACCES, errno.ENAMETOOLONG):  # no event will say that it has passed
            self.polled.add(folder)

    def _read(self, folder: Entry, fd: int, polled: bool) -> None:
        handle = f"/proc/self/fd/{fd}"
        if len(os.fsencode(folder.path)) > MAX_FOLDER_PATH or folder.path.count("/") > MAX_DEPTH:
            raise OSError(errno.ENAMETOOLONG, "too deep")
        opened = os.readlink(handle)  # cannot fail for want of /proc, which MountWatcher has opened
        if opened not in (folder.path, f"{folder.path} (deleted)"):
            raise OSError(errno.ELOOP, "a folder above was swapped for a symlink")
        device = os.stat(".", dir_fd=fd).st_dev  # by name, so that it fails without the right to search
        # Even a polled folder is watched, to notice a worker that moves folders during the walk.
        if not self.watcher.watch(handle, device, _ENTRIES, folder) and not polled:
            self.polled.add(folder)
            polled = True
        with os.scandir(fd) as listing:
            while items := {item.name: item for item in islice(listing, _BATCH)}:
                self._add_each(folder, items, polled)
        folder.listed = True

    def _add_each(self, folder: Entry, items: dict[str, os.DirEntry[str]], polled: bool) -> None:
        matches = self._guards.match(folder.scope, folder.path, items)
        take_all = folder.scope.denies_beneath or folder.path in self._above_trees
        prefix = folder.path.rstrip("/") + "/"
        for name, item in items.items():
            if item.is_file(follow_symlinks=False):
                if not take_all and name not in matches:
                    continue
                mode = stat.S_IFREG
            elif item.is_dir(follow_symlinks=False):
                mode = stat.S_IFDIR
            elif item.is_symlink():
                mode = stat.S_IFLNK
            else:
                mode = found.st_mode if (found := lstat(prefix + name)) else stat.S_IFREG
            self._add(folder, prefix + name, mode, matches.get(name, {}), polled)

    def _add(self, folder: Entry, path: str, mode: int, matches: Matches, polled: bool) -> None:
        if not stat.S_ISLNK(mode):
            scope = self._guards.enter(folder.scope, path, path, stat.S_ISDIR(mode), matches)
            writable = folder.writable or self._trees.get(path, False)
            self._place(Entry(path, folder, scope, writable), folder, mode, polled)
        elif matches:
            self._links += 1
            if self._links > MAX_LINKS:
                raise too_many("symlinks", MAX_LINKS, path)
            folder.adopt(link := Link(path, folder, dict.fromkeys(matches, 0)))
            self._queue.append((link, polled))
            if self._guards.enter(NO_SCOPE, path, path, os.path.isdir(path), matches).verdict:
                self._mark(link, "pinned")

    def _place(self, entry: Entry, parent: Entry, mode: int, polled: bool) -> None:
        scope = entry.scope
        verdict = scope.verdict and scope.verdict[0]
        in_read_only = parent.writable and parent.scope.verdict is not None
        if verdict == "deny" or (stat.S_ISFIFO(mode) and not entry.writable and not scope.spared):
            self._mark(entry, "hidden")
            if not stat.S_ISDIR(mode):
                self._watch_name(entry.path, _ENTRIES | _CONTENTS, entry)
        else:
            if entry.writable and verdict and (not in_read_only or entry.path in self._trees):
                self._mark(entry, "read_only")
            elif entry.writable and not verdict and in_read_only:
                self._mark(entry, "writable")
            elif scope.lifted or scope.spared:  # or another folder could be moved into its place
                self._mark(entry, "pinned")
            may_match = scope.pending or scope.denies_beneath or entry.path in self._above_trees
            if stat.S_ISDIR(mode) and may_match and not scope.spared:
                self._queue.append((entry, polled))
            elif entry not in self.marks:
                return
        parent.adopt(entry)

    def _mark(self, entry: Entry, mark: Mark) -> None:
        self.marks[entry] = mark
        self.changed = True
