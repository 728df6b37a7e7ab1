"""The messages between the supervisor and a cell. Each order is followed here by any answer."""

from __future__ import annotations

import struct

from .message import Message

SHARE = struct.Struct("=3q")  # one cell's memory, processes and threads, in the file of `JoinTotals`


class Made(Message):
    """The cell's first message, with the descriptors of `CellBackend.handles`. `Renewed` follows."""


class Renew(Message):
    """An order to leave no trace of the last call."""


class Ready(Message):
    """An answer: the cell can take a worker, with the ruleset and workspace that it had."""

    loopback: str | None  # the address that stands for a loopback of its own, where it has none


class Renewed(Ready):
    """An answer: the cell can take a worker. With a new Landlock ruleset, and its temporary workspace."""

    workspace: str
    variables: dict[str, str]
    folder_times: list[tuple[str, int]]  # the ruleset holds while these folders keep these times


class Begin(Message):
    """An order to hold the work that starts to its limits. The times are by `time.monotonic`."""

    began: float
    deadline: float


class Resume(Message):
    """An order to go on until a new deadline."""

    deadline: float


class End(Message):
    """An order to kill everything, with or without a last look at the limits."""

    measure: bool


class Ended(Message):
    """The answer to `End`: nothing runs any more."""

    cpu_seconds: float
    orphans_seconds: float  # the part that the worker's own figure lacks
    peak_memory: int


class Share(Message):
    """An order to let another cell use this one's scratch space and loopback."""


class Shared(Message):
    """The answer to `Share`, with the descriptors to pass on in `OpenCell`."""


class ShareFailed(Message):
    """The answer to `Share` if there was no room for what it takes."""

    cause: str


class JoinTotals(Message):
    """Until `Renew`, hold this cell to what a session's other cells leave of its limits. With their file."""

    slot: int
    limits: tuple[int, int, int]  # as in a `SHARE`


# What a cell or its keeper says unasked.


class Figures(Message):
    """A report of what the call or the step has used so far."""

    cpu_seconds: float
    peak_memory: int


class LimitPassed(Figures):
    """A report that a limit made the cell kill everything, or freeze a step."""

    limit: str  # a key of `limits`


class Paused(Message):
    """A report that the work is frozen, as its time was up while it waited for a stalled host."""

    deadline: float
    last_unblocked: float


class Denied(Message):
    """A report that the keeper has refused a system call."""

    kind: str
    target: str
    job: int  # the mark of the process


class CopyExited(Message):
    """A report that a restored copy has died. The template cannot tell, as it is not the copy's parent."""

    status: int


# For a worker that a session keeps.


class KeepWorker(Message):
    """Until `Renew`, the worker serves step after step, and outlasts a step that is stopped."""


class Count(Message):
    """An order to note the processes that are there now, which are not the next step's."""


class Counted(Message):
    """The answer to `Count`: the processes have been noted."""


class Rest(Message):
    """A notice that the step is over."""


class Measure(Message):
    """An order to take a last look at the limits of a step that is over."""


class Measured(Figures):
    """The answer to `Measure` or `Sweep`: the last look has been taken."""


class Halt(Message):
    """An order to freeze all but the sleeping copy."""


class Halted(Figures):
    """The answer to `Halt`: all is frozen, and this is what there is to keep."""

    has_worker: bool
    has_copy: bool
    has_earlier_processes: bool


class Interrupt(Message):
    """An order to send the halted step SIGINT, and give it until the deadline to end."""

    deadline: float


class Sweep(Message):
    """An order to kill what the interrupted step started, now that it is over. The answer is `Measured`."""


class RollBack(Message):
    """An order to kill everything, or all but the sleeping copy."""

    spare_copy: bool


class RolledBack(Figures):
    """The answer to `RollBack`, with the copy's pidfd if one was spared."""
