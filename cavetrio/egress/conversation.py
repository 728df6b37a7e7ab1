"""One client's HTTP connection: each request is read, checked, given its credentials and sent on."""

from __future__ import annotations

import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import h11

from .. import loops
from . import limits
from .call_secrets import CallSecrets
from .channel import HttpChannel, make_request
from .credentials import holds_placeholder, inject, with_header
from .dial import Dialer, Route
from .exchange import Hangup, HttpExchange, malformed
from .peer import Peer
from .redact import cannot_be_hidden
from .refusal import PolicyRefusal, Refusal
from .rules import HttpSite, Target, check_request, end_to_end, read_target, tokens
from .scrub import ask_uncompressed
from .trust import Trust

if TYPE_CHECKING:
    from .tls import TlsPeer

_TOO_SHORT = (
    "%s is too short to hide, so it is not sent; use 8 characters or more (16 for a plain word or number),"
    ' or for Basic pass USER:PASSWORD with format: "Basic {}", or give it to the tool with expose: true'
)


class Conversation:
    """A client's HTTP connection, with the connection to the server that its last request went to."""

    def __init__(
        self,
        client: Peer,
        tls: TlsPeer | None,
        dialer: Dialer,
        trust: Trust,
        secrets: CallSecrets,
        report: Callable[[Refusal], None],
    ) -> None:
        self._dialer = dialer
        self._trust = trust
        self._secrets = secrets
        self._report = report
        self._client = HttpChannel(h11.SERVER, client, tls)
        self._method = b""
        self._only_site: HttpSite | None = None
        # Where the last request went.
        self._site: HttpSite | None = None
        self._route: Route | None = None
        self._server: HttpChannel | None = None
        self._unused: Peer | None = None

    async def serve_site(self, route: Route, server: Peer) -> None:
        """Serves a connection that leads to one destination, to which `server` is connected."""
        self._site = self._only_site = HttpSite(route.host, route.port, self._client.is_tls)
        self._route, self._unused = route, server
        await self.serve()

    async def serve(self) -> str | None:
        """Serves requests to the end, or up to a CONNECT, which the caller answers. Returns its target."""
        try:
            try:
                while request := await self._next_request():
                    if request.method == b"CONNECT" and not self._only_site:
                        peer = self._client.peer
                        peer.unread = self._client.http.trailing_data[0] + peer.unread
                        return request.target.decode("latin-1")
                    await self._forward(request)
                    if not self._client.start_next():
                        break
            except Refusal as refusal:
                await self._refuse(refusal)
            self._drop_server()
            await self._finish()
        except (Hangup, h11.ProtocolError):  # h11's messages quote headers, so they must not be logged
            self._client.peer.reset()
        finally:
            self._drop_server()
        return None

    async def _next_request(self) -> h11.Request | None:
        client = self._client
        self._method = b""
        if not any(client.http.trailing_data):
            with loops.move_on_after(limits.STALL_TIME) as idle:
                await client.read()
            if idle.cancelled_caught:
                return None
        with loops.move_on_after(limits.HEAD_TIME):
            try:
                request = await client.next_request()
            except h11.RemoteProtocolError as error:
                raise malformed(error) from None
            self._method = request.method if request else b""
            return request
        raise Refusal(408, f"the request's head took more than {limits.HEAD_TIME:g} seconds")

    async def _forward(self, request: h11.Request) -> None:
        target = read_target(request, self._only_site)
        site = target.site
        if self._route is None or site != self._site:
            self._drop_server()
            self._route = await self._dialer.route(site.host, site.port, plain_http=not site.tls)
            self._site = site
        route = self._route
        if route.is_limited:
            check_request(route.entries, request, target)
        redactor = self._secrets.redactor_for(route)
        outgoing = self._rewrite(request, target, route, redacted=redactor is not None)
        server = await self._connect(target, route)
        exchange = HttpExchange(
            self._client, server, route, redactor, self._secrets.note_masking, self._is_tunnel(route)
        )
        await exchange.run(outgoing)
        if not server.start_next():
            self._drop_server()

    def _is_tunnel(self, route: Route) -> bool:
        return self._only_site is not None and not route.forwarded

    def _rewrite(self, request: h11.Request, target: Target, route: Route, redacted: bool) -> h11.Request:
        headers = request.headers.raw_items()
        protocols = tokens(headers, b"upgrade") if request.http_version == b"1.1" else []
        # After any other upgrade, such as to HTTP/2, further requests would pass unread.
        upgrade = protocols == [b"websocket"] or (bool(protocols) and not route.is_limited and not redacted)
        headers = end_to_end(headers, upgrade=upgrade, tunnelled=self._is_tunnel(route))
        if redacted:
            headers = ask_uncompressed(headers)
        credentials = self._secrets.credentials_for(route.host)
        if target.site.tls:
            # Masking or refusing an answer that held it by chance would show the tool what it is.
            secrets = self._secrets.values
            if short := [each.name for each in credentials if cannot_be_hidden(secrets[each.name])]:
                raise PolicyRefusal(str(route), _TOO_SHORT % short[0], kind="credential")
            headers = inject(headers, credentials, secrets)
        elif sent := [each.name for each in credentials if holds_placeholder(headers, each)]:
            raise PolicyRefusal(
                str(route), f"{sent[0]} is sent only over TLS; use https://", kind="credential"
            )
        path = target.path
        if route.upstream and route.forwarded:
            path = f"http://{route}".encode() + path.removeprefix(b"*")
            if route.upstream.token:
                headers.append((b"Proxy-Authorization", f"Basic {route.upstream.token}".encode()))
        return make_request(request.method, path, with_header(headers, b"Host", target.authority.encode()))

    async def _connect(self, target: Target, route: Route) -> HttpChannel:
        # A server with something to say between requests has hung up, or is out of step.
        if self._server and not any(self._server.http.trailing_data) and self._server.peer.is_quiet():
            return self._server
        if not (self._unused and self._unused.is_quiet()):
            self._drop_server()
            self._unused = await self._dialer.connect(route)
        peer = self._unused
        tls = await self._start_tls(peer, target, route) if target.site.tls else None
        self._server, self._unused = HttpChannel(h11.CLIENT, peer, tls), None
        return self._server

    async def _start_tls(self, peer: Peer, target: Target, route: Route) -> TlsPeer:
        from .tls import TlsPeer  # under trio nothing else needs anyio

        # localhost is the one name whose canonical form is an address.
        name = "localhost" if target.authority.lower().partition(":")[0] == "localhost" else route.host
        context = await self._trust.verifying_context()
        with loops.move_on_after(limits.CONNECT_TIME):
            try:
                return await TlsPeer.connect(peer, context, name)
            except OSError as error:
                if not isinstance(error, ssl.SSLCertVerificationError):
                    raise Refusal(502, f"the TLS handshake with {route} failed") from None
                hint = (
                    f"its certificate was not accepted ({error.verify_message});"
                    " to trust a private CA, set SSL_CERT_FILE on the host"
                )
                raise PolicyRefusal(str(route), hint, status=502) from None
        raise Refusal(504, f"the TLS handshake with {route} took more than {limits.CONNECT_TIME:g} seconds")

    async def _refuse(self, refusal: Refusal) -> None:
        self._report(refusal)
        if self._client.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            raise Hangup
        await refusal.answer(self._client.stream.send_all, self._method)

    async def _finish(self) -> None:
        # TLS's goodbye tells a body that ends with the connection from one that was cut short.
        if self._client.tls and not self._client.may_be_cut_short:
            with loops.move_on_after(limits.LINGER_TIME), suppress(OSError):
                await self._client.tls.say_goodbye()
        await self._client.peer.aclose()

    def _drop_server(self) -> None:
        if self._server:
            self._server.peer.close()
        if self._unused:
            self._unused.close()
        self._server = self._unused = None
