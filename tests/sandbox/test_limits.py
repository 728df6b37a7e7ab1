"""Every limit, for the whole tree. Each load stops by itself, in case the limit under test does not."""

import sys
from pathlib import Path
from tempfile import mkdtemp

import pytest
import trio

import cavetrio
from tests.support import running, snippet

MIB = 1 << 20
LIMITS = {
    "timeout": "20s",
    "memory": "128MiB",
    "processes": 12,
    "threads": 40,
    "disk": "16MiB",
    "output": "1KiB",
    "message": "64KiB",
}
HELPERS = """
import mmap, os, subprocess, threading, time

def in_children(count, work, hold=True):
    for _ in range(count):
        if not os.fork():
            kept = work()
            time.sleep(linger * hold)
            os._exit(0)
    for _ in range(count):
        os.wait()

def touched(size, flags=mmap.MAP_PRIVATE):
    pages = mmap.mmap(-1, size, flags)
    for offset in range(0, size, 4096):
        pages[offset] = 1
    return pages

def spin(seconds):
    while time.process_time() < seconds:
        pass

def write(path, size):
    with open(path, "wb") as file:
        for _ in range(size >> 20):
            file.write(bytes(1 << 20))
MIB = 1 << 20
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return tmp_path_factory.mktemp("host")


@pytest.fixture(scope="module")
def box(snippet_entry, host):
    policy = {"subprocesses": True, "limits": LIMITS, "filesystem": {"workspaces": [str(host)]}}
    with cavetrio.open_sandbox_sync(snippet_entry, policy=policy) as box:
        yield box


@pytest.fixture(params=["tool", "command"])
def as_command(request):
    return request.param == "command"


def perform(box, code, *, as_command=False, linger=0.15, **arguments):
    code = f"linger = {linger}{HELPERS}{code}"
    if not as_command:
        return snippet(box, code, **arguments)
    result = box.run([sys.executable, "-S", "-c", code], **arguments)
    assert result.exit_code == 0, result
    return result


def exceeds(limit, box, code, **arguments):
    with pytest.raises(cavetrio.LimitExceeded) as caught:
        perform(box, code, linger=10, **arguments)
    assert caught.value.code == f"cave_sandbox_{limit}_limit"
    return caught.value


def test_p7_time(box):
    assert box.run(["sleep", "0.01"], timeout=10).exit_code == 0
    with pytest.raises(cavetrio.LimitExceeded) as caught:
        box.run(["sleep", "10"], timeout=0.1)
    assert caught.value.code == "cave_sandbox_timeout"
    assert caught.value.result.usage.wall_seconds >= 0.09


@pytest.fixture(scope="module")
def short_of_cpu(snippet_entry):
    policy = {"subprocesses": True, "limits": {"cpu": "300ms"}}
    with cavetrio.open_sandbox_sync(snippet_entry, policy=policy) as box:
        yield box


@pytest.mark.parametrize(
    "code",
    [
        "in_children(8, lambda: spin(0.2), hold=False)",
        "for _ in range(300): in_children(1, lambda: spin(0.004), hold=False)",
        # Nobody waits for these, so the kernel adds their time to no one's.
        "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
        "for _ in range(30): os.fork() or (spin(0.1), os._exit(0)); time.sleep(0.1)",
    ],
    ids=["at once", "brief", "unwaited"],
)
def test_p7_cpu_of_children_adds_up(short_of_cpu, code):
    assert exceeds("cpu", short_of_cpu, code).result.usage.cpu_seconds >= 0.3


def test_p7_cpu_is_not_spent_by_waiting_or_by_earlier_calls(short_of_cpu):
    for _ in range(4):
        perform(short_of_cpu, "in_children(1, lambda: spin(0.1), hold=False)")
    perform(short_of_cpu, "time.sleep(0.35)")


@pytest.mark.parametrize(
    "code",
    [
        "kept = touched({} * 4); time.sleep(linger)",
        "in_children(4, lambda: touched({}))",
        "in_children(4, lambda: touched({}, mmap.MAP_SHARED))",
    ],
    ids=["one process", "children", "shared mappings"],
)
def test_p7_memory(box, code, as_command):
    perform(box, code.format(12 * MIB), as_command=as_command)
    error = exceeds("memory", box, code.format(60 * MIB), as_command=as_command)
    assert error.result.usage.peak_memory_bytes > 128 * MIB


@pytest.mark.parametrize(
    "code",
    [
        "kept = [mmap.mmap(-1, {0}) for _ in range(30)]\n"
        "for each in kept: in_children(1, lambda: each.write(bytes({0})), hold=False)",
        "kept = [mmap.mmap(-1, {0}) for _ in range(30)]\n"
        "for each in kept: each.write(bytes({0})); each.madvise(mmap.MADV_DONTNEED)",
        "kept = []\nfor _ in range(30): kept.append(touched({0}, mmap.MAP_SHARED)); kept[-1].resize(4096)",
    ],
    ids=["filled by children that have gone", "dropped from the page table", "unmapped in part"],
)
def test_p7_memory_that_no_page_table_shows(box, code):
    perform(box, code.format(MIB) + "\ntime.sleep(linger)")
    exceeds("memory", box, code.format(10 * MIB) + "\ntime.sleep(2)")


@pytest.mark.parametrize(
    "code",
    [
        "kept = mmap.mmap(-1, 64 << 30, mmap.MAP_PRIVATE, prot=0), mmap.mmap(-1, 512 * MIB)\n"
        "time.sleep(linger)",
        "kept = touched(64 * MIB); in_children(6, int)",
        "kept = touched(64 * MIB, mmap.MAP_SHARED); in_children(4, lambda: kept[::4096])",
        "kept = touched(80 * MIB)\nfor _ in range(150): subprocess.run(['true'])",
    ],
    ids=["reservations", "copies on write", "one mapping in many", "vfork"],
)
def test_p7_memory_counts_real_use_once(box, code):
    assert perform(box, code).usage.peak_memory_bytes < 128 * MIB


BUFFERS = """
import socket
def fill(end):
    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 200_000)
    end.setblocking(False)
    return end.send(bytes(MIB))

def over_tcp():
    client = socket.create_connection(server.getsockname())
    return client, server.accept()[0]

def unaccepted():
    client = socket.socket(socket.AF_UNIX)
    client.connect("listening")
    return client, None

server, listener = socket.create_server(("127.0.0.1", 0)), socket.socket(socket.AF_UNIX)
listener.bind("listening")
listener.listen(1000)
kept, held = [], 0
while held < {size}:
    kept.append({ends})
    held += fill(kept[-1][0])
    {then}
time.sleep(linger)
"""


@pytest.mark.parametrize(
    ("ends", "then"),
    [
        ("socket.socketpair()", ""),
        ("socket.socketpair()", "kept[-1][0].close()"),
        ("over_tcp()", ""),
        ("unaccepted()", "kept[-1][0].close()"),
    ],
    ids=["local", "the sender has gone", "tcp", "not yet accepted"],
)
def test_p7_memory_in_sockets(box, ends, then):
    perform(box, BUFFERS.format(size=20 * MIB, ends=ends, then=then))
    exceeds("memory", box, BUFFERS.format(size=300 * MIB, ends=ends, then=then))


def test_p7_memory_in_pipes(snippet_entry):
    # Small ones, which leave this user's allowance for pipes to other processes.
    code = "from fcntl import *\n"
    code += "in_children({}, lambda: [fcntl(os.pipe()[0], F_SETPIPE_SZ, 4096) for _ in range(450)])"
    policy = {"subprocesses": True, "limits": {"memory": "32MiB"}}
    with cavetrio.open_sandbox_sync(snippet_entry, policy=policy) as box:
        perform(box, code.format(1))
        exceeds("memory", box, code.format(9))


def test_p7_memory_counts_page_tables(box):
    code = "kept = mmap.mmap(-1, {} << 30, mmap.MAP_PRIVATE, mmap.PROT_READ)\n"
    code += "kept.madvise(mmap.MADV_NOHUGEPAGE); kept[:: 2 * MIB]; time.sleep(linger / 5)"
    perform(box, code.format(8))
    exceeds("memory", box, code.format(100))


def test_p7_processes(box, as_command):
    perform(box, "in_children(11, int)", as_command=as_command)
    perform(box, "for _ in range(30): in_children(1, int, hold=False)", as_command=as_command)
    exceeds("process", box, "in_children(12, int)", as_command=as_command)


def test_p7_a_fork_storm_is_ended(box, marker):
    storm = (
        "grow() { if (($1)); then grow $(($1 - 1)) & grow $(($1 - 1)) & wait; else sleep 10; fi; }; grow 5"
    )
    with pytest.raises(cavetrio.LimitExceeded, match="processes"):
        box.run(["bash", "-c", storm, marker])
    assert running(marker) == []


def test_p7_threads(box):
    code = "all = [threading.Thread(target=time.sleep, args=[linger]) for _ in range({})]\n"
    code += "[each.start() for each in all]; [each.join() for each in all]"
    perform(box, code.format(39))
    assert "threads" in exceeds("process", box, code.format(60)).message


@pytest.mark.parametrize(
    "code",
    [
        "write('a', {} * 4)",
        "for name in 'abcd': write(name, {})",
        "for name in ('a', 'b', os.environ['HOME'] + '/c', os.environ['TMPDIR'] + '/d'): write(name, {})",
    ],
    ids=["one file", "several", "home and temporary folder"],
)
@pytest.mark.parametrize("in_host_folder", [False, True], ids=["temporary", "workspace="])
def test_p7_disk(box, host, code, in_host_folder, as_command):
    def arguments():
        return {"as_command": as_command, "workspace": mkdtemp(dir=host) if in_host_folder else None}

    perform(box, code.format(MIB), **arguments())
    exceeds("disk", box, code.format(10 * MIB), **arguments())


def test_p7_disk_ends_a_program_that_writes_one_large_file(box, host):
    folder = Path(mkdtemp(dir=host))
    for workspace in (None, folder):
        with pytest.raises(cavetrio.LimitExceeded) as caught:
            box.run(["dd", "if=/dev/zero", "of=large", "bs=1M", "count=1024"], workspace=workspace)
        assert caught.value.code == "cave_sandbox_disk_limit"
    assert (folder / "large").stat().st_size < 512 * MIB


def test_p7_disk_counts_space_that_is_allocated_and_not_written(box, host):
    code = "for name in range({}): os.posix_fallocate(os.open(str(name), os.O_CREAT | os.O_RDWR), 0, 4 * MIB)"
    perform(box, code.format(2), workspace=mkdtemp(dir=host))
    exceeds("disk", box, code.format(16), workspace=mkdtemp(dir=host))


def test_p7_disk_counts_empty_files(box):
    code = "for name in range({}): os.mknod(str(name))\ntime.sleep(linger / 5)"
    perform(box, code.format(500), collect=[])
    exceeds("disk", box, code.format(20_000), collect=[])


def test_p7_disk_in_a_write_grant(snippet_entry, tmp_path):
    policy = {"filesystem": {"write": [str(tmp_path)]}, "limits": LIMITS}
    code = f"for name in range({{}}): write(f'{mkdtemp(dir=tmp_path)}/{{{{name}}}}', 2 * MIB)"
    with cavetrio.open_sandbox_sync(snippet_entry, policy=policy) as box:
        perform(box, code.format(4))
        exceeds("disk", box, code.format(40))


def test_p7_output_is_cut_and_flagged(box):
    whole = box.run(["head", "-c", "1024", "/dev/zero"])
    cut = box.run(["sh", "-c", "head -c 1025 /dev/zero; echo kept >&2"])
    assert (len(whole.stdout), whole.truncated) == (1024, ())
    assert (cut.exit_code, len(cut.stdout), cut.stderr, cut.truncated) == (0, 1024, b"kept\n", ("stdout",))


def test_p7_messages(box):
    assert len(perform(box, "result = 'x' * 60_000", files={"a": bytes(60_000)}).value) == 60_000
    exceeds("output", box, "result = 'x' * 70_000")
    exceeds("input", box, "pass", files={"a": bytes(70_000)})


def test_usage_covers_the_tree_and_this_call_alone(box, as_command):
    code = "in_children(2, lambda: (touched(30 * MIB), spin(0.15)))"
    busy = perform(box, code, as_command=as_command, linger=0.3).usage
    idle = perform(box, "pass", as_command=as_command).usage
    assert busy.wall_seconds >= 0.45
    assert 0.3 <= busy.cpu_seconds < 0.55
    assert 60 * MIB <= busy.peak_memory_bytes < 100 * MIB
    assert 0 < idle.cpu_seconds < 0.25
    assert 0 < idle.peak_memory_bytes < 30 * MIB


async def test_p7_an_excess_leaves_its_neighbour_unharmed(snippet_entry):
    waiting, released = trio.Event(), trio.Event()

    async def pause():
        waiting.set()
        await released.wait()

    async def neighbour():
        code = "import cavetrio; kept = touched(60 * MIB); write('a', 8 * MIB); cavetrio.host.pause()\n"
        results.append(await perform(box, code + "write('b', MIB); in_children(8, int); result = kept[0]"))

    results, policy = [], {"subprocesses": True, "limits": LIMITS}
    async with (
        cavetrio.open_sandbox(snippet_entry, policy=policy, host_functions={"pause": pause}) as box,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(neighbour)
        await waiting.wait()
        for code in ("kept = touched(300 * MIB)", "in_children(50, int)", "write('a', 64 * MIB)"):
            with pytest.raises(cavetrio.LimitExceeded):
                await perform(box, code + "; time.sleep(linger)", linger=10)
        released.set()
    assert results[0].value == 1
