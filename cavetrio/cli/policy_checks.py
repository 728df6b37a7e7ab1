"""Finds all that is wrong with a policy: what loading refuses, and what compiling it on this host would."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial

import attrs

from ..errors import PolicyError
from ..policy.compiling.file_names import check_missing_grant
from ..policy.compiling.plan import compile_plan
from ..policy.compiling.toolchain_grants import software_for
from ..policy.explaining.idle_rules import idle_rules
from ..policy.language.loader import PolicySource, read_policy
from ..policy.language.model import Origin, Rule, Rules
from ..policy.language.problems import Problem, Problems
from ..policy.syscalls.checks import syscall_problems
from ..staging import find_interpreter, stage


def check_policy(source: PolicySource) -> tuple[list[Problem], list[Problem]]:
    """Its mistakes, and the warnings, which a policy has only once its mistakes are corrected."""
    problems = Problems()
    policy = read_policy(source, problems)
    sections = list(dict.fromkeys(policy.sections().values()))
    for rules in sections:
        for call, message, suggestion in syscall_problems(rules.allow_syscalls, rules.deny_syscalls):
            problems.add(call.origin, message, suggestion)
    if os.name == "posix":  # a plan knows no other kind of path
        for root in policy.base.roots:
            _passes(partial(stage, None, roots=(root,)), [root], problems)
        _compile_each(sections, problems)
        for rule in (rule for rules in sections for rule in rules.write):
            _passes(partial(check_missing_grant, rule), [rule], problems)
    if mistakes := problems.in_order():
        return mistakes, []
    for finding in idle_rules(policy):
        problems.add(*finding)
    return [], problems.in_order()


def _compile_each(sections: list[Rules], problems: Problems) -> None:
    compile_here = partial(compile_plan, interpreter=find_interpreter(), software=software_for(sections))
    tried: set[tuple[Rules, Origin]] = set()
    for rules in sections:
        listed = [
            (field, rule)
            for field in ("read", "write", "workspaces", "subprocesses", "toolchains")
            if isinstance(entries := getattr(rules, field), tuple)
            for rule in entries
        ]
        if _passes(partial(compile_here, rules), [rule for _, rule in listed], problems):
            continue
        # The compiler stops at the first bad rule, so give it each one alone.
        for field, rule in listed:
            # A listed program may be a toolchain's.
            toolchains = "auto" if rules.toolchains and field == "subprocesses" else ()
            alone = attrs.evolve(Rules(env=rules.env), **{"toolchains": toolchains, field: (rule,)})  # type: ignore[arg-type]
            if (alone, rule.origin) not in tried:
                tried.add((alone, rule.origin))
                _passes(partial(compile_here, alone), [rule], problems)


def _passes(attempt: Callable[[], object], suspects: list[Rule], problems: Problems) -> bool:
    """Notes a failure at the rule whose origin starts its message."""
    try:
        attempt()
    except PolicyError as error:
        origins = (rule.origin for rule in suspects if error.message.startswith(f"{rule.origin}: "))
        origin = next(origins, Origin("policy"))
        problems.add(origin, error.message.removeprefix(f"{origin}: "), error.hint, error.code)
        return False
    return True
