"""A worker that runs one step after another, and keeps a sleeping copy of itself from before each."""

from __future__ import annotations

import marshal
import os
from _socket import socket
from typing import NoReturn

from ..wire.keeper_messages import ForkWorker
from . import pools, shutdown
from .channel import STARTED, Channel
from .inputs import apply_inputs
from .installs import Installs
from .interrupts import Interrupts
from .loading import Libraries
from .open_files import OpenFiles
from .snapshot import Snapshot
from .steps import StepRunner

_REHEARSAL = marshal.dumps({"code": "x", "room": 1 << 20, "files": {}})


def serve(libraries: Libraries, order: ForkWorker) -> NoReturn:
    channel = Channel()
    libraries.adopt()
    opening, (rescue,) = channel.receive()
    installs = Installs(opening["venv"])  # first, so that a PATH in `env=` stands
    if refused := libraries.environment.apply(opening):
        channel.finish(refused)
    interrupts = Interrupts()
    runner, open_files, snapshot = (
        StepRunner(interrupts, installs),
        OpenFiles(),
        Snapshot(socket(fileno=rescue)),
    )
    steps = 0
    # Between steps the channel is ours: a thread's question to the host waits for the next step.
    channel.asking.acquire()
    while True:
        if snapshot.replace():
            channel = channel.reopen()
            continue
        interrupts.prepare()
        channel.send(snapshot.report(steps))
        # After a fork, each page that is written costs a fault. Better now than during the step.
        apply_inputs(marshal.loads(_REHEARSAL), order.workspace)
        runner.rehearse()
        open_files.flush()
        request, _ = channel.receive()
        could_refuse = bool(request["files"])  # otherwise the supervisor takes the step as started
        reply = apply_inputs(request, order.workspace)
        if reply is None:
            if could_refuse:
                channel.send(STARTED)
            channel.asking.release()
            reply = runner.run(request["code"], request["room"])
            if os.getpid() != channel.owner:
                shutdown.flush_output()
                os._exit(0)  # a fork that has run to the end of the step
            channel.asking.acquire()
            open_files.flush()
        channel.send(reply)
        del request, reply
        # Until the supervisor says that the step stands, the copy may still be needed.
        if channel.receive()[0].get("interrupted"):
            _tidy_up(channel, runner, interrupts, open_files)
        steps += 1


def _tidy_up(channel: Channel, runner: StepRunner, interrupts: Interrupts, open_files: OpenFiles) -> None:
    """End what an interrupted step has left running. If it will not end, the copy takes over."""
    if runner.has_ignored_interrupt:
        os._exit(1)
    runner.cancel_tasks()
    if (threads := interrupts.stop_threads()) is None:
        os._exit(1)
    open_files.flush()
    channel.send(b'{"type":"stopped"}')
    channel.receive()  # by now the cell has killed the step's processes
    pools.restart_after_interrupt(threads)
