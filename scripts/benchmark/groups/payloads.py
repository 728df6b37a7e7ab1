"""10 MB into and out of a call."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from functools import partial
from operator import attrgetter, mul
from pathlib import Path

from ..contenders.floors import floor, piping
from ..contenders.ours import cavetrio
from ..contenders.task import Task, first_file
from ..model import Work
from ..targets import within

_SIZE = 10_000_000
_RECORD_SIZE = 40  # as JSON


def payloads(_: Path) -> Iterator[Work]:
    text, data = "x" * _SIZE, b"x" * _SIZE
    records = [{"id": 100_000 + row, "name": f"customer{row:09}"} for row in range(_SIZE // _RECORD_SIZE)]
    task, size = partial(Task, "call", "carrying"), {"size": _SIZE}
    # The default policy would cut stdout at 1 MiB.
    printing = task("give_stdout", size, policy={"limits": {"output": "16MiB"}}, read=attrgetter("stdout"))
    for title, ours, request, respond in (
        ("parameters", task("take_text", {"text": text}), text, len),
        ("result", task("give_text", size), _SIZE, partial(mul, "x")),
        ("small records, there and back", task("echo_records", {"records": records}), records, copy),
        ("stdout", printing, _SIZE, partial(mul, b"x")),
        ("files, in", task("take_file", arguments={"files": {"data": data}}), data, len),
        ("files, out", task("give_file", size, read=first_file), _SIZE, partial(mul, b"x")),
    ):
        contenders = [cavetrio(ours), floor("a pipe", piping, request, respond)]
        targets = [within(3, "a pipe")]
        yield Work(f"10 MB of {title}", respond(request), contenders, targets, seconds=0.9, period=0.05)
