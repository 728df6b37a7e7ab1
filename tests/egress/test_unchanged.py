"""What the proxy reads passes as it was sent, except where a secret has to be kept from the tool."""

import gzip
import io
import random
import zlib

import h11
import pytest
import trio

from cavetrio.egress import Redactor, limits
from cavetrio.egress.compressed import CompressedScrubber
from cavetrio.egress.refusal import PolicyRefusal
from cavetrio.policy.language.model import Credential
from tests.egress.harness import SECRET, Call, Site, ask, named, read_all, read_message, read_until, replying
from tests.egress.proxy_loops import settle

HERE, ELSEWHERE = Credential("KEY", "api.test"), Credential("KEY", "other.test")
RAW, MASK = SECRET.encode(), b"*" * len(SECRET)
PACKED = gzip.compress(b"an archive " * 50, compresslevel=1, mtime=7)
NOISE = random.Random(1).randbytes(limits.HELD_BYTES + 200_000)
GET = b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n"


def response(coding, body, status=b"200 OK", more=b""):
    head = b'HTTP/1.1 %b\r\ncontent-LENGTH: %d\r\nETag: "e"\r\ncontent-encoding: %b\r\n%b\r\n'
    return head % (status, len(body), coding, more) + body


async def read_exactly(stream, count):
    data = b""
    while len(data) < count and (piece := await stream.receive_some()):
        data += piece
    return data


async def fetch(world, *pieces, method="GET"):
    """From the host that gets the secret: the status, the headers and the body."""
    port = await world.listen(replying(*pieces), "api.test")
    call = await world.call(named(port), credentials=[HERE])
    stream, http = await call.https(port), h11.Connection(h11.CLIENT)
    request = h11.Request(method=method, target="/", headers=[("Host", "api.test")])
    await stream.send_all(http.send(request) + http.send(h11.EndOfMessage()))
    head, body = await read_message(stream, http)
    return head.status_code, dict(head.headers), body


EXCHANGES = {
    "gzip": (GET, response(b"gzip", PACKED)),
    "brotli": (GET[:-2] + b"accept-ENCODING: br, zstd\r\n\r\n", response(b"br", b"\x0b\x01\x80abc\x03")),
    "range": (
        GET[:-2] + b"Range: bytes=5-9\r\nX-After: 1\r\n\r\n",
        response(b"gzip", PACKED[5:10], b"206 Part", b"Content-Range: bytes 5-9/99\r\nContent-MD5: x\r\n"),
    ),
    "ranges": (GET[:-2] + b"Range: bytes=0-1,5-9\r\n\r\n", response(b"identity", b"parts", b"206 Parts")),
    "head": (b"HEAD" + GET[3:], response(b"gzip", PACKED).removesuffix(PACKED)),
    "order": (
        b"GET / HTTP/1.1\r\nx-b: 1\r\nConnection: keep-alive, TE\r\n"
        b"hOST: API.test\r\nTE: trailers\r\nX-B: 2\r\n\r\n",
        response(b"identity", b"", more=b"Connection: Keep-Alive\r\nKeep-Alive: timeout=5\r\n"),
    ),
    "trailers": (
        b"PUT / HTTP/1.1\r\ntransfer-encoding: chunked\r\nHost: api.test\r\n\r\n"
        b"1\r\na\r\n0\r\nX-Sum: 1\r\n\r\n",
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\nTrailer: X-Sum\r\n\r\n"
        b"1\r\nb\r\n0\r\nx-sum: 2\r\n\r\n",
    ),
    "target": (GET.replace(b"/", "/voilà?q=café&r=%e9".encode() + b"\xe9", 1), response(b"identity", b"a")),
}


@pytest.mark.parametrize("tls", [None, "api.test"])
@pytest.mark.parametrize("name", EXCHANGES)
async def test_byte_for_byte_where_no_secret_is_sent(world, name, tls):
    request, answer = EXCHANGES[name]
    seen = []

    async def server(stream):
        for _ in range(2):
            seen.append(await read_until(stream, request[-12:]))
            await stream.send_all(answer)

    port = await world.listen(server, tls)
    call = await world.call(named(port, methods=("GET", "HEAD", "PUT")), credentials=[ELSEWHERE])
    stream = await (call.https(port) if tls else call.direct("api.test", port))
    for _ in range(2):
        await stream.send_all(request[:6])
        await settle()
        await stream.send_all(request[6:])
        assert await read_exactly(stream, len(answer)) == answer
    assert seen == [request] * 2


@pytest.mark.parametrize(
    ("target", "status"),
    [
        ("/café/a?q=é", 200),
        ("/caf%C3%A9/a", 200),
        ("http://api.test:PORT/café/a", 200),
        ("/caf__/a", 403),
        ("/cafè/a", 403),
        ("/café/\uff0e\uff0e/admin", 403),
        ("/café/\udce9", 403),
        ("http://api.tést:PORT/café/a", 400),
    ],
)
async def test_a_path_beyond_ascii_is_checked_as_it_is_sent(world, target, status):

    async def server(stream):
        if await stream.receive_some():
            await stream.send_all(response(b"identity", b""))

    port = await world.listen(server)
    stream = await (await world.call(named(port, paths=("/café/*",)))).direct("api.test", port)
    written = target.replace("PORT", str(port)).encode(errors="surrogateescape")
    await stream.send_all(GET.replace(b"/", written, 1))
    assert (await read_until(stream)).split()[1] == b"%d" % status


@pytest.mark.parametrize(("name", "status"), [("X-Sum", 200), ("X_HTTP_Method_Override", 400), ("Host", 400)])
async def test_a_trailer_cannot_undo_a_check(world, name, status):
    port = await world.listen(site := Site())
    stream = await (await world.call(named(port, methods=("PUT",)))).direct("api.test", port)
    await stream.send_all(EXCHANGES["trailers"][0].replace(b"X-Sum", name.encode()))
    await stream.send_eof()
    assert (await read_all(stream)).split()[1] == b"%d" % status
    assert len(site.requests) == (status == 200)


async def test_a_request_with_a_secret_keeps_its_order(world):
    seen = []

    async def server(stream):
        seen.append(await read_until(stream))
        await stream.send_all(response(b"identity", b""))

    port = await world.listen(server, "api.test")
    stream = await (await world.call(named(port), credentials=[HERE])).https(port)
    head = (
        "GET /?q=café HTTP/1.1\r\nauthorization: {}\r\naccept-encoding: {}\r\nhost: api.test\r\nA: 1\r\n\r\n"
    )
    await stream.send_all(head.format("mine", "br").encode())
    await read_until(stream)
    assert seen == [head.format(SECRET, "identity").encode()]


def raw_deflate(data):
    return zlib.compress(data, wbits=-zlib.MAX_WBITS)


ODD_BODIES = [
    (b"gzip", PACKED + bytes(512)),
    (b"gzip", PACKED + bytes(3) + PACKED + b"\r\n"),
    (b"deflate", raw_deflate(b"a" * 999)),
    (
        b"deflate",
        zlib.compress(b"plain text", 0)[2:],
    ),  # it starts with no zlib header, but ends in a checksum
]


@pytest.mark.parametrize("body", [body for _, body in ODD_BODIES])
def test_an_odd_compressed_body_passes_a_byte_at_a_time(body):
    scrubber = CompressedScrubber([], Redactor([SECRET]), "api.test")
    pieces = [piece for byte in body for piece in scrubber.feed(bytes([byte]))]
    assert b"".join(pieces) + scrubber.finish() == body


@pytest.mark.parametrize("answer", [response(b"br", RAW), response(b"gzip", PACKED[:-8] + bytes(8))])
async def test_an_answer_that_cannot_be_searched_is_a_denial(world, answer):
    port = await world.listen(replying(answer), "api.test")
    call = await world.call(named(port), credentials=[HERE])
    stream = await call.https(port)
    await stream.send_all(GET)
    assert (await read_until(stream)).startswith(b"HTTP/1.1 502")
    assert [kind for kind, _, _ in call.denials] == ["credential"]


@pytest.mark.parametrize(
    ("coding", "body"), [(b"gzip", PACKED * 2), (b"deflate", zlib.compress(b"a", 0)), *ODD_BODIES]
)
async def test_a_compressed_body_without_the_secret_is_unchanged(world, coding, body):
    whole = response(coding, body)
    headers = {b"content-length": b"%d" % len(body), b"etag": b'"e"', b"content-encoding": coding}
    assert await fetch(world, whole[:-5], whole[-5:]) == (200, headers, body)


async def test_a_large_compressed_body_is_unchanged(world):
    _, headers, body = await fetch(world, response(b"gzip", packed := gzip.compress(NOISE, 1)))
    assert (headers[b"content-encoding"], body == packed) == (b"gzip", True)


@pytest.mark.parametrize(
    ("coding", "pack", "unpack"),
    [
        (b"GZIP", lambda data: gzip.compress(data[:-5]) + gzip.compress(data[-5:]), gzip.decompress),
        (b"deflate", zlib.compress, zlib.decompress),
        (b"deflate", raw_deflate, lambda body: zlib.decompress(body, -zlib.MAX_WBITS)),
        (b"gzip", lambda data: gzip.compress(b"") + bytes(9) + gzip.compress(data), gzip.decompress),
    ],
)
async def test_a_compressed_echo_is_masked_in_the_servers_coding(world, coding, pack, unpack):
    whole = response(coding, pack(bytes(300_000) + RAW))
    _, headers, body = await fetch(world, whole[:-20], whole[-20:])
    assert (headers[b"content-encoding"], unpack(body)) == (coding, bytes(300_000) + MASK)
    assert b"content-length" not in headers  # it would tell how well a guess beside the secret matches


async def test_a_secret_in_gzips_own_header_is_dropped(world):
    with gzip.GzipFile(RAW.hex(), "wb", fileobj=(packed := io.BytesIO())) as file:
        file.write(b"plain")
    _, _, body = await fetch(world, response(b"gzip", packed.getvalue()))
    assert (gzip.decompress(body), RAW.hex().encode() in body) == (b"plain", False)


async def test_the_length_of_a_compressed_body_that_was_not_searched_is_withheld(world):
    _, headers, _ = await fetch(world, EXCHANGES["head"][1], method="HEAD")
    assert (headers[b"content-encoding"], b"content-length" in headers) == (b"gzip", False)


@pytest.mark.parametrize("answer", [response(b"br", RAW), response(b"gzip", gzip.compress(RAW[:9])[:-9])])
async def test_unreadable_compression_fails_closed(world, answer):
    assert (await fetch(world, answer))[0] == 502


async def test_a_secret_far_into_a_compressed_body_breaks_it_off(world):
    packed, received = gzip.compress(NOISE + RAW, 1), bytearray()
    port = await world.listen(replying(response(b"gzip", packed)), "api.test")
    call = await world.call(named(port), credentials=[HERE])
    stream = await call.https(port)
    await stream.send_all(GET)
    with pytest.raises(trio.BrokenResourceError):
        async for piece in stream:
            received += piece
    assert len(received) < len(packed) - limits.HELD_BYTES + 1000
    assert [kind for kind, _, _ in call.denials] == ["credential"]


def test_a_live_compressed_stream_passes_event_by_event_but_no_part_of_a_secret_does():
    packer, scrubber = zlib.compressobj(), CompressedScrubber([], Redactor([SECRET]), "api.test")

    def send(text):
        packed = packer.compress(text) + packer.flush(zlib.Z_SYNC_FLUSH)
        return b"".join(scrubber.feed(packed))

    assert zlib.decompressobj().decompress(send(b"data: one\n\n")) == b"data: one\n\n"
    assert send(b"data: " + RAW[:9]) == b""
    with pytest.raises(PolicyRefusal):
        send(RAW[9:])


async def test_a_later_call_cannot_read_back_what_the_host_was_sent(world):
    site = Site()
    secure = await world.listen(site, "api.test")
    first = await world.call(named(secure), credentials=[HERE])
    await ask(await first.https(secure))
    log = await world.listen(replying(response(b"identity", site.requests[0]["authorization"].encode())))
    egress = (await world.call(named(log), credentials=[HERE])).egress
    later = await Call(world, egress, {"KEY": SECRET}).start()
    assert await ask(await later.direct("api.test", log)) == (200, MASK)  # in the clear, so it sends none


async def test_a_short_secret_is_not_looked_for_since_it_is_never_sent(world):
    port = await world.listen(replying(response(b"identity", b"the latest test " + RAW)), "api.test")
    credentials = [HERE, Credential("SHORT", "other.test")]
    egress = (await world.call(named(port), credentials=credentials)).egress
    call = await Call(world, egress, {"KEY": SECRET, "SHORT": "test"}).start()
    assert await ask(await call.https(port)) == (200, b"the latest test " + MASK)
