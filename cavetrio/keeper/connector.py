"""Makes a worker's connections on its behalf, from a copy of the address that it can no longer change.

A network namespace does not stop a connection to a host's socket file in a granted folder, and before
ABI 9 neither does Landlock. Doing the call here also lets clients that know no proxy reach the supervisor.
"""

from __future__ import annotations

import _socket
import errno
import os
import select
import struct

from ..linux import processes
from ..linux.libc import syscall
from ..linux.remote_memory import read_exactly
from ..linux.sockets import Socket
from ..wire import packets
from .cell_broker import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..linux.seccomp import Notification
    from ..wire.blueprint import CellPlan
    from .cell_broker import CellBroker

_LONGEST_ADDRESS = 128
_MAPPED_IPV4 = bytes(10) + b"\xff\xff"
MAPPED = "::ffff:"  # before an IPv4 address, as an IPv6 socket spells it
_STAND_INS = ("198.18.", "198.19.")
_PATIENCE = 10.0


class Address:
    """The socket address of a `connect` or a `bind`, or the one at `span` in the caller's memory."""

    def __init__(self, call: Notification, span: tuple[int, int] | None = None) -> None:
        pointer, size = span or call.arguments[1:3]
        size &= 0xFFFF_FFFF
        if not 2 <= size <= _LONGEST_ADDRESS:
            raise OSError(errno.EINVAL, "bad address size")
        self.raw = raw = read_exactly(call.thread, pointer, size)
        self.family = struct.unpack_from("H", raw.ljust(2))[0]
        self.path = os.fsdecode(raw[2:].split(b"\0")[0]) if self.family == _socket.AF_UNIX else ""
        self.port = int.from_bytes(raw[2:4])
        packed = b""
        if self.family == _socket.AF_INET and len(raw) >= 16:
            packed = raw[4:8]
        elif self.family == _socket.AF_INET6 and len(raw) >= 24:
            packed = raw[8:24].removeprefix(_MAPPED_IPV4)
        self.host = (
            packed and _socket.inet_ntop(_socket.AF_INET if len(packed) == 4 else _socket.AF_INET6, packed)
        ) or ""

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        return self.host.startswith("127.") or self.host in ("::1", "::", "0.0.0.0")

    def is_listed(self, plan: CellPlan) -> bool:
        """Whether the supervisor serves it."""
        is_stand_in = self.host.startswith(_STAND_INS) and self.port in plan["stand_in_ports"]
        return is_stand_in or (self.host, self.port) in plan["addresses"]


def connect(descriptor: int, address: bytes) -> None:
    syscall("connect", descriptor, address, len(address))


def connect_to_file(descriptor: int, file: int) -> None:
    """Connect to the socket file that `file` holds, whatever its path leads to by now."""
    connect(descriptor, struct.pack("H", _socket.AF_UNIX) + b"/proc/self/fd/%d" % file)


def pack(host: str, port: int) -> bytes:
    family = _socket.AF_INET6 if ":" in host else _socket.AF_INET
    start, packed = struct.pack("H", family) + port.to_bytes(2), _socket.inet_pton(family, host)
    return start + (bytes(4) + packed + bytes(4) if ":" in host else packed + bytes(8))


def _connect_now(descriptor: int, address: bytes) -> None:
    """Connect and wait for the outcome, even on a socket that does not block."""
    try:
        connect(descriptor, address)
    except BlockingIOError:
        processes.poll_one(descriptor, select.POLLOUT, _PATIENCE * 1000)
        connect(descriptor, address)  # collects the outcome


def _pair_with(client: _socket.socket, ipv6_host: str) -> Socket:
    """Connect a TCP socket over this thread's loopback, and return the other end. Nobody else can have it."""
    host = ipv6_host if client.family == _socket.AF_INET6 else "127.0.0.1"
    with Socket(client.family) as listener:
        if host.startswith(MAPPED):
            listener.setsockopt(_socket.IPPROTO_IPV6, _socket.IPV6_V6ONLY, 0)
        listener.bind((host, 0))
        listener.listen()
        listener.settimeout(_PATIENCE)
        _connect_now(client.fileno(), pack(host, listener.getsockname()[1]))
        while True:
            server, peer = listener.accept_one()
            if peer == client.getsockname():
                return server
            server.close()


def connect_to_supervisor(
    call: Notification, broker: CellBroker, client: _socket.socket, address: Address, ipv6_host: str = "::1"
) -> None:
    if broker.proxy_link is None:
        raise Refused(str(address))  # the template is no call, so it has no rights
    with _pair_with(client, ipv6_host) as server:
        client.send(f"{address.host} {address.port}\n".encode(), _socket.MSG_DONTWAIT)
        # Never queued for later, when the cell may be serving another call.
        call.check_waiting()
        packets.send_bytes(broker.proxy_link, b"+", [server.fileno()], _socket.MSG_DONTWAIT)
