"""What works in a script works in a tool, under the default policy."""

import gzip
import io
import zipfile

import pytest

import cavetrio
from tests.support import snippet, write_files

SNIPPETS = {
    "threads": """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(16) as pool:
            assert sum(pool.map(abs, range(100))) == 4950
    """,
    "asyncio": """
        import asyncio, socket
        async def main():
            one, other = socket.socketpair()
            reader, _ = await asyncio.open_connection(sock=one)
            await asyncio.to_thread(other.sendall, b"line\\n")
            return await asyncio.wait_for(reader.readline(), 20)
        assert asyncio.run(main()) == b"line\\n"
    """,
    "temporary files": """
        import mmap, os, shutil, tempfile
        with tempfile.TemporaryFile() as file:
            file.truncate(4096)
            mmap.mmap(file.fileno(), 0)[:2] = b"ab"
            assert file.read(2) == b"ab"
        with tempfile.TemporaryDirectory() as folder:
            open(folder + "/a", "w").close()
            shutil.copytree(folder, "copy")
            os.replace(folder + "/a", "moved")
    """,
    "sqlite3": """
        import sqlite3
        database = sqlite3.connect("a.db")
        assert database.execute("pragma journal_mode=wal").fetchone() == ("wal",)
        database.executescript("create table t(n); insert into t values (1), (2); vacuum")
        assert sqlite3.connect("a.db").execute("select sum(n) from t").fetchone() == (3,)
    """,
    "ssl": """
        import hashlib, ssl
        assert ssl.create_default_context().cert_store_stats()["x509_ca"] > 0
        assert len(hashlib.scrypt(b"a", salt=b"b", n=2, r=1, p=1)) == 64
    """,
    "zoneinfo": """
        import datetime, zoneinfo
        assert datetime.datetime(2024, 7, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")).tzname() == "CEST"
    """,
    "who and where": """
        import getpass, locale, mimetypes, os, pathlib, platform, pwd, shutil, socket, uuid
        assert getpass.getuser() and pwd.getpwuid(os.getuid()) and pathlib.Path.home().is_dir()
        assert platform.platform() and os.cpu_count() and socket.gethostname() and uuid.uuid1()
        assert shutil.disk_usage(".").free and mimetypes.guess_type("a.png")[0] == "image/png"
        assert locale.getpreferredencoding().lower() == "utf-8"
    """,
    "signals": """
        import signal, threading
        rang = threading.Event()
        signal.signal(signal.SIGALRM, lambda *_: rang.set())
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        while not rang.is_set(): pass
    """,
    "package metadata": """
        import importlib.metadata
        assert importlib.metadata.version("attrs")
    """,
}
LIBRARIES = """
import io
import matplotlib.pyplot as plt
import numpy, pandas, polars
from cavetrio import tool

@tool
def with_numpy():
    square = numpy.eye(300) * 2
    return numpy.linalg.inv(square @ square).diagonal()[:2]

@tool
def with_pandas():
    frame = pandas.read_csv("in.csv", parse_dates=["day"])
    frame["day"] = frame.day.dt.tz_localize("Asia/Tokyo")
    return frame.groupby("kind").n.sum().to_dict()

@tool
def with_polars():
    polars.read_csv("in.csv").write_parquet("in.parquet")
    sums = polars.scan_parquet("in.parquet").group_by("kind").agg(polars.col("n").sum())
    return dict(sums.collect().rows())

@tool
def with_matplotlib():
    plt.plot([1, 2])
    plt.title("A title")
    plt.savefig("plot.png")
"""
CSV = {"in.csv": "day,kind,n\n2024-01-01,a,1\n2024-01-02,a,2\n2024-01-03,b,5\n"}
MODULE_LEVEL = """
import atexit, gzip, itertools, logging, logging.handlers, os, queue, sqlite3, tempfile, threading, zipfile
from concurrent.futures import ThreadPoolExecutor
from cavetrio import tool

NUMBERS = (n for n in itertools.count())
DATABASE = sqlite3.connect(":memory:")
DATABASE.execute("create table t(n)")
POOL = ThreadPoolExecutor(2)
POOL.submit(int).result()
ASKED, ANSWERED = queue.Queue(), queue.Queue()
threading.Thread(target=lambda: ANSWERED.put(ASKED.get() * 2), daemon=True).start()
LOG = open("log.txt", "w")
PACKED = gzip.open("log.gz", "wt")
ARCHIVE = zipfile.ZipFile("all.zip", "w")
SCRATCH = tempfile.TemporaryDirectory(dir=".")
open(SCRATCH.name + "/scrap", "w").close()
logging.root.addHandler(logging.handlers.MemoryHandler(100, target=logging.FileHandler("held.log")))
atexit.register(lambda: LOG.write(" and goodbye"))
print("loading")

@tool
def use_it_all(fail: bool = False):
    DATABASE.execute("insert into t values (1)")
    ASKED.put(21)
    LOG.write("hello")
    PACKED.write("packed")
    ARCHIVE.writestr("a.txt", "zipped")
    logging.warning("logged")
    assert not fail
    rows = DATABASE.execute("select count(*) from t").fetchone()[0]
    return next(NUMBERS), rows, ANSWERED.get(timeout=20), POOL.submit(abs, -1).result(20)
"""


@pytest.fixture(scope="module")
def box(snippet_entry):
    with cavetrio.open_sandbox_sync(snippet_entry) as box:
        yield box


@pytest.mark.parametrize("name", SNIPPETS)
def test_the_standard_library(box, name):
    assert snippet(box, SNIPPETS[name]).stderr == b""


@pytest.fixture(scope="module")
def data_box(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("data"), {"tools.py": LIBRARIES})
    with cavetrio.open_sandbox_sync(folder / "tools.py") as box:
        yield box


@pytest.mark.parametrize(
    ("name", "value"),
    [("with_numpy", [0.25, 0.25]), ("with_pandas", {"a": 3, "b": 5}), ("with_polars", {"a": 3, "b": 5})],
)
def test_data_libraries(data_box, name, value):
    for _ in range(2):
        result = data_box.call(name, files=CSV)
        assert (result.value, result.stderr, result.denials) == (value, b"", ())


def test_matplotlib(data_box):
    for _ in range(2):
        result = data_box.call("with_matplotlib")
        assert (result.files["plot.png"][:4], result.stderr) == (b"\x89PNG", b"")


def test_a_modules_own_objects_are_new_for_each_call_and_are_finished_as_in_a_script(tmp_path):
    write_files(tmp_path, {"tools.py": MODULE_LEVEL})
    with cavetrio.open_sandbox_sync(tmp_path / "tools.py") as box:
        results = [box.call("use_it_all") for _ in range(4)]
        with pytest.raises(cavetrio.ToolFailed) as caught:
            box.call("use_it_all", {"fail": True})
    assert [result.value for result in results] == [[0, 1, 42, 1]] * 4
    for result in (*results, caught.value.result):
        files = result.files
        assert (result.stdout, result.stderr) == (b"loading\n", b"")
        assert sorted(files) == ["all.zip", "held.log", "log.gz", "log.txt"]
        assert (files["log.txt"], files["held.log"]) == (b"hello and goodbye", b"logged\n")
        assert gzip.decompress(files["log.gz"]) == b"packed"
        assert zipfile.ZipFile(io.BytesIO(files["all.zip"])).read("a.txt") == b"zipped"


def test_a_variable_set_before_an_import_reaches_the_library(tmp_path):
    source = """
        import os
        os.environ["PYTHONTZPATH"] = "/chosen"
        import zoneinfo
        from cavetrio import tool

        @tool
        def search_path():
            return zoneinfo.TZPATH
    """
    with cavetrio.open_sandbox_sync(write_files(tmp_path, {"tools.py": source}) / "tools.py") as box:
        assert box.call("search_path").value == ["/chosen"]
