"""The worker that starts a session's programs, so that they can all signal one another.

It runs none of the user's code, and never waits for any of it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import select
from _socket import socket

from ..linux.processes import erase_command_line, open_pidfd
from ..wire import job_messages as messages
from ..wire import packets
from ..wire.frames import frame
from . import programs
from .inputs import apply_inputs
from .venv import make_venv, venv_variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from ..wire.message import Message
    from ..wire.venv import Venv

_STARTED = b'{"type":"started","pid":%d}'


class Launcher:
    """Obeys the orders on `orders`, and reports the end of each program on the channel that came with it."""

    def __init__(
        self, orders: socket, workspace: str, variables: programs.EncodedVariables, venv: Venv
    ) -> None:
        self._orders = orders
        self._workspace = workspace
        self._variables = variables
        self._venv = venv if venv["leads_path"] else None  # until the first program starts
        self._channels: dict[int, socket] = {}  # by the pid of the child

    def serve(self) -> NoReturn:
        erase_command_line(b"cavetrio")  # a `pkill -9 -f python` is meant for the session's own programs
        for number in messages.SHELL_PIPES:
            os.dup2(0, number, inheritable=False)
        alarm, ringing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        _signal.siginterrupt(_signal.SIGCHLD, False)  # or an import that waits for the keeper could fail
        _signal.set_wakeup_fd(ringing, warn_on_full_buffer=False)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGCHLD])
        events = select.poll()
        for descriptor in (self._orders.fileno(), alarm):
            events.register(descriptor, select.POLLIN)
        while True:
            for descriptor, _ in events.poll():
                if descriptor == alarm:
                    os.read(alarm, 1 << 16)
                    self._reap()
                else:
                    order, (channel, *descriptors) = packets.receive(self._orders)
                    self._obey(order, socket(fileno=channel), descriptors)
                    packets.close_all(descriptors)

    def _obey(self, order: Message, channel: socket, descriptors: list[int]) -> None:
        match order:
            case messages.StartProgram():
                self._start(order, channel, descriptors)
            case messages.OperateOnFile():
                self._operate(order, channel, descriptors[0])
            case messages.PrepareLine():
                for pipe, number in zip(descriptors, messages.SHELL_PIPES, strict=False):
                    os.dup2(pipe, number, inheritable=False)
                _send(
                    channel, apply_inputs({"files": order.files}, self._workspace) or _STARTED % os.getpid()
                )
            case messages.ConnectTo():
                _connect(order, channel)

    def _start(self, order: messages.StartProgram, channel: socket, streams: list[int]) -> None:
        stdout, stderr, *stdin = streams if len(streams) > 1 else [0, 0, *streams]  # 0 is /dev/null
        handles: list[int] = []

        def start(program: bytes, variables: programs.EncodedVariables) -> int:
            if not order.terminal:
                return programs.spawn(program, order.argv, variables, [*(stdin or [0]), stdout, stderr])
            own_stderr = stderr if order.keeps_stderr else None
            pid, terminal = programs.spawn_on_terminal(
                program, order.argv, variables, order.terminal, own_stderr
            )
            handles.append(terminal)
            return pid

        if self._venv and make_venv(self._venv):
            self._variables |= programs.encoded(venv_variables(self._venv, os.environ))
            self._venv = None
        cwd = os.path.join(self._workspace, order.cwd or "")
        refused = apply_inputs({"files": order.files}, self._workspace)
        started = refused or programs.start(order.argv[0], cwd, self._variables, order.env, start)
        if isinstance(started, bytes):
            return _send(channel, started)
        self._channels[started] = channel
        handles += [open_pidfd(started)] if order.sends_handles else []
        _send(channel, _STARTED % started, handles)
        return packets.close_all(handles)

    def _operate(self, order: messages.OperateOnFile, channel: socket, data: int) -> None:
        from .file_operations import operate

        try:
            if not (child := os.fork()):
                operate(order, self._workspace, data)
        except OSError as error:
            return _send(channel, programs.exit_frame(error.errno or 0, False, 0, 0))
        self._channels[child] = channel
        return _send(channel, _STARTED % child)

    def _reap(self) -> None:
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            if channel := self._channels.pop(pid, None):
                figures = usage.ru_utime + usage.ru_stime, usage.ru_maxrss
                _send(channel, programs.exit_frame(os.waitstatus_to_exitcode(status), False, *figures))


def _connect(order: messages.ConnectTo, channel: socket) -> None:
    try:
        client = socket(_socket.AF_INET6 if ":" in order.host else _socket.AF_INET)
        client.setblocking(False)
        error = client.connect_ex((order.host, order.port))
    except OSError as failure:
        return _send(channel, b'{"type":"value","value":%d}' % (failure.errno or 0))
    return _send(channel, b'{"type":"value","value":%d}' % error, [client.fileno()])


def _send(channel: socket, body: bytes, descriptors: list[int] | None = None) -> None:
    try:
        packets.send_bytes(channel, frame(body), descriptors or [], _socket.MSG_DONTWAIT)
    except OSError:
        return  # the supervisor no longer waits for it
