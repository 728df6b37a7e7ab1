"""Opening paths that an untrusted process may be rearranging."""

from __future__ import annotations

import ctypes
import os
import struct
import sys

from .libc import syscall

_NO_MAGIC_LINKS = 0x02
_NO_SYMLINKS = 0x04
_IN_ROOT = 0x10
_HERE = -100
_ENCODING = sys.getfilesystemencoding()
_BIRTH_TIME = 0x800
_STATX = struct.Struct("I76xqI164x")  # which fields are filled in, and the birth time


def _locate(root: int, path: str | bytes, flags: int, resolve: int) -> int:
    how = struct.pack("3Q", os.O_PATH | os.O_CLOEXEC | flags, 0, resolve | _IN_ROOT)
    while True:
        try:
            return syscall("openat2", root, os.fsencode(path), how, len(how))
        except BlockingIOError:
            continue  # a rename somewhere raced with a `..` in the path
        except OSError as error:
            error.filename = path
            raise


def locate_exactly(root: int, path: str, *, link: bool = False) -> int:
    """An `O_PATH` descriptor for `path` beneath `root`. No symlink is followed; `link` lets it be one."""
    return _locate(root, path, os.O_NOFOLLOW if link else 0, _NO_SYMLINKS)


def locate_within(root: int, path: str | bytes) -> int:
    """An `O_PATH` descriptor for `path`, resolved as if `root` were the root."""
    return _locate(root, path, 0, _NO_MAGIC_LINKS)


_WITHOUT_MAGIC = {
    flags: struct.pack("3Q", os.O_PATH | os.O_CLOEXEC | flags, 0, _NO_MAGIC_LINKS)
    for flags in (0, os.O_NOFOLLOW, os.O_DIRECTORY, os.O_NOFOLLOW | os.O_DIRECTORY)
}


def locate(path: str, flags: int) -> int:
    """An `O_PATH` descriptor. It follows no link in /proc, which could lead to another mount namespace."""
    return syscall("openat2", _HERE, path.encode(_ENCODING, "surrogateescape"), _WITHOUT_MAGIC[flags], 24)


def birth_time(path: str) -> int:
    """When a file was made, in nanoseconds. 0 if it has gone, or its filesystem does not say."""
    found = ctypes.create_string_buffer(_STATX.size)
    try:
        syscall("statx", _HERE, os.fsencode(path), 0, _BIRTH_TIME, ctypes.addressof(found))
    except OSError:
        return 0
    fields, seconds, nanoseconds = _STATX.unpack(found)
    return seconds * 1_000_000_000 + nanoseconds if fields & _BIRTH_TIME else 0


def have_changed(folder_times: list[tuple[str, int]]) -> bool:
    """Whether any of these folders has gone, or no longer has this modification time."""
    try:
        return any(os.stat(folder).st_mtime_ns != then for folder, then in folder_times)
    except OSError:
        return True
