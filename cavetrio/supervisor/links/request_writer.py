"""Sends a worker its request, its stdin and the host's answers, without ever waiting for it to read."""

from __future__ import annotations

import fcntl
import marshal
import os
import socket
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from ... import loops
from ...linux.processes import Descriptor
from ...wire import bulk, packets
from ...wire.frames import HEADER
from ..request import Request

USUAL_PIPE = 1 << 16
LARGEST_PIPE = 1 << 20


class RequestWriter:
    """The writing half of a worker's channel.

    Sending raises BlockingIOError if the worker has left no room for the start of a message.
    """

    def __init__(self, channel: socket.socket, nursery: loops.TaskStarter) -> None:
        self._channel = channel
        self._nursery = nursery
        self.is_busy = False

    def send_request(self, request: Request) -> None:
        if (message := request.message()) is None:
            return
        message["files"] = bulk.sizes_of(request.files)
        descriptors = request.descriptors
        if request.stdin is not None:
            descriptors = [feed_stdin(self._nursery, request.stdin), *descriptors]
        self.send(message, request.files.values(), descriptors)

    def send(
        self, message: dict[str, Any], contents: Collection[bytes] = (), descriptors: Sequence[int] = ()
    ) -> None:
        body = marshal.dumps(message)
        header = HEADER.pack(len(body) + sum(map(len, contents)))
        try:
            sent = packets.send_bytes(self._channel, header + body[:USUAL_PIPE], descriptors) - len(header)
        except ConnectionError:
            return  # it has died, and the template will say how
        if sent < len(body) or any(contents):
            self.is_busy = True
            self._nursery.start_soon(self._send_rest, memoryview(body)[sent:], *contents)

    def send_bytes(self, data: bytes) -> None:
        """Send what is not a message."""
        sent = 0
        with suppress(BlockingIOError, ConnectionError):
            sent = self._channel.send(data, socket.MSG_NOSIGNAL)
        if sent < len(data):
            self.is_busy = True
            self._nursery.start_soon(self._send_rest, memoryview(data)[sent:])

    async def _send_rest(self, *parts: bytes | memoryview) -> None:
        channel = self._channel
        with suppress(ConnectionError):
            for part in parts:
                await write_all(channel.fileno(), lambda rest: channel.send(rest, socket.MSG_NOSIGNAL), part)
        self.is_busy = False


async def write_all(descriptor: int, write: Callable[[memoryview], int], data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        with suppress(BlockingIOError):
            rest = rest[write(rest) :]
        if rest:
            await loops.wait_writable(descriptor)


def widen(pipe: int) -> None:
    with suppress(PermissionError):  # this user's pipes have had their allowance
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, LARGEST_PIPE)


class StdinPipe:
    """A command's stdin. We hold the reading end too, since SIGPIPE could kill the host."""

    def __init__(self) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.writer, False)
        _stdin_pipes.add(self.writer)

    def close(self) -> None:
        _stdin_pipes.discard(self.writer)
        packets.close_all([self.reader, self.writer])


def feed_stdin(nursery: loops.TaskStarter, data: bytes) -> int:
    """The reading end of a pipe that a task fills. It stays open for as long as that task runs."""

    async def feed() -> None:
        try:
            if len(data) > USUAL_PIPE:
                widen(pipe.writer)
            await write_all(pipe.writer, lambda rest: os.write(pipe.writer, rest), data)
        finally:
            pipe.close()

    pipe = StdinPipe()
    nursery.start_soon(feed)
    return pipe.reader


def _let_go_of_stdin_pipes() -> None:
    """In a fork of the host, whose copy of one would keep a command waiting for the end of its input."""
    while _stdin_pipes:
        with Descriptor(os.devnull) as useless:
            os.dup2(useless, _stdin_pipes.pop(), inheritable=False)


_stdin_pipes: set[int] = set()
os.register_at_fork(after_in_child=_let_go_of_stdin_pipes)
