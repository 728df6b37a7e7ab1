"""The interfaces of the current network namespace."""

from __future__ import annotations

import _socket
import fcntl
import struct

from .sockets import Socket

_SET_FLAGS, _SET_ADDRESS = 0x8914, 0x8916
_UP = 0x1
# With 127.0.0.1 alone, `getaddrinfo` would take the machine to have no IPv4, and look up no such address.
SECOND_ADDRESS = "127.0.0.2"


def raise_loopback() -> None:
    with Socket(_socket.AF_INET, _socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        second = struct.pack("16sH2x4s16x", b"lo:0", _socket.AF_INET, _socket.inet_aton(SECOND_ADDRESS))
        fcntl.ioctl(handle, _SET_ADDRESS, second)
