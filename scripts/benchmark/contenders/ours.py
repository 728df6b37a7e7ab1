"""cavetrio, through its Python interfaces and its command line."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

from cavetrio import open_sandbox, open_sandbox_sync

from ..model import US, Contender, Loop
from .task import FIRST_STEP, STEP, Task

CLI = str(Path(sys.executable).with_name("cavetrio"))


def cavetrio(task: Task, name: str = US, loop: Loop = "trio") -> Contender:
    return Contender(name, partial(on_loop, task), loop)


@asynccontextmanager
async def on_loop(task: Task) -> AsyncIterator[Callable[[], Awaitable[object]]]:
    opening = partial(open_sandbox, task.entry, policy=task.policy)

    async def open_and_call() -> object:
        async with opening() as box:
            return task.read(await box.call(task.tool, task.params))

    async def call() -> object:
        return task.read(await box.call(task.tool, task.params, **task.arguments))

    async def run() -> object:
        return task.read(await box.run(task.command, **task.arguments))

    async def stream() -> object:
        async with box.stream(task.tool, task.params) as events:
            return [event.data.done async for event in events if event.kind == "progress"]

    async def step() -> object:
        return (await session.exec(STEP)).value

    if task.kind == "open":
        yield open_and_call
        return
    async with opening() as box:
        if task.kind == "step":
            async with box.session() as session:
                await session.exec(FIRST_STEP)
                yield step
        else:
            yield {"call": call, "run": run, "stream": stream}[task.kind]


@contextmanager
def blocking(task: Task) -> Iterator[Callable[[], object]]:
    opening = partial(open_sandbox_sync, task.entry, policy=task.policy)

    def open_and_call() -> object:
        with opening() as box:
            return task.read(box.call(task.tool, task.params))

    def stream() -> object:
        with box.stream(task.tool, task.params) as events:
            return [event.data.done for event in events if event.kind == "progress"]

    if task.kind == "open":
        yield open_and_call
        return
    with opening() as box:
        if task.kind == "step":
            with box.session() as session:
                session.exec(FIRST_STEP)
                yield lambda: session.exec(STEP).value
        else:
            yield {
                "call": lambda: task.read(box.call(task.tool, task.params, **task.arguments)),
                "run": lambda: task.read(box.run(task.command, **task.arguments)),
                "stream": stream,
            }[task.kind]


@contextmanager
def flags(task: Task) -> Iterator[list[str]]:
    """The task's policy and workspace, for the command line."""
    words = [f"--workspace={task.arguments['workspace']}"] if "workspace" in task.arguments else []
    with tempfile.TemporaryDirectory() as folder:
        if task.policy:
            Path(folder, "policy.yaml").write_text(json.dumps(task.policy))
            words.append(f"--{'ceiling' if task.kind == 'learn' else 'policy'}={folder}/policy.yaml")
        yield words


@contextmanager
def command_line(task: Task) -> Iterator[Callable[[], object]]:
    def once() -> object:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True)
        answer = task.answer(done.returncode, done.stdout, done.stderr)
        return answer["value"] if task.kind == "learn" else answer

    with flags(task) as words:
        if task.kind == "run":
            argv = [CLI, "run", *words, "--", *task.command]
        else:
            verb = ["learn", "--json"] if task.kind == "learn" else ["call"]
            argv = [CLI, *verb, *words, task.entry, task.tool, json.dumps(task.params)]
        yield once
