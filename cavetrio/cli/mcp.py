"""`cavetrio mcp`."""

from __future__ import annotations

import sys
import threading
from contextlib import suppress
from importlib import import_module
from typing import Any

import click
import trio

from ..api.sandbox import open_sandbox
from ..integrations import MissingExtra
from ..integrations.mcp.service import open_service
from ..supervisor.arguments import Arguments
from .options import call_options, opening, sandbox_options
from .signals import run_until_signalled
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
    python = entry is None if python is None else python
    commands = entry is None if commands is None else commands
    # The SDK takes far longer to load than the sandbox's processes take to start.
    loading = threading.Thread(target=_load_sdk)
    loading.start()

    async def work() -> None:
        arguments = Arguments(workspace=workspace, env=env, timeout=timeout)
        async with (
            open_sandbox(entry, **opening(options)) as box,
            open_service(box, arguments, python=python, commands=commands) as service,
        ):
            if not service.tools:
                raise click.UsageError(
                    "nothing to serve: mark functions with @cavetrio.tool, or add --python"
                )
            await trio.to_thread.run_sync(loading.join)
            from ..integrations.mcp.server import serve

            await serve(service)

    try:
        run_until_signalled(work)
    except MissingExtra as error:
        note(str(error))
        sys.exit(2)


def _load_sdk() -> None:
    with suppress(MissingExtra):  # the second import reports it
        import_module("..integrations.mcp.server", __package__)
