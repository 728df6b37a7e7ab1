"""One end of a proxied connection."""

from __future__ import annotations

import errno
import math
import os
import select
import socket
import struct
from contextlib import suppress

from .. import loops
from . import limits
from .turn import Turn

CHUNK = 64 << 10


class Peer:
    """A socket as a stream, with the bytes that were read ahead in `unread`.

    The loops' own streams go through the scheduler on every call, which doubles the time to open a tunnel.
    This does so only when it must wait, or when its turn is over.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.unread = b""
        self.has_ended = False  # a read has met the end of the stream
        self.turn = Turn()
        sock.setblocking(False)
        with suppress(OSError):  # not TCP, or reset already
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    async def connect(cls, address: str, port: int) -> Peer:
        peer = cls(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
        try:
            error = peer.socket.connect_ex((address, port))
            if error == errno.EINPROGRESS:
                if not peer._is_ready(select.POLLOUT):
                    await loops.wait_writable(peer.socket)
                error = peer.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if error:
                raise OSError(error, os.strerror(error))
        except BaseException:
            peer.close()
            raise
        return peer

    async def _read(self, size: int, deadline: float = math.inf) -> bytes:
        await self.turn.step()
        while True:
            try:
                data = self.socket.recv(size)
            except BlockingIOError:
                self.turn.restart()
            else:
                self.has_ended = not data
                return data
            if deadline == math.inf:  # a cancel scope costs more than the read
                await loops.wait_readable(self.socket)
                continue
            with loops.move_on_at(deadline) as waiting:
                await loops.wait_readable(self.socket)
            if waiting.cancelled_caught:
                raise TimeoutError

    async def read_ahead(self, deadline: float = math.inf) -> bool:
        """Adds to `unread`. False once the other side has finished, and TimeoutError past the deadline."""
        data = await self._read(CHUNK, deadline)
        self.unread += data
        return bool(data)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        size = max_bytes or CHUNK
        if not self.unread:
            return await self._read(size)
        data, self.unread = self.unread[:size], self.unread[size:]
        return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self.socket.send(rest, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                await loops.wait_writable(self.socket)

    async def send_eof(self) -> None:
        self.socket.shutdown(socket.SHUT_WR)

    def _is_ready(self, events: int) -> bool:
        poller = select.poll()
        poller.register(self.socket, events)
        return bool(poller.poll(0))

    def is_quiet(self) -> bool:
        """Whether the other side has neither sent anything nor hung up."""
        return not self.unread and not self._is_ready(select.POLLIN)

    def stop_pacing(self) -> None:
        """On loopback there is no link to protect, and a default of BBR halves the throughput."""
        with suppress(OSError):  # reset already
            if self.socket.family != socket.AF_UNIX and self.socket.getpeername()[0] in ("127.0.0.1", "::1"):
                self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")

    async def aclose(self) -> None:
        """Reads on for a moment: closing with bytes unread would reset the other side before it has read."""
        try:
            with loops.move_on_after(limits.LINGER_TIME), suppress(OSError):
                await self.send_eof()
                while await self.receive_some():
                    pass
        finally:
            self.close()

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            loops.notify_closing(self.socket)
            self.socket.close()

    def reset(self) -> None:
        """Closes so that the other side sees an error, and cannot take what it got for the whole."""
        if self.socket.fileno() >= 0:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close()
