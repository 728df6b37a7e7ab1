"""`cavetrio run`."""

from __future__ import annotations

import os
import signal
import sys
from contextlib import ExitStack
from typing import Any

import attrs
import click

from ..api.client import Order, open_client
from ..audit.records import Subject
from ..errors import SandboxError
from ..linux.processes import fill_closed_streams
from ..results import Result
from ..supervisor.arguments import Arguments
from ..supervisor.request import Command
from ..supervisor.setup import Options
from .options import call_options, json_option, opening, sandbox_options
from .signals import run_until_signalled
from .streams import has_terminal, pass_on, piped_stdin
from .terminal import note, note_what_is_missing, print_json, report, result_data

# As timeout(1), env(1) and the shells have them.
_OWN_FAILURE = 125
_STATUSES = {
    "cave_sandbox_timeout": 124,
    "cave_sandbox_program_denied": 126,
    "cave_sandbox_program_not_startable": 126,
    "cave_sandbox_program_not_found": 127,
}


class _RunCommand(click.Command):
    """The `run` command, with its own exit status for a usage mistake.

    Click's status, 2, could be the confined command's own.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            error.show()
            ctx.exit(_OWN_FAILURE)


@click.command(
    cls=_RunCommand,
    short_help="Run a program in the sandbox.",
    context_settings={"allow_interspersed_args": False},
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@sandbox_options
@call_options
@click.option("--cwd", metavar="DIR", help="Start here, relative to the workspace.")
@json_option
def run(
    command: tuple[str, ...],
    workspace: str | None,
    timeout: float | None,
    env: dict[str, str],
    cwd: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Run COMMAND confined, pass its output through, and exit with its status.

    It starts in a new, empty folder. To work in this one: --policy coding --workspace .

    cavetrio's own failures exit 124 for a timeout, 126 or 127 for a program that is refused or missing,
    and otherwise 125.
    """

    async def work() -> Result:
        if as_json or not has_terminal():
            arguments = Arguments(workspace=workspace, timeout=timeout, env=env)
            return await _run_with_pipes(command, Options(**opening(options)), arguments, cwd, not as_json)
        from .interactive import run_on_terminal

        return await run_on_terminal(
            command, opening(options), workspace=workspace, timeout=timeout, env=env, cwd=cwd
        )

    def explain_failure() -> None:
        if not (as_json or workspace or cwd) and (name := _file_left_behind(command)):
            hint = "To work in this folder, pass --policy coding --workspace ."
            note(f"the command started in an empty workspace, without {name!r}. {hint}")

    fill_closed_streams()
    try:
        result = run_until_signalled(work)
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)  # whoever read our output has had enough
    except SandboxError as error:
        if error.code == "cave_sandbox_program_not_found" and len(command[0].split()) > 1:
            error.hint = "No shell splits the command. Pass its words apart, or use: sh -c 'COMMAND'"
        report(error, as_json=as_json)
        if error.code == "cave_sandbox_program_not_found":
            explain_failure()
        sys.exit(_STATUSES.get(error.code, _OWN_FAILURE))
    if as_json:
        print_json(result_data(result))
    else:
        note_what_is_missing(result)
    if result.exit_code:
        explain_failure()
    sys.exit(128 + result.signal if result.signal else result.exit_code)


async def _run_with_pipes(
    command: tuple[str, ...], options: Options, arguments: Arguments, cwd: str | None, passes_output: bool
) -> Result:
    """Like `stream_run`, whose stdin cannot be endless."""
    # Two pipes would lose the order of what goes to one place.
    merges_output = passes_output and os.path.sameopenfile(1, 2)
    async with open_client(options) as client:
        with ExitStack() as stack:

            def make_request() -> Command:
                admitted = client.supervisor.admission.command(command, None, cwd, arguments)
                stdin = stack.enter_context(piped_stdin())
                return attrs.evolve(admitted, descriptors=stdin, merges_output=merges_output)

            async with client.follow(Order(Subject("command", command[0]), make_request)) as events:
                async for event in events:
                    if event.kind in ("stdout", "stderr") and passes_output:
                        await pass_on(event.kind, event.data)
                return await events.cancel()


def _file_left_behind(command: tuple[str, ...]) -> str | None:
    """A word that names a file in our folder. A program's bare name is looked up on PATH instead."""
    words = command if "/" in command[0] else command[1:]
    return next((word for word in words if not os.path.isabs(word) and os.path.isfile(word)), None)
