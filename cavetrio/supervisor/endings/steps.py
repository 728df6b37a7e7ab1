"""What the endings of a session's steps say, where a tool's would not be right."""

from __future__ import annotations

from ...errors import LimitExceeded, SandboxError, ToolFailed, WorkerFailed

_LOST = "cave_sandbox_session_lost"
ROLLED_BACK = "The variables are as they were before this step; files keep its changes."
_KEPT = "The session goes on, with whatever the step did before it failed."
_NO_KEYBOARD = f"A step has no keyboard for input(): put values in the code, or in files=. {_KEPT}"
_HINTS = {  # by the exception's type
    "SyntaxError": "Correct the code. The session goes on.",
    "IndentationError": "Correct the code. The session goes on.",
    "SystemExit": f"Exiting ends only the step. {_KEPT}",
    "ModuleNotFoundError": f"Only the host's installed libraries and the workspace can be imported. {_KEPT}",
}
_OBSTACLES = {  # why the sleeping copy cannot stand in for the worker
    "files": "a file that the session has open for writing is locked, mapped or changed",
    "processes": "processes from earlier steps were running",
    "threads": "threads from earlier steps were running",
    "children": "a process from an earlier step had not been waited for",
    "pipes": "pipes or connections from earlier steps were open",
    "pool": "no state can be saved beside a native thread pool, such as that of polars or DuckDB",
    "fork": "there was no room for the process that holds the saved state",
    "gone": "the saved state had been given up to make room in limits.memory, or was killed",
    "stale": "the saved state could not be resumed safely, as when a library holds a file locked or mapped",
}


def explain(obstacle: object) -> str:
    return _OBSTACLES.get(str(obstacle), _OBSTACLES["gone"])


def interrupted(obstacle: object) -> str:
    if obstacle == "tools":
        return "The tool was interrupted. Its modules stay loaded, as it left them."
    return (
        f"The step was interrupted rather than rolled back, because {explain(obstacle)}. "
        "The variables and files are as it left them."
    )


def killed(*, was_interrupted: bool, has_closed_files: bool, has_cut: bool) -> str:
    before = "An interrupt did not stop the step, so it was killed with all threads and processes. "
    files = " Files and databases that were open for writing have been closed: open them again."
    pipes = " Child processes have ended, and pipes and connections were cut: what was unread is lost."
    return before * was_interrupted + ROLLED_BACK + files * has_closed_files + pipes * has_cut


def restarted(obstacle: object) -> str:
    return (
        f"The interpreter was killed and could not be restored, because {explain(obstacle)}. The session "
        "goes on in a new interpreter: its files are kept, but its variables and imports are gone."
    )


def aftermath_of(error: SandboxError) -> str:
    """The part of a step's hint that says what became of the session."""
    return error.hint.rpartition("\n")[2]


def replaced(*, serves_tools: bool) -> str:
    if serves_tools:
        return "The tools' worker has ended. The next call loads their modules again, among the same files."
    return (
        "The interpreter has ended. The session goes on in a new interpreter: its files and its other "
        "processes are kept, but its variables and imports are gone."
    )


def note_of_a_new_worker(*, serves_tools: bool) -> bytes:
    what = "the tools' modules have been loaded again" if serves_tools else "this is a new interpreter"
    return (
        f"cavetrio: the last worker was lost, so {what}. Its variables are gone; files are kept.\n".encode()
    )


def reword_closing(error: SandboxError, ending: SandboxError | None) -> SandboxError:
    """The error, with the session's own `ending` if that is its cause."""
    if ending and error.code == ending.code:
        error.message = ending.message
    elif ending and ending.code == _LOST and not isinstance(error, ToolFailed):
        return WorkerFailed(_LOST, f"{error.message}, and {ending.message}", ending.hint, error.result)
    return error


def reword_for_a_tool(error: SandboxError, ending: SandboxError | None, aftermath: str) -> SandboxError:
    """`aftermath` says what became of the worker."""
    if isinstance(error, LimitExceeded | WorkerFailed) and not ending:
        error.hint = f"{error.hint}\n{aftermath}".rstrip()
    return reword_closing(error, ending)


def reword(error: SandboxError, ending: SandboxError | None, aftermath: str) -> SandboxError:
    """`reword_for_a_tool`, for a step."""
    if isinstance(error, ToolFailed):
        if not (error.result and error.result.denials):
            error.hint = _KEPT if "ToolError" in error.hint else f"{error.hint} {_KEPT}"
        error.hint = _NO_KEYBOARD if _wanted_keyboard(error) else _HINTS.get(error.exception_type, error.hint)
    elif isinstance(error, LimitExceeded | WorkerFailed):
        error.hint = error.hint.replace("one call", "one step")
    return reword_for_a_tool(error, ending, aftermath)


def _wanted_keyboard(error: ToolFailed) -> bool:
    """An archive or a pickle that ends too soon raises EOFError too."""
    is_asking = error.message.endswith("EOF when reading a line") or '/getpass.py"' in error.traceback
    return error.exception_type == "EOFError" and is_asking


def lost(cause: str) -> SandboxError:
    return WorkerFailed(
        _LOST, f"the session was lost: {cause}", "Open a new session, and run its set-up again."
    )


def note_of_stopping(aftermath: str, *, serves_tools: bool) -> bytes:
    return f"cavetrio: the last {'call' if serves_tools else 'step'} was cancelled. {aftermath}\n".encode()


def note_of_restoring(limit: str | None, aftermath: str) -> bytes:
    cause = f"passed limits.{limit}" if limit else "died"
    return (
        f"cavetrio: between steps the session {cause}. Its threads and processes have ended. {aftermath}\n"
    ).encode()
