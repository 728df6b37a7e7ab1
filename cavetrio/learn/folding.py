"""Finds a few readable grants that cover the paths which a run used. It only reads the disk."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Literal, NamedTuple

import attrs

from ..linux.pathnames import is_beneath, lineage, nearest, read_link, resolve
from ..policy.compiling.plan import Plan, compile_plan
from ..policy.explaining.access import explain_path, is_shown
from ..policy.explaining.host_code import host_code_at
from ..policy.language.model import Rule, Rules
from ..wire import layout

_SIBLINGS = 3  # this many entries of a folder read better as the folder


class Need(NamedTuple):
    """One use of a path that a run made.

    To "look" is to find a name. "from" and "to" are the folders at the two ends of a move.
    """

    verb: Literal["look", "read", "write", "from", "to"]
    path: str

    @property
    def access(self) -> Literal["read", "write"]:
        return "read" if self.verb in ("look", "read") else "write"


def is_broad(folder: str) -> bool:
    """Whether a folder holds too much to be granted merely because that reads better."""
    landmarks = (os.getcwd(), os.path.expanduser("~"), *layout.SHARED_FOLDERS)
    return folder.count("/") < 2 or any(is_beneath(each, folder) for each in landmarks)


def is_spellable(path: str) -> bool:
    """Whether a policy can name it, and a reader see what it says."""
    return path.isprintable() and "\\" not in path and "${" not in path


def fold_grants(needs: Collection[Need], rules: Rules, ceiling: Plan, workspace: str | None) -> Rules:
    """Return `rules` with a few grants that meet all the needs which the ceiling allows."""
    links_of = functools.cache(read_link)

    def granting(read: Iterable[str], write: Iterable[str]) -> Rules:
        return attrs.evolve(rules, read=tuple(map(Rule, sorted(read))), write=tuple(map(Rule, sorted(write))))

    @functools.lru_cache(maxsize=2)
    def plan_of(trial: Rules) -> Plan:
        return compile_plan(trial, interpreter=ceiling.interpreter, role=ceiling.role, staged=ceiling.staged)

    def unmet(wanted: Iterable[Need], read: Iterable[str], write: Iterable[str]) -> list[Need]:
        plan = plan_of(granting(read, write))
        return [need for need in wanted if not _is_met(need, plan, workspace)]

    def real(*verbs: str) -> set[str]:
        paths = (resolve(need.path, links_of)[0] for need in wanted if need.verb in verbs)
        return {next(filter(is_spellable, lineage(path)[:-1]), path) for path in paths}

    def may_grant(access: Literal["read", "write"]) -> Callable[[str], bool]:
        return lambda folder: explain_path(ceiling, access, folder).allowed

    def may_widen_to(folder: str) -> bool:
        return may_grant("write")(folder) and not host_code_at(ceiling, folder)

    def is_installed(path: str) -> bool:
        """Whether it comes with `toolchains` or `subprocesses`, so that no grant of the ceiling covers it."""
        holder = nearest(resolve(path, links_of)[0], ceiling.grants)
        return holder is not None and ceiling.grants[holder].is_installed

    allowed = (need for need in unmet(needs, (), ()) if may_grant(need.access)(need.path))
    wanted = [need for need in allowed if not is_installed(need.path)]
    write = _fold(real("write", "from", "to"), may_widen_to)
    write = _join_moves(write, real("from"), real("to"), ceiling)
    read = {path for path in real("read") if not nearest(path, write)}
    # A folder that was only looked at is there anyway, if a grant lies beneath it.
    above = {folder for path in (*real("read", "look"), *write) for folder in lineage(os.path.dirname(path))}
    read = _fold(read | (real("look") - above), may_grant("read"))
    grants = {"read": {path for path in read if not nearest(path, write)}, "write": write}

    # A need still unmet goes through a symlink or a default guard, so its path is granted as it was used.
    for need in sorted(unmet(wanted, *grants.values()), key=lambda need: (need.access == "read", need.path)):
        if not unmet([need], *grants.values()):
            continue
        links = (
            link
            for link in resolve(need.path, links_of)[1]
            if nearest(os.path.realpath(link), grants[need.access])
        )
        for named in (*links, os.path.normpath(need.path)):
            twins = {path for path in grants[need.access] if path == os.path.realpath(named)}
            trial = grants | {need.access: grants[need.access] - twins | {named}}
            if not unmet([need], *trial.values()):
                grants = trial
                break
    return granting(*grants.values())


def _is_met(need: Need, plan: Plan, workspace: str | None) -> bool:
    if explain_path(plan, need.access, need.path, workspace).allowed:
        return True
    path = os.path.normpath(need.path)
    # Imports list the folders of the sources, and there find the staged files.
    is_listed_for_imports = plan.staged and any(is_beneath(file, path) for file in plan.staged.files)
    is_passage = need.verb == "look" or (need.verb == "read" and is_listed_for_imports)
    return bool(is_passage) and os.path.isdir(path) and is_shown(plan, path, workspace)


def _outermost(paths: set[str]) -> set[str]:
    return {path for path in paths if not nearest(os.path.dirname(path), paths)}


def _fold(paths: set[str], may_grant: Callable[[str], bool]) -> set[str]:
    while True:
        paths = _outermost(paths)
        counts = Counter(map(os.path.dirname, paths))
        crowded = (folder for folder, count in counts.items() if count >= _SIBLINGS)
        if not (folders := {folder for folder in crowded if not is_broad(folder) and may_grant(folder)}):
            return paths
        paths |= folders


def _join_moves(write: set[str], sources: set[str], targets: set[str], ceiling: Plan) -> set[str]:
    """Give the two ends of each move one grant, since a grant is a mount and a move cannot cross mounts."""
    left, entered = ({nearest(path, write) or path for path in side} for side in (sources, targets))
    for holder in {nearest(path, ceiling.grants) for path in left ^ entered}:
        ends = [path for path in left | entered if nearest(path, ceiling.grants) == holder]
        write = write | {os.path.commonpath(ends)}
    return _outermost(write)
