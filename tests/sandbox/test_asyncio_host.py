"""Under asyncio the supervisor is made of tasks on the caller's own loop."""

import asyncio
import subprocess
import sys
import threading

import pytest

import cavetrio
from tests.support import descendants, running, snippet

pytestmark = pytest.mark.host_only
POLICY = {"subprocesses": True}


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


def test_a_call_a_command_and_a_step_need_no_thread(snippet_entry, monkeypatch):
    async def use(box, python):
        assert (await snippet(box, "open('made', 'w').write('a')")).files == {"made": b"a"}
        assert (await box.run(["cat"], stdin="hi")).stdout == b"hi"
        assert (await python.exec("6 * 7")).value == 42

    async def main():
        before = set(threading.enumerate())
        async with cavetrio.open_sandbox(snippet_entry) as box, box.session() as python:
            await use(box, python)
            assert set(threading.enumerate()) <= before
            monkeypatch.setattr("cavetrio.workspace.collecting._LONGEST_ON_THE_LOOP", 60)  # on any machine
            monkeypatch.setattr(threading.Thread, "start", started.append)
            await use(box, python)

    started = []
    asyncio.run(main())
    assert started == []


def test_an_asyncio_host_does_not_import_trio():
    code = """if True:
        import asyncio, sys, cavetrio
        async def main():
            async with cavetrio.open_sandbox(policy={"network": {"allow": ["a.invalid"]}}) as box:
                await box.run(["true"])
        asyncio.run(main())
        print("anyio" in sys.modules, "trio" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code]) == b"True False\n"


@pytest.mark.parametrize("times", [1, 200])
def test_p6_a_host_that_cancels_every_task_closes_the_sandbox_in_good_order(marker, times):
    async def main():
        before = set(descendants())
        async with cavetrio.open_sandbox(policy=POLICY) as box, box.session() as python:
            calls = [
                asyncio.create_task(box.run(["sh", "-c", f"sleep 30; : {marker}"])),
                asyncio.create_task(python.exec(f"import os; os.system('sleep 30; : {marker}')")),
            ]
            await until(lambda: len(running(marker)) >= 2)
            for _ in range(times):
                for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
                    task.cancel()
                await asyncio.sleep(0)
            await asyncio.wait_for(asyncio.gather(*others, return_exceptions=True), 20)
            await until(lambda: set(descendants()) <= before)
            assert [task.cancelled() for task in calls] == [True, True]
            with pytest.raises(cavetrio.CallRefused, match="cave_sandbox_closed"):
                await box.run(["true"])

    asyncio.run(main())


def test_a_sandbox_that_is_left_open_ends_with_its_loop():
    kept, before = [], set(descendants())

    async def main():
        kept.append(cavetrio.open_sandbox())
        await (await kept[0].__aenter__()).run(["true"])

    asyncio.run(main())
    assert set(descendants()) <= before


def test_another_threads_loop_can_use_it_and_cancel_its_call(marker):
    async def elsewhere(box):
        task = asyncio.create_task(box.run(["sh", "-c", f"sleep 30; : {marker}"]))
        await until(lambda: running(marker))
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled(), running(marker), (await box.run(["echo", "hi"])).stdout

    async def main():
        async with cavetrio.open_sandbox(policy=POLICY) as box:
            return await asyncio.to_thread(asyncio.run, elsewhere(box))

    assert asyncio.run(main()) == (True, [], b"hi\n")


def test_using_it_while_its_own_loop_stands_still_is_a_clear_error():
    with asyncio.Runner() as own:
        opening = cavetrio.open_sandbox()
        box = own.run(opening.__aenter__())
        with pytest.raises(cavetrio.CallRefused, match="loop that opened the sandbox is not running"):
            asyncio.run(box.run(["true"]))
        assert own.run(box.run(["true"])).exit_code == 0
        own.run(opening.__aexit__(None, None, None))
