import base64
import random
import socket

import h11
import pytest
import trio

from cavetrio import loops
from cavetrio.egress import limits
from cavetrio.egress.channel import HttpChannel
from cavetrio.egress.peer import Peer
from tests.egress.harness import BROKEN, Site, ask, echo, named, read_all, read_message, read_until, replying
from tests.egress.proxy_loops import settle


def head(port, *lines, method="GET"):
    first = [f"{method} http://api.test:{port}/ HTTP/1.1", "Host: api.test"]
    return "\r\n".join([*first, *lines, "", ""]).encode()


async def test_keep_alive_checks_every_request(world):
    site = Site()
    port = await world.listen(site)
    call = await world.call(named(port))
    stream = await call.to_proxy()
    private = [("Proxy-Authorization", "x"), ("Connection", "X-Hop"), ("X-Hop", "1")]
    for path in ["/a", "?b"]:
        assert (await ask(stream, f"http://api.test:{port}{path}", headers=private))[0] == 200
    assert site.requests == [
        {"host": "api.test", "method": "GET", "target": target, "body": b""} for target in ["/a", "/?b"]
    ]
    assert site.connections == 1
    status, body = await ask(stream, f"http://other.test:{port}/", "other.test")
    assert status == 403
    assert f'allow: ["other.test:{port}"]'.encode() in body


async def test_pipelining_then_half_close(world):
    port = await world.listen(Site())
    stream = await (await world.call(named(port))).to_proxy(head(port) * 3)
    await stream.send_eof()
    assert (await read_all(stream)).count(b"HTTP/1.1 200") == 3


async def test_expect_and_chunked_body(world):
    site = Site()
    port = await world.listen(site)
    request = head(port, "Expect: 100-continue", "Transfer-Encoding: chunked", method="POST")
    stream = await (await world.call(named(port))).to_proxy(request)
    assert (await read_until(stream)).startswith(b"HTTP/1.1 100")
    await stream.send_all(b"3\r\nabc\r\n" * 200 + b"40000\r\n" + bytes(0x40000) + b"\r\n0\r\n\r\n")
    assert (await read_until(stream)).startswith(b"HTTP/1.1 200")
    assert site.requests[0]["body"] == b"abc" * 200 + bytes(0x40000)


async def test_early_answer_reaches_a_client_that_is_still_sending(world):
    port = await world.listen(replying(b"HTTP/1.1 413 Too big\r\nContent-Length: 2\r\n\r\nno"))
    call = await world.call(named(port))
    stream = await call.to_proxy(head(port, "Content-Length: 99999999", method="PUT"))
    await stream.send_all(bytes(1 << 20))
    assert (await read_all(stream)).endswith(b"Connection: close\r\n\r\nno")


async def test_old_client_and_server_that_closes(world):
    port = await world.listen(replying(b"HTTP/1.0 200 OK\r\n\r\nto the", b" end"))
    call = await world.call(named(port))
    stream = await call.to_proxy(f"GET http://api.test:{port}/ HTTP/1.0\r\n\r\n".encode())
    assert (await read_all(stream)).endswith(b"\r\n\r\nto the end")
    stream = await call.to_proxy()
    for _ in range(2):
        assert await ask(stream, f"http://api.test:{port}/") == (200, b"to the end")


async def test_idle_connection_that_the_server_closed_is_made_again(world):
    port = await world.listen(replying(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"))
    stream = await (await world.call(named(port))).to_proxy()
    for _ in range(2):
        assert await ask(stream, f"http://api.test:{port}/") == (200, b"ok")
        await settle(0.01)


async def test_upgrade(world):
    async def server(stream):
        assert b"Upgrade: chat" in await read_until(stream)
        await stream.send_all(b"HTTP/1.1 101 OK\r\nUpgrade: chat\r\nConnection: upgrade\r\n\r\nfirst ")
        await echo(stream)

    port = await world.listen(server)
    stream = await (await world.call(named(port))).to_proxy(
        head(port, "Upgrade: chat", "Connection: upgrade")
    )
    assert b"Upgrade: chat" in await read_until(stream)
    await stream.send_all(b"second")
    await stream.send_eof()
    assert await read_all(stream) == b"first second"


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\0\1\2 nonsense\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n", 400),
        (b"GET ftp://api.test/ HTTP/1.1\r\nHost: api.test\r\n\r\n", 400),
        (b"GET http://u@api.test:PORT/ HTTP/1.1\r\nHost: api.test\r\n\r\n", 400),
        (b"GET http://api.test:PORT/ HTTP/1.1\r\nHost: other.test\r\n\r\n", 403),
        (b"CONNECT u@a/../:99999 HTTP/1.1\r\nHost: x\r\n\r\n", 400),
        (b"CONNECT api.test:PORT HTTP/1.1\r\nX: " + b"a" * 200_000, 431),
        (b"CONNECT api.test:PORT HTTP/1.1\r\nX: slow", 408),
        (
            b"PUT http://api.test:PORT/ HTTP/1.1\r\nHost: api.test\r\n"
            b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
            400,
        ),
        (
            b"PUT http://api.test:PORT/ HTTP/1.1\r\nHost: api.test\r\n"
            b"Transfer-Encoding: chunked\r\n\r\nz\r\n",
            400,
        ),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_bad_request(world, monkeypatch, data, status):
    monkeypatch.setattr(limits, "HEAD_TIME", 0.2)
    site = Site()
    port = await world.listen(site)
    stream = await (await world.call(named(port))).to_proxy(data.replace(b"PORT", b"%d" % port))
    answer = await read_all(stream)
    assert answer.startswith(b"HTTP/1.1 %d " % status)
    assert b"\r\n\r\ncavetrio: " in answer
    assert not site.requests


async def test_the_limit_on_a_head_is_exact(world):
    async def server(stream):
        await read_until(stream, size=limits.HEAD_BYTES)
        await stream.send_all(b"HTTP/1.1 204 OK\r\n\r\n")

    port = await world.listen(server)
    call = await world.call(named(port))
    for excess, status in [(0, b"204"), (1, b"431")]:
        padding = "a" * (limits.HEAD_BYTES + excess - len(head(port, "X: ")))
        stream = await call.to_proxy(head(port, f"X: {padding}"))
        assert (await read_until(stream)).split()[1] == status


def test_a_connection_whose_request_was_not_all_sent_is_not_used_again(run_async):
    async def main():
        server = HttpChannel(h11.CLIENT, Peer(ours))
        request = h11.Request(
            method="PUT", target="/", headers=[("Host", "a"), ("Content-Length", "4000000")]
        )
        with loops.move_on_after(0.01):
            await server.send(request, h11.Data(bytes(4_000_000)), h11.EndOfMessage())
        theirs.sendall(b"HTTP/1.1 204 Early\r\n\r\n")
        assert [type(await server.next_event()) for _ in range(2)] == [h11.Response, h11.EndOfMessage]
        assert not server.start_next()

    ours, theirs = socket.socketpair()
    with ours, theirs:
        run_async(main)


async def stall(stream):
    await trio.sleep_forever()


@pytest.mark.parametrize(
    ("server", "status"),
    [
        (replying(), 502),
        (replying(b"nonsense\r\n\r\n"), 502),
        (replying(b"HTTP/1.1 200 OK\r\nX: " + b"a" * 200_000), 502),
        (replying(b"HTTP/1.1 102 Wait\r\n\r\n" * 200), 502),
        (replying(b"HTTP/1.1 101 Unasked\r\n\r\n"), 502),
        (stall, 504),
    ],
)
async def test_bad_server(world, monkeypatch, server, status):
    monkeypatch.setattr(limits, "STALL_TIME", 0.3)
    port = await world.listen(server)
    stream = await (await world.call(named(port))).to_proxy()
    assert (await ask(stream, f"http://api.test:{port}/"))[0] == status


async def test_body_cut_short_is_not_passed_off_as_whole(world):
    port = await world.listen(replying(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n"))
    stream = await (await world.call(named(port))).to_proxy()
    with pytest.raises(trio.BrokenResourceError):
        await ask(stream, f"http://api.test:{port}/")


@pytest.mark.parametrize("ending", ["call cancelled", "client gone"])
@pytest.mark.parametrize("tls", [None, "api.test"])
async def test_upstream_is_closed_mid_download(world, ending, tls):
    closed = trio.Event()

    async def server(stream):
        await read_until(stream)
        await stream.send_all(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nsome")
        try:
            await read_all(stream)
        finally:
            closed.set()

    port = await world.listen(server, tls)
    call = await world.call(named(port, methods=("GET",)))
    tunnel = await call.tunnel("api.test", port)
    stream = call.secure(tunnel) if tls else tunnel
    await stream.send_all(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n")
    await read_until(stream, b"some")
    assert not closed.is_set()
    if ending == "call cancelled":
        call.cancel()
    else:
        await tunnel.aclose()
    with trio.fail_after(5):
        await closed.wait()


async def test_mutated_requests_never_pass_the_rules(world):
    site = Site()
    port = await world.listen(site)
    call = await world.call(named(port, methods=("POST",), paths=("/v1/*",)))
    original = (
        b"POST /v1/a HTTP/1.1\r\nHost: api.test\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n"
    )
    pieces = [
        b"",
        b"\r\n",
        b"\n",
        b" ",
        b"/../",
        b"%2e",
        b"\0",
        b"\xff",
        b":",
        b"Upgrade: h2c\r\n",
        b"GET /x ",
    ]
    chance = random.Random(5)
    for _ in range(100):
        data = bytearray(original * 2)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(data))
            data[at : at + chance.randint(0, 3)] = chance.choice(pieces)
        stream = await call.direct("api.test", port)
        await stream.send_all(data)
        try:
            await stream.send_eof()
            await read_all(stream)
        except BROKEN:
            pass
        await stream.aclose()
    assert len(site.requests) > 10
    for request in site.requests:
        assert (request["method"], request["host"], request["target"][:4]) == ("POST", "api.test", "/v1/")
        assert "/../" not in request["target"]
        assert "upgrade" not in request


LOGIN = base64.b64encode(b"me:p@ss word")


class Corporate:
    """An upstream proxy that wants a password, and plays every server itself."""

    def __init__(self):
        self.targets = []

    async def __call__(self, stream):
        request, _ = await read_message(stream, h11.Connection(h11.SERVER))
        self.targets.append(request.target.decode())
        if (b"proxy-authorization", b"Basic " + LOGIN) not in request.headers:
            await stream.send_all(b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n")
        elif request.method == b"CONNECT":
            await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\nbanner\n")
        else:
            await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\nyou sent " + LOGIN)


async def test_upstream_proxy(world):
    corporate = Corporate()
    url = f"http://me:p%40ss%20word@proxy.test:{await world.listen(corporate)}"
    inside = await world.listen(echo)
    listed = [named(443, "*.far.invalid"), named(80, "a.far.invalid"), named(inside)]
    call = await world.call(*listed, HTTPS_PROXY=url, http_proxy=url, NO_PROXY="x, .b.far.invalid")
    assert await read_all(await call.tunnel("a.far.invalid", 443)) == b"banner\n"
    masked = 200, b"you sent " + b"*" * len(LOGIN)
    assert await ask(await call.to_proxy(), "http://a.far.invalid/1", "a.far.invalid") == masked
    assert await ask(await call.direct("a.far.invalid", 80), "/2", "a.far.invalid") == masked
    assert b"does not resolve" in (await call.connect("b.far.invalid", 443))[1]
    assert b" 403 " in (await call.connect("unlisted.invalid", 443))[1]
    await call.tunnel("api.test", inside)
    assert corporate.targets == [
        "a.far.invalid:443",
        "http://a.far.invalid:80/1",
        "http://a.far.invalid:80/2",
    ]


@pytest.mark.parametrize(("scheme", "words"), [("http", "answered 407"), ("socks5", "must have the form")])
async def test_upstream_proxy_failure_is_explained(world, scheme, words):
    url = f"{scheme}://me:wrong@127.0.0.1:{await world.listen(Corporate())}"
    call = await world.call(named(443, "far.invalid"), HTTPS_PROXY=url)
    _, answer = await call.connect("far.invalid", 443)
    assert answer.startswith(b"HTTP/1.1 502 ")
    assert words in call.denials[0][2]
    assert b"wrong" not in answer
