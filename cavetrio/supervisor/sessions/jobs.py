"""Carries out a session's commands, processes and file operations, each as a job of its launcher."""

from __future__ import annotations

import os
import select
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from ... import loops
from ...errors import SandboxError
from ...linux.marks import job_mark
from ...linux.processes import Descriptor, pid_of, poll_one
from ...results import Usage
from ...wire import job_messages as messages
from ...wire import packets
from ...wire.message import Message
from ..endings import steps
from ..exchange import Exchange
from ..links.request_writer import LARGEST_PIPE, USUAL_PIPE, feed_stdin
from ..request import Command
from ..run import Run
from ..transcript import OutputName
from .machine import Job, Launched, Machine

_BRIEF = 0.01  # seconds; of a job that ran for longer, the cell takes a last look at the limits


class JobExchange(Exchange):
    """The exchange with a job that has been started already."""

    def __init__(self, run: Run, machine: Machine, job: Job, nursery: loops.Nursery, deadline: float) -> None:
        super().__init__(run, machine.cell, machine.proxy, nursery, job.events, job.frames, job.unheard)
        self._machine = machine
        self._job = job
        self._first_deadline = deadline

    async def run(self) -> None:
        self._last_served = time.monotonic()
        if self._frames.is_mid_frame:
            self._read_frames()  # the launcher's first answer was a refusal
        await self.serve_until(self._first_deadline)

    def _resume(self, deadline: float) -> None:
        self._machine.tell(messages.ResumeJob(self._job.number, deadline))

    def _on_readable(self, descriptor: int) -> None:
        job = self._job
        if descriptor == job.alarm:
            with suppress(BlockingIOError):
                os.eventfd_read(job.alarm)
            self._read_cell()
        elif descriptor in (job.stdout, job.stderr):
            self._read_output(descriptor, "stdout" if descriptor == job.stdout else "stderr")
        elif job.channel and not self._read_channel(job.channel) and not self._reply:
            self._read_cell()
            self._has_died = True  # with its launcher

    def _read_cell(self) -> None:
        self._machine.hear_cell()
        self.hear_backlog()
        if self._machine.is_gone:
            self.note_lost_cell()

    def drain(self) -> None:
        """Take what was written before the end. It is bounded, since what is left running goes on writing."""
        for pipe, name in output_of(self._job):
            taken = 0
            while taken <= LARGEST_PIPE + USUAL_PIPE and (count := self._read_output(pipe, name)):
                taken += count

    async def finish(self, seconds: float) -> None:
        """The job has its result. Unless a last look finds a limit passed, what it has left goes on."""
        if seconds < _BRIEF:
            self._machine.tell(messages.FinishJob(self._job.number, measure=False))
        else:
            await self._machine.ask(self._job, messages.FinishJob(self._job.number, measure=True))
        self._read_cell()

    async def kill(self) -> None:
        """Returns when all that the job has started has gone."""
        await self._machine.ask(self._job, messages.KillJob(self._job.number))
        self._read_cell()

    def usage(self, seconds: float) -> Usage:
        reply = self._reply or {}
        return Usage(
            seconds, max(reply.get("cpu", 0.0), self.cpu_seconds), max(reply.get("peak", 0), self.peak_memory)
        )


def output_of(job: Job) -> list[tuple[int, OutputName]]:
    pipes: list[tuple[int, OutputName]] = [(job.stdout, "stdout"), (job.stderr, "stderr")]
    return [each for each in pipes if each[0] >= 0]


def leave_output_behind(machine: Machine, job: Job, *, if_in_use: bool = False) -> bool:
    """Give a job's pipes to the background, or close them. Returns whether any still had a writer or data."""
    pipes = output_of(job)
    in_use = [pipe for pipe, _ in pipes if poll_one(pipe, select.POLLIN) != select.POLLHUP]
    if if_in_use and not in_use:
        return False
    job.events.ignore(job.stdout, job.stderr)
    job.stdout = job.stderr = -1
    background = machine.home.background()
    for pipe, name in pipes:
        if pipe in in_use and background:
            with suppress(OSError):  # it has been closed for want of descriptors
                machine.home.drains.adopt(pipe, name, lambda: background.transcript)
        else:
            os.close(pipe)
    return bool(in_use)


def open_output(job: Job, theirs: ExitStack) -> list[int]:
    """Give the job a pipe each for stdout and stderr. Returns their writing ends, which `theirs` closes."""
    writers = []
    for name in ("stdout", "stderr"):
        reader, writer = os.pipe()
        setattr(job, name, reader)
        theirs.callback(os.close, writer)
        os.set_blocking(reader, False)
        job.events.watch(reader)
        writers.append(writer)
    return writers


def checked_pidfd(launched: Launched, job: Job) -> int:
    """The pidfd that came with an answer, or -1 if it is not of this job: the launcher is not trusted."""
    pidfd = launched.handles.pop()
    if job_mark(pid_of(pidfd)) == job.number:
        return pidfd
    os.close(pidfd)
    return -1


def explain_loss(machine: Machine, error: SandboxError) -> SandboxError:
    return steps.reword_closing(error, machine.home.ending)


class JobExecutor:
    """The executor of one job. Once that has its result, what it has started may go on."""

    may_have_left_files = True
    _job: Job

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    async def begin(self, run: Run, nursery: loops.Nursery) -> Exchange:
        machine, request = self._machine, run.request
        await machine.get_ready(request)
        self._job = job = Job()
        deadline = time.monotonic() + request.timeout
        try:
            machine.begin(job, run, deadline)
            with ExitStack() as theirs:
                launched = await machine.launch(*self._order(run, nursery, theirs), job)
            try:
                if launched.frame["type"] == "started":
                    self._on_start(launched)
                else:
                    job.frames.feed(launched.data)
            finally:
                packets.close_all(launched.handles)
        except BaseException:
            try:
                await machine.ask(job, messages.KillJob(job.number))
            finally:
                self._let_go()
            raise
        return JobExchange(run, machine, job, nursery, deadline)

    def _order(self, run: Run, nursery: loops.Nursery, theirs: ExitStack) -> tuple[Message, Sequence[int]]:
        """For the launcher, with the descriptors that `theirs` closes once it has them."""
        request = run.request
        assert isinstance(request, Command)
        stdin = []
        if request.stdin is not None:  # a copy, as the feeding may be over before the launcher's turn comes
            stdin.append(theirs.enter_context(Descriptor(os.dup(feed_stdin(nursery, request.stdin)))))
        return start_program(request), [*open_output(self._job, theirs), *stdin]

    def _on_start(self, launched: Launched) -> None:
        """Take from `launched.handles` those to keep."""

    async def stop(self, run: Run, exchange: Exchange, seconds: float) -> Usage:
        assert isinstance(exchange, JobExchange)
        if exchange.reply and not exchange.has_failed:
            await exchange.finish(seconds)
        if not exchange.reply or exchange.has_failed:
            await exchange.kill()
        exchange.drain()
        return exchange.usage(seconds)

    async def release(self, run: Run, exchange: Exchange) -> None:
        if exchange.has_lost_cell:
            self._machine.lose()
        self._let_go()

    def _let_go(self) -> None:
        self._machine.forget(self._job)
        leave_output_behind(self._machine, self._job)
        self._job.close()

    def explain(self, error: SandboxError) -> SandboxError:
        return explain_loss(self._machine, error)


def start_program(
    command: Command,
    terminal: tuple[int, int] | None = None,
    keeps_stderr: bool = False,
    sends_handles: bool = False,
) -> messages.StartProgram:
    argv, env, files = list(command.argv), dict(command.env), dict(command.files)
    return messages.StartProgram(argv, command.cwd, env, files, terminal, keeps_stderr, sends_handles)
