"""The messages between the supervisor and a cell. Each order is followed here by any answer."""

from __future__ import annotations

from .message import Message


class Made(Message):
    """The cell's first message, with the descriptors of `CellBackend.handles`. `Renewed` follows."""


class Renew(Message):
    """Leave no trace of the last call."""


class Ready(Message):
    """The cell can take a worker, as it was before."""


class Renewed(Ready):
    """The cell can take a worker. With a new Landlock ruleset, and its temporary workspace."""

    workspace: str
    variables: dict[str, str]
    folder_times: list[tuple[str, int]]  # the ruleset holds while these folders keep these times


class Begin(Message):
    """Work starts: hold it to its limits. The times are by `time.monotonic`."""

    began: float
    deadline: float


class Resume(Message):
    """Go on until a new deadline."""

    deadline: float


class End(Message):
    """Kill everything, with or without a last look at the limits."""

    measure: bool


class Ended(Message):
    """Nothing runs any more."""

    cpu_seconds: float
    orphans_seconds: float  # the part that the worker's own figure lacks
    peak_memory: int


class Share(Message):
    """Let another cell use this one's scratch space and loopback."""


class Shared(Message):
    """With the descriptors to pass on in `OpenCell`."""


# What a cell or its keeper says unasked.


class Figures(Message):
    """What the call or the step has used so far."""

    cpu_seconds: float
    peak_memory: int


class LimitPassed(Figures):
    """The cell has had to kill everything, or to freeze a step."""

    limit: str  # a key of `limits`


class Paused(Message):
    """The time was up while the work waited for a stalled host, so it has been frozen."""

    deadline: float
    last_unblocked: float


class Denied(Message):
    """The keeper has refused a system call."""

    kind: str
    target: str


class CopyExited(Message):
    """A restored copy has died. The template cannot tell, as it is not the parent."""

    status: int


# For a session's interpreter alone.


class Count(Message):
    """The processes that are there now are not the next step's."""


class Counted(Message):
    """They have been noted."""


class Rest(Message):
    """The step is over."""


class Measure(Message):
    """The step is over: take a last look at its limits."""


class Measured(Figures):
    """The last look has been taken."""


class Halt(Message):
    """Freeze all but the sleeping copy."""


class Halted(Figures):
    """All is frozen, and this is what there is to keep."""

    has_worker: bool
    has_copy: bool
    has_earlier_processes: bool


class Interrupt(Message):
    """Send the halted step SIGINT, and give it until the deadline to end."""

    deadline: float


class Sweep(Message):
    """The interrupted step is over: kill what it started. The answer is `Measured`."""


class RollBack(Message):
    """Kill everything, or all but the sleeping copy."""

    spare_copy: bool


class RolledBack(Figures):
    """With the copy's pidfd, if one was spared."""
