"""What all the cells of a session hold together. Each writes its own share in a file that they all read."""

from __future__ import annotations

import os

from ..wire.cell_messages import SHARE


class SessionTotals:
    """One cell's view of that file. A share is the memory, the processes and the threads."""

    def __init__(self, file: int, slot: int, limits: tuple[int, int, int]) -> None:
        self._file = file
        self._slot = slot
        self._limits = limits
        self._held = (0, 0, 0)

    def room(self) -> list[int]:
        """What this cell may hold. It is never less than it has held rightly, so only growth is stopped."""
        shares = list(SHARE.iter_unpack(os.pread(self._file, 1 << 16, 0)))
        del shares[self._slot : self._slot + 1]
        return [
            max(limit - sum(share[kind] for share in shares), self._held[kind])
            for kind, limit in enumerate(self._limits)
        ]

    def publish(self, memory: int, processes: int, threads: int) -> None:
        if self._held != (share := (memory, processes, threads)):
            self._held = share
            os.pwrite(self._file, SHARE.pack(*share), self._slot * SHARE.size)

    def close(self) -> None:
        self.publish(0, 0, 0)
        os.close(self._file)
