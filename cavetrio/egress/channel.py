"""HTTP/1.1 with one peer, over its socket or over TLS."""

from __future__ import annotations

import h11
import trio

from . import limits
from .peer import Peer


class Channel:
    def __init__(self, role: type[h11.CLIENT | h11.SERVER], peer: Peer, stream: trio.abc.Stream) -> None:
        self.http = h11.Connection(role, max_incomplete_event_size=limits.HEAD_BYTES - 1)
        self.peer = peer
        self.stream = stream
        self.is_tls = stream is not peer
        self.is_reused = False
        self.may_be_cut_short = False  # the last body that was sent

    async def read(self) -> bool:
        # h11 limits only an unfinished head, so a read must not be able to finish one that is too long.
        data = await self.stream.receive_some(limits.HEAD_BYTES - len(self.http.trailing_data[0]))
        self.http.receive_data(bytes(data))
        return bool(data)

    async def next_event(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            await self.read()
        return event

    async def send(self, *events: h11.Event) -> None:
        try:
            if data := b"".join([self.http.send(event) or b"" for event in events]):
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
