"""Words the hint of a refusal: a rule that would allow it or, where none is safe or would work, advice.

A rule is proposed only if it loads, reaches the section that was refused, stays within the ceiling, and makes
nothing writable that the host runs.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection
from typing import Any

import attrs

from ...linux.pathnames import lineage, nearest
from ..compiling.plan import Plan, can_be_granted, is_never_granted
from ..compiling.programs import find_program
from ..language import document
from ..language.hosts import find_destinations
from ..language.keys import KEYS
from ..language.model import Rules
from ..language.problems import Problems
from ..language.reader import Reader, Section
from ..language.writer import entry_data
from .host_code import Kind, host_code_at

_OWN_FOLDER = "Write in the workspace, or in a folder that holds only output and is in filesystem.write."
_INSTEAD: dict[Kind, str] = {
    "python": "the host's Python runs what is there. Make a virtual environment in the workspace "
    "(`python -m venv env`, then `env/bin/pip install`), or use `pip install --target DIR`.",
    "node": "the host runs the packages that are there. Install in the workspace: leave out `-g`, "
    "or use `npm install --prefix DIR`.",
    "rust": "the host's Rust tools run what is there. Set CARGO_HOME to a folder in the workspace, "
    "or use `cargo install --root DIR`.",
    "system": "the host runs its programs and reads its settings from there. Use a folder in the workspace, "
    "as with `make install PREFIX=DIR`, or make the change on the host.",
    "programs": "the host runs the programs that are there. Install in the workspace, "
    "as with `make install PREFIX=DIR` or `cargo install --root DIR`.",
    "home": f"the host's programs start from the files in its home. A call has its own $HOME. {_OWN_FOLDER}",
    "sources": f"the host runs code or reads its policy from there. {_OWN_FOLDER}",
}
_UNSAFE = "no rule is safe, because "
GUARDED_NAME = f"{_UNSAFE}the host's programs trust a file of that name. Make the change on the host."
_NEVER = "no rule can grant it. Use a file or folder of its own, or the workspace."
_UNSPELLABLE = "no rule can name it, because of the characters in it. Rename it, or grant a folder above it."
_OVER_CEILING = (
    "the host's ceiling does not allow it, so no rule in the policy can. Only the host can raise that."
)
# Commands and sessions differ from tools in these by default, so a rule for one is not put above them all.
_BY_ROLE = ("subprocesses", "side_effects")
_NETWORK_RULE = re.compile(r"network: \{allow: \[(.*)\]\}(  # .*)?")

Changes = dict[str, Any]  # by dotted key: an entry to add to its list, or True


def is_rule(hint: str) -> bool:
    """Whether a hint is YAML for the policy, rather than advice."""
    return bool(re.match(r"[a-z_]+: (\{|\[|true)", hint))


def path_hint(plan: Plan, access: str, path: str, grant: str, *, by_spelling: bool = False) -> str:
    """Word the hint for `path`, which a grant of `grant` would cover.

    With `by_spelling`, the disk is not read.
    """
    if is_never_granted(grant, access):
        return _NEVER
    for each in (path, grant) if access == "write" else ():
        if kind := host_code_at(plan, each, by_spelling=by_spelling):
            return _UNSAFE + _INSTEAD[kind]
    if not grant.isprintable() or (by_spelling and re.search(r"[*?\[{]", grant)):
        return _UNSPELLABLE
    if by_spelling and not _may_be_within_ceiling(plan, grant):
        return _OVER_CEILING
    if not by_spelling and (obstacle := _obstacle(plan, access, grant)):
        return obstacle
    changes: Changes = {f"filesystem.{access}": grant}
    if access == "write" and not plan.rules.side_effects:
        changes["side_effects"] = True
    return propose(plan, changes)


def repository_hint(plan: Plan, folder: str, work_tree: str | None) -> str:
    """Word the hint that grants Git's `folder`.

    It grants `work_tree` too, or Git would take its files for deleted.
    """
    changes: Changes = {"filesystem.read": work_tree} if work_tree else {}
    if plan.rules.side_effects or not work_tree:
        changes[f"filesystem.{'write' if plan.rules.side_effects else 'read'}"] = folder
    return propose(plan, changes)


def workspace_hint(plan: Plan, real: str) -> str:
    if is_never_granted(real, "workspaces"):
        return "no rule can grant it. Use another folder."
    if plan.rules.side_effects and host_code_at(plan, real):
        return (
            f"{_UNSAFE}the host runs code from there. List a folder that holds none in filesystem.workspaces."
        )
    return _obstacle(plan, "workspaces", real) or propose(plan, {"filesystem.workspaces": real})


def _obstacle(plan: Plan, key: str, path: str) -> str | None:
    """What on the host's disk would keep a grant from loading."""
    if key != "write" and not os.path.exists(path):
        return f"it does not exist on the host. Make it, and then list it in filesystem.{key}."
    existing = next(each for each in lineage(path) if os.path.lexists(each))
    if existing != path and not (os.path.isdir(existing) and os.access(existing, os.W_OK)):
        return f"no rule can grant it, because the host cannot make a folder in {existing!r}."
    if not _compiles(plan, key, path):
        return "no grant may lead out of a writable folder by a symlink. Use real paths, in the policy too."
    return None


def _compiles(plan: Plan, key: str, path: str) -> bool:
    sections = set(plan.policy.sections().values()) if plan.policy else ()
    return all(can_be_granted(rules, key, path) for rules in sections)


def _ceiling_of(plan: Plan) -> Rules | None:
    return plan.ceiling.sections().get(plan.section, plan.ceiling.base) if plan.ceiling else None


def _may_be_within_ceiling(plan: Plan, path: str) -> bool:
    if (limit := _ceiling_of(plan)) is None:
        return True
    granted = [rule.value for rule in (*limit.read, *limit.write)]
    return bool(nearest(path, {*granted, *map(os.path.realpath, granted)}))


def exec_hint(plan: Plan, program: str | None) -> str:
    """Word the hint for starting a program or, with None, a child process."""
    # Only a program that is there when the sandbox opens can be listed, and not one that a call made.
    if program and find_program(program, ()) and _compiles(plan, "subprocesses", program):
        name = os.path.basename(program)
        is_on_path = os.path.realpath(program) in map(os.path.realpath, find_program(name, plan.search_path))
        hints = [propose(plan, {"subprocesses": each}) for each in [name] * is_on_path + [program]]
        return next(filter(is_rule, hints), hints[0])
    hint = propose(plan, {"subprocesses": True})
    if not is_rule(hint) and program is None and (limit := _ceiling_of(plan)) and limit.subprocesses:
        return "list the program in subprocesses. The host's ceiling allows only some programs."
    return hint


def syscall_hint(plan: Plan, name: str) -> str:
    from ..syscalls import checks as syscalls  # its tables are slow to load
    from ..syscalls.clauses import calls_named
    from ..syscalls.table import CALLS

    def denying(rules: Rules) -> list[str]:
        covering = (rule for rule in rules.deny_syscalls if name in (c.name for c in calls_named(rule.name)))
        return [f"{rule.name!r}, at {rule.origin}" for rule in covering]

    general = syscalls.syscall_hint(name)
    call = CALLS.get(name)
    if call is None or call.standing == "forbidden":
        return general
    if (limit := _ceiling_of(plan)) and denying(limit):
        return _OVER_CEILING
    if rules := denying(plan.rules):
        also = f", and list {name} in syscalls.allow" if call.standing == "off" else ""
        return f"remove or narrow the rule {' and '.join(rules)} in syscalls.deny{also}"
    if call.standing == "off":
        return propose(plan, {"syscalls.allow": name})
    if call.group == "@programs" or name == "clone":
        if not plan.rules.subprocesses:
            return exec_hint(plan, None)
        return f"No policy lifts the limits on the arguments of {name}."
    return general


def network_hint(plan: Plan, hint: str) -> str:
    """Fit a hint of the proxy, which knows only the destinations, to the policy and its ceiling."""
    if not (match := _NETWORK_RULE.fullmatch(hint)):
        return hint
    try:
        entry = json.loads(re.sub(r"(?<=[{ ])(\w+): ", r'"\1": ', match[1]))
    except ValueError:
        return "no rule can name this request."
    if isinstance(entry, dict) and any(
        each.private for each in find_destinations(plan.rules.network, entry["host"], entry["port"])
    ):
        entry["private"] = True
    fitted = propose(plan, {"network.allow": entry})
    return fitted + (match[2] or "") if is_rule(fitted) else fitted


def propose(plan: Plan, changes: Changes, *, in_section: bool = False) -> str:
    """Write the changes as YAML, or say why no rule can make them.

    They go at the top level, unless that would not reach the plan's section or `in_section` is set.
    """
    problems = Problems()
    sections = {key: _read(key, value, problems) for key, value in changes.items()}
    if mistakes := problems.in_order():
        is_path = any(key.startswith("filesystem.") for key in changes)
        return _UNSPELLABLE if is_path else f"no rule can name it, since {mistakes[0].message}."
    shut_out = {*plan.rules.overridden, *(_BY_ROLE if plan.role != "tools" else ())}
    own = {key for key in changes if in_section or key in shut_out}
    excess: list[str] = []
    for inside in (own, set(changes)) if plan.section else (set(),):
        if not (excess := _beyond_ceiling(plan, sections, inside)):
            return _as_yaml(plan, changes, inside)
    if all(message.startswith("lacks ") for message in excess):
        return (
            f"list it in {next(iter(changes))}, and copy the deny and read_only rules of the host's ceiling."
        )
    return _OVER_CEILING


def _nested(key: str, value: Any) -> dict[str, Any]:
    group, _, name = key.rpartition(".")
    return {group: {name: value}} if group else {name: value}


def _read(key: str, value: Any, problems: Problems) -> Section:
    node = document.from_mapping(_nested(key, value if value is True else [value]))
    return Reader(problems, "/").layer(node).base


def _beyond_ceiling(plan: Plan, changes: dict[str, Section], inside: Collection[str]) -> list[str]:
    """How the policy would exceed its ceiling, with the `inside` changes in the plan's section alone."""
    if plan.policy is None or plan.ceiling is None:
        return []
    from .ceiling import widenings

    def changed(name: str, rules: Rules) -> Rules:
        for key, change in changes.items():
            if name == plan.section or (key not in inside and key not in rules.overridden):
                rules = change.apply(rules)
        return rules

    policy = plan.policy
    tools = dict(policy.tools)
    if inside and plan.section.startswith("tools."):
        tools.setdefault(plan.section.removeprefix("tools."), policy.base)
    trial = attrs.evolve(
        policy,
        base=changed("", policy.base),
        commands=changed("commands", policy.commands),
        sessions=changed("sessions", policy.sessions),
        tools={name: changed(f"tools.{name}", rules) for name, rules in tools.items()},
    )
    return [widening.message for widening in widenings(trial, plan.ceiling, plan.protected)]


def _as_yaml(plan: Plan, changes: Changes, inside: Collection[str]) -> str:
    top: dict[str, Any] = {}
    section: dict[str, Any] = {}
    for key, value in changes.items():
        if value is not True:
            value = [_Bare(value) if key in ("syscalls.allow", "toolchains") else value]
            # Put in the place of a `[]`, a plain list would bring back all that is inherited.
            held = getattr(plan.rules, KEYS[key].field)
            if _must_replace(plan, key, key in inside):
                value = {"only": [*map(entry_data, held if isinstance(held, tuple) else ()), *value]}
        for name, nested in _nested(key, value).items():
            level = section if key in inside else top
            level[name] = level[name] | nested if name in level else nested
    if section:
        group, _, tool = plan.section.partition(".")
        top[group] = {tool: section} if tool else section
    return "\n".join(f"{key}: {_flow(value)}" for key, value in top.items())


def _must_replace(plan: Plan, key: str, is_inside: bool) -> bool:
    if key == "subprocesses" and (plan.policy is None or isinstance(plan.policy.base.subprocesses, bool)):
        return False  # a list replaces true and false anyway
    return key in (plan.rules.overridden if is_inside else plan.rules.replaced)


class _Bare(str):
    """A word that YAML needs no quotes for."""


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        keys = (key if re.fullmatch(r"\w+", key, re.ASCII) else json.dumps(key) for key in value)
        return (
            "{"
            + ", ".join(f"{key}: {_flow(item)}" for key, item in zip(keys, value.values(), strict=True))
            + "}"
        )
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    return value if isinstance(value, _Bare) else json.dumps(value, ensure_ascii=False)
