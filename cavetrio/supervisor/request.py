"""What can be asked of a worker. A request has been checked against its plan, and does not change."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import attrs

from ..policy.compiling.plan import Plan
from ..workspace import Workspace
from .host_functions import HostFunctions

if TYPE_CHECKING:
    from ..wire.blueprint import Level


class Replies(NamedTuple):
    """The frames that end a request: before the worker says that the user's code has started, and after."""

    before_start: tuple[str, ...]
    after_start: tuple[str, ...] = ()


class Clues(NamedTuple):
    """What a request says about the paths that it meant to use, for working out denials."""

    cwd: str = ""
    arguments: Sequence[str] = ()
    text: str = ""


@attrs.frozen(eq=False, kw_only=True)
class Request:
    """One piece of work, with all that holds for it."""

    replies: ClassVar[Replies]
    is_timed: ClassVar[bool] = True  # by the cell too, which then also meters it

    plan: Plan
    level: Level
    name: str  # as messages have it
    timeout: float
    workspace: Workspace
    host_functions: HostFunctions
    env: Mapping[str, str]
    files: Mapping[str, bytes]
    collect: Sequence[str] | None
    secrets: Mapping[str, str] = attrs.field(repr=False)
    stdin: bytes | None = None
    descriptors: Sequence[int] = ()  # sent with it; whoever made the request keeps and closes them

    def message(self) -> dict[str, Any] | None:
        """What the worker is sent, but for the files."""
        raise NotImplementedError

    @property
    def imports_late(self) -> bool:
        """Whether the user's modules must wait for it, since they may use its variables or its workspace."""
        return bool(self.env or self.workspace.host_path)

    @property
    def starts_at_once(self) -> bool:
        """Whether the user's code starts without a word from the worker, as there is nothing to refuse."""
        return False

    @property
    def tool_name(self) -> str | None:
        return None

    def clues(self, longest: int) -> Clues:
        return Clues()


@attrs.frozen(eq=False, kw_only=True)
class Describe(Request):
    """Import the entry, and list its tools."""

    replies = Replies(("tools", "import_failed"))

    def message(self) -> dict[str, Any]:
        return {"tool": None, "env": self.env, "credentials": list(self.secrets)}


@attrs.frozen(eq=False, kw_only=True)
class ToolCall(Request):
    """Call the tool that `name` names."""

    replies = Replies(("refused", "import_failed"), ("value", "raised", "unsendable"))

    params: bytes  # JSON

    def message(self) -> dict[str, Any]:
        return {"tool": self.name, "params": self.params, "env": self.env, "credentials": list(self.secrets)}

    @property
    def tool_name(self) -> str:
        return self.name

    def clues(self, longest: int) -> Clues:
        return Clues(text=self.params[:longest].decode(errors="replace"))


@attrs.frozen(eq=False, kw_only=True)
class Command(Request):
    """Start a program, and wait for it. Its worker runs none of the user's code."""

    replies = Replies(("refused", "exited"))

    argv: Sequence[bytes]
    cwd: str | None
    terminal: Sequence[int] = ()  # the streams to put on a terminal, whose other end goes to the descriptor
    merges_output: bool = False  # its stdout goes where its stderr does

    def message(self) -> dict[str, Any]:
        return {
            "argv": self.argv,
            "cwd": self.cwd,
            "env": self.env,
            "terminal": self.terminal,
            "merge_output": self.merges_output,
        }

    @property
    def imports_late(self) -> bool:
        return False

    def clues(self, longest: int) -> Clues:
        return Clues(self.cwd or "", [os.fsdecode(each) for each in self.argv])


@attrs.frozen(eq=False, kw_only=True)
class Step(Request):
    """Run code in a session's interpreter."""

    replies = Replies(("refused",), ("value", "raised"))

    code: str

    def message(self) -> dict[str, Any]:
        # The variables were set as the interpreter opened, so that a step's own changes last.
        return {"code": self.code, "room": self.plan.rules.limits.message}

    @property
    def starts_at_once(self) -> bool:
        return not self.files

    def clues(self, longest: int) -> Clues:
        return Clues(text=self.code[-longest:])


@attrs.frozen(eq=False, kw_only=True)
class OpenInterpreter(Request):
    """Set up a session's interpreter, and have it save its state."""

    replies = Replies(("saved", "stopped", "refused"))
    is_timed = False

    def message(self) -> dict[str, Any] | None:
        return {"env": self.env, "credentials": list(self.secrets)}

    @property
    def imports_late(self) -> bool:
        return True


@attrs.frozen(eq=False, kw_only=True)
class AwaitSave(OpenInterpreter):
    """Wait for what the interpreter does by itself after a step."""

    def message(self) -> None:
        return None
