"""Opening paths that an untrusted process may be rearranging."""

from __future__ import annotations

import os
import struct

from .libc import syscall

_NO_MAGIC_LINKS = 0x02
_NO_SYMLINKS = 0x04
_IN_ROOT = 0x10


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


def have_changed(folder_times: list[tuple[str, int]]) -> bool:
    """Whether any of these folders has gone, or no longer has this modification time."""
    try:
        return any(os.stat(folder).st_mtime_ns != then for folder, then in folder_times)
    except OSError:
        return True
