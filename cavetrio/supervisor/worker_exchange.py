"""The exchange with a cell's own worker."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

from .. import loops
from ..wire import cell_messages as messages
from ..wire.message import Message
from . import failures
from .exchange import Exchange
from .links.cell import CellGone, CellHandle
from .links.proxy import ProxyLink
from .links.request_writer import RequestWriter
from .run import Run

M = TypeVar("M", bound=Message)

_MESSAGES_AT_A_TIME = 1000  # more than the cell's link holds, yet a flood cannot keep us from the deadline


class WorkerExchange(Exchange):
    """Sends a worker its request, and answers its questions to the host."""

    def __init__(self, run: Run, cell: CellHandle, proxy: ProxyLink, nursery: loops.Nursery) -> None:
        super().__init__(run, cell, proxy, nursery, cell.events, cell.worker.frames, cell.unheard)
        self._writer = RequestWriter(cell.worker.channel, nursery)

    @classmethod
    def finished(cls, run: Run, cell: CellHandle, proxy: ProxyLink, nursery: loops.Nursery) -> WorkerExchange:
        """One for a step whose reply has been read already."""
        exchange = cls(run, cell, proxy, nursery)
        exchange._reply = {"type": "value"}
        return exchange

    @property
    def can_be_interrupted(self) -> bool:
        """Whether the worker lives, and its channel is in order."""
        return not (self._has_died or self._fault or self._writer.is_busy)

    async def run(self) -> None:
        """Send the request, and serve it until it is over or its time is up."""
        request, cell = self._request, self.cell
        if cell.is_behind:
            with loops.move_on_after(request.timeout) as waiting:
                await cell.catch_up()
            if waiting.cancelled_caught:
                return
        began = self._last_served = time.monotonic()
        if request.is_timed:
            # First, or a stall of the host between the two would leave the work unwatched.
            cell.tell(messages.Begin(began, began + request.timeout))
        self._send(lambda writer: writer.send_request(request))
        await self.serve_until(began + request.timeout if request.is_timed else math.inf)
        if not self.is_over:
            self.end_tasks()

    def after_interrupt(self, nursery: loops.Nursery) -> WorkerExchange:
        """One that waits for this step's last frame. Its questions to the host all fail."""
        rest = WorkerExchange(self._run, self.cell, self._proxy, nursery)
        rest._has_started, rest._reply, rest._is_interrupted = self._has_started, self._reply, True
        self._is_interrupted = True
        if self._is_asking_host:
            rest._refuse_host_call()
        return rest

    async def ask(self, question: Message, answer: type[M]) -> M | None:
        """Ask the cell, and hear all that it says up to its answer. None if it has gone."""
        try:
            answered, _ = await self.cell.ask(question, answer)
        except CellGone:
            self.note_lost_cell()
            return None
        finally:
            self.hear_backlog()
        self._hear(answered)
        return answered

    def _resume(self, deadline: float) -> None:
        self.cell.tell(messages.Resume(deadline))

    def _on_readable(self, descriptor: int) -> None:
        cell, worker = self.cell, self.cell.worker
        if descriptor == worker.channel.fileno():
            self._read_channel(worker.channel)
        elif descriptor in (worker.stdout, worker.stderr):
            self._read_output(descriptor, "stdout" if descriptor == worker.stdout else "stderr")
        elif descriptor == worker.report.fileno():
            self._read_report()
        elif descriptor == cell.link.fileno():
            self._read_cell()
        elif descriptor == cell.proxy_link.fileno():
            self._proxy.accept()
        elif cell.name_server:
            self._proxy.answer_query(cell.name_server)

    def drain(self, *, and_cell: bool) -> None:
        """Take what was written before the end. It is bounded, since a session's processes go on writing."""
        cell = self.cell
        wanted = cell.worker.stdout, cell.worker.stderr, and_cell and cell.link.fileno()
        for descriptor, _ in cell.events.poll(0):
            if descriptor in wanted:
                self._on_readable(descriptor)

    def _send(self, send: Callable[[RequestWriter], None]) -> None:
        try:
            send(self._writer)
        except BlockingIOError:
            self._fault = failures.invalid_output("the worker asks without reading the answers")
            self.end_tasks()

    def _take_host_call(self, frame: dict[str, Any]) -> bool:
        if self._is_interrupted:
            self._refuse_host_call()
            return True
        if self._is_asking_host or self._writer.is_busy:
            return False
        self._is_asking_host = True
        parts = (failures.field(frame, *each) for each in (("name", str), ("args", list), ("kwargs", dict)))
        self._nursery.start_soon(self._answer_host_call, *parts)
        return True

    async def _answer_host_call(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> None:
        message = await self._request.host_functions.answer(name, arguments, keywords, self._limits.message)
        # A step may have been stopped meanwhile, and the worker then no longer waits for this answer.
        if not (self.is_over or self._is_interrupted) and self._frames is self.cell.worker.frames:
            self._is_asking_host, self._last_served = False, time.monotonic()
            self._send(lambda writer: writer.send(message))

    def _refuse_host_call(self) -> None:
        answer = {"code": "cave_sandbox_host_function_failed", "message": "the step was interrupted"}
        self._send(lambda writer: writer.send(answer))

    def _read_report(self) -> None:
        (worker := self.cell.worker).read_report()
        if worker.has_exited:
            self._on_death(worker.exit.status if worker.exit else None)

    def _on_death(self, status: int | None) -> None:
        self._read_channel(self.cell.worker.channel)
        self._has_died, self._status = True, status
        if self._frames.is_mid_frame and not (self._reply or self._fault):
            self._fault = failures.invalid_output("it ended in the middle of a frame")

    def _read_cell(self) -> None:
        try:
            for _ in range(_MESSAGES_AT_A_TIME):
                self._hear(self.cell.receive_nowait()[0])
        except BlockingIOError:
            return
        except CellGone:
            self.note_lost_cell()

    def _hear(self, message: Message) -> None:
        if isinstance(message, messages.CopyExited):
            self._on_death(message.status)
        else:
            super()._hear(message)
