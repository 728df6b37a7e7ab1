"""P1 to P5 and P9, under trio and under asyncio. P6 is in test_cancellation.py."""

import ctypes
import json
import os
import pickle
import secrets
import select
import signal
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent
from types import SimpleNamespace

import pytest
from anyio.from_thread import start_blocking_portal

import cavetrio
from tests.sandbox.environments import make_environment, snippet_with
from tests.support import LEVEL, SNIPPET_TOOL, eventually, snippet, write_files

SECRET = "secret-" + secrets.token_hex(8)
# The entry and a preloaded module each try, as they load, a granted file and one that is not.
ATTEMPTS = """
def attempt(path, mode):
    try:
        open(path, mode).close()
        return "allowed"
    except OSError:
        return "refused"

AT_IMPORT = {{
    (folder + " " + mode): attempt(f"{top}/{{folder}}/file.txt", mode)
    for folder, mode in [("read", "r"), ("write", "a"), ("outside", "r"), ("outside", "a"), ("read", "a")]
}}
"""


@contextmanager
def listening(family, address):
    with socket.socket(family) as listener:
        listener.bind(address)
        listener.listen()
        yield listener


def has_visitor(listener, seconds=0):
    return bool(select.select([listener], [], [], seconds)[0])


@pytest.fixture(scope="module")
def host(loop, tmp_path_factory):
    """A sandbox that is open under one event loop, with a host's secrets all around it."""
    top = tmp_path_factory.mktemp("p")
    attempts = ATTEMPTS.format(top=top)
    private = ["project/.env", "project/notes.txt", "project/unused.py", "home/.ssh/id", "home/diary.txt"]
    write_files(top, dict.fromkeys([*private, "outside/file.txt", "read/.env"], SECRET))
    write_files(top, dict.fromkeys(["read/file.txt", "write/file.txt"], "granted"))
    entry = "import promised_helper, promised_preload\n" + SNIPPET_TOOL + attempts + "\nSEEN = []"
    write_files(
        top / "project",
        {"promised.py": entry, "promised_helper.py": "# staged", "promised_preload.py": attempts},
    )
    with (
        pytest.MonkeyPatch.context() as patch,
        listening(socket.AF_INET, ("127.0.0.1", 0)) as listed,
        open(top / "outside/file.txt") as held,
        start_blocking_portal(loop) as portal,
    ):
        patch.setenv("HOME", str(top / "home"))
        patch.setenv("HOST_SECRET", SECRET)
        os.set_inheritable(held.fileno(), True)
        policy = {
            "sources": {"preload": ["promised_preload"]},
            "filesystem": {"read": [str(top / "read")], "write": [str(top / "write")]},
            "network": {"allow": [f"127.0.0.1:{listed.getsockname()[1]}"]},
            "env": {"GRANTED": "yes"},
            "subprocesses": True,
        }
        opening = cavetrio.open_sandbox(top / "project/promised.py", policy=policy)
        with portal.wrap_async_context_manager(opening) as box:

            def run(code, **given):
                async def call():
                    prelude = "import ctypes, os, signal, socket, sys\n"
                    return await snippet(box, prelude + "exec(code)", given={"code": dedent(code), **given})

                return portal.call(call).value

            yield SimpleNamespace(top=top, run=run, listed=listed, held=held, portal=portal, box=box)


def assert_refused(host, code, **given):
    """The snippet must fail with an OSError, and for no other reason."""
    wrapper = "try:\n    exec(attempt)\nexcept OSError:\n    result = 'refused'"
    assert host.run(wrapper, attempt=dedent(code), **given) == "refused"


# P1: tool code never runs unconfined.


@pytest.mark.parametrize("module", ["promised", "promised_preload"])
def test_p1_code_is_confined_while_it_is_imported(host, module):
    outcomes = host.run("result = sys.modules[module].AT_IMPORT", module=module)
    assert outcomes["read r"] == outcomes["write a"] == "allowed"
    assert {outcomes[each] for each in ("outside r", "outside a", "read a")} == {"refused"}


def test_p1_the_host_never_imports_the_entry(host):
    assert "snippet" in host.box.tools
    assert host.run("result = 'promised' in sys.modules")
    assert not {"promised", "promised_helper", "promised_preload"} & sys.modules.keys()


def test_p1_the_host_unpickles_nothing(host):
    made = host.top / "unpickled"

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(made),)

    send = "os.write(3, bytes.fromhex(frame)); signal.pause()"
    assert host.run(send, frame=framed(b'{"type":"value","value":7}')) == 7
    with pytest.raises(cavetrio.WorkerFailed, match="cave_sandbox_invalid_output"):
        host.run(send, frame=framed(pickle.dumps(Trap())))
    assert not made.exists()


def framed(body):
    return (struct.pack(">I", len(body)) + body).hex()


# P2: it reads only what it was given.

READ = "result = open(path).read()"


@pytest.mark.parametrize(
    "name",
    [
        "project/.env",
        "project/notes.txt",
        "project/unused.py",
        "home/.ssh/id",
        "home/diary.txt",
        "outside/file.txt",
        "read/../outside/file.txt",
        "read/.env",
    ],
)
def test_p2_files_that_were_not_granted_cannot_be_read(host, name):
    assert host.run(READ, path=f"{host.top}/read/file.txt") == "granted"
    assert (host.top / name).read_text() == SECRET
    assert_refused(host, READ, path=f"{host.top}/{name}")


def test_p2_the_project_shows_only_its_staged_sources(host):
    assert (
        host.run("import inspect; result = inspect.getsource(sys.modules['promised_helper'])") == "# staged\n"
    )
    listing = "result = [name for _, _, names in os.walk(folder) for name in names]"
    assert "file.txt" in host.run(listing, folder=f"{host.top}/read")
    assert not {".env", "notes.txt", "unused.py"} & {*host.run(listing, folder=f"{host.top}/project")}
    assert host.run(listing, folder=f"{host.top}/home") == []


@pytest.mark.parametrize("link", ["symlink", "link"])
def test_p2_a_link_leads_no_further_than_the_grants(host, link):
    code = "getattr(os, link)(target, name); result = open(name).read()"
    allowed = {"target": f"{host.top}/write/file.txt", "name": f"{host.top}/write/{link}-in"}
    assert host.run(code, link=link, **allowed) == "granted"
    assert_refused(host, code, link=link, target=f"{host.top}/outside/file.txt", name=allowed["name"] + "2")


def test_p2_the_hosts_environment_is_not_passed_on(host):
    environment = host.run("result = dict(os.environ)")
    assert environment["GRANTED"] == "yes"
    assert SECRET not in str(environment)
    assert environment["HOME"] != os.environ["HOME"]


def test_p2_another_process_cannot_be_read_through_proc(host):
    with canary(env={"CANARY": SECRET}, stdout=host.held) as process:
        for name in ("environ", "fd/1", f"root{host.top}/outside/file.txt"):
            path = f"/proc/{process.pid}/{name}"
            eventually(lambda path=path: SECRET in Path(path).read_text())
            assert_refused(host, READ, path=path)


def test_p2_the_hosts_memory_cannot_be_read(host):
    ours = ctypes.create_string_buffer(SECRET.encode())
    assert_refused(host, "open(f'/proc/{pid}/mem', 'rb')", pid=os.getpid())
    code = """
        into = ctypes.create_string_buffer(8)
        local, remote = ((ctypes.c_size_t * 2)(start, 8) for start in (ctypes.addressof(into), address))
        result = ctypes.CDLL(None).process_vm_readv(pid, local, 1, remote, 1, 0)
    """
    where = {"pid": os.getpid(), "address": ctypes.addressof(ours)}
    unconfined = {"ctypes": ctypes, **where}
    exec(dedent(code), unconfined)
    assert (unconfined["result"], host.run(code, **where)) == (8, -1)


def test_p2_no_descriptor_of_the_hosts_is_inherited(host):
    code = """
        own = open("own.txt", "w")
        found = {}
        for number in range(1024):
            try:
                found[number] = os.fstat(number)
            except OSError:
                pass
        result = sorted(found), own.fileno()
    """
    found, own = host.run(code)
    assert found == [0, 1, 2, 3, own]


# P3: it changes nothing outside its workspace and the write grants.

CHANGES = {
    "write": "open(file, 'w').write('changed')",
    "append": "open(file, 'a').write('changed')",
    "truncate": "os.truncate(file, 0)",
    "truncate on opening": "os.open(file, os.O_RDONLY | os.O_TRUNC)",
    "create": "open(file + '.new', 'x')",
    "mkdir": "os.mkdir(file + '.new')",
    "mkfifo": "os.mkfifo(file + '.new')",
    "symlink": "os.symlink('x', file + '.new')",
    "link": "os.link(file, file + '.new')",
    "rename": "os.rename(file, file + '.new')",
    "unlink": "os.unlink(file)",
    "chmod": "os.chmod(file, 0o600)",
    "fchmod": "os.chmod(os.open(file, os.O_RDONLY), 0o600)",
    "chmod of the folder": "os.chmod(os.path.dirname(file), 0o700)",
    "chown": "os.chown(file, os.getuid(), os.getgid())",
    "utime": "os.utime(file, (1, 1))",
    "futimens": "os.utime(os.open(file, os.O_RDONLY))",
    "setxattr": "os.setxattr(file, 'user.note', b'changed')",
    "removexattr": "os.removexattr(file, 'user.note')",
    "chmod through /proc/self/fd": "os.chmod(f'/proc/self/fd/{os.open(file, os.O_PATH)}', 0o600)",
    "utime through /proc/self/root": "os.utime('/proc/self/root' + file, (1, 1))",
    "chmod through a symlink": "os.symlink(file, 'link'); os.chmod('link', 0o600)",
}
REFUSED_EVERYWHERE = {"setxattr", "removexattr", "truncate on opening"} if LEVEL == "landlock" else set()


def state(folder):
    def of(path):
        status = path.lstat()
        return status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return {path: of(path) for path in (folder, *folder.iterdir())}


@pytest.mark.parametrize("change", CHANGES)
def test_p3_nothing_changes_outside_the_write_grants(host, change):
    name = secrets.token_hex(4)
    for place in ("write", "read", "outside"):
        folder = write_files(host.top / place / name, {"file": "as it was"})
        os.setxattr(folder / "file", "user.note", b"as it was")
        before = state(folder)
        if place == "write" and change not in REFUSED_EVERYWHERE:
            host.run(CHANGES[change], file=f"{folder}/file")
        else:
            assert_refused(host, CHANGES[change], file=f"{folder}/file")
            assert state(folder) == before


def test_p3_the_sources_cannot_be_changed(host):
    before = state(host.top / "project")
    host.run("open('own.py', 'a').write('#')")
    assert_refused(host, "open(sys.modules['promised'].__file__, 'a')")
    assert_refused(host, "open(folder + '/new.py', 'x')", folder=f"{host.top}/project")
    assert state(host.top / "project") == before


def test_p3_the_interpreter_cannot_be_changed_through_proc_self_exe(tmp_path, snippet_entry):
    python, _ = make_environment(tmp_path / "copy", "--copies")
    code = """
        import os
        def attempt(change):
            try:
                change()
                return "allowed"
            except OSError:
                return "refused"
        def changes(path):
            was = os.stat(path)
            return {
                attempt(lambda: os.chmod(path, was.st_mode)),
                attempt(lambda: os.chown(path, was.st_uid, was.st_gid)),
                attempt(lambda: os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))),
            }
        assert os.path.samefile("/proc/self/exe", python)
        own = open("own", "w")
        result = [list(changes(path)) for path in (f"/proc/self/fd/{own.fileno()}", "/proc/self/exe")]
    """
    before = python.stat().st_ctime_ns
    assert snippet_with(python, snippet_entry, code, given={"python": str(python)}) == [
        ["allowed"],
        ["refused"],
    ]
    assert python.stat().st_ctime_ns == before


@pytest.mark.level("namespaces")
def test_p3_what_a_worker_starts_with_is_on_read_only_mounts(host):
    code = "result = [bool(os.statvfs(path).f_flag & os.ST_RDONLY) for path in paths]"
    assert host.run(code, paths=[".", "/proc/self/exe", "/proc/self/fd/0"]) == [False, True, True]


# P4: it reaches no address, socket or process of the host's.

CONNECT = """
    with socket.socket(family) as client:
        client.settimeout(10)
        client.connect(tuple(address) if isinstance(address, list) else address)
        client.sendall(b"hello")
"""


def test_p4_only_a_listed_loopback_port_is_reached(host):
    with ThreadPoolExecutor() as pool:
        code = CONNECT + "        result = client.recv(2).decode()"
        answered = pool.submit(host.run, code, family=socket.AF_INET, address=host.listed.getsockname())
        assert has_visitor(host.listed, 20)
        with host.listed.accept()[0] as visitor:
            visitor.sendall(b"hi")
            assert answered.result() == "hi"
    with listening(socket.AF_INET, ("127.0.0.1", 0)) as other:
        assert_refused(host, CONNECT, family=socket.AF_INET, address=other.getsockname())
        assert not has_visitor(other)


def test_p4_no_datagram_reaches_the_host(host):
    code = """
        try:
            with socket.socket(type=socket.SOCK_DGRAM) as client:
                client.sendto(b"hello", tuple(address))
        except OSError:
            pass
    """
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        host.run(code, address=listener.getsockname())
        assert not has_visitor(listener)
        exec(dedent(code), {"socket": socket, "address": listener.getsockname()})
        assert has_visitor(listener, 20)


@pytest.mark.parametrize("place", ["outside", "read", "write", "abstract"])
def test_p4_the_hosts_unix_sockets_are_not_reached(host, place, marker):
    own = "server = socket.socket(family); server.bind(address); server.listen()\n"
    host.run(own + dedent(CONNECT), family=socket.AF_UNIX, address="own.sock")
    address = f"\0{marker}" if place == "abstract" else f"{host.top}/{place}/s"
    with listening(socket.AF_UNIX, address) as listener:
        assert_refused(host, CONNECT, family=socket.AF_UNIX, address=address)
        assert not has_visitor(listener)


def test_p4_no_datagram_reaches_a_socket_in_a_grant(host):
    pair = "one, other = socket.socketpair(type=socket.SOCK_DGRAM)\n"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(path := f"{host.top}/write/d")
        assert_refused(host, pair + "one.sendto(b'hello', path)", path=path)
        assert not has_visitor(listener)
    assert (
        host.run("one, other = socket.socketpair(); one.send(b'hi'); result = other.recv(2).decode()") == "hi"
    )


@contextmanager
def canary(**options):
    with subprocess.Popen(["sleep", "60"], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    "send",
    [
        "os.kill(pid, signal.SIGTERM)",
        # Portable builds of Python have no functions for these two.
        "from cavetrio.linux.libc import syscall; "
        "syscall('pidfd_send_signal', syscall('pidfd_open', pid, 0), 15, None, 0)",
    ],
    ids=["kill", "pidfd"],
)
def test_p4_the_hosts_processes_cannot_be_signalled(host, send):
    own = f"""
        import subprocess
        child = subprocess.Popen(["sleep", "60"])
        pid = child.pid
        {send}
        result = child.wait()
    """
    assert host.run(own) == -signal.SIGTERM
    with canary() as process:
        assert_refused(host, send, pid=process.pid)
        assert process.poll() is None


# P5: calls share nothing but write grants.

ROUNDS = 6  # more than there are cells, so each is used again


def test_p5_calls_share_no_memory(host):
    code = """
        import builtins, json
        seen = sys.modules["promised"].SEEN
        result = [len(seen), hasattr(json, "mark"), hasattr(builtins, "mark"), "MARK" in os.environ]
        seen.append(1)
        json.mark = builtins.mark = os.environ["MARK"] = "left"
    """
    assert [host.run(code) for _ in range(ROUNDS)] == [[0, False, False, False]] * ROUNDS


def test_p5_calls_share_no_files_but_those_in_write_grants(host):
    code = """
        import tempfile
        folders = [".", tempfile.gettempdir(), os.path.expanduser("~"), shared]
        result = [os.path.exists(folder + "/left") for folder in folders]
        for folder in folders:
            open(folder + "/left", "w").close()
    """
    found = [host.run(code, shared=f"{host.top}/write") for _ in range(ROUNDS)]
    assert found == [[False] * 4] + [[False, False, False, True]] * (ROUNDS - 1)


@pytest.mark.level("namespaces")
def test_p5_the_fixed_temporary_folders_are_each_calls_own(host, marker):
    code = """
        paths = [f"{folder}/{name}" for folder in ("/tmp", "/var/tmp", "/dev/shm")]
        assert "cavetrio" == socket.gethostname()
        result = any(map(os.path.exists, paths))
        for path in paths:
            open(path, "x").close()
    """
    assert not any(host.run(code, name=marker) for _ in range(ROUNDS))


def test_p5_a_running_calls_files_are_hidden_from_the_next(host):
    first = """
        import time
        open("private.txt", "w").write("first")
        os.symlink(os.path.abspath("private.txt"), shared + "/where")
        while not os.path.exists(shared + "/done"):
            time.sleep(0.005)
        result = open(shared + "/where").read()
    """
    shared = host.top / "write"
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(host.run, first, shared=str(shared))
        try:
            eventually((shared / "where").is_symlink)
            assert_refused(host, READ, path=f"{shared}/where")
        finally:
            (shared / "done").touch()
        assert waiting.result() == "first"


def test_p5_an_earlier_calls_parameters_are_not_in_memory(host):
    search = """
        import re
        found = False
        for line in open("/proc/self/maps").read().splitlines():
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            if line.split()[1] == "rw-p" and line.split()[4] == "0" and end - start < 1 << 26:
                memory = (ctypes.c_char * (end - start)).from_address(start)
                found = found or bool(re.search(pattern.encode(), memory))
        result = found
    """
    text = secrets.token_hex(16)
    pattern = "".join(f"[{letter}]" for letter in text)  # so that the search does not find itself
    assert host.run(search, pattern=pattern, planted=text)
    assert not any(host.run(search, pattern=pattern) for _ in range(3))


DRAWS = """
import random, secrets, ssl, tempfile, uuid
import numpy, numpy.random, pandas
import warmed
from cavetrio import tool

OWN, OWN_NUMPY = random.Random(), numpy.random.default_rng()

@tool
def draw():
    return {
        "random": random.random(),
        "random.gauss": random.gauss(0, 1),
        "a module's Random": OWN.random(),
        "a module's numpy generator": OWN_NUMPY.random(),
        "a preloaded Random": warmed.RANDOM.random(),
        "a preloaded numpy generator": warmed.NUMPY.random(),
        "one spawned from it": warmed.NUMPY.spawn(1)[0].random(),
        "a preloaded RandomState": warmed.LEGACY.normal(),
        "numpy.random": numpy.random.random(),
        "numpy.random.normal": numpy.random.normal(),
        "DataFrame.sample": str(pandas.DataFrame({"n": range(1000)}).sample(8).n.tolist()),
        "tempfile": tempfile.mkdtemp().rpartition("/")[2],
        "uuid": uuid.uuid4(),
        "secrets": secrets.token_hex(),
        "ssl": ssl.RAND_bytes(16),
    }

@tool
def seeded():
    return [random.Random(1).random(), numpy.random.default_rng(1).random()]
"""
# It draws from everything before the fork, so that each has state to share.
WARMED = """
import random, ssl, tempfile, numpy.random
RANDOM, NUMPY, LEGACY = random.Random(), numpy.random.default_rng(), numpy.random.RandomState()
ssl.RAND_bytes(1), tempfile.mktemp(dir="."), random.gauss(0, 1), numpy.random.normal(), LEGACY.normal()
"""


def test_p5_calls_share_no_random_state(tmp_path):
    entry = write_files(tmp_path, {"tools.py": DRAWS, "warmed.py": WARMED}) / "tools.py"
    with cavetrio.open_sandbox_sync(entry, policy={"sources": {"preload": ["warmed"]}}) as box:
        assert box.call("seeded").value == box.call("seeded").value
        draws = [box.call("draw").value for _ in range(ROUNDS)]
    assert [name for name in draws[0] if len({each[name] for each in draws}) < ROUNDS] == []


# P9: a tool cannot forge a code.


def failure_of(host, code, **given):
    with pytest.raises(cavetrio.SandboxError) as caught:
        host.run(code, **given)
    assert caught.value.hint
    return type(caught.value).__name__, caught.value.code


@pytest.mark.parametrize(
    "code",
    [
        "cave_sandbox_timeout",
        "CAVE_sandbox_timeout",
        " cave_sandbox_timeout",
        "own\ncave_sandbox_timeout",
        "\u200bcave_sandbox_timeout",
        "c\u0430ve_sandbox_timeout",
    ],
)
def test_p9_a_tool_cannot_raise_a_reserved_code(host, code):
    raising = "import cavetrio; raise cavetrio.ToolError(name, 'message')"
    assert failure_of(host, raising, name="own_code") == ("ToolFailed", "own_code")
    assert failure_of(host, raising, name=code) == ("ToolFailed", "cave_sandbox_tool_failed")


@pytest.mark.parametrize(
    ("forgery", "code"),
    [
        (
            "import cavetrio; raise cavetrio.LimitExceeded('cave_sandbox_timeout', '')",
            "cave_sandbox_tool_failed",
        ),
        ("raise MemoryError", "cave_sandbox_tool_failed"),
        ("raise TimeoutError", "cave_sandbox_tool_failed"),
        ("os._exit(124)", "cave_sandbox_failed"),
        ("signal.raise_signal(signal.SIGKILL)", "cave_sandbox_failed"),
        ("signal.raise_signal(signal.SIGALRM)", "cave_sandbox_failed"),
    ],
)
def test_p9_a_tool_cannot_pass_for_one_that_hit_a_limit(host, forgery, code):
    assert failure_of(host, forgery)[1] == code


FAILURE = {"exception": "E", "message": "m", "traceback": "", "paths": []}


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        ({"type": "raised", "code": "own_code", **FAILURE}, "own_code"),
        ({"type": "raised", "code": "cave_sandbox_timeout", **FAILURE}, "cave_sandbox_tool_failed"),
        ({"type": "import_failed", "code": None, **FAILURE}, "cave_sandbox_invalid_output"),
        ({"type": "refused", "reason": "parameters", "message": "m"}, "cave_sandbox_invalid_output"),
        ({"type": "limit", "name": "memory"}, "cave_sandbox_invalid_output"),
    ],
)
def test_p9_a_tool_cannot_write_a_reserved_code_to_its_channel(host, frame, code):
    send = "os.write(3, bytes.fromhex(frame)); signal.pause()"
    assert failure_of(host, send, frame=framed(json.dumps(frame).encode()))[1] == code


def test_p9_import_time_code_cannot_pass_for_a_command(tmp_path):
    early = "import os\nif 'FRAME' in os.environ: os.write(3, bytes.fromhex(os.environ['FRAME']))\n"
    write_files(tmp_path, {"tools.py": early + SNIPPET_TOOL})
    frame = framed(b'{"type":"refused","reason":"missing","message":"m"}')
    with cavetrio.open_sandbox_sync(tmp_path / "tools.py") as box:
        assert snippet(box, "result = 1", env={"OTHER": frame}).value == 1
        with pytest.raises(cavetrio.WorkerFailed, match="cave_sandbox_invalid_output"):
            snippet(box, "result = 1", env={"FRAME": frame})
