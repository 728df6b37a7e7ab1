"""Reads the policy and the sources, and compiles every plan, before anything runs."""

from __future__ import annotations

import importlib
import os
import resource
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from ..errors import PolicyError
from ..policy import Policy, PolicySource, load_policy
from ..policy.compiling.file_names import check_missing_grant
from ..policy.compiling.plan import Plan, compile_plan
from ..policy.compiling.toolchain_grants import software_for
from ..policy.language.model import BY_THE_CEILING, Rule, Rules
from ..staging import Staged, find_interpreter, stage
from .arguments import PathLike
from .levels import LevelChoice

if TYPE_CHECKING:
    from ..wire.blueprint import Role

_CALLS_FOR_EACH_CORE = 4
_DESCRIPTORS_FOR_EACH_CALL = 40  # about twice what a cell and its worker take, to leave the host its share


@attrs.frozen
class Observer:
    """For `cavetrio learn`: the allowed system calls to report, and the (verb, target) pairs seen so far."""

    syscalls: frozenset[str]
    seen: set[tuple[str, str]] = attrs.Factory(set)


@attrs.frozen
class Options:
    """What a sandbox is opened with."""

    entry: PathLike | None = None
    policy: PolicySource = None
    root: PathLike | None = None
    ceiling: PolicySource = None
    secrets: dict[str, str] = attrs.field(factory=dict, repr=False)
    max_concurrency: int | None = attrs.field(default=None)
    observer: Observer | None = None
    lock: PathLike | None = None
    audit: PathLike | Callable[[dict[str, Any]], object] | None = None

    @max_concurrency.validator
    def _check_concurrency(self, _: object, value: object) -> None:
        if value is not None and (type(value) is not int or value < 1):
            raise ValueError(f"max_concurrency must be a whole number from 1, not {value!r}")

    @property
    def concurrency(self) -> int:
        affordable = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS_FOR_EACH_CALL
        return self.max_concurrency or max(
            1, min(_CALLS_FOR_EACH_CORE * len(os.sched_getaffinity(0)), affordable)
        )


@attrs.frozen
class Setup:
    """A sandbox's policy and sources, and the plans compiled from them."""

    policy: Policy
    staged: Staged
    level: LevelChoice
    plans: Mapping[tuple[Role, Rules], Plan]
    written: Policy  # what a lock pins: `policy` before a preset's toolchains gave way to the ceiling

    def plan_for_entry(self) -> Plan:
        return self.plans["tools", self.policy.base]

    def plan_for_tool(self, name: str) -> Plan:
        return self.plans["tools", self.policy.for_tool(name)].for_tool(name)

    def plan_for_commands(self) -> Plan:
        return self.plans["commands", self.policy.commands]

    def plan_for_sessions(self) -> Plan:
        return self.plans["sessions", self.policy.sessions]


def policy_root(options: Options) -> PathLike | None:
    return options.root or (options.entry and os.path.dirname(os.path.abspath(options.entry)))


def prepare(options: Options, check_inputs: Callable[[Policy, Staged], Policy] | None = None) -> Setup:
    """Compile every plan, while no call has had the chance to rearrange their paths. It blocks.

    `check_inputs` holds the policy and the sources to a lock, and returns the policy to enforce.
    """
    root = policy_root(options)
    written = policy = load_policy(options.policy, root=root)
    ceiling = None if options.ceiling is None else load_policy(options.ceiling, root=root)
    files = [*policy.files, *(ceiling.files if ceiling else ())]
    kept = (each for each in (options.lock, options.audit) if isinstance(each, str | os.PathLike))
    files += map(os.path.abspath, kept)  # workers can no more change these than the policy
    sections = policy.sections().values()
    for rules in sections:  # a section's filter is compiled only when it is first used
        if rules.allow_syscalls or rules.deny_syscalls:
            from ..policy.syscalls.checks import syscall_problems

            for wrong, message, hint in syscall_problems(rules.allow_syscalls, rules.deny_syscalls):
                raise PolicyError("cave_sandbox_profile_invalid", f"{wrong.origin}: {message}", hint)
    preload = tuple(dict.fromkeys(rule for rules in sections for rule in rules.preload))
    staged = stage(options.entry, options.root, policy.base.include, policy.base.roots, preload)
    if check_inputs:
        policy = check_inputs(policy, staged)
    narrowed: dict[Rules, Rules] = {}
    if ceiling:
        from ..policy.explaining.ceiling import check_ceiling
        from ..workspace.guards import with_linked_guards

        policy = policy.with_preset_toolchains_of(ceiling, BY_THE_CEILING)
        check_ceiling(
            policy, ceiling, [*files, *staged.code, *filter(None, [find_interpreter().environment])]
        )
        narrowed = with_linked_guards(policy, ceiling, find_interpreter().read)
    plans: dict[tuple[Role, Rules], Plan] = {}
    software = software_for(sections)
    for section, rules in policy.sections().items():
        role: Role = "commands" if section == "commands" else "sessions" if section == "sessions" else "tools"
        if (role, rules) not in plans:
            plan = compile_plan(
                narrowed.get(rules, rules),
                interpreter=find_interpreter(),
                role=role,
                staged=staged,
                policy_files=files,
                software=software,
            )
            plans[role, rules] = attrs.evolve(plan, section=section, policy=policy, ceiling=ceiling)
    if any(plan.trees or plan.workspaces for plan in plans.values()):
        # Or the first call would stall the loop for it.
        importlib.import_module("..workspace.guards", __package__)
    _make_folders([rule for rules in sections for rule in rules.write if not os.path.exists(rule.value)])
    return Setup(policy, staged, LevelChoice(policy.base.isolation), plans, written)


def _make_folders(missing: list[Rule]) -> None:
    for rule in missing:
        check_missing_grant(rule)
    for rule in missing:
        try:
            os.makedirs(os.path.realpath(rule.value), exist_ok=True)
        except OSError as error:
            message = f"{rule.origin}: the folder {rule.value!r} cannot be made: {error.strerror}"
            raise PolicyError(
                "cave_sandbox_profile_invalid", message, "Make it, or correct the path."
            ) from None
