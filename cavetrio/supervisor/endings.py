"""Turns the way that a job ended into a Result, or into an error with its code and hint."""

from __future__ import annotations

import errno
import os
import signal
from typing import TYPE_CHECKING, Any

from ..errors import CallRefused, LimitExceeded, SandboxError, ToolFailed, WorkerFailed
from ..wire import layout
from . import denials
from .result import Result, Usage

if TYPE_CHECKING:
    from .exchange import Exchange
    from .job import Job
    from .transcript import Transcript

_RESERVED = "cave_"
_LIMITS = {  # by the cell's name for each: its code, and what the call did
    "cpu": ("cave_sandbox_cpu_limit", "used more than {:g}s of CPU time"),
    "memory": ("cave_sandbox_memory_limit", "used more than {:,} bytes of memory"),
    "processes": ("cave_sandbox_process_limit", "had more than {:,} processes"),
    "threads": ("cave_sandbox_process_limit", "had more than {:,} threads"),
    "disk": ("cave_sandbox_disk_limit", "filled its {:,} bytes of disk"),
}
_REFUSALS = {  # by the worker's name for each
    "parameters": ("cave_sandbox_request_invalid", "The tool's input_schema says what it takes."),
    "files": ("cave_sandbox_request_invalid", "Use another name, or raise limits.disk if there was no room."),
    "unknown": ("cave_sandbox_unknown_tool", "Make the entry define the same tools on every import."),
    "cwd": ("cave_sandbox_request_invalid", "Name a folder that exists, relative to the workspace."),
    "missing": (
        "cave_sandbox_program_not_found",
        "Check the name. A program outside PATH needs a read grant.",
    ),
    "unstartable": ("cave_sandbox_program_not_startable", "A script needs a #! line and the executable bit."),
}


class BadReply(ValueError):
    """A frame that is JSON, but not what the protocol allows."""


def field(frame: Any, name: str, kind: Any) -> Any:
    if not isinstance(frame, dict) or name not in frame or not isinstance(frame[name], kind):
        raise BadReply(f"a frame lacks a valid {name!r}")
    return frame[name]


def conclude(
    job: Job, exchange: Exchange | None, transcript: Transcript, usage: Usage, files: dict[str, bytes]
) -> Result:
    """`exchange` is None for a job that was stopped before it had a worker."""
    stdout, stderr = transcript.read("stdout"), transcript.read("stderr")
    parts: dict[str, Any] = {}
    try:
        error = _judge(job, exchange, parts)
    except BadReply as fault:
        error, parts = invalid_output(str(fault)), {}
    paths = parts.pop("paths", [])
    if error or parts.get("exit_code"):
        start = os.path.join(job.workspace or layout.WORKSPACE, job.request.get("cwd") or "")
        paths += denials.paths_in_messages(stderr, start)
        for denial in denials.from_paths(job.lane.plan, job.workspace, paths):
            transcript.deny(*denial)
    truncated, refused = (*transcript.truncated, *parts.pop("truncated", ())), tuple(transcript.denials)
    result = Result(
        stdout=stdout, stderr=stderr, files=files, truncated=truncated, usage=usage, denials=refused, **parts
    )
    if error is None:
        return result
    error.result = result
    if refused and not isinstance(error, LimitExceeded):
        lines = (
            f"The policy refused {each.kind} {each.target!r}. To allow it: {each.hint}"
            for each in refused[-5:]
        )
        error.hint = "\n".join(lines)
    raise error


def _judge(job: Job, exchange: Exchange | None, parts: dict[str, Any]) -> SandboxError | None:
    """The supervisor's and the cell's own findings come before anything that the worker says."""
    if exchange and exchange.limit in _LIMITS:
        code, deed = _LIMITS[exchange.limit]
        amount = getattr(job.lane.plan.rules.limits, exchange.limit)
        hint = f"Do less in one call, or raise limits.{exchange.limit} in the policy."
        return LimitExceeded(code, f"{job.name} {deed.format(amount)}", hint)
    if exchange and exchange.fault:
        return exchange.fault
    if exchange and exchange.reply:
        return _read_reply(job, exchange.reply, parts)
    if job.stopped or exchange is None:
        return None if job.stopped == "cancelled" else closed(WorkerFailed if exchange else CallRefused)
    if exchange.has_died and not exchange.limit:
        how = "was lost with its sandbox" if exchange.status is None else describe_status(exchange.status)
        hint = "Its stderr is in this error's result. A tool should return or raise, not exit."
        return WorkerFailed("cave_sandbox_failed", f"the worker for {job.name} {how}", hint)
    hint = "Do less in one call, or raise the lowest of limits.timeout, @tool(timeout=) and timeout=."
    return LimitExceeded("cave_sandbox_timeout", f"{job.name} did not finish within {job.timeout:g}s", hint)


def _read_reply(job: Job, reply: dict[str, Any], parts: dict[str, Any]) -> SandboxError | None:
    kind = reply["type"]
    if job.kind == "step" and kind != "refused":
        parts["text"] = field(reply, "text", str | None)
        parts["displays"] = tuple(each for each in field(reply, "displays", list) if isinstance(each, dict))
        parts["truncated"] = [
            each for each in ("value", "text", "displays") if each in field(reply, "cut", list)
        ]
    if kind in ("value", "tools"):
        parts["value"] = field(reply, kind, object)
        return None
    if kind == "exited":
        parts["exit_code"] = field(reply, "code", int)
        return None
    message = field(reply, "message", str)
    if kind == "refused":
        if (reason := field(reply, "reason", str)) not in _REFUSALS:
            raise BadReply("a refusal has no known reason")
        code, hint = _REFUSALS[reason]
        return CallRefused(code, f"{job.name}: {message}" if job.kind == "call" else message, hint)
    if kind == "unsendable":
        hint = "Return JSON types, dataclasses, models or numpy arrays, or write a file to the workspace."
        return ToolFailed("cave_sandbox_result_not_serializable", f"{job.name}'s result: {message}", hint)
    paths = field(reply, "paths", list)
    parts["paths"] = [
        (each[0], each[1]) for each in paths if isinstance(each, list) and [*map(type, each)] == [int, str]
    ]
    return import_failure(reply) if kind == "import_failed" else _raised(job, reply)


def _raised(job: Job, reply: dict[str, Any]) -> ToolFailed:
    code, exception = field(reply, "code", str | None), field(reply, "exception", str)
    if code and not code.lower().startswith(_RESERVED):
        error = ToolFailed(code, reply["message"], f"{job.name} raised this code itself; see its message.")
    else:
        hint = "The traceback shows where. Raise ToolError to give a failure a code of its own."
        if f"[Errno {errno.ENOSPC}]" in reply["message"] or f"[Errno {errno.EFBIG}]" in reply["message"]:
            hint = "No file may be larger than limits.disk, nor all of a call's files together."
        error = ToolFailed("cave_sandbox_tool_failed", f"{exception}: {reply['message']}", hint)
    error.exception_type, error.traceback = exception, field(reply, "traceback", str)
    return error


def import_failure(reply: Any) -> WorkerFailed:
    exception, message, traceback = (
        field(reply, name, str) for name in ("exception", "message", "traceback")
    )
    hint = "Correct the module. It runs confined as it loads, so it needs grants for what it reads."
    if exception == "ModuleNotFoundError":
        hint = "Install it. A module of your own needs sources.roots or, if no import names it, include."
    text = f"the entry did not import: {exception}: {message}\n\n{traceback.rstrip()}"
    return WorkerFailed("cave_sandbox_import_failed", text, hint)


def describe_status(status: int) -> str:
    if not os.WIFSIGNALED(status):
        return f"exited with status {os.WEXITSTATUS(status)}"
    number = os.WTERMSIG(status)
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    return f"was killed by {name}"


def invalid_output(cause: str) -> WorkerFailed:
    hint = "Descriptor 3 carries the result. Leave it alone, and print to stdout or stderr."
    return WorkerFailed("cave_sandbox_invalid_output", f"the worker sent a broken frame: {cause}", hint)


def result_too_large(size: int, limit: int) -> LimitExceeded:
    message = f"the result takes {size:,} bytes, and the limit is {limit:,}"
    return LimitExceeded(
        "cave_sandbox_output_limit", message, "Return less, or raise limits.message in the policy."
    )


def host_exhausted(error: OSError) -> WorkerFailed:
    hint = "Lower max_concurrency, or raise the host's limits (ulimit -n, ulimit -u), and try again."
    return WorkerFailed("cave_sandbox_host_exhausted", f"the host could not serve the call: {error}", hint)


def closed(kind: type[SandboxError] = CallRefused, what: str = "sandbox") -> SandboxError:
    return kind(
        "cave_sandbox_closed",
        f"the {what} was closed",
        "Make calls inside its `with` block, in the process that opened it.",
    )
