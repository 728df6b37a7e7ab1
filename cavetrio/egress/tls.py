"""TLS over a peer's socket, by anyio. Only an intercepted connection imports this."""

from __future__ import annotations

import ssl
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

from anyio import BrokenResourceError, EndOfStream
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from .. import loops
from .peer import CHUNK, Peer

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class TlsPeer:
    """The plain text of a peer that speaks TLS. One task may send while another receives.

    Every failure is an OSError, and is final, though what the peer sent before a send failed can be received.
    A receive may be cancelled and tried again; a send may not.
    """

    def __init__(self, stream: TLSStream, transport: _PeerTransport) -> None:
        self._stream = stream
        self._transport = transport
        self._is_broken = False

    @classmethod
    async def accept(cls, client: Peer, context: ssl.SSLContext) -> TlsPeer:
        """Shakes hands with a client. If it later hangs up without TLS's goodbye, that is an error."""
        return await cls._shake_hands(client, context, None)

    @classmethod
    async def connect(cls, server: Peer, context: ssl.SSLContext, name: str) -> TlsPeer:
        """Shakes hands with a server. Many leave out TLS's goodbye, which only `server.has_ended` shows."""
        return await cls._shake_hands(server, context, name)

    @classmethod
    async def _shake_hands(cls, peer: Peer, context: ssl.SSLContext, name: str | None) -> TlsPeer:
        transport, is_server = _PeerTransport(peer), name is None
        try:
            stream = await TLSStream.wrap(
                transport,
                server_side=is_server,
                hostname=name,
                ssl_context=context,
                standard_compatible=is_server,
            )
        except (BrokenResourceError, EndOfStream) as error:
            raise ConnectionError("the TLS handshake was broken off") from error
        return cls(stream, transport)

    async def receive_some(self, max_bytes: int = CHUNK) -> bytes:
        try:
            return await self._call(self._stream.receive, max_bytes)
        except EndOfStream:
            return b""

    async def send_all(self, data: bytes) -> None:
        try:
            await self._call(self._stream.send, data)
        except EndOfStream:
            raise BrokenPipeError("the TLS connection has ended") from None
        if self._transport.has_lost_data:
            raise BrokenPipeError("the peer no longer receives")

    async def say_goodbye(self) -> None:
        """Sends close_notify to a client, and waits for its own."""
        await self._call(self._stream.unwrap)

    async def _call(self, method: Callable[[*Arguments], Awaitable[T]], *arguments: *Arguments) -> T:
        if self._is_broken:  # anyio would now report the end of the stream, which passes for a whole body
            raise ConnectionError("the TLS connection broke earlier")
        try:
            return await method(*arguments)
        except (BrokenResourceError, OSError) as error:
            self._is_broken = True
            raise ConnectionError("the TLS connection broke") from error


class _PeerTransport(ByteStream):
    """A peer in the shape that anyio's TLS takes."""

    def __init__(self, peer: Peer) -> None:
        self.has_lost_data = False  # no record can follow one that was lost
        self._peer = peer
        # A receive can send too, as in a renegotiation, and must not cut into a record that is half sent.
        self._sending = loops.Semaphore(1)

    async def receive(self, max_bytes: int = CHUNK) -> bytes:
        if data := await self._peer.receive_some(max_bytes):
            return data
        raise EndOfStream

    async def send(self, item: bytes) -> None:
        try:
            async with self._sending:
                if not self.has_lost_data:
                    await self._peer.send_all(item)
        except OSError:
            self.has_lost_data = True  # if anyio heard of it, a server's early answer could not be read
        except BaseException:
            self.has_lost_data = True
            raise

    async def send_eof(self) -> None:
        await self._peer.send_eof()

    async def aclose(self) -> None:
        self._peer.close()
