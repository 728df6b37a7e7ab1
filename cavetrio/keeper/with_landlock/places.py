"""Finds what a worker's path leads to.

The answer is a real path. It is judged as text, and then opened with no symlink followed, so whatever a
worker rearranges in between can only make the call fail.
"""

from __future__ import annotations

import errno
import os

from ...linux import processes
from ...linux.paths import locate_exactly
from ...linux.processes import Descriptor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...linux.seccomp import Notification
    from .site import LandlockSite

_ROOT = os.open("/", os.O_PATH)
_SHARED_MEMORY = "/dev/shm"
_STREAMS = {"/dev/stdin": "0", "/dev/stdout": "1", "/dev/stderr": "2"}
_OWN_DESCRIPTORS = ("/proc/self/fd", "/proc/thread-self/fd", "/dev/fd")


def path_of(descriptor: int) -> str:
    return os.readlink(f"/proc/self/fd/{descriptor}")


def exactly(real: str) -> Descriptor:
    """The thing at a real path, even if it is a symlink."""
    return Descriptor(locate_exactly(_ROOT, real, link=True))


def folder_of(real: str) -> tuple[Descriptor, str]:
    folder, _, name = real.rpartition("/")
    return Descriptor(locate_exactly(_ROOT, folder + "/")), name


def umask_of(call: Notification) -> int:
    return int(str(processes.status_field(call.thread, b"Umask")), 8)


def descriptor_link(call: Notification, path: str) -> str | None:
    """If `path` is one of the caller's ways to name a descriptor, the link to it that works for us."""
    folder, _, name = path.rpartition("/")
    number = name if folder in _OWN_DESCRIPTORS and name.isdigit() else _STREAMS.get(path)
    return number and f"/proc/{call.thread}/fd/{number}"


class Places:
    def __init__(self, site: LandlockSite, *, trusts_landlock: bool) -> None:
        self.site = site
        self.territory = site.territory
        self._trusts_landlock = trusts_landlock
        self._has_own_shared_memory = not site.territory.is_granted(_SHARED_MEMORY)

    def is_moved(self, path: str) -> bool:
        """Whether it is in /dev/shm, which the C library insists on, and each cell has a folder for."""
        return self._has_own_shared_memory and (path + "/").startswith(_SHARED_MEMORY + "/")

    def may_need_help(self, path: str, *, writing: bool) -> bool:
        """False if it is not even worth resolving the path."""
        territory = self.territory
        helps = territory.helps_to_read or (writing and territory.helps_to_write)
        return helps or not self._trusts_landlock or self.is_moved(path)

    def needs_help(self, path: str, real: str, *, writing: bool) -> bool:
        return (
            not self._trusts_landlock
            or self.is_moved(path)
            or not self.territory.is_left_to_landlock(real, writing=writing)
        )

    def resolve(self, path: str, *, follow: bool) -> str:
        """The real path. Its last name need not exist."""
        if self.is_moved(path):
            path = self.site.folder + "/shm" + path.removeprefix(_SHARED_MEMORY)
        folder, _, name = path.rstrip("/").rpartition("/")
        if follow or name in ("", ".", ".."):
            try:
                with Descriptor(path) as found:
                    return path_of(found)
            except FileNotFoundError:
                if os.path.islink(path) or name in ("", ".", ".."):
                    return os.path.realpath(path)
        with Descriptor(folder + "/") as found:
            return f"{path_of(found).rstrip('/')}/{name}"

    def check(self, real: str, *, writing: bool) -> str:
        """Raises unless the cell may do this. Returns the path's mode."""
        mode = self.territory.mode(real)
        if mode is None or mode == "hidden":
            raise OSError(errno.EACCES, "outside the grants")
        if writing and mode == "read":
            raise OSError(errno.EROFS, "read-only")
        return mode

    def leave_to_landlock(self, call: Notification) -> None:
        if not self._trusts_landlock:
            raise OSError(errno.EACCES, "not for the template")
        call.proceed()
