"""Stdin and stdout as the MCP SDK takes them, read on trio's own thread.

The SDK's default costs three thread hops a call, and its read cannot be cancelled, so SIGTERM would hang.
"""

from __future__ import annotations

import os
from collections import deque
from contextlib import suppress
from typing import Self

import trio

from ...errors import LimitExceeded

_LONGEST_LINE = 64 << 20


class Stdio(trio.abc.AsyncResource):
    """The server's stdin and stdout, as an async iterator of lines with a `write` method."""

    def __init__(self) -> None:
        self._input = trio.lowlevel.FdStream(os.dup(0))
        self._output = trio.lowlevel.FdStream(os.dup(1))
        self._lines: deque[bytes | bytearray] = deque()
        self._unfinished = bytearray()
        self.failure: LimitExceeded | None = None  # raised from here, the SDK would wrap it in a group

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        while not self._lines:
            data = b""
            with suppress(trio.BrokenResourceError):
                data = await self._input.receive_some()
            first, *rest = data.split(b"\n")
            self._unfinished += first
            if len(self._unfinished) > _LONGEST_LINE:
                message = f"the client sent a message of over {_LONGEST_LINE:,} bytes"
                self.failure = LimitExceeded(
                    "cave_sandbox_input_limit", message, "Pass large data as a file."
                )
            if self.failure or not data:
                raise StopAsyncIteration
            if rest:
                self._lines += filter(lambda line: line.strip(), (self._unfinished, *rest[:-1]))
                self._unfinished = bytearray(rest[-1])
        return self._lines.popleft().decode("utf-8-sig", "replace")

    async def write(self, text: str) -> None:
        with suppress(trio.BrokenResourceError):  # the client has died, and stdin is about to end
            await self._output.send_all(text.encode())

    async def flush(self) -> None:
        """Do nothing, since `write` holds nothing back."""

    async def aclose(self) -> None:
        self._output.close()  # in reverse, as each restores a blocking mode that the two may share
        self._input.close()
