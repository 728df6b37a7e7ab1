"""What the tests of sessions share."""

import asyncio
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


class Canceller:
    """An audit function that cancels a caller after its step has finished, and before it has the result."""

    _task = None

    def __call__(self, record):
        if task := self._task:
            self._task = None
            assert record["ending"] == "ok"
            task.get_loop().call_soon_threadsafe(task.cancel)

    def cancel_once_finished(self, step):
        self._task = asyncio.create_task(step)
        return self._task
