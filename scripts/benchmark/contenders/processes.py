"""Contenders that look at processes: how soon they are gone, and what they cost while they wait."""

from __future__ import annotations

import os
import re
import select
import signal
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from time import perf_counter

import trio
from process_tree import descendants

from cavetrio import Sandbox, open_sandbox

from ..model import Measured
from .task import FIRST_STEP, SMALL_CALL

Once = Callable[[], Awaitable[Measured]]

_QUIET = 0.02  # for what has just started to fall asleep
_IDLE = 2  # seconds; long enough to catch what wakes only now and then


def _field(pid: int, file: str, name: str) -> str:
    with suppress(OSError):
        if found := re.search(rf"^{name}:\s*(\S+)", Path(f"/proc/{pid}/{file}").read_text(), re.MULTILINE):
            return found[1]
    return ""


def _tree(size: int) -> list[str]:
    return ["sh", "-c", "sleep 30 & " * (size - 1) + "exec sleep 30"]


def _sleepers() -> list[int]:
    return [pid for pid in descendants() if _field(pid, "status", "Name") == "sleep"]


def _count_gone(handles: list[int]) -> int:
    gone = len(select.select(handles, [], [], 0)[0])
    for handle in handles:
        os.close(handle)
    return gone


@asynccontextmanager
async def cancelling(size: int) -> AsyncIterator[Once]:
    """The answer is how many of the processes had exited when the cancellation came through."""

    async def once() -> Measured:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(box.run, _tree(size))
            while len(_sleepers()) < size:
                await trio.sleep(_QUIET)
            handles = [os.pidfd_open(pid) for pid in _sleepers()]
            await trio.sleep(_QUIET)
            began = perf_counter()
            nursery.cancel_scope.cancel()
        return Measured([perf_counter() - began], _count_gone(handles))

    async with open_sandbox() as box:
        yield once


@contextmanager
def killing(size: int) -> Iterator[Callable[[], Measured]]:
    def once() -> Measured:
        with subprocess.Popen(_tree(size), process_group=0) as leader:
            while len(_sleepers()) < size:
                time.sleep(_QUIET)
            handles = [os.pidfd_open(pid) for pid in _sleepers()]
            time.sleep(_QUIET)
            began = perf_counter()
            os.killpg(leader.pid, signal.SIGKILL)
            for handle in handles:
                select.select([handle], [], [])
        return Measured([perf_counter() - began], _count_gone(handles))

    yield once


@asynccontextmanager
async def _resting() -> AsyncIterator[Sandbox]:
    """A sandbox that has had 8 callers, and has finished replacing their workers."""
    async with open_sandbox(SMALL_CALL.entry) as box:
        async with trio.open_nursery() as nursery:
            for _ in range(8):
                nursery.start_soon(box.call, SMALL_CALL.tool, SMALL_CALL.params)
        await trio.sleep(0.5)
        yield box


@asynccontextmanager
async def weighing(part: str) -> AsyncIterator[Once]:
    """The answer is whether several waiting workers were found."""

    async def once() -> Measured:
        pids = descendants()
        sizes = {pid: int(_field(pid, "smaps_rollup", "Pss") or 0) * 1024 for pid in pids}
        # A worker adds a filter to those that it inherits, so no other process has as many.
        filters = {pid: int(_field(pid, "status", "Seccomp_filters") or 0) for pid in pids}
        workers = [sizes[pid] for pid in pids if filters[pid] == max(filters.values())]
        total = sum(sizes.values())
        values = {"worker": workers, "share": [total / len(workers)], "all": [total]}[part]
        return Measured(values, 1 < len(workers) < len(pids))

    async with _resting():
        yield once


@asynccontextmanager
async def idling(*, with_session: bool) -> AsyncIterator[Once]:
    """The answer is whether the sandbox still had its processes."""

    def spent() -> float:
        tasks = (each for pid in pids for each in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9

    async def once() -> Measured:
        before, own_before = spent(), time.process_time()
        await trio.sleep(_IDLE)
        own = time.process_time() - own_before
        return Measured([(own + spent() - before) / _IDLE], descendants() == pids)

    async with _resting() as box, AsyncExitStack() as stack:
        if with_session:
            await (await stack.enter_async_context(box.session())).exec(FIRST_STEP)
            await trio.sleep(0.5)
        pids = descendants()
        yield once
