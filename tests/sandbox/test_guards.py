"""`deny` and `read_only`, on the real kernel."""

import os
import shutil
import subprocess
import sys
import venv
from contextlib import ExitStack

import pytest

from cavetrio import PolicyError, open_sandbox_sync
from tests.support import LEVEL, SNIPPET_TOOL, eventually, snippet, write_files

TRY = """
import os
os.chdir(top)
result = []
for deed in deeds:
    try:
        exec(deed)
        result.append(deed)
    except OSError:
        pass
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
WAYS = "granted", "workspace"
both_ways = pytest.mark.parametrize("folder", WAYS, indirect=True)


class Folder:
    """A host folder, as a write grant or as the workspace."""

    def __init__(self, box, path, *, is_workspace=False):
        self.box, self.path = box, path
        self.arguments = {"workspace": path} if is_workspace else {}

    def possible(self, *deeds):
        return snippet(self.box, TRY, given={"top": str(self.path), "deeds": deeds}, **self.arguments).value

    def can(self, deed):
        return bool(self.possible(deed))

    def readable(self, *names):
        return self._passing("open({!r}).read()", names)

    def writable(self, *names):
        return self._passing("open({!r}, 'a').close()", names)

    def _passing(self, deed, names):
        passed = self.possible(*map(deed.format, names))
        return [name for name in names if deed.format(name) in passed]

    def shell(self, line, **arguments):
        return self.box.run(["sh", "-ec", line], cwd=self.path, **self.arguments, **arguments)


@pytest.fixture(scope="module")
def shared(tmp_path_factory, snippet_entry):
    base = tmp_path_factory.mktemp("guards")
    (base / "workspace").mkdir()
    rules = {
        "write": [f"{base}/granted"],
        "workspaces": [f"{base}/workspace"],
        "deny": ["**/*.pem", *(f"{base}/{way}/conf/live/key" for way in WAYS)],
        "read_only": ["**/b.lock", *(f"{base}/{way}/fixed" for way in WAYS)],
    }
    with open_sandbox_sync(snippet_entry, policy={"filesystem": rules}) as box:
        yield box, base


@pytest.fixture
def folder(request, shared):
    box, base = shared
    way = getattr(request, "param", "workspace")
    top = write_files(base / way, dict.fromkeys(TREE, "text"))
    yield Folder(box, top, is_workspace=way == "workspace")
    for path in top.iterdir():
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


@pytest.fixture
def repository(folder):
    """It has no hooks folder, and its files are older than its index."""
    for name in TREE:
        os.utime(folder.path / name, (1e9, 1e9))
    git(folder.path, "init", "-q", "--template=")
    git(folder.path, "add", "plain", "sub/key.pem", "fixed", "conf")
    git(folder.path, "commit", "-qm", "First")
    write_files(folder.path, {".git/info/exclude": ".env\n.ssh\n"})
    return folder


@pytest.fixture
def top(tmp_path, monkeypatch):
    """For a test with a policy of its own."""
    monkeypatch.chdir(write_files(tmp_path, dict.fromkeys(TREE, "text")))
    return tmp_path


def listing(top):
    return {path: path.is_file() and path.read_bytes() for path in top.rglob("*")}


def git(top, *arguments):
    environment = {"PATH": os.environ["PATH"], "HOME": str(top.parent), "GIT_CONFIG_NOSYSTEM": "1"}
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=top, env=environment)


@both_ways
def test_defaults_and_written_rules_hold_and_leave_nothing_behind(folder):
    before = listing(folder.path)
    assert folder.readable(*TREE) == ["plain", ".env.example", ".bashrc", "fixed/table"]
    assert folder.writable(*TREE, "fixed/new", "sub/.ssh/new") == ["plain", ".env.example"]
    assert folder.possible("os.listdir('sub/.ssh')", "os.listdir('sub')") == ["os.listdir('sub')"]
    deeds = "remove({})", "rename({}, 'x')", "replace('plain', {})", "chmod({}, 0o777)", "link({}, 'x')"
    names = ".env", "sub/key.pem", ".bashrc", "fixed/table"
    assert folder.possible(*("os." + deed.format(repr(name)) for deed in deeds for name in names)) == []
    assert listing(folder.path) == before


@both_ways
def test_files_that_the_host_makes_or_replaces_between_calls(folder):
    top = folder.path
    assert folder.readable("plain")
    write_files(top, dict.fromkeys(["new/deep/a.pem", "new/b.lock"], "text"))
    assert folder.readable("new/deep/a.pem", "new/b.lock") == ["new/b.lock"]
    assert not folder.writable("new/b.lock")
    os.replace(top / "plain", top / ".env")
    assert not folder.readable(".env")
    os.rename(top / "sub/key.pem", top / "sub/key.txt")
    assert folder.readable("sub/key.txt")


def test_symlinks(folder):
    top = write_files(folder.path, {"store/secret": "text", "store/open": "text"})
    (top / "alias").symlink_to(".env")
    (top / "door").symlink_to("fixed")
    (top / "sub/.netrc").symlink_to("../store/secret")
    names = "alias", "door/table", "store/open", "sub/.netrc", "store/secret"
    assert folder.readable(*names) == ["door/table", "store/open"]
    assert not folder.writable("door/table") and not folder.can("os.remove('sub/.netrc')")
    assert not folder.can("os.symlink('sub/key.pem', 'own'); open('own')")
    assert folder.can("os.symlink('plain', 'fine'); open('fine')")


@both_ways
def test_renaming_a_parent_uncovers_nothing(folder):
    assert not folder.possible(*(f"os.rename({each!r}, 'moved')" for each in ("conf", "conf/live", "fixed")))
    assert folder.writable("conf/live/other")
    assert not folder.can("os.rename('sub', 'moved'); open('moved/key.pem')")
    assert (folder.path / "moved/key.pem").exists()
    assert not folder.readable("moved/key.pem", "moved/.ssh/id")


def test_moves_between_folders_still_work(folder):
    assert folder.can("os.rename('plain', 'conf/live/plain'); os.rename('conf/live/plain', 'sub/plain')")
    assert folder.can("os.mkdir('new'); os.link('sub/plain', 'new/twin'); os.rename('new', 'conf/new')")
    assert (folder.path / "conf/new/twin").read_text() == "text"


def test_a_program_that_is_made_beside_a_hidden_file_runs_at_once(folder):
    made = folder.shell(
        "mkdir out; for at in . out sub; do cp /bin/echo $at/new; $at/new $at; done; cat .env"
    )
    assert made.stdout == b".\nout\nsub\n" and b".env: Permission denied" in made.stderr
    usual = "ln -s /dev/stdin in; echo a | cat in; echo b | cat /dev/stdin; cmp /proc/self/exe /bin/cmp"
    done = folder.shell(usual + "; script -qec 'test -t 0 </dev/tty && printf c' /dev/null")
    assert (done.stdout, done.exit_code) == (b"a\nb\nc", 0), done.stderr
    for name in ("key.pem", "sub/.ssh/program"):
        shutil.copy("/bin/echo", folder.path / name)
        assert folder.shell(f"./new allowed; ./{name} hidden").stdout == b"allowed\n"
        (folder.path / name).unlink()


def test_a_path_that_changes_as_it_is_opened_does_not_reach_a_hidden_file(folder):
    (folder.path / ".env").write_text("secret")
    code = """if True:
        import ctypes, mmap, os, sys
        libc, path, seen = ctypes.CDLL(None), mmap.mmap(-1, 16), set()
        if not (child := os.fork()):
            for _ in range(2_000_000):
                path[:10] = b"/dev/null\\0"
                path[:10] = b".env\\0\\0\\0\\0\\0\\0"
            os._exit(0)
        while not path[0]:
            pass
        for _ in range(400):
            if (file := libc.open(ctypes.byref(ctypes.c_char.from_buffer(path)), os.O_RDONLY)) >= 0:
                seen.add(os.path.basename(os.readlink(f"/proc/self/fd/{file}")))
                os.close(file)
        print(*seen & {"null", ".env"}, end="")
    """
    command = [sys.executable, "-IS", "-c", code]
    assert eventually(lambda: folder.box.run(command, **folder.arguments).stdout) == b"null"


def test_git_works_but_its_hooks_and_settings_cannot_change(repository):
    top = write_files(repository.path, {"plain": "changed", ".git/hooks/other": ""})
    settings = (top / ".git/config").read_text()
    assert repository.shell("git status --porcelain").stdout == git(top, "status", "--porcelain") != b""
    done = repository.shell("""
        git stash -q; git stash pop -q; echo > added; git add -A; git commit -qm Second
        git status --porcelain; git branch other; git init -q own; git -C own config user.name own
        git worktree add -q --no-checkout second other; git -C second log -1 --format=%s
        for line in 'git config core.pager x' 'echo > .git/hooks/pre-commit' 'mv .git old' 'mv .git/hooks h'
        do sh -c "$line" && echo "$line"; done || true
    """)
    assert (done.exit_code, done.stdout) == (0, b"Second\n"), done.stderr
    refused = [each.target.removeprefix(f"{top}/") for each in done.denials if each.kind == "write"]
    assert refused == [".git/config", ".git/hooks/pre-commit", ".git", ".git/hooks"]
    assert git(top, "show", "HEAD:plain") == b"changed" and git(top, "show", "HEAD:sub/key.pem") == b"text"
    assert git(top, "status", "--porcelain") == b"?? own/\n?? second/\n"
    assert (top / ".git/config").read_text() == settings and (top / "own/.git/hooks").exists()


def test_an_untracked_secret_shows_the_same_status(folder):
    git(folder.path, "init", "-q", "--template=")
    expected = git(folder.path, "status", "--porcelain")
    assert folder.shell("git status --porcelain").stdout == expected and b"?? .env\n" in expected
    assert folder.shell("git add -A || git ls-files .env plain").stdout == b"plain\n"


@both_ways
def test_a_call_adds_nothing_to_a_repository_for_the_host_to_run(repository):
    top = repository.path
    before = set(os.listdir(top / ".git"))
    done = repository.shell("""
        mkdir own; echo x > own/post-checkout; mv own .git/hooks || true
        ln -s ../plain .git/config.worktree || true
        echo > .git/harmless; echo ../own > .git/commondir; chmod 500 .git
    """)
    assert f"{top}/.git/commondir" in [each.target for each in done.denials]
    added = set(os.listdir(top / ".git")) - before
    assert {name for name in added if ".set-aside-" not in name} == {"harmless", "hooks"}
    assert not os.listdir(top / ".git/hooks")
    (top / ".git").chmod(0o700)
    write_files(top, {".git/hooks/pre-commit": "the user's"})
    assert repository.readable(".git/hooks/pre-commit") and (top / ".git/hooks/pre-commit").exists()


def test_nor_does_one_that_is_cancelled_or_moves_the_repository(folder):
    git(folder.path, "init", "-q", "--template=", "app")
    line = "mv app moved; ln -s moved/.git/commondir to; echo . > to; echo made; sleep 60"
    with folder.box.stream_run(["sh", "-c", line], **folder.arguments) as events:
        next(event for event in events if event.kind == "stdout")
    assert (folder.path / "moved").exists() and not list(folder.path.glob("*/.git/commondir"))


def test_nor_does_a_session_or_a_module_as_it_loads(top):
    git(top, "init", "-q", "--template=")
    planted = top / ".git/commondir"
    plant = f"import contextlib\nwith contextlib.suppress(OSError): open({str(planted)!r}, 'w').close()\n"
    later = f"""if True:
        import os, threading, time
        def wait():
            while not os.path.exists({str(top / "go")!r}): time.sleep(0.01)
            exec({plant!r})
            os.rename({str(top / "go")!r}, {str(top / "done")!r})
        threading.Thread(target=wait).start()
    """

    def plant_between_steps(session):
        session.exec(later)
        (top / "go").touch()
        eventually(lambda: not (top / "go").exists())

    write_files(top, {"tools.py": plant + SNIPPET_TOOL})
    with (
        ExitStack() as outliving,
        open_sandbox_sync("tools.py", policy={"filesystem": {"write": ["."]}}) as box,
    ):
        for _ in range(4):  # by then, workers wait ahead of their calls
            snippet(box, "")
        with box.session() as session:
            session.exec(plant)
            assert not planted.exists()
            plant_between_steps(session)
        assert not planted.exists()
        plant_between_steps(outliving.enter_context(box.session()))
    assert not planted.exists()


def test_granting_that_very_path_lifts_a_default_and_no_written_rule(top, snippet_entry):
    (top / "conf/live/key").chmod(0o755)
    rules = {
        "read": [".env", "sub/key.pem"],
        "write": [".", ".bashrc", "fixed/table", "sub", "conf/live"],
        "deny": ["**/*.pem", "./conf"],
        "read_only": ["./fixed"],
    }
    with open_sandbox_sync(
        snippet_entry, policy={"filesystem": rules, "subprocesses": ["./conf/live/key"]}
    ) as box:
        folder = Folder(box, top)
        assert box.isolation == LEVEL
        assert folder.readable(".env", "sub/key.pem", "sub/.ssh/id", "conf/live/key") == [".env"]
        assert folder.writable(".bashrc", "fixed/table") == [".bashrc"]


@pytest.mark.parametrize("holder", ["policy", "ceiling"])
def test_a_link_in_a_wider_grant_guards_its_target(top, snippet_entry, holder):
    write_files(top, dict.fromkeys([".git/hooks/other", "scripts/check", "scripts/free", "scripts/k[1]"], ""))
    (top / ".git/hooks/pre-commit").symlink_to("../../scripts/check")
    (top / "sub/.netrc").symlink_to("../scripts/k[1]")
    policy = {"filesystem": {"read": ["."] if holder == "policy" else [], "write": ["scripts"]}}
    ceiling = {"filesystem": {"write": ["."]}} if holder == "ceiling" else None
    with open_sandbox_sync(snippet_entry, policy=policy, ceiling=ceiling) as box:
        folder = Folder(box, top / "scripts")
        assert folder.writable("free", "check") == ["free"]
        assert folder.readable("check", "k[1]") == ["check"]


@pytest.mark.host_only
def test_a_policy_cannot_grant_what_a_link_hides_under_its_ceiling(top):
    (top / "sub/.netrc").symlink_to("../plain")
    with pytest.raises(PolicyError, match=r"exceeds_ceiling.*guards \S+/plain as \S+/sub/.netrc"):
        open_sandbox_sync(
            policy={"filesystem": {"read": [".", "plain"]}}, ceiling={"filesystem": {"read": ["."]}}
        )


def test_the_policy_and_the_sources_are_read_only_and_a_denied_file_is_not_staged(top):
    texts = dict.fromkeys(["app/texts/open.txt", "app/texts/closed.txt", "app/texts/live.env"], "")
    policy = 'filesystem: {workspaces: [..], deny: ["**/closed.txt"]}\nsources: {include: ["../app/texts/*"]}'
    files = {"app/tools.py": "import helper\n" + SNIPPET_TOOL, "app/helper.py": "", "app/other.txt": ""}
    write_files(top, files | texts | {"rules/policy.yaml": policy})
    with open_sandbox_sync("app/tools.py", policy="rules/policy.yaml") as box:
        folder, names = (
            Folder(box, top, is_workspace=True),
            ["app/tools.py", "app/helper.py", "rules/policy.yaml"],
        )
        assert folder.readable(*names) == names
        assert folder.writable(*names, "app/other.txt", "rules/other") == ["app/other.txt", "rules/other"]
        assert not folder.possible("os.rename('app', 'moved')", "os.rename('rules', 'moved')")
        staged = "import os, tools; result = os.listdir(os.path.dirname(tools.__file__) + '/texts')"
        assert snippet(box, staged).value == ["open.txt"]


def test_the_hosts_virtual_environment_is_read_only(top):
    venv.create(top / "venv", symlinks=True)
    paths = os.pathsep.join(filter(None, [*sys.path, os.path.dirname(os.path.dirname(__file__)) + "/.."]))
    lines = (
        "for f in plain venv/pyvenv.cfg venv/bin/new venv/lib/*/site-packages; do touch $f && echo $f; done"
    )
    command = [top / "venv/bin/python", "-m", "cavetrio", "run", "--policy", "coding", "--workspace", "."]
    environment = os.environ | {"PYTHONPATH": paths}
    done = subprocess.run([*command, "sh", "-c", lines], input=b"", capture_output=True, env=environment)
    assert done.stdout == b"plain\n", done.stderr
