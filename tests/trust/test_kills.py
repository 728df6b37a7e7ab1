"""One of the sandbox's own processes is killed at a random step of a use."""

import os
import random
import select
import signal
import threading
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

import cavetrio
from cavetrio.linux.processes import kill_by_pidfd, open_pidfd
from cavetrio.workspace import TemporaryWorkspace
from tests.support import LEVEL, descendants, running, snippet
from tests.trust.harness import EFFORT

CLEAR = {
    "cave_sandbox_failed",
    "cave_sandbox_session_lost",
    "cave_sandbox_import_failed",
    "cave_sandbox_process_ended",
}
VICTIMS = ["worker", "template", "keeper", "keeper's parent"] + ["cell"] * (LEVEL == "namespaces")


def children(parents):
    found = []
    for parent in parents:
        for listing in Path(f"/proc/{parent}/task").glob("*/children"):
            with suppress(OSError):
                found += map(int, listing.read_text().split())
    return found


def that_run(module, pids):
    found = []
    for pid in pids:
        with suppress(OSError):
            found += [pid] * (module.encode() in Path(f"/proc/{pid}/cmdline").read_bytes())
    return found


def find(victim):
    """Among this process's descendants."""
    parents = that_run("cavetrio.keeper", children([os.getpid()]))
    keepers = that_run("cavetrio.keeper", children(parents))
    templates = that_run("cavetrio.worker", [pid for each in keepers for pid in children([each])[:1]])
    return {
        "keeper's parent": parents,
        "keeper": keepers,
        "template": templates,
        "cell": that_run("cavetrio.keeper", children(keepers)),
        "worker": children(templates),
    }[victim]


class Killer:
    def __init__(self, *victims):
        self._victims = victims
        self._doomed = []
        self.kills = 0

    def strike(self):
        pids = [pid for victim in self._victims for pid in find(victim)]
        takes_all = pids and self._victims[0] not in ("worker", "cell")
        handles = {}
        for pid in {*pids, *(descendants() if takes_all else ())}:
            with suppress(OSError):
                handles[pid] = open_pidfd(pid)
        for pid in handles.keys() & pids:
            kill_by_pidfd(handles[pid])
        self.kills += bool(pids)
        self._doomed += handles.values()

    @property
    def has_struck(self):
        return bool(self._doomed)

    async def wait_for_the_dead(self):
        while self._doomed:
            with anyio.fail_after(20):
                while not select.select(self._doomed[-1:], [], [], 0)[0]:
                    await anyio.sleep(0.002)
            os.close(self._doomed.pop())


async def survives(use):
    """False for a clear error."""
    try:
        with anyio.fail_after(15):  # sooner than the policy's timeout
            await use()
    except cavetrio.SandboxError as error:
        assert error.code in CLEAR, error
        assert isinstance(error, cavetrio.WorkerFailed) or error.code == "cave_sandbox_process_ended"
        assert error.hint
        return False
    return True


@pytest.mark.parametrize("victim", VICTIMS)
def test_a_use_in_flight_fails_clearly_and_the_next_works(victim, uses, tripwire):
    chance, killer = random.Random(victim), Killer(victim)

    async def main():
        for use in (uses.call, uses.session, uses.machine, uses.command, uses.stream, uses.download)[
            : 3 * EFFORT
        ]:
            async with uses.opened():
                for _ in range(EFFORT * (4 if victim in ("worker", "cell") else 1)):
                    # A worker that was killed as it was being prepared can cost the next call too.
                    assert await survives(use) or await survives(use)
                    with tripwire.armed(chance.randrange(150 if use == uses.machine else 25), killer.strike):
                        await survives(use)
                    uses.check_nothing_runs()
                    await killer.wait_for_the_dead()
                assert await survives(use) or await survives(use)

    anyio.run(main, backend=["trio", "asyncio"][VICTIMS.index(victim) % 2])
    assert killer.kills
    print(f"{victim}: killed {killer.kills} times")


@pytest.mark.parametrize("victim", ["template", "keeper", "keeper's parent"])
def test_a_kill_while_opening_does_not_pass_for_a_host_that_cannot_confine(victim, uses, monkeypatch):
    if LEVEL == "namespaces":
        monkeypatch.delenv("CAVETRIO_ISOLATION", raising=False)
    chance, killer = random.Random(victim), Killer(victim)

    async def strike_soon():
        while not find(victim):
            await anyio.sleep(0.001)
        await anyio.sleep(chance.random() * 0.02)
        killer.strike()

    async def open_and_close():
        async with cavetrio.open_sandbox() as box:
            assert box.isolation == LEVEL
            while not killer.has_struck:
                await anyio.sleep(0.001)

    async def main():
        for _ in range(EFFORT):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(strike_soon)
                await survives(open_and_close)
            await killer.wait_for_the_dead()

    anyio.run(main, backend="trio")
    print(f"{victim}: killed {killer.kills} times")


@pytest.mark.parametrize("use", ["call", "step"])
@pytest.mark.parametrize("victim", ["keeper", "keeper's parent"])
async def test_files_are_whole_or_the_call_fails_if_the_keeper_dies_as_they_are_read(
    victim, use, snippet_entry, monkeypatch
):
    killer, collect = Killer(victim), TemporaryWorkspace.collect
    code = "open('made', 'w').write('a')"

    async def collect_after_a_kill(*arguments):
        killer.strike()
        await killer.wait_for_the_dead()
        return await collect(*arguments)

    async with cavetrio.open_sandbox(snippet_entry) as box, box.session() as python:

        async def make_a_file():
            result = await (snippet(box, code) if use == "call" else python.exec(code))
            assert result.files == {"made": b"a"}

        monkeypatch.setattr(TemporaryWorkspace, "collect", collect_after_a_kill)
        # In memory, the files outlast their keeper.
        assert await survives(make_a_file) == (LEVEL == "namespaces")


async def test_a_session_whose_files_are_lost_closes_itself(marker):
    killer = Killer("keeper")
    async with cavetrio.open_sandbox() as box, box.session() as session:
        await session.shell(f"(exec -a {marker} sleep 30) &")
        killer.strike()
        await killer.wait_for_the_dead()
        with anyio.fail_after(20):
            while box.sessions:
                await anyio.sleep(0.01)
        with pytest.raises(cavetrio.WorkerFailed, match="cave_sandbox_session_lost"):
            await session.shell("true")
        assert running(marker) == []


async def test_both_of_the_keepers_processes_at_once(snippet_entry, marker, temporary):
    killer = Killer("keeper's parent", "keeper")
    code = f"import ctypes, time; ctypes.CDLL(None).prctl(15, b'{marker}'); print(flush=True); time.sleep(30)"
    async with cavetrio.open_sandbox(snippet_entry) as box:
        async with box.stream("snippet", {"code": code}) as events:
            await anext(events)
            assert running(marker)
            for pid in find("keeper's parent") + find("keeper"):
                os.kill(pid, signal.SIGSTOP)  # so that neither can clear up after the other
            killer.strike()
            with anyio.fail_after(15), pytest.raises(cavetrio.WorkerFailed, match="cave_sandbox_failed"):
                async for _ in events:
                    pass
        assert running(marker) == []
        await killer.wait_for_the_dead()
        assert (await snippet(box, "result = 1")).value == 1


@pytest.mark.level("namespaces")
async def test_quick_steps_wait_for_a_cell_that_has_fallen_behind(monkeypatch):
    monkeypatch.setattr("cavetrio.supervisor.sessions.kept_worker._QUICK", 60)  # however busy this machine is
    async with cavetrio.open_sandbox() as box, box.session() as python:
        cells = find("cell")
        resume = threading.Timer(1.5, lambda: [os.kill(pid, signal.SIGCONT) for pid in cells])
        resume.start()
        for pid in cells:
            os.kill(pid, signal.SIGSTOP)
        try:
            assert [(await python.exec(str(each))).value for each in range(170)] == list(range(170))
        finally:
            resume.join()


async def test_a_kernel_that_does_not_list_children_cannot_keep_p6_without_namespaces(monkeypatch):
    monkeypatch.setattr("cavetrio.supervisor.runtime._CHILDREN", "/proc/thread-self/missing")
    with pytest.raises(cavetrio.IsolationError, match="child_process_containment_unavailable"):
        async with cavetrio.open_sandbox(policy={"isolation": "landlock"}):
            pass
