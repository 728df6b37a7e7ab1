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
from functools import partial
from typing import Any

import attrs

from ... import loops
from ...errors import SandboxError
from ...linux.processes import poll_one
from ...wire import cell_messages as messages
from ...wire import packets
from ...wire.frames import ASK_COPY, CAN_STAND_IN, WAKE_COPY, frame
from .. import failures
from ..endings import steps
from ..links.cell import CellGone, CellHandle
from ..links.proxy import ProxyLink
from ..request import AwaitSave, OpenWorker, Request
from ..run import Run
from ..transcript import Transcript
from ..worker_exchange import WorkerExchange
from .interrupting import interrupt_step

_SAVE_PATIENCE = 10.0  # seconds for a fork, which a thread that holds the interpreter's lock can hold up
_ANSWER_PATIENCE = 2.0  # seconds for the copy to say whether it can stand in
_STEP_STANDS = frame(marshal.dumps({}))


class Savepoint:
    """Keeps an interpreter's sleeping copy in step with what its caller knows, and falls back on it."""

    def __init__(self, opening: OpenWorker, cell: CellHandle, proxy: ProxyLink) -> None:
        self._opening = opening
        self._awaiting = AwaitSave(**attrs.asdict(opening, recurse=False))
        self._cell = cell
        self._proxy = proxy
        self.is_saved = False
        self.unconfirmed: Run | None = None  # it has finished, and its caller has yet to get the result
        self.ending: SandboxError | None = None  # why there will be no more steps
        self._aftermath = ""  # what became of the last step that was stopped, until the caller has been told
        self._steps = 0  # those that stand: the sleeping copy must hold as many
        self._report: dict[str, Any] = {}  # the worker's, on its last save
        self._rescue: socket.socket | None = None  # leads to the copy

    async def open(self, transcript: Transcript) -> WorkerExchange:
        """Send a new worker the opening request, and wait for its first save."""
        self.close()
        self._rescue, theirs = socket.socketpair()
        self._rescue.setblocking(False)
        self.is_saved, self._steps = False, 0
        with theirs:
            return await self._await_save(
                transcript, attrs.evolve(self._opening, descriptors=[theirs.fileno()])
            )

    def close(self) -> None:
        if self._rescue:
            self._rescue.close()

    def take_aftermath(self) -> str:
        aftermath, self._aftermath = self._aftermath, ""
        return aftermath

    def confirm(self, run: Run | None) -> None:
        """The step stands, so the worker may replace its copy."""
        if run and run is self.unconfirmed and not self.ending:
            self._steps, self.is_saved, self.unconfirmed = self._steps + 1, False, None
            with suppress(OSError):  # the next step finds out
                packets.send_bytes(self._cell.worker.channel, _STEP_STANDS)

    async def settle(self, transcript: Transcript, nursery: loops.Nursery) -> None:
        """Before a step: wait until the state is saved, restoring a worker that has died."""
        if self.ending:
            return
        self.confirm(self.unconfirmed)
        if (aftermath := self.take_aftermath()) not in ("", steps.ROLLED_BACK):
            transcript.write(
                "stderr", steps.note_of_stopping(aftermath, serves_tools=self._opening.serves_tools)
            )
        exchange = self._exchange(transcript, nursery)
        self._note_report(exchange, pump=True)
        if not (exchange.is_over or self.is_saved):
            exchange = await self._await_save(transcript)
        if self.is_saved and self._report.get("children") and not exchange.has_failed:
            with self._uninterrupted():
                await exchange.ask(messages.Count(), messages.Counted)
        if exchange.has_failed or not self.is_saved:
            await self._roll_back(transcript, exchange)
            transcript.write("stderr", steps.note_of_restoring(exchange.limit, self.take_aftermath()))

    def _exchange(
        self, transcript: Transcript, nursery: loops.Nursery, request: Request | None = None
    ) -> WorkerExchange:
        return WorkerExchange(Run(request or self._awaiting, transcript), self._cell, self._proxy, nursery)

    async def _await_save(self, transcript: Transcript, opening: Request | None = None) -> WorkerExchange:
        async with loops.open_nursery() as nursery:
            nursery.cancel_scope.deadline = loops.current_time() + max(
                _SAVE_PATIENCE, opening.timeout if opening else 0
            )
            exchange = self._exchange(transcript, nursery, opening)
            try:
                await exchange.run()
            finally:
                # It may have been the host that took so long.
                self._note_report(exchange, pump=not exchange.is_over)
                exchange.end_tasks()
        return exchange

    def _note_report(self, exchange: WorkerExchange, *, pump: bool) -> None:
        if pump:
            exchange.pump()
        if exchange.reply:
            self._report = exchange.reply
            self.is_saved = exchange.reply.get("steps") == self._steps

    async def measure_step(self, exchange: WorkerExchange) -> None:
        with self._uninterrupted():
            await exchange.ask(messages.Measure(), messages.Measured)

    async def stop_step(self, run: Run, exchange: WorkerExchange, transcript: Transcript) -> None:
        """Roll the step back or interrupt it."""
        self.unconfirmed = None
        if run.stopped == "closed":
            self.ending = self.ending or failures.closed()
        obstacle = None
        with self._uninterrupted():
            can_halt = exchange.can_be_interrupted and not self.ending
            if can_halt and (halted := await exchange.ask(messages.Halt(), messages.Halted)):
                obstacle = await self._find_obstacle(halted)
            if obstacle and await interrupt_step(exchange, partial(self._exchange, transcript)):
                self._aftermath, self.unconfirmed = steps.interrupted(obstacle), run
                self.confirm(run)
            else:
                await self._roll_back(transcript, exchange, was_interrupted=bool(obstacle))
        exchange.discard_reply()

    async def _find_obstacle(self, halted: messages.Halted) -> object:
        """Why the step should be interrupted rather than rolled back, if it should."""
        if not halted.has_worker:
            return None
        if obstacle := "processes" if halted.has_earlier_processes else self._report.get("obstacle"):
            return obstacle
        if not (halted.has_copy and self._rescue):
            return "gone"
        with suppress(OSError), loops.move_on_after(_ANSWER_PATIENCE):
            with suppress(BlockingIOError):
                self._rescue.recv(1 << 16)  # an answer that came too late
            packets.send_bytes(self._rescue, ASK_COPY)
            await loops.wait_readable(self._rescue)
        with suppress(OSError):
            return None if self._rescue.recv(1) == CAN_STAND_IN else "files"
        return "gone"

    async def _roll_back(
        self, transcript: Transcript, exchange: WorkerExchange, *, was_interrupted: bool = False
    ) -> None:
        """Kill all but the sleeping copy, and wake that."""
        self.is_saved, self.unconfirmed = False, None
        with self._uninterrupted():
            try:
                try:
                    copy = await self._kill_all(spare_copy=not self.ending)
                finally:
                    if was_interrupted:
                        self._cell.unheard.clear()  # the step had ended before any of that
                    exchange.hear_backlog(deaths=False)
                    exchange.drain(and_cell=False)
                if self.ending or self._opening.serves_tools:  # loading them again is left to the next call
                    packets.close_all([] if copy is None else [copy])
                    await self.lose("it was killed")
                elif copy is None:
                    obstacle = self._report.get("obstacle")
                    await self._restart(transcript, obstacle if obstacle in ("pool", "fork") else "gone")
                elif await self._wake(copy, transcript):
                    self._aftermath = steps.killed(
                        was_interrupted=was_interrupted,
                        has_closed_files=bool(self._report.get("closed")),
                        has_cut=bool(self._report.get("cut")),
                    )
                else:
                    await self._kill_all(spare_copy=False)
                    self._cell.unheard.clear()
                    await self._restart(transcript, "stale")
            except CellGone:
                await self.lose("its sandbox died")
            except OSError as error:
                await self.lose(f"the host could not restore it: {error}")

    async def _wake(self, copy: int, transcript: Transcript) -> bool:
        assert self._rescue
        with self._cell.replace_worker(copy) as channel:
            packets.send_bytes(self._rescue, WAKE_COPY, [channel.fileno()])
        return not (await self._await_save(transcript)).has_failed and self.is_saved

    async def _restart(self, transcript: Transcript, obstacle: object) -> None:
        await self._cell.restart_worker()
        if (await self.open(transcript)).has_failed or not self.is_saved:
            await self.lose(f"{steps.explain(obstacle)}, and a new interpreter did not start")
        self._aftermath = steps.restarted(obstacle)

    async def _kill_all(self, *, spare_copy: bool) -> int | None:
        """Returns the copy's pidfd, if it lives."""
        figures, copy = await self._cell.ask(messages.RollBack(spare_copy), messages.RolledBack)
        self._cell.unheard.append(figures)
        self._cell.worker.kill()  # by taking the copy's name, it may be the one that was spared
        await self._cell.wait_for_exit_report()
        if copy and poll_one(copy[0], select.POLLIN):  # it has exited
            os.close(copy.pop())
            await self._cell.ask(messages.RollBack(False), messages.RolledBack)
        return copy[0] if copy else None

    async def lose(self, cause: str) -> SandboxError:
        self.ending = self.ending or steps.lost(cause)
        with loops.cancel_scope(shield=True):
            await self._cell.end(measure=False)
            await self._cell.wait_for_exit_report()
        return self.ending

    @contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        """A shield. Ctrl-C in trio's main task passes it, and half a rollback must not count as one."""
        try:
            with loops.cancel_scope(shield=True):
                yield
        except KeyboardInterrupt:
            self.ending = self.ending or steps.lost("Ctrl-C came while a step was being ended")
            self._cell.tell(messages.RollBack(True))  # which kills whatever the step started
            raise
