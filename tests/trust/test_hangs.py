"""Folders vanish and the sandbox's own processes stop, and still every call and every `close` returns."""

import os
import shutil
import signal
import socket
from contextlib import suppress
from pathlib import Path

import pytest
import trio

import cavetrio
from cavetrio.wire import packets
from cavetrio.wire.cell_messages import End
from cavetrio.wire.keeper_messages import SetupFailed
from tests.support import LEVEL, running, snippet
from tests.trust.test_kills import find

WRITE = "echo a > made && echo b > $TMPDIR/b && echo c > ~/c && id -un"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("cavetrio.supervisor.links.cell._PATIENCE", 2.0)


def remove(folder):
    shutil.rmtree(folder, ignore_errors=True)


def rename(folder):
    folder.rename(f"{folder}-moved")


@pytest.mark.parametrize("change", [remove, rename])
async def test_a_workspace_that_goes_as_its_call_starts(change, tmp_path):
    async def run(folder):
        try:
            assert (await box.run(["sleep", "0.02"], workspace=folder)).exit_code == 0
        except (cavetrio.CallRefused, cavetrio.WorkerFailed) as error:
            assert error.hint

    async with cavetrio.open_sandbox(policy={"filesystem": {"workspaces": [str(tmp_path)]}}) as box:
        keepers = find("keeper")
        for number in range(60):
            (folder := tmp_path / str(number)).mkdir()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(run, folder)
                await trio.sleep(number % 20 / 1000)
                change(folder)
        assert find("keeper") == keepers  # no wait had to be ended by force
        assert (await box.run(["true"], workspace=tmp_path)).exit_code == 0


@pytest.mark.parametrize("change", [remove, rename])
@pytest.mark.parametrize("kind", ["workspaces", "write"])
async def test_a_host_folder_that_goes_ends_no_session(change, kind, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    arguments = {"workspace": folder} if kind == "workspaces" else {}
    async with (
        cavetrio.open_sandbox(policy={"filesystem": {kind: [str(folder)]}}) as box,
        box.session(**arguments) as python,
    ):
        await python.exec("1")
        change(folder)
        with suppress(cavetrio.CallRefused):
            assert (await python.exec("import time; time.sleep(0.05); 1")).value == 1


@pytest.mark.parametrize("change", [remove, rename])
async def test_a_session_does_not_go_on_in_a_workspace_that_has_been_replaced(change, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    async with cavetrio.open_sandbox(policy={"filesystem": {"workspaces": [str(tmp_path)]}}) as box:
        async with box.session(workspace=folder) as session:
            assert (await session.shell("true")).exit_code == 0
            change(folder)
            folder.mkdir()
            with pytest.raises(cavetrio.CallRefused, match="has been replaced"):
                await session.shell("echo a >made")
        async with box.session(workspace=folder) as session:
            await session.shell("echo a >made")
    assert list(tmp_path.rglob("made")) == [folder / "made"]


@pytest.mark.parametrize("change", [remove, rename])
@pytest.mark.parametrize("kind", ["workspaces", "write"])
async def test_calls_write_to_the_folder_that_has_replaced_another(change, kind, tmp_path, snippet_entry):
    (folder := tmp_path / "folder").mkdir()
    granted = tmp_path if kind == "workspaces" else folder
    arguments = {"workspace": folder} if kind == "workspaces" else {}
    async with cavetrio.open_sandbox(snippet_entry, policy={"filesystem": {kind: [str(granted)]}}) as box:
        for names in ("abcd", "efgh"):
            for name in names:
                await snippet(box, f"open('{folder}/{name}', 'w').close()", **arguments)
            assert sorted(os.listdir(folder)) == list(names)
            if names == "abcd":
                change(folder)
                folder.mkdir()


def remove_all(temporary):
    for entry in temporary.iterdir():
        for folder in entry, *entry.iterdir():
            folder.chmod(0o700)
        shutil.rmtree(entry, ignore_errors=True)


def remove_files(temporary):
    for entry in temporary.iterdir():
        entry.chmod(0o700)
    for folder, _, names in os.walk(temporary):
        for name in names:
            Path(folder, name).unlink(missing_ok=True)


@pytest.mark.parametrize("clean", [remove_all, remove_files])
async def test_a_cleaner_empties_the_temporary_folder(clean, temporary, snippet_entry):
    async def use_everything():
        for _ in range(4):
            result = await box.run(["sh", "-c", WRITE])
            assert (result.exit_code, result.files) == (0, {"made": b"a\n"})
            assert (await snippet(box, "open('made', 'w').write('a')")).files == {"made": b"a"}
        async with box.session() as another:
            assert (await another.run(["sh", "-c", WRITE])).exit_code == 0

    async with cavetrio.open_sandbox(snippet_entry) as box, box.session() as python:
        await use_everything()
        await python.exec("kept = 1")
        clean(temporary)
        try:
            assert (await python.exec("import time; time.sleep(0.05); kept")).value == 1
        except cavetrio.WorkerFailed as error:
            assert (LEVEL, error.code) == ("landlock", "cave_sandbox_session_lost")
        await use_everything()
    assert os.listdir(temporary) == []


def test_a_cell_that_fails_with_a_message_unread_is_still_heard():
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            packets.send(ours, End(measure=True))
            packets.send(theirs, SetupFailed("why", None))
        message, descriptors = packets.receive_to_the_end(ours)
        assert (type(message), message.cause, descriptors) == (SetupFailed, "why", [])
        with pytest.raises(EOFError):
            packets.receive_to_the_end(ours)


@pytest.mark.level("landlock")
async def test_a_workspace_that_goes_before_its_cell_has_heard_of_the_call(tmp_path):
    async def time_out():
        with pytest.raises(cavetrio.LimitExceeded, match="cave_sandbox_timeout"):
            await python.exec("import time; time.sleep(30)", timeout=0.2)

    (folder := tmp_path / "folder").mkdir()
    async with (
        cavetrio.open_sandbox(policy={"filesystem": {"workspaces": [str(tmp_path)]}}) as box,
        box.session(workspace=folder) as python,
        trio.open_nursery() as nursery,
    ):
        await python.exec("1")
        stop(["keeper"])
        nursery.start_soon(time_out)
        await trio.sleep(0.6)  # by now both the step's start and its end wait for the cell
        remove(folder)
        for pid in find("keeper"):
            os.kill(pid, signal.SIGCONT)


STUCK = [["keeper"], ["template"], ["keeper", "keeper's parent"]] + [["cell"]] * (LEVEL == "namespaces")


def stop(victims):
    for pid in [pid for victim in victims for pid in find(victim)]:
        os.kill(pid, signal.SIGSTOP)


@pytest.mark.parametrize("victims", STUCK, ids=" and ".join)
@pytest.mark.parametrize("use", ["command", "step"])
async def test_p6_a_call_is_cancelled_while_the_sandbox_is_stuck(victims, use, impatient, marker, temporary):
    command = ["bash", "-c", f"exec -a {marker} sleep 30"]

    async def work():
        if use == "command":
            await box.run(command)
        async with box.session() as python:
            await python.exec(f"import subprocess; subprocess.run({command})")

    async with cavetrio.open_sandbox(policy={"subprocesses": True}) as box:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(work)
            while not any(Path(f"/proc/{pid}/comm").read_text() == "sleep\n" for pid in running(marker)):
                await trio.sleep(0.01)
            stop(victims)
            nursery.cancel_scope.cancel()
        assert running(marker) == []
    assert os.listdir(temporary) == []


@pytest.mark.parametrize("victim", ["keeper", "template"])
async def test_a_call_does_not_wait_for_ever_for_its_worker(victim, impatient, monkeypatch):
    async with cavetrio.open_sandbox() as box:
        monkeypatch.setattr("cavetrio.supervisor.links.cell._PATIENCE_TO_PREPARE", 3.0)
        stop([victim])
        assert (await box.run(["echo", "a"])).stdout == b"a\n"
