"""The hosts in odd_hosts.py make their own checks."""

import os
import random
import select
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from cavetrio.linux.processes import open_pidfd
from tests.support import descendants, running
from tests.trust.harness import EFFORT

CASES = [
    ("ignores_sigchld", "trio"),
    ("has_closed_its_streams", "asyncio"),
    ("forks_at_any_step", "asyncio"),
    ("runs_out_of_descriptors", "trio"),
    ("opens_with_few_descriptors", "asyncio"),
    ("passes_a_low_limit_on_to_the_keeper", "trio"),
    ("rolls_back_without_descriptors", "trio"),
    ("fills_its_temporary_folder", "trio"),
]
if EFFORT > 1:
    CASES = [(name, loop) for name, _ in CASES for loop in ("trio", "asyncio")]
MARKS = {"trio": (), "asyncio": pytest.mark.host_only}


@pytest.fixture
def start(entry, marker, temporary):
    def start(name, loop, **variables):
        # The marker goes backwards, so that the host's own command line does not bear it.
        return subprocess.Popen(
            [sys.executable, "-Werror", "-m", "tests.trust.odd_hosts", name, loop, entry, marker[::-1]],
            cwd=Path(__file__).parents[2],
            env={name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
            | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start


@pytest.mark.parametrize(("name", "loop"), [pytest.param(*case, marks=MARKS[case[1]]) for case in CASES])
def test_a_host_that(name, loop, start):
    with start(name, loop) as host:
        try:
            output, errors = host.communicate(timeout=100 * EFFORT)
        finally:
            host.kill()
    assert (host.returncode, errors) == (0, ""), errors
    print(output)


def test_a_host_that_is_killed_at_a_random_step_leaves_nothing(start, marker, temporary):
    chance = random.Random(1)
    for turn in range(3 * EFFORT):
        step = chance.randrange(40 * (turn % 3), 40 * (turn % 3 + 1))
        with start("is_killed", ["trio", "asyncio"][turn % 2], STEP=str(step)) as host:
            try:
                assert host.stdout.readline() == "now\n", host.stderr.read()
                beneath = []
                for pid in descendants(host.pid):
                    with suppress(OSError):
                        beneath.append(open_pidfd(pid))
            finally:
                host.kill()
        for handle in beneath:
            assert select.select([handle], [], [], 20)[0]
            os.close(handle)
        assert (running(marker), os.listdir(temporary)) == ([], [])
