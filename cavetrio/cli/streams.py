"""Connects a command to our stdin, or to our terminal. It gets a pipe or a terminal of its own, never ours.

Threads do the copying, since our own descriptors are shared with the shell and must stay blocking.
"""

from __future__ import annotations

import os
import select
import signal
import socket
import termios
import threading
import time
import tty
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Self

import attrs

from ..linux.processes import ProcStat
from ..supervisor.request import Command
from ..supervisor.transcript import masker_for
from ..wire import packets

if TYPE_CHECKING:
    from ..egress.redact import RedactingStream

_CHUNK = 1 << 16
_CTRL_C = b"\x03"
_GRACE = 0.5  # seconds for a program to act on Ctrl-C
_LOCAL_MODES = 3
_LONGEST_HOLD = 0.1  # seconds that a terminal waits for the rest of what may be a secret


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def _copy(source: int, target: int, on_data: Callable[[bytes], object] = len) -> None:
    with suppress(OSError):  # either end may close at any time
        while select.select([source], [], []) and (data := os.read(source, _CHUNK)):
            on_data(data)
            write_all(target, data)


def _copy_masked(source: int, target: int, stream: RedactingStream) -> None:
    with suppress(OSError):
        try:
            while True:
                if not select.select([source], [], [], _LONGEST_HOLD)[0]:
                    write_all(target, stream.flush())  # or a typed letter might not show
                elif data := os.read(source, _CHUNK):
                    write_all(target, stream.feed(data))
                else:
                    break
        finally:
            write_all(target, stream.flush())


def _in_background(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def _is_in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return True  # not our controlling terminal, so using it cannot stop us


class Streams:
    """Our own stdin and terminal, as one command gets them. Leaving the block puts the terminal back."""

    def __init__(self, *, passes_output: bool) -> None:
        self._passes_output = passes_output
        self._undo = ExitStack()
        self._master: int | None = None
        self._filter: RedactingStream | None = None

    @property
    def has_masked(self) -> bool:
        """Whether a secret was masked on the terminal, whose output is no part of the result."""
        return self._filter is not None and self._filter.has_masked

    def attach(self, command: Command) -> Command:
        """The same command, connected. `worker.commands` has the other end."""
        is_in_background = os.isatty(0) and not _is_in_foreground()
        if self._passes_output and os.isatty(0) and os.isatty(1) and not is_in_background:
            return self._attach_terminal(command)
        # Two pipes would lose the order of what goes to one place.
        merges_output = self._passes_output and os.path.sameopenfile(1, 2)
        stdin = [] if is_in_background else [self._pipe_from_stdin()]
        return attrs.evolve(command, descriptors=stdin, merges_output=merges_output)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _pipe_from_stdin(self) -> int:
        reader, writer = os.pipe()
        self._undo.callback(os.close, reader)

        def feed() -> None:
            _copy(0, writer)
            os.close(writer)

        _in_background(feed)
        return reader

    def _attach_terminal(self, command: Command) -> Command:
        self._modes = termios.tcgetattr(0)
        if masker := masker_for(command):
            self._filter = masker.messages.stream()
        ours, theirs = socket.socketpair()
        previous = signal.signal(signal.SIGWINCH, lambda *_: self._copy_size())
        # Dropping unread input also drops what the terminal answered to the command's escape sequences.
        self._undo.callback(termios.tcsetattr, 0, termios.TCSAFLUSH, self._modes)
        self._undo.callback(signal.signal, signal.SIGWINCH, previous)
        self._undo.callback(_in_background(lambda: self._serve_terminal(ours)).join, 5)
        self._undo.enter_context(theirs)
        return attrs.evolve(
            command,
            env={"TERM": os.environ.get("TERM", "dumb"), **command.env},
            descriptors=[theirs.fileno()],
        )

    def _serve_terminal(self, link: socket.socket) -> None:
        with link:
            try:
                _, (master,) = packets.receive_bytes(link, 1)
            except EOFError:
                return  # the command was refused
            self._master = master
            termios.tcsetattr(master, termios.TCSANOW, self._modes)
            self._copy_size()
            tty.setraw(0, termios.TCSANOW)
            link.send(b"+")
        _in_background(lambda: _copy(0, master, self._notice_interrupt))
        if self._filter:
            _copy_masked(master, 1, self._filter)
        else:
            _copy(master, 1)

    def _copy_size(self) -> None:
        if self._master is not None:
            termios.tcsetwinsize(self._master, termios.tcgetwinsize(0))

    def _notice_interrupt(self, typed: bytes) -> None:
        if _CTRL_C in typed:
            _in_background(self._end_unless_interactive)

    def _end_unless_interactive(self) -> None:
        """End a command that outlasts Ctrl-C, unless it is a shell or a prompt, to which that is a key."""
        time.sleep(_GRACE)
        assert self._master is not None
        with suppress(OSError, termios.error):
            foreground = os.tcgetpgrp(self._master)
            stat = ProcStat(f"/proc/{foreground}")
            has_job_control = stat.session != foreground or stat.ignored_signals >> signal.SIGTTOU - 1 & 1
            if not has_job_control and termios.tcgetattr(self._master)[_LOCAL_MODES] & termios.ICANON:
                os.kill(os.getpid(), signal.SIGINT)
