"""The guarded paths in a set of host folders, brought up to date one pass at a time. It has no thread."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from typing import TYPE_CHECKING

from ...linux import inotify
from ...linux.pathnames import nearest
from ...policy.compiling.blueprints import no_masks, temporary_folders
from ...policy.compiling.guards import Guards
from ...policy.compiling.programs import find_program
from ...wire.layout import SCRATCH_PREFIX
from . import files
from .calls import Calls
from .checkouts import Checkouts
from .entries import Entry, Mark
from .files import NameInFolder
from .history import History
from .masks import masks_for
from .replays import runnable_in, without_commands
from .secrets import Secrets, is_own_symlink
from .startup import Notice, StartupFiles, moved_aside
from .walk import Trees, TreeWalk, is_too_deep, refresh_status

if TYPE_CHECKING:
    from ...wire.blueprint import Identity

_MOST_ROUNDS = 20  # in one pass, so that a call which keeps making files cannot delay the masks
_REMOVED = inotify.DELETE | inotify.MOVED_FROM
_MANY_MARKS = 200


class Index:
    """The current masks of some trees, with the walk and the checks that they are made from."""

    def __init__(self, guards: Guards, trees: Trees, search_path: tuple[str, ...], calls: Calls) -> None:
        self.guards = guards
        self.trees = dict(sorted(trees.writable.items()))
        self._to_walk = trees
        self.has_seen_all = False  # whether the last pass has judged all that had happened before it
        self.masks = no_masks()
        self.roots: list[Identity | None] = []  # a cell shows a tree as it was when the cell was made
        self.walk: TreeWalk | None = None
        self._search_path = search_path
        self._calls = calls
        self.history = History(self._can_read, self._find_git)
        self.secrets = Secrets(self.history)
        self.startup = StartupFiles(self.history, self.is_writable, self.is_call_writing, calls.report)
        writable = [tree for tree in self.trees if self.trees[tree] and tree not in trees.skipped]
        self.checkouts = Checkouts(writable, self.history, calls, self.is_call_writing)
        self._outdated: set[Entry] = set()  # hidden files that have been written to since their mask was made
        self._hidden_folders: set[Identity] = set()
        self._locked: set[Identity] = set()  # folders that a running call has closed even to their owner
        self._backlog: dict[tuple[Entry, str], int] = {}
        self._is_complete = False
        self._is_dirty = True
        self._was_sorted_whole = False
        self._has_hidden_ahead = False

    def is_writable(self, path: str) -> bool:
        return self.walk is not None and self.walk.is_writable(path)

    def is_call_writing(self) -> bool:
        return self._calls.is_any_writing() or bool(self._locked)

    def _can_read(self, path: str) -> bool:
        verdict = self.guards.verdict(path)
        return nearest(path, self.trees) is not None and not (verdict and verdict[0] == "deny")

    def _find_git(self) -> str | None:
        found = map(os.path.realpath, find_program("git", tuple(filter(os.path.isabs, self._search_path))))
        return next((path for path in found if not self.is_writable(path)), None)

    @property
    def is_polled(self) -> bool:
        """Whether some changes raise no event."""
        return self.walk is not None and (bool(self.walk.polled) or self.walk.watcher.exhausted)

    @property
    def is_behind(self) -> bool:
        """Whether another pass is due at once."""
        if self.walk is None:
            return False
        watcher = self.walk.watcher
        return bool(self._backlog) or self.walk.changed or (watcher.lost and not watcher.exhausted)

    @property
    def needs_recheck(self) -> bool:
        """Whether a call holds a file open whose next change may raise no event."""
        return self.startup.has_held or self.secrets.is_waiting

    def is_current(self) -> bool:
        """Whether a call could start with `masks`. It does not block."""
        walk = self.walk
        if walk is None or walk.changed or walk.touched or self._is_dirty or self._backlog:
            return False
        if self._outdated or self._locked or self.startup.has_missing or not self.secrets.is_settled:
            return False
        return walk.is_current()

    def close(self) -> None:
        self.history.close()
        self.secrets.close()
        self.drop_walk()

    def drop_walk(self) -> None:
        """Discard the walk, so that the next pass starts anew. A failure may have left it half updated."""
        if walk := self.walk:
            self.walk = None
            walk.close()

    def catch_up(self, *, between_calls: bool = False, is_last: bool = False, recheck: bool = False) -> bool:
        """Run a pass: apply the events so far, and set harmful files aside. True if `masks` has changed.

        `between_calls` also does the work that must be finished before a call starts. `is_last` says that
        calls have just stopped writing. `recheck` judges the fresh start-up files even if no event names
        them.
        """
        if between_calls:
            self._hidden_folders |= self._locked
        for number in range(_MOST_ROUNDS):
            walk = self._apply_events(poll=number == 0 and (between_calls or is_last or recheck))
            is_done = not self._review(walk, is_last=is_last, recheck=recheck or is_last)
            self.has_seen_all = is_done and self._is_complete
            if is_done:
                break
            recheck = True
        if between_calls:
            self.startup.forget_missing()
            self._is_dirty |= bool(
                [entry for entry in self._outdated if entry.alive and refresh_status(entry)]
            )
            self._outdated.clear()
        return self._make_masks(walk)

    def search_history(self, *, between_calls: bool) -> bool:
        """Look the hidden secrets up in Git's history. Returns True if another pass is due.

        It is slow, so it runs after the urgent masks have been sent.
        """
        if between_calls or not self.is_call_writing():
            for top in self.checkouts.read_moved_tips():
                self.secrets.reconsider(top)
        try:
            if self.secrets.search_history(between_calls=between_calls):
                self.walk.changed = True  # type: ignore[union-attr]
                return True
            return False
        finally:
            self.history.close()

    def adopt_the_fresh(self) -> None:
        self.startup.adopt_the_fresh()
        self.invalidate()

    def invalidate(self) -> None:
        """Have the next pass make the masks again."""
        self._is_dirty = True

    def _apply_events(self, *, poll: bool) -> TreeWalk:
        walk = self.walk
        if walk is not None:
            self._collect(walk)
        if walk is None or not (walk.has_all_events() or (walk.watcher.exhausted and not poll)):
            walk = self._walk_anew()
        elif poll:
            for entry in (stale := walk.stale()):
                walk.redo(entry)
            if stale:
                self.checkouts.note_lost_events()
        events, self._backlog = self._backlog, {}
        for (listener, name), mask in events.items():
            for path in listener.paths_named(name) if mask & _REMOVED else ():
                if (gone := listener.children.get(path)) and gone in walk.marks and gone.scope.is_startup:
                    self.startup.note_removed(gone)
            walk.apply(listener, name, mask)
        for top in self.checkouts.note_events(events):
            self.secrets.reconsider(top)
        # A folder that moves during a walk can be missed at both its places.
        self._collect(walk)
        moving = any(mask & inotify.IS_FOLDER and mask & inotify.MOVED for mask in self._backlog.values())
        was_complete = self._is_complete
        self._is_complete = walk.watcher.exhausted or not (moving or walk.watcher.lost)
        walk.changed |= self._is_complete and not self.masks["complete"] and not was_complete
        return walk

    def _collect(self, walk: TreeWalk) -> None:
        for key, mask in walk.watcher.take().items():
            self._backlog[key] = self._backlog.get(key, 0) | mask

    def _walk_anew(self) -> TreeWalk:
        old = self.walk
        watcher: inotify.Watcher[Entry] = inotify.Watcher(
            exhausted=old is not None and old.watcher.exhausted, on_event=self._calls.wake
        )
        self._backlog = {}
        try:
            self.walk = walk = TreeWalk(self.guards, self._to_walk, watcher, self._calls.is_abandoned)
        except BaseException:
            watcher.close()
            raise
        try:
            walk.opened = old.opened if old else set()
            walk.start()
        finally:
            if old:
                old.close()
        self.checkouts.note_lost_events()
        return walk

    def _review(self, walk: TreeWalk, *, is_last: bool, recheck: bool) -> bool:
        """Judge the secrets and start-up files that have changed. True if the walk must be updated again."""
        modified, walk.modified = walk.modified, set()
        self._outdated |= {entry for entry in modified if walk.marks.get(entry) == "hidden"}
        is_complete = self._is_complete and not self._locked
        secrets = None
        if walk.changed:
            secrets = [e for e, mark in walk.marks.items() if mark == "hidden" and e.scope.is_default_secret]
        self.secrets.note_closed(walk.closed)
        walk.closed = set()
        is_quiet = is_last or not self.is_call_writing()
        self._is_dirty |= self.secrets.review(secrets, modified, is_quiet=is_quiet) or walk.changed
        self._hide_ahead(walk, modified)

        written = [entry for entry in modified if entry.scope.is_startup and entry in walk.marks]
        if written or walk.touched or (is_complete and not self._was_sorted_whole):
            walk.note_touched(written)
            written += self._sort_startup_files(walk, complete=is_complete)
            self._is_dirty = True
        walk.changed = walk.changed and bool(walk.newly_hidden)
        has_acted = self.startup.review(None if recheck else written, is_last=is_last)
        self._is_dirty |= has_acted
        if self._is_dirty:
            if is_complete:
                self.secrets.forget_removed()
            has_acted |= self._inspect_hidden_folders(walk)
        return has_acted or walk.changed

    def _hide_ahead(self, walk: TreeWalk, modified: set[Entry]) -> None:
        """Send the masks of new secrets at once, since working out thousands of masks again is slow."""
        added, walk.newly_hidden = walk.newly_hidden, []
        if len(walk.marks) < _MANY_MARKS or not self._calls.is_any_running():
            return
        uncovered = (entry for entry in modified if entry.path not in self.masks["hidden"])
        hidden = {
            entry.path: entry.seen.stamp
            for entry in (*added, *uncovered)
            if walk.marks.get(entry) == "hidden" and entry.listed is None and not self.secrets.is_shown(entry)
        }
        if 0 < len(hidden) < _MANY_MARKS:
            self._calls.hide(no_masks() | {"hidden": hidden, "complete": False})
            self._has_hidden_ahead = True

    def _sort_startup_files(self, walk: TreeWalk, *, complete: bool) -> list[Entry]:
        """Sort the start-up files, with those that Git's settings name, into the user's and the fresh.

        Returns those to judge.
        """

        def startup_entries() -> list[Entry]:
            return [entry for entry in walk.marks if entry.scope.is_startup and entry.writable]

        new = self.startup.update(startup_entries(), complete=False)
        has_same_repositories = self.checkouts.follow(walk, walk.touched)
        walk.touched, self._was_sorted_whole = set(), complete
        # If calls have changed nothing that Git reads, then it is the user who has named more files.
        are_users = has_same_repositories and not self.startup.has_changes
        return new + self.startup.update(startup_entries(), complete=complete, are_users=are_users)

    def set_aside_replays(self) -> None:
        """Set aside the commands of any rebase or cherry-pick that a call left unfinished.

        It must wait until the call is over, since its own `git rebase --exec` needs them.
        """
        while self.checkouts.replays:
            for path in runnable_in(self.checkouts.replays.pop()):
                with suppress(FileNotFoundError, NotADirectoryError), NameInFolder(path) as name:
                    rest = without_commands(path)
                    reason = "Git would run a command in it on being told to continue"
                    self._calls.report(moved_aside(path, reason, name.set_aside(name)))
                    if rest:
                        name.create(rest)

    def _inspect_hidden_folders(self, walk: TreeWalk) -> bool:
        """Walk the hidden folders that are now shown, or that a call could have filled.

        True if there were any.
        """
        folders = [entry for entry, mark in walk.marks.items() if mark == "hidden" and entry.seen.is_folder]
        has_acted, was_locked, self._locked = False, self._locked, set()
        for entry in folders:
            identity = entry.seen.identity
            is_new = (
                identity not in self._hidden_folders and entry.writable and not _is_scratch_space(entry.path)
            )
            if entry.listed is None and (self.secrets.is_shown(entry) or (is_new and self.is_call_writing())):
                has_acted |= identity not in walk.opened
                if identity not in walk.opened:
                    walk.opened.add(identity)
                    walk.redo(entry)
            elif entry.listed is False and is_new and self._calls.is_any_running():
                has_acted |= self._handle_unlistable(entry)
            if identity not in self._locked and not (
                has_acted and entry.listed is False and not is_too_deep(entry.path)
            ):
                self._hidden_folders.add(identity)
        if self._is_complete:
            self._hidden_folders &= {entry.seen.identity for entry in folders}
        walk.changed |= bool(was_locked - self._locked)
        return has_acted

    def _handle_unlistable(self, folder: Entry) -> bool:
        """Make an unlistable folder listable, or set it aside if it is too deep. True if either was done.

        The host could still open a file in it by name.
        """
        with (
            suppress(FileNotFoundError, NotADirectoryError, PermissionError),
            NameInFolder(folder.path) as name,
        ):
            if is_too_deep(folder.path):
                if self.is_call_writing():
                    reason = "it lies too deep to be watched"
                    self._calls.report(moved_aside(folder.path, reason, name.set_aside(name)))
                    return True
            elif (found := name.status()) and found.owner == os.geteuid() and not found.mode & stat.S_IRUSR:
                if not found.mode & stat.S_IXUSR:
                    self._locked.add(folder.seen.identity)
                    return False
                name.make_listable()
                hint = "a folder that can be entered must stay listable, so that what is put in it is seen"
                self._calls.report(Notice(folder.path, hint))
                return True
        return False

    def _make_masks(self, walk: TreeWalk) -> bool:
        complete = self._is_complete and not self._locked
        if not self._is_dirty and complete == self.masks["complete"]:
            return False
        marks = {entry: kept for entry, mark in walk.marks.items() if (kept := self._mark_of(entry, mark))}
        masks = masks_for(walk, marks, complete=complete)
        self.roots = [files.identity_of(tree) for tree in self.trees]
        self._is_dirty = False
        if masks == self.masks and not self._has_hidden_ahead:
            return False
        self.masks, self._has_hidden_ahead = masks, False
        return True

    def _mark_of(self, entry: Entry, mark: Mark) -> Mark | None:
        scope = entry.scope
        if mark == "hidden" and entry.seen.identity in self._locked:
            return None
        if mark == "hidden" and self.secrets.is_shown(entry) and (entry.listed or not entry.seen.is_folder):
            is_frozen = scope.has_stronger_rule or (scope.is_startup and self.startup.needs_mask(entry))
            return "read_only" if entry.writable and is_frozen else None
        if scope.is_only_startup and mark != "hidden":
            return mark if self.startup.needs_mask(entry) else None
        if mark == "pinned" and stat.S_ISLNK(entry.seen.mode) and entry.parent and not scope.is_startup:
            # A symlink is pinned for the sake of what it leads to.
            return mark if self._pins_its_link(entry) else None
        return mark

    def _pins_its_link(self, link: Entry) -> bool:
        targets = [each for each in link.children.values() if self.walk and each in self.walk.marks]
        if targets:
            return any(self._mark_of(each, self.walk.marks[each]) for each in targets)  # type: ignore[union-attr]
        # The user's link may lead to a secret later. No default hides what a call's own leads to.
        scope = self.guards.scope_at(link.path, False)
        is_default = scope.is_default_secret and not (scope.has_stronger_rule or link.symlink)
        return not (is_default and is_own_symlink(link.path))


def _is_scratch_space(path: str) -> bool:
    """Whether it is another sandbox's, in a temporary folder that this one is granted."""
    folder, name = os.path.split(path)
    return name.startswith(SCRATCH_PREFIX) and folder in map(os.path.realpath, temporary_folders())
