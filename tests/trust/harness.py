"""Each way of using a sandbox, and the means to interfere with it at an exact step of the supervisor."""

import asyncio
import functools
import http.server
import os
import socket
import threading
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import anyio
import trio

import cavetrio
from tests.support import descendants, running

# How many times the usual number of random cases to try. Above 1, no point of a long sweep is passed over.
EFFORT = int(os.environ.get("CAVETRIO_TEST_EFFORT", "1"))
DOWNLOAD = bytes(200_000)

# Every process here ends by itself within half a minute.
TOOLS = """
import ctypes, os, socket, time
import cavetrio

def leave_child(marker):
    assert ctypes.CDLL(None).prctl(15, marker.encode(), 0, 0, 0) == 0
    if os.fork() == 0:
        time.sleep(30)
        os._exit(0)

@cavetrio.tool
def echo(text: str, pause: float = 0.0):
    time.sleep(pause)
    return text

@cavetrio.tool
def work(marker: str):
    leave_child(marker)
    print("out", flush=True)
    cavetrio.progress(1, 2)
    with open("made.txt", "w") as file:
        file.write(cavetrio.host.double("a"))
    return "worked"

@cavetrio.tool
def download(marker: str, port: int):
    leave_child(marker)
    proxy = os.environ["http_proxy"].removeprefix("http://").rstrip("/").split(":")
    with socket.create_connection((proxy[0], int(proxy[1])), 10) as connection:
        connection.sendall(b"GET http://127.0.0.1:%d/ HTTP/1.0\\r\\n\\r\\n" % port)
        return len(connection.makefile("rb").read().partition(b"\\r\\n\\r\\n")[2])
"""
GREETER = """
import contextlib, socket
server = socket.create_server(("127.0.0.1", 8000))
server.settimeout(30)
while True:
    with server.accept()[0] as link, contextlib.suppress(OSError):
        link.send(b"hi")
"""
SLEEPER = 'exec 3<&0; (exec -a "$0" sleep 30) & cat <&3 >copy; wc -c <copy'


async def double(text: str) -> str:
    await anyio.lowlevel.checkpoint()
    return text * 2


class Uses:
    """Each method is one use, and checks its own result."""

    def __init__(self, entry, marker, port):
        self.entry, self.marker, self.port = entry, marker, port
        self.python = self._server = None

    @asynccontextmanager
    async def opened(self):
        policy = {
            "subprocesses": True,
            "limits": {"timeout": "20s"},
            "tools": {
                "echo": {"subprocesses": False},
                "download": {"network": {"allow": [f"127.0.0.1:{self.port}"]}},
            },
        }
        # With one slot, the next call shows whether it was given back.
        options = {"policy": policy, "host_functions": {"double": double}, "max_concurrency": 1}
        async with cavetrio.open_sandbox(self.entry, **options) as self.box:
            yield self.box

    async def quick_call(self):
        assert (await self.box.call("echo", {"text": self.marker})).value == self.marker

    async def call(self):
        result = await self.box.call("work", {"marker": self.marker}, files={"given": DOWNLOAD * 2})
        assert (result.value, result.stdout, result.files) == ("worked", b"out\n", {"made.txt": b"aa"})

    async def command(self, runner=None):
        line = SLEEPER + "; kill $!; wait $!" * bool(runner)  # in a session, it would stay
        result = await (runner or self.box).run(["bash", "-c", line, self.marker], stdin=DOWNLOAD)
        assert result.stdout == b"200000\n" or result.signal

    async def stream(self):
        async with self.box.stream("work", {"marker": self.marker}) as events:
            seen = [event async for event in events]
        assert seen[-1].data.value == "worked"

    async def download(self):
        result = await self.box.call("download", {"marker": self.marker, "port": self.port})
        assert result.value == len(DOWNLOAD)

    async def session(self):
        async with self.box.session() as python:
            await python.exec(
                "import subprocess as s; _ = s.Popen([name, '30'], executable='sleep')".replace(
                    "name", repr(self.marker)
                )
            )
            assert (await python.exec("1 + 1")).value == 2

    async def step(self):
        code = (
            "import cavetrio; count += 1; open('n', 'w').write(str(count)); print(cavetrio.host.double('a'))"
        )
        assert (await self.python.exec(code)).stdout == b"aa\n"

    async def session_command(self):
        await self.command(self.python)

    async def line(self, session=None):
        line = f"(exec -a {self.marker} sleep 30) & echo out; wc -c <given; kill $!; wait $!"
        result = await (session or self.python).shell(line, files={"given": DOWNLOAD})
        assert result.stdout == b"out\n200000\n" or result.exit_code < 0

    async def process(self, session=None):
        process = await (session or self.python).spawn(["bash", "-c", f"exec -a {self.marker} cat"])
        try:
            await process.write(b"in")
            assert await process.read() == b"in" or (await process.wait()).signal
            await process.close_stdin()
            assert (await process.wait()).exit_code <= 0
        finally:
            await process.kill()

    async def files(self, session=None):
        files = (session or self.python).files
        await files.write("folder/file", DOWNLOAD)
        assert await files.read("folder/file") == DOWNLOAD

    async def kept_call(self, session=None):
        # A call that has answered by the host's first look has no point at which to be cancelled.
        result = await (session or self.python).call("echo", {"text": self.marker, "pause": 0.02})
        assert result.value == self.marker

    async def exposure(self):
        self._server = self._server or await self.python.spawn(["python", "-Sc", GREETER])
        port = await self.python.expose(8000, timeout=20)
        with socket.create_connection(("127.0.0.1", port)) as client:
            await anyio.wait_readable(client)
            assert client.recv(2) == b"hi"

    async def machine(self):
        """A new session, with each of its parts."""
        async with self.box.session() as session:
            for use in (self.line, self.process, self.files, self.kept_call, self.command):
                await use(session)

    async def open_and_close(self):
        async with cavetrio.open_sandbox(self.entry) as box:
            assert "echo" in box.tools

    def check_nothing_runs(self):
        assert running(self.marker) == []


class _Download(http.server.BaseHTTPRequestHandler):
    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(DOWNLOAD), DOWNLOAD))

    def log_message(self, *_):
        pass


@contextmanager
def serving_download():
    """It serves one connection at a time, so one that the proxy left open would block the next."""
    with http.server.HTTPServer(("127.0.0.1", 0), _Download) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
            thread.join()


class Tripwire(trio.abc.Instrument):
    """Acts just before a chosen step of the loop: a task's under trio, any callback under asyncio."""

    def __init__(self):
        self._action = None
        self._acting = threading.RLock()
        self._steps_left = 0
        self.has_fired = False

    def install(self, set_attribute=setattr):
        """In every loop that starts from now on."""
        run_callback = asyncio.Handle._run

        def step(handle):
            self.before_task_step(None)
            run_callback(handle)

        set_attribute(asyncio.Handle, "_run", step)
        set_attribute(trio, "run", functools.partial(trio.run, instruments=[self]))

    @contextmanager
    def armed(self, step, action):
        self._steps_left, self.has_fired, self._action = step, False, action
        try:
            yield
        finally:
            with self._acting:  # on the supervisor's thread, an action must not outlast this block
                self._action = None

    def before_task_step(self, task):
        with self._acting:
            if action := self._action:
                self._steps_left -= 1
                if self._steps_left < 0:
                    self._action, self.has_fired = None, True
                    action()

    async def cancel_at(self, step, use, *, repeatedly=False):
        """Whether the use was cancelled."""
        if trio.lowlevel.in_trio_task():  # where a cancellation repeats itself at every await
            with trio.CancelScope() as scope, self.armed(step, scope.cancel):
                await use()
            return scope.cancelled_caught

        def cancel():
            if task.cancel() and repeatedly:
                asyncio.get_running_loop().call_soon(cancel)

        with self.armed(step, cancel):
            task = asyncio.ensure_future(use())
            await asyncio.wait([task])
        return task.cancelled() or bool(task.result())


def open_descriptors(pid="self"):
    found = []
    for path in list(Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(FileNotFoundError):
            found.append(os.readlink(path))
    return sorted(
        each for each in found if each != "anon_inode:inotify"
    )  # one serves all of a host's sandboxes


def holdings(temporary):
    """All that a sandbox could leave behind in this process. Zombies count."""
    threads = [each.name for each in threading.enumerate()]
    return {
        "processes": set(descendants()),
        "descriptors": open_descriptors(),
        # Trio's idle ones expire.
        "threads": {name for name in threads if not name.startswith("Trio thread")},
        "mounts": Path("/proc/self/mountinfo").read_text(),
        "files": os.listdir(temporary),
    }
