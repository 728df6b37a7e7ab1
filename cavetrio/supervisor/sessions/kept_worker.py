"""Carries out a session's steps, or its tool calls, in a worker that outlasts each of them."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import attrs

from ... import loops
from ...errors import SandboxError
from ...results import Usage
from ...wire import cell_messages as messages
from .. import failures
from ..endings import steps
from ..endings.conclude import conclude
from ..exchange import Exchange
from ..links.cell import CellHandle
from ..links.proxy import ProxyLink
from ..pools import Lease
from ..request import OpenWorker, Request, Step
from ..run import Run
from ..transcript import Transcript
from ..worker_exchange import WorkerExchange
from .machine import Machine
from .savepoint import Savepoint
from .venv import describe_venv

_QUICK = 0.002  # seconds, in which a step cannot get far past any limit


class _Started(NamedTuple):
    """A kept worker's cell, which is a guest in its session's environment."""

    lease: Lease
    proxy: ProxyLink
    savepoint: Savepoint


class KeptWorker:
    """The executor of a session's steps, or of its calls to the tools of one plan. They take turns.

    The worker starts when it is first needed, and again if it has been lost.
    """

    may_have_left_files = True

    def __init__(self, machine: Machine, *, serves_tools: bool) -> None:
        self.turn = loops.Semaphore(1)
        self._machine = machine
        self._home = machine.home
        self._serves_tools = serves_tools
        self._started: _Started | None = None
        self._running: list[Run] = []
        self._drained: object = None  # the worker whose pipes are read between requests
        self._unreported: Transcript | None = None  # for the next request, of what happened before it
        self._was_lost = False
        self._cpu_before = 0.0

    async def invite(self) -> list[int]:
        return await self._machine.share()

    @property
    def savepoint(self) -> Savepoint | None:
        return self._started.savepoint if self._started else None

    async def begin(self, run: Run, nursery: loops.Nursery) -> Exchange:
        self._running[:] = [run]
        try:
            if self._unreported:
                run.transcript.carry_over(self._unreported)
                self._unreported = None
            if self._started:
                await self._started.savepoint.settle(run.transcript, nursery)
                await self._drop_if_lost()
            lease, proxy, _ = self._started or await self._start(run)
            if lease.cell.guard:
                await lease.cell.guard.settle()
            await loops.checkpoint_if_cancelled()
        except BaseException:
            await self._rest()
            raise
        self._cpu_before = lease.cell.worker.cpu_seconds() or 0.0
        return WorkerExchange(run, lease.cell, proxy, nursery)

    async def _start(self, run: Run) -> _Started:
        self._home.check_alive()
        fields = {field.name: getattr(run.request, field.name) for field in attrs.fields(Request)}
        fields |= {"files": {}, "name": "the entry" if self._serves_tools else "the session"}
        fields |= {"timeout": run.request.plan.rules.limits.timeout}
        # Never for tools: what the session has installed would run with their network and credentials.
        venv = None if self._serves_tools else describe_venv(self._home.cell.own_home, run.request.plan)
        opening = OpenWorker(**fields, serves_tools=self._serves_tools, venv=venv)
        lease = await self._home.environment.take(opening, host=self)
        try:
            lease.cell.tell(messages.KeepWorker())
            proxy = self._home.add_cell(lease.cell, opening, lambda: self._running)
            savepoint = Savepoint(opening, lease.cell, proxy)
            self._started = _Started(lease, proxy, savepoint)
            exchange = await savepoint.open(run.transcript)
            if not savepoint.is_saved:
                await loops.checkpoint_if_cancelled()
                conclude(Run(opening, run.transcript), await exchange.outcome())
                raise failures.invalid_output("the worker did not start afresh")
        except BaseException as error:
            await self._end(lease)
            raise self.explain(error) if isinstance(error, SandboxError) else error from None
        if self._was_lost:
            run.transcript.write("stderr", steps.note_of_a_new_worker(serves_tools=self._serves_tools))
            self._was_lost = False
        return self._started

    async def stop(self, run: Run, exchange: Exchange, seconds: float) -> Usage:
        """The request has then either finished within its limits, or been rolled back or interrupted."""
        assert self._started and isinstance(exchange, WorkerExchange)
        cell, savepoint = exchange.cell, self._started.savepoint
        cpu_after, peak = cell.worker.measure() or (self._cpu_before, 0)
        cpu_seconds = max(cpu_after - self._cpu_before, 0.0)
        exchange.end_tasks()
        if exchange.reply:
            if _could_have_passed_a_limit(run.request, exchange.reply, seconds, peak):
                await savepoint.measure_step(exchange)
            else:
                cell.tell(messages.Rest())
            exchange.drain(and_cell=True)
        if exchange.reply and not exchange.has_failed:
            savepoint.unconfirmed = run
        else:
            await savepoint.stop_step(run, exchange, run.transcript)
        return Usage(seconds, max(cpu_seconds, exchange.cpu_seconds), max(peak, exchange.peak_memory))

    async def release(self, run: Run, exchange: Exchange) -> None:
        assert self._started
        savepoint = self._started.savepoint
        if exchange.has_lost_cell:
            await savepoint.lose("its sandbox died")
        if run.listener or not isinstance(run.request, Step):
            savepoint.confirm(run)  # only `exec` undoes a step whose caller was cancelled too late
        await self._rest()

    async def _rest(self) -> None:
        """Between requests, the newest of its output is kept for the next."""
        request = self._running.pop().request
        await self._drop_if_lost()
        if self._started and (worker := self._started.lease.cell.worker) is not self._drained:

            def between_requests() -> Transcript | None:
                return None if self._running else self._hold_output(request)

            self._drained = worker
            self._home.drains.adopt(os.dup(worker.stdout), "stdout", between_requests)
            self._home.drains.adopt(os.dup(worker.stderr), "stderr", between_requests)
        self._home.drains.resume()

    def _hold_output(self, like: Request) -> Transcript:
        # Half, so that the next request has room for output of its own.
        self._unreported = self._unreported or Transcript(like, keeps_newest=True, share=0.5)
        return self._unreported

    async def _drop_if_lost(self) -> None:
        if self._started and self._started.savepoint.ending:
            self._was_lost = True
            await self._end(self._started.lease)
            await self._machine.check_cell()  # it may be the whole sandbox that has died

    def explain(self, error: SandboxError) -> SandboxError:
        savepoint = self.savepoint
        aftermath = (
            savepoint.take_aftermath() if savepoint else steps.replaced(serves_tools=self._serves_tools)
        )
        if self._serves_tools:
            return steps.reword_for_a_tool(
                error, self._home.ending, aftermath * bool(savepoint or self._was_lost)
            )
        return steps.reword(error, self._home.ending, aftermath * bool(savepoint or self._was_lost))

    async def undo(self, run: Run) -> None:
        """Stop a step that has finished, as its caller was cancelled before it had the result."""
        assert self._started
        lease, proxy, savepoint = self._started
        self._running[:] = [late := Run(run.request, self._hold_output(run.request))]
        with loops.cancel_scope(shield=True):
            try:
                async with loops.open_nursery() as nursery:
                    await savepoint.stop_step(
                        run, WorkerExchange.finished(late, lease.cell, proxy, nursery), late.transcript
                    )
            finally:
                await self._rest()

    async def end(self) -> None:
        """Returns when nothing runs in its cell."""
        if self._started:
            await self._end(self._started.lease)

    async def _end(self, lease: Lease) -> None:
        try:
            with loops.cancel_scope(shield=True):
                await lease.cell.end(measure=False)
                await wait_for_guard(lease.cell)
        finally:
            self._give_back(lease)

    def close(self) -> None:
        if self._started:
            self._give_back(self._started.lease)

    def _give_back(self, lease: Lease) -> None:
        if self._started:
            self._started.savepoint.close()
        self._started = None
        self._home.remove_cell(lease.cell)
        lease.pool.close()
        lease.pool.release(lease.cell)


async def wait_for_guard(cell: CellHandle) -> None:
    """Wait until the guard has judged what a cell's processes left."""
    if cell.guard:
        await cell.guard.refusals()


def _could_have_passed_a_limit(request: Request, reply: dict[str, Any], seconds: float, peak: int) -> bool:
    """Asking the cell takes longer than a small step. What this lets by, the cell finds between steps."""
    limit = request.plan.rules.limits.memory
    return seconds > _QUICK or reply["type"] != "value" or 2 * peak > limit  # the copy counts too
