"""Which isolation level a sandbox uses."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ..errors import IsolationError, PolicyError
from ..linux import landlock

if TYPE_CHECKING:
    from ..wire.blueprint import Level

LEVELS: tuple[Level, ...] = ("namespaces", "landlock")
_VARIABLE = "CAVETRIO_ISOLATION"


class LevelChoice:
    """The levels still to try, best first. Once one has worked, the sandbox keeps to it."""

    def __init__(self, asked: str) -> None:
        name = os.environ.get(_VARIABLE) or "auto" if asked == "auto" else asked
        # On ABI 1, only the landlock level's keeper can move a file between folders.
        order = LEVELS if landlock.kernel_abi() > 1 else LEVELS[::-1]
        self.candidates = [level for level in order if name in (level, "auto")]
        self._reasons: dict[Level, str] = {}
        if not self.candidates:
            hint = f"Set it to {' or '.join(LEVELS)}, or unset it."
            raise PolicyError("cave_sandbox_profile_invalid", f"${_VARIABLE} is {name!r}", hint)

    @property
    def name(self) -> Level:
        return self.candidates[0]

    def rule_out(self, level: Level, error: IsolationError) -> None:
        """Raises if that was the last."""
        self._reasons[level] = error.message
        if self.candidates == [level]:
            reasons = [f"{name}: {reason}" for name, reason in self._reasons.items()]
            raise IsolationError(
                error.code,
                "; ".join(reasons) if len(set(self._reasons.values())) > 1 else error.message,
                error.hint,
            ) from None
        self.candidates = [each for each in self.candidates if each != level]

    def settle(self) -> None:
        del self.candidates[1:]
