"""Writes out what a step left in its files' buffers, so that the result has it and no rollback repeats it."""

from __future__ import annotations

import fcntl
import gc
import io
import os
import stat
import weakref
from contextlib import suppress

from ..wire.frames import CHANNEL
from . import shutdown

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def open_descriptors() -> dict[int, os.stat_result]:
    """The status of each open descriptor, but for the standard streams and the channel."""
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > CHANNEL:
            try:
                found[descriptor] = os.fstat(descriptor)
            except OSError:
                continue  # the listing's own
    return found


class OpenFiles:
    """A cache of a session's open file objects.

    Finding them means walking the heap, so they are remembered while the same files stay open.
    """

    def __init__(self) -> None:
        self._own_count = _count_descriptors()
        self._written: set[tuple[int, int]] = set()
        self._objects: list[weakref.ref[io.IOBase]] = []

    def flush(self) -> None:
        shutdown.flush_output()
        if self._own_count and _count_descriptors() == self._own_count:
            self._written.clear()
            return
        written = {
            (descriptor, status.st_ino)
            for descriptor, status in open_descriptors().items()
            if stat.S_ISREG(status.st_mode) and is_writable(descriptor)
        }
        if written and (written != self._written or not all(_is_open(each()) for each in self._objects)):
            descriptors = {descriptor for descriptor, _ in written}
            self._objects = [
                weakref.ref(each)
                for each in gc.get_objects()
                if type(each) in _BUFFERED and _descriptor_of(each) in descriptors
            ]
        self._written = written
        for reference in self._objects if written else ():
            with suppress(Exception):  # the data stays in the buffer, and the user's own close will raise
                reference().flush()  # type: ignore[union-attr]


def _count_descriptors() -> int:
    """Count the open descriptors, which is much quicker than listing them. It is 0 before Linux 6.2."""
    return os.stat("/proc/self/fd").st_size


def is_writable(descriptor: int) -> bool:
    try:
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
    except OSError:
        return False


def _is_open(file: io.IOBase | None) -> bool:
    return file is not None and _descriptor_of(file) is not None


def _descriptor_of(file: io.IOBase) -> int | None:
    try:
        return file.fileno()
    except Exception:
        return None  # closed, detached, or in memory
