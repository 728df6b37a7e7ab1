"""Interrupts a session's step as Ctrl-C would, and gives it a short time to end."""

from __future__ import annotations

import marshal
import time
from contextlib import suppress

import trio

from ..wire import packets
from ..wire.frames import frame
from .cell import Cell, CellGone
from .exchange import Exchange

_GRACE = 2.0  # seconds
_STEP_WAS_INTERRUPTED = frame(marshal.dumps({"interrupted": True}))


async def interrupt_step(cell: Cell, step: Exchange, tidying: Exchange) -> bool:
    """Whether the halted step has ended in good order, with all that it started. Its reply is no result.

    `tidying` waits for the worker to say that it has stopped the step's threads and tasks.
    """
    async with trio.open_nursery() as nursery:
        cell.tell("interrupt", deadline := time.monotonic() + _GRACE)
        ending = step.after_interrupt(nursery)
        ending.pump()
        await ending.serve_until(deadline)
        nursery.cancel_scope.cancel()
    if ending.has_failed or not ending.reply:
        return False
    cell.tell("resume", deadline := time.monotonic() + _GRACE)
    with suppress(OSError):  # the wait finds out
        packets.send_bytes(cell.worker.channel, _STEP_WAS_INTERRUPTED)
    await tidying.serve_until(deadline)
    if tidying.has_failed or not tidying.reply:
        return False
    try:
        said, _ = await cell.ask("sweep", until="measured")
    except CellGone:
        return False
    for message in said:
        tidying.hear(message)
    tidying.drain(and_cell=True)
    return not tidying.has_failed
