"""A path that a library is refused is a denial too, and following the hints makes the step pass."""

import sqlite3
from contextlib import closing

import duckdb
import polars
import pytest
from ruamel.yaml import YAML

from cavetrio import ToolFailed, open_sandbox_sync
from tests.support import write_files

INSERT = "import sqlite3; c = sqlite3.connect('@/a.db'); c.execute('insert into t values (1)'); c.commit()"
CREATE = "import duckdb; duckdb.connect('@/d.duckdb').execute('create table t (x int)')"
AS_PYARROW = "import os\nif not os.path.exists(p := '@/c.csv'): raise FileNotFoundError(p)\nopen(p)"
# The step, what is granted at first, and each hint in turn.
CASES = [
    ("import sqlite3; sqlite3.connect('@/a.db').execute('select * from t')", {}, ["read @/a.db"]),
    ("import sqlite3; sqlite3.connect('file:@/a.db?mode=ro', uri=True)", {}, ["read @/a.db"]),
    (INSERT, {}, ["read @/a.db", "write @"]),
    (INSERT.replace("'@/a.db'", "'@/a.' + 'db'"), {"write": "@/a.db"}, ["write @"]),
    (CREATE, {"read": "@"}, ["write @"]),
    (CREATE, {"write": "@/d.duckdb"}, ["write @"]),
    ("import duckdb; duckdb.sql(\"select * from '@/c.csv'\")", {}, ["read @/c.csv"]),
    ("import duckdb; duckdb.sql(\"select * from '@/*.csv'\")", {}, ["read @"]),
    ("import polars; polars.read_parquet('@/p.parquet')", {}, ["read @/p.parquet"]),
    ("import polars; polars.DataFrame({'a': [1]}).write_parquet('@/new.parquet')", {}, ["write @"]),
    ("import pandas; pandas.DataFrame().to_csv('@/new.csv')", {}, ["write @"]),
    ("import pandas; pandas.read_csv('@/c.csv').to_json()", {}, ["read @/c.csv"]),
    (AS_PYARROW, {}, ["read @/c.csv"]),
    ("import zipfile; zipfile.ZipFile('@/new.zip','w')", {}, ["write @"]),
    ("import tarfile; tarfile.open('@/new.tgz', 'w:gz')", {}, ["write @"]),
    ("import logging; logging.FileHandler('@/new.log')", {}, ["write @"]),
]


@pytest.fixture
def data(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("d"), {"c.csv": "a\n1\n"})
    with closing(sqlite3.connect(folder / "a.db")) as database:
        database.execute("create table t (x)")
    duckdb.connect(folder / "d.duckdb").close()
    polars.DataFrame({"a": [1]}).write_parquet(folder / "p.parquet")
    return str(folder)


def denials_of(code, rules):
    with open_sandbox_sync(policy={"extends": "data", "filesystem": rules}) as box, box.session() as session:
        try:
            session.exec(code)
        except ToolFailed as error:
            return [each for each in error.result.denials if each.kind in ("read", "write")]
    return None


@pytest.mark.parametrize(("code", "granted", "hints"), CASES)
def test_the_hints_for_a_librarys_paths_work(data, code, granted, hints):
    code, rules = code.replace("@", data), {key: [path.replace("@", data)] for key, path in granted.items()}
    for hint in hints:
        key, path = hint.replace("@", data).split()
        [denial] = denials_of(code, rules)
        assert YAML(typ="safe").load(denial.hint) == {"filesystem": {key: [path]}}
        rules.setdefault(key, []).append(path)
    assert denials_of(code, rules) is None


@pytest.mark.parametrize(
    "code",
    [
        "import sqlite3; sqlite3.connect('@/missing/a.db')",
        "import sqlite3; sqlite3.connect('file:@/a.db?mode=ro', uri=True).execute('drop table t')",
        "import duckdb; duckdb.sql(\"select * from '@/missing.csv'\")",
        "import pandas; pandas.DataFrame().to_csv('@/missing/new.csv')",
    ],
)
def test_a_librarys_own_failure_is_not_a_denial(data, code):
    assert denials_of(code.replace("@", data), {"write": [data]}) == []
