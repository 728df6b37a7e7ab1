"""Describes a network that has only a loopback, in each of the two ways that programs ask."""

from __future__ import annotations

import errno
import fcntl
import socket
import struct

from ...linux.network import SECOND_ADDRESS
from ...linux.remote_memory import read_exactly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...linux.seccomp import Notification

REQUESTS = range(0x8910, 0x894B)  # of `ioctl`
_NAME_OF, _LIST = 0x8910, 0x8912
# The flags, address, broadcast address, mask, MTU, hardware address, index and queue length.
_QUESTIONS = (0x8913, 0x8915, 0x8919, 0x891B, 0x8921, 0x8927, 0x8933, 0x8942)
_ENTRY = struct.Struct("16sH2x4s16x")  # `struct ifreq`, with an address
_LOOPBACK, _INDEX = socket.inet_aton("127.0.0.1"), 1

_HEADER = struct.Struct("IHHII")
_ERROR, _DONE, _NEW_LINK, _GET_LINK, _NEW_ADDRESS, _GET_ADDRESS = 2, 3, 16, 18, 20, 22
_IS_PART, _WANTS_ALL = 0x2, 0x300


def _attributes(values: dict[int, bytes]) -> bytes:
    return b"".join(
        struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)
        for kind, value in values.items()
    )


# Of the loopback type, and up, with no hardware address, its name and its MTU.
_LINK = struct.pack("BxHiII", 0, 772, _INDEX, 0x1_0049, 0) + _attributes(
    {1: bytes(6), 2: bytes(6), 3: b"lo\0", 4: struct.pack("I", 1 << 16)}
)
# Permanent, and for this host alone.
_ADDRESSES = [
    struct.pack("4BI", family, bits, 0x80, 254, _INDEX) + _attributes({1: address, 2: address, 3: b"lo\0"})
    for family, bits, address in (
        (socket.AF_INET, 8, _LOOPBACK),
        (socket.AF_INET, 8, socket.inet_aton(SECOND_ADDRESS)),
        (socket.AF_INET6, 128, (1).to_bytes(16)),
    )
]


def answer_netlink(request: bytes, port: int) -> bytes:
    """The reply to a routing request, from the socket that is numbered `port`."""
    _, kind, flags, sequence, _ = _HEADER.unpack_from(request.ljust(_HEADER.size, b"\0"))
    family = request[_HEADER.size : _HEADER.size + 1]
    parts = []
    if kind == _GET_LINK:
        parts = [(_NEW_LINK, _LINK)]
    elif kind == _GET_ADDRESS:
        parts = [(_NEW_ADDRESS, body) for body in _ADDRESSES if family in (b"\0", body[:1])]
    if wants_all := flags & _WANTS_ALL:
        parts.append((_DONE, bytes(4)))
    elif kind != _GET_LINK:
        parts = [(_ERROR, struct.pack("i", -errno.EOPNOTSUPP) + request[: _HEADER.size])]
    return b"".join(
        _HEADER.pack(_HEADER.size + len(body), part, _IS_PART if wants_all else 0, sequence, port) + body
        for part, body in parts
    )


def answer_ioctl(call: Notification) -> None:
    request, address = call.arguments[1] & 0xFFFF_FFFF, call.arguments[2]
    if request == _LIST:
        room, entries = struct.unpack("iP", read_exactly(call.thread, address, 16))
        if entries and room >= _ENTRY.size:
            call.write(entries, _ENTRY.pack(b"lo", socket.AF_INET, _LOOPBACK))
        call.write(address, struct.pack("i", _ENTRY.size if not entries or room >= _ENTRY.size else 0))
        return call.answer()
    entry = read_exactly(call.thread, address, _ENTRY.size)
    if request == _NAME_OF and struct.unpack_from("16xi", entry)[0] == _INDEX:
        call.write(address, b"lo\0")
    elif request in _QUESTIONS and entry.startswith(b"lo\0"):
        with socket.socket() as any_socket:
            call.write(address, fcntl.ioctl(any_socket, request, entry))
    else:
        return call.answer(errno.ENODEV)
    return call.answer()
