"""The messages between the supervisor, a keeper and its template."""

from __future__ import annotations

from .message import Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .blueprint import Blueprint, CellPlan, Program, View


class StartTemplate(Message):
    """To the keeper, once. With the template's control socket, the files, and any user namespace to join."""

    blueprint: Blueprint
    view: View


class OpenCell(Message):
    """To the keeper. With the links to the cell, the proxy and any guard, and what another has shared."""

    plan: CellPlan
    view: View
    is_guarded: bool


class SetupFailed(Message):
    """From the keeper or a cell, as it exits."""

    cause: str
    errno: int | None


class KeeperKilled(Message):
    """From the keeper's parent."""


class TemplateExited(Message):
    """From the keeper, which then exits too."""

    status: int


class Observed(Message):
    """From the keeper, for `cavetrio learn`: something that a call has done for the first time."""

    verb: str
    target: str


class TemplateConfined(Message):
    """From the template to the keeper, before its interpreter starts. With the seccomp listener."""


class LoadProgram(Message):
    """To the template, once. With a file of the compiled sources."""

    program: Program


class ForkWorker(Message):
    """To the template. With the worker's descriptors, and what it takes to join its cell."""

    workspace: str
    variables: dict[str, str]  # where the cell's differ from the template's
    imports_late: bool  # the user's modules are to run only once the request has come
    likely_tool: str | None
    has_time: bool  # no request is waiting for this worker
