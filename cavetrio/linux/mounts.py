"""Mounts. Binds go by descriptor, so that a path swapped for a symlink cannot redirect them."""

from __future__ import annotations

import os
import struct

from .libc import syscall
from .processes import Descriptor

READ_ONLY = 0x1
NO_SETUID = 0x2
NO_DEVICES = 0x4
NO_EXEC = 0x8
NO_ACCESS_TIMES = 0x400  # for `mount_new` alone; the four above have the same value in both interfaces

_PRIVATE = 0x4_0000
_MS_RECURSIVE = 0x4000
_AT_EMPTY_PATH = 0x1000
_AT_RECURSIVE = 0x8000
_OPEN_TREE_CLONE = 0x1
_BOTH_PATHS_EMPTY = 0x44
_DETACH = 0x2


def mount_new(filesystem: str, target: str, flags: int, options: str = "") -> None:
    kind = filesystem.encode()
    syscall("mount", kind, os.fsencode(target), kind, flags, options.encode())


def mount_point(line: bytes) -> str:
    """The path in a line of /proc/self/mountinfo, where spaces and the like are written in octal."""
    first, *escaped = line.split(b" ")[4].split(b"\\")
    return os.fsdecode(first + b"".join(bytes([int(part[:3], 8)]) + part[3:] for part in escaped))


def stop_propagation() -> None:
    """Keep this namespace's mounts from the host, and the host's later (writable) mounts from it."""
    syscall("mount", None, b"/", None, _PRIVATE | _MS_RECURSIVE, None)


def restrict(mount: int, flags: int, *, recursive: bool = True) -> None:
    attributes = struct.pack("4Q", flags, 0, 0, 0)
    reach = _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    syscall("mount_setattr", mount, b"", reach, attributes, len(attributes))


def clone(source: int) -> int:
    """A detached copy of the tree at `source`, with the mounts beneath it."""
    return syscall("open_tree", source, b"", _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_EMPTY_PATH | _AT_RECURSIVE)


def attach(tree: int, target: int) -> None:
    syscall("move_mount", tree, b"", target, b"", _BOTH_PATHS_EMPTY)


def bind(source: int, target: int, flags: int = 0) -> None:
    """Show `source` at `target`. Closes both descriptors."""
    with Descriptor(source), Descriptor(target), Descriptor(clone(source)) as tree:
        if flags:
            restrict(tree, flags)
        attach(tree, target)


def detach(target: str) -> None:
    syscall("umount2", os.fsencode(target), _DETACH)


def pivot(new_root: str, old_root: str | None = None) -> None:
    """Make `new_root` the root. The old one moves to `old_root` inside it, or else is dropped."""
    os.chdir(new_root)
    syscall("pivot_root", b".", os.fsencode(old_root or "."))
    if old_root is None:
        detach(".")
    os.chdir("/")
