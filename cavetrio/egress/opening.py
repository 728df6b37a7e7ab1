"""Reads what a client says first: where it is going, and whether it speaks TLS and to which host."""

from __future__ import annotations

import re
from contextlib import suppress

from .. import loops
from ..policy.language.hosts import canonical_host, format_authority, is_address
from . import limits
from .addresses import read_authority
from .dial import Route
from .hello import Incomplete, is_tls, server_name
from .peer import Peer
from .refusal import PolicyRefusal, Refusal

_LONGEST_PREAMBLE = 64
_PLAIN_CONNECT = re.compile(rb"CONNECT ([!-~]+) HTTP/1\.[01]\r\n(?:[\w-]+:[\t -~]*\r\n)*\r\n")


async def read_preamble(client: Peer) -> tuple[str, int]:
    """The keeper starts each connection with `ADDRESS PORT\\n`."""
    deadline = loops.current_time() + limits.HEAD_TIME
    while b"\n" not in client.unread:
        if len(client.unread) >= _LONGEST_PREAMBLE or not await client.read_ahead(deadline):
            raise Refusal(400, "the connection has no preamble")
    line, _, client.unread = client.unread.partition(b"\n")
    address, _, port = line.decode("latin-1").partition(" ")
    destination = read_authority(f"[{address}]:{port}" if ":" in address else f"{address}:{port}", 0)
    if not is_address(destination[0]):
        raise Refusal(400, "the connection's preamble holds no address")
    return destination


async def has_spoken(client: Peer) -> bool:
    """Waits for the client's first bytes. False if it finishes without any."""
    return bool(client.unread) or await client.read_ahead(loops.current_time() + limits.STALL_TIME)


def take_plain_connect(client: Peer) -> str | None:
    """The target of a CONNECT that has come whole and has nothing odd about it. Nearly every one does.

    Loading h11 and running it take longer than the rest of opening a tunnel. It reads all other requests.
    """
    if match := _PLAIN_CONNECT.match(client.unread):
        client.unread = client.unread[match.end() :]
        return match[1].decode()
    return None


async def first_to_speak(client: Peer, server: Peer) -> None:
    """Waits for either side, and reads ahead if it is the client."""

    async def wait_for(peer: Peer) -> None:
        await loops.wait_readable(peer.socket)
        nursery.cancel_scope.cancel()

    if client.is_quiet() and server.is_quiet():
        async with loops.open_nursery() as nursery:
            nursery.start_soon(wait_for, server)
            await wait_for(client)
    if not client.unread and not client.is_quiet():
        await client.read_ahead()


async def opens_with_tls(client: Peer) -> bool:
    if not client.unread and not await client.read_ahead():
        return False
    deadline = loops.current_time() + limits.HEAD_TIME
    while True:
        try:
            return is_tls(client.unread)
        except Incomplete:
            if not await client.read_ahead(deadline):
                return False


async def check_hello(route: Route, client: Peer) -> None:
    deadline = loops.current_time() + limits.HEAD_TIME
    with suppress(ValueError, TimeoutError):
        while True:
            try:
                name = server_name(client.unread)
            except Incomplete:
                if await client.read_ahead(deadline):
                    continue
                break
            if name is None or (host := canonical_host(name)) == route.host:
                return
            hint = f"TLS names this host on a connection to {route}; connect to the host that it names"
            raise PolicyRefusal(format_authority(host, route.port), hint)
    raise PolicyRefusal(
        str(route), "the TLS hello is malformed, too long or too slow, so its server name is unknown"
    )
