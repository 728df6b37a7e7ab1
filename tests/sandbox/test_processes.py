"""A session's commands and processes, with pipes or on a terminal."""

import os
import select
import signal
import termios
import time

import anyio
import pytest

import cavetrio
from cavetrio import CallRefused, LimitExceeded
from cavetrio.supervisor.sessions.processes import SpawnedProcess
from tests.support import eventually, running

POLICY = {"subprocesses": True}


def read_until(process, text):
    seen = b""
    while text not in seen:
        more = process.read(timeout=20)
        assert more, seen
        seen += more
    return seen


def test_p6_what_a_command_leaves_stays_until_the_session_ends(box, marker):
    with box.session() as session:
        result = session.run(["bash", "-c", f"(exec -a {marker} sleep 60) & echo $!"])
        eventually(lambda: running(marker))
        with pytest.raises(LimitExceeded, match="cave_sandbox_timeout"):
            session.run(
                ["bash", "-c", f"setsid -f bash -c 'exec -a {marker}b sleep 60'; sleep 60"], timeout=0.3
            )
        assert (len(running(marker)), running(marker + "b")) == (1, [])
        assert session.run(["bash", "-c", f"kill -0 {int(result.stdout)}"]).exit_code == 0
    assert running(marker) == []


def test_a_command_has_its_own_input_folder_and_variables(box):
    with box.session(env={"A": "session", "B": "session"}) as session:
        session.files.mkdir("sub")
        line = "cat; echo ${PWD##*/} $A $B"
        assert (
            session.run(["sh", "-c", line], stdin="in ", cwd="sub", env={"B": "own"}).stdout
            == b"in sub session own\n"
        )
        assert session.run(["sh", "-c", line]).stdout == b"workspace session session\n"


def test_a_process_is_written_to_and_read_from(session):
    process = session.spawn(["sh", "-c", "read x; echo got $x; echo err >&2; cat; exit 3"])
    assert (process.read(timeout=0.05), process.read(timeout=0), process.running) == (b"", b"", True)
    process.write("a\n")
    assert sorted(read_until(process, b"err\n").splitlines()) == [b"err", b"got a"]
    process.write(bytes(300_000))
    process.close_stdin()
    result = process.wait()
    assert (result.exit_code, result.stdout, result.stderr) == (3, b"got a\n" + bytes(300_000), b"err\n")
    assert (process.read(), process.read(), process.running) == (bytes(300_000), b"", False)


def test_output_that_comes_with_the_start_is_read_without_waiting_for_more(session, monkeypatch):
    on_start = SpawnedProcess._on_start

    def once_it_has_written(process, launched):
        on_start(process, launched)
        assert select.select([process._job.stdout], [], [], 20)[0]

    monkeypatch.setattr(SpawnedProcess, "_on_start", once_it_has_written)
    assert session.spawn(["sh", "-c", "echo ready; read _"]).read(timeout=20) == b"ready\n"


def test_signals_and_killing(session, marker):
    process = session.spawn(["bash", "-c", f"(exec -a {marker} sleep 60) & exec sleep 60"])
    eventually(lambda: len(running(marker)) == 1 and b"sleep" in session.shell("ps -e || echo sleep").stdout)
    process.signal(signal.SIGTERM)
    assert process.wait().signal == signal.SIGTERM and running(marker)
    process.kill()
    assert running(marker) == []
    process = session.spawn(["sleep", "60"])
    process.kill()
    assert process.wait().signal == signal.SIGKILL


def test_bad_uses_are_clear_errors_and_the_session_goes_on(session):
    with pytest.raises(CallRefused, match="cave_sandbox_program_not_found"):
        session.spawn(["no-such-program"])
    process = session.spawn(["sleep", "60"])
    for use in (
        lambda: process.resize(1, 1),
        lambda: process.signal(999),
        process.read_stderr,
        process.is_interactive,
        lambda: process.set_terminal_modes([]),
        lambda: process.read(-1),
    ):
        with pytest.raises(CallRefused, match="cave_sandbox_request_invalid"):
            use()
    process.kill()
    for use in (lambda: process.write(b"a"), lambda: process.signal(15)):
        with pytest.raises(CallRefused, match="cave_sandbox_process_ended"):
            use()
    with pytest.raises(CallRefused, match="cave_sandbox_process_ended"):
        session.spawn(["sleep", "0.2"]).write(bytes(8 << 20))
    with pytest.raises(LimitExceeded, match="cave_sandbox_timeout"):
        session.spawn(["sleep", "60"], timeout=0.1).wait()
    assert session.run(["true"]).exit_code == 0


def test_a_process_has_no_time_limit_of_the_policys():
    with cavetrio.open_sandbox_sync(policy={"limits": {"timeout": "1s"}}) as box, box.session() as session:
        assert session.spawn(["sleep", "1.5"]).wait().exit_code == 0


def test_of_a_flood_the_newest_is_kept_and_the_cut_is_stated(session):
    process = session.spawn(["sh", "-c", "head -c 20000000 /dev/zero; echo newest"])
    result = process.wait()
    assert (len(result.stdout), result.stdout[-7:], result.truncated) == (1 << 20, b"newest\n", ("stdout",))
    note, _, rest = process.read().partition(b"\n")
    assert (rest, f"{20_000_007 - (1 << 20)} bytes".encode() in note) == (result.stdout, True)


def test_a_process_can_be_made_to_wait_for_its_reader(session):
    process = session.spawn(["head", "-c", "20000000", "/dev/zero"], wait_for_reader=True)
    time.sleep(0.5)
    assert process.running
    assert b"".join(iter(process.read, b"")) == bytes(20_000_000)


def test_a_python_repl_with_ctrl_c(session):
    repl = session.spawn(["python", "-q"], terminal=True, env={"PYTHON_BASIC_REPL": "1"})
    read_until(repl, b">>> ")
    repl.write("import time; print('a' * 3); time.sleep(60)\n")
    read_until(repl, b"aaa\r\n")
    repl.write("\x03")
    read_until(repl, b"KeyboardInterrupt")
    repl.resize(50, 132)
    repl.write("import os; os.get_terminal_size()\n")
    read_until(repl, b"columns=132, lines=50)\r\n>>> ")
    repl.write("exit(4)\n")
    assert repl.wait().exit_code == 4


def test_git_add_with_questions(session):
    session.shell(
        "git init -q; seq 30 >file; git add file; git commit -qm first; sed -i '1s/$/a/; 30s/$/b/' file"
    )
    git = session.spawn(["git", "-c", "color.ui=never", "add", "-p"], terminal=(24, 200))
    for answer in "yn":
        read_until(git, b"Stage this hunk")
        git.write(answer + "\n")
    assert git.wait().exit_code == 0
    staged = session.shell("git diff --cached").stdout
    assert b"+1a" in staged and b"+30b" not in staged


def test_stderr_can_be_kept_off_the_terminal(session):
    process = session.spawn(
        ["sh", "-c", "test -t 1 && echo out; test -t 2 || echo err >&2"], terminal=True, separate_stderr=True
    )
    process.wait()
    assert (process.read(), process.read_stderr()) == (b"out\r\n", b"err\n")


def test_a_terminal_takes_anothers_modes_but_for_those_that_its_program_has_set(session):
    master, slave = os.openpty()
    with open(master, "rb"), open(slave, "rb"):
        modes = termios.tcgetattr(slave)
    modes[0] &= ~termios.IXON
    modes[6][termios.VERASE] = b"\x08"
    process = session.spawn(["sh", "-c", "stty -echo kill ^X; echo set; read _; stty -a"], terminal=True)
    read_until(process, b"set")
    with pytest.raises(CallRefused, match="is not a terminal's modes"):
        process.set_terminal_modes([1, 2])
    process.set_terminal_modes(modes)
    process.write("\n")
    shown = b" ".join(process.wait().stdout.split())
    assert [
        each for each in (b" -ixon ", b" erase = ^H", b" -echo ", b" kill = ^X") if each not in shown
    ] == []


@pytest.mark.parametrize(
    ("line", "is_interactive"),
    [
        ("echo ready; read _", False),
        ("stty -icanon; echo ready; read _", True),
        ("set -m; sh -c 'echo ready; read _'; :", True),
    ],
)
def test_an_interactive_program_is_told_from_a_plain_one(session, line, is_interactive):
    process = session.spawn(["bash", "-c", line], terminal=True)
    read_until(process, b"ready")
    assert process.is_interactive() == is_interactive


def test_masking_holds_back_no_typed_letter_and_a_slow_reader_splits_no_secret():
    key = "sk-q7Zr2xW9pL4m"
    policy = POLICY | {"credentials": {"KEY": {"expose": True}}, "limits": {"output": 1000}}
    with cavetrio.open_sandbox_sync(policy=policy, secrets={"KEY": key}) as box, box.session() as session:
        process = session.spawn(["cat"], terminal=True)
        for letter in (b"s", b"k", b"x"):
            process.write(letter)
            assert process.read(timeout=20) == letter

        code = "import os; os.write(1, os.environb[b'KEY'] * 1000)"
        process, shown = session.spawn(["python", "-Sc", code], terminal=True, wait_for_reader=True), b""
        while more := process.read():
            shown += more
            time.sleep(0.25)
        assert (shown, process.wait().masked) == (b"*" * len(key) * 1000, ("stdout",))


def test_a_cancelled_wait_or_read_loses_nothing_and_closing_ends_it(run_async, marker):
    async def main():
        async with cavetrio.open_sandbox(policy=POLICY) as box:
            async with box.session() as session:
                process = await session.spawn(["bash", "-c", f"exec -a {marker} cat"])
                for wait in (process.wait, process.read):
                    with anyio.move_on_after(0.05):
                        await wait()
                await process.write(b"a")
                assert await process.read() == b"a"
            assert running(marker) == []
            with pytest.raises(cavetrio.WorkerFailed, match="the session was closed"):
                await process.wait()
        assert await process.read() == b""

    run_async(main)
