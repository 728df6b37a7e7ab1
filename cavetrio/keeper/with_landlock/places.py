"""Finds what a worker's path leads to.

The answer is a real path. It is judged as text, and then opened with no symlink followed, so whatever a
worker rearranges in between can only make the call fail.
"""

from __future__ import annotations

import errno
import os
from functools import lru_cache

from ...linux import processes
from ...linux.paths import locate_exactly
from ...linux.processes import Descriptor
from .. import arguments
from .path_rules import DELETED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...linux.seccomp import Notification
    from .backend import LandlockBackend
    from .path_rules import PathRules

_ROOT = os.open("/", os.O_PATH)
_ONLY_FOR_LOOKING_UP = os.O_CREAT | os.O_NOFOLLOW
_KERNELS = ("/proc/", "/dev/")
_MOST_REMEMBERED = 20_000
_own_descriptors: list[int] = []  # the keeper's /proc/self/fd, which is slow to look up each time


def open_own_descriptors() -> None:
    """Call this once in the keeper, after it has been forked."""
    _own_descriptors[:] = [os.open("/proc/self/fd", os.O_PATH)]


def path_of(descriptor: int) -> str:
    return os.readlink(f"{descriptor:d}", dir_fd=_own_descriptors[0])


def reopen(file: int, flags: int, permissions: int = 0) -> int:
    """Open the very file that has been examined. For a symlink, this fails as O_NOFOLLOW does."""
    flags = flags & ~_ONLY_FOR_LOOKING_UP | os.O_NOCTTY
    return os.open(f"{file:d}", flags, permissions, dir_fd=_own_descriptors[0])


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


class Places:
    """A resolver of one cell's paths, which checks each against the cell's rules."""

    def __init__(self, backend: LandlockBackend, *, trusts_landlock: bool, landlock_can_move: bool) -> None:
        self.backend = backend
        self.path_rules = backend.path_rules
        self.redirects = backend.redirects
        self.landlock_can_move = landlock_can_move
        self._trusts_landlock = trusts_landlock
        self._is_ordinary_folder = lru_cache(_MOST_REMEMBERED)(self._look_at_folder)
        self._umask = (0, 0)  # a thread, and its mask

    def forget(self) -> None:
        self._is_ordinary_folder.cache_clear()
        self.forget_umask()

    def forget_umask(self) -> None:
        self._umask = (0, 0)

    def umask_of(self, call: Notification) -> int:
        if self._umask[0] != call.thread:
            status = processes.read_proc(f"/proc/{call.thread}/status")
            mask = int(str(processes.proc_field(status, b"Umask")), 8)
            if processes.proc_field(status, b"Threads") > 1:
                return mask  # another thread's change may be under way
            self._umask = call.thread, mask
        return self._umask[1]

    def trusts_landlock(self, *, reading: bool = False) -> bool:
        """Whether the worker's own rules are sure to refuse all that must be refused."""
        rules = self.path_rules
        return self._trusts_landlock and not (rules.has_outgrown_rules or (reading and rules.hides_files))

    def is_left_to_landlock(self, *, reading: bool, writing: bool) -> bool:
        """Whether Landlock gives the right answer wherever such a call's path leads."""
        return self.trusts_landlock(reading=reading) and not (writing and self.path_rules.guards_writes)

    def needs_help(self, path: str, real: str, *, reading: bool = False, writing: bool) -> bool:
        return (
            not self.trusts_landlock(reading=reading)
            or self.redirects.moved(path) is not None
            or (writing and self.path_rules.is_guarded(real))
        )

    def absolute(self, call: Notification, folder_index: int | None, written: str) -> str:
        """Make a path argument absolute, as the caller means it."""
        if not written or written[0] == "/":
            return arguments.absolute(call, folder_index, written)
        start = arguments.start_of(call, folder_index)
        shown = self.redirects.shown(start)
        if shown != start and self.redirects.is_in_a_copy(start):
            start = shown
        elif shown != start and (".." in written or self.redirects.across(shown, written)):
            start = shown + "/."  # so that it is seen to start in the private folder
        return f"{start.rstrip('/')}/{written}"

    def path_in(self, call: Notification, folder_index: int | None, path_index: int) -> str:
        path = arguments.read_text(call, path_index)
        if path[:1] != "/" or path[1:2] == "/":
            path = self.absolute(call, folder_index, path)
        return arguments.past_own_link(call, path) if path.startswith(_KERNELS) else path

    def starts_in_a_copy(self, call: Notification) -> bool:
        """Whether a relative path starts in a stand-in folder, where the kernel would find nothing."""
        return any(map(self.redirects.is_in_a_copy, call.starts.values()))

    def is_ordinary(self, path: str) -> bool:
        """Whether it is absolute, in a granted folder, and means the same to the keeper and the kernel.

        The answer only chooses the way in which a call is judged.
        """
        folder, _, name = path.rpartition("/")
        return self._is_ordinary_folder(folder) and name != ".."

    def _look_at_folder(self, folder: str) -> bool:
        plain, redirects = os.path.normpath(folder), self.redirects
        if not folder.startswith("/") or (plain + "/").startswith(_KERNELS) or redirects.has_stand_ins(plain):
            return False
        if redirects.moved(folder + "/name") is not None:
            return False
        return self.path_rules.is_granted(plain) or self.path_rules.is_granted(os.path.realpath(folder))

    def elsewhere(self, path: str, *, folders: bool) -> str | None:
        """The private file or the stand-in that a path means, if it does."""
        moved = self.redirects.moved(path)
        return self.redirects.stand_in(os.path.normpath(moved or path), folders=folders) or moved

    def is_in_view(self, path: str) -> bool:
        """Whether the `namespaces` level would show something at this path, if the host has it."""
        plain, is_granted = os.path.normpath(path), self.path_rules.is_granted
        if is_granted(plain) or self.redirects.is_on_the_way(plain) or (plain + "/").startswith(_KERNELS):
            return True
        folder, _, name = path.rstrip("/").rpartition("/")
        ways = os.path.join(os.path.realpath(folder or "/"), name), os.path.realpath(path)
        return any(
            is_granted(way) or self.redirects.is_on_the_way(way) or way.startswith(_KERNELS) for way in ways
        )

    def resolve(self, path: str, *, follow: bool) -> str:
        """The real path that a caller's path leads to. Its last name need not exist."""
        return self.follow(self.redirects.moved(path) or path, follow=follow)

    @staticmethod
    def follow(path: str, *, follow: bool) -> str:
        """The same for one of the host's paths."""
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

    def check_file(self, file: int, *, writing: bool, real: str = "", tries: int = 8) -> str | None:
        """Raises unless the cell may do this to a file that we hold, at `real`. Returns its mode.

        The file must be the caller's own, or have been found without following a link in /proc.
        """
        real = real or path_of(file)
        if mode := self.path_rules.plain_mode(real, os.fstat(file)):
            require(mode, writing=writing)
            return mode
        try:
            with self.reach(real, writing=writing) as place:
                if os.path.samestat(os.lstat(place.name, dir_fd=place.folder), os.fstat(file)):
                    return place.mode
        except FileNotFoundError:
            pass
        if tries and path_of(file) != real:
            return self.check_file(file, writing=writing, tries=tries - 1)  # it has just been moved
        if not real.endswith(DELETED):
            raise OSError(errno.EACCES, "it is not where it seems to be")
        mode = self.path_rules.mode(real.removesuffix(DELETED))
        require(mode, writing=writing)
        return mode

    def leave_to_landlock(
        self, call: Notification, otherwise: OSError | None = None, *, reading: bool = False
    ) -> None:
        """Let the kernel judge the call, where Landlock can be trusted with it.

        This also suits a call whose path we could not follow: the kernel has the right answer to that.
        """
        if not self.trusts_landlock(reading=reading):
            raise otherwise or OSError(errno.EACCES, "Landlock would allow too much")
        call.proceed()
