"""Connects a command to our own streams. It gets pipes or a terminal of its own, never ours.

Threads do the copying, since our own descriptors are shared with the shell and must stay blocking.
"""

from __future__ import annotations

import os
import select
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import trio

from ..errors import SandboxError

CHUNK = 1 << 16


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


async def pass_on(name: str, data: bytes) -> None:
    """Write to our "stdout" or "stderr"."""
    descriptor = 1 if name == "stdout" else 2
    try:
        await trio.to_thread.run_sync(_write_all, descriptor, data, abandon_on_cancel=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        message = f"the command's {name} cannot be written: {error.strerror}"
        raise SandboxError(
            "cave_sandbox_output_unwritable", message, "Make room, or send it elsewhere."
        ) from None


def _is_in_background() -> bool:
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False  # stdin is not our controlling terminal, so using it cannot stop us


def has_terminal() -> bool:
    """Whether stdin and stdout are a terminal that we may use."""
    return os.isatty(0) and os.isatty(1) and not _is_in_background()


@contextmanager
def piped_stdin() -> Iterator[list[int]]:
    """The descriptors for a command's stdin: a pipe that is fed from ours, or none in a background job."""
    if _is_in_background():
        yield []
        return
    reader, writer = os.pipe()

    def feed() -> None:
        with suppress(OSError):  # either end may close at any time
            while select.select([0], [], []) and (data := os.read(0, CHUNK)):
                _write_all(writer, data)
        os.close(writer)

    threading.Thread(target=feed, daemon=True).start()
    try:
        yield [reader]
    finally:
        os.close(reader)
