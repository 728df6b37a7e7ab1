import base64
import json
import random
import ssl
from contextlib import nullcontext

import h11
import pytest
import trio

from cavetrio.egress.authority import Authority
from cavetrio.egress.credentials import placeholder
from cavetrio.policy.language.model import Credential, Destination
from tests.egress.harness import (
    SECRET,
    SERVER_CA,
    Call,
    Site,
    ask,
    echo,
    named,
    read_all,
    read_message,
    read_until,
    replying,
)
from tests.egress.proxy_loops import settle

KEY = Credential("KEY", "api.test", format="Bearer {}")
BEARER = [("Authorization", f"Bearer {placeholder('KEY')}")]
RAW, MASK = SECRET.encode(), b"*" * len(SECRET)


@pytest.mark.parametrize("way", ["tunnel", "direct"])
async def test_server_gets_the_secret_and_the_client_does_not(world, way):
    site = Site()
    port = await world.listen(site, "api.test")
    call = await world.call(named(port), credentials=[KEY])
    stream = call.secure(await getattr(call, way)("api.test", port))
    for headers in (BEARER, [], [("Connection", "Authorization"), *BEARER]):
        _, body = await ask(stream, headers=headers)
        assert site.requests[-1]["authorization"] == f"Bearer {SECRET}"
        assert json.loads(body)["authorization"] == f"Bearer {MASK.decode()}"
    assert site.connections == 1


async def test_each_call_has_its_own_secret(world):
    site = Site()
    port = await world.listen(site, "api.test")
    first = await world.call(named(port), credentials=[KEY])
    second = await Call(world, first.egress, {"KEY": "second-secret"}).start()
    for call in (second, first):
        await ask(await call.https(port))
    assert [each["authorization"] for each in site.requests] == ["Bearer second-secret", f"Bearer {SECRET}"]


async def test_basic(world):
    site = Site()
    port = await world.listen(site, "api.test")
    call = await world.call(named(port), credentials=[KEY])
    sent = b"Basic " + base64.b64encode(f"git:{placeholder('KEY')}".encode())
    _, body = await ask(await call.https(port), headers=[("Authorization", sent)])
    assert base64.b64decode(site.requests[0]["authorization"][6:]) == b"git:" + RAW
    assert site.requests[0]["authorization"][14:24].encode() not in body


async def test_other_hosts_are_not_opened_and_get_only_the_placeholder(world):
    site = Site()
    port = await world.listen(site, "other.test")
    call = await world.call(named(port), named(port, "other.test"), credentials=[KEY])
    only_the_servers_ca = ssl.create_default_context(cadata=SERVER_CA.certificate.decode())
    tunnel = await call.tunnel("other.test", port)
    stream = trio.SSLStream(tunnel, only_the_servers_ca, server_hostname="other.test")
    await ask(stream, host="other.test", headers=BEARER)
    assert site.requests[0]["authorization"] == BEARER[0][1]


async def test_secret_never_goes_over_plain_http(world):
    site = Site()
    port = await world.listen(site)
    call = await world.call(named(port), credentials=[KEY])
    for stream in (await call.to_proxy(), await call.direct("api.test", port)):
        assert (await ask(stream, f"http://api.test:{port}/"))[0] == 200
        assert (await ask(stream, f"http://api.test:{port}/", headers=BEARER))[0] == 403
    assert [each.get("authorization") for each in site.requests] == [None, None]
    assert [kind for kind, _, _ in call.denials] == ["credential"] * 2


async def test_https_url_sent_to_the_proxy_in_the_clear(world):
    site = Site()
    port = await world.listen(site, "api.test")
    call = await world.call(named(port), credentials=[KEY])
    assert MASK in (await ask(await call.to_proxy(), f"https://api.test:{port}/"))[1]
    assert site.requests[0]["authorization"] == f"Bearer {SECRET}"


@pytest.mark.parametrize("name", ["localhost", "127.0.0.1"])
async def test_loopback_by_either_name(world, name):
    port = await world.listen(Site(), "127.0.0.1")
    call = await world.call(Destination("127.0.0.1", port), credentials=[Credential("KEY", "127.0.0.1")])
    assert MASK in (await ask(call.secure(await call.dial("127.0.0.1", port), name), host=name))[1]


@pytest.mark.parametrize("fault", ["name", "issuer"])
async def test_bad_certificate(world, fault):
    site = Site()
    port = await world.listen(site, "other.test" if fault == "name" else Authority().context_for("api.test"))
    call = await world.call(named(port), credentials=[KEY])
    status, body = await ask(await call.https(port))
    assert status == 502
    assert b"certificate was not accepted" in body
    assert call.denied == [f"api.test:{port}"]
    assert not site.requests


async def test_client_that_distrusts_the_proxy_is_told_why(world):
    port = await world.listen(Site(), "api.test")
    call = await world.call(named(port), credentials=[KEY])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tunnel = await call.tunnel("api.test", port)
    with pytest.raises(trio.BrokenResourceError):
        await trio.SSLStream(tunnel, context, server_hostname="api.test").do_handshake()
    await tunnel.aclose()
    await settle(0.01)
    assert "$SSL_CERT_FILE" in call.denials[0][2]


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        ({"target": "/v1/a?x=/../y"}, 200),
        ({"target": "/v1/a", "method": "POST"}, 403),
        ({"target": "/v2/a"}, 403),
        ({"target": "/v1/%2e%2e/admin"}, 403),
        ({"target": "/v1/a", "host": "other.test"}, 403),
        ({"target": "/v1/a", "host": "api.test:1"}, 403),
        ({"target": "https://other.test/v1/a"}, 403),
        ({"target": "other.test:443", "method": "CONNECT"}, 400),
    ],
)
@pytest.mark.parametrize("tls", [None, "api.test"])
async def test_methods_and_paths(world, tls, request_, status):
    site = Site()
    port = await world.listen(site, tls)
    call = await world.call(named(port, methods=("GET",), paths=("/v1/*",)))
    stream = await call.direct("api.test", port)
    assert (await ask(call.secure(stream) if tls else stream, **request_))[0] == status
    assert (len(site.requests), len(call.denials)) == (status == 200, status == 403)


async def answer_from(world, *pieces):
    port = await world.listen(replying(*pieces), "api.test")
    return await (await world.call(named(port), credentials=[KEY])).https(port)


async def test_secret_is_masked_in_every_part_of_a_response(world):
    chunks = [b"1\r\n%c\r\n" % byte for byte in RAW]
    stream = await answer_from(
        world,
        b"HTTP/1.1 103 Hint\r\nLink: %s\r\n\r\n" % RAW,
        b"HTTP/1.1 200 %s\r\nLocation: /?k=%s\r\nTransfer-Encoding: chunked\r\n\r\n" % (RAW, RAW),
        *chunks,
        b"0\r\nX-Trailer: %s\r\n\r\n" % RAW,
    )
    await stream.send_all(b"GET / HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n\r\n")
    answer = await read_all(stream)
    assert answer.count(b"*") == 5 * len(RAW)
    assert b"sk-" not in answer


@pytest.mark.parametrize("says_goodbye", [True, False])
async def test_body_that_ends_with_the_connection_ends_as_the_servers_tls_did(world, says_goodbye):
    async def server(stream):
        await replying(b"HTTP/1.1 200 OK\r\n\r\nsome")(stream)
        await (stream.unwrap() if says_goodbye else stream.transport_stream.send_eof())

    port = await world.listen(server, "api.test")
    stream = await (await world.call(named(port), credentials=[KEY])).https(port)
    await stream.send_all(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n")
    assert b"chunked" not in await read_until(stream, b"some")
    with nullcontext() if says_goodbye else pytest.raises(trio.BrokenResourceError):
        assert await stream.receive_some() == b""


async def test_events_are_not_held_back(world):
    async def server(stream):
        await read_until(stream)
        await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\ndata: one\n\n")
        await trio.sleep_forever()

    port = await world.listen(server, "api.test")
    stream = await (await world.call(named(port), credentials=[KEY])).https(port)
    await stream.send_all(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n")
    with trio.fail_after(5):
        assert (await read_until(stream, b"data: one\n\n")).startswith(b"HTTP/1.1 200")


async def test_secret_cannot_be_fetched_a_range_at_a_time(world):
    whole = bytes(range(256)) + RAW + bytes(range(256))
    masked, size = whole.replace(RAW, MASK), len(whole)

    async def server(stream):
        http = h11.Connection(h11.SERVER)
        while request := (await read_message(stream, http))[0]:
            headers, status, body = [], 200, whole
            if asked := dict(request.headers).get(b"range") or request.target[1:]:
                first, last = asked.removeprefix(b"bytes=").split(b"-")
                part = range(size)[int(first) : int(last or size) + 1] if first else range(size)[-int(last) :]
                headers = [("Content-Range", f"bytes {part[0]}-{part[-1]}/{size}")]
                status, body = 206, whole[part.start : part.stop]
            events = h11.Response(status_code=status, headers=headers), h11.Data(body), h11.EndOfMessage()
            await stream.send_all(b"".join(map(http.send, events)))
            http.start_next_cycle()

    port = await world.listen(server, "api.test")
    stream = await (await world.call(named(port), credentials=[KEY])).https(port)
    for asked, answer in [
        *((f"{at}-{at + 9}", (206, masked[at : at + 10])) for at in (0, 250, 260, 275, size - 5)),
        ("270-", (206, masked[270:])),
        ("-260", (206, masked[-260:])),
        ("-9999", (206, masked)),
        (f"{size}-", (416, b"")),
        ("256-260,261-270", (200, masked)),
    ]:
        assert await ask(stream, headers=[("Range", f"bytes={asked}")]) == answer, asked
    assert (await ask(stream, "/260-265"))[0] == 502


async def test_broken_response_is_not_quoted(world):
    status, body = await ask(await answer_from(world, b"HTTP/1.1 200 OK\r\n%s\r\n\r\n" % RAW))
    assert status == 502
    assert RAW not in body


async def test_websocket(world):
    heads = []

    async def server(stream):
        heads.append(await read_until(stream))
        await stream.send_all(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n")
        await read_until(stream, b"hi")
        await stream.send_all(b"\x01\x05" + RAW[:5] + b"\x80%c" % (len(RAW) - 5) + RAW[5:])
        await trio.sleep_forever()

    port = await world.listen(server, "api.test")
    stream = await (await world.call(named(port), credentials=[KEY])).https(port)
    await stream.send_all(
        b"GET / HTTP/1.1\r\nHost: api.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n"
    )
    assert (await read_until(stream)).startswith(b"HTTP/1.1 101")
    await stream.send_all(b"hi")
    assert await read_until(stream, MASK) == b"\x01\x00\x80%c" % len(RAW) + MASK
    assert RAW in heads[0]
    assert b"deflate" not in heads[0]


async def test_upgraded_tls_carries_both_ways_at_once(world):
    data = random.Random(2).randbytes(16 << 20)  # more than the sockets on the way can hold

    async def server(stream):
        await read_until(stream)
        await stream.send_all(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n")
        await echo(stream)

    port = await world.listen(server, "api.test")
    stream = await (await world.call(named(port, methods=("GET",)))).https(port)
    await stream.send_all(
        b"GET / HTTP/1.1\r\nHost: api.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    )
    assert (await read_until(stream)).startswith(b"HTTP/1.1 101")
    world.nursery.start_soon(stream.send_all, data)
    await settle(0.02)
    received = bytearray()
    while len(received) < len(data) and (piece := await stream.receive_some()):
        received += piece
    assert received == data


async def test_server_that_hangs_up_in_the_handshake(world):
    async def server(stream):
        await stream.receive_some()

    port = await world.listen(server)
    status, body = await ask(await (await world.call(named(port), credentials=[KEY])).https(port))
    assert (status, body) == (502, b"cavetrio: the TLS handshake with api.test:%d failed\n" % port)


async def test_an_intercepted_client_is_offered_only_http1(world):
    port = await world.listen(Site(), "api.test")
    call = await world.call(named(port), credentials=[KEY])
    context = ssl.create_default_context(cadata=call.egress.trust.bundle.decode())
    context.set_alpn_protocols(["h2", "http/1.1"])
    stream = trio.SSLStream(await call.tunnel("api.test", port), context, server_hostname="api.test")
    assert ((await ask(stream))[0], stream.selected_alpn_protocol()) == (200, "http/1.1")
