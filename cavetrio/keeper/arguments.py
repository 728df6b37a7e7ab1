"""Reads the paths that a waiting system call names."""

from __future__ import annotations

import errno
import os

from ..linux import processes
from ..wire.watched import FORKS, WATCHED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..linux.seccomp import Notification

_LONGEST_PATH = 4096
_CLONE_THREAD = 0x10000


def read_text(call: Notification, index: int) -> str:
    if not call.arguments[index]:
        return ""
    return os.fsdecode(
        processes.read_memory(call.thread, call.arguments[index], _LONGEST_PATH).split(b"\0")[0]
    )


def start_link(call: Notification, folder_index: int | None) -> str:
    """The link in /proc to where a relative path starts."""
    descriptor = 1 << 31 if folder_index is None else call.arguments[folder_index] & 0xFFFF_FFFF
    return f"/proc/{call.thread}/" + (f"fd/{descriptor}" if descriptor < 1 << 31 else "cwd")


def full_path(call: Notification, folder_index: int | None, path_index: int) -> str:
    """Absolute, and not resolved."""
    if not (path := read_text(call, path_index)):
        raise FileNotFoundError(errno.ENOENT, "an empty path")
    return path if path.startswith("/") else f"{os.readlink(start_link(call, folder_index))}/{path}"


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
