"""What a walk of the granted trees keeps.

The walk runs in a thread, but a collection of garbage stops every thread, and one is due after so many new
containers. So an ordinary folder is kept as a single object, here and in `inotify`.
"""

from __future__ import annotations

import os
import stat
from typing import TYPE_CHECKING, Literal, NamedTuple

from ...policy.compiling.guard_defaults import DEPENDENCIES
from ...policy.compiling.guards import Matches, Scope

if TYPE_CHECKING:
    from ...wire.blueprint import Identity, Stamp

Mark = Literal["hidden", "read_only", "writable", "pinned"]
EntryKey = tuple["Identity", str]  # a folder and a name in it, which outlast any move of that folder

NO_SCOPE = Scope({}, {})
_NO_CHILDREN: dict[str, Entry] = {}  # shared, and never added to


class EntryStatus(NamedTuple):
    """The status of the file at a marked entry's path, as last seen."""

    identity: Identity
    key: EntryKey
    serial: int
    mode: int
    size: int
    modified: int

    @property
    def stamp(self) -> Stamp:
        return self.identity, self.key[0], self.serial, self.mode, self.size, self.modified

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Entry:
    """A node of the walk: a folder, or a guarded path. Ordinary files have none."""

    __slots__ = ("alive", "children", "listed", "parent", "path", "scope", "seen", "via", "writable")

    seen: EntryStatus  # only a marked entry has one

    def __init__(self, path: str, parent: Entry | None, scope: Scope, writable: bool) -> None:
        self.path = path
        self.parent = parent
        self.scope = scope
        self.writable = writable
        self.via: Link | None = parent if isinstance(parent, Link) else parent.via if parent else None
        self.children = _NO_CHILDREN  # by path
        self.listed: bool | None = None  # None if there was no need to try
        self.alive = True

    @property
    def symlink(self) -> Link | None:
        """The symlink whose name has this entry guarded, if any."""
        return self.via if self.via and self.via.parent else None

    @property
    def is_named_by_git(self) -> bool:
        return self.via is not None and self.via.parent is None and self.via.matches is not None

    @property
    def is_in_a_dependency(self) -> bool:
        """Whether it belongs to an installed package, and is guarded for its own name alone."""
        if self.via is None or self.via.matches is not None:
            return False
        return not DEPENDENCIES.isdisjoint(self.path.removeprefix(self.via.path).split("/")[:-2])

    def adopt(self, child: Entry) -> None:
        self.children = self.children or {}
        self.children[child.path] = child

    def paths_named(self, name: str) -> list[str]:
        """The paths that an event with this name may be about, when it comes to this entry."""
        return [os.path.join(self.path, name) if self.listed else self.path]


class Link(Entry):
    """An entry at which a walk starts: a tree's root, or a path that passes its `matches` on to its target.

    A symlink has a parent. A path that Git's configuration names has none.
    """

    __slots__ = ("matches", "steps")

    def __init__(self, path: str, parent: Entry | None, matches: Matches | None) -> None:
        super().__init__(path, parent, NO_SCOPE, False)
        self.matches = matches
        self.steps: list[str] = []  # the paths that lead to the target

    def paths_named(self, name: str) -> list[str]:
        return [step for step in self.steps if step.endswith("/" + name)]
