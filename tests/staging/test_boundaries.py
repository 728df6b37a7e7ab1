import os

import pytest

from cavetrio.errors import PolicyError
from cavetrio.policy.language.model import Rule
from cavetrio.staging import files, source_read_grant, stage

ESCAPES = "cave_tool_sandbox_source_escapes_root"


def included(folder, *patterns):
    staged = stage(None, folder, tuple(Rule(f"{folder}/{pattern}") for pattern in patterns))
    return {path.removeprefix(f"{folder}/") for path in staged.files}


@pytest.mark.parametrize(
    ("link", "target", "source", "code"),
    [
        ("helper.py", "x.py", "import helper", ESCAPES),
        ("helper", ".", "def f():\n    import helper.x", ESCAPES),
        ("entry.py", "x.py", "", "cave_tool_sandbox_entry_escapes_root"),
    ],
)
def test_a_symlink_may_lead_only_into_a_root(write, link, target, source, code):
    folder = write({"app/tools.py": source, "outside/x.py": "X = 1"})
    (folder / "app" / link).symlink_to(folder / "outside" / target)
    entry = folder / "app" / ("tools.py" if source else link)
    with pytest.raises(PolicyError, match=code):
        stage(entry)
    assert b"X = 1" in stage(entry, roots=(Rule(f"{folder}/outside"),)).files.values()


def test_an_entry_outside_the_root(write):
    folder = write({"app/tools.py": "", "app2/tools.py": ""})
    assert stage(folder / "app/tools.py", folder / "app").entry_module == "tools"
    with pytest.raises(PolicyError, match="entry_escapes_root"):
        stage(folder / "app2/tools.py", folder / "app")


def test_a_relative_import_above_the_root(write):
    folder = write({"top/app/tools.py": "from ..shared import X", "top/shared.py": ""})
    assert len(stage(folder / "top/app/tools.py", folder / "top").files) == 2
    with pytest.raises(PolicyError, match=ESCAPES):
        stage(folder / "top/app/tools.py")


def test_a_project_behind_a_symlink(write):
    folder = write({"real/tools.py": "", "real/a.txt": ""})
    (folder / "link").symlink_to("real")
    staged = stage(folder / "link/tools.py", include=(Rule(f"{folder}/link/*.txt"),))
    assert set(staged.files) == {f"{folder}/real/tools.py", f"{folder}/real/a.txt"}


def test_a_module_that_links_to_a_secret(write):
    folder = write({"tools.py": "import helper", ".env": "KEY=1"})
    (folder / "helper.py").symlink_to(".env")
    with pytest.raises(PolicyError, match="secrets"):
        stage(folder / "tools.py")


def test_wide_globs_leave_out_secrets_and_environments(write):
    hidden = [".env", "sub/.env.local", ".git/config", ".ssh/id_rsa", "venv/pyvenv.cfg", "venv/lib/x.py"]
    folder = write(dict.fromkeys([*hidden, "a.txt", "sub/b[1].txt", "sub/.note"], ""))
    (folder / "alias.txt").symlink_to(".env")
    (folder / "sub/loop").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    assert included(folder, "**/*") == {"a.txt", "sub/b[1].txt"}
    assert included(folder, "**/.*") == {"sub/.note"}
    assert included(folder, "sub") == included(folder, "sub/b[[]1].txt") == {"sub/b[1].txt"}
    assert included(folder, ".env") == {".env"}
    with pytest.raises(PolicyError, match="not a regular file"):
        included(folder, "pipe")


def test_included_sources_are_scanned(write, imported):
    folder = write(
        {
            "tools.py": "import smtplib\nVALUE = __import__('plug' + 'ins.a').a.X",
            "plugins/a.py": "from helper import X",
            "helper.py": "X = 1",
            "random.py": "raise SystemExit(1)",
        }
    )
    include = (Rule(f"{folder}/plugins/*.py"), Rule(f"{folder}/r*.py"))
    assert imported(stage(folder / "tools.py", include=include)) == "1"


def test_includes_stay_in_the_root(write):
    folder = write({"app/a.txt": "", "b.txt": ""})
    assert included(folder / "app", "*.txt") == {"a.txt"}
    with pytest.raises(PolicyError, match=ESCAPES):
        stage(None, folder / "app", (Rule(f"{folder}/*.txt"),))
    (folder / "app/b.txt").symlink_to("../b.txt")
    with pytest.raises(PolicyError, match=ESCAPES):
        included(folder / "app", "*.txt")


def test_mistakes_are_named(write):
    folder = write({"tools.py": ""})
    for arguments, message in [
        ({"entry": folder / "tools"}, "(?s)does not exist.*Did you mean"),
        ({"entry": folder}, "no __init__.py"),
        ({"root": folder / "gone"}, "is not a folder"),
        ({"roots": (Rule(f"{folder}/gone"),)}, "sources.roots"),
        ({"include": (Rule(f"{folder}/*.txt"),)}, "matches no file"),
        ({"preload": (Rule("not_installed"),)}, "neither installed"),
    ]:
        with pytest.raises(PolicyError, match=message):
            stage(**{"entry": folder / "tools.py"} | arguments)


@pytest.mark.parametrize(("limit", "enough"), [("MAX_FILES", 2), ("MAX_BYTES", 9), ("MAX_SOURCE_BYTES", 8)])
def test_limits(write, monkeypatch, limit, enough):
    entry = write({"tools.py": "import a", "a.py": "1"}) / "tools.py"
    monkeypatch.setattr(files, limit, enough)
    assert len(stage(entry).files) == 2
    monkeypatch.setattr(files, limit, enough - 1)
    with pytest.raises(PolicyError, match="cave_sandbox_source_limit"):
        stage(entry)


def test_the_read_grant_is_the_common_ancestor():
    assert source_read_grant(["/s/app/a.py", "/s/app/x/b.py"], "/s") == "/s/app"


@pytest.mark.parametrize(
    ("paths", "root", "code"),
    [
        (["/s/a.py"], None, "staging_root_required"),
        (["/s/a.py", "/t/b.py"], "/s", "read_root_refused"),
        (["//a.py"], "/", "read_root_refused"),
        (["/s/app/../b.py"], "/s/app", "read_grant_escapes_staging"),
        (["/s/app2/b.py"], "/s/app", "read_grant_escapes_staging"),
    ],
)
def test_read_grants_that_are_refused(paths, root, code):
    with pytest.raises(PolicyError, match=f"cave_sandbox_source_{code}"):
        source_read_grant(paths, root)
