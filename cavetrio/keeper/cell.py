"""A cell: the place that one worker after another runs in. It meters, kills and cleans."""

from __future__ import annotations

import os
import select
import time

from ..linux.processes import SIGCONT, interrupt, open_pidfd, send_signal
from ..linux.sockets import Socket
from ..wire import cell_messages as messages
from ..wire import packets
from ..wire.job_messages import KeepJobs
from . import roles
from .freezer import Freezer, read_clocks
from .jobs import JobWatcher
from .meter import Meter, pause_after_look
from .totals import SessionTotals
from .tree import look_at

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..wire.blueprint import Blueprint
    from ..wire.keeper_messages import OpenCell
    from ..wire.message import Message
    from .protocols import CellBackend

_QUICKEST_LOOK = 0.005
_SLOWEST_LOOK = 0.05
# A waiting worker has run the user's modules, so it is watched too, less and less often.
_FIRST_IDLE_LOOK = 0.1
_SLOWEST_IDLE_LOOK = 2.0
# The supervisor's own deadline comes first, unless its thread is stalled.
_DEADLINE_GRACE = 0.05
_QUICK_STEP_MS = 2
_LONGEST_POLL = 3600.0


class Cell:
    """One cell's main loop, which obeys the supervisor and holds each call to its limits."""

    def __init__(
        self,
        backend: CellBackend,
        blueprint: Blueprint,
        order: OpenCell,
        link: Socket,
        size_notes: int | None,
    ) -> None:
        self._backend = backend
        self._link = link
        self._workspace = shown[0] if (shown := order.view["workspace"]) else backend.workspace
        self._meter = Meter(blueprint, order.plan, backend.host_folders, size_notes)
        self._cpu_limit = order.plan["cpu"]
        self._is_session = False  # its worker is one that a session keeps
        self._runs_commands = blueprint["role"] == "commands"
        self._has_killed = False
        self._has_begun = False
        self._is_step_unmeasured = False
        self._spared: int | None = None
        self._freezer = Freezer(backend.processes)
        self._is_halted = False
        self._began = 0.0
        self._deadline: float | None = None  # None between calls
        self._last_unblocked = 0.0  # when the work was last seen not to wait for the host
        self._counted: set[tuple[int, int]] = set()
        self._clocks: dict[int, float | None] = {}  # by pid, as of the last look between calls

    def serve(self) -> None:
        """Carry out the supervisor's orders until it hangs up."""
        self._send(messages.Made(), self._backend.handles())
        self._announce_ready(is_new=True)
        incoming = select.poll()
        incoming.register(self._link, select.POLLIN)
        try:
            self._obey_until_hung_up(incoming)
        except EOFError:
            return
        finally:
            self._meter.join_totals(None)

    def _obey_until_hung_up(self, incoming: select.poll) -> None:
        pause = _FIRST_IDLE_LOOK
        while True:
            # A command's worker runs nothing of the user's while it waits.
            if not incoming.poll(None if self._deadline is None and self._runs_commands else pause * 1000):
                pause = self._look(self._deadline) if self._deadline else self._look_between_calls(pause)
                continue
            message, handles = packets.receive(self._link)
            self._deadline, self._clocks = None, {}
            self._obey(message, handles, incoming)
            pause = _QUICKEST_LOOK if self._deadline else _FIRST_IDLE_LOOK

    def _obey(self, order: Message, handles: list[int], incoming: select.poll) -> None:
        match order:
            case messages.Begin():
                self._begin(incoming, order.began, order.deadline)
            case messages.Renew():
                self._renew()
            case messages.End():
                self._end_call(measure=order.measure)
            case messages.Rest():
                self._thaw()
            case messages.Resume():
                self._run_until(order.deadline)
            case messages.Measure():
                self._measure_step()
            case messages.Count():
                self._counted = {process.identity for process in look_at(self._backend.processes())}
                self._send(messages.Counted())
            case messages.Halt():
                self._halt()
            case messages.Interrupt():
                self._interrupt(order.deadline)
            case messages.Sweep():
                self._sweep()
            case messages.RollBack():
                self._roll_back(spare_copy=order.spare_copy)
            case messages.Share():
                self._share()
            case messages.KeepWorker():
                self._is_session = True
            case messages.JoinTotals():
                self._meter.join_totals(SessionTotals(handles[0], order.slot, order.limits))
            case KeepJobs():
                self._keep_jobs(incoming)

    def _share(self) -> None:
        try:
            shared = self._backend.share()
        except OSError as error:
            return self._send(messages.ShareFailed(str(error)))
        return self._send(messages.Shared(), shared)

    def _keep_jobs(self, incoming: select.poll) -> None:
        """Serve a session's launcher until the order to end it."""
        self._meter.begin()
        watcher = JobWatcher(self._backend, self._meter, self._cpu_limit, self._send)
        while True:
            if (wait := watcher.next_look - time.monotonic()) <= 0:
                watcher.look()
            elif incoming.poll(min(wait, _LONGEST_POLL) * 1000):
                order, handles = packets.receive(self._link)
                if not watcher.obey(order):
                    self._obey(order, handles, incoming)
                    if isinstance(order, messages.End | messages.Renew):
                        return

    def _send(self, message: Message, handles: Sequence[int] = ()) -> None:
        try:
            packets.send(self._link, message, handles)
        finally:
            packets.close_all(handles)

    def _begin(self, incoming: select.poll, began: float, deadline: float) -> None:
        self._began = self._last_unblocked = began
        self._deadline = deadline
        if not self._has_begun:
            self._meter.begin()
        self._has_begun = True
        # Reading /proc competes with the step for a core, and most steps are over before it would matter.
        self._is_step_unmeasured = self._is_session and bool(incoming.poll(_QUICK_STEP_MS))
        if self._is_session and not self._is_step_unmeasured:
            self._begin_step()

    def _begin_step(self) -> None:
        self._is_step_unmeasured = False
        self._meter.begin_step(self._backend.processes())

    def _run_until(self, deadline: float) -> None:
        self._deadline, self._last_unblocked = deadline, time.monotonic()
        self._thaw()

    def _thaw(self) -> None:
        if not self._is_halted:
            self._freezer.thaw()

    def _look(self, deadline: float) -> float:
        """Hold the tree to its limits. Returns how long to wait before looking again."""
        cost_before = time.thread_time()
        self._reap()
        self._enforce()
        if not (self._has_killed or self._is_halted):
            self._keep_time(deadline)
        return pause_after_look(time.thread_time() - cost_before)

    def _keep_time(self, deadline: float) -> None:
        """Enforce the deadline.

        Work that waits for a stalled host may have finished, so it is only frozen.
        """
        if self._freezer.is_frozen:
            if self._freezer.has_escaped():
                self._stop("timeout")
            return
        now = time.monotonic()
        is_late = now > deadline + _DEADLINE_GRACE
        if not is_late and now < self._last_unblocked + _SLOWEST_LOOK:
            return
        tree = look_at(self._backend.processes())
        worker = roles.find_worker(tree, self._spared)
        if worker is None:
            if is_late:  # the supervisor will find how it ended
                self._kill(spare_copy=self._is_session)
                self._has_killed = True
        elif not roles.waits_for_host(tree, worker):
            self._last_unblocked = now
            if is_late:
                self._stop("timeout")
        elif is_late:
            self._freezer.freeze()
            self._send(messages.Paused(deadline, self._last_unblocked))

    def _look_between_calls(self, last_pause: float) -> float:
        """Check an idle cell. Processes that have not run have taken nothing, so their clocks are enough."""
        if self._clocks and self._clocks == read_clocks(self._clocks):
            return min(last_pause * 2, _SLOWEST_IDLE_LOOK)
        self._reap()
        self._clocks = read_clocks(self._backend.processes())
        if list(self._clocks) != self._backend.processes():
            self._clocks = {}
        self._enforce()
        return _FIRST_IDLE_LOOK if self._clocks else min(last_pause * 2, _SLOWEST_IDLE_LOOK)

    def _enforce(self, *, is_last: bool = False) -> None:
        if self._has_killed and not self._is_session:
            return
        if self._is_step_unmeasured:
            self._begin_step()
        self._meter.memory.is_session = self._is_session
        pids, scratch = self._backend.processes(), self._backend.disk_usage(exactly=is_last)
        if limit := self._meter.check(pids, *scratch, is_in_step=is_last or self._deadline is not None):
            self._stop(limit, is_last=is_last)

    def _stop(self, limit: str, *, is_last: bool = False) -> None:
        # Said first, so that the supervisor has the reason by the time it sees the worker die.
        self._send(messages.LimitPassed(*self._meter.figures, limit))
        is_in_step = self._is_session and (is_last or self._deadline is not None)
        if is_in_step and not (self._is_halted or self._has_killed):
            self._is_halted = True
            self._freezer.freeze()
            self._kill_the_steps_own()
            self._start_afresh()
            self._meter.memory.is_interrupting = True
        else:
            # A copy is known only by its name, so one that passes a limit in turn is not spared twice.
            self._kill(spare_copy=self._is_session and not self._has_killed)
            self._has_killed = True

    def _measure_step(self) -> None:
        self._enforce(is_last=True)
        self._thaw()
        self._send(messages.Measured(*self._meter.figures))

    def _sort_processes(self) -> tuple[int | None, int | None, set[int]]:
        """The worker, its sleeping copy, and the processes of earlier steps."""
        tree = look_at(self._backend.processes())
        found = roles.find_worker(tree, self._spared), roles.find_copy(tree)
        worker, copy = (process.pid if process else None for process in found)
        own = set(filter(None, (worker, copy)))
        return worker, copy, roles.from_earlier_steps(tree, own, self._began, self._counted)

    def _kill_the_steps_own(self, *, spare_copy: bool = True) -> None:
        worker, copy, earlier = self._sort_processes()
        self._backend.kill(but={*filter(None, (worker, spare_copy and copy)), *earlier})
        self._reap()

    def _halt(self) -> None:
        self._is_halted = True
        self._freezer.freeze()
        worker, copy, earlier = self._sort_processes()
        if copy:
            send_signal(copy, SIGCONT)  # the supervisor has a question for it
        self._send(messages.Halted(*self._meter.figures, bool(worker), bool(copy), bool(earlier)))

    def _interrupt(self, deadline: float) -> None:
        """Send the step SIGINT. As at a terminal, the processes that it has started get the signal too."""
        _, copy, earlier = self._sort_processes()
        for pid in set(self._backend.processes()) - {copy, *earlier}:
            interrupt(pid)
        self._is_halted = False
        self._run_until(deadline)

    def _sweep(self) -> None:
        self._freezer.freeze()
        self._kill_the_steps_own()
        self._meter.memory.is_interrupting = False
        self._enforce(is_last=True)
        if not (self._is_halted or self._has_killed):
            self._kill_the_steps_own(spare_copy=False)  # one of them may have taken its name
        self._thaw()
        self._send(messages.Measured(*self._meter.figures))

    def _kill(self, *, spare_copy: bool) -> int | None:
        copy = roles.find_copy(look_at(self._backend.processes())) if spare_copy else None
        self._backend.kill(but=[copy.pid] if copy else [])
        self._is_halted = False
        self._freezer.thaw()
        self._reap()
        if copy is None:
            return None
        send_signal(copy.pid, SIGCONT)
        self._start_afresh()
        return copy.pid

    def _start_afresh(self) -> None:
        """Forget what a stopped step has used, which would otherwise stop the next one too."""
        self._meter.reset()
        self._begin_step()
        if self._backend.disk_usage(exactly=True)[1]:
            self._meter.excuse_full_disk()

    def _reap(self) -> None:
        for pid, status, usage in self._backend.reap():
            self._meter.add_orphan(usage)
            if pid == self._spared:
                self._send(messages.CopyExited(status))

    def _roll_back(self, *, spare_copy: bool) -> None:
        figures = self._meter.figures
        self._spared = self._kill(spare_copy=spare_copy)
        if not self._spared:
            self._start_afresh()  # for a new interpreter
        self._has_killed = False
        self._send(messages.RolledBack(*figures), [open_pidfd(self._spared)] if self._spared else [])

    def _end_call(self, *, measure: bool) -> None:
        if measure:
            self._enforce(is_last=True)
        self._spared = None
        self._kill(spare_copy=False)
        meter = self._meter
        self._send(messages.Ended(meter.cpu_seconds, meter.orphans_seconds, meter.memory.peak))

    def _renew(self) -> None:
        self._kill(spare_copy=False)
        self._has_killed = self._has_begun = self._is_session = False
        self._meter.join_totals(None)
        is_new = self._backend.renew()
        self._meter.reset()
        self._announce_ready(is_new=is_new)

    def _announce_ready(self, *, is_new: bool) -> None:
        loopback = self._backend.loopback_address()
        if not is_new:
            return self._send(messages.Ready(loopback))
        ruleset, folder_times = self._backend.ruleset()
        handles = [ruleset, os.open(self._backend.workspace, os.O_RDONLY | os.O_DIRECTORY)]
        self._send(
            messages.Renewed(loopback, self._workspace, self._backend.environment, folder_times), handles
        )
