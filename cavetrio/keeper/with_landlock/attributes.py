"""Sets modes, owners, times and sizes for a worker. Landlock does not cover these, so none is left to it."""

from __future__ import annotations

import errno
import os
import stat

from ...linux import processes
from ...linux.libc import syscall
from ...linux.processes import Descriptor
from .. import arguments
from .places import Places, descriptor_link, exactly, path_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...linux.seccomp import Notification

_HERE = -100
_NO_FOLLOW = 0x100
_EMPTY_PATH = 0x1000
_TWO_TIMES = 32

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


def change_attribute(places: Places, call: Notification, name: str, largest_file: int) -> None:
    attribute, descriptor_index, path_index, value_index, flags_index = ATTRIBUTE_CALLS[name]
    flags = _NO_FOLLOW if name == "lchown" else 0 if flags_index is None else call.arguments[flags_index]
    with _find(places, call, descriptor_index, path_index, flags) as file:
        real = path_of(file)
        if real.startswith("/") and places.check(real.removesuffix(" (deleted)"), writing=True) != "write":
            raise OSError(errno.EROFS, "a device")
        if real.startswith("/"):
            places.check(real, writing=True)  # in case that is its true name
        elif not real.startswith(("pipe:", "socket:")):
            raise OSError(errno.EPERM, "the kernel's own, and shared")
        call.check_waiting()
        target, value = f"/proc/self/fd/{file}", call.arguments[value_index]
        if attribute == "mode":
            is_folder = stat.S_ISDIR(os.fstat(file).st_mode)
            os.chmod(target, value & (0o3777 if is_folder else 0o1777))
        elif attribute == "owner":
            ids = (each & 0xFFFF_FFFF for each in call.arguments[value_index : value_index + 2])
            os.chown(target, *(-1 if each == 0xFFFF_FFFF else each for each in ids))
        elif attribute == "times":
            times = (
                processes.read_memory(call.thread, value, _TWO_TIMES).ljust(_TWO_TIMES, b"\xff")
                if value
                else None
            )
            syscall("utimensat", _HERE, target.encode(), times, 0)
        elif value > largest_file:
            raise OSError(errno.EFBIG, "larger than the disk limit")
        else:
            os.truncate(target, value)
    call.answer()


def _find(
    places: Places, call: Notification, descriptor_index: int | None, path_index: int | None, flags: int
) -> Descriptor:
    if path_index is None or not call.arguments[path_index]:
        return Descriptor(arguments.start_link(call, descriptor_index))
    if flags & _EMPTY_PATH and not arguments.read_text(call, path_index):
        return Descriptor(arguments.start_link(call, descriptor_index))
    path = arguments.full_path(call, descriptor_index, path_index)
    if not flags & _NO_FOLLOW and (link := descriptor_link(call, path)):
        return Descriptor(link)
    return exactly(places.resolve(path, follow=not flags & _NO_FOLLOW))
