"""A call's sockets, on the host's network. The keeper makes each, and holds it until it has its role.

A call's servers listen on a loopback address of its own, and that is where its connections to 127.0.0.1 go.
An IPv6 socket uses the same address, in its mapped form.
"""

from __future__ import annotations

import errno
import os
import select
import socket
import struct

from ...linux.processes import poll_one
from .. import connector
from ..cell_broker import Refused
from .imitations import Imitations, give_address
from .loopback import unused_address
from .places import path_of
from .socket_files import SocketFiles

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ...linux.seccomp import Notification
    from ..cell_broker import CellBroker
    from .places import Places

_TYPE = 0xF
_MOST_HELD = 1024
_SETTLING_MS = 10
_FEW_IMITATIONS, _MOST_IMITATIONS = 16, 256
_LONGEST_NAME = 108
# By level. A source route, a multicast group or a device would put packets on the host's network.
_HARMLESS_OPTIONS = {
    socket.SOL_IP: (1, 2, 10, 11, 24),  # TOS, TTL, MTU_DISCOVER, RECVERR, BIND_ADDRESS_NO_PORT
    socket.IPPROTO_IPV6: (16, 23, 25, 26, 67),  # UNICAST_HOPS, MTU_DISCOVER, RECVERR, V6ONLY, TCLASS
}


class Sockets:
    """The handler of one cell's socket calls, and the sockets that it holds for them."""

    def __init__(self, broker: CellBroker, places: Places) -> None:
        self._loopback = places.backend.loopback
        self._broker = broker
        self._places = places
        self._held: dict[str, socket.socket] = {}  # by the name that /proc gives each
        self._listening: set[str] = set()
        self._guards: dict[int, socket.socket] = {}  # by port
        self._files = SocketFiles(places)
        self._imitations = Imitations(broker, places.backend.name_server)
        self._next_clear_out = _FEW_IMITATIONS
        self._shown: dict[str, bytes] = {}  # the addresses that Unix sockets were asked to take
        self._sole_family: dict[int, int] = {}  # by port, if its server asked to serve only that family
        self.handlers: dict[str, Callable[[Notification, str], None]] = {
            "socket": self._make,
            "bind": self._bind,
            "listen": self._listen,
            "getsockname": self._show_address,
            "setsockopt": self._set_option,
            "sendto": self._send,
            "sendmsg": self._send,
            "recvfrom": self._receive,
            "recvmsg": self._receive,
        }

    def forget(self) -> None:
        for held in (self._held, self._listening, self._guards, self._shown, self._sole_family):
            held.clear()
        self._imitations.drop(list(self._imitations.by_name))
        self._loopback.forget_files()

    def _make(self, call: Notification, _: str) -> None:
        family, kind, protocol = (each & 0xFFFF_FFFF for each in call.arguments[:3])
        if family == socket.AF_NETLINK or kind & _TYPE == socket.SOCK_DGRAM:
            return self._imitate(call, family, kind)
        if len(self._held) + len(self._listening) >= _MOST_HELD and not self._drop_closed():
            raise OSError(errno.ENOBUFS, "too many sockets that are not connected")
        call.check_waiting()
        made = socket.socket(family, kind & (_TYPE | socket.SOCK_NONBLOCK), protocol)
        self._held[path_of(made.fileno())] = made
        call.give(os.dup(made.fileno()), close_on_exec=kind & socket.SOCK_CLOEXEC)
        return None

    def _imitate(self, call: Notification, family: int, kind: int) -> None:
        made = self._imitations.by_name
        if len(made) >= self._next_clear_out:
            self._drop_closed()
            self._next_clear_out = min(2 * len(made) + _FEW_IMITATIONS, _MOST_IMITATIONS)
        if len(made) >= _MOST_IMITATIONS:
            raise OSError(errno.ENOBUFS, "too many UDP and netlink sockets")
        self._imitations.make(call, family, kind)

    def _show_address(self, call: Notification, _: str) -> None:
        name = _name_of(call) if self._shown or self._imitations.by_name else ""
        imitation = self._imitations.by_name.get(name)
        if (address := imitation.address(imitation.port) if imitation else self._shown.get(name)) is None:
            return call.proceed()
        give_address(call, call.arguments[1], call.arguments[2], address)
        return call.answer()

    def _set_option(self, call: Notification, _: str) -> None:
        level, option = (each & 0xFFFF_FFFF for each in call.arguments[1:3])
        if _name_of(call) in self._imitations.by_name:
            return call.answer()
        return call.proceed() if option in _HARMLESS_OPTIONS[level] else call.answer(errno.ENOPROTOOPT)

    def _send(self, call: Notification, name: str) -> None:
        if self._imitations.by_name and (imitation := self._imitations.by_name.get(_name_of(call))):
            return self._imitations.send(call, name, imitation)
        return call.proceed()  # each socket that a call can have ignores the address

    def _receive(self, call: Notification, name: str) -> None:
        if self._imitations.by_name and (imitation := self._imitations.by_name.get(_name_of(call))):
            return self._imitations.receive(call, name, imitation)
        return call.proceed()

    def _drop_closed(self) -> bool:
        """Let go of the sockets that the call has closed. True if there were any."""
        unused = {*self._held, *self._listening, *self._shown, *self._imitations.by_name}
        for pid in self._places.backend.processes():
            try:
                numbers = os.listdir(f"/proc/{pid}/fd")
            except OSError:
                continue
            unused -= {_link_or_nothing(f"/proc/{pid}/fd/{number}") for number in numbers}
        for name in unused:
            self._held.pop(name, None)
            self._shown.pop(name, None)
        self._imitations.drop(unused)
        self._listening -= unused
        return bool(unused)

    def _find(self, call: Notification, otherwise: int) -> tuple[str, socket.socket]:
        name = _name_of(call)
        if not name.startswith("socket:"):
            raise OSError(errno.ENOTSOCK if name else errno.EBADF, "not a socket")
        if (held := self._held.get(name)) is None:
            raise OSError(otherwise, "it has its role")
        return name, held

    def _bind(self, call: Notification, _: str) -> None:
        if imitation := self._imitations.by_name.get(_name_of(call)):
            return self._imitations.bind(call, imitation)
        name, held = self._find(call, errno.EINVAL)
        address = connector.Address(call)
        if held.family == socket.AF_UNIX:
            self._bind_unix(call, name, held, address)
        elif not address.is_local:
            raise OSError(errno.EADDRNOTAVAIL, "not the call's own")
        else:
            self._bind_port(held, address)
        return call.answer()

    def _bind_unix(
        self, call: Notification, name: str, held: socket.socket, address: connector.Address
    ) -> None:
        if len(self._shown) >= _MOST_HELD and not self._drop_closed():
            raise OSError(errno.ENOBUFS, "too many sockets with names")
        if address.path:
            self._files.bind(call, held, address.path)
            self._shown[name] = address.raw[:2] + os.fsencode(address.path) + b"\0"
        else:
            asked = address.raw[2:] or b"\0" + os.urandom(3).hex()[:5].encode()  # as the kernel would choose
            self._take(held, self._own_abstract_name(asked))
            self._shown[name] = address.raw[:2] + asked

    def _own_abstract_name(self, asked: bytes) -> bytes:
        """Abstract names are the whole host's, so each of ours starts with the loopback's address."""
        start = f"\0cavetrio-{self._loopback.address}-".encode()
        if len(start + asked) <= _LONGEST_NAME:
            return start + asked
        from hashlib import sha256

        return start + sha256(asked).hexdigest().encode()

    def _own_host(self, held: socket.socket, host: str) -> str:
        """Let a socket use one of our IPv4 addresses, and return that as the socket spells it."""
        if held.family == socket.AF_INET:
            return host
        if _is_ipv6_only(held):
            held.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        return connector.MAPPED + host

    def _take(self, held: socket.socket, address: bytes | tuple[str, int]) -> None:
        """Bind to an address, which we may still be holding for a socket that the call has closed."""
        try:
            held.bind(address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or not self._drop_closed():
                raise
            held.bind(address)

    def _bind_port(self, held: socket.socket, address: connector.Address) -> None:
        serves_both = address.host == "::" and not _is_ipv6_only(held)
        host, port = self._own_host(held, self._loopback.address), address.port
        try:
            self._take(held, (host, port))
        except OSError:
            if serves_both or self._sole_family.get(port, held.family) == held.family:
                raise
            # A server with a socket for each family. The first takes the clients of both.
            held.bind((self._own_host(held, self._loopback.spare_address), port))
            return
        self._sole_family.pop(port := held.getsockname()[1], None)
        if not serves_both:
            self._sole_family[port] = held.family

    def _listen(self, call: Notification, _: str) -> None:
        if _name_of(call) in self._listening:
            return call.answer()
        name, held = self._find(call, errno.EINVAL)
        if held.family == socket.AF_UNIX:
            is_own = name in self._shown
        else:
            if not held.getsockname()[1]:
                held.bind((self._own_host(held, self._loopback.address), 0))
            # A failed `connect` can leave it bound to any address.
            host = held.getsockname()[0].removeprefix(connector.MAPPED)
            is_own = host in (self._loopback.address, self._loopback.spare_address)
        if not is_own:
            raise OSError(errno.EINVAL, "not bound to a place of the call's own")
        held.listen(min(call.arguments[1] & 0xFFFF_FFFF, 0x7FFF_FFFF))  # the kernel has its own cap
        self._listening.add(name)
        self._held.pop(name, None)
        call.answer()

    def connect(self, call: Notification) -> None:
        if imitation := self._imitations.by_name.get(_name_of(call)):
            return self._imitations.connect(call, imitation)
        address = connector.Address(call)
        name, held = self._find(call, errno.EISCONN)
        if held.family == socket.AF_UNIX and address.path:
            self._files.connect(call, held, address.path)
        elif held.family == socket.AF_UNIX:
            own = self._own_abstract_name(address.raw[2:])
            connector.connect(held.fileno(), struct.pack("H", socket.AF_UNIX) + own)
        elif address.family != held.family:
            raise OSError(errno.EAFNOSUPPORT, "not an address of its family")
        elif address.is_listed(self._broker.plan):
            connector.connect_to_supervisor(
                call, self._broker, held, address, self._own_host(held, "127.0.0.1")
            )
        elif address.is_local:
            try:
                self._connect_to_own_server(held, address.port)
            except BlockingIOError:
                self._held.pop(name, None)
                raise
            except ConnectionRefusedError:
                self._broker.report(call, "connect", str(address))  # it may have meant the host's loopback
                raise
        else:
            raise Refused(str(address))
        self._held.pop(name, None)
        return None

    def _connect_to_own_server(self, held: socket.socket, port: int) -> None:
        # A host's server that listens on every address would answer at the call's too. While we hold the
        # port at a further address, there can be none.
        with socket.socket() as guard:
            try:
                guard.bind((unused_address(), port))
            except OSError:
                raise OSError(errno.ECONNREFUSED, "the host's port") from None
            if len(self._guards) >= _MOST_HELD:
                raise OSError(errno.ENOBUFS, "too many servers have kept a client waiting")
            address = connector.pack(self._own_host(held, self._loopback.address), port)
            try:
                connector.connect(held.fileno(), address)
            except BlockingIOError:
                if not (events := poll_one(held.fileno(), select.POLLOUT, _SETTLING_MS)):
                    self._guards[port] = guard.dup()  # the server's queue is full, and the kernel tries again
                elif events & select.POLLERR:
                    connector.connect(held.fileno(), address)  # raises the failure
                raise


def _is_ipv6_only(held: socket.socket) -> bool:
    return held.family == socket.AF_INET6 and bool(held.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY))


def _name_of(call: Notification) -> str:
    return _link_or_nothing(f"/proc/{call.thread}/fd/{call.arguments[0] & 0xFFFF_FFFF}")


def _link_or_nothing(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""
