"""Does one file operation in a child of the launcher, which has the rights of any other program."""

from __future__ import annotations

import errno
import os
import stat
from _socket import SHUT_WR, socket

from ..linux.processes import close_all_but

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from ..wire.job_messages import OperateOnFile

_CHUNK = 1 << 20


def operate(order: OperateOnFile, workspace: str, data: int) -> NoReturn:
    """Exits with 0, or with the errno of the failure."""
    status = errno.EIO
    try:
        close_all_but(data)
        os.chdir(workspace)
        link = socket(fileno=data)
        link.setblocking(True)
        _OPERATIONS[order.operation](order.path, order.argument, link)
        link.shutdown(SHUT_WR)
        link.recv(1)  # the supervisor hangs up once it has all the data
        status = 0
    except OSError as error:
        status = error.errno or errno.EIO
    finally:
        os._exit(status)


def _open_regular(path: str, flags: int) -> int:
    """A pipe or a device could keep the operation waiting, or feed it, for ever."""
    file = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
    mode = os.fstat(file).st_mode
    if not stat.S_ISREG(mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.ENXIO, "not a regular file")
    return file


def _read(path: str, most: int | None, link: socket) -> None:
    file = _open_regular(path, os.O_RDONLY)
    size = os.fstat(file).st_size
    if most is not None and size > most:
        raise OSError(errno.EFBIG, "too large")
    left = size or _CHUNK  # a file in /proc has no size, and one that grows must not be followed for ever
    while left and (chunk := os.read(file, min(left, _CHUNK))):
        link.sendall(chunk)
        left -= len(chunk)


def _write(path: str, size: int, link: socket) -> None:
    """The data goes to a file with no name first, so a write that is stopped leaves the old one as it was."""
    real = os.path.realpath(path)
    try:
        old = os.fstat(_open_regular(path, os.O_WRONLY))
    except FileNotFoundError:
        if path.endswith("/"):
            raise IsADirectoryError(errno.EISDIR, "not a file's name") from None
        old = None
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    try:
        staged = os.open(os.path.dirname(real), os.O_TMPFILE | os.O_RDWR, 0o666)
    except OSError:  # the policy grants the file alone, or the filesystem has no such files
        staged = os.open(os.environ["TMPDIR"], os.O_TMPFILE | os.O_RDWR, 0o600)
    with open(staged, "wb", closefd=False) as writer:
        while size:
            if not (chunk := link.recv(min(size, _CHUNK))):
                raise OSError(errno.EIO, "the data ended early")
            size -= writer.write(chunk)
    if not _put_in_place(staged, real, old):
        _copy_over(staged, path)


def _put_in_place(staged: int, real: str, old: os.stat_result | None) -> bool:
    """False if that is refused, or would cost the old file its owner or its other names."""
    new = os.fstat(staged)
    if old and (old.st_nlink, old.st_uid, old.st_gid) != (1, new.st_uid, new.st_gid):
        return False
    name = f"{os.path.dirname(real)}/.cavetrio-{os.urandom(6).hex()}.part" if old else real
    try:
        if old:
            os.fchmod(staged, old.st_mode & 0o777)
        # Any `src_dir_fd` makes Python call linkat, which alone can follow the link.
        os.link(f"/proc/self/fd/{staged}", name, src_dir_fd=staged)
    except OSError:
        return False
    if old:
        try:
            os.rename(name, real)
        except OSError:
            os.unlink(name)
            return False
    return True


def _copy_over(staged: int, path: str) -> None:
    file = _open_regular(path, os.O_WRONLY | os.O_CREAT)
    before, size = os.fstat(file).st_size, os.fstat(staged).st_size

    def copy(start: int, end: int) -> None:
        while start < end:
            start += os.pwrite(file, os.pread(staged, min(_CHUNK, end - start), start), start)

    try:
        copy(before, size)  # first, so that a full disk shows before anything is lost
    except OSError:
        os.ftruncate(file, before)
        raise
    copy(0, min(before, size))
    os.ftruncate(file, size)


def _describe(name: str, status: os.stat_result) -> bytes:
    return b"%d %d %d %b\0" % (status.st_mode, status.st_size, status.st_mtime_ns, os.fsencode(name))


def _list(path: str, _: None, link: socket) -> None:
    described = []
    with os.scandir(path) as entries:
        for entry in entries:
            try:
                described.append(_describe(entry.name, entry.stat(follow_symlinks=False)))
            except FileNotFoundError:
                continue  # it has just been removed
    link.sendall(b"".join(described))


def _stat(path: str, follow_symlinks: bool, link: socket) -> None:
    name = os.path.basename(os.path.abspath(path))
    link.sendall(_describe(name, os.stat(path, follow_symlinks=follow_symlinks)))


def _make_folder(path: str, _: None, link: socket) -> None:
    os.makedirs(path, exist_ok=True)


def _move(path: str, target: str, link: socket) -> None:
    try:
        os.rename(path, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        if os.path.isdir(target):
            raise IsADirectoryError(errno.EISDIR, "it would be moved inside instead") from None
        import shutil

        shutil.move(path, target)


def _remove(path: str, recursive: bool, link: socket) -> None:
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
    elif recursive:
        import shutil

        shutil.rmtree(path)
    else:
        os.rmdir(path)


_OPERATIONS: dict[str, Any] = {
    "read": _read,
    "write": _write,
    "list": _list,
    "stat": _stat,
    "mkdir": _make_folder,
    "move": _move,
    "remove": _remove,
}
