"""A session's one bash. `shell.bash` is the part that runs inside it."""

from __future__ import annotations

import functools
import os
import re
import select
import socket
import time
from contextlib import ExitStack, suppress
from importlib import resources

from ... import loops
from ...errors import SandboxError
from ...linux.marks import set_job_mark
from ...linux.processes import kill_by_pidfd, pid_of, poll_one
from ...results import Usage
from ...wire import job_messages as messages
from ...wire import packets
from .. import failures
from ..exchange import Exchange
from ..links.request_writer import RequestWriter
from ..request import ShellLine
from ..run import Run
from .jobs import JobExchange, checked_pidfd, explain_loss, leave_output_behind, open_output, output_of
from .machine import Job, Launched, Machine

_ARGV = [b"bash", b"--norc", b"--noprofile", b"--noediting", b"+m", b"-i"]
_PAUSES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8)  # seconds between tries at stopping a line
_NOT_PLAIN = re.compile(rb"[\x00-\x1f\x7f-\xff\\']")
_LINE = (
    b"__cavetrio_line=$' %b' __cavetrio_stdout=/proc/%d/fd/%d __cavetrio_stderr=/proc/%d/fd/%d "
    b"PROMPT_COMMAND=$__cavetrio_run\n\\__cavetrio_end %b\n"
)
_OPEN_AHEAD, _OPEN_ANEW = b"\\__cavetrio_open\n", b"__cavetrio_is_open=\n"
_LONGEST_REPORT = 64
_NEW_SHELL = (
    "so this is a new one. It starts in the workspace, without the last one's variables and functions."
)


@functools.cache
def _setup() -> bytes:
    return resources.files(__package__).joinpath("shell.bash").read_bytes()


def line_for_bash(line: bytes, launcher: int, name: bytes) -> bytes:
    """What makes the shell run `line`, whatever that holds, and then report its status under `name`."""
    quoted = _NOT_PLAIN.sub(lambda found: b"\\x%02x" % found[0][0], line)
    stdout, stderr = messages.SHELL_PIPES
    return _LINE % (quoted, launcher, stdout, launcher, stderr, name)


class _Bash:
    """One bash process. Its `job` serves line after line."""

    def __init__(self, launchers: int) -> None:
        self.launchers = launchers  # the machine's count, when it was started
        self.launcher = 0  # that one's pid, as the shell sees it
        self.pidfd = -1
        self.pid = 0
        self.unsent = _setup()
        self.writers = ExitStack()  # our own ends of the pipes, or they would read as closed between lines
        self.job = Job()
        self.link: socket.socket | None = None

    @property
    def has_ended(self) -> bool:
        return self.pidfd < 0 or bool(poll_one(self.pidfd, select.POLLIN))

    def close(self, machine: Machine) -> None:
        if self.pidfd >= 0:
            kill_by_pidfd(self.pidfd)
            os.close(self.pidfd)
        self.writers.close()
        machine.forget(self.job)
        leave_output_behind(machine, self.job)
        self.job.close()
        if self.link:
            self.link.close()


class LineExchange(JobExchange):
    """The exchange with the shell, for one line. It ends with the line's status, or else with the shell's."""

    def __init__(
        self, run: Run, machine: Machine, bash: _Bash, nursery: loops.Nursery, deadline: float
    ) -> None:
        super().__init__(run, machine, bash.job, nursery, deadline)
        assert bash.link
        self._bash = bash
        self.writer = RequestWriter(bash.link, nursery)
        # The line cannot know this, so nothing that it writes to the shell's descriptors passes for its end.
        self._name = os.urandom(8).hex().encode()
        self._report = b""
        self.status: int | None = None

    def send(self, line: bytes) -> None:
        bash = self._bash
        self.writer.send_bytes(bash.unsent + line_for_bash(line, bash.launcher, self._name))
        bash.unsent = b""

    def _on_readable(self, descriptor: int) -> None:
        if self._bash.link and descriptor == self._bash.link.fileno():
            if self.read_status() and not self._limit:
                self._reply = {"type": "exited", "code": self.status}
        else:
            super()._on_readable(descriptor)

    def read_status(self) -> bool:
        """Whether the line has ended."""
        assert self._bash.link
        try:
            data = self._bash.link.recv(1 << 16)
        except BlockingIOError:
            return self.status is not None
        except ConnectionError:
            data = b""
        if not data:
            self._job.events.ignore(self._bash.link.fileno())
        if found := re.match(rb" (\d{1,3})\n", (self._report + data).partition(self._name)[2]):
            self.status = int(found[1])
        self._report = (self._report + data)[-_LONGEST_REPORT:]
        return self.status is not None


class Shell:
    """The executor of a session's shell lines, one at a time."""

    may_have_left_files = True

    def __init__(self, machine: Machine) -> None:
        self.turn = loops.Semaphore(1)
        self._machine = machine
        self._bash: _Bash | None = None
        self._why_ended = ""  # of the last shell, until the next line has said so
        self._aftermath = ""

    async def begin(self, run: Run, nursery: loops.Nursery) -> Exchange:
        machine, request = self._machine, run.request
        assert isinstance(request, ShellLine)
        await machine.get_ready(request)
        if self._bash and (self._bash.has_ended or self._bash.launchers != machine.launchers):
            self.close("was killed")
        bash = self._bash = self._bash or _Bash(machine.launchers)
        try:
            refusal = None if bash.link else await self._start(bash, run)
            if not refusal and (request.files or not output_of(bash.job)):
                refusal = await self._prepare(bash, request)
        except BaseException:
            if not bash.launcher:
                self.close()
            raise
        await loops.checkpoint_if_cancelled()
        machine.begin(bash.job, run, deadline := time.monotonic() + request.timeout)
        exchange = LineExchange(run, machine, bash, nursery, deadline)
        if refusal:
            bash.job.frames.feed(refusal.data)
            exchange.status = 0
            return exchange
        if self._why_ended:
            run.transcript.write("stderr", f"cavetrio: the shell {self._why_ended}, {_NEW_SHELL}\n".encode())
        self._why_ended = self._aftermath = ""
        with suppress(ProcessLookupError):  # the exchange finds out
            set_job_mark(bash.pid, bash.job.number)
        exchange.send(request.line)
        return exchange

    async def _start(self, bash: _Bash, run: Run) -> Launched | None:
        """Returns a refusal, if there is one."""
        machine, job = self._machine, bash.job
        order = messages.StartProgram(_ARGV, None, dict(run.request.env), {}, None, False, True)
        bash.link, theirs = socket.socketpair()
        bash.link.setblocking(False)
        theirs.setblocking(True)
        machine.begin(job, run, time.monotonic() + run.request.timeout)
        try:
            with theirs:
                launched = await machine.launch(order, [theirs.fileno()], job)
        finally:
            machine.tell(messages.FinishJob(job.number, measure=False))
            machine.forget(job)
        if launched.frame["type"] != "started":
            return launched
        bash.pidfd = checked_pidfd(launched, job)
        packets.close_all(launched.handles)
        if bash.pidfd < 0:
            raise failures.ProcessLost
        bash.pid, machine.shell = pid_of(bash.pidfd), launched.frame["pid"]
        job.events.watch(bash.link.fileno())
        return None

    async def _prepare(self, bash: _Bash, request: ShellLine) -> Launched | None:
        """Have the launcher write the line's files, and hold the pipes. Returns any refusal."""
        job = bash.job
        try:
            if not output_of(job):
                open_output(job, bash.writers)
                bash.unsent += _OPEN_ANEW
            launched = await self._machine.launch(
                messages.PrepareLine(dict(request.files)), [job.stdout, job.stderr]
            )
        except BaseException:
            bash.writers.close()
            leave_output_behind(self._machine, job)
            raise
        if launched.frame["type"] != "started":
            return launched
        bash.launcher = launched.frame["pid"]
        return None

    async def stop(self, run: Run, exchange: Exchange, seconds: float) -> Usage:
        assert isinstance(exchange, LineExchange) and self._bash
        try:
            if exchange.reply and not exchange.has_failed:
                await exchange.finish(seconds)
            if not exchange.reply or exchange.has_failed:
                with loops.cancel_scope(shield=True):
                    await self._drop_line(self._bash, exchange)
        except KeyboardInterrupt:  # no shield holds against it in trio's main task
            self._machine.tell(messages.KillJob(self._bash.job.number))
            kill_by_pidfd(self._bash.pidfd)
            raise
        exchange.drain()
        return exchange.usage(seconds)

    async def _drop_line(self, bash: _Bash, exchange: LineExchange) -> None:
        """Kill what the line has started, and get the shell back to its prompt. Failing that, kill it too."""
        assert bash.link
        for pause in () if exchange.writer.is_busy else _PAUSES:
            if exchange.read_status() or bash.has_ended or self._machine.home.ending:
                break
            await exchange.kill()  # which also has the shell drop the line
            exchange.drain()  # it may be blocked on a full pipe
            with loops.move_on_after(pause):
                await loops.wait_readable(bash.link)
        if exchange.read_status():
            self._aftermath = "The shell keeps its directory, its variables and its earlier jobs."
        else:
            self._aftermath = "The shell was lost too. The next line gets a new one, among the same files."
            if bash.pidfd >= 0:
                kill_by_pidfd(bash.pidfd)
                await self._machine.cell.wait_for_exit(bash.pidfd)
        await exchange.kill()

    async def release(self, run: Run, exchange: Exchange) -> None:
        assert isinstance(exchange, LineExchange) and self._bash
        bash = self._bash
        if exchange.has_lost_cell:
            self._machine.lose()
        if not bash.launcher:
            return self.close()  # it never started
        if exchange.status is None:
            code = (exchange.reply or {}).get("code")
            return self.close(
                f"exited with status {code}" if code is not None and code >= 0 else "was killed"
            )
        self._machine.forget(bash.job)
        bash.writers.close()
        # Pipes that a background job still holds go with it, so that the next line's output is its own.
        if not leave_output_behind(self._machine, bash.job, if_in_use=True):
            try:
                for pipe, _ in output_of(bash.job):
                    bash.writers.callback(
                        os.close, os.open(f"/proc/self/fd/{pipe}", os.O_WRONLY | os.O_NONBLOCK)
                    )
                assert bash.link
                bash.link.send(_OPEN_AHEAD, socket.MSG_NOSIGNAL)  # so that the next line need not wait for it
            except OSError:
                bash.writers.close()
                leave_output_behind(self._machine, bash.job)
        return None

    def explain(self, error: SandboxError) -> SandboxError:
        if self._aftermath and not self._machine.home.ending:
            error.hint = f"{error.hint.replace('one call', 'one line')}\n{self._aftermath}"
        return explain_loss(self._machine, error)

    def close(self, why: str = "") -> None:
        if self._bash:
            self._bash.close(self._machine)
            self._bash, self._machine.shell, self._why_ended = None, 0, why or self._why_ended
