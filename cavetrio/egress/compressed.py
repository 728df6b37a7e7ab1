"""Keeps secrets out of a gzip or deflate body, and leaves one that holds none as it is. No I/O."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

from . import limits
from .credentials import Headers
from .peer import CHUNK
from .redact import Redactor
from .refusal import PolicyRefusal, Refusal
from .rules import tokens, without

_GZIP, _ZLIB, _RAW = 16 + zlib.MAX_WBITS, zlib.MAX_WBITS, -zlib.MAX_WBITS
_FLUSH_MARK = b"\0\0\xff\xff"  # ends each event of a live stream


class CompressedScrubber:
    """Holds the server's bytes back while it searches what they unpack to.

    A block's opening tables describe all that the block holds, so bytes pass on only once they are far behind
    the search, or the server has flushed. A body with a secret is masked and packed anew, if none of it has
    passed on yet, and is otherwise broken off.

    A stated length could betray a secret too. So `headers` is None until it is known whether that may stay.
    """

    def __init__(self, headers: Headers, redactor: Redactor, server: str) -> None:
        self._given = headers
        self._redactor = redactor
        self._server = server
        self.headers = None if tokens(headers, b"content-length") else headers
        self._inflater = _Inflater(server)
        self._unpacked = redactor.stream(whole_words=True)
        self._packed = redactor.stream()  # gzip's file name and comment are not compressed
        self._held = bytearray()
        self._has_passed_on = False
        self._packer: zlib._Compress | None = None

    @property
    def has_masked(self) -> bool:
        return self._packer is not None

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yields often, if only empty pieces, so that the caller can let others run during a bomb."""
        if self._packer is None:
            self._held += data
            self._packed.feed(data)
            for piece in self._inflater.feed(data):
                self._unpacked.feed(piece)
                yield b""
            if not (self._unpacked.has_masked or self._packed.has_masked):
                yield self._pass_on()
                return
            data = self._start_again()
        assert self._packer
        for piece in self._inflater.feed(data):
            yield self._packer.compress(self._unpacked.feed(piece)) + self._packer.flush(zlib.Z_SYNC_FLUSH)

    def finish(self) -> bytes:
        self._inflater.finish()
        if self._packer:
            return self._packer.compress(self._unpacked.flush()) + self._packer.flush()
        if self.headers is None and tokens(self._given, b"content-length") == [b"%d" % len(self._held)]:
            self.headers = self._given
        self._settle_without_length()  # as for HEAD, whose length is that of a body which was not searched
        return bytes(self._held)

    def _pass_on(self) -> bytes:
        is_live = not tokens(self._given, b"content-length") and self._held.endswith(_FLUSH_MARK)
        count = len(self._held) - (0 if is_live and not self._unpacked.is_holding else limits.HELD_BYTES)
        if count <= 0:
            return b""
        self._has_passed_on = True
        self._settle_without_length()
        passed = bytes(self._held[:count])
        del self._held[:count]
        return passed

    def _start_again(self) -> bytes:
        """Turns to masking, and returns the body so far."""
        if self._has_passed_on:
            hint = "its compressed answer held a secret, too far in to be masked, and was broken off"
            raise PolicyRefusal(self._server, hint, kind="credential", status=502)
        body, self._held = bytes(self._held), bytearray()
        self._inflater, self._unpacked = _Inflater(self._server), self._redactor.stream(whole_words=True)
        self._packer = zlib.compressobj(wbits=_format_of(body))
        self._settle_without_length()
        return body

    def _settle_without_length(self) -> None:
        if self.headers is None:
            self.headers = without(self._given, b"content-length")


def _format_of(body: bytes) -> int:
    """By its first two bytes, as clients tell it. Some servers send deflate without zlib's wrapping."""
    if body.startswith(b"\x1f\x8b"):
        return _GZIP
    return _ZLIB if body[0] & 0x8F == zlib.DEFLATED and int.from_bytes(body[:2]) % 31 == 0 else _RAW


class _Inflater:
    """Unpacks in pieces, so that a small bomb takes little memory. As clients do, it ignores padding."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._format: int | None = None
        self._member: zlib._Decompress | None = None
        self._first_byte = b""  # of a member, while the second is awaited
        self._has_ended = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        piece, data, self._first_byte = b"", self._first_byte + data, b""
        while not self._has_ended and (data or len(piece) == CHUNK):
            if self._member is None or self._member.eof:  # gzip allows one member after another
                data = data.lstrip(b"\0") if self._member else data
                if len(data) < 2:
                    self._first_byte = data
                    return
                if self._member and _RAW in (self._format, _format_of(data)):
                    self._has_ended = True
                    return
                self._format = _format_of(data)
                self._member = zlib.decompressobj(self._format)
            try:
                piece = self._member.decompress(data, CHUNK)
            except zlib.error:
                hint = "its compressed answer is damaged, so it cannot be searched for secrets"
                raise PolicyRefusal(self._server, hint, kind="credential", status=502) from None
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            yield piece

    def finish(self) -> None:
        is_whole = self._member.eof if self._member else not self._first_byte
        if not is_whole:
            raise Refusal(502, "the compressed response ends early")
