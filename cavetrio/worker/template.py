"""The template: a confined interpreter that imports the libraries once, then forks a worker for each call.

It never sees a call's parameters. For each worker it sends the supervisor a pidfd, and later an exit report.
"""

from __future__ import annotations

import gc
import os
import select
import sys
from _socket import socket

from ..linux import namespaces
from ..linux.processes import open_pidfd
from ..wire import bulk, packets
from ..wire.frames import CHANNEL, EXIT_REPORT
from ..wire.keeper_messages import ForkWorker, LoadProgram
from .confine import WorkerConfinement

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from ..wire.blueprint import Program

    Serve = Callable[[ForkWorker], object]

_FIRST_TO_JOIN = 4  # among a worker's handles: see `WorkerConfinement.confine`


def main() -> NoReturn:
    os.set_inheritable(CHANNEL, False)
    control = socket(fileno=CHANNEL)
    sys.dont_write_bytecode = True
    sys.argv = ["cavetrio"]
    order, (code,) = packets.expect(control, LoadProgram)
    program = order.program
    program["code"] = bulk.read(program["code"], code)
    sys.path += [path for path in program["library_paths"] if path not in sys.path]
    # Until here a failure is ours, and the supervisor reads it from stderr. From here on, noise is dropped.
    serve, load = _role(program)
    os.dup2(1, 2)
    failure = load()
    sys.stdout.flush()
    sys.stderr.flush()
    has_namespaces = program["level"] == "namespaces"
    confinement = WorkerConfinement(program["worker_filter"], has_namespaces=has_namespaces)
    gc.freeze()  # a collection in a worker would otherwise copy every page that holds an object
    if program["role"] == "tools":
        from .tools import warm_up

        warm_up()  # only now, as it looks through all that is not frozen
        gc.freeze()
    packets.send_bytes(control, failure or b"{}")
    _fork_on_request(control, confinement, serve, has_namespaces=has_namespaces)


def _role(program: Program) -> tuple[Serve, Callable[[], bytes | None]]:
    if program["role"] == "commands":
        from . import commands

        return commands.serve, lambda: None
    from .loading import Libraries

    libraries = Libraries(program)
    if program["role"] == "tools":
        from .tools import serve
    else:
        from .sessions import serve
    return (lambda order: serve(libraries, order)), libraries.load


def _fork_on_request(
    control: socket, confinement: WorkerConfinement, serve: Serve, *, has_namespaces: bool
) -> NoReturn:
    own_pid_namespace = namespaces.open_own("pid") if has_namespaces else None
    events = select.poll()
    events.register(control, select.POLLIN)
    workers: dict[int, tuple[int, socket]] = {}  # by pidfd: pid, and the socket that its end is reported on
    while True:
        for descriptor, _ in events.poll():
            if descriptor != CHANNEL:
                events.unregister(descriptor)
                os.close(descriptor)
                _report_exit(*workers.pop(descriptor))
                continue
            try:
                order, (report_descriptor, *handles) = packets.expect(control, ForkWorker)
            except EOFError:
                os._exit(0)
            report = socket(fileno=report_descriptor)
            pid_namespace = [handles.pop(_FIRST_TO_JOIN)] if has_namespaces else []
            pid = _fork_into(pid_namespace, own_pid_namespace)
            if pid == 0:
                _live_as_worker(confinement, handles, serve, order)
            packets.close_all([*pid_namespace, *handles])
            if pid is None:
                report.close()
                continue
            handle = open_pidfd(pid)
            workers[handle] = (pid, report)
            events.register(handle, select.POLLIN)
            _tell(report, b"+", [handle])


def _fork_into(pid_namespace: list[int], own_pid_namespace: int | None) -> int | None:
    """Fork into a cell's pid namespace. None if the cell has gone, or there is no room for a process."""
    try:
        for namespace in pid_namespace:
            namespaces.join(namespace)
        pid: int | None = os.fork()
    except OSError:
        pid = None
    if pid != 0 and own_pid_namespace:
        namespaces.join(own_pid_namespace)
    return pid


def _live_as_worker(
    confinement: WorkerConfinement, handles: list[int], serve: Serve, order: ForkWorker
) -> NoReturn:
    try:
        confinement.confine(handles, order.workspace, order.variables)
        serve(order)
    except EOFError:
        pass  # the supervisor has no use for this worker
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(70)


def _report_exit(pid: int, report: socket) -> None:
    _, status, usage = os.wait4(pid, 0)
    _tell(report, EXIT_REPORT.pack(status, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024), [])
    report.close()


def _tell(report: socket, data: bytes, descriptors: list[int]) -> None:
    try:
        packets.send_bytes(report, data, descriptors)
    except OSError:
        report.close()  # the supervisor, if it still waits, then gives this worker up
