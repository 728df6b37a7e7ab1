"""These run only inside the sandbox. The host never imports this file."""

import socket
import subprocess
from collections import Counter
from pathlib import Path

from cavetrio import tool


@tool
def word_count(text: str, top: int = 3) -> dict[str, int]:
    """The most common words of a text."""
    return dict(Counter(text.split()).most_common(top))


@tool
def read_file(path: Path) -> str:
    """The text of a file."""
    return path.read_text()


@tool
def connect(port: int) -> None:
    """Open a connection to a port of the host's."""
    socket.create_connection(("127.0.0.1", port)).close()


@tool
def spin() -> None:
    """Never return."""
    while True:
        pass


@tool
def start_daemons(name: str) -> None:
    """Start three processes, each in a session of its own, and wait for them."""
    daemons = [subprocess.Popen([name, "60"], executable="sleep", start_new_session=True) for _ in range(3)]
    for daemon in daemons:
        daemon.wait()
