import base64
import json
import os
import re
import select
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import trio
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters

import cavetrio
from cavetrio.integrations.mcp.server import serve
from cavetrio.integrations.mcp.service import open_service
from tests.support import CLI, LEVEL, descendants, eventually, running, write_files

DOCS = Path(__file__).parents[2] / "docs"
NAME_SELF_AND_HANG = "import ctypes, time; ctypes.CDLL(None).prctl(15, b'{}', 0, 0, 0); time.sleep(60)"


class Connection:
    """The SDK's client, on a thread of its own."""

    def __init__(self, portal, client):
        self.portal, self.client = portal, client

    def tools(self):
        return {tool.name: tool for tool in self.portal.call(self.client.list_tools).tools}

    def start(self, tool, on_progress=None, /, **arguments):
        return self.portal.start_task_soon(self.client.call_tool, tool, arguments, 60, on_progress)

    def call(self, tool, on_progress=None, /, **arguments):
        return self.start(tool, on_progress, **arguments).result()

    def text(self, tool, /, *, is_error=False, **arguments):
        result = self.call(tool, **arguments)
        assert result.is_error == is_error, result
        return result.content[0].text


@contextmanager
def connect(*arguments, mode="auto", cwd=None):
    command = [*CLI[1:], *map(str, arguments)]
    server = StdioServerParameters(command=CLI[0], args=command, env={"CAVETRIO_ISOLATION": LEVEL}, cwd=cwd)
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Client(server, mode=mode)) as client,
    ):
        yield Connection(portal, client)


@pytest.fixture(scope="module")
def server(entry):
    with connect("mcp", entry, "--python", "--commands") as connection:
        yield connection


def test_tools_have_schemas_and_annotations(server):
    tools = server.tools()
    assert tools["word_count"].description.startswith("Count the words of a text.\n\nLetter case matters.")
    assert tools["word_count"].input_schema["properties"]["top"]["description"] == "How many to look at."
    assert tools["word_count"].input_schema["required"] == ["text"]
    assert tools["word_count"].output_schema["additionalProperties"] == {"type": "integer"}
    assert tools["run_python"].input_schema["required"] == ["code"]
    hints = {name: tool.annotations for name, tool in tools.items()}
    assert hints["word_count"].read_only_hint
    assert (hints["points"].read_only_hint, hints["points"].open_world_hint) == (False, False)
    assert hints["echo"].open_world_hint and not hints["run_command"].read_only_hint


WRITES = {"filesystem": {"write": ["out"]}}
ONLINE = {"network": {"allow": ["example.com"]}}
WORKSPACES = {"filesystem": {"workspaces": ["."]}}


@pytest.mark.parametrize(
    ("policy", "options", "is_read_only", "open_worlds"),
    [
        ({}, {}, True, []),
        (WRITES, {}, False, []),
        (WRITES | {"side_effects": False}, {}, True, []),
        (WRITES | {"tools": {"word_count": {"filesystem": {"write": []}}}}, {}, True, []),
        ({"tools": {"word_count": WRITES}}, {}, False, []),
        (WORKSPACES, {}, True, []),
        (WORKSPACES, {"workspace": "."}, False, []),
        (WORKSPACES | {"side_effects": False}, {"workspace": "."}, True, []),
        (ONLINE | {"side_effects": False}, {}, False, ["word_count", "run_python", "run_command"]),
        ({"sessions": ONLINE}, {}, True, ["run_python"]),
        ({"commands": ONLINE}, {}, True, ["run_command"]),
        ({}, {"host_functions": {"ask": lambda: 1}}, False, ["word_count", "run_python"]),
    ],
)
async def test_an_annotation_reassures_only_as_far_as_the_policy_enforces_it(
    entry, tmp_path, monkeypatch, policy, options, is_read_only, open_worlds
):
    monkeypatch.chdir(tmp_path)
    arguments = {"workspace": options.get("workspace"), "env": {}, "timeout": None}
    async with (
        cavetrio.open_sandbox(entry, policy=policy, host_functions=options.get("host_functions")) as box,
        open_service(box, arguments, python=True, commands=True) as service,
    ):
        hints = {name: service.annotations[name] for name in ("word_count", "run_python", "run_command")}
    assert [each["read_only_hint"] for each in hints.values()] == [is_read_only, False, False]
    assert [each["destructive_hint"] for each in hints.values()] == [not is_read_only, True, True]
    assert [name for name, each in hints.items() if each["open_world_hint"]] == open_worlds


def test_a_tool_that_declares_nothing_and_can_write_is_not_offered_as_read_only(entry, tmp_path):
    write_files(tmp_path, {"policy.yaml": "tools: {draw: {filesystem: {write: [out]}}}"})
    with connect("mcp", entry, "--policy", tmp_path / "policy.yaml") as connection:
        tools = connection.tools()
    assert [tools[name].annotations.read_only_hint for name in ("draw", "word_count")] == [False, True]


def test_values_come_as_text_and_as_structured_content(server):
    counted = server.call("word_count", text="a b a")
    assert json.loads(counted.content[0].text) == counted.structured_content == {"a": 2, "b": 1}
    assert server.call("points", count=2).structured_content == {"result": [{"x": 0}, {"x": 1}]}
    assert server.call("evaluate", code="{'n': 10**30}").structured_content == {"n": 10**30}
    assert server.text("echo", config="é" * 300_000) == "é" * 300_000


@pytest.mark.parametrize(
    ("tool", "arguments", "words"),
    [
        ("word_count", {"text": ""}, "Error empty_text: nothing to count"),
        ("word_count", {"txet": "a"}, "Correct the arguments"),
        ("word_cuont", {}, "word_count"),
        ("evaluate", {"code": "1 / 0"}, "ZeroDivisionError: division by zero\n\nTraceback"),
        ("evaluate", {"code": "__import__('os')._exit(3)"}, "exited with status 3"),
        ("evaluate", {"code": "{'n': float('nan')}"}, '{"n": NaN}'),
        ("evaluate", {"code": "{'n': chr(0xD800)}"}, "\\ud800"),
        ("evaluate", {"code": "[1]"}, "not of the type that it declares"),
        ("number", {"code": "None"}, "not of the type that it declares. It was:\nnull"),
        ("evaluate", {"code": "eval('{1: ' * 199 + '0' + '}' * 199)"}, "nested too deeply"),
        ("run_python", {"code": "1 +"}, "SyntaxError"),
        ("run_python", {"source": "1"}, "unknown field `source`"),
        ("run_python", {"code": "1", "timeout": 1e6}, "above the policy's 30s"),
        ("run_command", {"command": "echo oh >&2; exit 3"}, "exit code 3\n\nstderr:\noh"),
        ("run_command", {"command": ["no-such-program"]}, "Check the name"),
        ("run_command", {"command": []}, "cave_sandbox_request_invalid"),
    ],
)
def test_a_failure_is_a_result_for_the_model(server, tool, arguments, words):
    assert words in server.text(tool, is_error=True, **arguments)


def test_a_refused_file_is_named(server, tmp_path):
    (canary := tmp_path / "canary").write_text("private")
    text = server.text("run_python", is_error=True, code=f"open({str(canary)!r}).read()")
    assert f"refused:\n- read {str(canary)!r}" in text


def test_python_and_commands_share_state_that_outlasts_a_limit(server):
    assert server.text("run_python", code="total = 40") == "(no output)"
    assert "exit code 0" in server.text("run_command", command="cat > in.txt", stdin="2")
    text = server.text("run_python", is_error=True, code="total = 0\nwhile True: pass", timeout=0.05)
    assert "cave_sandbox_timeout" in text and "variables are as they were" in text
    code = "print('hi'); total + int(open('in.txt').read())"
    assert server.text("run_python", code=code) == "42\n\nstdout:\nhi"


def test_what_a_command_leaves_running_serves_later_calls(server):
    server.text("run_command", command="mkfifo ask answer; (read word <ask; echo $word$word >answer) &")
    code = "print('ab', file=open('ask', 'w'), flush=True); open('answer').read()"
    assert server.text("run_python", code=code) == "'abab\\n'"


async def test_python_has_started_before_the_first_call():
    arguments, records = {"workspace": None, "env": {}, "timeout": None}, []
    for python in (False, True):
        async with (
            cavetrio.open_sandbox(audit=records.append) as box,
            open_service(box, arguments, python=python, commands=True),
        ):
            assert [each["kind"] for each in records] == ["step"] * python


def test_the_model_hears_when_a_step_was_interrupted_and_not_rolled_back(server):
    server.text("run_python", code="log = open('log.txt', 'w'); stage = 1")
    code = "stage = 2; log.write('a'); log.flush()\nwhile True: pass"
    text = server.text("run_python", is_error=True, code=code, timeout=1)
    assert "interrupted rather than rolled back" in text and "as they were" not in text
    assert server.text("run_python", code="log.close(); stage") == "2"


def test_images_get_through(server):
    image = server.call("draw").content[1]
    assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", b"\x89PNG\r\n\x1a\npixels")
    code = "class Photo:\n  def _repr_jpeg_(self): return b'\\xff\\xd8\\xff!'\nPhoto()"
    image = server.call("run_python", code=code).content[1]
    assert (image.mime_type, base64.b64decode(image.data)) == ("image/jpeg", b"\xff\xd8\xff!")


def test_progress_gets_through_and_always_grows(server):
    reports = []

    async def on_progress(*report):
        reports.append(report)

    assert not server.call("report", on_progress).is_error
    eventually(lambda: len(reports) == 6)
    assert reports == [
        (1, 2, "half"),
        (1.001, None, "only words"),
        (1.002, None, "odd \\ud800"),
        (2, 2, None),
        (1e17, None, None),
        (1e17 + 16, None, None),
    ]
    result = server.call("run_python", on_progress, code="import cavetrio; cavetrio.progress(3, 4); 5")
    eventually(lambda: reports[6:] == [(3, 4, None)])
    assert result.content[0].text == "5"


@pytest.mark.parametrize("tool", ["hang", "run_python", "run_command"])
def test_cancelling_a_request_kills_its_worker(server, tool, marker):
    server.call("run_python", code="kept = 1")
    code = NAME_SELF_AND_HANG.format(marker)
    arguments = {
        "hang": {"marker": marker},
        "run_python": {"code": f"kept = 2; {code}"},
        "run_command": {"command": [sys.executable, "-c", code]},
    }
    request = server.start(tool, **arguments[tool])
    eventually(lambda: running(marker))
    assert server.text("word_count", text="meanwhile") == '{"meanwhile": 1}'
    request.cancel()
    eventually(lambda: not running(marker))
    assert server.text("run_python", code="kept") == "1"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    files = {"repos/app/README": "", "policy.yaml": "filesystem: {workspaces: [repos]}"}
    return write_files(tmp_path_factory.mktemp("project"), files)


@pytest.fixture(scope="module")
def workbench(project):
    """A server with no entry, and a client of an older protocol."""
    options = ("--policy", "policy.yaml", "--workspace", "repos/app", "--env", "WORD=hello")
    with connect("mcp", *options, mode="legacy", cwd=project) as connection:
        yield connection


def test_with_no_entry_it_serves_a_workspace_and_replaces_a_lost_session(workbench, project, marker):
    assert list(workbench.tools()) == ["run_python", "run_command"]
    workbench.text("run_command", command="echo $WORD > out.txt")
    assert (project / "repos/app/out.txt").read_text() == "hello\n"
    workbench.text("run_command", command=f"(exec -a {marker} sleep 60) &")
    (job,) = eventually(lambda: running(marker))

    def save_state():
        before = set(descendants())
        workbench.text("run_python", code="kept = 1")
        return max(eventually(lambda: set(running("cavetrio-saved")) & set(descendants()) - before))

    def times_told(words):
        steps = ("import os; os._exit(0)", "kept")  # the loss may come to light in either
        return sum(words in workbench.text("run_python", is_error=True, code=code) for code in steps)

    os.kill(save_state(), signal.SIGKILL)
    assert times_told("its variables and imports are gone") == 1
    assert running(marker) == [job]
    line = [job]
    while line[-1] != os.getpid():
        line.append(int(Path(f"/proc/{line[-1]}/stat").read_text().rpartition(")")[2].split()[1]))
    *beneath, keeper, _server, _this = line
    with ExitStack() as stack:
        handles = [stack.enter_context(open(os.pidfd_open(pid), "rb", 0)) for pid in beneath]
        os.kill(keeper, signal.SIGKILL)
        # The session lasts until its cell has gone, which is some time after its jobs have.
        assert all(select.select([handle], [], [], 20)[0] for handle in handles)
    assert times_told("starts afresh") == 1
    assert workbench.text("run_python", code="open('out.txt').read()") == "'hello\\n'"


def test_progress_and_cancellation_under_an_older_protocol(workbench, marker):
    reports = []

    async def on_progress(*report):
        reports.append(report)

    code = "import cavetrio; cavetrio.progress(1); " + NAME_SELF_AND_HANG.format(marker)
    request = workbench.start("run_python", on_progress, code=code)
    eventually(lambda: reports and running(marker))
    request.cancel()
    eventually(lambda: not running(marker))


@pytest.mark.parametrize(("ending", "status"), [("the client dies", 0), ("SIGTERM", 143)])
def test_the_configuration_on_the_page_works_and_leaves_nothing_running(entry, marker, ending, status):
    (text,) = re.findall(r"```json\n(.*?)```", (DOCS / "mcp.md").read_text(), re.DOTALL)
    command = [*CLI, *json.loads(text)["mcpServers"]["sandbox"]["args"]]
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    step = {"name": "run_python", "arguments": {"code": NAME_SELF_AND_HANG.format(marker)}}
    messages = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": "hang", "arguments": {"marker": marker}}},
        {"id": 3, "method": "tools/call", "params": step},
        {"id": 4, "method": "tools/call", "params": {"name": "run_command"}},
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=entry.parent, text=True, **pipes) as server:
        try:
            lines = (json.dumps({"jsonrpc": "2.0", **each}) + "\r\n\r\n" for each in messages)
            print("\ufeff", *lines, sep="", end="", file=server.stdin, flush=True)
            assert json.loads(server.stdout.readline())["result"]["serverInfo"]["name"] == "cavetrio"
            assert "cave_sandbox_unknown_tool" in server.stdout.readline()
            eventually(lambda: len(running(marker)) == 2)
            family = descendants(server.pid)
            if ending == "SIGTERM":
                server.send_signal(signal.SIGTERM)
            else:
                server.stdout.close()
                server.stdin.close()
            assert server.wait(20) == status
        finally:
            server.kill()
        assert server.stderr.read() == ""
    assert [pid for pid in family if Path(f"/proc/{pid}").exists()] == []


def test_an_endless_message_ends_the_connection(tmp_path):
    stdin = os.dup(0)
    with open(tmp_path / "message", "w+") as endless, open(stdin):
        endless.truncate((64 << 20) + 1)
        os.dup2(endless.fileno(), 0)
        try:
            with pytest.raises(cavetrio.LimitExceeded, match="cave_sandbox_input_limit"):
                trio.run(serve, None)
        finally:
            os.dup2(stdin, 0)


def test_what_the_model_could_not_correct_is_refused_at_the_start(tmp_path):
    (entry := tmp_path / "clash.py").write_text("import cavetrio\n@cavetrio.tool\ndef run_python(): pass")
    usual = {"workspace": None, "env": {}, "timeout": 5}

    async def start(box, python=False, **changes):
        async with open_service(box, usual | changes, python=python, commands=False) as service:
            return list(service.tools)

    async def main():
        async with cavetrio.open_sandbox(entry) as box:
            assert await start(box) == ["run_python"]
            for changes, words in [
                ({"python": True}, "named run_python"),
                ({"workspace": tmp_path}, "workspace"),
                ({"timeout": 1e6}, "above the policy's"),
                ({"env": {"": "a"}}, "variable"),
            ]:
                with pytest.raises(cavetrio.SandboxError, match=words):
                    await start(box, **changes)

    trio.run(main)


@pytest.mark.parametrize(
    ("flag", "words"), [("--commands", "pip install 'cavetrio[mcp]'"), ("--no-commands", "nothing to serve")]
)
def test_a_bad_start_is_reported_to_the_user(flag, words):
    code = "import sys; sys.modules['mcp'] = None; from cavetrio.__main__ import start; start()"
    done = subprocess.run(
        [sys.executable, "-c", code, "mcp", "--no-python", flag], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr and "Traceback" not in done.stderr
