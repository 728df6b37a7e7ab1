"""A session: one worker that serves step after step, and is rolled back when a step has to be killed.

The worker keeps a sleeping copy of itself from before the step. To roll back, the cell kills all but that
copy, which takes over on a new channel. The worker replaces the copy only when it is told that the step
stands, which is once the caller has the result. So a reply that races with a limit or a cancellation
changes nothing.
"""

from __future__ import annotations

import marshal
import os
import select
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import trio

from ..errors import CallRefused, SandboxError
from ..wire import packets
from ..wire.frames import frame
from . import endings, files, step_endings
from .call import collect_files, run_call
from .cell import Cell, CellGone
from .exchange import Exchange
from .gate import Gate
from .job import Job
from .result import Result, Usage
from .transcript import Transcript

if TYPE_CHECKING:
    from .core import Supervisor
    from .lane import Lane
    from .pool import Pool
    from .requests import Arguments, StepArguments

_SAVE_PATIENCE = 10.0  # seconds for a fork, which a thread that holds the interpreter's lock can hold up
_QUICK = 0.002  # seconds, in which a step cannot get far past any limit
_STEP_STANDS = frame(marshal.dumps({}))
_Said = list[tuple[Any, ...]]


class SessionState:
    _pool: Pool
    _cell: Cell
    _gate: Gate
    _saving: Job

    def __init__(self, supervisor: Supervisor, arguments: Arguments) -> None:
        self._supervisor = supervisor
        self._arguments = arguments
        self.name = os.urandom(8).hex()
        self.turn = trio.Semaphore(1)
        self.is_open = False
        self._files = files.Workspace()
        self._borrower: Lane | None = None  # of its scratch space, for commands
        self._connections = trio.CancelScope()
        self._steps = 0  # those that stand: the sleeping copy must hold as many
        self._unconfirmed: Job | None = None  # it has finished, and its caller has yet to get the result
        self._is_saved = False
        self._obstacle: object = None  # why the worker has no copy
        self._unreported: Transcript | None = None  # for the next step, of what happened between steps
        self._ending: SandboxError | None = None

    def inherit(self, arguments: StepArguments) -> Arguments:
        """A step's arguments, with the session's workspace, variables and secrets."""
        self.check_alive()
        return {**self._arguments, **arguments}

    def check_alive(self) -> None:
        if self._ending:
            raise type(self._ending)(self._ending.code, self._ending.message, self._ending.hint)

    async def open(self) -> None:
        supervisor = self._supervisor

        def make_job() -> Job:
            supervisor.check_open()
            lane = supervisor.lane("sessions", supervisor.setup.policy.sessions)
            return supervisor.make_job(lane, "save", "the session", {}, self._arguments)

        job = self._saving = await supervisor.admit("save", None, make_job, self)
        self._arguments["workspace"] = job.workspace  # resolved once
        self._token = trio.lowlevel.current_trio_token()
        await supervisor.run(job, self._start)

    @trio.lowlevel.enable_ki_protection
    async def _start(self, job: Job, transcript: Transcript) -> Result:
        self._rescue, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure, job.stoppable():
            on_failure.enter_context(self._rescue)
            self._pool, self._cell = await job.lane.take(job.workspace, imports_late=True)
            on_failure.pop_all()
            self.is_open = True
            self._supervisor.on_close.add(self._release)
            with trio.CancelScope(shield=True):
                nursery = await self._supervisor.nursery.start(self._hold_connections)
            self._gate = Gate(job, self._cell, transcript, nursery)
            job.descriptors = [theirs.fileno()]
            exchange = await self._await_save(transcript)
            job.request = {}  # later saves are the worker's own doing
            if not self._is_saved:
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
            self._unreported = None
        if not await self._settle(job, transcript):
            return endings.conclude(job, None, transcript, Usage(), {})
        job.known_files = self._files
        exchange = Exchange(job, self._cell, transcript, self._gate)
        exchange.has_started = not job.request["files"]  # nothing else can be refused
        try:
            usage = await self._run_step(job, exchange)
        finally:
            job.lane.set_aside(self._cell, transcript, has_ended=False)
        with trio.CancelScope(shield=True):
            made = await collect_files(job, self._cell, exchange, transcript)
            if exchange.has_lost_cell:
                await self._lose("its sandbox died")
            await exchange.mask_if_large()
        if job.listener:
            self._confirm(job)  # a stream keeps its result for whoever asks
        try:
            return endings.conclude(job, exchange, transcript, usage, made)
        except SandboxError as error:
            raise step_endings.reword(error, self._ending) from None

    async def run_command(self, job: Job, transcript: Transcript) -> Result:
        """In a cell of its own, under the rules for commands, with this session's scratch space."""
        self._unreported = self._unreported or Transcript(self._saving)
        if not await self._settle(job, self._unreported):
            return endings.conclude(job, None, transcript, Usage(), {})
        job.borrow_scratch, job.known_files, self._borrower = self._lend_scratch, self._files, job.lane
        return await run_call(job, transcript)

    async def _lend_scratch(self) -> int:
        said, scratch = await self._ask("lend", until="lent")
        if any(message[0] in ("limit", "exited") for message in said):
            assert self._unreported
            limit = next((message[1] for message in said if message[0] == "limit"), None)
            self._unreported.write("stderr", step_endings.note_of_restoring(limit))
            await self._roll_back()
        if not scratch:
            raise await self._lose("its sandbox died")
        return scratch[0]

    async def _run_step(self, job: Job, exchange: Exchange) -> Usage:
        """However this exits, the step has either finished within its limits or been rolled back."""
        cell, began = self._cell, time.monotonic()
        cpu_before = cell.worker.cpu_seconds() or 0.0
        async with trio.open_nursery() as nursery:
            job.stoppable(nursery.cancel_scope).deadline = trio.current_time() + job.timeout
            try:
                await exchange.run(nursery)
            finally:
                wall_seconds = time.monotonic() - began
                cpu_after, peak = cell.worker.measure() or (cpu_before, 0)
                job.usage = Usage(wall_seconds, max(cpu_after - cpu_before, 0.0), peak)
                await self._end_step(job, exchange, job.usage)
                if nursery.child_tasks:
                    nursery.cancel_scope.cancel()
        return job.usage

    async def _end_step(self, job: Job, exchange: Exchange, workers_own: Usage) -> None:
        said: _Said = []
        if exchange.reply:
            if _could_have_passed_a_limit(job, exchange.reply, workers_own):
                said, _ = await self._ask("measure", until="measured")
                exchange.has_died |= not said
                for message in said:
                    exchange.hear(message)
            else:
                self._cell.tell("rest")
            exchange.drain(and_cell=True)
        if exchange.reply and not _has_failed(exchange):
            self._unconfirmed = job
        else:
            said += (last_words := await self._roll_back(exchange))
            exchange.reply = None
            for message in last_words:
                if message[0] != "exited":  # that death is our own doing
                    exchange.hear(message)
        for message in said:
            if message[0] in ("measured", "limit", "rolled back"):
                *_, cpu_seconds, peak = message
                usage = job.usage or workers_own
                job.usage = Usage(
                    usage.wall_seconds,
                    max(usage.cpu_seconds, cpu_seconds),
                    max(usage.peak_memory_bytes, peak),
                )

    def confirm_soon(self, job: Job) -> None:
        """The caller has a step's outcome. From any thread, and it does not wait for the save."""
        if self._unconfirmed is job:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._confirm, job)

    def _confirm(self, job: Job | None) -> None:
        if job and job is self._unconfirmed and not self._ending:
            self._steps, self._is_saved, self._unconfirmed = self._steps + 1, False, None
            with suppress(OSError):  # the next step finds out
                packets.send_bytes(self._cell.worker.channel, _STEP_STANDS)

    def can_undo(self, job: Job) -> bool:
        return self._unconfirmed is job

    async def undo(self, job: Job) -> None:
        """Its caller was cancelled. If the step had finished by then, it is rolled back all the same."""
        if self._unconfirmed is job and self.turn.value and not self._ending:
            self.turn.acquire_nowait()
            self._supervisor.jobs.add(job)
            try:
                await self._roll_back()
            finally:
                self.turn.release()
                self._supervisor.forget(job)

    async def _settle(self, job: Job, transcript: Transcript) -> bool:
        """Wait until the state is saved, restoring a worker that has died. False if `job` was stopped."""
        self.check_alive()
        self._confirm(self._unconfirmed)
        with job.stoppable():
            exchange = await self._await_save(transcript)
            if _has_failed(exchange):
                transcript.write("stderr", step_endings.note_of_restoring(exchange.limit))
                await self._roll_back(exchange)
                self.check_alive()
                exchange = await self._await_save(transcript)
            if _has_failed(exchange) or not self._is_saved:
                raise await self._lose("it died or hung before its last step's state was saved")
        self.check_alive()  # it may have been closed meanwhile
        return not job.stopped

    async def _await_save(self, transcript: Transcript) -> Exchange:
        exchange = Exchange(self._saving, self._cell, transcript, self._gate)
        if not self._saving.request:
            exchange.pump()
        try:
            if not (exchange.is_over or self._is_saved):
                async with trio.open_nursery() as nursery:
                    nursery.cancel_scope.relative_deadline = _SAVE_PATIENCE
                    await exchange.run(nursery)
        finally:
            if exchange.reply:
                self._is_saved = exchange.reply.get("steps") == self._steps
                self._obstacle = exchange.reply.get("obstacle")
        return exchange

    @contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        """No shield holds against Ctrl-C in trio's main task, and half a rollback must not pass for one."""
        try:
            with trio.CancelScope(shield=True):
                yield
        except KeyboardInterrupt:
            self._ending = self._ending or step_endings.lost("Ctrl-C came while a step was being ended")
            self._cell.tell("roll back")  # which kills whatever the step started
            raise

    async def _ask(self, question: str, *, until: str) -> tuple[_Said, list[int]]:
        """Nothing, if the cell has gone."""
        with self._uninterrupted(), suppress(CellGone):
            return await self._cell.ask(question, until=until)
        return [], []

    async def _roll_back(self, exchange: Exchange | None = None) -> _Said:
        """Kill all but the sleeping copy, and wake that. Returns what the cell said meanwhile."""
        cell, worker = self._cell, self._cell.worker
        self._is_saved, self._unconfirmed = False, None
        try:
            said, copy = await self._ask("roll back", until="rolled back")
        except OSError as error:
            await self._lose(f"the host could not restore it: {error}")
            return []
        if copy:
            worker.kill()  # by taking the copy's name, it may be the one that was spared
            with self._uninterrupted():
                await cell.wait_for_exit_report()
            if _has_exited(copy[0]):
                os.close(copy.pop())
        if not copy:
            await self._lose(step_endings.why_unsaved(self._obstacle) if said else "its sandbox died")
        if exchange:
            exchange.status = worker.exit[0] if worker.exit else exchange.status
            exchange.drain(and_cell=False)
        if copy:
            try:
                with cell.replace_worker(copy[0]) as channel:
                    packets.send_bytes(self._rescue, b"+", [channel.fileno()], socket.MSG_DONTWAIT)
            except OSError as error:
                await self._lose(f"the host could not restore it: {error}")
        return said

    async def _lose(self, cause: str) -> SandboxError:
        self._ending = self._ending or step_endings.lost(cause)
        with trio.CancelScope(shield=True):
            await self._cell.end(measure=False)
            await self._cell.wait_for_exit_report()
        return self._ending

    @trio.lowlevel.enable_ki_protection
    async def close(self) -> None:
        """Returns once nothing that the session started still runs."""
        self._ending = endings.closed(CallRefused, "session")
        for job in self._supervisor.jobs:
            if job.session is self:
                job.stop("closed")
        with trio.CancelScope(shield=True):
            async with self.turn:
                if self.is_open:
                    self._supervisor.on_close.discard(self._release)  # not while the cell is being ended
                    await self._cell.end(measure=False)
                    self._saving.lane.set_aside(self._cell, None, has_ended=True)
                    self._release()

    def _release(self) -> None:
        self._supervisor.on_close.discard(self._release)
        self._ending = self._ending or endings.closed()
        if self.is_open:
            self.is_open = False
            self._connections.cancel()
            self._rescue.close()
            if self._borrower:
                self._borrower.give_back(self._lend_scratch)
            self._pool.release(self._cell)


def _has_exited(process: int) -> bool:
    watch = select.poll()
    watch.register(process, select.POLLIN)
    return bool(watch.poll(0))


def _has_failed(exchange: Exchange) -> bool:
    return bool(exchange.limit or exchange.fault or exchange.has_died)


def _could_have_passed_a_limit(job: Job, reply: dict[str, Any], workers_own: Usage) -> bool:
    """Asking the cell takes longer than a small step. What this lets by, the cell finds between steps."""
    return (
        workers_own.wall_seconds > _QUICK
        or reply["type"] != "value"
        or 2 * workers_own.peak_memory_bytes > job.lane.plan.rules.limits.memory  # the copy counts too
    )
