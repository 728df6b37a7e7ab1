"""`cavetrio run`, through pipes and on a terminal that the test makes."""

import json
import os
import select
import signal
import subprocess
import sys
import termios
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import CLI, cli, cli_here, eventually, running

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
STUBBORN = "trap '' INT TERM HUP; (exec -a $0-child sleep 60) & echo ready; wait"


@contextmanager
def started(*arguments, launcher=(), **streams):
    with subprocess.Popen([*launcher, *CLI, "run", *arguments], **(streams or PIPES)) as process:
        try:
            yield process
        finally:
            process.kill()


class Terminal:
    def __init__(self):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.master, (31, 101))
        self.modes = termios.tcgetattr(self.slave)
        self.unread = b""

    def run(self, *command, options=(), **streams):
        streams = dict.fromkeys(PIPES, self.slave) | streams
        return started(*options, "--", *command, launcher=["setsid", "--ctty"], **streams)

    def type(self, text):
        os.write(self.master, text.encode())

    def expect(self, text):
        while text.encode() not in self.unread:
            assert select.select([self.master], [], [], 20)[0], self.unread
            self.unread += os.read(self.master, 1 << 16)
        before, _, self.unread = self.unread.partition(text.encode())
        return before


@pytest.fixture
def terminal():
    yield (terminal := Terminal())
    os.close(terminal.master)
    os.close(terminal.slave)


def test_streams_arguments_and_status_pass_through_with_no_terminal():
    script = 'cat; printf "<%s>" "$@" $A; echo warning >&2; exit 3'
    command = ("run", "--env", "A=b", "--", "sh", "-c", script, "sh", "--json", "", "a b")
    data = bytes(range(256)) * 20_000  # more than limits.output
    done = cli(*command, input=data, text=False, start_new_session=True)
    assert (done.returncode, done.stderr) == (3, b"warning\n")
    assert done.stdout == data + b"<--json><><a b><b>"


@pytest.mark.host_only
def test_output_comes_as_it_is_written_and_an_open_stdin_does_not_hold_the_exit():
    with started("sh", "-c", "echo first; read line; echo $line") as process:
        assert process.stdout.readline() == b"first\n"
        os.write(process.stdin.fileno(), b"second\n")
        assert (process.stdout.read(), process.wait(20)) == (b"second\n", 0)


@pytest.mark.host_only
def test_output_and_errors_keep_their_order_when_they_share_a_file():
    script = "for n in $(seq 50); do echo $n; echo $n >&2; done"
    done = cli(
        "run", "sh", "-c", script, capture_output=False, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert done.stdout.split() == [str(n // 2) for n in range(2, 102)]


@pytest.mark.parametrize(
    ("arguments", "status", "code"),
    [
        (["sh", "-c", "exit 125"], 125, None),
        (["sh", "-c", "kill -TERM $$"], 143, None),
        (["--timeout", "0.1", "sleep", "10"], 124, "timeout"),
        (["--policy", "missing.yaml", "true"], 125, "profile_missing"),
        (["/usr/bin"], 126, "program_not_startable"),
        (["no-such-program"], 127, "program_not_found"),
    ],
)
@pytest.mark.host_only
def test_its_own_failures_are_told_apart(arguments, status, code):
    done = cli("run", *arguments)
    assert done.returncode == status
    assert done.stderr.startswith(f"cavetrio: cave_sandbox_{code}") if code else done.stderr == ""


def test_a_usage_mistake_does_not_pass_for_the_commands_status():
    done = cli_here("run", "--timeout", "5s", "true")
    assert done.exit_code == 125 and "number of seconds" in done.stderr


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["cat", "here.sh"], "without 'here.sh'"),
        (["./here.sh"], "without './here.sh'"),
        (["ls -l"], "sh -c"),
    ],
)
def test_a_first_mistake_is_explained(tmp_path, command, words):
    (tmp_path / "here.sh").touch()
    assert words in cli("run", *command, cwd=tmp_path).stderr


@pytest.mark.host_only
def test_json():
    done = cli("run", "--json", "sh", "-c", "printf a; printf b > made; exit 2")
    result = json.loads(done.stdout)
    assert (done.returncode, result["exit_code"], result["stdout"]) == (2, 2, "a")
    assert result["files"] == {"made": "Yg=="}


def test_a_workspace(tmp_path):
    done = cli("run", "--policy", "coding", "--workspace", ".", "touch", "made", cwd=tmp_path)
    assert (done.returncode, done.stderr, os.listdir(tmp_path)) == (0, "", ["made"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_tree(number, marker):
    with started("bash", "-c", STUBBORN, marker) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(number)
        assert (process.wait(20), process.stderr.read(), running(marker)) == (128 + number, b"", [])


@pytest.mark.host_only
def test_a_reader_that_leaves_ends_the_command_quietly(marker):
    with started("--timeout", "20", "yes", marker) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(20), process.stderr.read(), running(marker)) == (141, b"", [])


@pytest.mark.host_only
def test_output_that_cannot_be_written_is_a_failure():
    with open("/dev/full", "wb") as full:
        done = cli("run", "echo", "a", capture_output=False, stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 125
    assert done.stderr.startswith("cavetrio: cave_sandbox_output_unwritable") and "No space" in done.stderr


@pytest.mark.host_only
def test_a_closed_stdin_is_empty():
    with started("cat", launcher=["sh", "-c", 'exec "$@" <&-', "sh"]) as process:
        assert (*process.communicate(timeout=20), process.returncode) == (b"", b"", 0)


def test_an_interactive_shell(terminal, marker):
    with terminal.run("env", "PS1=prompt:", "bash", "--norc") as process:
        assert b"job control" not in terminal.expect("prompt:")
        terminal.type("stty size\n")
        terminal.expect("31 101")
        termios.tcsetwinsize(terminal.master, (40, 120))
        terminal.type("until stty size | grep 120; do sleep 0.01; done\n")
        terminal.expect("40 120")

        terminal.type(f"(exec -a {marker} sleep 60)\n")
        eventually(lambda: running(marker))
        terminal.type("\x1a")
        terminal.expect("Stopped")
        terminal.type("fg\n")
        terminal.expect("sleep 60")
        (job,) = running(marker)
        eventually(lambda: " S " in Path(f"/proc/{job}/stat").read_text())
        terminal.type("\x03")
        eventually(lambda: not running(marker))
        # For longer than Ctrl-C's grace, which a shell outlives.
        terminal.type(f"sleep 0.7; (exec -a {marker} sleep 60) & exit 5\n")
        assert (process.wait(20), running(marker)) == (5, [])
    assert termios.tcgetattr(terminal.slave) == terminal.modes


def test_ctrl_c_ends_a_tree_that_ignores_it(terminal, marker):
    with terminal.run("bash", "-c", STUBBORN, marker) as process:
        terminal.expect("ready")
        terminal.type("\x03")
        assert (process.wait(20), running(marker)) == (130, [])
    assert termios.tcgetattr(terminal.slave) == terminal.modes


@pytest.mark.host_only
def test_a_program_that_cannot_start_leaves_the_terminal_as_it_was(terminal):
    with terminal.run("/usr/bin") as process:
        terminal.expect("it is a folder")
        assert process.wait(20) == 126
    assert termios.tcgetattr(terminal.slave) == terminal.modes


@pytest.mark.host_only
def test_a_redirected_stderr_stays_off_the_terminal(terminal):
    with terminal.run("sh", "-c", "echo error >&2; yes | head -1", stderr=subprocess.PIPE) as process:
        assert (terminal.expect("y\r\n"), process.stderr.read()) == (b"", b"error\n")


@pytest.mark.host_only
def test_all_output_reaches_the_terminal(terminal):
    with terminal.run("seq", "30000") as process:
        assert terminal.expect("30000\r\n").split() == [b"%d" % n for n in range(1, 30000)]
        assert process.wait(20) == 0


@pytest.mark.host_only
def test_a_slow_terminal_loses_nothing(terminal, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("limits: {output: 1KiB}")
    with terminal.run("seq", "50000", options=["--policy", policy]) as process:
        terminal.expect("1\r\n")
        time.sleep(0.5)
        assert terminal.expect("50000\r\n").split() == [b"%d" % n for n in range(2, 50000)]
        assert process.wait(20) == 0


@pytest.mark.host_only
@pytest.mark.parametrize("options", [["--policy", "policy.yaml"], ["--timeout", "1"]])
def test_a_timeout_applies_on_a_terminal(terminal, tmp_path, marker, options):
    (tmp_path / "policy.yaml").write_text("commands: {limits: {timeout: 1s}}")
    with terminal.run("bash", "-c", STUBBORN, marker, options=options, cwd=tmp_path) as process:
        terminal.expect("cavetrio: cave_sandbox_timeout")
        assert (process.wait(20), running(marker)) == (124, [])
    assert termios.tcgetattr(terminal.slave) == terminal.modes


def test_denials_and_lost_files_are_noted_on_a_terminal(terminal, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("subprocesses: [sh, mkdir]")
    script = "mkdir sub; : >sub/made; id; kill $$"
    with terminal.run("sh", "-c", script, options=["--policy", policy]) as process:
        terminal.expect("cavetrio: the policy refused exec")
        terminal.expect("the temporary workspace held sub/made.")
        assert process.wait(20) == 143


def test_a_command_that_may_not_fork_gets_a_terminal(terminal, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("subprocesses: false")
    with terminal.run("sh", "-c", "test -t 0 && : >made", options=["--policy", policy]) as process:
        terminal.expect("the temporary workspace held made.")
        assert process.wait(20) == 0


@pytest.mark.host_only
def test_the_commands_terminal_has_our_modes(terminal):
    terminal.modes[6][termios.VERASE] = b"\x08"
    termios.tcsetattr(terminal.slave, termios.TCSANOW, terminal.modes)
    with terminal.run("sh", "-c", "echo ready; read _; stty -a") as process:
        terminal.expect("ready")
        terminal.type("\n")
        terminal.expect(" erase = ^H")
        assert process.wait(20) == 0


@pytest.mark.host_only
def test_a_signal_ends_it_while_the_terminal_is_stalled(terminal, marker):
    with terminal.run("yes", marker) as process:
        terminal.expect(marker)
        process.terminate()
        assert (process.wait(20), running(marker)) == (143, [])
    assert termios.tcgetattr(terminal.slave) == terminal.modes


@pytest.mark.parametrize("is_piped", [False, True])
def test_a_command_cannot_type_into_the_hosts_terminal(terminal, is_piped):
    code = """
import fcntl, os, termios
for target in (0, 1, 2, "/dev/tty"):
    try:
        fcntl.ioctl(os.open(target, os.O_RDWR) if target == "/dev/tty" else target, termios.TIOCSTI, b"\\n")
    except OSError:
        os.write(2, b"refused ")
os.write(2, b"terminal=%d." % os.isatty(0))
"""
    streams = {"stdout": subprocess.DEVNULL} if is_piped else {}
    with terminal.run(sys.executable, "-c", code, **streams) as process:
        terminal.expect(f"{'refused ' * 4}terminal={int(not is_piped)}.")
        assert process.wait(20) == 0
    assert not select.select([terminal.slave], [], [], 0)[0]
