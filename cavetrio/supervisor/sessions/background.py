"""Serves what a session's programs do while no request is waiting for them."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress

from ... import loops
from ..links.events import EventSet
from ..links.request_writer import LARGEST_PIPE, widen
from ..transcript import OutputName, Transcript

# Seconds between reads of output that is being dropped, so that a flood costs the host little.
FLOOD_PAUSE = 0.01


class Reactor:
    """Calls a function whenever its descriptor can be read. One that returns True makes it pause."""

    def __init__(self, tasks: loops.TaskStarter) -> None:
        self._tasks = tasks
        self._events: EventSet | None = None  # made when first needed, as a session may have no use for it
        self._callbacks: dict[int, Callable[[], bool | None]] = {}

    def watch(self, descriptor: int, callback: Callable[[], bool | None]) -> None:
        if self._events is None:
            self._events = EventSet()
            self._tasks.start_soon(self._serve, self._events)
        self._events.watch(descriptor)
        self._callbacks[descriptor] = callback

    def ignore(self, descriptor: int) -> None:
        if self._callbacks.pop(descriptor, None) and self._events:
            self._events.ignore(descriptor)

    async def _serve(self, events: EventSet) -> None:
        try:
            while True:
                await loops.wait_readable(events)
                ready = [descriptor for descriptor, _ in events.poll(0)]
                if [each for each in ready if each in self._callbacks and self._callbacks[each]()]:
                    await loops.sleep(FLOOD_PAUSE)
        finally:
            events.close()


class Drains:
    """Reads pipes into transcripts, until their writers have gone."""

    def __init__(self, tasks: loops.TaskStarter) -> None:
        self._reactor = Reactor(tasks)
        self._pipes: set[int] = set()
        self._held: dict[int, Callable[[], bool]] = {}

    def adopt(self, pipe: int, name: OutputName, get_transcript: Callable[[], Transcript | None]) -> None:
        """Own a pipe. While there is no transcript it is left unread, until the next `resume`."""

        def read() -> bool:
            if (transcript := get_transcript()) is None:
                self._reactor.ignore(pipe)
                self._held[pipe] = read
                return False
            data = b""
            with suppress(OSError):  # a terminal whose programs have all gone gives EIO
                try:
                    data = os.read(pipe, LARGEST_PIPE)
                except BlockingIOError:
                    return False
            transcript.write(name, data, source=pipe)
            if not data:
                self._close(pipe)
            elif is_flood := name in transcript.truncated:
                with suppress(OSError):
                    widen(pipe)
            return bool(data) and is_flood

        self._pipes.add(pipe)
        try:
            self._reactor.watch(pipe, read)
        except OSError:
            self._close(pipe)
            raise

    def resume(self) -> None:
        while self._held:
            self._reactor.watch(*self._held.popitem())

    def _close(self, pipe: int) -> None:
        self._reactor.ignore(pipe)
        self._pipes.remove(pipe)
        os.close(pipe)

    def close(self) -> None:
        self._held.clear()
        for pipe in list(self._pipes):
            self._close(pipe)
