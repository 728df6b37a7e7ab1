"""The session that a host holds."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Unpack

from ..audit.records import Subject, program_of
from ..results import Result
from ..supervisor.arguments import Arguments, PathLike, StepArguments, check_keywords
from ..supervisor.request import Command, Step
from ..supervisor.run import Run
from ..supervisor.session import SessionState
from ..workspace import Workspace
from .client import Client
from .stream import Events


class Session:
    """A Python interpreter whose variables and files last from step to step. Steps take turns."""

    def __init__(
        self, client: Client, state: SessionState, workspace: Workspace, arguments: Arguments
    ) -> None:
        self._client = client
        self._state = state
        self._workspace = workspace
        self._arguments = arguments | {"workspace": workspace.host_path}  # resolved once
        self._step = Subject("step", None, state.id)

    async def exec(self, code: str, **arguments: Unpack[StepArguments]) -> Result:
        """Run `code`. If it is cancelled or hits a limit, it is rolled back, or else interrupted."""
        check_keywords(arguments, StepArguments)
        state, dispatcher, bridge = self._state, self._client.dispatcher, self._client.bridge
        runs: list[Run] = []

        async def work() -> Result:
            runs.append(Run(await dispatcher.admit(self._step, partial(self._make_step, code, arguments))))
            return await dispatcher.run(self._step, runs[0], state)

        try:
            return await bridge.run(work)
        except BaseException as error:
            if not isinstance(error, Exception) and runs and state.is_unconfirmed(runs[0]):
                await bridge.run(partial(dispatcher.supervisor.undo_step, runs.pop(), state), shield=True)
            raise
        finally:
            if runs and state.is_unconfirmed(runs[0]):
                bridge.soon(partial(state.confirm, runs[0]))

    def stream(self, code: str, **arguments: Unpack[StepArguments]) -> AbstractAsyncContextManager[Events]:
        """`exec`, with its output and progress as they happen."""
        check_keywords(arguments, StepArguments)
        return self._client.follow(self._step, partial(self._make_step, code, arguments), self._state)

    async def run(
        self,
        command: Sequence[PathLike],
        *,
        stdin: bytes | str | None = None,
        cwd: PathLike | None = None,
        **arguments: Unpack[StepArguments],
    ) -> Result:
        """Run a command among the session's files and ports, under the policy's rules for commands."""
        check_keywords(arguments, StepArguments)

        def make_command() -> Command:
            admission = self._client.supervisor.admission
            return admission.command(command, stdin, cwd, self._inherit(arguments), self._workspace)

        subject = Subject("command", program_of(command), self._state.id)
        return await self._client.finish(subject, make_command, self._state)

    def _make_step(self, code: str, arguments: StepArguments) -> Step:
        return self._client.supervisor.admission.step(code, self._inherit(arguments), self._workspace)

    def _inherit(self, arguments: StepArguments) -> Arguments:
        """A request's arguments, with the session's workspace, variables and secrets."""
        self._state.check_alive()
        return {**self._arguments, **arguments}


@asynccontextmanager
async def open_session(client: Client, arguments: Arguments) -> AsyncIterator[Session]:
    supervisor = client.supervisor
    states: list[SessionState] = []

    async def start() -> Session:
        opening = await client.dispatcher.admit(None, partial(supervisor.admission.opening, arguments))
        states.append(state := SessionState(supervisor.new_environment(opening.workspace)))
        await supervisor.open_session(Run(opening), state)
        return Session(client, state, opening.workspace, arguments)

    try:
        yield await client.bridge.run(start)
    finally:
        if states and states[0].is_open:
            await client.bridge.run(partial(supervisor.close_session, states[0]), shield=True)
