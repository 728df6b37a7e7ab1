"""What the caller gets back. All of it is plain data, and pickles."""

from __future__ import annotations

from typing import Any, Literal

import attrs


@attrs.frozen
class Tool:
    """A tool's description: its schemas, its effect and its own timeout."""

    name: str
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None
    effect: Literal["read", "write", "external"]
    timeout: float | None


@attrs.frozen
class Usage:
    """The time and memory that a call's whole process tree used."""

    wall_seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_memory_bytes: int = 0


@attrs.frozen
class Denial:
    """Something that the policy refused. `hint` is the YAML that would allow it, or says why none can."""

    kind: str  # "read", "write", "network", "credential", "exec" or "syscall"
    target: str
    hint: str


@attrs.frozen
class Result:
    """The outcome of a tool call, a command or a session step."""

    value: Any = None
    stdout: bytes = b""
    stderr: bytes = b""
    exit_code: int | None = None  # of a command; -N if signal N ended it
    files: dict[str, bytes] = attrs.field(factory=dict, repr=lambda files: repr(list(files)))
    truncated: tuple[str, ...] = ()  # "stdout", "stderr", "value", and files that were left out
    usage: Usage = Usage()
    denials: tuple[Denial, ...] = ()
    text: str | None = None  # of a step: the repr of its last expression
    displays: tuple[dict[str, Any], ...] = ()  # of a step: MIME bundles
    # Where a secret was masked: the names of fields, "error", "progress", "network", and files.
    masked: tuple[str, ...] = ()

    @property
    def signal(self) -> int | None:
        """The signal that ended a command."""
        return -self.exit_code if self.exit_code and self.exit_code < 0 else None


@attrs.frozen
class Progress:
    """A report that a tool made with `cavetrio.progress`."""

    done: float | None = None
    total: float | None = None
    message: str | None = None


@attrs.frozen
class Event:
    """One item of a streamed call.

    `data` is bytes for "stdout" and "stderr", and otherwise a Progress, a Denial or the Result.
    """

    kind: Literal["stdout", "stderr", "progress", "denial", "result"]
    data: Any


@attrs.frozen
class FileInfo:
    """What a session's `files.stat` and `files.list` say of a file."""

    name: str
    kind: str  # "file", "directory", "symlink" or "other"
    size: int
    mode: int  # the permission bits
    modified: float  # seconds since the epoch
