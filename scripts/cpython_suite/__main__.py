"""Runs CPython's own tests outside the sandbox and at each isolation level, and lists those that differ."""

from __future__ import annotations

import argparse
import importlib.util
import json
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cavetrio

MODULES = """
    os posix shutil tempfile pathlib glob fileio fcntl mmap select selectors poll epoll pty openpty
    stat posixpath resource pwd grp time uuid dbm mailbox filecmp zipimport py_compile sqlite3 zipfile tarfile
    threading thread httpservers ssl logging io socket signal subprocess asyncio
    multiprocessing_fork concurrent_futures venv
"""
PLACES = ("outside", "namespaces", "landlock")
GUEST = Path(__file__).with_name("guest.py")
LOG = "outcomes.jsonl"
# The tests run unconfined here, so they get a read-only machine with no network and no other process.
APART = (
    "bwrap --unshare-all --die-with-parent --cap-drop ALL --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp"
)

Outcomes = dict[str, tuple[str, str]]  # by test: what became of it, and why


def run_outside(command: list[str], files: dict[str, bytes]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        subprocess.run(
            [*APART.split(), "--bind", folder, "/tmp/run", "--chdir", "/tmp/run", *command],
            env={"PATH": "/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8"},
            input=b"",
            capture_output=True,
            check=False,
        )
        return Path(folder, LOG).read_bytes()


def run_inside(level: str, command: list[str], files: dict[str, bytes]) -> bytes:
    limits = {"timeout": "30m", "cpu": "30m", "processes": 200}
    with cavetrio.open_sandbox_sync(policy={"isolation": level, "limits": limits}) as box:
        try:
            result = box.run(command, files=files, collect=[LOG])
        except cavetrio.LimitExceeded as error:
            print(f"{level} {command[-1]}: {error}", file=sys.stderr)
            return error.result.files.get(LOG, b"") if error.result else b""
        return result.files.get(LOG, b"")


def run_module(place: str, module: str, spares: Path) -> Outcomes:
    """After a test that hangs or kills the interpreter, a new one goes on with the rest."""
    outcomes: Outcomes = {}
    command = [sys.executable, GUEST.name, module]
    sources = (
        [GUEST]
        if importlib.util.find_spec(f"test.test_{module}")
        else [GUEST, *spares.glob(f"test_{module}.py")]
    )
    files = {source.name: source.read_bytes() for source in sources} | {LOG: b""}
    while True:
        files["done.json"] = json.dumps([*outcomes]).encode()
        log = run_outside(command, files) if place == "outside" else run_inside(place, command, files)
        lines = [json.loads(line) for line in log.splitlines()]
        outcomes |= {name: (outcome, detail) for name, outcome, detail in lines}
        if not lines or lines[-1][1] != "died":
            return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/compare-cpython", description=__doc__)
    parser.add_argument("modules", nargs="*", default=MODULES.split(), help="such as os, for test.test_os")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a folder for the outcomes; those in it are not run again")
    parser.add_argument("--spares", type=Path, default=Path(), help="has the modules that this Python lacks")
    options = parser.parse_args()

    def outcomes_of(place: str, module: str) -> Outcomes:
        kept = options.keep and options.keep / f"{module}.{place}.json"
        if kept and kept.exists():
            return dict(json.loads(kept.read_text()))
        outcomes = run_module(place, module, options.spares)
        if kept:
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_text(json.dumps(outcomes))
        return outcomes

    counts: dict[str, Counter[str]] = {place: Counter() for place in PLACES}
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = {
            module: {place: pool.submit(outcomes_of, place, module) for place in PLACES}
            for module in options.modules
        }
        for module, by_place in runs.items():
            passing = [name for name, each in by_place["outside"].result().items() if each[0] == "passed"]
            if not passing:
                print(f"no test of test.test_{module} passes outside: is it installed? See --spares.")
            for place, run in by_place.items():
                outcomes = run.result()
                counts[place].update(outcome for outcome, _ in outcomes.values())
                for name in passing:
                    outcome, detail = outcomes.get(name, ("not run", ""))
                    if outcome != "passed":
                        counts[place]["differ"] += 1
                        why = detail.strip().rpartition("\n")[2][:160]
                        print(f"{place} {name} {outcome}: {why!a}", flush=True)
    for place, count in counts.items():
        print(f"{place}: " + ", ".join(f"{number} {outcome}" for outcome, number in count.most_common()))


if __name__ == "__main__":
    main()
