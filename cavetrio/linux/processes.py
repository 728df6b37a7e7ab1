"""Looking at other processes, and tidying this one."""

from __future__ import annotations

import os

from .libc import syscall

_LAST_DESCRIPTOR = 0xFFFF_FFFF
_SAME_MEMORY = 1


def read_proc(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 16384)
    finally:
        os.close(descriptor)


def proc_field(text: bytes, name: bytes) -> int:
    """The number on the `name:` line of a /proc file, or 0 if there is none. Not for the first line."""
    start = text.find(b"\n" + name + b":")
    return int(text[start + len(name) + 2 : start + 80].split(None, 1)[0]) if start >= 0 else 0


def read_memory(thread: int, address: int, size: int) -> bytes:
    """Up to `size` bytes of a thread's memory: fewer where its mapping ends."""
    memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, size, address & (1 << 56) - 1)  # aarch64 keeps tags in the top byte
    finally:
        os.close(memory)


def borrow_descriptor(process: int, descriptor: int) -> int:
    handle = os.pidfd_open(process)
    try:
        return syscall("pidfd_getfd", handle, descriptor & _LAST_DESCRIPTOR, 0)
    finally:
        os.close(handle)


def share_memory(first: int, second: int) -> bool:
    """True between a `vfork` and its `exec`."""
    try:
        return syscall("kcmp", first, second, _SAME_MEMORY, 0, 0) == 0
    except OSError:
        return False


def close_all_but(*kept: int) -> None:
    """Close every descriptor above 2 that is not in `kept`."""
    first = 3
    for descriptor in (*sorted(kept), _LAST_DESCRIPTOR):
        if descriptor > first:
            syscall("close_range", first, descriptor - 1, 0)
        first = max(first, descriptor + 1)
