"""Carries one HTTP request and its response, both at once, and the stream that follows an upgrade."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from itertools import islice

import h11

from .. import loops
from . import limits
from .channel import HttpChannel, make_request
from .credentials import Headers, with_header
from .dial import Route
from .peer import CHUNK
from .ranges import Window
from .redact import Redactor
from .refusal import Refusal
from .rules import check_trailers, end_to_end, without
from .scrub import WebSocketScrubber, scrub_headers, scrubber_for
from .upstream import refused_by_upstream

_CHUNKS_A_STEP = 32  # one read can hold thousands, and other calls must not wait for them all


class Hangup(Exception):
    """A failure for which the client is reset without an answer."""


def malformed(error: h11.RemoteProtocolError) -> Refusal:
    if error.error_status_hint == 431:
        return Refusal(431, f"the request's head is longer than {limits.HEAD_BYTES} bytes")
    return Refusal(error.error_status_hint, "the request is not valid HTTP/1.1")


class HttpExchange:
    """One request and its response, on their way between a client and a server."""

    def __init__(
        self,
        client: HttpChannel,
        server: HttpChannel,
        route: Route,
        redactor: Redactor | None,
        note_masking: Callable[[], None],
        tunnelled: bool,
    ) -> None:
        self._note_masking = note_masking
        self._tunnelled = tunnelled
        self._client = client
        self._server = server
        self._route = route
        self._redactor = redactor
        self._window: Window | None = None
        self._scope = loops.cancel_scope()
        self._failure: Exception | None = Refusal(
            504, f"neither the client nor {route} sent anything for {limits.STALL_TIME:g} seconds"
        )

    async def run(self, request: h11.Request) -> None:
        if self._redactor:
            self._window = Window(request.method, request.headers.raw_items(), self._redactor.longest)
            request = make_request(request.method, request.target, self._window.headers)
        self._note_progress()
        with self._scope:
            async with loops.open_nursery() as nursery:
                nursery.start_soon(self._until_failure, self._download)
                await self._until_failure(lambda: self._upload(request))
        if self._failure:
            raise self._failure
        if self._client.http.our_state is h11.SWITCHED_PROTOCOL:
            async with loops.open_nursery() as nursery:
                nursery.start_soon(self._carry_upgraded, self._client, self._server, nursery.cancel_scope)
                await self._carry_upgraded(self._server, self._client, nursery.cancel_scope)
            if self._failure:
                raise self._failure

    def _note_progress(self) -> None:
        self._scope.deadline = loops.current_time() + limits.STALL_TIME

    def _end(self, failure: Exception | None) -> None:
        if not self._scope.cancel_called:
            self._failure = failure
            self._scope.cancel()

    async def _until_failure(self, half: Callable[[], Awaitable[None]]) -> None:
        try:
            await half()
        except Refusal as refusal:
            self._end(refusal)
        except (Hangup, h11.ProtocolError, OSError):
            self._end(Hangup())

    async def _upload(self, request: h11.Request) -> None:
        events: list[h11.Event] = [request]
        while True:
            events += islice(self._ready_body(), _CHUNKS_A_STEP)
            try:
                await self._server.send(*events)
            except OSError:
                return  # the server may have answered early and hung up
            self._note_progress()
            if self._client.http.their_state is not h11.SEND_BODY:
                break
            await (self._client.read() if len(events) < _CHUNKS_A_STEP else self._client.peer.turn.step())
            events = []
        # A client that stops waiting must not leave the server working for it.
        early, closed = self._client.http.trailing_data
        if not early and (closed or not await self._client.read()):
            if self._client.is_tls:
                raise Hangup
            if not self._server.is_tls:
                with suppress(OSError):
                    await self._server.peer.send_eof()

    def _ready_body(self) -> Iterator[h11.Event]:
        """All that has arrived, so that the request counts as ended before the server can answer it."""
        try:
            while isinstance(event := self._client.http.next_event(), h11.Data):
                yield event
        except h11.RemoteProtocolError as error:
            raise malformed(error) from None
        if isinstance(event, h11.EndOfMessage):
            check_trailers(event)
            yield event

    async def _download(self) -> None:
        for _ in range(limits.INTERIM_RESPONSES):
            response = await self._from_server()
            if isinstance(response, h11.Response):
                await self._download_final(response)
                return self._end(None)
            assert isinstance(response, h11.InformationalResponse)
            switching = response.status_code == 101
            if switching and self._client.http.their_state is h11.SEND_BODY:
                raise Refusal(502, f"{self._route} switched protocols in the middle of the request")
            if self._client.http.their_http_version != b"1.0":
                headers = end_to_end(
                    response.headers.raw_items(), upgrade=switching, tunnelled=self._tunnelled
                )
                await self._send_head(response, headers)
            if switching:
                return self._end(None)
        raise Refusal(502, f"{self._route} sent more than {limits.INTERIM_RESPONSES} interim responses")

    async def _download_final(self, response: h11.Response) -> None:
        if response.status_code == 407 and self._route.forwarded:
            raise refused_by_upstream(str(self._route), "407")
        headers = end_to_end(response.headers.raw_items(), upgrade=False, tunnelled=self._tunnelled)
        if self._client.http.their_state is h11.SEND_BODY:
            headers = with_header(headers, b"Connection", b"close")  # the rest of the request may never come
        names = {name for name, _ in response.headers}
        if b"transfer-encoding" in names:
            headers = without(headers, b"content-length")
        elif b"content-length" not in names and self._server.is_tls:
            # Only TLS's goodbye shows that such a body is whole. Many servers leave it out, and clients
            # differ on whether to mind, so it is passed on as it comes. h11 chunks for all but old clients.
            self._client.http.their_http_version = b"1.0"
        if self._window:
            status, headers = self._window.narrow(response.status_code, headers)
            if status != response.status_code:
                response = h11.Response(status_code=status, headers=[])
        if self._redactor:
            event = await self._carry_scrubbed(response, headers, self._redactor)
        else:
            await self._send_head(response, headers)
            event = await self._carry_body(self._send_body)
        self._client.may_be_cut_short = self._server.is_tls and self._server.peer.has_ended
        is_chunked = any(name.lower() == b"transfer-encoding" for name, _ in headers)
        has_trailers = is_chunked and self._client.http.their_http_version != b"1.0"
        trailers = event.headers.raw_items() if has_trailers else []
        await self._client.send(h11.EndOfMessage(headers=self._scrubbed(trailers)))

    async def _carry_body(self, send: Callable[[bytes], Awaitable[None]]) -> h11.EndOfMessage:
        while isinstance(event := await self._from_server(), h11.Data):
            await send(bytes(event.data))
            await self._server.peer.turn.step()  # one read can hold thousands of chunks
        assert isinstance(event, h11.EndOfMessage)
        return event

    async def _carry_scrubbed(
        self, response: h11.Response, headers: Headers, redactor: Redactor
    ) -> h11.EndOfMessage:
        """Sends the head and the body without the secrets. The scrubber says when the head may go."""
        scrubber = scrubber_for(headers, redactor, str(self._route))

        async def send(piece: bytes) -> None:
            if scrubber.has_masked:
                self._note_masking()
            if scrubber.headers is not None and self._client.http.our_state is h11.SEND_RESPONSE:
                await self._send_head(response, scrubber.headers)
            await self._send_body(piece)

        async def scrub(data: bytes) -> None:
            for piece in scrubber.feed(data):
                await send(piece)
                await self._server.peer.turn.step()  # the data may be a bomb

        await send(b"")
        end = await self._carry_body(scrub)
        await send(scrubber.finish())
        return end

    async def _send_head(self, response: h11.Response | h11.InformationalResponse, headers: Headers) -> None:
        [(_, reason)] = self._scrubbed([(b"", response.reason)])
        head = type(response)(
            status_code=response.status_code, reason=reason, headers=self._scrubbed(headers)
        )
        await self._client.send(head)

    def _scrubbed(self, headers: Headers) -> Headers:
        scrubbed = scrub_headers(headers, self._redactor) if self._redactor else headers
        if scrubbed != headers:
            self._note_masking()
        return scrubbed

    async def _send_body(self, data: bytes) -> None:
        if data := self._window.cut(data) if self._window else data:  # an empty chunk would end the body
            await self._client.send(h11.Data(data=data))

    async def _from_server(self) -> object:
        server = self._server
        try:
            event = await server.next_event()
        except (h11.RemoteProtocolError, OSError):
            if server.is_reused and not server.http.trailing_data[0]:
                raise Hangup from None  # an idle connection timed out; clients know when to try again
            raise Refusal(502, f"{self._route} hung up, or did not answer in valid HTTP/1.1") from None
        self._note_progress()
        return event

    async def _carry_upgraded(self, source: HttpChannel, sink: HttpChannel, both: loops.CancelScope) -> None:
        scrubber = WebSocketScrubber(self._redactor) if self._redactor and source is self._server else None
        try:
            data = source.http.trailing_data[0] or await source.stream.receive_some(CHUNK)
            while data:
                for piece in scrubber.feed(bytes(data)) if scrubber else [data]:
                    if scrubber and scrubber.has_masked:
                        self._note_masking()
                    await sink.stream.send_all(piece)
                    await source.peer.turn.step()
                data = await source.stream.receive_some(CHUNK)
            if not sink.is_tls:
                await sink.peer.send_eof()
                return
        except (Refusal, OSError):
            self._failure = Hangup()
        both.cancel()
