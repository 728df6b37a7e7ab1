"""Each use is cancelled before the supervisor's first task step, then its second, and so on to the last."""

import itertools

import anyio
import pytest

import cavetrio
from tests.trust.harness import EFFORT, holdings

HOSTS = ["trio", "asyncio", "asyncio, repeatedly"]
hosts = pytest.mark.parametrize(
    "host", [HOSTS[0], *(pytest.param(each, marks=pytest.mark.host_only) for each in HOSTS[1:])]
)


def run(host, main):
    anyio.run(main, backend=host.partition(",")[0])


async def sweep(tripwire, host, use, *, stride=1):
    """After each try, yields whether it was cancelled."""
    count = 0
    for step in itertools.count(HOSTS.index(host) % stride, stride):
        was_cancelled = await tripwire.cancel_at(step, use, repeatedly="repeatedly" in host)
        if not tripwire.has_fired:
            yield was_cancelled
            break
        count += was_cancelled
        yield was_cancelled
    assert count
    print(f"{use.__name__}: cancelled at {count} points")


@hosts
def test_calls_commands_streams_downloads_and_sessions(host, uses, tripwire):
    async def main():
        async with uses.opened():
            for use in (uses.quick_call, uses.call, uses.command, uses.stream, uses.download, uses.session):
                await use()  # so that the sweep is not one of starting a template
                async for _ in sweep(tripwire, host, use, stride=1 if EFFORT > 1 or host == "trio" else 2):
                    uses.check_nothing_runs()
                    await uses.quick_call()
                await use()

    run(host, main)


@hosts
def test_a_sessions_steps_and_commands(host, uses, tripwire):
    async def main():
        async with uses.opened() as box, box.session() as uses.python:
            await uses.python.exec("count = 0")
            finished = 0
            async for was_cancelled in sweep(tripwire, host, uses.step):
                finished += not was_cancelled
                assert (await uses.python.exec("count")).value == finished
            await uses.session_command()
            async for _ in sweep(tripwire, host, uses.session_command, stride=1 if EFFORT > 1 else 3):
                uses.check_nothing_runs()
                assert (await uses.python.exec("count")).value == finished

    run(host, main)


@hosts
@pytest.mark.parametrize("name", ["line", "process", "files", "kept_call", "exposure"])
def test_each_part_of_a_session_keeps_the_others(host, name, uses, tripwire):
    async def main():
        async with uses.opened() as box, box.session() as uses.python:
            await uses.python.shell(f"kept=yes; (exec -a {uses.marker[::-1]} sleep 100) &")
            await uses.python.exec("kept = 'yes'")
            await (use := getattr(uses, name))()
            async for _ in sweep(tripwire, host, use, stride=1 if EFFORT > 1 or host == "trio" else 2):
                uses.check_nothing_runs()
                line = await uses.python.shell("echo $kept; kill -0 %1", collect=[])
                assert (line.stdout, line.stderr, line.exit_code) == (b"yes\n", b"", 0)
                assert (await uses.python.exec("kept", collect=[])).value == "yes"
            await use()

    run(host, main)


@hosts
def test_the_first_use_of_each_part_of_a_session(host, uses, tripwire):
    async def main():
        async with uses.opened():
            await uses.machine()
            async for _ in sweep(
                tripwire, host, uses.machine, stride=1 if EFFORT > 1 else 4 if host == "trio" else 11
            ):
                uses.check_nothing_runs()
            await uses.machine()

    run(host, main)


@hosts
def test_opening_and_closing(host, uses, tripwire, temporary):
    async def main():
        before = holdings(temporary)
        async for _ in sweep(tripwire, host, uses.open_and_close, stride=1 if EFFORT > 1 else 3):
            assert holdings(temporary) == before

    run(host, main)


@pytest.mark.parametrize("name", ["command", "session", "machine"])
def test_closing_in_the_middle_of_another_tasks_use(name, uses, tripwire, temporary):
    """It is the first use, so the sandbox also closes while a keeper, a cell and a worker start."""

    async def use():
        try:
            await getattr(uses, name)()
        except cavetrio.SandboxError as error:
            assert error.code == "cave_sandbox_closed"

    async def close_at(step):
        time_to_close = anyio.Event()
        async with (
            anyio.create_task_group() as tasks,
            cavetrio.open_sandbox(
                uses.entry if name == "machine" else None, policy={"subprocesses": True}
            ) as uses.box,
        ):
            with tripwire.armed(step, time_to_close.set):
                tasks.start_soon(lambda: use_then(time_to_close.set))
                await time_to_close.wait()

    async def use_then(action):
        await use()
        action()

    async def main():
        before = holdings(temporary)
        for count, step in enumerate(itertools.count(0, 1 if EFFORT > 1 else 17 if name == "machine" else 7)):
            await close_at(step)
            assert holdings(temporary) == before
            if not tripwire.has_fired:
                return print(f"{name}: closed at {count} points")

    run("trio", main)
