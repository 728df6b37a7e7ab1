"""What a cell may do to each of the host's paths, and how much of that Landlock can be left to hold.

A Landlock rule covers all beneath its folder, so it cannot make an exception. A tree with exceptions gets no
right to write, and the keeper writes on the worker's behalf. It must keep the right to read, or no program
in it could start. So while anything is hidden, the keeper leaves no `open` for reading to Landlock.
"""

from __future__ import annotations

import os
import stat

from ...linux.landlock import READ, WRITE
from ...linux.pathnames import ancestors, lineage, nearest
from ...wire import layout
from ..level import binds_of
from ..rights import RIGHTS, make_ruleset, to_start_the_template
from .known_files import KnownFiles

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ...wire.blueprint import Blueprint, Masks, View

DELETED = " (deleted)"  # /proc adds this to the path of a file that has lost it
_MOST_HIDDEN_NAMES = 256  # looked at in one hidden folder
_MOST_REMEMBERED = 20_000


def _above(paths: Iterable[str]) -> set[str]:
    return {folder for path in paths for folder in ancestors(path)}


def _names(paths: Iterable[str]) -> set[str]:
    return {path.rpartition("/")[2] for path in paths}


def _may_hold_a_program(hidden: str) -> bool:
    paths = [hidden]
    try:
        for path in paths:
            mode = os.lstat(path).st_mode
            if stat.S_ISDIR(mode):
                paths += [f"{path}/{name}" for name in os.listdir(path)]
            if len(paths) > _MOST_HIDDEN_NAMES or (stat.S_ISREG(mode) and mode & 0o111):
                return True
    except OSError:
        return True
    return False


def _is_scratch_space(name: str) -> bool:
    tag = name.removeprefix(layout.SCRATCH_PREFIX)
    return tag != name and len(tag) == 8 and not tag.strip("0123456789abcdef")


class PathRules:
    """One cell's access to each path, and the Landlock rules that follow from it."""

    def __init__(self, blueprint: Blueprint, view: View, own_folders: list[str], copies: list[str]) -> None:
        """`copies` are the folders that hold the stand-in files."""
        self._blueprint = blueprint
        binds = binds_of(blueprint, view)
        self.roots: dict[str, str] = {path: mode for path, mode in binds.items() if mode != "staged"}
        self.roots |= dict.fromkeys(own_folders, "write") | dict.fromkeys(copies, "read")
        self._shielded = {path for path, mode in binds.items() if mode == "staged"}
        self._own = {*own_folders, *copies}
        self._copies = copies
        self._known = KnownFiles()
        self._guarded: set[str] = set()  # the write grants that hold exceptions
        self._ruled_for: set[str] | None = None  # those that the last ruleset allows for
        self._hidden_names: set[str] = set()
        self._masked_names: set[str] = set()
        self._masked_folder_names: set[str] = set()
        self._holders_of_programs: set[str] = set()
        self.update(view["masks"])

    def update(self, masks: Masks) -> None:
        hidden = {*masks["hidden"], *self._shielded}
        self._above_hidden = _above(hidden)
        self._modes: dict[str, str] = {**self.roots}
        for root, mode in self.roots.items():  # a mount would cover the write grants beneath it too
            if mode == "write" and nearest(root, masks["read_only"]):
                self._modes[root] = "read"
        self._modes |= dict.fromkeys(masks["read_only"], "read") | dict.fromkeys(masks["writable"], "write")
        self._modes |= dict.fromkeys(hidden, "hidden")
        exceptions = [path for path, mode in self._modes.items() if mode != "write"]
        self._fixed = {*self._modes, *masks["pinned"], *_above(self.roots)}
        self._carriers = _above([*exceptions, *masks["pinned"]])
        spoilt = {*exceptions, *self._carriers}
        writable = (path for path, mode in self.roots.items() if mode == "write" and path not in self._own)
        guarded = {path for path in writable if path in spoilt or nearest(path, hidden)}
        self._guarded = guarded if masks["complete"] else guarded | self._guarded
        self._known.update(masks, self._shielded)
        self._note_names(masks)
        self._beneath_guarded = tuple(path + "/" for path in self._guarded)
        self.hides_files = bool(self._hidden_names)
        self.guards_writes = bool(self._guarded)
        # A worker's rules cannot be changed, so once they no longer fit, the keeper leaves nothing to them.
        self.has_outgrown_rules = self._ruled_for is not None and self._ruled_for != self._guarded

    def _note_names(self, masks: Masks) -> None:
        """No call can rename a masked file, only the folders above it. So its name follows it."""
        stamps = masks["hidden"] | masks["read_only"] | masks["writable"]
        folders = [path for path, stamp in stamps.items() if stat.S_ISDIR(stamp[3])]
        found = (
            (self._hidden_names, _names([*masks["hidden"], *self._shielded])),
            (self._masked_names, _names([*stamps, *masks["pinned"], *self._shielded])),
            (self._masked_folder_names, _names([*folders, *self._shielded])),
            (
                self._holders_of_programs,
                {path for path, stamp in masks["hidden"].items() if stamp[3] & 0o111} | self._shielded,
            ),
        )
        for kept, new in found:
            if masks["complete"]:
                kept.clear()
            kept |= new
        self._plain_modes: dict[str, str | None] = {}

    @property
    def may_hide_programs(self) -> bool:
        """Whether a hidden file is executable, or a folder is hidden. What is in those is not watched."""
        return bool(self._holders_of_programs)

    def hides_a_program(self) -> bool:
        """The same, after a look through the folders."""
        return any(map(_may_hold_a_program, self._holders_of_programs))

    def has_a_hidden_name(self, real: str) -> bool:
        return not self._hidden_names.isdisjoint(real.removesuffix(DELETED).split("/"))

    def close(self) -> None:
        self._known.close()

    def mode(self, real: str, folder: int | None = None) -> str | None:
        """The access to a real path: "read", "write", "device", "hidden", or None outside the grants.

        Given the folder that holds it, this looks up from there, so that no rename can mislead it.
        """
        if own := nearest(real, self._own):
            return self.roots[own]  # a session's may lie in a hidden folder
        paths = lineage(real)
        while paths and paths[-1] not in self.roots:
            if self._modes.get(paths.pop()) == "hidden":
                return "hidden"
        found = None
        for height, path in enumerate(paths):
            mode = self._modes.get(path)
            if self._known.has_any and not mode:
                from_folder = "../" * (height - 1) + "." if height else path.rpartition("/")[2]
                mode = self._known.mode_of(path if folder is None else from_folder, folder)
            if mode == "hidden" or _is_scratch_space(path.rpartition("/")[2]):  # also one that is new
                return "hidden"
            found = found or mode
        return found

    def plain_mode(self, real: str, status: os.stat_result | None) -> str | None:
        """The same as `mode`, quickly, for a granted path that nothing links with a mask. Otherwise None.

        `status` is that of the file, if there is one.
        """
        folder, _, name = real.rpartition("/")
        if name in self._masked_names or name.startswith(layout.SCRATCH_PREFIX) or name.endswith(DELETED):
            return None
        if status and (status.st_dev, status.st_ino) in self._known.files:
            return None
        if real in self.roots:
            folder = real
        try:
            return self._plain_modes[folder]
        except KeyError:
            return self._remember_mode(folder)

    def _remember_mode(self, folder: str) -> str | None:
        if len(self._plain_modes) >= _MOST_REMEMBERED:
            self._plain_modes.clear()
        root, mode = nearest(folder or "/", self.roots), None
        if (
            root
            and root not in self._copies
            and self._masked_folder_names.isdisjoint(folder[len(root) :].split("/"))
        ):
            mode = self.mode(folder)
        return self._plain_modes.setdefault(folder, None if mode == "hidden" else mode)

    def is_granted(self, real: str) -> bool:
        return nearest(real, self.roots) is not None

    def shows_the_hosts(self, path: str) -> bool:
        """False where the sandbox's own copy of a file is to be shown instead."""
        return self.is_granted(path) and self._shielded.isdisjoint(lineage(path))

    def is_fixed(self, real: str) -> bool:
        return self.is_fixed_by_name(real) or self._known.is_masked(real)

    def is_fixed_by_name(self, real: str) -> bool:
        return real in self._fixed

    def would_escape(self, source: str, target: str) -> bool:
        """Whether moving a folder could take an exception to where a Landlock rule covers it."""
        if source in self._above_hidden or self._known.holds(source, "hidden"):
            return True
        is_carrier = source in self._carriers or self._known.holds(source, "read")
        return is_carrier and nearest(source, self.roots) != nearest(target, self.roots)

    def is_guarded(self, real: str) -> bool:
        return (real + "/").startswith(self._beneath_guarded)

    def ruleset(self) -> int:
        self._ruled_for, self.has_outgrown_rules = self._guarded, False
        rules = [(path, READ if path in self._guarded else RIGHTS[mode]) for path, mode in self.roots.items()]
        return make_ruleset(self._blueprint, rules, plain=[])

    def template_ruleset(self) -> int:
        """Make the template's ruleset.

        Workers inherit it, so it allows all that any may do. The keeper holds the template to less.
        """
        rules = [(path, RIGHTS[mode]) for path, mode in self._blueprint["binds"] if mode != "staged"]
        # The whole temporary folder, as a session's commands work in the scratch space of another keeper.
        parents = filter(os.path.isdir, map(os.path.realpath, self._blueprint["temporary_folders"]))
        rules += [(path, WRITE) for path in (*self._blueprint["workspaces"], *parents)]
        return make_ruleset(self._blueprint, rules, plain=to_start_the_template(self._blueprint))
