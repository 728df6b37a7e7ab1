"""The options that several commands share, and how a command runs its async half."""

from __future__ import annotations

import os
import signal
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import click

from ..errors import CallRefused

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


def _together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _read_variables(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise click.BadParameter(f"{pair!r} is not NAME=VALUE")
    return dict(pair.split("=", 1) for pair in pairs)


json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the whole result, or the error, as JSON."
)
# Their names are those of `open_sandbox`'s arguments.
sandbox_options = _together(
    click.option("--policy", metavar="FILE_OR_PRESET", help="The default is the preset strict."),
    click.option("--lock", metavar="FILE", help="Refuse any drift from this `cavetrio build` lock."),
    click.option("--ceiling", metavar="FILE_OR_PRESET", help="Refuse a policy that is wider than this."),
    click.option(
        "--root", metavar="DIR", help="Where imports may resolve. The default is the entry's folder."
    ),
    click.option(
        "--secret", "secrets", metavar="NAME", multiple=True, help="Supply a credential from $NAME."
    ),
)
call_options = _together(
    click.option("--workspace", metavar="DIR", help="Work in this folder, beneath the policy's workspaces."),
    click.option("--timeout", metavar="SECONDS", type=float, help="Lower the policy's timeout."),
    click.option(
        "--env", metavar="NAME=VALUE", multiple=True, callback=_read_variables, help="Set a variable."
    ),
)


def opening(options: dict[str, Any]) -> dict[str, Any]:
    """`open_sandbox`'s arguments, from the values of `sandbox_options`."""
    for name in options["secrets"]:
        if name not in os.environ:
            shown = name.partition("=")[0]  # what follows may be the secret itself
            hint = f"Export {shown}, and pass its name alone."
            raise CallRefused(
                "cave_sandbox_credential_missing", f"--secret names ${shown}, which is not set", hint
            )
    return options | {"secrets": {name: os.environ[name] for name in options["secrets"]}}


def run_until_signalled(work: Callable[[], Awaitable[T]]) -> T:
    """Ctrl-C, SIGTERM and SIGHUP cancel the work, and the exit waits until its processes have gone."""
    import trio

    endings: list[T | BaseException] = []

    async def watch(scope: trio.CancelScope, signals: Any) -> None:
        endings.append(SystemExit(128 + await anext(signals)))
        scope.cancel()

    async def supervise() -> None:
        watched = [
            each
            for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
            if signal.getsignal(each) != signal.SIG_IGN or each == signal.SIGINT
        ]
        with trio.open_signal_receiver(*watched) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch, nursery.cancel_scope, signals)
                try:
                    endings.append(await work())
                except Exception as error:
                    endings.append(error)
                nursery.cancel_scope.cancel()

    trio.run(supervise)
    if isinstance(endings[0], BaseException):
        raise endings[0]
    return endings[0]
