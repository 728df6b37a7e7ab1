"""Which isolation level a sandbox uses."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ..errors import PolicyError

if TYPE_CHECKING:
    from ..wire.blueprint import Level

LEVELS: tuple[Level, ...] = ("namespaces", "landlock")
_VARIABLE = "CAVETRIO_ISOLATION"


class LevelChoice:
    """The levels still to try, best first. Once one has worked, the sandbox keeps to it."""

    def __init__(self, asked: str) -> None:
        name = os.environ.get(_VARIABLE) or "auto" if asked == "auto" else asked
        self.candidates = [level for level in LEVELS if name in (level, "auto")]
        if not self.candidates:
            hint = f"Set it to {' or '.join(LEVELS)}, or unset it."
            raise PolicyError("cave_sandbox_profile_invalid", f"${_VARIABLE} is {name!r}", hint)

    @property
    def name(self) -> Level:
        return self.candidates[0]
