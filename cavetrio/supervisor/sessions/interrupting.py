"""Interrupts a session's step as Ctrl-C would, and gives it a short time to end."""

from __future__ import annotations

import marshal
import time
from collections.abc import Callable
from contextlib import suppress

from ... import loops
from ...wire import cell_messages as messages
from ...wire import packets
from ...wire.frames import frame
from ..worker_exchange import WorkerExchange

_GRACE = 2.0  # seconds
_STEP_WAS_INTERRUPTED = frame(marshal.dumps({"interrupted": True}))


async def interrupt_step(
    step: WorkerExchange, await_tidying: Callable[[loops.Nursery], WorkerExchange]
) -> bool:
    """Whether the halted step has ended in good order, with all that it started. Its reply is no result.

    `await_tidying` makes the exchange in which the worker says that it has stopped the step's threads.
    """
    cell = step.cell
    async with loops.open_nursery() as nursery:
        cell.tell(messages.Interrupt(deadline := time.monotonic() + _GRACE))
        ending = step.after_interrupt(nursery)
        ending.pump()
        await ending.serve_until(deadline)
        ending.end_tasks()
    if ending.has_failed or not ending.reply:
        return False
    async with loops.open_nursery() as nursery:
        cell.tell(messages.Resume(deadline := time.monotonic() + _GRACE))
        with suppress(OSError):  # the wait finds out
            packets.send_bytes(cell.worker.channel, _STEP_WAS_INTERRUPTED)
        tidying = await_tidying(nursery)
        await tidying.serve_until(deadline)
        tidying.end_tasks()
    if tidying.has_failed or not tidying.reply or not await tidying.ask(messages.Sweep(), messages.Measured):
        return False
    tidying.drain(and_cell=True)
    return not tidying.has_failed
