"""Which of the host's toolchains a set of rules takes, and what they add to PATH and the environment."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from itertools import takewhile

from ...errors import PolicyError
from ...linux.pathnames import is_beneath
from ..installed.finding import HostSoftware, Installation
from ..installed.parts import expand
from ..installed.toolchains import TOOLCHAINS
from ..language.globs import Glob, split_glob
from ..language.model import BY_THE_CEILING, Origin, Rule, Rules
from .baseline import SYSTEM_PATH

OUT_OF_REACH = "Narrow filesystem.workspaces and filesystem.write, or install it outside them."


def software_for(sections: Iterable[Rules]) -> HostSoftware:
    """The host's software, as a policy with these sections can trust it: one may write what another runs."""
    changing = (rules for rules in sections if rules.side_effects)
    return HostSoftware(rule.value for rules in changing for rule in (*rules.write, *rules.workspaces))


def listed_toolchains(rules: Rules) -> tuple[Rule, ...]:
    """The toolchains that the rules allow, whether or not the host has them."""
    if rules.toolchains == "auto":
        return tuple(Rule(name, rules.origins.get("toolchains", Origin())) for name in TOOLCHAINS)
    return rules.toolchains


def choose_toolchains(rules: Rules, software: HostSoftware) -> Iterator[tuple[Installation, Origin]]:
    """Raises `PolicyError` for one that is named and cannot be granted. `auto` passes over those."""
    is_demanded = rules.toolchains != "auto" and rules.origins.get("toolchains") != BY_THE_CEILING
    for rule in listed_toolchains(rules):
        found = software.installations(rule.value)
        trusted = [each for each in found if not each.changeable_by]
        if is_demanded and not trusted:
            raise _unavailable(rule, found)
        yield from ((each, rule.origin) for each in trusted)


def _unavailable(rule: Rule, found: list[Installation]) -> PolicyError:
    if found:
        fault, hint = f"but {why_untrusted(found[0])}", OUT_OF_REACH
    else:
        places = (
            place for location in TOOLCHAINS[rule.value] for place in location.places if "*" not in place
        )
        looked = dict.fromkeys("PATH" if place.startswith("which:") else place for place in places)
        fault = "which this host does not have"
        hint = f"Install it, or write `toolchains: auto`. It is looked for by {', '.join(looked)}."
    message = f"{rule.origin}: toolchains lists {rule.value!r}, {fault}"
    return PolicyError("cave_sandbox_profile_invalid", message, hint)


def why_untrusted(installation: Installation) -> str:
    return (
        f"calls can write in {installation.changeable_by!r}, and so could change "
        f"{installation.name} in {installation.folder!r}"
    )


class AnchoredDenials:
    """The `deny` rules that start at some folder, unlike those that match in any."""

    def __init__(self, deny: Iterable[Rule]) -> None:
        split = ((rule, *split_glob(rule.value)) for rule in deny)
        self._rules = [
            (rule, os.path.realpath("/" + "/".join(names)), globs)
            for rule, names, globs in split
            if names or globs[:1] != ["**"]
        ]

    def aimed_at(self, real: str) -> Iterator[Rule]:
        """Those that could match the path, a folder above it, or anything in it."""
        for rule, start, globs in self._rules:
            if is_beneath(start, real):
                yield rule
            elif is_beneath(real, start):
                steps = zip(
                    takewhile("**".__ne__, globs), real[len(start) :].strip("/").split("/"), strict=False
                )
                if all(Glob([glob]).matches([name]) for glob, name in steps):
                    yield rule


def with_toolchains(own: str, toolchains: Iterable[Installation], software: HostSoftware) -> tuple[str, ...]:
    """PATH: the host's Python, the toolchains in the host's own order, the system, and their fallbacks."""
    first: list[str] = []
    last: list[str] = []
    for each in toolchains:
        # The system's own toolchains are on PATH already, and must not come before the user's.
        if not each.folder.startswith(("/usr/lib/", "/usr/share/")) or each.location.variable:
            (last if each.location.is_fallback else first).extend(each.programs)
    order = {folder: place for place, folder in enumerate(software.host_path)} if first else {}
    first.sort(key=lambda folder: order.get(folder, len(order)))
    first = [folder for folder in first if folder not in SYSTEM_PATH]
    # The system's Python lies among the system's programs, which must not shadow a toolchain's.
    ahead = [folder for folder in first if not any(expand(folder, "python*"))] if own in SYSTEM_PATH else []
    return tuple(dict.fromkeys((*ahead, own, *first, *SYSTEM_PATH, *last)))


def variables_of(toolchains: Iterable[Installation]) -> dict[str, str]:
    return {each.location.variable: each.folder for each in toolchains if each.location.variable}
