"""The ways that a request can end. `Exchange.outcome` decides which, and `endings` words it."""

from __future__ import annotations

from typing import Any, Literal

import attrs

from ..errors import SandboxError

StopReason = Literal["cancelled", "closed"]


@attrs.frozen
class OverLimit:
    """The cell found a limit passed."""

    limit: str  # a key of the policy's `limits`


@attrs.frozen
class Faulted:
    """The worker broke the protocol, or the host could not serve it."""

    error: SandboxError


@attrs.frozen
class Died:
    """The worker ended without a reply."""

    status: int | None  # as `wait` gives it; None if it was lost with its cell


@attrs.frozen
class Replied:
    """The worker sent its last frame, which is masked but not yet checked."""

    frame: dict[str, Any]


@attrs.frozen
class Stopped:
    """Its caller ended it, or its sandbox or session closed."""

    reason: StopReason
    had_worker: bool


@attrs.frozen
class TimedOut:
    """Its time ran out."""

    had_started: bool  # the user's code, as against the entry's imports


Outcome = OverLimit | Faulted | Died | Replied | Stopped | TimedOut
