"""`Result.files` in a session's temporary workspace holds each change once."""

import time

import pytest

import cavetrio
from cavetrio.workspace import collecting, open_watch

MANY = "mkdir -p many/sub; for n in $(seq 150); do echo a >many/sub/$n; done"
# After a read has brought the page in, tmpfs gives a write to it no new time.
MAP = "import mmap; f = open('many/sub/1', 'r+b'); pages = mmap.mmap(f.fileno(), 0); f.close(); pages[0]"


@pytest.fixture(scope="module")
def box():
    with cavetrio.open_sandbox_sync(policy={"subprocesses": True, "limits": {"message": "1MiB"}}) as box:
        yield box


@pytest.fixture
def session(box):
    with box.session() as session:
        yield session


@pytest.fixture
def taken(monkeypatch):
    """The files that cost more than a `stat`."""
    paths, take = [], collecting._Collection._take

    def note(self, folder, name, path, coverage):
        paths.append(path)
        take(self, folder, name, path, coverage)

    monkeypatch.setattr(collecting._Collection, "_take", note)
    return paths


def settle(session):
    time.sleep(0.05)
    assert session.shell("true").files == {}


def test_an_unchanged_file_is_not_read_again(session, taken):
    assert len(session.shell(MANY).files) == 150
    settle(session)
    taken.clear()
    assert session.shell("ls -R >/dev/null; echo b >many/sub/7").files == {"many/sub/7": b"b\n"}
    assert taken == ["many/sub/7"]


@pytest.mark.parametrize("has_inotify", [True, False])
def test_a_write_through_a_mapping_is_seen(session, monkeypatch, has_inotify):
    if not has_inotify:
        monkeypatch.setattr(open_watch, "_MOST_INSTANCES", 0)
    session.shell(MANY)
    settle(session)
    assert session.exec(MAP + "; pages[:1] = b'b'; pages.close()").files == {"many/sub/1": b"b\n"}
    assert session.exec(MAP).files == {}
    for letter in (b"c", b"d"):
        settle(session)
        assert session.exec(f"pages[:1] = {letter}").files == {"many/sub/1": letter + b"\n"}


def test_a_write_through_a_mapping_is_seen_when_events_have_been_lost(session):
    session.shell(MANY)
    settle(session)
    flood = "for n in range(17_000): open(f'many/sub/{2 + n % 2}').close()\n"
    assert session.exec(flood + MAP + "; pages[:1] = b'b'; pages.close()").files == {"many/sub/1": b"b\n"}


def test_what_is_not_collected_is_not_walked_and_comes_back_later(session, monkeypatch):
    visited, visit = [], collecting._Collection._visit

    def note(self, folder, prefix, *rest, **keywords):
        visited.append(prefix)
        return visit(self, folder, prefix, *rest, **keywords)

    monkeypatch.setattr(collecting._Collection, "_visit", note)
    assert session.shell("mkdir a b; touch a/x b/x", files={"given": b"g"}, collect=[]).files == {}
    assert visited == []
    assert (session.shell("true", collect="a/*").files, visited) == ({"a/x": b""}, ["", "a/"])
    assert session.shell("true", collect="b").files == {"b/x": b""}
    assert session.shell("true").files == {}


def test_what_was_left_out_is_named_again_only_if_it_changes(session):
    deep = "/".join("d" * collecting.DEEPEST)
    assert session.shell(f"truncate -s 2M big; mkdir -p {deep}").truncated == ("big", deep)
    assert session.shell("true").truncated == ()
    session.files.move("big", "moved")
    assert session.shell("true").truncated == ()
    assert session.shell("echo >>moved").truncated == ("moved",)
    assert session.shell("echo >moved").files == {"moved": b"\n"}


def test_only_the_hosts_own_changes_are_kept_out(session):
    session.shell("mkdir real; ln -s real link; echo a >real/old; echo a >gone")
    outside = session.shell("mkdir $TMPDIR/in; echo a >$TMPDIR/in/file; printf $TMPDIR/in").stdout.decode()
    session.shell("echo b >real/unseen", collect=[])
    session.files.write("link/new", b"a")
    session.files.move("real", "renamed")
    session.files.move(outside, "in")
    session.files.remove("gone")
    assert session.shell("echo a >gone").files == {"gone": b"a\n", "renamed/unseen": b"b\n"}
    changed = session.shell("echo c | tee in/file renamed/new").files
    assert changed == {"in/file": b"c\n", "renamed/new": b"c\n"}


def test_the_walk_bears_a_tree_that_changes_under_it(session):
    churn = """if True:
        import os, shutil, time
        end = time.monotonic() + 20
        while time.monotonic() < end:
            os.makedirs("t/a/b")
            open("t/a/b/f", "w").close()
            os.rename("t/a", "t/c")
            os.symlink("/etc", "t/a")
            shutil.rmtree("t")
            os.mkfifo("t")
            os.remove("t")"""
    session.shell("python3 churn.py &", files={"churn.py": churn.encode()})
    for number in range(100):
        files = session.shell(f"echo {number} >count").files
        assert files.pop("count") == b"%d\n" % number
        assert set(files) <= {"t/a/b/f", "t/c/b/f"}
    assert session.shell("kill %1").exit_code == 0
