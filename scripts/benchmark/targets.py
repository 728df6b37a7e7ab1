"""The forms that a target takes. `measure` names a property of Figures, of which less is better."""

from __future__ import annotations

from collections.abc import Mapping

from .model import US, Figures, Target, Unit, number, show


def faster(times: float, *rivals: str, label: str = "", who: str = US, measure: str = "median") -> Target:
    """Against the fastest of the rivals that ran."""

    def judge(ran: Mapping[str, Figures]) -> tuple[str, bool]:
        present = [name for name in rivals if name in ran] or rivals
        rival = min(present, key=lambda name: getattr(ran[name], measure))
        ratio = getattr(ran[rival], measure) / getattr(ran[who], measure)
        return f"{number(ratio)} times" + (f" ({rival})" if len(rivals) > 1 else ""), ratio >= times

    claim = "no slower than" if times == 1 else f"{times:g} times faster than"
    return Target(_about(who, f"{claim} {label or ' and '.join(rivals)}"), judge)


def within(times: float, other: str, *, who: str = US, measure: str = "median", claim: str = "") -> Target:
    def judge(ran: Mapping[str, Figures]) -> tuple[str, bool]:
        ratio = getattr(ran[who], measure) / getattr(ran[other], measure)
        return f"{number(ratio)} times", ratio <= times

    return Target(claim or _about(who, f"within {times:g} times {other}"), judge)


def adds_under(seconds: float, other: str, *, who: str = US) -> Target:
    def judge(ran: Mapping[str, Figures]) -> tuple[str, bool]:
        added = ran[who].median - ran[other].median
        return show(added), added <= seconds

    return Target(_about(who, f"adds under {seconds * 1e3:g} ms to {other}"), judge)


def under(bound: float, unit: Unit = "seconds", *, who: str = US) -> Target:
    def judge(ran: Mapping[str, Figures]) -> tuple[str, bool]:
        return show(ran[who].median, unit), ran[who].median <= bound

    limit = f"{bound * 1e3:g} ms" if unit == "seconds" else f"{bound / 1e6:g} MB"
    return Target(_about(who, f"under {limit}"), judge)


def steady(times: float) -> Target:
    def judge(ran: Mapping[str, Figures]) -> tuple[str, bool]:
        ratio = ran[US].p99 / ran[US].median
        return f"{number(ratio)} times", ratio <= times

    return Target(f"99th percentile within {times:g} times the median", judge)


def never_stalls(seconds: float, *names: str) -> Target:
    def judge(ran: Mapping[str, Figures]) -> tuple[str, bool]:
        longest = max(ran[name].stall or 0 for name in names)
        return show(longest), longest <= seconds

    return Target(f"stalls under {seconds * 1e3:g} ms", judge)


def _about(who: str, claim: str) -> str:
    return claim if who == US else f"{who}: {claim}"
