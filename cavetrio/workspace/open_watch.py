"""Tells which files may have been written through a mapping, which on tmpfs changes none of their times."""

from __future__ import annotations

import ctypes
import fcntl
import os
import signal
import struct
import weakref
from contextlib import suppress

from ..linux.inotify import IS_FOLDER

_OPEN, _OVERFLOW, _IGNORED = 0x20, 0x4000, 0x8000
_EVENT = struct.Struct("iIII")
_READ_SIZE = 1 << 16
# A user has 128 instances by default, and a limited number of watches. The guards need both too.
_MOST_INSTANCES = 32
_SHARE_OF_WATCHES = 4

_libc = ctypes.CDLL(None)
_instances: weakref.WeakSet[OpenWatch] = weakref.WeakSet()

# A folder's watch, and the number of times that events had been lost by then.
Coverage = tuple[int, int]


class OpenWatch:
    """An inotify instance that hears which files are opened in some folders.

    It is apart from the guards' instance, whose queue one `grep -r` would fill.
    """

    def __init__(self, descriptor: int, most_folders: int) -> None:
        self._descriptor = descriptor
        self._most_folders = most_folders
        self._opened: dict[int, set[bytes]] = {}  # by watch
        self._losses = 0
        self._close = weakref.finalize(self, os.close, descriptor)
        _instances.add(self)

    @classmethod
    def start(cls) -> OpenWatch | None:
        """None if the host has no instance to spare."""
        with suppress(OSError), open("/proc/sys/fs/inotify/max_user_watches", "rb") as setting:
            most_folders = int(setting.read()) // _SHARE_OF_WATCHES
            if len(_instances) < _MOST_INSTANCES:
                descriptor = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
                return cls(descriptor, most_folders) if descriptor >= 0 else None
        return None

    def close(self) -> None:
        _instances.discard(self)
        self._close()

    def visit(self, folder: int) -> tuple[Coverage | None, list[str]]:
        """Watch a folder, if there is room. Also returns the names opened in it since the last visit."""
        watch = _libc.inotify_add_watch(self._descriptor, b"/proc/self/fd/%d" % folder, _OPEN)
        if watch < 0:
            return None, []
        if watch not in self._opened and len(self._opened) >= self._most_folders:
            _libc.inotify_rm_watch(self._descriptor, watch)
            return None, []
        self._read_events()
        names, self._opened[watch] = self._opened.get(watch, ()), set()
        return (watch, self._losses), [*map(os.fsdecode, names)]

    def forget(self, coverage: Coverage, name: str) -> None:
        """Forget the openings of a file so far, as the caller has it open and is about to read it."""
        self._read_events()
        self._opened.get(coverage[0], set()).discard(os.fsencode(name))

    def _read_events(self) -> None:
        size = _READ_SIZE
        while size > _READ_SIZE // 2:  # a shorter read has emptied the queue
            try:
                events = os.read(self._descriptor, _READ_SIZE)
            except BlockingIOError:
                return
            at, size = 0, len(events)
            while at < size:
                watch, mask, _, length = _EVENT.unpack_from(events, at)
                at += _EVENT.size + length
                if mask & _OVERFLOW:
                    self._losses += 1
                elif mask & _IGNORED:
                    self._opened.pop(watch, None)
                elif not mask & IS_FOLDER and watch in self._opened:
                    self._opened[watch].add(events[at - length : at].rstrip(b"\0"))


def may_have_a_writer(file: int) -> bool:
    """Whether any process may have a file open or mapped for writing. The kernel then refuses a lease."""
    try:
        # An `open` during the lease signals its holder, and the usual signal would kill the host.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        return True
    return False
