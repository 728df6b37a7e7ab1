"""Turns the marked entries of a walk into the fewest masks that a cell needs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ...errors import CallRefused
from ...linux.pathnames import ancestors, nearest
from ...linux.statx import status_of
from ...policy.compiling.blueprints import no_masks
from .entries import Entry, Link, Mark
from .walk import MAX_LINKS, TreeWalk

if TYPE_CHECKING:
    from ...wire.blueprint import Masks, Stamp

MAX_MASKS = 50_000  # each is a mount in every cell, and a namespace may have 100,000


def masks_for(walk: TreeWalk, marks: Mapping[Entry, Mark], *, complete: bool) -> Masks:
    """Work out the fewest masks that enforce the marks. Raises CallRefused if there are too many."""
    if walk.excess_link:
        raise _too_many("symlinks", MAX_LINKS, walk.excess_link)
    wanted: dict[Mark, dict[str, Stamp]] = {"hidden": {}, "read_only": {}, "writable": {}, "pinned": {}}
    pins: set[str] = set()
    for entry, mark in marks.items():
        if mark != "pinned" or isinstance(entry, Link) or entry.listed or entry.scope.is_startup:
            wanted[mark][entry.path] = entry.seen.stamp
        pins.update(_depended_on(entry, mark))

    masks = no_masks() | {"complete": complete}
    strongest: dict[str, Mark] = dict.fromkeys(pins, "pinned")
    strongest |= {path: mark for mark in reversed(wanted) for path in wanted[mark]}
    kept: dict[str, Mark] = {}
    for path, mark in sorted(strongest.items()):
        above = kept.get(nearest(path.rpartition("/")[0] or "/", kept) or "")
        if above == "hidden":
            continue
        if mark == "hidden" or (mark, above == "read_only") in (("read_only", False), ("writable", True)):
            kept[path], masks[mark][path] = mark, wanted[mark][path]
        elif above != "read_only" and path != "/" and walk.is_writable(os.path.dirname(path)):
            if path in wanted["pinned"]:
                masks["pinned"][path] = wanted["pinned"][path]
            elif (found := status_of(path)) and (folder := status_of(os.path.dirname(path))):
                masks["pinned"][path] = found.identity, folder.identity, 0, 0, 0, 0
    if len(kept) + len(masks["pinned"]) > MAX_MASKS:
        raise _too_many("paths", MAX_MASKS, list(kept)[len(kept) // 2])
    return masks


def joined(first: Masks, second: Masks) -> Masks:
    """Merge the masks of two walks of different trees."""
    return {
        "hidden": first["hidden"] | second["hidden"],
        "read_only": first["read_only"] | second["read_only"],
        "writable": first["writable"] | second["writable"],
        "pinned": first["pinned"] | second["pinned"],
        "complete": first["complete"] and second["complete"],
    }


def _depended_on(entry: Entry, mark: Mark) -> list[str]:
    """The folders and symlinks whose renaming would take the entry out of its rule's reach."""
    if mark == "pinned" and entry.scope.is_startup:
        return []  # wherever it turns up, it is judged again
    free = 0 if mark in ("pinned", "writable") or not entry.scope.verdict else entry.scope.free
    pins = [folder for folder in ancestors(entry.path) if len(folder) > free]
    link = entry.via
    while link and link.parent:  # a target is guarded only while its link leads to it
        pins += [step for step in link.steps if os.path.islink(step) or os.path.isdir(step)]
        link = link.via
    return pins


def _too_many(what: str, limit: int, example: str) -> CallRefused:
    return CallRefused(
        "cave_sandbox_guard_limit",
        f"filesystem.deny, read_only and their defaults match over {limit:,} {what}, such as {example!r}",
        "Name the folders that hold them rather than each file, grant less, or remove the files.",
    )
