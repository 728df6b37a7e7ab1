"""The folders of the granted trees, watched, and the guarded paths in them.

A symlink that takes a pattern further starts a walk of its own at its target, with that pattern alone.
So what one walk finds never depends on another, and dropping the link drops just what it caused.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import count, islice
from typing import TYPE_CHECKING, Literal, NamedTuple

from ...linux import inotify
from ...linux.pathnames import ancestors, is_beneath, lineage, trace
from ...linux.paths import locate_exactly
from ...linux.processes import Descriptor
from ...linux.statx import status_of
from ...policy.compiling.guards import (
    GuardKind,
    Guards,
    LinkTarget,
    Matches,
    Scope,
    leads_to_startup,
    startup_match,
)
from ...policy.language.model import Rule
from .entries import NO_SCOPE, Entry, EntryStatus, Link, Mark

if TYPE_CHECKING:
    from ...wire.blueprint import Identity

# A folder with a longer path is hidden. This leaves room, under PATH_MAX, for a name and a new root.
MAX_FOLDER_PATH = 3072
MAX_DEPTH = 128  # a deeper folder is hidden too, since each one above a mask may have to be pinned
MAX_LINKS = 50_000

_ENTRIES = inotify.REPLACED | inotify.ATTRIB
_CONTENTS = inotify.MODIFY | inotify.CLOSE_WRITE
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC
_BATCH = 500  # names matched at once; a whole large folder would hold the interpreter's lock for long

EVERYWHERE = "/"
_IN_A_REPOSITORY = frozenset({"HEAD", "objects", "refs", "commondir", "worktrees"})
_STARTUP_LINK = Scope({}, {GuardKind.STARTUP: Rule("a symlink on the way to a start-up file")})
_serials = count()

# How Git's configuration uses a path: it runs all beneath it, it runs that file, or it only passes through.
Use = Literal["folder", "file", "way"]


class Abandoned(Exception):
    """The error that ends a walk whose guard has been closed."""


def lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def _probe(path: str) -> tuple[int, ...] | None:
    """A summary of a path's status, which is polled for changes where its folder cannot be watched."""
    if (found := lstat(path)) is None:
        return None
    return found.st_dev, found.st_ino, found.st_mode, 0 if stat.S_ISDIR(found.st_mode) else found.st_ctime_ns


def is_git_folder(path: str) -> bool:
    """Whether Git may take the folder for a repository, or for the shared part of one, whatever its name."""

    def has(name: str) -> bool:
        return os.path.lexists(f"{path}/{name}")

    if has("objects") and has("refs"):
        return has("HEAD") or has("worktrees")
    return has("HEAD") and has("commondir")


def is_too_deep(path: str) -> bool:
    return len(os.fsencode(path)) > MAX_FOLDER_PATH or path.count("/") > MAX_DEPTH


class Trees(NamedTuple):
    """The host's folders, or single files, that a cell shows."""

    writable: Mapping[str, bool]  # by real path
    skipped: frozenset[str] = frozenset()  # these are walked elsewhere, but symlinks are followed into them


class TreeWalk:
    """One walk of the trees, kept up to date by its events."""

    def __init__(
        self,
        guards: Guards,
        trees: Trees,
        watcher: inotify.Watcher[Entry],
        abandoned: Callable[[], bool] = lambda: False,
    ) -> None:
        self.watcher = watcher
        self._mounts = inotify.MountWatcher()
        self.marks: dict[Entry, Mark] = {}
        self.polled: set[Entry] = set()  # folders that deliver no events
        # The index clears these five as it reads them.
        self.changed = True  # whether marks may have changed
        self.modified: set[Entry] = set()  # marked files that have been written to
        self.closed: set[Entry] = set()  # those of them that a writer has closed
        self.newly_hidden: list[Entry] = []
        self.touched = {EVERYWHERE}  # the paths at which a repository or a start-up file has changed

        self.opened: set[Identity] = set()  # folders to list although they are hidden
        self.checkouts: set[Entry] = set()  # writable folders that hold a `.git`
        self.git_folders: set[Entry] = set()  # writable ones
        self.excess_link: str | None = None  # a symlink that was not followed, being past MAX_LINKS
        self._followed: dict[tuple[str, Use], Link] = {}
        self._guards = guards
        self._trees = dict(sorted(trees.writable.items()))
        self._skipped = trees.skipped
        self._abandoned = abandoned
        self._probes: dict[Entry, dict[str, tuple[int, ...] | None]] = {}
        self._unlisted: set[Entry] = set()
        self._links = 0
        self._queue: list[tuple[Entry, bool]] = []  # to list or follow, and whether a folder above is polled
        # A tree inside another is met on the way, unless it lies in a folder that is not walked.
        self._roots = [
            path
            for path in self._trees
            if self._trees.keys().isdisjoint(ancestors(path)) or guards.scope_at(path, True).spared
        ]
        self._above_trees = {folder for path in self._trees for folder in ancestors(path)}

    def start(self) -> None:
        self._queue += [(Link(root, None, None), False) for root in self._roots if root not in self._skipped]
        self._work()

    def close(self) -> None:
        self.watcher.close()
        self._mounts.close()

    def follow_only(self, wanted: set[tuple[str, Use]]) -> None:
        """Guard these paths, which Git's configuration names, in place of those that it named before."""
        for path, use in wanted - self._followed.keys():
            matches = {} if use == "way" else startup_match(path, files_only=use == "file")
            self._followed[path, use] = link = Link(path, None, matches)
            self._queue.append((link, False))
        self._work()
        for unwanted in self._followed.keys() - wanted:
            self._drop(self._followed.pop(unwanted))

    def note_touched(self, entries: Iterable[Entry]) -> None:
        # A file that Git's settings name may be included by any repository's.
        self.touched.update(
            EVERYWHERE if entry.is_named_by_git or entry.symlink else entry.path for entry in entries
        )

    def has_all_events(self) -> bool:
        """Whether no event has been lost, and no mount changed, since the walk began."""
        if any(at in self._above_trees or self.is_in_tree(at) for at in self._mounts.take()):
            self.watcher.lost = True
        return self.watcher.reliable

    def is_current(self) -> bool:
        """Whether there is nothing to catch up with. It does not block."""
        if self.polled or not self.watcher.is_quiet() or not self.watcher.reliable:
            return False
        return not self._mounts.changed() and not self.stale()

    def is_in_tree(self, path: str) -> bool:
        return not self._trees.keys().isdisjoint(lineage(path))

    def is_writable(self, path: str) -> bool:
        return any(self._trees.get(folder) for folder in lineage(path))

    def stale(self) -> list[Entry]:
        """The entries to walk again although no event says so."""
        moved = [link for link, seen in self._probes.items() if any(_probe(at) != seen[at] for at in seen)]
        return [*moved, *self.polled]

    def matters(self, listener: Entry, name: str, mask: int) -> bool:
        """Whether an event can change the marks. Making or removing an ordinary file cannot."""
        if not listener.alive:
            return False
        if isinstance(listener, Link) or not listener.listed:
            return True
        path = os.path.join(listener.path, name)
        if not mask & inotify.REPLACED:
            return path in listener.children and self._access_changed(listener.children[path])
        if mask & inotify.IS_FOLDER or path in listener.children or path in self._trees:
            return True
        if (
            name in _IN_A_REPOSITORY
            or _takes_all(listener)
            or self._guards.match(listener.scope, listener.path, (name,))
        ):
            return True
        return not listener.writable and (found := lstat(path)) is not None and stat.S_ISFIFO(found.st_mode)

    def apply(self, listener: Entry, name: str, mask: int) -> None:
        if not self.matters(listener, name, mask):
            return
        if isinstance(listener, Link):
            tops = listener.children.values()
            is_root = listener.matches is None
            if mask & inotify.REPLACED or not (is_root and tops) or any(map(self._access_changed, tops)):
                self.redo(listener)
        elif listener.listed:
            self._revisit(listener, os.path.join(listener.path, name))
        elif listener in self.marks:
            self.modified.add(listener)
            self.closed.update([listener] if mask & inotify.CLOSE_WRITE else ())

    def _access_changed(self, entry: Entry) -> bool:
        """Whether a change of a folder's mode can matter.

        Even one that has been undone may have kept a folder beneath from being listed.
        """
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
            assert isinstance(entry, Link)
            self.changed, again = True, Link(entry.path, None, entry.matches)
            self.touched.add(EVERYWHERE)
            for use in ("folder", "file", "way"):
                if self._followed.get((entry.path, use)) is entry:
                    self._followed[entry.path, use] = again
            self._queue.append((again, False))
            self._work()
            self._drop(entry)

    def _revisit(self, folder: Entry, path: str) -> None:
        self.changed |= path in self._trees or path in self._above_trees
        old, name = folder.children.pop(path, None), path.rpartition("/")[2]
        if name in _IN_A_REPOSITORY:
            self._note_git_folder(folder)
        try:
            found = os.lstat(path)
        except OSError as error:
            self._hide_unlisted(folder, error)
        else:
            matches = self._guards.match(folder.scope, folder.path, (name,)).get(name, {})
            self._add(folder, path, found.st_mode, matches, polled=False)
            self._work()
        if old:  # last, so that the watches that both need are kept
            self._drop(old)

    def _note_git_folder(self, folder: Entry) -> None:
        if folder.writable and not folder.via.matches and is_git_folder(folder.path):  # type: ignore[union-attr]
            self.touched.update({folder.path} if folder not in self.git_folders else ())
            self.git_folders.add(folder)
        elif folder in self.git_folders:
            self.git_folders.remove(folder)
            self.touched.add(folder.path)

    def _drop(self, top: Entry) -> None:
        entries = [top]
        while entries:
            entry = entries.pop()
            entries += entry.children.values()
            entry.children.clear()
            entry.alive = False
            self.watcher.forget(entry)
            for kept in (self.polled, self._unlisted, self.modified, self.checkouts, self.git_folders):
                kept.discard(entry)
            self._probes.pop(entry, None)
            self._links -= isinstance(entry, Link) and entry.parent is not None
            if self.marks.pop(entry, None):
                self.changed = True
                self.note_touched([entry] * entry.scope.is_startup)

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
        may_be_settings = link.parent is None and link.matches is not None
        for step, left in trace(link.path):  # each is watched before it is read
            mask = _ENTRIES | inotify.CLOSE_WRITE if may_be_settings and not left else _ENTRIES
            if step not in link.steps[-1:]:
                link.steps.append(step)
                if step != "/" and not self._watch_name(step, mask, link):
                    self._probes.setdefault(link, {})[step] = _probe(step)
        target = link.path if link.matches is None else link.steps[-1]
        tops = [target] if self.is_in_tree(target) else [at for at in self._roots if target in ancestors(at)]
        via = None if link.matches is None else LinkTarget(target, link.path, link.matches)
        for top in tops:
            if (found := lstat(top)) and not stat.S_ISLNK(found.st_mode):
                scope = self._guards.scope_at(top, stat.S_ISDIR(found.st_mode), via)
                self._place(Entry(top, link, scope, self.is_writable(top)), link, found.st_mode, False)
        if link.matches is not None and self._may_start_something(link):
            for step in link.steps:
                if os.path.islink(step) and self.is_writable(os.path.dirname(step)):
                    link.adopt(entry := Entry(step, link, _STARTUP_LINK, True))
                    self._mark(entry, "pinned")

    def _may_start_something(self, link: Link) -> bool:
        """Whether the host would act on what it finds at, or beneath, the end of this path."""
        if link.parent is None or link.matches is None:
            return True
        if self._guards.enter(link.parent.scope, link.path, link.path, False, link.matches).lifted:
            return False
        is_named = any(node.values for node in link.matches)
        return leads_to_startup(link.matches) and (is_named or not os.path.isfile(link.path))

    def _watch_name(self, path: str, mask: int, listener: Entry) -> bool:
        folder, name = os.path.split(path)
        found = lstat(folder)
        if found is None or not stat.S_ISDIR(found.st_mode):
            return True  # the step before this one reports when there is such a folder
        return self.watcher.watch(folder, found.st_dev, mask, listener, name)

    def _list(self, folder: Entry, polled: bool) -> None:
        try:
            fd = _open_folder(folder.path)
            try:
                self._read(folder, fd, polled)
            finally:
                os.close(fd)
        except OSError as error:
            self._hide_unlisted(folder, error)

    def _hide_unlisted(self, folder: Entry, error: OSError) -> None:
        """Hide a folder that could not be listed, since it may hold anything."""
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
        if is_too_deep(folder.path):
            raise OSError(errno.ENAMETOOLONG, "too deep")
        device = os.stat(".", dir_fd=fd).st_dev  # by name, so that it fails without the right to search
        # Even a polled folder is watched, to notice a worker that moves folders during the walk.
        mask = _ENTRIES | inotify.CLOSE_WRITE if ".git" in folder.path else _ENTRIES  # for its branches
        if not self.watcher.watch(handle, device, mask, folder) and not polled:
            self.polled.add(folder)
            polled = True
        with os.scandir(fd) as listing:
            while items := {item.name: item for item in islice(listing, _BATCH)}:
                self._add_each(folder, items, polled)
        folder.listed = True

    def _add_each(self, folder: Entry, items: dict[str, os.DirEntry[str]], polled: bool) -> None:
        matches = self._guards.match(folder.scope, folder.path, items)
        take_all = _takes_all(folder) or folder.path in self._above_trees
        if not _IN_A_REPOSITORY.isdisjoint(items):
            self._note_git_folder(folder)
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
        if folder.writable and path.endswith("/.git"):
            self.checkouts.add(folder)
            self.touched.add(path)
        if not stat.S_ISLNK(mode):
            scope = self._guards.enter(folder.scope, path, path, stat.S_ISDIR(mode), matches)
            writable = folder.writable or self._trees.get(path, False)
            self._place(Entry(path, folder, scope, writable), folder, mode, polled)
        elif matches or folder.scope.is_startup:
            if self._links >= MAX_LINKS:
                self.excess_link = path
                return
            self._links += 1
            matches = matches or startup_match(path, files_only=False)
            folder.adopt(link := Link(path, folder, dict.fromkeys(matches, 0)))
            self._queue.append((link, polled))
            if self._guards.enter(NO_SCOPE, path, path, os.path.isdir(path), matches).verdict:
                self._mark(link, "pinned")

    def _place(self, entry: Entry, parent: Entry, mode: int, polled: bool) -> None:
        scope = entry.scope
        if stat.S_ISREG(mode) and scope.is_only_startup and is_sample_hook(entry.path):
            return
        verdict = scope.verdict and scope.verdict[0]
        in_read_only = parent.writable and parent.scope.verdict is not None
        is_hidden = verdict == "deny" or (stat.S_ISFIFO(mode) and not entry.writable and not scope.spared)
        if (is_hidden or (scope.is_startup and entry.writable)) and not stat.S_ISDIR(mode):
            self._watch_name(entry.path, _ENTRIES | _CONTENTS, entry)
        if is_hidden:
            self._mark(entry, "hidden")
            if entry in self.marks and entry.seen.identity in self.opened:
                self._queue.append((entry, polled))
        else:
            if (
                entry.writable
                and verdict
                and (not in_read_only or scope.is_startup or entry.path in self._trees)
            ):
                self._mark(entry, "read_only")
            elif entry.writable and not verdict and in_read_only:
                self._mark(entry, "writable")
            elif scope.lifted or scope.spared:  # or another folder could be moved into its place
                self._mark(entry, "pinned")
            may_match = scope.pending or _takes_all(entry) or entry.path in self._above_trees
            if stat.S_ISDIR(mode) and may_match and not scope.spared:
                self._queue.append((entry, polled))
            elif entry not in self.marks:
                return
        parent.adopt(entry)

    def _mark(self, entry: Entry, mark: Mark) -> None:
        if refresh_status(entry):  # otherwise it is gone, and an event will say so
            self.marks[entry] = mark
            self.changed = True
            self.newly_hidden += [entry] * (mark == "hidden")
            self.note_touched([entry] * entry.scope.is_startup)


def _open_folder(path: str) -> int:
    """Open the folder at a real path. Raises ELOOP if a folder above it has been swapped for a symlink."""
    fd = os.open(path, _OPEN_FOLDER)
    with suppress(OSError):
        if os.readlink(f"/proc/self/fd/{fd}") == path:
            return fd
    os.close(fd)
    # It may only have moved since, which is no reason to hide it. This slower way tells the two apart.
    with Descriptor("/") as root, Descriptor(locate_exactly(root, path, link=True)) as found:
        return os.open(".", _OPEN_FOLDER, dir_fd=found)


def refresh_status(entry: Entry) -> bool:
    """Note what is at a marked entry's path now. False if there is nothing."""
    folder, name = os.path.split(entry.path)
    if (above := status_of(folder)) and (found := status_of(entry.path)):
        key = above.identity, name
        serial = entry.seen.serial if hasattr(entry, "seen") else next(_serials)
        entry.seen = EntryStatus(found.identity, key, serial, found.mode, found.size, found.modified)
        return True
    return False


def is_sample_hook(path: str) -> bool:
    """Whether it is one of the `.sample` hooks, which Git puts in every repository and never runs."""
    return path.endswith(".sample") and os.path.dirname(path).endswith("/hooks")


def _takes_all(folder: Entry) -> bool:
    """Whether each file in the folder is judged by itself."""
    return folder.scope.denies_beneath or (folder.writable and folder.scope.is_startup)
