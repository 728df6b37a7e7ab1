"""The keeper: pid 1 above one plan's template and cells. When it exits, the kernel kills them all.

supervisor -> keeper   ("plan", blueprint, view)   once, with the template's control socket
                       ("cell", view)              with the new cell's link, and any scratch space it borrows
keeper or cell -> supervisor   ("failed", reason)
"""

from __future__ import annotations

import os
import select
import signal
import socket
import sys

from ..linux import namespaces, prctl, processes
from ..wire import layout, packets
from . import root
from .cell import Cell
from .launch import become_template
from .referee import Referee, Ward

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from ..wire.blueprint import Blueprint, View

_OWN_NAMESPACES = (
    namespaces.PID
    | namespaces.MOUNT
    | namespaces.NETWORK
    | namespaces.IPC
    | namespaces.UTS
    | namespaces.CGROUP
)


def main() -> NoReturn:
    lifeline = socket.socket(fileno=int(sys.argv[1]))
    host = int(sys.argv[2])  # a pidfd: a fork of the host would hold the lifeline open after its death
    _run_and_exit(lifeline, lambda: _enter_namespaces(lifeline, host))


def _run_and_exit(link: socket.socket, job: Callable[[], object]) -> NoReturn:
    try:
        job()
    except (EOFError, ConnectionError):
        pass  # the supervisor has hung up
    except Exception as error:
        packets.send(link, ("failed", f"{type(error).__name__}: {error}"))
    finally:
        os._exit(0)


def _fork(link: socket.socket, job: Callable[[], object]) -> int:
    return os.fork() or _run_and_exit(link, job)


def _enter_namespaces(lifeline: socket.socket, host: int) -> None:
    # What the host ignores or blocks would pass down to every command. And pid 1 receives only the
    # signals that it handles, so it handles none.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    namespaces.enter_user_namespace()
    namespaces.unshare(_OWN_NAMESPACES)
    socket.sethostname(layout.HOST_NAME)
    # Only a child can be in the new pid namespace. This process stays so that the host can wait for it.
    os.waitpid(_fork(lifeline, lambda: _Keeper(lifeline).serve(host)), 0)


class _Keeper:
    def __init__(self, lifeline: socket.socket) -> None:
        prctl.die_with_parent()
        self._lifeline = lifeline
        (_, blueprint, view), (control,) = packets.receive(lifeline)
        self._blueprint: Blueprint = blueprint
        root.build_skeleton(blueprint)
        self._own_pid_namespace = namespaces.open_own("pid")
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                self._template = _fork(lifeline, lambda: become_template(blueprint, view, control, theirs))
            os.close(control)
            _, (self._listener,) = packets.receive(ours)
        self._referee = Referee(blueprint, self._listener, self._template, lifeline)
        self._events = select.epoll()
        self._cells: dict[int, tuple[int, int]] = {}  # pidfd -> pid, pid namespace

    def serve(self, host: int) -> None:
        """Returns when the host or the template has gone."""
        template = os.pidfd_open(self._template)
        for descriptor in (self._lifeline.fileno(), self._listener, host, template):
            self._events.register(descriptor, select.EPOLLIN)
        while True:
            for descriptor, events in self._events.poll():
                if descriptor == self._listener:
                    if events & select.EPOLLIN:
                        self._referee.answer_next()
                elif descriptor == host:
                    return
                elif descriptor == template:
                    packets.send(self._lifeline, ("exited", os.waitpid(self._template, 0)[1]))
                    return
                elif descriptor in self._cells:
                    self._bury_cell(descriptor)
                else:
                    (_, view), (link, *borrowed) = packets.receive(self._lifeline)
                    self._start_cell(view, socket.socket(fileno=link), borrowed)
                    packets.close_all(borrowed)

    def _start_cell(self, view: View, link: socket.socket, borrowed: list[int]) -> None:
        def run_cell() -> None:
            processes.close_all_but(link.fileno(), *borrowed)
            Cell(self._blueprint, view, link, *borrowed).serve()

        namespaces.unshare(namespaces.PID)
        pid = _fork(link, run_cell)
        namespace = os.stat("/proc/self/ns/pid_for_children").st_ino
        namespaces.join(self._own_pid_namespace)
        self._referee.wards[namespace] = Ward(link)
        handle = os.pidfd_open(pid)
        self._cells[handle] = (pid, namespace)
        self._events.register(handle, select.EPOLLIN)

    def _bury_cell(self, handle: int) -> None:
        pid, namespace = self._cells.pop(handle)
        self._referee.wards.pop(namespace).link.close()
        os.waitpid(pid, 0)
        self._events.unregister(handle)
        os.close(handle)
