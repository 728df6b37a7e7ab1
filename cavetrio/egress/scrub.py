"""Keeps secrets out of what a server sends back: heads, bodies and WebSocket messages. No I/O."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from .compressed import CompressedScrubber
from .credentials import Headers, with_header
from .redact import Redactor
from .refusal import PolicyRefusal, Refusal
from .rules import tokens, without

_FINAL, _EXTENSION_BITS, _OPCODE, _CONTROL, _MASKED = 0x80, 0x70, 0x0F, 0x08, 0x80


def ask_uncompressed(headers: Headers) -> Headers:
    """The length of a compressed answer would show how well a guess in it matches a secret in it."""
    return with_header(without(headers, b"sec-websocket-extensions"), b"Accept-Encoding", b"identity")


def scrub_headers(headers: Headers, redactor: Redactor) -> Headers:
    return [(redactor.redact(name), redactor.redact(value)) for name, value in headers]


def scrubber_for(headers: Headers, redactor: Redactor, server: str) -> PlainScrubber | CompressedScrubber:
    """What redacts the body that follows these headers. Send its `headers` first, once they are not None."""
    codings = [coding for coding in tokens(headers, b"content-encoding") if coding != b"identity"]
    if codings not in ([], [b"gzip"], [b"x-gzip"], [b"deflate"]):
        hint = "its answer has a coding other than gzip or deflate, so it cannot be searched for secrets"
        raise PolicyRefusal(server, hint, kind="credential", status=502)
    return CompressedScrubber(headers, redactor, server) if codings else PlainScrubber(headers, redactor)


class PlainScrubber:
    """Redacts a body that is not compressed."""

    def __init__(self, headers: Headers, redactor: Redactor) -> None:
        self.headers = headers
        self._stream = redactor.stream(whole_words=True)

    @property
    def has_masked(self) -> bool:
        return self._stream.has_masked

    def feed(self, data: bytes) -> Iterator[bytes]:
        yield self._stream.feed(data)

    def finish(self) -> bytes:
        return self._stream.flush()


class WebSocketScrubber:
    """Redacts a server's messages across their fragments, and frames them anew as they arrive."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._stream = redactor.stream(whole_words=True)
        self._buffer = bytearray()
        self._remaining = 0  # of the current data frame
        self._opcode = 0
        self._final = False
        self._has_masked_control = False

    @property
    def has_masked(self) -> bool:
        return self._has_masked_control or self._stream.has_masked

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._buffer += data
        while self._buffer:
            if not self._remaining:
                if (header := self._read_header()) is None:
                    return
                first, length = header
                if first & _CONTROL:
                    masked = self._redactor.redact(payload := self._take(length))
                    self._has_masked_control |= masked != payload
                    yield _frame(first, masked)
                    continue
                self._opcode, self._final, self._remaining = first & _OPCODE, bool(first & _FINAL), length
                if length and not self._buffer:
                    return
            piece = self._take(self._remaining)
            self._remaining -= len(piece)
            last = self._final and not self._remaining
            payload = self._stream.feed(piece) + (self._stream.flush() if last else b"")
            yield _frame(self._opcode | (_FINAL if last else 0), payload)
            self._opcode = 0  # what follows continues this message

    def _read_header(self) -> tuple[int, int] | None:
        """Takes a frame's first byte and length, once the header, or all of a control frame, is there."""
        if len(self._buffer) < 2:
            return None
        first, length = self._buffer[:2]
        if first & _EXTENSION_BITS or length & _MASKED or (first & _CONTROL and length > 125):
            raise Refusal(502, "a WebSocket frame cannot be searched for secrets")
        width = {126: 2, 127: 8}.get(length, 0)
        if len(self._buffer) < 2 + (length if first & _CONTROL else width):
            return None
        header = self._take(2 + width)
        return first, int.from_bytes(header[2:]) if width else length

    def _take(self, count: int) -> bytes:
        count = min(count, len(self._buffer))
        taken = bytes(self._buffer[:count])
        del self._buffer[:count]
        return taken


def _frame(first: int, payload: bytes) -> bytes:
    if len(payload) < 126:
        return bytes([first, len(payload)]) + payload
    if len(payload) < 1 << 16:
        return struct.pack("!BBH", first, 126, len(payload)) + payload
    return struct.pack("!BBQ", first, 127, len(payload)) + payload
