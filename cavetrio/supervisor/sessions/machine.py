"""The supervisor's hold on the cell where a session's jobs run, and on the launcher that starts them."""

from __future__ import annotations

import errno
import itertools
import os
import select
import socket
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ... import loops
from ...errors import SandboxError, WorkerFailed
from ...linux.marks import set_job_mark
from ...linux.processes import SIGCONT, poll_one
from ...wire import cell_messages, codec, packets
from ...wire import job_messages as messages
from ...wire.frames import HEADER, FrameReader
from ...wire.message import Message
from .. import failures
from ..endings import denials, steps
from ..links.cell import CellGone
from ..links.events import EventSet
from ..links.keeper import link_pair
from ..links.proxy import ProxyLink
from ..links.request_writer import RequestWriter
from ..request import Request
from ..run import Run
from .home import Home
from .venv import describe_venv

_LAUNCH_PATIENCE = 15.0  # seconds, which include writing a request's files
_MESSAGES_AT_A_TIME = 1000
_LONGEST_FRAME = 1 << 16
_MOST_NAMES = 1000


class Job:
    """One request's descriptors, and what the cell has said of it. `events` watches them all."""

    def __init__(self) -> None:
        self.number = 0
        self.frames = FrameReader()
        self.unheard: deque[Message] = deque()
        self.channel: socket.socket | None = None  # on which the launcher reports
        self.stdout = self.stderr = -1
        self.events = EventSet()
        try:
            self.alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)  # rung when `unheard` has more
        except OSError:
            self.events.close()
            raise
        self.events.watch(self.alarm)

    def close(self) -> None:
        """All but the output pipes, which may outlast it."""
        self.events.close()
        os.close(self.alarm)
        if self.channel:
            self.channel.close()


class Launched(NamedTuple):
    """The launcher's first answer to an order."""

    frame: dict[str, Any]
    handles: list[int]
    data: bytes  # the frame as it came


class Machine:
    """Starts a session's jobs, and passes on to each what their cell says of it."""

    proxy: ProxyLink

    def __init__(self, home: Home) -> None:
        self.home = home
        self.cell = home.cell
        self.shell = 0  # the pid that the cell is to spare
        self.launchers = 0  # how many there have been
        self._orders: socket.socket | None = None  # leads to the launcher
        self._turn = loops.Semaphore(1)  # at the launcher, whose mark each job takes
        self._asking = loops.Semaphore(1)
        self._numbers = itertools.count(1)
        self._running: dict[int, tuple[Job, Run]] = {}
        self._names: dict[int, str] = {}  # of finished jobs, which may have left something running
        self._answer: tuple[Message | None, list[int]] | None = None
        self._unsent: deque[Message] = deque()
        self._news = loops.WaitQueue()
        self._is_listening = self._is_gone = False

    def _listen(self) -> None:
        if not self._is_listening:
            self.home.reactor.watch(self.cell.link.fileno(), self.hear_cell)
            self._is_listening = True

    async def get_ready(self, request: Request) -> None:
        """Wait until a job can start: there is a launcher, and the guards are right."""
        self._listen()
        self.home.check_alive()
        if not self._has_launcher():
            async with self._turn:
                self.home.check_alive()
                with loops.cancel_scope(shield=True):
                    await self._start_launcher(request)
        if self.cell.guard:
            await self.cell.guard.settle()
        await loops.checkpoint_if_cancelled()
        self.home.check_alive()

    def _has_launcher(self) -> bool:
        return self._orders is not None and not poll_one(self._orders.fileno(), select.POLLHUP)

    async def _start_launcher(self, request: Request) -> None:
        if self._has_launcher():
            return
        if not self.launchers:
            self.proxy = self.home.add_cell(self.cell, request, self._audience)
            self.tell(messages.KeepJobs())
        try:
            if self._orders or self.cell.worker.is_dead():
                self.close()
                self.cell.worker.kill()
                await self.cell.restart_worker()
        except (CellGone, ConnectionError):
            raise self.lose() from None
        finally:
            self.launchers += 1
        self._orders, theirs = link_pair()
        opening = {"venv": describe_venv(self.cell.own_home, request.plan)}
        with theirs:
            RequestWriter(self.cell.worker.channel, self.home.tasks).send(opening, (), [theirs.fileno()])
        # At the landlock level a new worker is given its cell's mark, which must not cross with a job's.
        await self._give_order(messages.PrepareLine({}), (), None)

    def _audience(self) -> Sequence[Run]:
        """Those to whom a connection is put down, as which job made it cannot be told."""
        runs = [run for _, run in self._running.values()]
        return [run for run in runs if not run.request.runs_in_background] or runs

    def begin(self, job: Job, run: Run, deadline: float) -> None:
        job.number = next(self._numbers)
        job.unheard.clear()
        self._running[job.number] = job, run
        self.tell(messages.BeginJob(job.number, deadline, self.shell))

    def forget(self, job: Job) -> None:
        if entry := self._running.pop(job.number, None):
            self._names[job.number] = entry[1].request.name
            if len(self._names) > _MOST_NAMES:
                del self._names[next(iter(self._names))]

    async def launch(
        self, order: Message, descriptors: Sequence[int] = (), job: Job | None = None
    ) -> Launched:
        """Give the launcher an order. A `job` gets its channel. Once it is sent, this cannot be cancelled."""
        async with self._turn:
            self.home.check_alive()
            return await self._give_order(order, descriptors, job)

    async def _give_order(self, order: Message, descriptors: Sequence[int], job: Job | None) -> Launched:
        if not (orders := self._orders):
            raise launcher_lost()
        channel, theirs = link_pair()
        try:
            with theirs, suppress(ConnectionError, ProcessLookupError):  # the read below finds out
                if job:
                    set_job_mark(self.cell.worker.pid, job.number)
                self.cell.worker.kill(SIGCONT)  # in case a program has stopped it
                packets.send(orders, order, [theirs.fileno(), *descriptors])
            launched = await self._first_answer(channel)
            if job:
                job.events.watch(channel.fileno())
                job.channel = channel
            return launched
        finally:
            if not (job and job.channel is channel):
                channel.close()

    async def _first_answer(self, channel: socket.socket) -> Launched:
        try:
            with loops.move_on_after(_LAUNCH_PATIENCE, shield=True):
                await loops.wait_readable(channel)
            data, handles = packets.receive_bytes(channel, _LONGEST_FRAME)
            return Launched(codec.decode(data[HEADER.size :]), handles, data)
        except BaseException as error:
            self.cell.worker.kill()  # or it might yet carry the order out, unwatched
            if isinstance(error, EOFError | BlockingIOError):
                self.hear_cell()
                raise self.home.ending or launcher_lost() from None
            raise

    def tell(self, order: Message) -> None:
        """Orders wait in line while the cell is too busy to read them."""
        if not self._unsent:
            try:
                return self.cell.tell(order)
            except BlockingIOError:
                self.home.tasks.start_soon(self._send_the_rest)
        return self._unsent.append(order)

    async def _send_the_rest(self) -> None:
        while self._unsent:
            await self.cell.catch_up()
            with suppress(BlockingIOError):
                self.cell.tell(self._unsent[0])
                self._unsent.popleft()

    async def ask(self, job: Job, order: Message) -> None:
        """Give an order that `JobMeasured` answers, and wait for that. It cannot be cancelled."""

        def answers() -> int:
            return sum(isinstance(each, messages.JobMeasured) for each in job.unheard)

        before = answers()
        self.tell(order)
        await self._until(lambda: answers() > before)

    async def kill_leftovers(self, number: int) -> None:
        """Kill what a job that has ended has left running."""
        self.tell(messages.KillJob(number))
        await self.check_cell()

    async def check_cell(self) -> None:
        """Wait until the cell has carried out its orders so far, or is found to have gone."""
        if not self.home.ending:
            await self._ask_cell(cell_messages.Count())

    async def share(self) -> list[int]:
        """The descriptors with which one other cell can join the session."""
        answer, descriptors = await self._ask_cell(cell_messages.Share())
        if not descriptors:
            self.home.check_alive()
            if isinstance(answer, cell_messages.ShareFailed):
                hint = "Make room in the temporary folder, and try again."
                raise failures.host_exhausted(answer.cause, hint)
            raise failures.host_exhausted(os.strerror(errno.EMFILE))
        return descriptors

    async def _ask_cell(self, question: Message) -> tuple[Message | None, list[int]]:
        """For a question that is about no job. It cannot be cancelled."""
        self._listen()
        with loops.cancel_scope(shield=True):
            async with self._asking:
                self._answer = None
                self.tell(question)
                await self._until(lambda: self._answer is not None)
            if not self.home.ending and self.cell.has_lost_scratch:
                self.lose("its temporary files were removed")
        return self._answer or (None, [])

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Returns early if the cell has gone, once its processes have too."""

        async def wait() -> None:
            while not (condition() or self._is_gone):
                await self._news.wait()

        with loops.cancel_scope(shield=True):
            try:
                await self.cell.within_patience(wait)
            except CellGone:
                self.lose()
            if self._is_gone:
                await self.cell.wait_until_emptied()

    def hear_cell(self) -> None:
        """Take what the cell has said, and pass it on."""
        try:
            for _ in range(0 if self._is_gone else _MESSAGES_AT_A_TIME):
                self._pass_on(*self.cell.receive_nowait())
        except BlockingIOError:
            pass
        except CellGone:
            self.lose()
        except OSError:
            self._answer = None, []  # the host had no room for the descriptors of `Shared`
        self._news.wake_all()

    def _pass_on(self, message: Message, descriptors: list[int]) -> None:
        if isinstance(message, cell_messages.Shared | cell_messages.ShareFailed | cell_messages.Counted):
            self._answer = message, descriptors
        elif entry := self._running.get(getattr(message, "job", 0)):
            entry[0].unheard.append(message)
            os.eventfd_write(entry[0].alarm, 1)
        elif isinstance(message, messages.JobOverLimit):
            name = self._names.get(message.job, "an earlier command")
            limit = "disk" if message.limit == "scratch" else message.limit
            self.home.add_notice(f"what {name} left running passed limits.{limit}, and was ended.")
        elif isinstance(message, cell_messages.Denied) and (background := self.home.background()):
            if message.kind == "connect" and not message.target.startswith("/"):
                self.proxy.note_refusal(message.target, background)
            else:
                background.transcript.deny(
                    *denials.from_keeper(self.proxy.plan, message.kind, message.target)
                )

    @property
    def is_gone(self) -> bool:
        return self._is_gone

    def lose(self, cause: str = "its sandbox died") -> SandboxError:
        """The cell has gone, and the session's files with it."""
        if self.home.ending is None:
            self.home.ending = steps.lost(cause)
            self.home.on_loss()
        self._is_gone = True
        self.home.reactor.ignore(self.cell.link.fileno())
        self.cell.hang_up()
        for job, _ in self._running.values():
            os.eventfd_write(job.alarm, 1)
        self._news.wake_all()
        return self.home.ending

    async def end(self) -> None:
        """Once no job has a request waiting. Returns when nothing runs in the cell."""
        async with self._turn, self._asking:  # a connection or a kill may still be using the cell
            self.home.reactor.ignore(self.cell.link.fileno())
        self._unsent.clear()
        if self.launchers:
            await self.cell.end(measure=False)
        else:
            self.cell.worker.kill()  # it has run nothing

    def close(self) -> None:
        if self._orders:
            self._orders.close()
            self._orders = None


def launcher_lost() -> SandboxError:
    return WorkerFailed(
        "cave_sandbox_failed",
        "the process that starts the session's programs was killed",
        "Try again: a new one is started, and the files are kept. `kill -9 -1` or `kill -9 $PPID` does this.",
    )
