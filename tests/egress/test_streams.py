"""The proxy's sockets and TLS on their own, and what using them imports."""

import socket
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager

import anyio
import pytest

from cavetrio import loops
from cavetrio.egress.peer import Peer
from cavetrio.egress.tls import TlsPeer
from tests.egress.harness import SERVER_CA

BULK = bytes(range(256)) * (16 << 10)


@asynccontextmanager
async def tls_pair():
    """A client, a server, and the server's socket. The server may ask for a certificate at any time."""
    serving = SERVER_CA.context_for("api.test")
    serving.verify_mode, serving.post_handshake_auth = ssl.CERT_OPTIONAL, True
    verifying = ssl.create_default_context(cadata=SERVER_CA.certificate.decode())
    verifying.post_handshake_auth = True
    near, far = socket.socketpair()
    servers = []

    async def accept():
        servers.append(await TlsPeer.accept(Peer(far), serving))

    with near, far, anyio.fail_after(30):
        async with loops.open_nursery() as nursery:
            nursery.start_soon(accept)
            client = await TlsPeer.connect(Peer(near), verifying, "api.test")
        yield client, servers[0], far


def test_a_receive_that_must_answer_waits_for_a_send_that_is_half_done(run_async):
    async def main():
        received, heard = bytearray(), []

        async def listen():
            heard.append(await client.receive_some())

        async with tls_pair() as (client, server, _), loops.open_nursery() as nursery:
            nursery.start_soon(client.send_all, BULK)
            nursery.start_soon(listen)
            await anyio.wait_all_tasks_blocked()
            server._stream._ssl_object.verify_client_post_handshake()
            await server.send_all(b"who?")
            await anyio.wait_all_tasks_blocked()
            while len(received) < len(BULK):
                received += await server.receive_some()
        assert (received == BULK, heard) == (True, [b"who?"])

    run_async(main)


def test_a_receive_may_be_cancelled_but_nothing_follows_a_cancelled_send(run_async):
    async def main():
        async with tls_pair() as (client, server, _):
            with loops.move_on_after(0.01):
                await client.receive_some()
            await server.send_all(b"still here")
            assert await client.receive_some() == b"still here"
            with loops.move_on_after(0.01):
                await client.send_all(BULK)
            with pytest.raises(ConnectionError):
                await client.send_all(b"more")

    run_async(main)


def test_an_early_answer_can_be_received_after_a_send_has_failed(run_async):
    async def main():
        async with tls_pair() as (client, server, far):
            await server.send_all(b"too big")
            far.close()
            with pytest.raises(ConnectionError):
                await client.send_all(BULK)
            assert await client.receive_some() == b"too big"

    run_async(main)


def test_a_reset_never_turns_into_a_clean_end(run_async):
    async def main():
        async with tls_pair() as (client, _, far):
            await client.send_all(b"unread, so that closing resets")
            far.close()
            for _ in range(2):
                with pytest.raises(ConnectionError):
                    await client.receive_some()

    run_async(main)


def test_a_peer_that_never_has_to_wait_can_still_be_cancelled(run_async):
    async def main():
        near, far = socket.socketpair()
        with near, far, loops.move_on_after(0.01) as scope:
            peer = Peer(near)
            for _ in range(1_000_000):
                far.send(b"x")
                await peer.receive_some()
        assert scope.cancelled_caught

    run_async(main)


REFUSED_REQUEST = """
import socket, sys
from cavetrio.egress import PROXY_ADDRESS, CallEgress, Egress

async def main():
    near, far = socket.socketpair()
    far.sendall("{} {}\\n".format(*PROXY_ADDRESS).encode())
    far.sendall(b"GET http://a.test/ HTTP/1.1\\r\\nHost: a.test\\r\\n\\r\\n")
    far.shutdown(socket.SHUT_WR)
    await CallEgress(Egress([], [], {}), {}, lambda *_: None, print).serve(near)
    assert far.recv(99).startswith(b"HTTP/1.1 403")
"""


@pytest.mark.parametrize(
    ("start", "unwanted"),
    [
        ("import trio; trio.run(main)", "anyio"),
        ("import asyncio, cavetrio.egress.tls; asyncio.run(main())", "trio"),
    ],
)
def test_a_host_does_not_import_the_other_loops_library(start, unwanted):
    script = f"{REFUSED_REQUEST}\n{start}\nprint({unwanted!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script]) == b"False\n"
