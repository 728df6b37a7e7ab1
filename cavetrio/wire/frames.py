"""The worker's channel on descriptor 3: frames of a 4-byte big-endian length, then that many bytes.

A worker's frames are JSON objects that open with their "type". The supervisor's are marshalled.
"""

from __future__ import annotations

import struct

CHANNEL = 3
HEADER = struct.Struct(">I")
# How the template reports a worker's end: wait status, CPU seconds, peak resident bytes.
EXIT_REPORT = struct.Struct("=idQ")

_OPENING = b'{"type":'


class BrokenFrame(ValueError):
    """The bytes are not a frame."""


class OversizedFrame(ValueError):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.size = size


def frame(body: bytes) -> bytes:
    return HEADER.pack(len(body)) + body


class FrameReader:
    """Splits what a worker sends into frames. Holds at most one frame, and one read more."""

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
            raise OversizedFrame(size)
        end = HEADER.size + size
        if len(buffer) < end:
            return None
        body = buffer[HEADER.size : end]
        del buffer[:end]
        return body

    @property
    def is_mid_frame(self) -> bool:
        return bool(self._buffer)
