"""The worker's end of descriptor 3."""

from __future__ import annotations

import _thread
import marshal
import os
import select
from _socket import socket, socketpair

from ..wire import bulk, packets
from ..wire.frames import CHANNEL, HEADER, frame

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_FIRST_READ = 4096


class Channel:
    """The worker's connection to the supervisor, for requests and frames."""

    current: Channel | None = None  # for `cavetrio.progress` and `cavetrio.host`

    def __init__(self) -> None:
        self._socket = socket(fileno=CHANNEL)
        self._socket.setblocking(True)  # whatever default timeout a library has set
        self._sending = _thread.allocate_lock()
        self.asking = _thread.allocate_lock()  # held from a question to the supervisor until its answer
        self.owner = os.getpid()
        Channel.current = self

    def reopen(self) -> Channel:
        """Make the channel of a restored copy, whose descriptor 3 is new.

        It holds `asking`, as this one did.
        """
        self._socket.detach()
        channel = Channel()
        channel.asking.acquire()
        return channel

    def has_message(self) -> bool:
        return bool(select.select([CHANNEL], [], [], 0)[0])

    def rehearse(self) -> dict[str, Any]:
        """Send and receive an empty request on a socket of our own, to touch the pages that it takes."""
        real, (self._socket, peer) = self._socket, socketpair()
        try:
            self.send(b"")
            peer.send(frame(marshal.dumps({"env": {}, "files": {}})))
            return self.receive()[0]
        finally:
            self._socket.close()
            peer.close()
            self._socket = real

    def receive(self) -> tuple[dict[str, Any], list[int]]:
        """The supervisor's next message. It sends one at a time."""
        data, descriptors = packets.receive_bytes(self._socket, _FIRST_READ)
        size = HEADER.size + HEADER.unpack_from(data)[0]
        whole = memoryview(data)
        if len(data) < size:
            whole, have = memoryview(bytearray(size)), len(data)
            whole[:have] = data
            while have < size:
                if not (count := self._socket.recv_into(whole[have:])):
                    raise EOFError
                have += count
        message = marshal.loads(whole[HEADER.size :])
        if sizes := message.get("files"):
            message["files"] = bulk.cut(sizes, whole)
        return message, descriptors

    def send(self, body: bytes) -> None:
        if os.getpid() != self.owner:
            raise RuntimeError("only the process that the call started in can talk to the host")
        with self._sending:
            self._socket.sendall(frame(body))

    def finish(self, body: bytes) -> NoReturn:
        """Send the last frame, and wait to be killed: the supervisor and the cell still measure us."""
        if os.getpid() == self.owner:  # not a fork that has returned from the tool too
            self.send(body)
            self._socket.recv(1)
        os._exit(0)


STARTED = b'{"type":"started"}'


def refusal(reason: str, message: str) -> bytes:
    import json  # here, so that the template for commands starts without it

    return json.dumps({"type": "refused", "reason": reason, "message": message}).encode()
