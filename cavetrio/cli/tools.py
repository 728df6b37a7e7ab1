"""`cavetrio call` and `cavetrio tools`."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from itertools import takewhile
from typing import Any, NoReturn

import attrs
import click

from ..api.sandbox import open_sandbox
from ..errors import CallRefused, SandboxError, ToolFailed
from ..results import Result, Tool
from ..wire import codec
from .options import call_options, json_option, opening, sandbox_options
from .signals import run_until_signalled
from .terminal import note, note_what_is_missing, print_json, printable, report, result_data


def read_params(text: str) -> Any:
    data = sys.stdin.buffer.read() if text == "-" else text.encode(errors="surrogateescape")
    try:
        params = codec.decode(data.removeprefix(b"\xef\xbb\xbf"))
        if isinstance(params, dict):
            return params
        problem = "not an object"
    except codec.Malformed as error:
        problem = str(error)
    hint = """Pass one JSON object in single quotes, such as '{"text": "a b"}'."""
    raise CallRefused("cave_sandbox_request_invalid", f"the parameters are {problem}", hint)


@click.command()
@click.argument("entry")
@click.argument("tool")
@click.argument("params", metavar="[PARAMS_JSON]", default="{}")
@sandbox_options
@call_options
@json_option
def call(
    entry: str,
    tool: str,
    params: str,
    workspace: str | None,
    timeout: float | None,
    env: dict[str, str],
    as_json: bool,
    **options: Any,
) -> None:
    """Call TOOL from ENTRY and print its value as JSON. A PARAMS_JSON of - is read from stdin.

    What the tool prints goes to stderr. Exits 1 if the tool fails, and 2 for any other error.
    """

    async def work() -> Result:
        async with open_sandbox(entry, **opening(options)) as box:
            return await box.call(tool, values, workspace=workspace, timeout=timeout, env=env)

    try:
        values = read_params(params)  # before signals are held back, so that Ctrl-C ends a wait for stdin
        result = run_until_signalled(work)
    except SandboxError as error:
        _fail(error, as_json=as_json)
    if not as_json:
        _show_output(result)
        note_what_is_missing(result)
    print_json(result_data(result) if as_json else result.value)


def _fail(error: SandboxError, *, as_json: bool) -> NoReturn:
    if error.result and not as_json:
        _show_output(error.result)
    report(error, as_json=as_json)
    sys.exit(1 if isinstance(error, ToolFailed) else 2)


def _show_output(result: Result) -> None:
    for name, output in (("stdout", result.stdout), ("stderr", result.stderr)):
        if output:
            click.echo(printable(output.decode(errors="backslashreplace").removesuffix("\n")), err=True)
        if name in result.truncated:
            note(f"the tool's {name} was cut at limits.output")


@click.command()
@click.argument("entry")
@sandbox_options
@json_option
def tools(entry: str, as_json: bool, **options: Any) -> None:
    """List the tools of ENTRY. With --json, their whole descriptions and their schemas too."""

    async def work() -> Mapping[str, Tool]:
        async with open_sandbox(entry, **opening(options)) as box:
            return box.tools

    try:
        found = run_until_signalled(work)
    except SandboxError as error:
        _fail(error, as_json=as_json)
    if as_json:
        return print_json([attrs.asdict(each) for each in found.values()])
    if not found:
        note(f"{entry} has no tools. Mark its functions with @cavetrio.tool")
    for each in found.values():
        required = each.input_schema.get("required", ())
        names = (
            name if name in required else f"[{name}]" for name in each.input_schema.get("properties", ())
        )
        effect = "" if each.effect == "read" else f"  ({each.effect})"
        summary = " ".join(takewhile(str.strip, each.description.splitlines()))  # the first paragraph
        click.echo(printable(f"{each.name}({', '.join(names)}){effect}\n    {summary}".rstrip()))
    return None
