"""Workers are forks of an interpreter that has already started, and has loaded libraries."""

import sqlite3
from contextlib import closing

import pytest

import cavetrio
from cavetrio import CallRefused, WorkerFailed
from tests.support import SNIPPET_TOOL, snippet, write_files

EFFECTS = [
    ({"TZ": "Asia/Tokyo"}, "time.localtime(0).tm_hour", 9),
    ({"TZ": "EST5"}, "datetime.datetime.fromtimestamp(0).hour, time.tzname[0]", [19, "EST"]),
    ({"TMPDIR": "."}, "os.path.samefile(tempfile.gettempdir(), '.')", True),
    ({"HOME": "/nowhere"}, "os.path.expanduser('~')", "/nowhere"),
    ({"PYTHONPATH": "/first:/second"}, "sys.path.index('/second') - sys.path.index('/first')", 1),
    ({"PYTHONWARNINGS": "error"}, "('error', None, Warning, None, 0) in warnings.filters", True),
    ({"PYTHONIOENCODING": "ascii:replace"}, "sys.stdout.encoding, sys.stdout.errors", ["ascii", "replace"]),
    ({"PYTHONUNBUFFERED": "1"}, "sys.stdout.write_through", True),
    ({"PYTHONFAULTHANDLER": "1"}, "faulthandler.is_enabled()", True),
    ({"LC_ALL": "C"}, "open(os.devnull).encoding.lower()", "utf-8"),
    ({"OMP_NUM_THREADS": "1", "PYTHON_VERSION": "3"}, "os.environ['OMP_NUM_THREADS']", "1"),
]
IMPORTS = "import datetime, faulthandler, os, sys, tempfile, time, warnings"


def open_with(folder, files, **policy):
    return cavetrio.open_sandbox_sync(write_files(folder, files) / "tools.py", policy=policy)


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    files = {"tools.py": SNIPPET_TOOL, "early.py": "import tempfile; tempfile.gettempdir()"}
    with open_with(tmp_path_factory.mktemp("early"), files, sources={"preload": ["early"]}) as box:
        yield box


@pytest.mark.parametrize(("env", "code", "expected"), EFFECTS)
def test_a_variable_takes_effect_in_a_call_and_a_session(box, env, code, expected):
    assert snippet(box, f"{IMPORTS}; result = {code}", env=env).value == expected
    with box.session(env=env) as python:
        assert python.exec(f"{IMPORTS}; {code}").value == expected


@pytest.mark.parametrize("name", ["PYTHONHASHSEED", "PYTHONOPTIMIZE", "LD_LIBRARY_PATH", "MALLOC_ARENA_MAX"])
def test_a_variable_that_comes_too_late_is_refused_except_for_a_command(box, name):
    with pytest.raises(CallRefused, match=f"(?s){name}.*as the interpreter starts.*policy's env"):
        snippet(box, "result = 1", env={name: "1"})
    with pytest.raises(CallRefused, match=name), box.session(env={name: "1"}) as python:
        python.exec("1")
    assert box.run(["printenv", name], env={name: "1"}).stdout == b"1\n"


def test_the_policys_own_variables_are_there_from_the_start(tmp_path):
    env = {"TZ": "Asia/Tokyo", "PYTHONHASHSEED": "0", "PYTHONOPTIMIZE": "1", "PYTHONPATH": "/first"}
    code = "time.localtime(0).tm_hour, sys.flags.hash_randomization, __debug__, '/first' in sys.path"
    with open_with(tmp_path, {"tools.py": SNIPPET_TOOL}, env=env) as box, box.session(env=env) as python:
        assert snippet(box, f"{IMPORTS}; result = {code}").value == [9, 0, False, True]
        assert python.exec(f"{IMPORTS}; {code}").value == [9, 0, False, True]


def test_a_variable_that_a_loaded_library_has_read_is_refused(tmp_path):
    early = "import os, numpy; MODE = os.getenv('MODE'); EVERYTHING = dict(os.environ)"
    policy = {"sources": {"preload": ["early"]}, "env": {"OTHER": "1"}}
    with open_with(tmp_path, {"tools.py": SNIPPET_TOOL, "early.py": early}, **policy) as box:
        for name, reader in (("MODE", "early"), ("OMP_NUM_THREADS", "openblas")):
            with pytest.raises(CallRefused, match=f"{name}.*{reader}"):
                snippet(box, "result = 1", env={name: "1"})
        assert snippet(box, "import os; result = os.environ['OTHER']", env={"OTHER": "2"}).value == "2"


USES = {
    "xgboost": """
        import numpy, xgboost
        rows = numpy.random.rand(2000, 5)
        made = xgboost.train({'nthread': 2}, xgboost.DMatrix(rows, rows[:, 0]), 3).save_raw()
        model = xgboost.Booster({'nthread': 2}, model_file=made)
        def use(): return len(model.predict(xgboost.DMatrix(rows, nthread=2))) == 2000
    """,
    "polars, imported only": """
        import polars
        def use(): return polars.read_csv(b'a\\n1\\n').height == 1
    """,
    "duckdb": """
        import duckdb
        db = duckdb.connect(config={'threads': 3})
        def use(): return db.execute('select max(range) from range(1000001)').fetchone() == (1000000,)
        use()
    """,
    "executor": """
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        def use(): return pool.submit(bool, 1).result()
        use()
    """,
}


@pytest.mark.parametrize("library", USES)
def test_a_preloaded_module_that_has_used_threads_works(tmp_path, library):
    files = {"tools.py": SNIPPET_TOOL, "early.py": USES[library]}
    with open_with(tmp_path, files, extends="data", sources={"preload": ["early"]}) as box:
        for _ in range(2):
            assert snippet(box, "import early; result = early.use()", timeout=20).value is True
        with box.session() as python:
            assert python.exec("import early; early.use()", timeout=20).value is True


UNKNOWN_POOL = """
    import ctypes
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
"""


@pytest.mark.parametrize("early", ["import polars; polars.read_csv(b'a\\n1\\n')", UNKNOWN_POOL])
def test_a_preloaded_module_whose_threads_a_fork_would_miss_is_refused(tmp_path, early):
    files = {"tools.py": SNIPPET_TOOL, "early.py": early}
    with pytest.raises(WorkerFailed, match=r"(?s)'early' starts native threads.*sources\.preload"):
        open_with(tmp_path, files, extends="data", sources={"preload": ["early"]}).close()


def test_a_variable_that_loaded_native_code_reads_is_refused(tmp_path):
    code, env = "import polars; result = polars.thread_pool_size()", {"POLARS_MAX_THREADS": "7"}
    with open_with(
        tmp_path, {"tools.py": SNIPPET_TOOL}, extends="data", sources={"preload": ["polars"]}
    ) as box:
        with pytest.raises(CallRefused, match=r"POLARS_MAX_THREADS.*polars.*loaded ahead"):
            snippet(box, code, env=env)
        with pytest.raises(CallRefused, match="POLARS_MAX_THREADS"), box.session(env=env) as python:
            python.exec("1")
        assert (
            snippet(box, "import os; result = os.getenv('POLARS_MINE')", env={"POLARS_MINE": "1"}).value
            == "1"
        )
    with open_with(tmp_path, {}, sources={"preload": {"only": []}}) as box:
        assert snippet(box, code, env=env).value == 7


@pytest.fixture
def granted(tmp_path):
    """Opens a sandbox whose preloaded module has a FOLDER with a table and a database in it."""
    folder = write_files(tmp_path / "data", {"rows": "head\n" + "row\n" * 10_000})
    with closing(sqlite3.connect(folder / "db")) as db:
        db.executescript("create table t (n); insert into t values (7)")

    def open_sandbox(early):
        early = f"import ctypes, logging, mmap, sqlite3; FOLDER = {str(folder)!r}\n{early}"
        policy = {"sources": {"preload": ["early"]}, "filesystem": {"write": [str(folder)]}}
        return open_with(tmp_path / "app", {"tools.py": SNIPPET_TOOL, "early.py": early}, **policy)

    return open_sandbox


@pytest.mark.parametrize(
    ("early", "use", "expected"),
    [
        ("f = open(FOLDER + '/rows'); f.readline()", "len(f.read())", 40_000),
        ("f = open(FOLDER + '/rows'); m = mmap.mmap(f.fileno(), 0, prot=1)", "m.size()", 40_005),
        ("f = open('/dev/urandom', 'rb')", "len(f.read(8))", 8),
        (
            "db = sqlite3.connect(f'file:{FOLDER}/db?mode=ro', uri=True)",
            "[*db.execute('select * from t')]",
            [[7]],
        ),
        ("call = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 7)", "call()", 7),
        ("cycle = [open(FOLDER + '/new', 'w')]; cycle.append(cycle); del cycle", "1", 1),
    ],
)
def test_each_worker_reads_a_preloaded_modules_file_from_where_that_left_off(granted, early, use, expected):
    with granted(early) as box:
        for _ in range(2):
            assert snippet(box, f"from early import *; result = {use}").value == expected
        with box.session() as python:
            assert python.exec(f"from early import *; {use}").value == expected


@pytest.mark.parametrize("mode", ["a", "w"])
def test_a_preloaded_modules_log_gets_every_calls_records(granted, tmp_path, mode):
    with granted(
        f"logging.basicConfig(filename=FOLDER + '/log', filemode='{mode}'); logging.error(0)"
    ) as box:
        for number in (1, 2):
            assert snippet(box, f"import logging; logging.error({number})").stderr == b""
        assert (tmp_path / "data/log").read_text().split() == [f"ERROR:root:{n}" for n in range(3)]


@pytest.mark.parametrize("early", ["db = sqlite3.connect(FOLDER + '/db')", "f = open(FOLDER + '/db', 'a')"])
def test_a_preloaded_module_that_leaves_a_file_open_for_writing_is_refused(granted, early):
    with pytest.raises(WorkerFailed, match=r"(?s)'early' leaves '.*/db' open for writing.*inside the tool"):
        granted(early).close()
