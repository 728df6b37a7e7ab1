"""Commands: starting them, ending them, and what the sandbox costs while they run."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..contenders import processes
from ..contenders.floors import floor, spawning, spawning_in_memory
from ..contenders.ours import cavetrio, command_line
from ..contenders.peers import BUBBLEWRAP, NONO, RUNTIME, SANDLOCK, peers, runtime_command_line
from ..contenders.task import ECHO, ECHOED, command
from ..guest import jobs as guest
from ..model import US, Contender, Work
from ..targets import faster, under, within

_OUTSIDE = "no sandbox"


def commands(_: Path) -> Iterator[Work]:
    contenders = [
        cavetrio(ECHO),
        *peers(ECHO, NONO, BUBBLEWRAP, SANDLOCK, RUNTIME),
        floor(_OUTSIDE, spawning, ECHO),
    ]
    targets = [faster(3, BUBBLEWRAP), faster(2, BUBBLEWRAP), faster(1.5, NONO)]
    yield Work("`/bin/echo`, one every 20 ms", ECHOED, contenders, targets, seconds=2.5, is_charted=True)
    true = command("true")
    contenders = [
        Contender(US, partial(command_line, true)),
        Contender(RUNTIME, partial(runtime_command_line, true), side="peer"),
    ]
    yield Work("`cavetrio run -- true`, whole process", b"", contenders, [faster(1, RUNTIME)], seconds=3)


def cancelling(_: Path) -> Iterator[Work]:
    for title, size, bound in (("one process", 1, 0.003), ("a tree of 50", 50, 0.02)):
        contenders = [
            Contender(US, partial(processes.cancelling, size), "trio"),
            floor("kill and wait", processes.killing, size),
        ]
        yield Work(f"Cancel to all gone, {title}", size, contenders, [under(bound)])


def jobs(folder: Path) -> Iterator[Work]:
    source = Path(guest.__file__).read_text()
    compute, churn = (
        command(sys.executable, "-I", "-S", "-c", source, name) for name in ("compute", "churn")
    )
    computed, churned = b"%d\n" % sum(range(guest.STEPS)), b"%d\n" % (guest.FOLDERS * guest.FILES)
    close, landlock = within(1.05, _OUTSIDE), f"{US} at the landlock level"
    both_close = [close, within(1.05, _OUTSIDE, who=landlock)]

    at_landlock = replace(compute, policy={"isolation": "landlock"})
    contenders = [cavetrio(compute), cavetrio(at_landlock, landlock), floor(_OUTSIDE, spawning, compute)]
    yield Work("CPU-bound job", computed, contenders, both_close)

    contenders = [cavetrio(churn), floor(_OUTSIDE, spawning_in_memory, churn)]
    yield Work("File-heavy job, in memory", churned, contenders, [close])

    contenders = []
    for name, level in ((US, "auto"), (landlock, "landlock")):
        (workspace := folder / level).mkdir()
        policy = {"isolation": level, "filesystem": {"workspaces": [str(workspace)]}}
        contenders.append(cavetrio(replace(churn, policy=policy, arguments={"workspace": workspace}), name))
    contenders.append(floor(_OUTSIDE, spawning, churn, (), str(folder)))
    yield Work("File-heavy job, in a host folder", churned, contenders, both_close)
