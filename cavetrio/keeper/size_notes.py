"""Tells a cell's meter how large each file was before the call changed it.

Once a file has been emptied or removed, nothing shows what it held. The keeper sees each such system call
first, and the meter may be in another process, so the notes go through a pipe. A lost note earns nothing.
"""

from __future__ import annotations

import os
import stat
import struct

from ..linux.paths import locate_within
from .growth import space_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from .growth import Identity

_NOTE = struct.Struct("=QQQq?")  # device, inode, bytes, ctime, and whether the content is about to go
_PIPE_SIZE = 1 << 16


def open_pipe() -> tuple[int, int]:
    return os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)


class Sender:
    """The keeper's end of one cell's pipe of size notes."""

    def __init__(self, pipe: int) -> None:
        self._pipe = pipe
        self._root: int | None = None  # all of a cell's processes have the same

    def note(self, thread: int, path: str, is_metered: Callable[[str], bool], *, discards: bool) -> None:
        """Note the file that a thread finds at `path`, if `is_metered` accepts its real path."""
        try:
            if self._root is None:
                self._root = os.open(f"/proc/{thread}/root", os.O_PATH)
            file = locate_within(self._root, path)
            try:
                status = os.fstat(file)
                space = space_of(status) if stat.S_ISREG(status.st_mode) else 0
                if space and is_metered(os.readlink(f"/proc/self/fd/{file}")):
                    note = _NOTE.pack(status.st_dev, status.st_ino, space, status.st_ctime_ns, discards)
                    os.write(self._pipe, note)
            finally:
                os.close(file)
        except OSError:
            return  # the file is yet to be made, or the pipe is full

    def close(self) -> None:
        if self._root is not None:
            os.close(self._root)


def receive(pipe: int) -> Iterator[tuple[Identity, int, int, bool]]:
    """Each waiting note: a file, its bytes, its ctime, and whether its content was about to go."""
    try:
        notes = os.read(pipe, _PIPE_SIZE - _PIPE_SIZE % _NOTE.size)
    except BlockingIOError:
        return
    for device, inode, space, changed, discards in _NOTE.iter_unpack(notes):
        yield (device, inode), space, changed, discards
