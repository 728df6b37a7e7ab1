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
    from ..wire.venv import Venv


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
    runs_in_background: ClassVar[bool] = False  # no caller waits for it
    has_output: ClassVar[bool] = True  # in which its caller can be told things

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
    def imports_the_entry(self) -> bool:
        """Whether that is all that it does."""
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

    @property
    def imports_the_entry(self) -> bool:
        return True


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
    merges_output: bool = False  # its stdout goes where its stderr does

    def message(self) -> dict[str, Any]:
        return {
            "argv": self.argv,
            "cwd": self.cwd,
            "env": self.env,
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
class ShellLine(Request):
    """Run a line in a session's shell."""

    replies = Replies(("refused", "exited"))

    line: bytes

    def clues(self, longest: int) -> Clues:
        return Clues(arguments=["bash", os.fsdecode(self.line[-longest:])])


@attrs.frozen(eq=False, kw_only=True)
class Spawn(Command):
    """Start a program in a session, and go on beside it."""

    runs_in_background = True

    terminal: tuple[int, int] | None  # rows and columns
    keeps_stderr: bool  # apart from its stdout, and off the terminal
    waits_for_reader: bool


@attrs.frozen(eq=False, kw_only=True)
class FileOperation(Request):
    """Do one thing to one of a session's files. The exit code is the errno."""

    replies = Replies(("exited",))
    has_output = False

    operation: str
    path: str
    argument: str | int | bool | None


@attrs.frozen(eq=False, kw_only=True)
class OpenSession(Request):
    """Take the cell that holds a session's files and its loopback. Its plan is the one for commands."""

    steps_plan: Plan
    shows_workspace: bool  # not if that plan refuses it, and so every command


@attrs.frozen(eq=False, kw_only=True)
class OpenWorker(Request):
    """Set up a worker that a session keeps, and wait until it is ready."""

    replies = Replies(("saved", "stopped", "refused", "import_failed"))
    is_timed = False

    serves_tools: bool
    venv: Venv | None = None  # for steps

    def message(self) -> dict[str, Any] | None:
        return {"is_kept": True, "env": self.env, "credentials": list(self.secrets), "venv": self.venv}

    @property
    def imports_late(self) -> bool:
        return True

    @property
    def imports_the_entry(self) -> bool:
        return self.serves_tools


@attrs.frozen(eq=False, kw_only=True)
class AwaitSave(OpenWorker):
    """Wait for what a kept worker does by itself after a request."""

    def message(self) -> None:
        return None
