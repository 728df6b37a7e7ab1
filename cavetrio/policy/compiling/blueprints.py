"""Turns a plan into the plain data that the keeper and the template apply."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ...linux.pathnames import is_beneath, lineage, nearest
from ...wire import layout
from ..language.hosts import is_address
from ..language.model import Limits, Rules
from ..syscalls.seccomp_filter import compile_filter, worker_filter
from . import baseline, guard_defaults, stand_ins
from .plan import Plan
from .programs import interpreters_of
from .toolchain_grants import variables_of

if TYPE_CHECKING:
    from ...wire.blueprint import Blueprint, CellPlan, Level, Masks, Program

PACKAGE_PARENT = os.path.normpath(os.path.join(os.path.abspath(__file__), "../../../.."))


def start_command(executable: str, flags: str, module: str, paths: list[str]) -> list[str]:
    """The command line that runs one of our modules' `main`, with `paths` after the standard library."""
    return [executable, flags, "-c", f"import sys; sys.path += {paths!a}; from {module} import main; main()"]


def loader_environment() -> dict[str, str]:
    """Some builds of Python find their own shared library through LD_LIBRARY_PATH alone."""
    own = os.path.join(sys.base_prefix, "lib")
    return {"LD_LIBRARY_PATH": own} if own in os.environ.get("LD_LIBRARY_PATH", "").split(":") else {}


def make_blueprint(
    plan: Plan,
    *,
    level: Level,
    landlock_abi: int,
    extra_files: Mapping[str, bytes],
    extra_environment: Mapping[str, str],
    disk: int,
    watched: frozenset[str] = frozenset(),
) -> Blueprint:
    """What the keeper needs to start the plan's template, which gets `disk` bytes of scratch space."""
    rules, staged = plan.rules, plan.staged
    files = {
        **stand_ins.made_up_files(
            has_namespaces=level == "namespaces", home=dict(rules.env).get("HOME", layout.HOME)
        ),
        **extra_files,
        **(staged.files if staged else {}),
    }
    links = baseline.LINKS | dict(plan.links)
    folders = {*baseline.MOUNT_POINTS, *plan.workspaces, *(staged.read_grants if staged else ())}
    for path, grant in plan.grants.items():
        if os.path.isdir(path) or grant.mode == "staged":
            folders.add(path)
        else:
            files.setdefault(path, b"")  # a mount point
    folders.update(os.path.dirname(path) for path in (*files, *links))
    taken = {*files, *(ancestor for folder in folders for ancestor in lineage(folder))}
    seccomp = compile_filter(
        rules,
        watched=watched,
        landlock_abi=landlock_abi if level == "landlock" else None,
        refers_writes=rules.side_effects and bool(rules.write or rules.workspaces),
    )
    return {
        "files": files,
        "links": {path: target for path, target in links.items() if path not in taken},
        "folders": sorted(folders),
        "readable": ["/etc", *(staged.read_grants if staged else ())],
        "binds": [(path, grant.mode) for path, grant in plan.grants.items()],
        "executable": _executable(plan),
        "programs": list(plan.programs),
        "interpreter": _with_interpreters(plan, [plan.interpreter.executable]),
        "role": plan.role,
        "level": level,
        "workspaces": list(plan.workspaces),
        "secret_words": ["/" + glob for glob in guard_defaults.SECRETS if "[" not in glob],
        "temporary_folders": temporary_folders(),
        "watched": watched,
        "landlock_abi": landlock_abi,
        "filter": seccomp.program,
        "notified": dict(seccomp.notified),
        "templates_plan": make_cell_plan(Rules(limits=Limits(disk=disk)), proxy_port=None),
        "command": start_command(
            plan.interpreter.executable, "-Ps", "cavetrio.worker.template", [PACKAGE_PARENT]
        ),
        "environment": _environment(plan) | dict(extra_environment) | dict(rules.env),
    }


def make_cell_plan(rules: Rules, *, proxy_port: int | None) -> CellPlan:
    limits = rules.limits
    listed = {entry.host for entry in rules.network if is_address(entry.host)}
    return {
        "cpu": limits.cpu,
        "memory": limits.memory,
        "processes": limits.processes,
        "threads": limits.threads,
        "disk": limits.disk,
        "scratch": limits.disk,
        "addresses": frozenset(
            (host, entry.port)
            for entry in rules.network
            for host in (("127.0.0.1", "::1") if entry.host == "localhost" else {entry.host} & listed)
        ),
        "stand_in_ports": frozenset(filter(None, [proxy_port, *(entry.port for entry in rules.network)])),
    }


def temporary_folders() -> list[str]:
    return [os.path.abspath(os.environ.get("TMPDIR") or "/tmp"), "/tmp", "/var/tmp", "/dev/shm"]


def no_masks() -> Masks:
    return {"hidden": {}, "read_only": {}, "writable": {}, "pinned": {}, "complete": True}


def make_program(plan: Plan, level: Level) -> Program:
    staged = plan.staged
    libraries = list(staged.libraries) if staged else []
    if staged and staged.has_coroutines:
        libraries.append("asyncio")
    return {
        "role": plan.role,
        "level": level,
        "entry": staged.entry_module if staged else None,
        "library_paths": list(plan.interpreter.library_paths),
        "import_paths": list(staged.import_paths) if staged else [],
        "shadowed": list(staged.shadowed) if staged else [],
        "code": dict(staged.code) if staged else {},
        "libraries": libraries if plan.role == "tools" else [],
        "preload": [rule.value for rule in plan.rules.preload] if staged else [],
        "worker_filter": worker_filter(),
    }


def _executable(plan: Plan) -> list[str] | None:
    # With no subprocesses a command must still start, so there the keeper refuses every later program.
    if plan.rules.subprocesses is True or (plan.role == "commands" and plan.rules.subprocesses is False):
        return None
    return _with_interpreters(plan, list(plan.programs))


def _with_interpreters(plan: Plan, programs: list[str]) -> list[str]:
    needed = {os.path.realpath(each) for program in programs for each in (program, *interpreters_of(program))}
    return sorted(path for path in needed if nearest(path, plan.grants))


def _environment(plan: Plan) -> dict[str, str]:
    environment = (
        baseline.environment(plan.search_path) | variables_of(plan.toolchains) | loader_environment()
    )
    prefixes = (sys.prefix, sys.base_prefix)
    # A new interpreter would not find these by itself: the user's site folder, or what PYTHONPATH added.
    further = [
        path for path in plan.interpreter.library_paths if not any(is_beneath(path, p) for p in prefixes)
    ]
    return environment | ({"PYTHONPATH": ":".join(further)} if further else {})
