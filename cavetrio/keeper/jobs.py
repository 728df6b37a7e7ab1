"""Holds a session's jobs to their limits. They share one cell, and are told apart by their marks."""

from __future__ import annotations

import math
import time

from ..linux.marks import job_mark
from ..linux.processes import (
    SIGCONT,
    SIGKILL,
    SIGSTOP,
    has_pending_signals,
    send_signal,
    wait_for_exit,
)
from ..wire import job_messages as messages
from . import roles
from .freezer import Freezer, read_clocks
from .meter import NOTABLE_WRITE, TICKS_A_SECOND, bytes_written_by, pause_after_look
from .tree import look_at

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..wire.message import Message
    from .meter import Meter
    from .protocols import CellBackend
    from .tree import ProcessState

    Jobs = dict[int, list[ProcessState]]

_FIRST_LOOK = 0.005
# The longest pauses while nothing has run: beside processes that may wake, and beside none.
_BESIDE_SLEEPERS, _BESIDE_NOTHING = 0.2, 2.0
_DEADLINE_GRACE = 0.05  # the supervisor's own deadline comes first, unless it is stalled
_ROUNDS_BEFORE_FREEZING = 8
_DELIVERY_PAUSE, _DELIVERY_PATIENCE = 0.0001, 0.1
_OF_THE_DISK = ("disk", "scratch")


class JobWatcher:
    """Ends the job that passes a limit, and leaves the others alone."""

    def __init__(
        self, backend: CellBackend, meter: Meter, cpu_limit: float, send: Callable[[Message], None]
    ) -> None:
        self._backend = backend
        self._meter = meter
        self._cpu_limit = cpu_limit
        self._send = send
        self._shell = 0
        self._is_looking_again = False  # for the job that has filled the disk
        self._filled_disk = 0  # the last job to have done so with only the shell left of it
        self._deadlines: dict[int, float] = {}  # of the jobs that have no result yet
        self._frozen: dict[int, Freezer] = {}
        self._ticks: dict[tuple[int, int], int] = {}  # of each process, as of the last look
        self._written: dict[tuple[int, int], int] = {}
        self._seen_ticks: dict[int, int] = {}  # of each job, over all looks
        self._cpu_seconds: dict[int, float] = {}
        self._writes: dict[int, int] = {}  # of each job, in its last look with any
        self._clocks: dict[int, float | None] = {}
        self._pause = _FIRST_LOOK
        self.next_look = math.inf  # by `time.monotonic`

    def obey(self, order: Message) -> bool:
        """False if it is not about jobs."""
        match order:
            case messages.BeginJob(job=job):
                self._deadlines[job], self._shell = order.deadline, order.shell
            case messages.ResumeJob(job=job):
                self._deadlines[job] = order.deadline
                self._thaw(job)
            case messages.FinishJob(job=job):
                if order.measure:
                    self._enforce(finished=job)
                    self._send(messages.JobMeasured(*self._figures(job), job))
                self._deadlines.pop(job, None)
                self._thaw(job)
            case messages.KillJob(job=job):
                self._deadlines.pop(job, None)
                self._kill(job)
                self._thaw(job)
                self._send(messages.JobMeasured(*self._figures(job), job))
            case _:
                return False
        self._clocks, self._pause = {}, _FIRST_LOOK
        self.next_look = min(self.next_look, time.monotonic() + _FIRST_LOOK)
        return True

    def look(self) -> None:
        """Processes that have not run have started nothing and taken nothing, so their clocks are enough."""
        cost_before = time.thread_time()
        if self._clocks and self._clocks == read_clocks(self._clocks):
            has_sleepers = len(self._clocks) > 1 + (self._shell in self._clocks)
            self._pause = min(2 * self._pause, _BESIDE_SLEEPERS if has_sleepers else _BESIDE_NOTHING)
        else:
            self._clocks = read_clocks(self._backend.processes())
            if list(self._clocks) != self._backend.processes():
                self._clocks = {}
            self._enforce()
            self._pause = pause_after_look(time.thread_time() - cost_before)
        self._keep_time()
        deadlines = (at + _DEADLINE_GRACE for job, at in self._deadlines.items() if job not in self._frozen)
        self.next_look = min([time.monotonic() + self._pause, *deadlines])

    def _keep_time(self) -> None:
        """A job may have finished while the host was stalled, so at its deadline it is only frozen."""
        for job, deadline in list(self._deadlines.items()):
            if freezer := self._frozen.get(job):
                if freezer.has_escaped():
                    self._stop(job, "timeout")
            elif time.monotonic() >= deadline + _DEADLINE_GRACE:
                members = self._sort(look_at(self._backend.processes())).get(job, [])
                first = min(members, key=lambda each: (each.start_tick, each.pid), default=None)
                is_waiting = first is not None and roles.waits_for_host(members, first)
                self._freeze(job)
                self._send(messages.JobPaused(deadline, 0.0 if is_waiting else math.inf, job))

    def _enforce(self, finished: int | None = None) -> None:
        for _, _, usage in self._backend.reap():
            self._meter.add_orphan(usage)
        # First, so that whatever has filled it is in the counters that are read below.
        scratch = self._backend.disk_usage(exactly=finished is not None)
        tree = look_at(self._backend.processes())
        jobs = self._sort(tree)
        self._count_cpu_and_writes(jobs)
        for job in jobs:
            if self._cpu_seconds[job] > self._cpu_limit:
                self._stop(job, "cpu")
        own_processes = 1 + any(each.pid == self._shell for each in tree)
        if limit := self._meter.check_holdings(tree, own_processes, *scratch):
            if (culprit := self._blame(limit, jobs, finished)) is not None:
                self._stop(culprit, limit)
            elif limit in _OF_THE_DISK and not self._is_looking_again:
                # What a child has written shows again only once its parent has waited for it.
                self._is_looking_again, self._clocks = True, {}
                return
            if limit in _OF_THE_DISK:  # what is there already must not end the job that would clear it
                self._writes.clear()
                self._meter.start_disk_afresh()
        self._is_looking_again = False

    def _sort(self, tree: list[ProcessState]) -> Jobs:
        """The live processes of each job. The launcher belongs to none, whatever its mark."""
        launcher = roles.find_worker(tree, None)
        jobs: Jobs = {}
        for process in tree:
            if process.is_live and process is not launcher:
                jobs.setdefault(job_mark(process.pid), []).append(process)
        jobs.pop(0, None)  # they have just ended
        return jobs

    def _count_cpu_and_writes(self, jobs: Jobs) -> None:
        ticks, written = {}, {}
        for job, members in jobs.items():
            seen, waited_for, wrote = self._seen_ticks.get(job, 0), 0, 0
            for process in members:
                ticks[process.identity] = process.own_ticks
                seen += process.own_ticks - self._ticks.get(process.identity, 0)
                if process.pid != self._shell:  # whose figures include earlier lines
                    waited_for += process.own_ticks + process.reaped_ticks
                written[process.identity] = total = bytes_written_by(process)
                wrote += total - self._written.get(process.identity, total * (process.pid == self._shell))
            self._seen_ticks[job] = seen
            self._cpu_seconds[job] = max(
                self._cpu_seconds.get(job, 0.0), max(seen, waited_for) / TICKS_A_SECOND
            )
            self._writes[job] = self._writes.get(job, 0) // 2 + max(wrote, 0)
        self._ticks, self._written = ticks, written
        for job in self._cpu_seconds.keys() - jobs.keys() - self._deadlines.keys():
            for figures in (self._seen_ticks, self._cpu_seconds, self._writes):
                figures.pop(job, None)

    def _blame(self, limit: str, jobs: Jobs, finished: int | None) -> int | None:
        """The job that holds most, or that has lately written most. Another cell may have filled the disk."""
        if limit in _OF_THE_DISK:
            writer = max(self._writes, key=self._writes.__getitem__, default=None)
            return (
                writer if writer and self._writes[writer] >= NOTABLE_WRITE else finished or self._last_begun()
            )

        def holding(job: int) -> int:
            if limit == "memory":
                return sum(sum(process.memory_share()) for process in jobs[job])
            return sum(process.threads if limit == "threads" else 1 for process in jobs[job])

        return max(jobs, key=holding, default=None)

    def _last_begun(self) -> int | None:
        """Of the jobs that have a deadline and have written anything."""
        timed = (job for job, deadline in self._deadlines.items() if deadline < math.inf)
        return max((job for job in timed if self._writes.get(job)), default=None)

    def _stop(self, job: int, limit: str) -> None:
        # Said first, so that the supervisor has the reason by the time that it sees a death.
        self._send(messages.JobOverLimit(*self._figures(job), limit, job))
        if self._is_shell_at_fault(job, limit):
            send_signal(self._shell, SIGKILL)
            wait_for_exit(self._shell)
        self._kill(job)
        self._seen_ticks[job], self._cpu_seconds[job] = 0, 0.0

    def _is_shell_at_fault(self, job: int, limit: str) -> bool:
        """Whether the shell itself has passed the limit, in a way that dropping its line cannot end."""
        if self._members(job, with_shell=True) != [self._shell]:
            return False
        if limit in _OF_THE_DISK:  # the first time, it was more likely a child that has ended since
            is_again, self._filled_disk = self._filled_disk == job, job
            return is_again and job not in self._deadlines
        return limit == "memory" or (limit == "cpu" and job not in self._deadlines)

    def _members(self, job: int, *, with_shell: bool = False) -> list[int]:
        members = self._sort(look_at(self._backend.processes())).get(job, [])
        return [each.pid for each in members if with_shell or each.pid != self._shell]

    def _freeze(self, job: int) -> None:
        self._frozen[job] = Freezer(lambda: self._members(job, with_shell=True))
        self._frozen[job].freeze()

    def _thaw(self, job: int) -> None:
        if freezer := self._frozen.pop(job, None):
            freezer.thaw()

    def _kill(self, job: int) -> None:
        """Returns when they have gone. A shell that runs the job is told to drop its line first."""
        members = self._members(job)
        if self._shell in self._members(job, with_shell=True):
            # Only once they are listed, as it ignores the signal until its line has begun. And bash loses
            # a signal that comes together with a SIGCHLD.
            for number in (SIGCONT, messages.DROP_THE_LINE):
                send_signal(self._shell, number)
                _wait_until_delivered(self._shell)
        everything, rounds = Freezer(self._backend.processes), 0
        while members:
            if (rounds := rounds + 1) == _ROUNDS_BEFORE_FREEZING:
                everything.freeze()  # they fork as fast as they are killed
            for number in (SIGSTOP, SIGKILL):  # so that none acts on another's death
                for pid in members:
                    send_signal(pid, number)
            for pid in members:
                wait_for_exit(pid)
            members = self._members(job)
        everything.thaw()

    def _figures(self, job: int) -> tuple[float, int]:
        return self._cpu_seconds.get(job, 0.0), self._meter.memory.peak


def _wait_until_delivered(pid: int) -> None:
    """Give a process a short time to take the signals that are pending for it."""
    deadline = time.monotonic() + _DELIVERY_PATIENCE
    while has_pending_signals(pid) and time.monotonic() < deadline:
        time.sleep(_DELIVERY_PAUSE)
