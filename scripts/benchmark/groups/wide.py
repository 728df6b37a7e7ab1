"""Every feature through every interface at both levels, and small inputs beside large ones."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from operator import mul
from pathlib import Path

from ..contenders import over_mcp
from ..contenders.ours import blocking, cavetrio, command_line
from ..contenders.task import ECHO, ECHOED, SMALL_CALL, SMALL_VALUE, STEP_VALUE, Task
from ..contenders.tunnels import PONG, origin
from ..model import Contender, Work
from ..targets import never_stalls, within

INTERFACES = "trio", "asyncio", "blocking", "CLI", "MCP"
SIZES = SMALL, LARGE = "small", "large"

_LEVELS = "namespaces", "landlock"
_LOOPS = "trio", "asyncio"
_STALL = 0.005
_FLAT = 1.5  # how much dearer a call may be when its own work is the same
_FILES_IN_A_FOLDER = 100
_TEXT, _REFUSED = "text", "refused"


def wide(folder: Path) -> Iterator[Work]:
    with origin() as port:
        yield from _features(folder, port)
    yield from _scales(folder)


def _at(level: str, task: Task) -> Task:
    return replace(task, policy={**(task.policy or {}), "isolation": level})


def _features(folder: Path, port: int) -> Iterator[Work]:
    guarded = _grant(folder / "granted", 10)
    workspace = folder / "granted/0"
    in_workspace = replace(
        guarded,
        params={"paths": ["1.txt"]},
        policy={"filesystem": {"workspaces": [str(workspace)]}},
        arguments={"workspace": workspace},
    )
    reaching = Task(
        "call", "dialling", "reach", {"port": port}, policy={"network": {"allow": [f"127.0.0.1:{port}"]}}
    )
    learning = replace(guarded, kind="learn", params={"paths": [str(workspace / "1.txt")]})
    features = (
        ("tool call", SMALL_CALL, SMALL_VALUE),
        ("command", ECHO, ECHOED),
        ("session step", Task("step"), STEP_VALUE),
        ("stream of 10 events", Task("stream", "carrying", "report", {"times": 10}), list(range(1, 11))),
        ("call through the proxy", reaching, PONG),
        ("`workspace=`", in_workspace, [_TEXT]),
        ("deny globs", guarded, [_TEXT, _REFUSED]),
        ("stage 10 files, call, close", replace(_sources(folder / "staged", 10), kind="open"), 42),
        ("`learn`", learning, [_TEXT]),
    )
    for (title, plain, expected), level in product(features, _LEVELS):
        task, contenders, targets = _at(level, plain), [], []
        if task.kind != "learn":
            contenders += [cavetrio(task, loop, loop) for loop in _LOOPS]
            contenders.append(Contender("blocking", partial(blocking, task)))
            contenders.append(Contender("MCP", partial(over_mcp.sandboxed, task), "asyncio"))
            targets.append(never_stalls(_STALL, *_LOOPS))
        if task.kind not in ("step", "stream"):
            contenders.append(Contender("CLI", partial(command_line, task)))
        yield Work(f"{title}, {level}", expected, contenders, targets, seconds=0.3, watches_loop=True)


def _scales(folder: Path) -> Iterator[Work]:
    def pair(
        title: str,
        tasks: list[Task],
        expected: object,
        opening: float,
        call: float,
        callers: int = 1,
        held: int = 0,
    ) -> Iterator[Work]:
        """`opening` and `call` are how many times dearer the large input may make each."""
        targets = [
            within(opening, SMALL, who=LARGE, measure="opening", claim=f"opens within {opening:g} times"),
            within(call, SMALL, who=LARGE, measure="cost", claim=f"calls within {call:g} times"),
            never_stalls(_STALL, *SIZES),
        ]
        for level, loop in product(_LEVELS, _LOOPS):
            small, large = (
                cavetrio(_at(level, task), size, loop) for size, task in zip(SIZES, tasks, strict=True)
            )
            contenders = [small, replace(large, before=partial(mul, b"x", held))]
            many = {SMALL: 1, LARGE: callers}
            yield Work(
                f"{title}, {level}, {loop}", expected, contenders, targets, 0.4, 0, many, watches_loop=True
            )

    tasks = [_sources(folder / f"sources-{count}", count) for count in (10, 5000)]
    yield from pair("10 and 5,000 source files", tasks, 42, 500, _FLAT)
    tasks = [_tools(folder / f"tools-{count}", count) for count in (1, 200)]
    yield from pair("1 and 200 tools", tasks, 7, 200, _FLAT)
    yield from pair("1 and 500 callers", [SMALL_CALL] * 2, SMALL_VALUE, _FLAT, _FLAT, callers=500)
    tasks = [_grant(folder / f"grant-{count}", count) for count in (10, 200_000)]
    yield from pair("grant of 10 and 200,000 files", tasks, [_TEXT, _REFUSED], 20_000, _FLAT)
    yield from pair("host that holds 0 and 4 GB", [SMALL_CALL] * 2, SMALL_VALUE, _FLAT, _FLAT, held=4 * 10**9)


def _sources(folder: Path, count: int) -> Task:
    """Every file is in the import graph, but a call loads just one, so its own work does not grow."""
    (folder / "parts").mkdir(parents=True)
    for index in range(count - 1):
        imports = "".join(
            f"    import parts.part{each}\n" for each in (2 * index + 1, 2 * index + 2) if each < count - 1
        )
        functions = "".join(f"def scale{each}(value):\n    return value * {each}\n" for each in range(10))
        (folder / f"parts/part{index}.py").write_text(f"def later():\n{imports}    pass\n{functions}")
    (folder / "many_tools.py").write_text(
        "from cavetrio import tool\nimport parts.part0\n"
        "@tool\ndef first() -> int:\n    return parts.part0.scale6(7)\n"
    )
    return Task("call", "many", "first", folder=folder)


def _tools(folder: Path, count: int) -> Task:
    folder.mkdir()
    tools = (
        f"@tool\ndef add{each}(value: int) -> int:\n    return value + {each}\n" for each in range(count)
    )
    (folder / "many_tools.py").write_text("from cavetrio import tool\n" + "".join(tools))
    return Task("call", "many", "add0", {"value": 7}, folder=folder)


def _grant(folder: Path, count: int) -> Task:
    """One file is denied whatever the count, so that the size of the tree is all that differs."""
    for index in range(count):
        group, name = divmod(index, _FILES_IN_A_FOLDER)
        if name == 0:
            (folder / str(group)).mkdir(parents=True)
        open(f"{folder}/{group}/{name}.txt", "x").close()
    paths = [folder / "0/1.txt", folder / "0/key.pem"]
    for path in paths:
        path.write_text(_TEXT)
    policy = {"filesystem": {"read": [str(folder)], "deny": ["**/*.pem", "**/secrets/*"]}}
    return Task("call", "carrying", "read_each", {"paths": list(map(str, paths))}, policy=policy)
