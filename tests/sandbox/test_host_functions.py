import contextvars
import dataclasses
import datetime
import sys
import threading

import anyio
import pytest

import cavetrio
from cavetrio import LimitExceeded, ToolError, ToolFailed
from tests.sandbox.pages import run_examples
from tests.support import snippet

pytestmark = pytest.mark.host_only
USER = contextvars.ContextVar("user", default=None)


@dataclasses.dataclass
class Order:
    day: datetime.date


def weekday(order: Order, offset: int = 0) -> int:
    return order.day.weekday() + offset


def refuse():
    raise ToolError("no_such_user", "try another")


def crash():
    raise ConnectionError("postgres://app:hunter2@db")


FUNCTIONS = {
    "weekday": weekday,
    "refuse": refuse,
    "crash": crash,
    "leave": lambda: sys.exit(1),
    "unsendable": lambda: object(),
    "echo": lambda value: value,
    "repeat": lambda count: "x" * count,
}


@pytest.fixture(scope="module")
def box(snippet_entry):
    policy = {"limits": {"message": "2MiB"}}
    with cavetrio.open_sandbox_sync(snippet_entry, policy=policy, host_functions=FUNCTIONS) as box:
        yield box


def ask(box, call):
    code = f"""
        from cavetrio import ToolError, host
        try: result = host.{call}
        except ToolError as error: result = [error.code, error.message]
    """
    return snippet(box, code)


def test_the_pages_examples_run(tmp_path):
    run_examples("host-functions.md", tmp_path)


def test_arguments_are_converted_to_the_hints(box):
    assert ask(box, "weekday({'day': '2024-01-03'}, offset=10)").value == 12
    assert ask(box, "echo('x' * 1_000_000).count('x')").value == 1_000_000


@pytest.mark.parametrize(
    ("call", "code", "words"),
    [
        ("weekday({'day': 3})", "cave_sandbox_request_invalid", "order.day"),
        ("weekday()", "cave_sandbox_request_invalid", "order"),
        ("echo(1, 2)", "cave_sandbox_request_invalid", "takes 1 positional"),
        ("echo(1, value=2)", "cave_sandbox_request_invalid", "two values"),
        ("missing()", "cave_sandbox_unknown_tool", "weekday, refuse"),
        ("refuse()", "no_such_user", "try another"),
        ("unsendable()", "cave_sandbox_result_not_serializable", "object"),
        ("repeat(3_000_000)", "cave_sandbox_input_limit", "limits.message"),
    ],
)
def test_a_failure_reaches_the_sandboxed_code_as_a_tool_error(box, call, code, words):
    found, message = ask(box, call).value
    assert found == code and words in message


def test_an_uncaught_tool_error_keeps_its_code(box):
    with pytest.raises(ToolFailed) as caught:
        snippet(box, "import cavetrio; cavetrio.host.refuse()")
    assert caught.value.code == "no_such_user"


def test_other_exceptions_keep_their_text_on_the_host(run_async, snippet_entry, caplog):
    async def main():
        async with cavetrio.open_sandbox(snippet_entry, host_functions=FUNCTIONS) as box:
            code, message = (await ask(box, "crash()")).value
            assert code == "cave_sandbox_host_function_failed" and "ConnectionError" in message
            assert "hunter2" not in message and "hunter2" in caplog.text
            assert (await ask(box, "leave()")).value[0] == code

    run_async(main)


def test_it_runs_on_the_hosts_loop_in_the_callers_context(run_async, snippet_entry):
    async def where():
        await anyio.sleep(0)
        return USER.get(), threading.get_ident()

    async def main():
        async with cavetrio.open_sandbox(snippet_entry, host_functions={"where": where}) as box:
            for user in ("ann", "bob"):
                USER.set(user)
                assert (await ask(box, "where()")).value == [user, threading.get_ident()]

    run_async(main)


def test_it_can_call_the_sandbox(run_async, snippet_entry):
    async def main():
        async def inner():
            return (await snippet(box, "result = 3")).value

        async with cavetrio.open_sandbox(snippet_entry, host_functions={"inner": inner}) as box:
            assert (await ask(box, "inner()")).value == 3

    run_async(main)


def test_it_is_cancelled_with_the_call_and_the_session_goes_on(run_async):
    async def main():
        endings = []

        async def wait(by_caller: bool):
            try:
                if by_caller:
                    scope.cancel()
                await anyio.sleep_forever()
            finally:
                endings.append(by_caller)

        async with (
            cavetrio.open_sandbox(host_functions=FUNCTIONS | {"wait": wait}) as box,
            box.session() as python,
        ):
            await python.exec("from cavetrio import host")
            with anyio.CancelScope() as scope:
                await python.exec("host.wait(True)")
            assert endings == [True]
            with pytest.raises(LimitExceeded):
                await python.exec("host.wait(False)", timeout=0.5)
            assert endings == [True, False]
            assert (await python.exec("host.echo(1)")).value == 1

    run_async(main)


def test_threads_each_get_their_own_answer_across_steps(box):
    code = """if 1:
        import threading, time
        from cavetrio import host
        wrong, done = [], []
        def chatter(mark):
            for number in range(100):
                if host.echo([mark, number]) != [mark, number]: wrong.append(mark)
            done.append(mark)
        for mark in range(3): threading.Thread(target=chatter, args=[mark]).start()
    """
    with box.session() as python:
        python.exec(code)
        while python.exec("time.sleep(0.005); len(done)").value < 3:
            pass
        assert python.exec("wrong").value == []


def test_a_signal_cannot_put_answers_out_of_step(snippet_entry):
    def slow(value):
        threading.Event().wait(0.1)
        return value

    code = """
        import signal
        from cavetrio import host
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        host.slow(0)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.03)
            host.slow(1)
        except KeyboardInterrupt:
            result = host.slow(2)
    """
    with cavetrio.open_sandbox_sync(snippet_entry, host_functions={"slow": slow}) as box:
        assert snippet(box, code).value == 2


@pytest.mark.parametrize("functions", [{"not a name": print}, {"_private": weekday}, {"value": 3}])
def test_what_cannot_be_a_host_function_is_refused_on_opening(functions):
    with pytest.raises((TypeError, ValueError), match="host function"):
        cavetrio.open_sandbox_sync(host_functions=functions)


def test_outside_a_sandbox_there_is_no_host():
    with pytest.raises(RuntimeError, match="only inside a sandbox"):
        cavetrio.host.anything()
