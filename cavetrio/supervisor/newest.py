"""Output that nobody is reading yet."""

from __future__ import annotations

from collections import deque


class NewestBytes:
    """Keeps the last `limit` bytes that were written, and counts those that it has dropped."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.size = self.dropped = 0
        self._chunks: deque[bytes] = deque()

    def write(self, data: bytes) -> None:
        self._chunks.append(data)
        self.size += len(data)
        while (excess := self.size - self.limit) > 0:
            oldest = self._chunks.popleft()
            if len(oldest) > excess:
                self._chunks.appendleft(oldest[excess:])
            self.size -= (cut := min(excess, len(oldest)))
            self.dropped += cut

    def take(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        self.size = self.dropped = 0
        return data
