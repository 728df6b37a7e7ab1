"""Follows the Git repositories in and above a walk's writable trees."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping

from ...linux import inotify
from ...linux.pathnames import lineage, nearest
from .calls import Calls
from .entries import Entry
from .git_config import Setting
from .history import History
from .replays import REPLAYS
from .repository import (
    Configuration,
    Named,
    Repository,
    bare_repository,
    repositories_above,
    repository_at,
    users_files,
)
from .walk import EVERYWHERE, TreeWalk, Use

_ABOUT_TIPS = re.compile(r"(?<!/logs)/(HEAD|packed-refs|refs|reftable)(/|$)")
_IN_A_GIT_FOLDER: dict[str, Use] = {
    "config": "file",
    "config.worktree": "file",
    "commondir": "file",
    "hooks": "folder",
}


class Checkouts:
    """The Git repositories in and above the writable `trees`."""

    def __init__(
        self, trees: list[str], history: History, calls: Calls, is_call_writing: Callable[[], bool]
    ) -> None:
        self.replays: set[str] = set()  # the folders of rebases and the like that calls have changed
        self._trees = trees
        self._history = history
        self._is_call_writing = is_call_writing
        self._calls = calls
        self._configuration = Configuration()
        self._found: dict[Entry, Repository | None] = {}  # by the work tree, or else by Git's own folder
        self._named: dict[Repository, set[Named]] = {}
        self._commons: set[str] = set()  # the writable ones
        self._moved_tips: dict[str, bool] = {}  # by repository, whether a call may have moved them

    def follow(self, walk: TreeWalk, touched: set[str]) -> bool:
        """Have the walk guard what each repository's settings name, now that these paths have changed.

        Returns True if the repositories are the same ones as before.
        """
        if not self._trees:
            return True
        above = {folder for path in touched for folder in lineage(path)}

        def is_outdated(repository: Repository | None) -> bool:
            return repository is None or EVERYWHERE in touched or not above.isdisjoint(repository)

        found = {folder: known for folder, known in self._found.items() if not is_outdated(known)}
        self._found = {folder: found.get(folder) or repository_at(folder.path) for folder in walk.checkouts}
        for folder in walk.git_folders - walk.checkouts:
            if not folder.path.endswith("/.git"):
                self._found[folder] = found.get(folder) or bare_repository(folder.path)
        repositories = {*filter(None, self._found.values())}.union(*map(repositories_above, self._trees))
        # A folder can be both a work tree and a repository.
        repositories.update(bare_repository(folder.path) for folder in walk.git_folders & walk.checkouts)

        first = users_files()
        users, included = self._configuration.gather(first)
        before, self._named = self._named, {}
        for each in repositories:
            is_known = each in before and not is_outdated(each)
            self._named[each] = before[each] if is_known else set(self._named_by(each, users, walk))
        commons = {each.common for each in repositories}
        unread = {each.common for each in repositories if each not in before or is_outdated(each)}
        self._commons = (self._commons & commons) | set(filter(walk.is_writable, commons - self._commons))
        for common in self._commons & unread:
            if not self._history.knows(common):
                self._history.refresh(common, self._is_call_writing)

        named: set[Named] = {(path, "file") for path in (*first, *included)}
        for folder in walk.git_folders:
            if not folder.path.endswith(".git"):  # otherwise the defaults' patterns have these
                named.update((f"{folder.path}/{name}", use) for name, use in _IN_A_GIT_FOLDER.items())
        walk.follow_only({each for each in named.union(*self._named.values()) if "\0" not in each[0]})
        return before.keys() == repositories

    def _named_by(self, repository: Repository, users: list[Setting], walk: TreeWalk) -> Iterator[Named]:
        yield from self._configuration.named_by(repository, users)
        if not walk.is_writable(repository.common):  # its settings may change, and name something of ours
            yield f"{repository.common}/config", "way"

    def note_events(self, events: Mapping[tuple[Entry, str], int]) -> list[str]:
        """Note the events that move a ref or touch a rebase.

        Returns the work trees in which the user's own commits are already known to have changed.
        """
        for (listener, name), mask in events.items() if self._commons else ():
            path = f"{listener.path}/{name}"
            is_replay = name in REPLAYS or listener.path.endswith(REPLAYS)
            if is_replay and listener.writable and self._is_call_writing():
                self.replays.add(path if name in REPLAYS else listener.path)
            if not _ABOUT_TIPS.search(path) or name.endswith(".lock"):
                continue
            if (common := nearest(listener.path, self._commons)) and not path.startswith(f"{common}/logs/"):
                self._moved_tips[common] = self._moved_tips.get(common) or self._may_come_from_a_call(mask)
        users = [common for common, by_a_call in self._moved_tips.items() if not by_a_call]
        return self._read(users, self._calls.has_any_renamed) if users and self._is_call_writing() else []

    def _may_come_from_a_call(self, mask: int) -> bool:
        """Whether a call may have caused this event on a ref.

        Git renames a new tip into place. A call could also write one by a descriptor that it holds.
        """
        if mask & inotify.CLOSE_WRITE:
            return self._calls.is_any_running()
        return self._calls.has_any_renamed() if mask == inotify.MOVED_TO else self._is_call_writing()

    def note_lost_events(self) -> None:
        by_a_call = self._is_call_writing()
        self._moved_tips |= {common: self._moved_tips.get(common) or by_a_call for common in self._commons}

    def read_moved_tips(self) -> list[str]:
        """Read the refs that have moved. Returns the work trees whose user's own commits have changed."""
        return self._read(list(self._moved_tips), self._is_call_writing)

    def _read(self, commons: list[str], has_a_call_begun: Callable[[], bool]) -> list[str]:
        changed = set()
        for common in commons:
            if self._history.refresh(
                common, (lambda: True) if self._moved_tips[common] else has_a_call_begun
            ):
                changed.add(common)
            del self._moved_tips[common]
        return [each.top for each in self._named if each.common in changed] if changed else []
