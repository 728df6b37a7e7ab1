"""`limits.disk` counts what a call adds to the host's folders. No load here writes more than 1 GiB."""

import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import cavetrio

MIB = 1 << 20
HELPERS = """
import mmap, os, socket, sys, time
MIB = 1 << 20

def write(path, mebibytes, mode="wb"):
    with open(path, mode) as file:
        for _ in range(mebibytes):
            file.write(bytes(MIB))

def pause():
    print(flush=True)
    while not os.path.exists("go"):
        time.sleep(0.005)
"""


@pytest.fixture(scope="module", params=["disk", "memory"])
def host(request, tmp_path_factory):
    """A filesystem in memory does not count the pages that a process dirties."""
    parent = "/dev/shm" if request.param == "memory" else tmp_path_factory.mktemp("host")
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield folder


@pytest.fixture
def folder(host):
    with tempfile.TemporaryDirectory(dir=host) as folder:
        yield Path(folder)


@pytest.fixture(scope="module")
def box(host):
    limits = {"disk": "32MiB", "memory": "2GiB", "timeout": "60s"}
    policy = {"subprocesses": True, "limits": limits, "filesystem": {"workspaces": [host]}}
    with cavetrio.open_sandbox_sync(policy=policy) as box:
        yield box


def python(code):
    return [sys.executable, "-S", "-c", HELPERS + code]


def fill(path, mebibytes):
    with open(path, "ab") as file:
        os.posix_fallocate(file.fileno(), file.tell(), mebibytes * MIB)


@contextmanager
def over_the_limit():
    with pytest.raises(cavetrio.LimitExceeded) as caught:
        yield
    assert caught.value.code == "cave_sandbox_disk_limit"


def test_a_file_that_is_larger_than_the_limit_is_appended_to(box, folder):
    fill(folder / "log", 300)
    assert box.run(["sh", "-c", "echo x >> log"], workspace=folder).exit_code == 0
    assert (folder / "log").stat().st_size == 300 * MIB + 2
    result = box.run(
        python("write('log', 20, 'ab'); os.truncate(os.open('log', 2), 310 * MIB)"), workspace=folder
    )
    assert (result.exit_code, (folder / "log").stat().st_size) == (0, 310 * MIB)
    with over_the_limit():
        box.run(python("write('log', 200, 'ab'); time.sleep(10)"), workspace=folder)


def test_a_database_that_is_larger_than_the_limit_is_changed_in_place(box, folder):
    with closing(sqlite3.connect(folder / "db")) as database, database:
        database.execute("create table rows (number integer primary key, data)")
        database.executemany("insert into rows values (?, zeroblob(100000))", zip(range(800)))
    with box.session(workspace=folder) as session:
        session.exec("import sqlite3; db = sqlite3.connect('db', isolation_level=None)")
        session.exec("db.execute('pragma synchronous = off')")
        for part in range(10):
            session.exec(
                f"db.execute('update rows set data = randomblob(100000) where number % 10 = {part}')"
            )
    with closing(sqlite3.connect(folder / "db")) as database:
        assert database.execute("select count(distinct data) from rows").fetchone() == (800,)


def test_overwriting_in_steps_is_free_while_a_neighbour_fills_the_disk(box, folder):
    (workspace := folder / "workspace").mkdir()
    with box.session(workspace=workspace) as session:
        session.exec(HELPERS)
        for _ in range(100):
            fill(folder / "neighbour", 2)
            session.exec("write('same', 1); time.sleep(0.003)")


def run_with_a_pause(box, workspace, code, meanwhile):
    with box.stream_run(python("pause()\n" + code), workspace=workspace) as events:
        next(events)
        meanwhile()
        (workspace / "go").touch()
        assert list(events)[-1].data.exit_code == 0


@pytest.mark.parametrize(
    "code", ["write('same', 1)", "write(str(number), 1); os.remove(str(number))"], ids=["overwrite", "remove"]
)
def test_a_command_that_adds_little_goes_on_while_a_neighbour_fills_the_disk(box, folder, code):
    (workspace := folder / "workspace").mkdir()
    code = f"for number in range(150): {code}"
    run_with_a_pause(box, workspace, code, lambda: fill(folder / "neighbour", 200))


@pytest.mark.parametrize("where", ["neighbour", "workspace/neighbour"])
def test_p7_what_a_neighbour_removes_is_no_credit(box, folder, where):
    (workspace := folder / "workspace").mkdir()
    fill(folder / where, 200)
    code = "for name in range(48): write(str(name), 1)\ntime.sleep(5)"
    with over_the_limit():
        run_with_a_pause(box, workspace, code, (folder / where).unlink)


def test_p7_steps_add_up(box, folder):
    with box.session(workspace=folder) as session:
        session.exec(HELPERS)
        for name in "abc":
            session.exec(f"write('{name}', 9)")
        with over_the_limit():
            session.exec("write('d', 9); time.sleep(5)")


OPEN = "file = os.open('large', os.O_RDWR | os.O_CREAT)\n"
SPARSE = OPEN + "os.ftruncate(file, size)\n"
MAPPED = SPARSE + "pages = mmap.mmap(file, size); os.closerange(file, file + 2)\n"
LOADS = {
    "one write": OPEN + "os.write(file, mmap.mmap(-1, size, mmap.MAP_PRIVATE))",
    "fallocate": OPEN + "os.posix_fallocate(file, 0, size)",
    "holes filled": SPARSE + "for at in range(0, size, MIB): os.pwrite(file, bytes(MIB), at)",
    "a mapping": MAPPED + "for at in range(0, size, 4096): pages[at] = 1",
    "many files": "os.makedirs('a/b')\nfor name in range(size // MIB): write(f'a/b/{name}', 1)",
}


@pytest.mark.parametrize("load", LOADS)
def test_p7_no_way_of_writing_gets_far_past_the_limit(box, folder, load):
    for workspace in (folder, None):
        with over_the_limit():
            box.run(python(f"size = 1024 * MIB\n{LOADS[load]}"), workspace=workspace)
    assert sum(file.stat().st_blocks * 512 for file in folder.rglob("*")) < 512 * MIB
    shutil.rmtree(folder)
    folder.mkdir()
    assert box.run(python(f"size = 16 * MIB\n{LOADS[load]}"), workspace=folder).exit_code == 0


@pytest.mark.parametrize(
    "hide",
    [
        "kept.append(open(name)); os.remove(name)",
        "kept.append(mmap.mmap(file := os.open(name, 2), 1)); os.closerange(file, 99); os.remove(name)",
        "socket.send_fds(ends[0], [b'+'], [file := os.open(name, 0)]); os.close(file); os.remove(name)",
        "os.rename(name, 'locked/' + name)",
    ],
    ids=["open", "mapped", "in a socket", "in a folder that cannot be listed"],
)
def test_p7_files_that_no_listing_shows_are_counted(box, folder, hide):
    code = "kept, ends = [], socket.socketpair(); os.mkdir('locked', 0o300)\n"
    code += f"for name in map(str, range(800)): write(name, 1); {hide}; time.sleep(0.001)"
    with over_the_limit():
        box.run(python(code), workspace=folder)


def test_p7_a_workspace_is_still_counted_after_the_host_has_renamed_it(box, folder):
    (workspace := folder / "workspace").mkdir()

    def rename():
        workspace.rename(folder / "moved")
        workspace.symlink_to("moved")

    code = "for name in range(200): write(str(name), 1)\ntime.sleep(5)"
    with over_the_limit():
        run_with_a_pause(box, workspace, code, rename)


REWRITES = {
    "emptied by open": "write('old', 96)",
    "emptied later": "os.ftruncate(os.open('old', os.O_RDWR), 0); write('old', 96, 'ab')",
    "through a symlink": "os.symlink(os.path.abspath('old'), 'link'); write('link', 96)",
    "removed": "os.remove('old'); write('old', 96)",
    "moved and removed": "os.rename('old', 'aside'); os.remove('aside'); write('old', 96)",
    "replaced": "write('new', 1); os.rename('new', 'old'); write('old', 95, 'ab')",
    "made writable first": "os.chmod(os.open('old', 0), 0o600); write('old', 96)",
    "twice": "write('old', 96); write('old', 96)",
}


@pytest.mark.parametrize("rewrite", REWRITES)
def test_a_large_file_is_written_again_while_a_neighbour_fills_the_disk(box, folder, rewrite):
    (workspace := folder / "workspace").mkdir()
    fill(workspace / "old", 96)
    code = f"{REWRITES[rewrite]}; time.sleep(0.1)"
    run_with_a_pause(box, workspace, code, lambda: fill(folder / "neighbour", 200))
    assert (workspace / "old").stat().st_size == 96 * MIB


@pytest.mark.parametrize(
    "code",
    [
        "for name in names: write(name + '.tmp', 8); os.rename(name + '.tmp', name)",
        "for name in names: os.remove(name)\nfor name in names: write(name + '.new', 8)",
    ],
    ids=["one at a time", "all removed first"],
)
def test_many_files_are_replaced_while_a_neighbour_fills_the_disk(box, folder, code):
    (workspace := folder / "workspace").mkdir()
    for name in range(12):
        fill(workspace / str(name), 8)
    code = f"names = list(map(str, range(12)))\n{code}\ntime.sleep(0.1)"
    run_with_a_pause(box, workspace, code, lambda: fill(folder / "neighbour", 200))
    assert sum(file.stat().st_size for file in workspace.iterdir()) == 96 * MIB


def test_thousands_of_small_files_make_room(box, folder):
    (folder / "old").mkdir()
    for name in range(6000):
        (folder / "old" / str(name)).write_bytes(bytes(16384))
    code = "for name in range(6000): os.remove(f'old/{name}')\nwrite('new', 110); time.sleep(0.1)"
    assert box.run(python(code), workspace=folder).exit_code == 0


def test_a_file_that_comes_during_a_session_is_written_again(box, folder):
    with box.session(workspace=folder) as session:
        session.exec(HELPERS)
        fill(folder / "old", 96)
        session.exec("write('old', 96); time.sleep(0.1)")
    assert (folder / "old").stat().st_size == 96 * MIB


@pytest.mark.parametrize(
    "start",
    [
        "write('old', 96)",
        "open('old', 'r+b').close()",
        "os.rename('old', 'aside')",
        "os.link('old', 'twin'); os.remove('old')",
        "kept = open('old'); os.remove('old')",
        "write('old', 96); os.remove('old'); write('other', 96)",
        "for _ in range(5): write('own', 24); os.remove('own')",
        "try: os.rmdir('old')\nexcept OSError: pass",
        "try: open('out', 'r+b')\nexcept OSError: pass",
    ],
)
def test_p7_a_file_earns_only_what_it_has_lost(box, folder, start):
    (workspace := folder / "workspace").mkdir()
    fill(workspace / "old", 96)
    fill(folder / "outside", 96)
    (workspace / "out").symlink_to(folder / "outside")
    with over_the_limit():
        code = f"{start}\nopen('reached', 'w')\nfor name in range(80): write(str(name), 1)\ntime.sleep(10)"
        box.run(python(code), workspace=workspace)
    assert (workspace / "reached").exists()


def test_p7_what_one_call_removes_is_no_credit_for_the_next(box, folder):
    fill(folder / "old", 96)
    assert box.run(["rm", "old"], workspace=folder).exit_code == 0
    for number in range(3):  # one of them has the same cell
        with over_the_limit():
            box.run(python(f"write('{number}', 48); time.sleep(10)"), workspace=folder)
