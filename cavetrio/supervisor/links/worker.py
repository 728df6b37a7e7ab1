"""The supervisor's hold on one worker."""

from __future__ import annotations

import os
import select
import socket
from contextlib import suppress
from typing import NamedTuple

from ... import loops
from ...linux.processes import SIGKILL, cpu_seconds_of, kill_by_pidfd, pid_of, poll_one, proc_field
from ...wire import packets
from ...wire.frames import EXIT_REPORT, FrameReader

_STATUS_SIZE = 16384


class WorkerExit(NamedTuple):
    """How a worker ended, as its template saw it."""

    status: int  # as `wait` gives it
    cpu_seconds: float
    peak_memory: int


class WorkerHandle:
    """The supervisor's ends of a worker's descriptors. None of them blocks."""

    def __init__(self, channel: socket.socket, report: socket.socket, stdout: int, stderr: int) -> None:
        self.channel = channel
        self.report = report  # from the template
        self.stdout = stdout
        self.stderr = stderr
        self.frames = FrameReader()
        self.has_exited = False
        self.exit: WorkerExit | None = None
        self._handle: int | None = None
        self.pid = 0
        self._status: int | None = None  # opened ahead of the call, as that is half the cost of reading it

    def read_report(self) -> None:
        """Take the template's next message, if there is one: first a pidfd, then the exit report."""
        if self.has_exited:
            return None
        try:
            data, descriptors = packets.receive_bytes(self.report, 64)
        except BlockingIOError:
            return None
        except EOFError:
            data, descriptors = b"", []
        if self._handle is None and len(descriptors) == 1:
            return self.follow(descriptors[0])
        packets.close_all(descriptors)
        self.has_exited = True
        self.exit = WorkerExit(*EXIT_REPORT.unpack(data)) if len(data) == EXIT_REPORT.size else None

    def follow(self, process: int) -> None:
        """Take this pidfd to be the worker's."""
        self._forget_process()
        self._handle = process
        self.pid = pid_of(process)
        with suppress(FileNotFoundError, ProcessLookupError):  # it has died already
            self._status = os.open(f"/proc/{self.pid}/status", os.O_RDONLY)

    def _forget_process(self) -> None:
        packets.close_all([each for each in (self._handle, self._status) if each is not None])
        self._handle = self._status = None
        self.pid = 0

    @property
    def is_known(self) -> bool:
        return self._handle is not None

    def cpu_seconds(self) -> float | None:
        """None if that can no longer be told."""
        return None if self._status is None else cpu_seconds_of(self.pid)

    def measure(self) -> tuple[float, int] | None:
        """Its CPU seconds and peak memory."""
        if (cpu_seconds := self.cpu_seconds()) is None or self._status is None:
            return None
        try:
            return cpu_seconds, proc_field(os.pread(self._status, _STATUS_SIZE, 0), b"VmHWM") * 1024
        except OSError:
            return None

    def kill(self, number: int = SIGKILL) -> None:
        assert self._handle is not None
        kill_by_pidfd(self._handle, number)

    def is_dead(self) -> bool:
        assert self._handle is not None
        return bool(poll_one(self._handle, select.POLLIN))

    async def wait(self) -> None:
        assert self._handle is not None
        await loops.wait_readable(self._handle)

    @property
    def descriptors(self) -> tuple[int, ...]:
        return self.channel.fileno(), self.report.fileno(), self.stdout, self.stderr

    def close(self) -> None:
        self.channel.close()
        self.report.close()
        packets.close_all([self.stdout, self.stderr])
        self._forget_process()
