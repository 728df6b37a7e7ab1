"""Makes many mixed calls at once, a tenth cancelled and a tenth failing, and checks every result.

It fails if memory, descriptors, threads or processes grow, in the host or in the sandbox's own processes.
CAVETRIO_ISOLATION chooses the level.
"""

from __future__ import annotations

import argparse
import gc
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from pathlib import Path

import anyio
from process_tree import descendants

import cavetrio
from cavetrio import Sandbox, Session

TOOLS = """
import os, time
import cavetrio

seen = []

@cavetrio.tool
def echo(token: str, repeats: int = 1):
    seen.append(token)
    print(token)
    return [seen, token * repeats, os.listdir()]

@cavetrio.tool
def copy(token: str):
    cavetrio.progress(token)
    with open("in") as source, open("out", "w") as target:
        target.write(source.read() + cavetrio.host.reverse(token))

@cavetrio.tool
def fail(token: str, how: str):
    print(token, flush=True)
    if how == "raise":
        raise ValueError(token)
    if how == "exit":
        os._exit(3)
    if how == "garble":
        os.write(3, b"not a frame at all")
    if how != "not":
        time.sleep(30)
"""
FAILURES = {"raise": "tool_failed", "exit": "failed", "garble": "invalid_output", "hang": "timeout"}
CALLERS = 4
ROUNDS = 10
# What a figure may gain after the first rounds. A pool may still add a cell, with its worker.
SLACK = {"MiB": 6, "descriptors": 40, "threads": 6, "processes": 6}


def reverse(text: str) -> str:
    return text[::-1]


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"got {found!r:.300}, wanted {wanted!r:.300}")


class Caller:
    """Each of its requests holds a token that no other does, and each result must hold that one alone."""

    def __init__(self, box: Sandbox, python: Session, seed: str, tally: Counter[str]) -> None:
        self._box = box
        self._python = python
        self._chance = random.Random(seed)
        self._tally = tally
        self._last_step: str | None = None
        self._last_line = ""

    async def make_calls(self, count: int) -> None:
        kinds: dict[Callable[[str], Awaitable[None]], int] = {
            self.call: 35,
            self.command: 10,
            self.step: 10,
            self.line: 6,
            self.process: 3,
            self.file: 3,
            self.kept_call: 3,
            self.files: 5,
            self.stream: 5,
            self.cancelled: 10,
            self.failing: 10,
        }
        for _ in range(count):
            (kind,) = self._chance.choices(list(kinds), list(kinds.values()))
            with anyio.fail_after(60):
                await kind(self._chance.randbytes(8).hex())
            self._tally[kind.__name__] += 1

    async def call(self, token: str) -> None:
        repeats = 20_000 if self._chance.random() < 0.02 else 1
        result = await self._box.call("echo", {"token": token, "repeats": repeats})
        expect((result.value, result.stdout), ([[token], token * repeats, []], f"{token}\n".encode()))

    async def command(self, token: str) -> None:
        result = await self._box.run(["cat"], stdin=token)
        expect((result.exit_code, result.stdout, result.stderr), (0, token.encode(), b""))

    async def step(self, token: str, then: str = "") -> None:
        result = await self._python.exec(f"before, last = globals().get('last'), {token!r}\n{then}\nbefore")
        expect(result.value, self._last_step)
        self._last_step = token

    async def line(self, token: str, then: str = "") -> None:
        result = await self._python.shell(f"{then} echo $last; last={token}; /bin/echo {token} >&2")
        expect((result.stdout, result.stderr), (f"{self._last_line}\n".encode(), f"{token}\n".encode()))
        self._last_line = token

    async def process(self, token: str) -> None:
        process = await self._python.spawn(["cat"], terminal=self._chance.random() < 0.5)
        await process.write(token)
        expect(await process.read(), token.encode())
        await process.kill()

    async def file(self, token: str) -> None:
        await self._python.files.write("file", token)
        expect(await self._python.files.read("file"), token.encode())

    async def kept_call(self, token: str) -> None:
        expect(
            (await self._python.call("fail", {"token": token, "how": "not"})).stdout, f"{token}\n".encode()
        )

    async def files(self, token: str) -> None:
        result = await self._box.call("copy", {"token": token}, files={"in": token.encode()})
        expect(result.files, {"out": (token + reverse(token)).encode()})

    async def stream(self, token: str) -> None:
        async with self._box.stream("copy", {"token": token}, files={"in": b""}) as events:
            progress, result = [event.data async for event in events]
        expect((progress.message, result.files), (token, {"out": reverse(token).encode()}))

    async def cancelled(self, token: str) -> None:
        choice = self._chance.randrange(4)
        with anyio.move_on_after(self._chance.random() * 0.01) as scope:
            if choice == 0:
                await self._box.call("fail", {"token": token, "how": "hang"})
            elif choice == 1:
                await self._box.run(["sh", "-c", "sleep 30 & sleep 30"])
            elif choice == 2:
                await self.line(token, "sleep 30 & sleep 30;")
            else:
                await self.step(token, "import time; time.sleep(30)")
        expect(scope.cancelled_caught, True)

    async def failing(self, token: str) -> None:
        how = self._chance.choice(list(FAILURES))
        try:
            await self._box.call("fail", {"token": token, "how": how}, timeout=0.01 if how == "hang" else 30)
        except cavetrio.SandboxError as error:
            expect(error.code, "cave_sandbox_" + FAILURES[how])
            printed = error.result.stdout if error.result else None
            if printed or how != "hang":  # it may have timed out before it printed
                expect(printed, f"{token}\n".encode()[: len(printed or "") if how == "hang" else None])
        else:
            raise AssertionError(f"a call that should {how} succeeded")


def measure(pids: list[int]) -> dict[str, float]:
    """Memory is what is anonymous, with shared pages divided among their processes."""
    total = dict.fromkeys(SLACK, 0.0)
    for pid in pids:
        total["processes"] += 1  # zombies too
        with suppress(OSError, IndexError):
            total["descriptors"] += len(os.listdir(f"/proc/{pid}/fd"))
            total["threads"] += len(os.listdir(f"/proc/{pid}/task"))
            memory = Path(f"/proc/{pid}/smaps_rollup").read_text().partition("Pss_Anon:")[2]
            total["MiB"] += int(memory.split()[0]) / 1024
    return total


async def settled_figures() -> dict[str, dict[str, float]]:
    """Once the last calls' workers have been replaced."""
    gc.collect()
    before, beneath = None, descendants()
    while beneath != before:
        await anyio.sleep(0.1)
        before, beneath = beneath, descendants()
    return {"host": measure([os.getpid()]), "sandbox": measure(beneath)}


def growth(early: dict[str, dict[str, float]], late: dict[str, dict[str, float]]) -> Iterator[str]:
    for side, figures in late.items():
        for name, value in figures.items():
            # Each process that a pool adds brings its own memory.
            added = max(figures["processes"] - early[side]["processes"], 0) if name == "MiB" else 0
            if value > early[side][name] + SLACK[name] + 3 * added:
                yield f"The {side}'s {name} grew from {early[side][name]:.0f} to {value:.0f}."


async def soak(entry: Path, calls: int, seed: int) -> list[str]:
    tally: Counter[str] = Counter()
    history, began = [], time.monotonic()
    opening = cavetrio.open_sandbox(entry, host_functions={"reverse": reverse}, max_concurrency=CALLERS - 1)
    async with opening as box:

        async def work(name: str, count: int) -> None:
            async with box.session() as python:
                await Caller(box, python, name, tally).make_calls(count)

        for turn in range(ROUNDS):
            async with anyio.create_task_group() as callers:
                for number in range(CALLERS):
                    callers.start_soon(work, f"{seed} {turn} {number}", -(-calls // (ROUNDS * CALLERS)))
            history.append(await settled_figures())
            sides = (
                f"{side}: "
                + ", ".join(f"{value:.{int(name == 'MiB')}f} {name}" for name, value in figures.items())
                for side, figures in history[-1].items()
            )
            print(f"{tally.total():>7,} calls.", "; ".join(sides), flush=True)
        print(f"Every result was right at the {box.isolation} level, in {time.monotonic() - began:.0f}s:")
    print(", ".join(f"{count:,} {kind}" for kind, count in tally.most_common()))
    left = descendants()
    return [*growth(history[ROUNDS // 3], history[-1]), *(f"Process {pid} was left." for pid in left)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--loop", choices=["trio", "asyncio"], default="trio")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (entry := Path(folder, "tools.py")).write_text(TOOLS)
        problems = anyio.run(soak, entry, options.calls, options.seed, backend=options.loop)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
