"""Carries out a tool call or a command in a worker that has served nothing else, and then ends it."""

from __future__ import annotations

from .. import loops
from ..errors import SandboxError
from ..results import Usage
from ..workspace import is_empty
from .environment import Environment
from .exchange import Exchange
from .pools import Lease
from .request import Request
from .run import Run
from .worker_exchange import WorkerExchange

_BRIEF = 0.01  # seconds; of a command that ran for longer, the cell has figures for the whole tree


class FreshWorker:
    """The executor of one request, after which nothing that it started still runs."""

    _lease: Lease

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self.may_have_left_files = True

    async def begin(self, run: Run, nursery: loops.Nursery) -> WorkerExchange:
        self._lease = await self._environment.take(run.request)
        cell = self._lease.cell
        return WorkerExchange(
            run, cell, self._environment.link_to_proxy(run.request, lambda: (run,), cell, nursery), nursery
        )

    async def stop(self, run: Run, exchange: Exchange, seconds: float) -> Usage:
        assert isinstance(exchange, WorkerExchange)
        if spent := _stop_at_once(run.request, exchange, seconds):
            self.may_have_left_files = False
        return Usage(seconds, *(spent or await _stop_and_wait(exchange)))

    async def release(self, run: Run, exchange: Exchange) -> None:
        self._lease.pool.release(self._lease.cell, run.request.tool_name)

    def explain(self, error: SandboxError) -> SandboxError:
        return error


def _stop_at_once(request: Request, exchange: WorkerExchange, seconds: float) -> tuple[float, int] | None:
    """After a success that can have left one process and no file, kill that process and do not wait.

    It runs no further instruction, and holds nothing that the caller could see. Its teardown would take
    longer than the whole call. Returns the CPU seconds and peak memory, or None where this is not enough.
    """
    reply, plan, cell = exchange.reply, request.plan, exchange.cell
    if reply is None:
        return None
    # A system call that is under way could still change the host's files: the worker's own, or at the
    # landlock level one that the keeper makes for a process that has gone.
    changes_host = bool(cell.guard) and bool(
        request.workspace.host_path or any(writable for _, writable in plan.trees)
    )
    if reply["type"] == "exited":  # from a worker that runs none of the user's code
        is_over = reply["alone"] and reply["code"] == 0 and seconds < _BRIEF
        is_over = is_over and not (changes_host and cell.is_thread)
    else:
        is_over = reply["type"] in ("value", "tools") and plan.rules.subprocesses is False
        is_over = is_over and not changes_host
    if not is_over or not is_empty(cell.scratch) or not (spent := cell.worker.measure()):
        return None
    cell.worker.kill()
    exchange.drain(and_cell=True)
    return (reply["cpu"], reply["peak"]) if reply["type"] == "exited" else spent


async def _stop_and_wait(exchange: WorkerExchange) -> tuple[float, int]:
    """Have the cell kill everything, and wait until it has gone."""
    cell = exchange.cell
    with loops.cancel_scope(shield=True):
        ended = await cell.end(measure=exchange.is_over)
        await cell.wait_for_exit_report()
    exchange.hear_backlog()
    exchange.drain(and_cell=False)
    _, cpu_seconds, peak = cell.worker.exit or (0, 0.0, 0)
    if ended is None:
        exchange.note_lost_cell()
        return cpu_seconds, peak
    return max(ended.cpu_seconds, cpu_seconds + ended.orphans_seconds), max(ended.peak_memory, peak)
