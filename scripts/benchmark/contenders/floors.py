"""The same work with no sandbox."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

from ..model import Contender
from .task import Task

Once = Callable[[], object]


def floor(name: str, way: Callable[..., Any], *arguments: object) -> Contender:
    return Contender(name, partial(way, *arguments), side="floor")


@contextmanager
def forking(task: Task) -> Iterator[Once]:
    """From the fork of a host that has run the function before, until the child is reaped."""

    def once() -> object:
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.write(writing, json.dumps(function(**task.params)).encode())
            finally:
                os._exit(0)
        os.close(writing)
        with open(reading, "rb", buffering=0) as pipe:
            output = pipe.read()
        return task.answer(os.waitpid(child, 0)[1], output)

    function = task.function()
    function(**task.params)
    yield once


@contextmanager
def spawning(task: Task, wrapper: Sequence[str] = (), folder: str | None = None) -> Iterator[Once]:
    def once() -> object:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, cwd=folder)
        return task.answer(done.returncode, done.stdout, done.stderr)

    argv = [*wrapper, *task.argv]
    yield once


@contextmanager
def spawning_in_memory(task: Task) -> Iterator[Once]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, spawning(task, folder=folder) as once:
        yield once


@contextmanager
def piping(request: object, respond: Callable[[Any], object]) -> Iterator[Once]:
    """To a process that is already running, and back. Bytes go as they are, the rest as msgspec's JSON."""
    from msgspec.json import decode, encode

    def send(pipe: BinaryIO, value: object) -> None:
        data = value if isinstance(value, bytes) else encode(value)
        pipe.write(bytes([data is value]) + len(data).to_bytes(4))
        pipe.write(data)
        pipe.flush()

    def receive(pipe: BinaryIO) -> object:
        head = pipe.read(5)
        data = pipe.read(int.from_bytes(head[1:]))
        return data if head[0] else decode(data)

    def once() -> object:
        send(outgoing, request)
        return receive(incoming)

    there, back = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.close(there[1])
            with open(there[0], "rb") as incoming, open(back[1], "wb") as outgoing:
                while incoming.peek(1):
                    send(outgoing, respond(receive(incoming)))
        finally:
            os._exit(0)
    os.close(there[0])
    os.close(back[1])
    with open(back[0], "rb") as incoming, open(there[1], "wb") as outgoing:
        yield once
    os.waitpid(child, 0)
