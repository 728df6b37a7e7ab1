"""Explains a path by the plan and also by the files that are in the grants now."""

from __future__ import annotations

import os
from contextlib import closing
from typing import Literal

from ...linux.pathnames import is_beneath, lineage, nearest, trace
from ...policy.compiling.plan import Plan
from ...policy.explaining import hints
from ...policy.explaining.access import Verdict, explain_path
from .calls import Calls
from .index import Index
from .repository import own_repository, repositories_above
from .walk import Trees

_NOT_NAMED_BACK = (
    "no repository names this folder as its worktree. If you made the `.git` file, list the folder that it "
    "names in filesystem.write."
)
_BY_A_SYMLINK = "find the symlink, and remove it or the rule that matches it"
_HAS_MOVED = (
    "it is hidden as a secret, and has since been moved or removed. To show it, list the path that it has "
    "now in filesystem.{}."
)
_BY_ANOTHER_NAME = "the host's Git runs it, or a guarded symlink leads to it. Make that change on the host."


def explain_on_disk(
    plan: Plan, access: Literal["read", "write"], path: str, workspace: str | None = None
) -> Verdict:
    """Explain a path as `explain_path` does, and correct the verdict by a walk of the grants.

    Only a walk finds what a guarded symlink or Git's configuration leads to, and what a file with a secret's
    name holds.
    """
    verdict = explain_path(plan, access, path, workspace)
    *steps, real = (step for step, _ in trace(os.path.join(os.getcwd(), path)))
    scope = plan.guards.scope_at(real, os.path.isdir(real))
    missing = [each for each in lineage(real) if not os.path.lexists(each)]
    trees = dict(plan.trees) | ({workspace: plan.rules.side_effects} if workspace else {})
    tree = nearest(real, trees)
    is_guarded = scope.verdict is not None and tree is not None and (access == "read" or trees[tree])
    if not verdict.allowed and not (is_guarded and verdict.origin == scope.verdict[1].origin):  # type: ignore[index]
        return verdict
    with closing(Index(plan.guards, Trees(trees), plan.system_search_path, Calls())) as index:
        index.catch_up(between_calls=True)
        while index.search_history(between_calls=True):
            index.catch_up()
        masks = index.masks
    hidden = next((step for step in steps if step in masks["hidden"]), None)
    frozen = nearest(real, {*masks["read_only"], *masks["writable"]})
    frozen = frozen if access == "write" and frozen not in masks["writable"] else None
    if verdict.allowed and hidden:
        reason = f"{hidden!r} is hidden: a denied symlink leads to it, or it is a FIFO or cannot be listed"
        return Verdict(False, reason, None, _BY_A_SYMLINK)
    if verdict.allowed and frozen:
        reason = f"{frozen!r} is read-only: a read-only symlink, or Git's configuration, leads to it"
        return Verdict(False, reason, None, _BY_ANOTHER_NAME)
    if verdict.allowed or hidden or frozen or (missing and access == "read"):
        return verdict
    if not missing:
        return Verdict(True, f"{verdict.reason}, but it is not the user's own", verdict.origin)
    if scope.is_startup:
        reason = f"{verdict.reason}. If a call makes it, it is set aside unless it is known to be harmless"
        return Verdict(False, reason, verdict.origin, verdict.hint)
    afterwards = "" if scope.is_default_secret else f". From then on, {verdict.reason}"
    return Verdict(True, f"it is missing, so a call can make it{afterwards}", verdict.origin)


def explain_refusal(plan: Plan, kind: str, path: str, workspace: str | None) -> str:
    """The hint for a path that a mask has refused."""
    access: Literal["read", "write"] = "read" if kind == "read" else "write"
    verdict = explain_path(plan, access, path, workspace)
    if not verdict.allowed:
        return _HAS_MOVED.format(access) if _is_a_secret_that_has_gone(plan, path) else verdict.hint
    if kind == "read":
        return _BY_A_SYMLINK
    if os.path.isdir(path):
        return "it holds a guarded file, which its rule would then miss. Move or remove it on the host."
    return _BY_ANOTHER_NAME


def _is_a_secret_that_has_gone(plan: Plan, path: str) -> bool:
    """Whether a default hides this path, and what it matched is no longer there."""
    guard, rule = plan.guards.verdict(path) or (None, None)
    if guard != "deny" or rule in plan.rules.deny:
        return False
    existing = next(each for each in lineage(path) if os.path.lexists(each))
    return plan.guards.verdict(existing) != (guard, rule)


def repository_refusal(plan: Plan, workspace: str) -> tuple[str, str] | None:
    """The path of the workspace's repository and a hint, if a call cannot read it."""
    found = next(repositories_above(workspace), None)
    if not found or explain_path(plan, "read", f"{found.common}/HEAD", workspace).allowed:
        return None
    if found.top != workspace and os.path.isdir(found.common):
        return found.common, hints.repository_hint(plan, found.common, found.top)
    if is_beneath(found.common, workspace):
        return None  # a written rule denies it, and the refusal of the file itself says which
    if own_repository(workspace):
        return found.common, hints.repository_hint(plan, found.common, None)
    # A call may have written that file, so the host's answer must not depend on where it leads.
    return f"{workspace}/.git", _NOT_NAMED_BACK
