"""What programs take for granted of a Linux machine, at both levels and with a preset alone."""

import json
import os
import subprocess
import tempfile
import textwrap
import urllib.request

import pytest

import cavetrio
from tests.support import write_files


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("project"), {".env": "KEY=1"})


@pytest.fixture(scope="module")
def box(project):
    policy = {
        "extends": "coding",
        "filesystem": {"workspaces": [str(project)]},
        "network": {"allow": ["listed.test"]},
        "limits": {"timeout": "2m", "memory": "1GiB"},
    }
    with cavetrio.open_sandbox_sync(policy=policy) as box:
        yield box


@pytest.fixture(params=["temporary", "beside a hidden file"])
def run(request, box, project):
    """Runs a program, which must succeed, and gives its output."""

    def run(*argv):
        *start, last = argv
        workspace = None if request.param == "temporary" else project
        done = box.run([*start, textwrap.dedent(last)], workspace=workspace)
        assert done.exit_code == 0, done.stderr.decode()
        return done.stdout.decode().strip()

    return run


LINES = {
    "echo a >/tmp/NAME; test -f /tmp/NAME; cat /tmp/NAME; rm /tmp/NAME; test ! -e /tmp/NAME": "a",
    "mkdir -p /var/tmp/NAME/b; cd /var/tmp/NAME/b; /bin/pwd; cd ../..; ls -d NAME": "/var/tmp/NAME/b NAME",
    "mkdir /tmp/NAME; >/tmp/a; cp /tmp/a /tmp/NAME; mv /tmp/NAME /tmp/b; find /tmp/b": "/tmp/b /tmp/b/a",
    "echo a >/tmp/a; ln -s /tmp/a /tmp/NAME; cd /tmp; cat NAME; readlink /tmp/NAME": "a /tmp/a",
    "cd /tmp; ln -s /tmp/a NAME; readlink NAME; find . -type l -printf %l": "/tmp/a /tmp/a",
    "echo a >/tmp/a; ln -sr /tmp/a NAME; cat NAME; rm NAME; cd /tmp; ln -sr /bin/echo e; ./e b": "a b",
    "echo a >NAME; W=$PWD; cd /tmp; cat $(realpath --relative-to=. $W/NAME); rm $W/NAME": "a",
    "ls /proc | grep -x '[0-9]*' | while read n; do ! test -e /proc/$n || : </proc/$n/stat; done": "",
    "cp /bin/readlink /tmp/NAME; /tmp/NAME /proc/self/exe; PATH=/tmp:$PATH; NAME -f /tmp/.": "/tmp/NAME /tmp",
    "cp /bin/sh /tmp/sh; printf '#!/tmp/sh -e\\necho $0 $- $1' >/tmp/NAME; chmod +x /tmp/NAME; /tmp/NAME x": (
        "/tmp/NAME e x"
    ),
    "git init -q /tmp/NAME; cd /tmp/NAME; touch a; git add /tmp/NAME/a; git status -s": "A a",
    "python -m venv --without-pip /tmp/NAME; /tmp/NAME/bin/python -c 'import sys; print(sys.prefix)'": (
        "/tmp/NAME"
    ),
    'test "$(stat -c %s /etc/gitconfig)" = "$(wc -c </etc/gitconfig)"; echo same': "same",
    'test "$(getent passwd sandbox | cut -d: -f6)" = "$HOME"; test -d "$HOME"; echo same': "same",
    "test ! -e /etc/shadow; test -e /etc/passwd; ls / | grep -x usr": "usr",
    "sleep 60 & until pkill -x sleep; do :; done; wait; ps -o comm= $$; true": "bash",
    "cat /sys/fs/cgroup/memory.max": str(1 << 30),
    "getent ahostsv4 listed.test | grep -c STREAM": "1",
}


@pytest.mark.parametrize("line", LINES)
def test_a_shell_line(run, marker, line):
    output = run("bash", "-ec", line.replace("NAME", marker))
    assert output.split() == LINES[line].replace("NAME", marker).split()
    assert not any(os.path.lexists(f"{folder}/{marker}") for folder in ("/tmp", "/var/tmp"))


def test_calls_that_pick_one_name_in_tmp_do_not_meet(box, marker):
    with box.session() as first, box.session() as second:
        for session, text in ((first, "first"), (second, "second")):
            assert session.shell(f"mkdir /tmp/{marker} && echo {text} >/tmp/{marker}/file").exit_code == 0
        assert first.exec(f"open('/tmp/{marker}/file').read()").value == "first\n"
        assert second.files.read(f"/tmp/{marker}/file") == b"second\n"
    assert [box.run(["test", "-e", f"/tmp/{marker}"]).exit_code for _ in range(4)] == [1] * 4


def test_a_grant_beneath_tmp_is_the_hosts_by_a_relative_path_too():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        name = os.path.basename(folder)
        line = f"mkdir -p {folder} {folder}/a/b; cd /tmp; test -d {name}/a; touch ./{name}/c; cd {name}; >d"
        with cavetrio.open_sandbox_sync(policy={"filesystem": {"write": [folder]}}) as box:
            assert box.run(["bash", "-ec", line]).exit_code == 0
        assert sorted(os.listdir(folder)) == ["a", "c", "d"]


def test_a_command_can_start_in_tmp(box):
    assert box.run(["pwd"], cwd="/tmp").stdout == b"/tmp\n"
    with box.session() as session:
        session.shell("mkdir /tmp/app; cp /bin/pwd /tmp/pwd")
        assert {session.run(["/tmp/pwd"], cwd="/tmp/app").stdout for _ in range(20)} == {b"/tmp/app\n"}


def test_a_program_in_tmp_starts_under_signals_and_leaves_its_parents_memory_alone(run):
    code = """
        import os, shutil, signal, subprocess
        shutil.copy("/bin/echo", "/tmp/echo")
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.siginterrupt(signal.SIGALRM, False)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        for number in map(str, range(100)):
            os.chdir("/tmp")
            assert subprocess.check_output(["/tmp/echo", number], text=True) == number + "\\n"
            assert os.getcwd() == "/tmp"
            os.chdir("/")
        signal.setitimer(signal.ITIMER_REAL, 0)
        for _ in range(100):  # unlike `subprocess`, this frees the child's stack as soon as it has started
            assert os.waitpid(os.posix_spawn("/tmp/echo", ["echo", "-n"], {}), 0)[1] == 0
        print("done")
    """
    assert run("python", "-c", code) == "done"


def test_a_job_that_ends_does_not_fail_a_shells_test_of_a_file(run):
    line = """
        for job in $(seq 150); do
            /bin/true &
            for test in 1 2 3 4 5 6 7 8 9; do for again in 1 2 3 4 5 6 7 8 9; do
                [ -e /usr/bin/env ] || echo missing
            done; done
        done
        wait; echo done
    """
    assert run("sh", "-c", line) == "done"


def test_proc_can_be_entered_by_descriptor(run):
    code = """
        import os
        proc = os.open("/proc", os.O_RDONLY)
        os.stat("self/task", dir_fd=proc)
        print(open(os.open("self/comm", os.O_RDONLY, dir_fd=proc)).read())
    """
    assert run("python", "-c", code) == "python"


def test_a_granted_file_can_be_reached_from_the_roots_descriptor(run):
    code = """
        import os
        for path in ("usr/bin/env", "etc/passwd", "proc/thread-self/exe"):
            os.open(path, os.O_RDONLY, dir_fd=os.open("/", os.O_RDONLY))
        print("done")
    """
    assert run("python", "-c", code) == "done"


def test_many_threads_look_names_up_at_once(run):
    code = """
        import socket
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(40) as pool:
            print(len(set(pool.map(socket.gethostbyname, ["listed.test"] * 400))))
    """
    assert run("python", "-c", code) == "1"


def test_datagrams_pass_among_a_calls_own_sockets(run):
    code = """
        import socket
        server, first, second = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(3))
        server.bind(("127.0.0.1", 8125))
        first.sendto(b"first", ("127.0.0.1", 8125))
        second.connect(("127.0.0.1", 8125))
        second.send(b"second")
        for _ in range(2):
            data, _, _, sender = server.recvmsg(100)
            server.sendmsg([data.upper(), b"!"], [], 0, sender)
        assert first.recvfrom(100) == (b"FIRST!", ("127.0.0.1", 8125))
        print(second.recv(100).decode())
    """
    assert run("python", "-c", code) == "SECOND!"


def test_a_server_can_have_a_socket_for_each_family(run):
    code = """
        import socket
        first = socket.create_server(("::", 0), family=socket.AF_INET6)
        port = first.getsockname()[1]
        second = socket.create_server(("0.0.0.0", port))
        for host in ("127.0.0.1", "::1"):
            socket.create_connection((host, port))
        try:
            socket.create_server(("::", port), family=socket.AF_INET6)
        except OSError as error:
            print(error.errno)
    """
    assert run("python", "-c", code) == "98"


def test_pythons_own_server_can_be_exposed(box):
    with box.session() as session:
        session.files.write("page.txt", b"text")
        server = session.spawn(["python", "-u", "-m", "http.server", "0"])
        banner = b""
        while b"..." not in banner:
            more = server.read(timeout=30)
            assert more
            banner += more
        port = session.expose(int(banner.partition(b" port ")[2].split()[0]))
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{port}/page.txt") as page:
            assert page.read() == b"text"


def test_node_watches_files_lists_interfaces_and_looks_names_up(run):
    code = """
        const folder = fs.mkdtempSync("/tmp/watched");
        const watcher = fs.watch(folder, async (_, name) => {
            watcher.close();
            const found = await dns.promises.resolve4("listed.test");
            console.log(JSON.stringify([name, Object.keys(os.networkInterfaces()).sort()[0], found.length]));
        });
        fs.mkdirSync(folder + "/new");
    """
    assert json.loads(run("node", "-e", code)) == ["new", "lo", 1]


def test_a_static_musl_program_looks_names_up(run, project):
    source = """
        #include <netdb.h>
        #include <stdio.h>
        int main(int count, char **names) {
            struct addrinfo *found;
            printf("%d", !getaddrinfo(names[1], 0, 0, &found));
        }
    """
    line = f"musl-gcc -static -x c - -o /tmp/a <<'END'\n{source}\nEND\n/tmp/a listed.test; /tmp/a other.test"
    assert run("sh", "-ec", line) == "10"


def test_java_makes_a_temporary_file_and_knows_its_home_and_its_loopback(run):
    source = """
        class Main {
            public static void main(String[] arguments) throws Exception {
                System.out.println(java.io.File.createTempFile("abc", "").exists());
                System.out.println(System.getProperty("user.home").equals(System.getenv("HOME")));
                System.out.println(java.net.NetworkInterface.getByName("lo").isLoopback());
                new java.net.DatagramSocket().close();
            }
        }
    """
    line = f"cat >/tmp/Main.java <<'END'\n{source}\nEND\njava /tmp/Main.java"
    assert run("sh", "-ec", line).split() == ["true"] * 3


def test_duckdb_plans_for_each_tools_own_memory(tmp_path):
    tools = """
        import duckdb
        from cavetrio import tool

        @tool
        def small():
            return duckdb.sql("select current_setting('memory_limit')").fetchall()[0][0]

        @tool
        def large():
            return duckdb.sql("select current_setting('memory_limit')").fetchall()[0][0]
    """
    policy = {"extends": "data", "tools": {"small": {"limits": {"memory": "640MiB"}}}}
    policy["tools"]["large"] = {"limits": {"memory": "1280MiB"}}
    with cavetrio.open_sandbox_sync(
        write_files(tmp_path, {"tools.py": tools}) / "tools.py", policy=policy
    ) as box:
        assert [box.call(name, {}).value for name in ("small", "large")] == ["512.0 MiB", "1.0 GiB"]


def test_a_read_grant_that_is_removed_later_stops_no_call(tmp_path):
    write_files(tmp_path, {"gone/file": "", "kept/file": "text"})
    policy = {"filesystem": {"read": [f"{tmp_path}/gone", f"{tmp_path}/kept"]}}
    with cavetrio.open_sandbox_sync(policy=policy) as box:
        subprocess.run(["rm", "-r", tmp_path / "gone"], check=True)
        with box.session() as session:
            assert session.run(["cat", f"{tmp_path}/kept/file"]).stdout == b"text"
