"""Turns YAML text, or a mapping from code, into a bounded tree whose nodes know where they were written."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import attrs

from .model import Origin
from .problems import Mistake, Problems

MAX_BYTES = 1 << 20
MAX_NODES = 50_000
MAX_DEPTH = 16

_QUOTE_IT = 'put the value in quotes if it starts with one of * ! & @ % ` or holds ": "'


@attrs.frozen
class ScalarNode:
    """A single value of a document.

    It is kept as text, so that the key decides what it means: `1.10` in `env` is not the number 1.1.
    """

    text: str
    origin: Origin
    form: Literal["plain", "quoted", "number", "boolean", "none"]  # the last three come from code


@attrs.frozen
class ListNode:
    """A list in a document."""

    items: list[Node]
    origin: Origin


@attrs.frozen
class MappingNode:
    """A mapping in a document."""

    entries: list[tuple[ScalarNode, Node]]  # repeated keys too, which the reader reports
    origin: Origin


Node = ScalarNode | ListNode | MappingNode


@attrs.define
class _Budget:
    """The size of a document so far, counted as if every alias were written out, as reading will do."""

    nodes: int = 0
    characters: int = 0

    def spend(self, origin: Origin, depth: int, nodes: int = 1, characters: int = 0) -> None:
        self.nodes += nodes
        self.characters += characters
        if depth > MAX_DEPTH:
            raise Mistake(origin, f"nested more than {MAX_DEPTH} deep", "no key of a policy needs that")
        if self.nodes > MAX_NODES or self.characters > MAX_BYTES:
            message = f"more than {MAX_NODES:,} values or 1 MiB of text, counting each use of an alias"
            raise Mistake(origin, message, "grant folders rather than single files, and use fewer aliases")


def from_mapping(mapping: Mapping[str, object]) -> Node:
    budget = _Budget()

    def convert(value: object, path: str, depth: int) -> Node:
        origin = Origin(f"mapping at {path}" if path else "mapping")
        if isinstance(value, os.PathLike):
            value = os.fsdecode(value)
        budget.spend(origin, depth, characters=len(value) if isinstance(value, str) else 0)
        match value:
            case None:
                return ScalarNode("", origin, "none")
            case bool():
                return ScalarNode(str(value).lower(), origin, "boolean")
            case float() | int() if abs(value) < 1 << 65:
                return ScalarNode(
                    f"{value:f}" if isinstance(value, float) else f"{value:d}", origin, "number"
                )
            case str():
                return ScalarNode(value, origin, "quoted")
            case list() | tuple():
                return ListNode(
                    [convert(item, f"{path}[{i}]", depth + 1) for i, item in enumerate(value)], origin
                )
            case Mapping():
                entries = []
                for key, item in value.items():
                    inner = f"{path}.{key}"[:200].removeprefix(".")
                    entries.append((_as_key(convert(key, inner, depth + 1)), convert(item, inner, depth + 1)))
                return MappingNode(entries, origin)
        message = f"this {type(value).__name__} cannot stand in a policy"
        raise Mistake(origin, message, "use strings, paths, finite numbers, booleans, lists and dicts")

    return convert(mapping, "", 0)


def _as_key(node: Node) -> ScalarNode:
    if not isinstance(node, ScalarNode):
        raise Mistake(node.origin, "a list or mapping stands where a key belongs", "look for a stray bracket")
    return node


def from_bytes(data: bytes, file: str, problems: Problems) -> Node:
    """Parse the one document of a YAML file, in any of the encodings that YAML allows."""
    # Imported here, so that a policy from code or a cached preset does not wait for them.
    from json import detect_encoding

    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError
    from ruamel.yaml.reader import ReaderError

    if len(data) > MAX_BYTES:
        raise Mistake(Origin(file), "the file is larger than 1 MiB", "check that this is the policy")
    try:
        text = data.decode(detect_encoding(data))
    except UnicodeDecodeError as error:
        origin = _origin_after(file, error.object[: error.start].decode(error.encoding, "replace"))
        raise Mistake(origin, f"the file is not valid {error.encoding}", "save it as UTF-8") from None
    problems.remember(file, text)
    if hidden := re.search("[\x85\u2028\u2029]", text):
        # The parser would end a comment there, and obey what an editor shows as the comment's rest.
        raise Mistake(_origin_after(file, text[: hidden.start()]), "an invisible line break", "delete it")
    builder = _Builder(file, YAML(typ="safe", pure=True).parse(text))
    try:
        return builder.document()
    except MarkedYAMLError as error:
        raise _syntax_mistake(file, text, error) from None
    except ReaderError as error:
        raise Mistake(
            _origin_after(file, text[: error.position]), "a control character", "delete it"
        ) from None
    except (AssertionError, OverflowError, ValueError) as error:  # an unknown %YAML version, or "\U99999999"
        raise Mistake(builder.origin, f"not YAML 1.2: {error}", "look at what follows this place") from None


def _origin_after(file: str, text: str) -> Origin:
    return Origin(file, text.count("\n") + 1, len(text) - text.rfind("\n"))


def _syntax_mistake(file: str, text: str, error: Any) -> Mistake:
    mark = error.problem_mark
    if error.context_mark and (mark.index >= len(text) or "simple key" in error.context):
        mark = error.context_mark  # where the unfinished thing began, not where the parser gave up
    if "'\\t'" in error.problem:
        suggestion = "use spaces, not tabs"
    elif text.startswith("```", mark.index):
        suggestion = "remove the Markdown fence"
    elif "flow" in (error.context or ""):
        suggestion = "separate entries with commas, close every bracket, and quote values that hold : [ or {"
    else:
        suggestion = f"check the indentation and the space after each colon; {_QUOTE_IT}"
    message = ", ".join(filter(None, [error.context, error.problem]))
    return Mistake(Origin(file, mark.line + 1, mark.column + 1), f"not YAML: {message}", suggestion)


class _Builder:
    """A builder of nodes from the parser's events, so that the limits hold before anything is expanded."""

    def __init__(self, file: str, events: Iterator[Any]) -> None:
        self.origin = Origin(file, 1, 1)
        self._events = events
        self._budget = _Budget()
        self._anchors: dict[str, tuple[Node, int, int]] = {}

    def document(self) -> Node:
        next(self._events)
        start = next(self._events)
        if type(start).__name__ == "StreamEndEvent":
            return ScalarNode("", self.origin, "plain")
        if start.version not in (None, (1, 2)):
            raise Mistake(self.origin, "a policy is YAML 1.2", "remove the %YAML line")
        root = self._node(next(self._events), 0)
        next(self._events)
        if type(after := next(self._events)).__name__ != "StreamEndEvent":
            raise Mistake(self._locate(after), "a second document starts here", "remove the ---")
        return root

    def _locate(self, event: Any) -> Origin:
        self.origin = Origin(self.origin.file, event.start_mark.line + 1, event.start_mark.column + 1)
        return self.origin

    def _node(self, event: Any, depth: int) -> Node:
        origin, kind, budget = self._locate(event), type(event).__name__, self._budget
        if kind == "AliasEvent":
            if event.anchor not in self._anchors:
                raise Mistake(
                    origin, f"*{event.anchor} is read as an alias, of no finished anchor", _QUOTE_IT
                )
            node, nodes, characters = self._anchors[event.anchor]
            budget.spend(origin, depth, nodes, characters)
            return node
        if event.tag is not None:
            raise Mistake(origin, f"{event.tag} is read as a tag, and a policy has none", _QUOTE_IT)
        nodes, characters = budget.nodes, budget.characters
        budget.spend(origin, depth, characters=len(getattr(event, "value", "")))
        if kind == "ScalarEvent":
            node = _scalar(event, origin)
        else:
            children = []
            while not type(child := next(self._events)).__name__.endswith("EndEvent"):
                children.append(self._node(child, depth + 1))
            if kind == "SequenceStartEvent":
                node = ListNode(children, origin)
            else:
                node = MappingNode(list(map(_entry, children[::2], children[1::2])), origin)
        if event.anchor:
            self._anchors[event.anchor] = node, budget.nodes - nodes, budget.characters - characters
        return node


def _scalar(event: Any, origin: Origin) -> ScalarNode:
    if not event.style and event.value and event.start_mark.line != event.end_mark.line:
        # YAML would join two entries into one, such as "a.pem - b.pem", which then denies nothing.
        message = f"this value runs on to the next line, and would be read as {event.value[:80]!r}"
        raise Mistake(origin, message, "line up the dashes of a list, or add the missing comma or colon")
    return ScalarNode(event.value, origin, "quoted" if event.style else "plain")


def _entry(key: Node, value: Node) -> tuple[ScalarNode, Node]:
    if is_blank(value):  # the parser places a value that was left out at whatever comes next
        value = ScalarNode("", key.origin, "plain")
    return _as_key(key), value


def is_blank(node: Node) -> bool:
    """Whether nothing was written, as when every entry under a key is commented out."""
    return isinstance(node, ScalarNode) and node.form == "plain" and not node.text
