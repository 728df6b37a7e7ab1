"""Landlock rules, as far as both levels have them in common."""

from __future__ import annotations

from ..linux import landlock
from ..linux.landlock import DEVICE, EXECUTE, READ, WRITE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..wire.blueprint import Blueprint

Rules = list[tuple[str, int]]
RIGHTS = {"read": READ, "staged": READ, "write": WRITE, "device": DEVICE}
# The rest of /proc describes the host, and much of it opens to root with no capability.
SHOWN_IN_PROC = frozenset(
    "cgroups cpuinfo filesystems loadavg meminfo stat swaps sys uptime version vmstat".split()  # noqa: SIM905
)


def make_ruleset(blueprint: Blueprint, rules: Rules, *, plain: Rules) -> int:
    """Adds the right to execute: to all of `rules`, or to the listed programs alone, and never to `plain`."""
    if (executable := blueprint["executable"]) is None:
        rules = [(path, rights | EXECUTE) for path, rights in rules]
    rules = [*rules, *plain, *((path, EXECUTE) for path in executable or ())]
    return landlock.make_ruleset(blueprint["landlock_abi"], rules)


def to_start_the_template(blueprint: Blueprint) -> Rules:
    return [(path, EXECUTE) for path in blueprint["interpreter"]]
