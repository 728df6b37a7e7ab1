"""Turns what one run did under a ceiling into a small policy. It only reads the disk."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import attrs

from ..linux.pathnames import is_beneath, nearest
from ..policy.compiling.baseline import system_paths
from ..policy.compiling.plan import Plan
from ..policy.compiling.programs import find_program
from ..policy.explaining.ceiling import widenings
from ..policy.language.hosts import find_destinations, host_matches
from ..policy.language.loader import Policy, load_policy
from ..policy.language.model import Destination, Limits, Rule, Rules, SyscallRule
from ..policy.language.writer import section_data
from ..policy.syscalls.clauses import calls_named
from .folding import Need, fold_grants

_HEADROOM = 2  # the next run will not use just what this one did


@attrs.frozen
class Observation:
    """What a run was seen to use: paths, programs, system calls, connections and resources."""

    needs: Collection[Need] = ()
    workspace: str | None = None
    programs: Collection[str | None] = ()  # None for one that the run itself made
    has_forked: bool = False
    syscalls: Collection[str] = ()
    connections: Collection[tuple[str, int]] = ()
    used: Mapping[str, float] = attrs.Factory(dict)  # by the name of a limit


def summarise(seen: Observation, plan: Plan, ceiling: Policy, section: str) -> dict[str, Any]:
    """Write the policy that a run needs, as plain data with paths that start at the current folder.

    `plan` is the one that the run had, and `section` is "commands" or "tools.NAME".
    """
    rules = _needed_rules(seen, plan)
    wanted = {section: rules}
    if section != "commands" and section not in ceiling.sections():
        wanted = {"": rules}
    elif section != "commands":
        # The entry is first imported under the top level's rules, and may read files as it loads.
        shared = {os.path.realpath(rule.value) for rule in (*ceiling.base.read, *ceiling.base.write)}
        read = tuple(rule for rule in rules.read if nearest(os.path.realpath(rule.value), shared))
        least = attrs.evolve(_least(ceiling.base), include=rules.include, roots=rules.roots)
        wanted[""] = _guarded(attrs.evolve(least, read=read, env=ceiling.base.env), ceiling.base)
    data = _differences(wanted.get("") or _least(ceiling.base), Rules())
    for name, limit in (ceiling.sections() | {section: plan.rules}).items():
        policy = load_policy(data)
        if name and (name in wanted or any(each.section == name for each in widenings(policy, ceiling))):
            inherited = policy.sections().get(name, policy.base)
            least = attrs.evolve(_least(limit), env=inherited.env)
            differences = _differences(wanted.get(name) or least, inherited)
            differences.pop("sources", None)  # for the top level alone
            group, _, tool = name.partition(".")
            if differences:
                data[group] = {**data.get(group, {}), tool: differences} if tool else differences
    return data


def _least(ceiling: Rules) -> Rules:
    """The defaults, narrowed wherever the ceiling is narrower."""
    pairs = zip(attrs.astuple(Limits()), attrs.astuple(ceiling.limits), strict=True)
    return Rules(
        side_effects=ceiling.side_effects,
        deny_syscalls=ceiling.deny_syscalls,
        limits=Limits(*map(min, pairs)),
        isolation=ceiling.isolation,
    )


def _needed_rules(seen: Observation, plan: Plan) -> Rules:
    ceiling = plan.rules
    hosts = [host for host, _ in seen.connections]
    staged = plan.staged.files if plan.staged else {}
    rules = attrs.evolve(
        _least(ceiling),
        include=ceiling.include if staged else (),
        roots=tuple(
            root for root in ceiling.roots if any(is_beneath(p, os.path.realpath(root.value)) for p in staged)
        ),
        workspaces=(Rule(seen.workspace),) if seen.workspace else (),
        network=_destinations(seen.connections, ceiling),
        credentials=tuple(
            each
            for each in ceiling.credentials
            if each.expose or any(host_matches(each.host or "", host) for host in hosts)
        ),
        env=ceiling.env,  # reading a variable leaves no trace
        subprocesses=_subprocesses(seen, plan),
        toolchains=_toolchains(seen, plan),
        allow_syscalls=tuple(
            SyscallRule(call.name, rule.conditions)
            for rule in ceiling.allow_syscalls
            for call in calls_named(rule.name)
            if call.name in seen.syscalls
        ),
        limits=_limits(seen.used, ceiling),
    )
    return _guarded(fold_grants(seen.needs, rules, plan, seen.workspace), ceiling)


def _guarded(rules: Rules, ceiling: Rules) -> Rules:
    """Add to `rules` those of the ceiling's `deny` and `read_only` that could match in its grants."""
    ours, theirs = (Policy(each, each, each, {}, {}, ()) for each in (rules, ceiling))
    lacking = {(each.key, each.message) for each in widenings(ours, theirs)}

    def kept(key: str, guards: Iterable[Rule]) -> tuple[Rule, ...]:
        return tuple(rule for rule in guards if (f"filesystem.{key}", f"lacks {rule.value}") in lacking)

    return attrs.evolve(
        rules, deny=kept("deny", ceiling.deny), read_only=kept("read_only", ceiling.read_only)
    )


def _destinations(connections: Iterable[tuple[str, int]], ceiling: Rules) -> tuple[Destination, ...]:
    found: list[Destination] = []
    for host, port in sorted(connections):
        entries = [attrs.evolve(each, host=host) for each in find_destinations(ceiling.network, host, port)]
        # An address that is not listed itself was reached as localhost.
        found += entries or find_destinations(ceiling.network, "localhost", port)
    return tuple(dict.fromkeys(found))


def _subprocesses(seen: Observation, plan: Plan) -> bool | tuple[Rule, ...]:
    allowed = plan.rules.subprocesses
    if allowed is False or not (seen.programs or seen.has_forked):
        return False
    if None in seen.programs:
        return allowed
    programs = {os.path.realpath(path): path for path in sorted(filter(None, seen.programs))}
    if allowed is not True:
        used = (
            rule
            for rule in allowed
            if any(os.path.realpath(path) in programs for path in find_program(rule.value, plan.search_path))
        )
        return tuple(used) or allowed[:1]  # any list lets a process fork
    names = set()
    for real, path in programs.items() or [(os.path.realpath(own := plan.interpreter.executable), own)]:
        name = os.path.basename(path)
        names.add(name if real in map(os.path.realpath, find_program(name, plan.search_path)) else path)
    return tuple(map(Rule, sorted(names)))


def _toolchains(seen: Observation, plan: Plan) -> tuple[Rule, ...]:
    own = {*map(os.path.realpath, plan.interpreter.read), *system_paths()}  # either may lie in a toolchain
    read = (
        {os.path.realpath(need.path) for need in seen.needs if need.verb == "read"} if plan.toolchains else ()
    )
    beyond = [path for path in read if not nearest(path, own)]
    return tuple(dict.fromkeys(Rule(each.name) for each in plan.toolchains if any(map(each.holds, beyond))))


def _limits(used: Mapping[str, float], ceiling: Rules) -> Limits:
    limits = attrs.asdict(_least(ceiling).limits)
    for name, amount in used.items():
        while limits[name] < amount * _HEADROOM and limits[name] < getattr(ceiling.limits, name):
            limits[name] = min(limits[name] * 2, getattr(ceiling.limits, name))
    return Limits(**limits)


def _differences(rules: Rules, inherited: Rules) -> dict[str, Any]:
    return section_data(_with_short_paths(rules), _with_short_paths(inherited), lambda value, _: value)


def _with_short_paths(rules: Rules) -> Rules:
    def shortened(listed: Iterable[Rule], spell: Callable[[str], str] = str) -> tuple[Rule, ...]:
        return tuple(Rule(_shorten(rule.value, spell)) for rule in listed)

    programs = rules.subprocesses
    return attrs.evolve(
        rules,
        include=shortened(rules.include, glob.escape),
        roots=shortened(rules.roots),
        read=shortened(rules.read),
        write=shortened(rules.write),
        workspaces=shortened(rules.workspaces),
        read_only=shortened(rules.read_only, glob.escape),
        deny=shortened(rules.deny, glob.escape),
        subprocesses=programs if isinstance(programs, bool) else shortened(programs),
    )


def _shorten(path: str, spell: Callable[[str], str]) -> str:
    if path.startswith("/**/"):
        return path[1:]
    for start, folder in ((".", os.getcwd()), ("~", os.path.expanduser("~"))):
        if folder != "/" and is_beneath(path, spell(folder)):
            return start + path.removeprefix(spell(folder))
    return path
