"""Says whether a plan allows something, by which rule, and what would allow it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Literal

import attrs

from ...linux.pathnames import is_beneath, nearest, trace
from ...wire import layout
from ..compiling.plan import Grant, Plan
from ..compiling.programs import find_program
from ..language.hosts import allow_hint, canonical_host, find_destinations, format_authority
from ..language.model import Origin, Rule
from . import hints
from .host_code import host_code_at
from .toolchain_hints import hint_for_file, hint_for_program


@attrs.frozen
class Verdict:
    """The answer to whether a plan allows something, with the reason, the deciding rule and a hint."""

    allowed: bool
    reason: str
    origin: Origin | None = None
    hint: str = ""


def explain_path(
    plan: Plan,
    access: Literal["read", "write"],
    path: str,
    workspace: str | None = None,
    *,
    by_name: bool = False,
) -> Verdict:
    """Whether a call, with this host folder as its workspace, can read or change the host's `path`.

    With `by_name`, the change is to remove or replace it, which is a change to its folder.
    """
    grants = _grants(plan, workspace)
    path = os.path.join(os.getcwd(), path)
    *steps, real = (step for step, _ in trace(path))
    # The kernel also needs each symlink on the way, and each folder that a `..` leaves.
    detours = [step for step in steps if not is_beneath(real, step)]
    if refusal := _written_refusal(plan, access, real, grants):
        return refusal
    if not all(is_shown(plan, step, workspace) for step in detours):
        # The way may be granted, and a symlink at its end lead to what is not.
        beyond = first_unseen(plan, path, workspace) if access == "read" else None
        is_by_link = beyond and is_shown(plan, os.path.normpath(path), workspace)
        return _explain_ungranted(
            plan, access, beyond if beyond and is_by_link else os.path.normpath(path), by_name
        )
    holder = nearest(real, grants)
    if holder is None or grants[holder].mode == "staged":
        return _explain_ungranted(plan, access, real, by_name)
    grant = grants[holder]
    for step in (real, *detours):
        guard, rule = _guard_at(plan, step, grants)
        if rule and os.path.islink(step) and not _guards_its_target(plan, step, real, grants):
            continue
        is_frozen = access == "write" and grant.mode == "write" and (step == real or os.path.islink(step))
        if rule and (guard == "deny" or is_frozen):
            is_written = rule in (*plan.rules.deny, *plan.rules.read_only)
            hint = _removal_hint(rule) if is_written else _lifting_hint(plan, access, step)
            return Verdict(False, f"{guard} matches it, by {rule.value!r}", rule.origin, hint)
    if access == "read" or grant.mode == "device":
        return Verdict(True, f"{holder!r} is granted", grant.origin)
    if grant.mode == "write" and not (by_name and holder == real):
        return Verdict(True, f"{holder!r} is granted", grant.origin)
    hint = _new_grant_hint(plan, access, real, by_name)
    if grant.mode == "write":
        return Verdict(False, "it is granted, but its folder is not", grant.origin, hint)
    if not plan.rules.side_effects:
        meant = {*(os.path.realpath(rule.value) for rule in plan.rules.write), *filter(None, [workspace])}
        is_meant = nearest(os.path.dirname(real) if by_name else real, meant)
        if is_meant and not plan.guards.verdict(real) and not host_code_at(plan, real):
            hint = hints.propose(plan, {"side_effects": True})
        origin = plan.rules.origins.get("side_effects")
        return Verdict(False, "side_effects is false, so every grant is read-only", origin, hint)
    return Verdict(False, f"{holder!r} is granted for reading alone", grant.origin, hint)


def explain_unseen(plan: Plan, access: Literal["read", "write"], path: str) -> Verdict:
    """Explain the refusal of a path that a worker cannot look up, revealing nothing of the host's disk."""
    verdict = plan.guards.scope_at(path, False).verdict
    return _by_written_rule(plan, access, verdict) or _explain_ungranted(
        plan, access, path, True, by_spelling=True
    )


def first_unseen(plan: Plan, path: str, workspace: str | None) -> str | None:
    """The path as resolved up to its first step that a worker cannot look up. None if it can look up all."""
    grants = _grants(plan, workspace)
    for step, left in trace(path):
        if not is_shown(plan, step, workspace) or _guard_at(plan, os.path.dirname(step), grants)[0] == "deny":
            return os.path.normpath(os.path.join(step, *reversed(left)))
    return None


def is_scratch(path: str) -> bool:
    """Whether a worker's path lies in the space that is made for each call, at either isolation level."""
    return is_beneath(path, layout.SCRATCH) or f"/{layout.SCRATCH_PREFIX}" in path


def is_shown(plan: Plan, path: str, workspace: str | None = None) -> bool:
    """Whether a worker can look up this path, if only as a folder on the way to a grant.

    The path's folder must be a real path.
    """
    grants = _grants(plan, workspace)
    if path in plan.links or ((holder := nearest(path, grants)) and grants[holder].mode != "staged"):
        return True
    beyond = (*grants, *plan.links, *plan.workspaces, *(plan.staged.files if plan.staged else ()))
    return any(is_beneath(each, path) for each in beyond)


def _grants(plan: Plan, workspace: str | None) -> Mapping[str, Grant]:
    if not workspace:
        return plan.grants
    own = Grant("write" if plan.rules.side_effects else "read", Origin("workspace="))
    return {**plan.grants, workspace: own}


def _guard_at(plan: Plan, path: str, grants: Mapping[str, Grant]) -> tuple[str | None, Rule | None]:
    holder = nearest(path, grants)
    return (holder and grants[holder].is_from_policy and plan.guards.verdict(path)) or (None, None)


def _guards_its_target(plan: Plan, link: str, real: str, grants: Mapping[str, Grant]) -> bool:
    """Whether the guard on a symlink also holds for `real`, which the symlink leads to.

    A link passes on its own match, not its folder's. Granting its target lifts a default.
    """
    guard, rule = _guard_at(plan, link, grants)
    rules, target = plan.rules, os.path.realpath(link)
    if rule == _guard_at(plan, os.path.dirname(link), grants)[1] or not is_beneath(real, target):
        return False
    lifting = (*rules.write, *(rules.read if guard == "deny" else ()))
    lifted = {path for each in lifting if is_beneath(path := os.path.realpath(each.value), target)}
    return rule in (*rules.deny, *rules.read_only) or not nearest(real, lifted)


def _written_refusal(plan: Plan, access: str, real: str, grants: Mapping[str, Grant]) -> Verdict | None:
    """The refusal by a written `deny` or `read_only` rule, if one matches.

    No grant lifts such a rule, so it is the reason even where there is no grant either.
    """
    holder = nearest(real, grants)
    if not (plan.rules.deny or plan.rules.read_only) or (holder and not grants[holder].is_from_policy):
        return None
    return _by_written_rule(plan, access, plan.guards.verdict(real))


def _by_written_rule(plan: Plan, access: str, verdict: tuple[str, Rule] | None) -> Verdict | None:
    guard, rule = verdict or (None, None)
    if rule and rule in (*plan.rules.deny, *plan.rules.read_only) and (guard == "deny" or access == "write"):
        return Verdict(False, f"{guard} matches it, by {rule.value!r}", rule.origin, _removal_hint(rule))
    return None


def _explain_ungranted(
    plan: Plan, access: str, path: str, by_name: bool, by_spelling: bool = False
) -> Verdict:
    hint = _new_grant_hint(plan, access, path, by_name, by_spelling)
    if plan.staged and path in plan.staged.files:
        if access == "read":
            return Verdict(True, "a copy of it is staged", Origin("sources"))
        return Verdict(False, "staged sources are read-only", Origin("sources"), hint)
    reason = "it is outside the policy's grants"
    if (folder := nearest(path, plan.workspaces)) is not None:
        reason += f", unless the call's workspace= holds it (it may lie beneath {folder!r})"
    return Verdict(False, reason, None, hint)


def _removal_hint(rule: Rule) -> str:
    return f"remove or narrow the rule {rule.value!r}, at {rule.origin}"


def _lifting_hint(plan: Plan, access: str, path: str) -> str:
    if access == "write" and plan.guards.scope_at(path, os.path.isdir(path)).is_startup:
        return hints.GUARDED_NAME
    if access == "write" and not os.path.lexists(path) and not plan.guards.verdict(os.path.dirname(path)):
        return "make it on the host, and then list it in filesystem.write"  # its folder would lift nothing
    return _grant_hint(plan, access, path)


def _new_grant_hint(plan: Plan, access: str, path: str, by_name: bool, by_spelling: bool = False) -> str:
    """Word the hint for a path that lacks a grant. It proposes none that lifts a default protection."""
    if access == "read" and (hint := hint_for_file(plan, path)):
        return hint
    hint = _grant_hint(plan, access, path, by_name, by_spelling)
    if access == "write" and hints.is_rule(hint) and plan.guards.scope_at(path, False).verdict:
        return hints.GUARDED_NAME
    return hint


def _grant_hint(plan: Plan, access: str, path: str, by_name: bool = False, by_spelling: bool = False) -> str:
    # A grant of a missing file would make a folder of that name.
    needs_folder = access == "write" and (by_name or not os.path.exists(path))
    grant = os.path.dirname(path) if needs_folder else path
    return hints.path_hint(plan, access, path, grant, by_spelling=by_spelling)


def explain_exec(plan: Plan, program: str) -> Verdict:
    """Whether a worker can start `program`, a path or a name on the sandbox's PATH."""
    found = find_program(os.path.abspath(program) if "/" in program else program, plan.search_path)
    if not found:
        reason = f"there is no such program (PATH is {':'.join(plan.search_path)})"
        return Verdict(False, reason, None, hint_for_program(plan, program) or "")
    origin = plan.rules.origins.get("subprocesses")
    real = os.path.realpath(found[0])
    if plan.rules.subprocesses is not True and real not in plan.programs:
        reason = (
            "subprocesses is false" if plan.rules.subprocesses is False else "subprocesses does not list it"
        )
        denied = _written_refusal(plan, "read", real, plan.grants)  # listing it would not lift that
        return Verdict(False, reason, origin, denied.hint if denied else hints.exec_hint(plan, found[0]))
    if not (readable := explain_path(plan, "read", found[0])).allowed:
        return readable
    if real in plan.programs:
        return Verdict(True, "subprocesses lists it", plan.programs[real])
    return Verdict(True, "subprocesses is true", origin)


def explain_connect(plan: Plan, host: str, port: int) -> Verdict:
    host = canonical_host(host)
    if not (entries := find_destinations(plan.rules.network, host, port)):
        reason = f"network.allow does not list {format_authority(host, port)}"
        return Verdict(False, reason, None, hints.network_hint(plan, allow_hint(host, port)))
    entry = entries[0]
    is_limited = all(each.methods is not None or each.paths is not None for each in entries)
    limit = ", for some methods or paths" if is_limited else ""
    return Verdict(True, f"network.allow lists {format_authority(entry.host, port)}{limit}", entry.origin)


def explain_workspace(plan: Plan, real: str) -> Verdict:
    folder = nearest(real, plan.workspaces)
    guard, rule = plan.guards.verdict(real) or (None, None)
    if folder is None:
        hint = "use another folder" if guard == "deny" else hints.workspace_hint(plan, real)
        return Verdict(False, "it is not beneath any of filesystem.workspaces", None, hint)
    holder = nearest(real, plan.grants)
    if holder and not plan.grants[holder].is_from_policy and is_beneath(holder, folder):
        return Verdict(
            False, f"it is inside {holder!r}, which the interpreter runs from", None, "use another folder"
        )
    if rule and guard == "deny":
        return Verdict(False, f"deny matches it, by {rule.value!r}", rule.origin, "use another folder")
    return Verdict(True, f"it is beneath {folder!r}", plan.workspaces[folder])
