"""Refuses to start a hidden program, which a worker's Landlock rules may cover.

The keeper cannot run `execve` for the caller, and the kernel looks the path up again. So this check, unlike
that of an `open`, can be raced by a process that changes the path, or what it leads to, in between.
"""

from __future__ import annotations

import errno
import os
import stat
import struct

from ...linux import processes
from ...linux.pathnames import trace
from ...linux.processes import Descriptor
from .. import arguments
from .places import Places, path_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...linux.seccomp import Notification
    from ..guard_link import GuardLink

_LONGEST_CHAIN = 8  # of interpreters; the kernel follows fewer
_SCRIPT_HEAD = 256
_LONGEST_PATH = 4096
_LARGEST_TABLE = 1 << 16
_MOST_DETOURS = 40
_PT_INTERP = 3
_OWN_FOLDERS = ("/proc/self", "/proc/thread-self")
# By the size of an entry: where an ELF header has its table of segments, and an entry its kind and extent.
_ELF_LAYOUTS = {56: ("=32xQ14xHH", "=I4xQ16xQ16x"), 32: ("=28xI10xHH", "=II8xI12x")}


def check_program(places: Places, guard: GuardLink | None, call: Notification, name: str) -> None:
    """Raise unless the program, and each interpreter that the kernel would load for it, is shown."""
    if not places.path_rules.helps_to_read:
        return
    folder_index, path_index = (0, 1) if name == "execveat" else (None, 0)
    if name == "execveat" and not arguments.read_text(call, path_index):
        paths = [arguments.start_link(call, folder_index)]
    else:
        paths = [_as_the_caller_means(call, arguments.read_text(call, path_index), folder_index)]
    for path in paths:
        with Descriptor(path) as file:
            if not stat.S_ISREG(os.fstat(file).st_mode):
                raise OSError(errno.EACCES, "not a program")
            real = path_of(file)
            if not real.startswith("/memfd:") or os.fstat(file).st_nlink:
                if guard:
                    guard.note_if_hidden(real)
                places.check_file(file, writing=False)
            paths += [_as_the_caller_means(call, each, None) for each in _interpreters(file)]
        if len(paths) > _LONGEST_CHAIN:
            raise OSError(errno.ELOOP, "too many interpreters")


def _as_the_caller_means(call: Notification, path: str, folder_index: int | None) -> str:
    """A path that leads us where this one leads the caller, to whom /proc/self is another folder."""
    if not path:
        raise FileNotFoundError(errno.ENOENT, "an empty path")
    path = os.path.join(arguments.start_link(call, folder_index), path)
    for _ in range(_MOST_DETOURS):
        detour = next(((step, list(left)) for step, left in trace(path) if step in _OWN_FOLDERS), None)
        if detour is None:
            return path
        own = f"/proc/{processes.status_field(call.thread, b'Tgid')}"
        own += f"/task/{call.thread}" if detour[0] == "/proc/thread-self" else ""
        path = os.path.join(own, *reversed(detour[1]))
    raise OSError(errno.ELOOP, "too many links")


def _interpreters(file: int) -> list[str]:
    """What a script's first line or an ELF file's header names. An unreadable program is refused."""
    with Descriptor(os.open(f"/proc/self/fd/{file}", os.O_RDONLY | os.O_NONBLOCK)) as opened:
        head = os.pread(opened, _SCRIPT_HEAD, 0).ljust(_SCRIPT_HEAD, b"\0")
        names = []
        if head.startswith(b"#!"):
            names.append(head[2:].split(b"\n")[0].replace(b"\t", b" ").lstrip(b" ").split(b" ")[0])
        elif head.startswith(b"\x7fELF"):
            # The kernel goes by the size of an entry, whichever class the header claims.
            for size, (header, entry) in _ELF_LAYOUTS.items():
                start, entry_size, count = struct.unpack_from(header, head)
                if entry_size == size and size * count <= _LARGEST_TABLE:
                    table = os.pread(opened, size * count, start).ljust(size * count, b"\0")
                    named = [each[1:] for each in struct.iter_unpack(entry, table) if each[0] == _PT_INTERP]
                    names += [os.pread(opened, min(length, _LONGEST_PATH), at) for at, length in named[:1]]
    return [os.fsdecode(text) for each in names if (text := each.split(b"\0")[0])]
