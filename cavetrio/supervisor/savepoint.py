"""The supervisor's hold on a session's saved state.

The worker keeps a sleeping copy of itself from before each step. To roll back, the cell kills all but that
copy, which takes over on a new channel. The worker replaces the copy only when it is told that the step
stands, which is once the caller has the result. So a reply that races with a limit or a cancellation
changes nothing.
"""

from __future__ import annotations

import marshal
import os
import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import trio

from ..errors import SandboxError
from ..linux.processes import poll_one
from ..wire import packets
from ..wire.frames import frame
from . import step_endings
from .cell import Cell, CellGone
from .exchange import Exchange
from .gate import Gate
from .job import Job
from .transcript import Transcript

_SAVE_PATIENCE = 10.0  # seconds for a fork, which a thread that holds the interpreter's lock can hold up
_STEP_STANDS = frame(marshal.dumps({}))
Said = list[tuple[Any, ...]]


class Savepoint:
    _cell: Cell
    _gate: Gate
    _rescue: socket.socket  # wakes the copy
    job: Job  # of opening the session, and then of waiting for each save

    def __init__(self) -> None:
        self.is_saved = False
        self.unconfirmed: Job | None = None  # it has finished, and its caller has yet to get the result
        self.ending: SandboxError | None = None  # why there will be no more steps
        self._steps = 0  # those that stand: the sleeping copy must hold as many
        self._obstacle: object = None  # why the worker has no copy

    async def begin(self, job: Job, cell: Cell, gate: Gate, rescue: socket.socket) -> Exchange:
        """Send the opening request, and wait for the first save."""
        self.job, self._cell, self._gate, self._rescue = job, cell, gate, rescue
        exchange = await self._await_save(gate.transcript)
        job.request = {}  # later saves are the worker's own doing
        return exchange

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
        exchange = await self._await_save(transcript, job)
        if exchange.has_failed:
            transcript.write("stderr", step_endings.note_of_restoring(exchange.limit))
            await self.roll_back(exchange)
            self.check_alive()
            exchange = await self._await_save(transcript, job)
        if exchange.has_failed or not (self.is_saved or job.stopped):
            raise await self.lose("it died or hung before its last step's state was saved")
        self.check_alive()  # it may have been closed meanwhile
        return not job.stopped

    async def _await_save(self, transcript: Transcript, waiting: Job | None = None) -> Exchange:
        exchange = Exchange(self.job, self._cell, transcript, self._gate)
        if not self.job.request:
            exchange.pump()
        try:
            if not (exchange.is_over or self.is_saved):
                async with trio.open_nursery() as nursery:
                    nursery.cancel_scope.relative_deadline = _SAVE_PATIENCE
                    if waiting:
                        waiting.stoppable(nursery.cancel_scope)
                    await exchange.run(nursery)
        finally:
            if exchange.reply:
                self.is_saved = exchange.reply.get("steps") == self._steps
                self._obstacle = exchange.reply.get("obstacle")
        return exchange

    async def roll_back(self, exchange: Exchange | None = None) -> Said:
        """Kill all but the sleeping copy, and wake that. Returns what the cell said meanwhile."""
        self.is_saved, self.unconfirmed = False, None
        said: Said = []
        try:
            said, copy = await self._kill_all_but_the_copy()
            if copy is None:
                await self.lose(step_endings.why_unsaved(self._obstacle) if said else "its sandbox died")
            if exchange:
                worker = self._cell.worker
                exchange.status = worker.exit[0] if worker.exit else exchange.status
                exchange.drain(and_cell=False)
            if copy is not None:
                with self._cell.replace_worker(copy) as channel:
                    packets.send_bytes(self._rescue, b"+", [channel.fileno()], socket.MSG_DONTWAIT)
        except OSError as error:
            await self.lose(f"the host could not restore it: {error}")
        return said

    async def _kill_all_but_the_copy(self) -> tuple[Said, int | None]:
        """With the copy's pidfd, if it lives."""
        said, copy = await self.ask("roll back", until="rolled back")
        if copy:
            self._cell.worker.kill()  # by taking the copy's name, it may be the one that was spared
            with self._uninterrupted():
                await self._cell.wait_for_exit_report()
            if poll_one(copy[0], select.POLLIN):  # it has exited
                os.close(copy.pop())
        return said, copy[0] if copy else None

    async def ask(self, question: str, *, until: str) -> tuple[Said, list[int]]:
        """Nothing, if the cell has gone."""
        with self._uninterrupted(), suppress(CellGone):
            return await self._cell.ask(question, until=until)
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
            self._cell.tell("roll back")  # which kills whatever the step started
            raise
