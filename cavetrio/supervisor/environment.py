"""A running confined place, and the one loop that every request goes through."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from .. import loops
from ..errors import SandboxError
from ..results import Result
from ..workspace import Workspace
from .endings import denials
from .endings.conclude import conclude
from .exchange import Exchange
from .executor import Executor
from .links.cell import CellHandle
from .links.proxy import ProxyLink
from .outcome import Stopped
from .pools import Host, Lease
from .request import OpenSession, Request
from .run import Run
from .runtime import Runtime, Runtimes


class Environment:
    """One workspace, one loopback, one view of the proxy, and the cells that run among them.

    A call uses a disposable one, with one cell. A session keeps one, which further cells can join.
    """

    def __init__(self, workspace: Workspace, runtimes: Runtimes) -> None:
        self.workspace = workspace
        self._runtimes = runtimes
        self._guests: set[tuple[Runtime, Host]] = set()
        self._names: dict[str, str] = {}  # by the stand-in address that each was given
        self._scratch_size: int | None = None  # where that is not for each cell's own plan to say

    def take(self, request: Request, host: Host | None = None) -> Awaitable[Lease]:
        """A cell under the request's plan, with a worker waiting in it. With a `host`, it joins the first."""
        runtime = self._runtimes.of(request.plan)
        if host:
            self._guests.add((runtime, host))
        return runtime.take(
            request.plan,
            self.workspace.host_path,
            imports_late=request.imports_late,
            host=host,
            scratch=self._scratch_size,
        )

    def take_home(self, opening: OpenSession) -> Awaitable[Lease]:
        """A session's first cell."""
        plan, path = opening.plan, self.workspace.host_path if opening.shows_workspace else None
        self._scratch_size = opening.steps_plan.rules.limits.disk
        return self._runtimes.of(plan).take(plan, path, imports_late=False, scratch=self._scratch_size)

    def link_to_proxy(
        self,
        request: Request,
        running: Callable[[], Sequence[Run]],
        cell: CellHandle,
        nursery: loops.TaskStarter,
        background: Run | None = None,
    ) -> ProxyLink:
        egress = partial(self._runtimes.of(request.plan).egress_for, request.plan)
        return ProxyLink(request, running, cell, nursery, egress, self._names, background)

    def dismiss_guests(self) -> None:
        while self._guests:
            runtime, host = self._guests.pop()
            runtime.dismiss(host)

    async def run(self, run: Run, executor: Executor) -> Result:
        """The life of a request. However this exits, nothing that may not go on is still running."""
        exchange = None
        try:
            # The nursery owns all that serves the request: its connections, its stdin, the host's functions.
            # Its scope joins the caller's cancellation, `run.stop` and, through the exchange, the timeout.
            async with loops.open_nursery() as nursery:
                run.stoppable(nursery.cancel_scope)
                exchange = await executor.begin(run, nursery)
                began = time.monotonic()
                try:
                    await exchange.run()
                finally:
                    run.transcript.usage = await executor.stop(run, exchange, time.monotonic() - began)
                    exchange.end_tasks()
            if exchange is None:
                return conclude(run, Stopped(run.stopped or "closed", had_worker=False))
            files = await self._collect(run, exchange) if executor.may_have_left_files else {}
        finally:
            if exchange:
                try:
                    await _note_guard_refusals(run, exchange.cell)
                finally:
                    await executor.release(run, exchange)
        try:
            return conclude(run, await exchange.outcome(), files)
        except SandboxError as error:
            raise executor.explain(error) from None

    async def _collect(self, run: Run, exchange: Exchange) -> dict[str, bytes]:
        """The files for the result. If the workspace is removed meanwhile, the request fails."""
        request, cell = run.request, exchange.cell
        if self.workspace.host_path:
            return {}
        try:
            room = request.plan.rules.limits.message
            collected = await self.workspace.collect(cell.scratch, request.files, request.collect, room)
        except OSError:
            if not cell.has_lost_scratch:
                raise
        else:
            if not cell.has_lost_scratch:
                files, left_out = run.transcript.mask_files(*collected)
                run.transcript.truncated += left_out
                return files
        exchange.note_lost_cell()
        return {}


async def _note_guard_refusals(run: Run, cell: CellHandle) -> None:
    for (kind, path), hint in (await cell.guard.refusals() if cell.guard else {}).items():
        run.transcript.deny(*denials.from_guard(run.request, kind, path, hint))
