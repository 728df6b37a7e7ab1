"""What the parts of one session have in common."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ... import loops
from ...errors import SandboxError
from ...linux.processes import memory_file
from ...policy.compiling.plan import Plan
from ...results import Result
from ...wire.cell_messages import SHARE, JoinTotals
from ..environment import Environment
from ..links.cell import CellHandle
from ..links.proxy import ProxyLink
from ..pools import Lease
from ..request import Request
from ..run import Run
from ..transcript import Transcript
from .background import Drains, Reactor
from .network import SessionNetwork

_MOST_NOTICES = 20


class Home:
    """A session's environment, the cell that holds its files and its loopback, and its background work."""

    def __init__(
        self, environment: Environment, lease: Lease, nursery: loops.Nursery, plans: Sequence[Plan]
    ) -> None:
        """The session as a whole may hold as much as the widest of `plans` allows."""
        self.environment = environment
        self.lease = lease
        self.cell = lease.cell
        self.tasks = loops.TaskSet(nursery)
        self.reactor = Reactor(self.tasks)
        self.drains = Drains(self.tasks)
        self.ending: SandboxError | None = None  # why it serves no more requests
        self.last_used = loops.current_time()
        self.users = 0
        self.on_loss: Callable[[], object] = lambda: None
        assert self.cell.name_server
        self._network = SessionNetwork(self.reactor, self.cell.name_server)
        self._plans = list(plans)
        self._slots: list[CellHandle | None] = []  # the cells, in the order of their shares in `_totals`
        self._totals: int | None = None
        self._background: Run | None = None
        self._denials_taken = 0
        self._notices: list[str] = []
        self.cell.events.ignore(self.cell.name_server.fileno())

    def check_alive(self) -> None:
        if self.ending:
            raise type(self.ending)(self.ending.code, self.ending.message, self.ending.hint)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The session is not idle meanwhile."""
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1
            self.last_used = loops.current_time()

    def background(self, like: Request | None = None) -> Run | None:
        """Where the output, denials and connections of no request go. The first cell's request shapes it."""
        if self._background is None and like:
            self._background = Run(like, Transcript(like, keeps_newest=True))
        return self._background

    def take_background(self) -> Result:
        if self._background is None:
            return Result()
        self.give_notices(transcript := self._background.transcript)
        denials, self._denials_taken = transcript.denials[self._denials_taken :], len(transcript.denials)
        truncated, masked = tuple(transcript.truncated), tuple(transcript.masked)
        transcript.truncated, transcript.masked = [], []
        stdout, stderr = transcript.take("stdout"), transcript.take("stderr")
        return Result(
            stdout=stdout, stderr=stderr, truncated=truncated, denials=tuple(denials), masked=masked
        )

    def add_cell(self, cell: CellHandle, request: Request, running: Callable[[], Sequence[Run]]) -> ProxyLink:
        """Serve a cell's network, and count it towards the session's limits."""
        background, connections = self.background(request), loops.TaskSet(self.tasks)
        assert background
        proxy = self.environment.link_to_proxy(request, running, cell, connections, background)
        if self._totals is None:
            self._totals = memory_file("totals")
        if request.plan not in self._plans:
            self._plans.append(request.plan)
        if None not in self._slots:
            self._slots.append(None)
        self._slots[self._slots.index(None)] = cell
        limits = [plan.rules.limits for plan in self._plans]
        memory, processes, threads = map(
            max, zip(*((it.memory, it.processes, it.threads) for it in limits), strict=True)
        )
        cell.tell(JoinTotals(self._slots.index(cell), (memory, processes, threads)), [self._totals])
        self._network.add(cell, proxy, connections)
        return proxy

    def remove_cell(self, cell: CellHandle) -> None:
        self._network.remove(cell)
        if cell in self._slots and self._totals is not None:
            self._slots[slot := self._slots.index(cell)] = None
            os.pwrite(self._totals, bytes(SHARE.size), slot * SHARE.size)

    def add_notice(self, text: str) -> None:
        """Say this in the next result."""
        if len(self._notices) < _MOST_NOTICES:
            self._notices.append(text)

    def give_notices(self, transcript: Transcript) -> None:
        while self._notices:
            transcript.write("stderr", f"cavetrio: {self._notices.pop(0)}\n".encode(errors="replace"))

    def release(self) -> None:
        """Give the cell back, once its guests have gone."""
        self.remove_cell(self.cell)
        self.reactor.ignore(self.cell.link.fileno())
        self.drains.close()
        self.tasks.cancel()
        if self._totals is not None:
            os.close(self._totals)
            self._totals = None
        self.cell.watch_all()
        self.lease.pool.release(self.cell)
