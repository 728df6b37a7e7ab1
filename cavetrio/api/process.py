"""The process that a host holds."""

from __future__ import annotations

import signal as signals
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..errors import CallRefused
from ..results import Result
from ..supervisor import arguments as checks
from ..supervisor.sessions.processes import SpawnedProcess
from .bridge import Bridge


class Process:
    """A program that runs in a session, from `Session.spawn`."""

    def __init__(self, process: SpawnedProcess, bridge: Bridge) -> None:
        self._process = process
        self._bridge = bridge

    @property
    def running(self) -> bool:
        return not self._process.has_ended

    async def read(self, timeout: float | None = None) -> bytes:
        """Its new output, once there is any. It is `b""` after `timeout` seconds, or at the end."""
        return await self._read("stdout", timeout)

    async def read_stderr(self, timeout: float | None = None) -> bytes:
        """`read`, for the stderr of a process that was spawned with `separate_stderr`."""
        self._process.check_separate_stderr()
        return await self._read("stderr", timeout)

    async def _read(self, name: str, timeout: float | None) -> bytes:
        checks.check_seconds(timeout, "timeout", may_be_zero=True)
        ready = self._process.ready[name]
        if not ready:
            try:
                await self._bridge.run(partial(self._process.until_readable, name, timeout))
            except CallRefused:
                if not self._process.has_ended:
                    raise
                self._process.hand_over(name)  # the sandbox has closed, and nothing else touches it now
        return ready.popleft() if ready else b""

    async def write(self, data: bytes | str) -> None:
        """Write to its stdin, or type at its terminal. It waits while the program is not reading."""
        await self._bridge.run(partial(self._process.write, checks.as_bytes(data, "the data")))

    async def close_stdin(self) -> None:
        """End its input. At a terminal, this types Ctrl-D."""
        await self._bridge.run(self._process.close_stdin)

    async def signal(self, number: int) -> None:
        """Send a signal to the program itself."""
        if isinstance(number, bool) or number not in signals.valid_signals():
            raise checks.invalid(f"{number!r:.50} is not a signal", "Pass one such as signal.SIGTERM.")
        await self._bridge.run(partial(self._process.send_signal, number))

    async def resize(self, rows: int, columns: int) -> None:
        await self._bridge.run(partial(self._process.resize, *checks.check_terminal_size(rows, columns)))

    async def set_terminal_modes(self, modes: Sequence[Any]) -> None:
        """Give its terminal the modes of another, from `termios.tcgetattr`. Those changed already stay."""
        await self._bridge.run(partial(self._process.set_terminal_modes, modes))

    async def is_interactive(self) -> bool:
        """Whether its terminal has a shell with job control, or a program that reads single keys.

        Such a program is meant to outlast Ctrl-C.
        """
        return await self._bridge.run(self._process.is_interactive)

    async def kill(self) -> None:
        """End the program and all that it has started, and wait until they have gone."""
        await self._bridge.run(self._process.kill, shield=True)

    async def wait(self) -> Result:
        """Its result, with the newest of its output. Cancelling this leaves it running."""
        if self._process.has_ended:
            return self._process.result()
        return await self._bridge.run(self._process.wait)
