"""A tour of cavetrio: a call, two denials, a timeout and a cancellation. `scripts/demo` runs it."""

import asyncio
import secrets
import socket
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from click import secho

import cavetrio

HERE = Path(__file__).parent


async def main() -> None:
    began = time.perf_counter()
    async with cavetrio.open_sandbox(HERE / "tools.py", policy=HERE / "policy.yaml") as box:
        show("Open a sandbox", since(began), f"isolation: {box.isolation}", f"tools: {', '.join(box.tools)}")
        await call_a_tool(box)
        await read_a_secret(box)
        await connect_to_the_host(box)
        await run_out_of_time(box)
        await cancel_a_call(box)
    secho(f"\nThe code is in {HERE}", dim=True)


async def call_a_tool(box: cavetrio.Sandbox) -> None:
    params, times = {"text": "the cat and the dog and the bird"}, []
    for _ in range(25):
        await asyncio.sleep(0.02)  # as an agent would pause; meanwhile the next worker is forked
        began = time.perf_counter()
        result = await box.call("word_count", params)
        times.append(since(began))
    how = f"the median of {len(times)} calls, each in a fresh, confined process"
    show("Call a tool", statistics.median(times), f"word_count returned {result.value}", how)


async def read_a_secret(box: cavetrio.Sandbox) -> None:
    with tempfile.NamedTemporaryFile(prefix="api-key-") as secret:
        await expect_failure("Read a file of the host's", box, "read_file", {"path": secret.name})


async def connect_to_the_host(box: cavetrio.Sandbox) -> None:
    with socket.create_server(("127.0.0.1", 0)) as server:
        await expect_failure("Connect to a local server", box, "connect", {"port": server.getsockname()[1]})


async def run_out_of_time(box: cavetrio.Sandbox) -> None:
    await expect_failure("Loop for ever", box, "spin", {}, timeout=0.25)


async def cancel_a_call(box: cavetrio.Sandbox) -> None:
    name = f"daemon-{secrets.token_hex(4)}"
    call = asyncio.create_task(box.call("start_daemons", {"name": name}))
    while (before := count_processes(name)) < 3 and not call.done():
        await asyncio.sleep(0.01)
    began = time.perf_counter()
    call.cancel()
    with suppress(asyncio.CancelledError):
        await call
    took = since(began)
    after = count_processes(name)
    show("Cancel a call", took, f"it had started {before} daemons: {after} still running")


async def expect_failure(
    title: str, box: cavetrio.Sandbox, tool: str, params: dict[str, object], timeout: float | None = None
) -> None:
    began = time.perf_counter()
    try:
        await box.call(tool, params, timeout=timeout)
    except cavetrio.SandboxError as error:
        lines = [f"{error.code}: {error.message}"]
        for denial in error.result.denials if error.result else ():
            lines = [f"refused {denial.kind} {denial.target}", f"to allow it: {denial.hint}"]
        show(title, since(began), *lines, colour="yellow")
    else:
        raise SystemExit(f"{tool} should have been stopped")


def count_processes(name: str) -> int:
    count = 0
    for command_line in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            count += command_line.read_bytes().startswith(name.encode())
    return count


def since(began: float) -> float:
    return (time.perf_counter() - began) * 1000


def show(title: str, milliseconds: float, outcome: str, *notes: str, colour: str = "green") -> None:
    secho(f"\n{title:<32}", bold=True, nl=False)
    secho(f"{milliseconds:7.1f} ms", fg="cyan")
    secho(f"  {outcome}", fg=colour)
    for note in notes:
        secho(f"  {note}", dim=True)


if __name__ == "__main__":
    asyncio.run(main())
