"""`deny` and `read_only`, on the real kernel."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from cavetrio import open_sandbox_sync
from tests.support import LEVEL, SNIPPET_TOOL, snippet, write_files

TRY = """
import os, shutil
from pathlib import Path
os.chdir(top)
try:
    exec(deed)
    result = True
except OSError:
    result = False
"""
TREE = [
    "plain",
    ".env",
    ".env.example",
    "sub/.ssh/id",
    "sub/key.pem",
    ".bashrc",
    "fixed/table",
    "conf/live/key",
]
RULES = {"deny": ["**/*.pem", "./conf/live/key"], "read_only": ["./fixed", "**/*.lock"]}


class Folder:
    """A host folder, as a write grant or as the workspace."""

    def __init__(self, box, path, arguments):
        self.box, self.path, self.arguments = box, path, arguments

    def can(self, deed):
        return snippet(self.box, TRY, given={"top": str(self.path), "deed": deed}, **self.arguments).value

    def can_read(self, name):
        return self.can(f"open({name!r}).read()")

    def can_write(self, name):
        return self.can(f"open({name!r}, 'a').close()")

    def shell(self, line):
        return self.box.run(["sh", "-c", line], cwd=self.path, **self.arguments)


@pytest.fixture(params=["write", "workspaces"])
def opened(request, tmp_path, snippet_entry, monkeypatch):
    top = write_files(tmp_path / "top", dict.fromkeys(TREE, "text"))
    monkeypatch.chdir(top)

    @contextmanager
    def open_folder(entry=snippet_entry, policy=None, **rules):
        rules[request.param] = [".", *rules.get(request.param, ())]
        with open_sandbox_sync(entry, policy={"extends": policy or "strict", "filesystem": rules}) as box:
            yield Folder(box, top, {"workspace": top} if request.param == "workspaces" else {})

    open_folder.path = top
    return open_folder


def listing(top):
    return {path: path.is_file() and path.read_bytes() for path in top.rglob("*")}


def git(top, *arguments):
    environment = {"PATH": os.environ["PATH"], "HOME": str(top.parent), "GIT_CONFIG_NOSYSTEM": "1"}
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=top, env=environment)


def test_defaults_and_written_rules_hold_and_leave_nothing_behind(opened):
    before = listing(opened.path)
    with opened(**RULES) as folder:
        assert [name for name in TREE if folder.can_read(name)] == [
            "plain",
            ".env.example",
            ".bashrc",
            TREE[6],
        ]
        assert [name for name in TREE if folder.can_write(name)] == ["plain", ".env.example"]
        assert not folder.can("os.listdir('sub/.ssh')") and folder.can("os.listdir('sub')")
        assert not folder.can_write("fixed/new") and not folder.can_write("sub/.ssh/new")
        for name in (".env", "sub/key.pem", ".bashrc", "fixed/table"):
            for deed in ("remove({!r})", "rename({!r}, 'x')", "replace('plain', {!r})", "chmod({!r}, 0o777)"):
                assert not folder.can("os." + deed.format(name)), (deed, name)
            assert not folder.can(f"os.link({name!r}, 'x')")
        assert listing(opened.path) == before
    assert listing(opened.path) == before


def test_granting_that_very_path_lifts_a_default_and_no_written_rule(opened):
    with opened(read=[".env", "sub/key.pem"], write=[".bashrc", "fixed/table", "sub"], **RULES) as folder:
        assert folder.can_read(".env") and folder.can_write(".bashrc")
        assert not folder.can_read("sub/key.pem") and not folder.can_write("fixed/table")
        assert not folder.can_read("sub/.ssh/id")


def test_files_that_the_host_makes_or_replaces_between_calls(opened):
    with opened(**RULES) as folder:
        top = folder.path
        for round in range(3):
            assert folder.can_read("plain")
            write_files(top, dict.fromkeys(["saved", f"new{round}/deep/a.pem", f"new{round}/b.lock"], "text"))
            os.replace(top / "saved", top / ".env")
            assert not folder.can_read(".env") and not folder.can_read(f"new{round}/deep/a.pem")
            assert folder.can_read(f"new{round}/b.lock") and not folder.can_write(f"new{round}/b.lock")
        os.rename(top / "sub/key.pem", top / "sub/key.txt")
        assert folder.can_read("sub/key.txt")


def test_symlinks(opened):
    top = write_files(opened.path, {"store/secret": "text", "store/open": "text"})
    (top / "alias").symlink_to(".env")
    (top / "door").symlink_to("fixed")
    (top / "sub/.netrc").symlink_to("../store/secret")
    with opened(**RULES) as folder:
        assert not folder.can_read("alias") and not folder.can_write("door/table")
        assert folder.can_read("door/table") and folder.can_read("store/open")
        assert not folder.can_read("sub/.netrc") and not folder.can_read("store/secret")
        assert not folder.can("os.remove('sub/.netrc')")
        assert not folder.can("os.symlink('sub/key.pem', 'own'); open('own')")
        assert folder.can("os.symlink('plain', 'fine'); open('fine')")


def test_a_hook_in_a_read_grant_protects_the_script_that_it_links_to(tmp_path, snippet_entry):
    write_files(tmp_path, dict.fromkeys([".git/hooks/other", "scripts/check", "scripts/free"], ""))
    (tmp_path / ".git/hooks/pre-commit").symlink_to("../../scripts/check")
    policy = {"filesystem": {"read": [str(tmp_path)], "write": [str(tmp_path / "scripts")]}}
    with open_sandbox_sync(snippet_entry, policy=policy) as box:
        folder = Folder(box, tmp_path, {})
        assert folder.can_write("scripts/free") and not folder.can_write("scripts/check")


def test_a_grant_or_a_program_inside_a_denied_folder(opened):
    (opened.path / "conf/live/key").chmod(0o755)
    policy = write_files(opened.path, {"policy.yaml": "subprocesses: [./conf/live/key]"}) / "policy.yaml"
    with opened(policy=str(policy), read=["."], write=["conf/live"], deny=["./conf"]) as folder:
        assert folder.box.isolation == LEVEL
        assert folder.can_read("plain") and not folder.can_read("conf/live/key")


def test_renaming_a_parent_uncovers_nothing(opened):
    with opened(**RULES) as folder:
        for parent in ("conf", "conf/live", "fixed"):
            assert not folder.can(f"os.rename({parent!r}, 'moved')")
        assert folder.can_write("conf/live/other")
        assert not folder.can("os.rename('sub', 'moved'); open('moved/key.pem')")
        assert (folder.path / "moved/key.pem").exists()
        assert not folder.can_read("moved/key.pem") and not folder.can_read("moved/.ssh/id")


def test_moves_between_folders_still_work(opened):
    with opened(**RULES) as folder:
        assert folder.can("os.rename('plain', 'conf/live/plain'); os.rename('conf/live/plain', 'sub/plain')")
        assert folder.can("os.mkdir('new'); os.link('sub/plain', 'new/twin'); os.rename('new', 'conf/new')")
    assert (opened.path / "conf/new/twin").read_text() == "text"


def test_git_works_but_its_hooks_and_settings_cannot_change(opened):
    top = opened.path
    for name in TREE:
        os.utime(top / name, (1e9, 1e9))  # git rereads a file that is as new as its index, hidden or not
    git(top, "init", "-q")
    git(top, "add", "plain", "sub/key.pem", "fixed", "conf")
    git(top, "commit", "-qm", "First")
    (top / ".git/info/exclude").write_text(".env\n.ssh\n")
    (top / "plain").write_text("changed")
    settings = (top / ".git/config").read_text()
    with opened(**RULES) as folder:
        assert folder.shell("git status --porcelain").stdout == git(top, "status", "--porcelain") != b""
        done = folder.shell("echo > added && git add -A && git commit -qm Second && git status --porcelain")
        assert (done.exit_code, done.stdout) == (0, b""), done.stderr
        for line in (
            "git config core.pager x",
            "echo > .git/hooks/pre-commit",
            "mv .git old",
            "mv .git/hooks h",
        ):
            assert folder.shell(line).exit_code, line
    assert git(top, "show", "HEAD:plain") == b"changed" and git(top, "show", "HEAD:sub/key.pem") == b"text"
    assert git(top, "status", "--porcelain") == b"" and (top / ".git/config").read_text() == settings


def test_an_untracked_secret_shows_the_same_status(opened):
    git(opened.path, "init", "-q")
    with opened() as folder:
        inside = folder.shell("git status --porcelain").stdout
        expected = git(opened.path, "status", "--porcelain")
        assert folder.shell("git add -A; git ls-files .env plain").stdout == b"plain\n"
    assert inside == expected and b"?? .env\n" in inside


def test_the_policy_and_the_sources_are_read_only(opened):
    files = {"app/tools.py": "import helper\n" + SNIPPET_TOOL, "app/helper.py": "", "app/other.txt": ""}
    top = write_files(opened.path, files | {"rules/policy.yaml": "extends: strict"})
    with opened(top / "app/tools.py", "rules/policy.yaml") as folder:
        for name in ("app/tools.py", "app/helper.py", "rules/policy.yaml"):
            assert folder.can_read(name) and not folder.can_write(name), name
            assert not folder.can(f"os.rename(os.path.dirname({name!r}), 'moved')")
        assert folder.can_write("app/other.txt") and folder.can_write("rules/other")


def test_the_hosts_virtual_environment_is_read_only(opened):
    top = opened.path
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", top / "venv"], check=True)
    paths = os.pathsep.join(filter(None, [*sys.path, os.path.dirname(os.path.dirname(__file__)) + "/.."]))
    lines = (
        "for f in plain venv/pyvenv.cfg venv/bin/new venv/lib/*/site-packages; do touch $f && echo $f; done"
    )
    (top / "policy.yaml").write_text("filesystem: {write: [.], workspaces: [.]}")
    with opened() as folder:
        where = ["--workspace", "."] if folder.arguments else ["--cwd", top]
    command = [top / "venv/bin/python", "-m", "cavetrio", "run", "--policy", "policy.yaml", *where]
    environment = os.environ | {"PYTHONPATH": paths}
    done = subprocess.run([*command, "sh", "-c", lines], input=b"", capture_output=True, env=environment)
    assert done.stdout == b"plain\n", done.stderr


def test_a_denied_file_is_not_staged(tmp_path, monkeypatch):
    names = ["texts/open.txt", "texts/closed.txt", "texts/live.env"]
    monkeypatch.chdir(write_files(tmp_path, {"tools.py": SNIPPET_TOOL, **dict.fromkeys(names, "text")}))
    policy = {"sources": {"include": ["texts/*"]}, "filesystem": {"deny": ["**/closed.txt"]}}
    code = """
        import os, sys
        top = os.path.dirname(sys.modules["tools"].__file__)
        result = os.listdir(top + "/texts")
    """
    with open_sandbox_sync("tools.py", policy=policy) as box:
        assert snippet(box, code).value == ["open.txt"]
