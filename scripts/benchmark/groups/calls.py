"""Tool calls."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..contenders import over_mcp
from ..contenders.floors import floor, forking
from ..contenders.ours import blocking, cavetrio
from ..contenders.peers import BUBBLEWRAP, MONTY, NONO, RUNTIME, SANDLOCK, SANDLOCK_FORK, peers
from ..contenders.task import SMALL_CALL, SMALL_VALUE, Task
from ..model import US, Contender, Work
from ..targets import adds_under, faster, steady, within

_ON_CPYTHON = NONO, BUBBLEWRAP, SANDLOCK, SANDLOCK_FORK, RUNTIME
_beats_all = partial(faster, label="the fastest peer on CPython")


def calls(_: Path) -> Iterator[Work]:
    def field(task: Task, *more: str) -> list[Contender]:
        return [cavetrio(task), *peers(task, *_ON_CPYTHON, *more), floor("bare fork", forking, task)]

    small = partial(Work, expected=SMALL_VALUE, contenders=field(SMALL_CALL, MONTY))
    targets = [_beats_all(20, *_ON_CPYTHON), steady(3), faster(8, NONO, BUBBLEWRAP)]
    yield small("Small tool call, one every 20 ms", targets=targets, seconds=3, is_charted=True)
    yield small(
        "Small tool call, back to back", targets=[_beats_all(12, *_ON_CPYTHON)], seconds=1.2, period=0
    )
    targets = [_beats_all(8, *_ON_CPYTHON, measure="cost")]
    yield small("Small tool calls, 8 callers", targets=targets, seconds=1.6, period=0, callers=8)
    task = Task("call", "frames", "totals", {"keys": ["a", "b", "a"], "values": [1, 2, 3]})
    targets = [_beats_all(50, *_ON_CPYTHON), faster(25, NONO, BUBBLEWRAP)]
    yield Work("pandas call, one every 20 ms", {"a": 4, "b": 2}, field(task), targets, 1.2, is_charted=True)
    task, fastest = replace(task, tool="spread"), SANDLOCK_FORK
    contenders = [cavetrio(task), *peers(task, fastest), floor("bare fork", forking, task)]
    title = "pandas call with other operations, one every 50 ms"
    yield Work(title, {"A": 2, "B": 2}, contenders, [_beats_all(50, fastest)], 1.6, period=0.05)


def interfaces(_: Path) -> Iterator[Work]:
    contenders = [
        cavetrio(SMALL_CALL, "trio"),
        cavetrio(SMALL_CALL, "asyncio", "asyncio"),
        Contender("blocking", partial(blocking, SMALL_CALL)),
    ]
    targets = [adds_under(0.0002, "trio", who="asyncio"), adds_under(0.0003, "trio", who="blocking")]
    yield Work("Small tool call, by interface", SMALL_VALUE, contenders, targets, seconds=2.4)


def levels(_: Path) -> Iterator[Work]:
    names = "namespaces", "landlock"
    contenders = [cavetrio(replace(SMALL_CALL, policy={"isolation": name}), name) for name in names]
    work = partial(Work, expected=SMALL_VALUE, contenders=contenders)
    targets = [within(1.5, "namespaces", who="landlock")]
    yield work("Small tool call, by level, one every 20 ms", targets=targets, seconds=2.4)
    yield work("Small tool call, by level, back to back", targets=targets, seconds=1.2, period=0)


def mcp(_: Path) -> Iterator[Work]:
    plain = "an unsandboxed server"
    contenders = [
        Contender(US, partial(over_mcp.sandboxed, SMALL_CALL), "asyncio"),
        Contender(plain, partial(over_mcp.unsandboxed, SMALL_CALL), "asyncio", "floor"),
    ]
    yield Work("MCP tool call, one every 20 ms", SMALL_VALUE, contenders, [within(1.5, plain)], seconds=3)
