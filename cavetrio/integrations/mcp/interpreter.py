"""`run_python` and `run_command`: one session for a model to work in, which is replaced if it is lost."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Annotated, Any, TypeVar

import msgspec
import trio

from ...api.session import Session
from ...errors import SandboxError
from ...results import Tool
from ...supervisor.arguments import invalid

T = TypeVar("T")
_Timeout = Annotated[float, msgspec.Meta(gt=0, description="Seconds. It can only lower the sandbox's limit.")]


class PythonArguments(msgspec.Struct, forbid_unknown_fields=True):
    """Run Python in a sandboxed interpreter, as in a notebook. Variables, imports and files last from call
    to call. Returns the last expression's value, what was printed, and matplotlib figures as images.
    Top-level await works, and so do `!command`, `%pip install` and the common magics. Files, the network and
    other programs are in reach only where the user allows."""

    code: str
    timeout: _Timeout | None = None


class CommandArguments(msgspec.Struct, forbid_unknown_fields=True):
    """Run a command in a sandbox, and return its exit code and output. Each starts in the same working
    folder, whose files last from call to call. What it leaves running in the background goes on, and
    later calls can reach it. Send the output of that to a file, as it is not returned.
    Other files and the network are in reach only where the user allows."""

    command: Annotated[
        str | list[str], msgspec.Meta(description="A shell command line, or a program and its arguments.")
    ]
    stdin: str | None = None
    timeout: _Timeout | None = None

    @property
    def argv(self) -> list[str]:
        shell = "bash" if os.path.exists("/bin/bash") else "sh"
        return [shell, "-c", self.command] if isinstance(self.command, str) else self.command


def _describe(name: str, arguments: type) -> Tool:
    (schema,) = msgspec.json.schema_components([arguments])[1].values()
    del schema["title"]
    return Tool(name, " ".join(schema.pop("description").split()), schema, None, "write", None)


RUN_PYTHON = _describe("run_python", PythonArguments)
RUN_COMMAND = _describe("run_command", CommandArguments)


def read_arguments(params: Mapping[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(params, kind)
    except msgspec.ValidationError as error:
        raise invalid(str(error), "The tool's input schema says what it takes.") from None


class SharedSession:
    """The one session that a model's requests take turns in. It is opened again if it is lost."""

    def __init__(self, open_session: Callable[[], AbstractAsyncContextManager[Session]]) -> None:
        self._open_session = open_session
        self._session: Session | None = None
        self._stack = AsyncExitStack()
        self._turn = trio.Lock()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[Session]:
        async with self._turn:
            self._session = self._session or await self._stack.enter_async_context(self._open_session())
            try:
                yield self._session
            except SandboxError as error:
                if error.code == "cave_sandbox_session_lost":
                    await self.aclose()
                raise

    async def aclose(self) -> None:
        self._session = None
        await self._stack.aclose()
