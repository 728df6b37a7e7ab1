"""Sends a worker its request, its stdin and the host's answers, without ever waiting for it to read."""

from __future__ import annotations

import fcntl
import marshal
import os
import socket
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import trio

from ..linux.processes import Descriptor
from ..wire import bulk, packets
from ..wire.frames import HEADER
from .job import Job

USUAL_PIPE = 1 << 16
LARGEST_PIPE = 1 << 20


class Outbox:
    """Sending raises BlockingIOError if the worker has left no room for the start of a message."""

    def __init__(self, channel: socket.socket, nursery: trio.Nursery) -> None:
        self._channel = channel
        self.nursery = nursery
        self.is_busy = False

    def send_request(self, job: Job) -> None:
        request, files = job.request, job.request["files"]
        if files:
            request = request | {"files": bulk.sizes_of(files)}
        if job.stdin is None:
            return self.send(request, files.values(), job.descriptors)
        reader, writer = os.pipe()
        _stdin_pipes.add(writer)
        self.nursery.start_soon(_feed, reader, trio.lowlevel.FdStream(writer), job.stdin)
        return self.send(request, files.values(), [reader, *job.descriptors])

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
            self.nursery.start_soon(self._send_rest, memoryview(body)[sent:], *contents)

    async def _send_rest(self, *parts: bytes | memoryview) -> None:
        with suppress(ConnectionError):
            for part in parts:
                rest = memoryview(part)
                while rest:
                    with suppress(BlockingIOError):
                        rest = rest[self._channel.send(rest, socket.MSG_NOSIGNAL) :]
                    if rest:
                        await trio.lowlevel.wait_writable(self._channel)
        self.is_busy = False


def widen(pipe: int) -> None:
    with suppress(PermissionError):  # this user's pipes have had their allowance
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, LARGEST_PIPE)


async def _feed(reader: int, pipe: trio.lowlevel.FdStream, data: bytes | memoryview) -> None:
    """It holds the reading end too, since SIGPIPE would kill a host that does not ignore it."""
    try:
        if len(data) > USUAL_PIPE:
            widen(pipe.fileno())
        await pipe.send_all(data)
    finally:
        _stdin_pipes.discard(pipe.fileno())
        pipe.close()
        os.close(reader)


def _let_go_of_stdin_pipes() -> None:
    """In a fork of the host, whose copy of one would keep a command waiting for the end of its input."""
    while _stdin_pipes:
        with Descriptor(os.devnull) as useless:
            os.dup2(useless, _stdin_pipes.pop(), inheritable=False)


_stdin_pipes: set[int] = set()
os.register_at_fork(after_in_child=_let_go_of_stdin_pipes)
