"""What a sandbox does between calls is invisible to the next, and within its limits."""

import time

import pytest

import cavetrio
from cavetrio.worker.rehearsal import _pandas
from tests.support import eventually, running, write_files

FRAMES = """
import pandas
from cavetrio import tool

uses, real = [], pandas.read_csv
pandas.read_csv = lambda *arguments: uses.append(1) or real(*arguments)

@tool
def count_uses():
    return len(uses)
"""
LATE_HOG = """
import threading, time
def hog():
    time.sleep(0.5)
    kept = b"x" * ({size} << 20)
    time.sleep(0.5 if {size} < 50 else 30)
thread = threading.Thread(target=hog); thread.start()
import subprocess; child = subprocess.Popen(["sh", "-c", "sleep 30; : {marker}"])
"""


@pytest.mark.host_only
def test_a_tool_sees_nothing_of_the_rehearsal_of_pandas(tmp_path):
    import pandas

    assert len(list(_pandas(pandas))) > 1  # it runs to its end with this version
    with cavetrio.open_sandbox_sync(write_files(tmp_path, {"tools.py": FRAMES}) / "tools.py") as box:
        for _ in range(3):
            time.sleep(0.1)
            result = box.call("count_uses")
            assert (result.value, result.stdout, result.stderr, result.denials) == (0, b"", b"", ())


def test_a_session_that_has_been_still_is_measured_when_it_stirs(marker):
    policy = {"subprocesses": True, "limits": {"memory": "100MiB"}}
    with cavetrio.open_sandbox_sync(policy=policy) as box, box.session() as python:
        python.exec(LATE_HOG.format(size=10, marker=marker))
        assert python.exec("thread.join(); child.kill()").stderr == b""
        python.exec(LATE_HOG.format(size=200, marker=marker))
        eventually(lambda: not running(marker))
        assert b"limits.memory" in python.exec("1").stderr
