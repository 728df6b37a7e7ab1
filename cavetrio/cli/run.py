"""`cavetrio run`."""

from __future__ import annotations

import os
import signal
import sys
from typing import Any

import click
import trio

from ..errors import SandboxError
from ..supervisor.requests import Arguments
from ..supervisor.result import Event, Result
from ..supervisor.sandbox import open_sandbox
from .options import call_options, json_option, opening, run_until_signalled, sandbox_options
from .streams import Streams, fill_closed_streams, write_all
from .terminal import note_what_is_missing, print_json, report, result_data

# As timeout(1), env(1) and the shells have them.
_OWN_FAILURE = 125
_STATUSES = {
    "cave_sandbox_timeout": 124,
    "cave_sandbox_program_denied": 126,
    "cave_sandbox_program_not_startable": 126,
    "cave_sandbox_program_not_found": 127,
}


@click.command(context_settings={"allow_interspersed_args": False})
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

    cavetrio's own failures print a line that starts with "cavetrio: cave_", and exit 124 for a timeout,
    126 or 127 for a program that is refused or missing, and otherwise 125.
    """

    async def work() -> Result:
        arguments = Arguments(workspace=workspace, timeout=timeout, env=env)
        async with open_sandbox(**opening(options)) as box:
            with Streams(passes_output=not as_json) as streams:
                # Not `stream_run`, whose stdin cannot be endless, or a terminal.
                async with box._follow(
                    lambda: streams.attach(box._supervisor.command_job(command, None, cwd, arguments))
                ) as events:
                    async for event in events:
                        if event.kind in ("stdout", "stderr") and not as_json:
                            await _pass_on(event)
                    return await events.cancel()

    fill_closed_streams()
    try:
        result = run_until_signalled(work)
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)  # whoever read our output has had enough
    except SandboxError as error:
        report(error, as_json=as_json)
        sys.exit(_STATUSES.get(error.code, _OWN_FAILURE))
    if as_json:
        print_json(result_data(result))
    else:
        note_what_is_missing(result)
    sys.exit(128 + result.signal if result.signal else result.exit_code)


async def _pass_on(event: Event) -> None:
    descriptor = 1 if event.kind == "stdout" else 2
    try:
        await trio.to_thread.run_sync(write_all, descriptor, event.data, abandon_on_cancel=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        message = f"the command's {event.kind} cannot be written: {error.strerror}"
        raise SandboxError(
            "cave_sandbox_output_unwritable", message, "Make room, or send it elsewhere."
        ) from None
