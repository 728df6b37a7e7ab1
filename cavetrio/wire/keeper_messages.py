"""The messages between the supervisor, a keeper and its template."""

from __future__ import annotations

from .message import Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .blueprint import Blueprint, CellPlan, Program, View


class StartTemplate(Message):
    """The keeper's first order. With the template's control socket, the files, and any user namespace."""

    blueprint: Blueprint
    view: View


class OpenCell(Message):
    """An order to the keeper to start a cell.

    With the links to the cell, the proxy and any guard, and what another cell has shared.
    """

    plan: CellPlan
    view: View
    is_guarded: bool


class SetupFailed(Message):
    """A report of the error that makes the keeper or a cell exit."""

    cause: str
    errno: int | None


class KeeperKilled(Message):
    """A report from the keeper's parent that a signal has ended the keeper."""


class TemplateExited(Message):
    """The keeper's report that the template has exited. The keeper then exits too."""

    status: int


class Observed(Message):
    """The keeper's report, for `cavetrio learn`, of something that a call has done for the first time."""

    verb: str
    target: str


class TemplateConfined(Message):
    """The template's report to the keeper, before its interpreter starts. With the seccomp listener."""


class LoadProgram(Message):
    """The template's first order: what to load. With a file of the compiled sources."""

    program: Program


class ForkWorker(Message):
    """An order to the template to fork. With the worker's descriptors, and those to join its cell by."""

    workspace: str
    variables: dict[str, str]  # where the cell's differ from the template's
    imports_late: bool  # the user's modules are to run only once the request has come
    likely_tool: str | None
    has_time: bool  # no request is waiting for this worker
