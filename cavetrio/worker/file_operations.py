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
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    try:
        file = _open_regular(path, flags)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        file = _open_regular(path, flags)
    with open(file, "wb") as writer:
        while size:
            if not (chunk := link.recv(min(size, _CHUNK))):
                raise OSError(errno.EIO, "the data ended early")
            size -= writer.write(chunk)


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
