"""The host's own reading and changing of files that a call may be rearranging. It follows no symlink."""

from __future__ import annotations

import errno
import fcntl
import os
import signal
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple, Self

from ...linux.paths import locate_exactly
from ...linux.processes import Descriptor
from ...linux.statx import Status, status_of

if TYPE_CHECKING:
    from ...wire.blueprint import Identity

LARGEST = 4 << 20  # no larger file is read


class FileContents(NamedTuple):
    """A file's bytes, or a symlink's target."""

    data: bytes
    mode: int

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)


class NameInFolder:
    """A name in an open folder, as the `*at` system calls take it.

    It stays the same name when folders above it move.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        parent, self.name = os.path.split(path)
        with Descriptor("/") as root:
            self._folder = locate_exactly(root, parent)
        self.key = Status("", self._folder).identity, self.name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self._folder)

    def status(self) -> Status | None:
        return status_of(self.name, self._folder)

    def _open(self, flags: int) -> Descriptor:
        """Open the file.

        Raises OSError unless it is regular, since opening a device or a FIFO has effects.
        """
        with Descriptor(os.open(self.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self._folder)) as found:
            if not stat.S_ISREG(os.fstat(found).st_mode):
                raise OSError("not a regular file")
            return Descriptor(os.open(f"/proc/self/fd/{found}", flags | os.O_NONBLOCK))

    def read(self, largest: int = LARGEST) -> FileContents | None:
        """Read the file, or the symlink's target.

        Returns None if it is missing, unreadable, too large, or of another type.
        """
        found = self.status()
        with suppress(FileNotFoundError, PermissionError):
            if found and stat.S_ISLNK(found.mode):
                return FileContents(os.readlink(os.fsencode(self.name), dir_fd=self._folder), found.mode)
            if found and stat.S_ISREG(found.mode) and found.size <= largest:
                with self._open(os.O_RDONLY) as file, open(file, "rb", closefd=False) as stream:
                    data = stream.read(found.size + 1)
                    if len(data) > found.size:  # it is growing
                        data += stream.read(largest)
                    return FileContents(data, found.mode) if len(data) <= largest else None
        return None

    def is_being_written(self) -> bool | None:
        """Whether any process has it open or mapped for writing. None if the file system will not say."""
        try:
            with self._open(os.O_RDONLY) as file:
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # SIGIO, for a broken lease, would kill us
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except BlockingIOError:
            return True
        except OSError:
            return None
        return False

    def overwrite(self, data: bytes) -> None:
        """Replace the contents in place, since a new file would not have the mount that protects this one."""
        with self._open(os.O_WRONLY) as file:
            size = os.fstat(file).st_size
            if len(data) > size:
                os.posix_fallocate(file, size, len(data) - size)  # a full disk must fail before the write
            os.pwrite(file, data.ljust(size, b"\n"), 0)
            os.ftruncate(file, len(data))

    def create(self, contents: FileContents) -> None:
        with self._unlocked():
            if contents.is_link:
                return os.symlink(contents.data, self.name, dir_fd=self._folder)
            flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, contents.mode & 0o777
            with open(os.open(self.name, flags, mode, dir_fd=self._folder), "wb") as file:
                file.write(contents.data)

    def remove(self, *, is_folder: bool = False) -> None:
        (os.rmdir if is_folder else os.unlink)(self.name, dir_fd=self._folder)

    def set_aside(self, beside: NameInFolder) -> str:
        """Move it to a name that nothing acts on, and return that. The user may want what it holds."""
        aside = f"{self.name:.48}.set-aside-{os.urandom(4).hex()}"
        with self._unlocked(), beside._unlocked():
            os.rename(self.name, aside, src_dir_fd=self._folder, dst_dir_fd=beside._folder)
        return os.path.join(os.path.dirname(beside.path), aside)

    @contextmanager
    def _unlocked(self) -> Iterator[None]:
        """Restore, for the block, the owner's rights to the folder, which a call may have removed."""
        handle, mode = f"/proc/self/fd/{self._folder}", stat.S_IMODE(os.fstat(self._folder).st_mode)
        is_locked = not os.access(handle, os.W_OK | os.X_OK, effective_ids=True)
        if is_locked:
            os.chmod(handle, mode | stat.S_IRWXU)
        try:
            yield
        finally:
            if is_locked:
                os.chmod(handle, mode)

    def make_listable(self) -> None:
        with Descriptor(
            os.open(self.name, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY, dir_fd=self._folder)
        ) as found:
            os.chmod(f"/proc/self/fd/{found}", stat.S_IMODE(os.fstat(found).st_mode) | stat.S_IRUSR)


def read(path: str, largest: int = LARGEST) -> FileContents | None:
    """Read the file at a real path, as `NameInFolder.read` does."""
    try:
        with NameInFolder(path) as name:
            return name.read(largest)
    except OSError as error:
        if is_shortage(error):
            raise
        return None


def identity_of(path: str) -> Identity | None:
    return found.identity if (found := status_of(path)) else None


def read_text(path: str) -> str:
    """The text of the file that `path` leads to, as Git would find it. Empty if there is none."""
    contents = read(os.path.realpath(path))
    return os.fsdecode(contents.data) if contents else ""


def is_shortage(error: OSError) -> bool:
    """Whether the host ran out of descriptors or memory, so that the error says nothing of the file."""
    return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)
