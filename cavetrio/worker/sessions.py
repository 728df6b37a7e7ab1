"""A worker that runs one step after another, and keeps a sleeping copy of itself from before each."""

from __future__ import annotations

import os
import signal
import sys
import threading
from _socket import socket
from contextlib import suppress
from typing import Any, NoReturn

from ..linux import prctl
from ..wire import layout, packets
from ..wire.frames import CHANNEL
from . import shutdown
from .channel import STARTED, Channel
from .inputs import apply_inputs
from .loading import Libraries
from .steps import Interpreter

# Threads of these pools do not survive a fork, and the library waits for them for ever.
_FATAL_THREADS = ("polars", "rayon", "tokio", "async-executor")


def serve(libraries: Libraries, options: dict[str, Any]) -> NoReturn:
    channel = Channel()
    libraries.reseed()
    shutdown.forget_template_hooks()
    interpreter = Interpreter()
    opening, (rescue,) = channel.receive()
    os.environ.update(opening["env"])
    saver = _Saver(socket(fileno=rescue))
    steps = 0
    # Between steps the channel is ours: a thread's question to the host waits for the next step.
    channel.asking.acquire()
    while True:
        if saver.save():
            channel = channel.reopen()
            continue
        channel.send(b'{"type":"saved","steps":%d}' % steps)
        request, _ = channel.receive()
        reply = apply_inputs(request, options["workspace"])
        if reply is None:
            channel.send(STARTED)
            channel.asking.release()
            reply = interpreter.run(request["code"], request["room"])
            shutdown.flush_output()
            if os.getpid() != channel.owner:
                os._exit(0)  # a fork that has run to the end of the step
            channel.asking.acquire()
        channel.send(reply)
        steps += 1


class _Saver:
    def __init__(self, rescue: socket) -> None:
        self._rescue = rescue
        self._copy = 0

    def save(self) -> bool:
        """Replace the sleeping copy. Returns False here, and True in the copy if it is ever woken."""
        # The old one goes first: where subprocesses are not allowed, only a lone process may fork.
        if self._copy:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._copy, signal.SIGKILL)
                os.waitpid(self._copy, 0)
        self._copy = 0
        if _has_fatal_threads():
            return False
        # What a fork shares or resets, rather than copies.
        positions = _file_positions()
        random = sys.modules.get("random")
        random_state = random and random.getstate()
        prctl.set_name(layout.SAVED_STATE)
        try:
            copy = os.fork()
        except OSError:
            copy = (
                -1
            )  # the step's own processes are in the way; if it comes to a rollback, the session is lost
        if copy == 0:
            self._sleep_until_needed()
        prctl.set_name("python")
        if copy != 0:
            self._copy = max(copy, 0)
            return False
        for descriptor, position in positions.items():
            os.lseek(descriptor, position, os.SEEK_SET)
        if random:
            random.setstate(random_state)
        _forget_dead_threads()
        return True

    def _sleep_until_needed(self) -> None:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ALL_SIGNALS)  # a step may signal its process group
        try:
            _, (channel,) = packets.receive_bytes(self._rescue, 1)
        except BaseException:
            os._exit(0)
        os.dup2(channel, CHANNEL, inheritable=False)
        os.close(channel)
        while signal.sigtimedwait(_ALL_SIGNALS, 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


_ALL_SIGNALS = [int(each) for each in signal.valid_signals()]


def _has_fatal_threads() -> bool:
    threads = os.listdir("/proc/self/task")
    for thread in threads[1:]:
        with suppress(OSError), open(f"/proc/self/task/{thread}/comm", errors="replace") as name:
            if name.read().startswith(_FATAL_THREADS):
                return True
    return False


def _file_positions() -> dict[int, int]:
    positions = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            if descriptor > CHANNEL:
                positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
        except OSError:
            continue  # not a file
    return positions


def _forget_dead_threads() -> None:
    """An executor would hand its work to threads that the fork left behind."""
    if executors := sys.modules.get("concurrent.futures.thread"):
        import gc

        for each in gc.get_objects():
            if issubclass(type(each), executors.ThreadPoolExecutor):
                each._threads, each._idle_semaphore = set(), threading.Semaphore(0)
