"""A session's shell: its state lasts, its output is exact, and no line can wedge it or forge its ending."""

import random
import time

import anyio
import pytest

import cavetrio
from cavetrio import CallRefused, LimitExceeded
from tests.support import eventually, running

POLICY = {"subprocesses": True}


def said(session, line, **arguments):
    result = session.shell(line, **arguments)
    return result.stdout, result.stderr, result.exit_code


def test_the_directory_variables_functions_and_status_last(session):
    assert said(session, "pwd") == (f"{session.directory}\n".encode(), b"", 0)
    session.shell("mkdir src; cd src; export A=1; b=2; twice() { echo $1$1; }; (exit 3)")
    assert said(session, "echo $? ${PWD##*/} $b; sh -c 'echo $A'; twice x") == (b"3 src 2\n1\nxx\n", b"", 0)
    assert session.run(["pwd"]).stdout == f"{session.directory}\n".encode()


def test_output_is_exact_and_the_streams_are_apart(session):
    assert said(session, r"printf 'a\0\377'; printf 'b\r' >&2; false") == (b"a\0\xff", b"b\r", 1)
    assert said(session, "") == (b"", b"", 0)
    assert session.shell("head -c 900000 /dev/zero").stdout == bytes(900_000)
    assert session.shell("head -c 2000000 /dev/zero").truncated == ("stdout",)


def test_any_text_reaches_the_shell_as_it_is(session):
    chance = random.Random(1)
    for _ in range(100):
        text = "".join(chance.choices("a '\"\\$`!#%\n\r\t\x01\x1b\x7f\udcffé{}()", k=chance.randrange(30)))
        quoted = "'" + text.replace("'", "'\\''") + "'"
        assert said(session, f"printf %s {quoted}") == (text.encode(errors="surrogateescape"), b"", 0)
    assert session.shell(f"wc -c <<'END'\n{'x' * 1_000_000}\nEND").stdout == b"1000001\n"


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ('echo "open', 2),
        ("if true; then", 2),
        ("cat; read x", 1),
        ("set -e; false; echo no", 1),
        ("set -e; f() { (exit 4); echo no; }; f", 4),
        ("set -u; echo $unset; echo no", 1),
        ("exec >/dev/null 2>&1; echo no", 0),
        ("exec <&- >&- 2>&-", 0),
        ("exec no-such-program", 127),
        ("PS1='$(sleep 60)' PS2=$PS1 PS0=$PS1 PROMPT_COMMAND='sleep 60' TMOUT=1; set -o posix", 0),
        ("alias printf=false eval=false builtin=false; printf() { :; }; eval() { :; }", 0),
        ("trap 'true' INT ERR DEBUG; IFS=0123456789; set -aC", 0),
        ("kill 0", 0),
    ],
)
def test_no_line_wedges_it(session, line, code):
    session.shell("kept=yes")
    assert session.shell(line, timeout=10).exit_code == code
    assert said(session, "echo $kept; echo err >&2; true", timeout=10) == (b"yes\n", b"err\n", 0)
    assert said(session, "(exit 12)", timeout=10)[2] == 12


def test_set_e_lasts_for_its_line_so_a_later_mistake_keeps_the_shell(session):
    session.shell("kept=yes; set -euo pipefail")
    for mistake in ("echo $unset", "source missing", 'echo "open', ": ${unset:?}", "echo ${a b}"):
        assert session.shell(mistake).exit_code
    assert said(session, "false; echo $kept") == (b"yes\n", b"", 0)


def test_only_background_jobs_take_job_numbers(session):
    session.shell("/bin/true; /bin/false; sleep 60 &")
    assert said(session, "/bin/true; jobs") == (b"[1]+  Running                 sleep 60 &\n", b"", 0)
    assert said(session, "kill %1; wait $!")[2] == 143
    assert said(session, "/bin/true; (sleep 0.1; exit 9) & wait -n") == (b"", b"", 9)
    session.shell("(exit 8) & sleep 0.1")
    assert said(session, "wait $!") == (b"", b"", 8)


def test_p9_a_line_cannot_forge_its_ending(session):
    guesses = "echo {0000000000000000,$__cavetrio_status,$_}' 0'; set; history"
    line = f"for n in {{0..20}} 255; do {{ {guesses}; }} >&$n; done >/dev/null 2>&1"
    line += "; sleep 0.3; echo end; (exit 5)"
    stdout, _, code = said(session, line)
    assert (stdout[-4:], code) == (b"end\n", 5)


@pytest.mark.parametrize(("line", "code"), [("exit 7", 7), ("exec true", 0), ("kill -9 $$", -9)])
def test_a_lost_shell_is_replaced_and_takes_nothing_with_it(session, marker, line, code):
    session.shell(f"x=1; echo a > file; (exec -a {marker} sleep 60) &")
    assert said(session, f"echo last; {line}") == (b"last\n", b"", code)
    stdout, stderr, _ = said(session, "echo x$x; cat file")
    assert (stdout, b"this is a new one" in stderr) == (b"x\na\n", True)
    assert said(session, "true") == (b"", b"", 0)
    assert len(running(marker)) == 1


def test_a_background_job_holds_up_no_result_and_mixes_with_none(session):
    assert (
        said(session, "(until [ -e go ]; do sleep 0.01; done; echo late; echo err >&2; >done) & echo now")[0]
        == b"now\n"
    )
    assert said(session, "touch go; until [ -e done ]; do sleep 0.01; done; echo own") == (b"own\n", b"", 0)
    later = session.background()
    assert (later.stdout, later.stderr) == (b"late\n", b"err\n")
    assert session.background().stdout == b""
    session.shell("sleep 60 &")
    assert said(session, "kill $!; wait $!")[2] == 143


def test_a_flood_that_nobody_reads_is_cut_and_is_not_held_up(session):
    session.shell("(head -c 20000000 /dev/zero; echo newest; >done) &")
    session.shell("until [ -e done ]; do sleep 0.01; done")
    time.sleep(0.2)
    flood = session.background()
    assert (len(flood.stdout), flood.stdout[-7:], flood.truncated) == (1 << 20, b"newest\n", ("stdout",))


@pytest.mark.parametrize(
    "line",
    [
        "own; >after",
        "own || >after",
        "set -e; own; >after",
        "while :; do own; done; >after",
        "own & while :; do :; done; >after",
        "own & wait; >after",
        "x=$(own); >after",
        "own | cat; >after",
        "trap '' INT TERM; setsid -f bash -c own; own; >after",
        "own & mkfifo fifo; read x <fifo; >after",
        "own & yes; >after",
    ],
)
def test_p6_a_timeout_kills_what_the_line_started_and_nothing_else(session, marker, line):
    session.shell(
        f"own() {{ (exec -a {marker}own sleep 60); }}; export -f own; (exec -a {marker}old sleep 60) &"
    )
    with pytest.raises(LimitExceeded, match="cave_sandbox_timeout") as caught:
        session.shell(f"kept=yes; echo begun; {line}", timeout=0.3)
    assert caught.value.result.stdout.startswith(b"begun\n") and "keeps its directory" in caught.value.hint
    assert (running(marker + "own"), len(running(marker + "old"))) == ([], 1)
    assert said(session, "echo $kept; test ! -e after") == (b"yes\n", b"", 0)
    assert said(session, "set -e; false; echo no") == (b"", b"", 1)
    assert said(session, "echo $kept") == (b"yes\n", b"", 0)


@pytest.mark.parametrize(
    "rest", ["sleep 9; >after", "x=$(sleep 9); >after", "sleep 9 & wait; >after", "/bin/true"]
)
async def test_a_line_that_is_cancelled_as_it_starts_goes_no_further(rest):
    chance = random.Random(rest)
    async with cavetrio.open_sandbox() as box, box.session() as session:
        await session.shell("kept=yes")
        for _ in range(100):
            with anyio.move_on_after(chance.random() * 0.003):
                await session.shell(rest)
            result = await session.shell("echo $kept; test ! -e after")
            assert (result.stdout, result.stderr, result.exit_code) == (b"yes\n", b"", 0)


def test_a_shell_that_will_not_stop_is_replaced(session):
    with pytest.raises(LimitExceeded, match="The shell was lost"):
        session.shell("trap '' 62; while :; do :; done", timeout=0.1)
    stdout, stderr, _ = said(session, "echo hi")
    assert (stdout, b"this is a new one" in stderr) == (b"hi\n", True)


def test_a_process_cannot_shed_the_mark_of_its_line(session):
    assert session.shell("ulimit -S -x 5").exit_code == 1
    assert session.shell("ulimit -S -n 100").exit_code == 0


def test_files_go_in_and_come_out(session):
    assert session.shell("tr a b <in >out", files={"in": "aa"}).files == {"out": b"bb"}
    with pytest.raises(CallRefused, match="cannot be written"):
        session.shell("true", files={"in/below": ""})
    assert said(session, "cat out") == (b"bb", b"", 0)


@pytest.mark.parametrize("line", [["ls"], b"ls", "a\0b"])
def test_a_line_that_is_not_text_is_refused(session, line):
    with pytest.raises(CallRefused, match="cave_sandbox_request_invalid"):
        session.shell(line)


def test_the_policy_holds_for_the_shell():
    none = {"commands": {"subprocesses": False}}
    with cavetrio.open_sandbox_sync(policy=none) as box, box.session() as session:
        assert session.run(["ls"]).exit_code == 0 and session.files.list() == []
        assert said(session, "echo builtin") == (b"builtin\n", b"", 0)
        for line in ("ls", "exec ls"):
            refused = session.shell(line)
            assert refused.exit_code and [denial.kind for denial in refused.denials] == ["exec"]
    with (
        cavetrio.open_sandbox_sync(policy={"commands": {"subprocesses": ["ls"]}}) as box,
        box.session() as session,
    ):
        assert session.run(["ls"]).exit_code == 0
        with pytest.raises(CallRefused, match="cave_sandbox_program_denied"):
            session.shell("ls")


def test_killing_the_launcher_loses_neither_files_nor_background_work(session, marker):
    session.shell(f"echo a > file; (exec -a {marker} sleep 60) &")
    assert said(session, "pkill -9 -f '[c]avetrio.worker'; echo alive")[0] == b"alive\n"
    with pytest.raises(cavetrio.WorkerFailed, match="cave_sandbox_failed"):
        session.shell("kill -9 $PPID; sleep 30")
    assert session.run(["cat", "file"]).stdout == session.shell("cat file").stdout == b"a\n"
    assert len(running(marker)) == 1


def test_lines_take_turns_beside_commands_and_a_cancellation_keeps_the_state(run_async, marker):
    async def main():
        async with cavetrio.open_sandbox(policy=POLICY) as box, box.session() as session:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(session.shell, f"x=1; (exec -a {marker} sleep 60)")
                await anyio.to_thread.run_sync(eventually, lambda: running(marker))
                tasks.start_soon(session.shell, "x=2")
                assert (await session.run(["echo", "beside"])).stdout == b"beside\n"
                assert (await session.exec("1")).value == 1
                tasks.cancel_scope.cancel()
            assert running(marker) == []
            async with session.stream_shell("echo $x; sleep 60") as events:
                assert (await anext(events)).data == b"1\n"
            assert (await session.shell("echo $x")).stdout == b"1\n"

    run_async(main)
