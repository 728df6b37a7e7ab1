"""Whatever a worker sends, the host neither crashes, hangs nor swells."""

import json
import pickle
import random
import threading
import tracemalloc

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import cavetrio
from cavetrio.egress import Redactor
from cavetrio.wire.frames import BrokenFrame, FrameReader, OversizedFrame, frame, weight
from tests.support import snippet, write_files
from tests.trust.harness import EFFORT

pytestmark = pytest.mark.host_only
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=50 * EFFORT)
FAILURE = {"code": None, "exception": "E", "message": "m", "traceback": "t", "paths": [[13, "/etc/x"]]}
STEP = {"text": "1", "displays": [{"text/plain": "1"}], "value": 1, "cut": []}
GENUINE = [
    {"type": "started"},
    {"type": "progress", "done": 1, "total": 2, "text": "a"},
    {"type": "host_call", "name": "repeat", "args": [2], "kwargs": {}},
    {"type": "value", **STEP},
    {"type": "raised", **FAILURE, **STEP},
    {"type": "import_failed", **FAILURE},
    {"type": "unsendable", "message": "m"},
    {"type": "refused", "reason": "files", "message": "m"},
    {"type": "saved", "steps": 1, "obstacle": None},
    {"type": "exited", "code": 0, "alone": True, "cpu": 0, "peak": 0},
    {"type": "tools", "tools": {}},
]
ODD = [
    *(None, True, -1, 0, 1 << 70, 10**400, float("nan"), float("-inf"), [], {}, [[]], {"": {}}, [None]),
    *(
        "",
        "\0",
        "\ud800",
        "\x1b[2J",
        "{0}%s",
        "a" * 9000,
        "/" * 9000,
        "cave_sandbox_timeout",
        "repeat",
        "value",
    ),
    *([[2, "\0"]], [[13, "/\ud800"]], [[1 << 70, "/"]], [[2, ""]], [[30, "/" + "a" * 4000]], [[True, "/"]]),
    *('  File "', '  File "\n[Errno ', ["value", "text", 3], {"count": []}, {"\ud800": 1}),
]
# Only the host can find that a limit was passed, or that the sandbox has closed.
A_WORKER_CAN_CAUSE = {
    "cave_sandbox_" + name
    for name in (
        *("failed", "tool_failed", "import_failed", "invalid_output", "output_limit"),
        *("result_not_serializable", "request_invalid", "unknown_tool", "session_lost"),
    )
}
SEND = "import os; os.write(3, bytes.fromhex(data)); os._exit(0)"


def repeat(count: int) -> str:
    return "a" * min(max(count, 0), 4 << 20)


def framed(message):
    return frame(json.dumps(message).encode())


def hostile_bytes(chance):
    data = bytearray()
    for _ in range(chance.randint(1, 3)):
        message = dict(chance.choice(GENUINE[3:5] if chance.random() < 0.4 else GENUINE))
        for name in chance.choices(list(message), k=chance.randint(0, 2)):
            message[name] = chance.choice(ODD)
        if chance.random() < 0.1:
            del message[chance.choice(list(message))]
        data += framed(message)
    while data and chance.random() < 0.25:
        at = chance.randrange(len(data))
        data[at : at + chance.choice([0, 1, 1, 1 << 20])] = chance.randbytes(chance.randint(0, 2))
    return bytes(data)


def ending_of(call):
    try:
        result = call()
    except cavetrio.SandboxError as error:
        assert error.code in A_WORKER_CAN_CAUSE or not error.code.startswith("cave_"), error
        assert error.hint
        assert pickle.loads(pickle.dumps(error)).code == error.code
        return error.code
    assert isinstance(result.text, str | None)
    return None


@pytest.fixture(scope="module")
def box(snippet_entry):
    with cavetrio.open_sandbox_sync(snippet_entry, host_functions={"repeat": repeat}) as box:
        yield box


def frames_of(pieces, limit):
    reader, found = FrameReader(), []
    try:
        for piece in pieces:
            reader.feed(piece)
            while (body := reader.next_frame(limit)) is not None:
                assert len(body) <= limit
                found.append(body)
    except (BrokenFrame, OversizedFrame) as error:
        found.append(type(error))
    return found


def test_frames_are_the_same_however_they_are_cut():
    chance = random.Random(1)
    for _ in range(2000 * EFFORT):
        data, size = hostile_bytes(chance), chance.randint(1, 90)
        pieces = [data[at : at + size] for at in range(0, len(data), size)]
        assert frames_of(pieces, 5000) == frames_of([data], 5000)


def count_containers(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + sum(map(count_containers, value.values() if isinstance(value, dict) else value))


@seeded
@given(
    st.recursive(
        texts := st.text('[]{}"\\', max_size=5), lambda inner: st.lists(inner) | st.dictionaries(texts, inner)
    )
)
def test_lists_and_dicts_are_counted_whatever_strings_hold(value):
    value = [value, [[]] * 100]
    body, size = json.dumps(value).encode(), 16 * count_containers(value)
    assert weight(body) == max(size, len(body))


def test_a_call_sends_hostile_frames(box):
    chance = random.Random(2)
    endings = {
        ending_of(lambda: snippet(box, SEND, given={"data": hostile_bytes(chance).hex()}))
        for _ in range(300 * EFFORT)
    }
    assert endings > {None, "cave_sandbox_tool_failed", "cave_sandbox_invalid_output", "cave_sandbox_failed"}
    assert snippet(box, "result = 1").value == 1


def test_a_step_sends_hostile_frames(box):
    chance, endings = random.Random(3), set()
    for _ in range(20 * EFFORT):
        with box.session() as python:
            for _ in range(4):
                code = f"data = {hostile_bytes(chance).hex()!r}; {SEND}"
                endings.add(ending_of(lambda code=code: python.exec(code)))
    assert endings > {None, "cave_sandbox_tool_failed", "cave_sandbox_invalid_output"}


@pytest.mark.parametrize("timeout", [float("nan"), -1, True])
def test_an_entry_describes_a_tool_with_a_timeout_that_is_no_time(tmp_path, timeout):
    tool = {
        "description": "",
        "input_schema": {},
        "output_schema": None,
        "effect": "read",
        "timeout": timeout,
    }
    data = framed({"type": "tools", "tools": {"odd": tool}})
    entry = write_files(
        tmp_path, {"tools.py": f"import os; os.write(3, {data!r}); os.read(3, 9); os.read(3, 9)"}
    )
    with pytest.raises(cavetrio.WorkerFailed, match="cave_sandbox_invalid_output"):
        cavetrio.open_sandbox_sync(entry / "tools.py").close()


def test_a_worker_asks_again_before_it_has_read_an_answer(box):
    question = framed({"type": "host_call", "name": "repeat", "args": [4 << 20], "kwargs": {}})
    code = f"""
    import os, time
    for _ in range(20):
        os.write(3, {question!r})
        os.read(3, 100_000)
        time.sleep(0.02)
    """
    assert ending_of(lambda: snippet(box, code)) == "cave_sandbox_invalid_output"


@pytest.mark.parametrize("unit", ["[]", "{}", "[[[[[[[[]]]]]]]]", '{"":{"":{}}}'])
def test_a_frame_of_millions_of_containers_is_refused_before_it_is_decoded(box, unit):
    code = """
    import socket
    body = b'{"type":"value","value":[%b0]}' % ((unit + ",").encode() * (16_000_000 // (len(unit) + 1)))
    socket.socket(fileno=3).sendall(len(body).to_bytes(4) + body)
    """
    tracemalloc.start()
    try:
        with pytest.raises(cavetrio.LimitExceeded, match="lists and dicts"):
            snippet(box, code, given={"unit": unit})
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


def test_a_table_and_a_text_of_brackets_arrive(box):
    assert snippet(box, "result = [[1, 2]] * 200_000").value == [[1, 2]] * 200_000
    assert snippet(box, "result = ']}' * 2_000_000").value == "]}" * 2_000_000


def test_a_steps_value_of_too_many_containers_is_cut():
    with cavetrio.open_sandbox_sync(policy={"limits": {"message": "1MiB"}}) as box, box.session() as python:
        assert "value" in python.exec("[[]] * 100_000").truncated


async def test_the_loop_runs_while_a_secret_is_masked_in_a_large_value(snippet_entry, monkeypatch):
    threads, mask = set(), Redactor.redact_text
    monkeypatch.setattr(
        Redactor, "redact_text", lambda *given: threads.add(threading.get_ident()) or mask(*given)
    )
    options = {"policy": {"credentials": {"KEY": {"expose": True}}}, "secrets": {"KEY": "sk-q7Zr2x"}}
    async with cavetrio.open_sandbox(snippet_entry, **options) as box:
        threads.clear()
        result = await snippet(box, "import os; result = [os.environ['KEY']] * 20_000")
    assert set(result.value) == {"*********"} and len(result.value) == 20_000
    assert threading.get_ident() not in threads


async def test_an_endless_flood_of_frames_does_not_hold_off_the_timeout(snippet_entry):
    code = f"import os\nwhile True: os.write(3, {framed(GENUINE[1])!r} * 1000)"
    async with cavetrio.open_sandbox(snippet_entry) as box:
        with trio.fail_after(20), pytest.raises(cavetrio.LimitExceeded, match="cave_sandbox_timeout"):
            await snippet(box, code, timeout=0.2)
