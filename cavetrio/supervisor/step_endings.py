"""What the endings of a session's steps say, where a tool's would not be right."""

from __future__ import annotations

from ..errors import LimitExceeded, SandboxError, ToolFailed, WorkerFailed

_LOST = "cave_sandbox_session_lost"
_RESTORED = "The variables are as they were before this step; files keep its changes."
_KEPT = "The session goes on, with whatever the step did before it failed."
_HINTS = {  # by the exception's type
    "SyntaxError": "Correct the code. The session goes on.",
    "IndentationError": "Correct the code. The session goes on.",
    "SystemExit": f"Exiting ends only the step. {_KEPT}",
    "EOFError": f"A step has no keyboard for input(): put values in the code, or in files=. {_KEPT}",
    "ModuleNotFoundError": f"Only the host's installed libraries and the workspace can be imported. {_KEPT}",
}
_OBSTACLES = {  # by the worker's name for each
    "threads": "its state cannot be saved once a native thread pool, such as polars's, has started",
    "fork": "there was no room for the process that holds its saved state",
}


def reword(error: SandboxError, ending: SandboxError | None) -> SandboxError:
    """`ending` is the session's own, if it has ended."""
    if isinstance(error, ToolFailed):
        if not (error.result and error.result.denials) and "ToolError" in error.hint:
            error.hint = _KEPT
        error.hint = _HINTS.get(error.exception_type, error.hint)
    elif error.code == "cave_sandbox_closed":
        error.message = ending.message if ending and ending.code == error.code else error.message
    elif ending and ending.code == _LOST:
        return WorkerFailed(_LOST, f"{error.message}, and {ending.message}", ending.hint, error.result)
    elif isinstance(error, LimitExceeded | WorkerFailed):
        error.hint = f"{error.hint.replace('one call', 'one step')} {_RESTORED}"
    return error


def lost(cause: str) -> SandboxError:
    return WorkerFailed(
        _LOST, f"the session was lost: {cause}", "Open a new session, and run its set-up again."
    )


def why_unsaved(obstacle: object) -> str:
    return _OBSTACLES.get(str(obstacle), "the process that held its saved state was killed")


def note_of_restoring(limit: str | None) -> bytes:
    cause = f"passed limits.{limit}" if limit else "died"
    return (
        f"cavetrio: between steps the session {cause}. Its threads and processes have ended, "
        "and its variables are as the last step left them.\n"
    ).encode()
