"""The memory that the kernel holds in a call's sockets and pipes, which no process's figures show."""

from __future__ import annotations

import os
import time

from ..linux import socket_table
from .tree import PAGE, ProcessState

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_FIRST_SURVEY = 0.05  # seconds; most calls are over by then
_SLOWEST_SURVEY = 0.2
_SHARE_OF_A_CORE = 0.05
_FEW_SOCKETS = 8
_AT_A_TIME = 500  # descriptors or sockets, so that a great many do not hold up the other limits
_PIPE = 2 * PAGE  # what a pipe gets once its user's pipes together have had their allowance, 64 MiB


class Buffers:
    """A gauge of the kernel's memory in one call's sockets and pipes."""

    def __init__(self, *, has_own_network: bool) -> None:
        self._has_own_network = has_own_network
        self._held = 0
        self._survey: Iterator[None] | None = None
        self._due: float | None = None
        self._cost = 0.0
        self._sockets = 0

    def measure(self, tree: list[ProcessState]) -> int:
        """The bytes that they held at the last whole survey."""
        now = time.monotonic()
        self._due = self._due or now + _FIRST_SURVEY
        if now < self._due:
            return self._held
        self._survey = self._survey or self._take_stock(tree)
        began = time.thread_time()
        steps = sum(1 for _ in zip(range(_AT_A_TIME), self._survey, strict=False))
        self._cost += time.thread_time() - began
        if steps < _AT_A_TIME:
            pause = self._cost / _SHARE_OF_A_CORE if self._sockets > _FEW_SOCKETS else _SLOWEST_SURVEY
            self._survey, self._cost, self._due = None, 0.0, now + min(pause, _SLOWEST_SURVEY)
        return self._held

    def _take_stock(self, tree: list[ProcessState]) -> Iterator[None]:
        inodes: dict[str, set[int]] = {"pipe": set(), "socket": set()}
        for process in tree:
            for target in _open_files(process.folder):
                kind, _, inode = target.partition(":[")
                if kind in inodes:
                    inodes[kind].add(int(inode[:-1]))
                yield
        # What one end has sent and the other has not read shows at both ends, or at the one that is left.
        sent = unread = 0
        try:
            for number, its_sent, its_unread in socket_table.queues():
                # In a network of its own all are the call's, whether or not a process holds them.
                if self._has_own_network or number in inodes["socket"]:
                    sent, unread = sent + its_sent, unread + its_unread
                yield
        except OSError:  # the kernel will not list them
            sent = len(inodes["socket"]) * socket_table.USUAL_BUFFER
        self._held = max(sent, unread) + len(inodes["pipe"]) * _PIPE
        self._sockets = len(inodes["socket"])


def _open_files(folder: str) -> Iterator[str]:
    try:
        with os.scandir(folder + "/fd") as entries:
            for entry in entries:
                try:
                    yield os.readlink(entry.path)
                except FileNotFoundError:
                    continue  # it has just been closed
    except OSError:
        return  # it has just ended
