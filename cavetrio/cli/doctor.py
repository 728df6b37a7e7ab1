"""`cavetrio doctor`."""

from __future__ import annotations

import sys
import textwrap

import attrs
import click

from ..doctor import Features, Report, verify_conformance
from ..doctor.fixes import why_no_namespaces
from .options import json_option
from .terminal import print_json, printable

_PROMISES = {
    "P1": "always confined",
    "P2": "reading",
    "P3": "writing",
    "P4": "network and host",
    "P5": "separate calls",
    "P6": "nothing left",
    "P7": "limits",
    "P8": "every rule holds",
    "P9": "honest endings",
}


@click.command()
@click.option(
    "--isolation",
    type=click.Choice(["auto", "namespaces", "landlock"]),
    default="auto",
    help="The level to probe. The default is the one that a sandbox would get.",
)
@json_option
def doctor(isolation: str, as_json: bool) -> None:
    """Have real workers try to break each promise on this host. Exits 2 if any probe fails."""
    report = verify_conformance(isolation)
    if as_json:
        print_json({"passed": report.passed, **attrs.asdict(report)})
    else:
        _show_features(report.features)
        _show_probes(report)
    sys.exit(0 if report.passed else 2)


def _show_features(features: Features) -> None:
    rows = {"system": f"{features.system} {features.kernel} on {features.machine}"}
    if features.system == "linux":
        rows["Landlock"] = f"ABI {features.landlock_abi}" if features.landlock_abi else "missing"
        rows["libseccomp"] = features.libseccomp or "missing"
        rows["user namespaces"] = "yes" if features.user_namespaces else f"no. {why_no_namespaces(features)}"
        rows["container"] = "yes" if features.container else "no"
    for name, value in rows.items():
        click.echo(printable(f"{name:<21}{value}"))


def _show_probes(report: Report) -> None:
    click.secho(f"\n{'promise':<21}{'a worker tried to':<42}result", bold=True)
    for probe in report.probes:
        verdict = click.style("contained", fg="green") if probe.passed else click.style("FAILED", fg="red")
        click.echo(f"{probe.promise} {_PROMISES[probe.promise]:<18}{probe.name:<42}{verdict}")
        if probe.detail:
            click.echo(textwrap.indent(printable(probe.detail), " " * 23))
    failures = sum(not probe.passed for probe in report.probes)
    if report.isolation is None:
        click.echo("\nThis host cannot confine a worker, so no sandbox will open.")
    elif failures:
        click.echo(f"\n{failures} of {len(report.probes)} probes failed at the {report.isolation} level.")
    else:
        click.echo(f"\nAll {len(report.probes)} probes passed at the {report.isolation} level.")
    for fix in report.fixes:
        click.echo(printable(f"fix: {fix}"))
