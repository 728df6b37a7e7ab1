"""What the tests of real sandboxes share."""

import os
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

from cavetrio.linux.processes import read_proc
from scripts.process_tree import descendants as descendants

LEVEL = os.environ.get("CAVETRIO_ISOLATION", "namespaces")
CLI = [sys.executable, "-m", "cavetrio"]

# One tool that runs whatever a test sends, so that a test can show its snippet in place.
SNIPPET_TOOL = """
from cavetrio import tool

@tool
def snippet(code: str, given: dict | None = None):
    names = dict(given or {})
    exec(code, names)
    return names.get("result")
"""


def write_files(folder, files):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
    return Path(folder)


def snippet(box, code, *, given=None, **arguments):
    """Run `code` as a tool, with the variables in `given`. Its variable `result` is the value."""
    return box.call("snippet", {"code": textwrap.dedent(code), "given": given}, **arguments)


def cli(*arguments, **options):
    options = {"capture_output": True, "text": True, "timeout": 60} | options
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.run([*CLI, *map(str, arguments)], **options)


def cli_here(*arguments, **options):
    """Without a new process, which costs more than most commands do."""
    from click.testing import CliRunner

    from cavetrio.cli import main

    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def running(marker):
    """The living processes with `marker` in their command line or name. Use a marker of the test's own."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            status = read_proc(f"/proc/{pid}/stat")
            is_alive = status.rpartition(b") ")[2][:1] not in b"ZX"
            if is_alive and marker.encode() in status + read_proc(f"/proc/{pid}/cmdline"):
                found.append(int(pid))
    return found


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value
