"""Reads the server name out of the first bytes of a TLS connection."""

from __future__ import annotations

from . import limits

ACCESS_DENIED_ALERT = b"\x15\x03\x03\x00\x02\x02\x31"

_ALERT, _HANDSHAKE = 21, 22
_RECORD_TYPES = range(20, 24)
_CLIENT_HELLO = 1
_MOST_RECORDS = 128


class Incomplete(Exception):
    """A sign that more bytes are needed to tell."""


def is_tls(opening: bytes) -> bool:
    """Whether a TLS server might take these first bytes, which covers more than a proper hello."""
    if opening[0] not in _RECORD_TYPES:
        return False
    if len(opening) < 6:
        raise Incomplete
    # Some servers pass over the record's version, and over a warning that comes before the hello.
    hello = opening[0] == _HANDSHAKE and opening[5] == _CLIENT_HELLO
    alert = opening[0] == _ALERT and opening[3:5] == b"\0\2"
    return opening[1] == 3 or hello or alert


def server_name(opening: bytes) -> str | None:
    """The name in a hello, if it has one. Raises ValueError for what two servers might read differently."""
    rest = _hello_body(opening)[34:]  # past the version and the random bytes
    for width in (1, 2, 1):  # the session, the cipher suites, the compression methods
        _, rest = _vector(rest, width)
    extensions = _last_vector(rest) if rest else rest
    names = []
    while extensions:
        kind = bytes(extensions[:2])
        body, extensions = _vector(extensions[2:], 2)
        if kind == b"\0\0":
            names.append(bytes(_last_vector(_last_vector(body)[1:])).decode("ascii"))
    if len(names) > 1:
        raise ValueError("more than one server name")
    return names[0] if names else None


def _hello_body(opening: bytes) -> memoryview:
    """Joins the records that the hello is spread over."""
    message = bytearray()
    position = 0
    for _ in range(_MOST_RECORDS):
        header = opening[position : position + 5]
        if header and header[0] != _HANDSHAKE:
            raise ValueError("not a handshake record")
        end = position + 5 + int.from_bytes(header[3:])
        if end > limits.HEAD_BYTES:
            break
        if end > len(opening):
            raise Incomplete
        message += opening[position + 5 : end]
        position = end
        if message and message[0] != _CLIENT_HELLO:
            raise ValueError("not a client hello")
        if len(message) >= 4 + int.from_bytes(message[1:4]):
            return _vector(memoryview(message)[1:], 3)[0]
    raise ValueError("too long")


def _vector(data: memoryview, width: int) -> tuple[memoryview, memoryview]:
    """A field with a length of `width` bytes before it, and what follows."""
    end = width + int.from_bytes(data[:width])
    if end > len(data):
        raise ValueError("a field runs past its end")
    return data[width:end], data[end:]


def _last_vector(data: memoryview) -> memoryview:
    field, rest = _vector(data, 2)
    if rest:
        raise ValueError("bytes after the last field")
    return field
