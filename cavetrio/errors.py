"""The exceptions. Imported inside workers too, so this module imports nothing heavy."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .results import Result


class SandboxError(Exception):
    """A failure with a stable `code`, a `hint` at the next step and, if work had begun, its `result`."""

    def __init__(self, code: str, message: str, hint: str = "", result: Result | None = None) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.hint = hint
        self.result = result

    def __str__(self) -> str:
        return f"{self.code}: {self.message}" + (f"\nhint: {self.hint}" if self.hint else "")


class PolicyError(SandboxError):
    """The policy, or the sources that it stages, cannot be used."""


class IsolationError(SandboxError):
    """This host cannot keep a promise."""


class CallRefused(SandboxError):
    """The call was refused before the tool or command ran."""


class ToolFailed(SandboxError):
    """The tool raised an exception, or returned a value that cannot be sent."""

    exception_type: str = ""
    traceback: str = ""

    def __str__(self) -> str:
        is_deliberate = self.exception_type == "ToolError" and self.code != "cave_sandbox_tool_failed"
        if is_deliberate or not self.traceback:
            return super().__str__()
        return f"{super().__str__()}\n\n{self.traceback.rstrip()}"


class LimitExceeded(SandboxError):
    """A limit ended the call."""


class WorkerFailed(SandboxError):
    """The worker could not import the entry, died, or broke the protocol."""


class ToolError(Exception):
    """Raised by a tool to fail with a code of its own, which reaches the caller."""

    def __init__(self, code: str, message: Any = "") -> None:
        super().__init__(code, message)
        self.code = code
        self.message = str(message)

    def __str__(self) -> str:
        return self.message or self.code
