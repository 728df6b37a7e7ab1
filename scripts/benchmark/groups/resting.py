"""What a sandbox costs when it is not serving a call."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..contenders import processes, starting
from ..contenders.floors import floor, spawning
from ..contenders.task import SMALL_CALL, command
from ..model import US, Contender, Work
from ..targets import under, within

_TYPICAL = """\
extends: data
filesystem:
  read: [./data/0, ./data/1]
  write: [./out]
  deny: ["**/*.pem", "**/secrets/*"]
network:
  allow: [api.example.com, "*.example.org:8443"]
env: {LOG_LEVEL: debug}
syscalls:
  deny: [mknodat]
limits: {timeout: 1m, memory: 2GiB}
"""

_cold = partial(Contender, before=starting.import_everything, is_cold=True)


def opening(_: Path) -> Iterator[Work]:
    way, bare = partial(starting.opening, SMALL_CALL.entry), "a bare interpreter's start"
    contenders = [
        _cold(US, way, "trio"),
        Contender("cavetrio, again in one process", way, "trio"),
        floor(bare, spawning, command(sys.executable, "-I", "-c", f"print({SMALL_CALL.tool!r})")),
    ]
    expected = f"{SMALL_CALL.tool}\n".encode()
    yield Work("Opening a sandbox, after imports", expected, contenders, [within(5, bare)], seconds=1.2)


def policies(folder: Path) -> Iterator[Work]:
    def compiling(name: str, text: str, grants: int) -> partial:
        for index in range(grants):
            (folder / f"data/{index}").mkdir(parents=True, exist_ok=True)
        (path := folder / f"{name}.yaml").write_text(text)
        return partial(starting.compiling, path, grants)

    def of_size(rules: int) -> Contender:
        def quarter(line: str) -> str:
            return "".join(f"{line.format(index)}\n" for index in range(rules // 4))

        text = "filesystem:\n  read:\n" + quarter("    - ./data/{}")
        text += "  deny:\n" + quarter("    - '**/*.key{}'")
        text += "network:\n  allow:\n" + quarter("    - host{}.example.com")
        text += "env:\n" + quarter("  SETTING_{}: text")
        return _cold(f"{rules:,} rules", compiling(str(rules), text, rules // 4))

    typical = compiling("typical", _TYPICAL, 2)
    contenders = [_cold(US, typical), Contender("cavetrio, again in one process", typical)]
    yield Work("Loading and compiling a typical policy", True, contenders, [under(0.02)], seconds=1.2)
    targets = [within(12, "100 rules", who="1,000 rules")]
    yield Work(
        "Loading and compiling a long policy", True, [of_size(100), of_size(1000)], targets, seconds=0.9
    )


def memory(_: Path) -> Iterator[Work]:
    worker = "a waiting worker"
    parts = {worker: "worker", "the whole sandbox, for each worker": "share", "the whole sandbox": "all"}
    contenders = [Contender(name, partial(processes.weighing, part), "trio") for name, part in parts.items()]
    targets = [under(3e6, "bytes", who=worker)]
    yield Work("Memory (PSS) after 8 callers", True, contenders, targets, seconds=0.1, unit="bytes")

    names = {US: False, "cavetrio, with a session": True}
    contenders = [
        Contender(name, partial(processes.idling, with_session=flag), "trio") for name, flag in names.items()
    ]
    # Not zero, as the benchmark's own waking up is counted.
    targets = [under(0.001, who=name) for name in names]
    yield Work("CPU in an idle second, host included", True, contenders, targets, seconds=0.1)
