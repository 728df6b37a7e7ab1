"""The worker's channel on descriptor 3: frames of a 4-byte big-endian length, then that many bytes.

A worker's frames are JSON objects that open with their "type". The supervisor's are marshalled.
"""

from __future__ import annotations

import struct

CHANNEL = 3
HEADER = struct.Struct(">I")
# How the template reports a worker's end: wait status, CPU seconds, peak resident bytes.
EXIT_REPORT = struct.Struct("=idQ")
# What the supervisor sends a session's sleeping copy, on a socket of their own, and the answers to the first.
ASK_COPY, WAKE_COPY = b"?", b"+"
CAN_STAND_IN, HAS_STALE_FILES = b"y", b"n"

_OPENING = b'{"type":'
# Two bytes of JSON can make a list of a hundred in the host, which its collector then has to walk.
_BYTES_FOR_A_CONTAINER = 16
_UNMARKED = bytes(set(range(256)) - set(b'"]}'))
_CHUNK = 1 << 16


class BrokenFrame(ValueError):
    """The error for bytes that are not a frame."""


class OversizedFrame(ValueError):
    """The error for a frame that is too large. Its text is the frame's size, in words."""


def frame(body: bytes) -> bytes:
    return HEADER.pack(len(body)) + body


def weight(body: bytes | bytearray) -> int:
    """What JSON counts for against a limit: its length, or more if it is dense with lists and dicts."""
    if (body.count(b"]") + body.count(b"}")) * _BYTES_FOR_A_CONTAINER <= len(body):
        return len(body)
    return max(len(body), _containers(body) * _BYTES_FOR_A_CONTAINER)


def _containers(body: bytes | bytearray) -> int:
    """The closing brackets that are not inside strings. The limit on depth bounds those left open."""
    marks = bytes(body).replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _UNMARKED)
    count = in_string = 0
    for start in range(0, len(marks), _CHUNK):
        pieces = marks[start : start + _CHUNK].split(b'"')
        count += len(b"".join(pieces[in_string::2]))
        in_string = (in_string + len(pieces) - 1) % 2
    return count


class FrameReader:
    """A parser that splits what a worker sends into frames. It holds at most one, and one read more."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_frame(self, limit: int) -> bytearray | None:
        buffer = self._buffer
        # The opening is checked before the length, so that rubbish is not taken for a large result.
        opening = buffer[HEADER.size : HEADER.size + len(_OPENING)]
        if not _OPENING.startswith(opening):
            raise BrokenFrame(f"it starts with {bytes(buffer[:24])!r}")
        if len(opening) < len(_OPENING):
            return None
        (size,) = HEADER.unpack_from(buffer)
        if size > limit:
            raise OversizedFrame(f"{size:,} bytes")
        end = HEADER.size + size
        if len(buffer) < end:
            return None
        body = buffer[HEADER.size : end]
        del buffer[:end]
        if size * _BYTES_FOR_A_CONTAINER > limit and (size := weight(body)) > limit:
            raise OversizedFrame(
                f"{size:,} bytes, at {_BYTES_FOR_A_CONTAINER} for each of its lists and dicts"
            )
        return body

    @property
    def is_mid_frame(self) -> bool:
        return bool(self._buffer)
