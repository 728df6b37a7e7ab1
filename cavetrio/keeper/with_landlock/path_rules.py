"""What a cell may do to each of the host's paths, and how much of that Landlock can be left to hold.

A Landlock rule covers all beneath its folder, so it cannot make an exception. A tree with exceptions gets
fewer rights than it should have, and the keeper does the rest on the worker's behalf.
"""

from __future__ import annotations

import os
import stat

from ...linux.landlock import READ, READ_FILE, WRITE
from ...linux.pathnames import ancestors, lineage, nearest
from ...wire import layout
from ..level import binds_of
from ..rights import RIGHTS, Rules, make_ruleset, to_start_the_template
from .known_files import KnownFiles

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ...wire.blueprint import Blueprint, Masks, View

_MOST_HIDDEN_NAMES = 256  # looked at in one hidden folder


def _above(paths: Iterable[str]) -> set[str]:
    return {folder for path in paths for folder in ancestors(path)}


def _may_hold_a_program(hidden: str, folder_times: list[tuple[str, int]]) -> bool:
    """Whether a hidden path may hold a program.

    A False holds while the folders that are added to `folder_times`, and the files' modes, stay as they are.
    """
    paths = [hidden]
    try:
        for path in paths:
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                folder_times.append((path, status.st_mtime_ns))
                paths += [f"{path}/{name}" for name in os.listdir(path)]
            if len(paths) > _MOST_HIDDEN_NAMES or (stat.S_ISREG(status.st_mode) and status.st_mode & 0o111):
                return True
    except OSError:
        return True
    return False


def _is_scratch_space(name: str) -> bool:
    tag = name.removeprefix(layout.SCRATCH_PREFIX)
    return tag != name and len(tag) == 8 and not tag.strip("0123456789abcdef")


class PathRules:
    """One cell's access to each path, and the Landlock rules that follow from it."""

    def __init__(
        self,
        blueprint: Blueprint,
        view: View,
        own_folders: list[str],
        base_root: str,
        *,
        is_kept: bool = False,
    ) -> None:
        """`is_kept` is for a session's cell, whose worker cannot be replaced when the folders change."""
        self._is_kept = is_kept
        self._workspace = [view["workspace"][0]] if view["workspace"] else []
        self._holds_a_program: dict[str, bool] = {}  # by hidden folder, as of the last ruleset
        self._blueprint = blueprint
        binds = binds_of(blueprint, view)
        self._roots = {path: mode for path, mode in binds.items() if mode != "staged"}
        self._roots |= dict.fromkeys(own_folders, "write")
        self._roots[base_root] = "read"
        self._shielded = {path for path, mode in binds.items() if mode == "staged"}
        self._own = {*own_folders, base_root}
        self._known = KnownFiles()
        self._guarded: set[str] = set()  # the write grants that hold exceptions
        self._ruled_for: object = None  # the exceptions that the last ruleset allows for
        self.update(view["masks"])

    def update(self, masks: Masks) -> None:
        self._hidden = hidden = [*masks["hidden"], *self._shielded]
        self._above_hidden = _above(hidden)
        self._modes: dict[str, str] = {**self._roots}
        for root, mode in self._roots.items():  # a mount would cover the write grants beneath it too
            if mode == "write" and nearest(root, masks["read_only"]):
                self._modes[root] = "read"
        self._modes |= dict.fromkeys(masks["read_only"], "read") | dict.fromkeys(masks["writable"], "write")
        self._modes |= dict.fromkeys(hidden, "hidden")
        exceptions = [path for path, mode in self._modes.items() if mode != "write"]
        self._fixed = {*self._modes, *masks["pinned"], *_above(self._roots)}
        self._carriers = _above([*exceptions, *masks["pinned"]])
        spoilt = {*exceptions, *self._carriers}
        guarded = {path for path, mode in self._roots.items() if mode == "write" and path in spoilt}
        self._guarded = guarded if masks["complete"] else guarded | self._guarded
        self._known.update(masks, self._shielded)
        self._helped_reads = tuple(path + "/" for path in self._above_hidden & self._roots.keys())
        self._helped_writes = (*self._helped_reads, *(path + "/" for path in self._guarded))
        self.helps_to_read = bool(hidden)
        self.helps_to_write = bool(self._guarded)
        # Landlock starts a program only if it can be read, so one that is made beside a hidden file needs a
        # rule that covers both. The keeper must then leave no `open` for reading to Landlock.
        may_build = self._blueprint["executable"] is None
        self._for_building = {at for at in self._above_hidden if may_build and self._may_get_programs(at)}
        self.guards_every_read = bool(self._for_building)
        # With each file's number, since the rules may have been made while its folder was somewhere else.
        numbered = {path: (stamp[2], bool(stamp[3] & 0o111)) for path, stamp in masks["hidden"].items()}
        self._exceptions = numbered, self._guarded
        # A worker's rules cannot be changed, so once they no longer fit, the keeper leaves nothing to them.
        self.has_outgrown_rules = self._ruled_for is not None and self._ruled_for != self._exceptions

    def _may_get_programs(self, folder: str) -> bool:
        """Whether a program may turn up in a folder during the life of one worker."""
        mode = self.mode(folder)
        return mode == "write" or (
            mode == "read" and self._is_kept and bool(nearest(folder, self._workspace))
        )

    def have_programs_changed(self) -> bool:
        """Whether a hidden folder has gained or lost a program. A change of mode there raises no event."""
        return any(_may_hold_a_program(path, []) != then for path, then in self._holds_a_program.items())

    def close(self) -> None:
        self._known.close()

    def mode(self, real: str, folder: int | None = None) -> str | None:
        """The access to a real path: "read", "write", "device", "hidden", or None outside the grants.

        Given the folder that holds it, this looks up from there, so that no rename can mislead it.
        """
        if own := nearest(real, self._own):
            return self._roots[own]  # a session's may lie in a hidden folder
        paths = lineage(real)
        while paths and paths[-1] not in self._roots:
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

    def is_granted(self, real: str) -> bool:
        return any(path in self._roots for path in lineage(real))

    def shows_the_hosts(self, path: str) -> bool:
        """False where the sandbox's own copy of a file is to be shown instead."""
        return self.is_granted(path) and self._shielded.isdisjoint(lineage(path))

    def is_fixed(self, real: str) -> bool:
        return real in self._fixed or self._known.is_masked(real)

    def would_escape(self, source: str, target: str) -> bool:
        """Whether moving a folder could take an exception to where a Landlock rule covers it."""
        if source in self._above_hidden or self._known.holds(source, "hidden"):
            return True
        is_carrier = source in self._carriers or self._known.holds(source, "read")
        return is_carrier and nearest(source, self._roots) != nearest(target, self._roots)

    def is_left_to_landlock(self, real: str, *, writing: bool) -> bool:
        return not (real + "/").startswith(self._helped_writes if writing else self._helped_reads)

    def ruleset(self) -> tuple[int, list[tuple[str, int]]]:
        self._ruled_for, self.has_outgrown_rules = self._exceptions, False
        rules: Rules = []
        folder_times = []
        pending = [
            (path, READ if path in self._guarded else RIGHTS[mode]) for path, mode in self._roots.items()
        ]
        for path, rights in pending:
            if self.mode(path) == "hidden":
                continue
            if path not in self._above_hidden:
                rules.append((path, rights))
                continue
            # Reading the rest is left to Landlock where it can be, since the keeper cannot help with `exec`.
            folder_times.append((path, os.stat(path).st_mtime_ns))
            with os.scandir(path) as entries:
                pending += [(entry.path, READ) for entry in entries if not entry.is_symlink()]
        # A session must start the programs that are made later, so there only the keeper refuses hidden ones.
        within = [] if self._is_kept else [path for path in self._hidden if nearest(path, self._for_building)]
        holds_a_program = {path: _may_hold_a_program(path, folder_times) for path in within}
        self._holds_a_program = {path: holds_a_program[path] for path in filter(os.path.isdir, within)}
        above_programs = _above(path for path in within if holds_a_program[path])
        rules += [(path, READ_FILE) for path in self._for_building - above_programs]
        return make_ruleset(self._blueprint, rules, plain=[]), folder_times

    def template_ruleset(self) -> int:
        """Make the template's ruleset.

        Workers inherit it, so it allows all that any may do. The keeper holds the template to less.
        """
        rules = [(path, RIGHTS[mode]) for path, mode in self._blueprint["binds"] if mode != "staged"]
        # The whole temporary folder, as a session's commands work in the scratch space of another keeper.
        parents = filter(os.path.isdir, map(os.path.realpath, self._blueprint["temporary_folders"]))
        rules += [(path, WRITE) for path in (*self._blueprint["workspaces"], *parents)]
        return make_ruleset(self._blueprint, rules, plain=to_start_the_template(self._blueprint))
