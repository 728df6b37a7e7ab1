"""The supervisor of one sandbox."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import loops
from ..errors import PolicyError, SandboxError
from ..linux import landlock
from ..policy.compiling.plan import Plan
from ..results import Result, Tool
from ..workspace import Workspace
from . import arguments, failures
from .admission import Admission
from .endings.conclude import conclude
from .environment import Environment
from .executor import Executor
from .fresh_worker import FreshWorker
from .host_functions import HostFunctions
from .links.keeper import KeeperHandle
from .outcome import Stopped
from .run import Run
from .runtime import Common, Runtimes, group_by_runtime
from .setup import Options, Setup

if TYPE_CHECKING:
    from .sessions.state import SessionState

_SPARE_CELLS = 8


class Seat(NamedTuple):
    """Where in a session a request runs."""

    session: SessionState
    executor: Executor
    turn: loops.Semaphore | None = None  # if that serves one request at a time


class Supervisor:
    """Owns a sandbox's runtimes and sessions, and gives each run a slot. `serve` must run beside the rest."""

    setup: Setup
    admission: Admission
    nursery: loops.Nursery

    def __init__(self, options: Options, host_functions: HostFunctions) -> None:
        self.options = options
        self.host_functions = host_functions
        self.tools: Mapping[str, Tool] = {}
        self._slots = loops.Semaphore(options.concurrency)
        self._runtimes: Runtimes | None = None
        self._runs: dict[Run, SessionState | None] = {}
        self._sessions: set[SessionState] = set()
        self._busy = 0  # tasks that closing must wait for
        self._is_serving = self._is_closing = False
        self._changes = loops.WaitQueue()  # of the three above
        self._owner = os.getpid()

    async def serve(self) -> None:
        """Hold the keepers and pools until `close`. Returns when every process has gone."""
        # Shielded, so that a cancelled caller's calls can finish cleaning up before the keepers go.
        with loops.cancel_scope(shield=True):
            try:
                async with loops.open_nursery() as self.nursery:
                    self._is_serving = True
                    self._changes.wake_all()
                    try:
                        await self._until(lambda: self._is_closing)
                    finally:
                        with loops.cancel_scope(shield=True):
                            await self._wind_up()
            finally:
                if self._runtimes:
                    await self._runtimes.wait_closed()

    async def _wind_up(self) -> None:
        self._is_closing = True
        for run in self._runs:
            run.stop("closed")
        await self._until(lambda: not self._busy)
        if self._runtimes:
            self._runtimes.close()
        while self._sessions:
            self._sessions.pop().release()
        self.nursery.cancel_scope.cancel()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changes.wait()

    def close(self) -> None:
        self._is_closing = True
        self._changes.wake_all()

    @property
    def is_ours(self) -> bool:
        """False in a fork of the host."""
        return os.getpid() == self._owner

    def check_open(self) -> None:
        if self._is_closing or not self.is_ours:
            raise failures.closed()

    @contextmanager
    def holding_open(self) -> Iterator[None]:
        """Make closing wait for this block."""
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            if self._is_closing:
                self._changes.wake_all()

    async def open(self, prepare: Callable[[], Setup]) -> None:
        """`prepare` is called in a thread."""
        await loops.checkpoint_if_cancelled()
        await self._until(lambda: self._is_serving or self._is_closing)
        self.check_open()
        if not landlock.kernel_abi():
            raise failures.cannot_confine("this kernel has no Landlock")
        try:
            with self.holding_open():
                runtimes, first, keeper = await self._set_up(prepare)
            await runtimes.of(first).keeper(keeper)
        except OSError as error:
            raise failures.host_exhausted(error) from None
        if self.options.entry is not None:
            await self._describe()

    async def _set_up(self, prepare: Callable[[], Setup]) -> tuple[Runtimes, Plan, KeeperHandle]:
        def work() -> tuple[Setup, dict[Hashable, list[Plan]]]:
            return (setup := prepare()), group_by_runtime(setup.plans.values())

        keeper = KeeperHandle()  # first, so that its interpreter starts while the policy is compiled
        try:
            self.setup, groups = await loops.in_thread(work)
        except BaseException:
            await keeper.aclose()
            raise
        setup, options = self.setup, self.options
        self.admission = Admission(setup, options.secrets, self.host_functions)
        common = Common(setup.level, self.nursery, options.concurrency + _SPARE_CELLS, options.observer)
        self._runtimes = Runtimes(groups, common)
        return (
            self._runtimes,
            setup.plan_for_commands() if options.entry is None else setup.plan_for_entry(),
            keeper,
        )

    async def _describe(self) -> None:
        described = (await self.run(Run(self.admission.describe()))).value
        try:
            listed = failures.field({"tools": described}, "tools", dict)
            self.tools = MappingProxyType({name: _read_tool(name, fields) for name, fields in listed.items()})
        except failures.BadReply as error:
            raise failures.invalid_output(str(error)) from None
        for name, origin in self.setup.policy.tool_origins.items():
            if name not in self.tools:
                message = f"{origin}: the policy has settings for {name!r}, but the entry has no such tool"
                hint = arguments.unknown_tool_hint(name, list(self.tools))
                raise PolicyError("cave_sandbox_profile_invalid", message, hint)

    def run(self, run: Run, seat: Seat | None = None) -> Awaitable[Result]:
        """Run a request in a session's environment, or else in a disposable one."""
        if seat is None:
            environment = self.new_environment(run.request.workspace)
            return self._in_turn(
                run, None, [self._slots], lambda: environment.run(run, FreshWorker(environment))
            )
        # The turn comes first, so that requests that wait for one another hold no slot.
        queues = [seat.turn] if seat.turn else []
        if self.options.max_concurrency and not run.request.runs_in_background:
            queues.append(self._slots)
        return self._in_turn(run, seat.session, queues, partial(seat.session.perform, seat.executor, run))

    def new_environment(self, workspace: Workspace) -> Environment:
        assert self._runtimes
        return Environment(workspace, self._runtimes)

    async def open_session(self, run: Run, session: SessionState) -> None:
        self._sessions.add(session)
        try:
            await self._in_turn(run, session, [], partial(session.open, self.nursery, run))
        finally:
            if not session.is_open:
                self._sessions.discard(session)

    async def undo_step(self, run: Run, session: SessionState) -> None:
        with self.holding_open():
            await session.undo(run)

    async def close_session(self, session: SessionState, ending: SandboxError | None = None) -> None:
        """Returns once nothing that the session started still runs."""
        session.refuse_more(ending)
        for run, owner in self._runs.items():
            if owner is session:
                run.stop("closed")
        with self.holding_open():
            await session.end()
        self._sessions.discard(session)

    async def _in_turn(
        self,
        run: Run,
        session: SessionState | None,
        queues: list[loops.Semaphore],
        perform: Callable[[], Awaitable[Result]],
    ) -> Result:
        await loops.checkpoint_if_cancelled()
        self.check_open()
        held: list[loops.Semaphore] = []
        self._runs[run] = session
        try:
            with self.holding_open():
                for queue in queues:
                    if not (queue.try_acquire() or await _wait_for(queue, run)):
                        if session:
                            session.home.check_alive()
                        return conclude(run, Stopped(run.stopped or "closed", had_worker=False))
                    held.append(queue)
                return await perform()
        except (BaseExceptionGroup, OSError) as error:
            raise _for_the_caller(error) from None
        finally:
            del self._runs[run]
            for queue in held:
                queue.release()


def _for_the_caller(error: BaseException) -> BaseException:
    """Our error, or the caller's own cancellation or KeyboardInterrupt, out of a nursery's group."""
    if not isinstance(error, BaseExceptionGroup):
        return failures.host_exhausted(error) if isinstance(error, OSError) else error
    rest = error.split(loops.cancellation_type())[1]
    if rest and len(rest.exceptions) > 1 and rest.split(OSError)[1]:
        return rest
    return _for_the_caller((rest or error).exceptions[0])


async def _wait_for(queue: loops.Semaphore, run: Run) -> bool:
    """False if the run was stopped first."""
    with run.stoppable(loops.cancel_scope()):
        await queue.acquire()
        return True
    return False


def _read_tool(name: str, fields: Any) -> Tool:
    kinds = {
        "description": str,
        "input_schema": dict,
        "output_schema": dict | None,
        "effect": str,
        "timeout": int | float | None,
    }
    tool = Tool(name, **{key: failures.field(fields, key, kind) for key, kind in kinds.items()})
    if tool.timeout is not None and (tool.timeout is True or not tool.timeout > 0):
        raise failures.BadReply("a tool's timeout is not a positive number")
    if tool.effect not in ("read", "write", "external"):
        raise failures.BadReply("a tool's effect is unknown")
    return tool
