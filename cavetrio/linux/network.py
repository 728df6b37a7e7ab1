"""Network interfaces and sockets of the current network namespace."""

from __future__ import annotations

import fcntl
import os
import socket
import struct

_SET_FLAGS = 0x8914
_UP = 0x1

_SOCK_DIAG = 4
_BY_FAMILY = 20
_REQUEST_ALL = 0x301
_LISTENING = 1 << 10
_SHOW_FILE = 0x2
_FILE_ATTRIBUTE = 1
_ATTRIBUTES_AT = 32


def raise_loopback() -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def has_listener(file: os.stat_result) -> bool:
    """Whether the socket that listens on this file belongs to the current network namespace."""
    wanted = (file.st_ino & 0xFFFF_FFFF, os.major(file.st_dev) << 20 | os.minor(file.st_dev))
    request = struct.pack("BBxxIII8x", socket.AF_UNIX, 0, _LISTENING, 0, _SHOW_FILE)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.send(struct.pack("IHHII", 16 + len(request), _BY_FAMILY, _REQUEST_ALL, 0, 0) + request)
        while True:
            replies = kernel.recv(1 << 16)
            while replies:
                size, kind = struct.unpack_from("IH", replies)
                if kind != _BY_FAMILY:
                    return False  # the list has ended, or the kernel lacks unix_diag
                # The file is the first attribute, where there is one.
                if size >= _ATTRIBUTES_AT + 12:
                    attribute, *identity = struct.unpack_from("2xHII", replies, _ATTRIBUTES_AT)
                    if attribute == _FILE_ATTRIBUTE and tuple(identity) == wanted:
                        return True
                replies = replies[size:]
