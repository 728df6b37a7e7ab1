"""A cell: the place that one worker after another runs in. It meters, kills and cleans.

the supervisor says    and the cell answers
                       ("made",)           with the handles of its site
("renew",)             ("ready", ...)      also at first; with a ruleset and the workspace, if they are new
("begin", seconds)     ("limit", name, ...) only if it has had to kill everything
("end", measure)       ("ended", ...)      once nothing runs, with what it measured

and in a session
("rest",)                                  the step is over
("measure",)           ("measured", ...)   likewise, after a last look at its limits
("roll back",)         ("rolled back",)    with the pidfd of the sleeping copy, if it found one to spare
                       ("exited", status)  when such a copy dies, as the template is not its parent
("lend",)              ("lent",)           with its scratch space, for a command's cell
"""

from __future__ import annotations

import os
import select
import time

from ..linux.processes import cpu_seconds_of, open_pidfd, read_proc
from ..linux.sockets import Socket
from ..wire import layout, packets
from .meter import Meter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ..wire.blueprint import Blueprint, View
    from .level import Site

_QUICKEST_LOOK = 0.005
_SLOWEST_LOOK = 0.05
_SHARE_OF_A_CORE = 0.03
# A waiting worker has run the user's modules, so it is watched too, less and less often.
_FIRST_IDLE_LOOK = 0.1
_SLOWEST_IDLE_LOOK = 2.0
# The supervisor's own deadline comes first, unless its thread is stalled.
_DEADLINE_GRACE = 0.05
_QUICK_STEP_MS = 2


class Cell:
    def __init__(self, site: Site, blueprint: Blueprint, view: View, link: Socket) -> None:
        self._site = site
        self._link = link
        self._workspace = view["workspace"][0] if view["workspace"] else site.workspace
        self._meter = Meter(blueprint, site.host_folders)
        self._is_session = blueprint["role"] == "sessions"
        self._runs_commands = blueprint["role"] == "commands"
        self._has_killed = False
        self._has_begun = False
        self._is_step_unmeasured = False
        self._spared: int | None = None
        self._clocks: dict[int, float | None] = {}  # by pid, as of the last look between calls

    def serve(self) -> None:
        """Returns when the supervisor hangs up."""
        self._send(("made",), self._site.handles())
        self._announce_ready(is_new=True)
        incoming = select.poll()
        incoming.register(self._link, select.POLLIN)
        pause, deadline = _FIRST_IDLE_LOOK, None
        while True:
            # A command's worker runs nothing of the user's while it waits.
            if not incoming.poll(None if deadline is None and self._runs_commands else pause * 1000):
                pause = self._look_between_calls(pause) if deadline is None else self._look(deadline)
                continue
            try:
                message, _ = packets.receive(self._link)
            except EOFError:
                return
            if message[0] == "begin":
                self._begin(incoming)
                pause, deadline = _QUICKEST_LOOK, time.monotonic() + message[1] + _DEADLINE_GRACE
                continue
            pause, deadline, self._clocks = _FIRST_IDLE_LOOK, None, {}
            if message[0] == "renew":
                self._renew()
            elif message[0] == "end":
                self._end_call(measure=message[1])
            elif message[0] == "measure":
                self._enforce(is_last=True)
                self._send(("measured", *self._meter.figures), [])
            elif message[0] == "roll back":
                self._roll_back()
            elif message[0] == "lend":
                self._send(("lent",), [self._site.lend()])

    def _send(self, message: tuple[object, ...], handles: list[int]) -> None:
        try:
            packets.send(self._link, message, handles)
        finally:
            packets.close_all(handles)

    def _begin(self, incoming: select.poll) -> None:
        if not self._has_begun:
            self._meter.begin()
        self._has_begun = True
        # Reading /proc competes with the step for a core, and most steps are over before it would matter.
        self._is_step_unmeasured = self._is_session and bool(incoming.poll(_QUICK_STEP_MS))
        if self._is_session and not self._is_step_unmeasured:
            self._begin_step()

    def _begin_step(self) -> None:
        self._is_step_unmeasured = False
        self._meter.begin_step(self._site.processes())

    def _look(self, deadline: float) -> float:
        """Hold the tree to its limits. Returns how long to wait before looking again."""
        cost_before = time.thread_time()
        self._reap()
        self._enforce(is_late=time.monotonic() > deadline)
        cost = time.thread_time() - cost_before
        return max(_QUICKEST_LOOK, min(cost / _SHARE_OF_A_CORE, _SLOWEST_LOOK))

    def _look_between_calls(self, last_pause: float) -> float:
        """Processes that have not run have started nothing and taken nothing, so their clocks are enough."""
        if self._clocks and self._clocks == _read_clocks(self._clocks):
            return min(last_pause * 2, _SLOWEST_IDLE_LOOK)
        self._reap()
        self._clocks = _read_clocks(self._site.processes())
        if list(self._clocks) != self._site.processes():
            self._clocks = {}
        self._enforce()
        return _FIRST_IDLE_LOOK if self._clocks else min(last_pause * 2, _SLOWEST_IDLE_LOOK)

    def _enforce(self, *, is_late: bool = False, is_last: bool = False) -> None:
        if self._has_killed and not self._is_session:
            return
        if self._is_step_unmeasured:
            self._begin_step()
        if is_late and not self._has_killed:
            limit: str | None = "timeout"
        else:
            limit = self._meter.check(self._site.processes(), *self._site.disk_usage(exactly=is_last))
        if limit:
            # Said first, so that the supervisor has the reason by the time it sees the worker die.
            self._send(("limit", limit, *self._meter.figures), [])
            # A copy is known only by its name, so one that passes a limit in turn is not spared twice.
            self._kill(spare_copy=self._is_session and not self._has_killed)
            self._has_killed = True

    def _kill(self, *, spare_copy: bool) -> int | None:
        copy = next(filter(_is_sleeping_copy, self._site.processes()[::-1]), None) if spare_copy else None
        self._site.kill(but=copy)
        self._reap()
        if copy:
            self._meter.reset()
            self._begin_step()
            if self._site.disk_usage(exactly=True)[1]:
                self._meter.excuse_full_disk()
        return copy

    def _reap(self) -> None:
        for pid, status, usage in self._site.reap():
            self._meter.add_orphan(usage)
            if pid == self._spared:
                self._send(("exited", status), [])

    def _roll_back(self) -> None:
        figures = self._meter.figures
        self._spared = self._kill(spare_copy=True)
        self._has_killed = False
        self._send(("rolled back", *figures), [open_pidfd(self._spared)] if self._spared else [])

    def _end_call(self, *, measure: bool) -> None:
        if measure:
            self._enforce(is_last=True)
        self._spared = None
        self._kill(spare_copy=False)
        meter = self._meter
        self._send(("ended", meter.cpu_seconds, meter.orphans_seconds, meter.memory.peak), [])

    def _renew(self) -> None:
        self._kill(spare_copy=False)
        self._has_killed = self._has_begun = False
        is_new = self._site.renew()
        self._meter.reset()
        self._announce_ready(is_new=is_new)

    def _announce_ready(self, *, is_new: bool) -> None:
        if not is_new:
            return self._send(("ready",), [])
        ruleset, folder_times = self._site.ruleset()
        handles = [ruleset, os.open(self._site.workspace, os.O_RDONLY | os.O_DIRECTORY)]
        self._send(("ready", self._workspace, self._site.environment, folder_times), handles)


def _read_clocks(pids: Iterable[int]) -> dict[int, float | None]:
    return {pid: cpu_seconds_of(pid) for pid in pids}


def _is_sleeping_copy(pid: int) -> bool:
    try:
        name, _, rest = read_proc(f"/proc/{pid}/stat").rpartition(b") ")
    except OSError:
        return False
    return name == f"{pid} ({layout.SAVED_STATE}".encode() and rest[:1] not in b"ZX"
