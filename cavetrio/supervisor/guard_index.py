"""Which paths in the granted trees are hidden or read-only right now, kept up to date by inotify."""

from __future__ import annotations

import contextlib
import os
import stat
import threading
import time
from collections.abc import Sequence

import attrs

from ..errors import CallRefused
from ..linux import inotify
from ..linux.pathnames import ancestors, lineage
from ..policy.guards import Guards
from .guard_entries import Entry, Link
from .guard_walk import Abandoned, Mark, Walk, lstat, too_many

MAX_MASKS = 4096  # each is a mount, in every cell
SETTLE_SECONDS = 10.0


@attrs.frozen
class Masks:
    """Sorted real paths to mount over. A new object, even an equal one, means that mounts must be redone."""

    hidden: tuple[str, ...] = ()
    read_only: tuple[str, ...] = ()
    pinned: tuple[str, ...] = ()  # folders and symlinks that must not be renamed or removed
    writable: tuple[str, ...] = ()  # write grants that lift a default inside a `read_only` folder
    vacant: tuple[str, ...] = ()  # these are missing, and must not be made


class GuardIndex:
    """The masks for `trees`, each a real path and whether it is writable.

    Calls must not overlap, except that `close` may come from any thread and ends a walk under way.
    """

    def __init__(self, guards: Guards, trees: Sequence[tuple[str, bool]]) -> None:
        self._guards = guards
        self._trees = dict(sorted(trees))  # of a path listed twice, the writable one wins
        self._busy = threading.Lock()
        self._closed = False
        self._walk: Walk | None = None
        self._backlog: dict[tuple[Entry, str], int] = {}
        self._masks: Masks | None = None
        self._mounted: set[str] = set()  # masks, roots, and the folders above them
        self._stamps: dict[str, tuple[int, ...]] = {}
        self._change_times: dict[str, int] = {}
        self._replaced = False

    @property
    def masks(self) -> Masks:
        if self._masks is None:
            raise RuntimeError("the index is closed, or has not finished a scan")
        return self._masks

    def is_current(self) -> bool:
        """Whether `masks` still holds. It does not block; on False, call `refresh`."""
        walk = self._walk
        if walk is None or self._masks is None or self._backlog or walk.polled:
            return False
        events = walk.watcher.take(block=False)
        if events is None:
            return False
        if events and any(walk.matters(*key, mask) for key, mask in events.items()):
            self._backlog = events
            return False
        return walk.is_sound(block=False) and not walk.stale()

    def refresh(self) -> None:
        """Walk, or catch up with changes. It blocks. Raises CallRefused if no safe answer can be had."""
        try:
            with self._busy, contextlib.suppress(Abandoned):
                if not self._closed:
                    self._catch_up()
        except BaseException:
            self._masks = None  # half-applied changes cannot be trusted: the next refresh starts anew
            raise
        finally:
            if self._closed:
                self.close()

    def close(self) -> None:
        self._closed = True
        if self._busy.acquire(blocking=False):  # otherwise `refresh` does this on its way out
            try:
                if self._walk:
                    self._walk.close()
                self._walk = self._masks = None
            finally:
                self._busy.release()

    def _catch_up(self) -> None:
        walk = self._walk
        if walk is not None:
            self._collect(walk)
        if walk is None or self._masks is None or not walk.is_sound(block=True):
            walk, unobserved = self._rescan(), True
        else:
            stale = walk.stale()
            unobserved = bool(stale)
            for entry in stale:
                walk.redo(entry)

        # A folder that moves during a walk can be missed at both its places, so go on until none has.
        deadline = time.monotonic() + SETTLE_SECONDS
        while True:
            self._apply_backlog(walk)
            self._collect(walk)
            if walk.watcher.exhausted:
                break
            if walk.watcher.reliable and not any(map(_moves_folder, self._backlog.values())):
                break
            if time.monotonic() > deadline:
                raise CallRefused(
                    "cave_sandbox_guard_unsettled",
                    "folders in the granted paths keep moving, so the files to hide cannot be found",
                    "Try again once the program that is changing them has finished.",
                )
            if not walk.watcher.reliable:
                walk, unobserved = self._rescan(), True
        if walk.changed or self._replaced or unobserved:
            self._publish(walk, unobserved)

    def _rescan(self) -> Walk:
        old = self._walk
        blind = old is not None and old.watcher.exhausted
        self._backlog = {}
        self._walk = walk = Walk(self._guards, self._trees, lambda: self._closed, blind=blind)
        try:
            walk.start()
        finally:
            if old:
                old.close()
        return walk

    def _collect(self, walk: Walk) -> None:
        for key, mask in (walk.watcher.take(block=True) or {}).items():
            self._backlog[key] = self._backlog.get(key, 0) | mask

    def _apply_backlog(self, walk: Walk) -> None:
        events, self._backlog = self._backlog, {}
        for (listener, name), mask in events.items():
            if mask & inotify.REPLACED and not self._mounted.isdisjoint(listener.paths_named(name)):
                self._replaced = True  # inode numbers are reused, so stamps would not show it
            walk.apply(listener, name, mask)

    def _publish(self, walk: Walk, unobserved: bool) -> None:
        masks, paths = _outermost(walk)
        if len(paths) > MAX_MASKS:
            raise too_many("paths", MAX_MASKS, paths[len(paths) // 2])
        hidden = set(masks.hidden)
        stamps: dict[str, tuple[int, ...]] = {}
        change_times = {}
        for path in (*paths, *self._trees):
            if found := lstat(path):
                is_folder = stat.S_ISDIR(found.st_mode)
                stamps[path] = (found.st_dev, found.st_ino)
                if path in hidden and not is_folder:
                    stamps[path] += (found.st_size, found.st_mtime_ns, found.st_mode)
                if path in hidden or path not in self._trees:  # a root's own mount keeps its number in use
                    change_times[path] = found.st_ctime_ns
        maybe_replaced = self._replaced or (unobserved and change_times != self._change_times)
        if maybe_replaced or masks != self._masks or stamps != self._stamps:
            self._masks = masks
        self._stamps, self._change_times = stamps, change_times
        self._mounted = {at for path in (*paths, *self._trees) for at in lineage(path)}
        self._replaced = walk.changed = False


def _moves_folder(mask: int) -> bool:
    return bool(mask & inotify.IS_FOLDER and mask & inotify.MOVED)


def _outermost(walk: Walk) -> tuple[Masks, list[str]]:
    """The masks, without those that another makes needless, and all their paths."""
    wanted: dict[Mark, set[str]] = {"hidden": set(), "read_only": set(), "writable": set(), "pinned": set()}
    pins, vacant = wanted["pinned"], walk.vacancies()
    pins.update(*map(ancestors, vacant))  # these are known by their paths alone
    for entry, mark in walk.marks.items():
        if mark != "pinned" or isinstance(entry, Link) or entry.listed:
            wanted[mark].add(entry.path)
        free = 0 if mark in ("pinned", "writable") or not entry.scope.verdict else entry.scope.free
        pins.update(folder for folder in ancestors(entry.path) if len(folder) > free)
        link = entry.via
        while link and link.parent:  # a target is guarded only while its link leads to it
            pins.update(step for step in link.steps if os.path.islink(step) or os.path.isdir(step))
            link = link.via

    kept: dict[str, Mark] = {}
    pinned = []
    for path in sorted(set().union(*wanted.values())):
        above = next((kept[folder] for folder in ancestors(path) if folder in kept), None)
        mark = next(mark for mark, paths in wanted.items() if path in paths)
        if above == "hidden":
            continue
        if mark == "hidden" or (mark, above == "read_only") in (("read_only", False), ("writable", True)):
            kept[path] = mark
        elif above != "read_only" and path != "/" and walk.is_writable(os.path.dirname(path)):
            pinned.append(path)

    def having(mark: Mark) -> tuple[str, ...]:
        return tuple(path for path in kept if kept[path] == mark)

    masks = Masks(
        having("hidden"), having("read_only"), tuple(pinned), having("writable"), tuple(sorted(vacant))
    )
    return masks, [*kept, *pinned]
