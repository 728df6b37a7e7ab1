"""Virtual environments for hosts that run in a process of their own. They need no network."""

import json
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def make_environment(folder, *options, python=sys.executable, with_checkout=True):
    """Returns its interpreter and its site-packages. It borrows this environment's libraries."""
    subprocess.run([python, "-m", "venv", "--without-pip", *options, folder], check=True)
    (site_packages,) = Path(folder).glob("lib/*/site-packages")
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    if with_checkout:
        (site_packages / "checkout.pth").write_text(str(CHECKOUT))
    return Path(folder, "bin/python"), site_packages


def call_with(python, entry, tool, params, *options, cwd="/"):
    """The value of a call whose host is that interpreter."""
    command = [python, "-m", "cavetrio", "call", entry, tool, json.dumps(params), *options]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=60)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def snippet_with(python, entry, code, *options, given=None, cwd="/"):
    params = {"code": textwrap.dedent(code), "given": given}
    return call_with(python, entry, "snippet", params, *options, cwd=cwd)
