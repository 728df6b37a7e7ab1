"""The SDK's own client, against `cavetrio mcp` and against a server with no sandbox."""

from __future__ import annotations

import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from mcp import Client, StdioServerParameters

from .ours import CLI, flags
from .task import FIRST_STEP, STEP, Task

Once = Callable[[], Awaitable[object]]


def _client(program: str, *arguments: str) -> Client:
    return Client(StdioServerParameters(command=program, args=list(arguments), env=dict(os.environ)))


async def _value(client: Client, task: Task) -> object:
    reply = await client.call_tool(task.tool, dict(task.params))
    if reply.is_error:
        raise RuntimeError(reply.content[0].text)
    return reply.structured_content.get("result", reply.structured_content)


@asynccontextmanager
async def unsandboxed(task: Task) -> AsyncIterator[Once]:
    async with _client(sys.executable, "-m", f"{__package__}.plain_server") as client:
        yield lambda: _value(client, task)


@asynccontextmanager
async def sandboxed(task: Task) -> AsyncIterator[Once]:
    async def open_and_call() -> object:
        async with _client(*argv) as client:
            return await _value(client, task)

    async def run() -> object:
        reply = await client.call_tool("run_command", {"command": list(task.command)})
        return reply.is_error or reply.content[0].text.splitlines()[-1].encode() + b"\n"

    async def step() -> object:
        return int((await client.call_tool("run_python", {"code": STEP})).content[0].text)

    async def stream() -> object:
        async def note(done: float, *_: object) -> None:
            seen.append(done)

        seen: list[float] = []
        await client.call_tool(task.tool, dict(task.params), progress_callback=note)
        return seen

    with flags(task) as words:
        argv = [CLI, "mcp", *words, *filter(None, [task.entry])]
        if task.kind == "open":
            yield open_and_call
            return
        async with _client(*argv) as client:
            if task.kind == "step":
                await client.call_tool("run_python", {"code": FIRST_STEP})
            yield {"call": lambda: _value(client, task), "run": run, "step": step, "stream": stream}[
                task.kind
            ]
