"""The interfaces of the current network namespace."""

from __future__ import annotations

import _socket
import fcntl
import struct

from .sockets import Socket

_SET_FLAGS = 0x8914
_UP = 0x1


def raise_loopback() -> None:
    with Socket(_socket.AF_INET, _socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
