"""A cell's namespaces, seen from the keeper."""

from __future__ import annotations

import _socket
import errno
import os
import select
import stat

from ...linux import namespaces, processes, socket_table
from ...linux.paths import locate_within
from ...linux.processes import Descriptor
from ...linux.sockets import Socket
from ...wire import layout
from .. import connector
from ..attribute_calls import ATTRIBUTE_CALLS, find_file, set_mode
from ..cell_broker import CellBroker, Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...linux.seccomp import Notification


class NamespaceBroker(CellBroker):
    """The broker of a cell that has namespaces of its own."""

    def is_alone(self, call: Notification) -> bool:
        return sum(map(str.isdigit, os.listdir(f"/proc/{call.thread}/root/proc"))) == 2  # with pid 1

    def broker(self, call: Notification, name: str) -> None:
        """Carry out a `chmod`, on the worker's own mounts, which refuse us what they refuse it."""
        if name not in ATTRIBUTE_CALLS:
            return call.proceed()  # it was referred for the guard's sake, and the masks hold it
        mode = call.arguments[ATTRIBUTE_CALLS[name][3]]
        if not mode & stat.S_ISGID:
            return call.proceed()  # it was only to be observed
        with find_file(call, name, lambda path, follow: _locate(call, path, follow=follow)) as file:
            call.check_waiting()
            set_mode(file, mode)
        return call.answer()

    def connect(self, call: Notification) -> None:
        address = connector.Address(call)
        process = processes.status_field(call.thread, b"Tgid")
        with Descriptor(processes.borrow_descriptor(process, call.arguments[0])) as borrowed:
            client = Socket(fileno=os.dup(borrowed))
        with client:
            call.check_waiting()
            is_tcp = address.host and client.type == _socket.SOCK_STREAM
            if address.path:
                _connect_to_own_file(call, client, address.path)
            elif is_tcp and address.is_listed(self.plan):
                _join_network_of(call)
                connector.connect_to_supervisor(call, self, client, address)
            elif is_tcp and not address.is_local:
                raise Refused(str(address))
            else:
                try:
                    connector.connect(client.fileno(), address.raw)  # the cell's network leads nowhere
                except (ConnectionRefusedError, BlockingIOError) as error:
                    if is_tcp and (error.errno == errno.ECONNREFUSED or _has_failed(client)):
                        self.report(call, "connect", str(address))  # it may have meant the host's loopback
                    raise


def _locate(call: Notification, path: str, *, follow: bool) -> Descriptor:
    folder, _, name = path.rpartition("/")
    with Descriptor(f"/proc/{call.thread}/root") as root:
        if follow or name == "..":
            return Descriptor(locate_within(root, path))
        with Descriptor(locate_within(root, folder + "/")) as parent:
            return Descriptor(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent))


def _has_failed(client: Socket) -> bool:
    """Whether the socket has an error, which is left for the worker to read."""
    return bool(processes.poll_one(client.fileno(), select.POLLERR))


def _join_network_of(call: Notification) -> None:
    """Move this thread, which ends with the system call, to the caller's network namespace."""
    with Descriptor(os.open(f"/proc/{call.thread}/ns/net", os.O_RDONLY)) as namespace:
        namespaces.join(namespace)


def _connect_to_own_file(call: Notification, client: Socket, path: str) -> None:
    folder = f"/proc/{call.thread}"
    path = os.path.join(os.readlink(folder + "/cwd"), path)
    with Descriptor(folder + "/root") as root, Descriptor(locate_within(root, path)) as file:
        status = os.fstat(file)
        if status.st_dev != os.stat(folder + "/root" + layout.SCRATCH).st_dev:
            _join_network_of(call)
            if not socket_table.has_listener(status):
                raise Refused(path)
        connector.connect_to_file(client.fileno(), file)
