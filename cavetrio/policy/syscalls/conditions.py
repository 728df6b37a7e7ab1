"""Logic on argument conditions. All take them as `narrowed` returns them: unsigned, each with a mask."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence

import attrs

from ..language.model import Condition

_COMPARE = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_OPPOSITE = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}


def all_hold(conditions: Collection[Condition], arguments: Sequence[int]) -> bool:
    return all(
        _COMPARE[test.operator](arguments[test.index] & (test.mask or 0), test.value) for test in conditions
    )


def can_hold(conditions: Collection[Condition]) -> bool:
    """Whether some arguments meet all the conditions."""
    return all(
        _one_argument_can_hold(tuple(test for test in conditions if test.index == index))
        for index in {test.index for test in conditions}
    )


def implies(given: Collection[Condition], wanted: Collection[Condition]) -> bool:
    """Whether all arguments that meet `given` also meet `wanted`."""
    return not any(
        can_hold([*given, attrs.evolve(test, operator=_OPPOSITE[test.operator])])  # type: ignore[arg-type]
        for test in wanted
        if test not in given
    )


def _one_argument_can_hold(conditions: tuple[Condition, ...]) -> bool:
    mask = conditions[0].mask or 0
    if mask & (mask + 1) == 0 and all(test.mask == mask for test in conditions):
        # Plain comparisons, the usual case: the least solution is 0, a value, or the number after one.
        candidates = {0, *(test.value + step for test in conditions for step in (0, 1))}
        return any(all_hold(conditions, [candidate] * 6) for candidate in candidates)
    # Choose the argument's bits from the top. The first bit at which it differs from a condition's value
    # settles that condition, so all that matters about a choice is which conditions it leaves open.
    choices = {conditions}
    for position in reversed(range(max(((t.mask or 0) | t.value).bit_length() for t in conditions))):
        bit = 1 << position
        following = set()
        for unsettled in choices:
            for chosen in (0, bit):
                sides = [(test, chosen & (test.mask or 0), test.value & bit) for test in unsettled]
                if all(_COMPARE[test.operator](left, right) for test, left, right in sides if left != right):
                    following.add(tuple(test for test, left, right in sides if left == right))
        choices = following
    return any(all(_COMPARE[test.operator](0, 0) for test in unsettled) for unsettled in choices)
