"""A step that has to be stopped is never worse than a crash."""

import asyncio
import sqlite3
import textwrap
import time
from contextlib import closing

import pytest
import trio

import cavetrio
from cavetrio.supervisor.endings.steps import ROLLED_BACK
from cavetrio.wire.layout import SAVED_STATE
from tests.sandbox.steps import HANG, Canceller, cancel, failure, step
from tests.support import eventually, running

DEAF = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"
CRASH = "import os; os.kill(os.getpid(), 9)"
ROWS = 60_000
TABLE = f"""
    import sqlite3
    db = sqlite3.connect('db')
    db.execute('pragma journal_mode = ' + mode); db.execute('pragma cache_size = 10')
    db.execute('create table t (n, text)')
    db.executemany('insert into t values (?, ?)', ((n, 'old' * 10) for n in range({ROWS})))
    db.commit()
    memory = sqlite3.connect(':memory:')
"""
UPDATE = "db.execute('update t set text = ?', ['new' * 20])"
CHECK = "select count(*), max(text), min(text), (select * from pragma_integrity_check) from t"
INTACT = [ROWS, "old" * 10, "old" * 10, "ok"]


@pytest.fixture(scope="module")
def box():
    with cavetrio.open_sandbox_sync(policy={"extends": "data", "subprocesses": True}) as box:
        yield box


def kill(python, code=""):
    """Run `code` in a step that is then killed, with no chance to tidy up."""
    return failure(python, f"{code}\n{CRASH}")


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_an_interrupted_transaction_can_be_rolled_back(python, mode):
    python.exec(f"mode = {mode!r}")
    step(python, TABLE)
    python.exec("db.execute('insert into t values (0, 0)')")
    error = failure(python, f"{UPDATE}\nwhile True: pass", timeout=1)
    assert error.code == "cave_sandbox_timeout" and "interrupted rather than rolled back" in error.hint
    assert python.exec(f"db.rollback(); db.execute({CHECK!r}).fetchone()").value == INTACT


@pytest.mark.parametrize("mode", ["delete", "truncate", "wal", "wal; exclusive"])
@pytest.mark.parametrize(
    "before",
    ["", "db.execute('insert into t values (0, 0)')", "rows = db.execute('select * from t'); next(rows)"],
)
def test_a_database_recovers_from_a_killed_step(python, tmp_path, mode, before):
    python.exec(f"mode = {mode.split(';')[0]!r}")
    step(python, TABLE)
    if "exclusive" in mode:
        python.exec(
            "db.execute('pragma locking_mode = exclusive'); db.execute('pragma wal_checkpoint(truncate)')"
        )
    python.exec(before)
    error = kill(python, UPDATE)
    assert "have been closed" in error.hint and b"/db" in error.result.stderr
    assert "closed database" in failure(python, "db.rollback()").message
    python.exec("import gc; db = rows = None; gc.collect(); db = sqlite3.connect('db')")
    assert python.exec(f"db.execute({CHECK!r}).fetchone()").value == INTACT
    assert python.exec("memory.execute('select 1').fetchone()").value == [1]
    (tmp_path / "db").write_bytes(
        python.exec("db.execute('delete from t where n'); db.commit(); db.close()").files["db"]
    )
    with closing(sqlite3.connect(tmp_path / "db")) as copy:
        assert list(copy.execute(CHECK).fetchone()) == [1, *INTACT[1:]]


@pytest.mark.parametrize("locking", ["normal", "exclusive"])
def test_what_a_killed_step_committed_to_the_log_is_kept(python, locking):
    python.exec(f"import sqlite3; db = sqlite3.connect('db'); db.execute('pragma locking_mode = {locking}')")
    python.exec(
        "db.executescript('pragma journal_mode = wal; create table t (n); pragma wal_checkpoint(truncate)')"
    )
    kill(python, "db.execute('insert into t values (7)'); db.commit()")
    assert python.exec("sqlite3.connect('db').execute('select n from t').fetchall()").value == [[7]]


def test_a_database_of_another_thread_recovers_too(python):
    python.exec("import threading; mode = 'delete'")
    code = textwrap.dedent(TABLE) + "db.execute('delete from t where n = 5')"
    python.exec(
        f"thread = threading.Thread(target=exec, args=[{code!r}, globals()]); thread.start(); thread.join()"
    )
    kill(python)
    assert python.exec(f"sqlite3.connect('db').execute({CHECK!r}).fetchone()").value == INTACT


def test_writes_do_not_overlap_after_an_interrupt(python):
    python.exec("log = open('log', 'w'); log.write('first ')")
    cancel(python, "log.write('second '); log.flush()")
    result = python.exec("log.write('third'); log.close(); open('log').read()")
    assert result.value == "first second third" and b"interrupted" in result.stderr


def test_a_file_that_the_step_left_alone_does_not_stand_in_the_way_of_a_rollback(python):
    python.exec("log = open('log', 'w'); log.write('first '); x = 1")
    assert "as they were" in failure(python, "x = 2\nwhile True: pass", timeout=0.2).hint
    assert python.exec("log.write('second'); x").files == {"log": b"first second"}
    assert python.exec("x").value == 1


@pytest.mark.parametrize(
    ("opening", "write"),
    [
        ("f = open('file', 'w')", "f.write('{}'); f.flush()"),
        ("f = os.open('file', os.O_WRONLY)", "os.write(f, b'{}')"),
        ("import gzip; f = gzip.open('file', 'at')", "f.write('{}'); f.flush()"),
        ("import zipfile; f = zipfile.ZipFile('file', 'w')", "f.writestr('{}', 'a'); f.fp.flush()"),
        ("import mmap; f = mmap.mmap(os.open('file', os.O_RDWR), 0)", "f.write(b'{}')"),
        ("import numpy; f = numpy.memmap('file', 'S4')", "f[0] = b'{}'"),
        ("import dbm.dumb; f = dbm.dumb.open('file')", "f['key'] = '{}'; f.sync()"),
    ],
)
def test_nothing_is_written_through_what_a_killed_step_made_stale(python, opening, write):
    python.exec(f"import os; {opening}; other = open('other', 'w'); x = 1", files={"file": bytes(64)})
    assert kill(python, f"x = 2; {write.format('dead')}").result.files
    error = failure(python, write.format("late"))
    assert type(error) is cavetrio.ToolFailed and error.result.files == {}
    result = python.exec("import gc; del f; gc.collect(); other.write('open'); x")
    assert (result.value, result.files) == (1, {"other": b"open"})


CHILD = "import os, subprocess; child = subprocess.Popen(['sh', '-c', 'echo hi; exit 3'], stdout={})"
UNTIL_IT_ENDS = "os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)"
QUEUE = (
    "import multiprocessing as m; q = m.Queue(); p = m.Process(target=q.put, args=[7]); p.start(); p.join()"
)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (
            f"{CHILD.format(-1)}; {UNTIL_IT_ENDS}",
            "child.communicate()[0].decode(), child.poll()",
            ["hi\n", 3],
        ),
        (f"{CHILD.format(-1)}; child.wait()", "child.stdout.read().decode()", "hi\n"),
        (f"{CHILD.format(-3)}; {UNTIL_IT_ENDS}", "child.wait()", 3),
        (QUEUE, "q.get(timeout=10)", 7),
        ("import socket; a, b = socket.socketpair(); a.send(b'hi')", "b.recv(9).decode()", "hi"),
    ],
)
def test_what_waits_to_be_read_outlasts_a_timeout(python, before, after, expected):
    python.exec(before)
    assert "interrupted rather" in failure(python, HANG, timeout=0.2).hint
    assert python.exec(after).value == expected


def test_a_kill_tells_once_of_what_it_cut_and_keeps_the_exit_codes(python):
    python.exec(f"{CHILD.format(-1)}; {UNTIL_IT_ENDS}; first = child; {CHILD.format(-1)}; {UNTIL_IT_ENDS}")
    python.exec("out = os.dup(1)")
    assert "were cut" in kill(python).hint
    assert python.exec("first.wait(), child.wait()").value == [3, 3]
    assert failure(python, HANG, timeout=0.2).hint.endswith(ROLLED_BACK)
    assert python.exec("os.write(out, b'still')").stdout == b"still"


@pytest.mark.parametrize("read", [0, 5])
def test_the_listing_of_a_folder_rolls_back(python, read):
    python.exec("import os\nfor n in range(2000): os.mkdir(f'folder {n}')")
    python.exec(f"entries = os.scandir(); seen = [next(entries) for _ in range({read})]")
    cancel(python, "list(entries)")
    assert python.exec("len({each.name for each in [*seen, *entries]})").value == 2000


@pytest.mark.parametrize(
    ("pool", "work", "wait"),
    [
        ("futures.ThreadPoolExecutor", "pool.submit(time.sleep, 60)", "each.result(10)"),
        ("futures.ProcessPoolExecutor", "pool.submit(time.sleep, 60)", "each.result(10)"),
        ("Pool", "pool.map_async(time.sleep, [60])", "each.get(10)"),
        ("ThreadPool", "pool.imap(time.sleep, [60])", "each.next(10)"),
    ],
)
def test_work_that_a_kill_took_from_a_pool_raises(python, pool, work, wait):
    python.exec("import time; from concurrent import futures; from multiprocessing.pool import *")
    python.exec(f"pool = {pool}(1); running, waiting = {work}, {work}")
    kill(python)
    for name in ("running", "waiting"):
        assert "killed with a step" in failure(python, f"each = {name}; {wait}").message


@pytest.mark.parametrize(
    ("opening", "write"),
    [
        ("logging.basicConfig(filename='log', format='%(message)s')", "logging.error('{}')"),
        ("logging.basicConfig(filename='log', filemode='w', format='%(message)s')", "logging.error('{}')"),
        ("log = open('log', 'a')", "print('{}', file=log, flush=True)"),
    ],
)
def test_a_log_goes_on_after_a_kill(python, opening, write):
    python.exec(f"import logging; {opening}; {write.format('one')}")
    assert "closed" not in kill(python, write.format("two")).hint
    result = python.exec(write.format("three"))
    assert (result.files, result.stderr) == ({"log": b"one\ntwo\nthree\n"}, b"")


def test_a_log_that_a_killed_step_removed_is_closed(python):
    python.exec("import os; log = open('log', 'a')")
    assert "have been closed" in kill(python, "os.remove('log')").hint


DUCKDB = "import duckdb; db = duckdb.connect(config={'threads': 3})"
UNKNOWN_POOL = "from ctypes import *; c = CDLL(None); c.pthread_create(byref(c_ulong()), None, c.pause, None)"


@pytest.mark.parametrize("pool", [DUCKDB, UNKNOWN_POOL])
def test_native_threads_that_cannot_be_resumed_get_a_new_interpreter(python, pool):
    python.exec(f"{pool}; x = 1")
    assert "interrupted rather" in failure(python, HANG, timeout=0.2).hint
    assert python.exec("x").value == 1
    assert "new interpreter" in kill(python).hint
    python.exec(f"{DUCKDB}; x = 2")
    python.exec("db.close()")
    assert "as they were" in kill(python).hint and python.exec("x").value == 2


def test_a_database_that_cannot_be_reset_gets_a_new_interpreter(python):
    python.exec("import duckdb; db = duckdb.connect('db'); db.execute('create table t as select 1 n')")
    cancel(python, "db.execute('insert into t values (2)')")
    assert "new interpreter" in kill(python, "db.execute('insert into t values (3)')").hint
    assert python.exec(
        "import duckdb; duckdb.connect('db').execute('select sum(n) from t').fetchone()"
    ).value == [6]


@pytest.mark.parametrize(
    "code",
    [
        f"{DEAF}\n{HANG}",
        "try: time.sleep(60)\nexcept KeyboardInterrupt: pass\n'finished'",
        "def spin():\n  while True:\n    try:\n      while True: time.sleep(0.01)\n"
        "    except BaseException: pass\n"
        "threading.Thread(target=spin).start(); time.sleep(60)",
    ],
)
def test_p9_a_step_that_ignores_the_interrupt_is_killed(python, marker, code):
    python.exec(
        f"import subprocess, threading, time; x = 1; subprocess.Popen(['sh', '-c', 'sleep 60; : {marker}'])"
    )
    error = failure(python, f"x = 2\n{code}", timeout=0.5)
    assert error.code == "cave_sandbox_timeout" and "did not stop the step" in error.hint
    assert error.result.value is None and not running(marker)
    assert python.exec("x").value == 1


def test_an_interrupt_ends_what_the_step_started_and_nothing_else(python, marker):
    start = "subprocess.Popen(['sh', '-c', 'trap \"\" INT; sleep 60; : {}'], start_new_session=True)"
    step(
        python,
        """
        import asyncio, subprocess, threading, time
        ticks = {'old': 0, 'thread': 0, 'task': 0}
        def tick(name):
            while True: ticks[name] += 1; time.sleep(0.005)
        async def tock():
            while True: ticks['task'] += 1; await asyncio.sleep(0.005)
        threading.Thread(target=tick, args=['old']).start()
        """,
    )
    python.exec(start.format(marker + "old"))
    code = f"{start.format(marker + 'new')}; threading.Thread(target=tick, args=['thread']).start()"
    error = failure(python, f"{code}\ntask = asyncio.create_task(tock()); await asyncio.sleep(60)", timeout=1)
    assert "processes from earlier steps" in error.hint
    assert running(marker + "old") and not running(marker + "new")
    before = python.exec("ticks").value
    after = eventually(
        lambda: (now := python.exec("await asyncio.sleep(0.05); ticks").value)["old"] > before["old"] and now
    )
    assert before["thread"] == after["thread"] > 0 and before["task"] == after["task"] > 0


def test_p6_a_process_that_takes_the_name_of_the_saved_state_dies_with_its_step(python):
    python.exec("import ctypes, os, subprocess, time; child = subprocess.Popen(['sleep', '60'])")
    code = f"""
        reader, writer = os.pipe()
        if not (impostor := os.fork()):
            {DEAF}; ctypes.CDLL(None).prctl(15, {SAVED_STATE.encode()}); os.write(writer, b'.')
            time.sleep(60)
        os.read(reader, 1)
    """
    cancel(python, code)
    assert python.exec("child.poll(), os.waitpid(impostor, os.WNOHANG)[1]").value == [None, 9]


POOLS = {
    "joblib": ("import joblib", "joblib.Parallel(n_jobs=2)(map(joblib.delayed({}), {}))"),
    "multiprocessing": ("import multiprocessing; pool = multiprocessing.Pool(2)", "pool.map({}, {})"),
    "processes": ("import concurrent.futures as c; pool = c.ProcessPoolExecutor(2)", "[*pool.map({}, {})]"),
    "threads": ("import concurrent.futures as c; pool = c.ThreadPoolExecutor(2)", "[*pool.map({}, {})]"),
}


@pytest.mark.parametrize("kind", POOLS)
def test_a_pool_works_after_an_interrupt_and_after_a_kill(python, kind):
    making, use = POOLS[kind]
    work = use.format("abs", [-1, -2])
    python.exec("import time; log = open('log', 'w')")
    cancel(python, f"log.write('a'); log.flush(); {making}; {work}")  # it dies with the step that made it
    for stop in (cancel, kill, cancel):
        result = python.exec(work, timeout=30)
        assert result.value == [1, 2] and b"Warning" not in result.stderr
        stop(python)
    assert python.exec(work, timeout=30).value == [1, 2]


def test_a_step_that_is_interrupted_inside_its_own_pool_ends_in_good_order(python):
    python.exec("import multiprocessing, subprocess, time; child = subprocess.Popen(['sleep', '60'])")
    python.exec("def nap(_): print('begun', flush=True); time.sleep(60)")
    with python.stream("with multiprocessing.Pool(2) as pool: pool.map(nap, [1, 2])") as events:
        printed = b""
        while printed.count(b"begun") < 2:
            printed += next(events).data
    assert python.exec("child.poll(), multiprocessing.active_children()").value == [None, []]


def test_polars_keeps_its_variables_if_interrupted_and_its_files_if_killed(box):
    query = "df.lazy().group_by('a').len().collect().height"
    with box.session(env={"GIVEN": "1"}) as python:
        python.exec("import polars as pl; x = 1")
        cancel(python, "x = 2")
        python.exec(f"df = pl.DataFrame({{'a': [1, 1, 2]}}); {query}", files={"kept": "yes"})
        cancel(python)
        error = failure(python, "import threading; threading.Event().wait()", timeout=0.2)
        assert "interrupted" in error.hint and "polars" in error.hint
        assert python.exec(f"x, {query}").value == [1, 2]
        error = failure(python, f"{DEAF}\n{HANG}", timeout=0.5)
        assert error.code == "cave_sandbox_timeout" and "new interpreter" in error.hint
        result = python.exec("import os; 'df' in globals(), open('kept').read(), os.environ['GIVEN']")
        assert result.value == [False, "yes", "1"]
        assert python.run(["cat", "kept"]).stdout == b"yes"
        cancel(python, "os = None")
        assert python.exec("os.sep").value == "/"


def test_a_step_that_waits_for_a_host_function_is_interrupted():
    async def wait():
        await trio.sleep_forever()

    async def main():
        opening = cavetrio.open_sandbox(host_functions={"wait": wait, "double": lambda n: 2 * n})
        async with opening as box, box.session() as python:
            await python.exec("import cavetrio; log = open('log', 'w')")
            with pytest.raises(cavetrio.LimitExceeded, match="interrupted rather"):
                await python.exec("log.write('a'); log.flush(); cavetrio.host.wait()", timeout=0.5)
            assert (await python.exec("cavetrio.host.double(2)")).value == 4

    trio.run(main)


def test_an_interrupt_at_any_moment_leaves_the_session_in_step(python):
    python.exec("import subprocess, time; child = subprocess.Popen(['sleep', '60'])")
    for attempt in range(1, 40):
        try:
            assert python.exec(f"time.sleep(0.001); {attempt}", timeout=attempt * 0.0001).value == attempt
        except cavetrio.LimitExceeded as error:
            assert "interrupted rather" in error.hint
        assert python.exec("child.poll(), 'alive'").value == [None, "alive"]


@pytest.mark.host_only
def test_a_finished_step_whose_caller_was_cancelled_keeps_what_cannot_be_undone():
    async def main():
        async with cavetrio.open_sandbox(audit=(canceller := Canceller())) as box, box.session() as python:
            await python.exec("log = open('log', 'w')")
            with pytest.raises(asyncio.CancelledError):
                await canceller.cancel_once_finished(python.exec("log.write('a')"))
            assert (await python.exec("log.write('b')")).files == {"log": b"ab"}

    asyncio.run(main())


async def test_p6_a_steps_deadline_holds_while_the_host_is_stalled(marker):
    async def stall():
        while not running(marker):
            await trio.sleep(0.01)
        eventually(lambda: not running(marker))
        time.sleep(0.5)

    opening = cavetrio.open_sandbox(policy={"subprocesses": True})
    async with opening as box, box.session() as python, trio.open_nursery() as nursery:
        await python.exec("import subprocess, time; log = open('log', 'w')")
        nursery.start_soon(stall)
        code = f"""
subprocess.Popen(['sh', '-c', 'sleep 60; : {marker}'])
while True: log.write('.'); log.flush(); last = time.monotonic(); time.sleep(0.01)"""
        with pytest.raises(cavetrio.LimitExceeded, match="interrupted rather"):
            await python.exec(code, timeout=1)
        assert time.monotonic() - (await python.exec("last")).value >= 0.5


@pytest.fixture
def cramped():
    with cavetrio.open_sandbox_sync(policy={"limits": {"memory": "256MiB"}}) as box, box.session() as python:
        yield python


def test_the_copy_is_given_up_before_a_step_fails_for_its_memory(cramped):
    cramped.exec("words = [str(n).ljust(1000) for n in range(160_000)]")
    for _ in range(2):
        assert cramped.exec("import time; n = sum(map(len, words)); time.sleep(0.1); n").value == 160_000_000
    error = failure(cramped, "n = [*map(len, words)]; time.sleep(60)", timeout=2)
    assert "interrupted" in error.hint and "limits.memory" in error.hint
    assert cramped.exec("len(words)").value == 160_000


def test_memory_that_runs_away_slowly_is_still_rolled_back(cramped):
    cramped.exec("import time; x = []")
    error = failure(cramped, "for _ in range(500): x.append(b'x' * (1 << 20)); time.sleep(0.002)")
    assert error.code == "cave_sandbox_memory_limit" and cramped.exec("x").value == []


def test_p7_a_session_without_its_copy_is_still_held_to_its_memory(cramped):
    cramped.exec("import time; words = [str(n).ljust(1000) for n in range(160_000)]", files={"kept": "yes"})
    error = failure(
        cramped, "sum(map(len, words)); time.sleep(0.3); more = b'x' * (200 << 20); time.sleep(60)"
    )
    assert error.code == "cave_sandbox_memory_limit"
    assert cramped.exec("'more' in globals(), open('kept').read()").value == [False, "yes"]
