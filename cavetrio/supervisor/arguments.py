"""Checks a call's arguments against its plan. They can narrow what the policy allows, and never widen it."""

from __future__ import annotations

import difflib
import errno
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from ..errors import CallRefused, LimitExceeded
from ..linux.pathnames import nearest
from ..policy.compiling.plan import Plan
from ..policy.explaining.access import explain_exec, explain_path, explain_workspace, is_scratch
from ..policy.explaining.hints import is_rule, propose
from ..results import Tool
from ..wire import codec, layout

PathLike = str | os.PathLike[str]
Files = Mapping[str, bytes | bytearray | memoryview | str]

# The kernel's limits on what a program is started with: one argument or variable, and all together.
_LONGEST_WORD = 32 * os.sysconf("SC_PAGE_SIZE") - 1
_LONGEST_COMMAND = min(os.sysconf("SC_ARG_MAX"), 6 << 20)
_LONGEST_PATH = 4095
_MOST_LABELS, _LONGEST_LABEL = 64, 1000
_OVERHEAD = 9  # of an argument: its pointer and its NUL


class StepArguments(TypedDict, total=False):
    """The keywords that each request of a session takes."""

    timeout: float | None  # seconds; it can lower the policy's
    files: Files | None  # put in the workspace first
    collect: str | Sequence[str] | None  # globs that choose among `result.files`


class Arguments(StepArguments, total=False):
    """The keywords that a call or a command takes."""

    workspace: PathLike | None  # a host folder, in place of a new and empty one
    env: Mapping[str, str] | None
    secrets: Mapping[str, str] | None


def check_keywords(given: Mapping[str, object], known: type) -> None:
    for name in given.keys() - known.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")


def invalid(message: str, hint: str) -> CallRefused:
    return CallRefused("cave_sandbox_request_invalid", message, hint)


def unknown_tool_hint(name: object, known: Sequence[str]) -> str:
    if nearest := difflib.get_close_matches(str(name)[:200], known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return (
        f"The tools are: {', '.join(known[:50])}."
        if known
        else "Open an entry, and mark its functions with @tool."
    )


def find_tool(tools: Mapping[str, Tool], name: str) -> Tool:
    if not isinstance(name, str) or name not in tools:
        raise CallRefused(
            "cave_sandbox_unknown_tool",
            f"there is no tool {name!r:.200}",
            unknown_tool_hint(name, list(tools)),
        )
    return tools[name]


def check_effect(tool: Tool, plan: Plan) -> None:
    if tool.effect != "read" and not plan.rules.side_effects:
        hint = propose(plan, {"side_effects": True}, in_section=True)
        message = f"{tool.name} is declared {tool.effect!r}, and the policy allows no side effects"
        raise CallRefused(
            "cave_sandbox_side_effect_denied",
            message,
            _as_advice(hint),
        )


def encode_params(params: Mapping[str, Any] | None) -> bytes:
    if not isinstance(params, Mapping | None):
        raise invalid(f"the parameters are a {type(params).__name__}", "Pass a mapping of names to values.")
    try:
        return codec.encode(dict(params or {}))
    except codec.Unsendable as error:
        raise invalid(f"parameter {error}", "Pass JSON types, dates, bytes, dataclasses or models.") from None


def check_timeout(asked: float | None, plan: Plan, tools_own: float | None = None) -> float:
    cap = plan.rules.limits.timeout
    check_seconds(asked, "timeout")
    if asked is not None and asked > cap:
        hint = "Ask for less, or raise limits.timeout."
        raise invalid(f"timeout={asked:g} is above the policy's {cap:g}s", hint)
    return min(cap, asked or cap, tools_own or cap)


def check_size(size: int, files: Mapping[str, bytes], plan: Plan) -> None:
    size += sum(map(len, files.values()))
    if size > plan.rules.limits.message:
        message = f"the request takes {size:,} bytes, and the limit is {plan.rules.limits.message:,}"
        raise LimitExceeded(
            "cave_sandbox_input_limit", message, "Grant a folder with the data, or raise limits.message."
        )


def as_text(value: object, what: str) -> bytes:
    """An argument, name or value, as the kernel will get it."""
    try:
        encoded = os.fsencode(value)  # type: ignore[arg-type]
    except (TypeError, UnicodeError):
        raise invalid(
            f"{what} is not text: it is of type {type(value).__name__}", "Pass a valid str."
        ) from None
    if b"\0" in encoded:
        raise invalid(f"{what} holds a NUL character", "Send binary data through stdin= or files=.")
    return encoded


def _check_length(what: str, length: int, most: int = _LONGEST_WORD) -> None:
    if length > most:
        message = f"{what}: {length:,} bytes, and the kernel's limit is {most:,}"
        raise LimitExceeded("cave_sandbox_input_limit", message, "Send the data through stdin= or files=.")


def check_env(env: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(env, Mapping | None):
        raise invalid(f"env= is a {type(env).__name__}", "Pass a mapping of names to values.")
    checked = {}
    for name, value in (env or {}).items():
        if not (encoded := as_text(name, "a name in env=")) or b"=" in encoded:
            raise invalid(f"{name!r} cannot name a variable", "A name is not empty, and has no '='.")
        text = as_text(value, what := f"env[{name!r:.200}]")
        _check_length(what, len(encoded) + 1 + len(text))
        checked[os.fsdecode(encoded)] = os.fsdecode(text)
    return checked


def check_files(files: Files | None) -> dict[str, bytes]:
    if not isinstance(files, Mapping | None):
        raise invalid(f"files= is a {type(files).__name__}", "Pass a mapping of names to contents.")
    checked = {}
    for given, content in (files or {}).items():
        text = os.fsdecode(as_text(given, "a name in files="))
        parts = [part for part in text.split("/") if part not in ("", ".")]
        if text.startswith("/") or text.endswith("/") or ".." in parts or not parts:
            raise invalid(
                f"files[{given!r}] is not a file in the workspace", "Use a relative name without '..'."
            )
        if (name := "/".join(parts)) in checked:
            raise invalid(f"files= names {name!r} twice", "Give each file once.")
        checked[name] = as_bytes(content, f"files[{given!r}]")
    return checked


def as_bytes(content: object, what: str) -> bytes:
    if isinstance(content, str):
        try:
            return content.encode(errors="surrogateescape")
        except UnicodeError:
            raise invalid(f"{what} holds a lone surrogate", "Pass bytes, or valid Unicode.") from None
    if not isinstance(content, bytes | bytearray | memoryview):
        raise invalid(f"{what} is of type {type(content).__name__}", "Pass bytes or a str.")
    return bytes(content)  # a copy of a buffer, which its owner may change while the call waits


def check_collect(collect: str | Sequence[str] | None, workspace: str | None) -> list[str] | None:
    if collect is None:
        return None
    if not isinstance(collect, Iterable):
        raise invalid(f"collect= is of type {type(collect).__name__}", "Pass a glob, or a list of them.")
    globs = [
        os.fsdecode(as_text(each, "a glob in collect="))
        for each in ([collect] if isinstance(collect, str) else collect)
    ]
    if globs and workspace:
        raise invalid(
            "collect= works in a temporary workspace alone",
            "With workspace=, read the files from that folder.",
        )
    for glob in globs:
        if not glob or glob.startswith("/") or ".." in glob.split("/"):
            raise invalid(
                f"collect= has {glob!r}, which names nothing in the workspace",
                "Use a relative glob without '..'.",
            )
    return globs


def check_workspace(workspace: PathLike | None, plan: Plan) -> str | None:
    if workspace is None:
        return None
    given = os.fsdecode(as_text(workspace, "workspace="))
    if not given:  # an unset variable must not open the current folder
        raise invalid("workspace= is empty", "Name a folder, or leave it out for a temporary one.")
    real = os.path.realpath(os.path.expanduser(given))
    if not (verdict := explain_workspace(plan, real)).allowed:
        message = f"workspace={given!r} is refused: {verdict.reason}"
        raise CallRefused("cave_sandbox_workspace_denied", message, verdict.hint)
    if not os.path.isdir(real):
        raise invalid(f"workspace={given!r} is not a folder", "Make it first.")
    return real


def check_path(path: object) -> str:
    text = as_text(path, "the path")
    if len(text) > _LONGEST_PATH:
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), os.fsdecode(text[:200]))
    return os.fsdecode(text)


def check_labels(labels: Mapping[str, str] | None) -> dict[str, str]:
    hint = f"Pass at most {_MOST_LABELS} names and values, each a str of up to {_LONGEST_LABEL} characters."
    if not isinstance(labels, Mapping | None) or len(labels or ()) > _MOST_LABELS:
        raise invalid("labels= is not a small mapping", hint)
    for pair in (labels or {}).items():
        if not all(isinstance(each, str) and len(each) <= _LONGEST_LABEL for each in pair):
            raise invalid(f"the label {pair[0]!r:.50} is not short text", hint)
    return dict(labels or {})


def check_seconds(seconds: object, what: str, *, may_be_zero: bool = False) -> None:
    if seconds is not None and (
        isinstance(seconds, bool)
        or not isinstance(seconds, int | float)
        or not (seconds > 0 or (may_be_zero and seconds == 0))
    ):
        raise invalid(f"{what}={seconds!r} is not a positive number", "Give it in seconds.")


def check_terminal_size(rows: object, columns: object) -> tuple[int, int]:
    if not (type(rows) is int and type(columns) is int and 0 <= rows < 1 << 16 and 0 <= columns < 1 << 16):
        raise invalid(
            f"({rows!r:.20}, {columns!r:.20}) is not a terminal's size", "Give its rows and columns."
        )
    return rows, columns


def check_cwd(cwd: PathLike | None, workspace: str | None, plan: Plan, *, is_in_session: bool) -> str | None:
    if cwd is None:
        return None
    given, start = os.fsdecode(as_text(cwd, "cwd=")), workspace or layout.WORKSPACE
    path = os.path.normpath(os.path.join(start, given))
    # Only a session can have made a folder in its /tmp by now.
    is_private = nearest(path, layout.SHARED_FOLDERS) if is_in_session else path in layout.SHARED_FOLDERS
    if (
        not (is_private or is_scratch(path))
        and not (verdict := explain_path(plan, "read", path, workspace)).allowed
    ):
        message = f"cwd={given!r} is refused: {verdict.reason}"
        raise CallRefused(
            "cave_sandbox_workspace_denied", message, f"cwd= grants nothing. {_as_advice(verdict.hint)}"
        )
    return given


def check_command(command: Sequence[PathLike], plan: Plan) -> list[bytes]:
    if isinstance(command, str | bytes) or not isinstance(command, Sequence) or not command:
        raise invalid(
            "a command is a list: the program, then its arguments",
            'For a shell line, pass ["sh", "-c", line].',
        )
    arguments = [as_text(each, f"argument {index}") for index, each in enumerate(command)]
    for index, each in enumerate(arguments):
        _check_length(f"argument {index}", len(each))
    _check_length("the arguments", sum(map(len, arguments)) + _OVERHEAD * len(arguments), _LONGEST_COMMAND)
    program = os.fsdecode(arguments[0])
    # For a clear refusal. The keeper and Landlock hold the list, whatever this finds.
    if not isinstance(plan.rules.subprocesses, bool) and (program.startswith("/") or "/" not in program):
        verdict = explain_exec(plan, program)
        if verdict.hint:
            message = f"{program!r} is refused: {verdict.reason}"
            raise CallRefused("cave_sandbox_program_denied", message, _as_advice(verdict.hint))
    return arguments


def _as_advice(hint: str) -> str:
    return f"To allow it: {hint}" if is_rule(hint) else hint[:1].upper() + hint[1:]
