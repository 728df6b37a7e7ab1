"""What an index knows of the calls that run in its folders."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .startup import Refusal

if TYPE_CHECKING:
    from ...wire.blueprint import Masks


class Calls:
    """These answers are for folders with no calls. A `Guard` gives the real ones."""

    def is_any_running(self) -> bool:
        return False

    def is_any_writing(self) -> bool:
        """Whether one may have written since the last pass. A call says so before it does."""
        return False

    def has_any_renamed(self) -> bool:
        """Whether those writes may include a rename."""
        return False

    def report(self, refusal: Refusal) -> None:
        """Tell those that are writing what was done about a file."""

    def hide(self, masks: Masks) -> None:
        """Add these masks to every cell's, ahead of the rest of the pass."""

    def wake(self) -> None:
        """From any thread: there are events for another pass."""

    def is_abandoned(self) -> bool:
        return False
