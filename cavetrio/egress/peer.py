"""One end of a proxied connection."""

from __future__ import annotations

import select
import socket
import struct
from contextlib import suppress

import trio

CHUNK = 64 << 10


class Peer(trio.abc.HalfCloseableStream):
    """A socket as a stream, with the bytes that were read ahead in `unread`."""

    def __init__(self, sock: trio.socket.SocketType) -> None:
        self.socket = sock
        self.unread = b""
        with suppress(OSError):  # not TCP, or reset already
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def read_ahead(self) -> bool:
        """Adds to `unread`. False once the other side has finished."""
        data = await self.socket.recv(CHUNK)
        self.unread += data
        return bool(data)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        size = max_bytes or CHUNK
        if not self.unread:
            return await self.socket.recv(size)
        data, self.unread = self.unread[:size], self.unread[size:]
        return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[await self.socket.send(rest, socket.MSG_NOSIGNAL) :]

    async def wait_send_all_might_not_block(self) -> None:
        await self.socket.wait_writable()

    async def send_eof(self) -> None:
        self.socket.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        self.socket.close()

    def is_quiet(self) -> bool:
        """Whether the other side has neither sent anything nor hung up."""
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return not self.unread and not poller.poll(0)

    def reset(self) -> None:
        """Closes so that the other side sees an error, and cannot take what it got for the whole."""
        with suppress(OSError):  # closed already
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()
