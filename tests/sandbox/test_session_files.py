"""`session.files` can do just what the session's programs can."""

import errno
import os
import tracemalloc

import anyio
import pytest

import cavetrio
from cavetrio import CallRefused
from tests.support import write_files


@pytest.fixture
def top(tmp_path):
    files = {
        "work/.env": "SECRET=1",
        "work/plain": "plain",
        "granted/file": "granted",
        "private/file": "private",
    }
    return write_files(tmp_path, files)


@pytest.fixture
def box(top):
    filesystem = {"read": [str(top / "granted")], "workspaces": [str(top / "work")]}
    with cavetrio.open_sandbox_sync(policy={"subprocesses": True, "filesystem": filesystem}) as box:
        yield box


@pytest.fixture(params=["temporary", "live"])
def session(request, box, top):
    with box.session(workspace=top / "work" if request.param == "live" else None) as session:
        yield session


def error_of(operation, *arguments, **keywords):
    with pytest.raises(OSError) as caught:
        operation(*arguments, **keywords)
    return caught.value.errno


def test_each_operation(session):
    files, odd = session.files, "notes/a b\n\udcff"
    files.write(odd, b"\0\xff")
    files.write("notes/empty", "")
    files.mkdir("notes/x/y")
    files.mkdir("notes/x")
    session.shell("ln -s empty notes/link; chmod 640 notes/empty; mkfifo notes/pipe")
    assert files.read(odd) == files.read(f"{session.directory}/{odd}") == b"\0\xff"
    kinds = {"a b\n\udcff": "file", "empty": "file", "link": "symlink", "pipe": "other", "x": "directory"}
    assert [(each.name, each.kind) for each in files.list("notes")] == list(kinds.items())
    info = files.stat("notes/link")
    assert (info.name, info.kind, info.size, info.mode) == ("link", "file", 0, 0o640)
    assert files.stat("notes/link", follow_symlinks=False).kind == "symlink"
    files.move(odd, "notes/empty")
    assert session.run(["cat", "notes/link"]).stdout == b"\0\xff"
    files.remove("notes/link")
    assert error_of(files.remove, "notes") == errno.ENOTEMPTY
    files.remove("notes", recursive=True)
    assert error_of(files.stat, "notes") == errno.ENOENT


def test_failures_are_the_oserrors_of_a_program(session):
    files = session.files
    session.shell("mkdir folder; touch file; mkfifo pipe; ln -s loop loop")
    with pytest.raises(FileNotFoundError) as caught:
        files.read("missing")
    assert caught.value.filename == "missing"
    assert error_of(files.read, "folder") == error_of(files.write, "folder", b"") == errno.EISDIR
    assert error_of(files.list, "file") == error_of(files.write, "file/below", b"") == errno.ENOTDIR
    assert error_of(files.mkdir, "file") == errno.EEXIST
    assert error_of(files.read, "loop") == errno.ELOOP
    assert error_of(files.read, "x" * 5000) == errno.ENAMETOOLONG
    for endless in ("pipe", "/dev/zero"):
        assert error_of(files.read, endless) == error_of(files.write, endless, b"a") == errno.ENXIO
    with pytest.raises(CallRefused, match="NUL"):
        files.read("a\0b")


def test_p2_p3_it_reaches_the_grants_and_nothing_else(session, top):
    files = session.files
    session.shell(f"ln -s {top}/private/file out; ln -s {top}/granted/file in")
    assert files.read("in") == files.read(top / "granted/file") == b"granted"
    for path in ("out", top / "private/file"):
        assert error_of(files.read, path) in (errno.ENOENT, errno.EACCES)
    with pytest.raises(OSError) as caught:
        files.write(top / "granted/file", b"changed")
    assert "filesystem: {write:" in caught.value.__notes__[0]
    assert error_of(files.write, "in", b"changed") and error_of(files.remove, top / "granted/file")
    assert [(top / name / "file").read_text() for name in ("granted", "private")] == ["granted", "private"]


def test_the_guards_hold(box, top):
    with box.session(workspace=top / "work") as session:
        assert session.files.read("plain") == b"plain"
        assert error_of(session.files.read, ".env") == errno.EACCES
        assert error_of(session.files.write, ".env", b"") and error_of(session.files.move, ".env", "shown")
    assert (top / "work/.env").read_text() == "SECRET=1"


def test_a_large_file_goes_there_and_back_in_constant_memory(session, top):
    (top / "big").write_bytes(content := os.urandom(1 << 20) * 60 + bytes(3 << 20))
    tracemalloc.start()
    try:
        session.files.upload(top / "big", "in/big")
        session.files.download("in/big", top / "back")
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert (top / "back").read_bytes() == content
    assert (session.shell("true").files, session.exec("1").truncated) == ({}, ())


def test_what_the_host_has_written_is_no_change_of_the_next_request(box):
    with box.session() as session:
        session.files.write("given", b"a")
        session.files.write(f"{session.directory}/sub/../old", b"b")
        session.files.move("old", "new")
        assert session.shell("echo c >made").files == {"made": b"c\n"}
        assert session.shell("printf b >given").files == {"given": b"b"}


def test_a_failed_download_leaves_the_hosts_file_as_it_was(session, top):
    assert error_of(session.files.download, "missing", top / "private/file") == errno.ENOENT
    assert (os.listdir(top / "private"), (top / "private/file").read_text()) == (["file"], "private")
    assert error_of(session.files.upload, top / "missing", "in") == errno.ENOENT


def test_a_planted_symlink_does_not_turn_the_host_against_its_own_files(box, top):
    (top / "own").symlink_to("private")
    with box.session(workspace=top / "work") as session:
        session.shell(f"ln -s {top}/private folder; ln -s {top}/private/file link; mkfifo pipe")
        for planted in ("work/link", "work/folder/file"):
            with pytest.raises(CallRefused, match="symlink"):
                session.files.upload(top / planted, "stolen")
            with pytest.raises(CallRefused, match="symlink"):
                session.files.download("plain", top / planted)
        assert error_of(session.files.upload, top / "work/pipe", "in") == errno.ENXIO
        session.files.upload(top / "own/file", "given")
    assert (top / "private/file").read_text() == (top / "work/given").read_text() == "private"


def test_p7_the_limits_hold():
    policy = {"limits": {"disk": "4MiB", "memory": "64MiB"}}
    with cavetrio.open_sandbox_sync(policy=policy) as box, box.session() as session:
        with pytest.raises((OSError, cavetrio.LimitExceeded), match=r"No space left|disk_limit"):
            session.files.write("big", bytes(64 << 20))
        assert session.files.list() == []
        session.exec("open('sparse', 'w').truncate(1 << 30)")
        assert error_of(session.files.read, "sparse") == errno.EFBIG
        session.files.write("small", b"a")


def test_an_exposed_secret_is_masked_as_in_a_results_files():
    options = {"policy": {"credentials": {"KEY": {"expose": True}}}, "secrets": {"KEY": "sk-q7Zr2xW9pL4m"}}
    with cavetrio.open_sandbox_sync(**options) as box, box.session() as session:
        made = session.shell("echo a $KEY b >file").files["file"]
        assert session.files.read("file") == made == b"a *************** b\n"


@pytest.mark.parametrize("is_live", [False, True])
def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, is_live):
    (project := tmp_path / "project").mkdir()
    policy = {"limits": {"disk": "8MiB"}, "subprocesses": True, "filesystem": {"workspaces": [str(project)]}}
    with (
        cavetrio.open_sandbox_sync(policy=policy) as box,
        box.session(workspace=project if is_live else None) as session,
    ):
        session.files.write("kept", "precious")
        for name in ("kept", "new"):
            with pytest.raises((cavetrio.LimitExceeded, OSError), match=r"disk_limit|No space"):
                session.files.write(name, b"x" * (200 << 20))
        assert [each.name for each in session.files.list()] == ["kept"]
        assert session.files.read("kept") == b"precious"


async def test_a_cancelled_upload_leaves_one_whole_file(tmp_path):
    (source := tmp_path / "source").write_bytes(new := b"x" * (15 << 20))
    async with cavetrio.open_sandbox() as box, box.session() as session:
        for seconds in (0.001, 0.002, 0.004, 0.008, 0.016):
            await session.files.write("kept", "old")
            with anyio.move_on_after(seconds):
                await session.files.upload(source, "kept")
            assert await session.files.read("kept") in (b"old", new)


def test_a_write_keeps_the_files_mode_and_links():
    with cavetrio.open_sandbox_sync() as box, box.session() as session:
        session.shell("echo a longer text | tee one >script; chmod 750 script; ln one two; ln -s script link")
        session.files.write("link", "new")
        session.files.write("one", "both")
        said = session.shell("stat -c %a script; readlink link; cat script two").stdout
        assert said == b"750\nscript\nnewboth"


def test_idle_python_is_not_blamed_when_the_shell_fills_the_disk():
    policy = {"limits": {"disk": "20MiB"}, "subprocesses": True}
    with cavetrio.open_sandbox_sync(policy=policy) as box, box.session() as session:
        session.exec(
            "import subprocess; child = subprocess.Popen(['sh', '-c', 'while sleep .05; do :; done'])"
        )
        with pytest.raises(cavetrio.LimitExceeded, match="disk_limit"):
            session.shell("head -c 30000000 /dev/zero > big; sleep 9")
        result = session.exec("import time; time.sleep(0.3); child.poll()")
        assert (result.value, result.stderr) == (None, b"")


@pytest.mark.level("landlock")  # at the other, the write itself fails
def test_an_upload_that_passes_a_limit_is_named_in_the_error(tmp_path):
    (tmp_path / "big").write_bytes(b"x" * (8 << 20))
    with (
        cavetrio.open_sandbox_sync(policy={"limits": {"disk": "1MiB"}}) as box,
        box.session() as session,
        pytest.raises(cavetrio.LimitExceeded, match=r"files\.upload "),
    ):
        session.files.upload(tmp_path / "big", "big")
