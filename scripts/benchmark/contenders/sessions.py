"""The parts of a session. Each contender has one session open at a time."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from time import perf_counter

import trio

from cavetrio import Session, open_sandbox, open_sandbox_sync

from ..guest import answering
from ..model import Measured
from .task import ECHO, FIRST_STEP, SMALL_CALL, STEP

Once = Callable[[], Awaitable[object]]
Use = Callable[[Session], Awaitable[object]]

LINE = "echo hello"
_SERVER = [sys.executable, "-I", "-S", "-c", Path(answering.__file__).read_text()]


async def run_command(session: Session) -> object:
    return (await session.run(ECHO.command)).stdout


async def run_line(session: Session) -> object:
    return (await session.shell(LINE)).stdout


async def run_step(session: Session) -> object:
    return (await session.exec(f"{FIRST_STEP}\n{STEP}")).value


async def call_tool(session: Session) -> object:
    return (await session.call(SMALL_CALL.tool, SMALL_CALL.params)).value


@asynccontextmanager
async def first_use(use: Use) -> AsyncIterator[Once]:
    """From opening a session until its first result. Closing is not timed."""

    async def once() -> Measured:
        began = perf_counter()
        async with box.session() as session:
            answer = await use(session)
            return Measured([perf_counter() - began], answer)

    async with open_sandbox() as box:
        yield once


@asynccontextmanager
async def later_use(use: Use, level: str = "auto", entry: str | None = None) -> AsyncIterator[Once]:
    async with open_sandbox(entry, policy={"isolation": level}) as box, box.session() as session:
        await use(session)
        yield lambda: use(session)


@contextmanager
def blocking_line() -> Iterator[Callable[[], object]]:
    with open_sandbox_sync() as box, box.session() as session:
        session.shell(LINE)
        yield lambda: session.shell(LINE).stdout


@asynccontextmanager
async def moving_file(operation: str, size: int) -> AsyncIterator[Once]:
    """The answer is the size of what was read, or of the file that was written."""

    async def write() -> Measured:
        began = perf_counter()
        await session.files.write("data", data)
        return Measured([perf_counter() - began], (await session.files.stat("data")).size)

    async def read() -> int:
        return len(await session.files.read("data"))

    data = b"x" * size
    async with open_sandbox() as box, box.session() as session:
        await write()
        yield {"write": write, "read": read}[operation]


@contextmanager
def moving_file_directly(operation: str, size: int) -> Iterator[Callable[[], object]]:
    """In memory, as a session's temporary workspace is."""
    data = b"x" * size
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (path := Path(folder, "data")).write_bytes(data)
        yield {"write": lambda: path.write_bytes(data), "read": lambda: len(path.read_bytes())}[operation]


async def _request(port: int) -> bytes:
    with trio.socket.socket() as link:
        await link.connect(("127.0.0.1", port))
        await link.send(b"GET / HTTP/1.0\r\n\r\n")
        response = b""
        while data := await link.recv(4096):
            response += data
    return response


@asynccontextmanager
async def through_exposed_port() -> AsyncIterator[Once]:
    async with open_sandbox() as box, box.session() as session:
        server = await session.spawn(_SERVER)
        port = await session.expose(int(await server.read()))
        yield lambda: _request(port)


@asynccontextmanager
async def to_direct_port() -> AsyncIterator[Once]:
    with subprocess.Popen(_SERVER, stdout=subprocess.PIPE) as server:
        try:
            port = int(server.stdout.readline())
            yield lambda: _request(port)
        finally:
            server.kill()
