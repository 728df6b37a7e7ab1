"""Words the hint for a file or a program that belongs to a toolchain which the plan lacks."""

from __future__ import annotations

from collections.abc import Iterator

from ..compiling.plan import Plan
from ..compiling.programs import find_program
from ..compiling.toolchain_grants import OUT_OF_REACH, why_untrusted
from ..installed.finding import Installation
from ..installed.toolchains import TOOLCHAINS
from ..language.model import BY_AN_OLD_LOCK
from . import hints


def hint_for_file(plan: Plan, path: str) -> str | None:
    lacking = (each for each in _installations(plan) if each not in plan.toolchains)
    return next((_hint(plan, each) for each in lacking if each.holds(path)), None)


def hint_for_program(plan: Plan, name: str) -> str | None:
    """For a name that is not on the plan's PATH."""
    if find_program(name, plan.search_path):
        return None
    for each in _installations(plan):
        for folder in (folder for folder in each.programs if each.holds(f"{folder}/{name}")):
            if not find_program(name, (folder,)):
                continue
            if each not in plan.toolchains:
                return _hint(plan, each)
            return f"the policy's env sets PATH, so add {folder!r} there, or leave PATH out."
    return None


def _installations(plan: Plan) -> Iterator[Installation]:
    return (each for name in TOOLCHAINS for each in plan.software.installations(name))


def _hint(plan: Plan, installation: Installation) -> str:
    if installation.changeable_by:
        return f"its toolchain is left out, because {why_untrusted(installation)}. {OUT_OF_REACH}"
    if plan.rules.origins.get("toolchains") == BY_AN_OLD_LOCK:
        return "the lock is older than the preset's toolchains. Write it again with `cavetrio build`."
    # At the top level, a list would take the place of `auto` for the other sections.
    is_apart = plan.policy is not None and plan.policy.base.toolchains == "auto"
    return hints.propose(plan, {"toolchains": installation.name}, in_section=is_apart)
