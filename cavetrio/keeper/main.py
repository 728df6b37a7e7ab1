"""The keeper of one runtime. It starts the template and the cells, and when it exits, they all die."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` has enums, which are slow to import
import os
import select
import sys

from ..linux import namespaces
from ..linux.processes import open_pidfd
from ..linux.sockets import Socket, packet_pair
from ..wire import bulk, packets
from ..wire.keeper_messages import OpenCell, StartTemplate, TemplateConfined, TemplateExited
from .broker import SyscallBroker
from .launch import become_template
from .level import CellDescriptors, fork, run_and_exit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from ..wire.blueprint import Blueprint
    from .protocols import IsolationLevel


def main() -> NoReturn:
    lifeline = Socket(fileno=int(sys.argv[1]))
    host = int(sys.argv[2])  # a pidfd: a fork of the host would hold the lifeline open after its death
    run_and_exit(lifeline, lambda: _start(lifeline, host))


def _start(lifeline: Socket, host: int) -> None:
    # What the host ignores or blocks would pass down to every command. And pid 1 receives only the
    # signals that it handles, so it handles none.
    for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP, _signal.SIGPIPE}:
        _signal.signal(number, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    if lifeline.fileno() not in _wait_for_any(lifeline.fileno(), host):
        return
    order, (control, files, *user_namespace) = packets.expect(lifeline, StartTemplate)
    blueprint = order.blueprint
    blueprint["files"] = bulk.read(blueprint["files"], files)
    if blueprint["level"] == "namespaces":
        from .with_namespaces.level import run

        namespaces.enter_user_namespace(*user_namespace)
    else:
        from .with_landlock.level import run
    run(
        blueprint,
        order.view,
        lifeline,
        control,
        lambda level: _serve(level, blueprint, lifeline, host, control),
    )


def _wait_for_any(*descriptors: int) -> list[int]:
    events = select.poll()
    for descriptor in descriptors:
        events.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in events.poll()]


def _serve(level: IsolationLevel, blueprint: Blueprint, lifeline: Socket, host: int, control: int) -> None:
    """Run the keeper's loop until the host or the template has gone."""
    ours, theirs = packet_pair()
    with ours:
        with theirs:
            template = fork(lifeline, lambda: become_template(level, blueprint, control, theirs, lifeline))
        os.close(control)
        level.adopt_template(template)
        _, (listener,) = packets.expect(ours, TemplateConfined)
    broker = SyscallBroker(level, blueprint, listener, template, lifeline)
    template_exit = open_pidfd(template)
    events = select.epoll()
    for descriptor in (lifeline.fileno(), host, template_exit, *level.watched):
        events.register(descriptor, select.EPOLLIN)
    # Through epoll, a caller would wake us on another core, and not on the one that it has just left.
    either = select.poll()
    either.register(listener, select.POLLIN)
    either.register(events, select.POLLIN)
    only_a_call = [(listener, select.POLLIN)]
    while True:
        while (ready := either.poll()) == only_a_call:
            broker.answer_next()
        if only_a_call[0] in ready:
            broker.answer_next()
        for descriptor, _ in events.poll(0):
            if descriptor == host:
                return
            elif descriptor == template_exit:
                return packets.send(lifeline, TemplateExited(os.waitpid(template, 0)[1]))
            elif descriptor in level.watched:
                events.unregister(descriptor)
                level.watched.pop(descriptor)()
            else:
                order, descriptors = packets.expect(lifeline, OpenCell)
                if handle := level.start_cell(order, CellDescriptors(order, descriptors)):
                    events.register(handle, select.EPOLLIN)
