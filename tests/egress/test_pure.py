"""The decisions that need no socket. No address here is ever dialled."""

import base64
import html
import json
import posixpath
import re
import struct
import subprocess
import sys
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import quote, unquote

import h11
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from hypothesis import given, settings
from hypothesis import strategies as st

from cavetrio.egress import CallEgress, Egress, Redactor, limits, resolve_secrets, stores
from cavetrio.egress.addresses import STAND_INS, classify
from cavetrio.egress.credentials import inject, placeholder
from cavetrio.egress.dial import direct_route
from cavetrio.egress.hello import Incomplete, server_name
from cavetrio.egress.ranges import Window
from cavetrio.egress.redact import cannot_be_hidden, is_short
from cavetrio.egress.refusal import PolicyRefusal, Refusal
from cavetrio.egress.rules import HttpSite, check_request, intercepts, read_target
from cavetrio.egress.scrub import WebSocketScrubber
from cavetrio.egress.upstream import UpstreamSettings
from cavetrio.errors import CallRefused, IsolationError
from cavetrio.policy.language.model import Credential, Destination
from tests.egress.harness import SECRET, SERVER_CA, client_hello, dns_query

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
RAW = SECRET.encode()
CLASSES = {
    "public": "8.8.8.8 172.32.0.1 2606:4700::1 64:ff9b::808:808",
    "private": "10.0.0.1 172.31.0.1 192.168.1.1 100.64.0.1 198.18.0.1 fd12::1 2002:a00:1::",
    "loopback": "127.8.8.8 ::1 ::ffff:127.0.0.1",
    "link-local": "169.254.1.1 fe80::1%lo",
    "metadata": "169.254.169.254 100.100.100.200 168.63.129.16 fd00:ec2::254 64:ff9b::a9fe:a9fe",
    "reserved": "0.0.0.0 224.0.0.1 255.255.255.255 :: ::7f00:1 ff02::1 2001::1 64:ff9b:1::1",
}


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("private", [False, True])
def test_address_classes(kind, private):
    entries = (Destination("a.test", private=private),)
    for address in CLASSES[kind].split():
        assert classify(address) == kind
        if kind == "public" or (private and kind in ("private", "loopback")):
            assert direct_route("a.test", 443, entries, [address]).addresses == (address,)
        else:
            with pytest.raises(PolicyRefusal, match=kind):
                direct_route("a.test", 443, entries, [address])


def test_mixed_answers_and_mixed_entries():
    wide, narrow = Destination("*.a.test"), Destination("x.a.test", private=True, methods=("GET",))
    assert direct_route("x.a.test", 443, (wide,), ["10.0.0.1", "8.8.8.8"]).addresses == ("8.8.8.8",)
    assert direct_route("x.a.test", 443, (wide, narrow), ["10.0.0.1"]).is_limited
    assert not direct_route("x.a.test", 443, (wide, narrow), ["8.8.8.8"]).is_limited


@pytest.mark.parametrize(
    ("no_proxy", "host", "exempt"),
    [
        ("*", "a.test", True),
        ("A.test", "b.a.test", True),
        ("*.a.test", "b.a.test", True),
        ("a.test", "ba.test", False),
        ("a.test:443", "a.test", True),
        ("a.test:80", "a.test", False),
        ("<local>, 8.8.0.0/16", "8.8.8.8", True),
        ("::1,8.8.0.0/16", "8.9.8.8", False),
    ],
)
def test_no_proxy(no_proxy, host, exempt):
    upstream = UpstreamSettings({"HTTPS_PROXY": "proxy.test:8080", "NO_PROXY": no_proxy})
    assert (upstream.choose(host, 443, plain_http=False) is None) == exempt


def allows(pattern, path, *headers):
    request = h11.Request(method="GET", target=path, headers=[("Host", "a.test"), *headers])
    entry = Destination("a.test", methods=("GET",), paths=(pattern,))
    try:
        check_request([entry], request, read_target(request, HttpSite("a.test", 443, True)))
    except Refusal:
        return False
    return True


def test_paths_as_servers_read_them():
    for path in ["/v1/", "/v1/a/b", "/%761/a", "/v1/a%2Fb", "/v1/a..b/.c", "/v1/100%25", "/v1/%C3%A9;x"]:
        assert allows("/v1/*", path), path
    escapes = (
        "../x %2e%2E/x ..%2fx ..\\x ..%5cx %252e%252e/x ..;/x %c0%ae%c0%ae/x %ef%bc%8e./x %u002e./x .. a%00"
    )
    for path in ["/v1", "/v10/a", "/V1/a", "//v1/a", "/v1%2Fa", "/x/../v1/a", "/v1/a#b"]:
        assert not allows("/v1/*", path), path
    for rest in escapes.split():
        assert not allows("/v1/*", f"/v1/{rest}"), rest
    assert allows("/v1/*.json*", "/v1/a.json/b") and not allows("/v1/*.json*", "/v1/a/b.json")
    assert allows("/a/*/b.txt", "/a/x/b.txt")
    for middle in ["", "x/y", "x%2Fy", "x%5Cy", "x%3F", ";x"]:
        assert not allows("/a/*/b.txt", f"/a/{middle}/b.txt"), middle


def test_override_headers():
    assert allows("/*", "/a", ("X-HTTP-Method-Override", "get"))
    assert not allows("/*", "/a", ("X_HTTP_Method_Override", "DELETE"))
    assert not allows("/a", "/a", ("X-Original-URL", "/admin"))


@seeded
@given(st.lists(st.sampled_from(["/", "/", "v1", "a", ".", "..", "%2e", "%2f", "%25", "2e", "\\", ";"])))
def test_allowed_path_stays_inside_however_it_is_read(parts):
    path = "/v1/" + "".join(parts)
    if allows("/v1/*", path):
        for _ in range(3):
            assert (posixpath.normpath(path.replace("\\", "/")) + "/").startswith("/v1/")
            path = unquote(path)


def in_records(hello, size):
    pieces = [hello[at : at + size] for at in range(5, len(hello), size)]
    return b"".join(hello[:3] + struct.pack("!H", len(piece)) + piece for piece in pieces)


HELLO = client_hello("api.test")


def test_hello_in_pieces():
    for hello in (HELLO, in_records(HELLO, 50)):
        assert server_name(hello + b"\x17early data") == "api.test"
        for length in range(len(hello)):
            with pytest.raises(Incomplete):
                server_name(hello[:length])
    with pytest.raises(ValueError, match="too long"):
        server_name(b"\x16\x03\x01\0\0" * 1000)


def test_hello_with_two_names():
    name = b"\0\0\0\6\0\4\0\0\1a"

    def hello(extensions):
        body = bytes(38) + struct.pack("!H", len(extensions)) + extensions
        return b"\x16\x03\x01" + struct.pack("!HHH", len(body) + 4, 0x100, len(body)) + body

    assert server_name(hello(name)) == "a"
    with pytest.raises(ValueError, match="more than one"):
        server_name(hello(name * 2))


@seeded
@given(st.dictionaries(st.integers(0, 200), st.integers(0, 255), max_size=4))
def test_damaged_hello_gives_only_a_name_that_is_there(damage):
    hello = bytes(damage.get(at, byte) for at, byte in enumerate(HELLO))
    with suppress(Incomplete, ValueError):
        assert (server_name(hello) or "").encode() in hello


def dns_call():
    denials = []
    egress = Egress([Destination("*.a.test")], [], {})
    return CallEgress(egress, {}, lambda *denial: denials.append(denial), print), denials


def code_and_count(answer):
    return answer[3] & 15, answer[7]


def test_dns_answers():
    call, denials = dns_call()
    first, again, other = (call.answer_dns(dns_query(name)) for name in ["x.a.test", "X.A.test", "y.a.test"])
    assert code_and_count(first) == (0, 1)
    assert ip_address(first[-4:]) in STAND_INS
    assert first[-4:] == again[-4:] != other[-4:]
    assert code_and_count(call.answer_dns(dns_query("x.a.test", 28))) == (0, 0)
    for name in ["a.test", "1.0.0.127.in-addr.arpa", "\x1b.a.test"]:
        assert code_and_count(call.answer_dns(dns_query(name))) == (3, 0)
    assert [target for _, target, _ in denials] == ["a.test"]
    assert call.answer_dns(first) is None


def test_names_are_bounded(monkeypatch):
    monkeypatch.setattr(limits, "NAMES", 2)
    call, denials = dns_call()
    codes = [call.answer_dns(dns_query(f"n{n}.a.test"))[3] & 15 for n in [0, 1, 2, 0]]
    assert codes == [0, 0, 2, 0]
    assert "2 names" in denials[0][2]


@seeded
@given(st.integers(0, 26), st.binary(max_size=20), st.integers(0, 26))
def test_any_query_gets_a_small_answer_or_none(keep, noise, resume):
    query = dns_query("x.a.test")[:keep] + noise + dns_query("x.a.test")[resume:]
    answer = dns_call()[0].answer_dns(query)
    assert answer is None or (answer[:2] == query[:2] and answer[2] & 0x80 and len(answer) <= len(query) + 16)


@pytest.mark.parametrize(
    "encode",
    [
        str,
        quote,
        lambda text: quote(text, safe=""),
        json.dumps,
        lambda text: json.dumps(text).replace("/", "\\/"),
        html.escape,
        repr,
        lambda text: text.encode().hex(),
        *[
            lambda text, user=user: base64.b64encode(f"{user}:{text}!".encode()).decode()
            for user in ("", "a", "ab")
        ],
    ],
)
def test_encodings_are_masked(encode):
    secret = 'p"a/ß+w<o>rd\\ 0123456789'
    redactor = Redactor([secret])
    assert len(redactor.redact_text(encode(secret)).replace("*", "")) <= 8
    assert redactor.redact_text(encode("nothing of the kind")) == encode("nothing of the kind")


@seeded
@given(st.lists(st.text("ab ", min_size=2, max_size=5), max_size=3), st.lists(st.text("ab ")), st.booleans())
def test_streaming_equals_one_shot(secrets, chunks, whole_words):
    redactor = Redactor(secrets)
    stream = redactor.stream(whole_words=whole_words)
    output = b"".join(stream.feed(chunk.encode()) for chunk in chunks) + stream.flush()
    assert output == redactor.redact("".join(chunks).encode())
    assert not any(secret.encode() in output for secret in secrets)


def test_what_is_held_back():
    redactor = Redactor([SECRET])
    assert [redactor.stream().feed(guess) for guess in (b"a sk-l", b"a sk-X")] == [b"a ", b"a sk-X"]
    assert {redactor.stream(whole_words=True).feed(guess) for guess in (b"a sk-l", b"a sk-X")} == {b"a "}


@seeded
@given(st.integers(0, 300), st.integers(0, 330), st.integers(1, 400))
def test_websocket_message_is_masked_however_it_is_cut(padding, cut, step):
    message = b" " * padding + RAW
    parts = [(0x01, message[:cut]), (0x80, message[cut:])]
    first, last = (struct.pack("!BBH", flags, 126, len(part)) + part for flags, part in parts)
    wire = first + b"\x89\x01p" + last
    scrubber = WebSocketScrubber(Redactor([SECRET]))
    frames = [frame for at in range(0, len(wire), step) for frame in scrubber.feed(wire[at : at + step])]
    frames.remove(b"\x89\x01p")
    assert [frame[0] for frame in frames] == [0x01, *[0] * (len(frames) - 2), 0x80]
    payload = b"".join(frame[4 if frame[1] == 126 else 2 :] for frame in frames)
    assert payload == b" " * padding + b"*" * len(RAW)


def test_a_range_is_described_as_it_is_cut_and_never_ends_without_a_margin():
    def narrow(sent, *more):
        window = Window(b"GET", [(b"Range", b"bytes=100-199")], 10)
        assert window.headers == [(b"Range", b"bytes=90-209")]
        return [value for _, value in window.narrow(206, [(b"Content-Range", sent), *more])[1]]

    assert narrow(b"bytes 90-209/999") == [b"bytes 100-199/999", b"100"]
    assert narrow(b"bytes 90-149/150") == [b"bytes 100-149/150", b"50"]
    assert narrow(b"bytes 90-149/999") == [b"bytes 100-139/999", b"40"]
    assert narrow(b"items 0-9/20") == [b"items 0-9/20"]
    for sent in [(b"bytes 100-199/999",), (b"",), (b"bytes 90-209/999", (b"Content-Encoding", b"gzip"))]:
        with pytest.raises(Refusal):
            narrow(*sent)
    upload = [(b"x-ms-range", b"bytes=512-1023")]
    assert Window(b"PUT", upload, 10).headers == upload


def test_compressed_websocket_frame_is_refused():
    with pytest.raises(Refusal):
        list(WebSocketScrubber(Redactor([SECRET])).feed(b"\xc1\x01a"))


def test_placeholder_chooses_among_credentials():
    credentials = [Credential(name, "a.test", format="Bearer {}") for name in ("A", "B")]
    for written, sent in [(placeholder("B"), b"Bearer 2"), ("mine", b"Bearer 1")]:
        headers = [(b"authorization", written.encode()), (b"AUTHORIZATION", b"again")]
        assert inject(headers, credentials, {"A": "1", "B": "2"}) == [(b"authorization", sent)]


@pytest.mark.parametrize("value", [None, "", "hunter2\n", "hunter2\r\nX: y", "\ufeffhunter2", b"hunter2"])
def test_unusable_secret(value):
    with pytest.raises(CallRefused) as caught:
        resolve_secrets([Credential("KEY", "a.test")], {} if value is None else {"KEY": value})
    assert caught.value.code == f"cave_sandbox_credential_{'invalid' if value else 'missing'}"
    assert "hunter2" not in str(caught.value)


def test_only_listed_secrets_are_kept():
    assert resolve_secrets([Credential("PEM", expose=True)], {"PEM": "a\nb", "X": "y"}) == {"PEM": "a\nb"}


def test_environment_and_bundle(tmp_path):
    listed = [Destination("a.test")]
    plain = Egress(listed, [Credential("SHOWN", expose=True)], {})
    assert plain.worker_files() == {}
    assert {name.upper() for name in plain.worker_variables()} == {"HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"}

    roots = tmp_path / "roots.pem"
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()
    )
    host = {"SSL_CERT_FILE": str(roots)}
    roots.write_bytes(b"\xef\xbb\xbf" + (SERVER_CA.certificate + key).replace(b"\n", b"\r\n"))
    assert Egress(listed, [], host).worker_files()[stores.BUNDLE] == SERVER_CA.certificate
    opened = Egress(listed, [Credential("KEY", "a.test")], host)
    assert opened.worker_files()[stores.BUNDLE].count(b"BEGIN") == 2
    assert opened.worker_variables()["KEY"] == placeholder("KEY")
    for unusable in (key, b"-----BEGIN CERTIFICATE-----\nabcde\n-----END CERTIFICATE-----"):
        roots.write_bytes(unusable)
        with pytest.raises(IsolationError, match="SSL_CERT_FILE"):
            Egress(listed, [], host)


@pytest.mark.parametrize(
    ("entry", "credential", "expected"),
    [
        (Destination("a.test"), Credential("KEY", "b.test"), False),
        (Destination("a.test"), Credential("KEY", None, expose=True), False),
        (Destination("a.test"), Credential("KEY", "a.test"), True),
        (Destination("*.a.test"), Credential("KEY", "api.a.test"), True),
        (Destination("api.a.test"), Credential("KEY", "*.a.test"), True),
        (Destination("a.test", methods=("GET",)), Credential("KEY", "b.test"), True),
        (Destination("a.test", paths=("/v1/*",)), Credential("KEY", "b.test"), True),
    ],
)
def test_only_rules_for_requests_and_credentials_need_interception(entry, credential, expected):
    assert intercepts(iter([Destination("other.test"), entry]), iter([credential])) == expected


def test_heavy_modules_load_only_when_needed():
    script = """
import sys
from cavetrio.egress import Redactor
assert not {"trio", "ssl"} & set(sys.modules)
from cavetrio.egress import CallEgress, Egress
from cavetrio.policy.language.model import Destination
CallEgress(Egress([Destination("a.test")], [], {}), {}, print, print)
assert not {"h11", "cryptography", "trio", "anyio"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@settings(seeded, max_examples=300)
@given(
    st.lists(st.sampled_from(["ab", "a", "b", " ", "é", "“", "\0", ". ", "a.", "a-", "-a"])),
    st.integers(1, 5),
)
def test_a_short_secret_is_masked_as_a_word_of_text_however_it_is_cut(pieces, step):
    text, nul, rest = "".join(pieces).partition("\0")
    expected = re.sub(r"(?<![ab][.-])\bab\b(?![.-]?\0|[.-]\w)", "**", text + nul) + rest
    data, stream = "".join(pieces).encode(), Redactor([], words=["ab"]).stream()
    output = b"".join(stream.feed(data[at : at + step]) for at in range(0, len(data), step)) + stream.flush()
    assert (output.decode(), stream.has_masked) == (expected, output != data)


@pytest.mark.parametrize(
    ("secrets", "short", "unhidden"),
    [
        ("x hunter2 postgres Administrator 123456789012345", True, True),
        ("hunter22 admin:admin test-user my_password MyPassword1 2024-01-01 my_secret_password", True, False),
        ("xKfjQpLm correcthorsebattery 1111111111111111 correct-horse-battery P@ssw0rd", False, False),
        ("a8f3k2m9 kqzmxa42 sk-4f9a07c1d2e8 key-4929071133 AKIAIOSFODNN7EXAMPLE", False, False),
    ],
)
def test_what_counts_as_short(secrets, short, unhidden):
    for secret in secrets.split():
        assert (is_short(secret), cannot_be_hidden(secret)) == (short, unhidden), secret
