"""Spares Git from reading a hidden file that it tracks, which it would then take to be modified.

Git trusts a file's size and time unless that time lies in the same second as its index's, as after a clone.
The next `git status` ends the doubt by writing the index again, which it cannot do rightly with a file
hidden. So this does the same from outside: once that second is over, and if no file has been changed within
it unseen, the index is dated a second later. Its contents stay as they are.
"""

from __future__ import annotations

import os
import stat
import struct
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

from ..linux.pathnames import ancestors, nearest
from ..linux.paths import locate_exactly
from ..linux.processes import Descriptor
from .guard_walk import lstat

_SECOND = 10**9
_CLOCK_TICK = 0.02  # seconds by which files' times may lag
_LARGEST_INDEX = 64 << 20  # about half a million files
_HEADER = struct.Struct(">4sII")
_STATUS = struct.Struct(">8xII20xI")  # of an entry: the seconds and nanoseconds of its time, and its size
_HASH_SIZES = 20, 32
_HAS_MORE_FLAGS, _NAME_LENGTH = 0x4000, 0xFFF

_Entries = dict[str, tuple[int, int]]  # by name, the time in nanoseconds and the size


def settle_indexes(hidden: Collection[str], trees: Collection[str]) -> None:
    """It blocks, for up to a second, where there is such a file."""
    folders = {folder for path in hidden for folder in ancestors(path) if nearest(folder, trees)}
    tops = {folder for folder in folders if os.path.lexists(folder + "/.git")}
    seconds: dict[str, dict[str, int]] = {top: {} for top in tops}
    for path in hidden:
        if (top := nearest(path, tops)) and (found := lstat(path)):
            seconds[top][path.removeprefix(top + "/")] = found.st_mtime_ns // _SECOND
    for top, files in seconds.items():
        with suppress(OSError, ValueError):  # Git is then left in its doubt
            if nearest(folder := _git_folder(top), trees):
                _settle(top, folder, files)


def _git_folder(top: str) -> str:
    if os.path.isdir(top + "/.git"):
        return top + "/.git"
    with _open_file(top + "/.git") as pointer:
        target = os.fsdecode(os.read(pointer, 4096)).removeprefix("gitdir: ").rstrip("\r\n")
    return os.path.normpath(os.path.join(top, target))


def _open_file(path: str) -> Descriptor:
    """A call may have put a symlink or a FIFO there."""
    with Descriptor("/") as root, Descriptor(locate_exactly(root, path)) as found:
        if not stat.S_ISREG(os.fstat(found).st_mode):
            raise ValueError("not a file")
        return Descriptor(os.open(f"/proc/self/fd/{found}", os.O_RDONLY))


def _settle(top: str, folder: str, hidden: dict[str, int]) -> None:
    with _open_file(folder + "/index") as index:
        written = os.fstat(index)
        second = written.st_mtime_ns // _SECOND
        if second not in hidden.values() or written.st_size > _LARGEST_INDEX or second > time.time():
            return
        if any(name.startswith("sharedindex.") for name in os.listdir(folder)):
            return  # most of its entries are in another file
        doubted = _entries_of_second(os.read(index, written.st_size), second)
        if doubted.keys().isdisjoint(hidden):
            return
        time.sleep(max(second + 1 + _CLOCK_TICK - time.time(), 0))
        if not any(_has_changed_unseen(f"{top}/{name}", *entry) for name, entry in doubted.items()):
            os.utime(index, ns=(written.st_atime_ns, (second + 1) * _SECOND))


def _has_changed_unseen(path: str, recorded: int, size: int) -> bool:
    """Git compares whole seconds, but records nanoseconds."""
    if (found := lstat(path)) is None or stat.S_ISDIR(found.st_mode):
        return False
    looks_the_same = (found.st_mtime_ns // _SECOND, found.st_size % 2**32) == (recorded // _SECOND, size)
    return looks_the_same and found.st_mtime_ns != recorded


def _entries_of_second(data: bytes, second: int) -> _Entries:
    for hash_size in _HASH_SIZES:  # the index does not say which
        with suppress(ValueError, struct.error):
            return {name: entry for name, entry in _entries(data, hash_size) if entry[0] // _SECOND == second}
    raise ValueError("not an index")


def _entries(data: bytes, hash_size: int) -> Iterator[tuple[str, tuple[int, int]]]:
    signature, version, count = _HEADER.unpack_from(data)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("an unknown format")
    start, name = _HEADER.size, b""
    for _ in range(count):
        seconds, nanoseconds, size = _STATUS.unpack_from(data, start)
        (flags,) = struct.unpack_from(">H", data, at := start + _STATUS.size + hash_size)
        at += 4 if flags & _HAS_MORE_FLAGS else 2
        kept = 0
        if version == 4:  # a name starts with all but so many bytes of the one before
            dropped, following = struct.unpack_from("BB", data, at)
            if dropped & 0x80:  # a path is too short to need a third byte
                dropped, at = (dropped - 0x7F) * 0x80 + following, at + 1
            kept, at = len(name) - dropped, at + 1
        end = data.index(b"\0", at)
        name = name[:kept] + data[at:end]
        if not 0 < len(name) == flags & _NAME_LENGTH:
            raise ValueError("a name of the wrong length")
        start = end + 1 if version == 4 else start + (end - start + 8) // 8 * 8
        yield os.fsdecode(name), (seconds * _SECOND + nanoseconds, size)
