"""Extends a policy's guards to the targets of the symlinks that its ceiling guards.

With `.env` a link to `store/key`, a grant of the whole folder hides `store/key`. A grant of `store` alone is
narrower by its text, but does not hold the link, and so would show the key.
"""

from __future__ import annotations

import functools
import glob
import os
from collections.abc import Iterable
from contextlib import closing

import attrs

from ...linux.inotify import Watcher
from ...linux.pathnames import is_beneath
from ...policy import Policy
from ...policy.compiling.guards import compile_guards
from ...policy.language.model import Origin, Rule, Rules
from ...policy.language.problems import EXCEEDS_CEILING, Problems
from .entries import Mark
from .walk import Trees, TreeWalk

_KERNEL_PATHS = ("/proc", "/sys", "/dev")
_Guarded = tuple[Mark, str, str]  # a path, and the link that leads to it


def with_linked_guards(policy: Policy, ceiling: Policy, libraries: Iterable[str]) -> dict[Rules, Rules]:
    """Map each section's rules to the same rules, with guards added for those targets.

    It blocks. Raises `PolicyError` if the policy grants such a target.
    """
    find = functools.cache(functools.partial(_guarded_by_links, spared=(*_KERNEL_PATHS, *libraries)))
    ours, theirs = policy.sections(), ceiling.sections()
    narrowed = {rules: rules for rules in ours.values()}
    problems = Problems()
    for section in ours | theirs:
        rules, limit = ours.get(section, policy.base), theirs.get(section, ceiling.base)
        if _grants(rules) == _grants(limit) or not any(_grants(rules)):
            continue
        files = Rules(read=limit.read, write=limit.write, deny=limit.deny, read_only=limit.read_only)
        for mark, path, link in find(files):
            key = "deny" if mark == "hidden" else "read_only"
            for grant in _own_grants(rules, limit, mark):
                if is_beneath(os.path.realpath(grant.value), path):
                    message = f"wider than the ceiling, which guards {grant.value} as {link} leads to it"
                    problems.add(grant.origin, message, "have the ceiling grant it too", EXCEEDS_CEILING)
            more = (
                *getattr(narrowed[rules], key),
                Rule(glob.escape(path), Origin(f"the ceiling, by {link}")),
            )
            narrowed[rules] = attrs.evolve(narrowed[rules], **{key: more})  # type: ignore[arg-type]
    problems.raise_any()
    return narrowed


def _grants(rules: Rules) -> tuple[tuple[Rule, ...], ...]:
    return rules.read, rules.write, rules.workspaces


def _own_grants(rules: Rules, ceiling: Rules, mark: Mark) -> set[Rule]:
    """The policy's grants that the mark would restrict, less those that the ceiling has too."""
    if mark == "hidden":
        return {*rules.read, *rules.write} - {*ceiling.read, *ceiling.write}
    return {*rules.write} - {*ceiling.write}


def _guarded_by_links(rules: Rules, spared: Iterable[str]) -> list[_Guarded]:
    trees = {os.path.realpath(rule.value): rule in rules.write for rule in (*rules.read, *rules.write)}
    guards = compile_guards(rules, protected=(), spared=spared)
    with closing(TreeWalk(guards, Trees(trees), Watcher(exhausted=True))) as walk:
        walk.start()
    return [
        (mark, entry.path, entry.symlink.path)
        for entry, mark in walk.marks.items()
        if mark in ("hidden", "read_only") and entry.symlink and not entry.scope.spared
    ]
