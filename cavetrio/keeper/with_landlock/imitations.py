"""Stands in for a call's UDP and netlink sockets, each with a pair of Unix sockets.

A real one could send to the host, and no filter can read where `sendmsg` sends. An imitation leads only to
the keeper, which answers name look-ups and questions about interfaces.
"""

from __future__ import annotations

import _thread
import errno
import itertools
import os
import select
import socket
import struct
from contextlib import suppress

from ...linux.processes import Descriptor, poll_one
from ...linux.remote_memory import read_exactly
from .. import connector
from .interfaces import answer_netlink

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ...linux.seccomp import Notification
    from ..cell_broker import CellBroker

_NAME_SERVER = ("127.0.0.1", 53)
_LARGEST = 0xFFFF
_PATIENCE_MS = 1000  # after which a caller waits in the kernel, where signals and its own timeout reach it
_ROOM_PATIENCE_MS = 200
_MESSAGE = struct.Struct("PI4xPNPNi")  # `struct msghdr`
_LENGTH_AT, _CONTROL_LENGTH_AT = 8, 40
_FIRST_PORT, _PORTS = 32768, 28000


class Imitation:
    """One socket. The keeper holds the caller's end too, so that it can receive in the caller's place."""

    def __init__(self, family: int, port: int) -> None:
        self.ours, self.theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.ours.setblocking(False)
        self.is_netlink, self.port = family == socket.AF_NETLINK, port
        self.name_server: socket.socket | None = None
        if self.is_netlink:
            self.address, self.peer = (struct.pack("H2xI4x", family, each) for each in (port, 0))
        else:
            host = ("::ffff:" if family == socket.AF_INET6 else "") + _NAME_SERVER[0]
            self.address, self.peer = (connector.pack(host, each) for each in (port, _NAME_SERVER[1]))


class Imitations:
    """One cell's imitated sockets, and the thread that answers what is sent on them."""

    def __init__(self, broker: CellBroker, name_server: str) -> None:
        self._broker = broker
        self._name_server = name_server
        self.by_name: dict[str, Imitation] = {}  # as /proc names the caller's end
        self._by_descriptor: dict[int, Imitation] = {}
        self._ports = itertools.count()
        self._lock = _thread.allocate_lock()
        self._events: select.epoll | None = None
        self._alarm = -1

    def make(self, call: Notification, family: int, kind: int) -> None:
        made = Imitation(family, _FIRST_PORT + next(self._ports) % _PORTS)
        os.set_blocking(made.theirs.fileno(), not kind & socket.SOCK_NONBLOCK)
        with self._lock:
            self._listen_to(made.ours, made)
            self.by_name[os.readlink(f"/proc/self/fd/{made.theirs.fileno()}")] = made
        call.give(os.dup(made.theirs.fileno()), close_on_exec=kind & socket.SOCK_CLOEXEC)

    def _listen_to(self, source: socket.socket, imitation: Imitation) -> None:
        if self._events is None:
            events, alarm = select.epoll(), os.eventfd(0, os.EFD_CLOEXEC)
            events.register(alarm, select.EPOLLIN)
            try:
                _thread.start_new_thread(self._serve, (events, alarm))
            except RuntimeError:
                os.close(alarm)
                raise OSError(errno.EAGAIN, "the machine has no room for a thread") from None
            self._events, self._alarm = events, alarm
        self._events.register(source, select.EPOLLIN)
        self._by_descriptor[source.fileno()] = imitation

    def drop(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in names:
                if dropped := self.by_name.pop(name, None):
                    for source in filter(None, (dropped.ours, dropped.name_server)):
                        self._stop_listening(source.fileno())
                        source.close()
            if self._events and not self.by_name:
                self._events = None
                os.eventfd_write(self._alarm, 1)

    def _stop_listening(self, descriptor: int) -> None:
        if self._by_descriptor.pop(descriptor, None) and self._events:
            self._events.unregister(descriptor)

    def _serve(self, events: select.epoll, alarm: int) -> None:
        with events, Descriptor(alarm):
            while alarm not in (ready := dict(events.poll())):
                for descriptor in ready:
                    with suppress(OSError):  # there is no name server
                        self._wait_for_room(descriptor)
                    with self._lock, suppress(OSError):  # a datagram may be lost
                        if descriptor in self._by_descriptor:
                            self._pass_on(descriptor, ready[descriptor])

    def _wait_for_room(self, descriptor: int) -> None:
        """The name server's queue is short, so a burst of look-ups waits a little, without the lock."""
        with self._lock:
            imitation = self._by_descriptor.get(descriptor)
            if not imitation or imitation.is_netlink or descriptor != imitation.ours.fileno():
                return
            server = (imitation.name_server or self._reach_name_server(imitation)).fileno()
        poll_one(server, select.POLLOUT, _ROOM_PATIENCE_MS)

    def _pass_on(self, descriptor: int, events: int) -> None:
        imitation = self._by_descriptor[descriptor]
        if not (data := os.read(descriptor, _LARGEST)):
            if events & select.EPOLLHUP or poll_one(descriptor, select.POLLRDHUP):
                self._stop_listening(descriptor)  # the caller has shut it down
        elif descriptor != imitation.ours.fileno():
            imitation.ours.send(data, socket.MSG_NOSIGNAL)
        elif imitation.is_netlink:
            imitation.ours.send(answer_netlink(data, imitation.port), socket.MSG_NOSIGNAL)
        elif imitation.name_server:
            imitation.name_server.send(data)

    def _reach_name_server(self, imitation: Imitation) -> socket.socket:
        server = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        server.bind("")  # the kernel picks a name, for the answer
        with Descriptor(self._name_server) as file:
            server.connect(f"/proc/self/fd/{file}")
        self._listen_to(server, imitation)
        imitation.name_server = server
        return server

    def bind(self, call: Notification, imitation: Imitation) -> None:
        """Take any port, as some resolvers choose their own. A denial waits until something is sent there."""
        if not imitation.is_netlink and (port := connector.Address(call).port):
            imitation.port = port
            imitation.address = imitation.address[:2] + port.to_bytes(2) + imitation.address[4:]
        call.answer()

    def check_destination(self, call: Notification, imitation: Imitation, index: int) -> None:
        """Raise unless the address in that argument is one that answers."""
        if imitation.is_netlink:
            return
        address = connector.Address(call, index)
        if (address.host, address.port) != _NAME_SERVER or self._broker.proxy_link is None:
            # The C library connects to any address, only to see if it has a route there.
            if index > 1 or any(each.port == address.port for each in list(self.by_name.values())):
                self._broker.report(call, "udp", str(address))
            raise OSError(errno.ENETUNREACH, "only the name server answers")

    def receive(self, call: Notification, name: str, imitation: Imitation) -> None:
        """Answer `recvfrom` or `recvmsg`, with the sender that the caller expects."""
        flags = call.arguments[3 if name == "recvfrom" else 2] & 0xFFFF_FFFF
        source = imitation.theirs

        def wait_and_receive() -> None:
            poll_one(source.fileno(), select.POLLIN, _PATIENCE_MS)
            try:
                _deliver(call, name, imitation, flags)
            except BlockingIOError:
                call.proceed()

        try:
            _deliver(call, name, imitation, flags)
        except BlockingIOError:
            if flags & socket.MSG_DONTWAIT or not os.get_blocking(source.fileno()):
                raise
            self._broker.in_a_thread(call, wait_and_receive)


def _deliver(call: Notification, name: str, imitation: Imitation, flags: int) -> None:
    data = imitation.theirs.recv(_LARGEST, flags & socket.MSG_PEEK | socket.MSG_DONTWAIT)
    if name == "recvfrom":
        spans, sender, length = [call.arguments[1:3]], call.arguments[4], call.arguments[5]
    else:
        message = call.arguments[1]
        sender, _, vector, count, *_ = _MESSAGE.unpack(read_exactly(call.thread, message, _MESSAGE.size))
        spans = list(struct.iter_unpack("PN", read_exactly(call.thread, vector, 16 * min(count, 1024))))
        length = message + _LENGTH_AT
        is_cut = len(data) > sum(size for _, size in spans)
        call.write(message + _CONTROL_LENGTH_AT, struct.pack("Ni", 0, socket.MSG_TRUNC if is_cut else 0))
    given = 0
    for address, size in spans:
        call.write(address, part := data[given : given + size])
        given += len(part)
    if sender:
        give_address(call, sender, length, imitation.peer)
    call.answer(value=len(data) if flags & socket.MSG_TRUNC else given)


def give_address(call: Notification, buffer: int, length: int, address: bytes) -> None:
    """Fill a caller's buffer and its length, as the kernel does with a socket address."""
    (room,) = struct.unpack("I", read_exactly(call.thread, length, 4))
    call.write(buffer, address[:room])
    call.write(length, struct.pack("I", len(address)))
