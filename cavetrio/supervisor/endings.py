"""Turns the way that a job ended into a Result, or into an error with its code and hint."""

from __future__ import annotations

import errno
import os
import signal
from typing import TYPE_CHECKING, Any

from ..errors import CallRefused, LimitExceeded, SandboxError, ToolFailed, WorkerFailed
from ..policy.explaining.hints import is_rule
from ..results import Result, Usage
from . import denials

if TYPE_CHECKING:
    from .exchange import Exchange
    from .job import Job
    from .transcript import Transcript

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

_IMPORT_HINTS = {  # by the exception's type
    "ModuleNotFoundError": (
        "Install it. If it is your own, add its folder to sources.roots or, if it is imported by a computed "
        "name, the file to sources.include."
    ),
    "SystemExit": 'The entry is imported, not run. Put a script\'s work under `if __name__ == "__main__":`.',
    "ThreadPoolStarted": (
        "Each worker is a fork, which would wait for those threads for ever. Take the module out of "
        "sources.preload and name only the library there, or move that work into a function."
    ),
    "FileLeftOpen": (
        "Calls share no open file, so they could not use it. Open it inside the tool or in a module that is "
        "not in sources.preload. A database that is only read can be opened read-only."
    ),
    "KeyError": "If that is an environment variable, set it in the policy's env. The host's stay outside.",
}


class BadReply(ValueError):
    """A frame that is JSON, but not what the protocol allows."""


class Passing(WorkerFailed):
    """A failure to prepare a worker that may not recur. Callers know it only as a `WorkerFailed`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerFailed, (self.code, self.message, self.hint)


class Interrupted(Passing):
    def __init__(self) -> None:
        super().__init__(
            "cave_sandbox_failed",
            "one of the sandbox's own processes died, or could not be started",
            "Try again. If it recurs, check whether the machine is short of memory or processes.",
        )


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
    has_failed = error or parts.get("exit_code")
    named = {os.path.basename(each.target) for each in transcript.denials}  # the guard knows the true path
    for denial in (
        denials.from_failure(job, error, paths, stderr) if has_failed else denials.from_success(job, stderr)
    ):
        if os.path.basename(denial[1]) not in named:
            transcript.deny(*denial)
    truncated, refused = (*transcript.truncated, *parts.pop("truncated", ())), tuple(transcript.denials)
    result = Result(
        stdout=stdout,
        stderr=stderr,
        files=files,
        truncated=truncated,
        masked=tuple(transcript.masked),
        usage=usage,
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


def _judge(job: Job, exchange: Exchange | None, parts: dict[str, Any]) -> SandboxError | None:
    """The supervisor's and the cell's own findings come before anything that the worker says."""
    if exchange and exchange.limit in _LIMITS:
        code, deed = _LIMITS[exchange.limit]
        amount = getattr(job.lane.plan.rules.limits, exchange.limit)
        hint = f"Do less in one call, or raise limits.{exchange.limit} in the policy."
        return LimitExceeded(code, f"{job.name} {deed.format(amount)}", hint)
    if exchange and exchange.fault:
        return exchange.fault
    if exchange and exchange.has_lost_cell:
        return _died(job, None)
    if exchange and exchange.reply:
        return _read_reply(job, exchange.masked_reply(), parts)
    if job.stopped or exchange is None:
        return None if job.stopped == "cancelled" else closed(WorkerFailed if exchange else CallRefused)
    if exchange.has_died and not exchange.limit:
        return _died(job, exchange.status)
    return _timed_out(job, has_started=exchange.has_started)


def _died(job: Job, status: int | None) -> WorkerFailed:
    if status is None:
        message = f"the worker for {job.name} was lost with its sandbox"
        return WorkerFailed("cave_sandbox_failed", message, "Try again: a new worker is started.")
    if not os.WIFSIGNALED(status):
        hint = "Return or raise, rather than exit. Anything that it printed is in this error's result."
    elif os.WTERMSIG(status) == signal.SIGKILL:
        hint = "No limit of the policy's did this. Either it killed itself, or the machine ran out of memory."
    else:
        hint = "Look at its stderr, in this error's result. faulthandler.enable() shows where Python crashes."
    if job.kind == "describe":
        message = f"the entry did not import: its worker {describe_status(status)}"
        return WorkerFailed("cave_sandbox_import_failed", message, hint)
    return WorkerFailed("cave_sandbox_failed", f"the worker for {job.name} {describe_status(status)}", hint)


def _timed_out(job: Job, *, has_started: bool) -> LimitExceeded:
    message = f"{job.name} did not finish within {job.timeout:g}s"
    if job.timeout == job.lane.plan.rules.limits.timeout:
        more = "raise limits.timeout in the policy"
    else:
        more = "give it a higher timeout=" + (", in the call or in @tool" if job.kind == "call" else "")
    hint = f"Do less in one call, or {more}."
    if job.kind == "describe":
        message = f"the entry did not finish importing within {job.timeout:g}s"
        hint = f"Its top level runs before every call: move slow or endless work into the tools, or {more}."
    elif job.kind == "call" and not has_started:
        hint = f"The entry was still being imported. Name slow modules in sources.preload, or {more}."
    return LimitExceeded("cave_sandbox_timeout", message, hint)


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
        refusals = _COMMAND_REFUSALS if job.kind == "run" else _REFUSALS
        if (reason := field(reply, "reason", str)) not in refusals:
            raise BadReply("a refusal has no known reason")
        code, hint = refusals[reason]
        return CallRefused(code, f"{job.name}: {message}" if job.kind == "call" else message, hint)
    if kind == "unsendable":
        hint = "Return JSON types, dataclasses, models or numpy arrays, or write a file to the workspace."
        return ToolFailed("cave_sandbox_result_not_serializable", f"{job.name}'s result: {message}", hint)
    paths = field(reply, "paths", list)[:_MOST_PATHS]
    parts["paths"] = [
        (each[0], each[1]) for each in paths if isinstance(each, list) and [*map(type, each)] == [int, str]
    ]
    return import_failure(reply) if kind == "import_failed" else _raised(job, reply)


def _raised(job: Job, reply: dict[str, Any]) -> ToolFailed:
    code, exception = field(reply, "code", str | None), field(reply, "exception", str)
    if code and _is_free(code):
        error = ToolFailed(code, reply["message"], f"This code is {job.name}'s own, not the sandbox's.")
    else:
        message = f"{exception}: {reply['message']}".removesuffix(": ")
        error = ToolFailed("cave_sandbox_tool_failed", message, _failure_hint(job, code, message))
    error.exception_type, error.traceback = exception, field(reply, "traceback", str)
    return error


def _is_free(code: str) -> bool:
    """Whether a tool may use it: it must not pass for one of ours, to a program or in a log."""
    plain = code.isascii() and code.isprintable() and len(code) <= _LONGEST_CODE
    return plain and not code.strip().lower().startswith(_RESERVED)


def _failure_hint(job: Job, code: str | None, message: str) -> str:
    if code:
        return f"Its code {code!r:.80} was not kept. Use one line of ASCII that does not start with cave_."
    if f"[Errno {errno.ENOSPC}]" in message or f"[Errno {errno.EFBIG}]" in message:
        return "A call's files together may not take more than limits.disk."
    if f"{os.strerror(errno.ENOENT)}: '" in message and ": '/" not in message and not job.workspace:
        return (
            "A relative path starts at the workspace, which begins empty. Pass the file in files=, "
            "or grant it in the policy and use its full path."
        )
    if message.startswith("ModuleNotFoundError"):
        return _IMPORT_HINTS["ModuleNotFoundError"]
    return "The traceback shows where. Raise ToolError to give a failure a code of its own."


def import_failure(reply: Any) -> WorkerFailed:
    exception, message, traceback = (
        field(reply, name, str) for name in ("exception", "message", "traceback")
    )
    hint = _IMPORT_HINTS.get(exception, "Correct the module, and open the sandbox again.")
    text = f"the entry did not import: {exception}: {message}"
    if 'File "' in traceback:  # otherwise it only repeats the message
        text += f"\n\n{traceback.rstrip()}"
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


def result_too_large(size: str, limit: int) -> LimitExceeded:
    message = f"the result takes {size}, and the limit is {limit:,}"
    return LimitExceeded(
        "cave_sandbox_output_limit", message, "Return less, or raise limits.message in the policy."
    )


def host_exhausted(
    cause: object,
    hint: str = "Lower max_concurrency, or raise the host's limits (ulimit -n, ulimit -u), and try again.",
) -> WorkerFailed:
    return WorkerFailed("cave_sandbox_host_exhausted", f"the host could not serve the call: {cause}", hint)


def closed(kind: type[SandboxError] = CallRefused, what: str = "sandbox") -> SandboxError:
    return kind(
        "cave_sandbox_closed",
        f"the {what} was closed",
        "Make calls inside its `with` block, in the process that opened it.",
    )
