"""Stands in for a call's UDP and netlink sockets, each with a pair of Unix sockets.

A real one could send to the host, and no filter can read where `sendmsg` sends. An imitation leads only to
the keeper, which answers name look-ups and questions about interfaces, and passes datagrams among a cell's
own sockets.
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
from .places import path_of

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
_MOST_SENDERS = _MOST_SPANS = 1024
_FIRST_PORT, _PORTS = 61000, 4500  # past those that the host gives out


class Imitation:
    """One socket. The keeper holds the caller's end too, so that it can receive in the caller's place."""

    def __init__(self, family: int, port: int) -> None:
        self.ours, self.theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.ours.setblocking(False)
        self.family, self.is_netlink, self.port = family, family == socket.AF_NETLINK, port
        self.peer = 0 if self.is_netlink else _NAME_SERVER[1]  # the port that it is connected to
        self.name_server: socket.socket | None = None
        # By content, since a datagram that is taken with `read` leaves the queue unseen.
        self._senders: dict[int, int] = {}

    def address(self, port: int) -> bytes:
        """A port of the loopback, as this socket spells it."""
        if self.is_netlink:
            return struct.pack("H2xI4x", self.family, port)
        return connector.pack(
            (connector.MAPPED if self.family == socket.AF_INET6 else "") + _NAME_SERVER[0], port
        )

    def queue(self, data: bytes, sender: int) -> None:
        """Give it a datagram, which is lost if its queue is full."""
        self._senders.pop(key := hash(data), None)
        self._senders[key] = sender
        if len(self._senders) > _MOST_SENDERS:
            del self._senders[next(iter(self._senders))]
        with suppress(OSError):
            self.ours.send(data, socket.MSG_NOSIGNAL)

    def sender_of(self, data: bytes) -> bytes:
        return self.address(self._senders.get(hash(data), self.peer))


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
            self.by_name[path_of(made.theirs.fileno())] = made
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
            if not imitation or imitation.peer != _NAME_SERVER[1] or descriptor != imitation.ours.fileno():
                return
            server = (imitation.name_server or self._reach_name_server(imitation)).fileno()
        poll_one(server, select.POLLOUT, _ROOM_PATIENCE_MS)

    def _pass_on(self, descriptor: int, events: int) -> None:
        imitation = self._by_descriptor[descriptor]
        if not (data := os.read(descriptor, _LARGEST)):
            if events & select.EPOLLHUP or poll_one(descriptor, select.POLLRDHUP):
                self._stop_listening(descriptor)  # the caller has shut it down
        elif descriptor != imitation.ours.fileno():
            imitation.queue(data, _NAME_SERVER[1])
        elif imitation.is_netlink:
            imitation.queue(answer_netlink(data, imitation.port), 0)
        elif receiver := self._bound_to(imitation.peer):
            receiver.queue(data, imitation.port)
        elif imitation.name_server:
            imitation.name_server.send(data)

    def _bound_to(self, port: int) -> Imitation | None:
        """The newest, as one that has been closed is not dropped at once."""
        newest_first = reversed(list(self.by_name.values())) if port != _NAME_SERVER[1] else ()
        return next((each for each in newest_first if each.port == port and not each.is_netlink), None)

    def _reach_name_server(self, imitation: Imitation) -> socket.socket:
        server = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        server.bind("")  # the kernel picks a name, for the answer
        with Descriptor(self._name_server) as file:
            server.connect(f"/proc/self/fd/{file}")
        self._listen_to(server, imitation)
        imitation.name_server = server
        return server

    def bind(self, call: Notification, imitation: Imitation) -> None:
        if not imitation.is_netlink:
            if not (address := connector.Address(call)).is_local:
                raise OSError(errno.EADDRNOTAVAIL, "not the call's own")
            imitation.port = address.port or imitation.port
        call.answer()

    def _answers(self, address: connector.Address) -> bool:
        if (address.host, address.port) == _NAME_SERVER:
            return self._broker.proxy_link is not None
        return address.is_local and self._bound_to(address.port) is not None

    def connect(self, call: Notification, imitation: Imitation) -> None:
        """Set its peer. A failure is no denial: the C library connects anywhere, to see if it has a route."""
        if not imitation.is_netlink:
            if not self._answers(address := connector.Address(call)):
                raise OSError(errno.ENETUNREACH, "nothing of the call's is there")
            imitation.peer = address.port

    def send(self, call: Notification, name: str, imitation: Imitation) -> None:
        """Answer `sendto` or `sendmsg`. If it goes on, the kernel gives the datagram to our thread."""
        spans, (receiver, size) = [call.arguments[1:3]], call.arguments[4:6]
        if name == "sendmsg":
            receiver, size, spans = _read_message(call)
        if imitation.is_netlink or not receiver:
            return call.proceed()
        if not self._answers(address := connector.Address(call, (receiver, size))):
            self._broker.report(call, "udp", str(address))
            raise OSError(errno.ENETUNREACH, "nothing of the call's is there")
        if not (destination := self._bound_to(address.port)):
            imitation.peer = address.port
            return call.proceed()
        if sum(length for _, length in spans) > _LARGEST:
            raise OSError(errno.EMSGSIZE, "too long")
        data = b"".join(read_exactly(call.thread, *span) for span in spans)
        call.check_waiting()
        with self._lock:
            destination.queue(data, imitation.port)
        return call.answer(value=len(data))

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


def _read_message(call: Notification) -> tuple[int, int, list[tuple[int, ...]]]:
    """Of a `struct msghdr`: where its address is, that one's size, and the spans of its data."""
    header = read_exactly(call.thread, call.arguments[1], _MESSAGE.size)
    address, size, vector, count, *_ = _MESSAGE.unpack(header)
    spans = read_exactly(call.thread, vector, 16 * min(count, _MOST_SPANS))
    return address, size, list(struct.iter_unpack("PN", spans))


def _deliver(call: Notification, name: str, imitation: Imitation, flags: int) -> None:
    data = imitation.theirs.recv(_LARGEST, flags & socket.MSG_PEEK | socket.MSG_DONTWAIT)
    if name == "recvfrom":
        spans, sender, length = [call.arguments[1:3]], call.arguments[4], call.arguments[5]
    else:
        message = call.arguments[1]
        sender, _, spans = _read_message(call)
        length = message + _LENGTH_AT
        is_cut = len(data) > sum(size for _, size in spans)
        call.write(message + _CONTROL_LENGTH_AT, struct.pack("Ni", 0, socket.MSG_TRUNC if is_cut else 0))
    given = 0
    for address, size in spans:
        call.write(address, part := data[given : given + size])
        given += len(part)
    if sender:
        give_address(call, sender, length, imitation.sender_of(data))
    call.answer(value=len(data) if flags & socket.MSG_TRUNC else given)


def give_address(call: Notification, buffer: int, length: int, address: bytes) -> None:
    """Fill a caller's buffer and its length, as the kernel does with a socket address."""
    (room,) = struct.unpack("I", read_exactly(call.thread, length, 4))
    call.write(buffer, address[:room])
    call.write(length, struct.pack("I", len(address)))
