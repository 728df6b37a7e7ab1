"""The files that preloaded modules leave open. No descriptor is shared, so each worker opens its own."""

from __future__ import annotations

import fcntl
import gc
import os
import stat
from contextlib import suppress
from typing import NamedTuple

from ..linux.processes import Descriptor
from .log_files import detach_log_files
from .open_files import is_writable, open_descriptors
from .stale_files import is_locked


class FileLeftOpen(Exception):
    """The error for a preloaded module that leaves open what no worker could open again."""


class _File(NamedTuple):
    """An open file, as far as it takes to open it again."""

    path: str
    flags: int
    position: int
    inode: int


class PreloadedFiles:
    """A record of the files that are open in the template, by descriptor."""

    def __init__(self) -> None:
        self._seen = set(open_descriptors())
        self._files: dict[int, _File] = {}

    def note(self, module: str | None) -> None:
        """Take in what is open now. If `module` has just opened what no worker could use, it is refused."""
        if open_descriptors().keys() - self._seen:
            gc.collect()  # a file that nothing refers to is not in the way
            for stream in detach_log_files(open_descriptors()):
                stream.close()
        descriptors = open_descriptors()
        self._files = {}
        for descriptor, status in descriptors.items():
            if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFCHR):
                continue
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            if not (state := _why_not_reopened(descriptor, status)):
                self._files[descriptor] = _describe(descriptor, path)
            elif module and descriptor not in self._seen:
                raise FileLeftOpen(f"preloading {module!r} leaves {path!r} {state}")
        self._seen = descriptors.keys() - self._files.keys()

    def reopen(self) -> None:
        """Open the files again in a confined worker. One that has been removed or replaced stays unusable."""
        for descriptor, (path, flags, position, inode) in self._files.items():
            with suppress(OSError), Descriptor(os.open(path, flags)) as file:
                if os.fstat(file).st_ino != inode:
                    continue  # what the module remembers is of another file
                if position:
                    os.lseek(file, position, os.SEEK_SET)
                os.dup2(file, descriptor, inheritable=False)


def _why_not_reopened(descriptor: int, status: os.stat_result) -> str | None:
    if not stat.S_ISREG(status.st_mode):
        return None
    if is_writable(descriptor):
        return "open for writing"
    return "locked" if is_locked(descriptor) else None


def _describe(descriptor: int, path: str) -> _File:
    position = 0
    with suppress(OSError):  # a device may have none
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
    return _File(path, fcntl.fcntl(descriptor, fcntl.F_GETFL), position, os.fstat(descriptor).st_ino)
