"""What the audit log and OpenTelemetry are told about a call: never a parameter, an argument or code."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import attrs

from .. import loops
from ..errors import SandboxError
from ..results import Result, Usage
from ..supervisor.run import Run

VERSION = 1
_PLAIN_NAME = re.compile(r"[\w.+-]{1,100}")

Record = dict[str, Any]
Kind = Literal["call", "command", "step", "shell", "process", "file", "port", "background"]


class Subject(NamedTuple):
    """What a record is about, as far as that is known before its request has been checked."""

    kind: Kind
    name: object  # of the tool or the program, as the caller gave it
    session: str | None = None
    labels: Mapping[str, str] = MappingProxyType({})


def program_of(command: object) -> object:
    return (
        command[0]
        if isinstance(command, Sequence) and not isinstance(command, str | bytes) and command
        else None
    )


def find_tracer() -> Any:
    """None unless the host has set a provider, which it cannot have done without importing the API."""
    trace = sys.modules.get("opentelemetry.trace")
    provider = trace.get_tracer_provider() if trace and hasattr(trace, "get_tracer_provider") else None
    if trace and provider and not isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return provider.get_tracer("cavetrio")
    return None


def _name_of(kind: str, subject: object) -> str | None:
    """The tool or the program, unless it could be a whole command line or other text in the wrong place."""
    if kind in ("command", "process") and isinstance(subject, str | bytes | os.PathLike):
        path = os.fsdecode(subject)
        subject = None if re.search(r"[\s=:]", path) else os.path.basename(path)
    return subject if isinstance(subject, str) and _PLAIN_NAME.fullmatch(subject) else None


def begin(subject: Subject, policy: str, isolation: str) -> Record:
    return {
        "version": VERSION,
        "time": datetime.now(UTC).isoformat(timespec="microseconds"),
        "kind": subject.kind,
        "name": _name_of(subject.kind, subject.name),
        "session": subject.session,
        **({"labels": dict(subject.labels)} if subject.session else {}),
        "policy": policy,
        "isolation": isolation,
        "ending": "ok",
        "exit_code": None,
        "usage": attrs.asdict(Usage()),
        "denials": [],
        "connections": [],
    }


def complete(record: Record, outcome: Result | BaseException, run: Run | None) -> None:
    result = outcome.result if isinstance(outcome, SandboxError) else outcome
    if isinstance(outcome, SandboxError):
        record["ending"] = outcome.code
    elif isinstance(outcome, (loops.cancellation_type(), KeyboardInterrupt)):
        record["ending"] = "cancelled"
    elif isinstance(outcome, BaseException):
        record["ending"] = "cave_sandbox_failed"
    elif run and run.stopped == "cancelled" and outcome.exit_code is None and outcome.value is None:
        record["ending"] = "cancelled"
    if run:
        transcript = run.transcript
        record["exit_code"] = result.exit_code if isinstance(result, Result) else None
        record["usage"] = attrs.asdict(transcript.usage)
        record["denials"] = [{"kind": each.kind, "target": each.target} for each in transcript.denials]
        record["connections"] = [
            {"host": transcript.mask_data(host), "port": port} for host, port in transcript.connections
        ]


@contextmanager
def span_for(tracer: Any, record: Record) -> Iterator[None]:
    """It is current meanwhile, so that the spans of host functions are its children."""
    if tracer is None:
        yield
        return
    title = " ".join(filter(None, ("cavetrio", record["kind"], record["name"])))
    # An exception's message may hold a parameter.
    with tracer.start_as_current_span(title, record_exception=False, set_status_on_exception=False) as span:
        try:
            yield
        finally:
            fields = record | record["usage"] | {key: len(record[key]) for key in ("denials", "connections")}
            fields |= {f"label.{name}": value for name, value in record.get("labels", {}).items()}
            skipped = ("version", "time", "usage", "labels")
            span.set_attributes(
                {
                    f"cavetrio.{key}": each
                    for key, each in fields.items()
                    if key not in skipped and each is not None
                }
            )
            if record["ending"] not in ("ok", "cancelled"):
                span.set_attribute("error.type", record["ending"])
                span.set_status(sys.modules["opentelemetry.trace"].StatusCode.ERROR, record["ending"])
