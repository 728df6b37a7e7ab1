"""Reads one policy document into a layer: the changes that it makes to the rules beneath it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs

from . import entries, values
from .document import ListNode, MappingNode, Node, ScalarNode, is_blank
from .keys import DOCUMENT_KEYS, KEYS, RESTRICTIONS, SECTION_KEYS, TOP_LEVEL_ONLY
from .model import Credential, Origin, Rule, Rules
from .problems import Mistake

_ALSO_SCALARS = ("subprocesses", "toolchains", "side_effects")


@attrs.define
class Section:
    """One section of a document, as a change to each field of `Rules` that it sets."""

    origin: Origin
    is_top_level: bool = False
    changes: list[tuple[str, Callable[[Any], Any]]] = attrs.Factory(list)
    origins: dict[str, Origin] = attrs.Factory(dict)
    # By dotted key:
    written: dict[str, Node] = attrs.Factory(dict)
    emptied: set[str] = attrs.Factory(set)  # written as `[]` or `{}`, which allows nothing
    replacing: set[str] = attrs.Factory(set)  # written as `only`, true, false or auto

    def apply(self, rules: Rules) -> Rules:
        changed: dict[str, Any] = {"origins": {**rules.origins, **self.origins}}
        changed |= {KEYS[key].field: () for key in self.emptied}
        for field, change in self.changes:
            changed[field] = change(changed.get(field, getattr(rules, field)))
        if cut_off := self.emptied | self.replacing:
            changed["replaced"] = rules.replaced | {key for key in cut_off if getattr(rules, KEYS[key].field)}
            if not self.is_top_level:
                changed["overridden"] = rules.overridden | cut_off
        return attrs.evolve(rules, **changed)


@attrs.frozen
class Layer:
    """One document of a policy: what it extends, and its sections."""

    extends: list[Node]
    base: Section
    commands: Section
    sessions: Section
    tools: dict[str, Section]


@attrs.frozen
class Reader(entries.CollectionReader):
    """A reader of one document, whose paths start at `folder`.

    It notes each mistake and goes on, so that one run finds them all.
    """

    folder: str

    def layer(self, root: Node) -> Layer:
        top = self.table(root, DOCUMENT_KEYS)
        nothing = MappingNode([], root.origin)
        extends = top.pop("extends", ListNode([], root.origin))
        commands, sessions, tools = (top.pop(key, nothing) for key in ("commands", "sessions", "tools"))
        return Layer(
            extends.items if isinstance(extends, ListNode) else [extends],
            self._section(top, root.origin, top_level=True),
            self._section(self.table(commands, SECTION_KEYS), commands.origin),
            self._section(self.table(sessions, SECTION_KEYS), sessions.origin),
            {
                key.text: self._section(self.table(node, SECTION_KEYS), key.origin)
                for key, node in self.pairs(tools, "write each tool's name, and its settings under it")
            },
        )

    def _section(self, table: dict[str, Node], origin: Origin, top_level: bool = False) -> Section:
        section = Section(origin, top_level)
        for name, node in table.items():
            with self.problems.noting():
                settings = {name: node}
                if name == "network" and not entries.has_destinations(node):
                    section.changes.append(("network", lambda _: ()))
                    section.origins["network"] = node.origin
                    section.replacing.add("network.allow")
                    continue
                if name not in KEYS:
                    known = [key.partition(".")[2] for key in KEYS if key.startswith(f"{name}.")]
                    settings = {f"{name}.{key}": value for key, value in self.table(node, known).items()}
                if _is_empty(node):
                    within = (key for key in KEYS if key.startswith(f"{name}."))
                    section.emptied.update(
                        key for key in within if _grants(key) and (top_level or key not in TOP_LEVEL_ONLY)
                    )
                for key, value in settings.items():
                    with self.problems.noting():
                        if key in TOP_LEVEL_ONLY and not top_level:
                            message = f"`{key}` holds for the whole sandbox"
                            raise Mistake(value.origin, message, "move it to the top level")
                        section.changes.append((KEYS[key].field, self._change(key, value, section)))
                        section.written[key] = value
                        if _is_empty(value) and _grants(key):
                            section.emptied.add(key)
                        elif _only(value) or (key in _ALSO_SCALARS and _is_scalar(value)):
                            section.replacing.add(key)
        return section

    def _change(self, key: str, node: Node, section: Section) -> Callable[[Any], Any]:
        kind = KEYS[key].kind
        if KEYS[key].is_list:
            return self._list_change(key, node)
        if kind == "variables":
            return self._variables(node, section)
        if kind == "credentials":
            return self._credentials(node)
        if kind == "toolchain" and is_blank(node):
            return lambda old: old
        section.origins[key] = node.origin
        if kind in ("program", "toolchain") and not isinstance(node, ScalarNode):
            change = self._list_change(key, node)
            return lambda old: change(old if isinstance(old, tuple) else ())
        if kind == "program" and values.as_boolean(node) is None:
            raise values.expected("true, false or a list of programs", node, "write true, false or [git, sh]")
        value = _SCALARS[kind](node)
        if key.startswith("limits."):
            return partial(attrs.evolve, **{key.removeprefix("limits."): value})
        return lambda _: value

    def _list_change(self, key: str, node: Node) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
        read = partial(self._entry, KEYS[key].kind)
        if key == "network.allow":
            entries.refuse_everything(node)
        if (kept := _only(node)) is None:
            added = self.items(node, read)
            return lambda old: tuple(dict.fromkeys(old + added)) if old else added
        if key.endswith(".deny"):
            raise Mistake(node.origin, "a deny is never taken back", "write a plain list, which adds to it")
        only = self.items(kept, read)
        return lambda _: only

    def _entry(self, kind: str, node: Node) -> object:
        match kind:
            case "destination":
                return entries.destination(self, node)
            case "syscall":
                return entries.syscall(self, node)
            case "guard":
                path = values.pattern(node, self.folder)
            case "glob":
                path = values.pattern(node, self.folder, anywhere=False)
            case "module":
                return Rule(values.module(node), node.origin)
            case "toolchain":
                return Rule(values.toolchain(node), node.origin)
            case "program":
                path = values.program(node, self.folder)
            case _:
                path = values.path(node, self.folder)
        written = values.text(node, "a path")
        is_unanchored = written.startswith(("/", "**/") if kind == "guard" else "/") or "/" not in path
        return Rule(
            path, node.origin, "" if is_unanchored else "home" if written.startswith("~") else "folder"
        )

    def _variables(self, node: Node, section: Section) -> Callable[[Any], Any]:
        written = {}
        # With text after it, `only` is a variable like any other.
        kept = inner if isinstance(inner := _only(node), MappingNode) else None
        for key, value in self.pairs(kept or node, "write NAME: value under it"):
            with self.problems.noting():
                name = values.variable_name(key)
                written[name] = values.variable_value(value)
                section.origins[f"env.{name}"] = key.origin
        return lambda old: tuple(sorted((dict(() if kept else old) | written).items()))

    def _credentials(self, node: Node) -> Callable[[Any], Any]:
        written = {}
        for key, value in self.pairs(node, "write NAME: {host: api.example.com} under it"):
            with self.problems.noting():
                written[key.text] = entries.credential_fields(self, key, value)

        def change(old: tuple[Credential, ...]) -> tuple[Credential, ...]:
            merged = {credential.name: credential for credential in old}
            for name, fields in written.items():
                inherited = merged.pop(name, None)
                if fields is None:
                    continue
                if inherited is None or inherited.expose != fields["expose"]:
                    inherited = Credential(name)
                merged[name] = attrs.evolve(inherited, **fields)
            return tuple(merged[name] for name in sorted(merged))

        return change


def _grants(key: str) -> bool:
    return KEYS[key].is_collection and key not in RESTRICTIONS


def _is_empty(node: Node) -> bool:
    """Whether it is a written `[]` or `{}`, unlike a key with nothing under it."""
    return not isinstance(node, ScalarNode) and not (
        node.items if isinstance(node, ListNode) else node.entries
    )


def _is_scalar(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not is_blank(node)


def _only(node: Node) -> Node | None:
    """The value in `{only: ...}`."""
    is_only = isinstance(node, MappingNode) and [name.text for name, _ in node.entries] == ["only"]
    return node.entries[0][1] if is_only and isinstance(node, MappingNode) else None


_SCALARS: dict[str, Callable[[Node], object]] = {
    "boolean": values.boolean,
    "program": values.boolean,
    "toolchain": values.every_toolchain,
    "duration": values.duration,
    "size": values.size,
    "count": values.count,
    "isolation": partial(values.choice, options=values.ISOLATION_LEVELS),
}
