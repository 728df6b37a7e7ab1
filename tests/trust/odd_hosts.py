"""Hosts in an unusual state. Each runs as a process of its own: odd_hosts NAME LOOP ENTRY MARKER."""

import ctypes
import errno
import itertools
import os
import resource
import select
import signal
import subprocess
import sys
import tempfile
import warnings
from contextlib import ExitStack, contextmanager, suppress

import anyio

import cavetrio
from cavetrio.linux import namespaces
from tests.support import LEVEL
from tests.trust.harness import EFFORT, Tripwire, Uses, holdings, serving_download

EXHAUSTED = "cave_sandbox_host_exhausted"
tripwire = Tripwire()


def every_use(uses):
    return uses.quick_call, uses.call, uses.command, uses.stream, uses.download, uses.session


async def ordinary(uses):
    async with uses.opened() as box:
        for use in every_use(uses):
            await use()
            uses.check_nothing_runs()
        assert (await box.run(["sh", "-c", "sh -c 'exit 7'; exit $?"])).exit_code == 7


async def ignores_sigchld(uses):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    await ordinary(uses)


async def has_closed_its_streams(uses):
    saved = [os.dup(each) for each in range(3)]
    os.closerange(0, 3)
    try:
        async with uses.opened():
            for use in every_use(uses):
                for each in range(3):
                    with suppress(OSError):
                        os.write(each, b"a library's stray message")
                await use()
    finally:
        for each, copy in enumerate(saved):
            os.dup2(copy, each)
            os.close(copy)


@contextmanager
def forks():
    """Gives a function that forks. Each fork holds its copies of our descriptors until the block ends."""
    made = []

    def fork():
        with warnings.catch_warnings(action="ignore"):  # about threads
            if not (pid := os.fork()):
                select.select([], [], [], 60)
                os._exit(0)
        made.append(pid)

    try:
        yield fork
    finally:
        for pid in made:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


async def forks_at_any_step(uses):
    count = 0
    with ExitStack() as outliving, anyio.fail_after(60):
        async with uses.opened():
            for use in (uses.call, uses.command, uses.session, uses.machine):
                await use()
                outliving.close()
                fork = outliving.enter_context(forks())
                for step in range(
                    0, 150 if use == uses.machine else 30, 1 if EFFORT > 1 or use == uses.command else 5
                ):
                    with tripwire.armed(step, fork):
                        await use()
                    count += tripwire.has_fired
                    uses.check_nothing_runs()
    print(f"forked at {count} points")


@contextmanager
def hogging():
    """Gives a function that takes all the descriptors but some, until the block ends."""
    taken = []

    def hog(room=0):
        with suppress(OSError):
            while True:
                taken.append(os.dup(0))
        for _ in range(room):
            os.close(taken.pop())

    try:
        yield hog
    finally:
        for each in taken:
            os.close(each)


async def copes(use):
    """Whether it worked. If not, the error says why."""
    try:
        with anyio.fail_after(15):
            await use()
    except cavetrio.SandboxError as error:
        assert os.strerror(errno.EMFILE) in str(error) or error.code == "cave_sandbox_session_lost", error
        return False
    return True


async def runs_out_of_descriptors(uses):
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    tries = failures = 0
    async with uses.opened():
        for use in (uses.quick_call, uses.call, uses.command, uses.stream, uses.session, uses.machine):
            await use()
            steps = range(0, 300, 1 if EFFORT > 1 else 3) if use == uses.machine else range(60)
            for step, room in itertools.product(steps, range(min(EFFORT, 4))):
                with hogging() as hog, tripwire.armed(step, lambda room=room, hog=hog: hog(room)):
                    failures += not await copes(use)
                uses.check_nothing_runs()
                await uses.quick_call()
                if not tripwire.has_fired:
                    break
                tries += 1
            await use()
    assert failures
    print(f"ran out at {tries} points, of which {failures} failed")


async def opens_with_few_descriptors(uses):
    """Each further descriptor takes it to the next point at which it can run out."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    await uses.open_and_close()  # an import would fail in Python's own way
    before = holdings(tempfile.gettempdir())
    # A trio loop that gets only some of its own five leaves them to the garbage collector.
    for room in itertools.chain([0], itertools.count(5, 1 if EFFORT > 1 else 3)):
        with hogging() as hog:
            hog(room)
            has_worked = await copes(uses.open_and_close)
        assert holdings(tempfile.gettempdir()) == before
        if has_worked:
            assert room
            return print(f"opening needs {room} descriptors")


async def passes_a_low_limit_on_to_the_keeper(uses):
    """So that the keeper, the template or a cell is the first to run out."""
    start = subprocess.Popen

    def start_with_limit(*arguments, **options):
        process = start(*arguments, **options)
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (most, most))
        return process

    async def use():
        async with uses.opened() as box:
            assert box.isolation == LEVEL
            await uses.call()

    subprocess.Popen = start_with_limit
    for most in itertools.count(8, 1 if EFFORT > 1 else 5):
        try:
            await use()
        except cavetrio.SandboxError as error:
            assert not isinstance(error, cavetrio.IsolationError), error
            print(most, error.code, error.message[-150:])
            uses.check_nothing_runs()
        else:
            return


async def rolls_back_without_descriptors(uses):
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    async with uses.opened() as box:
        for room in range(4):
            async with box.session() as uses.python:
                await uses.python.exec("count = 0")
                with hogging() as hog:
                    hog(room)
                    with anyio.move_on_after(0.02):
                        await copes(lambda: uses.python.exec("count = 1; import time; time.sleep(20)"))
                    await copes(uses.session_command)
                try:
                    result = await uses.python.exec("globals().get('count')")
                    assert result.value == (None if b"a new interpreter" in result.stderr else 0)
                except cavetrio.WorkerFailed as error:
                    assert error.code == "cave_sandbox_session_lost", error
            uses.check_nothing_runs()


async def fills_its_temporary_folder(uses):
    """The folder is a small tmpfs. It runs out of room for files, and then of bytes."""
    folder = tempfile.gettempdir()
    outcomes = set()

    async def attempt(use):
        try:
            await use()
        except cavetrio.SandboxError as error:
            assert os.strerror(errno.ENOSPC) in str(error), error
            outcomes.add(error.code)

    @contextmanager
    def full(room=0):
        with tempfile.TemporaryDirectory(dir=folder) as own:
            with suppress(OSError), open(f"{own}/large", "wb", buffering=0) as large:
                while room == 0:
                    large.write(bytes(1 << 16))
            with suppress(OSError):
                for count in itertools.count():
                    os.mkdir(f"{own}/{count}")
            for each in range(min(room, count)):
                os.rmdir(f"{own}/{each}")
            yield

    for room in range(0, 200, 1 if EFFORT > 1 else 37):
        with full(room):
            await attempt(uses.open_and_close)
        assert os.listdir(folder) == []
    async with uses.opened():
        for use in (uses.quick_call, uses.call, uses.session):
            await use()
            with full():
                for _ in range(4):
                    await attempt(use)
            await use()
    # With namespaces, nothing is ever written there.
    assert (EXHAUSTED in outcomes) == bool(outcomes) == (LEVEL == "landlock"), outcomes


async def is_killed(uses):
    """It tells its parent when it has reached the step in $STEP, and stops there."""

    def halt():
        print("now", flush=True)
        select.select([], [], [], 60)

    with tripwire.armed(int(os.environ["STEP"]), halt):
        async with uses.opened():
            while True:
                await uses.call()
                await uses.session()


def mount_small_temporary_folder():
    own = os.readlink("/proc/self/ns/mnt")
    namespaces.enter_user_namespace()
    namespaces.unshare(namespaces.MOUNT)
    assert os.readlink("/proc/self/ns/mnt") != own
    folder = os.fsencode(tempfile.gettempdir())
    assert ctypes.CDLL(None).mount(b"small", folder, b"tmpfs", 0, b"size=4m,nr_inodes=1000") == 0


def main(name, loop, entry, marker):
    if name == "fills_its_temporary_folder":
        mount_small_temporary_folder()
    tripwire.install()
    before = holdings(tempfile.gettempdir())
    with serving_download() as port:
        anyio.run(globals()[name], Uses(entry, marker[::-1], port), backend=loop)
    after = holdings(tempfile.gettempdir())
    assert after == before, (before, after)


if __name__ == "__main__":
    main(*sys.argv[1:])
