"""The files that a call's processes hold for writing, which include those that no folder lists."""

from __future__ import annotations

import os
import stat

from ..linux.processes import proc_field, read_proc
from .growth import identity

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .growth import Identity
    from .tree import ProcessState

_MOST_DESCRIPTORS = 2000  # so that a great many do not hold up the other limits
_MOST_NAMELESS = 32  # mappings of removed files; each of multiprocessing's semaphores is one
_ANONYMOUS = (b"/dev/zero", b"/SYSV")


class HeldFiles:
    """The files that some processes have open or mapped for writing, at one moment."""

    def __init__(self, tree: list[ProcessState], ignored_device: int | None) -> None:
        self.files: dict[Identity, tuple[str, os.stat_result]] = {}  # with a path that leads to each
        self.places: set[str] = set()  # the folders of those files, and the working directories
        self.has_gaps = False  # some file may be held in a way that hides its size
        self._ignored_device = ignored_device
        self._descriptors = 0
        mapped_only: set[int] = set()
        for process in tree:
            try:
                self.places.add(os.readlink(process.folder + "/cwd"))
                self._add_open(process.folder)
                mapped_only |= self._add_mapped(process.folder)
            except PermissionError:
                self.has_gaps |= process.resident > 0  # one that is ending refuses too
            except OSError:
                continue  # it has just ended
        self.nameless = mapped_only - {inode for _, inode in self.files}  # inodes whose size is unknown
        self.has_gaps |= len(self.nameless) > _MOST_NAMELESS

    def _add_open(self, process: str) -> None:
        with os.scandir(process + "/fd") as entries:
            for entry in entries:
                self._descriptors += 1
                if self._descriptors > _MOST_DESCRIPTORS:
                    self.has_gaps = True
                    return
                try:
                    status = os.stat(entry.path)
                    if stat.S_ISSOCK(status.st_mode):  # a file can wait in one, on its way to nobody
                        self.has_gaps |= (
                            proc_field(read_proc(f"{process}/fdinfo/{entry.name}"), b"scm_fds") > 0
                        )
                    elif not status.st_nlink or os.lstat(entry.path).st_mode & stat.S_IWUSR:
                        self._add(entry.path, os.readlink(entry.path), status)
                except FileNotFoundError:
                    continue  # it has just been closed

    def _add_mapped(self, process: str) -> set[int]:
        """Add the files that a process maps. Returns the inodes of those that have been removed."""
        removed = set()
        with open(process + "/maps", "rb") as maps:
            for line in maps:
                if not (b" rw-s " in line or line.endswith(b" (deleted)\n")):
                    continue
                *_, inode, name = line.rstrip(b"\n").split(None, 5)
                if name.startswith(_ANONYMOUS):
                    continue
                try:
                    self._add(os.fsdecode(name), os.fsdecode(name), os.stat(name))
                except OSError:
                    removed.add(int(inode))
        return removed

    def _add(self, path: str, name: str, status: os.stat_result) -> None:
        if stat.S_ISREG(status.st_mode) and status.st_dev != self._ignored_device:
            self.files[identity(status)] = path, status
            self.places.add(os.path.dirname(name))
