"""Sessions: opening one, and its steps, shell, tools, files and ports."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..contenders import sessions as parts
from ..contenders.floors import floor, spawning
from ..contenders.ours import cavetrio
from ..contenders.peers import JUPYTER, MONTY, peers
from ..contenders.task import ECHO, ECHOED, SMALL_CALL, SMALL_VALUE, STEP_VALUE, Task, command
from ..guest.answering import RESPONSE
from ..model import US, Contender, Work
from ..targets import faster, within

_OUTSIDE = "no sandbox"


def sessions(_: Path) -> Iterator[Work]:
    task = Task("step")
    contenders = [cavetrio(task), *peers(task, MONTY, JUPYTER)]
    targets = [faster(1, MONTY), faster(5, JUPYTER)]
    yield Work("Session step, one every 20 ms", STEP_VALUE, contenders, targets, seconds=3, is_charted=True)
    yield from _opening()
    yield _shell_line()

    calling = partial(parts.later_use, parts.call_tool, entry=SMALL_CALL.entry)
    contenders = [Contender("`session.call`", calling, "trio"), cavetrio(SMALL_CALL, "`box.call`")]
    yield Work("Small tool call in a session, one every 20 ms", SMALL_VALUE, contenders)
    yield from _files()

    contenders = [
        Contender(US, parts.through_exposed_port, "trio"),
        Contender(_OUTSIDE, parts.to_direct_port, "trio", "floor"),
    ]
    yield Work("Request to an exposed port, on a new connection", RESPONSE, contenders)


def _opening() -> Iterator[Work]:
    plain = "a plain command"
    contenders = [
        Contender(US, partial(parts.first_use, parts.run_command), "trio"),
        cavetrio(ECHO, plain),
        floor(_OUTSIDE, spawning, ECHO),
    ]
    # A longer period than usual, so that closing one session is over before the next is opened.
    work = partial(Work, period=0.05)
    yield work("New session and its first command, one every 50 ms", ECHOED, contenders, [within(3, plain)])
    contenders = [Contender(US, partial(parts.first_use, parts.run_step), "trio")]
    yield work("New session and its first step, one every 50 ms", STEP_VALUE, contenders)


def _shell_line() -> Work:
    line, bash = partial(parts.later_use, parts.run_line), "`bash -c` with no sandbox"
    ours = [
        Contender(US, line, "trio"),
        Contender(f"{US} at the landlock level", partial(line, "landlock"), "trio"),
        Contender(f"{US} under asyncio", line, "asyncio"),
        Contender(f"{US}, blocking", parts.blocking_line),
    ]
    contenders = [*ours, floor(bash, spawning, command("bash", "-c", parts.LINE))]
    targets = [faster(2, bash, who=each.name) for each in ours]
    return Work("Shell line, one every 20 ms", ECHOED, contenders, targets)


def _files() -> Iterator[Work]:
    for label, size in (("1 KB", 1000), ("10 MB", 10_000_000)):
        for operation in ("write", "read"):
            contenders = [
                Contender(US, partial(parts.moving_file, operation, size), "trio"),
                floor(_OUTSIDE, parts.moving_file_directly, operation, size),
            ]
            yield Work(f"`files.{operation}` of {label}", size, contenders, seconds=1.2)
