"""Which paths `filesystem.deny`, `filesystem.read_only` and their defaults apply to."""

from __future__ import annotations

import enum
import functools
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Literal, NamedTuple

import attrs

from ...linux import pathnames
from ...linux.pathnames import ancestors, lineage, trace
from ..language.globs import GlobNode, split_glob
from ..language.model import Origin, Rule, Rules
from . import guard_defaults as defaults

GuardVerdict = tuple[Literal["deny", "read_only"], Rule]


class GuardKind(enum.IntEnum):
    """The reason why a path is guarded, the strongest first."""

    DENY = enum.auto()
    SECRET = enum.auto()  # denied by default
    READ_ONLY = enum.auto()
    PROTECTED = enum.auto()  # read-only by default: the sandbox's own inputs
    STARTUP = enum.auto()  # read-only by default, because the host's Git, shell or editor acts on it


class _Pattern(NamedTuple):
    """One guarded pattern: its leading plain names, the globs after them, and the rule that it comes from."""

    kind: GuardKind
    rule: Rule
    names: tuple[str, ...]
    globs: tuple[str, ...] = ()
    files_only: bool = False


# The trie's nodes that a path has reached. Each has the length of the path's prefix that a leading `**`
# matched, in which folders can be renamed with no effect on the match.
Matches = Mapping[GlobNode[_Pattern], int]


class LinkTarget(NamedTuple):
    """A symlink's target, which is judged by the link's path and what that matches."""

    target: str
    link: str
    matches: Matches


class Scope(NamedTuple):
    """The guards that hold at one path, and the patterns that may yet match beneath it."""

    pending: Matches
    held: Mapping[GuardKind, Rule]
    verdict: GuardVerdict | None = None
    free: int = 0  # ancestors with paths no longer than this can be renamed with no effect on the verdict
    spared: bool = False
    lifted: bool = False  # a default matches here, but this very path is granted

    @property
    def denies_beneath(self) -> bool:
        return GuardKind.DENY in self.held or GuardKind.SECRET in self.held

    @property
    def is_default_secret(self) -> bool:
        """Whether a default hides it, and no written rule does."""
        return self.verdict is not None and self.verdict[0] == "deny" and GuardKind.DENY not in self.held

    @property
    def is_startup(self) -> bool:
        """Whether the host's Git, shell or editor would act on it."""
        return GuardKind.STARTUP in self.held

    @property
    def has_stronger_rule(self) -> bool:
        """Whether it is guarded whatever it holds: by a written rule, or as one of the sandbox's inputs."""
        return not self.held.keys() <= {GuardKind.SECRET, GuardKind.STARTUP}

    @property
    def is_only_startup(self) -> bool:
        return self.held.keys() == {GuardKind.STARTUP}


@attrs.frozen(cache_hash=True)
class Guards:
    """Compiled `deny` and `read_only` rules. Make one with `compile_guards`."""

    _guards: tuple[_Pattern, ...] = attrs.field(repr=False)
    _granted: frozenset[str]
    _writable: frozenset[str]
    _spared: frozenset[str]
    _trie: GlobNode[_Pattern] = attrs.field(init=False, eq=False, repr=False, factory=GlobNode)
    _above_granted: set[str] = attrs.field(init=False, eq=False, repr=False, factory=set)
    _above_spared: set[str] = attrs.field(init=False, eq=False, repr=False, factory=set)

    def __attrs_post_init__(self) -> None:
        for guard in self._guards:
            self._trie.add(guard.names, guard.globs, guard)
        self._above_granted.update(*map(ancestors, self._granted))
        self._above_spared.update(*map(ancestors, self._spared))

    def verdict(self, real_path: str) -> GuardVerdict | None:
        """Whether the path is denied or read-only, itself or through a folder above it, and by which rule."""
        return self.scope_at(real_path, os.path.isdir(real_path)).verdict

    def scope_at(self, path: str, is_folder: bool, via: LinkTarget | None = None) -> Scope:
        """The scope of a real path. With `via`, only what a link's matches mean for its target counts."""
        via = via or LinkTarget("/", "/", {self._trie: 0})
        scope = Scope({}, {})
        for step in reversed(lineage(path)):
            folder, name = os.path.split(step)
            matches = self.match(scope, folder, (name,)).get(name, {})
            alias = via if step == via.target else LinkTarget(step, step, matches)
            scope = self.enter(scope, step, alias.link, is_folder or step != path, alias.matches)
        return scope

    def match(
        self, scope: Scope, folder: str, names: Collection[str]
    ) -> dict[str, dict[GlobNode[_Pattern], int]]:
        """Map each of a folder's names that takes a pattern a step further to the nodes that it reaches."""
        found: dict[str, dict[GlobNode[_Pattern], int]] = {}
        for node, free in scope.pending.items():
            if node is self._trie.anywhere:
                free = len(folder)
            for name, reached in node.follow(names):
                found.setdefault(name, {})[reached] = free
        return found

    def enter(self, outer: Scope, path: str, named: str, is_folder: bool, matches: Matches) -> Scope:
        """Work out the scope of `path` from `outer`, the scope of its folder.

        `matches` are those of `named`, which is the path itself or a symlink to it.
        """
        if outer.spared:
            return outer
        pending = {node: free for node, free in outer.pending.items() if node.repeats}
        is_plain = not (matches or outer.held or outer.lifted or path in self._spared)
        if is_plain and len(pending) == len(outer.pending):
            return outer  # so that most folders share one
        held = dict(outer.held)
        free = outer.free if held else len(path)
        for node, node_free in matches.items():
            if node.leads_on:
                pending[node] = node_free
            if node.anywhere:
                pending.setdefault(node.anywhere, node_free)
            for guard in node.values:
                if self._applies(guard, named, is_folder):
                    held.setdefault(guard.kind, guard.rule)
                    free = min(free, node_free)

        if path in self._spared:
            library = None if path in self._writable else Rule(path, Origin("interpreter"))
            rule = held.get(GuardKind.READ_ONLY, library)
            return Scope({}, {}, ("read_only", rule) if rule else None, spared=True)
        lifted = None
        if path in self._granted and (lifted := held.pop(GuardKind.SECRET, None)) and outer.denies_beneath:
            held.setdefault(
                GuardKind.PROTECTED, lifted
            )  # a read grant must not open a secret folder to writes
        if path in self._writable:
            lifted = held.pop(GuardKind.PROTECTED, held.pop(GuardKind.STARTUP, lifted))
        verdict = self._judge(path, held) if held else None
        return Scope(pending, held, verdict, free, lifted=lifted is not None)

    def _applies(self, guard: _Pattern, path: str, is_folder: bool) -> bool:
        if guard.kind in (GuardKind.DENY, GuardKind.READ_ONLY):
            return True
        folder, _, name = path.rpartition("/")
        lifting = self._granted if guard.kind is GuardKind.SECRET else self._writable
        if guard.globs[-1:] == ("*",) and folder in lifting:  # a default for all of a folder's entries
            return False
        return not (guard.files_only and (is_folder or (guard.kind is GuardKind.SECRET and _is_public(name))))

    def _judge(self, path: str, held: Mapping[GuardKind, Rule]) -> GuardVerdict:
        kind = min(held)
        # A denied folder on the way to an exception cannot be hidden whole. Its other entries are.
        is_passage = path in self._above_spared or (kind is GuardKind.SECRET and path in self._above_granted)
        return "deny" if kind <= GuardKind.SECRET and not is_passage else "read_only", held[kind]


def _is_public(name: str) -> bool:
    words = re.split(r"[._-]", name.lower())
    return name in defaults.PUBLIC_NAMES or not defaults.PUBLIC_WORDS.isdisjoint(words)


def compile_guards(rules: Rules, *, protected: Iterable[str], spared: Iterable[str]) -> Guards:
    """Compile the written rules and the defaults.

    `protected` are further real paths that are read-only by default. `spared` are the interpreter's
    library folders, which are never denied, and are read-only unless granted for writing themselves.
    """
    read_link = functools.cache(pathnames.read_link)

    def spellings(path: str) -> list[tuple[str, ...]]:
        """The path's names as resolved, and as they stand at each symlink on the way."""
        found = [
            (*step.split("/"), *reversed(left))
            for step, left in trace(path, read_link)
            if not left or (read_link(step) is not None and ".." not in left)
        ]
        return [tuple(name for name in names if name not in ("", ".")) for names in dict.fromkeys(found)]

    def paths(written: Iterable[str]) -> frozenset[str]:
        return frozenset("/" + "/".join(names) for path in written for names in spellings(path))

    guards = []
    for kind, written in ((GuardKind.DENY, rules.deny), (GuardKind.READ_ONLY, rules.read_only)):
        for rule in written:
            prefix, globs = split_glob(rule.value)
            guards += [_Pattern(kind, rule, names, tuple(globs)) for names in spellings("/".join(prefix))]
    guards += _default_guards()
    ledger = defaults.ledger_folder()
    guards += [_Pattern(GuardKind.SECRET, Rule(ledger), names) for names in spellings(ledger)]
    guards += [
        _Pattern(GuardKind.PROTECTED, Rule(path), (*path.split("/")[1:],)) for path in sorted({*protected})
    ]
    writable = paths(rule.value for rule in rules.write)
    return Guards(tuple(guards), paths(rule.value for rule in rules.read) | writable, writable, paths(spared))


def _default_guards() -> list[_Pattern]:
    return [
        _Pattern(kind, Rule(f"/**/{glob}"), (), ("**", *glob.split("/")), files_only)
        for kind, table, files_only in (
            (GuardKind.SECRET, defaults.SECRETS, False),
            (GuardKind.SECRET, defaults.ENV_FILES, True),
            (GuardKind.STARTUP, defaults.RUN_BY_HOST, False),
            (GuardKind.STARTUP, defaults.FILES_RUN_BY_HOST, True),
        )
        for glob in table
    ]


def startup_match(path: str, *, files_only: bool) -> Matches:
    """Make matches that mark `path` as a start-up file, for one that only Git's configuration names."""
    node: GlobNode[_Pattern] = GlobNode()
    node.add(
        (), (), _Pattern(GuardKind.STARTUP, Rule(path, Origin("Git's configuration")), (), (), files_only)
    )
    return {node: sys.maxsize}


def leads_to_startup(matches: Matches) -> bool:
    """Whether a name with these matches is a start-up file, or the folder of one."""
    return any(guard.kind is GuardKind.STARTUP for node in matches for guard in node.all_values())


@functools.cache
def _defaults_alone() -> Guards:
    return compile_guards(Rules(), protected=(), spared=())


def is_default_secret(path: str | os.PathLike[str]) -> bool:
    """Whether the defaults deny this path, itself or through a folder that it names."""
    scope = _defaults_alone().scope_at(
        os.path.normpath("/" + os.fspath(path).lstrip("/")), os.path.isdir(path)
    )
    return scope.verdict is not None and scope.verdict[0] == "deny"
