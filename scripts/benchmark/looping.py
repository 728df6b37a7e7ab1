"""Takes a contender's turns on trio or asyncio, and watches for stalls of the event loop."""

from __future__ import annotations

import gc
from collections.abc import Awaitable, Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from time import perf_counter

import anyio
from anyio.abc import TaskGroup, TaskStatus

from .hosting import record
from .model import Contender, Figures, Turn

_BEAT = 0.001
_LEAD_IN = 0.02  # uses up the workers that were forked between turns, which would flatter a rate


def serve(contender: Contender, expected: object, first: Turn, link: Connection) -> None:
    async def main() -> None:
        async with anyio.create_task_group() as tasks:
            pulse = await _Pulse.start(tasks, first)
            opened, turn = perf_counter(), first
            async with contender.open() as once:
                while turn:
                    if turn.seconds and not turn.period:
                        await _take(replace(turn, seconds=_LEAD_IN), once, expected)
                    figures = await _take(turn, once, expected)
                    figures.opening = perf_counter() - opened
                    figures.stall = await pulse.stop() if pulse else None
                    link.send(figures)
                    await anyio.wait_readable(link.fileno())  # the sandbox's own tasks run meanwhile
                    turn = link.recv()
                    pulse = await _Pulse.start(tasks, turn)

    anyio.run(main, backend=contender.loop)


async def _take(turn: Turn, once: Callable[[], Awaitable[object]], expected: object) -> Figures:
    async def call_repeatedly() -> None:
        while True:
            began = perf_counter()
            record(figures, began, await once(), expected)
            if (rest := began + turn.period - perf_counter()) > 0:
                await anyio.sleep(rest)
            if perf_counter() >= start + turn.seconds:
                return

    figures, start = Figures(), perf_counter()
    async with anyio.create_task_group() as callers:
        for _ in range(turn.callers):
            callers.start_soon(call_repeatedly)
            await (
                anyio.lowlevel.checkpoint()
            )  # starting hundreds in one go would be a stall of our own making
    figures.elapsed = perf_counter() - start
    return figures


class _Pulse:
    """A task that asks to wake every millisecond, and notes how late it is."""

    def __init__(self) -> None:
        self._longest = 0.0
        self._is_wanted = True
        self._stopped = anyio.Event()

    @classmethod
    async def start(cls, tasks: TaskGroup, turn: Turn | None) -> _Pulse | None:
        if not (turn and turn.watches_loop):
            return None
        gc.collect()  # or the one that this process owes for its own imports would fall due
        pulse = cls()
        await tasks.start(pulse._beat)
        return pulse

    async def _beat(self, task_status: TaskStatus[None]) -> None:
        task_status.started()
        while self._is_wanted:
            due = perf_counter() + _BEAT
            await anyio.sleep(_BEAT)
            self._longest = max(self._longest, perf_counter() - due)
        self._stopped.set()

    async def stop(self) -> float:
        self._is_wanted = False
        await self._stopped.wait()
        return self._longest
