"""A call's sockets, on the host's network. The keeper makes each, and holds it until it has its role.

A call's servers listen on a loopback address of its own, and that is where its connections to 127.0.0.1 go.
"""

from __future__ import annotations

import _thread
import errno
import os
import select
import socket

from ...linux.processes import Descriptor, poll_one
from .. import connector
from ..cell_broker import Refused
from .loopback import unused_address
from .socket_files import SocketFiles

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...linux.seccomp import Notification
    from ..cell_broker import CellBroker
    from .places import Places

_TYPE = 0xF
_MOST_HELD = 1024
_SETTLING_MS = 10
_NAME_SERVER = ("127.0.0.1", 53)
_NAME_PATIENCE = 30.0
_MOST_NAME_CLIENTS = 64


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
        self._name_clients: set[socket.socket] = set()

    def forget(self) -> None:
        self._held.clear()
        self._listening.clear()
        self._guards.clear()
        self._loopback.forget_files()

    def make(self, call: Notification) -> None:
        family, kind, protocol = (each & 0xFFFF_FFFF for each in call.arguments[:3])
        if len(self._held) + len(self._listening) >= _MOST_HELD and not self._drop_closed():
            raise OSError(errno.ENOBUFS, "too many sockets that are not connected")
        call.check_waiting()
        made = socket.socket(family, kind & (_TYPE | socket.SOCK_NONBLOCK), protocol)
        self._held[os.readlink(f"/proc/self/fd/{made.fileno()}")] = made
        call.give(os.dup(made.fileno()), close_on_exec=bool(kind & socket.SOCK_CLOEXEC))

    def _drop_closed(self) -> bool:
        """Let go of the sockets that the call has closed. True if there were any."""
        unused = set(self._held) | self._listening
        for pid in self._places.backend.processes():
            try:
                numbers = os.listdir(f"/proc/{pid}/fd")
            except OSError:
                continue
            unused -= {_link_or_nothing(f"/proc/{pid}/fd/{number}") for number in numbers}
        for name in unused:
            self._held.pop(name, None)
        self._listening -= unused
        return bool(unused)

    def _find(self, call: Notification, otherwise: int) -> tuple[str, socket.socket]:
        name = _name_of(call)
        if not name.startswith("socket:"):
            raise OSError(errno.ENOTSOCK if name else errno.EBADF, "not a socket")
        if (held := self._held.get(name)) is None:
            raise OSError(otherwise, "it has its role")
        return name, held

    def bind(self, call: Notification) -> None:
        _, held = self._find(call, errno.EINVAL)
        address = connector.Address(call)
        if held.family == socket.AF_UNIX and address.path:
            self._files.bind(call, held, address.path)
            return call.answer()
        if held.family == socket.AF_UNIX or not address.is_local:
            raise OSError(errno.EADDRNOTAVAIL, "not the call's own")
        try:
            held.bind((self._loopback.address, address.port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE or not self._drop_closed():
                raise
            held.bind((self._loopback.address, address.port))
        call.answer()

    def listen(self, call: Notification) -> None:
        if _name_of(call) in self._listening:
            return call.answer()
        name, held = self._find(call, errno.EINVAL)
        if held.family == socket.AF_INET and not held.getsockname()[1]:
            held.bind((self._loopback.address, 0))
        place = held.getsockname()  # a failed `connect` can leave it bound to any address, or an abstract one
        if not (
            place[0] == self._loopback.address
            if held.family == socket.AF_INET
            else place and isinstance(place, str)
        ):
            raise OSError(errno.EINVAL, "not bound to a place of the call's own")
        held.listen(min(call.arguments[1] & 0xFFFF_FFFF, 0x7FFF_FFFF))  # the kernel has its own cap
        self._listening.add(name)
        self._held.pop(name, None)
        call.answer()

    def connect(self, call: Notification) -> None:
        address = connector.Address(call)
        name, held = self._find(call, errno.EISCONN)
        if held.family == socket.AF_UNIX:
            if not address.path:
                raise OSError(errno.ECONNREFUSED, "abstract names are the host's")
            self._files.connect(call, held, address.path)
        elif address.family != socket.AF_INET:
            raise OSError(errno.EAFNOSUPPORT, "not an IPv4 address")
        elif (address.host, address.port) == _NAME_SERVER:
            self._connect_to_name_server(held)
        elif address.is_listed(self._broker.plan):
            connector.connect_to_supervisor(call, self._broker, held, address)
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
            address = connector.pack(self._loopback.address, port)
            try:
                connector.connect(held.fileno(), address)
            except BlockingIOError:
                if not (events := poll_one(held.fileno(), select.POLLOUT, _SETTLING_MS)):
                    self._guards[port] = guard.dup()  # the server's queue is full, and the kernel tries again
                elif events & select.POLLERR:
                    connector.connect(held.fileno(), address)  # raises the failure
                raise

    def _connect_to_name_server(self, held: socket.socket) -> None:
        """Connect a socket to the name server. A call has no UDP, so its resolver asks over TCP."""
        if len(self._name_clients) >= _MOST_NAME_CLIENTS or self._broker.proxy_link is None:
            raise OSError(errno.ECONNREFUSED, "no name server")
        client = socket.socket(fileno=connector.pair_with(held).detach())
        self._name_clients.add(client)
        _thread.start_new_thread(self._relay_queries, (client,))

    def _relay_queries(self, client: socket.socket) -> None:
        try:
            with (
                client,
                client.makefile("rb") as queries,
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server,
            ):
                server.settimeout(_NAME_PATIENCE)
                server.bind("")  # the kernel picks a name, for the answer
                with Descriptor(self._places.backend.name_server) as file:
                    server.connect(f"/proc/self/fd/{file}")
                while query := queries.read(int.from_bytes(queries.read(2))):
                    server.send(query)
                    answer = server.recv(0xFFFF)
                    client.sendall(len(answer).to_bytes(2) + answer)
        except OSError:
            pass  # the resolver reports that it got no answer
        finally:
            self._name_clients.discard(client)


def _name_of(call: Notification) -> str:
    return _link_or_nothing(f"/proc/{call.thread}/fd/{call.arguments[0] & 0xFFFF_FFFF}")


def _link_or_nothing(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""
