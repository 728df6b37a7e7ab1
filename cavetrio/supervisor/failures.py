"""The errors that arise in more than one part of the supervisor."""

from __future__ import annotations

import os
import signal
from typing import Any

from ..errors import CallRefused, IsolationError, LimitExceeded, SandboxError, WorkerFailed

IMPORT_HINTS = {  # by the exception's type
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


class TransientFailure(WorkerFailed):
    """A failure to prepare a worker that may not recur. Callers know it only as a `WorkerFailed`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerFailed, (self.code, self.message, self.hint)


class ProcessLost(TransientFailure):
    """One of the sandbox's own processes has died before any of the request has run."""

    def __init__(self) -> None:
        super().__init__(
            "cave_sandbox_failed",
            "one of the sandbox's own processes died, or could not be started",
            "Try again. If it recurs, check whether the machine is short of memory or processes.",
        )


class FilesChanged(TransientFailure):
    """A failure to set up a path, which says nothing about what this host can do."""

    def __init__(self, cause: str) -> None:
        hint = "Check that the granted paths and the workspace still exist, and are not symlinks now."
        super().__init__("cave_sandbox_failed", f"the sandbox's files could not be set up: {cause}", hint)


def field(frame: Any, name: str, kind: Any) -> Any:
    """A field of a worker's frame. Raises `BadReply` unless it is of that kind."""
    if not isinstance(frame, dict) or name not in frame or not isinstance(frame[name], kind):
        raise BadReply(f"a frame lacks a valid {name!r}")
    return frame[name]


def import_failure(reply: Any) -> WorkerFailed:
    exception, message, traceback = (
        field(reply, name, str) for name in ("exception", "message", "traceback")
    )
    hint = IMPORT_HINTS.get(exception, "Correct the module, and open the sandbox again.")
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


def cannot_confine(cause: str) -> IsolationError:
    return IsolationError(
        "cave_sandbox_os_network_isolation_unavailable",
        f"the sandbox could not be set up: {cause}",
        "It needs Linux 5.13 or later with Landlock. `cavetrio doctor` says what this host lacks.",
    )
