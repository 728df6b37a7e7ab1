"""The host's interpreter starts in the sandbox, however its path was spelt."""

import os
import subprocess
import sys

import attrs
import pytest

import cavetrio
from cavetrio.staging import find_interpreter

HOST = """
import cavetrio
with cavetrio.open_sandbox_sync() as box:
    print(box.run(["echo", "hi"]).stdout)
"""


def test_a_host_that_was_started_by_a_relative_path(tmp_path):
    python = os.path.relpath(sys.executable, tmp_path)
    assert python.startswith("../")
    done = subprocess.run([python, "-c", HOST], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("b'hi\\n'\n", "")


def test_an_interpreter_that_cannot_start_is_named(monkeypatch, tmp_path):
    detour = f"{tmp_path}/missing/../{os.path.relpath(sys.executable, tmp_path)}"
    interpreter = attrs.evolve(find_interpreter(), executable=detour)
    monkeypatch.setattr("cavetrio.supervisor.setup.find_interpreter", lambda: interpreter)
    with pytest.raises(cavetrio.SandboxError, match=r"the interpreter did not start: .*/missing/"):
        cavetrio.open_sandbox_sync()
