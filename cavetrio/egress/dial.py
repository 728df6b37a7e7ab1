"""Checks a destination, resolves it once, and dials the very addresses that were checked."""

from __future__ import annotations

import math
import os
import socket
from collections.abc import Callable, Sequence

import attrs

from .. import loops
from ..policy.language.hosts import allow_hint, find_destinations, format_authority, is_address
from ..policy.language.model import Destination
from . import limits
from .addresses import classify
from .peer import Peer
from .refusal import PolicyRefusal, Refusal
from .rules import limits_requests
from .upstream import UpstreamProxy, UpstreamSettings

_HEAD_START = 0.25  # of one address over the next, so that a dead IPv6 route costs little


@attrs.frozen
class Route:
    """An allowed destination, the entries that allow it, and the way there."""

    host: str
    port: int
    entries: tuple[Destination, ...]
    addresses: tuple[str, ...]
    upstream: UpstreamProxy | None = None
    forwarded: bool = False  # the upstream proxy takes the requests themselves, not a tunnel

    def __str__(self) -> str:
        return format_authority(self.host, self.port)

    @property
    def is_limited(self) -> bool:
        return all(map(limits_requests, self.entries))


def not_listed(host: str, port: int) -> PolicyRefusal:
    return PolicyRefusal(format_authority(host, port), allow_hint(host, port))


def direct_route(host: str, port: int, entries: tuple[Destination, ...], addresses: Sequence[str]) -> Route:
    """Keeps those of a name's addresses that the entries allow."""
    kinds = {address: classify(address) for address in addresses}
    if public := tuple(address for address, kind in kinds.items() if kind == "public"):
        return Route(host, port, entries, public)
    private = tuple(address for address, kind in kinds.items() if kind in ("private", "loopback"))
    # An entry without `private` lends its methods and paths to no private address.
    private_entries = tuple(entry for entry in entries if entry.private)
    if private and private_entries:
        return Route(host, port, private_entries, private)
    cause = f"it resolves to a {kinds[(private or addresses)[0]]} address"
    if private:
        hint = f'network: {{allow: [{{host: "{host}", port: {port}, private: true}}]}}  # {cause}'
    else:
        hint = f"{cause}, where no name may lead; if that is meant, list the address and connect to that"
    raise PolicyRefusal(format_authority(host, port), hint)


class Dialer:
    """One call's way out."""

    def __init__(
        self,
        destinations: Sequence[Destination],
        upstream: UpstreamSettings,
        on_connection: Callable[[str, int], None],
    ) -> None:
        self._destinations = destinations
        self._upstream = upstream
        self._on_connection = on_connection
        self._lookups = loops.Semaphore(limits.LOOKUPS)
        self._resolved: dict[str, tuple[float, tuple[str, ...]]] = {}

    async def route(self, host: str, port: int, *, plain_http: bool) -> Route:
        entries = find_destinations(self._destinations, host, port)
        if not entries:
            raise not_listed(host, port)
        if is_address(host):
            route = Route(host, port, entries, (host,))
            if classify(host) != "public":
                return route
        upstream = self._upstream.choose(host, port, plain_http=plain_http)
        if not is_address(host):
            patience = limits.LOOKUP_TIME_BEHIND_PROXY if upstream else limits.CONNECT_TIME
            if addresses := await self._resolve(host, patience):
                route = direct_route(host, port, entries, addresses)
                if classify(route.addresses[0]) != "public":
                    return route
            elif upstream:  # on many such networks only the proxy can resolve outside names
                route = Route(host, port, entries, ())
            else:
                raise Refusal(502, f"the name {host} does not resolve")
        return attrs.evolve(route, upstream=upstream, forwarded=plain_http) if upstream else route

    async def connect(self, route: Route) -> Peer:
        upstream = route.upstream
        whom = f"the upstream proxy for {route}" if upstream else str(route)
        with loops.move_on_after(limits.CONNECT_TIME):
            try:
                if upstream:
                    peer = await self._through(upstream, route)
                else:
                    peer = await _connect_first(route.addresses, route.port)
            except OSError as error:
                reason = os.strerror(error.errno) if error.errno else "its name does not resolve"
                raise Refusal(502, f"cannot connect to {whom}: {reason}") from None
            self._on_connection(route.host, route.port)
            return peer
        raise Refusal(504, f"{whom} did not answer within {limits.CONNECT_TIME:g} seconds")

    async def _through(self, upstream: UpstreamProxy, route: Route) -> Peer:
        host = upstream.host
        addresses = (host,) if is_address(host) else await self._resolve(host, math.inf)
        peer = await _connect_first(addresses, upstream.port)
        try:
            if not route.forwarded:
                await upstream.open_tunnel(peer, route.host, route.port)
        except BaseException:
            peer.reset()
            raise
        return peer

    async def _resolve(self, host: str, patience: float) -> tuple[str, ...]:
        """The addresses of a name, or none."""
        # The time starts after the wait, or a crowd of look-ups would send a name upstream unchecked.
        async with self._lookups:
            expiry, addresses = self._resolved.get(host, (-math.inf, ()))
            if loops.current_time() < expiry:
                return addresses
            addresses = ()
            with loops.move_on_after(patience):
                try:
                    addresses = await loops.in_thread(look_up, host, abandon_on_cancel=True)
                except OSError:
                    return ()  # and ask again next time, as a client that retries expects
            if len(self._resolved) >= limits.NAMES:
                self._resolved.clear()
            self._resolved[host] = loops.current_time() + limits.LOOKUP_LIFETIME, addresses
            return addresses


def look_up(host: str) -> tuple[str, ...]:
    found = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
    return tuple(dict.fromkeys(str(each[4][0]) for each in found))


async def _connect_first(addresses: Sequence[str], port: int) -> Peer:
    """Tries the addresses in order, each with a head start, and keeps the first that answers."""
    if len(addresses) == 1:
        return await Peer.connect(addresses[0], port)
    connected: list[Peer] = []
    failure = OSError()

    async def attempt(address: str, failed: loops.Flag) -> None:
        nonlocal failure
        try:
            connected.append(await Peer.connect(address, port))
            nursery.cancel_scope.cancel()
        except OSError as error:
            failure = error
            failed.set()

    try:
        async with loops.open_nursery() as nursery:
            for address in addresses:
                failed = loops.new_event()
                nursery.start_soon(attempt, address, failed)
                with loops.move_on_after(_HEAD_START):
                    await failed.wait()
        if not connected:
            raise failure
        return connected.pop(0)
    finally:
        for peer in connected:
            peer.reset()
