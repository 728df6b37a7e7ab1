"""One piece of work, described so that any contender can do it."""

from __future__ import annotations

import json
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from ..model import GUEST

FIRST_STEP = "base = 40"
STEP, STEP_VALUE = "total = base + 2\ntotal", 42


@dataclass(frozen=True)
class Task:
    # "open" is a call in a sandbox of its own; "learn" is one under `cavetrio learn`.
    kind: Literal["call", "run", "step", "stream", "open", "learn"]
    module: str = ""  # in the guest folder, beside the entry that makes tools of it
    tool: str = ""
    params: Mapping[str, Any] = field(default_factory=dict)
    command: Sequence[str] = ()
    policy: Mapping[str, Any] | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)  # of `call` and `run`
    read: Callable[[Any], object] = attrgetter("value")  # the answer in cavetrio's result
    folder: Path = GUEST

    @property
    def entry(self) -> str | None:
        return str(self.folder / f"{self.module}_tools.py") if self.module else None

    @property
    def argv(self) -> list[str]:
        """For those that start a process. Without `site`, the interpreter starts as fast as it can."""
        if self.kind == "run":
            return list(self.command)
        code = (
            f"import sys; sys.path += {[str(GUEST), sysconfig.get_path('purelib')]!r}; "
            f"import json, os, {self.module}; "
            f"print(json.dumps({self.module}.{self.tool}(**json.loads(sys.argv[1]))), flush=True); "
            "os._exit(0)"
        )
        return [sys.executable, "-I", "-S", "-c", code, json.dumps(self.params)]

    def function(self) -> Callable[..., Any]:
        return getattr(import_module(f"..guest.{self.module}", __package__), self.tool)

    def answer(self, status: int, stdout: bytes, stderr: bytes | None = None) -> object:
        """Of a process that has done the task."""
        if status:
            raise RuntimeError(f"exit status {status}: {(stderr or b'').decode(errors='replace')[-150:]}")
        return stdout if self.kind == "run" else json.loads(stdout)


def command(*argv: str, **more: Any) -> Task:
    return Task("run", command=argv, read=attrgetter("stdout"), **more)


def first_file(result: Any) -> bytes:
    return next(iter(result.files.values()))


SMALL_CALL = Task("call", "counting", "word_count", {"text": "the cat and the hat"})
SMALL_VALUE = {"the": 2, "cat": 1, "and": 1, "hat": 1}
ECHO, ECHOED = command("/bin/echo", "hello"), b"hello\n"
