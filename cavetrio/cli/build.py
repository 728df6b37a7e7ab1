"""`cavetrio build`."""

from __future__ import annotations

import os
from typing import Any

import click

from ..api.blocking import BlockingSandbox
from ..api.dispatcher import Dispatcher
from ..doctor import verify_conformance
from ..errors import PolicyError
from ..lock.file import write_lock
from ..policy import load_policy
from ..supervisor.host_functions import HostFunctions, call_here
from ..supervisor.setup import Options, policy_root
from .options import opening, policy_options
from .terminal import printable


@click.command(short_help="Check this host, then lock the sources, policy and tools.")
@click.argument("entry")
@click.option(
    "--output", metavar="FILE", default="cavetrio.lock", show_default=True, help="The lock to write."
)
@policy_options
def build(entry: str, output: str, **given: Any) -> None:
    """Check that this host contains workers, then lock ENTRY's sources, policy and tools.

    If anything fails, it exits 2 and writes nothing.
    """
    options = Options(entry, **opening(given))
    isolation = load_policy(options.policy, root=policy_root(options)).base.isolation
    verify_conformance(isolation=isolation).raise_for_failure()
    dispatcher = Dispatcher(options, HostFunctions({}, call_here))
    with BlockingSandbox(dispatcher) as box:
        setup = dispatcher.supervisor.setup
    if os.path.realpath(output) in map(os.path.realpath, (*setup.policy.files, *setup.staged.code)):
        message = f"the lock {output!r} would replace the policy or a source"
        raise PolicyError("cave_sandbox_lock_invalid", message, "Choose another --output.")
    write_lock(output, setup.written, setup.staged, box.tools)
    click.echo(printable(f"Wrote {output}, with the tools: {', '.join(box.tools) or 'none'}"))
