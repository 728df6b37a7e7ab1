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
    from .backend import LandlockBackend
    from .path_rules import PathRules

_ROOT = os.open("/", os.O_PATH)
_SHARED_MEMORY = "/dev/shm"
_DELETED = " (deleted)"


def path_of(descriptor: int) -> str:
    return os.readlink(f"/proc/self/fd/{descriptor}")


def exactly(real: str) -> Descriptor:
    """The thing at a real path, even if it is a symlink."""
    return Descriptor(locate_exactly(_ROOT, real, link=True))


class CheckedName:
    """A name in a folder that we hold, and that the cell has been found to have a right to."""

    def __init__(self, path_rules: PathRules, real: str, *, writing: bool) -> None:
        parent, _, self.name = real.rpartition("/")
        self.folder = locate_exactly(_ROOT, parent + "/")
        try:
            self.mode = path_rules.mode(real, self.folder)
            require(self.mode, writing=writing)
        except OSError:
            os.close(self.folder)
            raise

    def __enter__(self) -> CheckedName:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.folder)

    def find(self) -> Descriptor:
        """What has that name, even if it is a symlink."""
        return Descriptor(os.open(self.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self.folder))


def require(mode: str | None, *, writing: bool) -> None:
    if mode is None or mode == "hidden":
        raise OSError(errno.EACCES, "outside the grants")
    if writing and mode == "read":
        raise OSError(errno.EROFS, "read-only")


def umask_of(call: Notification) -> int:
    return int(str(processes.status_field(call.thread, b"Umask")), 8)


class Places:
    """A resolver of one system call's paths, which checks each against the cell's rules."""

    def __init__(self, backend: LandlockBackend, *, trusts_landlock: bool, landlock_can_move: bool) -> None:
        self.backend = backend
        self.path_rules = backend.path_rules
        self.landlock_can_move = landlock_can_move
        self._trusts_landlock = trusts_landlock
        self._is_for_reading = False
        self._has_own_shared_memory = not backend.path_rules.is_granted(_SHARED_MEMORY)

    def for_reading(self) -> Places:
        places = Places(
            self.backend, trusts_landlock=self._trusts_landlock, landlock_can_move=self.landlock_can_move
        )
        places._is_for_reading = True
        return places

    @property
    def trusts_landlock(self) -> bool:
        """Whether the worker's own rules are sure to refuse all that must be refused."""
        path_rules = self.path_rules
        is_too_wide = path_rules.has_outgrown_rules or (self._is_for_reading and path_rules.guards_every_read)
        return self._trusts_landlock and not is_too_wide

    def is_moved(self, path: str) -> bool:
        """Whether it is in /dev/shm, which the C library insists on, and each cell has a folder for."""
        return self._has_own_shared_memory and (path + "/").startswith(_SHARED_MEMORY + "/")

    def may_need_help(self, path: str, *, writing: bool) -> bool:
        """False if it is not even worth resolving the path."""
        path_rules = self.path_rules
        helps = path_rules.helps_to_read or (writing and path_rules.helps_to_write)
        return helps or not self.trusts_landlock or self.is_moved(path)

    def needs_help(self, path: str, real: str, *, writing: bool) -> bool:
        return (
            not self.trusts_landlock
            or self.is_moved(path)
            or not self.path_rules.is_left_to_landlock(real, writing=writing)
        )

    def resolve(self, path: str, *, follow: bool) -> str:
        """The real path. Its last name need not exist."""
        if self.is_moved(path):
            path = self.backend.folder + "/shm" + path.removeprefix(_SHARED_MEMORY)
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

    def reach(self, real: str, *, writing: bool) -> CheckedName:
        return CheckedName(self.path_rules, real, writing=writing)

    def reach_name(self, real: str) -> CheckedName:
        """Reach a name in order to make or remove it, which changes its folder too."""
        require(self.path_rules.mode(os.path.dirname(real)), writing=True)
        return self.reach(real, writing=True)

    def check_file(self, file: int, *, writing: bool, tries: int = 8) -> str | None:
        """Raises unless the cell may do this to a file that we hold. Returns its mode."""
        real = path_of(file)
        try:
            with self.reach(real, writing=writing) as place:
                if os.path.samestat(os.lstat(place.name, dir_fd=place.folder), os.fstat(file)):
                    return place.mode
        except FileNotFoundError:
            pass
        if tries and path_of(file) != real:
            return self.check_file(file, writing=writing, tries=tries - 1)  # it has just been moved
        if not real.endswith(_DELETED):
            raise OSError(errno.EACCES, "it is not where it seems to be")
        mode = self.path_rules.mode(real.removesuffix(_DELETED))
        require(mode, writing=writing)
        return mode

    def leave_to_landlock(self, call: Notification, otherwise: OSError | None = None) -> None:
        """Let the kernel judge the call, where Landlock can be trusted with it.

        This also suits a call whose path we could not follow: the kernel has the right answer to that.
        """
        if not self.trusts_landlock:
            raise otherwise or OSError(errno.EACCES, "Landlock would allow too much")
        call.proceed()
