"""One request to a worker, and all that happens until it answers. Nothing that a worker sends is trusted."""

from __future__ import annotations

import math
import os
import reprlib
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import trio

from ..errors import SandboxError
from ..results import Event, Progress
from ..wire import codec
from ..wire.frames import BrokenFrame, OversizedFrame
from . import denials, endings
from .cell import Cell, CellGone
from .gate import Gate
from .job import Job
from .outbox import LARGEST_PIPE, USUAL_PIPE, Outbox, widen
from .threads import in_thread
from .transcript import Stream, Transcript

_MESSAGES_AT_A_TIME = 1000  # more than the cell's link holds, yet a flood cannot keep us from the deadline
_HEARTBEAT = 0.1  # seconds between the signs of life that show when a stall of the host began
_ENVELOPE = 1 << 17  # a failure's report always fits, however low the message limit
# The frames that end a job: before the worker has said that the user's function has started, and after.
_REPLIES = {
    "describe": (("tools", "import_failed"), ()),
    "call": (("refused", "import_failed"), ("value", "raised", "unsendable")),
    "run": (("refused", "exited"), ()),
    "step": (("refused",), ("value", "raised")),
    "save": (("saved", "stopped", "refused"), ()),
}


class Exchange:
    def __init__(self, job: Job, cell: Cell, transcript: Transcript, gate: Gate) -> None:
        self._job = job
        self._cell = cell
        self._transcript = transcript
        self._limits = job.lane.plan.rules.limits
        self._gate = gate
        self._frames = cell.worker.frames
        self._outbox: Outbox | None = None
        self.has_started = False
        self._is_asking_host = False
        self.reply: dict[str, Any] | None = None  # as it came: only `masked_reply` may reach the caller
        self._reply_size = 0
        self._masked: dict[str, Any] | None = None
        self.limit: str | None = None  # as the cell names it
        self.fault: SandboxError | None = None
        self.has_died = False
        self.has_lost_cell = False  # its reply may then rest on system calls that nobody answered
        self.status: int | None = None  # how the worker ended, as `wait` gives it
        self.left_nothing = False
        self._deadline = math.inf  # by `time.monotonic`, which the cell shares
        self._last_served = 0.0
        self._blocked_since: float | None = None  # set once the cell has frozen work that waits for us
        self._is_interrupted = False

    @property
    def is_over(self) -> bool:
        return bool(self.reply or self.limit or self.fault or self.has_died)

    @property
    def has_failed(self) -> bool:
        return bool(self.limit or self.fault or self.has_died)

    def masked_reply(self) -> dict[str, Any]:
        if self._masked is None:
            self._masked = self._transcript.mask_reply(self.reply or {})
        return self._masked

    async def mask_if_large(self) -> None:
        """In a thread, as a value with millions of strings takes seconds."""
        if self._reply_size > _ENVELOPE and self._transcript.has_secrets:
            await in_thread(self.masked_reply)

    async def run(self, nursery: trio.Nursery) -> None:
        """Send the request, and serve the job. When its time is up, `nursery` is cancelled."""
        job, cell = self._job, self._cell
        self._outbox = Outbox(cell.worker.channel, nursery)
        if cell.is_behind:
            with trio.move_on_after(job.timeout) as waiting:
                await cell.catch_up()
            if waiting.cancelled_caught:
                return
        began = self._last_served = time.monotonic()
        if job.kind != "save":
            # First, or a stall of the host between the two would leave the work unwatched.
            cell.tell("begin", began, began + job.timeout)
        if job.request:
            self._send(lambda outbox: outbox.send_request(job))
        if job.kind == "save":
            return await self._serve()
        await self.serve_until(began + job.timeout)
        if not self.is_over:
            nursery.cancel_scope.cancel()

    @property
    def can_be_interrupted(self) -> bool:
        """Whether the worker lives, and its channel is in order."""
        return not (self.has_died or self.fault or (self._outbox and self._outbox.is_busy))

    def after_interrupt(self, nursery: trio.Nursery) -> Exchange:
        """One that waits for this step's last frame. Its questions to the host all fail."""
        rest = Exchange(self._job, self._cell, self._transcript, self._gate)
        rest.has_started, rest.reply, rest._is_interrupted = self.has_started, self.reply, True
        rest._outbox = Outbox(self._cell.worker.channel, nursery)
        self._is_interrupted = True
        if self._is_asking_host:
            rest._refuse_host_call()
        return rest

    async def serve_until(self, deadline: float) -> None:
        """Until the job is over or its time is up. Time that it spent waiting for a stalled host is added."""
        self._deadline = deadline
        while not self.is_over:
            await self._serve()
            if self.is_over or (lost := self._look_at_deadline()) <= 0:
                return
            self._deadline, self._blocked_since = time.monotonic() + lost, None
            self._cell.tell("resume", self._deadline)

    async def _serve(self) -> None:
        listener = None if self._is_interrupted else self._job.listener
        while not self.is_over:
            with trio.move_on_after(min(self._time_left(), _HEARTBEAT)):
                await trio.lowlevel.wait_readable(self._cell.events.fileno())
            if (now := time.monotonic()) >= self._deadline:
                return
            self._last_served = now
            self.pump()
            if listener and self._transcript.undelivered and not self.is_over:
                with trio.move_on_after(self._time_left()) as reading:
                    await listener()
                if reading.cancelled_caught:
                    self._last_served = time.monotonic()  # waiting for a slow reader is no stall
                    return

    def _time_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def _look_at_deadline(self) -> float:
        """Take what came in time, as the cell has let nothing run since. Returns the seconds owed to it."""
        was_asking = self._is_asking_host
        self._read_cell()
        if not self.limit:
            self.pump()
        if self.is_over or was_asking or self._blocked_since is None:
            return 0
        return self._deadline - max(self._blocked_since, self._last_served)

    def pump(self) -> None:
        """Deal with whatever is waiting."""
        cell, worker = self._cell, self._cell.worker
        if self._frames.is_mid_frame:
            self._read_frames()  # a session's next frame may have come with its last
        try:
            for descriptor, _ in cell.events.poll(0):
                if descriptor == worker.channel.fileno():
                    self._read_channel()
                elif descriptor in (worker.stdout, worker.stderr):
                    self._read_output(descriptor)
                elif descriptor == worker.report.fileno():
                    self._read_report()
                elif descriptor == cell.link.fileno():
                    self._read_cell()
                elif descriptor == cell.gate.fileno():
                    self._gate.accept()
                else:
                    self._gate.answer_query()
        except OSError as error:
            self.fault = endings.host_exhausted(error)

    def drain(self, *, and_cell: bool) -> None:
        """Take what was written before the end. Bounded, since a session's processes go on writing."""
        worker = self._cell.worker
        for descriptor, _ in self._cell.events.poll(0):
            if descriptor in (worker.stdout, worker.stderr):
                self._read_output(descriptor)
            elif and_cell and descriptor == self._cell.link.fileno():
                self._read_cell()

    def _send(self, send: Callable[[Outbox], None]) -> None:
        assert self._outbox
        try:
            send(self._outbox)
        except BlockingIOError:
            self.fault = endings.invalid_output("the worker asks without reading the answers")
            self._outbox.nursery.cancel_scope.cancel()

    def _read_channel(self) -> None:
        channel = self._cell.worker.channel
        for _ in range(LARGEST_PIPE // USUAL_PIPE):
            try:
                data = channel.recv(USUAL_PIPE)
            except BlockingIOError:
                return None
            except ConnectionError:
                data = b""
            if not data:
                return self._cell.ignore(channel.fileno())
            self._frames.feed(data)
            self._read_frames()
            if len(data) < USUAL_PIPE or self.is_over or not self._frames.is_mid_frame:
                return None

    def _read_frames(self) -> None:
        try:
            while (
                not (self.reply or self.fault)
                and (body := self._frames.next_frame(max(self._limits.message, _ENVELOPE))) is not None
            ):
                self._on_frame(codec.decode(body), len(body))
        except OversizedFrame as error:
            self.fault = endings.result_too_large(str(error), self._limits.message)
        except (BrokenFrame, codec.Malformed, endings.BadReply) as error:
            self.fault = endings.invalid_output(self._transcript.redact(str(error), "error"))

    def _on_frame(self, frame: dict[str, Any], size: int) -> None:
        kind = frame["type"]
        if kind == "value" and size > self._limits.message:
            raise OversizedFrame(f"{size:,} bytes")
        if kind in _REPLIES[self._job.kind][self.has_started]:
            self.reply, self._reply_size = frame, size
        elif kind == "started" and not self.has_started:
            self.has_started = True
        elif kind == "progress" and size < _ENVELOPE:
            done, total = (endings.field(frame, name, int | float | None) for name in ("done", "total"))
            text = self._transcript.redact(endings.field(frame, "text", str | None), "progress")
            self._transcript.announce(Event("progress", Progress(done, total, text)))
        elif kind == "host_call" and self._is_interrupted:
            self._refuse_host_call()
        elif kind == "host_call" and self._outbox and not (self._is_asking_host or self._outbox.is_busy):
            self._is_asking_host = True
            parts = (
                endings.field(frame, *each) for each in (("name", str), ("args", list), ("kwargs", dict))
            )
            self._outbox.nursery.start_soon(self._answer_host_call, *parts)
        else:
            raise endings.BadReply(f"a frame of type {reprlib.repr(kind):.40} is out of place")

    async def _answer_host_call(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> None:
        message = await self._job.host_functions.answer(name, arguments, keywords, self._limits.message)
        # A step may have been stopped meanwhile, and the worker then no longer waits for this answer.
        if not (self.is_over or self._is_interrupted) and self._frames is self._cell.worker.frames:
            self._is_asking_host, self._last_served = False, time.monotonic()
            self._send(lambda outbox: outbox.send(message))

    def _refuse_host_call(self) -> None:
        answer = {"code": "cave_sandbox_host_function_failed", "message": "the step was interrupted"}
        self._send(lambda outbox: outbox.send(answer))

    def _read_report(self) -> None:
        self._cell.worker.read_report()
        if self._cell.worker.has_exited:
            self._on_death()

    def _on_death(self) -> None:
        self._read_channel()
        self.has_died = True
        if self._frames.is_mid_frame and not (self.reply or self.fault):
            self.fault = endings.invalid_output("it ended in the middle of a frame")

    def _read_output(self, pipe: int) -> None:
        stream: Stream = "stdout" if pipe == self._cell.worker.stdout else "stderr"
        with suppress(BlockingIOError):
            data = os.read(pipe, USUAL_PIPE)
            if not data:
                return self._cell.ignore(pipe)
            self._transcript.write(stream, data)
            if len(data) == USUAL_PIPE:  # there may be much more, so take it in larger pieces
                widen(pipe)
                self._transcript.write(stream, os.read(pipe, LARGEST_PIPE))

    def _read_cell(self) -> None:
        try:
            for _ in range(_MESSAGES_AT_A_TIME):
                self.hear(self._cell.receive_nowait()[0])
        except BlockingIOError:
            return
        except CellGone:
            self.has_died = self.has_lost_cell = True

    def hear(self, message: tuple[Any, ...]) -> None:
        """A message from the cell or the keeper."""
        if message[0] == "limit":
            self.limit = message[1]
        elif message[0] == "paused" and message[1] == self._deadline:
            self._blocked_since = message[2]
        elif message[0] == "exited":
            self.status = message[1]
            self._on_death()
        elif message[0] == "denied":
            _, kind, target = message
            if kind == "connect" and not target.startswith("/"):
                self._gate.note_refusal(target)
            else:
                self._transcript.deny(*denials.from_keeper(denials.plan_of(self._job), kind, target))
