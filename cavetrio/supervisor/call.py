"""The life of a call."""

from __future__ import annotations

import time

import trio

from ..results import Result, Usage
from . import denials, endings, files
from .cell import Cell
from .exchange import Exchange
from .gate import Gate
from .job import Job
from .transcript import Transcript

_BRIEF = 0.01  # seconds; of a command that ran for longer, the cell has figures for the whole tree


@trio.lowlevel.enable_ki_protection
async def run_call(job: Job, transcript: Transcript) -> Result:
    """Run a tool or a command in a fresh worker. However this exits, nothing that it started still runs."""
    # The user's modules may read a variable, or write to the workspace, as they load.
    imports_late = job.kind != "run" and bool(job.request["env"] or job.workspace)
    if imports_late and job.secrets:
        job.request["credentials"] = list(job.secrets)
    exchange = None
    try:
        # The nursery owns all that serves the call: its connections, its stdin, the host's functions.
        # Its scope joins the caller's cancellation, `job.stop` and, through the exchange, the timeout.
        async with trio.open_nursery() as nursery:
            job.stoppable(nursery.cancel_scope)
            pool, cell = await job.lane.take(
                job.workspace, imports_late=imports_late, borrow=job.borrow_scratch
            )
            exchange = Exchange(job, cell, transcript, Gate(job, cell, transcript, nursery))
            began = time.monotonic()
            try:
                await exchange.run(nursery)
            finally:
                seconds = time.monotonic() - began
                spent = _stop_at_once(job, cell, exchange, seconds) or await _stop_and_wait(cell, exchange)
                job.usage = usage = Usage(seconds, *spent)
                if nursery.child_tasks:
                    nursery.cancel_scope.cancel()
        if exchange is None:
            return endings.conclude(job, None, transcript, Usage(), {})
        if job.kind == "call":
            pool.likely_tool = job.name
        made = await collect_files(job, cell, exchange, transcript)
    finally:
        if exchange:
            try:
                await note_guard_refusals(job, cell, transcript)
            finally:
                pool.release(cell)
    await exchange.mask_if_large()
    return endings.conclude(job, exchange, transcript, usage, made)


def _stop_at_once(job: Job, cell: Cell, exchange: Exchange, seconds: float) -> tuple[float, int] | None:
    """After a success that can have left one process and no file, kill that process and do not wait.

    It runs no further instruction, and holds nothing that the caller could see. Its teardown would take
    longer than the whole call. Returns the CPU seconds and peak memory, or None where this is not enough.
    """
    reply, lane = exchange.reply, job.lane
    if reply is None:
        return None
    # A system call that is under way could still change the host's files: the worker's own, or at the
    # landlock level one that the keeper makes for a process that has gone.
    changes_host = bool(job.workspace or lane.changes_host_files)
    if reply["type"] == "exited":  # from a worker that runs none of the user's code
        is_over = reply["alone"] and reply["code"] == 0 and seconds < _BRIEF
        is_over = is_over and not (changes_host and cell.is_thread)
    else:
        is_over = reply["type"] in ("value", "tools") and lane.plan.rules.subprocesses is False
        is_over = is_over and not changes_host
    if not is_over or not files.is_empty(cell.scratch) or not (spent := cell.worker.measure()):
        return None
    cell.worker.kill()
    exchange.drain(and_cell=True)
    exchange.left_nothing = True
    return (reply["cpu"], reply["peak"]) if reply["type"] == "exited" else spent


async def _stop_and_wait(cell: Cell, exchange: Exchange) -> tuple[float, int]:
    """Have the cell kill everything, and wait until it has gone."""
    with trio.CancelScope(shield=True):
        said = await cell.end(measure=exchange.is_over)
        await cell.wait_for_exit_report()
    exchange.has_lost_cell |= not said
    for message in said:
        exchange.hear(message)
    exchange.drain(and_cell=False)
    exchange.status, worker_cpu, worker_peak = cell.worker.exit or (None, 0.0, 0)
    _, seen_cpu, orphans_cpu, seen_peak = said[-1] if said and said[-1][0] == "ended" else (None, 0.0, 0.0, 0)
    return max(seen_cpu, worker_cpu + orphans_cpu), max(seen_peak, worker_peak)


async def note_guard_refusals(job: Job, cell: Cell, transcript: Transcript) -> None:
    for (kind, path), hint in (await cell.guard_refusals()).items():
        transcript.deny(*denials.from_guard(job, kind, path, hint))


async def collect_files(job: Job, cell: Cell, exchange: Exchange, transcript: Transcript) -> dict[str, bytes]:
    """What is read of a workspace that is being removed must not pass for all of it."""
    if job.workspace:
        return {}
    try:
        made = {} if exchange.left_nothing else await job.known_files.collect(job, cell.scratch, transcript)
    except OSError:
        if not cell.has_lost_scratch:
            raise
    else:
        if not cell.has_lost_scratch:
            return made
    exchange.has_lost_cell = True
    return {}
