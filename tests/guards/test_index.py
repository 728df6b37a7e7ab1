import contextlib
import errno
import gc
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from cavetrio.errors import CallRefused
from cavetrio.linux import inotify
from cavetrio.policy.compiling.guards import compile_guards
from cavetrio.policy.language.model import Rule, Rules
from cavetrio.workspace.guards import masks as masks_module
from cavetrio.workspace.guards.calls import Calls
from cavetrio.workspace.guards.index import Index
from cavetrio.workspace.guards.walk import Abandoned, Trees


class Masks(NamedTuple):
    hidden: tuple = ()
    read_only: tuple = ()
    pinned: tuple = ()
    writable: tuple = ()


def index_of(guards, trees):
    return Index(guards, Trees(trees), ("/usr/bin",), Calls())


def unscanned_index(tree):
    return contextlib.closing(index_of(compile_guards(Rules(), protected=[], spared=[]), {str(tree): True}))


def paths(index):
    return Masks(*(tuple(index.masks[kind]) for kind in Masks._fields))


class Project:
    """A folder, and indexes of it. Names are relative to the folder."""

    def __init__(self, root):
        self.root = root
        self.indexes = []

    def make(self, *names, text="x"):
        for name in names:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def index(self, trees=None, *, protected=(), spared=(), **lists):
        def full(names):
            return [str(self.root / name) for name in names]

        rules = Rules(**{key: tuple(map(Rule, full(names))) for key, names in lists.items()})
        self.guards = compile_guards(rules, protected=full(protected), spared=full(spared))
        trees = trees or {"": True}
        self.indexes.append(
            index := index_of(self.guards, dict(zip(full(trees), trees.values(), strict=True)))
        )
        now(index)
        return index

    def masks(self, **fields):
        return Masks(**{key: tuple(str(self.root / name) for name in names) for key, names in fields.items()})


@pytest.fixture
def project():
    # Not tmp_path, which only its owner can enter.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        project = Project(Path(folder).resolve() / "p")
        project.root.mkdir(0o777)
        yield project
        for index in project.indexes:
            index.close()


def now(index):
    """As a guard does before a call."""
    if not index.is_current():
        index.catch_up(between_calls=True)
        while index.search_history(between_calls=True) or not index.masks["complete"]:
            index.catch_up(between_calls=True)
    return paths(index)


def stamps(index):
    now(index)
    return index.masks


@contextlib.contextmanager
def as_ordinary_user(folder):
    user = os.geteuid()
    os.chown(folder, user or 65534, -1)
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


def test_first_scan(project):
    project.make("a/b/k.pem", "r/.git/hooks/x", "r/.git/config", ".ssh/.env", "s/t/key", "ok", ".env.example")
    assert paths(project.index(deny=["/**/*.pem", "s/t/key"])) == project.masks(
        hidden=[".ssh", "a/b/k.pem", "s/t/key"],
        read_only=["r/.git/config", "r/.git/hooks"],
        pinned=["r/.git", "s", "s/t"],
    )


def test_only_writable_trees_have_read_only_and_pinned_paths(project):
    project.make(".bashrc", "a/.kube/config", "out/.bashrc", "ref/w/x")
    for name in ("pipe", "out/pipe"):
        os.mkfifo(project.root / name)
    index = project.index({"": False, "out": True, "ref/w": True}, read_only=["ref"])
    assert paths(index) == project.masks(
        hidden=["a/.kube/config", "pipe"], read_only=["out/.bashrc", "ref/w"]
    )
    os.mkfifo(project.root / "a/late")
    assert str(project.root / "a/late") in now(index).hidden


def test_exceptions_inside_guarded_folders(project):
    project.make(".ssh/known_hosts", ".ssh/id", "v/cache/.bashrc", "v/lib/.env", "g/.env")
    index = project.index(
        {"": True, ".ssh/known_hosts": False, "v/cache": True, "g/.env": False},
        read=[".ssh/known_hosts", "g/.env"],
        write=["v/cache"],
        protected=["v"],
        spared=["v/lib"],
    )
    assert paths(index) == project.masks(
        hidden=[".ssh/id"],
        read_only=[".ssh", "v", "v/cache/.bashrc"],
        pinned=["g"],
        writable=["v/cache"],
    )
    project.make(".ssh/new")
    assert now(index).hidden == project.masks(hidden=[".ssh/id", ".ssh/new"]).hidden


def test_ordinary_churn_keeps_the_masks(project):
    project.make(".env", ".git/config", ".git/hooks/a")
    index = project.index()
    before = stamps(index)
    project.make("a", ".git/index")
    os.rename(project.root / "a", project.root / "b")
    assert not index.catch_up()
    project.make("d/e/f", ".git/hooks/b", ".git/config", ".env.example", text="more")
    os.rename(project.root / "d", project.root / "g")
    os.utime(project.root)
    assert stamps(index) == before
    shutil.rmtree(project.root / "g")
    assert stamps(index) == before
    assert index.is_current()


def replace(path):
    shutil.copy2(path, f"{path}~")
    os.rename(f"{path}~", path)


def recreate(path):
    before = path.stat()
    path.unlink()
    path.write_text("x")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("tree", ["", "a/.env"])
@pytest.mark.parametrize(
    "change",
    [
        replace,
        recreate,
        lambda at: at.write_text("longer"),
        lambda at: at.chmod(0o600),
        lambda at: os.utime(at, (1, 1)),
    ],
)
def test_a_changed_secret_gets_a_new_mask(project, tree, change):
    project.make("a/.env")
    index = project.index({tree: True})
    before = stamps(index)
    change(project.root / "a/.env")
    assert stamps(index) != before
    assert paths(index) == project.masks(hidden=["a/.env"])


def test_an_ordinary_folder_adds_one_object_for_the_hosts_collector(project):
    for number in range(2000):
        (project.root / str(number)).mkdir()
    project.index({"0": True})
    gc.collect()
    before = len(gc.get_objects())
    project.index()
    gc.collect()
    assert len(gc.get_objects()) - before < 1.5 * 2000


def test_a_replaced_read_only_file_gets_a_new_mask(project):
    project.make(".git/config")
    index = project.index()
    before = stamps(index)
    replace(project.root / ".git/config")
    assert stamps(index) != before


@pytest.mark.parametrize("trees", [{"a/b": True}, {"a/b/f": False}, {"": False, "a/b/f": True}])
@pytest.mark.parametrize("moved", ["a", "a/b"])
def test_a_replaced_root_is_noticed(project, trees, moved):
    project.make("a/b/f")
    index = project.index(trees)
    before = index.roots
    os.rename(project.root / moved, project.root / "old")
    now(index)
    gone = index.roots
    project.make("a/b/f")
    now(index)
    assert before != gone != index.roots != before


def test_symlinks_guard_their_targets(project):
    project.make("s/real", "s/other", "dot/kube/config", "scripts/hook", ".git/hooks/a", "../out/.env")
    links = {".env": "via/real", "via": "s", ".kube": "dot/kube", ".git/hooks/b": "../../scripts/hook"}
    for name, target in {**links, "outside": "../out", ".config": "s", ".netrc": ".netrc"}.items():
        (project.root / name).symlink_to(target)
    index = project.index()
    assert paths(index) == project.masks(
        hidden=["dot/kube/config", "s/real"],
        read_only=[".git/hooks", "scripts/hook"],
        pinned=[".config", ".env", ".git", ".kube", ".netrc", "dot", "dot/kube", "s", "scripts", "via"],
    )
    (project.root / "via").unlink()
    project.make("via/real")
    assert now(index).hidden == project.masks(hidden=["dot/kube/config", "via/real"]).hidden


def test_a_folder_that_cannot_be_listed_is_hidden(project):
    with as_ordinary_user(project.root):
        project.make("a/b/.env")
        index = project.index()
        for mode in (0o000, 0o400, 0o100):
            (project.root / "a/b").chmod(mode)
            assert now(index) == paths(project.index()) == project.masks(hidden=["a/b"], pinned=["a"])
            (project.root / "a/b").chmod(0o700)
            assert now(index) == project.masks(hidden=["a/b/.env"])


def test_a_mode_that_flickers_during_a_refresh_hides_nothing_from_it(project, monkeypatch):
    with as_ordinary_user(project.root):
        project.make("a/b/f")
        index = project.index()
        project.make("a/b/.env")
        real_lstat = os.lstat

        def lstat_while_closed(path):
            (project.root / "a").chmod(0)
            try:
                return real_lstat(path)
            finally:
                (project.root / "a").chmod(0o700)
                monkeypatch.undo()

        monkeypatch.setattr(os, "lstat", lstat_while_closed)
        assert now(index).hidden
        assert now(index) == project.masks(hidden=["a/b/.env"])


def test_a_folder_that_moves_during_the_walk_is_found(project, monkeypatch):
    project.make("a/.env")
    real_open = os.open

    def open_after_move(path, *rest, **named):
        if path.endswith("/p/a"):
            os.rename(path, project.root / "b")
        return real_open(path, *rest, **named)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_after_move)
        assert paths(project.index()) == project.masks(hidden=["b/.env"])


def test_a_folder_that_moves_away_and_back_as_it_is_opened_is_not_hidden(project, monkeypatch):
    project.make("a/.env", "a/plain")
    real_readlink, here, away = os.readlink, project.root / "a", project.root / "b"

    def readlink_while_away(path):
        if real_readlink(path) != str(here):
            return real_readlink(path)
        monkeypatch.undo()
        here.rename(away)
        try:
            return real_readlink(path)
        finally:
            away.rename(here)

    with unscanned_index(project.root) as index:
        monkeypatch.setattr(os, "readlink", readlink_while_away)
        index.catch_up()  # one pass, whose masks a running call would get
        assert (os.readlink, paths(index)) == (real_readlink, project.masks(hidden=["a/.env"]))


def test_a_folder_is_not_listed_through_a_symlink_that_was_put_above_it(project, monkeypatch):
    project.make("tree/a/b/plain", "outside/b/.env")
    real_open, above = os.open, project.root / "tree/a"

    def open_after_swap(path, *rest, **named):
        if path == f"{above}/b" and not above.is_symlink():
            above.rename(project.root / "gone")
            above.symlink_to(project.root / "outside")
        return real_open(path, *rest, **named)

    with unscanned_index(above.parent) as index:
        monkeypatch.setattr(os, "open", open_after_swap)
        index.catch_up()
        assert paths(index).hidden == (f"{above}/b",)


def test_a_very_deep_tree_is_hidden_from_where_paths_get_too_long(project):
    index = project.index()
    fd = os.open(project.root, os.O_RDONLY)
    for _ in range(2100):
        os.mkdir("d", dir_fd=fd)
        inner = os.open("d", os.O_RDONLY, dir_fd=fd)
        os.close(fd)
        fd = inner
    os.close(fd)
    try:
        [hidden] = now(index).hidden
        assert os.path.isdir(hidden)
        assert len(paths(index).pinned) <= 128
        assert index.is_current()
    finally:
        subprocess.run(["rm", "-rf", project.root / "d"], check=True)
    assert now(index) == Masks()


def test_too_many_masks_are_refused_until_they_go(project, monkeypatch):
    monkeypatch.setattr(masks_module, "MAX_MASKS", 2)
    project.make("a/.env", "b/.env")
    index = project.index()
    project.make("c/.env")
    for _ in range(2):
        with pytest.raises(CallRefused, match=r"over 2 paths, such as .*\.env"):
            now(index)
    (project.root / "a/.env").unlink()
    assert len(now(index).hidden) == 2


def test_a_queue_overflow_rescans(project):
    project.make("a")
    index = project.index()
    for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) // 4 + 1):
        os.rename(project.root / "a", project.root / "b")
        os.rename(project.root / "b", project.root / "a")
    project.make(".env")
    assert now(index) == project.masks(hidden=[".env"])
    assert index.is_current()


def run_out_of_watches(monkeypatch):
    def add(*_):
        raise OSError(errno.ENOSPC, "no watch is left")

    monkeypatch.setattr(inotify._Instance, "add", add)


def silence_the_filesystem(monkeypatch):
    monkeypatch.setattr(inotify, "_delivers_events", lambda path: False)
    monkeypatch.setattr(inotify.Watcher, "_receive", lambda *_: None)


@pytest.mark.parametrize("lose_events", [run_out_of_watches, silence_the_filesystem])
def test_without_events_each_call_rescans(project, monkeypatch, lose_events):
    lose_events(monkeypatch)
    index = project.index()
    project.make("a/.env")
    before = now(index)
    assert before == project.masks(hidden=["a/.env"])
    before = stamps(index)
    assert not index.is_current()
    replace(project.root / "a/.env")
    assert stamps(index) != before


def test_the_filesystem_type_is_read(project):
    assert inotify._delivers_events(bytes(project.root))
    assert not inotify._delivers_events(b"/proc")


def test_indexes_share_an_instance_and_release_their_watches(project):
    project.make("a/f")
    watches = len(inotify._instance.holders)
    first, second = project.index(), project.index()
    project.make("a/.env")
    assert now(first).hidden
    first.close()
    project.make("a/.netrc")
    assert len(now(second).hidden) == 2
    second.close()
    assert len(inotify._instance.holders) == watches


def test_closing_abandons_a_scan(project, monkeypatch):
    project.make("a/f", "b/f")
    listed, real_scandir = [], os.scandir
    monkeypatch.setattr(Calls, "is_abandoned", lambda _: bool(listed))
    with monkeypatch.context() as patch, pytest.raises(Abandoned):
        patch.setattr(os, "scandir", lambda fd: (listed.append(fd), real_scandir(fd))[-1])
        project.index()
    assert len(listed) == 1


SCRIPT = """
import os, subprocess, sys
from cavetrio.policy.compiling.guards import compile_guards
from cavetrio.policy.language.model import Rules
from cavetrio.workspace.guards.calls import Calls
from cavetrio.workspace.guards.index import Index
from cavetrio.workspace.guards.walk import Trees
os.chdir(sys.argv[1])
index = Index(compile_guards(Rules(), protected=(), spared=()), Trees({sys.argv[1]: True}), (), Calls())
index.catch_up()
def report():
    index.is_current() or index.catch_up(between_calls=True)
    print(len(index.masks["hidden"]), flush=True)
"""


def test_a_forked_host_leaves_the_events_alone(project):
    steps = "open('.env', 'w').close()\nif os.fork():\n    os.wait()\nreport()\nindex.close()"
    assert subprocess.check_output([sys.executable, "-c", SCRIPT + steps, project.root]).split() == [
        b"1",
        b"1",
    ]


def test_a_new_mount_is_scanned(project):
    project.make("the point/f", "../other/.env")
    steps = "report()\nsubprocess.run(['mount', '--bind', '../other', 'the point'], check=True)\nreport()"
    command = ["unshare", "--map-root-user", "--mount", sys.executable, "-c", SCRIPT + steps, project.root]
    assert subprocess.check_output(command).split() == [b"0", b"1"]


NAMES = ["a", "b", "w", "f", "k.pem", ".env", ".git", "hooks", "config", ".ssh", ".kube"]


def every_path(root):
    return sorted(os.path.join(at, name) for at, folders, files in os.walk(root) for name in folders + files)


def change_something(chance, root, links):
    paths = every_path(root)
    folder = chance.choice([root, *(at for at in paths if os.path.isdir(at) and not os.path.islink(at))])
    new, old = os.path.join(folder, chance.choice(NAMES)), chance.choice(paths or [f"{root}/a"])
    changes = [
        *[lambda: os.mkdir(new)] * 4,
        *[lambda: os.mknod(new)] * 3,
        *[lambda: os.rename(old, new)] * 3,
        *[lambda: os.symlink(os.path.relpath(chance.choice([old, f"{root}/b/f"]), folder), new)] * links,
        lambda: os.mkfifo(new),
        lambda: os.unlink(old),
        lambda: os.path.isdir(old) and shutil.rmtree(old),
    ]
    with contextlib.suppress(OSError):
        chance.choice(changes)()


def beneath(path, masks):
    return any(f"{path}/".startswith(f"{mask}/") for mask in masks)


@pytest.mark.parametrize("seed", range(12))
def test_the_index_equals_a_fresh_scan_and_agrees_with_verdicts(project, seed):
    chance, links = random.Random(seed), seed % 2 * 3
    trees = {"": True} if seed % 4 < 2 else {"": False, "w": True, "a/w": True}
    rules = {"deny": ["/**/*.pem", "a/b", "b/**/f"], "read_only": ["w/*/a", "/**/b/w"]}
    index = project.index(trees, **rules)
    guards, writable = project.guards, [project.root / name for name in trees if trees[name]]
    for _ in range(30):
        for _ in range(chance.randint(1, 8)):
            change_something(chance, str(project.root), links)
        with contextlib.closing(index_of(guards, index.trees)) as fresh:
            masks = now(index)
            assert masks == now(fresh)
        for path in every_path(project.root):
            if os.path.islink(path):
                continue
            verdict = (guards.verdict(path) or [None])[0]
            hidden = verdict == "deny" or (Path(path).is_fifo() and not beneath(path, writable))
            fixed = hidden or (verdict == "read_only" and beneath(path, writable))
            masked = beneath(path, masks.hidden), beneath(path, masks.hidden + masks.read_only)
            # A link can only add to what the path's own name calls for.
            assert (masked[0] >= hidden and masked[1] >= fixed) if links else masked == (hidden, fixed)
