"""What the audit log and OpenTelemetry are told about a call: never a parameter, an argument or code."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import attrs
import trio

from ..errors import SandboxError
from ..results import Result, Usage

if TYPE_CHECKING:
    from ..supervisor.job import Job
    from ..supervisor.transcript import Transcript
    from .log import Record

VERSION = 1
_KINDS = {"call": "call", "run": "command", "step": "step"}
_PLAIN_NAME = re.compile(r"[\w.+-]{1,100}")


def is_recorded(kind: str) -> bool:
    return kind in _KINDS


def find_tracer() -> Any:
    """None unless the host has set a provider, which it cannot have done without importing the API."""
    trace = sys.modules.get("opentelemetry.trace")
    provider = trace.get_tracer_provider() if trace and hasattr(trace, "get_tracer_provider") else None
    if trace and provider and not isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return provider.get_tracer("cavetrio")
    return None


def name_of(kind: str, subject: object) -> str | None:
    """The tool or the program, unless it could be a whole command line or other text in the wrong place."""
    if kind == "run" and isinstance(subject, str | bytes | os.PathLike):
        path = os.fsdecode(subject)
        subject = None if re.search(r"[\s=:]", path) else os.path.basename(path)
    return subject if isinstance(subject, str) and _PLAIN_NAME.fullmatch(subject) else None


def begin(kind: str, name: str | None, session: str | None, policy: str, isolation: str) -> Record:
    return {
        "version": VERSION,
        "time": datetime.now(UTC).isoformat(timespec="microseconds"),
        "kind": _KINDS[kind],
        "name": name,
        "session": session,
        "policy": policy,
        "isolation": isolation,
        "ending": "ok",
        "exit_code": None,
        "usage": attrs.asdict(Usage()),
        "denials": [],
        "connections": [],
    }


def complete(
    record: Record, outcome: Result | BaseException, job: Job | None, transcript: Transcript | None
) -> None:
    result = outcome.result if isinstance(outcome, SandboxError) else outcome
    if isinstance(outcome, SandboxError):
        record["ending"] = outcome.code
    elif isinstance(outcome, trio.Cancelled | KeyboardInterrupt):
        record["ending"] = "cancelled"
    elif isinstance(outcome, BaseException):
        record["ending"] = "cave_sandbox_failed"
    elif job and job.stopped == "cancelled" and outcome.exit_code is None and outcome.value is None:
        record["ending"] = "cancelled"
    if job and transcript:
        usage = result.usage if isinstance(result, Result) else job.usage
        record["exit_code"] = result.exit_code if isinstance(result, Result) else None
        record["usage"] = attrs.asdict(usage or Usage())
        record["denials"] = [{"kind": each.kind, "target": each.target} for each in transcript.denials]
        record["connections"] = [
            {"host": transcript.mask_data(host), "port": port} for host, port in job.connections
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
            skipped = ("version", "time", "usage")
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
