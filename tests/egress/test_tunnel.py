import os
import random
import signal
import socket
import ssl
import struct
from contextlib import suppress

import anyio
import pytest
import trio

from cavetrio import loops
from cavetrio.egress import dial, limits
from cavetrio.egress.hello import ACCESS_DENIED_ALERT
from cavetrio.egress.peer import CHUNK, Peer
from cavetrio.egress.relay import relay
from cavetrio.policy.language.model import Credential, Destination
from tests.egress.harness import SERVER_CA, Call, client_hello, echo, named, read_all, read_until
from tests.egress.proxy_loops import settle


async def round_trip(stream, data=b"ping"):
    await stream.send_all(data)
    await stream.send_eof()
    return await read_all(stream)


async def is_reset(stream):
    try:
        await read_all(stream)
    except trio.BrokenResourceError:
        return True
    return False


@pytest.mark.parametrize("spelling", ["api.test", "API.Test."])
async def test_connect_resolves_one_spelling_once(world, spelling):
    port = await world.listen(echo)
    call = await world.call(named(port))
    for _ in range(2):
        stream, _ = await call.connect(spelling, port, early=b"early ")
        assert await round_trip(stream) == b"early ping"
    assert world.resolver.asked == ["api.test"]
    assert call.connections == [("api.test", port)] * 2
    assert not call.denials


async def test_unlisted_name_or_port_is_denied_and_not_looked_up(world):
    port, other_port = await world.listen(echo), await world.listen(echo)
    call = await world.call(named(port))
    for name, number in [("other.test", port), ("api.test", other_port), ("127.0.0.1", port)]:
        _, head = await call.connect(name, number)
        assert head.startswith(b"HTTP/1.1 403 ")
        assert call.denials[-1] == (
            "network",
            f"{name}:{number}",
            f'network: {{allow: ["{name}:{number}"]}}',
        )
    assert world.resolver.asked == call.connections == []


async def test_name_of_a_loopback_address_needs_private(world):
    port = await world.listen(echo)
    call = await world.call(Destination("api.test", port))
    assert (await call.connect("api.test", port))[1].startswith(b"HTTP/1.1 403 ")
    assert "private: true" in call.denials[0][2]
    assert not call.connections


async def test_listed_address_in_any_spelling(world):
    port, other_port = await world.listen(echo), await world.listen(echo)
    call = await world.call(Destination("127.0.0.1", port))
    for spelling in ["localhost", "0x7f.1", "[::ffff:127.0.0.1]"]:
        assert await round_trip(await call.tunnel(spelling, port)) == b"ping"
    assert await round_trip(await call.dial("::ffff:127.0.0.1", port)) == b"ping"
    assert await is_reset(await call.dial("127.0.0.1", other_port))
    assert call.denied == [f"127.0.0.1:{other_port}"]


async def test_stand_in_belongs_to_its_call_and_port(world):
    port, other_port = await world.listen(echo), await world.listen(echo)
    call = await world.call(named(port))
    other_call = await Call(world, call.egress, {}).start()
    address = call.stand_in("api.test")
    assert await round_trip(await call.dial(address, port)) == b"ping"
    assert await is_reset(await other_call.dial(address, port))
    assert await is_reset(await call.dial(address, other_port))
    call.proxy.deny_address(address, 22)
    assert call.denied == [f"api.test:{other_port}", "api.test:22"]


@pytest.mark.parametrize("credentials", [[], [Credential("KEY", "api.test")]])
async def test_protocols_other_than_http(world, credentials):
    async def greeter(stream):
        await stream.send_all(b"220 hello\n")
        await echo(stream)

    greets, listens = await world.listen(greeter), await world.listen(echo)
    call = await world.call(named(greets), named(listens), credentials=credentials)
    stream = await call.direct("api.test", greets)
    assert await read_until(stream, b"\n") == b"220 hello\n"
    assert await round_trip(stream) == b"ping"
    assert await round_trip(await call.direct("api.test", listens), b"\0\0\0\x08") == b"\0\0\0\x08"


async def test_server_may_finish_first(world):
    received = []
    done = trio.Event()

    async def server(stream):
        await stream.send_eof()
        received.append(await read_all(stream))
        done.set()

    port = await world.listen(server)
    stream = await (await world.call(named(port))).tunnel("api.test", port)
    assert await read_all(stream) == b""
    await round_trip(stream, b"late")
    await done.wait()
    assert received == [b"late"]


@pytest.mark.parametrize("pipes", [0, 8])
async def test_bulk_both_ways_leaves_no_descriptor(world, monkeypatch, pipes):
    monkeypatch.setattr(limits, "PIPES", pipes)
    data = b"x" + random.Random(1).randbytes(4 << 20)
    port = await world.listen(echo)
    call = await world.call(named(port))
    before = len(os.listdir("/proc/self/fd"))
    stream = await call.tunnel("api.test", port)

    async def send():
        await stream.send_all(data)
        await stream.send_eof()

    world.nursery.start_soon(send)
    assert await read_all(stream) == data
    await stream.aclose()
    await settle(0.01)
    assert len(os.listdir("/proc/self/fd")) == before


async def test_back_pressure_and_cancellation(world):
    sent = 0
    closed = trio.Event()

    async def flood(stream):
        nonlocal sent
        try:
            while sent < 256 << 20:
                await stream.send_all(bytes(1 << 14))
                sent += 1 << 14
        finally:
            closed.set()

    port = await world.listen(flood)
    call = await world.call(named(port))
    stream = await call.tunnel("api.test", port)
    await settle(0.05)
    assert 0 < sent < 64 << 20
    call.cancel()
    await closed.wait()
    assert sent < 64 << 20
    assert await is_reset(stream)


async def test_reset_by_the_server_is_not_a_clean_end(world):
    async def server(stream):
        await stream.receive_some()
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    port = await world.listen(server)
    stream = await (await world.call(named(port))).tunnel("api.test", port)
    await stream.send_all(b"go")
    assert await is_reset(stream)


@pytest.mark.parametrize("way", ["tunnel", "direct"])
async def test_tls_name_must_match(world, way):
    port = await world.listen(echo)
    call = await world.call(named(port), named(port, "other.test"))
    for name in ["API.test", None]:
        hello = client_hello(name)
        assert await round_trip(await getattr(call, way)("api.test", port), hello) == hello
    warning = b"\x15\x03\x01\x00\x02\x01\x5a"
    for hello in [client_hello("other.test"), warning + client_hello("other.test")]:
        stream = await getattr(call, way)("api.test", port)
        for piece in (hello[:1], hello[1:]):
            await stream.send_all(piece)
            await settle()
        assert await stream.receive_some() == ACCESS_DENIED_ALERT
    assert call.denied == [f"other.test:{port}", f"api.test:{port}"]


async def test_http2_through_a_tunnel(world):
    context = SERVER_CA.context_for("api.test")
    context.set_alpn_protocols(["h2"])
    port = await world.listen(echo, context)
    client = ssl.create_default_context(cadata=SERVER_CA.certificate.decode())
    client.set_alpn_protocols(["h2", "http/1.1"])
    tunnel = await (await world.call(named(port))).tunnel("api.test", port)
    stream = trio.SSLStream(tunnel, client, server_hostname="api.test")
    await stream.send_all(preface := b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
    assert (await read_until(stream, preface), stream.selected_alpn_protocol()) == (preface, "h2")


async def test_next_address_is_tried_and_failures_are_explained(world):
    port = await world.listen(echo)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.2", port))
        call = await world.call(named(port), named(port, "deaf.test"), named(port, "nowhere.invalid"))
        world.resolver.addresses = ["127.0.0.2", "127.0.0.1"]
        assert await round_trip(await call.tunnel("api.test", port)) == b"ping"
        world.resolver.addresses = ["127.0.0.2"]
        assert b"502 cavetrio: cannot connect" in (await call.connect("deaf.test", port))[1]
        assert b"does not resolve" in (await call.connect("nowhere.invalid", port))[1]
    assert not call.denials


async def test_slow_resolver_is_given_up_on_and_holds_none_of_the_hosts_threads(world, monkeypatch):
    monkeypatch.setattr(limits, "CONNECT_TIME", 0.05)
    call = await world.call(named(1, "slow.test"))
    assert (await call.connect("slow.test", 1))[1].startswith(b"HTTP/1.1 502 ")
    assert trio.to_thread.current_default_thread_limiter().borrowed_tokens == 0


def test_the_real_resolver_gives_each_address_once():
    assert dial.look_up("127.0.0.1") == ("127.0.0.1",)


async def test_connect_that_comes_in_pieces_or_is_unusual(world):
    port = await world.listen(echo)
    call = await world.call(named(port))
    for name, answer in [
        ("api.test", b"HTTP/1.1 200 "),
        ("other.test", b"HTTP/1.1 403 cavetrio: other.test"),
    ]:
        for pieces in [(" HTTP/1.1\r\nHo", "st: x\r\n\r\nearly "), (" HTTP/1.0\n\nearly ", "")]:
            stream = await call.to_proxy(f"CONNECT {name}:{port}{pieces[0]}".encode())
            await settle()
            await stream.send_all(pieces[1].encode())
            assert (await read_until(stream)).startswith(answer)
            assert (await round_trip(stream) == b"early ping") == (name == "api.test")


@pytest.mark.parametrize("opening", [b"\x16\x03", client_hello("api.test")[:40]], ids=["record", "hello"])
async def test_tls_that_stalls_never_reaches_the_server(world, monkeypatch, opening):
    monkeypatch.setattr(limits, "HEAD_TIME", 0.05)
    port = await world.listen(echo)
    stream, _ = await (await world.call(named(port))).connect("api.test", port, early=opening)
    with suppress(trio.BrokenResourceError):
        assert await stream.receive_some() == ACCESS_DENIED_ALERT


@pytest.mark.parametrize("first", [b"", bytes(CHUNK)], ids=["copying", "splicing"])
def test_a_host_that_heeds_sigpipe_gets_none(run_async, first):
    async def admit():
        return True

    async def relay_to_nobody():
        async with loops.open_nursery() as nursery:
            nursery.start_soon(relay, Peer(near), Peer(far), loops.Semaphore(1), admit)
            await anyio.wait_all_tasks_blocked()
            server.shutdown(socket.SHUT_RDWR)
            client.sendall(b"to nobody")

    (client, near), (far, server) = socket.socketpair(), socket.socketpair()
    with client, server:
        client.sendall(first)
        signals = []
        before = signal.signal(signal.SIGPIPE, lambda *_: signals.append("SIGPIPE"))
        try:
            run_async(relay_to_nobody)
        finally:
            signal.signal(signal.SIGPIPE, before)
    assert signals == []


async def test_too_many_connections_spare_other_calls(world, monkeypatch):
    monkeypatch.setattr(limits, "CONNECTIONS", 2)
    port = await world.listen(echo)
    call = await world.call(named(port))
    held = [await call.tunnel("api.test", port) for _ in range(2)]
    with pytest.raises((trio.BrokenResourceError, ConnectionResetError)):
        await call.tunnel("api.test", port)
    assert "2 connections" in call.denials[0][2]
    other_call = await Call(world, call.egress, {}).start()
    assert await round_trip(await other_call.tunnel("api.test", port)) == b"ping"
    await round_trip(held[0])
    await settle()
    assert await round_trip(await call.tunnel("api.test", port)) == b"ping"


@pytest.mark.parametrize("preamble", ["api.test {}\n", "127.0.0.1\n", "127.0.0.1 {} x\n", "\xff\n", "9" * 99])
async def test_bad_preamble(world, preamble):
    port = await world.listen(echo)
    call = await world.call(named(port), Destination("127.0.0.1", port))
    assert await is_reset(await call.raw(preamble.format(port).encode()))
    assert not call.connections
