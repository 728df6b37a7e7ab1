"""`cavetrio mcp`."""

from __future__ import annotations

import sys
from typing import Any

import click

from ..supervisor.sandbox import open_sandbox
from .options import call_options, opening, run_until_signalled, sandbox_options
from .terminal import note


@click.command()
@click.argument("entry", required=False)
@click.option("--python/--no-python", default=None, help="Offer run_python. The default with no ENTRY.")
@click.option("--commands/--no-commands", default=None, help="Offer run_command. The default with no ENTRY.")
@sandbox_options
@call_options
def mcp(
    entry: str | None,
    python: bool | None,
    commands: bool | None,
    workspace: str | None,
    timeout: float | None,
    env: dict[str, str],
    **options: Any,
) -> None:
    """Serve ENTRY's tools, or Python and a shell, to an MCP client on stdin and stdout."""
    python, commands = (entry is None if flag is None else flag for flag in (python, commands))
    try:
        from ..integrations.mcp import serve
    except ImportError as error:
        note(str(error))
        sys.exit(2)

    async def work() -> None:
        async with open_sandbox(entry, **opening(options)) as box:
            if not (box.tools or python or commands):
                raise click.UsageError(
                    "nothing to serve: mark functions with @cavetrio.tool, or add --python"
                )
            await serve(box, python=python, commands=commands, workspace=workspace, env=env, timeout=timeout)

    run_until_signalled(work)
