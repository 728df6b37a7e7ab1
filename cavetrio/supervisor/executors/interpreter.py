"""Carries out a session's steps, in one worker that outlasts a step which has to be stopped."""

from __future__ import annotations

from typing import Any

from ... import loops
from ...errors import SandboxError
from ...results import Usage
from ...wire import cell_messages as messages
from ..endings import steps
from ..exchange import Exchange
from ..links.cell import CellHandle
from ..links.proxy import ProxyLink
from ..request import OpenInterpreter, Request
from ..run import Run
from ..transcript import Transcript
from .savepoint import Savepoint

_QUICK = 0.002  # seconds, in which a step cannot get far past any limit


class KeptInterpreter:
    """The executor of all a session's steps, one at a time."""

    may_have_left_files = True

    def __init__(self, opening: OpenInterpreter, cell: CellHandle, proxy: ProxyLink) -> None:
        self._opening = opening
        self._cell = cell
        self._proxy = proxy
        self.savepoint = Savepoint(opening, cell, proxy)
        self._unreported: Transcript | None = None  # for the next step, of what happened between steps
        self._cpu_before = 0.0

    async def begin(self, run: Run, nursery: loops.Nursery) -> Exchange:
        self._proxy.turn_to(run)
        if self._unreported:
            run.transcript.carry_over(self._unreported)
            self._unreported = None
        await self.savepoint.settle(run.transcript, nursery)
        if self._cell.guard:
            await self._cell.guard.settle()
        await loops.checkpoint_if_cancelled()
        self._cpu_before = self._cell.worker.cpu_seconds() or 0.0
        return Exchange(run, self._cell, self._proxy, nursery)

    async def stop(self, run: Run, exchange: Exchange, seconds: float) -> Usage:
        """The step has then either finished within its limits, or been rolled back or interrupted."""
        cpu_after, peak = self._cell.worker.measure() or (self._cpu_before, 0)
        cpu_seconds = max(cpu_after - self._cpu_before, 0.0)
        exchange.end_tasks()
        if exchange.reply:
            if _could_have_passed_a_limit(run.request, exchange.reply, seconds, peak):
                await self.savepoint.measure_step(exchange)
            else:
                self._cell.tell(messages.Rest())
            exchange.drain(and_cell=True)
        if exchange.reply and not exchange.has_failed:
            self.savepoint.unconfirmed = run
        else:
            await self.savepoint.stop_step(run, exchange, run.transcript)
        return Usage(seconds, max(cpu_seconds, exchange.cpu_seconds), max(peak, exchange.peak_memory))

    async def release(self, run: Run, exchange: Exchange) -> None:
        if exchange.has_lost_cell:
            await self.savepoint.lose("its sandbox died")
        if run.listener:
            self.savepoint.confirm(run)  # a stream keeps its result for whoever asks

    def explain(self, error: SandboxError) -> SandboxError:
        return steps.reword(error, self.savepoint.ending, self.savepoint.take_aftermath())

    async def undo(self, run: Run) -> None:
        """Stop a step that has finished, as its caller was cancelled before it had the result."""
        self._unreported = self._unreported or Transcript(self._opening)
        with loops.cancel_scope(shield=True):
            async with loops.open_nursery() as nursery:
                finished = Exchange.finished(
                    Run(run.request, self._unreported), self._cell, self._proxy, nursery
                )
                await self.savepoint.stop_step(run, finished, self._unreported)


def _could_have_passed_a_limit(request: Request, reply: dict[str, Any], seconds: float, peak: int) -> bool:
    """Asking the cell takes longer than a small step. What this lets by, the cell finds between steps."""
    limit = request.plan.rules.limits.memory
    return seconds > _QUICK or reply["type"] != "value" or 2 * peak > limit  # the copy counts too
