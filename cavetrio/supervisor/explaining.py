"""Explains a path by the plan and also by the files that are in the grants now."""

from __future__ import annotations

import os
from contextlib import closing
from typing import Literal

from ..linux.pathnames import lineage, nearest, trace
from ..policy.access import Verdict, explain_path
from ..policy.plan import Plan
from .guard_index import GuardIndex


def explain_on_disk(
    plan: Plan, access: Literal["read", "write"], path: str, workspace: str | None = None
) -> Verdict:
    """`explain_path`, after a walk of the grants.

    Only that finds a guarded symlink which leads to `path`, or tells whether a guarded name can be made.
    """
    verdict = explain_path(plan, access, path, workspace)
    *steps, real = (step for step, _ in trace(os.path.join(os.getcwd(), path)))
    missing = [each for each in lineage(real) if not os.path.lexists(each)] if access == "write" else []
    could_be_made = missing and explain_path(plan, access, os.path.dirname(missing[-1]), workspace).allowed
    if not verdict.allowed and not (could_be_made and plan.guards.verdict(real)):
        return verdict
    trees = [*plan.trees, *([(workspace, plan.rules.side_effects)] if workspace else [])]
    with closing(GuardIndex(plan.guards, trees)) as index:
        index.refresh()
        masks = index.masks
    if not verdict.allowed and missing[-1] not in masks.vacant:
        verdict = Verdict(
            True,
            f"it is missing, so a call can make it. From the next call, {verdict.reason}",
            verdict.origin,
        )
    hint = "find the symlink, and remove it or the rule that matches it"
    if hidden := next((step for step in steps if step in masks.hidden), None):
        reason = f"{hidden!r} is hidden: a denied symlink leads to it, or it is a FIFO or cannot be listed"
        return Verdict(False, reason, None, hint)
    frozen = nearest(real, {*masks.read_only, *masks.writable})
    if access == "write" and frozen and frozen not in masks.writable:
        return Verdict(False, f"{frozen!r} is read-only: a read-only symlink leads to it", None, hint)
    return verdict
