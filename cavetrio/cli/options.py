"""The options that several commands share."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from ..errors import CallRefused

F = TypeVar("F", bound=Callable[..., Any])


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


def _seconds(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a bare number of seconds, such as 5 or 0.5") from None


json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the whole result, or the error, as JSON."
)
root_option = click.option(
    "--root", metavar="DIR", help="Where imports may resolve. The default is the entry's folder."
)
secret_option = click.option(
    "--secret", "secrets", metavar="NAME", multiple=True, help="Supply a credential from $NAME."
)
# Their names are those of `open_sandbox`'s arguments.
policy_options = _together(
    click.option("--policy", metavar="FILE_OR_PRESET", help="The default is the preset strict."),
    click.option("--ceiling", metavar="FILE_OR_PRESET", help="Refuse a policy that is wider than this."),
    root_option,
    secret_option,
)
sandbox_options = _together(
    policy_options,
    click.option("--lock", metavar="FILE", help="Refuse any drift from this `cavetrio build` lock."),
)
call_options = _together(
    click.option("--workspace", metavar="DIR", help="Work in this folder, beneath the policy's workspaces."),
    click.option("--timeout", metavar="SECONDS", type=_seconds, help="Lower the policy's timeout."),
    click.option(
        "--env", metavar="NAME=VALUE", multiple=True, callback=_read_variables, help="Set a variable."
    ),
)


def opening(options: dict[str, Any]) -> dict[str, Any]:
    """`open_sandbox`'s arguments, from the options' values."""
    for name in options["secrets"]:
        if name not in os.environ:
            shown = name.partition("=")[0]  # what follows may be the secret itself
            hint = f"Export {shown}, and pass its name alone."
            raise CallRefused(
                "cave_sandbox_credential_missing", f"--secret names ${shown}, which is not set", hint
            )
    return options | {"secrets": {name: os.environ[name] for name in options["secrets"]}}
