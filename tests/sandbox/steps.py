"""What the tests of sessions share."""

import textwrap

import pytest

from cavetrio import SandboxError

HANG = "print('begun', flush=True); import time; time.sleep(60)"


def step(python, code, **arguments):
    return python.exec(textwrap.dedent(code), **arguments)


def failure(python, code, **arguments):
    with pytest.raises(SandboxError) as caught:
        step(python, code, **arguments)
    return caught.value


def cancel(python, code=""):
    """Run `code`, and then have the step cancelled."""
    with python.stream(f"{textwrap.dedent(code)}\n{HANG}") as events:
        next(event for event in events if event.kind == "stdout" and b"begun" in event.data)
