"""`cavetrio call` and `cavetrio tools`."""

import json
import signal
import subprocess

import pytest

from tests.support import CLI, cli, cli_here, eventually, running, write_files

pytestmark = pytest.mark.host_only
TOOLS = '''
import ctypes, os, time
from cavetrio import ToolError, tool

@tool
def echo(value, times: int = 1):
    """Say it
    \\x1b[31magain.

    Args:
        times: How often.
    """
    print("echoing \\x1b]0;title\\x07")
    return value

@tool(effect="write")
def save():
    open("out.txt", "w").write(os.environ["TEXT"])

@tool
def fail():
    print("so far")
    raise ToolError("own_code", "no good")

@tool
def hang(backwards: str = "a"):
    ctypes.CDLL(None).prctl(15, backwards[::-1].encode(), 0, 0, 0)
    time.sleep(60)
'''


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("cli"), {"tools.py": TOOLS}) / "tools.py"


def test_stdout_holds_the_value_alone_and_nothing_steers_the_terminal(entry):
    value = ["é\x1b[2J\x9b", 10**30]
    done = cli("call", entry, "echo", json.dumps({"value": value}))
    assert (done.returncode, json.loads(done.stdout)) == (0, value)
    assert done.stderr == "echoing \\x1b]0;title\\x07\n"
    assert done.stdout.rstrip().isprintable()


def test_parameters_from_a_file_with_a_byte_order_mark(entry):
    assert cli_here("call", entry, "echo", "-", input='\ufeff{"value": 1}\r\n\r\n').stdout == "1\n"


def test_files_are_kept_shown_or_mentioned(entry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call = ("call", entry, "save", "--env", "TEXT=a=b")
    assert "out.txt" in cli_here(*call).stderr
    assert json.loads(cli_here(*call, "--json").stdout)["files"] == {"out.txt": "YT1i"}
    write_files(tmp_path, {"policy.yaml": "filesystem: {workspaces: [.]}", "work/a": ""})
    done = cli_here(*call, "--policy", "policy.yaml", "--workspace", "work")
    assert (done.stderr, (tmp_path / "work/out.txt").read_text()) == ("", "a=b")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["fail"], 1, "so far\ncavetrio: own_code: no good"),
        (["ecoh"], 2, "Did you mean 'echo'?"),
        (["echo", "{value: 1}"], 2, "not valid JSON"),
        (["echo", "[1]"], 2, "one JSON object"),
        (["hang", "--timeout", "0.05"], 2, "cave_sandbox_timeout"),
        (["echo", "--secret", "NOT_SET=value"], 2, "$NOT_SET,"),
    ],
)
def test_failures(entry, arguments, status, words):
    done = cli_here("call", entry, *arguments)
    assert (done.exit_code, done.stdout) == (status, "")
    assert words in done.stderr
    assert "/cavetrio/cli/" not in done.stderr


def test_a_failure_as_json(entry):
    done = cli_here("call", entry, "fail", "--json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["error"]["code"], report["stdout"]) == (1, "own_code", "so far\n")


def test_a_signal_ends_the_call_first(entry, marker):
    with subprocess.Popen([*CLI, "call", entry, "hang", json.dumps({"backwards": marker[::-1]})]) as host:
        try:
            eventually(lambda: running(marker))
            host.terminate()
            assert (host.wait(20), running(marker)) == (128 + signal.SIGTERM, [])
        finally:
            host.kill()


def test_tools_are_listed(entry):
    assert cli_here("tools", entry).stdout.splitlines()[:3] == [
        "echo(value, [times])",
        "    Say it \\x1b[31magain.",
        "save()  (write)",
    ]
    first = json.loads(cli_here("tools", entry, "--json").stdout)[0]
    assert (first["name"], first["input_schema"]["required"]) == ("echo", ["value"])
    assert first["description"].endswith("Args:\n    times: How often.")
    assert first["input_schema"]["properties"]["times"]["description"] == "How often."


def test_a_project_that_hides_a_module_which_the_docstring_parser_needs_still_opens(tmp_path):
    write_files(tmp_path, {"tools.py": "import textwrap\n" + TOOLS, "textwrap.py": ""})
    first = json.loads(cli_here("tools", tmp_path / "tools.py", "--json").stdout)[0]
    assert first["description"].endswith("times: How often.")


def test_an_entry_that_exits_as_it_loads_shows_what_it_printed(tmp_path):
    write_files(tmp_path, {"tools.py": "import sys; print('usage: tools FILE'); sys.exit(2)"})
    done = cli_here("tools", tmp_path / "tools.py")
    assert done.exit_code == 2
    assert done.stderr.startswith("usage: tools FILE\ncavetrio: cave_sandbox_import_failed")


@pytest.mark.parametrize(("typed", "meant"), [("rnu", "run"), ("check", "policy check")])
def test_an_unknown_command_gets_the_nearest(typed, meant):
    done = cli_here(typed)
    assert done.exit_code == 2 and f"Did you mean '{meant}'?" in done.stderr
