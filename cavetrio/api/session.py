"""The session that a host holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from types import MappingProxyType
from typing import Any, Self, Unpack

from ..audit.records import program_of
from ..errors import CallRefused, SandboxError
from ..results import Result
from ..supervisor import arguments as checks
from ..supervisor.arguments import Arguments, PathLike, StepArguments
from ..supervisor.core import Seat
from ..supervisor.request import Command
from ..supervisor.run import Run
from ..supervisor.sessions.jobs import JobExecutor
from ..supervisor.sessions.processes import SpawnedProcess
from ..supervisor.sessions.state import SessionState
from .client import Client, Order
from .files import Files
from .process import Process
from .session_client import SessionClient
from .stream import Events

_USUAL_TERMINAL = 24, 80


class Session:
    """A small machine: one set of files and one loopback, with a shell, processes, Python and the tools.

    All that runs in it may reach all else in it. What is left running stays until it is closed.
    """

    def __init__(self, link: SessionClient) -> None:
        self._link = link
        self._client = link.client
        self._state = link.state
        self.id = link.state.id
        self.labels: Mapping[str, str] = MappingProxyType(dict(link.state.labels))
        self.directory = link.state.directory
        self.files = Files(link)

    @property
    def closed(self) -> bool:
        return not self._state.is_open

    async def shell(self, line: str, **arguments: Unpack[StepArguments]) -> Result:
        """Run a line in the session's one bash, whose directory, variables, functions and jobs last."""
        return await self._client.finish(self._line(line, arguments))

    def stream_shell(
        self, line: str, **arguments: Unpack[StepArguments]
    ) -> AbstractAsyncContextManager[Events]:
        """`shell`, with its output as it happens."""
        return self._client.follow(self._line(line, arguments))

    async def run(
        self,
        command: Sequence[PathLike],
        *,
        stdin: bytes | str | None = None,
        cwd: PathLike | None = None,
        env: Mapping[str, str] | None = None,
        **arguments: Unpack[StepArguments],
    ) -> Result:
        """Run a program with these arguments, and no shell. It starts in the workspace."""
        return await self._client.finish(self._command(command, stdin, cwd, env, arguments))

    def stream_run(
        self,
        command: Sequence[PathLike],
        *,
        stdin: bytes | str | None = None,
        cwd: PathLike | None = None,
        env: Mapping[str, str] | None = None,
        **arguments: Unpack[StepArguments],
    ) -> AbstractAsyncContextManager[Events]:
        """`run`, with its output as it happens."""
        return self._client.follow(self._command(command, stdin, cwd, env, arguments))

    async def exec(self, code: str, **arguments: Unpack[StepArguments]) -> Result:
        """Run Python code. If it is cancelled or hits a limit, it is rolled back, or else interrupted."""
        state, bridge, order = self._state, self._client.bridge, self._step(code, arguments)
        runs: list[Run] = []
        try:
            return await self._client.finish(order, runs.append)
        except BaseException as error:
            if not isinstance(error, Exception) and runs and state.is_unconfirmed(runs[0]):
                await bridge.run(partial(self._client.supervisor.undo_step, runs.pop(), state), shield=True)
            raise
        finally:
            if runs and state.is_unconfirmed(runs[0]):
                bridge.soon(partial(state.confirm, runs[0]))

    def stream(self, code: str, **arguments: Unpack[StepArguments]) -> AbstractAsyncContextManager[Events]:
        """`exec`, with its output and progress as they happen."""
        return self._client.follow(self._step(code, arguments))

    async def call(
        self, tool: str, params: Mapping[str, Any] | None = None, **arguments: Unpack[StepArguments]
    ) -> Result:
        """Run a tool, whose module stays loaded for this session."""
        return await self._client.finish(self._tool_call(tool, params, arguments))

    def stream_call(
        self, tool: str, params: Mapping[str, Any] | None = None, **arguments: Unpack[StepArguments]
    ) -> AbstractAsyncContextManager[Events]:
        """`call`, with its events as they happen."""
        return self._client.follow(self._tool_call(tool, params, arguments))

    async def spawn(
        self,
        command: Sequence[PathLike],
        *,
        cwd: PathLike | None = None,
        env: Mapping[str, str] | None = None,
        terminal: bool | tuple[int, int] = False,
        timeout: float | None = None,
        separate_stderr: bool = False,
        wait_for_reader: bool = False,
    ) -> Process:
        """Start a program, and go on beside it. It has no time limit but `timeout`.

        `terminal` may be its rows and columns. Output that is not read in time is dropped, the oldest first,
        unless the program is to `wait_for_reader`.
        """
        link, started = self._link, list[SpawnedProcess]()

        def make_spawn() -> SpawnedProcess:
            size = _USUAL_TERMINAL if terminal is True else terminal or None
            if not isinstance(size, tuple | None) or len(size or _USUAL_TERMINAL) != 2:
                raise checks.invalid(
                    f"terminal={terminal!r:.50} is not a size", "Pass True, or (rows, columns)."
                )
            defaults = {"TERM": "xterm-256color"} if size else {}
            made = self._make_command(command, None, cwd, env, {"timeout": timeout}, defaults)
            request = link.admission.spawn(
                made,
                timeout is not None,
                terminal=size and checks.check_terminal_size(*size),
                keeps_stderr=bool(separate_stderr),
                waits_for_reader=bool(wait_for_reader),
            )
            return SpawnedProcess(link.state.machine, request)

        async def start() -> None:
            subject = link.subject("process", program_of(command))
            process = await self._client.dispatcher.admit(subject, make_spawn)
            perform = partial(self._client.dispatcher.run, subject, seat=Seat(link.state, process))
            self._client.supervisor.nursery.start_soon(process.perform, perform)
            started.append(process)
            await process.until_started()

        try:
            await self._client.bridge.run(start)
        except BaseException:
            if started:
                await self._client.bridge.run(started[0].kill, shield=True)
            raise
        return Process(started[0], self._client.bridge)

    async def expose(self, port: int, *, timeout: float | None = None) -> int:
        """Make one of the session's TCP ports reachable on the host's 127.0.0.1. Returns the host's port.

        It waits for something to listen there: five seconds, or `timeout`.
        """
        link = self._link

        async def work() -> int:
            def make_request() -> Any:
                return link.admission.exposure(port, link.inherit({"timeout": timeout}), link.workspace)

            return await self._client.dispatcher.expose(
                link.subject("port", str(port)), make_request, link.state, port
            )

        return await self._client.bridge.run(work)

    async def background(self) -> Result:
        """The new output and denials of what lines and commands have left running."""

        async def work() -> Result:
            self._state.home.check_alive()
            return self._state.home.take_background()

        return await self._client.bridge.run(work)

    async def close(self) -> None:
        """End all that runs in the session, and wait until it has gone. Its temporary files go too."""
        await self._link.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _line(self, line: str, arguments: StepArguments) -> Order:
        checks.check_keywords(arguments, StepArguments)
        link, shell = self._link, self._state.shell
        return Order(
            link.subject("shell"),
            lambda: link.admission.shell_line(line, link.inherit(arguments), link.workspace),
            lambda _: Seat(link.state, shell, shell.turn),
        )

    def _command(
        self,
        command: Sequence[PathLike],
        stdin: object,
        cwd: PathLike | None,
        env: Any,
        arguments: StepArguments,
    ) -> Order:
        checks.check_keywords(arguments, StepArguments)
        return Order(
            self._link.subject("command", program_of(command)),
            lambda: self._make_command(command, stdin, cwd, env, arguments, {}),
            lambda _: Seat(self._state, JobExecutor(self._state.machine)),
        )

    def _make_command(
        self,
        command: Sequence[PathLike],
        stdin: object,
        cwd: PathLike | None,
        env: Mapping[str, str] | None,
        arguments: StepArguments,
        default_env: dict[str, str],
    ) -> Command:
        inherited = self._link.inherit(arguments)
        inherited["env"] = {**default_env, **(inherited.get("env") or {}), **checks.check_env(env)}
        return self._link.admission.command(command, stdin, cwd, inherited, self._link.workspace)

    def _step(self, code: str, arguments: StepArguments) -> Order:
        checks.check_keywords(arguments, StepArguments)
        link, interpreter = self._link, self._state.interpreter
        return Order(
            link.subject("step"),
            lambda: link.admission.step(code, link.inherit(arguments), link.workspace),
            lambda _: Seat(link.state, interpreter, interpreter.turn),
        )

    def _tool_call(self, name: str, params: Mapping[str, Any] | None, arguments: StepArguments) -> Order:
        checks.check_keywords(arguments, StepArguments)
        link, tools = self._link, self._client.supervisor.tools
        return Order(
            link.subject("call", name),
            lambda: link.admission.tool_call(
                checks.find_tool(tools, name), params, link.inherit(arguments), link.workspace
            ),
            lambda request: Seat(
                link.state, worker := link.state.worker_for_tools(request.plan), worker.turn
            ),
        )


async def open_session(
    client: Client, arguments: Arguments, labels: Mapping[str, str] | None, idle_timeout: float | None
) -> Session:
    supervisor, dispatcher = client.supervisor, client.dispatcher
    links: list[SessionClient] = []

    def close_soon(state: SessionState, ending: SandboxError | None) -> None:
        supervisor.nursery.start_soon(dispatcher.close_session, state, ending)

    async def close_when_idle(state: SessionState, seconds: float) -> None:
        await state.until_idle(seconds)
        message = f"the session was closed after {seconds:g}s without use"
        ending = CallRefused("cave_sandbox_closed", message, "Open a new one, with a longer idle_timeout.")
        close_soon(state, ending)

    async def start() -> Session:
        checks.check_seconds(idle_timeout, "idle_timeout")
        checked = checks.check_labels(labels)
        opening = await dispatcher.admit(None, partial(supervisor.admission.opening, arguments))
        state = SessionState(supervisor.new_environment(opening.workspace), checked)
        links.append(SessionClient(client, state, opening.workspace, arguments))
        await dispatcher.open_session(Run(opening), state)
        state.home.on_loss = lambda: close_soon(state, state.home.ending)
        if idle_timeout is not None:
            state.home.tasks.start_soon(lambda: close_when_idle(state, idle_timeout))
        return Session(links[0])

    try:
        return await client.bridge.run(start)
    except BaseException:
        if links:
            await links[0].close()
        raise
