"""Makes a session's servers reachable from the host's own loopback."""

from __future__ import annotations

import errno
import socket
from collections.abc import Callable
from contextlib import suppress

from ... import loops
from ...errors import CallRefused, SandboxError
from ...linux.socket_table import tcp_listeners
from ...wire import packets
from ...wire.job_messages import ConnectTo
from ..request import Request
from .machine import Machine

_MOST_CONNECTIONS = 256
_MOST_PIPES = 8  # for connections that carry much
_CONNECT_PATIENCE = 10.0
_LOOK_AGAIN = 0.02


class Ports:
    """The ports that one session has exposed. Its launcher makes each connection, as any program would."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._listeners: dict[int, socket.socket] = {}  # by the session's port
        self._connections = loops.Semaphore(_MOST_CONNECTIONS)
        self._pipes = loops.Semaphore(_MOST_PIPES)

    async def expose(self, port: int, request: Request) -> int:
        """The host's port. It waits up to the request's timeout for something to listen."""
        machine = self._machine
        with loops.move_on_after(request.timeout) as waiting:
            await machine.get_ready(request)
            while port not in self._listeners and not self._is_served(port):
                await loops.sleep(_LOOK_AGAIN)
                await machine.get_ready(request)
        if waiting.cancelled_caught:
            message = f"nothing in the session has listened on port {port} within {request.timeout:g}s"
            raise CallRefused(
                "cave_sandbox_port_closed", message, "Start the server first, and read its output."
            )
        if port not in self._listeners:
            listener = self._listeners[port] = socket.create_server(("127.0.0.1", 0))
            listener.setblocking(False)
            machine.home.tasks.start_soon(self._accept, listener, port, request)
        return int(self._listeners[port].getsockname()[1])

    def _is_served(self, port: int) -> bool:
        """Whether it is listened on. A trial connection could use up a server that takes only one."""
        cell = self._machine.cell
        listeners = tcp_listeners(cell.worker.pid)
        return any(number == port and cell.loopback in (None, address) for address, number in listeners)

    async def _accept(self, listener: socket.socket, port: int, request: Request) -> None:
        with suppress(OSError):  # it has been closed
            while True:
                await loops.wait_readable(listener)
                await self._connections.acquire()
                try:
                    client, _ = listener.accept()
                except OSError as error:
                    self._connections.release()
                    if error.errno == errno.EBADF:
                        raise
                    await loops.sleep(_LOOK_AGAIN)  # the host may be out of descriptors
                else:
                    self._machine.home.tasks.start_soon(self._carry, client, port, request)

    async def _carry(self, client: socket.socket, port: int, request: Request) -> None:
        from ...egress.peer import Peer
        from ...egress.relay import relay

        async def admit() -> bool:
            return True

        peers = [Peer(client)]
        try:
            with self._machine.home.in_use(), suppress(OSError, SandboxError):
                await self._machine.get_ready(request)
                for host in ("127.0.0.1", "::1"):  # a server on "localhost" may have taken either
                    if await self._connect(host, port, lambda server: peers.append(Peer(server))):
                        return await relay(peers[0], peers[-1], self._pipes, admit)
        finally:
            self._connections.release()
            for peer in peers:
                peer.reset()  # those that ended well are closed by now

    async def _connect(self, host: str, port: int, keep: Callable[[socket.socket], object]) -> bool:
        launched = await self._machine.launch(ConnectTo(host, port))
        if len(launched.handles) != 1 or launched.frame["value"] not in (0, errno.EINPROGRESS):
            packets.close_all(launched.handles)
            return False
        keep(server := socket.socket(fileno=launched.handles[0]))
        with loops.move_on_after(_CONNECT_PATIENCE):
            await loops.wait_writable(server)
            return not server.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        return False

    def close(self) -> None:
        while self._listeners:
            listener = self._listeners.popitem()[1]
            loops.notify_closing(listener)
            with suppress(OSError):
                listener.shutdown(
                    socket.SHUT_RDWR
                )  # closing would do nothing while a fork of the host holds it
            listener.close()
