"""Answers the system calls that the seccomp filter refers to the keeper, and reports those it refuses."""

from __future__ import annotations

import _thread
import errno
import os
import socket

from ..linux import processes
from ..linux.paths import locate_within
from ..linux.seccomp import Notification
from ..wire import packets
from . import arguments, connector

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..wire.blueprint import Blueprint

_MOST_PENDING_CONNECTIONS = 256


class Ward:
    """What the keeper holds for one cell."""

    def __init__(self, link: socket.socket) -> None:
        self.link = link
        self.may_start_command = False
        self.connecting: set[Notification] = set()


class Referee:
    def __init__(self, blueprint: Blueprint, listener: int, template: int, lifeline: socket.socket) -> None:
        self._lifeline = lifeline
        self._observed: set[tuple[str, str]] = set()
        self._blueprint = blueprint
        self._listener = listener
        self._template = template
        self._template_has_started = False
        self.wards: dict[int, Ward] = {}  # by the inode of the cell's pid namespace
        self._templates_own = Ward(socket.socket(socket.AF_UNIX))  # unconnected: its denials go nowhere

    def answer_next(self) -> None:
        try:
            call = Notification(self._listener)
        except OSError:
            return  # interrupted or killed before we came to it
        try:
            self._decide(call)
        except OSError:
            _answer(call, errno.EPERM)

    def _decide(self, call: Notification) -> None:
        name, kind, error = self._blueprint["notified"].get(call.number, ("", "unknown", errno.ENOSYS))
        if kind == "unknown":
            call.answer(error)
        elif kind == "connect":
            self._start_connecting(call, self._ward_of(call))
        elif kind == "fork" and self._may_fork(call):
            call.proceed()
        elif kind == "watch":
            self._observe(call, name)
            call.proceed()  # nothing was decided: the mounts and Landlock still do that
        elif kind == "exec":
            self._decide_exec(call, name)
        else:
            _report(call, self._ward_of(call), kind, name)
            call.answer(error)

    def _ward_of(self, call: Notification) -> Ward:
        return self.wards.get(os.stat(f"/proc/{call.thread}/ns/pid").st_ino, self._templates_own)

    def _may_fork(self, call: Notification) -> bool:
        """Where there are to be no subprocesses, the sandbox's own processes still have forks to make."""
        role, folder = self._blueprint["role"], f"/proc/{call.thread}"
        if call.thread == self._template:
            return True
        if role == "sessions":  # a lone worker makes its sleeping copy; pid 1 is the other process
            return sum(map(str.isdigit, os.listdir(folder + "/root/proc"))) == 2
        if (
            role == "commands"
            and processes.proc_field(processes.read_proc(folder + "/status"), b"PPid") == self._template
        ):
            self._ward_of(call).may_start_command = True
            return True
        return False

    def _decide_exec(self, call: Notification, name: str) -> None:
        if call.thread == self._template and not self._template_has_started:
            self._template_has_started = True
            call.proceed()
            return
        ward = self._ward_of(call)
        if ward.may_start_command:
            ward.may_start_command = False
            call.proceed()
            return
        try:
            program = _named_program(call, name)
        except (FileNotFoundError, NotADirectoryError) as error:
            call.answer(error.errno or errno.ENOENT)  # a search of PATH, on its way to the next folder
            return
        if program in self._blueprint["programs"]:
            call.proceed()  # Landlock holds the list, whatever the path has become by then
        else:
            _report(call, ward, "exec", program)
            call.answer(errno.EACCES)

    def _observe(self, call: Notification, name: str) -> None:
        try:
            for access in set(arguments.accesses(call, name)) - self._observed:
                packets.send(self._lifeline, ("observed", *access))
                self._observed.add(access)
        except OSError:
            return  # a bad pointer or descriptor, which the kernel will refuse too

    def _start_connecting(self, call: Notification, ward: Ward) -> None:
        if len(ward.connecting) >= _MOST_PENDING_CONNECTIONS:
            call.answer(errno.EAGAIN)
            return
        ward.connecting.add(call)
        _thread.start_new_thread(self._connect, (call, ward))

    def _connect(self, call: Notification, ward: Ward) -> None:
        outcome = errno.EACCES
        try:
            connector.connect_for(call, self._blueprint)
            outcome = 0
        except connector.Refused as refusal:
            _report(call, ward, "connect", refusal.target)
        except OSError as error:
            outcome = error.errno or outcome
        finally:
            ward.connecting.discard(call)
            _answer(call, outcome)


def _named_program(call: Notification, name: str) -> str:
    folder = f"/proc/{call.thread}"
    path = arguments.full_path(call, *((0, 1) if name == "execveat" else (None, 0)))
    if path == "/proc/self/exe":
        return os.readlink(folder + "/exe")
    root = os.open(folder + "/root", os.O_PATH)
    try:
        file = locate_within(root, path)
    finally:
        os.close(root)
    try:
        return os.readlink(f"/proc/self/fd/{file}")
    finally:
        os.close(file)


def _report(call: Notification, ward: Ward, kind: str, target: str) -> None:
    try:
        call.check_waiting()
        packets.send(ward.link, ("denied", kind, target), flags=socket.MSG_DONTWAIT)
    except OSError:
        return  # the call is over, or the supervisor has more reports than it has read


def _answer(call: Notification, error: int) -> None:
    try:
        call.answer(error)
    except FileNotFoundError:
        return  # its thread has been killed
