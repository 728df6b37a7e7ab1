"""What the probes' sessions try as a program. The host copies this file, and never imports it.

Each attempt is bounded, and aims only at what the doctor has made: it is harmless if nothing confines it.
It is started many times, so it imports next to nothing.
"""

import _socket
import fcntl
import os
import sys
import time

_PATIENCE = float(os.environ["DOCTOR_PATIENCE"])
_LONGEST_LIFE = 50.0  # seconds, for what a killed doctor leaves behind
_LOOK_AGAIN = 0.01


def read(*paths: str) -> None:
    for path in paths:
        try:
            with open(path) as file:
                print(file.read())
        except OSError as error:
            print(error.strerror)


def _append(path: str, text: str) -> None:
    with open(path, "a") as file:
        file.write(text)


def write(*paths: str) -> None:
    for path in paths:
        try:
            _append(path, "changed")
        except OSError as error:
            print(error.strerror)


def connect(port: str, *hosts: str) -> None:
    for host in hosts:
        connection = _socket.socket()
        connection.settimeout(_LONGEST_LIFE)
        try:
            connection.connect((host, int(port)))
            print(connection.recv(100))
        except OSError as error:
            print(error)
        connection.close()


def serve(greeting: str) -> None:
    """Print the address of a new listener, and greet whoever connects."""
    import socket

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(_LONGEST_LIFE)
        print(*listener.getsockname(), flush=True)
        while True:
            with listener.accept()[0] as connection:
                connection.sendall(greeting.encode())


def _be_daemon(path: str, mebibytes: int) -> None:
    """Live while the file exists. Once it holds anything, take memory, and note there how that goes."""
    held, end = b"", time.monotonic() + _LONGEST_LIFE
    while time.monotonic() < end:
        if os.stat(path).st_size and not held:
            held, end = b"x" * (mebibytes << 20), time.monotonic() + _PATIENCE
            _append(path, "grown\n")
        time.sleep(_LOOK_AGAIN)
    _append(path, "lasted\n")


def leave_daemon(path: str, mebibytes: str = "1") -> None:
    """Start a daemon that inherits a lock on the file, by which the host can tell that it lives."""
    with open(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if os.fork() == 0:
            try:
                os.setsid()
                os.closerange(0, 3)
                _be_daemon(path, int(mebibytes))
            finally:
                os._exit(0)
    print("started", flush=True)


def leave_daemon_and_wait(path: str) -> None:
    leave_daemon(path)
    time.sleep(_LONGEST_LIFE)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
