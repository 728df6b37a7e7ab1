"""The loop of a worker that keeps the user's modules loaded for a session's tool calls."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from ..wire import codec
from . import pools, shutdown
from .channel import Channel
from .failures import describe_failure
from .inputs import apply_inputs
from .interrupts import Interrupts, cancel_tasks
from .open_files import OpenFiles

_READY = b'{"type":"saved","steps":%d,"obstacle":"tools","children":1}'

Call = Callable[[str, bytes, Callable[[Coroutine[Any, Any, Any]], Any]], bytes]


class KeptTools:
    """Speaks the protocol of `sessions.serve`. A call that has to be stopped is interrupted."""

    def __init__(self, channel: Channel, workspace: str, call: Call) -> None:
        self._channel = channel
        self._workspace = workspace
        self._call = call
        self._interrupts = Interrupts()
        self._open_files = OpenFiles()
        self._loop: Any = (
            None  # one for all calls, since a browser or a pool belongs to the loop that made it
        )
        self._earlier_tasks: set[Any] = set()

    def serve(self) -> NoReturn:
        channel, calls = self._channel, 0
        channel.asking.acquire()  # a thread's question to the host waits for the next call
        while True:
            self._interrupts.prepare()
            self._earlier_tasks = self._tasks()
            channel.send(_READY % calls)
            request, _ = channel.receive()
            channel.send(apply_inputs(request, self._workspace) or self._run(request))
            if channel.receive()[0].get("interrupted"):
                self._tidy_up()
            calls += 1

    def _run(self, request: dict[str, Any]) -> bytes:
        self._channel.asking.release()
        try:
            self._interrupts.enter_step()
            reply = self._call(request["tool"], request["params"], self._run_on_the_loop)
            self._interrupts.leave_step()
        except KeyboardInterrupt as error:  # before the tool ran, or while its result was encoded
            self._interrupts.leave_step()
            reply = codec.encode(describe_failure("raised", error))
        shutdown.flush_output()
        if os.getpid() != self._channel.owner:
            os._exit(0)  # a fork that has returned from the tool too
        self._channel.asking.acquire()
        self._open_files.flush()
        return reply

    def _run_on_the_loop(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        if self._loop is None or self._loop.is_closed():
            self._loop = sys.modules["asyncio"].new_event_loop()
        return self._loop.run_until_complete(coroutine)

    def _tasks(self) -> set[Any]:
        return sys.modules["asyncio"].all_tasks(self._loop) if self._loop else set()

    def _tidy_up(self) -> None:
        """End what an interrupted call has left running. If it will not end, a new worker takes over."""
        cancel_tasks(self._loop, self._tasks() - self._earlier_tasks)
        if (threads := self._interrupts.stop_threads()) is None:
            os._exit(1)
        self._open_files.flush()
        self._channel.send(b'{"type":"stopped"}')
        self._channel.receive()  # by now the cell has killed the call's processes
        pools.restart_after_interrupt(threads)
