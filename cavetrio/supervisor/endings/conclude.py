"""Turns an outcome into a Result, or into an error with its code and hint."""

from __future__ import annotations

import errno
import os
import signal
from typing import Any, assert_never

from ...errors import CallRefused, LimitExceeded, SandboxError, ToolFailed, WorkerFailed
from ...policy.explaining.hints import is_rule
from ...results import Result
from ..failures import IMPORT_HINTS, BadReply, closed, describe_status, field, import_failure, invalid_output
from ..outcome import Died, Faulted, Outcome, OverLimit, Replied, Stopped, TimedOut
from ..request import Command, Request, ShellLine, Step
from ..run import Run
from . import denials

_RESERVED = "cave_"
_LONGEST_CODE = 200
_MOST_PATHS = 1000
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
    "env": (
        "cave_sandbox_request_invalid",
        "Set it in the policy's env instead, which is in place before the interpreter starts.",
    ),
    "unknown": ("cave_sandbox_unknown_tool", "Make the entry define the same tools on every import."),
}
# Believed only from a worker that runs none of the user's code.
_COMMAND_REFUSALS = _REFUSALS | {
    "cwd": ("cave_sandbox_request_invalid", "Name a folder that exists, relative to the workspace."),
    "missing": (
        "cave_sandbox_program_not_found",
        "Check the name. A program outside PATH needs a read grant.",
    ),
    "unlisted": ("cave_sandbox_program_denied", "List its full path in subprocesses, or set that to true."),
    "unstartable": ("cave_sandbox_program_not_startable", "A script needs a #! line and the executable bit."),
}


def conclude(run: Run, outcome: Outcome, files: dict[str, bytes] | None = None) -> Result:
    """The result. An error is raised instead, with as much of the result as there is."""
    request, transcript = run.request, run.transcript
    stdout, stderr = transcript.read("stdout"), transcript.read("stderr")
    parts: dict[str, Any] = {}
    try:
        error = _error_for(request, outcome, parts)
    except BadReply as fault:
        error, parts = invalid_output(str(fault)), {}
    paths = parts.pop("paths", [])
    has_failed = error or parts.get("exit_code")
    named = {os.path.basename(each.target) for each in transcript.denials}  # the guard knows the true path
    printed = denials.complaints_of(request, stdout, stderr, has_failed=bool(has_failed))
    for denial in denials.from_environments(request):
        transcript.deny(*denial)
        named.add(os.path.basename(denial[1]))
    for denial in (
        denials.from_failure(request, error, paths, printed)
        if has_failed
        else denials.from_success(request, printed)
    ):
        if os.path.basename(denial[1]) not in named:
            transcript.deny(*denial)
    truncated, refused = (*transcript.truncated, *parts.pop("truncated", ())), tuple(transcript.denials)
    result = Result(
        stdout=stdout,
        stderr=stderr,
        files=files or {},
        truncated=truncated,
        masked=tuple(transcript.masked),
        usage=transcript.usage,
        denials=refused,
        **parts,
    )
    if error is None:
        return result
    error.result = result
    if refused and not isinstance(error, LimitExceeded):
        lines = (
            with_hint(f"The policy refused {each.kind} {each.target!r}", each.hint) for each in refused[-5:]
        )
        error.hint = "\n".join(lines)
    raise error


def with_hint(refusal: str, hint: str) -> str:
    """A denial's hint is either a rule to add, or advice."""
    return f"{refusal}. To allow it: {hint}" if is_rule(hint) else f"{refusal}: {hint}"


def _error_for(request: Request, outcome: Outcome, parts: dict[str, Any]) -> SandboxError | None:
    """Also adds to `parts` the fields of the result that a reply holds."""
    match outcome:
        case Replied(frame):
            return _read_reply(request, frame, parts)
        case OverLimit("scratch"):
            hint = "Remove some files, or raise limits.disk under sessions: in the policy."
            return LimitExceeded(
                "cave_sandbox_disk_limit", f"{request.name} filled the session's scratch space", hint
            )
        case OverLimit(limit):
            code, deed = _LIMITS[limit]
            amount = getattr(request.plan.rules.limits, limit)
            hint = f"Do less in one call, or raise limits.{limit} in the policy."
            return LimitExceeded(code, f"{request.name} {deed.format(amount)}", hint)
        case Faulted(error):
            return error
        case Died(status):
            return _died(request, status)
        case Stopped(reason, had_worker):
            return None if reason == "cancelled" else closed(WorkerFailed if had_worker else CallRefused)
        case TimedOut(had_started):
            return _timed_out(request, has_started=had_started)
        case _:
            assert_never(outcome)


def _died(request: Request, status: int | None) -> WorkerFailed:
    if status is None:
        message = f"the worker for {request.name} was lost with its sandbox"
        return WorkerFailed("cave_sandbox_failed", message, "Try again: a new worker is started.")
    if not os.WIFSIGNALED(status):
        hint = "Return or raise, rather than exit. Anything that it printed is in this error's result."
    elif os.WTERMSIG(status) == signal.SIGKILL:
        hint = "No limit of the policy's did this. Either it killed itself, or the machine ran out of memory."
    else:
        hint = "Look at its stderr, in this error's result. faulthandler.enable() shows where Python crashes."
    if request.imports_the_entry:
        message = f"the entry did not import: its worker {describe_status(status)}"
        return WorkerFailed("cave_sandbox_import_failed", message, hint)
    return WorkerFailed(
        "cave_sandbox_failed", f"the worker for {request.name} {describe_status(status)}", hint
    )


def _timed_out(request: Request, *, has_started: bool) -> LimitExceeded:
    message = f"{request.name} did not finish within {request.timeout:g}s"
    if request.timeout == request.plan.rules.limits.timeout:
        more = "raise limits.timeout in the policy"
    else:
        more = "give it a higher timeout=" + (", in the call or in @tool" if request.tool_name else "")
    hint = f"Do less in one call, or {more}."
    if request.imports_the_entry:
        message = f"the entry did not finish importing within {request.timeout:g}s"
        hint = f"Its top level runs before every call: move slow or endless work into the tools, or {more}."
    elif request.tool_name and not has_started:
        hint = f"The entry was still being imported. Name slow modules in sources.preload, or {more}."
    return LimitExceeded("cave_sandbox_timeout", message, hint)


def _read_reply(request: Request, reply: dict[str, Any], parts: dict[str, Any]) -> SandboxError | None:
    kind = reply["type"]
    if isinstance(request, Step) and kind != "refused":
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
        refusals = _COMMAND_REFUSALS if isinstance(request, Command | ShellLine) else _REFUSALS
        if (reason := field(reply, "reason", str)) not in refusals:
            raise BadReply("a refusal has no known reason")
        code, hint = refusals[reason]
        return CallRefused(code, f"{request.name}: {message}" if request.tool_name else message, hint)
    if kind == "unsendable":
        hint = "Return JSON types, dataclasses, models or numpy arrays, or write a file to the workspace."
        return ToolFailed("cave_sandbox_result_not_serializable", f"{request.name}'s result: {message}", hint)
    paths = field(reply, "paths", list)[:_MOST_PATHS]
    parts["paths"] = [
        (each[0], each[1]) for each in paths if isinstance(each, list) and [*map(type, each)] == [int, str]
    ]
    return import_failure(reply) if kind == "import_failed" else _raised(request, reply)


def _raised(request: Request, reply: dict[str, Any]) -> ToolFailed:
    code, exception = field(reply, "code", str | None), field(reply, "exception", str)
    if code and _is_free(code):
        error = ToolFailed(code, reply["message"], f"This code is {request.name}'s own, not the sandbox's.")
    else:
        message = f"{exception}: {reply['message']}".removesuffix(": ")
        error = ToolFailed("cave_sandbox_tool_failed", message, _failure_hint(request, code, reply))
    error.exception_type, error.traceback = exception, field(reply, "traceback", str)
    return error


def _is_free(code: str) -> bool:
    """Whether a tool may use it: it must not pass for one of ours, to a program or in a log."""
    plain = code.isascii() and code.isprintable() and len(code) <= _LONGEST_CODE
    return plain and not code.strip().lower().startswith(_RESERVED)


def _failure_hint(request: Request, code: str | None, reply: dict[str, Any]) -> str:
    if code:
        return f"Its code {code!r:.80} was not kept. Use one line of ASCII that does not start with cave_."
    if reply.get("errno") in (errno.ENOSPC, errno.EFBIG):
        return "A call's files together may not take more than limits.disk."
    if reply.get("errno") == errno.ENOENT and reply.get("is_relative") and not request.workspace.host_path:
        return (
            "A relative path starts at the workspace, which begins empty. Pass the file in files=, "
            "or grant it in the policy and use its full path."
        )
    if reply["exception"] == "ModuleNotFoundError":
        return IMPORT_HINTS["ModuleNotFoundError"]
    return "The traceback shows where. Raise ToolError to give a failure a code of its own."
