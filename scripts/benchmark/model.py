"""What is timed, and what comes of it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

GUEST = Path(__file__).parent / "guest"
CHECKOUT = Path(__file__).parents[2]
NODE_MODULES = CHECKOUT / ".bench/node/node_modules"
US = "cavetrio"
PACE = 0.02  # seconds from one call to the next, as an agent makes them

Loop = Literal["trio", "asyncio"]
Unit = Literal["seconds", "bytes"]


@dataclass(frozen=True)
class Contender:
    """It runs in a process of its own, so that nobody forks a host that another's imports have swollen."""

    name: str
    open: Callable[[], Any]  # an asynchronous context manager if there is a `loop`
    loop: Loop | None = None
    side: Literal["ours", "peer", "floor"] = "ours"
    before: Callable[[], object] | None = None  # not timed; what it returns is kept alive
    is_cold: bool = False  # each sample is the first in a new process


@dataclass(frozen=True)
class Measured:
    """The answer of a contender that takes its own measurements."""

    values: Sequence[float]
    answer: object


@dataclass(frozen=True)
class Turn:
    seconds: float  # one sample is taken even if this is 0
    period: float
    callers: int
    watches_loop: bool = False


@dataclass
class Figures:
    values: list[float] = field(default_factory=list)
    elapsed: float = 0.0
    opening: float = 0.0  # until the first answer
    stall: float | None = None  # the longest that the host's event loop was held up
    failure: str | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def p99(self) -> float:
        return sorted(self.values)[math.ceil(0.99 * len(self.values)) - 1]

    @property
    def cost(self) -> float:
        """Seconds of the clock for each answer, however many callers there are."""
        return self.elapsed / len(self.values)


@dataclass(frozen=True)
class Target:
    claim: str
    # From the figures of those that ran: what was found, and whether it is enough. KeyError if one is absent.
    judge: Callable[[Mapping[str, Figures]], tuple[str, bool]]


@dataclass(frozen=True)
class Work:
    title: str
    expected: object
    contenders: Sequence[Contender]  # ratios are to the first
    targets: Sequence[Target] = ()
    seconds: float = 2.0  # for each contender
    period: float = PACE  # 0 for back to back
    callers: int | Mapping[str, int] = 1
    unit: Unit = "seconds"
    watches_loop: bool = False
    is_charted: bool = False

    def callers_of(self, contender: Contender) -> int:
        return self.callers if isinstance(self.callers, int) else self.callers[contender.name]


@dataclass(frozen=True)
class Outcome:
    work: Work
    figures: Mapping[str, Figures]

    @property
    def ran(self) -> dict[str, Figures]:
        return {name: figures for name, figures in self.figures.items() if not figures.failure}

    def verdict(self, target: Target) -> tuple[str, str]:
        try:
            found, is_met = target.judge(self.ran)
        except KeyError as absent:
            return f"{absent.args[0]} did not run", "not measured"
        return found, "met" if is_met else "missed"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def show(value: float, unit: Unit = "seconds") -> str:
    return f"{number(value * 1e3)} ms" if unit == "seconds" else f"{number(value / 1e6)} MB"
