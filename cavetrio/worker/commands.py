"""A worker that starts one command and reports how it ended, or else becomes a session's launcher.

It runs none of the user's code itself.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
from _socket import socket

from ..linux import prctl
from ..wire import packets
from ..wire.keeper_messages import ForkWorker
from . import programs
from .channel import Channel
from .inputs import apply_inputs
from .launcher import Launcher
from .programs import EncodedVariables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_ENVIRONMENT = dict(os.environb)
_NEVER_OPEN = 63
_SIGNALS = _signal.valid_signals()


def serve(order: ForkWorker) -> NoReturn:
    channel = Channel()
    prctl.adopt_orphans()  # so that having no children means that nothing is left
    # A script's `pkill python` is meant for its own processes.
    prctl.set_name("cavetrio")
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _SIGNALS)
    variables = _ENVIRONMENT | programs.encoded(order.variables)
    if not channel.has_message():
        _rehearse(channel, variables)
    request, descriptors = channel.receive()
    if "argv" not in request:
        Launcher(socket(fileno=descriptors[0]), order.workspace, variables, request["venv"]).serve()
    channel.finish(apply_inputs(request, order.workspace) or _run(request, descriptors, variables))


def _rehearse(channel: Channel, variables: EncodedVariables) -> None:
    """Run through a command's steps, so that the page faults of a new process are paid before the call."""
    channel.rehearse()
    programs.find(b"/", b"")
    try:
        programs.spawn(
            b"/", [b"/"], variables | programs.encoded({}), [_NEVER_OPEN]
        )  # it fails before its exec
    except OSError:
        _wait_for(0)


def _run(request: dict[str, Any], descriptors: list[int], variables: EncodedVariables) -> bytes:
    """The one descriptor, if there is any, is stdin."""
    argv, streams = request["argv"], [*(descriptors or [0]), 2 if request["merge_output"] else 1]

    def spawn(program: bytes, variables: EncodedVariables) -> int:
        # Not exec: that would make the caller wait while this interpreter is torn down.
        return programs.spawn(program, argv, variables, streams)

    started = programs.start(argv[0], request["cwd"], variables, request["env"], spawn)
    if isinstance(started, bytes):
        return started
    for stdin in descriptors:
        os.dup2(stdin, 0)  # so that the cell can tell when the command waits for the host to fill it
    packets.close_all(descriptors)
    return _wait_for(started)


def _wait_for(command: int) -> bytes:
    cpu_seconds, peak_kib, ending, flags = 0.0, 0, 0, 0
    while True:
        try:
            pid, status, usage = os.wait4(-1, flags)
        except ChildProcessError:
            is_alone = True
            break
        if pid == 0:
            is_alone = False
            break
        cpu_seconds += usage.ru_utime + usage.ru_stime
        peak_kib = max(peak_kib, usage.ru_maxrss)
        if pid == command:
            ending, flags = os.waitstatus_to_exitcode(status), os.WNOHANG
    return programs.exit_frame(ending, is_alone, cpu_seconds, peak_kib)
