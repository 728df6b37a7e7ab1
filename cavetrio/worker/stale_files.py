"""Keeps a session's sleeping copy from writing through what it remembers of a file that has since changed.

A file is stale for the copy if it is open for writing and has changed, if the worker held a lock on it, which
a fork does not inherit, or if it is mapped for writing, as no time stamp then shows a change. A text
file that is only appended to has no position to get wrong, and stays open.
"""

from __future__ import annotations

import ctypes
import fcntl
import gc
import io
import os
import stat
import struct
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from ..linux.processes import Descriptor, read_proc
from ..wire.objects import loaded_class
from .log_files import detach_log_files
from .open_files import is_writable

_LOCK = struct.Struct("hhqqi4x")  # struct flock
_WHOLE_FILE = _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_SQLITE_SUFFIXES = ("", "-journal", "-wal", "-shm")
_DELETED = " (deleted)"
_PROT_READ, _PROT_WRITE = 1, 2
_SHARED_FIXED, _ANONYMOUS_FIXED = 0x11, 0x32
_COARSE_CLOCK = 5  # CLOCK_REALTIME_COARSE, which stamps files
# Since Linux 6.13, a change after a `stat` always gets a new time stamp.
_HAS_FINE_STAMPS = tuple(map(int, os.uname().release.replace("-", ".").split(".")[:2])) >= (6, 13)


class CannotResume(Exception):
    """The error for a library that we cannot reset, and whose state rests on a stale file."""


class _Mapping(NamedTuple):
    """A range of memory that is mapped to a file."""

    start: int
    size: int
    offset: int
    path: str


class WrittenFiles:
    """The files that are open for writing, as they were just before the fork."""

    def __init__(self, descriptors: dict[int, os.stat_result]) -> None:
        self._time = time.clock_gettime_ns(_COARSE_CLOCK)
        self._before = {
            descriptor: status
            for descriptor, status in descriptors.items()
            if stat.S_ISREG(status.st_mode) and is_writable(descriptor)
        }
        self._locked = set(filter(is_locked, self._before))
        if not _HAS_FINE_STAMPS and any(each.st_ctime_ns == self._time for each in self._before.values()):
            time.sleep(time.clock_getres(_COARSE_CLOCK))  # or the next step's change could have this stamp

    def any_is_stale(self) -> bool:
        return bool(self._changed() or _writable_mappings() or self._outdated_indexes())

    def _changed(self) -> dict[int, str]:
        return {
            descriptor: path
            for descriptor, path in self._paths().items()
            if descriptor in self._locked or _stamp(os.fstat(descriptor)) != _stamp(self._before[descriptor])
        }

    def _paths(self) -> dict[int, str]:
        paths = {}
        for descriptor, status in self._before.items():
            with suppress(OSError):  # a library closed it after the fork
                if os.path.samestat(os.fstat(descriptor), status):
                    paths[descriptor] = os.readlink(f"/proc/self/fd/{descriptor}").removesuffix(_DELETED)
        return paths

    def _outdated_indexes(self) -> list[Any]:
        """Find the outdated indexes of `dbm.dumb` (and so `shelve`), which holds them only in memory."""
        kind = loaded_class("dbm.dumb", "_Database")
        databases = [each for each in _instances(kind) if each._index is not None and not each._readonly]
        return [each for each in databases if self._has_changed(each._datfile, each._dirfile)]

    def _has_changed(self, *paths: bytes) -> bool:
        try:
            return any(os.stat(path).st_ctime_ns >= self._time for path in paths)
        except OSError:
            return True

    def close_stale(self) -> list[str]:
        """Close the stale files as the copy takes over, and return their paths.

        Nothing is written or removed.
        """
        mappings, indexes = _writable_mappings(), self._outdated_indexes()
        files = self._changed()
        for descriptor in _resume_appending(files.keys() - self._locked):
            del files[descriptor], self._before[descriptor]
        changed = {*files.values(), *(each.path for each in mappings)}
        # A database goes with its journal, whose name starts with its own.
        stale = {
            descriptor: path
            for descriptor, path in self._paths().items()
            if any(path.startswith(each) or each.startswith(path) for each in changed)
        }
        paths = {*changed, *stale.values()}
        for database in indexes:
            database._index = None  # which is how it knows that it is closed
        if paths:
            locked = {stale[each] for each in stale if each in self._locked or _holds_flock(each)}
            logs = detach_log_files(stale)
            reopened = {stale[each.fileno()] for each in logs}
            _close(stale, mappings, paths, locked)
            paths -= reopened
        return sorted({*paths, *(os.fsdecode(each._datfile) for each in indexes)})


def _resume_appending(descriptors: Collection[int]) -> set[int]:
    """Empty the buffers of the text files that are open for appending, and return their descriptors.

    What was in a buffer at the fork was the killed worker's to write. A binary file may be a compressor's.
    """
    resumed = set()
    for text in _instances(io.TextIOWrapper) if descriptors else ():
        with suppress(ValueError, OSError):  # it is closed, or its file has been moved or removed
            if not (type(text.buffer) is io.BufferedWriter and type(raw := text.buffer.raw) is io.FileIO):
                continue
            descriptor = raw.fileno()
            appends = descriptor in descriptors and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND
            if appends and os.path.samestat(os.stat(raw.name), os.fstat(descriptor)):
                io.BufferedWriter.__init__(text.buffer, raw)  # which also frees its lock
                with Descriptor(os.dup(descriptor)) as file, open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), descriptor, inheritable=False)
                    text.flush()
                    os.dup2(file, descriptor, inheritable=False)
                text.buffer.seek(0, os.SEEK_END)
                resumed.add(descriptor)
    return resumed


def _close(stale: dict[int, str], mappings: list[_Mapping], paths: set[str], locked: set[str]) -> None:
    raw_files = [
        each for each in _instances(io.FileIO) if not each.closed and io.FileIO.fileno(each) in stale
    ]
    of_python = {stale[each.fileno()] for each in raw_files}
    with Descriptor(os.devnull) as dead:  # reading, writing and locking it all fail
        for descriptor in stale:
            os.dup2(dead, descriptor, inheritable=False)
        for raw in raw_files:
            io.FileIO.close(raw)  # so that a write raises, and does not vanish into a buffer
        _occupy(stale, dead)
        mappings = _close_python_mappings(mappings)
        _occupy(stale, dead)
        for mapping in mappings:
            _map_over(mapping, _PROT_READ | _PROT_WRITE, _ANONYMOUS_FIXED, -1)
        of_sqlite = _close_sqlite(stale, paths)
        _occupy(stale, dead)
    if (locked - of_python | {each.path for each in mappings}) - of_sqlite:
        raise CannotResume


def _occupy(descriptors: Collection[int], dead: int) -> None:
    """Put `dead` at these numbers, so that whoever still has one cannot reach the next file opened."""
    for descriptor in descriptors:
        os.dup2(dead, descriptor, inheritable=False)


def _close_python_mappings(mappings: list[_Mapping]) -> list[_Mapping]:
    """Those of `mmap` objects stay readable, as arrays may point into them. Returns the others."""
    others = {each.start: each for each in mappings}
    closed = set()
    for each in _instances(loaded_class("mmap", "mmap")):
        try:
            start = ctypes.addressof(ctypes.c_char.from_buffer(each))
        except (TypeError, ValueError):
            continue  # it is read-only, or closed
        if mapping := others.pop(start, None):
            with Descriptor(os.open(mapping.path, os.O_RDONLY)) as file:
                with suppress(BufferError):  # a view of it lives on, and a write through that is a crash
                    each.close()
                _map_over(mapping, _PROT_READ, _SHARED_FIXED, file)
            closed.add(id(each))
    for array in _instances(loaded_class("numpy", "memmap")):
        if id(array._mmap) in closed:
            array.flags.writeable = False
    return list(others.values())


def _map_over(mapping: _Mapping, protection: int, flags: int, descriptor: int) -> None:
    call = ctypes.CDLL(None).mmap
    call.restype, call.argtypes = ctypes.c_long, [ctypes.c_long] * 6
    offset = mapping.offset if descriptor >= 0 else 0
    if call(mapping.start, mapping.size, protection, flags, descriptor, offset) != mapping.start:
        raise CannotResume


def _close_sqlite(stale: Collection[int], paths: set[str]) -> set[str]:
    """Close each connection to one of `paths`, and return all the files of those databases.

    SQLite shares its locks and its WAL index among a process's connections to a file, so until the last of
    the old ones has gone, a new one would not recover the database.
    """
    if not (sqlite := sys.modules.get("_sqlite3")):
        return set()
    connections, files = [], set()
    for connection in _instances(sqlite.Connection):
        try:
            cursor = sqlite.Cursor(connection)
            rows = cursor.execute("pragma database_list").fetchall()
            own = {os.fsdecode(path) + suffix for *_, path in rows if path for suffix in _SQLITE_SUFFIXES}
        except sqlite.Error:  # it is closed already, or belongs to a thread that has gone
            own = None
        if own is None or own & paths:
            connections.append(connection)
            files |= own or {each for each in paths if _is_part_of_sqlite(each)}
    if not connections:
        return files
    with _keeping([each for each in files if each.endswith(("-journal", "-wal"))]):
        # With a descriptor that `fstat` still works on, it would take the journal for empty and remove it.
        for descriptor in stale:
            os.close(descriptor)
        # Initialising an object again lets go of its handle, whichever thread made it.
        closing = set(map(id, connections))
        for cursor in _instances(sqlite.Cursor):
            if id(cursor.connection) in closing:
                sqlite.Cursor.__init__(cursor, cursor.connection)
        for connection in connections:
            with suppress(sqlite.Error):
                sqlite.Connection.close(connection)
            sqlite.Connection.__init__(connection, ":memory:")
            sqlite.Connection.close(connection)
    return files


def _is_part_of_sqlite(path: str) -> bool:
    for suffix in _SQLITE_SUFFIXES:
        path = path.removesuffix(suffix)
    with suppress(OSError), open(path, "rb") as file:
        return file.read(15) == b"SQLite format 3"
    return False


@contextmanager
def _keeping(paths: list[str]) -> Iterator[None]:
    """Put back any of these files that the block removes."""
    with ExitStack() as stack:
        held = {path: stack.enter_context(open(path, "rb")) for path in paths if os.path.exists(path)}
        yield
        for path, old in held.items():
            if not os.path.exists(path):
                from shutil import copyfileobj

                with open(path, "xb") as new:
                    copyfileobj(old, new)


def _instances(kind: Any) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), kind)] if kind else []


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_locked(descriptor: int) -> bool:
    """Whether the file is locked. This process's own record locks count too."""
    try:
        answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _WHOLE_FILE)
    except OSError:
        return False
    return bool(_LOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def _holds_flock(descriptor: int) -> bool:
    return b"\nlock:" in read_proc(f"/proc/self/fdinfo/{descriptor}")


def _writable_mappings() -> list[_Mapping]:
    """The shared, writable mappings of files that have a name."""
    found = []
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        for line in maps:
            span, rights, offset, _, _, *path = line.rstrip("\n").split(maxsplit=5)
            if rights[1::2] == "ws" and path and path[0].startswith("/") and not path[0].endswith(_DELETED):
                start, end = (int(each, 16) for each in span.split("-"))
                found.append(_Mapping(start, end - start, int(offset, 16), path[0]))
    return found
