import marshal
import warnings

import pytest

from cavetrio.policy.language.model import Rule
from cavetrio.staging import stage


def names(staged, folder):
    return {path.removeprefix(f"{folder}/") for path in staged.files}


def test_the_import_graph_is_staged_and_nothing_else(write, imported):
    wanted = {
        "tools.py": "import importlib, pkg.a\nfrom space.deep import leaf\nfrom stars import *\n"
        "def later():\n    import lazy\n    return lazy.X\n"
        "VALUE = pkg.a.X, leaf.X, later(), importlib.import_module('dynamic').X, named.X",
        "pkg/__init__.py": "",
        "pkg/a.py": "from .sub.b import X",
        "pkg/sub/__init__.py": "",
        "pkg/sub/b.py": "from .. import c\nimport importlib\n"
        "importlib.import_module('..d', __package__)\nX = c.X",
        "pkg/c.py": "X = 1",
        "pkg/d.py": "",
        "space/deep/leaf.py": "X = 2",
        "lazy.py": "X = 3\nimport tools",
        "dynamic.py": "X = 4",
        "stars/__init__.py": "__all__ = ['named']",
        "stars/named.py": "X = 5",
    }
    unwanted = dict.fromkeys([".env", "other.py", "pkg/unused.py", "pkg/notes.txt", "json/data.txt"], "")
    folder = write(wanted | unwanted)
    staged = stage(folder / "tools.py")
    assert names(staged, folder) == set(wanted)
    assert staged.code.keys() == staged.files.keys()
    assert staged.read_grants == staged.import_paths == (str(folder),)
    assert imported(staged) == "(1, 2, 3, 4, 5)"


@pytest.mark.parametrize(
    ("entry", "root", "module"),
    [
        ("app/sub/tools.py", None, "app.sub.tools"),
        ("app/sub/tools.py", ".", "app.sub.tools"),
        ("app", None, "app"),
    ],
)
@pytest.mark.parametrize("regular", [True, False])
def test_an_entry_in_a_package(write, imported, entry, root, module, regular):
    files = {"app/sub/tools.py": "from ..types import VALUE\nimport types", "app/types.py": "VALUE = 7"}
    files["app/__init__.py"] = "from .types import VALUE"
    folder = write(files | ({"app/sub/__init__.py": ""} if regular else {}))
    staged = stage(folder / entry, folder if root or not regular else None)
    assert (staged.entry_module, imported(staged)) == (module, "7")


@pytest.mark.parametrize("name", ["my-tools.py", "my.tools.py", "tools", "calendar.py", "code.py", "time.py"])
def test_odd_entry_names(write, imported, name):
    source = "import calendar, code, time, helper\nVALUE = calendar.isleap(2028), code.__name__, helper.X"
    folder = write({name: source, "helper.py": "import email.utils, pdb\nX = 1"})
    staged = stage(folder / name)
    assert imported(staged) == "(True, 'code', 1)"
    assert staged.entry_path == str(folder / name)
    assert marshal.loads(staged.code[staged.entry_path]).co_filename == staged.entry_path


@pytest.mark.parametrize("package", ["plain", "code", "my.app", "time"])
def test_relative_imports_in_a_plain_folder(write, imported, package):
    folder = write({f"{package}/tools.py": "from .helper import VALUE", f"{package}/helper.py": "VALUE = 1"})
    assert imported(stage(folder / package / "tools.py")) == "1"


def test_script_style_imports_inside_a_package(write, imported):
    folder = write(
        {
            "app/__init__.py": "",
            "app/tools.py": "import helper, calendar\nfrom . import calendar as own\n"
            "VALUE = int(calendar.MONDAY), own.X",
            "app/helper.py": "",
            "app/calendar.py": "X = 1",
        }
    )
    assert imported(stage(folder / "app/tools.py")) == "(0, 1)"


def test_a_sibling_takes_the_place_of_a_library_as_in_a_script(write, imported):
    folder = write({"tools.py": "from secrets import VALUE", "secrets.py": "VALUE = 1"})
    staged = stage(folder / "tools.py")
    assert (imported(staged), staged.shadowed, staged.libraries) == ("1", ("secrets",), ())


def test_roots_and_preloaded_modules(write, imported):
    folder = write(
        {"app/tools.py": "from shared import VALUE", "lib/shared.py": "VALUE = 1", "lib/slow.py": ""}
    )
    staged = stage(
        folder / "app/tools.py", roots=(Rule(f"{folder}/lib"),), preload=(Rule("slow"), Rule("json"))
    )
    assert names(staged, folder) == {"app/tools.py", "lib/shared.py", "lib/slow.py"}
    assert set(staged.read_grants) == {f"{folder}/app", f"{folder}/lib"}
    assert imported(staged) == "1"


def test_no_entry_stages_nothing():
    staged = stage(None)
    assert (staged.entry_module, staged.files, staged.read_grants, staged.import_paths) == (None, {}, (), ())


@pytest.mark.parametrize(
    "source", ["def f(:", "\0", "return", "x = " + "-" * 100_000 + "1", b"'\xff'"], ids=len
)
def test_a_broken_file_is_staged_without_code(write, source):
    staged = stage(write({"tools.py": source}) / "tools.py")
    assert (len(staged.files), staged.code) == (1, {})


@pytest.mark.parametrize(
    "source",
    [
        b"\xef\xbb\xbfimport helper\r\n",
        b"# coding: latin-1\nimport helper # \xe9",
        b"import helper\n'\\d' is 1",
    ],
)
def test_files_as_people_save_them(write, source):
    before = list(warnings.filters)  # which make a warning an error
    assert len(stage(write({"tools.py": source, "helper.py": ""}) / "tools.py").code) == 2
    assert warnings.filters == before


def test_a_chain_of_five_thousand_files(write):
    folder = write(
        {f"m{index}.py": f"import m{index + 1}" for index in range(4999)} | {"m4999.py": "import csv"}
    )
    staged = stage(folder / "m0.py")
    assert (len(staged.code), staged.libraries) == (5000, ("csv",))


@pytest.mark.parametrize(
    ("statement", "goes_on"),
    [
        ('"""Doc."""\nLIMIT: int = 3 * 4', True),
        ("log = logging.getLogger(__name__)\nHERE = Path(__file__).resolve().parent", True),
        ("@tool(timeout=1)\ndef f(a=()):\n    os.environ['A'] = '1'", True),
        ("class A:\n    x: int = 1\n    @property\n    def y(self): ...", True),
        ("if TYPE_CHECKING:\n    import setter", True),
        ("if __name__ == '__main__':\n    main()", True),
        ("try:\n    import not_installed\nexcept ImportError:\n    not_installed = None", True),
        ("import quiet", True),
        ("os.environ['A'] = '1'", False),
        ("x = os.environ.setdefault('A', '1')", False),
        ("load_dotenv()", False),
        ("class A:\n    os.putenv('A', '1')", False),
        ("@configure\ndef f(): ...", False),
        ("import setter", False),
        ("if os.name:\n    import setter", False),
    ],
)
def test_libraries_are_imported_early_until_something_may_affect_them(write, statement, goes_on):
    opening = "import os, logging\nfrom pathlib import Path\nfrom cavetrio import tool\n"
    folder = write(
        {
            "tools.py": f"{opening}{statement}\nimport csv",
            "setter.py": "import os\nos.environ['A'] = '1'",
            "quiet.py": "X = 1",
        }
    )
    assert stage(folder / "tools.py").libraries == ("os", "logging", "pathlib", *["csv"] * goes_on)


def test_libraries_follow_the_import_order(write):
    source = "import csv, this, helper\nfrom matplotlib import pyplot, rcParams\ndef f():\n    import wave"
    folder = write({"tools.py": source, "helper.py": "import json\nif json:\n    import shlex"})
    assert stage(folder / "tools.py").libraries == ("csv", "json", "matplotlib", "matplotlib.pyplot")
