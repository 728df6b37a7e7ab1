"""Finds every respect in which one policy allows more than another. In doubt, it counts as wider."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator

import attrs

from ...linux.pathnames import ancestors, lineage
from ..compiling.baseline import SYSTEM_PATH
from ..compiling.guards import compile_guards
from ..compiling.toolchain_grants import AnchoredDenials, listed_toolchains
from ..installed.finding import HostSoftware
from ..language import hosts
from ..language.globs import GlobNode, split_glob
from ..language.loader import Policy
from ..language.model import Credential, Destination, Limits, Origin, Rule, Rules
from ..language.problems import EXCEEDS_CEILING, Problems
from ..language.values import format_limit
from ..language.writer import entry_text
from ..syscalls.checks import syscall_widenings

_Found = Iterator[tuple[str, str, Origin]]  # a key, what it allows, and where the rule at issue is


@attrs.frozen
class Widening:
    """One respect in which a policy allows more than its ceiling.

    `section` is empty for the top level. For a rule that was dropped, `origin` is in the ceiling.
    """

    section: str
    key: str
    message: str
    origin: Origin

    def __str__(self) -> str:
        return f"{self.section}.{self.key} {self.message}".removeprefix(".")


def widenings(policy: Policy, ceiling: Policy, protected: Iterable[str] = ()) -> list[Widening]:
    """What `policy` allows and `ceiling` does not. What the top level has is not repeated for its sections.

    `protected` are the tools' sources, which are staged unless denied, and read-only by default.
    """
    host_paths = {*policy.files, *ceiling.files, sys.prefix, sys.base_prefix}
    comparison = _Comparison(host_paths, {*protected} - host_paths)
    ours, theirs = policy.sections(), ceiling.sections()
    found: dict[tuple[str, str, str], Widening] = {}
    for section in ours | theirs:
        rules, limit = ours.get(section, policy.base), theirs.get(section, ceiling.base)
        for key, message, origin in comparison.compare(rules, limit):
            if ("", key, message) not in found:
                found.setdefault((section, key, message), Widening(section, key, message, origin))
    return list(found.values())


def check_ceiling(policy: Policy, ceiling: Policy, protected: Iterable[str] = ()) -> None:
    """Raises `PolicyError`, naming each rule, if the policy is wider than the ceiling."""
    problems = Problems()
    for widening in widenings(policy, ceiling, protected):
        suggestion = "narrow the policy, or have the host raise its ceiling"
        problems.add(widening.origin, f"wider than the ceiling: {widening}", suggestion, EXCEEDS_CEILING)
    problems.raise_any()


class _Comparison:
    """A comparison of rules with a ceiling's, which caches what it resolves on disk."""

    def __init__(self, host_paths: set[str], sources: set[str]) -> None:
        self._real = functools.cache(os.path.realpath)
        self._staged = sorted(map(self._real, sources))
        self._protected = {*host_paths, *map(self._real, host_paths), *sources, *self._staged}
        self._software = HostSoftware()
        # Most sections inherit their files unchanged, and those are the slow part.
        self._files = functools.cache(lambda rules, ceiling: list(self._compare_files(rules, ceiling)))

    def compare(self, rules: Rules, ceiling: Rules) -> _Found:
        if rules == ceiling:
            return
        yield from self._files(_files_alone(rules), _files_alone(ceiling))
        yield from self._sources(rules, ceiling)
        yield from _network(rules, ceiling)
        yield from self._programs(rules, ceiling)
        yield from self._toolchains(rules, ceiling)
        yield from (("syscalls", *widening) for widening in syscall_widenings(rules, ceiling))
        yield from _scalars(rules, ceiling)

    def _outside(self, rules: Iterable[Rule], grants: Iterable[Rule]) -> Iterator[Rule]:
        allowed = {self._real(grant.value) for grant in grants}
        return (rule for rule in rules if allowed.isdisjoint(lineage(self._real(rule.value))))

    def _named(self, rule: Rule) -> str:
        real = self._real(rule.value)
        return rule.value if real == rule.value else f"{rule.value}, which is {real}"

    def _compare_files(self, rules: Rules, ceiling: Rules) -> _Found:
        readable = ceiling.read + ceiling.write
        writable = (ceiling.write if ceiling.side_effects else ()) if rules.side_effects else readable
        for key, granted, allowed in (
            ("read", rules.read, readable),
            ("write", rules.write, writable),
            ("workspaces", rules.workspaces, ceiling.workspaces + writable),
        ):
            for rule in self._outside(granted, allowed):
                yield f"filesystem.{key}", f"grants {self._named(rule)}", rule.origin

        changeable = rules.write + rules.workspaces if rules.side_effects else ()
        included = tuple(Rule(self._resolved(rule)[0]) for rule in rules.include)
        visible = rules.read + rules.write + rules.workspaces + rules.roots + included
        for rule in [*self._dropped(ceiling.deny, rules.deny, visible), *self._undenied(rules, ceiling)]:
            yield "filesystem.deny", f"lacks {rule.value}", rule.origin
        for rule in self._dropped(ceiling.read_only, rules.read_only + rules.deny, changeable):
            yield "filesystem.read_only", f"lacks {rule.value}", rule.origin
        yield from self._lifted(rules, ceiling)

    def _dropped(
        self, wanted: Iterable[Rule], kept: Iterable[Rule], grants: Iterable[Rule]
    ) -> Iterator[Rule]:
        """The wanted guards that could match in a grant, and that none of the kept ones covers."""
        granted = {self._real(grant.value) for grant in grants}
        if not granted:
            return
        above_granted = {folder for path in granted for folder in ancestors(path)}
        cover = _GlobCover(self._resolved(rule) for rule in kept)
        for rule in wanted:
            path, globs = self._resolved(rule)
            # A wildcard may match a symlink, and so bear on a grant anywhere.
            matters = globs or path in above_granted or not granted.isdisjoint(lineage(path))
            if matters and not cover.covers(path, globs):
                yield rule

    def _undenied(self, rules: Rules, ceiling: Rules) -> Iterator[Rule]:
        """The ceiling's denials of source files that the policy would stage."""
        if not ceiling.deny or not self._staged:
            return
        ours, theirs = (
            compile_guards(Rules(deny=side.deny), protected=(), spared=()) for side in (rules, ceiling)
        )
        for path in self._staged:
            _, rule = theirs.verdict(path) or (None, None)
            _, kept = ours.verdict(path) or (None, None)
            if rule and rule in ceiling.deny and kept not in rules.deny:
                yield rule

    def _resolved(self, rule: Rule) -> tuple[str, tuple[str, ...]]:
        names, globs = split_glob(rule.value)
        return self._real("/" + "/".join(names)), tuple(globs)

    def _lifted(self, rules: Rules, ceiling: Rules) -> _Found:
        """Grants that lift a default denial or protection, where the ceiling's own grants do not."""
        if not rules.read and not rules.write:
            return
        ours, theirs = (
            compile_guards(Rules(read=side.read, write=side.write), protected=self._protected, spared=())
            for side in (rules, ceiling)
        )
        for key, granted in (("read", rules.read), ("write", rules.write)):
            for rule in granted:
                for path in dict.fromkeys([rule.value, self._real(rule.value)]):
                    is_folder = os.path.isdir(path)
                    if not (kept := theirs.scope_at(path, is_folder)).held:
                        continue
                    if kept.denies_beneath:
                        yield f"filesystem.{key}", f"lifts the default denial of {rule.value}", rule.origin
                    elif rules.side_effects and not ours.scope_at(path, is_folder).held:
                        yield (
                            f"filesystem.{key}",
                            f"lifts the default protection of {rule.value}",
                            rule.origin,
                        )

    def _sources(self, rules: Rules, ceiling: Rules) -> _Found:
        for rule in self._outside(rules.roots, ceiling.roots):
            yield "sources.roots", f"adds {self._named(rule)}", rule.origin
        # Naming a file can stage what a wildcard would leave out, so only the same entry will do.
        included = set(map(self._resolved, ceiling.include))
        for rule in rules.include:
            if self._resolved(rule) not in included:
                yield "sources.include", f"adds {rule.value}", rule.origin
        preloaded = set(ceiling.preload)  # calls may share whatever a preloaded module sets up
        for rule in rules.preload:
            if rule not in preloaded:
                yield "sources.preload", f"adds {rule.value}", rule.origin

    def _programs(self, rules: Rules, ceiling: Rules) -> _Found:
        if rules.subprocesses is True and ceiling.subprocesses is not True:
            yield "subprocesses", "allows any program", rules.origins.get("subprocesses", Origin())
        if isinstance(rules.subprocesses, bool):
            return
        ours, theirs = (dict(side.env).get("PATH") for side in (rules, ceiling))

        def identity(program: Rule) -> str:
            return self._real(program.value) if os.path.isabs(program.value) else program.value

        listed = set() if isinstance(ceiling.subprocesses, bool) else set(map(identity, ceiling.subprocesses))
        readable = [*ceiling.read, *ceiling.write, *map(Rule, SYSTEM_PATH)]
        # Listing a program also lets it be read, which `true` does not, and PATH decides what a name means.
        unreadable = set(self._outside(rules.subprocesses, readable))
        for program in rules.subprocesses:
            is_name = not os.path.isabs(program.value)
            is_granted = ceiling.subprocesses is True and (is_name or program not in unreadable)
            if not is_granted and identity(program) not in listed:
                yield "subprocesses", f"allows {program.value}", program.origin
            elif is_name and ours != theirs:
                yield "subprocesses", f"allows {program.value} from another PATH", program.origin

    def _toolchains(self, rules: Rules, ceiling: Rules) -> _Found:
        if rules.toolchains == "auto":
            if ceiling.toolchains != "auto":
                yield "toolchains", "allows any toolchain", rules.origins.get("toolchains", Origin())
        elif ceiling.toolchains != "auto":
            for rule in rules.toolchains:
                if rule not in ceiling.toolchains:
                    yield "toolchains", f"allows {rule.value}", rule.origin
        denials = AnchoredDenials(ceiling.deny)
        for toolchain in listed_toolchains(rules) if ceiling.deny else ():
            for path in (
                p for each in self._software.installations(toolchain.value) for p in each.parts.paths
            ):
                for rule in self._dropped(denials.aimed_at(path), rules.deny, [Rule(path)]):
                    yield "filesystem.deny", f"lacks {rule.value}", rule.origin


def _files_alone(rules: Rules) -> Rules:
    fields = ("read", "write", "workspaces", "read_only", "deny", "side_effects", "roots", "include")
    return Rules(**{field: getattr(rules, field) for field in fields})


class _GlobCover:
    """A set of globs, which can tell whether one of them covers all that another glob matches."""

    def __init__(self, patterns: Iterable[tuple[str, tuple[str, ...]]]) -> None:
        self._patterns = set(patterns)
        self._trie: GlobNode[bool] = GlobNode()
        for path, globs in self._patterns:
            only_stars = not re.search(r"[?\[]", "".join(globs))
            self._trie.add(filter(None, path.split("/")), globs, only_stars)

    def covers(self, path: str, globs: tuple[str, ...]) -> bool:
        if (path, globs) in self._patterns:
            return True
        # A NUL stands for whatever a wildcard matches. A star can take its place; `?` or a set cannot.
        steps = [[name] for name in path.split("/") if name]
        steps += [[] if glob == "**" else [re.sub(r"\[.*\]|[*?]", "\0", glob)] for glob in globs]
        matched = (value for nodes in self._trie.walk(steps) for node in nodes for value in node.values)
        return any(only_stars or not globs for only_stars in matched)


def _network(rules: Rules, ceiling: Rules) -> _Found:
    by_host: dict[str, list[Destination]] = {}
    for entry in ceiling.network:
        by_host.setdefault(entry.host, []).append(entry)
    for entry in rules.network:
        labels = entry.host.split(".")
        names = [entry.host, *(".".join(["*", *labels[start:]]) for start in range(1, len(labels)))]
        if not any(hosts.covers(wide, entry) for name in names for wide in by_host.get(name, ())):
            yield "network.allow", f"allows {entry_text(entry)}", entry.origin
    by_name = {credential.name: credential for credential in ceiling.credentials}
    for credential in rules.credentials:
        if not _credential_covers(by_name.get(credential.name), credential):
            yield "credentials", f"uses {credential.name} as {entry_text(credential)}", credential.origin


def _credential_covers(wide: Credential | None, credential: Credential) -> bool:
    if wide is None or wide.expose or credential.expose:
        return wide is not None and wide.expose
    # A server may echo or log another header, and so hand the secret to the tool.
    same_place = (wide.header.lower(), wide.format) == (credential.header.lower(), credential.format)
    return same_place and hosts.host_matches(wide.host or "", credential.host or "")


def _scalars(rules: Rules, ceiling: Rules) -> _Found:
    def found(key: str, message: str) -> tuple[str, str, Origin]:
        return key, message, rules.origins.get(key) or ceiling.origins.get(key, Origin())

    if rules.side_effects and not ceiling.side_effects:
        yield found("side_effects", "is not false")
    for name in attrs.fields_dict(Limits):
        amount, most = getattr(rules.limits, name), getattr(ceiling.limits, name)
        if amount > most:
            yield found(
                f"limits.{name}", f"is {format_limit(name, amount)}, above {format_limit(name, most)}"
            )
    if ceiling.isolation == "namespaces" != rules.isolation:
        yield found("isolation", f"is {rules.isolation}, not namespaces")
