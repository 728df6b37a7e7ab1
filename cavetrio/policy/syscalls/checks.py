"""Checks, explains and compares the `syscalls` section of policies. Needs neither libseccomp nor Linux."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import attrs

from ..language.model import Condition, Origin, Rules, SyscallRule
from .clauses import ARGUMENT_LIMITS, Clause, Decisions, calls_named, describe, narrowed
from .conditions import all_hold, can_hold, implies
from .table import CALLS, GROUPS, Call

# The kernel takes 4,096 instructions, and a jump spans 255. A condition compiles to 7 at most.
MAX_CONDITIONS = 256
MAX_CONDITIONS_IN_RULE = 12

_Diagnosis = tuple[str, str]  # a message and a suggestion


def syscall_problems(
    allow: Iterable[SyscallRule], deny: Iterable[SyscallRule]
) -> list[tuple[SyscallRule, str, str]]:
    """Each rule that cannot be enforced as written, with a message and a suggestion."""
    problems = []
    counted: set[tuple[bool, SyscallRule]] = set()
    total = 0
    for allowing, rules, check in ((True, allow, _allow_problem), (False, deny, _deny_problem)):
        for rule in rules:
            if total > MAX_CONDITIONS and rule.conditions:
                continue
            if (allowing, rule) not in counted:
                counted.add((allowing, rule))
                total += len(rule.conditions)
            if total > MAX_CONDITIONS and rule.conditions:
                message = f"the system call rules have more than {MAX_CONDITIONS} conditions in all"
                problems.append((rule, message, "Cover several values with one comparison or mask."))
            elif problem := _name_problem(rule.name) or check(rule) or _conditions_problem(rule):
                problems.append((rule, *problem))
    return problems


def _name_problem(name: str) -> _Diagnosis | None:
    if calls_named(name):
        return None
    import difflib

    nearest = difflib.get_close_matches(name.lower(), [*CALLS, *GROUPS], n=1)
    suggestion = f"Did you mean `{nearest[0]}`?" if nearest else f"The groups are {', '.join(GROUPS)}."
    return f"there is no system call {'group ' if name.startswith('@') else ''}named {name!r}", suggestion


def _allow_problem(rule: SyscallRule) -> _Diagnosis | None:
    for call in calls_named(rule.name):
        subject = _subject(rule, call)
        if call.standing == "forbidden":
            return f"{subject} cannot be allowed: it {call.reason}", "Remove the rule."
        if call.group == "@programs" or call.name == "clone":
            return f"{subject} is governed by `subprocesses`", "Remove the rule, and set `subprocesses`."
        if call.name == "connect":
            return f"{subject} is governed by `network`", "Remove the rule, and set `network.allow`."
        if call.name in ARGUMENT_LIMITS:
            message = f"{subject} is allowed already, within limits that no rule lifts: {_limits(call)}"
            return message, "Remove the rule."
        if rule.conditions and call.standing != "off":
            message = f"{subject} is allowed already, so these conditions would restrict nothing"
            return message, "List the arguments to refuse under `syscalls.deny`."
    return None


def _deny_problem(rule: SyscallRule) -> _Diagnosis | None:
    for call in calls_named(rule.name):
        if call.standing == "needed" and (
            not rule.conditions or (not _conditions_problem(rule) and _always(call, rule.conditions))
        ):
            message = f"{_subject(rule, call)} cannot be denied: the worker needs it, as it {call.reason}"
            return message, "Remove the rule, or deny only some arguments of one call."
    return None


def _always(call: Call, conditions: Iterable[Condition]) -> bool:
    return implies((), narrowed(call, conditions))


def _subject(rule: SyscallRule, call: Call) -> str:
    return f"`{call.name}`" if rule.name == call.name else f"`{call.name}`, which is in {rule.name},"


def _limits(call: Call) -> str:
    reasons = (guard.reason for guard in ARGUMENT_LIMITS[call.name] if not guard.allowed)
    return "; ".join(dict.fromkeys(reasons))


def _conditions_problem(rule: SyscallRule) -> _Diagnosis | None:
    if not rule.conditions:
        return None
    if rule.name in GROUPS:
        return f"the calls of {rule.name} differ in their arguments", "Put the conditions on single calls."
    call = CALLS[rule.name]
    if call.standing == "forbidden":
        return f"`{call.name}` is refused whatever its arguments", "Remove the conditions."
    if len(rule.conditions) > MAX_CONDITIONS_IN_RULE:
        return f"a rule has at most {MAX_CONDITIONS_IN_RULE} conditions", "Use comparisons or masks."
    for condition in rule.conditions:
        if problem := _condition_problem(call, condition):
            return problem
    if not can_hold(narrowed(call, rule.conditions)):
        message = f"no arguments meet the conditions of {describe(rule)}"
        return message, "All the conditions of a rule must hold at once. Write a rule for each alternative."
    return None


def _condition_problem(call: Call, condition: Condition) -> _Diagnosis | None:
    count = len(call.masks)
    if not 0 <= condition.index < count:
        suggestion = f"Its arguments count from 0 to {count - 1}." if count else "Remove the conditions."
        return f"`{call.name}` has no argument {condition.index}", suggestion
    if condition.mask is not None and condition.operator != "==":
        return f"`{condition.operator}` takes no mask", "Compare masked bits with `==`."
    bits = call.masks[condition.index].bit_length()
    # A negative number may arrive as its 64-bit pattern.
    value, mask = (
        number - (1 << 64) if bits < 64 and number >> 63 == 1 else number
        for number in (condition.value, condition.mask or 0)
    )
    if value < 0 and condition.operator not in ("==", "!="):
        message = f"arguments are compared as unsigned, so `{condition.operator}` takes no negative value"
        return message, "Use `==` or `!=`, or a value of 0 or more."
    if not all(-(1 << bits - 1) <= number < 1 << bits for number in (value, mask)):
        message = f"argument {condition.index} of `{call.name}` has {bits} bits, too few for this condition"
        return message, f"Use a value and a mask below {1 << bits:#x}."
    return None


def explain_syscall(rules: Rules, name: str, args: Sequence[int] | None = None) -> tuple[bool, str, Origin]:
    """Whether a worker may make the call, why, and where the deciding rule is.

    Arguments left off the end of `args` are 0. Without `args`, a call is allowed if some arguments are.
    """
    if name not in CALLS:
        problem = _name_problem(name) or (f"{name} is a group", "Name one of its calls.")
        return False, ". ".join(problem), Origin()
    clauses = Decisions(rules).clauses(CALLS[name])
    if args is not None:
        padded = [*args, 0, 0, 0, 0, 0, 0]
        clause = next(clause for clause in clauses if all_hold(clause.conditions, padded))
        return clause.allowed, clause.reason, clause.origin
    reachable = [
        clause
        for position, clause in enumerate(clauses)
        if not any(
            earlier.allowed != clause.allowed and implies(clause.conditions, earlier.conditions)
            for earlier in clauses[:position]
        )
    ]
    allowing = [clause for clause in reachable if clause.allowed]
    refusing = [clause for clause in reachable if not clause.allowed]
    if not allowing or not refusing:
        return reachable[0].allowed, reachable[0].reason, reachable[0].origin
    grants = "; ".join(dict.fromkeys(clause.reason for clause in allowing))
    limits = "; ".join(dict.fromkeys(clause.reason for clause in refusing))
    origin = next((clause.origin for clause in reachable if clause.origin != Origin()), Origin())
    return True, f"it depends on the arguments. Allowed: {grants}. Refused: {limits}", origin


def syscall_widenings(rules: Rules, ceiling_rules: Rules) -> list[tuple[str, Origin]]:
    """What the `syscalls` of `rules` allow and those of the ceiling do not, each with the rule at issue.

    It misses nothing. It does report a rule that only several of the other side's cover between them.
    """
    ours = Decisions(rules)
    theirs = Decisions(attrs.evolve(ceiling_rules, subprocesses=True))  # that setting is compared elsewhere
    found = []
    for name in dict.fromkeys([*ours.allows, *theirs.denies]):
        for granted, refused in _conflicts(ours.clauses(CALLS[name]), theirs.clauses(CALLS[name])):
            if CALLS[name].standing == "off":
                found.append((f"allows the system call {name}: {granted.reason}", granted.origin))
            else:
                found.append((f"does not deny the system call {name}: {refused.reason}", refused.origin))
    return list(dict.fromkeys(found))


def _conflicts(ours: list[Clause], theirs: list[Clause]) -> Iterator[tuple[Clause, Clause]]:
    """Pairs of a clause of ours that allows, and one of theirs that refuses, the same arguments."""
    for our_position, granted in enumerate(ours):
        for their_position, refused in enumerate(theirs):
            if not granted.allowed or refused.allowed:
                continue
            both = {*granted.conditions, *refused.conditions}
            decided_earlier = [
                *(clause.conditions for clause in ours[:our_position] if not clause.allowed),
                *(clause.conditions for clause in theirs[:their_position] if clause.allowed),
            ]
            if any(map(both.issuperset, decided_earlier)):  # the usual case, and far quicker to see
                continue
            if can_hold(both) and not any(implies(both, earlier) for earlier in decided_earlier):
                yield granted, refused


def syscall_hint(name: str) -> str:
    """Word the hint for a refused call: the YAML that would allow it, or why none can."""
    call = CALLS.get(name)
    if call is None:
        return f"No policy can allow {name}: it is not a known system call."
    if call.standing == "forbidden":
        return f"No policy can allow {name}: it {call.reason}."
    if call.standing == "off":
        return f"To allow it, add to the policy: syscalls: {{allow: [{name}]}}"
    undo = f"If `syscalls.deny` lists {name} or {call.group}, remove that rule."
    if call.group == "@programs" or name == "clone":
        return f"To allow it, add to the policy: subprocesses: true\n{undo}"
    if name in ARGUMENT_LIMITS:
        return f"No policy lifts the limits on the arguments of {name}: {_limits(call)}. {undo}"
    return undo
