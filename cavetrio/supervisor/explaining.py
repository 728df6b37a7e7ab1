"""Explains a path by the plan and also by the files that are in the grants now."""

from __future__ import annotations

import os
from contextlib import closing
from typing import Literal

from ..linux.pathnames import nearest, trace
from ..policy.access import Verdict, explain_path
from ..policy.plan import Plan
from .guard_index import GuardIndex


def explain_on_disk(
    plan: Plan, access: Literal["read", "write"], path: str, workspace: str | None = None
) -> Verdict:
    """`explain_path`, after a walk of the grants: only that finds a guarded symlink which leads to `path`."""
    verdict = explain_path(plan, access, path, workspace)
    trees = [*plan.trees, *([(workspace, plan.rules.side_effects)] if workspace else [])]
    if not verdict.allowed or not trees:
        return verdict
    with closing(GuardIndex(plan.guards, trees)) as index:
        index.scan()
        masks = index.masks
    *steps, real = (step for step, _ in trace(os.path.join(os.getcwd(), path)))
    hint = "find the symlink, and remove it or the rule that matches it"
    if hidden := next((step for step in steps if step in masks.hidden), None):
        reason = f"{hidden!r} is hidden: a denied symlink leads to it, or it is a FIFO or cannot be listed"
        return Verdict(False, reason, None, hint)
    frozen = nearest(real, {*masks.read_only, *masks.writable})
    if access == "write" and frozen and frozen not in masks.writable:
        return Verdict(False, f"{frozen!r} is read-only: a read-only symlink leads to it", None, hint)
    return verdict
