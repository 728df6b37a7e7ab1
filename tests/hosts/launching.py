"""Starts Python on an imitated host."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
MAIN = "from cavetrio.cli import main; main(prog_name='cavetrio')"


def python_on(host, code, *arguments, **options):
    """`host` is darwin, win32, or traits from become.py."""
    if host in ("darwin", "win32"):
        start = [HERE / "other_system.py", host]
    else:
        start = [HERE / "become.py", *host.split(), "--", sys.executable, "-c"]
    return subprocess.run(
        [sys.executable, *start, code, *map(str, arguments)],
        env=os.environ | {"CAVETRIO_ISOLATION": "auto"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=100,
        **options,
    )
