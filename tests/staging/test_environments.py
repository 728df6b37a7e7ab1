import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import attrs
import pytest

import cavetrio
from cavetrio.linux.pathnames import is_beneath
from cavetrio.staging import find_interpreter, stage, staged


def readable(path, read):
    return any(is_beneath(str(path), granted) for granted in read)


def test_this_interpreter():
    read = find_interpreter().read
    assert all(
        readable(path, read) for path in (sys.executable, os.__file__, pytest.__file__, cavetrio.__file__)
    )
    assert not any(readable(path, read) for path in (__file__, Path.home(), sys.prefix))


@pytest.mark.parametrize("environment", [".", ".venv"])
def test_an_environment_in_the_project(write, environment):
    private = ["tools.py", ".env", "lib/own.py", "bin/deploy", "share/key", "src/mine.py"]
    script = (
        "import json, attrs, cavetrio.staging as s\nprint(json.dumps(attrs.asdict(s.find_interpreter())))"
    )
    files = {"host.py": script, "a-1.dist-info/METADATA": "", "vendor/b-1.dist-info/METADATA": ""}
    folder = write(files | dict.fromkeys(private, ""))
    prefix = folder / environment
    venv.create(prefix, symlinks=True)
    paths = [
        folder / "vendor",
        folder / "src",
        Path(attrs.__file__).parents[1],
        Path(cavetrio.__file__).parents[1],
    ]
    output = subprocess.check_output(
        [prefix / "bin/python", folder / "host.py"], env={"PYTHONPATH": ":".join(map(str, paths))}, cwd="/"
    )
    found = json.loads(output)
    assert found["environment"] == str(prefix)
    needed = [
        folder / "vendor",
        prefix / "pyvenv.cfg",
        prefix / "bin/python",
        *prefix.glob("lib/*/site-packages"),
    ]
    assert all(readable(path, found["read"]) for path in needed)
    assert not any(readable(folder / name, found["read"]) for name in private)


@pytest.fixture
def site_packages(tmp_path, monkeypatch):
    """Adds app/.venv/site-packages to the interpreter's libraries."""
    real = find_interpreter()
    paths = (*real.library_paths, f"{tmp_path}/app/.venv/site-packages")
    monkeypatch.setattr(staged, "find_interpreter", lambda: attrs.evolve(real, library_paths=paths))
    return "app/.venv/site-packages"


def test_a_library_inside_the_root_is_not_a_source(write, site_packages):
    folder = write({"app/tools.py": "import installed", f"{site_packages}/installed.py": ""})
    result = stage(folder / "app/tools.py")
    assert (len(result.files), result.libraries) == (1, ("installed",))


def test_an_installed_entry_is_read_in_place(write, site_packages):
    folder = write({f"{site_packages}/kit/__init__.py": "", f"{site_packages}/kit/tools.py": "import csv"})
    result = stage(folder / site_packages / "kit/tools.py")
    assert (result.entry_module, result.libraries) == ("kit.tools", ("csv",))
    assert not any((result.files, result.import_paths, result.read_grants, result.shadowed))


@pytest.mark.parametrize(
    ("package", "hook", "text"),
    [
        ("mine", "mine.pth", "# comment\r\n{project}\r\nimport os\r\n"),
        ("mine", "__editable___mine_finder.py", "MAPPING: dict[str, str] = {{'mine': '{project}/mine'}}"),
        ("src", "__editable___mine_finder.py", "MAPPING = {{'mine': '{project}/src'}}"),
        ("mine", "_editable_impl_mine.py", "F.map_module('mine', '{project}/mine/__init__.py')"),
    ],
)
def test_an_editable_install(write, tmp_path, imported, site_packages, package, hook, text):
    source = "from pathlib import Path\nVALUE = (Path(__file__).parent / 'data/a.txt').read_text()"
    write(
        {
            "app/tools.py": "from mine.used import VALUE",
            f"{site_packages}/{hook}": text.format(project=tmp_path / "project"),
            f"project/{package}/used.py": source,
            f"project/{package}/data/a.txt": "data",
            **{f"project/{package}/{name}": "" for name in ("__init__.py", "unused.py", ".env")},
            "project/notes.txt": "",
        }
    )
    result = stage(tmp_path / "app/tools.py")
    assert {os.path.basename(path) for path in result.files} == {
        "tools.py",
        "__init__.py",
        "used.py",
        "a.txt",
    }
    assert f"{tmp_path}/project" not in result.read_grants
    assert imported(result) == "data"
