"""Tools, calls, results and failures, as a host sees them."""

import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import jsonschema
import pytest

import cavetrio
from tests.support import LEVEL, SNIPPET_TOOL, eventually, snippet, write_files

TOOLS = '''
import asyncio, dataclasses, datetime, os, sys, time
from cavetrio import ToolError, tool
from in_trio import nap_in_trio
import helper

@tool
def word_count(text: str, top: int = 3) -> dict[str, int]:
    """Count the words
    of a text.

    Case plays no part.
    """
    if not text:
        raise ToolError("empty_text", "nothing to count")
    print("counting")
    print("careful", file=sys.stderr)
    return {word: text.split().count(word) for word in sorted(set(text.split()))[:top]}

@dataclasses.dataclass
class Stay:
    start: datetime.date
    nights: int

@tool(effect="write", timeout=20)
def extend(stay: Stay) -> Stay:
    return Stay(stay.start - datetime.timedelta(1), stay.nights + 1)

@tool
async def nap(fail: bool = False):
    await asyncio.sleep(0)
    return helper.divide(1, not fail)

@tool(timeout=0.05)
def slow():
    time.sleep(60)

@tool
def wait_for_gate(folder: str, name: str):
    open(f"{folder}/{name}", "x").close()
    while not os.path.exists(f"{folder}.gate/open"):
        time.sleep(0.005)
    return name

def not_a_tool(): ...
'''
FILES = {
    "tools.py": TOOLS + SNIPPET_TOOL,
    "helper.py": "def divide(a, b):\n    return a / b\n",
    "in_trio.py": """
        import cavetrio, trio

        @cavetrio.tool
        async def nap_in_trio(fail: bool = False):
            await trio.sleep(0)
            return 1 / (not fail)
    """,
}


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("calls"), FILES) / "tools.py"


@pytest.fixture(scope="module")
def box(entry):
    with cavetrio.open_sandbox_sync(entry) as box:
        yield box


def failure(call, *arguments, **keywords):
    with pytest.raises(cavetrio.SandboxError) as caught:
        call(*arguments, **keywords)
    return caught.value


def test_tools_are_described(box):
    assert {*box.tools} == {"word_count", "extend", "nap", "nap_in_trio", "slow", "wait_for_gate", "snippet"}
    counting, extending = box.tools["word_count"], box.tools["extend"]
    assert counting.description == "Count the words\nof a text.\n\nCase plays no part."
    assert counting.effect == "read"
    assert (extending.effect, extending.timeout, box.isolation) == ("write", 20, LEVEL)
    validator = jsonschema.Draft202012Validator(counting.input_schema)
    assert validator.is_valid({"text": "a"})
    assert not any(map(validator.is_valid, [{}, {"text": 1}, {"text": "a", "other": 1}]))


def test_the_value_comes_apart_from_the_output(box):
    result = box.call("word_count", {"text": "a b a"})
    assert (result.value, result.stdout, result.stderr) == ({"a": 2, "b": 1}, b"counting\n", b"careful\n")
    assert (result.files, result.truncated, result.denials, result.exit_code) == ({}, (), (), None)
    assert min(result.usage.wall_seconds, result.usage.cpu_seconds) > 0
    assert result.usage.peak_memory_bytes > 1 << 20


def test_parameters_are_converted(box):
    result = box.call("extend", {"stay": {"start": "2024-03-01", "nights": 2}})
    assert result.value == {"start": "2024-02-29", "nights": 3}


def test_large_and_odd_values_arrive_unchanged(box):
    given = {"value": ["é\0\udcff" * 500_000, 10**40, float("inf"), {"": None}]}
    assert snippet(box, "result = value", given=given).value == given["value"]


def test_files_go_in_and_come_out(box):
    code = "open('out.txt', 'w').write(open('in/a.txt').read().upper())"
    assert snippet(box, code, files={"in/a.txt": "text"}).files == {"out.txt": b"TEXT"}


@pytest.mark.parametrize(("name", "first_file"), [("nap", "tools.py"), ("nap_in_trio", "in_trio.py")])
def test_async_tools(box, entry, name, first_file):
    assert box.call(name).value == 1
    traceback = failure(box.call, name, {"fail": True}).traceback
    assert traceback.splitlines()[1].startswith(f'  File "{entry.parent / first_file}"')


def test_a_traceback_shows_the_users_own_files_and_lines(box, entry):
    error = failure(box.call, "nap", {"fail": True})
    assert (type(error), error.code) == (cavetrio.ToolFailed, "cave_sandbox_tool_failed")
    assert (error.exception_type, error.message) == (
        "ZeroDivisionError",
        "ZeroDivisionError: division by zero",
    )
    line = TOOLS.splitlines().index("    return helper.divide(1, not fail)") + 1
    assert re.findall(r'File "(.*)", line (\d+)', error.traceback) == [
        (str(entry), str(line)),
        (str(entry.parent / "helper.py"), "2"),
    ]
    assert "return a / b" in str(error)


def test_a_tools_own_code_reaches_the_caller(box):
    error = failure(box.call, "word_count", {"text": ""})
    assert (type(error), error.code, error.message) == (cavetrio.ToolFailed, "empty_text", "nothing to count")
    coded = "class Coded(Exception): code = given\nprint('so far')\nraise Coded"
    assert failure(snippet, box, coded, given={"given": "busy"}).code == "busy"
    error = failure(snippet, box, coded, given={"given": 404})
    assert (error.code, error.message, error.result.stdout) == (
        "cave_sandbox_tool_failed",
        "Coded",
        b"so far\n",
    )


def test_the_lowest_timeout_holds(box):
    assert "within 0.05s" in failure(box.call, "slow", timeout=20).message
    assert "within 0.01s" in failure(box.call, "slow", timeout=0.01).message
    assert failure(box.call, "slow", timeout=31).code == "cave_sandbox_request_invalid"


def test_results_tools_and_errors_pickle(box):
    for value in (box.call("word_count", {"text": "a"}), box.tools["extend"]):
        assert pickle.loads(pickle.dumps(value)) == value
    errors = [failure(box.call, *each) for each in (["nap", {"fail": True}], ["slow"], ["nothing"])]
    for error in (
        *errors,
        failure(cavetrio.open_sandbox_sync, "missing.py"),
        cavetrio.ToolError("own", "why"),
    ):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_threads_share_a_blocking_sandbox(box):
    with ThreadPoolExecutor(12) as pool:
        values = pool.map(lambda n: snippet(box, "result = n", given={"n": n}).value, range(60))
        assert list(values) == list(range(60))


@pytest.mark.host_only
def test_calls_run_at_once_up_to_max_concurrency(run_async, entry, tmp_path):
    arrivals, gate = tmp_path / "calls", tmp_path / "calls.gate"
    policy = {"filesystem": {"write": [str(arrivals), str(gate)]}}
    values = []

    async def call(box, name):
        values.append((await box.call("wait_for_gate", {"folder": str(arrivals), "name": name})).value)

    async def patient_call(box):
        values.append((await snippet(box, "result = 'f'", timeout=1)).value)

    async def host():
        opening = cavetrio.open_sandbox(entry, policy=policy, max_concurrency=3)
        async with opening as box, anyio.create_task_group() as tasks:
            for name in "abcde":
                tasks.start_soon(call, box, name)
            await anyio.to_thread.run_sync(eventually, lambda: len(os.listdir(arrivals)) >= 3)
            tasks.start_soon(patient_call, box)
            await anyio.sleep(1.1)  # past its timeout, whose clock has not started
            assert (len(os.listdir(arrivals)), values) == (3, [])
            (gate / "open").touch()

    run_async(host)
    assert sorted(values) == list("abcdef")


@pytest.mark.parametrize("error", [KeyError("own"), ExceptionGroup("own", [KeyError()]), SystemExit(3)])
@pytest.mark.host_only
def test_an_error_from_the_block_goes_up_as_it_is(run_async, snippet_entry, error):
    async def host():
        with pytest.raises(type(error)) as caught:
            async with cavetrio.open_sandbox(snippet_entry):
                raise error
        assert caught.value is error

    run_async(host)


@pytest.mark.host_only
def test_the_sandboxs_own_errors_are_not_in_groups(run_async, snippet_entry):
    async def host():
        with pytest.raises(cavetrio.ToolFailed):
            async with cavetrio.open_sandbox(snippet_entry) as box:
                await snippet(box, "1 / 0")
        with pytest.raises(cavetrio.PolicyError):
            async with cavetrio.open_sandbox(snippet_entry, policy={"network": True}):
                pass

    run_async(host)


@pytest.mark.host_only
def test_importing_cavetrio_in_a_tool_stays_light(snippet_entry):
    code = "import sys; from cavetrio import tool, ToolError, progress, host; result = list(sys.modules)"
    with cavetrio.open_sandbox_sync(snippet_entry) as box:
        loaded = set(snippet(box, code).value)
    assert "cavetrio.worker.api" in loaded
    assert not loaded & {
        "trio",
        "asyncio",
        "ruamel.yaml",
        "pyseccomp",
        "cavetrio.supervisor",
        "cavetrio.policy",
    }


@pytest.mark.host_only
def test_the_examples_in_the_manual_run(tmp_path):
    """A block that opens with a file's name is that file. The hosts print what their comments say."""
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text()
    blocks = re.findall(r"```(?:python|yaml)\n(.*?)```", manual, re.DOTALL)
    files = {re.match(r"# (\S+\.(?:py|yaml))", block)[1]: block for block in blocks}
    write_files(tmp_path, files)
    hosts = [name for name, text in files.items() if "open_sandbox" in text]
    assert len(hosts) >= 3
    for name in hosts:
        done = subprocess.run(
            [sys.executable, name], cwd=tmp_path, capture_output=True, text=True, timeout=60
        )
        assert (done.stderr, done.stdout.splitlines()) == (
            "",
            re.findall(r"print\(.*\) +# (.*)", files[name]),
        )
