"""Runs one call or command under a ceiling, observed, and works out the policy that it needs."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs

from ..api.client import open_client
from ..errors import LimitExceeded, SandboxError
from ..linux.pathnames import is_beneath
from ..policy import Policy, load_policy
from ..policy.compiling.plan import Plan
from ..policy.explaining.access import explain_path, is_scratch
from ..policy.explaining.host_code import host_code_at
from ..policy.language.model import Rules
from ..policy.syscalls.clauses import calls_named
from ..results import Result
from ..supervisor.core import Supervisor
from ..supervisor.request import Request, ToolCall
from ..supervisor.run import Run
from ..supervisor.setup import Observer, Options, policy_root
from ..wire import codec
from ..wire.watched import FORKS, WATCHED
from .folding import Need, is_broad, is_spellable
from .summarise import Observation, summarise

_COARSEST_STAMP = 2 * 10**9  # nanoseconds, on FAT
# What no result shows the use of, by the code of running out.
_UNMEASURED = {"cave_sandbox_process_limit": ("processes", "threads"), "cave_sandbox_disk_limit": ("disk",)}


@attrs.frozen
class Lesson:
    """The policy that was learned, and what its user should know of how."""

    policy: dict[str, Any]
    result: Result  # of the run under the ceiling
    second: Result | None  # of the run under `policy`, if there was one
    effects: tuple[str, ...]  # why running it again may do harm
    unmeasured: tuple[str, ...]  # limits that the ceiling raises, left at their defaults untried
    host_code: tuple[str, ...]  # write grants that the run needed, and that cover what the host runs


class NotLearned(SandboxError):
    """The run failed, under the ceiling or under the policy that was learned."""


async def learn(
    options: Options, make_request: Callable[[Supervisor], Request], verify: bool | None
) -> Lesson:
    """`options.ceiling` bounds every run. Unless `verify` says, only a run with no effects is repeated."""
    ceiling = load_policy(options.ceiling, root=policy_root(options))
    granted = (rule for rules in ceiling.sections().values() for rule in rules.allow_syscalls)
    extra = {call.name for rule in granted for call in calls_named(rule.name) if call.standing == "off"}
    observer = Observer(frozenset({*WATCHED, *FORKS, *extra}))
    began = time.time_ns()  # files' times lag by a tick, which is less than the sandbox takes to open
    # The ceiling is this run's policy, so the hints say how to widen it.
    observed = attrs.evolve(
        options, policy=_runnable(ceiling, options.secrets), ceiling=None, observer=observer
    )
    run, result, effect = await _run(observed, make_request)
    plan = run.request.plan
    record = _record(observer.seen, run, result, began)
    effects = tuple(_effects(record, plan, effect))
    section = plan.section
    policy = summarise(record, plan, ceiling, section)
    written = load_policy(policy).sections().values()
    granted_paths = dict.fromkeys(rule.value for rules in written for rule in rules.write)
    host_code = tuple(path for path in granted_paths if host_code_at(plan, path))
    if not (verify or (verify is None and not effects)):
        unseen = (name for names in _UNMEASURED.values() for name in names)
        raised = (name for name in unseen if getattr(plan.rules.limits, name) > getattr(Rules().limits, name))
        return Lesson(policy, result, None, effects, tuple(raised), host_code)
    while True:
        try:
            _, second, _ = await _run(attrs.evolve(options, policy=policy), make_request)
        except SandboxError as error:
            names = _UNMEASURED.get(error.code, ()) if isinstance(error, LimitExceeded) else ()
            used = {**record.used, **{name: getattr(plan.rules.limits, name) for name in names}}
            if used == record.used:
                hint = "A second run may differ from the first. --no-verify prints the policy all the same."
                message = f"it passed under the ceiling, but not under what was learned: {error.message}"
                raise NotLearned("cave_sandbox_not_learned", message, hint, error.result) from None
            record = attrs.evolve(record, used=used)
            policy = summarise(record, plan, ceiling, section)
        else:
            return Lesson(policy, result, second, effects, (), host_code)


def _runnable(ceiling: Policy, secrets: Mapping[str, str]) -> Policy:
    """The ceiling as a policy that asks for no credential which was not supplied, and for no tool."""

    def trimmed(rules: Rules) -> Rules:
        supplied = tuple(each for each in rules.credentials if each.name in secrets)
        return attrs.evolve(rules, credentials=supplied, preload=())

    tools = {name: trimmed(rules) for name, rules in ceiling.tools.items()}
    base, commands, sessions = map(trimmed, (ceiling.base, ceiling.commands, ceiling.sessions))
    return Policy(base, commands, sessions, tools, {}, ceiling.files)


async def _run(options: Options, make_request: Callable[[Supervisor], Request]) -> tuple[Run, Result, str]:
    """Also returns the tool's declared effect. By the return, the observer has seen everything."""
    async with open_client(options) as client:
        supervisor = client.supervisor
        run = Run(request := make_request(supervisor))
        result = await client.bridge.run(lambda: supervisor.run(run))
    if result.exit_code:
        hint = "Only a run that passes shows all that is needed. Correct the command, or widen the ceiling."
        raise NotLearned(
            "cave_sandbox_not_learned", f"{request.name} exited with {result.exit_code}", hint, result
        )
    return run, result, supervisor.tools[request.name].effect if request.tool_name else "read"


def _record(seen: set[tuple[str, str]], run: Run, result: Result, began: int) -> Observation:
    request, plan, usage = run.request, run.request.plan, result.usage
    params = request.params if isinstance(request, ToolCall) else b""
    # Python does without its caches, which it reads and writes unasked.
    paths = [(verb, path) for verb, path in seen if path.startswith("/") and "/__pycache__" not in path]
    executed = [path for verb, path in paths if verb == "exec"]
    return Observation(
        needs={
            need for verb, path in paths if not is_scratch(path) and (need := _need(verb, path, began, plan))
        },
        workspace=request.workspace.host_path,
        programs=set(_programs(executed, request, began)),
        has_forked=("fork", "") in seen,
        syscalls={name for verb, name in seen if verb == "syscall"},
        connections=list(run.transcript.connections),
        used={
            "timeout": usage.wall_seconds,
            "cpu": usage.cpu_seconds,
            "memory": usage.peak_memory_bytes,
            "disk": sum(map(len, result.files.values())),
            "output": max(len(result.stdout), len(result.stderr)),
            "message": max(len(codec.encode(result.value)), len(params)),
        },
    )


def _need(verb: str, path: str, began: int, plan: Plan) -> Need | None:
    """The keeper sees attempts. What is on the disk now shows which of them had an effect."""
    path = path.rstrip("/") or "/"
    folder, exists = os.path.dirname(path), os.path.exists(path)
    is_renewed = _has_changed(folder, began) and (not exists or _has_changed(path, began))
    if verb in ("name", "from", "to") and is_renewed:
        return Need("from" if verb == "from" else "to" if verb == "to" else "write", folder)
    if verb == "create" and os.path.isdir(folder) and not os.path.isdir(path):
        # A file's own grant is of no use once the file is gone, so its folder is better, if that is modest.
        is_modest = not is_broad(folder) and explain_path(plan, "write", folder).allowed
        is_modest = is_modest and not host_code_at(plan, folder)
        return Need("write", path if exists and not is_renewed and not is_modest else folder)
    if not exists:
        return None
    return Need("write" if verb == "write" else "read" if verb in ("read", "exec") else "look", path)


def _has_changed(path: str, began: int) -> bool:
    try:
        stamp = os.lstat(path).st_ctime_ns
    except OSError:
        return False
    return stamp >= began - (0 if stamp % 10**9 else _COARSEST_STAMP)


def _programs(executed: Iterable[str], request: Request, began: int) -> Iterator[str | None]:
    plan = request.plan
    for path in map(os.path.normpath, executed):
        if os.path.isfile(path) and explain_path(plan, "read", path, request.workspace.host_path).allowed:
            yield None if _has_changed(path, began) or not is_spellable(path) else path
        elif os.path.dirname(path) not in plan.search_path and not is_beneath(path, "/proc"):
            yield None  # made in the call's own space, or removed since


def _effects(record: Observation, plan: Plan, declared: str) -> Iterator[str]:
    changed = (need.path for need in record.needs if need.access == "write")
    if any(
        not is_beneath(path, "/dev") and explain_path(plan, "write", path, record.workspace).allowed
        for path in changed
    ):
        yield "it wrote to the host's files"
    if record.connections:
        yield "it used the network"
    if declared != "read":
        yield f"the tool is declared {declared!r}"
