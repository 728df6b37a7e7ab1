"""Finds a policy and all that it extends, and merges them."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeAlias

import attrs

from . import document, values
from .document import Node
from .model import Origin, Rules
from .problems import ESCAPES_ROOT, MISSING, Mistake, Problems, closest
from .reader import Layer, Reader, Section
from .writer import Annotate, section_data

PRESETS = ("strict", "data", "coding")
MAX_FILES = 64

PolicySource: TypeAlias = "Policy | Mapping[str, Any] | str | os.PathLike[str] | None"
Folder: TypeAlias = "str | os.PathLike[str] | None"


@attrs.frozen
class Policy:
    """A policy with everything that it extends merged in. Two are equal when their rules are."""

    base: Rules
    commands: Rules
    sessions: Rules
    tools: Mapping[str, Rules] = attrs.field(hash=False)
    tool_origins: Mapping[str, Origin] = attrs.field(eq=False)
    files: tuple[str, ...] = attrs.field(eq=False)  # presets too; for a symlink, both its ends
    layers: tuple[Layer, ...] = attrs.field(default=(), eq=False, repr=False)  # what it was merged from

    @staticmethod
    def load(source: PolicySource = None, *, root: Folder = None) -> Policy:
        """Reads a preset by name, a file or a mapping. Raises `PolicyError`, with every mistake found."""
        return load_policy(source, root=root)

    def for_tool(self, name: str) -> Rules:
        return self.tools.get(name, self.base)

    def sections(self) -> dict[str, Rules]:
        """Each set of rules by its section's key, which is "" for the top level."""
        named = {f"tools.{name}": rules for name, rules in self.tools.items()}
        return {"": self.base, "commands": self.commands, "sessions": self.sessions, **named}

    def ignoring_empty_lists(self) -> Policy:
        """The policy as if each `[]` and `{}` kept what it inherits. It is never narrower, nor enforced."""

        def kept(section: Section) -> Section:
            return attrs.evolve(section, emptied=set())

        layers = [
            Layer(
                layer.extends,
                kept(layer.base),
                kept(layer.commands),
                kept(layer.sessions),
                {name: kept(section) for name, section in layer.tools.items()},
            )
            for layer in self.layers
        ]
        return _merge(layers, self.files) if layers else self

    def with_preset_toolchains_of(self, limit: Policy, reason: Origin) -> Policy:
        """The policy with a preset's `toolchains: auto` cut down to what `limit` allows.

        Nobody wrote that `auto`, so it gives way to a ceiling or a lock rather than being refused by one.
        """
        limits = limit.sections()

        def cut(section: str, rules: Rules) -> Rules:
            allowed = limits.get(section, limit.base).toolchains
            if rules.toolchains != "auto" or allowed == "auto":
                return rules
            if rules.origins["toolchains"].file not in map(_preset_label, PRESETS):
                return rules
            return attrs.evolve(rules, toolchains=allowed, origins={**rules.origins, "toolchains": reason})

        names = {*self.tools}
        if self.base.toolchains == "auto":  # the limit may treat one tool apart
            names |= {name for name in limit.tools if limit.tools[name].toolchains != limit.base.toolchains}
        return attrs.evolve(
            self,
            base=cut("", self.base),
            commands=cut("commands", self.commands),
            sessions=cut("sessions", self.sessions),
            tools=MappingProxyType(
                {name: cut(f"tools.{name}", self.for_tool(name)) for name in sorted(names)}
            ),
        )

    def to_mapping(self, annotate: Annotate = lambda value, origin: value) -> dict[str, Any]:
        """Plain data that loads to an equal policy. `annotate` can pair each value with its origin."""
        data = section_data(self.base, None, annotate)
        data["commands"] = section_data(self.commands, self.base, annotate)
        data["sessions"] = section_data(self.sessions, self.base, annotate)
        data["tools"] = {name: section_data(rules, self.base, annotate) for name, rules in self.tools.items()}
        return {key: value for key, value in data.items() if value != {}}


def load_policy(source: PolicySource = None, *, root: Folder = None) -> Policy:
    """Reads a policy, and changes nothing on disk. `root` is a folder that `extends` may reach into."""
    if isinstance(source, Policy):
        return source
    problems = Problems()
    policy = read_policy(source, problems, root=root)
    problems.raise_any()
    return policy


def read_policy(source: PolicySource, problems: Problems, *, root: Folder = None) -> Policy:
    """Read as much of the policy as can be read. It must not be enforced unless `problems` stays empty."""
    loader = _Loader(problems, os.path.realpath(root or os.curdir))
    loader.add_preset("strict")
    with problems.noting():
        if isinstance(source, Mapping):
            loader.add_document(document.from_mapping(source), os.getcwd(), None)
        elif isinstance(source, str) and source in PRESETS:
            loader.add_preset(source)
        elif isinstance(source, str | os.PathLike):
            written = os.fspath(source)
            loader.add_file(os.path.expanduser(written), Origin(written[:200] or "policy"), None)
        elif source is not None:
            message = f"a policy cannot be a {type(source).__name__}"
            raise Mistake(Origin("policy"), message, "pass a path, a preset's name, a mapping or a Policy")
    policy = _merge(loader.layers, tuple(loader.files))
    for rules in policy.sections().values():
        for credential in rules.credentials:
            if origin := rules.origins.get(f"env.{credential.name}"):
                problems.add(origin, f"{credential.name} is also a credential", "remove it from `env`")
    return policy


def _merge(layers: list[Layer], files: tuple[str, ...]) -> Policy:
    strict, *written = layers

    def applied(sections: Iterable[Section], rules: Rules) -> Rules:
        return reduce(lambda merged, section: section.apply(merged), sections, rules)

    top_levels = [layer.base for layer in layers]
    base = applied(top_levels, Rules())
    # A section outranks the top level, but strict's is only a default: it must not undo a list of programs.
    default = attrs.evolve(strict.commands, replacing=set())
    commands = applied([default, *top_levels, *(layer.commands for layer in written)], Rules())
    sessions = applied((layer.sessions for layer in layers), base)
    tools: dict[str, Rules] = {}
    origins = {}
    for layer in layers:
        for name, section in layer.tools.items():
            tools[name] = section.apply(tools.get(name, base))
            origins[name] = section.origin
    by_name = MappingProxyType(dict(sorted(tools.items())))
    return Policy(base, commands, sessions, by_name, origins, files, tuple(layers))


_preset_documents: dict[str, tuple[str, Node]] = {}


def _preset_label(name: str) -> str:
    return f"preset {name}"


def _preset(name: str) -> tuple[str, Node]:
    """The preset's file and document. Its paths are resolved later, as they start at the current folder."""
    if name not in _preset_documents:
        package = Path(__file__).resolve().parents[2]
        in_wheel = package / "policies"
        file = (in_wheel if in_wheel.is_dir() else package.parent / "policies") / f"{name}.yaml"
        node = document.from_bytes(file.read_bytes(), _preset_label(name), Problems())
        _preset_documents[name] = str(file), node
    return _preset_documents[name]


@attrs.define
class _Loader:
    """The layers of a policy that is being loaded, in the order in which they apply.

    A file that is reached twice counts the first time.
    """

    problems: Problems
    root: str
    layers: list[Layer] = attrs.Factory(list)
    files: dict[str, None] = attrs.Factory(dict)
    _ancestry: dict[str, set[str]] = attrs.Factory(dict)  # of each finished file: itself, and all it extends
    _unfinished: list[str] = attrs.Factory(list)

    def add_preset(self, name: str) -> str:
        file, node = _preset(name)
        if file not in self._ancestry:
            self.files[file] = None
            self._ancestry[file] = {file} | self.add_document(node, os.getcwd(), None)
        return file

    def add_file(self, path: str, named_at: Origin, bounds: list[str] | None) -> str:
        """Add a file and all that it extends. Returns its path.

        `bounds` are the folders that the file may lie in; None if the host itself named it.
        """
        if "\n" in path or "\0" in path:
            raise Mistake(
                Origin("policy"), "this is not a path", "save YAML in a file, or pass a dict", MISSING
            )
        folder = os.path.realpath(os.path.dirname(path))
        path = os.path.join(folder, os.path.basename(path))
        real = os.path.realpath(path)
        if bounds is None:
            bounds = [self.root, folder, _project(folder)]
        elif not any(Path(real).is_relative_to(bound) for bound in bounds):
            message = f"{real} lies outside the root, the policy's folder and its repository"
            raise Mistake(
                named_at, message, "copy it into the project, or pass a root= above it", ESCAPES_ROOT
            )
        if real in self._unfinished:
            cycle = " -> ".join(map(_label, [*self._unfinished[self._unfinished.index(real) :], real]))
            raise Mistake(named_at, f"`extends` goes in a circle: {cycle}", "remove one of these links")
        if path not in self._ancestry:
            if len(self._ancestry) >= MAX_FILES:
                raise Mistake(named_at, f"`extends` reaches more than {MAX_FILES} files", "join some of them")
            data = _read(path, named_at)
            self.files |= {path: None, real: None}
            self._ancestry[path] = {path}
            node = document.from_bytes(data, _label(path), self.problems)
            if document.is_blank(node):
                # Most likely a write that failed, and the denials that it held would be lost.
                raise Mistake(
                    node.origin, "the file holds no settings", "write `extends: strict` to grant nothing"
                )
            self._unfinished.append(real)
            self._ancestry[path] |= self.add_document(node, folder, bounds)
            self._unfinished.pop()
        return path

    def add_document(self, node: Node, folder: str, bounds: list[str] | None) -> set[str]:
        """Add a document after all that it extends. Returns the files that it extends, directly or not."""
        layer = Reader(self.problems, folder).layer(node)
        extended: set[str] = set()
        for parent in layer.extends:
            with self.problems.noting():
                name = values.text(parent, "a preset or a path")
                if name in PRESETS:
                    file = self.add_preset(name)
                else:
                    file = self.add_file(values.path(parent, folder), parent.origin, bounds)
                if file in extended:
                    message = f"{name} is part of an earlier entry, so it cannot override that"
                    raise Mistake(parent.origin, message, "remove it, or list it first")
                extended |= self._ancestry[file]
        self.layers.append(layer)
        return extended


def _project(folder: str) -> str:
    """The repository that holds the folder or, failing that, the Python project."""
    above = [Path(folder), *Path(folder).parents]
    marked = (str(up) for mark in (".git", "pyproject.toml") for up in above if os.path.exists(up / mark))
    return next(marked, folder)


def _label(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def _read(path: str, named_at: Origin) -> bytes:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # a pipe would block, and has no folder for its paths
            raise Mistake(named_at, f"{path} is not a regular file", "name the policy's YAML file", MISSING)
        with open(path, "rb") as file:
            return file.read(document.MAX_BYTES + 1)
    except OSError as error:
        preset = closest(Path(path).stem, PRESETS)
        suggestion = (
            f"did you mean the preset `{preset}`?" if preset else f"name a file, or {', '.join(PRESETS)}"
        )
        raise Mistake(named_at, f"cannot read {path[:300]}: {error.strerror}", suggestion, MISSING) from None
