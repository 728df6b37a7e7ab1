"""Time cavetrio beside its peers. Exits 1 if it fails or answers wrongly, but not for a missed target."""

from __future__ import annotations

import argparse
import compileall
import os
import shlex
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from . import chart, machine, tables
from .groups import GROUPS, USUAL
from .model import CHECKOUT, GUEST, Outcome
from .racing import race

_PAGE = CHECKOUT / "docs/performance.md"


def main() -> int:
    options = _read_options()
    compileall.compile_dir(GUEST, quiet=1)  # the peers' interpreters cannot write bytecode
    for name in [name for name in os.environ if name.startswith(("LANG", "LC_"))]:
        del os.environ[name]
    os.environ["LC_CTYPE"] = "C.UTF-8"  # as in the sandbox, so that every program loads the same files
    command = shlex.join(["scripts/bench", *sys.argv[1:]])
    heading = f"From `{command}`, on {machine.hardware()}"
    about = (
        f"{textwrap.fill(heading, 116)}\n\n{textwrap.fill(machine.versions(), 116, break_on_hyphens=False)}"
    )
    print(about, end="\n\n", flush=True)
    outcomes = {name: _run(name, options.quick) for name in options.groups}
    usual = [outcome for name in outcomes if name in USUAL for outcome in outcomes[name]]
    if "wide" in outcomes:
        print(wide := tables.wide(outcomes["wide"]), end="\n\n")
        if options.write:
            _rewrite("wide", textwrap.fill(heading, 116), wide)
    if usual:
        print(summary := f"{tables.targets(usual)}\n\n{tables.peers_ahead(usual)}")
        if options.write:
            _PAGE.with_suffix(".svg").write_text(chart.draw(usual))
            _rewrite(
                "summary", "![Time for one call, cavetrio beside its peers](performance.svg)", about, summary
            )
            _rewrite("details", *map(tables.details, usual))
    every = (outcome for group in outcomes.values() for outcome in group)
    return any(
        each.figures[one.name].failure for each in every for one in each.work.contenders if one.side == "ours"
    )


def _read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    about = f"{', '.join(GROUPS)}, or all. The default is all but wide"
    parser.add_argument("groups", nargs="*", metavar="GROUP", default=list(USUAL), help=about)
    parser.add_argument("--quick", action="store_true", help="take two rounds, for a rough look")
    parser.add_argument("--write", action="store_true", help="rewrite the tables and the chart in docs/")
    options = parser.parse_intermixed_args()
    options.groups = dict.fromkeys(GROUPS if "all" in options.groups else options.groups)
    for name in options.groups.keys() - GROUPS.keys():
        parser.error(f"there is no group {name!r}. The groups are {about}")
    if options.write and 0 < len(USUAL.keys() & options.groups) < len(USUAL):
        parser.error("the page holds the figures of one run, so --write takes no group, or wide, or all")
    return options


def _run(group: str, is_quick: bool) -> list[Outcome]:
    outcomes = []
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        for work in GROUPS[group](Path(folder)):
            began = time.monotonic()
            outcomes.append(race(work, is_quick=is_quick))
            print(f"{group}: {work.title} ({time.monotonic() - began:.0f} s)", file=sys.stderr)
            if group in USUAL:
                print(tables.details(outcomes[-1]), end="\n\n", flush=True)
    return outcomes


def _rewrite(block: str, *parts: str) -> None:
    start, end = f"<!-- generated: {block} -->", f"<!-- end: {block} -->"
    before, rest = _PAGE.read_text().split(start)
    _PAGE.write_text("\n\n".join([before + start, *parts, end + rest.split(end)[1]]))


if __name__ == "__main__":
    sys.exit(main())
