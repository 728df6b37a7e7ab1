"""`cavetrio policy`: the commands that read a policy and run nothing."""

from __future__ import annotations

import functools
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sized
from typing import Any, Literal, NamedTuple

import attrs
import click

from ..errors import CallRefused, SandboxError
from ..policy import load_policy
from ..policy.compiling.plan import Plan, compile_plan
from ..policy.compiling.toolchain_grants import software_for
from ..policy.explaining.access import Verdict, explain_connect, explain_exec, explain_path, explain_workspace
from ..policy.explaining.ceiling import widenings
from ..policy.explaining.hints import syscall_hint
from ..policy.language.hosts import parse_authority
from ..policy.language.model import Origin
from ..policy.language.problems import visible
from ..policy.language.schema import json_schema
from ..policy.syscalls.checks import explain_syscall
from ..staging import find_interpreter, stage
from ..wire.blueprint import Role
from .options import json_option, root_option
from .policy_checks import check_policy
from .terminal import print_json, printable, report


@click.group()
def policy() -> None:
    """Check, show, explain and compare policies."""


def _reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --json, which holds for errors too."""

    @json_option
    @functools.wraps(command)
    def run(*, as_json: bool, **options: Any) -> None:
        try:
            command(as_json=as_json, **options)
        except SandboxError as error:
            report(error, as_json=as_json)
            sys.exit(2)

    return run


def _taking_a_policy(command: Callable[..., None]) -> Callable[..., None]:
    """Passes `source`, from an argument or from --policy."""

    @click.argument("file", metavar="[POLICY]", required=False)
    @click.option("--policy", "named", metavar="FILE_OR_PRESET", help="The same as the argument POLICY.")
    @_reporting
    @functools.wraps(command)
    def run(*, file: str | None, named: str | None, **options: Any) -> None:
        if file is not None and named is not None:
            raise click.UsageError("Give the policy once: as an argument, or with --policy.")
        command(source=next(each for each in (file, named, "strict") if each is not None), **options)

    return run


def _say(line: str) -> None:
    click.echo(visible(line))


def _count(things: Sized, noun: str) -> str:
    return f"{len(things)} {noun}{'s' * (len(things) > 1)}"


@policy.command()
@_taking_a_policy
def check(source: str, as_json: bool) -> None:
    """List every mistake in a policy, and warn of rules that do nothing. Exits 1 if there is a mistake."""
    problems, warnings = check_policy(source)
    if as_json:
        print_json(
            {
                "ok": not problems,
                "problems": [attrs.asdict(problem) for problem in problems],
                "warnings": [attrs.asdict(each, filter=attrs.filters.exclude("code")) for each in warnings],
            }
        )
    else:
        for problem in [*problems, *(attrs.evolve(w, message=f"warning: {w.message}") for w in warnings)]:
            click.echo(printable(f"{problem}\n"))
        noted = f", {_count(warnings, 'warning')}" if warnings else ""
        _say(_count(problems, "problem") if problems else f"{source}: no problems{noted}")
    sys.exit(1 if problems else 0)


class _Noted(NamedTuple):
    """A value of a policy, with where it came from."""

    value: object
    origin: Origin


@policy.command()
@_taking_a_policy
def show(source: str, as_json: bool) -> None:
    """Print the merged policy, with where each rule came from."""
    loaded = load_policy(source)
    noted = loaded.to_mapping(_Noted)
    if as_json:
        return print_json(
            {"policy": loaded.to_mapping(), "rules": list(_rules(noted)), "files": loaded.files}
        )
    for text, origin in _yaml_lines(noted):
        _say(f"{text:<47} # {origin}" if origin else text)
    return None


def _rules(data: Any, key: str = "") -> Iterator[dict[str, object]]:
    if isinstance(data, _Noted):
        yield {"key": key, "value": data.value, "origin": attrs.asdict(data.origin)}
    elif isinstance(data, dict):
        for name, value in data.items():
            yield from _rules(value, f"{key}.{name}".removeprefix("."))
    elif isinstance(data, list):
        for item in data:
            yield from _rules(item, key)


def _yaml_lines(data: dict[str, Any], indent: str = "") -> Iterator[tuple[str, Origin | None]]:
    for name, value in data.items():
        head = f"{indent}{_yaml_value(name)}:"
        if isinstance(value, _Noted):
            yield f"{head} {_yaml_value(value.value)}", value.origin
        elif not value:
            yield f"{head} {_yaml_value(value)}", None
        else:
            yield head, None
            if isinstance(value, dict):
                yield from _yaml_lines(value, indent + "  ")
            else:
                yield from ((f"{indent}  - {_yaml_value(item.value)}", item.origin) for item in value)


def _yaml_value(value: object) -> str:
    """Write a value as YAML. Only text that nothing could take for another type goes without quotes."""
    simple = r"(?!(?i:true|false|null)$)[A-Za-z_/][\w./-]*|[0-9]+([smB]|[kMGT]B|[KMGT]iB)"
    if isinstance(value, str) and re.fullmatch(simple, value, re.ASCII):
        return value
    return json.dumps(value, ensure_ascii=False)


def _number(text: str) -> int:
    try:
        return int(text, 0)
    except ValueError:
        raise ValueError(f"{text!r} is not a number such as 16, 0x10 or 0o20") from None


@policy.command()
@click.argument("kind", type=click.Choice(["read", "write", "connect", "exec", "syscall"]))
@click.argument("target")
@_taking_a_policy
@click.option("--tool", metavar="NAME", help="Answer for this tool.")
@click.option("--commands", is_flag=True, help="Answer for commands.")
@click.option("--sessions", is_flag=True, help="Answer for sessions.")
@click.option("--entry", metavar="FILE", help="The tools' file or package, whose sources are staged.")
@root_option
@click.option("--workspace", metavar="FOLDER", help="Answer for a call in this folder, where TARGET starts.")
@click.option(
    "--arg", "args", metavar="N", type=_number, multiple=True, help="A system call's next argument."
)
def explain(
    kind: str,
    target: str,
    source: str,
    tool: str | None,
    commands: bool,
    sessions: bool,
    entry: str | None,
    root: str | None,
    workspace: str | None,
    args: tuple[int, ...],
    as_json: bool,
) -> None:
    """Say whether TARGET is allowed, and by which rule. Exits 1 if it is not.

    TARGET is a path, HOST[:PORT], a program or a system call.
    """
    if commands + sessions + (tool is not None) > 1:
        raise click.UsageError("Give at most one of --tool, --commands and --sessions.")
    if args and (kind != "syscall" or len(args) > 6):
        raise click.UsageError("--arg is for a system call, which has at most 6 arguments.")
    if workspace is not None and kind not in ("read", "write"):
        raise click.UsageError("--workspace is for read and write.")
    loaded = load_policy(source, root=root or (entry and os.path.dirname(os.path.abspath(entry))))
    role: Role = "commands" if commands else "sessions" if sessions else "tools"
    rules = loaded.commands if commands else loaded.sessions if sessions else loaded.for_tool(tool or "")
    if tool is not None and tool not in loaded.tools:
        click.echo(
            visible(f"The policy does not name the tool {tool!r}, so its top level applies."), err=True
        )
    base = loaded.base
    staged = stage(entry, root, base.include, base.roots, rules.preload) if entry or root else None
    plan = compile_plan(
        rules,
        interpreter=find_interpreter(),
        role=role,
        staged=staged,
        policy_files=loaded.files,
        software=software_for(loaded.sections().values()),
    )
    plan = attrs.evolve(plan, policy=loaded)
    verdict = _judge(plan if tool is None else plan.for_tool(tool), kind, target, args, workspace)
    if as_json:
        print_json(attrs.asdict(verdict))
    else:
        _say(f"{'allowed' if verdict.allowed else 'refused'}: {verdict.reason}")
        for label, detail in (("rule", verdict.origin), ("hint", verdict.hint)):
            for line in str(detail or "").splitlines():
                _say(f"{label}: {line}")
    sys.exit(0 if verdict.allowed else 1)


def _judge(plan: Plan, kind: str, target: str, args: tuple[int, ...], workspace: str | None) -> Verdict:
    if kind == "syscall":
        allowed, reason, origin = explain_syscall(plan.rules, target, args or None)
        return Verdict(allowed, reason, origin, "" if allowed else syscall_hint(plan, target))
    if kind == "exec":
        return explain_exec(plan, os.path.expanduser(target))
    if kind == "connect":
        if "/" in target:
            raise click.BadParameter("expected HOST or HOST:PORT, not a URL", param_hint="TARGET")
        try:
            return explain_connect(plan, *parse_authority(target, 443))
        except ValueError as error:
            raise click.BadParameter(f"expected HOST or HOST:PORT: {error}", param_hint="TARGET") from None
    access: Literal["read", "write"] = "read" if kind == "read" else "write"
    if workspace is not None:
        workspace = _real_workspace(plan, workspace)
    path = os.path.join(workspace or "", os.path.expanduser(target))
    if sys.platform != "linux":  # the walk that finds guarded symlinks needs it
        return explain_path(plan, access, path, workspace)
    from ..supervisor.endings.denials import with_repository
    from ..workspace.guards import explain_on_disk

    return explain_on_disk(with_repository(plan, workspace), access, path, workspace)


def _real_workspace(plan: Plan, given: str) -> str:
    real = os.path.realpath(os.path.expanduser(given))
    if not given or not os.path.isdir(real):
        raise click.BadParameter(f"{given!r} is not a folder", param_hint="--workspace")
    if not (verdict := explain_workspace(plan, real)).allowed:
        message = f"the workspace {given!r} is refused: {verdict.reason}"
        raise CallRefused("cave_sandbox_workspace_denied", message, verdict.hint)
    return real


@policy.command()
@click.argument("old")
@click.argument("new", required=False)
@click.option("--policy", "named", metavar="FILE_OR_PRESET", help="The same as the argument NEW.")
@_reporting
def diff(old: str, new: str | None, named: str | None, as_json: bool) -> None:
    """List what the policy NEW allows and OLD does not. Exits 1 if there is anything."""
    if (new is None) == (named is None):
        raise click.UsageError("Give two policies: OLD, and NEW or --policy.")
    before = load_policy(old)
    found = widenings(load_policy(named if new is None else new), before)
    if as_json:
        print_json({"wider": bool(found), "widenings": [attrs.asdict(widening) for widening in found]})
    else:
        for line in [f"{each.origin}: {each}" for each in found] or [f"nothing beyond {old} is allowed"]:
            _say(line)
    sys.exit(1 if found else 0)


@policy.command()
@click.option("--json", is_flag=True, expose_value=False, help="The schema is JSON with or without this.")
def schema() -> None:
    """Print the JSON Schema of a policy, for editors."""
    click.echo(json.dumps(json_schema(), indent=2))
