"""`box.run`: what a command is given, how it ends, and which programs it may start."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

import cavetrio
from tests.support import eventually, running, snippet

# Children that try to outlast the call. They keep its pipes, and would end by themselves after a minute.
STRAYS = """
(exec -a $0 sleep 60) &
( (exec -a $0 sleep 60) & )
setsid bash -c 'exec -a $0 sleep 60' $0 &
(trap '' TERM HUP INT; exec -a $0 sleep 60) &
echo started
"""


@pytest.fixture(scope="module")
def box():
    with cavetrio.open_sandbox_sync() as box:
        yield box


def refusal(box, command, **arguments):
    with pytest.raises(cavetrio.SandboxError) as caught:
        box.run(command, **arguments)
    return caught.value


def test_arguments_arrive_unchanged(box):
    arguments = [
        "",
        " a  b ",
        "$HOME;`id`",
        "*",
        "'\"\\",
        "line\nbreak",
        "--",
        "\u00e9",
        os.fsdecode(b"\xff"),
    ]
    result = box.run(["printf", r"%s\0", *arguments, "x" * 100_000])
    assert result.stdout.split(b"\0")[:-1] == [*map(os.fsencode, arguments), b"x" * 100_000]


@pytest.mark.parametrize(
    ("stdin", "expected"),
    [
        (None, b""),
        (b"", b""),
        (b"\0\xff", b"\0\xff"),
        ("\u00e9", b"\xc3\xa9"),
        (memoryview(b"abcd")[::2], b"ac"),
    ],
)
def test_stdin(box, stdin, expected):
    assert box.run(["cat"], stdin=stdin).stdout == expected


def test_stdin_that_is_never_read(box):
    assert box.run(["true"], stdin=bytes(4 << 20)).exit_code == 0


def test_the_environment_is_defined_and_env_lasts_one_call(monkeypatch):
    monkeypatch.setenv("OF_THE_HOST", "1")
    monkeypatch.setenv("PATH", "/nowhere")
    with cavetrio.open_sandbox_sync(policy={"env": {"A": "policy", "B": "policy"}}) as box:
        script = ["sh", "-c", "echo $A $B ${OF_THE_HOST-unset}; command -v python"]
        python = os.path.join(os.path.dirname(sys.executable), "python")
        assert box.run(script, env={"B": "a=b"}).stdout.decode() == f"policy a=b unset\n{python}\n"
        assert box.run(script).stdout.startswith(b"policy policy unset")


def test_cwd_starts_at_the_workspace(box):
    assert box.run(["cat", "c"], cwd="a/b", files={"a/b/c": "found"}).stdout == b"found"


def test_exit_codes_and_signals(box):
    failed, killed = box.run(["sh", "-c", "exit 124"]), box.run(["sh", "-c", "kill -KILL $$"])
    assert (failed.exit_code, failed.signal) == (124, None)
    assert (killed.exit_code, killed.signal) == (-9, signal.SIGKILL)


def test_a_command_starts_with_three_descriptors_and_default_signals():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as under nohup
    try:
        with cavetrio.open_sandbox_sync() as box:
            status = box.run(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]).stdout
            descriptors = box.run(["sh", "-c", "for n in 2 3 4 5 6 7; do (: >&$n) && echo $n; done"]).stdout
    finally:
        signal.signal(signal.SIGHUP, previous)
    # The C library keeps signals 32 and 33 for itself.
    assert [int(mask, 16) & 0x7FFF_FFFF for mask in status.split()[1::2]] == [0, 0]
    assert descriptors == b"2\n"


def test_tidying_up_python_processes_spares_the_call(box):
    result = box.run(["sh", "-c", "kill -TERM $PPID; kill -INT $PPID; sleep 0.05; cat /proc/$PPID/comm"])
    assert (result.exit_code, result.stdout) == (0, b"cavetrio\n")


@pytest.mark.parametrize(
    ("command", "arguments", "code", "cause"),
    [
        (["no-such-program"], {}, "program_not_found", "no-such-program"),
        ([""], {}, "program_not_found", "''"),
        (["./data"], {"files": {"data": "x"}}, "program_not_startable", "not executable"),
        (["/usr/bin"], {}, "program_not_startable", "a folder"),
        (["echo", "a\0b"], {}, "request_invalid", "argument 1 holds a NUL"),
        (["echo", 1], {}, "request_invalid", "of type int"),
        ("echo hi", {}, "request_invalid", "is a list"),
        ([], {}, "request_invalid", "is a list"),
        (["echo", "x" * (4 << 20)], {}, "input_limit", "argument 1"),
        (["true"], {"env": {"A": "x" * (4 << 20)}}, "input_limit", "env['A']"),
        (["echo", *["x" * 100_000] * 100], {}, "input_limit", "arguments"),
        (["true"], {"env": {"A=B": "c"}}, "request_invalid", "cannot name a variable"),
        (["true"], {"env": {"A": "\0"}}, "request_invalid", "NUL"),
        (["true"], {"stdin": 5}, "request_invalid", "stdin="),
        (["true"], {"stdin": "\ud800"}, "request_invalid", "stdin="),
        (["true"], {"collect": 5}, "request_invalid", "collect="),
        (["true"], {"collect": ""}, "request_invalid", "collect="),
        (["true"], {"cwd": "missing"}, "request_invalid", "missing"),
        (["true"], {"cwd": "/root"}, "workspace_denied", "/root"),
        (["true"], {"timeout": 1e6}, "request_invalid", "above the policy's"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_input_is_refused_with_its_cause(box, command, arguments, code, cause):
    error = refusal(box, command, **arguments)
    assert error.code == f"cave_sandbox_{code}"
    assert cause in error.message


@pytest.mark.parametrize(
    ("first_line", "cause"),
    [("#!/bin/sh\r\n", "CRLF"), ("#!/bin/none\n", "interpreter is missing"), ("\ufeff#!/bin/sh\n", "format")],
)
def test_a_script_that_cannot_start_says_why(tmp_path, first_line, cause):
    for name, start in ("good", "#!/bin/sh\n"), ("bad", first_line):
        (tmp_path / name).write_bytes(f"{start}exit 3".encode())
        (tmp_path / name).chmod(0o755)
    with cavetrio.open_sandbox_sync(policy={"filesystem": {"read": [str(tmp_path)]}}) as box:
        assert box.run([tmp_path / "good"]).exit_code == 3
        assert cause in refusal(box, [tmp_path / "bad"]).message


def test_p6_a_call_ends_with_its_main_process(box, marker):
    result = box.run(["bash", "-c", STRAYS, marker])
    assert (result.exit_code, result.stdout, running(marker)) == (0, b"started\n", [])


def test_p6_a_timeout_ends_the_tree_and_keeps_the_output(box, marker):
    error = refusal(box, ["bash", "-c", STRAYS + "wait", marker], timeout=1)
    assert (error.code, error.result.stdout, running(marker)) == ("cave_sandbox_timeout", b"started\n", [])


def test_p6_cancelling_ends_a_tree_of_fifty(run_async, marker):
    async def host():
        script = "for n in {1..49}; do (exec -a $0 sleep 60) & done; wait"
        async with cavetrio.open_sandbox() as box:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(box.run, ["bash", "-c", script, marker])
                await anyio.to_thread.run_sync(eventually, lambda: len(running(marker)) >= 50)
                tasks.cancel_scope.cancel()
            assert running(marker) == []

    run_async(host)


@pytest.mark.host_only
def test_100_mb_of_output_or_stdin_does_not_swell_the_host():
    host = """
import cavetrio, resource
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
data = b"x" * 100_000_000
with cavetrio.open_sandbox_sync() as box:
    before = peak()
    print(int(box.run(["wc", "-c"], stdin=data).stdout))
    result = box.run(["tee", "/dev/stderr"], stdin=data)
    print(result.exit_code, len(result.stdout), *sorted(result.truncated), peak() - before < 30)
"""
    printed = subprocess.check_output([sys.executable, "-c", host], text=True)
    assert printed.split() == ["100000000", "0", str(1 << 20), "stderr", "stdout", "True"]


START = "import subprocess; result = subprocess.run(command).returncode"


def test_subprocesses_false_lets_a_command_start_and_nothing_else(snippet_entry):
    with cavetrio.open_sandbox_sync(snippet_entry, policy={"subprocesses": False}) as box:
        assert box.run(["echo", "alone"]).stdout == b"alone\n"
        for command in (["sh", "-c", "/bin/echo child; exit 1"], ["env", "echo", "replaced"]):
            result = box.run(command)
            assert (result.stdout, result.denials[0].kind) == (b"", "exec")
            assert "subprocesses" in result.denials[0].hint
        with pytest.raises(cavetrio.ToolFailed, match="subprocesses"):
            snippet(box, START, given={"command": ["true"]})
        threaded = "import threading; threading.Thread(target=print).start(); result = 1"
        assert snippet(box, threaded).value == 1


def test_subprocesses_true_holds_for_tools(snippet_entry):
    with cavetrio.open_sandbox_sync(snippet_entry, policy={"subprocesses": True}) as box:
        assert snippet(box, START, given={"command": ["sh", "-c", "true | exit 3"]}).value == 3


@pytest.fixture(scope="module")
def listing(snippet_entry):
    with cavetrio.open_sandbox_sync(
        snippet_entry, policy={"subprocesses": ["sh", "cat", "cp", "git"]}
    ) as box:
        yield box


def test_a_list_allows_its_programs(listing):
    result = listing.run(
        ["sh", "-c", "echo a | cat; git init -q; git add .; git commit -qm a"], files={"a": ""}
    )
    assert (result.exit_code, result.stdout, result.denials) == (0, b"a\n", ())
    assert snippet(listing, START, given={"command": ["cat", "/dev/null"]}).value == 0


@pytest.mark.parametrize(
    ("command", "arguments"), [("id", {}), ("/usr/bin/id", {}), ("./id", {"cwd": "/usr/bin"})]
)
def test_a_list_refuses_another_command(listing, command, arguments):
    error = refusal(listing, [command], **arguments)
    assert error.code == "cave_sandbox_program_denied"
    assert "subprocesses" in error.hint


@pytest.mark.parametrize("script", ["id", "cp /usr/bin/id cat; ./cat", "exec id"])
def test_a_list_refuses_another_child(listing, script):
    result = listing.run(["sh", "-c", script])
    assert (result.stdout, result.denials[0].kind) == (b"", "exec")
    with pytest.raises(cavetrio.ToolFailed, match="subprocesses"):
        snippet(listing, START, given={"command": ["id"]})


@pytest.mark.parametrize("page", ["commands.md", "limits.md"])
@pytest.mark.host_only
def test_the_examples_in_the_manual(page, tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"(?s)```python\n(.*?)```", text)
    assert examples
    for example in examples:
        exec(example, {})
