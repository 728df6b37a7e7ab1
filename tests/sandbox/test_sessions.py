import base64
import ctypes.util
import socket
import socketserver
import textwrap
import threading
import time

import anyio
import pytest
import trio

import cavetrio
from cavetrio import CallRefused, LimitExceeded, SandboxError, ToolFailed, WorkerFailed
from tests.sandbox.pages import run_examples
from tests.sandbox.steps import HANG, Canceller, cancel, failure, step
from tests.support import descendants, eventually, running

LIMITS = {"memory": "128MiB", "disk": "4MiB", "processes": 8, "threads": 16, "message": "256KiB"}


@pytest.fixture(scope="module")
def box():
    with cavetrio.open_sandbox_sync(policy={"subprocesses": True, "limits": LIMITS}) as box:
        yield box


@pytest.mark.host_only
def test_the_pages_examples_run(tmp_path):
    run_examples("sessions.md", tmp_path)


def test_variables_and_files_last_and_sessions_share_neither(run_async):
    async def main():
        async with cavetrio.open_sandbox() as box, box.session() as first, box.session() as second:
            assert (await first.exec("x = 20; open('a', 'w').write('hi')")).files == {"a": b"hi"}
            result = await first.exec("print(x); {'x': x + 1}")
            assert (result.value, result.text, result.stdout) == ({"x": 21}, "{'x': 21}", b"20\n")
            assert result.files == {}
            made = await first.run(["sh", "-c", "cat a; echo more > b"])
            assert (made.stdout, made.files) == (b"hi", {"b": b"more\n"})
            assert (await first.exec("open('b').read()")).value == "more\n"
            assert (await second.exec("import os; 'x' in globals(), os.listdir()")).value == [False, []]

    run_async(main)


@pytest.mark.parametrize(
    ("code", "value", "text"),
    [
        ("", None, None),
        ("y = 1", None, None),
        ("'only a string'", "only a string", "'only a string'"),
        ("\ufeffy = 2\r\n\r\ny * 2\r\n", 4, "4"),
        ("0", 0, "0"),
        ("range", None, "<class 'range'>"),
        ("a = []; a.append(a); a", None, "[[...]]"),
        ("class A:\n  def __repr__(self): 1/0\nA()", None, "<A whose repr raised ZeroDivisionError>"),
        ("import asyncio\ntask = asyncio.create_task(asyncio.sleep(0, 7))\nawait task", 7, "7"),
        ("import asyncio\nasyncio.run(asyncio.sleep(0, 8))", 8, "8"),
    ],
)
def test_the_last_expression(python, code, value, text):
    result = python.exec(code)
    assert (result.value, result.text, result.truncated) == (value, text, ())


def test_what_is_too_large_is_named_and_the_rest_arrives(python):
    result = python.exec("display('small'); big = 'x' * 1_000_000; big")
    assert (result.value, set(result.truncated), len(result.displays)) == (None, {"value", "text"}, 1)
    assert python.exec("len(big)").value == 1_000_000


def test_a_generator_is_not_used_up_by_being_shown(python):
    python.exec("numbers = (n for n in range(3)); numbers")
    assert python.exec("list(numbers)").value == [0, 1, 2]


@pytest.mark.parametrize(
    ("code", "exception", "hint", "after"),
    [
        ("x = 2\ndef (", "SyntaxError", "Correct the code", 1),
        ("x = 2; import sys; sys.exit(3)", "SystemExit", "only the step", 2),
        ("x = 2; exit()", "SystemExit", "only the step", 2),
        ("x = 2; input('name? ')", "EOFError", "no keyboard", 2),
        ("x = 2; raise KeyboardInterrupt", "KeyboardInterrupt", "session goes on", 2),
        ("x = 2; import asyncio; await asyncio.sleep(0); 1/0", "ZeroDivisionError", "session goes on", 2),
        ("x = 2\ndef f(): f()\nf()", "RecursionError", "session goes on", 2),
    ],
)
def test_a_step_that_raises_keeps_the_state(python, code, exception, hint, after):
    python.exec("x = 1")
    error = failure(python, code)
    assert (type(error), error.exception_type) == (ToolFailed, exception)
    assert hint in error.hint
    assert "<step 2>" in error.traceback and "cavetrio" not in error.traceback
    assert python.exec("x").value == after


@pytest.mark.parametrize(
    ("source", "code", "wants_keyboard"),
    [
        ("import getpass; getpass.getpass()", "cave_sandbox_tool_failed", True),
        ("import gzip; gzip.decompress(gzip.compress(b'abc')[:-5])", "cave_sandbox_tool_failed", False),
        ("import pickle; pickle.loads(b'')", "cave_sandbox_tool_failed", False),
        ("open('missing')", "cave_sandbox_tool_failed", False),
        ("class Failure(Exception): code = 'e3q8'\nraise Failure", "e3q8", False),
    ],
)
def test_a_hint_fits_the_failure_and_says_that_the_session_goes_on(python, source, code, wants_keyboard):
    error = failure(python, source)
    assert (error.code, "no keyboard" in error.hint) == (code, wants_keyboard)
    assert error.hint.count("The session goes on") == 1


def test_advice_is_not_offered_as_a_rule(python, tmp_path):
    (tmp_path / "a.csv").touch()
    assert "To allow it: filesystem:" in failure(python, f"open('{tmp_path}/a.csv')").hint
    hint = failure(python, "open('/usr/bin/nothing', 'w')").hint
    assert hint.startswith("The policy refused write '/usr/bin/nothing': no rule")


def test_a_refused_step_does_not_run(python):
    python.exec("import os; os.mkdir('folder'); x = 1")
    assert type(failure(python, "x = 2", files={"folder": b""})) is CallRefused
    with pytest.raises(CallRefused, match="of type bytes"):
        python.exec(b"x = 2")
    assert python.exec("x, open('given').read()", files={"given": "a"}).value == [1, "a"]


@pytest.mark.parametrize(
    ("code", "ending", "timeout"),
    [
        ("while True: pass", "timeout", 0.05),
        ("import re; re.match('(a*)*b', 'a' * 60)", "timeout", 0.05),
        ("big = b'x' * (160 << 20)", "memory_limit", None),
        ("kids = [subprocess.Popen(['sleep', '60']) for _ in range(12)]", "process_limit", None),
        (
            "for _ in range(40): threading.Thread(target=time.sleep, args=[60]).start()\ntime.sleep(0.01)",
            "process_limit",
            None,
        ),
        ("import ctypes; ctypes.string_at(0)", "failed", None),
        ("os._exit(0)", "failed", None),
        ("os.killpg(0, 9)", "failed", None),
        ("os.write(3, b'rubbish, and no frame'); time.sleep(60)", "invalid_output", None),
    ],
)
def test_a_killed_step_is_rolled_back_twice_in_a_row(python, code, ending, timeout):
    python.exec("import os, subprocess, threading, time; x = [1]")
    for _ in range(2):
        error = failure(python, f"x.append(2); y = 1\n{code}", timeout=timeout)
        assert error.code == f"cave_sandbox_{ending}"
        assert "as they were" in error.hint
    result = python.exec("x, 'y' in globals()")
    assert (result.value, result.stderr) == ([[1], False], b"")


def test_a_step_that_fills_the_disk_is_rolled_back_and_the_next_can_clear_it(python):
    python.exec("import os; x = 1")
    fill = "x = 2\nfor name in 'abcdef':\n  with open(name, 'wb') as f: f.write(bytes(1 << 20))"
    assert failure(python, fill).code == "cave_sandbox_disk_limit"
    assert python.exec("for name in os.listdir(): os.remove(name)\nx").value == 1


def test_cpu_is_counted_for_each_step_with_its_children():
    burn = "import time\nwhile time.process_time() < 0.2: pass"
    policy = {"subprocesses": True, "limits": {"cpu": "500ms"}}
    with cavetrio.open_sandbox_sync(policy=policy) as box, box.session() as python:
        python.exec("import subprocess, sys; x = 1")
        for _ in range(3):
            usage = python.exec(f"subprocess.run([sys.executable, '-Sc', {burn!r}])").usage
            assert 0.15 < usage.cpu_seconds < 0.5
        assert python.exec("x").usage.cpu_seconds < 0.1
        assert failure(python, "x = 2\nwhile True: pass").code == "cave_sandbox_cpu_limit"
        assert python.exec("x").value == 1


def test_a_step_that_takes_the_name_of_the_saved_state_cannot_hang_the_host(python):
    code = """
        import ctypes, os, time
        from cavetrio.wire.layout import SAVED_STATE
        ctypes.CDLL(None).prctl(15, SAVED_STATE.encode())
        for pid in open(f"/proc/self/task/{os.getpid()}/children").read().split():
            os.kill(int(pid), 9)
            os.waitpid(int(pid), 0)
        print("begun", flush=True)
        time.sleep(60)
    """
    cancel(python, textwrap.dedent(code))
    assert b"new interpreter" in python.exec("1").stderr


def test_cancelling_at_any_moment_either_keeps_the_step_or_undoes_it(run_async):
    async def main():
        async with cavetrio.open_sandbox() as box, box.session() as python:
            await python.exec("import time; x = 0")
            kept = 0
            for attempt in range(60):
                with anyio.move_on_after(attempt * 0.0001):
                    await python.exec("x += 1; time.sleep(0.001)")
                    kept += 1
                assert (await python.exec("x")).value == kept
            assert kept < 60

    run_async(main)


def test_a_timeout_at_any_moment_either_keeps_the_step_or_undoes_it(python):
    python.exec("import time; x = 0")
    kept = 0
    for attempt in range(1, 40):
        try:
            python.exec("x += 1; time.sleep(0.001)", timeout=attempt * 0.0001)
            kept += 1
        except LimitExceeded:
            pass
        assert python.exec("x").value == kept
    assert kept < 39


@pytest.mark.host_only
def test_a_step_that_finished_just_before_its_caller_was_cancelled_is_undone():
    import asyncio

    async def main():
        async with cavetrio.open_sandbox(audit=(canceller := Canceller())) as box, box.session() as python:
            await python.exec("x = 1")
            with pytest.raises(asyncio.CancelledError):
                await canceller.cancel_once_finished(python.exec("x = 2"))
            assert (await python.exec("x")).value == 1

    asyncio.run(main())


@pytest.mark.host_only
def test_steps_that_wait_for_their_turn_hold_no_slot_and_end_with_the_session(run_async, marker):
    async def main():
        codes = []

        async def wait_in_line(python):
            with pytest.raises(SandboxError, match="session was closed") as caught:
                await python.exec("import time; time.sleep(60)")
            codes.append(caught.value.code)

        opening = cavetrio.open_sandbox(policy={"subprocesses": True}, max_concurrency=2)
        async with opening as box, anyio.create_task_group() as tasks:
            async with box.session() as python:
                await python.exec(
                    f"import subprocess; subprocess.Popen(['sh', '-c', 'sleep 60; : {marker}'])"
                )
                for _ in range(4):
                    tasks.start_soon(wait_in_line, python)
                await anyio.wait_all_tasks_blocked()
                assert (await box.run(["true"])).exit_code == 0
                assert running(marker) and not codes
            assert not running(marker)
            with pytest.raises(CallRefused, match="session was closed"):
                await python.exec("1")
        assert codes == ["cave_sandbox_closed"] * 4

    run_async(main)


def test_closing_the_sandbox_ends_a_session_that_another_task_holds(run_async):
    async def main():
        begun = anyio.Event()

        async def use(box):
            async with box.session() as python:
                with pytest.raises(WorkerFailed, match="sandbox was closed"):
                    await python.exec(f"import cavetrio; cavetrio.host.begun(); {HANG}")
                with pytest.raises(CallRefused, match="cave_sandbox_closed"):
                    await python.exec("1")

        opening = cavetrio.open_sandbox(host_functions={"begun": lambda: begun.set()})
        async with anyio.create_task_group() as tasks, opening as box:
            tasks.start_soon(use, box)
            await begun.wait()

    run_async(main)


async def test_opening_a_session_can_be_cancelled_at_any_moment():
    async with cavetrio.open_sandbox() as box:
        for attempt in range(30):
            with trio.move_on_after(attempt * 0.0005):
                async with box.session():
                    await trio.sleep_forever()
        async with box.session() as python:
            assert (await python.exec("1")).value == 1


async def test_a_stalled_host_cannot_make_a_killed_step_look_finished():
    async def stall():
        await trio.sleep(0.01)
        time.sleep(0.5)

    async with cavetrio.open_sandbox() as box, box.session() as python, trio.open_nursery() as nursery:
        await python.exec("import time; x = 1")
        nursery.start_soon(stall)
        try:
            expected = (await python.exec("x = 2; time.sleep(0.05); x", timeout=0.2)).value
        except LimitExceeded:
            expected = 1
        assert (await python.exec("x")).value == expected


def test_a_crash_ends_the_sessions_processes(python, marker):
    python.exec(f"import subprocess; subprocess.Popen(['sh', '-c', 'sleep 60; : {marker}'])")
    python.exec("1")
    assert running(marker)
    failure(python, "import os; os._exit(1)")
    assert not running(marker)


def test_a_death_between_steps_is_mended_and_told(python, marker):
    script = "until [ -e go ]; do sleep 0.01; done; while kill -9 $PPID 2>&-; do sleep 0.01; done"
    python.exec(f"import subprocess; x = 1; subprocess.Popen(['sh', '-c', {script!r}, {marker!r}])")
    python.exec("pass")  # which waits until the state with x has been saved
    python.run(["touch", "go"])
    eventually(lambda: not running(marker))
    time.sleep(0.05)
    result = python.exec("x")
    assert result.value == 1 and b"between steps the session died" in result.stderr


def test_files_left_open_are_written_out_and_a_rollback_does_not_repeat_them(python):
    result = python.exec("log = open('log', 'a'); log.write('a'); source = open('in')", files={"in": "12"})
    assert result.files == {"log": b"a"}
    assert python.exec("log.write('b')").files == {"log": b"ab"}
    cancel(python, "source.read(); log.flush()")
    result = python.exec("log.close(); log = open('log', 'a'); log.write('c'); source.read()")
    assert (result.value, result.files) == ("12", {"log": b"abc"})


def test_the_saved_state_does_not_hold_a_pipe_open(python):
    python.exec("from subprocess import *; cat = Popen(['cat'], stdin=PIPE, stdout=PIPE, text=True)")
    assert python.exec("cat.communicate('hi')[0]").value == "hi"


def test_random_numbers_roll_back_too(python):
    python.exec("import random; random.seed(1); expected = random.Random(1).random()")
    cancel(python, "random.random()")
    assert python.exec("random.random() == expected").value is True


def test_threads_run_between_steps_and_a_rollback_leaves_executors_and_streams_usable(python):
    step(
        python,
        """
        import asyncio, os, sys, threading, time
        from concurrent.futures import ThreadPoolExecutor
        ticks = []
        def tick():
            while True:
                ticks.append(print("." * 1000, file=sys.stderr))
                time.sleep(0.00001)
        threading.Thread(target=tick).start()
        pool = ThreadPoolExecutor(1)
        pool.submit(int).result(), await asyncio.to_thread(int)
        """,
    )
    eventually(lambda: python.exec("len(ticks)").value > 100)
    time.sleep(0.05)
    failure(python, "os._exit(1)")
    result = python.exec(
        "print(1, file=sys.stderr); pool.submit(abs, -1).result(), await asyncio.to_thread(int)"
    )
    assert result.value == [1, 0]
    assert python.exec("threading.active_count()").value == 3


def test_a_process_pool_runs_functions_that_a_step_defined(python):
    python.exec("import multiprocessing\ndef double(n): return 2 * n")
    code = "with multiprocessing.get_context('fork').Pool(2) as pool: made = pool.map(double, [1, 2])\nmade"
    assert python.exec(code).value == [2, 4]


def test_without_subprocesses_a_step_cannot_fork_and_still_rolls_back():
    with cavetrio.open_sandbox_sync() as box, box.session(env={"A": "1"}) as python:
        python.exec("import os; os.environ['A'] += '2'")
        assert failure(python, "os.fork() or os._exit(0)").result.denials
        cancel(python, "os.environ['A'] = '3'")
        assert python.exec("os.environ['A']").value == "12"


def test_a_host_workspace_is_shared_with_commands(tmp_path):
    policy = {"filesystem": {"workspaces": [str(tmp_path)]}}
    with cavetrio.open_sandbox_sync(policy=policy) as box, box.session(workspace=tmp_path) as python:
        python.exec("open('helper.py', 'w').write('N = 5')")
        assert python.exec("import helper; helper.N").value == 5
        assert python.run(["cat", "helper.py"]).stdout == (tmp_path / "helper.py").read_bytes()


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            self.wfile.write(line)


def test_a_connection_lasts_across_steps_but_not_across_a_kill():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        policy = {"network": {"allow": [f"127.0.0.1:{server.server_address[1]}"]}}
        connect = f"import socket; link = socket.create_connection({server.server_address})"
        try:
            with cavetrio.open_sandbox_sync(policy=policy) as box, box.session() as python:
                python.exec(connect)
                assert python.exec("link.send(b'one\\n'); link.recv(9).decode()").value == "one\n"
                cancel(python, "link.send(b'kept\\n')")
                assert python.exec("link.recv(9).decode()").value == "kept\n"
                assert "were cut" in failure(python, "link.send(b'stale\\n'); import os; os._exit(1)").hint
                assert python.exec("link.recv(9).decode()").value == ""
                assert python.exec(f"{connect}; link.send(b'two\\n'); link.recv(9).decode()").value == "two\n"
        finally:
            server.shutdown()


def test_each_step_is_told_of_its_own_denials(python):
    with socket.create_server(("127.0.0.1", 0)) as server:
        for _ in range(2):
            error = failure(
                python, f"import socket; socket.create_connection({server.getsockname()}).recv(1)"
            )
            assert [denial.kind for denial in error.result.denials] == ["network"]


@pytest.fixture(scope="module")
def data_box():
    with cavetrio.open_sandbox_sync(policy="data") as box:
        yield box


def test_numpy_pandas_and_matplotlib_are_displayed_and_survive_a_rollback(data_box):
    with data_box.session() as python:
        python.exec(
            "import numpy as np, pandas as pd, matplotlib.pyplot as plt; m = np.ones((300, 300)); m @ m"
        )
        (table,) = python.exec("df = pd.DataFrame({'a': [1, 2]}); df").displays
        assert "<table" in table["text/html"] and table["text/plain"].endswith("1  2")
        cancel(python, "df['a'] *= 10; m += 1; plt.plot([5, 5])")
        result = python.exec("int(df.a.sum()), (m @ m)[0, 0]")
        assert (result.value, result.displays) == ([3, 300], ())
        shown = python.exec("plt.plot([1, 2]); plt.show(); plt.close(); plt.plot([2, 1])").displays
        images = {base64.b64decode(each["image/png"]) for each in shown}
        assert len(images) == 2 and all(image.startswith(b"\x89PNG") for image in images)
        assert python.exec("1").displays == ()


def test_openmp_works_after_a_rollback(python):
    library = ctypes.util.find_library("gomp")
    assert library, "install libgomp1"
    code = f"""
        import ctypes
        def in_parallel():
            ran = []
            ctypes.CDLL({library!r}).GOMP_parallel(ctypes.CFUNCTYPE(None)(lambda: ran.append(1)), None, 3, 0)
            return len(ran)
        in_parallel()
    """
    assert step(python, code).value == 3
    for _ in range(2):
        cancel(python)
        assert python.exec("in_parallel()", timeout=10).value == 3


def test_a_file_that_a_library_closes_after_a_fork_does_not_lose_the_session(python):
    step(
        python, "import os; font = open('font', 'wb'); os.register_at_fork(after_in_child=font.close); x = 1"
    )
    cancel(python, "x = 2")
    assert step(python, "x").value == 1


def test_commands_follow_one_another_in_their_own_session_and_its_cell_goes_with_it(box):
    def append(python, word):
        return python.run(["sh", "-c", f"echo {word} >> log; cat log"]).stdout.split()

    def two_sessions():
        with box.session() as first, box.session() as second:
            for count in (1, 2, 3):
                assert (append(first, "a"), append(second, "b")) == ([b"a"] * count, [b"b"] * count)
                with pytest.raises(LimitExceeded):
                    first.run(["sleep", "60"], timeout=0.01)

    two_sessions()
    settled = len(descendants()) + 4  # the pool of sessions may add two spares
    for _ in range(3):
        two_sessions()
    eventually(lambda: len(descendants()) <= settled)
