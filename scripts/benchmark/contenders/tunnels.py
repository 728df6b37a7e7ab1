"""A loopback server, and its clients outside the sandbox."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from ..guest.dialling import DOWNLOAD, DOWNLOAD_BYTES, PING
from ..model import Measured
from .peers import tinyproxy
from .task import Task

PONG = "P"


@contextmanager
def origin() -> Iterator[int]:
    """Yields its port."""

    def serve() -> None:
        block = bytes(1 << 20)
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection, suppress(ConnectionError):
                    request = connection.recv(1)
                    if request == PING:
                        connection.sendall(PONG.encode())
                    elif request == DOWNLOAD:
                        for _ in range(DOWNLOAD_BYTES // len(block)):
                            connection.sendall(block)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)  # wakes the thread


def self_timed(result: Any) -> Measured:
    return Measured(*result.value)


@contextmanager
def outside(task: Task, through_tinyproxy: bool) -> Iterator[Callable[[], Measured]]:
    function = task.function()
    with tinyproxy(task.params["port"]) if through_tinyproxy else nullcontext("") as proxy:
        yield lambda: Measured(*function(**task.params, proxy=proxy))
