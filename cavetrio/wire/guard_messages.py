"""The messages between a guard, which watches host folders from the host, and the keeper of one cell."""

from __future__ import annotations

from .message import Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .blueprint import Masks, Verb


class Writing(Message):
    """From the keeper, before the cell's first write in a while."""


class Renaming(Message):
    """From the keeper, before the first rename among those writes."""


class Quiet(Message):
    """From the keeper, once all of those writes are over."""


class ReadRefused(Message):
    """From the keeper: a process has tried to read a hidden file."""

    path: str


class Question(Message):
    """From the keeper, before a write that may concern a guarded path. The system call waits for `Answer`."""

    number: int
    verb: Verb
    path: str
    source: str | None


class Answer(Message):
    """From the guard: the errno that the system call is to get, 0 if it is done, or None to let it go on."""

    number: int
    error: int | None


class NewMasks(Message):
    """From the guard, which then waits for `Applied`."""

    number: int
    masks: Masks


class Applied(Message):
    """From the keeper: those masks are in force."""

    number: int
    has_landed: bool  # each path was where it was said to be


class Hide(Message):
    """From the guard: a few masks, ahead of the next `NewMasks`. There is no answer."""

    masks: Masks


class CheckWriters(Message):
    """From the guard: say `Quiet` now, if that is true."""


class WritersChecked(Message):
    """From the keeper, after any such `Quiet`."""
