"""A worker that runs one step after another, and keeps a sleeping copy of itself from before each."""

from __future__ import annotations

import marshal
import os
from _socket import socket
from typing import Any, NoReturn

from . import shutdown
from .channel import STARTED, Channel
from .inputs import apply_inputs
from .loading import Libraries
from .open_files import OpenFiles
from .snapshot import Snapshot
from .steps import Interpreter

_REHEARSAL = marshal.dumps({"code": "x", "room": 1 << 20, "env": {}, "files": {}})


def serve(libraries: Libraries, options: dict[str, Any]) -> NoReturn:
    channel = Channel()
    libraries.reseed()
    opening, (rescue,) = channel.receive()
    os.environ.update(opening["env"])
    interpreter, open_files, snapshot = Interpreter(), OpenFiles(), Snapshot(socket(fileno=rescue))
    steps = 0
    # Between steps the channel is ours: a thread's question to the host waits for the next step.
    channel.asking.acquire()
    while True:
        if snapshot.replace():
            channel = channel.reopen()
            continue
        channel.send(b'{"type":"saved","steps":%d,"obstacle":"%b"}' % (steps, snapshot.obstacle.encode()))
        # After a fork, each page that is written costs a fault. Better now than during the step.
        apply_inputs(marshal.loads(_REHEARSAL), options["workspace"])
        interpreter.rehearse()
        open_files.flush()
        request, _ = channel.receive()
        could_refuse = bool(request["files"])  # otherwise the supervisor takes the step as started
        reply = apply_inputs(request, options["workspace"])
        if reply is None:
            if could_refuse:
                channel.send(STARTED)
            channel.asking.release()
            reply = interpreter.run(request["code"], request["room"])
            if os.getpid() != channel.owner:
                shutdown.flush_output()
                os._exit(0)  # a fork that has run to the end of the step
            channel.asking.acquire()
            open_files.flush()
        channel.send(reply)
        del request, reply
        channel.receive()  # until the supervisor says that the step stands, the copy may still be needed
        steps += 1
