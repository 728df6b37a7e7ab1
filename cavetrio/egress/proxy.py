"""The proxy of one plan and of one call, and the life of a connection."""

from __future__ import annotations

import logging
import socket
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from .. import loops
from ..policy.language.hosts import canonical_host, format_authority
from ..policy.language.model import Credential, Destination
from . import limits, opening, stores
from .addresses import PROXY_ADDRESS, read_authority
from .call_secrets import CallSecrets
from .credentials import placeholder
from .dial import Dialer, Route, not_listed
from .dns import StandIns
from .hello import ACCESS_DENIED_ALERT
from .peer import Peer
from .refusal import PolicyRefusal, Refusal
from .relay import relay
from .rules import intercepts
from .trust import Trust
from .upstream import UpstreamSettings

if TYPE_CHECKING:
    from .conversation import Conversation
    from .tls import TlsPeer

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
        self.trust = Trust(host_environment, intercepts=intercepts(self.destinations, self.credentials))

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
        *,
        names: dict[str, str] | None = None,
    ) -> None:
        self._secrets = CallSecrets(egress.credentials, secrets, note_masking)
        self._trust = egress.trust
        self._dialer = Dialer(egress.destinations, egress.upstream, on_connection)
        self._stand_ins = StandIns(egress.destinations, self._report, names)
        self._on_denial = on_denial
        self._connections = 0
        self._pipes = loops.Semaphore(limits.PIPES)

    def answer_dns(self, query: bytes) -> bytes | None:
        return self._stand_ins.answer(query)

    def lists_name_in(self, query: bytes) -> bool:
        return self._stand_ins.lists_name_in(query)

    def deny_address(self, address: str, port: int) -> None:
        """Records a `connect()` that the keeper refused, under its name if the address is a stand-in."""
        host = canonical_host(address)
        self._report(not_listed(self._stand_ins.names.get(host, host), port))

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
            self._report(refusal)
        except OSError:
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
            route = await self._dialer.route(host, port, plain_http=port == 80)
            await self._carry(route, client, await self._dialer.connect(route))

    async def _serve_proxy_client(self, client: Peer) -> None:
        if not await opening.has_spoken(client):
            return client.close()
        target = opening.take_plain_connect(client) or await self._conversation(client).serve()
        if target is None:
            return
        try:
            route = await self._dialer.route(*read_authority(target, 443), plain_http=False)
            server = await self._dialer.connect(route)
        except Refusal as refusal:
            self._report(refusal)
            await refusal.answer(client.send_all, b"CONNECT")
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
        if not self._secrets.credentials_for(route.host):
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
        tls = None
        if await opening.opens_with_tls(client):
            if route.forwarded:
                return
            tls = await self._accept_tls(route, client)
            if tls is None:
                return
        await self._conversation(client, tls).serve_site(route, server)

    async def _accept_tls(self, route: Route, client: Peer) -> TlsPeer | None:
        """None if the client is too slow."""
        from .tls import TlsPeer  # under trio nothing else needs anyio

        context = await self._trust.serving_context(route.host)
        try:
            with loops.move_on_after(limits.HEAD_TIME):
                return await TlsPeer.accept(client, context)
        except OSError:
            hint = "the client broke off TLS with the proxy; it must trust $SSL_CERT_FILE and allow HTTP/1.1"
            raise PolicyRefusal(str(route), hint) from None
        return None

    async def _admit(self, route: Route, client: Peer) -> bool:
        """Waits for the client's first bytes. False if they are a TLS hello for another host."""
        try:
            if await opening.opens_with_tls(client):
                await opening.check_hello(route, client)
        except Refusal as refusal:
            self._report(refusal)
            with suppress(OSError), loops.move_on_after(limits.LINGER_TIME):
                await client.send_all(ACCESS_DENIED_ALERT)
            return False
        return True

    def _conversation(self, client: Peer, tls: TlsPeer | None = None) -> Conversation:
        from .conversation import Conversation  # a call that only uses tunnels needs no h11

        return Conversation(client, tls, self._dialer, self._trust, self._secrets, self._report)

    def _report(self, refusal: Refusal) -> None:
        if isinstance(refusal, PolicyRefusal):
            self._on_denial(refusal.kind, refusal.target, refusal.hint)
