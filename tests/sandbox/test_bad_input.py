"""Each mistake gets its own code, a message that names it and a hint. And the next call works."""

import pytest

import cavetrio
from cavetrio import CallRefused, LimitExceeded, PolicyError, ToolFailed, WorkerFailed
from tests.support import SNIPPET_TOOL, snippet, write_files

TOOLS = """
import dataclasses
from cavetrio import tool

@dataclasses.dataclass
class Line:
    qty: int

@tool
def word_count(text: str, lines: list[Line] = ()):
    return len(text.split())
"""
INVALID = "cave_sandbox_request_invalid"


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("bad"), {"tools.py": TOOLS + SNIPPET_TOOL})
    policy = {"limits": {"output": "64KiB", "message": "256KiB"}}
    with cavetrio.open_sandbox_sync(folder / "tools.py", policy=policy) as box:
        yield box


def check(caught, code, words):
    assert caught.value.code == code
    assert words in str(caught.value)
    assert caught.value.hint


def check_next_call(box):
    result = box.call("word_count", {"text": "a b"})
    assert (result.value, result.stdout, result.stderr) == (2, b"", b"")


@pytest.mark.parametrize(
    ("name", "params", "code", "words"),
    [
        ("wordcount", {}, "cave_sandbox_unknown_tool", "Did you mean 'word_count'?"),
        ("zzz", {}, "cave_sandbox_unknown_tool", "word_count, snippet"),
        (None, {}, "cave_sandbox_unknown_tool", "None"),
        ("word_count", {}, INVALID, "text: missing"),
        ("word_count", {"txt": "a"}, INVALID, "did you mean 'text'?"),
        ("word_count", {"text": 3}, INVALID, "text: expected string"),
        ("word_count", {"text": "", "lines": [{"qty": 1}, {"qty": "2"}]}, INVALID, "lines[1].qty"),
        ("word_count", {"text": object()}, INVALID, "text"),
        ("word_count", '{"text": "a"}', INVALID, "str"),
    ],
)
def test_a_wrong_request(box, name, params, code, words):
    with pytest.raises(CallRefused) as caught:
        box.call(name, params)
    check(caught, code, words)
    check_next_call(box)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), "5", True])
def test_a_wrong_timeout(box, timeout):
    with pytest.raises(CallRefused) as caught:
        box.call("word_count", {"text": ""}, timeout=timeout)
    check(caught, INVALID, "timeout=")


def test_a_request_that_is_too_large(box):
    assert box.call("word_count", {"text": "a " * 100_000}).value == 100_000
    with pytest.raises(LimitExceeded) as caught:
        box.call("word_count", {"text": "a " * 200_000})
    check(caught, "cave_sandbox_input_limit", "limits.message")
    check_next_call(box)


FAILED, BROKEN = "cave_sandbox_failed", "cave_sandbox_invalid_output"
RAISED, UNSENDABLE = "cave_sandbox_tool_failed", "cave_sandbox_result_not_serializable"
FRAME = "os.write(3, len(body).to_bytes(4) + body); time.sleep(60)"


@pytest.mark.parametrize(
    ("source", "kind", "code", "words"),
    [
        ("import ctypes; ctypes.string_at(0)", WorkerFailed, FAILED, "SIGSEGV"),
        ("os.abort()", WorkerFailed, FAILED, "SIGABRT"),
        ("sys.exit(3)", WorkerFailed, FAILED, "status 3"),
        ("sys.exit()", WorkerFailed, FAILED, "status 0"),
        ("os._exit(4)", WorkerFailed, FAILED, "status 4"),
        ("os.write(3, b'rubbish, and more rubbish')", WorkerFailed, BROKEN, "rubbish"),
        ("os.write(3, b'x')", WorkerFailed, BROKEN, "escriptor 3"),
        ("for _ in range(1000): os.write(3, bytes(65536))", WorkerFailed, BROKEN, "escriptor 3"),
        ("os.write(3, b'\\0\\0'); os._exit(0)", WorkerFailed, BROKEN, "middle of a frame"),
        ('body = b\'{"type":"value"\'; ' + FRAME, WorkerFailed, BROKEN, "JSON"),
        ('body = b\'{"type":"value"}\'; ' + FRAME, WorkerFailed, BROKEN, "value"),
        ("body = b'{\"type\":[]}'; " + FRAME, WorkerFailed, BROKEN, "out of place"),
        ("body = b'{\"type\":' + b'[' * 100_000; " + FRAME, WorkerFailed, BROKEN, "broken frame"),
        ("result = {'a': [object()]}", ToolFailed, UNSENDABLE, "a[0]"),
        ("result = []; result.append(result)", ToolFailed, UNSENDABLE, "result"),
        ("result = 'x' * 300_000", LimitExceeded, "cave_sandbox_output_limit", "limits.message"),
        ("raise KeyboardInterrupt", ToolFailed, RAISED, "KeyboardInterrupt"),
        ("raise ValueError('x' * 10_000_000)", ToolFailed, RAISED, "[...]"),
        ("raise ValueError('\\udcff\\U0001f600' * 100_000)", ToolFailed, RAISED, "[...]"),
        ("def again(): again()\nagain()", ToolFailed, RAISED, "RecursionError"),
        ("class Mute(Exception): __str__ = None\nraise Mute", ToolFailed, RAISED, "Mute"),
        ("class Odd(Exception): __notes__ = property(lambda _: 1 / 0)\nraise Odd", ToolFailed, RAISED, "Odd"),
        ("class Odd(Exception): __str__ = sys.exit\nraise Odd", ToolFailed, RAISED, "Odd"),
        ("raise ExceptionGroup('two', [KeyError('a'), OSError('b')])", ToolFailed, RAISED, "KeyError: 'a'"),
        ("open('data.csv')", ToolFailed, RAISED, "starts at the workspace"),
        ("import no_such_module", ToolFailed, RAISED, "sources.include"),
        ("input()", ToolFailed, RAISED, "EOFError"),
    ],
)
def test_a_tool_that_goes_wrong(box, source, kind, code, words):
    with pytest.raises(kind) as caught:
        snippet(box, f"import os, sys, time\nprint('so far')\n{source}", timeout=20)
    check(caught, code, words)
    assert caught.value.result.stdout.startswith(b"so far\n")
    check_next_call(box)


@pytest.mark.parametrize("source", ["os.close(3)", "os.dup2(1, 3)"])
def test_a_tool_that_takes_away_its_channel(box, source):
    with pytest.raises(WorkerFailed) as caught:
        snippet(box, f"import os; {source}")
    check(caught, FAILED, "status 1")
    assert b"descriptor 3" in caught.value.result.stderr
    check_next_call(box)


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_flood_of_output_is_cut_and_flagged(box, stream):
    result = snippet(box, f"import sys\nfor _ in range(50): sys.{stream}.write('x' * 1_000_000)\nresult = 1")
    assert (result.value, getattr(result, stream), result.truncated) == (1, b"x" * 65536, (stream,))
    check_next_call(box)


def test_a_flood_does_not_hold_off_the_timeout(box):
    flood = "import os, time\nend = time.time() + 30\nwhile time.time() < end: os.write(1, bytes(4096))"
    with pytest.raises(LimitExceeded) as caught:
        snippet(box, flood, timeout=0.1)
    check(caught, "cave_sandbox_timeout", "0.1s")
    check_next_call(box)


@pytest.mark.parametrize(
    "source", ["sys.stdout.close()", "os.close(1); os.close(2)", "sys.stdout = sys.stderr = None"]
)
def test_a_tool_that_closes_its_output_still_answers(box, source):
    assert snippet(box, f"import os, sys; {source}; result = 1").value == 1


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("x = 1\ndef broken(:", 'tools.py", line 2'),
        ("import os\nos.environ['API_KEY']", "the policy's env"),
        ("import sys; sys.exit(2)", "__main__"),
        ("import os; os._exit(2)", "status 2"),
        ("import os; os.abort()", "SIGABRT"),
        ("open(__file__ + '.txt')", "filesystem: {read:"),
        ("from cavetrio import tool\n@tool\ndef counting(): yield 1", "counting() is a generator"),
        ("from cavetrio import tool\n@tool(effect='wirte')\ndef saving(): ...", "'wirte'"),
        ("from cavetrio import tool\n@tool\ndef odd(x: 'Nowhere'): ...", "parameter 'x' of odd()"),
    ],
)
def test_an_entry_that_does_not_import(tmp_path, source, words):
    write_files(tmp_path, {"tools.py": source, "tools.py.txt": ""})
    with pytest.raises(WorkerFailed) as caught:
        cavetrio.open_sandbox_sync(tmp_path / "tools.py")
    check(caught, "cave_sandbox_import_failed", words)


def test_an_entry_that_never_finishes_importing(tmp_path):
    write_files(tmp_path, {"tools.py": "import time; time.sleep(60)"})
    with pytest.raises(LimitExceeded) as caught:
        cavetrio.open_sandbox_sync(tmp_path / "tools.py", policy={"limits": {"timeout": "100ms"}})
    check(caught, "cave_sandbox_timeout", "did not finish importing")


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ({"entry": "missing.py"}, "cave_sandbox_entry_missing", "missing.py"),
        ({"policy": "missing.yaml"}, "cave_sandbox_profile_missing", "missing.yaml"),
        ({"policy": "strcit"}, "cave_sandbox_profile_missing", "strict"),
        ({"policy": {"network": True}}, "cave_sandbox_network_egress_unbounded", "network"),
        ({"policy": {"filesytem": {}}}, "cave_sandbox_profile_invalid", "filesystem"),
        ({"policy": {"tools": {"snipet": {}}}}, "cave_sandbox_profile_invalid", "Did you mean 'snippet'?"),
    ],
)
@pytest.mark.host_only
def test_a_sandbox_that_cannot_open(snippet_entry, options, code, words):
    with pytest.raises(PolicyError) as caught:
        cavetrio.open_sandbox_sync(**{"entry": snippet_entry} | options)
    check(caught, code, words)
