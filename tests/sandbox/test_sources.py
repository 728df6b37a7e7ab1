"""Staging from end to end: real projects and Python set-ups, opened and called."""

import ast
import gc
import os
import shutil
import sys
from pathlib import Path

import pytest

import cavetrio
from cavetrio.staging.scan import scan
from tests.sandbox.environments import make_environment, snippet_with
from tests.support import SNIPPET_TOOL, snippet, write_files

READABLE = """
    def is_readable(path):
        try:
            open(path).close()
            return True
        except OSError:
            return False
    result = [path for path in paths if is_readable(path)]
"""


def test_every_kind_of_import_works_and_nothing_else_is_staged(tmp_path):
    used = {
        "app/__init__.py": "from .tools import *",
        "app/tools.py": """
            import cavetrio
            from . import sibling
            from .deep.inner import INNER

            @cavetrio.tool
            def gather():
                from space.part import PART
                import importlib.resources, shared
                prompt = importlib.resources.files("app").joinpath("prompt.txt").read_text()
                return [sibling.SIBLING, INNER, PART, shared.SHARED, prompt]
        """,
        "app/sibling.py": "SIBLING = 1",
        "app/deep/__init__.py": "",
        "app/deep/inner.py": "from ..sibling import SIBLING\nINNER = SIBLING + 1",
        "app/prompt.txt": "5",
        "space/part.py": "PART = 3",
        "../common/shared.py": "SHARED = 4",
    }
    unused = dict.fromkeys([".env", "app/unused.py", "space/unused.py", "../common/unused.py"], "")
    project = write_files(
        tmp_path / "project", used | unused | {"app/__init__.py": used["app/__init__.py"] + SNIPPET_TOOL}
    )
    policy = {"sources": {"roots": [str(tmp_path / "common")], "include": [f"{project}/app/*.txt"]}}
    with cavetrio.open_sandbox_sync(project / "app", policy=policy) as box:
        assert box.call("gather").value == [1, 2, 3, 4, "5"]
        paths = [os.path.normpath(project / name) for name in unused]
        assert snippet(box, READABLE, given={"paths": paths}).value == []


@pytest.mark.host_only
def test_an_edit_takes_effect_in_the_next_sandbox(tmp_path):
    write_files(tmp_path, {"tools.py": SNIPPET_TOOL + "def later(): import helper", "helper.py": "VALUE = 1"})
    code = "import helper; result = helper.VALUE"
    with cavetrio.open_sandbox_sync(tmp_path / "tools.py") as box:
        write_files(tmp_path, {"helper.py": "VALUE = 2"})
        assert snippet(box, code).value == 1
    with cavetrio.open_sandbox_sync(tmp_path / "tools.py") as box:
        assert snippet(box, code).value == 2


def test_sources_that_the_host_removes_are_still_imported(tmp_path):
    lazy = "def later(): import plain, package.inner, space.deep.part"
    modules = dict.fromkeys(["plain.py", "package/__init__.py", "package/inner.py", "space/deep/part.py"], "")
    project = write_files(tmp_path / "project", {"tools.py": SNIPPET_TOOL + lazy, **modules})
    with cavetrio.open_sandbox_sync(project / "tools.py") as box:
        shutil.rmtree(project)
        code = "import tools, sys; tools.later(); result = sys.modules['space.deep.part'].__file__"
        for _ in range(2):
            assert snippet(box, code).value == f"{project}/space/deep/part.py"


@pytest.mark.host_only
def test_an_entry_named_like_a_library(tmp_path):
    write_files(tmp_path, {"calendar.py": "import calendar; assert calendar.isleap(2024)" + SNIPPET_TOOL})
    with cavetrio.open_sandbox_sync(tmp_path / "calendar.py") as box:
        assert snippet(box, "result = 1").value == 1


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff{}".format,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: f"# coding: latin-1\n{text}",
    ],
)
@pytest.mark.host_only
def test_sources_as_editors_save_them(tmp_path, saved):
    text = saved("from cavetrio import tool\n@tool\ndef fail():\n    raise ValueError('é')\n")
    (folder := tmp_path / "my project é").mkdir()
    (folder / "my-tools.py").write_bytes(text.encode("latin-1" if "coding" in text else "utf-8"))
    with (
        cavetrio.open_sandbox_sync(folder / "my-tools.py") as box,
        pytest.raises(cavetrio.ToolFailed) as caught,
    ):
        box.call("fail")
    assert (caught.value.message, "raise ValueError('é')" in caught.value.traceback) == (
        "ValueError: é",
        True,
    )


def test_a_parse_that_another_thread_interrupts():
    """Sandboxes are staged in threads. A finalizer that parses in the midst stands in for a second one."""

    class Intruder:
        def __del__(self):
            ast.parse("x")

    source = b"import json\n" + b"x = [1, 2]\n" * 2000
    gc.collect()
    intruder = Intruder()
    intruder.cycle = intruder
    del intruder
    assert [each.module for each in scan(source, "/tools.py").imports] == ["json"]


def test_five_thousand_source_files(tmp_path):
    files = {"tools.py": SNIPPET_TOOL + "def later(): import " + ", ".join(f"p{n}" for n in range(50))}
    for package in range(50):
        files[f"p{package}/__init__.py"] = "from . import " + ", ".join(f"m{n}" for n in range(100))
        files |= {f"p{package}/m{n}.py": "VALUE = 1" for n in range(100)}
    write_files(tmp_path, files)
    code = "result = sum(getattr(__import__(f'p{p}'), f'm{m}').VALUE for p in range(50) for m in range(100))"
    with cavetrio.open_sandbox_sync(tmp_path / "tools.py") as box:
        assert snippet(box, code).value == 5000


@pytest.mark.parametrize("environment", [".venv", "."])
def test_a_virtual_environment_inside_the_project(tmp_path, environment):
    private = {".env": "", "notes.txt": "", "lib/own.py": "", "bin/deploy": ""}
    write_files(tmp_path, {"tools.py": "import installed" + SNIPPET_TOOL, **private})
    python, site_packages = make_environment(tmp_path / environment)
    write_files(site_packages, {"installed.py": ""})
    paths = [str(site_packages / "installed.py"), *(str(tmp_path / name) for name in private)]
    assert snippet_with(python, "tools.py", READABLE, given={"paths": paths}, cwd=tmp_path) == paths[:1]


@pytest.mark.host_only
def test_an_editable_install(tmp_path):
    library = {"src/mine/__init__.py": "VALUE = 7", "src/mine/data.txt": "", ".env": "", "pyproject.toml": ""}
    write_files(tmp_path / "library", library)
    write_files(tmp_path, {"app/tools.py": "import mine" + SNIPPET_TOOL})
    python, site_packages = make_environment(tmp_path / "environment")
    write_files(site_packages, {"__editable__.mine-1.0.pth": f"{tmp_path}/library/src\n"})
    paths = [f"{tmp_path}/library/{name}" for name in library]
    code = READABLE + "    import mine; result.append(mine.VALUE)"
    assert snippet_with(python, tmp_path / "app/tools.py", code, given={"paths": paths}) == [*paths[:2], 7]


@pytest.mark.parametrize("style", ["pyenv", "uv"])
def test_an_interpreter_behind_symlinks(tmp_path, snippet_entry, style):
    real = Path(sys._base_executable).resolve()
    tool_folder = write_files(tmp_path / style, {"credentials": ""})
    if style == "pyenv":  # versions/3 -> the prefix, and the environment is reached by a link too
        (tool_folder / "3").symlink_to(real.parents[1])
        base = tool_folder / "3/bin" / real.name
    else:  # bin/python3 -> cpython-3/bin/python3.x, and cpython-3 -> cpython-3.x.y -> the prefix
        (tool_folder / "cpython-3.x.y").symlink_to(real.parents[1])
        (tool_folder / "cpython-3").symlink_to("cpython-3.x.y")
        (tool_folder / "bin").mkdir()
        (base := tool_folder / "bin/python3").symlink_to(f"../cpython-3/bin/{real.name}")
    make_environment(tool_folder / "envs/one", python=base)
    (tmp_path / "one").symlink_to(tool_folder / "envs/one")
    (tmp_path / "policy.yaml").write_text("subprocesses: true")
    child = """
    import subprocess, sys
    result.append(subprocess.check_output([sys.executable, "-c", "import attrs, ssl; print(1)"], text=True))
    """
    paths = [str(tmp_path / "one/pyvenv.cfg"), str(tool_folder / "credentials")]
    options = ("--policy", tmp_path / "policy.yaml")
    value = snippet_with(
        tmp_path / "one/bin/python", snippet_entry, READABLE + child, *options, given={"paths": paths}
    )
    assert value == [paths[0], "1\n"]


@pytest.mark.parametrize(
    ("link", "target", "code"),
    [
        ("tools.py", "real.py", "cave_tool_sandbox_entry_escapes_root"),
        ("helper.py", "real.py", "cave_tool_sandbox_source_escapes_root"),
        ("helper", "package", "cave_tool_sandbox_source_escapes_root"),
    ],
)
@pytest.mark.host_only
def test_a_symlink_out_of_the_root(tmp_path, link, target, code):
    write_files(tmp_path / "outside", {"real.py": SNIPPET_TOOL, "package/__init__.py": SNIPPET_TOOL})
    (project := tmp_path / "project").mkdir()
    (project / link).symlink_to(tmp_path / "outside" / target)
    if link != "tools.py":
        write_files(project, {"tools.py": "from helper import snippet"})
    with pytest.raises(cavetrio.PolicyError, match=code):
        cavetrio.open_sandbox_sync(project / "tools.py")
    with cavetrio.open_sandbox_sync(project / "tools.py", root=tmp_path) as box:
        assert snippet(box, "result = 1").value == 1


@pytest.mark.host_only
def test_roots_that_are_refused(tmp_path):
    entry = (
        write_files(tmp_path, {"app/tools.py": "from .. import above", "above.py": "", "other/a": ""})
        / "app/tools.py"
    )
    for root, code in [
        (None, "cave_tool_sandbox_source_escapes_root"),
        (tmp_path / "other", "cave_tool_sandbox_entry_escapes_root"),
        (tmp_path / "missing", "cave_sandbox_source_staging_root_required"),
    ]:
        with pytest.raises(cavetrio.PolicyError, match=code):
            cavetrio.open_sandbox_sync(entry, root=root)
    cavetrio.open_sandbox_sync(entry, root=tmp_path).close()


@pytest.mark.host_only
def test_sources_that_have_only_the_top_folder_in_common(snippet_entry):
    cavetrio.open_sandbox_sync(snippet_entry, root="/").close()
    with pytest.raises(cavetrio.PolicyError, match="cave_sandbox_source_read_root_refused"):
        cavetrio.open_sandbox_sync(
            snippet_entry, root="/", policy={"sources": {"include": ["/etc/os-release"]}}
        )
