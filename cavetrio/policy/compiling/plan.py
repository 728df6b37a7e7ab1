"""Compiles rules to a plan: what a worker can see, change and start. It only reads the disk."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

import attrs

from ...errors import PolicyError
from ...linux.pathnames import is_beneath, nearest, read_link, resolve
from ...wire import layout
from ..installed.finding import HostSoftware, Installation
from ..installed.parts import Parts
from ..language.model import Origin, Rule, Rules
from . import baseline
from .guards import Guards, compile_guards
from .programs import find_program, helpers_of, interpreters_of
from .toolchain_grants import AnchoredDenials, choose_toolchains, software_for, with_toolchains

if TYPE_CHECKING:
    from ...wire.blueprint import BindMode, Role
    from ..language.loader import Policy

_SYSTEM = Origin("the system baseline")
_INTERPRETER = Origin("the interpreter")
_PROGRAMS = Origin("the baseline for programs")
_KERNEL_PATHS = ("/proc", "/dev/pts", "/dev/fd", "/dev/mqueue")
_NEVER_WHOLE = ("/", "/dev", "/sys", layout.SCRATCH)


@attrs.frozen
class Interpreter:
    """The host's Python, and the paths that a worker must read to run it. `staging` finds it.

    Paths are as the interpreter spells them, with symlinks unresolved.
    """

    executable: str
    library_paths: tuple[str, ...]  # the part of sys.path that holds the standard and installed libraries
    read: tuple[str, ...]
    environment: str | None  # the virtual environment's folder


@attrs.frozen
class Staged:
    """The user's sources, copied into memory, and how a worker imports them. `staging` makes it."""

    root: str
    entry_module: str | None  # importable, given `files` and `import_paths`
    entry_path: str | None
    files: Mapping[str, bytes] = attrs.field(repr=False)  # by the absolute path at which a worker sees each
    code: Mapping[str, bytes] = attrs.field(repr=False)  # marshalled, for the sources that compile
    import_paths: tuple[str, ...]  # for the front of sys.path
    read_grants: tuple[str, ...]
    libraries: tuple[str, ...]  # safe to import ahead of the user's modules, in order; any of them may fail
    shadowed: tuple[str, ...]  # top-level names where the user's module takes the place of a library
    has_coroutines: bool


@attrs.frozen
class Grant:
    """The access that a plan gives to one path, and the rule that gives it."""

    mode: BindMode
    origin: Origin
    is_installed: bool = False  # a part of a toolchain, or one of a program's own files

    @property
    def is_from_policy(self) -> bool:
        """Whether it holds the user's own files, which are guarded, rather than installed software."""
        return self.origin not in (_SYSTEM, _INTERPRETER) and not self.is_installed


@attrs.frozen(eq=False)
class Plan:
    """The compiled form of one set of rules: what a worker can see, change and start.

    Paths are real: `links` holds the symlinks that lead to them.
    """

    rules: Rules
    role: Role
    staged: Staged | None
    interpreter: Interpreter
    grants: Mapping[str, Grant]
    links: Mapping[str, str]
    workspaces: Mapping[str, Origin]
    guards: Guards
    search_path: tuple[str, ...]
    programs: Mapping[str, Origin]  # those that `subprocesses` lists
    toolchains: tuple[Installation, ...]
    software: HostSoftware
    protected: tuple[str, ...] = ()  # the policy's files, the sources and the virtual environment
    # For hints, which must fit the whole policy and its ceiling. `section` is a key of `Policy.sections`.
    section: str = ""
    policy: Policy | None = None
    ceiling: Policy | None = None
    memo: dict[str, Any] = attrs.field(factory=dict, repr=False)  # a cache for the hints

    def for_tool(self, name: str) -> Plan:
        """The same plan, with hints for this tool. Tools with equal rules share a plan."""
        if self.role != "tools" or self.policy is None:
            return self
        if (section := f"tools.{name}") not in self.memo:
            own = self.policy.for_tool(name)
            rules = attrs.evolve(self.rules, replaced=own.replaced, overridden=own.overridden)
            self.memo[section] = attrs.evolve(self, rules=rules, section=section, memo={})
        return cast("Plan", self.memo[section])

    @property
    def system_search_path(self) -> tuple[str, ...]:
        """Where the host may look for a program to run itself: a toolchain's may be a shim."""
        return _search_path(self.rules, self.interpreter, (), self.software)

    @property
    def trees(self) -> list[tuple[str, bool]]:
        """The granted paths that `deny` and `read_only` apply to, each with whether it is writable."""
        own = ((path, grant) for path, grant in self.grants.items() if grant.is_from_policy)
        return [(path, grant.mode == "write") for path, grant in own if grant.mode != "device"]


def compile_plan(
    rules: Rules,
    *,
    interpreter: Interpreter,
    role: Role = "tools",
    staged: Staged | None = None,
    policy_files: Iterable[str] = (),
    software: HostSoftware | None = None,
) -> Plan:
    """`software` is from `software_for`, given all the sections of the policy."""
    software = software or software_for([rules])
    paths = _Paths(rules)
    for path in baseline.system_paths():
        paths.grant(Rule(path, _SYSTEM), "read")
    for path in filter(os.path.exists, baseline.DEVICES):
        paths.grant(Rule(path, _SYSTEM), "device")
    for path in interpreter.read:
        paths.grant(Rule(path, _INTERPRETER), "read")
    if rules.subprocesses or role == "commands":  # each grant costs every cell a mount or a rule
        for parts in software.program_files:
            paths.show(parts, _PROGRAMS)
    toolchains = dict(choose_toolchains(rules, software))
    for installation, origin in toolchains.items():
        paths.show(installation.parts, origin)
    libraries = [path for path, grant in paths.grants.items() if not grant.is_from_policy]
    for rule in rules.read:
        paths.grant(paths.checked(rule, "read"), "read")
    for rule in rules.write:
        paths.grant(paths.checked(rule, "write"), "write" if rules.side_effects else "read")
    workspaces = {
        paths.follow(paths.checked(rule, "workspaces").value): rule.origin for rule in rules.workspaces
    }
    search_path = _search_path(rules, interpreter, toolchains, software)
    programs = _list_programs(rules, search_path, paths)
    if staged and staged.files:
        paths.hide_unstaged(staged.root, libraries)
    later_run = [*policy_files, *(staged.code if staged else ()), *filter(None, [interpreter.environment])]
    protected = [paths.resolve(path)[0] for path in later_run]
    guards = compile_guards(rules, protected=[*later_run, *protected], spared=libraries)
    return Plan(
        rules=rules,
        role=role,
        staged=_without_denied(staged, rules, guards) if staged and role != "commands" else None,
        interpreter=interpreter,
        grants=paths.without_repeats(workspaces),
        links=paths.links,
        workspaces=workspaces,
        guards=guards,
        search_path=search_path,
        programs=programs,
        toolchains=tuple(toolchains),
        software=software,
        protected=tuple(later_run),
        section="" if role == "tools" else role,
    )


def is_never_granted(path: str, key: str) -> bool:
    """Whether a rule under this key of `filesystem` would open the host's processes or kernel."""
    is_kernels = any(is_beneath(path, own) for own in _KERNEL_PATHS)
    return path in _NEVER_WHOLE or is_kernels or (key != "read" and is_beneath(path, "/sys"))


def can_be_granted(rules: Rules, key: str, path: str) -> bool:
    """Whether the rules would still compile with `path` added under this key."""
    listed = {name: getattr(rules, name) for name in ("read", "write", "workspaces")}
    listed[key] = (*listed.get(key, ()), Rule(path))
    paths = _Paths(attrs.evolve(rules, write=listed["write"], workspaces=listed["workspaces"]))
    try:
        for name, entries in listed.items():  # a folder that becomes writable may hold a symlink of theirs
            for rule in entries:
                paths.checked(rule, name)
    except PolicyError:
        return False
    return True


def _invalid(rule: Rule, message: str, hint: str) -> PolicyError:
    return PolicyError("cave_sandbox_profile_invalid", f"{rule.origin}: {message}", hint)


def _without_denied(staged: Staged, rules: Rules, guards: Guards) -> Staged:
    """Drop the staged files that a written `deny` matches, since it wins over `sources` too."""
    verdicts = {path: guards.verdict(os.path.realpath(path)) for path in staged.files} if rules.deny else {}
    denied = {
        path
        for path, verdict in verdicts.items()
        if verdict and verdict[0] == "deny" and verdict[1] in rules.deny
    }
    if not denied:
        return staged
    files = {path: content for path, content in staged.files.items() if path not in denied}
    return attrs.evolve(
        staged, files=files, code={path: code for path, code in staged.code.items() if path in files}
    )


def _search_path(
    rules: Rules, interpreter: Interpreter, toolchains: Iterable[Installation], software: HostSoftware
) -> tuple[str, ...]:
    if (chosen := dict(rules.env).get("PATH")) is not None:
        return tuple(chosen.split(":"))
    return with_toolchains(os.path.dirname(interpreter.executable), toolchains, software)


def _list_programs(rules: Rules, search_path: tuple[str, ...], paths: _Paths) -> dict[str, Origin]:
    programs = {}
    for rule in () if isinstance(rules.subprocesses, bool) else rules.subprocesses:
        found = find_program(rule.value, tuple(filter(os.path.isabs, search_path)))
        if not found:
            hint = f"Install it, or give its full path. Names are looked up in {':'.join(search_path)}."
            raise _invalid(rule, f"subprocesses lists {rule.value!r}, which is not a program here", hint)
        for path in (*found, *helpers_of(rule.value)):
            real = paths.follow(paths.checked(Rule(path, rule.origin), "subprocesses").value)
            programs[real] = rule.origin
            if nearest(real, paths.grants) is None:
                paths.grant(Rule(path, rule.origin), "read")
            for needed in interpreters_of(real):
                paths.follow(needed)
    return programs


class _Paths:
    """The grants and symlinks of a plan that is being compiled."""

    def __init__(self, rules: Rules) -> None:
        self.resolve = functools.partial(resolve, read_link=functools.cache(read_link))
        self.grants: dict[str, Grant] = {}
        self.links: dict[str, str] = {}
        self._denials = AnchoredDenials(rules.deny)
        self._writable = {self.resolve(rule.value)[0] for rule in (*rules.write, *rules.workspaces)}

    def follow(self, path: str) -> str:
        real, links = self.resolve(path)
        self.links |= links
        return real

    def grant(self, rule: Rule, mode: BindMode) -> None:
        real = self.follow(rule.value)
        is_device = real.startswith("/dev/") and os.path.exists(real) and os.stat(real).st_rdev != 0
        if real not in self.grants or mode == "write":
            self.grants[real] = Grant("device" if is_device and mode == "write" else mode, rule.origin)

    def show(self, parts: Parts, origin: Origin) -> None:
        self.links.update(parts.links)
        for path in parts.paths:
            # Only a walk can enforce a `deny`, so a part that one is aimed at is granted like any folder.
            self.grants.setdefault(path, Grant("read", origin, not any(self._denials.aimed_at(path))))

    def checked(self, rule: Rule, key: str) -> Rule:
        real, links = self.resolve(rule.value)
        named = f"{key} names {rule.value!r}"
        if is_never_granted(real, key) or any(is_beneath(rule.value, own) for own in _KERNEL_PATHS):
            hint = "Name the folders or devices that the tool needs, one by one."
            raise _invalid(rule, f"{named}, which would open the host's processes or kernel", hint)
        if key != "write" and not os.path.exists(real):
            raise _invalid(rule, f"{named}, which does not exist", "Make it, or correct the path.")
        for link in links:
            # An earlier call may have made that link, to point this rule at whatever it likes.
            if (folder := nearest(os.path.dirname(link), self._writable)) and not is_beneath(real, folder):
                message = f"{named}, which leads out of the writable {folder!r} by the symlink {link!r}"
                raise _invalid(rule, message, f"If that is meant, name {real!r} itself.")
        return rule

    def hide_unstaged(self, root: str, libraries: list[str]) -> None:
        """Show only the staged files of a project that lies in a system folder, as for any other project."""
        holder = nearest(root, self.grants)
        is_installed = any(name in root.split("/") for name in ("site-packages", "dist-packages"))
        if holder in libraries and holder != root and not is_installed:
            self.grants[root] = Grant("staged", _SYSTEM)

    def without_repeats(self, workspaces: Iterable[str]) -> dict[str, Grant]:
        """Drop a grant that an outer one already gives: a mount more would only stop renames across it."""
        kept: dict[str, Grant] = {}
        for path, grant in sorted(self.grants.items()):
            outer = kept.get(nearest(path, kept) or "")
            if grant.is_from_policy:
                is_given = outer and outer.is_from_policy and outer.mode in ("write", grant.mode)
            else:
                # The interpreter stays read-only inside a write grant or a workspace.
                is_given = outer and outer.mode == grant.mode and not nearest(path, self._writable)
            if not is_given or grant.mode == "device":
                kept[path] = grant
        return kept
