"""The kernel's list of the sockets in the current network namespace."""

from __future__ import annotations

import errno
import os
import struct
from _socket import AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, IPPROTO_TCP, IPPROTO_UDP, SOCK_RAW

from .sockets import Socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_LISTENING_IN_PROC = "0A"
_MAPPED_IN_PROC = "0000000000000000FFFF0000"  # the start of an IPv4 address in IPv6 form
USUAL_BUFFER = 208 << 10  # of a local socket

_SOCK_DIAG = 4
_HEADER = struct.Struct("IHHII")
_DONE, _BY_FAMILY = 3, 20
_REQUEST_ALL = 0x301
_LISTEN = 10
_ANY_STATE = 0xFFFF_FFFF
_TIME_WAIT = 6
# What a request may ask to be shown, and the attribute that then holds it.
_SHOW_FILE, _FILE = 0x2, 1
_SHOW_QUEUES, _QUEUES = 0x10, 4
_SHOW_MEMORY, _MEMORY = 0x20, 5
_SHOW_IP_MEMORY, _IP_MEMORY = 0x40, 7
_UNIX_SIZE, _IP_SIZE = 16, 72


def has_listener(file: os.stat_result) -> bool:
    """Whether the socket that listens on this file is among them."""
    device = os.major(file.st_dev) << 20 | os.minor(file.st_dev)
    wanted = struct.pack("II", file.st_ino & 0xFFFF_FFFF, device)
    try:
        return any(attributes.get(_FILE) == wanted for _, attributes in _unix(1 << _LISTEN, _SHOW_FILE))
    except OSError:
        return False  # the kernel lacks unix_diag


def queues() -> Iterator[tuple[int, int, int]]:
    """For each socket: its inode, and the bytes that it holds of what it sent and of what it has not read."""
    for fixed, attributes in _unix(_ANY_STATE, _SHOW_QUEUES | _SHOW_MEMORY):
        state, inode = struct.unpack_from("2xBxI", fixed)
        (sent,) = struct.unpack_from("8xI", attributes[_MEMORY])
        (waiting,) = struct.unpack_from("I", attributes[_QUEUES])
        # The list leaves out a connection that is yet to be accepted, though its client may have filled it.
        yield inode, sent, waiting * USUAL_BUFFER if state == _LISTEN else waiting
    for family in (AF_INET, AF_INET6):
        for protocol in (IPPROTO_TCP, IPPROTO_UDP):
            request = struct.pack("BBBxI48x", family, protocol, _SHOW_IP_MEMORY, _ANY_STATE ^ 1 << _TIME_WAIT)
            try:
                for fixed, attributes in _list(request, _IP_SIZE):
                    unread, _, _, _, _, queued = struct.unpack_from(
                        "6I", attributes.get(_IP_MEMORY, bytes(24))
                    )
                    # Unlike a local socket's, these bytes are at one end only.
                    yield struct.unpack_from("I", fixed, 68)[0], queued + unread, queued + unread
            except FileNotFoundError:
                continue  # the kernel lacks that protocol, or its list


def _unix(states: int, show: int) -> Iterator[tuple[bytes, dict[int, bytes]]]:
    return _list(struct.pack("BBxxIII8x", AF_UNIX, 0, states, 0, show), _UNIX_SIZE)


def _list(request: bytes, fixed_size: int) -> Iterator[tuple[bytes, dict[int, bytes]]]:
    """Each socket's fixed fields, and its attributes by their number."""
    with Socket(AF_NETLINK, SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _REQUEST_ALL, 0, 0) + request)
        while True:
            replies, at = kernel.recv(1 << 16), 0
            while at < len(replies):
                size, kind, *_ = _HEADER.unpack_from(replies, at)
                body, at = replies[at + _HEADER.size : at + size], at + size
                if kind == _BY_FAMILY:
                    yield body[:fixed_size], _attributes(body[fixed_size:])
                elif (number := -struct.unpack_from("i", body)[0]) or kind != _DONE:
                    raise OSError(number or errno.EPROTO, "the sockets cannot be listed")
                else:
                    return


def _attributes(data: bytes) -> dict[int, bytes]:
    found, at = {}, 0
    while at < len(data):
        size, number = struct.unpack_from("HH", data, at)
        found[number] = data[at + 4 : at + size]
        at += -(-size // 4) * 4
    return found


def tcp_listeners(pid: int | str = "self") -> list[tuple[str, int]]:
    """The addresses and ports that are listened on in a process's network. One of IPv6 is left in hex."""
    found = []
    for table in ("tcp", "tcp6"):
        try:
            with open(f"/proc/{pid}/net/{table}") as rows:
                next(rows)
                for row in rows:
                    _, local, _, state, *_ = row.split()
                    if state != _LISTENING_IN_PROC:
                        break  # they come first
                    address, _, port = local.partition(":")
                    if table == "tcp" or address.startswith(_MAPPED_IN_PROC):
                        address = ".".join(map(str, struct.pack("I", int(address[-8:], 16))))
                    found.append((address, int(port, 16)))
        except (FileNotFoundError, ProcessLookupError):
            continue  # there is no IPv6, or it has gone
    return found
