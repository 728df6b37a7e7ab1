"""The supervisor's hold on a session's saved state.

The worker keeps a sleeping copy of itself from before each step. To roll back, the cell kills all but that
copy, which takes over on a new channel. The worker replaces the copy only when it is told that the step
stands, which is once the caller has the result. So a reply that races with a limit or a cancellation
changes nothing.

Where the copy cannot stand in for the worker, the step is interrupted first. Where a worker has to be killed
and there is no usable copy, a new one starts among the same files.
"""

from __future__ import annotations

import marshal
import os
import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import attrs
import trio

from ..errors import SandboxError
from ..linux.processes import poll_one
from ..wire import packets
from ..wire.frames import ASK_COPY, CAN_STAND_IN, WAKE_COPY, frame
from . import endings, step_endings
from .cell import Cell, CellGone
from .exchange import Exchange
from .gate import Gate
from .interrupting import interrupt_step
from .job import Job
from .transcript import Transcript

_SAVE_PATIENCE = 10.0  # seconds for a fork, which a thread that holds the interpreter's lock can hold up
_ANSWER_PATIENCE = 2.0  # seconds for the copy to say whether it can stand in
_STEP_STANDS = frame(marshal.dumps({}))
Said = list[tuple[Any, ...]]


class Savepoint:
    _cell: Cell
    _gate: Gate
    job: Job  # of waiting for a save
    _opening: Job

    def __init__(self) -> None:
        self.is_saved = False
        self.unconfirmed: Job | None = None  # it has finished, and its caller has yet to get the result
        self.ending: SandboxError | None = None  # why there will be no more steps
        self.aftermath = ""  # what became of the last step that was stopped, until the caller has been told
        self._steps = 0  # those that stand: the sleeping copy must hold as many
        self._report: dict[str, Any] = {}  # the worker's, on its last save
        self._rescue: socket.socket | None = None  # leads to the copy

    async def begin(self, job: Job, cell: Cell, gate: Gate) -> Exchange:
        """Send the opening request, and wait for the first save."""
        job.request["credentials"] = list(job.secrets)
        self._opening, self._cell, self._gate = job, cell, gate
        self.job = attrs.evolve(job, request={})  # later saves are the worker's own doing
        return await self._open(gate.transcript)

    async def _open(self, transcript: Transcript) -> Exchange:
        self.close()
        self._rescue, theirs = socket.socketpair()
        self._rescue.setblocking(False)
        self.is_saved, self._steps, self._opening.descriptors = False, 0, [theirs.fileno()]
        with theirs:
            return await self._await_save(transcript, is_first=True)

    def close(self) -> None:
        if self._rescue:
            self._rescue.close()

    def check_alive(self) -> None:
        if self.ending:
            raise type(self.ending)(self.ending.code, self.ending.message, self.ending.hint)

    def confirm(self, job: Job | None) -> None:
        """The step stands, so the worker may replace its copy."""
        if job and job is self.unconfirmed and not self.ending:
            self._steps, self.is_saved, self.unconfirmed = self._steps + 1, False, None
            with suppress(OSError):  # the next step finds out
                packets.send_bytes(self._cell.worker.channel, _STEP_STANDS)

    async def settle(self, job: Job, transcript: Transcript) -> bool:
        """Wait until the state is saved, restoring a worker that has died. False if `job` was stopped."""
        self.check_alive()
        self.confirm(self.unconfirmed)
        if self.aftermath not in ("", step_endings.ROLLED_BACK):
            transcript.write("stderr", step_endings.note_of_stopping(self.aftermath))
        self.aftermath = ""
        exchange = await self._await_save(transcript, job)
        if exchange.has_failed or not (self.is_saved or job.stopped):
            await self.restore(exchange.limit, transcript, exchange)
        elif self._report.get("children") and job.kind == "step":
            said, _ = await self.ask("count", until="counted")
            for message in said:
                exchange.hear(message)
            if exchange.has_failed:
                await self.restore(exchange.limit, transcript, exchange)
        self.check_alive()  # it may have been closed meanwhile
        return not job.stopped

    async def restore(
        self, limit: str | None, transcript: Transcript, exchange: Exchange | None = None
    ) -> None:
        """After a death between steps."""
        await self._roll_back(transcript, exchange)
        transcript.write("stderr", step_endings.note_of_restoring(limit, self.aftermath))
        self.aftermath = ""

    async def _await_save(
        self, transcript: Transcript, waiting: Job | None = None, *, is_first: bool = False
    ) -> Exchange:
        exchange = Exchange(self._opening if is_first else self.job, self._cell, transcript, self._gate)
        if not is_first:
            exchange.pump()
        try:
            if not (exchange.is_over or self.is_saved):
                async with trio.open_nursery() as nursery:
                    nursery.cancel_scope.relative_deadline = _SAVE_PATIENCE
                    if waiting:
                        waiting.stoppable(nursery.cancel_scope)
                    await exchange.run(nursery)
                if not exchange.is_over:
                    exchange.pump()  # it may have been the host that took so long
        finally:
            if exchange.reply:
                self._report = exchange.reply
                self.is_saved = exchange.reply.get("steps") == self._steps
        return exchange

    async def stop_step(self, job: Job, exchange: Exchange, transcript: Transcript) -> Said:
        """Roll the step back or interrupt it. Returns what the cell said up to the step's end."""
        self.unconfirmed = None
        if job.stopped == "closed":
            self.ending = self.ending or endings.closed()
        said: Said = []
        obstacle = None
        with self._uninterrupted():
            if exchange.can_be_interrupted and not self.ending:
                said, _ = await self.ask("halt", until="halted")
                obstacle = await self._find_obstacle(*said[-1][1:4]) if said else None
            tidying = Exchange(self.job, self._cell, transcript, self._gate)
            if obstacle and await interrupt_step(self._cell, exchange, tidying):
                self.aftermath, self.unconfirmed = step_endings.interrupted(obstacle), job
                self.confirm(job)
                return said
            last_words = await self._roll_back(transcript, exchange, was_interrupted=bool(obstacle))
        return said or last_words

    async def _find_obstacle(self, has_worker: bool, has_copy: bool, has_earlier_processes: bool) -> object:
        """Why the step should be interrupted rather than rolled back, if it should."""
        if not has_worker:
            return None
        if obstacle := "processes" if has_earlier_processes else self._report.get("obstacle"):
            return obstacle
        if not (has_copy and self._rescue):
            return "gone"
        with suppress(OSError), trio.move_on_after(_ANSWER_PATIENCE):
            with suppress(BlockingIOError):
                self._rescue.recv(1 << 16)  # an answer that came too late
            packets.send_bytes(self._rescue, ASK_COPY)
            await trio.lowlevel.wait_readable(self._rescue)
        with suppress(OSError):
            return None if self._rescue.recv(1) == CAN_STAND_IN else "files"
        return "gone"

    async def _roll_back(
        self, transcript: Transcript, exchange: Exchange | None, *, was_interrupted: bool = False
    ) -> Said:
        """Kill all but the sleeping copy, and wake that. Returns what the cell said meanwhile."""
        self.is_saved, self.unconfirmed = False, None
        said: Said = []
        with self._uninterrupted():
            try:
                said, copy = await self._kill_all(spare_copy=not self.ending)
                if exchange:
                    worker = self._cell.worker
                    exchange.status = worker.exit[0] if worker.exit else exchange.status
                    exchange.drain(and_cell=False)
                if self.ending or not said:
                    packets.close_all([] if copy is None else [copy])
                    await self.lose("its sandbox died")
                elif copy is None:
                    obstacle = self._report.get("obstacle")
                    await self._restart(transcript, obstacle if obstacle in ("pool", "fork") else "gone")
                elif await self._wake(copy, transcript):
                    self.aftermath = step_endings.killed(
                        was_interrupted=was_interrupted,
                        has_closed_files=bool(self._report.get("closed")),
                        has_cut=bool(self._report.get("cut")),
                    )
                else:
                    await self._kill_all(spare_copy=False)
                    await self._restart(transcript, "stale")
            except (CellGone, trio.ClosedResourceError):
                await self.lose("its sandbox died")
            except OSError as error:
                await self.lose(f"the host could not restore it: {error}")
        return said

    async def _wake(self, copy: int, transcript: Transcript) -> bool:
        assert self._rescue
        with self._cell.replace_worker(copy) as channel:
            packets.send_bytes(self._rescue, WAKE_COPY, [channel.fileno()])
        return not (await self._await_save(transcript)).has_failed and self.is_saved

    async def _restart(self, transcript: Transcript, obstacle: object) -> None:
        await self._cell.restart_worker()
        if (await self._open(transcript)).has_failed or not self.is_saved:
            await self.lose(f"{step_endings.explain(obstacle)}, and a new interpreter did not start")
        self.aftermath = step_endings.restarted(obstacle)

    async def _kill_all(self, *, spare_copy: bool) -> tuple[Said, int | None]:
        """With the copy's pidfd, if it lives."""
        said, copy = await self.ask("roll back", spare_copy, until="rolled back")
        self._cell.worker.kill()  # by taking the copy's name, it may be the one that was spared
        if said:
            await self._cell.wait_for_exit_report()
        if copy and poll_one(copy[0], select.POLLIN):  # it has exited
            os.close(copy.pop())
            await self.ask("roll back", False, until="rolled back")
        return said, copy[0] if copy else None

    async def ask(self, *question: object, until: str) -> tuple[Said, list[int]]:
        """Nothing, if the cell has gone."""
        with self._uninterrupted(), suppress(CellGone):
            return await self._cell.ask(*question, until=until)
        return [], []

    async def lose(self, cause: str) -> SandboxError:
        self.ending = self.ending or step_endings.lost(cause)
        with trio.CancelScope(shield=True):
            await self._cell.end(measure=False)
            await self._cell.wait_for_exit_report()
        return self.ending

    @contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        """No shield holds against Ctrl-C in trio's main task, and half a rollback must not pass for one."""
        try:
            with trio.CancelScope(shield=True):
                yield
        except KeyboardInterrupt:
            self.ending = self.ending or step_endings.lost("Ctrl-C came while a step was being ended")
            self._cell.tell("roll back", True)  # which kills whatever the step started
            raise
