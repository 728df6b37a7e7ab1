"""`statx`, which gives a file's time of birth, and says whether it is the top of a mount."""

from __future__ import annotations

import ctypes
import os
import struct

from .libc import syscall

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .identity import Identity

_HERE = -100
_NO_FOLLOW_OR_EMPTY_PATH = 0x1100
_BASICS, _BIRTH_TIME = 0x7FF, 0x800
_MOUNT_ROOT = 0x2000
_FIELDS = struct.Struct("=I4xQII4xH2xQQ32xqI20xqI12xII")
_SIZE = 256
_SECOND = 10**9


class Status:
    """The status of what is at `path`, even a symlink. With an empty path, that of `folder` itself."""

    __slots__ = ("identity", "is_mount", "links", "mode", "modified", "owner", "size")

    def __init__(self, path: str, folder: int = _HERE) -> None:
        raw = ctypes.create_string_buffer(_SIZE)
        wanted = _BASICS | _BIRTH_TIME
        syscall("statx", folder, os.fsencode(path), _NO_FOLLOW_OR_EMPTY_PATH, wanted, ctypes.addressof(raw))
        known, attributes, links, owner, mode, inode, size, *times, major, minor = _FIELDS.unpack_from(raw)
        # Only on a block device: an overlay gives a file a new time of birth when it is first changed.
        birth = times[0] * _SECOND + times[1] if known & _BIRTH_TIME and major else 0
        self.identity: Identity = (os.makedev(major, minor), inode, birth)
        self.is_mount = bool(attributes & _MOUNT_ROOT)
        self.links: int = links
        self.owner: int = owner
        self.mode: int = mode
        self.size: int = size
        self.modified: int = times[2] * _SECOND + times[3]


def status_of(path: str, folder: int = _HERE) -> Status | None:
    """The status of a path, or None if there is nothing at it, or no way to it."""
    try:
        return Status(path, folder)
    except OSError:
        return None
