"""A session: one worker that serves step after step, and is rolled back when a step has to be killed.

After each step the worker forks a sleeping copy of itself. To roll back, the cell kills all but that copy,
and the copy takes over on a new channel.
"""

from __future__ import annotations

import socket
import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import attrs
import trio

from ..errors import SandboxError, WorkerFailed
from ..wire import packets
from . import endings, files
from .call import run_call
from .cell import Cell, CellGone
from .exchange import Exchange
from .gate import Gate
from .job import Job
from .result import Result, Usage
from .transcript import Transcript

if TYPE_CHECKING:
    from .core import Supervisor
    from .pool import Pool
    from .requests import Arguments, StepArguments

_SAVE_PATIENCE = 10.0  # seconds for a fork, and for a restored copy to show that its libraries still work


class SessionState:
    _pool: Pool
    _cell: Cell
    _gate: Gate

    def __init__(self, supervisor: Supervisor, arguments: Arguments) -> None:
        self._supervisor = supervisor
        self._arguments = arguments
        self._files = files.Workspace()
        self._turn = trio.Lock()
        self._steps = 0  # finished ones: the sleeping copy must hold as many
        self._is_saved = False
        self.is_open = False
        self._ending: SandboxError | None = None
        self._connections = trio.CancelScope()
        self._running: Job | None = None

    def inherit(self, arguments: StepArguments) -> Arguments:
        """A step's arguments, with the session's workspace, variables and secrets."""
        return {**self._arguments, **arguments}

    async def open(self) -> None:
        supervisor = self._supervisor
        supervisor.check_open()
        lane = supervisor.lane("sessions", supervisor.setup.policy.sessions)
        job = supervisor.make_job(lane, "save", "the session", {}, self._arguments)
        self._arguments["workspace"] = job.workspace  # resolved once
        await supervisor.run(job, self._start)

    async def _start(self, job: Job, transcript: Transcript) -> Result:
        self._rescue, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(self._rescue)
            with job.stoppable() as waiting:
                self._pool, self._cell = await job.lane.take(job.workspace, imports_late=True)
            if waiting.cancelled_caught:
                raise endings.closed()
            on_failure.pop_all()
            self.is_open = True
            self._supervisor.on_close.add(self._release)
            with trio.CancelScope(shield=True):
                nursery = await self._supervisor.nursery.start(self._hold_connections)
            self._gate = Gate(job, self._cell, transcript, nursery)
            job.descriptors = [theirs.fileno()]
            await self._settle(job, transcript)
        return Result()

    async def _hold_connections(self, task_status: trio.TaskStatus[trio.Nursery]) -> None:
        """They belong to the session, so that one step can use what another has opened."""
        with self._connections:
            async with trio.open_nursery() as nursery:
                task_status.started(nursery)
                await trio.sleep_forever()

    @trio.lowlevel.enable_ki_protection
    async def step(self, job: Job, transcript: Transcript) -> Result:
        async with self._turn:
            self._claim(job, transcript)
            try:
                await self._settle(attrs.evolve(job, kind="save", request={}), transcript)
                return await self._run_step(job, transcript)
            finally:
                self._running = None

    async def run_command(self, job: Job, transcript: Transcript) -> Result:
        """In a cell of its own, under the rules for commands, with this session's scratch space."""
        async with self._turn:
            self._claim(job, transcript)
            job.borrow_scratch, job.known_files = self._lend_scratch, self._files
            try:
                return await run_call(job, transcript)
            finally:
                self._running = None

    def _claim(self, job: Job, transcript: Transcript) -> None:
        if self._ending:
            raise type(self._ending)(self._ending.code, self._ending.message, self._ending.hint)
        self._running = job
        if job.kind == "step":
            self._gate.job, self._gate.transcript = job, transcript

    async def _lend_scratch(self) -> int:
        try:
            with trio.CancelScope(shield=True):
                said, (scratch,) = await self._cell.ask("lend", until="lent")
        except CellGone:
            raise await self._lose("its sandbox died") from None
        if any(message[0] in ("limit", "exited") for message in said):
            await self._roll_back()
        return scratch

    async def _settle(self, job: Job, transcript: Transcript) -> None:
        """Wait until the state is saved. If the worker has died since its last step, restore it first."""
        for _ in ("as it is", "restored"):
            exchange = Exchange(job, self._cell, transcript, self._gate)
            if not job.request:
                exchange.pump()
            if not (exchange.is_over or self._is_saved):
                async with trio.open_nursery() as nursery:
                    nursery.cancel_scope.relative_deadline = _SAVE_PATIENCE
                    await exchange.run(nursery)
                    nursery.cancel_scope.cancel()
            if exchange.reply:
                if exchange.reply.get("steps") != self._steps:
                    break
                self._is_saved = True
            if self._is_saved and not (exchange.limit or exchange.fault or exchange.has_died):
                return
            if job.request or not exchange.is_over:
                break
            await self._roll_back()
            if self._ending:
                break
        raise await self._lose("its last state could not be restored")

    async def _run_step(self, job: Job, transcript: Transcript) -> Result:
        cell, began = self._cell, time.monotonic()
        exchange = Exchange(job, cell, transcript, self._gate)
        cpu_before, _ = spent = cell.worker.measure() or (0.0, 0)
        async with trio.open_nursery() as nursery:
            job.stoppable(nursery.cancel_scope).deadline = trio.current_time() + job.timeout
            try:
                await exchange.run(nursery)
            finally:
                wall_seconds = time.monotonic() - began
                spent = cell.worker.measure() or spent
                if exchange.reply:
                    exchange.drain(and_cell=True)
                    self._steps, self._is_saved = self._steps + 1, False
                if exchange.reply and not exchange.limit:
                    cell.tell("rest")
                else:
                    self._steps -= bool(exchange.reply)
                    await self._roll_back(exchange)
                if nursery.child_tasks:
                    nursery.cancel_scope.cancel()
        made = await self._files.collect(job, cell.scratch, transcript)
        usage = Usage(wall_seconds, max(spent[0] - cpu_before, 0.0), spent[1])
        return endings.conclude(job, exchange, transcript, usage, made)

    async def _roll_back(self, exchange: Exchange | None = None) -> None:
        """Kill all but the sleeping copy, and wake that."""
        cell = self._cell
        said: list[tuple[Any, ...]] = []
        copy: list[int] = []
        self._is_saved = False
        with trio.CancelScope(shield=True):
            try:
                said, copy = await cell.ask("roll back", until="rolled back")
                await cell.wait_for_exit_report()
            except CellGone:
                await cell.end(measure=False)
        if exchange:
            exchange.status = cell.worker.exit[0] if cell.worker.exit else exchange.status
            for message in said:
                exchange.hear(message)
            exchange.drain(and_cell=False)
        if not copy:
            self._ending = self._ending or _lost("no saved state was left to restore")
            return
        with cell.replace_worker(copy[0]) as channel, suppress(OSError):  # the next step finds out
            packets.send_bytes(self._rescue, b"+", [channel.fileno()], socket.MSG_DONTWAIT)

    async def _lose(self, cause: str) -> SandboxError:
        self._ending = self._ending or _lost(cause)
        with trio.CancelScope(shield=True):
            await self._cell.end(measure=False)
        return self._ending

    async def close(self) -> None:
        """Returns once nothing that the session started still runs."""
        self._ending = endings.closed(what="session")
        if self._running:
            self._running.stop("closed")
        with trio.CancelScope(shield=True):
            async with self._turn:
                if self.is_open:
                    self._supervisor.on_close.discard(self._release)  # not while the cell is being ended
                    await self._cell.end(measure=False)
                    self._release()

    def _release(self) -> None:
        self._supervisor.on_close.discard(self._release)
        self._ending = self._ending or endings.closed()
        if self.is_open:
            self.is_open = False
            self._connections.cancel()
            self._rescue.close()
            self._pool.release(self._cell)


def _lost(cause: str) -> SandboxError:
    hint = "Open a new session. State cannot be restored once native threads, such as polars's, have run."
    return WorkerFailed("cave_sandbox_session_lost", f"the session was lost: {cause}", hint)
