"""The supervisor's side of a session."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from contextlib import suppress

import attrs

from ... import loops
from ...errors import CallRefused, SandboxError
from ...policy.compiling.plan import Plan
from ...results import Result
from .. import failures
from ..environment import Environment
from ..executor import Executor
from ..request import OpenSession
from ..run import Run
from ..runtime import runtime_key
from .home import Home
from .kept_worker import KeptWorker, wait_for_guard
from .machine import Machine
from .ports import Ports
from .shell import Shell


class SessionState:
    """A kept environment, and the executors that last with it.

    Its first cell holds the files and the loopback, and runs the jobs. Python and the tools each get a cell
    of their own that joins it, so that each is held to its own plan, and can be lost alone.
    """

    home: Home
    machine: Machine
    shell: Shell
    ports: Ports
    interpreter: KeptWorker

    def __init__(self, environment: Environment, labels: Mapping[str, str]) -> None:
        self.id = os.urandom(8).hex()
        self.labels = labels
        self.is_open = False
        self._environment = environment
        self._tools: dict[Hashable, KeptWorker] = {}
        self._tools_by_plan: dict[Plan, KeptWorker] = {}
        self._runs = 0
        self._changes = loops.WaitQueue()
        self._ending = loops.Semaphore(1)

    async def open(self, background: loops.Nursery, run: Run) -> Result:
        opening = run.request
        assert isinstance(opening, OpenSession)
        with run.stoppable(loops.cancel_scope()):
            lease = await self._environment.take_home(opening)
            self.home = Home(self._environment, lease, background, [opening.plan, opening.steps_plan])
            self.machine = Machine(self.home)
            self.shell, self.ports = Shell(self.machine), Ports(self.machine)
            self.interpreter = KeptWorker(self.machine, serves_tools=False)
            self._workspace_identity = self._identify_workspace()
            self.is_open = True
            return Result()
        raise failures.closed()

    @property
    def directory(self) -> str:
        return self._environment.workspace.host_path or self.home.cell.workspace

    def _identify_workspace(self) -> tuple[int, int] | None:
        """The session's cells keep the folder that was there, even once it has another name, or none."""
        with suppress(OSError):
            if path := self._environment.workspace.host_path:
                return (status := os.stat(path)).st_dev, status.st_ino
        return None

    def worker_for_tools(self, plan: Plan) -> KeptWorker:
        """Tools share one, and so their modules' state, if their cells would be alike."""
        if (worker := self._tools_by_plan.get(plan)) is None:
            limits = attrs.evolve(plan.rules.limits, timeout=0, output=0, message=0)
            key = runtime_key(plan), plan.rules.network, limits
            worker = self._tools[key] = self._tools.get(key) or KeptWorker(self.machine, serves_tools=True)
            self._tools_by_plan[plan] = worker
        return worker

    async def perform(self, executor: Executor, run: Run) -> Result:
        home = self.home
        home.check_alive()
        if self._workspace_identity != self._identify_workspace():
            raise CallRefused(
                "cave_sandbox_workspace_denied",
                f"the workspace {self.directory!r} has been replaced since the session opened",
                "Open a new session on it.",
            )
        self._runs += 1
        try:
            if run.request.runs_in_background:
                return await self._environment.run(run, executor)
            with home.in_use():
                if run.request.has_output:
                    home.give_notices(run.transcript)
                return await self._environment.run(run, executor)
        except CallRefused:
            home.check_alive()  # if it was stopped as the session ended, that says why
            raise
        finally:
            self._runs -= 1
            self._changes.wake_all()

    def is_unconfirmed(self, run: Run) -> bool:
        """Whether this step has finished, and can still be undone."""
        return (savepoint := self.interpreter.savepoint) is not None and savepoint.unconfirmed is run

    def confirm(self, run: Run) -> None:
        """The caller has the step's outcome."""
        if savepoint := self.interpreter.savepoint:
            savepoint.confirm(run)

    async def undo(self, run: Run) -> None:
        """The caller was cancelled. If the step had finished by then, it is stopped all the same."""
        if self.is_unconfirmed(run) and not self.home.ending and self.interpreter.turn.try_acquire():
            self._runs += 1
            try:
                await self.interpreter.undo(run)
            finally:
                self.interpreter.turn.release()
                self._runs -= 1
                self._changes.wake_all()

    async def until_idle(self, seconds: float) -> None:
        home = self.home
        while home.users or loops.current_time() < home.last_used + seconds:
            await loops.sleep(seconds if home.users else home.last_used + seconds - loops.current_time())

    def refuse_more(self, ending: SandboxError | None = None) -> None:
        if self.is_open:
            self.home.ending = self.home.ending or ending or failures.closed(CallRefused, "session")

    async def end(self) -> None:
        """Once its runs have been stopped. Returns when nothing that the session started still runs."""
        with loops.cancel_scope(shield=True):
            async with self._ending:
                while self._runs:
                    await self._changes.wait()
                if self.is_open:
                    self.ports.close()
                    for worker in (self.interpreter, *self._tools.values()):
                        await worker.end()
                    with suppress(OSError):
                        await self.machine.end()
                    await wait_for_guard(self.home.cell)
                    self.release()

    def release(self) -> None:
        """Give its cells back."""
        if self.is_open:
            self.is_open = False
            self.home.ending = self.home.ending or failures.closed()
            self.ports.close()
            self.shell.close()
            for worker in (self.interpreter, *self._tools.values()):
                worker.close()
            self.machine.close()
            self._environment.dismiss_guests()
            self._environment.workspace.close()
            self.home.release()
