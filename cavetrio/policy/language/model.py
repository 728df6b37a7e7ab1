"""What a policy says once it is read and merged: frozen data, with the place each rule came from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import attrs


@attrs.frozen
class Origin:
    """The place where a rule was written.

    Line and column count from 1; both are 0 for a mapping or a default.
    """

    file: str = "default"
    line: int = 0
    column: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}" if self.line else self.file


# The origins of `toolchains` where a preset's `auto` has given way.
BY_THE_CEILING = Origin("the ceiling")
BY_AN_OLD_LOCK = Origin("a lock of version 1")


@attrs.frozen
class Rule:
    """A path, glob, module or program. Paths are absolute and normalised, with symlinks unresolved.

    A glob's folder is escaped as `glob.escape` does. A `deny` or `read_only` glob that was written with
    a leading `**/` matches anywhere, and is held as `/**/...`.
    """

    value: str
    origin: Origin = attrs.field(default=Origin(), eq=False)
    # What a path was written relative to, so that a lock can be the same in every checkout.
    anchor: Literal["", "folder", "home"] = attrs.field(default="", eq=False)


@attrs.frozen
class Destination:
    """One entry of `network.allow`. `host` is canonical: a name, `*.` and a name, or an address."""

    host: str
    port: int = 443
    private: bool = False
    methods: tuple[str, ...] | None = None  # None puts no limit; empty allows nothing
    paths: tuple[str, ...] | None = None
    origin: Origin = attrs.field(default=Origin(), eq=False)


@attrs.frozen
class Credential:
    """A secret that the proxy writes into `header` for `host`, or, with `expose`, that the tool holds."""

    name: str
    host: str | None = None
    header: str = "Authorization"
    format: str = "{}"
    expose: bool = False
    origin: Origin = attrs.field(default=Origin(), eq=False)


@attrs.frozen
class Condition:
    """A test of one argument of a system call: `argument[index] & mask`, compared with `value`.

    Only `==` takes a mask.
    """

    index: int
    operator: Literal["==", "!=", "<", "<=", ">", ">="]
    value: int
    mask: int | None = None


@attrs.frozen
class SyscallRule:
    """A system call or `@group`. It applies when all its conditions hold."""

    name: str
    conditions: tuple[Condition, ...] = ()
    origin: Origin = attrs.field(default=Origin(), eq=False)


@attrs.frozen
class Limits:
    """The resource limits of a call's whole process tree, in seconds, bytes and counts."""

    timeout: float = 30.0
    cpu: float = 120.0
    memory: int = 1 << 30
    processes: int = 64
    threads: int = 1024
    disk: int = 256 << 20
    output: int = 1 << 20
    message: int = 16 << 20


@attrs.frozen
class Rules:
    """The merged settings for one kind of call. Equal rules share a template, so origins do not compare."""

    include: tuple[Rule, ...] = ()
    roots: tuple[Rule, ...] = ()
    preload: tuple[Rule, ...] = ()
    read: tuple[Rule, ...] = ()
    write: tuple[Rule, ...] = ()
    workspaces: tuple[Rule, ...] = ()
    read_only: tuple[Rule, ...] = ()
    deny: tuple[Rule, ...] = ()
    network: tuple[Destination, ...] = ()
    credentials: tuple[Credential, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    subprocesses: bool | tuple[Rule, ...] = False  # a program is a bare name or an absolute path
    toolchains: Literal["auto"] | tuple[Rule, ...] = ()
    side_effects: bool = True
    allow_syscalls: tuple[SyscallRule, ...] = ()
    deny_syscalls: tuple[SyscallRule, ...] = ()
    limits: Limits = Limits()
    isolation: Literal["auto", "namespaces", "landlock"] = "auto"
    # Of the scalars, by dotted key: "subprocesses", "limits.timeout", "env.LOG_LEVEL".
    origins: Mapping[str, Origin] = attrs.field(factory=dict, eq=False)
    # By dotted key: the lists that dropped what they inherited, and the keys where a section shuts out the
    # top level. They tell how and where a further rule must be written.
    replaced: frozenset[str] = attrs.field(default=frozenset(), eq=False)
    overridden: frozenset[str] = attrs.field(default=frozenset(), eq=False)
