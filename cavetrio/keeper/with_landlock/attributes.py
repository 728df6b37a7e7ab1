"""Sets modes, owners, times and sizes for a worker. Landlock does not cover these, so none is left to it."""

from __future__ import annotations

import errno
import os

from ...linux.libc import syscall
from ...linux.remote_memory import read_exactly
from .. import arguments
from ..attribute_calls import ATTRIBUTE_CALLS, find_file, set_mode
from .places import Places, exactly, path_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...linux.seccomp import Notification

_TWO_TIMES = 32


def change_attribute(places: Places, call: Notification, name: str) -> None:
    attribute, _, _, value_index, _ = ATTRIBUTE_CALLS[name]
    with find_file(call, name, lambda path, follow: exactly(places.resolve(path, follow=follow))) as file:
        real = path_of(file)
        if not real.startswith(("/", "pipe:", "socket:")):
            raise OSError(errno.EPERM, "the kernel's own, and shared")
        if real.startswith("/") and places.check_file(file, writing=True, real=real) != "write":
            raise OSError(errno.EROFS, "a device")
        call.check_waiting()
        target, value = f"/proc/self/fd/{file}", call.arguments[value_index]
        if attribute == "mode":
            set_mode(file, value)
        elif attribute == "owner":
            ids = (arguments.integer(call, index) for index in (value_index, value_index + 1))
            os.chown(target, *(each if each == -1 else each % (1 << 32) for each in ids))
        elif attribute == "times":
            times = read_exactly(call.thread, value, _TWO_TIMES) if value else None
            syscall("utimensat", arguments.HERE, target.encode(), times, 0)
        elif value >> 63:
            raise OSError(errno.EINVAL, "negative")
        else:
            os.truncate(target, value)
    call.answer()
