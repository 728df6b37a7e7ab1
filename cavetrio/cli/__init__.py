"""The command line. Runs in the host."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

import click

from ..errors import SandboxError

# Each command's module, loaded only when it is used.
_COMMANDS = {
    "call": "tools",
    "tools": "tools",
    "run": "run",
    "learn": "learn",
    "policy": "policy",
    "doctor": "doctor",
    "build": "build",
    "mcp": "mcp",
}
_PORTABLE = ("policy", "doctor")


def _needing_linux(name: str) -> click.Command:
    from ..other_systems import refuse
    from .terminal import report

    @click.command(name, help="Needs Linux.", context_settings={"ignore_unknown_options": True})
    @click.option("--json", "as_json", is_flag=True, hidden=True)
    @click.argument("arguments", nargs=-1)
    def command(as_json: bool, arguments: tuple[str, ...]) -> None:
        try:
            refuse()
        except SandboxError as error:
            report(error, as_json=as_json)
        sys.exit(125 if name == "run" else 2)  # any lower status could be the command's own

    return command


class _Commands(click.Group):
    """The group of subcommands, each imported only when it is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        if sys.platform != "linux" and cmd_name not in _PORTABLE:
            return _needing_linux(cmd_name)
        command: click.Command = getattr(import_module(f".{_COMMANDS[cmd_name]}", __name__), cmd_name)
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in _COMMANDS and not ctx.resilient_parsing:
            from difflib import get_close_matches

            from .policy import policy

            spellings = {name: f"policy {name}" for name in policy.commands}
            spellings |= {name: name for name in _COMMANDS}
            for nearest in get_close_matches(args[0], spellings, n=1):
                ctx.fail(f"No such command {args[0]!r}. Did you mean '{spellings[nearest]}'?")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SandboxError as error:
            from .terminal import report

            report(error, as_json=False)
            ctx.exit(2)


@click.group(cls=_Commands, name="cavetrio", context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="cavetrio", prog_name="cavetrio")
def main() -> None:
    """Run tools and commands in fresh Linux workers, confined by a policy."""
