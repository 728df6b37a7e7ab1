"""The proxy of one plan and of one call, and the life of a connection."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import trio

from ..policy.hosts import canonical_host, format_authority, host_matches, is_address, parse_authority
from ..policy.model import Credential, Destination
from . import limits
from .addresses import PROXY_ADDRESS
from .credentials import placeholder
from .dial import Dialer, Route, limits_requests, not_listed
from .dns import StandIns
from .hello import ACCESS_DENIED_ALERT, Incomplete, is_tls, server_name
from .peer import Peer
from .redact import Redactor
from .refusal import CONNECTION_ERRORS, Denial, Refusal
from .relay import relay
from .trust import Trust
from .upstream import UpstreamSettings

if TYPE_CHECKING:
    from .conversation import Conversation

_logger = logging.getLogger("cavetrio.egress")

_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
)
_LONGEST_PREAMBLE = 64
_LONGEST_DENIAL = 1024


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

    @property
    def trust_bundle(self) -> bytes | None:
        """The certificates that workers are to trust; None if the system's will do."""
        return self.trust.bundle

    def environment(self, bundle_path: str) -> dict[str, str]:
        """A worker's variables, given where it finds `trust_bundle`. Exposed secrets are not among them."""
        variables = {each.name: placeholder(each.name) for each in self.credentials if not each.expose}
        if self.destinations:
            url = f"http://{format_authority(*PROXY_ADDRESS)}"
            proxies = {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": "localhost,127.0.0.1,::1"}
            variables |= proxies | {name.lower(): value for name, value in proxies.items()}
        if self.trust_bundle is not None:
            variables |= dict.fromkeys(_BUNDLE_VARIABLES, bundle_path)
        return variables

    def for_call(
        self,
        secrets: Mapping[str, str],
        on_denial: Callable[[str, str, str], None],
        on_connection: Callable[[str, int], None],
    ) -> CallEgress:
        """`secrets` comes from `resolve_secrets`. `on_denial` gets each kind, target and hint once."""
        return CallEgress(self, secrets, on_denial, on_connection)


def _overlap(host: str, other: str | None) -> bool:
    return other is not None and (host_matches(host, other) or host_matches(other, host))


class CallEgress:
    """One call's connections and names."""

    def __init__(
        self,
        egress: Egress,
        secrets: Mapping[str, str],
        on_denial: Callable[[str, str, str], None],
        on_connection: Callable[[str, int], None],
    ) -> None:
        self.secrets = secrets
        self.trust = egress.trust
        self.dialer = Dialer(egress.destinations, egress.upstream, on_connection)
        self._credentials = egress.credentials
        self._stand_ins = StandIns(egress.destinations, self.report)
        self._on_denial = on_denial
        self._reported: set[tuple[str, str, str]] = set()
        self._connections = 0
        self._pipes = trio.Semaphore(limits.PIPES)
        self._redactors: dict[str | None, Redactor] = {}

    def answer_dns(self, query: bytes) -> bytes | None:
        return self._stand_ins.answer(query)

    def deny_address(self, address: str, port: int) -> None:
        """Records a `connect()` that the keeper refused, under its name if the address is a stand-in."""
        host = canonical_host(address)
        self.report(not_listed(self._stand_ins.names.get(host, host), port))

    async def serve(self, sock: trio.socket.SocketType) -> None:
        """Serves and closes a connection that starts with `ADDRESS PORT\\n`. Only cancellation gets out."""
        client = Peer(sock)
        self._connections += 1
        try:
            if self._connections > limits.CONNECTIONS:
                hint = f"one call may hold {limits.CONNECTIONS} connections at once; close or reuse some"
                raise Denial("a further connection", hint)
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
        address, port = await _read_preamble(client)
        if (address, port) == PROXY_ADDRESS:
            if not (tunnel := await self._conversation(client, client).serve()):
                return
            route, server = tunnel
        else:
            host = self._stand_ins.names.get(address, address)
            # Upstream proxies seldom allow a tunnel to port 80.
            route = await self.dialer.route(host, port, plain_http=port == 80)
            server = await self.dialer.connect(route)
        try:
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
        await _first_to_speak(client, server)
        opening = client.unread
        if not opening or opening.startswith(b"SSH-"):
            return False
        return opening[:1].isalpha() or opening[:1].isspace() or await _opens_with_tls(client)

    async def _intercept(self, route: Route, client: Peer, server: Peer) -> None:
        with trio.move_on_after(limits.STALL_TIME):
            if not client.unread:
                await client.read_ahead()
        if not client.unread or not await self._admit(route, client):
            return
        stream: trio.abc.Stream = client
        if await _opens_with_tls(client):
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
            raise Denial(str(route), hint) from None

    async def _admit(self, route: Route, client: Peer) -> bool:
        """Waits for the client's first bytes. False if they are a TLS hello for another host."""
        try:
            if await _opens_with_tls(client):
                await _check_hello(route, client)
        except Refusal as refusal:
            self.report(refusal)
            with suppress(OSError, trio.BusyResourceError), trio.move_on_after(limits.LINGER_TIME):
                await client.send_all(ACCESS_DENIED_ALERT)
            return False
        return True

    def _conversation(self, client: Peer, stream: trio.abc.Stream) -> Conversation:
        from .conversation import Conversation  # a call that only talks to a database needs no h11

        return Conversation(self, client, stream)

    def credentials_for(self, host: str) -> list[Credential]:
        return [each for each in self._credentials if each.host and host_matches(each.host, host)]

    def redactor_for(self, route: Route) -> Redactor | None:
        """What masks the secrets that the worker must not see, if answers on this route could hold any."""
        token = route.upstream.token if route.upstream and route.forwarded else None
        if not (token or route.is_limited or self.credentials_for(route.host)):
            return None
        if token not in self._redactors:
            hidden = [self.secrets[each.name] for each in self._credentials if not each.expose]
            self._redactors[token] = Redactor([*hidden, token or ""])
        return self._redactors[token] if self._redactors[token].forms else None

    def report(self, refusal: Refusal) -> None:
        if not isinstance(refusal, Denial) or len(self._reported) >= limits.DENIALS:
            return
        # The tool chose these words, and may have put an exposed secret in them.
        redact = self._denial_redactor.redact_text
        denial = (
            refusal.kind,
            redact(refusal.target)[:_LONGEST_DENIAL],
            redact(refusal.hint)[:_LONGEST_DENIAL],
        )
        if denial not in self._reported:
            self._reported.add(denial)
            self._on_denial(*denial)

    def forget_reports(self) -> None:
        self._reported.clear()

    @cached_property
    def _denial_redactor(self) -> Redactor:
        return Redactor(self.secrets.values())


async def _read_preamble(client: Peer) -> tuple[str, int]:
    with trio.move_on_after(limits.HEAD_TIME):
        while b"\n" not in client.unread and len(client.unread) < _LONGEST_PREAMBLE:
            if not await client.read_ahead():
                break
    line, newline, client.unread = client.unread.partition(b"\n")
    with suppress(ValueError):
        address, port = line.decode("ascii").split(" ")
        destination = parse_authority(f"[{address}]:{port}" if ":" in address else f"{address}:{port}", 0)
        if newline and is_address(destination[0]):
            return destination
    raise Refusal(400, "the connection does not start with an address and a port")


async def _first_to_speak(client: Peer, server: Peer) -> None:
    """Waits for either side, and reads ahead if it is the client."""

    async def wait_for(peer: Peer) -> None:
        if not peer.unread:
            await trio.lowlevel.wait_readable(peer.socket)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(wait_for, server)
        await wait_for(client)
    if not client.unread and not client.is_quiet():
        await client.read_ahead()


async def _opens_with_tls(client: Peer) -> bool:
    if not client.unread and not await client.read_ahead():
        return False
    with trio.move_on_after(limits.HEAD_TIME):
        while True:
            try:
                return is_tls(client.unread)
            except Incomplete:
                if not await client.read_ahead():
                    return False
    raise Refusal(408, "the client stopped in what may be a TLS record")


async def _check_hello(route: Route, client: Peer) -> None:
    with trio.move_on_after(limits.HEAD_TIME), suppress(ValueError):
        while True:
            try:
                name = server_name(client.unread)
            except Incomplete:
                if await client.read_ahead():
                    continue
                break
            if name is None or (host := canonical_host(name)) == route.host:
                return
            hint = f"TLS names this host on a connection to {route}; connect to the host that it names"
            raise Denial(format_authority(host, route.port), hint)
    raise Denial(
        str(route), "the TLS hello is malformed, too long or too slow, so its server name is unknown"
    )
