"""The API that hosts use, the same under trio and asyncio."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar, Unpack

import trio

from ..errors import CallRefused
from ..policy import PolicySource
from ..results import Event, Result, Tool
from ..supervisor.core import Supervisor
from ..supervisor.host_functions import HostFunctions, call_here
from ..supervisor.job import Job, Kind
from ..supervisor.requests import Arguments, PathLike, StepArguments, check_keywords
from ..supervisor.setup import Options
from ..supervisor.stream import Stream

if TYPE_CHECKING:
    from ..audit.log import AuditTarget
    from ..supervisor.session import SessionState

T = TypeVar("T")


class Runner(Protocol):
    """Runs work where the supervisor lives. Shielded work is not cancelled with its caller."""

    async def __call__(self, work: Callable[[], Awaitable[T]], *, shield: bool = False) -> T: ...


class Events:
    """A running call's events, in order. The last is the result; a failure is raised in its place."""

    def __init__(self, stream: Stream, run: Runner) -> None:
        self._stream = stream
        self._run = run

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        stream = self._stream
        while True:
            has_concluded = stream.has_concluded  # read first: the supervisor's thread may be adding the end
            try:
                event = stream.ready.popleft()
            except IndexError:
                pass
            else:
                if isinstance(event, Event):
                    return event
                raise event
            if has_concluded:
                raise StopAsyncIteration
            try:
                await self._run(stream.refill)
            except CallRefused:
                if not stream.has_concluded:  # otherwise the sandbox has just closed, and the end is ready
                    raise

    async def cancel(self) -> Result:
        """End the call, and return its result so far."""
        await self._run(self._stream.stop, shield=True)
        return self._stream.result()


@asynccontextmanager
async def _streaming(run: Runner, start: Callable[[], Awaitable[Stream]]) -> AsyncIterator[Events]:
    started: list[Stream] = []

    async def begin() -> None:
        started.append(await start())

    try:
        await run(begin)
        yield Events(started[0], run)
    finally:
        if started and not started[0].has_concluded:
            await run(started[0].stop, shield=True)


def _program(command: object) -> object:
    return command[0] if isinstance(command, list | tuple) and command else None


class Session:
    """A Python interpreter whose variables and files last from step to step. Steps take turns."""

    def __init__(self, supervisor: Supervisor, state: SessionState, run: Runner) -> None:
        self._supervisor = supervisor
        self._state = state
        self._run = run

    async def exec(self, code: str, **arguments: Unpack[StepArguments]) -> Result:
        """Run `code`. If it is cancelled or hits a limit, it is rolled back, or else interrupted."""
        check_keywords(arguments, StepArguments)
        state = self._state
        jobs: list[Job] = []

        async def work() -> Result:
            jobs.append(await self._admit(code, arguments))
            return await self._supervisor.run(jobs[0], state.step)

        try:
            return await self._run(work)
        except BaseException as error:
            if not isinstance(error, Exception) and jobs and state.can_undo(jobs[0]):
                await self._run(partial(state.undo, jobs.pop()), shield=True)
            raise
        finally:
            if jobs:
                state.confirm_soon(jobs[0])

    def _admit(self, code: str, arguments: StepArguments) -> Awaitable[Job]:
        make_job = partial(self._supervisor.step_job, self._state, code, arguments)
        return self._supervisor.admit("step", None, make_job, self._state)

    def stream(self, code: str, **arguments: Unpack[StepArguments]) -> AbstractAsyncContextManager[Events]:
        """`exec`, with its output and progress as they happen."""
        check_keywords(arguments, StepArguments)

        async def start() -> Stream:
            return Stream(self._supervisor, await self._admit(code, arguments), self._state.step)

        return _streaming(self._run, start)

    async def run(
        self,
        command: Sequence[PathLike],
        *,
        stdin: bytes | str | None = None,
        cwd: PathLike | None = None,
        **arguments: Unpack[StepArguments],
    ) -> Result:
        """Run a command among the session's files, under the policy's rules for commands."""
        check_keywords(arguments, StepArguments)
        supervisor, state = self._supervisor, self._state

        def make_job() -> Job:
            return supervisor.command_job(command, stdin, cwd, state.inherit(arguments))

        async def work() -> Result:
            job = await supervisor.admit("run", _program(command), make_job, state)
            return await supervisor.run(job, state.run_command)

        return await self._run(work)


class Sandbox:
    """Made by `open_sandbox`. Any number of tasks may use it at once."""

    def __init__(self, supervisor: Supervisor, run: Runner) -> None:
        self._supervisor = supervisor
        self._run = run

    @property
    def tools(self) -> Mapping[str, Tool]:
        return self._supervisor.tools

    @property
    def isolation(self) -> str:
        return self._supervisor.setup.level.name

    async def call(
        self, tool: str, params: Mapping[str, Any] | None = None, **arguments: Unpack[Arguments]
    ) -> Result:
        """Run one tool in a fresh worker."""
        check_keywords(arguments, Arguments)
        return await self._finish(lambda: self._supervisor.tool_job(tool, params, arguments), "call", tool)

    async def run(
        self,
        command: Sequence[PathLike],
        *,
        stdin: bytes | str | None = None,
        cwd: PathLike | None = None,
        **arguments: Unpack[Arguments],
    ) -> Result:
        """Run a program with these arguments, and no shell. A non-zero `exit_code` is not an error."""
        check_keywords(arguments, Arguments)
        return await self._finish(
            lambda: self._supervisor.command_job(command, stdin, cwd, arguments), "run", _program(command)
        )

    def stream(
        self, tool: str, params: Mapping[str, Any] | None = None, **arguments: Unpack[Arguments]
    ) -> AbstractAsyncContextManager[Events]:
        """`call`, with its events as they happen. Leaving the block ends the call."""
        check_keywords(arguments, Arguments)
        return self._follow(lambda: self._supervisor.tool_job(tool, params, arguments), "call", tool)

    def stream_run(
        self,
        command: Sequence[PathLike],
        *,
        stdin: bytes | str | None = None,
        cwd: PathLike | None = None,
        **arguments: Unpack[Arguments],
    ) -> AbstractAsyncContextManager[Events]:
        """`run`, with its events as they happen. Leaving the block ends the command."""
        check_keywords(arguments, Arguments)
        return self._follow(
            lambda: self._supervisor.command_job(command, stdin, cwd, arguments), "run", _program(command)
        )

    @asynccontextmanager
    async def session(
        self,
        *,
        workspace: PathLike | None = None,
        env: Mapping[str, str] | None = None,
        secrets: Mapping[str, str] | None = None,
    ) -> AsyncIterator[Session]:
        """Start a Python interpreter that keeps its state. Leaving the block ends all that it started."""
        from ..supervisor.session import SessionState

        state = SessionState(self._supervisor, {"workspace": workspace, "env": env, "secrets": secrets})
        try:
            await self._run(state.open)
            yield Session(self._supervisor, state, self._run)
        finally:
            if state.is_open:
                await self._run(state.close, shield=True)

    def _finish(self, make_job: Callable[[], Job], kind: Kind, subject: object) -> Awaitable[Result]:
        async def work() -> Result:
            return await self._supervisor.run(await self._supervisor.admit(kind, subject, make_job))

        return self._run(work)

    def _follow(
        self, make_job: Callable[[], Job], kind: Kind = "run", subject: object = None
    ) -> AbstractAsyncContextManager[Events]:
        async def start() -> Stream:
            return Stream(self._supervisor, await self._supervisor.admit(kind, subject, make_job))

        return _streaming(self._run, start)


@asynccontextmanager
async def open_sandbox(
    entry: PathLike | None = None,
    *,
    policy: PolicySource = None,
    root: PathLike | None = None,
    ceiling: PolicySource = None,
    secrets: Mapping[str, str] | None = None,
    host_functions: Mapping[str, Callable[..., Any]] | None = None,
    lock: PathLike | None = None,
    max_concurrency: int | None = None,
    audit: AuditTarget | None = None,
) -> AsyncIterator[Sandbox]:
    """Open a sandbox for the tools in `entry`, a file or a package folder, and for commands and sessions.

    `policy` and `ceiling` are each a path, a preset's name, a mapping or a `Policy`. `lock` is a file
    from `cavetrio build`, and any drift from it is refused. `audit` is a JSON Lines file, or a function,
    that gets a record of each call. Leaving the block ends the calls in flight, and waits until every
    process has gone.
    """
    options = Options(
        entry, policy, root, ceiling, dict(secrets or {}), max_concurrency, lock=lock, audit=audit
    )
    if trio.lowlevel.in_trio_task():
        supervisor = Supervisor(options, HostFunctions(host_functions or {}, call_here))
        hosting: AbstractAsyncContextManager[Runner] = _in_this_task_tree(supervisor)
    else:
        from .asyncio_host import beside_asyncio, on_running_loop

        supervisor = Supervisor(options, HostFunctions(host_functions or {}, on_running_loop()))
        hosting = beside_asyncio(supervisor)
    async with hosting as run:
        await run(supervisor.open)
        yield Sandbox(supervisor, run)


@asynccontextmanager
async def _in_this_task_tree(supervisor: Supervisor) -> AsyncIterator[Runner]:
    async def run(work: Callable[[], Awaitable[T]], *, shield: bool = False) -> T:
        return await work()  # work that must not be cancelled shields itself

    failure: BaseException | None = None
    try:
        async with trio.open_nursery() as nursery:
            try:
                with trio.CancelScope(shield=True):  # a cancelled `start` would wait for the task to end
                    await nursery.start(supervisor.serve)
                yield run
            except BaseException as error:
                failure = error  # raised outside, or the nursery would wrap the caller's error in a group
            finally:
                supervisor.close()
    except BaseException:
        if failure is None or isinstance(failure, trio.Cancelled):
            raise  # that cancellation may be the nursery's own, after a fault in the supervisor
    if failure is not None:
        raise failure
