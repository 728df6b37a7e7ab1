import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import cavetrio
from cavetrio import CallRefused, PolicyError, WorkerFailed
from tests.sandbox.pages import run_examples
from tests.support import descendants, eventually, running, snippet

pytestmark = pytest.mark.host_only


def supervisors():
    return {thread for thread in threading.enumerate() if thread.name == "cavetrio"}


def test_the_pages_examples_run(tmp_path):
    run_examples("blocking.md", tmp_path)


def test_many_threads_share_a_sandbox_and_a_session(snippet_entry):
    with (
        cavetrio.open_sandbox_sync(snippet_entry) as box,
        box.session() as python,
        ThreadPoolExecutor(16) as pool,
    ):
        values = pool.map(lambda number: snippet(box, f"result = {number}").value, range(100))
        assert list(values) == list(range(100))
        python.exec("count = 0")
        assert sorted(pool.map(lambda _: python.exec("count += 1; count").value, range(50))) == [
            *range(1, 51)
        ]


def test_it_works_inside_a_running_loop_as_in_a_notebook(run_async):
    async def cell():
        with cavetrio.open_sandbox_sync() as box:
            return box.run(["echo", "hi"]).stdout

    assert run_async(cell) == b"hi\n"


def test_a_sandbox_that_is_dropped_closes_but_not_while_its_session_is_held():
    processes, threads = set(descendants()), supervisors()
    opening = cavetrio.open_sandbox_sync().session()
    with opening as python:
        gc.collect()
        assert python.exec("1").value == 1
    del opening, python
    gc.collect()
    eventually(lambda: supervisors() <= threads)
    assert set(descendants()) <= processes


def test_closing_ends_the_calls_of_other_threads(marker):
    box = cavetrio.open_sandbox_sync()
    with ThreadPoolExecutor() as pool:
        call = pool.submit(box.run, ["sh", "-c", f"sleep 60; : {marker}"])
        eventually(lambda: running(marker))
        box.close()
        assert not running(marker)
        with pytest.raises(WorkerFailed, match="cave_sandbox_closed"):
            call.result()
    box.close()
    with pytest.raises(CallRefused, match="cave_sandbox_closed"):
        box.run(["true"])


@pytest.mark.parametrize("policy", [{"network": True}, {"sessions": {"syscalls": {"allow": ["ptrace"]}}}])
def test_a_failure_to_open_leaves_nothing(policy):
    processes, threads = set(descendants()), supervisors()
    with pytest.raises(PolicyError):
        cavetrio.open_sandbox_sync(policy=policy)
    assert supervisors() <= threads and set(descendants()) <= processes


def test_an_async_host_function_is_refused():
    async def fetch():
        pass

    with pytest.raises(TypeError, match="use open_sandbox"):
        cavetrio.open_sandbox_sync(host_functions={"fetch": fetch})


HOST = """
import os, signal, sys, cavetrio
from tests.support import running
signal.signal(signal.SIGINT, signal.default_int_handler)
marker = os.environ["MARKER"]
with cavetrio.open_sandbox_sync(policy={"subprocesses": True}) as box, box.session() as python:
    command = ["sh", "-c", f"sleep 60; : {marker}"]
    python.exec("import subprocess; x = 1")
    for work in (lambda: box.run(command), lambda: python.exec(f"x = 2; subprocess.run({command})")):
        try:
            work()
        except KeyboardInterrupt:
            print(running(marker), python.exec("x").value, flush=True)
"""


def test_ctrl_c_ends_the_call_and_spares_the_sandbox_and_the_session(marker):
    options = {"env": os.environ | {"MARKER": marker}, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", HOST], text=True, **options) as host:
        try:
            for _ in range(2):
                eventually(lambda: running(marker))
                os.killpg(host.pid, signal.SIGINT)  # as a terminal does
                assert host.stdout.readline() == "[] 1\n"
            assert host.wait(20) == 0
        finally:
            host.kill()


def test_a_fork_of_the_host_is_refused_and_an_unclosed_sandbox_does_not_hold_up_the_exit():
    code = """if 1:
        import os, cavetrio
        box = cavetrio.open_sandbox_sync()
        if os.fork() == 0:
            try: box.run(["true"])
            except cavetrio.CallRefused as error: print(error.code, flush=True)
            box.close()
            raise SystemExit
        os.wait()
        print(box.run(["true"]).exit_code)
    """
    ran = subprocess.run([sys.executable, "-Wignore", "-c", code], capture_output=True, text=True, timeout=60)
    assert (ran.stdout, ran.stderr) == ("cave_sandbox_closed\n0\n", "")
