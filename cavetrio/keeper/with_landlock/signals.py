"""Keeps a child's end from failing a shell's tests of files.

A signal fails a call that waits for the keeper, unless its handler has SA_RESTART. The small shells handle
SIGCHLD without it, and would take a failed `stat` to mean that there is no such file. They wait for children
with `sigsuspend`, which the flag does not affect. Other programs may count on the interruption, and keep it.
"""

from __future__ import annotations

import os
import struct

from ...linux.remote_memory import read_exactly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...linux.seccomp import Notification

_SMALL_SHELLS = ("dash", "ash", "sh", "busybox")
_START_OF_ACTION = struct.Struct("QQ")  # the handler and the flags
_RESTART = 0x1000_0000
_IGNORE = 1  # which, like the default of 0, is no handler


def set_child_handler(call: Notification, _: str) -> None:
    """Answer an `rt_sigaction` for SIGCHLD."""
    if os.path.basename(os.readlink(f"/proc/{call.thread}/exe")) in _SMALL_SHELLS:
        action = call.arguments[1]
        handler, flags = _START_OF_ACTION.unpack(read_exactly(call.thread, action, _START_OF_ACTION.size))
        if handler > _IGNORE:
            call.write(action, _START_OF_ACTION.pack(handler, flags | _RESTART))
    call.proceed()
