"""Says whether a plan allows something, by which rule, and what would allow it."""

from __future__ import annotations

import json
import os
from typing import Literal

import attrs

from ..wire import layout
from .hosts import allow_hint, canonical_host, find_destinations, format_authority
from .model import Origin
from .paths import Resolver, is_beneath, nearest
from .plan import Grant, Plan
from .programs import find_program


@attrs.frozen
class Verdict:
    allowed: bool
    reason: str
    origin: Origin | None = None
    hint: str = ""


def is_private(plan: Plan, path: str) -> bool:
    """Whether a worker that makes `path` makes it in its own scratch space."""
    return nearest(path, (layout.SCRATCH, *layout.SHARED_FOLDERS)) is not None and not nearest(
        path, plan.grants
    )


def explain_path(
    plan: Plan, access: Literal["read", "write"], path: str, workspace: str | None = None
) -> Verdict:
    """Whether a call, with this host folder as its workspace, can read or change the host's `path`."""
    grants = dict(plan.grants)
    if workspace:
        grants[workspace] = Grant("write" if plan.rules.side_effects else "read", Origin("workspace="))
    path = os.path.join(os.getcwd(), path)
    real, links = Resolver().resolve(path)
    grant = grants.get(nearest(real, grants) or "")
    if any(link not in plan.links and not nearest(link, grants) for link in links):
        grant = None  # a symlink on the way is not there in the sandbox
    if grant is None or grant.mode == "staged":
        return _explain_ungranted(plan, access, os.path.normpath(path))
    guard, rule = (grant.is_from_policy and plan.guards.verdict(real)) or (None, None)
    if rule and (guard == "deny" or (access == "write" and grant.mode == "write")):
        is_default = rule.origin == Origin()
        hint = _grant_hint(access, real) if is_default else f"remove or narrow the rule at {rule.origin}"
        return Verdict(False, f"{guard} matches it, by {rule.value!r}", rule.origin, hint)
    if access == "read" or grant.mode in ("write", "device"):
        return Verdict(True, f"{nearest(real, grants)!r} is granted", grant.origin)
    if not plan.rules.side_effects:
        origin = plan.rules.origins.get("side_effects")
        return Verdict(
            False, "side_effects is false, so every grant is read-only", origin, "side_effects: true"
        )
    reason = f"{nearest(real, grants)!r} is granted for reading alone"
    return Verdict(False, reason, grant.origin, _grant_hint(access, path))


def _explain_ungranted(plan: Plan, access: str, path: str) -> Verdict:
    if plan.staged and path in plan.staged.files:
        if access == "read":
            return Verdict(True, "a copy of it is staged", Origin("sources"))
        return Verdict(False, "staged sources are read-only", Origin("sources"), _grant_hint(access, path))
    reason = "it is outside the policy's grants"
    if (folder := nearest(path, plan.workspaces)) is not None:
        reason += f", unless the call's workspace= holds it (it may lie beneath {folder!r})"
    return Verdict(False, reason, None, _grant_hint(access, path))


def _grant_hint(access: str, path: str) -> str:
    if access == "write" and not os.path.exists(path):
        path = os.path.dirname(path)  # a grant of the file itself would make a folder of that name
    return f"filesystem: {{{access}: [{json.dumps(path)}]}}"


def explain_exec(plan: Plan, program: str) -> Verdict:
    """Whether a worker can start `program`, a path or a name on the sandbox's PATH."""
    found = find_program(os.path.abspath(program) if "/" in program else program, plan.search_path)
    if not found:
        return Verdict(False, f"there is no such program (PATH is {':'.join(plan.search_path)})")
    origin = plan.rules.origins.get("subprocesses")
    real = os.path.realpath(found[0])
    if plan.rules.subprocesses is not True and real not in plan.programs:
        reason = (
            "subprocesses is false" if plan.rules.subprocesses is False else "subprocesses does not list it"
        )
        return Verdict(False, reason, origin, exec_hint(plan, found[0]))
    if not (readable := explain_path(plan, "read", found[0])).allowed:
        return readable
    if real in plan.programs:
        return Verdict(True, "subprocesses lists it", plan.programs[real])
    return Verdict(True, "subprocesses is true", origin)


def exec_hint(plan: Plan, program: str | None) -> str:
    if program is None:
        rule = "subprocesses: true"
    else:
        name = os.path.basename(program)
        is_on_path = os.path.realpath(program) in map(os.path.realpath, find_program(name, plan.search_path))
        rule = f"subprocesses: [{json.dumps(name if is_on_path else program)}]"
    return rule if plan.role == "tools" else f"{plan.role}: {{{rule}}}"


def explain_connect(plan: Plan, host: str, port: int) -> Verdict:
    host = canonical_host(host)
    if not (entries := find_destinations(plan.rules.network, host, port)):
        reason = f"network.allow does not list {format_authority(host, port)}"
        return Verdict(False, reason, None, allow_hint(host, port))
    entry = entries[0]
    is_limited = all(each.methods is not None or each.paths is not None for each in entries)
    limit = ", for some methods or paths" if is_limited else ""
    return Verdict(True, f"network.allow lists {format_authority(entry.host, port)}{limit}", entry.origin)


def explain_workspace(plan: Plan, real: str) -> Verdict:
    folder = nearest(real, plan.workspaces)
    if folder is None:
        hint = f"filesystem: {{workspaces: [{json.dumps(real)}]}}"
        return Verdict(False, "it is not beneath any of filesystem.workspaces", None, hint)
    guard, rule = plan.guards.verdict(real) or (None, None)
    holder = nearest(real, plan.grants)
    if holder and not plan.grants[holder].is_from_policy and is_beneath(holder, folder):
        return Verdict(
            False, f"it is inside {holder!r}, which the interpreter runs from", None, "use another folder"
        )
    if rule and guard == "deny":
        return Verdict(False, f"deny matches it, by {rule.value!r}", rule.origin, "use another folder")
    return Verdict(True, f"it is beneath {folder!r}", plan.workspaces[folder])
