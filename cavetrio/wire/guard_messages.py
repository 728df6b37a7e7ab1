"""The messages between a guard, which watches host folders from the host, and the keeper of one cell."""

from __future__ import annotations

from .message import Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .blueprint import Masks, Verb


class Writing(Message):
    """The keeper's notice, before the cell's first write in a while."""


class Renaming(Message):
    """The keeper's notice, before the first rename since `Writing`."""


class Quiet(Message):
    """The keeper's notice that all the writes since `Writing` are over."""


class ReadRefused(Message):
    """The keeper's notice that a process has tried to read a hidden file."""

    path: str


class Question(Message):
    """The keeper's question about a write that may concern a guarded path. The write waits for `Decision`."""

    number: int
    verb: Verb
    path: str
    source: str | None


class Decision(Message):
    """The guard's answer: the errno for the system call, 0 if it is done, or None to let it go on."""

    number: int
    error: int | None


class NewMasks(Message):
    """The guard's order to put these masks in force. It then waits for `Applied`."""

    number: int
    masks: Masks


class Applied(Message):
    """The keeper's answer to `NewMasks`: they are in force."""

    number: int
    has_landed: bool  # each path was where it was said to be


class Hide(Message):
    """The guard's order to add a few masks, ahead of the next `NewMasks`. There is no answer."""

    masks: Masks


class CheckWriters(Message):
    """The guard's order to say `Quiet` now, if that is true."""


class WritersChecked(Message):
    """The keeper's answer to `CheckWriters`, after any `Quiet`."""
