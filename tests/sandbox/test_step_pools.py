"""Pools of processes run what steps define, however they are started."""

import importlib.util

import pytest

import cavetrio
from tests.sandbox.steps import failure, step
from tests.support import snippet

DEFINITIONS = """
    import dataclasses, functools, math, multiprocessing, threading
    from concurrent.futures import ProcessPoolExecutor

    FACTOR, offset, lock = 10, None, threading.Lock()

    @dataclasses.dataclass
    class Point:
        x: int

    class Odd(Exception): ...

    @functools.cache
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    def set_up(value):
        global offset
        offset = value

    def move(point):
        return Point(math.isqrt(point.x) * FACTOR + offset)

    def refuse():
        raise Odd

    def locked():
        with lock:
            return 1
"""


@pytest.fixture(scope="module")
def box(snippet_entry):
    with cavetrio.open_sandbox_sync(
        snippet_entry, policy={"extends": "data", "limits": {"timeout": 60}}
    ) as box:
        yield box


@pytest.fixture
def python(box):
    with box.session() as session:
        step(session, DEFINITIONS)
        yield session


@pytest.mark.parametrize("method", [None, "spawn", "forkserver"])
@pytest.mark.parametrize(
    ("pool", "call"),
    [
        ("context.Pool(2, set_up, [1])", "pool.apply({}, [{}])"),
        ("ProcessPoolExecutor(2, context, set_up, [1])", "pool.submit({}, {}).result()"),
    ],
    ids=["Pool", "executor"],
)
def test_a_pool_runs_the_functions_of_earlier_and_later_steps(python, method, pool, call):
    step(python, f"context = multiprocessing.get_context({method!r}); pool = {pool}")
    assert step(python, "list(pool.map(move, [Point(4), Point(9)])) == [Point(21), Point(31)]").value is True
    assert step(python, call.format("factorial", 4)).value == 24
    assert step(python, f"try: {call.format('refuse', '')}\nexcept Odd: caught = 1\ncaught").value == 1
    for number in (1, 2):
        step(python, f"def helper(): return {number}\ndef later(n): return n * helper() + offset")
        assert step(python, call.format("later", 5)).value == 5 * number + 1
    assert step(python, call.format("lambda n: -n", 5)).value == -5


def test_a_variable_that_cannot_be_sent_is_named_and_a_fork_still_shares_it(python):
    assert step(python, "multiprocessing.Pool(1).apply(locked)").value == 1
    error = failure(python, "multiprocessing.get_context('spawn').Pool(1).apply(locked)")
    assert "'lock' could not be sent" in error.message


def test_a_spawned_process_takes_a_steps_class_and_a_queue(python):
    code = """
        context = multiprocessing.get_context("spawn")
        class Job(context.Process):
            def run(self):
                self.queue.put(Point(FACTOR))
        job = Job()
        job.queue = context.Queue()
        job.start()
        job.queue.get() == Point(10)
    """
    assert step(python, code).value is True


def test_joblib_has_its_processes_under_the_data_preset_in_a_step_and_in_a_tool(box, python):
    code = "import joblib, os\n"
    code += (
        "result = os.getpid() not in joblib.Parallel(2)(joblib.delayed(lambda: os.getpid())() for _ in 'ab')"
    )
    assert python.exec(code + "\nresult").value is snippet(box, code).value is True


@pytest.mark.skipif(not importlib.util.find_spec("sklearn"), reason="needs scikit-learn")
def test_scikit_learn_takes_n_jobs(python):
    code = """
        from sklearn import model_selection, tree
        rows, labels = [[n % 2] for n in range(12)], [n % 2 for n in range(12)]
        model_selection.cross_val_score(tree.DecisionTreeClassifier(), rows, labels, cv=2, n_jobs=2)
    """
    assert step(python, code).value == [1, 1]


def test_a_tool_that_leaves_its_executor_open_still_returns(box):
    code = """
        import concurrent.futures, sys
        sys.kept = concurrent.futures.ProcessPoolExecutor(2)
        result = sys.kept.submit(abs, -1).result()
    """
    assert snippet(box, code).value == 1
