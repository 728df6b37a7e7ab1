"""`cavetrio learn`."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

import click
from ruamel.yaml import YAML

from ..errors import CallRefused, PolicyError, SandboxError
from ..learn import learning
from ..results import Result
from ..supervisor.arguments import Arguments, find_tool
from ..supervisor.core import Supervisor
from ..supervisor.endings.conclude import with_hint
from ..supervisor.request import Request
from ..supervisor.setup import Options
from .options import call_options, json_option, opening, root_option, secret_option
from .signals import run_until_signalled
from .terminal import note, print_json, printable, report, result_data
from .tools import read_params

_SHOWN_OUTPUT = 2000  # bytes, from the end of a failed run's stderr


class _SplitAtDashes(click.Command):
    """A command that splits its arguments at `--`.

    Click would drop the `--`, which here tells a command from an entry and a tool.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:end])
        ctx.params["command"] = args[end + 1 :]
        return rest


@click.command(cls=_SplitAtDashes, short_help="Work out a policy from one run of a tool or a command.")
@click.argument("call", nargs=-1, metavar="(ENTRY TOOL [PARAMS_JSON] | -- COMMAND...)")
@click.option("--ceiling", metavar="FILE_OR_PRESET", required=True, help="The most that the run may do.")
@root_option
@secret_option
@call_options
@click.option("--stdin", metavar="FILE", type=click.File("rb"), help="The command's input; - for our own.")
@click.option(
    "--verify/--no-verify",
    default=None,
    help="Run again under the learned policy. By default, only if the first run had no side effects.",
)
@json_option
def learn(
    call: tuple[str, ...],
    command: list[str],
    workspace: str | None,
    timeout: float | None,
    env: dict[str, str],
    stdin: BinaryIO | None,
    verify: bool | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Run a tool or a command confined by the ceiling, and print a small policy under which it passes.

    Exits 1 if the run fails, and 2 if it cannot start.
    """
    if len(call) not in ((0,) if command else (2, 3)) or (call and stdin):
        raise click.UsageError("Give ENTRY TOOL [PARAMS_JSON], or else [--stdin FILE] -- COMMAND.")
    arguments: Arguments = {"workspace": workspace, "timeout": timeout, "env": env}
    try:
        params = read_params(call[2]) if call[2:] else None
        given = stdin.read() if stdin else None

        def make_request(supervisor: Supervisor) -> Request:
            if command:
                return supervisor.admission.command(command, given, None, arguments)
            return supervisor.admission.tool_call(find_tool(supervisor.tools, call[1]), params, arguments)

        opened = Options(call[0] if call else None, **opening(options))
        lesson = run_until_signalled(lambda: learning.learn(opened, make_request, verify))
    except SandboxError as error:
        if error.result and not as_json:
            _show_failure(error.result)
        report(error, as_json=as_json)
        sys.exit(2 if isinstance(error, CallRefused | PolicyError) else 1)
    notes = list(_notes(lesson))
    if as_json:
        verified = lesson.second is not None
        print_json(
            {"policy": lesson.policy, "verified": verified, "notes": notes, **result_data(lesson.result)}
        )
        return
    click.echo("# Learned from one run. Paths start at the folder where it was learned.")
    click.echo(_as_yaml(lesson.policy or {"extends": "strict"}), nl=False)
    for text in notes:
        note(text)


def _show_failure(result: Result) -> None:
    if result.stderr:
        click.echo(printable(result.stderr[-_SHOWN_OUTPUT:].decode(errors="replace").rstrip()), err=True)
    if result.exit_code:  # otherwise the error's own hint lists them
        for denial in result.denials:
            note(with_hint(f"refused: {denial.kind} {denial.target!r}", denial.hint))


def _notes(lesson: learning.Lesson) -> Iterator[str]:
    first, second = lesson.result, lesson.second
    for denial in first.denials:
        yield f"it passed although the ceiling refused {denial.kind} {denial.target!r}"
    if second is None:
        reason = f", because {' and '.join(lesson.effects)}" if lesson.effects else ""
        yield f"not verified: it ran only once{reason}. --verify runs it again under this policy"
    else:
        yield "verified: it ran again under this policy, and passed"
        if (first.value, first.stdout) != (second.value, second.stdout):
            yield "its output was different that time. If that is not expected, it is missing something"
    for path in lesson.host_code:
        yield (
            f"it wrote in {path!r}, from which the host runs code. Have it write in a folder that "
            "holds only output, and learn again"
        )
    if lesson.unmeasured:
        yield f"one run does not show the need for these limits: {', '.join(lesson.unmeasured)}"


def _as_yaml(policy: dict[str, Any]) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.width = sys.maxsize
    yaml.dump(policy, text)
    return text.getvalue()
