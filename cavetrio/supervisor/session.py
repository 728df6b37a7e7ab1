"""A session: one worker that serves step after step, and outlasts a step that has to be stopped."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import trio

from ..errors import CallRefused, SandboxError
from ..results import Result, Usage
from . import endings, files, step_endings
from .call import collect_files, note_guard_refusals, run_call
from .cell import Cell
from .exchange import Exchange
from .gate import Gate
from .job import Job
from .savepoint import Said, Savepoint
from .transcript import Transcript

if TYPE_CHECKING:
    from .core import Supervisor
    from .lane import Lane
    from .pool import Pool
    from .requests import Arguments, StepArguments

_QUICK = 0.002  # seconds, in which a step cannot get far past any limit


class SessionState:
    _lane: Lane
    _pool: Pool
    _cell: Cell
    _gate: Gate

    def __init__(self, supervisor: Supervisor, arguments: Arguments) -> None:
        self._supervisor = supervisor
        self._arguments = arguments
        self.name = os.urandom(8).hex()
        self.turn = trio.Semaphore(1)
        self.is_open = False
        self._files = files.Workspace()
        self._borrower: Lane | None = None  # of its scratch space, for commands
        self._connections = trio.CancelScope()
        self._saved = Savepoint()
        self.check_alive = self._saved.check_alive
        self._unreported: Transcript | None = None  # for the next step, of what happened between steps

    def inherit(self, arguments: StepArguments) -> Arguments:
        """A step's arguments, with the session's workspace, variables and secrets."""
        self.check_alive()
        return {**self._arguments, **arguments}

    async def open(self) -> None:
        supervisor = self._supervisor

        def make_job() -> Job:
            supervisor.check_open()
            lane = self._lane = supervisor.lane("sessions", supervisor.setup.policy.sessions)
            return supervisor.make_job(lane, "save", "the session", {}, self._arguments)

        job = await supervisor.admit("save", None, make_job, self)
        self._arguments["workspace"] = job.workspace  # resolved once
        self._token = trio.lowlevel.current_trio_token()
        await supervisor.run(job, self._start)

    @trio.lowlevel.enable_ki_protection
    async def _start(self, job: Job, transcript: Transcript) -> Result:
        with job.stoppable():
            self._pool, self._cell = await job.lane.take(job.workspace, imports_late=True)
            self.is_open = True
            self._supervisor.on_close.add(self._release)
            with trio.CancelScope(shield=True):
                nursery = await self._supervisor.nursery.start(self._hold_connections)
            self._gate = Gate(job, self._cell, transcript, nursery)
            exchange = await self._saved.begin(job, self._cell, self._gate)
            if not self._saved.is_saved:
                endings.conclude(job, exchange, transcript, Usage(), {})
                raise endings.invalid_output("the session did not start afresh")
            return Result()
        raise endings.closed()

    async def _hold_connections(self, task_status: trio.TaskStatus[trio.Nursery]) -> None:
        """They belong to the session, so that one step can use what another has opened."""
        with self._connections:
            async with trio.open_nursery() as nursery:
                task_status.started(nursery)
                await trio.sleep_forever()

    @trio.lowlevel.enable_ki_protection
    async def step(self, job: Job, transcript: Transcript) -> Result:
        self._gate.turn_to(job, transcript)
        if self._unreported:
            transcript.write("stdout", self._unreported.read("stdout"))
            transcript.write("stderr", self._unreported.read("stderr"))
            transcript.note_masked(*self._unreported.masked)
            self._unreported = None
        if not await self._saved.settle(job, transcript):
            return endings.conclude(job, None, transcript, Usage(), {})
        await self._cell.settle_guards()
        job.known_files = self._files
        exchange = Exchange(job, self._cell, transcript, self._gate)
        exchange.has_started = not job.request["files"]  # nothing else can be refused
        try:
            usage = await self._run_step(job, exchange, transcript)
        finally:
            await note_guard_refusals(job, self._cell, transcript)
        with trio.CancelScope(shield=True):
            made = await collect_files(job, self._cell, exchange, transcript)
            if exchange.has_lost_cell:
                await self._saved.lose("its sandbox died")
            await exchange.mask_if_large()
        if job.listener:
            self._saved.confirm(job)  # a stream keeps its result for whoever asks
        try:
            return endings.conclude(job, exchange, transcript, usage, made)
        except SandboxError as error:
            aftermath, self._saved.aftermath = self._saved.aftermath, ""
            raise step_endings.reword(error, self._saved.ending, aftermath) from None

    async def run_command(self, job: Job, transcript: Transcript) -> Result:
        """In a cell of its own, under the rules for commands, with this session's scratch space."""
        self._unreported = self._unreported or Transcript(self._saved.job)
        if not await self._saved.settle(job, self._unreported):
            return endings.conclude(job, None, transcript, Usage(), {})
        job.borrow_scratch, job.known_files, self._borrower = self._lend_scratch, self._files, job.lane
        return await run_call(job, transcript)

    async def _lend_scratch(self) -> int:
        said, scratch = await self._saved.ask("lend", until="lent")
        if any(message[0] in ("limit", "exited") for message in said):
            assert self._unreported
            limit = next((message[1] for message in said if message[0] == "limit"), None)
            await self._saved.restore(limit, self._unreported)
        if not scratch:
            raise await self._saved.lose("its sandbox died")
        return scratch[0]

    async def _run_step(self, job: Job, exchange: Exchange, transcript: Transcript) -> Usage:
        """However this exits, the step has either finished within its limits or been stopped."""
        cell, began = self._cell, time.monotonic()
        cpu_before = cell.worker.cpu_seconds() or 0.0
        async with trio.open_nursery() as nursery:
            job.stoppable(nursery.cancel_scope)
            try:
                await exchange.run(nursery)
            finally:
                wall_seconds = time.monotonic() - began
                cpu_after, peak = cell.worker.measure() or (cpu_before, 0)
                job.usage = Usage(wall_seconds, max(cpu_after - cpu_before, 0.0), peak)
                if nursery.child_tasks:
                    nursery.cancel_scope.cancel()
                await self._end_step(job, exchange, transcript, job.usage)
        return job.usage

    async def _end_step(
        self, job: Job, exchange: Exchange, transcript: Transcript, workers_own: Usage
    ) -> None:
        said: Said = []
        if exchange.reply:
            if _could_have_passed_a_limit(job, exchange.reply, workers_own):
                said, _ = await self._saved.ask("measure", until="measured")
                exchange.has_died |= not said
                for message in said:
                    exchange.hear(message)
            else:
                self._cell.tell("rest")
            exchange.drain(and_cell=True)
        if exchange.reply and not exchange.has_failed:
            self._saved.unconfirmed = job
        else:
            said += (last_words := await self._saved.stop_step(job, exchange, transcript))
            exchange.reply = None
            for message in last_words:
                if message[0] != "exited":  # that death is our own doing
                    exchange.hear(message)
        for message in said:
            if message[0] in ("measured", "limit", "halted", "rolled back"):
                *_, cpu_seconds, peak = message
                usage = job.usage or workers_own
                job.usage = Usage(
                    usage.wall_seconds,
                    max(usage.cpu_seconds, cpu_seconds),
                    max(usage.peak_memory_bytes, peak),
                )

    def confirm_soon(self, job: Job) -> None:
        """The caller has a step's outcome. From any thread, and it does not wait for the save."""
        if self._saved.unconfirmed is job:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._saved.confirm, job)

    def can_undo(self, job: Job) -> bool:
        return self._saved.unconfirmed is job

    async def undo(self, job: Job) -> None:
        """Its caller was cancelled. If the step had finished by then, it is stopped all the same."""
        if self._saved.unconfirmed is job and self.turn.value and not self._saved.ending:
            self.turn.acquire_nowait()
            self._supervisor.jobs.add(job)
            try:
                self._unreported = self._unreported or Transcript(self._saved.job)
                finished = Exchange(job, self._cell, self._unreported, self._gate)
                finished.reply = {"type": "value"}
                await self._saved.stop_step(job, finished, self._unreported)
            finally:
                self.turn.release()
                self._supervisor.forget(job)

    @trio.lowlevel.enable_ki_protection
    async def close(self) -> None:
        """Returns once nothing that the session started still runs."""
        self._saved.ending = endings.closed(CallRefused, "session")
        for job in self._supervisor.jobs:
            if job.session is self:
                job.stop("closed")
        with trio.CancelScope(shield=True):
            async with self.turn:
                if self.is_open:
                    self._supervisor.on_close.discard(self._release)  # not while the cell is being ended
                    await self._cell.end(measure=False)
                    await self._cell.guard_refusals()
                    self._release()

    def _release(self) -> None:
        self._supervisor.on_close.discard(self._release)
        self._saved.ending = self._saved.ending or endings.closed()
        if self.is_open:
            self.is_open = False
            self._connections.cancel()
            self._saved.close()
            if self._borrower:
                self._borrower.give_back(self._lend_scratch)
            self._pool.release(self._cell)


def _could_have_passed_a_limit(job: Job, reply: dict[str, Any], workers_own: Usage) -> bool:
    """Asking the cell takes longer than a small step. What this lets by, the cell finds between steps."""
    return (
        workers_own.wall_seconds > _QUICK
        or reply["type"] != "value"
        or 2 * workers_own.peak_memory_bytes > job.lane.plan.rules.limits.memory  # the copy counts too
    )
