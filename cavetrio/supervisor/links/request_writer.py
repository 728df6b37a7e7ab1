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

    def __init__(self, channel: socket.socket, nursery: loops.Nursery) -> None:
        self._channel = channel
        self._nursery = nursery
        self.is_busy = False

    def send_request(self, request: Request) -> None:
        if (message := request.message()) is None:
            return
        message["files"] = bulk.sizes_of(request.files)
        descriptors = request.descriptors
        if request.stdin is not None:
            reader, writer = os.pipe()
            _stdin_pipes.add(writer)
            self._nursery.start_soon(_feed, reader, writer, request.stdin)
            descriptors = [reader, *descriptors]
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

    async def _send_rest(self, *parts: bytes | memoryview) -> None:
        channel = self._channel
        with suppress(ConnectionError):
            for part in parts:
                await _write_all(channel.fileno(), lambda rest: channel.send(rest, socket.MSG_NOSIGNAL), part)
        self.is_busy = False


async def _write_all(descriptor: int, write: Callable[[memoryview], int], data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        with suppress(BlockingIOError):
            rest = rest[write(rest) :]
        if rest:
            await loops.wait_writable(descriptor)


def widen(pipe: int) -> None:
    with suppress(PermissionError):  # this user's pipes have had their allowance
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, LARGEST_PIPE)


async def _feed(reader: int, writer: int, data: bytes) -> None:
    """Fill a command's stdin. It holds the reading end too, since SIGPIPE could kill the host."""
    try:
        os.set_blocking(writer, False)
        if len(data) > USUAL_PIPE:
            widen(writer)
        await _write_all(writer, lambda rest: os.write(writer, rest), data)
    finally:
        _stdin_pipes.discard(writer)
        packets.close_all([reader, writer])


def _let_go_of_stdin_pipes() -> None:
    """In a fork of the host, whose copy of one would keep a command waiting for the end of its input."""
    while _stdin_pipes:
        with Descriptor(os.devnull) as useless:
            os.dup2(useless, _stdin_pipes.pop(), inheritable=False)


_stdin_pipes: set[int] = set()
os.register_at_fork(after_in_child=_let_go_of_stdin_pipes)
