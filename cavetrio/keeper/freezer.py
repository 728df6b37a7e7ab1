"""Holds a cell's processes still until the supervisor has decided what becomes of them."""

from __future__ import annotations

import time

from ..linux.processes import SIGCONT, SIGSTOP, cpu_seconds_of, send_signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

_MOST_ROUNDS = 8
_SETTLING = 0.25  # seconds for a system call that is under way to end


class Freezer:
    """A switch that stops and continues all of a cell's processes."""

    def __init__(self, list_processes: Callable[[], list[int]]) -> None:
        self._list_processes = list_processes
        self._frozen_at: float | None = None
        self._clocks: dict[int, float | None] | None = None

    @property
    def is_frozen(self) -> bool:
        return self._frozen_at is not None

    def freeze(self) -> None:
        self._frozen_at, self._clocks = time.monotonic(), None
        stopped: set[int] = set()
        for _ in range(_MOST_ROUNDS):  # one may fork before the signal reaches it
            if not (running := set(self._list_processes()) - stopped):
                return
            for pid in running:
                send_signal(pid, SIGSTOP)
            stopped |= running

    def thaw(self) -> None:
        if self.is_frozen:
            self._frozen_at = None
            for pid in self._list_processes():
                send_signal(pid, SIGCONT)

    def has_escaped(self) -> bool:
        """Whether any of them still runs. A timer that sends SIGCONT can wake a stopped process."""
        if self._frozen_at is None or time.monotonic() < self._frozen_at + _SETTLING:
            return False
        earlier, self._clocks = self._clocks, read_clocks(self._list_processes())
        return earlier is not None and not self._clocks.items() <= earlier.items()


def read_clocks(pids: Iterable[int]) -> dict[int, float | None]:
    return {pid: cpu_seconds_of(pid) for pid in pids}
