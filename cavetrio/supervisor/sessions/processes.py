"""A program that runs in a session beside its caller."""

from __future__ import annotations

import errno
import os
import select
import signal
import termios
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from typing import Any

import attrs

from ... import loops
from ...errors import CallRefused, SandboxError
from ...linux.processes import SIGKILL, ProcStat, kill_by_pidfd, poll_one
from ...results import Result, Usage
from ...wire.message import Message
from ..arguments import invalid
from ..exchange import Exchange
from ..links.request_writer import StdinPipe, write_all
from ..newest import NewestBytes
from ..request import Spawn
from ..run import Run
from ..transcript import OutputName, Transcript
from .background import FLOOD_PAUSE
from .jobs import JobExecutor, checked_pidfd, open_output, start_program
from .machine import Launched, Machine

_END_OF_INPUT = b"\x04"
_DROPPED = b"[cavetrio: %d bytes of output were dropped, as they were not read in time]\n"
_LONGEST_HOLD = 0.1  # seconds that a terminal waits for the rest of what may be a secret
_LOCAL_MODES, _KEYS = 3, 6  # places in the list from `tcgetattr`
_UTF8_INPUT = 0o40000  # IUTF8, which the launcher sets on each new terminal


class ProcessTranscript(Transcript):
    """A spawned process's transcript, which tells when its stdout has paused."""

    def __init__(self, request: Spawn) -> None:
        super().__init__(request, is_streamed=True, keeps_newest=True)
        self._last_write: float | None = None  # since the last pause
        self._writes = loops.WaitQueue()

    def write(self, stream: OutputName, data: bytes, *, source: int = 0) -> None:
        super().write(stream, data, source=source)
        if self.has_secrets and stream == "stdout":
            self._last_write = loops.current_time()
            self._writes.wake_all()

    async def until_pause(self) -> None:
        """Wait for output, and then for a moment without any."""
        while self._last_write is None:
            await self._writes.wait()
        while (left := self._last_write + _LONGEST_HOLD - loops.current_time()) > 0:
            await loops.sleep(left)
        self._last_write = None


class SpawnedProcess(JobExecutor):
    """The executor of a `Spawn`, and the supervisor's side of `Process`."""

    may_have_left_files = False

    def __init__(self, machine: Machine, request: Spawn) -> None:
        super().__init__(machine)
        self._request = request
        self._changes = loops.WaitQueue()
        self._transcript = ProcessTranscript(request)
        self.run = Run(request, self._transcript, self._on_output)
        limit = request.plan.rules.limits.output
        # A reader that is waited for loses nothing, so there the limit only says when to wait.
        room = 1 << 62 if request.waits_for_reader else limit
        self._unread = {"stdout": NewestBytes(room)}
        self._unread["stderr"] = NewestBytes(room) if request.keeps_stderr else self._unread["stdout"]
        # The reader takes from here on its own thread, so that cancelling a wait can lose no output.
        self.ready: dict[str, deque[bytes]] = {"stdout": deque(), "stderr": deque()}
        self._limit = limit
        self._writing = loops.Semaphore(1)
        self._writes: set[loops.CancelScope] = set()
        self._pidfd = self._terminal = -1
        self._stdin: StdinPipe | None = None
        self._has_started = False
        self._outcome: Result | Exception | None = None

    async def perform(self, perform: Callable[[Run], Awaitable[Result]]) -> None:
        """In a task of its own."""
        try:
            with loops.cancel_scope(shield=True):  # closing the session stops the run, with its own error
                result = await loops.protected(lambda: perform(self.run))
                self._outcome = (
                    result if result.exit_code is not None else attrs.evolve(result, exit_code=-SIGKILL)
                )
        except Exception as error:
            self._outcome = error
        self._take_output()
        self._changes.wake_all()

    def _order(self, run: Run, nursery: loops.Nursery, theirs: ExitStack) -> tuple[Message, Sequence[int]]:
        request, streams = self._request, open_output(self._job, theirs)
        if not request.terminal:
            self._stdin = StdinPipe()
            streams.append(self._stdin.reader)
        elif self._transcript.has_secrets:
            nursery.start_soon(self._flush_at_pauses)
        return start_program(request, request.terminal, request.keeps_stderr, sends_handles=True), streams

    def _on_start(self, launched: Launched) -> None:
        job = self._job
        self._pidfd = checked_pidfd(launched, job)
        if self._request.terminal and launched.handles and os.isatty(launched.handles[0]):
            self._terminal = launched.handles.pop()
            os.set_blocking(self._terminal, False)
            job.events.ignore(job.stdout)
            os.dup2(self._terminal, job.stdout, inheritable=False)
            job.events.watch(job.stdout)
        self._has_started = True
        self._changes.wake_all()

    async def stop(self, run: Run, exchange: Exchange, seconds: float) -> Usage:
        for scope in self._writes:
            scope.cancel()
        return await super().stop(run, exchange, seconds)

    def _let_go(self) -> None:
        super()._let_go()
        self._close_stdin()
        for descriptor in (self._pidfd, self._terminal):
            if descriptor >= 0:
                loops.notify_closing(descriptor)
                os.close(descriptor)
        self._pidfd = self._terminal = -1

    async def _on_output(self) -> None:
        self._take_output()
        self._changes.wake_all()
        if self._unread["stdout"].dropped or self._unread["stderr"].dropped:
            await loops.sleep(FLOOD_PAUSE)
        while self._request.waits_for_reader and any(
            each.size >= self._limit for each in self._unread.values()
        ):
            await self._changes.wait()

    async def _flush_at_pauses(self) -> None:
        """Let out a typed letter, or a prompt, that masking holds back as the possible start of a secret.

        This is for terminals alone. A program buffers what goes to a pipe, and so may pause inside a secret.
        """
        while True:
            await self._transcript.until_pause()
            # If more is waiting, the pause was the reader's, and the rest of a secret may be next.
            if self._terminal >= 0 and not poll_one(self._terminal, select.POLLIN) & select.POLLIN:
                self._transcript.flush("stdout")
                self._changes.wake_all()

    def _take_output(self) -> None:
        events = self.run.transcript.undelivered
        for event in events:
            if event.kind in self._unread:
                self._unread[event.kind].write(event.data)
        events.clear()

    async def _until(self, condition: Callable[[], object]) -> None:
        with self._machine.home.in_use():
            while not (condition() or self._outcome is not None):
                await self._changes.wait()

    async def until_started(self) -> None:
        """Raises what kept it from starting."""
        await self._until(lambda: self._has_started)
        if not self._has_started and isinstance(self._outcome, Exception):
            raise self._outcome

    async def until_readable(self, name: str, timeout: float | None) -> None:
        def has_output() -> bool:
            self._take_output()
            return self._unread[name].size > 0

        with loops.move_on_after(float("inf") if timeout is None else timeout):
            await self._until(has_output)
        self.hand_over(name)

    def hand_over(self, name: str) -> None:
        """Move the unread output to `ready`."""
        unread = self._unread[name]
        if unread.size or unread.dropped:
            self.ready[name].append((_DROPPED % unread.dropped if unread.dropped else b"") + unread.take())
            self._changes.wake_all()

    @property
    def has_ended(self) -> bool:
        return self._outcome is not None

    async def wait(self) -> Result:
        await self._until(lambda: False)
        return self.result()

    def result(self) -> Result:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        assert self._outcome
        return self._outcome

    async def kill(self) -> None:
        """End it, and all that it has started."""
        self.run.stop("cancelled")
        with loops.cancel_scope(shield=True):
            await self._until(lambda: False)
            if self._has_started and not self._machine.home.ending:
                await self._machine.kill_leftovers(self._job.number)

    def check_separate_stderr(self) -> None:
        if not self._request.keeps_stderr:
            message = f"the stderr of {self._request.name} comes with its stdout"
            raise CallRefused("cave_sandbox_request_invalid", message, "Spawn it with separate_stderr=True.")

    def _check_running(self) -> None:
        self._machine.home.check_alive()
        if self._pidfd < 0 or self.has_ended:
            raise _ended(self._request)

    async def send_signal(self, number: int) -> None:
        self._check_running()
        kill_by_pidfd(self._pidfd, number)

    def _check_terminal(self) -> None:
        self._check_running()
        if self._terminal < 0:
            raise CallRefused(
                "cave_sandbox_request_invalid",
                f"{self._request.name} has no terminal",
                "Spawn it with terminal=True.",
            )

    async def resize(self, rows: int, columns: int) -> None:
        self._check_terminal()
        termios.tcsetwinsize(self._terminal, (rows, columns))

    async def set_terminal_modes(self, modes: Sequence[Any]) -> None:
        self._check_terminal()
        initial = _initial_modes()
        try:
            current = termios.tcgetattr(self._terminal)
            if (merged := _merge_modes(initial, current, modes)) != current:
                termios.tcsetattr(self._terminal, termios.TCSANOW, merged)
        except (TypeError, ValueError, LookupError, OverflowError, termios.error):
            raise invalid(
                f"{modes!r:.50} is not a terminal's modes", "Pass a list from termios.tcgetattr."
            ) from None

    async def is_interactive(self) -> bool:
        self._check_terminal()
        if not termios.tcgetattr(self._terminal)[_LOCAL_MODES] & termios.ICANON:
            return True
        try:
            foreground = os.tcgetpgrp(self._terminal)
            stat = ProcStat(f"/proc/{foreground}")
        except OSError:
            return True  # a shell's job has lost its first process
        # Either a job is in the foreground, or the shell is, which ignores SIGTTOU to take the terminal back.
        return stat.session != foreground or bool(stat.ignored_signals >> signal.SIGTTOU - 1 & 1)

    async def write(self, data: bytes) -> None:
        with self._machine.home.in_use():
            async with self._writing:
                self._check_running()
                if not (self._stdin or self._terminal >= 0):
                    message = f"the stdin of {self._request.name} has been closed"
                    raise CallRefused("cave_sandbox_request_invalid", message, "Write before close_stdin().")
                target = self._stdin.writer if self._stdin else self._terminal
                with loops.cancel_scope() as scope:
                    self._writes.add(scope)
                    try:
                        return await write_all(target, lambda rest: os.write(target, rest), data)
                    except OSError as error:
                        if error.errno not in (errno.EIO, errno.EBADF):
                            raise
                    finally:
                        self._writes.remove(scope)
                raise _ended(self._request)

    async def close_stdin(self) -> None:
        if self._terminal >= 0:
            return await self.write(_END_OF_INPUT)
        async with self._writing:
            return self._close_stdin()

    def _close_stdin(self) -> None:
        if self._stdin:
            loops.notify_closing(self._stdin.writer)
            self._stdin.close()
            self._stdin = None


def _initial_modes() -> list[Any]:
    """The modes with which a program's terminal starts."""
    master, slave = os.openpty()
    try:
        input_modes, *rest = termios.tcgetattr(slave)
    finally:
        os.close(master)
        os.close(slave)
    return [input_modes | _UTF8_INPUT, *rest]


def _merge_modes(initial: Sequence[Any], current: Sequence[Any], wanted: Sequence[Any]) -> list[Any]:
    """`wanted`, but for each flag and key that is no longer as it was at first. The line's settings stay."""
    merged = list(current)
    for place in (0, 1, _LOCAL_MODES):
        changed = initial[place] ^ current[place]
        merged[place] = current[place] & changed | wanted[place] & ~changed
    keys = zip(initial[_KEYS], current[_KEYS], wanted[_KEYS], strict=True)
    merged[_KEYS] = [new if now == first else now for first, now, new in keys]
    return merged


def _ended(request: Spawn) -> SandboxError:
    hint = "wait() says how it ended, and read() gives its last output."
    return CallRefused("cave_sandbox_process_ended", f"{request.name} has ended", hint)
