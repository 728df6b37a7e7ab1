"""What an index knows of the calls that run in its folders."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .startup import Notice

if TYPE_CHECKING:
    from ...wire.blueprint import Masks


class Calls:
    """An index's view of the running calls.

    This base class answers for folders with no calls. A `Guard` gives the real answers.
    """

    def is_any_running(self) -> bool:
        return False

    def is_any_writing(self) -> bool:
        """Whether a call may have written since the last pass. A call announces its writes first."""
        return False

    def has_any_renamed(self) -> bool:
        """Whether those writes may include a rename."""
        return False

    def report(self, refusal: Notice) -> None:
        """Tell the calls that are writing what was done about a file."""

    def hide(self, masks: Masks) -> None:
        """Add these masks to every cell's, ahead of the rest of the pass."""

    def wake(self) -> None:
        """Ask for another pass, because events have come. Any thread may call it."""

    def is_abandoned(self) -> bool:
        return False
