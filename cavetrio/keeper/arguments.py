"""Reads the paths that a waiting system call names."""

from __future__ import annotations

import errno
import os
import sys

from ..linux.remote_memory import read_string
from ..wire.watched import FORKS, WATCHED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..linux.seccomp import Notification

_ENCODING = sys.getfilesystemencoding()
_CLONE_THREAD = 0x10000
_STREAMS = {"/dev/stdin": "0", "/dev/stdout": "1", "/dev/stderr": "2"}
_OWN_DESCRIPTORS = ("/proc/self/fd", "/proc/thread-self/fd", "/dev/fd")
HERE = -100  # AT_FDCWD
NO_FOLLOW = 0x100
EMPTY_PATH = 0x1000


def integer(call: Notification, index: int) -> int:
    """An argument of type `int`."""
    return (call.arguments[index] + (1 << 31)) % (1 << 32) - (1 << 31)


def read_text(call: Notification, index: int) -> str:
    if (address := call.arguments[index]) in call.texts:
        return call.texts[address]
    text = call.texts[address] = read_string(call.thread, address).decode(_ENCODING, "surrogateescape")
    return text


def descriptor_link(call: Notification, index: int) -> str:
    """The link in /proc to the descriptor in an argument."""
    if not os.path.lexists(link := f"/proc/{call.thread}/fd/{integer(call, index)}"):
        raise OSError(errno.EBADF, "no such descriptor")
    return link


def start_link(call: Notification, folder_index: int | None) -> str:
    """The link in /proc to where a relative path starts."""
    if folder_index is None or integer(call, folder_index) == HERE:
        return f"/proc/{call.thread}/cwd"
    return descriptor_link(call, folder_index)


def absolute(call: Notification, folder_index: int | None, path: str) -> str:
    """Make a path argument absolute, without resolving its symlinks."""
    if not path:
        raise FileNotFoundError(errno.ENOENT, "an empty path")
    if path[0] == "/":
        return "/" + path.lstrip("/")
    return f"{start_of(call, folder_index).rstrip('/')}/{path}"


def start_of(call: Notification, folder_index: int | None) -> str:
    """The real path of where a relative path starts."""
    number = HERE if folder_index is None else integer(call, folder_index)
    if number not in call.starts:
        link = f"/proc/{call.thread}/cwd" if number == HERE else f"/proc/{call.thread}/fd/{number}"
        try:
            call.starts[number] = os.readlink(link)
        except FileNotFoundError:
            raise OSError(errno.EBADF, "no such descriptor") from None
    return call.starts[number]


def full_path(call: Notification, folder_index: int | None, path_index: int) -> str:
    return absolute(call, folder_index, read_text(call, path_index))


def own_link(call: Notification, path: str) -> str | None:
    """If `path` is one of the caller's ways to name a descriptor, the link to it that works for us."""
    folder, _, name = path.rpartition("/")
    number = name if folder in _OWN_DESCRIPTORS and name.isdigit() else _STREAMS.get(path)
    return number and f"/proc/{call.thread}/fd/{number}"


def past_own_link(call: Notification, path: str) -> str:
    """Rewrite a path through a descriptor or /proc/self/cwd, which to us would mean our own."""
    if path.startswith(("/proc/", "/dev/fd/")):
        *start, rest = path.split("/", 4 if path.startswith(("/dev/", "/proc/self/cwd/")) else 5)
        first = "/".join(start)
        if link := (start_link(call, None) if first == "/proc/self/cwd" else own_link(call, first)):
            return f"{os.readlink(link).rstrip('/')}/{rest}"
    return path


def accesses(call: Notification, name: str) -> list[tuple[str, str]]:
    """What an observed call is about to do, as pairs of a verb and a path or the call's own name."""
    if name in FORKS:
        return [] if name == "clone" and call.arguments[0] & _CLONE_THREAD else [("fork", "")]
    if name not in WATCHED:
        return [("syscall", name)]
    found = []
    for folder_index, path_index, verb in WATCHED[name]:
        if isinstance(verb, int):
            flags = call.arguments[verb]
            verb = (
                "create" if flags & os.O_CREAT else "write" if flags & (os.O_ACCMODE | os.O_TRUNC) else "read"
            )
        found.append((verb, full_path(call, folder_index, path_index)))
    return found
