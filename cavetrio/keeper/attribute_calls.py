"""Finds the file whose mode, owner, times or size a waiting system call would set."""

from __future__ import annotations

import errno
import os
import stat

from ..linux.processes import Descriptor
from . import arguments
from .arguments import EMPTY_PATH, NO_FOLLOW

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..linux.seccomp import Notification

# What is set, and the arguments with the descriptor, the path, the first new value and the flags.
ATTRIBUTE_CALLS: dict[str, tuple[str, int | None, int | None, int, int | None]] = {
    "chmod": ("mode", None, 0, 1, None),
    "fchmod": ("mode", 0, None, 1, None),
    "fchmodat": ("mode", 0, 1, 2, None),
    "fchmodat2": ("mode", 0, 1, 2, 3),
    "chown": ("owner", None, 0, 1, None),
    "lchown": ("owner", None, 0, 1, None),
    "fchown": ("owner", 0, None, 1, None),
    "fchownat": ("owner", 0, 1, 2, 4),
    "utimensat": ("times", 0, 1, 2, 3),
    "truncate": ("size", None, 0, 1, None),
}


def find_file(call: Notification, name: str, locate: Callable[[str, bool], Descriptor]) -> Descriptor:
    """Open the file that the call would change.

    `locate` is given an absolute path, and whether to follow a symlink at its end.
    """
    _, descriptor_index, path_index, _, flags_index = ATTRIBUTE_CALLS[name]
    flags = NO_FOLLOW if name == "lchown" else arguments.integer(call, flags_index) if flags_index else 0
    if flags & ~(NO_FOLLOW | EMPTY_PATH):
        raise OSError(errno.EINVAL, "unknown flags")
    if path_index is None or (name == "utimensat" and not call.arguments[path_index]):
        try:
            return Descriptor(f"/proc/{call.thread}/fd/{arguments.integer(call, 0)}")
        except FileNotFoundError:
            raise OSError(errno.EBADF, "no such descriptor") from None
    written = arguments.read_text(call, path_index)
    if flags & EMPTY_PATH and not written:
        return Descriptor(arguments.start_link(call, descriptor_index))
    path = arguments.past_own_link(call, arguments.absolute(call, descriptor_index, written))
    follows = not flags & NO_FOLLOW or path.endswith("/")
    if follows and (link := arguments.own_link(call, path)):
        return Descriptor(link)
    return locate(path, follows)


def set_mode(file: int, mode: int) -> None:
    """Set a file's mode.

    Only a folder gets the set-group-ID bit: a program would lend its group to whoever runs it.
    """
    is_folder = stat.S_ISDIR(os.fstat(file).st_mode)
    os.chmod(f"/proc/self/fd/{file}", mode & (0o3777 if is_folder else 0o1777))
