"""What a walk of the granted trees keeps.

The walk runs in a thread, but a collection of garbage stops every thread, and one is due after so many new
containers. So an ordinary folder is kept as a single object, here and in `inotify`.
"""

from __future__ import annotations

import os

from ..policy.guards import Matches, Scope

NO_SCOPE = Scope({}, {})
_NO_CHILDREN: dict[str, Entry] = {}  # shared, and never added to


class Entry:
    """A folder, or another path of interest. Ordinary files have none."""

    __slots__ = ("alive", "children", "listed", "parent", "path", "scope", "via", "writable")

    def __init__(self, path: str, parent: Entry | None, scope: Scope, writable: bool) -> None:
        self.path = path
        self.parent = parent
        self.scope = scope
        self.writable = writable
        self.via: Link | None = parent if isinstance(parent, Link) else parent.via if parent else None
        self.children = _NO_CHILDREN  # by path
        self.listed: bool | None = None  # None if there was no need to try
        self.alive = True

    def adopt(self, child: Entry) -> None:
        self.children = self.children or {}
        self.children[child.path] = child

    def paths_named(self, name: str) -> list[str]:
        """What an event for this listener may be about."""
        return [os.path.join(self.path, name) if self.listed else self.path]


class Link(Entry):
    """Where a walk starts: a tree's root, or a symlink that brings its `matches` to its target."""

    __slots__ = ("matches", "steps")

    def __init__(self, path: str, parent: Entry | None, matches: Matches | None) -> None:
        super().__init__(path, parent, NO_SCOPE, False)
        self.matches = matches
        self.steps: list[str] = []  # the paths that lead to the target

    def paths_named(self, name: str) -> list[str]:
        return [step for step in self.steps if step.endswith("/" + name)]
