"""One request to a worker, and all that happens until it answers. Nothing that a worker sends is trusted."""

from __future__ import annotations

import errno
import math
import os
import reprlib
import socket
import time
from abc import ABC, abstractmethod
from collections import deque
from typing import Any

from .. import loops
from ..errors import SandboxError
from ..results import Event, Progress
from ..wire import cell_messages as messages
from ..wire import codec
from ..wire.frames import BrokenFrame, FrameReader, OversizedFrame
from ..wire.message import Message
from . import failures
from .endings import denials
from .links.cell import CellHandle
from .links.events import EventSet
from .links.proxy import ProxyLink
from .links.request_writer import LARGEST_PIPE, USUAL_PIPE, widen
from .outcome import Died, Faulted, Outcome, OverLimit, Replied, Stopped, TimedOut
from .run import Run
from .transcript import OutputName

_HEARTBEAT = 0.1  # seconds between the signs of life that show when a stall of the host began
_ENVELOPE = 1 << 17  # a failure's report always fits, however low the message limit


class Exchange(ABC):
    """Serves one request, notes what its worker and its cell say, and decides from that how it has ended.

    Its tasks, which feed the worker and answer its questions, belong to `nursery`.
    """

    def __init__(
        self,
        run: Run,
        cell: CellHandle,
        proxy: ProxyLink,
        nursery: loops.Nursery,
        events: EventSet,
        frames: FrameReader,
        unheard: deque[Message],
    ) -> None:
        """`events` has all the descriptors to read, and `unheard` what the cell has said of this request."""
        self.cell = cell
        self._run = run
        self._request = run.request
        self._transcript = run.transcript
        self._proxy = proxy
        self._nursery = nursery
        self._limits = run.request.plan.rules.limits
        self._events = events
        self._frames = frames
        self._unheard = unheard
        self._is_asking_host = False
        self._is_interrupted = False
        self._deadline = math.inf  # by `time.monotonic`, which the cell shares
        self._last_served = 0.0
        self._blocked_since: float | None = None  # set once the cell has frozen work that waits for us
        # The findings, from which `outcome` is decided.
        self._has_started = run.request.starts_at_once
        self._reply: dict[str, Any] | None = None
        self._reply_size = 0
        self._limit: str | None = None
        self._fault: SandboxError | None = None
        self._has_died = False
        self._status: int | None = None
        self._has_lost_cell = False
        self.cpu_seconds, self.peak_memory = 0.0, 0  # the highest that the cell has reported

    async def outcome(self) -> Outcome:
        """How the request has ended. Our findings and the cell's come before what a worker says."""
        if self._limit and self._limit != "timeout":
            return OverLimit(self._limit)
        if self._fault:
            return Faulted(self._fault)
        if self._has_lost_cell:
            return Died(None)  # a reply may rest on system calls that nobody answered
        if self._reply:
            return Replied(await self._masked(self._reply))
        if self._run.stopped:
            return Stopped(self._run.stopped, had_worker=True)
        if self._has_died and not self._limit:
            return Died(self._status)
        return TimedOut(self._has_started)

    async def _masked(self, reply: dict[str, Any]) -> dict[str, Any]:
        if self._reply_size <= _ENVELOPE or not self._transcript.has_secrets:
            return self._transcript.mask_reply(reply)
        with loops.cancel_scope(shield=True):  # a value with millions of strings takes seconds
            return await loops.in_thread(self._transcript.mask_reply, reply)
        raise AssertionError

    @property
    def reply(self) -> dict[str, Any] | None:
        """The worker's last frame, as it came. Only the outcome's masked copy may reach the caller."""
        return self._reply

    @property
    def limit(self) -> str | None:
        return self._limit

    @property
    def has_lost_cell(self) -> bool:
        return self._has_lost_cell

    @property
    def is_over(self) -> bool:
        return bool(self._reply or self._limit or self._fault or self._has_died)

    @property
    def has_failed(self) -> bool:
        return bool(self._limit or self._fault or self._has_died)

    def discard_reply(self) -> None:
        """The step that sent it has been undone."""
        self._reply = None

    def note_lost_cell(self) -> None:
        self._has_died = self._has_lost_cell = True

    def end_tasks(self) -> None:
        self._nursery.cancel_scope.cancel()

    @abstractmethod
    async def run(self) -> None:
        """Serve the request until it is over or its time is up."""

    @abstractmethod
    def _resume(self, deadline: float) -> None:
        """Have the cell let frozen work go on."""

    @abstractmethod
    def _on_readable(self, descriptor: int) -> None: ...

    @abstractmethod
    def _read_cell(self) -> None:
        """Hear all that the cell has said so far."""

    async def serve_until(self, deadline: float) -> None:
        """Serve the request until it is over or late. Time spent waiting for a stalled host is added."""
        self._deadline = deadline
        while not self.is_over:
            await self._serve()
            if self.is_over or (lost := self._look_at_deadline()) <= 0:
                return
            self._deadline, self._blocked_since = time.monotonic() + lost, None
            self._resume(self._deadline)

    async def _serve(self) -> None:
        listener = None if self._is_interrupted else self._run.listener
        while not self.is_over:
            with loops.move_on_after(
                min(self._time_left(), _HEARTBEAT if self._deadline < math.inf else math.inf)
            ):
                await loops.wait_readable(self._events.fileno())
            if (now := time.monotonic()) >= self._deadline:
                return
            self._last_served = now
            self.pump()
            if listener and self._transcript.undelivered and not self.is_over:
                with loops.move_on_after(self._time_left()) as reading:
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
        if not self._limit:
            self.pump()
        if self.is_over or was_asking or self._blocked_since is None:
            return 0
        return self._deadline - max(self._blocked_since, self._last_served)

    def pump(self) -> None:
        """Deal with whatever is waiting."""
        self.hear_backlog()
        if self._frames.is_mid_frame:
            self._read_frames()  # a session's next frame may have come with its last
        try:
            for descriptor, _ in self._events.poll(0):
                self._on_readable(descriptor)
        except OSError as error:
            self._fault = failures.host_exhausted(error)

    def _read_channel(self, channel: socket.socket) -> bool:
        """False once it has been closed."""
        for _ in range(LARGEST_PIPE // USUAL_PIPE):
            try:
                data = channel.recv(USUAL_PIPE)
            except BlockingIOError:
                break
            except ConnectionError:
                data = b""
            if not data:
                self._events.ignore(channel.fileno())
                return False
            self._frames.feed(data)
            self._read_frames()
            if len(data) < USUAL_PIPE or self.is_over or not self._frames.is_mid_frame:
                break
        return True

    def _read_output(self, pipe: int, stream: OutputName) -> int:
        """Returns how many bytes there were."""
        data = b""
        try:
            data = os.read(pipe, USUAL_PIPE)
            self._transcript.write(stream, data)
            if len(data) == USUAL_PIPE:  # there may be much more, so take it in larger pieces
                widen(pipe)
                self._transcript.write(stream, more := os.read(pipe, LARGEST_PIPE))
                return len(data) + len(more)
        except BlockingIOError:
            return len(data)
        except OSError as error:
            if error.errno != errno.EIO:  # how a terminal says that its programs have all gone
                raise
        if not data:
            self._events.ignore(pipe)
        return len(data)

    def _read_frames(self) -> None:
        try:
            while (
                not (self._reply or self._fault)
                and (body := self._frames.next_frame(max(self._limits.message, _ENVELOPE))) is not None
            ):
                self._on_frame(codec.decode(body), len(body))
        except OversizedFrame as error:
            self._fault = failures.result_too_large(str(error), self._limits.message)
        except (BrokenFrame, codec.Malformed, failures.BadReply) as error:
            self._fault = failures.invalid_output(self._transcript.redact(str(error), "error"))

    def _on_frame(self, frame: dict[str, Any], size: int) -> None:
        kind = frame["type"]
        if kind == "value" and size > self._limits.message:
            raise OversizedFrame(f"{size:,} bytes")
        if kind in self._request.replies[self._has_started]:
            self._reply, self._reply_size = frame, size
        elif kind == "started" and not self._has_started:
            self._has_started = True
        elif kind == "progress" and size < _ENVELOPE:
            done, total = (failures.field(frame, name, int | float | None) for name in ("done", "total"))
            text = self._transcript.redact(failures.field(frame, "text", str | None), "progress")
            self._transcript.announce(Event("progress", Progress(done, total, text)))
        elif not (kind == "host_call" and self._take_host_call(frame)):
            raise failures.BadReply(f"a frame of type {reprlib.repr(kind):.40} is out of place")

    def _take_host_call(self, frame: dict[str, Any]) -> bool:
        """False if none is expected."""
        return False

    def hear_backlog(self, *, deaths: bool = True) -> None:
        """Take what the cell has said while others waited for its answers. A death may be their doing."""
        while self._unheard:
            message = self._unheard.popleft()
            if deaths or not isinstance(message, messages.CopyExited):
                self._hear(message)

    def _hear(self, message: Message) -> None:
        if isinstance(message, messages.Figures):
            self.cpu_seconds = max(self.cpu_seconds, message.cpu_seconds)
            self.peak_memory = max(self.peak_memory, message.peak_memory)
        match message:
            case messages.LimitPassed():
                self._limit = message.limit
            case messages.Paused() if message.deadline == self._deadline:
                self._blocked_since = message.last_unblocked
            case messages.Denied() if message.kind == "connect" and not message.target.startswith("/"):
                self._proxy.note_refusal(message.target, self._run)
            case messages.Denied():
                self._transcript.deny(*denials.from_keeper(self._request.plan, message.kind, message.target))
