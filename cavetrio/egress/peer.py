"""One end of a proxied connection."""

from __future__ import annotations

import os
import select
import socket
import struct
from contextlib import suppress

import trio

CHUNK = 64 << 10
_READS_A_TURN = 4


class Peer(trio.abc.HalfCloseableStream):
    """A socket as a stream, with the bytes that were read ahead in `unread`.

    trio's own methods go through the scheduler on every call, which doubles the time to open a tunnel.
    These do so only when they must wait, and after every few reads.
    """

    def __init__(self, sock: trio.socket.SocketType) -> None:
        self.socket = sock
        self.unread = b""
        self._reads = 0
        with suppress(OSError):  # not TCP, or reset already
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    async def connect(cls, address: str, port: int) -> Peer:
        sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        peer = cls(trio.socket.from_stdlib_socket(sock))
        try:
            with suppress(BlockingIOError):
                sock.connect((address, port))
            if not peer._is_ready(select.POLLOUT):
                await peer.socket.wait_writable()
            if error := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(error, os.strerror(error))
        except BaseException:
            peer.socket.close()
            raise
        return peer

    async def _read(self, size: int) -> bytes:
        self._reads += 1
        if self._reads % _READS_A_TURN == 0:
            await trio.lowlevel.checkpoint()
        while True:
            try:
                return os.read(self.socket.fileno(), size)
            except BlockingIOError:
                await trio.lowlevel.wait_readable(self.socket)

    async def read_ahead(self) -> bool:
        """Adds to `unread`. False once the other side has finished."""
        data = await self._read(CHUNK)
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
                rest = rest[os.write(self.socket.fileno(), rest) :]
            except BlockingIOError:
                await self.socket.wait_writable()

    async def wait_send_all_might_not_block(self) -> None:
        await self.socket.wait_writable()

    async def send_eof(self) -> None:
        self.socket.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        self.socket.close()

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

    def reset(self) -> None:
        """Closes so that the other side sees an error, and cannot take what it got for the whole."""
        with suppress(OSError):  # closed already
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()
