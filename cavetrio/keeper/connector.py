"""Makes a worker's connections on its behalf, from a copy of the address that it can no longer change.

A network namespace does not stop a connection to a host's socket file in a granted folder, and before
ABI 9 neither does Landlock. Doing the call here also lets clients that know no proxy reach the gate.
"""

from __future__ import annotations

import errno
import os
import select
import socket
import struct

from ..linux import namespaces, network, processes
from ..linux.libc import syscall
from ..linux.paths import locate_within
from ..wire import layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..linux.seccomp import Notification
    from ..wire.blueprint import Blueprint

_LONGEST_ADDRESS = 128
_MAPPED_IPV4 = bytes(10) + b"\xff\xff"
_STAND_INS = ("198.18.", "198.19.")
_GATE_PATIENCE_MS = 10_000


class Refused(Exception):
    def __init__(self, target: str) -> None:
        self.target = target


def connect_for(call: Notification, blueprint: Blueprint) -> None:
    """May block, so it has a thread of its own. Raises the OSError that the worker should get."""
    descriptor, pointer, size = call.arguments[:3]
    size &= 0xFFFF_FFFF
    if not 2 <= size <= _LONGEST_ADDRESS:
        raise OSError(errno.EINVAL, "bad address size")
    process = processes.proc_field(processes.read_proc(f"/proc/{call.thread}/status"), b"Tgid")
    address = processes.read_memory(call.thread, pointer, size)
    borrowed = processes.borrow_descriptor(process, descriptor)
    try:
        call.check_waiting()
        (family,) = struct.unpack_from("H", address)
        if family == socket.AF_UNIX and address[2:3] not in (b"", b"\0"):
            _connect_to_file(borrowed, call.thread, address[2:].split(b"\0")[0])
        elif (destination := _outside_destination(borrowed, family, address, blueprint)) is not None:
            _connect_to_gate(borrowed, family, *destination)
        else:
            _connect(borrowed, address)  # the socket is of the cell's network, which leads nowhere
    finally:
        os.close(borrowed)


def _connect(descriptor: int, address: bytes) -> None:
    syscall("connect", descriptor, address, len(address))


def _connect_to_file(descriptor: int, thread: int, path: bytes) -> None:
    folder = f"/proc/{thread}"
    path = os.path.join(os.readlink(os.fsencode(folder + "/cwd")), path)
    root = os.open(folder + "/root", os.O_PATH)
    try:
        file = locate_within(root, path)
    finally:
        os.close(root)
    try:
        status = os.fstat(file)
        if status.st_dev != os.stat(folder + "/root" + layout.SCRATCH).st_dev:
            cell_network = os.open(folder + "/ns/net", os.O_RDONLY)
            try:
                namespaces.join(cell_network)  # for this thread alone, which ends with the connection
            finally:
                os.close(cell_network)
            if not network.has_listener(status):
                raise Refused(os.fsdecode(path))
        _connect(descriptor, struct.pack("H", socket.AF_UNIX) + b"/proc/self/fd/%d" % file)
    finally:
        os.close(file)


def _outside_destination(
    descriptor: int, family: int, address: bytes, blueprint: Blueprint
) -> tuple[str, int] | None:
    """The listed host and port that a TCP socket is aimed at. None if it stays within the cell."""
    if family == socket.AF_INET and len(address) >= 16:
        packed = address[4:8]
    elif family == socket.AF_INET6 and len(address) >= 24:
        packed = address[8:24].removeprefix(_MAPPED_IPV4)
    else:
        return None
    probe = socket.socket(fileno=descriptor)
    is_stream = probe.type == socket.SOCK_STREAM
    probe.detach()
    if not is_stream:
        return None
    host = socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed)
    port = int.from_bytes(address[2:4])
    is_stand_in = host.startswith(_STAND_INS) and port in blueprint["stand_in_ports"]
    if is_stand_in or (host, port) in blueprint["addresses"]:
        return host, port
    if host.startswith("127.") or host in ("::1", "::", "0.0.0.0"):
        return None
    raise Refused(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")


def _connect_to_gate(descriptor: int, family: int, host: str, port: int) -> None:
    start = struct.pack("H", family) + layout.GATE_PORT.to_bytes(2)
    if family == socket.AF_INET:
        gate = start + socket.inet_aton("127.0.0.1") + bytes(8)
    else:
        gate = start + bytes(4) + socket.inet_pton(socket.AF_INET6, "::1") + bytes(4)
    try:
        _connect(descriptor, gate)
    except BlockingIOError:
        connected = select.poll()
        connected.register(descriptor, select.POLLOUT)
        connected.poll(_GATE_PATIENCE_MS)
        _connect(descriptor, gate)  # collects the outcome
    os.write(descriptor, f"{host} {port}\n".encode())
