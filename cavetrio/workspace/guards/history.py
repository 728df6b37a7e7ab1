"""Tells whether a file is a version from a commit that the user had, rather than one that a call made."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from ...linux.statx import status_of
from . import files, ledger
from .files import FileContents
from .repository import Configuration, Repository, repositories_above

if TYPE_CHECKING:
    from collections.abc import Callable

    from ...wire.blueprint import Identity
    from .objects import ConfinedGit, Objects

_MOST_COMMITS = 10_000  # searched for a start-up file's version
_MOST_TIPS = 64  # searched for a secret's name, of which most are in no commit
_MOST_OPEN = 8  # processes of Git at one time
_LARGEST_LIST = 64 << 20
_ID = re.compile(rb"^[0-9a-f]{40}(?:[0-9a-f]{24})?\b", re.MULTILINE)


class History:
    """The commits of each repository, told apart into the user's and those that calls made.

    It keeps the tips of the branches, tags and stashes. `can_read` says whether a call can read a path, and
    `git` finds the host's program.
    """

    def __init__(self, can_read: Callable[[str], bool], git: Callable[[], str | None]) -> None:
        self._can_read = can_read
        self._git = git
        self._configuration = Configuration()
        self._tips: dict[Identity, dict[str, str]] = {}  # by the repository's shared folder
        self._open: dict[str, tuple[ExitStack, Objects]] = {}

    def knows(self, common: str) -> bool:
        return (found := status_of(common)) is not None and found.identity in self._tips

    def refresh(self, common: str, by_a_call: Callable[[], bool]) -> bool:
        """Read a repository's tips again. Returns True if they have changed and no call can have done it.

        `by_a_call` is asked after the reading. If it says yes, the ledger notes the new tips as a call's.
        """
        if not (found := status_of(common)):
            return False
        before, now = self._tips.get(found.identity, {}), self._read_tips(common)
        self._tips[found.identity] = now
        if now.keys() == before.keys():
            return False
        if not by_a_call():
            return True
        known = set(ledger.facts(found.identity))
        left = (
            f"left {tip}"
            for tip in now
            if tip not in before and known.isdisjoint((f"had {tip}", f"stash {tip}"))
        )
        had = (f"{before[tip]} {tip}" for tip in before if tip not in now and f"left {tip}" not in known)
        ledger.note(found.identity, *left, *had)
        return False

    def _read_tips(self, common: str) -> dict[str, str]:
        """Map the id of each tip, HEAD first, to its word in the ledger: "had" or "stash"."""
        worktrees = [entry.path for entry in _entries(f"{common}/worktrees")]
        paths = [f"{folder}/HEAD" for folder in (common, *worktrees)]
        folders = [f"{common}/refs"]
        for folder in folders:
            for entry in _entries(folder):
                (folders if entry.is_dir(follow_symlinks=False) else paths).append(entry.path)
        texts = {
            path: _read(path) for path in (*paths, f"{common}/packed-refs") if not path.endswith(".lock")
        }
        stash = _ID.findall(texts.pop(f"{common}/refs/stash", b""))
        if os.path.isdir(f"{common}/reftable"):
            with suppress(FileNotFoundError), self._start(common, "show-ref", "--head") as git:
                texts[""] = git.stdout.read(_LARGEST_LIST)
        # A branch that is checked out comes before the rest, of which there may be thousands.
        heads = [
            texts.get(f"{common}/{os.fsdecode(text[5:].strip())}", b"")
            for text in texts.values()
            if text.startswith(b"ref: ")
        ]
        lines = [line for text in (*heads, *texts.values()) for line in text.splitlines()]
        stash += [tip for line in lines if line.endswith(b" refs/stash") for tip in _ID.findall(line)]
        tips = {tip.decode(): "had" for line in lines for tip in _ID.findall(line)}
        return tips | {tip.decode(): "stash" for tip in stash}

    def _users_tips(self, common: str) -> dict[str, str]:
        if not (found := status_of(common)):
            return {}
        facts = [fact.partition(" ")[::2] for fact in reversed(ledger.facts(found.identity))]
        # A repository that is not watched is one that no call can write.
        current = self._tips[found.identity] if found.identity in self._tips else self._read_tips(common)
        left = {tip for word, tip in facts if word == "left"}
        earlier = {tip: word for word, tip in facts if word in ("had", "stash")}
        return {tip: word for tip, word in (current | earlier).items() if tip not in left}

    def _start(self, common: str, *arguments: str) -> ConfinedGit:
        from .objects import ConfinedGit

        if not (program := self._git()):
            raise FileNotFoundError("the host has no Git")
        included = self._configuration.of(Repository(common, common, common))[1]
        return ConfinedGit(program, common, filter(os.path.isfile, included), *arguments)

    def _objects(self, common: str) -> Objects | None:
        from .objects import Objects

        if common not in self._open:
            if len(self._open) >= _MOST_OPEN:
                self.close()
            try:
                git = (stack := ExitStack()).enter_context(self._start(common, "cat-file", "--batch"))
            except OSError as error:
                if files.is_shortage(error):
                    raise
                return None
            self._open[common] = stack, Objects(git)
        return self._open[common][1]

    def close(self) -> None:
        """End the processes of Git. They are started again when needed."""
        while self._open:
            self._open.popitem()[1][0].close()

    def _readable(self, path: str) -> list[Repository]:
        above = repositories_above(os.path.dirname(path))
        return [each for each in above if self._can_read(f"{each.common}/objects")]

    def _search(
        self, path: str, contents: FileContents | None, choose: Callable[[str], tuple[list[str], int]]
    ) -> bool:
        """Whether a commit has these contents at this path or, if `contents` is None, a folder.

        `choose` gives the tips to start from in a repository, and how many commits to look at.
        """
        from .objects import FOLDER_MODE, LINK_MODE

        repositories = self._readable(path)
        # A clone or a copy inside a work tree has the outer repository's files, at its own top.
        names = dict.fromkeys(os.path.relpath(path, each.top) for each in repositories)
        for common in dict.fromkeys(each.common for each in repositories):
            tips, most = choose(common)
            if not tips or not (objects := self._objects(common)):
                continue
            blobs = _stored(objects, contents, tips[0]) if contents else set()
            for tree in objects.commits(tips, most) if blobs or not contents else ():
                for mode, found in filter(None, (objects.find(tree, name) for name in names)):
                    is_file = contents and found in blobs and contents.is_link == (mode == LINK_MODE)
                    if is_file or (not contents and mode == FOLDER_MODE):
                        return True
        return False

    def has_version(self, path: str, contents: FileContents) -> bool:
        """Whether any commit that the user had has these contents at this path."""
        return self._search(path, contents, lambda common: (list(self._users_tips(common)), _MOST_COMMITS))

    def is_tracked(self, path: str, contents: FileContents | None) -> bool:
        """Whether the tip of one of the user's branches has these contents here or, for None, a folder."""

        def branches(common: str) -> tuple[list[str], int]:
            tips = [tip for tip, word in self._users_tips(common).items() if word == "had"]
            return tips, min(len(tips), _MOST_TIPS)

        return self._search(path, contents, branches)

    def stash(self, path: str, contents: FileContents) -> bool:
        """Whether any stash or commit has the user's file. If so, note that a call may bring it back."""

        def everything(common: str) -> tuple[list[str], int]:
            tips = self._read_tips(common)
            return sorted(tips, key=lambda tip: tips[tip] != "stash")[:_MOST_TIPS], 2 * _MOST_TIPS

        if not self._search(path, contents, everything):
            return False
        for subject, named in self._stash_entries(path, contents):
            ledger.note_contents(subject, "stashed", named)
        return True

    def was_stashed(self, path: str, contents: FileContents) -> bool:
        return any(
            ledger.has_contents(subject, "stashed", named)
            for subject, named in self._stash_entries(path, contents)
        )

    def _stash_entries(self, path: str, contents: FileContents) -> Iterator[tuple[Identity, bytes]]:
        for each in self._readable(path)[:1]:
            if found := status_of(each.common):
                name = os.fsencode(os.path.relpath(path, each.top))
                yield found.identity, b"%b\0%d\0%b" % (name, contents.is_link, contents.data)


def _stored(objects: Objects, contents: FileContents, like: str) -> set[str]:
    from .objects import object_id

    forms = {contents.data, contents.data.replace(b"\r\n", b"\n")}  # a checkout may have added the CRs
    return set(filter(objects.read, (object_id(b"blob", data, like) for data in forms)))


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(folder) as entries:
        return list(entries)
    return []


def _read(path: str) -> bytes:
    contents = files.read(path, _LARGEST_LIST)
    return contents.data if contents and stat.S_ISREG(contents.mode) else b""
