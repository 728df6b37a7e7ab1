"""What the server offers, and how each call is run. It needs nothing of the SDK, which is slow to load."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from functools import partial
from typing import Any, cast

import attrs

from ...api.sandbox import Sandbox, client_of
from ...api.stream import Events
from ...errors import LimitExceeded, PolicyError, WorkerFailed
from ...policy.compiling.plan import Plan
from ...results import Progress, Result, Tool
from ...supervisor import arguments as checks
from ...supervisor.endings.steps import aftermath_of
from ..replies import Reply, word_error, word_output
from .annotations import annotations_of
from .interpreter import (
    RUN_COMMAND,
    RUN_PYTHON,
    CommandArguments,
    PythonArguments,
    SharedSession,
    read_arguments,
)

OnProgress = Callable[[Progress], Awaitable[None]]


@asynccontextmanager
async def open_service(
    box: Sandbox, arguments: checks.Arguments, *, python: bool, commands: bool
) -> AsyncIterator[Service]:
    """`arguments` has the workspace, the variables and the timeout of every call."""
    own = {tool.name: tool for tool, is_on in ((RUN_PYTHON, python), (RUN_COMMAND, commands)) if is_on}
    for name in own.keys() & box.tools:
        message = f"the entry has a tool named {name}, as the server has"
        raise PolicyError("cave_sandbox_profile_invalid", message, "Rename it, or leave out the flag.")
    plans = _plans(box, own)
    _check_arguments(plans.values(), arguments)
    tools = {**box.tools, **own}
    annotate = partial(
        annotations_of,
        in_host_folder=arguments["workspace"] is not None,
        has_host_functions=bool(client_of(box).supervisor.host_functions.names),
    )
    annotations = {name: annotate(tool, plans[name]) for name, tool in tools.items()}
    interpreter = SharedSession(lambda: box.session(workspace=arguments["workspace"], env=arguments["env"]))
    async with aclosing(interpreter):
        if own:
            async with interpreter.turn() as session:
                if python:
                    await session.exec("")  # Python starts now, so that the first call need not wait for it
        yield Service(box, interpreter, tools, annotations, arguments)


def _plans(box: Sandbox, own: Iterable[str]) -> dict[str, Plan]:
    """What each of the entry's tools, and each of the server's `own`, runs under."""
    setup = client_of(box).supervisor.setup
    of_server = {RUN_PYTHON.name: setup.plan_for_sessions(), RUN_COMMAND.name: setup.plan_for_commands()}
    of_entry = {name: setup.plan_for_tool(name) for name in box.tools}
    return of_entry | {name: of_server[name] for name in own}


def _check_arguments(plans: Iterable[Plan], arguments: checks.Arguments) -> None:
    """They are the user's, who must hear of a bad one now. The model could not correct it."""
    checks.check_env(arguments["env"])
    for plan in plans:
        checks.check_workspace(arguments["workspace"], plan)
        checks.check_timeout(arguments["timeout"], plan)


@attrs.frozen
class Service:
    """The tools that the server offers, and the means to run each."""

    _box: Sandbox
    _interpreter: SharedSession
    tools: Mapping[str, Tool]
    annotations: Mapping[str, dict[str, bool]]
    _arguments: checks.Arguments

    async def call(self, tool: Tool, params: dict[str, Any], on_progress: OnProgress | None) -> Result:
        if on_progress:
            return await _follow(self._box.stream(tool.name, params, **self._arguments), on_progress)
        return await self._box.call(tool.name, params, **self._arguments)

    async def run_python(self, params: dict[str, Any], on_progress: OnProgress | None) -> Reply:
        asked = read_arguments(params, PythonArguments)
        timeout = self._lower(asked.timeout)
        async with self._interpreter.turn() as session:
            try:
                if on_progress:
                    return word_output(
                        await _follow(session.stream(asked.code, timeout=timeout), on_progress)
                    )
                return word_output(await session.exec(asked.code, timeout=timeout))
            except (LimitExceeded, WorkerFailed) as error:
                if error.code == "cave_sandbox_session_lost":
                    raise  # so that the session is replaced
                return word_error(error, aftermath_of(error) if "\n" in error.hint else "")

    async def run_command(self, params: dict[str, Any]) -> Reply:
        asked = read_arguments(params, CommandArguments)
        timeout = self._lower(asked.timeout)
        async with self._interpreter.turn() as session:
            return word_output(await session.run(asked.argv, stdin=asked.stdin, timeout=timeout))

    def _lower(self, timeout: float | None) -> float | None:
        return min(filter(None, (timeout, self._arguments["timeout"])), default=None)


async def _follow(stream: AbstractAsyncContextManager[Events], on_progress: OnProgress) -> Result:
    async with stream as events:
        while (event := await anext(events)).kind != "result":
            if event.kind == "progress":
                await on_progress(event.data)
    return cast(Result, event.data)
