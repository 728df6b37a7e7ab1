"""The glob language, and the one matcher of paths: a trie that is followed one path name at a time.

`GlobNode` matches many patterns at once, and `Glob` a single one.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

_CLASS = r"\[!?+\]?+[^\]/]*+\]"
_WILDCARD = re.compile(rf"[*?]|{_CLASS}")
_ESCAPES = frozenset({"[*]", "[?]", "[[]"})
_KEY_LENGTH = 3  # of the piece by which a glob like `*word*` is looked up


def check_glob(text: str) -> None:
    """Raise ValueError if `text` uses a form that would not mean here what it means elsewhere."""
    if not text or "\0" in text:
        raise ValueError("a pattern cannot be empty or hold a NUL character")
    if text.startswith("!"):
        raise ValueError("`!` negation is not supported; list only the paths to match")
    if any(found.startswith(("[^", "[[:")) for found in _WILDCARD.findall(text)):
        raise ValueError("write a set of characters as `[a-z0-9]`, and its opposite as `[!a-z0-9]`")
    plain = re.sub(_CLASS, "?", text)
    if "{" in plain or "}" in plain:
        raise ValueError("braces are not supported; write a pattern for each choice, or `[{]` for a brace")
    if "[" in plain:
        raise ValueError("`[` is never closed; write `[[]` for the character itself")
    if "\\" in plain:
        raise ValueError("`\\` is not supported; separate names with `/`, and write `[*]` for a star")
    if "!(" in plain or ("(" in plain and "|" in plain):
        raise ValueError("`(a|b)` groups are not supported; write a pattern for each choice")
    if any("**" in name and name != "**" for name in plain.split("/")):
        raise ValueError("`**` must stand alone between slashes, as in `**/*.pem`")
    if ".." in plain[len(re.split(r"[*?]", plain)[0]) :].split("/"):
        raise ValueError("`..` cannot follow a wildcard")


def split_glob(pattern: str) -> tuple[list[str], list[str]]:
    """The plain names that a pattern starts with, unescaped, and the globs of the names after them."""
    globs = [name for name in pattern.split("/") if name]
    while globs and globs[-1] == "**":  # a folder covers all beneath it anyway
        globs.pop()
    names = []
    for glob in globs:
        if (name := literal_name(glob)) is None:
            break
        names.append(name)
    return names, globs[len(names) :]


def literal_name(glob: str) -> str | None:
    """The one name that a glob spells out, unescaped. None if it has a wildcard."""
    if "[" not in glob:
        return None if "*" in glob or "?" in glob else glob
    if not _ESCAPES.issuperset(_WILDCARD.findall(glob)):
        return None
    return _WILDCARD.sub(lambda escape: escape[0][1], glob)


class _Wildcards:
    """A set of globs for one name, indexed by a literal piece so that few are tried, or ever compiled."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, int | None], dict[str, list[str]]] = {}
        self._middles: dict[str, list[str]] = {}
        self._compiled: dict[str, Callable[[str], object]] = {}

    def add(self, glob: str) -> None:
        pieces = _WILDCARD.split(glob)
        first, last, longest = pieces[0], pieces[-1], max(pieces, key=len)
        if len(longest) >= _KEY_LENGTH > max(len(first), len(last)):
            keys = (longest[at : at + _KEY_LENGTH] for at in range(len(longest) - _KEY_LENGTH + 1))
            rarest = min(keys, key=lambda key: len(self._middles.get(key, ())))
            self._middles.setdefault(rarest, []).append(glob)
        elif len(last) > len(first):
            self._file((-len(last), None), last, glob)
        else:
            self._file((0, len(first)), first, glob)
        if "[" in glob:  # web frameworks name folders `[id]`, and authors paste such paths
            self._file((0, None), glob, glob)

    def _file(self, span: tuple[int, int | None], piece: str, glob: str) -> None:
        self._ends.setdefault(span, {}).setdefault(piece, []).append(glob)

    def matching(self, names: Collection[str], or_spelt: bool) -> list[tuple[str, str]]:
        """Each name, with each glob that it matches."""
        likely = [
            (name, table[name[start:stop]])
            for (start, stop), table in self._ends.items()
            for name in names
            if name[start:stop] in table
        ]
        if middles := self._middles:
            likely += [
                (name, middles[key])
                for name in names
                for at in range(len(name) - _KEY_LENGTH + 1)
                if (key := name[at : at + _KEY_LENGTH]) in middles
            ]
        return [
            (name, glob)
            for name, globs in likely
            for glob in globs
            if (or_spelt and name == glob) or self._matches(name, glob)
        ]

    def _matches(self, name: str, glob: str) -> bool:
        if glob not in self._compiled:
            # `translate` makes each star an atomic group, so matching does not backtrack.
            self._compiled[glob] = re.compile(fnmatch.translate(glob)).match
        return bool(self._compiled[glob](name))


class GlobNode(Generic[T]):
    """A node of the trie: the values of the patterns that end here, and its children."""

    __slots__ = ("_globs", "_names", "_wildcards", "anywhere", "part", "repeats", "values")

    def __init__(self, part: str = "", *, repeats: bool = False) -> None:
        self.part = part  # the name or the glob that leads here
        self.values: tuple[T, ...] = ()
        self.repeats = repeats  # this node is a `**`, and stays in play at every depth
        self.anywhere: GlobNode[T] | None = None  # the `**` that follows this node
        self._names: dict[str, GlobNode[T]] = {}
        self._globs: dict[str, GlobNode[T]] = {}
        self._wildcards: _Wildcards | None = None

    def add(self, names: Iterable[str], globs: Iterable[str], value: T) -> None:
        """Add a pattern in the form that `split_glob` gives."""
        node = self
        for name in names:
            node = node._named(name)
        for glob in globs:
            node = node._globbed(glob)
        node.values += (value,)

    def _named(self, name: str) -> GlobNode[T]:
        return self._names.get(name) or self._names.setdefault(name, GlobNode(name))

    def _globbed(self, glob: str) -> GlobNode[T]:
        if glob == "**":
            if self.repeats:
                return self
            self.anywhere = self.anywhere or GlobNode(glob, repeats=True)
            return self.anywhere
        if (name := literal_name(glob)) is not None:
            return self._named(name)
        if glob not in self._globs:
            self._wildcards = self._wildcards or _Wildcards()
            self._wildcards.add(glob)
            self._globs[glob] = GlobNode(glob)
        return self._globs[glob]

    @property
    def leads_on(self) -> bool:
        return bool(self._names or self._globs)

    @property
    def has_wildcards(self) -> bool:
        return bool(self._globs)

    def all_values(self) -> Iterator[T]:
        """The values of the patterns that end here or pass through."""
        yield from self.values
        for node in (*self._names.values(), *self._globs.values(), *filter(None, [self.anywhere])):
            yield from node.all_values()

    def follow(self, names: Collection[str], *, or_spelt: bool = True) -> list[tuple[str, GlobNode[T]]]:
        """Each of `names` that matches the next part of a pattern, with the node that it reaches.

        It takes a whole folder at once, for speed. With `or_spelt`, the name `[id]` matches the glob `[id]`.
        """
        found = [(name, self._names[name]) for name in self._names.keys() & names]
        if self._wildcards:
            found += [(name, self._globs[glob]) for name, glob in self._wildcards.matching(names, or_spelt)]
        return found

    def walk(self, steps: Iterable[Collection[str]], *, or_spelt: bool = True) -> Iterator[set[GlobNode[T]]]:
        """Yield the nodes in play at the start of a path, and after each of its steps.

        A step holds one name. An empty step is matched by `**` alone.
        """
        nodes = {self, self.anywhere or self}
        yield nodes
        for step in steps:
            reached = {after for node in nodes for _, after in node.follow(step, or_spelt=or_spelt)}
            nodes = reached | {node for node in nodes if node.repeats}
            nodes |= {node.anywhere for node in reached if node.anywhere}
            yield nodes


class Glob:
    """A single pattern, as a glob for each name of a path. `**` stands for any number of names."""

    def __init__(self, parts: Iterable[str]) -> None:
        self._trie: GlobNode[bool] = GlobNode()
        self._trie.add((), parts, True)

    def matches(self, names: Iterable[str]) -> bool:
        """Whether it matches the whole path."""
        return list(self._prefix_matches(names))[-1]

    def covers(self, names: Iterable[str]) -> bool:
        """Whether it matches the path, or a folder above it."""
        return any(self._prefix_matches(names))

    def _prefix_matches(self, names: Iterable[str]) -> Iterator[bool]:
        for nodes in self._trie.walk(((name,) for name in names), or_spelt=False):
            yield any(node.values for node in nodes)
