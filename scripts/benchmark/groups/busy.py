"""Calls from an asyncio host whose loop is never idle."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path
from time import perf_counter

from ..contenders.ours import on_loop
from ..contenders.task import ECHO, ECHOED, SMALL_CALL, SMALL_VALUE, STEP_VALUE, Task
from ..model import PACE, Contender, Measured, Work
from ..targets import within

_PLAIN = "a plain subprocess"

Once = Callable[[], Awaitable[object]]


def busy(_: Path) -> Iterator[Work]:
    ours = {
        "a call": (SMALL_CALL, SMALL_VALUE),
        "a command": (ECHO, ECHOED),
        "a step": (Task("step"), STEP_VALUE),
    }
    for slice_ms in (0.05, 2):
        beside = partial(_beside_a_busy_task, slice_ms / 1000)
        contenders = [Contender(_PLAIN, partial(beside, _plain_subprocess, ECHOED), "asyncio", "floor")]
        for name, (task, answer) in ours.items():
            contenders.append(Contender(name, partial(beside, partial(on_loop, task), answer), "asyncio"))
        targets = [within(2, _PLAIN, who=name) for name in ours]
        yield Work(
            f"Beside an asyncio task that yields every {slice_ms:g} ms", True, contenders, targets, 1.6
        )


@asynccontextmanager
async def _plain_subprocess() -> AsyncIterator[Once]:
    async def once() -> bytes:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(*ECHO.argv, stdout=pipe, stderr=pipe)
        return (await process.communicate())[0]

    if sys.version_info < (3, 12):  # whose default waits on a thread, which would starve
        (watcher := asyncio.PidfdChildWatcher()).attach_loop(asyncio.get_running_loop())
        asyncio.set_child_watcher(watcher)
    yield once


@asynccontextmanager
async def _beside_a_busy_task(
    seconds: float, opening: Callable[[], AbstractAsyncContextManager[Once]], expected: object
) -> AsyncIterator[Once]:
    async def spin() -> None:
        while True:
            end = perf_counter() + seconds
            while perf_counter() < end:
                pass
            await asyncio.sleep(0)

    async def once() -> Measured:
        """The task runs only during samples, so that it takes no core from the other contenders."""
        task, values = asyncio.create_task(spin()), []
        try:
            for _ in range(5):
                await asyncio.sleep(PACE)
                began = perf_counter()
                answer = await use()
                values.append(perf_counter() - began)
            return Measured(values, answer == expected)
        finally:
            task.cancel()

    async with opening() as use:
        yield once
