"""The proxy of one plan and of one call, and the life of a connection."""

from __future__ import annotations

import logging
import socket
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import trio

from ..policy.language.hosts import canonical_host, format_authority, host_matches
from ..policy.language.model import Credential, Destination
from . import limits, opening, stores
from .addresses import PROXY_ADDRESS, read_authority
from .credentials import placeholder
from .dial import Dialer, Route, limits_requests, not_listed
from .dns import StandIns
from .hello import ACCESS_DENIED_ALERT
from .peer import Peer
from .redact import Redactor, cannot_be_hidden
from .refusal import CONNECTION_ERRORS, PolicyRefusal, Refusal
from .relay import relay
from .trust import Trust
from .upstream import UpstreamSettings

if TYPE_CHECKING:
    from .conversation import Conversation

_logger = logging.getLogger("cavetrio.egress")


class Egress:
    """What the calls of one plan share. Making one can block, so it is done in a thread."""

    def __init__(
        self,
        destinations: Iterable[Destination],
        credentials: Iterable[Credential],
        host_environment: Mapping[str, str],
    ) -> None:
        self.destinations = tuple(destinations)
        self.credentials = tuple(credentials)
        self.upstream = UpstreamSettings(host_environment)
        intercepts = any(
            limits_requests(entry) or any(_overlap(entry.host, each.host) for each in self.credentials)
            for entry in self.destinations
        )
        self.trust = Trust(host_environment, intercepts=intercepts)

    def worker_files(self) -> dict[str, bytes]:
        """By path. There are none if the system's certificates will do."""
        return stores.files(self.trust.bundle) if self.trust.bundle else {}

    def worker_variables(self) -> dict[str, str]:
        """Exposed secrets are not among them."""
        variables = {each.name: placeholder(each.name) for each in self.credentials if not each.expose}
        if self.destinations:
            url = f"http://{format_authority(*PROXY_ADDRESS)}"
            proxies = {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": "localhost,127.0.0.1,::1"}
            variables |= proxies | {name.lower(): value for name, value in proxies.items()}
        return variables | (stores.VARIABLES if self.trust.bundle else {})


def _overlap(host: str, other: str | None) -> bool:
    return other is not None and (host_matches(host, other) or host_matches(other, host))


class CallEgress:
    """One call's connections and names.

    `secrets` comes from `resolve_secrets`. `on_denial` gets a kind, a target and a hint in the tool's words.
    `note_masking` is called when a secret has been masked in an answer.
    """

    def __init__(
        self,
        egress: Egress,
        secrets: Mapping[str, str],
        on_denial: Callable[[str, str, str], None],
        on_connection: Callable[[str, int], None],
        note_masking: Callable[[], None] = lambda: None,
    ) -> None:
        self.secrets = secrets
        self.note_masking = note_masking
        self.trust = egress.trust
        self.dialer = Dialer(egress.destinations, egress.upstream, on_connection)
        self._credentials = egress.credentials
        self._stand_ins = StandIns(egress.destinations, self.report)
        self._on_denial = on_denial
        self._connections = 0
        self._pipes = trio.Semaphore(limits.PIPES)
        self._redactors: dict[str | None, Redactor] = {}

    def answer_dns(self, query: bytes) -> bytes | None:
        return self._stand_ins.answer(query)

    def deny_address(self, address: str, port: int) -> None:
        """Records a `connect()` that the keeper refused, under its name if the address is a stand-in."""
        host = canonical_host(address)
        self.report(not_listed(self._stand_ins.names.get(host, host), port))

    async def serve(self, sock: socket.socket) -> None:
        """Serves and closes a connection from the keeper. Only cancellation gets out."""
        client = Peer(sock)
        self._connections += 1
        try:
            if self._connections > limits.CONNECTIONS:
                hint = f"one call may hold {limits.CONNECTIONS} connections at once; close or reuse some"
                raise PolicyRefusal("a further connection", hint)
            await self._serve(client)
        except Refusal as refusal:
            self.report(refusal)
        except CONNECTION_ERRORS:
            pass
        except Exception:
            _logger.exception("a proxied connection failed")
        finally:
            self._connections -= 1
            client.reset()  # a connection that ended well is closed by now

    async def _serve(self, client: Peer) -> None:
        address, port = await opening.read_preamble(client)
        if (address, port) == PROXY_ADDRESS:
            await self._serve_proxy_client(client)
        else:
            host = self._stand_ins.names.get(address, address)
            # Upstream proxies seldom allow a tunnel to port 80.
            route = await self.dialer.route(host, port, plain_http=port == 80)
            await self._carry(route, client, await self.dialer.connect(route))

    async def _serve_proxy_client(self, client: Peer) -> None:
        if not await opening.has_spoken(client):
            return client.close()
        target = opening.take_plain_connect(client) or await self._conversation(client, client).serve()
        if target is None:
            return
        try:
            route = await self.dialer.route(*read_authority(target, 443), plain_http=False)
            server = await self.dialer.connect(route)
        except Refusal as refusal:
            self.report(refusal)
            await refusal.answer(client, b"CONNECT")
            return await client.aclose()
        await self._carry(route, client, server, b"HTTP/1.1 200 Connection established\r\n\r\n")

    async def _carry(self, route: Route, client: Peer, server: Peer, greeting: bytes = b"") -> None:
        try:
            await client.send_all(greeting)
            if await self._must_read(route, client, server):
                await self._intercept(route, client, server)
            else:
                await relay(client, server, self._pipes, lambda: self._admit(route, client))
        finally:
            server.reset()

    async def _must_read(self, route: Route, client: Peer, server: Peer) -> bool:
        if route.is_limited or route.forwarded:
            return True
        if not self.credentials_for(route.host):
            return False
        # A credential names no port, and its host may also run a database or SSH.
        await opening.first_to_speak(client, server)
        first = client.unread[:1]
        if not first or client.unread.startswith(b"SSH-"):
            return False
        return first.isalpha() or first.isspace() or await opening.opens_with_tls(client)

    async def _intercept(self, route: Route, client: Peer, server: Peer) -> None:
        if not await opening.has_spoken(client) or not await self._admit(route, client):
            return
        stream: trio.abc.Stream = client
        if await opening.opens_with_tls(client):
            if route.forwarded:
                return
            stream = trio.SSLStream(client, await self.trust.serving_context(route.host), server_side=True)
            with trio.move_on_after(limits.HEAD_TIME) as slow:
                await self._shake_hands(route, stream)
            if slow.cancelled_caught:
                return
        await self._conversation(client, stream).serve_site(route, server)

    async def _shake_hands(self, route: Route, stream: trio.SSLStream[Peer]) -> None:
        try:
            await stream.do_handshake()
        except CONNECTION_ERRORS:
            hint = "the client broke off TLS with the proxy; it must trust $SSL_CERT_FILE and allow HTTP/1.1"
            raise PolicyRefusal(str(route), hint) from None

    async def _admit(self, route: Route, client: Peer) -> bool:
        """Waits for the client's first bytes. False if they are a TLS hello for another host."""
        try:
            if await opening.opens_with_tls(client):
                await opening.check_hello(route, client)
        except Refusal as refusal:
            self.report(refusal)
            with suppress(OSError, trio.BusyResourceError), trio.move_on_after(limits.LINGER_TIME):
                await client.send_all(ACCESS_DENIED_ALERT)
            return False
        return True

    def _conversation(self, client: Peer, stream: trio.abc.Stream) -> Conversation:
        from .conversation import Conversation  # a call that only uses tunnels needs no h11

        return Conversation(self, client, stream)

    def credentials_for(self, host: str) -> list[Credential]:
        return [each for each in self._credentials if each.host and host_matches(each.host, host)]

    def redactor_for(self, route: Route) -> Redactor | None:
        """What masks the secrets that the worker must not see. None where no secret is sent.

        It does not matter whether this request carries one, since a server can repeat an earlier request's.
        """
        token = route.upstream.token if route.upstream and route.forwarded else None
        if not (token or self.credentials_for(route.host)):
            return None
        if token not in self._redactors:
            hidden = [self.secrets[each.name] for each in self._credentials if not each.expose]
            sent = [secret for secret in hidden if not cannot_be_hidden(secret)]
            self._redactors[token] = Redactor([*sent, token or ""])
        return self._redactors[token] if self._redactors[token].forms else None

    def report(self, refusal: Refusal) -> None:
        if isinstance(refusal, PolicyRefusal):
            self._on_denial(refusal.kind, refusal.target, refusal.hint)
