"""Runs one module of CPython's tests, but for those named in done.json, and logs each as it ends."""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import sys
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import test  # type: ignore[import-not-found]

PATIENCE = 45  # seconds for one test
HERE = os.path.dirname(os.path.abspath(__file__))
LOG = f"{HERE}/outcomes.jsonl"
test.__path__.append(HERE)  # for a module that the installation lacks


def log(name: str, outcome: str, detail: str = "") -> None:
    with open(LOG, "a") as file:  # opened anew, as tests close and count descriptors
        print(json.dumps([name, outcome, detail[-1500:]]), file=file)


class Logged(unittest.TestResult):
    def startTest(self, test: unittest.TestCase) -> None:
        super().startTest(test)
        self._before = len(self.errors), len(self.failures), len(self.skipped)
        log(test.id(), "died")  # unless a later line says otherwise
        faulthandler.dump_traceback_later(PATIENCE, exit=True, file=2)

    def stopTest(self, test: unittest.TestCase) -> None:
        super().stopTest(test)
        errors, failures, skipped = self._before
        if problems := self.errors[errors:] + self.failures[failures:]:
            log(test.id(), "failed", problems[0][1])
        elif skips := self.skipped[skipped:]:
            log(test.id(), "skipped", skips[0][1])
        else:
            log(test.id(), "passed")


def flatten(suite: Any) -> Iterator[unittest.TestCase]:
    for each in suite:
        yield from flatten(each) if isinstance(each, unittest.TestSuite) else [each]


def main() -> None:
    from test import support

    support.use_resources, support.verbose = [], 0  # no network, and nothing large or slow
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    done = set(json.loads(Path("done.json").read_text()))
    os.mkdir("work")
    os.chdir("work")
    tests = flatten(unittest.defaultTestLoader.loadTestsFromName(f"test.test_{sys.argv[1]}"))
    result = Logged()
    unittest.TestSuite(each for each in tests if each.id() not in done).run(result)
    for holder, detail in result.errors:
        if not isinstance(holder, unittest.TestCase):
            print(holder, detail, file=sys.stderr)  # the set-up of a class or a module


if __name__ == "__main__":
    main()
