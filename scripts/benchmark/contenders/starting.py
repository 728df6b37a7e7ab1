"""Contenders for what happens before the first call."""

from __future__ import annotations

import pkgutil
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from importlib import import_module
from pathlib import Path
from time import perf_counter

from cavetrio import open_sandbox
from cavetrio.supervisor.setup import Options, prepare

from ..model import Measured


def import_everything() -> None:
    """The targets are for the time after imports, and cavetrio puts many of those off."""
    for name in ("cavetrio.policy", "cavetrio.staging", "cavetrio.supervisor"):
        for module in pkgutil.walk_packages(import_module(name).__path__, f"{name}."):
            import_module(module.name)
    for name in ("cavetrio.api.trio_host", "cavetrio.loops.with_trio", "pyseccomp", "ruamel.yaml"):
        import_module(name)


@asynccontextmanager
async def opening(entry: str) -> AsyncIterator[Callable[[], Awaitable[Measured]]]:
    """Until the tools are listed, which takes a worker. The answer is their names, as a line."""

    async def once() -> Measured:
        began = perf_counter()
        async with open_sandbox(entry) as box:
            return Measured([perf_counter() - began], f"{' '.join(box.tools)}\n".encode())

    yield once


@contextmanager
def compiling(policy: Path, grants: int) -> Iterator[Callable[[], bool]]:
    """Read the file, and compile the plans for tools, commands and sessions."""

    def once() -> bool:
        plans = prepare(Options(policy=policy)).plans.values()
        return {len(plan.rules.read) for plan in plans} == {grants}

    yield once
