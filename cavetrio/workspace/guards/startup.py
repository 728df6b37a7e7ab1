"""Keeps calls from leaving anything that the user's Git, shell or editor would run.

A start-up file is either the user's or fresh. The user's is read-only, so any change to it is the user's too,
but for those that are made here on a call's behalf. A fresh one has appeared while a call was writing. It has
no mask, since that call may hold it open, so each version of it is judged, and set aside unless it is
harmless. Between calls a fresh one becomes the user's if it stands for one of theirs. Otherwise it stays the
calls' own, to move or remove, until the user changes it.
"""

from __future__ import annotations

import errno
import math
import os
import re
import stat
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ...linux.pathnames import ancestors, nearest
from . import files, ledger, vetting
from .entries import Entry, EntryKey
from .files import FileContents, NameInFolder
from .history import History

_WRITING_SECONDS = 0.05  # for a file that is still open to be finished
_SAVING_SECONDS = 0.2  # for an editor to put back a file that it has moved away
# Whether one of these belongs to a repository depends on what lies beside it, so Git's own rule finds them.
_BY_POSITION = re.compile(r"\.git/(modules|worktrees)/")
_MARKS_A_CHECKOUT = re.compile(r"(.*)/\.git(/config)?", re.DOTALL)


class Notice(NamedTuple):
    """A notice to a call: why a start-up file was not changed, or what was done about it."""

    path: str
    hint: str


def moved_aside(path: str, reason: str, aside: str) -> Notice:
    return Notice(path, f"{reason}, so it was moved to {aside!r}. If you trust it, move it back on the host")


class _FreshFile:
    """The state of a fresh start-up file, which is one that a call may have written."""

    def __init__(
        self, accepted: FileContents | None = None, *, was_users: bool = False, is_own: bool = False
    ) -> None:
        self.accepted = accepted  # the last version that was harmless, or the user's
        self.was_users = was_users
        self.is_own = is_own  # the ledger has it as a call's, so it stays fresh
        self.is_version = False  # it was accepted because the user has had it there
        self.is_held = False  # a call can write it with no further system call that we would hear of
        self.unfinished_since: float | None = None


def is_exempt(entry: Entry) -> bool:
    """Whether an entry has the name of a start-up file, but lies where nothing would run it."""
    if entry.symlink or entry.is_named_by_git:
        return False
    return bool(_BY_POSITION.search(entry.path)) or (entry.is_in_a_dependency and ".git" not in entry.path)


class StartupFiles:
    """The start-up files in one guard's trees.

    `is_watched` says whether a real path is in a writable tree.
    """

    def __init__(
        self,
        history: History,
        is_watched: Callable[[str], bool],
        is_call_writing: Callable[[], bool],
        report: Callable[[Notice], None],
    ) -> None:
        self._history = history
        self._is_watched = is_watched
        self._is_call_writing = is_call_writing
        self._report = report
        self._entries: dict[EntryKey, Entry] = {}
        self._users: dict[EntryKey, float] = {}  # and until when, for one that is missing
        self._fresh: dict[EntryKey, _FreshFile] = {}
        self._removed: set[EntryKey] = set()

    def note_removed(self, entry: Entry) -> None:
        """Note that an entry was removed or renamed, which only the user can do to a masked file."""
        self._removed.add(entry.seen.key)

    @property
    def has_fresh(self) -> bool:
        return bool(self._fresh)

    @property
    def has_changes(self) -> bool:
        """Whether calls have changed any start-up file since `adopt_the_fresh`."""
        return not all(fresh.is_own for fresh in self._fresh.values())

    @property
    def has_held(self) -> bool:
        return any(fresh.is_held for fresh in self._fresh.values())

    def needs_mask(self, entry: Entry) -> bool:
        if entry.seen.key in self._fresh or is_exempt(entry):
            return False
        return not (entry.seen.is_folder and entry.is_named_by_git and not entry.path.endswith("/hooks"))

    def update(self, entries: Iterable[Entry], *, complete: bool, are_users: bool = False) -> list[Entry]:
        """Sort all the start-up entries into the user's and the fresh. Returns the fresh that are new."""
        before, now, is_call_writing = (
            self._entries,
            time.monotonic(),
            self._is_call_writing() and not are_users,
        )
        present = {entry.seen.key: entry for entry in entries if not is_exempt(entry)}
        self._entries = present if complete else before | present
        new = []
        for key, entry in present.items():  # a folder comes before what is in it
            if key in self._fresh:
                if before.get(key) is not entry:
                    self._fresh[key].is_own &= (
                        key in before and before[key].seen.identity == entry.seen.identity
                    )
                    new.append(entry)
            elif self._users.get(key, 0) > now or self._is_in_a_masked_folder(entry):
                self._users[key] = math.inf
            elif not is_call_writing:
                if own := _as_left_by_a_call(entry):
                    self._fresh[key] = own
                else:
                    self._users[key] = math.inf
            else:
                self._fresh[key] = _FreshFile()
                new.append(entry)
        for key in self._users.keys() - self._entries.keys():
            if key in self._removed:
                self._users[key] = now + _SAVING_SECONDS
            elif key in before or self._users[key] < now:
                del self._users[key]
        if complete:
            self._removed.clear()
        return new

    def _is_in_a_masked_folder(self, entry: Entry) -> bool:
        folder = entry.parent.parent if entry.symlink and entry.parent is entry.symlink else entry.parent
        if folder is None or folder.path != os.path.dirname(entry.path) or not hasattr(folder, "seen"):
            return False
        return self._users.get(folder.seen.key) == math.inf and self.needs_mask(folder)

    def forget_missing(self) -> None:
        """Forget the user's files that are missing.

        It runs before a call starts, so that a file which the call makes under such a name is judged.
        """
        self._users = {key: until for key, until in self._users.items() if until == math.inf}

    @property
    def has_missing(self) -> bool:
        return len(self._users.keys() - self._entries.keys()) > 0

    def adopt_the_fresh(self) -> None:
        """Make each fresh file the user's if it stands for one of theirs, and note the rest in the ledger.

        No call that may hold one open can still be running.
        """
        present = {self._entries[key].path: key for key in self._fresh.keys() & self._entries.keys()}
        made = {path for path, key in present.items() if not self._fresh[key].was_users}
        checkouts = {found[1] for found in map(_MARKS_A_CHECKOUT.fullmatch, made) if found}
        fresh, self._fresh = self._fresh, {}
        for path, key in present.items():
            if path in made and (not fresh[key].is_version or nearest(path, checkouts)):
                self._fresh[key] = fresh[key]
                if not fresh[key].is_own:
                    accepted, fresh[key].is_own = fresh[key].accepted, True
                    ledger.note_contents(
                        self._entries[key].seen.identity, "own", accepted.data if accepted else b""
                    )
            else:
                self._users[key] = math.inf

    def review(self, entries: Iterable[Entry] | None, *, is_last: bool) -> bool:
        """Judge these fresh entries, or all. True if one has been set aside, or has become the user's.

        With `is_last`, the calls have stopped writing.
        """
        keys = (
            self._fresh.keys()
            if entries is None
            else {each.seen.key for each in entries} & self._fresh.keys()
        )
        chosen = [self._entries[key] for key in keys if key in self._entries]
        # What a symlink leads to may be a start-up file only because of that symlink.
        links = [entry for entry in chosen if stat.S_ISLNK(entry.seen.mode)]
        for group in (
            links,
            [entry for entry in chosen if not (stat.S_ISLNK(entry.seen.mode) or entry.seen.is_folder)],
        ):
            if sum(self._review_one(entry, is_last) for entry in group):
                return True
        return False

    def _review_one(self, entry: Entry, is_last: bool) -> bool:
        try:
            with _name_of(entry) as name:
                return self._judge(entry.path, name, is_last)
        except OSError as error:
            if files.is_shortage(error):
                raise
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, None):
                hint = f"remove it on the host now: it could not be set aside ({error.strerror})"
                self._report(Notice(entry.path, hint))
            return False  # it has moved, and an event will say so

    def _judge(self, path: str, name: NameInFolder, is_last: bool) -> bool:
        fresh, now = self._fresh[name.key], time.monotonic()
        if (found := name.status()) is None or stat.S_ISDIR(found.mode):
            return False
        is_open = name.is_being_written() if stat.S_ISREG(found.mode) else False
        contents = name.read()
        # Asked after the reading, since a call announces its writes before it makes them.
        by_a_call = fresh.is_held or self._is_call_writing()
        fresh.is_held = by_a_call and is_open is not False
        is_linked = found.links > 1  # it could be written by its other name, unseen
        if contents and fresh.accepted and contents.data == fresh.accepted.data and not is_linked:
            fresh.unfinished_since = None
            return False
        if not by_a_call:
            del self._fresh[name.key]
            self._users[name.key] = math.inf
            return True
        is_empty = contents is not None and not contents.data
        if is_empty and (is_open or not is_last):
            return False  # nothing has been written yet
        objection = "it has a second name" if is_linked else self._objection(path, contents, fresh.accepted)
        if is_version := bool(objection and not is_linked and self._has_been_there(path, contents)):
            objection = None
        if objection is None:
            fresh.is_version, fresh.is_own = is_version, False
            fresh.accepted, fresh.unfinished_since = None if is_empty else contents, None
            return False
        fresh.unfinished_since = fresh.unfinished_since or now
        if (is_open or (is_open is None and not is_last)) and now < fresh.unfinished_since + _WRITING_SECONDS:
            return False
        if name.read() != contents:
            fresh.is_held = True
            if now < fresh.unfinished_since + _WRITING_SECONDS:
                return False  # it was finished while we judged its start
        folders = {each.path for each in self._entries.values() if each.seen.is_folder}
        with NameInFolder([path, *(each for each in ancestors(path) if each in folders)][-1]) as outermost:
            aside = name.set_aside(outermost)  # in such a folder, any name may be run
        fresh.is_held, fresh.is_own, fresh.unfinished_since = False, False, None
        self._report(moved_aside(path, objection, aside))
        if fresh.accepted:
            name.create(fresh.accepted)
        return True

    def _objection(self, path: str, contents: FileContents | None, before: FileContents | None) -> str | None:
        if contents is None:
            return "the host would act on it, and it cannot be checked"
        objection: str | None = "the host would follow this symlink to something that it runs"
        if not contents.is_link:
            objection = vetting.objection(path, contents.data, before and before.data, self._is_watched)
        if objection is None or (vetting.is_pointer(path) and not contents.is_link):
            return objection
        return None if not contents.is_link and self._is_a_copy(path, contents) else objection

    def _is_a_copy(self, path: str, contents: FileContents) -> bool:
        """Whether one of the user's start-up files has the same name and contents."""
        name = os.path.basename(path)
        namesakes = (each for key, each in self._entries.items() if key[1] == name and key in self._users)
        return any(
            (theirs := files.read(each.path)) and not theirs.is_link and theirs.data == contents.data
            for each in namesakes
            if each.path != path and each.scope.is_only_startup
        )

    def _has_been_there(self, path: str, contents: FileContents | None) -> bool:
        """Whether the user has had these contents at this path, in a commit or before a call stashed them."""
        if contents is None or (vetting.is_pointer(path) and not contents.is_link):
            return False
        return self._history.was_stashed(path, contents) or self._history.has_version(path, contents)

    def remove(self, entry: Entry) -> Notice | None:
        """Remove one of the user's start-up files for a call, if nothing is lost by that."""
        with _name_of(entry) as name:
            if entry.seen.is_folder:
                name.remove(is_folder=True)
                self.release(entry, None)
                return None
            contents = name.read()
            if not contents or not self._can_go(entry, contents):
                return Notice(
                    entry.path, _on_the_host("it is in none of your commits, and the host acts on it")
                )
            name.remove()
        self.release(entry, contents)
        return None

    def _can_go(self, entry: Entry, contents: FileContents) -> bool:
        path, data = entry.path, contents.data
        if not contents.is_link and vetting.objection(path, data, None, self._is_watched) is None:
            return True
        if vetting.is_generated(path) or self._history.is_tracked(path, contents):
            return True
        return self._history.stash(path, contents) or self._history.has_version(path, contents)

    def release(self, entry: Entry, contents: FileContents | None) -> None:
        """Let a call write one of the user's start-up files.

        `contents` come back if its version is set aside.
        """
        self._users.pop(entry.seen.key, None)
        self._fresh[entry.seen.key] = _FreshFile(contents, was_users=True)

    def check_replacement(self, path: str, source: str) -> tuple[FileContents | None, Notice | None]:
        """Read the file that a call would rename to `path`, and say why it may not, if so."""
        contents = files.read(source)
        objection = self._objection(path, contents, files.read(path))
        if objection is None or self._has_been_there(path, contents):
            return contents, None
        return contents, Notice(path, _on_the_host(objection))

    def replace(self, entry: Entry, source: str) -> Notice | None:
        """Rename `source` over one of the user's start-up files for a call, as Git saves its settings."""
        contents, refusal = self.check_replacement(entry.path, source)
        if refusal or not contents:
            return refusal
        with _name_of(entry) as name, NameInFolder(source) as old:
            before = name.read()
            if not before or before.is_link or contents.is_link:
                return Notice(entry.path, _on_the_host(vetting.UNKNOWN))
            is_vetted = vetting.objection(entry.path, contents.data, before.data, self._is_watched) is None
            if not is_vetted and not self._can_go(entry, before):
                return Notice(entry.path, _on_the_host("your version of it is in none of your commits"))
            name.overwrite(contents.data)
            old.remove()
        return None


def _name_of(entry: Entry) -> NameInFolder:
    """Open the entry's folder. Raises FileNotFoundError if another folder has taken its place."""
    if (name := NameInFolder(entry.path)).key != entry.seen.key:
        name.close()
        raise FileNotFoundError(errno.ENOENT, "its folder has moved")
    return name


def _on_the_host(reason: str) -> str:
    return f"{reason}. Make that change on the host"


def _as_left_by_a_call(entry: Entry) -> _FreshFile | None:
    """The state of a file that a call of an earlier sandbox made, if nobody has changed it since."""
    if not ledger.facts(entry.seen.identity):
        return None
    contents = None if entry.seen.is_folder else files.read(entry.path)
    is_own = ledger.has_contents(entry.seen.identity, "own", contents.data if contents else b"")
    return _FreshFile(contents, is_own=True) if is_own and (contents or entry.seen.is_folder) else None
