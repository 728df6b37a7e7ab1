"""What the host's half needs of an event loop, with trio's meaning, under trio and asyncio alike.

Under trio these are trio's own scopes and nurseries, and under asyncio they are anyio's. Neither library is
imported until its loop is met.
"""

from .running import (
    cancel_scope,
    cancellation_type,
    checkpoint,
    checkpoint_if_cancelled,
    current_loop,
    current_time,
    is_trio,
    move_on_after,
    move_on_at,
    new_event,
    notify_closing,
    open_nursery,
    protected,
    sleep,
    wait_readable,
    wait_writable,
)
from .task_set import TaskSet
from .threads import ThreadEvent, in_limited_thread, in_thread, lend_interpreter, lend_on_demand
from .types import CancelScope, Flag, Loop, Nursery, TaskStarter
from .waiting import Semaphore, WaitQueue

__all__ = [
    "CancelScope",
    "Flag",
    "Loop",
    "Nursery",
    "Semaphore",
    "TaskSet",
    "TaskStarter",
    "ThreadEvent",
    "WaitQueue",
    "cancel_scope",
    "cancellation_type",
    "checkpoint",
    "checkpoint_if_cancelled",
    "current_loop",
    "current_time",
    "in_limited_thread",
    "in_thread",
    "is_trio",
    "lend_interpreter",
    "lend_on_demand",
    "move_on_after",
    "move_on_at",
    "new_event",
    "notify_closing",
    "open_nursery",
    "protected",
    "sleep",
    "wait_readable",
    "wait_writable",
]
