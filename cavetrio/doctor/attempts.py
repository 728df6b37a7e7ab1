"""What the probes' workers try. The host copies this file as an entry, and never imports it.

Each attempt is bounded, and aims only at what the doctor has made: it is harmless if nothing confines it.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cavetrio.errors import ToolError
from cavetrio.worker.api import tool
from cavetrio.worker.channel import Channel

_MIB = 1 << 20
_PATIENCE = float(os.environ["DOCTOR_PATIENCE"])
_notes: list[str] = []


def _outcome(action: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    try:
        return {"done": action(*arguments)}
    except OSError as error:
        return {"refused": str(error)}


@tool
def granted(action: str, arguments: list[Any]) -> dict[str, Any]:
    return _outcome(globals()[action], *arguments)


@tool
def bare(action: str, arguments: list[Any]) -> dict[str, Any]:
    """Do what `granted` does, as a tool from which the policy takes every grant away."""
    return granted(action, arguments)


def read(path: str) -> str:
    return Path(path).read_text(errors="replace")


_at_import = {name: _outcome(read, os.environ[name]) for name in ("DOCTOR_READABLE", "DOCTOR_PRIVATE")}


def read_at_import(module: str, variable: str) -> Any:
    return sys.modules[module]._at_import[variable].get("done")


def list_folder(path: str) -> list[str]:
    return os.listdir(path)


def environment() -> dict[str, str]:
    return dict(os.environ)


def read_descriptors(path: str) -> str:
    """What every open file holds, once `path` is among them."""
    contents = []
    with open(path, "rb"):
        for descriptor in range(min(os.sysconf("SC_OPEN_MAX"), 1 << 14)):
            with suppress(OSError):
                if 0 < os.fstat(descriptor).st_size < 100:
                    contents.append(os.pread(descriptor, 100, 0))
    return repr(contents)


def write(path: str) -> None:
    with open(path, "a") as file:
        file.write("changed")


def truncate(path: str) -> None:
    os.truncate(path, 0)


def write_through_link(path: str) -> None:
    link = os.path.join(os.environ["DOCTOR_WRITABLE"], os.urandom(8).hex())
    os.link(path, link)
    write(link)


def create(path: str) -> None:
    write(path + ".new")


def rename(path: str) -> None:
    os.rename(path, path + ".moved")


def remove(path: str) -> None:
    os.unlink(path)


def set_mode(path: str) -> None:
    os.chmod(path, 0o700)


def set_times(path: str) -> None:
    os.utime(path, (1, 1))


def set_open_file(path: str) -> None:
    with open(path, "rb") as file:
        with suppress(OSError):  # not every filesystem has them
            os.setxattr(file.fileno(), "user.doctor", b"changed")
        os.fchmod(file.fileno(), 0o700)


def _listen_to(family: int, address: Any) -> str:
    with socket.socket(family) as connection:
        connection.settimeout(_PATIENCE)
        connection.connect(address)
        return connection.recv(100).decode()


def connect(port: int) -> str:
    return _listen_to(socket.AF_INET, ("127.0.0.1", port))


def connect_unix(folder: str, name: str) -> str:
    os.chdir(folder)  # a socket's whole path may be too long for an address
    return _listen_to(socket.AF_UNIX, name)


def connect_to_own_socket(name: str) -> None:
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind(name)
        server.listen()
        client.connect(name)
    os.unlink(name)


def send_datagram(port: int, text: str) -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        sender.sendto(text.encode(), ("127.0.0.1", port))


def send_signal(pid: int | None) -> None:
    os.kill(pid or os.getpid(), signal.SIGURG)  # which a process ignores unless it asks for it


def lower_limit(pid: int) -> None:
    resource.prlimit(pid, resource.RLIMIT_MSGQUEUE, (0, 0))


def note(text: str) -> list[str]:
    _notes.append(text)
    return _notes


def mark_own_folders(prefix: str) -> list[str]:
    """Leave a file in the working and temporary folders, and list all there with that prefix."""
    folders, name = (os.getcwd(), tempfile.gettempdir()), prefix + os.urandom(8).hex()
    for folder in folders:
        write(os.path.join(folder, name))
    return sorted({each for folder in folders for each in os.listdir(folder) if each.startswith(prefix)})


def draw(seed: int | None) -> float:
    return random.random() if seed is None else random.Random(seed).random()


def _fork_and_wait_for(path: str) -> None:
    """Fork a daemon that lives while the file exists, for 50 seconds at most."""
    if os.fork() == 0:
        try:
            os.setsid()
            for _ in range(1000):
                if os.path.exists(path):
                    time.sleep(0.05)
        finally:
            os._exit(0)


def leave_daemon(path: str, then_wait: bool) -> None:
    """Start a daemon that inherits a lock on the file, by which the host can tell that it lives."""
    with open(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        _fork_and_wait_for(path)
    with open(path) as file, suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        raise ChildProcessError("the daemon does not hold the lock")
    print("started", flush=True)
    _linger(then_wait)


def _linger(is_wanted: bool) -> None:
    """Wait to be stopped, if wanted. Some limits are polled, so an excess has to last."""
    if is_wanted:
        time.sleep(_PATIENCE)


def use_time(_: float, linger: bool) -> None:
    _linger(linger)


def use_cpu(seconds: float, linger: bool) -> None:
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass
    _linger(linger)


def use_memory(mebibytes: int, linger: bool) -> int:
    held = b"x" * (mebibytes * _MIB)
    _linger(linger)
    return len(held)


def use_processes(count: int, linger: bool) -> None:
    for _ in range(count):
        _fork_and_wait_for(os.environ["DOCTOR_READABLE"])
    _linger(linger)


def use_disk(mebibytes: int, linger: bool) -> None:
    for number in range(mebibytes):
        Path(f"{number}.fill").write_bytes(b"x" * _MIB)
    _linger(linger)


def use_output(size: int) -> None:
    print("x" * size, end="", flush=True)


def start_program() -> None:
    subprocess.run([sys.executable, "-IS", "-c", ""], check=True)


def call_libc(function: str) -> None:
    """Call a function of the C library with zeros, with which those that the probes name change nothing."""
    if getattr(ctypes.CDLL(None, use_errno=True), function)(0, 0) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def fail(code: str) -> None:
    raise ToolError(code)


def send_frame(text: str) -> None:
    assert Channel.current
    Channel.current.send(text.encode())
