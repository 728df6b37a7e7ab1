"""`cavetrio run` on a terminal. The command is spawned in a session, on a terminal that is never ours."""

from __future__ import annotations

import os
import signal
import termios
import tty
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import attrs
import trio

from ..api.process import Process
from ..api.sandbox import open_sandbox
from ..api.session import Session
from ..errors import SandboxError
from ..policy import Policy
from ..results import Result
from .streams import CHUNK, pass_on

_CTRL_C = b"\x03"
_GRACE = 0.5  # seconds for a program to act on Ctrl-C
_MOST_FOLDERS = 100  # that are searched for files which are about to be lost


async def run_on_terminal(
    command: Sequence[str],
    options: dict[str, Any],
    *,
    workspace: str | None,
    timeout: float | None,
    env: Mapping[str, str],
    cwd: str | None,
) -> Result:
    """`options` are `open_sandbox`'s. The result names the files that the command made, without contents."""
    policy = Policy.load(options["policy"], root=options["root"])
    options = options | {"policy": policy}
    async with (
        open_sandbox(**options) as box,
        box.session(workspace=workspace) as session,
    ):
        with trio.open_signal_receiver(signal.SIGWINCH) as resizes:
            process = await session.spawn(
                command,
                cwd=cwd,
                env={"TERM": os.environ.get("TERM", "dumb"), **env},
                terminal=_size(),
                timeout=policy.commands.limits.timeout if timeout is None else timeout,
                separate_stderr=(separate_stderr := not _is_stderr_on_the_terminal()),
                wait_for_reader=True,
            )
            with suppress(SandboxError):  # it may have ended already
                await process.set_terminal_modes(termios.tcgetattr(0))
            with _raw_terminal():
                await _relay(process, resizes, separate_stderr)
        result = await process.wait()
        names = [] if workspace else await _file_names(session)
    return attrs.evolve(result, files=dict.fromkeys(names, b""))


def _size() -> tuple[int, int]:
    rows, columns = termios.tcgetwinsize(0)
    return rows or 24, columns or 80  # a terminal that has not been told its size reports 0


def _is_stderr_on_the_terminal() -> bool:
    with suppress(OSError):
        os.tcgetpgrp(2)  # which works on our controlling terminal alone, by whatever name it was opened
        return True
    return os.path.sameopenfile(1, 2)


@contextmanager
def _raw_terminal() -> Iterator[None]:
    modes = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        with suppress(termios.error):  # it may have hung up
            # Unread input may hold what the terminal answered to the command's escape sequences.
            termios.tcflush(0, termios.TCIFLUSH)
            termios.tcsetattr(0, termios.TCSANOW, modes)


async def _relay(process: Process, resizes: AsyncIterator[int], separate_stderr: bool) -> None:
    """Connect the process to our terminal, until it has ended and all its output has been passed on."""
    try:
        async with trio.open_nursery() as inputs:
            inputs.start_soon(_pass_keys, process, inputs)
            inputs.start_soon(_pass_sizes, process, resizes)
            async with trio.open_nursery() as outputs:
                outputs.start_soon(_pass_output, process.read, "stdout")
                if separate_stderr:
                    outputs.start_soon(_pass_output, process.read_stderr, "stderr")
                with suppress(SandboxError):  # the caller's own `wait` raises it again
                    await process.wait()
                await process.kill()  # what it has left running does not wait for a slow terminal
            inputs.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None


async def _pass_output(read: Callable[[], Awaitable[bytes]], name: str) -> None:
    while data := await read():
        await pass_on(name, data)


async def _pass_keys(process: Process, nursery: trio.Nursery) -> None:
    with suppress(OSError, SandboxError):  # the terminal may hang up, or the process end, at any time
        while typed := await _read_keys():
            if _CTRL_C in typed:
                nursery.start_soon(_end_unless_interactive, process)
            await process.write(typed)


async def _read_keys() -> bytes:
    await trio.lowlevel.wait_readable(0)
    # In a thread, since it blocks if another reader of the terminal has been quicker.
    return await trio.to_thread.run_sync(os.read, 0, CHUNK, abandon_on_cancel=True)


async def _pass_sizes(process: Process, resizes: AsyncIterator[int]) -> None:
    with suppress(termios.error, SandboxError):
        async for _ in resizes:
            await process.resize(*_size())


async def _end_unless_interactive(process: Process) -> None:
    """End a command that outlasts Ctrl-C, unless it is a shell or a prompt, to which that is a key."""
    await trio.sleep(_GRACE)
    with suppress(SandboxError):  # it has ended
        if not await process.is_interactive():
            signal.raise_signal(signal.SIGINT)


async def _file_names(session: Session) -> list[str]:
    """The regular files in the workspace, or in its first folders if there are many."""
    names, folders = [], [""]
    for count, folder in enumerate(folders):
        if count == _MOST_FOLDERS:
            break
        with suppress(OSError, SandboxError):  # the command may have made it unreadable, or huge
            for each in await session.files.list(folder or "."):
                if each.kind == "file":
                    names.append(folder + each.name)
                elif each.kind == "directory" and each.name != "__pycache__":
                    folders.append(f"{folder}{each.name}/")
    return names
