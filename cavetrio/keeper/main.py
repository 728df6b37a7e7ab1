"""The keeper of one plan. It starts the template and the cells, and when it exits, they all die.

supervisor -> keeper   ("plan", blueprint, view)   once, with the template's control socket
                       ("cell", view)              with the cell's link and gate, and any scratch it borrows
keeper -> supervisor   ("failed", reason), or ("exited", status) of the template
"""

from __future__ import annotations

import os
import select
import signal
import socket
import sys

from ..linux.processes import open_pidfd
from ..wire import packets
from .launch import become_template
from .level import fork, run_and_exit
from .referee import Referee

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from ..wire.blueprint import Blueprint
    from .level import Level


def main() -> NoReturn:
    lifeline = socket.socket(fileno=int(sys.argv[1]))
    host = int(sys.argv[2])  # a pidfd: a fork of the host would hold the lifeline open after its death
    run_and_exit(lifeline, lambda: _start(lifeline, host))


def _start(lifeline: socket.socket, host: int) -> None:
    # What the host ignores or blocks would pass down to every command. And pid 1 receives only the
    # signals that it handles, so it handles none.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if lifeline.fileno() not in _wait_for_any(lifeline.fileno(), host):
        return
    (_, blueprint, view), (control,) = packets.receive(lifeline)
    if blueprint["level"] == "namespaces":
        from .with_namespaces.level import run
    else:
        from .with_landlock.level import run
    run(blueprint, view, lifeline, control, lambda level: _serve(level, blueprint, lifeline, host, control))


def _wait_for_any(*descriptors: int) -> list[int]:
    events = select.poll()
    for descriptor in descriptors:
        events.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in events.poll()]


def _serve(level: Level, blueprint: Blueprint, lifeline: socket.socket, host: int, control: int) -> None:
    """Returns when the host or the template has gone."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            template = fork(lifeline, lambda: become_template(level, blueprint, control, theirs))
        os.close(control)
        level.adopt_template(template)
        _, (listener,) = packets.receive(ours)
    referee = Referee(level, blueprint, listener, template, lifeline)
    template_exit = open_pidfd(template)
    events = select.epoll()
    for descriptor in (lifeline.fileno(), listener, host, template_exit, *level.watched):
        events.register(descriptor, select.EPOLLIN)
    while True:
        for descriptor, flags in events.poll():
            if descriptor == listener:
                if flags & select.EPOLLIN:
                    referee.answer_next()
            elif descriptor == host:
                return
            elif descriptor == template_exit:
                return packets.send(lifeline, ("exited", os.waitpid(template, 0)[1]))
            elif descriptor in level.watched:
                events.unregister(descriptor)
                level.watched.pop(descriptor)()
            else:
                (_, view), (link, gate, *borrowed) = packets.receive(lifeline)
                links = socket.socket(fileno=link), socket.socket(fileno=gate)
                if handle := level.start_cell(view, *links, borrowed[0] if borrowed else None):
                    events.register(handle, select.EPOLLIN)
