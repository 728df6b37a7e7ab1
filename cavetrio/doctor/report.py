"""What `verify_conformance` returns."""

from __future__ import annotations

import attrs

from ..errors import IsolationError
from .features import Features


@attrs.frozen
class Probe:
    """One attempt to break a promise, with its allowed control. A failure has a `detail` and a `fix`."""

    promise: str
    name: str
    passed: bool
    detail: str = ""
    fix: str = ""


@attrs.frozen
class Report:
    """The results of all the probes on one host, at one isolation level."""

    isolation: str | None  # None if no worker could be started
    probes: tuple[Probe, ...]
    features: Features

    @property
    def passed(self) -> bool:
        return all(probe.passed for probe in self.probes)

    @property
    def fixes(self) -> list[str]:
        return list(dict.fromkeys(probe.fix for probe in self.probes if not probe.passed))

    def raise_for_failure(self) -> None:
        if failed := [probe for probe in self.probes if not probe.passed]:
            lines = (f"\n  {probe.promise} {probe.name}: {probe.detail}" for probe in failed)
            message = "this host did not pass conformance:" + "".join(lines)
            raise IsolationError("cave_sandbox_conformance_failed", message, "\n".join(self.fixes))
