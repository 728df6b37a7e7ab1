"""The client of the benchmark's own loopback server. It times itself, so that no call is counted."""

import os
import socket
import time

PING, DOWNLOAD = b"p", b"d"
DOWNLOAD_BYTES = 256 << 20


def _connect(port: int, proxy: str) -> socket.socket:
    """`proxy` is a URL, the name of a variable that holds one, or empty."""
    host, _, proxy_port = os.environ.get(proxy, proxy).removeprefix("http://").partition(":")
    connection = socket.socket()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.connect((host, int(proxy_port)) if proxy else ("127.0.0.1", port))
    if proxy:
        connection.sendall(f"CONNECT 127.0.0.1:{port} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n\r\n".encode())
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            if not (more := connection.recv(4096)):
                raise ConnectionError(f"the proxy said {head!r}")
            head += more
    return connection


def ping(port: int, proxy: str = "", times: int = 1) -> tuple[list[float], str]:
    """Each time: connect, send a byte and hear one."""
    seconds, replies = [], set()
    for _ in range(times):
        if seconds:
            time.sleep(0.002)
        began = time.perf_counter()
        with _connect(port, proxy) as connection:
            connection.sendall(PING)
            replies.add(connection.recv(1))
            seconds.append(time.perf_counter() - began)
    return seconds, b"|".join(replies).decode()


def download(port: int, proxy: str = "") -> tuple[list[float], int]:
    buffer, received = bytearray(1 << 20), 0
    with _connect(port, proxy) as connection:
        began = time.perf_counter()
        connection.sendall(DOWNLOAD)
        while received < DOWNLOAD_BYTES and (count := connection.recv_into(buffer)):
            received += count
        return [time.perf_counter() - began], received
