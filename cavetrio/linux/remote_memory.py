"""Reading and writing another thread's memory."""

from __future__ import annotations

import _thread
import ctypes
import errno
import os

from .processes import Descriptor

_ADDRESS = (1 << 56) - 1  # aarch64 keeps tags in the top byte
_USUAL_STRING = 256
_LONGEST_STRING = 4096
# With no argument types declared, ctypes converts least. A pointer fills a register as a `long` does.
_read_vector = ctypes.CDLL(None).process_vm_readv
_ONE, _NO_FLAGS = ctypes.byref(ctypes.c_char.from_address(1)), None


class _Buffer(_thread._local):
    """One thread's room for a short string, and the two `struct iovec` of a read into it."""

    def __init__(self) -> None:
        text = ctypes.create_string_buffer(_USUAL_STRING)
        ours = (ctypes.c_uint64 * 2)(ctypes.addressof(text), _USUAL_STRING)
        theirs = (ctypes.c_uint64 * 2)(0, _USUAL_STRING)
        self.parts = text, ctypes.byref(ours), theirs, ctypes.byref(theirs)


_buffer = _Buffer()


def _read_into_buffer(thread: int, address: int) -> int:
    """The number of bytes read, or -1. This takes one system call, where /proc takes three."""
    _, ours, theirs, their_vector = _buffer.parts
    theirs[0] = address
    size: int = _read_vector(thread, ours, _ONE, their_vector, _ONE, _NO_FLAGS)
    return size


def open_memory(thread: int, flags: int) -> Descriptor:
    """Open its address space, which stays the same if it starts a program or its id is reused."""
    return Descriptor(os.open(f"/proc/{thread}/mem", flags))


def read_memory(thread: int, address: int, size: int) -> bytes:
    """Up to `size` bytes: fewer where the mapping ends."""
    if size <= _USUAL_STRING and _read_into_buffer(thread, address) >= size:
        return _buffer.parts[0].raw[:size]
    with open_memory(thread, os.O_RDONLY) as memory:
        try:
            return os.pread(memory, size, address & _ADDRESS)
        except OSError:
            return b""


def read_exactly(thread: int, address: int, size: int) -> bytes:
    if len(data := read_memory(thread, address, size)) < size:
        raise OSError(errno.EFAULT, "its mapping ends")
    return data


def write_memory(memory: int, address: int, data: bytes) -> None:
    """`memory` is from `open_memory`."""
    try:
        written = os.pwrite(memory, data, address & _ADDRESS)
    except OSError:
        written = 0
    if written < len(data):
        raise OSError(errno.EFAULT, "its mapping ends")


def read_string(thread: int, address: int) -> bytes:
    """A C string that is no longer than a path may be."""
    size = _read_into_buffer(thread, address)
    if len(found := _buffer.parts[0].value) < size:
        return found
    memory = read_memory(thread, address, _LONGEST_STRING)
    if (end := memory.find(0)) < 0:
        raise OSError(errno.ENAMETOOLONG if len(memory) == _LONGEST_STRING else errno.EFAULT, "no end to it")
    return memory[:end]
