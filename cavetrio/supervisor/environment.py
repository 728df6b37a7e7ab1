"""A running confined place, and the one loop that every request goes through."""

from __future__ import annotations

import time
from functools import partial

from .. import loops
from ..errors import SandboxError
from ..results import Result
from ..workspace import Workspace
from .endings import denials
from .endings.conclude import conclude
from .exchange import Exchange
from .executors.base import Executor
from .links.cell import CellHandle
from .links.proxy import ProxyLink
from .outcome import Stopped
from .pools import Host, Lease
from .request import Request
from .run import Run
from .runtime import Runtime, Runtimes


class Environment:
    """One workspace, one loopback, one view of the proxy, and the cells that run among them.

    A call uses a disposable one, with one cell. A session keeps one, whose `host` invites further cells.
    """

    def __init__(self, workspace: Workspace, runtimes: Runtimes) -> None:
        self.workspace = workspace
        self.host: Host | None = None
        self._runtimes = runtimes
        self._guests: set[Runtime] = set()  # those that have cells here
        self._names: dict[str, str] = {}  # by the stand-in address that each was given

    async def take(self, request: Request) -> Lease:
        """A cell of this environment, under the request's plan, with a worker waiting in it."""
        runtime = self._runtimes.of(request.plan)
        if self.host:
            self._guests.add(runtime)
        path = self.workspace.host_path
        return await runtime.take(request.plan, path, imports_late=request.imports_late, host=self.host)

    def link_to_proxy(self, run: Run, cell: CellHandle, nursery: loops.TaskStarter) -> ProxyLink:
        plan = run.request.plan
        return ProxyLink(run, cell, nursery, partial(self._runtimes.of(plan).egress_for, plan), self._names)

    def dismiss_guests(self) -> None:
        while self.host and self._guests:
            self._guests.pop().dismiss(self.host)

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
