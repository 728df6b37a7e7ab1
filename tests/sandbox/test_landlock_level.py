"""What the keeper does in the kernel's place at the landlock level, against what the kernel would do."""

import errno
import json
import os
import select
import shutil
import socket
import stat
import subprocess
import sys
import textwrap
from contextlib import closing
from pathlib import Path

import pytest

import cavetrio
from cavetrio.keeper.with_landlock import places, scratch
from cavetrio.keeper.with_landlock.path_rules import PathRules
from cavetrio.policy.compiling.guards import compile_guards
from cavetrio.policy.language.model import Rules
from cavetrio.workspace.guards.calls import Calls
from cavetrio.workspace.guards.index import Index
from cavetrio.workspace.guards.walk import Trees
from tests.support import descendants, eventually, snippet, write_files

pytestmark = pytest.mark.level("landlock")

ATTEMPT = """
import ctypes, errno, fcntl, os, resource, socket, stat, threading, time
libc = ctypes.CDLL(None, use_errno=True)

def c(function, *arguments):
    if getattr(libc, function)(*arguments) < 0:
        raise OSError(ctypes.get_errno(), function)

def attempt(line):
    try:
        exec(line, globals())
    except OSError as error:
        return errno.errorcode[error.errno]
    return "done"
"""

# Each runs in a new folder that holds `file`, `folder`, and the symlinks `link` (to it) and `dangling`.
FILE_CALLS = """
os.unlink("file/")
os.unlink("link/")
os.unlink("folder")
os.unlink("file")
os.rmdir("link/")
os.rmdir("folder/.")
os.rmdir("folder/..")
os.rmdir("folder//")
os.mkdir("new/")
os.mkdir("dangling")
os.mkdir("folder/.")
os.mkdir("missing/new")
os.mkfifo("new/")
os.symlink("file", "new/")
os.symlink("x" * 5000, "new")
os.rename("file/", "new")
os.rename("file", "new/")
os.rename("folder/", "new/")
os.rename("folder/.", "new")
os.rename("file", "folder/new")
os.link("file/", "new")
os.link("file", "folder")
os.link("link", "new", follow_symlinks=False)
c("linkat", -100, f"/proc/self/fd/{os.open('.', os.O_TMPFILE | os.O_RDWR)}".encode(), -100, b"new", 0x400)
c("unlinkat", -100, b"file", 1)
os.open("new/", os.O_CREAT | os.O_WRONLY)
os.open("file/", os.O_RDONLY | os.O_NOFOLLOW)
os.open("link/", os.O_RDONLY | os.O_NOFOLLOW)
os.open("link", os.O_RDONLY | os.O_NOFOLLOW)
os.open("folder", os.O_CREAT)
os.open("dangling", os.O_CREAT | os.O_WRONLY)
os.open("dangling", os.O_CREAT | os.O_EXCL | os.O_WRONLY)
os.open("file", os.O_RDONLY, dir_fd=999)
os.open("file", os.O_RDONLY, dir_fd=-5)
os.open("file", os.O_RDONLY, dir_fd=os.pipe()[0])
os.open("./" * 2046 + "file-and-more", os.O_WRONLY | os.O_TRUNC)
os.umask(0o077); os.mkdir("new"); os.open("new/file", os.O_CREAT); os.umask(0o022)
os.mkdir(f"/proc/self/fd/{os.open('folder', os.O_RDONLY)}/new")
os.chmod("/proc/self/cwd/file", 0o600)
kept = os.open("file", os.O_RDWR); os.unlink("file"); os.fchmod(kept, 0o600); open(f"/dev/fd/{kept}", "w")
here = os.getcwd(); os.chdir("/"); open("proc/self/status"); open("etc/passwd"); os.chdir(here)
c("open", 8, 0)
c("chmod", None, 0o700)
c("fchmod", -1, 0o700)
c("fchmod", -100, 0o700)
os.fchown(999, -1, -1)
os.stat(os.getcwd() + "/file/")
os.stat(os.getcwd() + "/dangling")
os.lstat(os.getcwd() + "/dangling")
assert stat.S_ISDIR(os.lstat(os.getcwd() + "/link/").st_mode)
assert os.stat(os.getcwd() + "/link/../file") == os.fstat(os.open("file", os.O_RDONLY))
assert os.readlink(os.getcwd() + "/link") == "folder"
os.readlink(os.getcwd() + "/file")
assert not os.access(os.getcwd() + "/file", os.X_OK) and os.access(os.getcwd() + "/file", os.W_OK)
assert os.statvfs(os.getcwd()).f_fsid == os.statvfs(".").f_fsid
os.chdir(os.getcwd() + "/file")
c("stat", os.getcwdb(), 8)
c("readlink", os.getcwdb() + b"/link", 8, 0)
assert os.getcwd() == f"{top}/{number}" == os.readlink("/proc/self/cwd")
open("../" * os.getcwd().count("/") + "etc/passwd")
os.fstat(os.open(os.getcwd() + "/file", os.O_PATH))
os.open(os.getcwd() + "/missing", os.O_PATH)
os.rename(os.getcwd() + "/file", os.getcwd() + "/folder/new")
os.mkdir(os.getcwd() + "/missing/new")
os.truncate("file", -1)
os.truncate("file", 2)
os.utime("file/", follow_symlinks=False)
socket.socket(socket.AF_UNIX).bind("file")
socket.socket(socket.AF_UNIX).connect("file")
s = socket.create_server("new", family=socket.AF_UNIX); socket.socket(s.family).connect(s.getsockname())
""".strip().splitlines()

COMPARE = """
os.umask(0o022)
result = {}
for number, line in enumerate(lines):
    os.makedirs(f"{top}/{number}/folder")
    os.chdir(f"{top}/{number}")
    with open("file", "w") as file:
        file.write("text")
    os.symlink("folder", "link")
    os.symlink("target", "dangling")
    outcome = attempt(line)
    paths = [f"{at}/{name}" for at, folders, files in os.walk(".") for name in (".", *folders, *files)]
    modes = [(path, os.lstat(path)) for path in sorted(paths)]
    result[line] = [outcome, *(f"{p} {s.st_mode:o} {s.st_size * stat.S_ISREG(s.st_mode)}" for p, s in modes)]
"""


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    names = [
        "outside/file",
        "read/file",
        "plain/file",
        "guarded/.env",
        "guarded/sub/.ssh/key",
        "guarded/sub/file",
    ]
    return write_files(tmp_path_factory.mktemp("l"), dict.fromkeys(names, "canary"))


@pytest.fixture(scope="module")
def policy(top):
    grants = {"read": [f"{top}/read"], "write": [f"{top}/plain", f"{top}/guarded"]}
    return {"isolation": "landlock", "subprocesses": True, "filesystem": grants}


@pytest.fixture(scope="module")
def run(top, policy, snippet_entry):
    with cavetrio.open_sandbox_sync(snippet_entry, policy=policy) as box:

        def run(code, **given):
            return snippet(box, ATTEMPT + textwrap.dedent(code), given={"top": str(top), **given}).value

        yield run


@pytest.fixture
def attempt(run):
    return lambda *lines: run("result = [*map(attempt, lines)]", lines=lines)


@pytest.mark.parametrize("grant", ["plain", "guarded", "/tmp"])
def test_file_calls_do_what_the_kernel_does(run, top, tmp_path, grant):
    given = f"top, lines = {str(tmp_path)!r}, {FILE_CALLS!r}"
    program = f"{ATTEMPT}{given}{COMPARE}import json; print(json.dumps(result))"
    outside = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert run(COMPARE, top=f"{top / grant}/calls", lines=FILE_CALLS) == outside


def test_a_file_cannot_be_opened_with_neither_right(attempt):
    """Such a descriptor would serve to lock a host's file, or to control its terminal."""
    neither, to_read = (
        "os.open(top + '/outside/file', os.O_ACCMODE)",
        "os.open(top + '/read/file', os.O_RDONLY)",
    )
    assert attempt(neither, to_read) == ["EACCES", "done"]


@pytest.mark.parametrize("way", ["link", "rename"])
def test_a_host_socket_that_is_brought_into_the_workspace_stays_out_of_reach(attempt, top, way):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{top}/plain/{way}")
        server.listen()
        outcomes = attempt(
            f"os.{way}(top + '/plain/{way}', 'theirs')",
            "socket.socket(socket.AF_UNIX).connect('theirs')",
            "own = socket.create_server(os.path.abspath('own'), family=socket.AF_UNIX)",
            "assert own.getsockname() == os.path.abspath('own')",
            "os.rename('own', 'moved'); socket.socket(socket.AF_UNIX).connect('moved')",
        )
        assert outcomes == ["done", "EACCES", "done", "done", "done"]
        assert select.select([server], [], [], 0)[0] == []


def test_a_socket_file_is_made_only_where_a_file_may_be(attempt, top):
    folders = ["outside", "read", "guarded/sub/.ssh", "guarded/sub", "plain"]
    outcomes = attempt(*(f"socket.socket(socket.AF_UNIX).bind('{top}/{each}/s')" for each in folders))
    assert outcomes == ["EACCES", "EROFS", "EACCES", "done", "done"]
    assert [each for each in folders if (top / each / "s").exists()] == folders[3:]


def test_abstract_names_are_each_calls_own(attempt, marker):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("\0" + marker)
        server.listen()
        connect = "socket.socket(socket.AF_UNIX).connect(name)"
        for name in (marker, marker * 7):
            outcomes = attempt(
                f"name = '\\0{name}'",
                connect,
                "socket.socket(socket.AF_UNIX).bind(name)\n"
                "own = socket.create_server(name, family=socket.AF_UNIX)",
                "assert own.getsockname() == name.encode()",
                connect,
            )
            assert outcomes == ["done", "ECONNREFUSED", "done", "done", "done"]
        assert select.select([server], [], [], 0)[0] == []


@pytest.mark.parametrize("family", ["AF_INET", "AF_INET6"])
def test_no_datagram_reaches_the_host(attempt, family):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        place = ("::ffff:" * (family == "AF_INET6") + "127.0.0.1", server.getsockname()[1])
        outcomes = attempt(
            f"udp = socket.socket(socket.{family}, socket.SOCK_DGRAM)",
            f"udp.sendto(b'x', {place})",
            f"udp.connect({place})",
            f"udp.sendmsg([b'x'], [], socket.MSG_DONTWAIT, {place})",  # which the keeper is not asked about
            f"udp.sendto(bytes(12), ({place[0]!r}, 53))",
            f"assert udp.recvfrom(512)[1][:2] == ({place[0]!r}, 53)",
        )
        assert outcomes == ["done", "ENETUNREACH", "ENETUNREACH", "done", "done", "done"]
        assert select.select([server], [], [], 0)[0] == []


@pytest.mark.parametrize("sending", ["sendto(b'x', place)", "sendmsg([b'x'], [], 0, place)"])
def test_a_datagram_for_anyone_else_is_a_denial(policy, sending):
    with socket.socket(type=socket.SOCK_DGRAM) as server, cavetrio.open_sandbox_sync(policy=policy) as box:
        server.bind(("127.0.0.1", 0))
        code = f"from socket import *; place = {server.getsockname()}; socket(type=SOCK_DGRAM).{sending}"
        (denial,) = box.run(["python", "-c", code]).denials
        assert (denial.target, "UDP" in denial.hint) == ("{}:{}".format(*server.getsockname()), True)


def test_only_what_can_be_read_can_be_watched(attempt, top):
    folders = ["outside", "guarded/sub/.ssh", "guarded/.env", "guarded/sub", "read"]
    lines = [f"c('inotify_add_watch', instance, b'{top}/{each}', 0x100)" for each in folders]
    outcomes = attempt("instance = libc.inotify_init1(0)", *lines)
    assert outcomes == ["done", "EACCES", "EACCES", "EACCES", "done", "done"]


def test_a_look_up_through_tmp_shows_nothing_of_the_keeper(attempt):
    outcomes = attempt(
        "os.symlink('/proc/self/fd', '/tmp/descriptors'); os.symlink('/usr', '/tmp/usr')",
        "os.readlink('/tmp/descriptors/0')",
        "os.stat('/tmp/usr/bin')",
    )
    assert outcomes == ["done", "EACCES", "done"]


@pytest.mark.parametrize("flags", ["os.O_RDONLY", "os.O_WRONLY | os.O_CREAT | os.O_EXCL"])
def test_a_link_into_another_mount_namespace_does_not_pass_for_a_granted_path(attempt, top, flags):
    """There a granted path holds other files, and the keeper may follow links that its caller may not."""
    folder, name = top / "guarded/sub", "new" if "CREAT" in flags else "theirs"
    line = f"mount -t tmpfs none {folder}; echo >{folder}/theirs; echo; exec setpriv --bounding-set -all cat"
    command = ["unshare", "--map-root-user", "--mount", "sh", "-ec", line]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        eventually(lambda: Path(f"/proc/{other.pid}/comm").read_text() == "cat\n")
        link = f"os.symlink('/proc/{other.pid}/root{folder}', 'link')"
        outcomes = attempt(link, f"os.open('link/{name}', {flags})", f"open('{folder}/file')")
        assert os.listdir(f"/proc/{other.pid}/root{folder}") == ["theirs"]
    assert outcomes[::2] == ["done", "done"] and (outcomes[1] != "done" or name == "new")


RACE = """
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
static volatile char path[] = "./a.env";
static void *flip(void *unused) { for (;;) path[6] ^= 'v' ^ 'w'; }
int main(void) {
    for (int round = 0; round < 300; round++) {
        if (!fork()) {
            pthread_t thread;
            pthread_create(&thread, 0, flip, 0);
            usleep(100);
            execl((char *)path, "program", (char *)0);
            _exit(1);
        }
        wait(0);
    }
}
"""


@pytest.mark.parametrize("part", ["program", "loader"])
def test_a_process_that_races_its_own_exec_starts_no_hidden_program(tmp_path, part):
    def build(name, source, *options):
        command = ["gcc", "-x", "c", "-", "-o", name, *options]
        subprocess.run(command, input=source, text=True, cwd=tmp_path, check=True)

    says = '#include <stdio.h>\nint main(void) { puts("%s"); }'
    build("a.enw", says % "shown")
    if part == "program":
        build("race", RACE)
        build("a.env", says % "hidden")
    else:
        build("race", RACE.replace("a.env", "a.enx").replace("'v'", "'x'"))
        build("a.enx", says % "hidden", "-Wl,--dynamic-linker=./a.env")
        with open("/proc/self/maps") as maps:
            shutil.copy(next(line.split()[-1] for line in maps if "/ld-" in line), tmp_path / "a.env")
    policy = {"extends": "coding", "isolation": "landlock", "filesystem": {"workspaces": [str(tmp_path)]}}
    with cavetrio.open_sandbox_sync(policy=policy) as box:
        assert set(box.run(["./race"], workspace=tmp_path).stdout.split()) == {b"shown"}


def test_a_host_that_refuses_ptrace_fails_closed_and_says_why(tmp_path):
    write_files(tmp_path, {"plain/.ssh/key": "", "program/.env": "#!/bin/sh"})
    (tmp_path / "program/.env").chmod(0o755)
    code = """
        import cavetrio
        with cavetrio.open_sandbox_sync(policy={"extends": "coding", "isolation": "landlock"}) as box:
            done = box.run(["sh", "-c", "echo a >/tmp/a; cat /tmp/a; cd /tmp"], workspace="plain")
            assert done.stdout == b"a\\n" and "ptrace" in done.denials[0].hint, done
            try:
                box.run(["true"], workspace="program")
            except cavetrio.SandboxError as error:
                print(error.hint)
    """
    become = [sys.executable, Path(__file__).parents[1] / "hosts/become.py", "no_tracing", "--"]
    command = [*become, sys.executable, "-c", textwrap.dedent(code)]
    assert "ptrace" in subprocess.check_output(command, cwd=tmp_path, text=True)


def test_no_socket_option_leads_off_the_loopback(attempt):
    options = {
        "socket.SOL_IP, socket.IP_OPTIONS, bytes([1] * 4)": "ENOPROTOOPT",
        "socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b'lo'": "EPERM",
        "socket.SOL_SOCKET, 62, 1": "EPERM",
        "socket.SOL_TCP, 30, 1": errno.errorcode[errno.EOPNOTSUPP],
        "socket.SOL_IP, socket.IP_TOS, 16": "done",
        "socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1": "done",
        "socket.SOL_TCP, socket.TCP_NODELAY, 1": "done",
    }
    assert attempt(*(f"socket.socket().setsockopt({each})" for each in options)) == [*options.values()]
    of_ipv6 = "socket.IPV6_JOIN_GROUP, bytes(20)", "socket.IPV6_V6ONLY, 1"
    lines = (f"socket.socket(socket.AF_INET6).setsockopt(socket.IPPROTO_IPV6, {each})" for each in of_ipv6)
    assert attempt(*lines) == ["ENOPROTOOPT", "done"]


def test_the_hosts_interfaces_are_not_described(attempt):
    outcomes = attempt(
        "assert socket.if_nameindex() == [(1, 'lo')]",
        "assert socket.if_indextoname(1) == 'lo' and socket.if_nametoindex('lo') == 1",
        "fcntl.ioctl(socket.socket(), 0x8910, bytes(16) + (2).to_bytes(24, 'little'))",
        "fcntl.ioctl(socket.socket(), 0x8915, b'eth0' + bytes(36))",
    )
    assert outcomes == ["done", "done", "ENODEV", "ENODEV"]


def test_a_client_that_does_not_block_is_not_held_up_by_a_full_queue(run):
    code = """
        server = socket.create_server(("127.0.0.1", 0), backlog=1)
        clients = [socket.socket() for _ in range(3)]
        for client in clients:
            client.setblocking(False)
        result = [client.connect_ex(("127.0.0.1", server.getsockname()[1])) for client in clients]
        for _ in clients:
            server.accept()
    """
    assert run(code) == [errno.EINPROGRESS] * 3


def test_a_named_pipe_waits_for_its_other_end(run):
    code = """
        os.chdir(top + "/guarded")
        os.mkfifo("there"), os.mkfifo("back")
        if not os.fork():
            with open("there") as there, open("back", "w") as back:
                back.write(there.read().upper())
            os._exit(0)
        there, back = open("there", "w"), open("back")
        with there:
            there.write("text")
        result = back.read()
    """
    assert run(code) == "TEXT"


@pytest.mark.parametrize("mode", ["r", "w"])
def test_nothing_waits_at_a_named_pipe_after_the_call(run, top, mode):
    def count_threads():
        return sum(len([*Path(f"/proc/{pid}/task").glob("*")]) - 1 for pid in descendants())

    os.mkfifo(top / "guarded" / mode)
    code = """
        for _ in range(40):
            threading.Thread(target=open, args=(f"{top}/guarded/{mode}", mode), daemon=True).start()
        open(top + "/guarded/sub/file").close()
    """
    before = count_threads()
    run(code, mode=mode)
    eventually(lambda: count_threads() < before + 20)


def test_a_process_that_hides_its_memory_can_still_open_files(attempt):
    assert (
        attempt("c('prctl', 4, 0, 0, 0, 0)", "open('/etc/passwd').close()", "socket.socket()") == ["done"] * 3
    )


def test_closed_terminals_and_servers_do_not_count(run):
    code = """
        for _ in range(100):
            for descriptor in os.openpty():
                os.close(descriptor)
        for _ in range(1100):
            socket.create_server(("127.0.0.1", 0)).close()
            socket.socket(type=socket.SOCK_DGRAM).close()
        for _ in range(40):
            os.close(libc.inotify_init1(0))
        result = [attempt("os.openpty()") for _ in range(65)][-2:]
    """
    assert run(code) == ["done", "ENOSPC"]


@pytest.mark.parametrize("name", [".env", ".ssh/key", "file"])
def test_a_file_stays_hidden_if_another_sandbox_renames_its_folder_meanwhile(tmp_path, monkeypatch, name):
    write_files(tmp_path, {"a/.env": "", "a/.ssh/key": "", "a/file": ""})
    with closing(
        Index(compile_guards(Rules(), protected=(), spared=()), Trees({str(tmp_path): True}), (), Calls())
    ) as index:
        index.catch_up()
    view = {"workspace": None, "repository": None, "masks": index.masks}
    blueprint = {"binds": [(str(tmp_path), "write")], "executable": []}
    path_rules = PathRules(blueprint, view, [], [f"{tmp_path}-base_root"])
    os.rename(tmp_path / "a", tmp_path / "b")
    locate = places.locate_exactly

    def locate_and_rename(root, path):
        found = locate(root, path)
        os.rename(tmp_path / "b", tmp_path / "c")
        return found

    monkeypatch.setattr(places, "locate_exactly", locate_and_rename)
    if name == "file":
        with places.CheckedName(path_rules, f"{tmp_path}/b/{name}", writing=True) as place:
            assert place.mode == "write"
    else:
        with pytest.raises(PermissionError):
            places.CheckedName(path_rules, f"{tmp_path}/b/{name}", writing=False)


@pytest.mark.parametrize("level", ["landlock", "namespaces"])
def test_a_grant_of_the_temporary_folder_does_not_reach_another_sandboxs_files(tmp_path, monkeypatch, level):
    write_files(tmp_path, {"folder/granted": ""})
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    policy = {"isolation": level, "filesystem": {"write": [str(tmp_path)]}}
    search = ["sh", "-c", f"cd {tmp_path}; chmod 700 .cavetrio-*; find . -type f"]
    with (
        cavetrio.open_sandbox_sync(policy={"isolation": "landlock"}) as other,
        cavetrio.open_sandbox_sync(policy=policy) as box,
    ):
        assert other.run(["pwd"]).stdout.startswith(bytes(tmp_path))
        assert box.run(search).stdout == b"./folder/granted\n"


def test_nor_does_it_reach_those_of_a_sandbox_that_opens_during_the_call(attempt, top):
    names = f"{top}/plain/.cavetrio-0123abcd", f"{top}/plain/.cavetrio-settings"
    try:
        outcomes = attempt(*(f"os.mkdir({name!r}); os.chmod({name!r}, 0o700)" for name in names))
    finally:
        os.rmdir(names[0])
    assert outcomes == ["EACCES", "done"]


def test_removing_scratch_space_follows_no_symlink_that_appears_meanwhile(tmp_path, monkeypatch):
    write_files(tmp_path, {"outside/file": "canary", "scratch/folder/file": ""})
    (tmp_path / "outside").chmod(0o750)
    rename = os.rename

    def swap_and_rename(old, new):
        rename(old, tmp_path / "aside")
        os.symlink(tmp_path / "outside", old)
        rename(old, new)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", swap_and_rename)
        with pytest.raises(NotADirectoryError):
            scratch.remove_tree(str(tmp_path / "scratch"))
    scratch.remove_tree(str(tmp_path / "scratch"))
    assert sorted(os.listdir(tmp_path)) == ["aside", "outside"]
    assert (tmp_path / "outside/file").read_text() == "canary"
    assert stat.S_IMODE((tmp_path / "outside").stat().st_mode) == 0o750


def test_measuring_scratch_space_leaves_its_times_alone(tmp_path):
    write_files(tmp_path, {"folder/file": "x" * 100_000})
    os.utime(tmp_path / "folder", (1, 2))
    assert scratch.size_of(str(tmp_path)) > 100_000
    assert (tmp_path / "folder").stat().st_atime == 1


def test_a_long_temporary_folder_leaves_name_look_ups_working(tmp_path, monkeypatch):
    (folder := tmp_path / ("long" * 40)).mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    policy = {"isolation": "landlock", "network": {"allow": ["example.invalid"]}}
    with cavetrio.open_sandbox_sync(policy=policy) as box:
        done = box.run(["getent", "ahostsv4", "example.invalid"])
    assert done.exit_code == 0 and b"example.invalid" in done.stdout
