"""HTTP/1.1 with one peer, over its socket or over TLS."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import h11

from . import limits
from .credentials import Headers
from .peer import Peer

if TYPE_CHECKING:
    from .tls import TlsPeer

_UNFINISHED_LINE = re.compile(rb"[!-~][^\n]*")
_PATH_AND_QUERY = re.compile(rb"[!-~]+ (?P<target>(?:(?i:https?)://[!-.0->@-~]*)?[/?][!-~\x80-\xff]*) ")
_BEYOND_ASCII = bytes.maketrans(bytes(range(128, 256)), b"_" * 128)


def make_request(method: bytes, target: bytes, headers: Headers, version: bytes = b"1.1") -> h11.Request:
    """A request whose target may go beyond ASCII. h11 refuses that, though curl sends `?q=café` so."""
    stand_in = target.translate(_BEYOND_ASCII)
    request = h11.Request(method=method, target=stand_in, headers=headers, http_version=version)
    object.__setattr__(request, "target", target)
    return request


class HttpChannel:
    """One side of an HTTP connection: h11's state, and the stream that it is read from and written to."""

    def __init__(self, role: type[h11.CLIENT | h11.SERVER], peer: Peer, tls: TlsPeer | None = None) -> None:
        self.http = _connection(role)
        self.peer = peer
        self.tls = tls
        self.stream = tls or peer
        self.is_tls = tls is not None
        self.is_reused = False
        self.may_be_cut_short = False  # the last body that was sent

    async def read(self) -> bool:
        # h11 limits only an unfinished head, so a read must not be able to finish one that is too long.
        data = await self.stream.receive_some(limits.HEAD_BYTES - len(self.http.trailing_data[0]))
        self.http.receive_data(data)
        return bool(data)

    async def next_event(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            await self.read()
        return event

    async def next_request(self) -> h11.Request | None:
        """None if the client has finished."""
        while _UNFINISHED_LINE.fullmatch(data := self.http.trailing_data[0]):
            if len(data) >= limits.HEAD_BYTES or not await self.read():
                break
        line = _PATH_AND_QUERY.match(data)
        target = line["target"] if line and not line["target"].isascii() else None
        if target:
            # Between requests a connection holds nothing but its input, so a new one can take over.
            self.http = _connection(h11.SERVER)
            self.http.receive_data(data.replace(target, target.translate(_BEYOND_ASCII), 1))
        if not isinstance(event := await self.next_event(), h11.Request):
            return None
        if target:
            return make_request(event.method, target, event.headers.raw_items(), event.http_version)
        return event

    async def send(self, *events: h11.Event) -> None:
        try:
            if data := b"".join([_in_order(event, self.http.send(event) or b"") for event in events]):
                await self.stream.send_all(data)
        except BaseException:
            self.http.send_failed()  # or the next request, credential and all, could end this one's body
            raise

    def start_next(self) -> bool:
        """Gets ready for another request, if the last one leaves the connection fit for it."""
        if self.http.our_state is not h11.DONE or self.http.their_state is not h11.DONE:
            return False
        self.http.start_next_cycle()
        self.is_reused = True
        return True


def _connection(role: type[h11.CLIENT | h11.SERVER]) -> h11.Connection:
    return h11.Connection(role, max_incomplete_event_size=limits.HEAD_BYTES - 1)


def _in_order(event: h11.Event, written: bytes) -> bytes:
    """What h11 wrote, with the headers as they were given. It moves Host and Transfer-Encoding."""
    if not isinstance(event, h11.Request | h11.Response):
        return written
    first, *lines = written.removesuffix(b"\r\n\r\n").split(b"\r\n")
    given = [b"%b: %b" % header for header in event.headers.raw_items()]
    if sorted(map(bytes.lower, given)) != sorted(map(bytes.lower, lines)):
        return written  # h11 had to change how the message or the connection ends
    return b"\r\n".join([first, *given, b"", b""])
