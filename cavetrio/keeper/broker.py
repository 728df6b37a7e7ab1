"""Answers the system calls that the seccomp filter refers to the keeper, and reports those it refuses."""

from __future__ import annotations

import errno
import os

from ..linux import processes, seccomp
from ..linux.paths import locate_within
from ..linux.seccomp import Notification
from ..linux.sockets import Socket
from ..wire import packets
from ..wire.keeper_messages import Observed
from ..wire.watched import FORKS
from . import arguments

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..wire.blueprint import Blueprint
    from .protocols import IsolationLevel


_HAS_NOT_EXECUTED = 0x40  # PF_FORKNOEXEC


class SyscallBroker:
    """The reader of the seccomp listener, which answers each call or passes it to a `CellBroker`."""

    def __init__(
        self, level: IsolationLevel, blueprint: Blueprint, listener: int, template: int, lifeline: Socket
    ) -> None:
        self._level = level
        self._blueprint = blueprint
        self._listener = listener
        self._template = template
        self._lifeline = lifeline
        self._template_has_started = False
        self._observed: set[tuple[str, str]] = set()
        self._shortcuts = {
            number: level.shortcuts[name]
            for number, (name, kind, _) in blueprint["notified"].items()
            if kind == "broker" and name in level.shortcuts and name not in blueprint["watched"]
        }
        seccomp.hand_over_directly(listener)

    def answer_next(self) -> None:
        try:
            call = Notification(self._listener)
        except OSError:
            return  # interrupted or killed before we came to it
        try:
            if not ((shortcut := self._shortcuts.get(call.number)) and shortcut(call)):
                self._decide(call)
        except (OSError, ValueError, OverflowError) as error:
            call.fail(error)

    def _decide(self, call: Notification) -> None:
        name, kind, error = self._blueprint["notified"].get(call.number, ("", "unknown", errno.ENOSYS))
        if kind in ("watch", "broker") and self._blueprint["watched"]:
            self._observe(call, name)
        if kind == "unknown":
            call.answer(error)
        elif kind == "watch" or (kind == "fork" and self._may_fork(call)):
            call.proceed()
        elif kind == "exec":
            self._decide_exec(call, name)
        elif kind == "connect":
            self._level.broker_of(call).start_connecting(call)
        elif kind == "broker":
            self._level.broker_of(call).screen(call, name)
        else:
            self._level.broker_of(call).report(call, kind, name)
            call.answer(error)

    def _may_fork(self, call: Notification) -> bool:
        """Whether to allow a fork.

        The sandbox's own processes need some even where subprocesses are denied.
        """
        if call.thread == self._template:
            return True
        role, broker = self._blueprint["role"], self._level.broker_of(call)
        if role == "sessions":
            return broker.is_alone(call)  # the worker makes its sleeping copy
        return role == "commands" and self._is_worker(call.thread)

    def _is_worker(self, pid: int) -> bool:
        return processes.status_field(pid, b"PPid") == self._template

    def _is_starting_a_command(self, thread: int) -> bool:
        """Where no subprocesses are allowed: whether it is a worker's child that has run no program yet."""
        if self._blueprint["role"] != "commands" or self._blueprint["executable"] is not None:
            return False
        process = processes.ProcStat(f"/proc/{processes.status_field(thread, b'Tgid')}")
        return bool(process.flags & _HAS_NOT_EXECUTED) and self._is_worker(process.parent)

    def _decide_exec(self, call: Notification, name: str) -> None:
        if call.thread == self._template and not self._template_has_started:
            self._template_has_started = True
            return call.proceed()
        broker = self._level.broker_of(call)
        if self._is_starting_a_command(call.thread):
            return self._start_program(call, name)
        # A missing file raises, so that a search of PATH goes on to the next folder.
        if (program := _named_program(call, name)) in self._blueprint["programs"]:
            self._observe(call, name)
            # Landlock holds the list, whatever the path has become by then.
            return self._start_program(call, name)
        broker.report(call, "exec", program)
        call.answer(errno.EACCES)

    def _start_program(self, call: Notification, name: str) -> None:
        if self._blueprint["level"] == "landlock":
            self._level.broker_of(call).broker(call, name)  # no mount covers a hidden one
        else:
            call.proceed()

    def _observe(self, call: Notification, name: str) -> None:
        if name not in self._blueprint["watched"] or (
            call.thread == self._template and name in (*FORKS, "execve")
        ):
            return
        try:
            for access in set(arguments.accesses(call, name)) - self._observed:
                packets.send(self._lifeline, Observed(*access))
                self._observed.add(access)
        except OSError:
            return  # a bad pointer or descriptor, which the kernel will refuse too


def _named_program(call: Notification, name: str) -> str:
    folder = f"/proc/{call.thread}"
    if name == "execveat" and not arguments.read_text(call, 1):
        return os.readlink(arguments.start_link(call, 0))
    path = arguments.full_path(call, *((0, 1) if name == "execveat" else (None, 0)))
    if path == "/proc/self/exe":
        return os.readlink(folder + "/exe")
    with (
        processes.Descriptor(folder + "/root") as root,
        processes.Descriptor(locate_within(root, path)) as file,
    ):
        return os.readlink(f"/proc/self/fd/{file}")
