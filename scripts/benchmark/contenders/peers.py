"""Other sandboxes. Each is imported in its own process, so one that is missing is reported and no more."""

from __future__ import annotations

import inspect
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

from ..model import GUEST, NODE_MODULES, Contender, Measured
from .floors import spawning
from .task import FIRST_STEP, STEP, Task

Once = Callable[[], object]

NONO, BUBBLEWRAP, SANDLOCK, RUNTIME = "nono-py", "bubblewrap", "sandlock", "sandbox-runtime"
SANDLOCK_FORK, MONTY, JUPYTER = "sandlock, fork mode", "pydantic-monty", "Jupyter kernel"

_SYSTEM = [path for path in ("/usr", "/lib", "/lib64", "/bin", "/etc/ld.so.cache") if os.path.exists(path)]
_RUNTIME_SETTINGS = {
    "network": {"allowedDomains": [], "deniedDomains": []},
    "filesystem": {"denyRead": [], "allowWrite": [], "denyWrite": []},
}


def peers(task: Task, *names: str) -> list[Contender]:
    ways = {
        NONO: _nono,
        BUBBLEWRAP: _bubblewrap,
        SANDLOCK: _sandlock,
        SANDLOCK_FORK: _sandlock_fork,
        RUNTIME: _runtime_library,
        MONTY: _monty,
        JUPYTER: _jupyter,
    }
    return [
        Contender(name, partial(ways[name], task), "asyncio" if name == JUPYTER else None, "peer")
        for name in names
    ]


def _readable(task: Task) -> list[str]:
    return _SYSTEM if task.kind == "run" else [*_SYSTEM, sys.base_prefix, sys.prefix, str(GUEST)]


@contextmanager
def _nono(task: Task) -> Iterator[Once]:
    from nono_py import AccessMode, CapabilitySet, sandboxed_exec

    def once() -> object:
        done = sandboxed_exec(rights, argv, cwd="/usr")
        return task.answer(done.exit_code, done.stdout, done.stderr)

    rights, argv = CapabilitySet(), task.argv
    for path in _readable(task):
        (rights.allow_path if os.path.isdir(path) else rights.allow_file)(path, AccessMode.READ)
    rights.block_network()
    yield once


@contextmanager
def _bubblewrap(task: Task) -> Iterator[Once]:
    binds = [word for path in _readable(task) for word in ("--ro-bind", path, path)]
    with spawning(task, ["bwrap", "--unshare-all", "--die-with-parent", *binds]) as once:
        yield once


@contextmanager
def _sandlock(task: Task, **more: object) -> Iterator[Once]:
    from sandlock import Sandbox

    def once() -> object:
        done = sandbox.run(argv)
        return task.answer(done.exit_code, done.stdout, done.stderr)

    sandbox, argv = Sandbox(**{"fs_readable": _readable(task), **more}), task.argv
    yield once


def sandlock_in(workspace: Path, task: Task, *, denied: str) -> Contender:
    """With a folder to work in, and one file there that it may not read."""
    (temporary := workspace.with_name("sandlock-home")).mkdir(exist_ok=True)
    settings = {
        "fs_readable": [*_SYSTEM, "/etc", sys.prefix, sys.base_prefix, "/dev/urandom"],
        "fs_writable": [str(workspace), str(temporary), os.devnull],
        "fs_denied": [str(workspace / denied)],
        "cwd": str(workspace),
        "env": dict.fromkeys(("HOME", "TMPDIR"), str(temporary)),
    }
    return Contender(SANDLOCK, partial(_sandlock, task, **settings), side="peer")


@contextmanager
def _sandlock_fork(task: Task) -> Iterator[Once]:
    """The host imports the function, unconfined, and forks. Only a reducer can read a clone's output."""
    from sandlock import Sandbox

    def work(_: int) -> None:
        print(json.dumps(function(**task.params)))

    def once() -> object:
        done = reducer.reduce(["/bin/cat"], mapper.fork(1))
        return task.answer(done.exit_code, done.stdout, done.stderr)

    function = task.function()
    function(**task.params)  # so that the clones inherit whatever it imports late
    mapper = Sandbox(fs_readable=_readable(task), init_fn=lambda: None, work_fn=work)
    reducer = Sandbox(fs_readable=_SYSTEM)
    yield once


@contextmanager
def _runtime_library(task: Task) -> Iterator[Once]:
    """One Node process stays up, and times each command itself."""

    def once() -> object:
        print(line, file=node.stdin, flush=True)
        if not (reply := node.stdout.readline()):
            raise RuntimeError("its Node process exited")
        seconds, status, stdout, stderr = json.loads(reply)
        return Measured([seconds], task.answer(status, stdout.encode(), stderr.encode()))

    library = NODE_MODULES / "@anthropic-ai/sandbox-runtime/dist/index.js"
    argv = ["node", Path(__file__).with_name("runtime.mjs"), library, json.dumps(_RUNTIME_SETTINGS)]
    line = shlex.join(task.argv)
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=folder) as node,
    ):
        yield once


@contextmanager
def runtime_command_line(task: Task) -> Iterator[Once]:
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, "settings.json")
        settings.write_text(json.dumps(_RUNTIME_SETTINGS))
        with spawning(task, [str(NODE_MODULES / ".bin/srt"), "--settings", str(settings)], folder) as once:
            yield once


@contextmanager
def _monty(task: Task) -> Iterator[Once]:
    from pydantic_monty import Monty

    def call() -> object:
        with pool.checkout() as session:
            return session.feed_run(code, inputs=dict(task.params))

    with Monty() as pool:
        if task.kind == "step":
            with pool.checkout() as session:
                session.feed_run(FIRST_STEP)
                yield lambda: session.feed_run(STEP)
        else:
            code = f"{inspect.getsource(task.function())}\n{task.tool}({', '.join(task.params)})"
            yield call


@asynccontextmanager
async def _jupyter(_: Task) -> AsyncIterator[Callable[[], Awaitable[object]]]:
    from jupyter_client import AsyncKernelManager

    async def execute(code: str) -> object:
        messages: list[dict] = []
        await client.execute_interactive(
            code, store_history=False, allow_stdin=False, output_hook=messages.append
        )
        results = (each["content"]["data"] for each in messages if each["msg_type"] == "execute_result")
        return next((int(data["text/plain"]) for data in results), None)

    with tempfile.TemporaryDirectory() as folder:
        kernel = AsyncKernelManager(transport="ipc", ip=f"{folder}/kernel")
        await kernel.start_kernel(env=os.environ | {"IPYTHONDIR": folder})
        client = kernel.client()
        try:
            client.start_channels()
            await client.wait_for_ready(30)
            await execute(FIRST_STEP)
            yield lambda: execute(STEP)
        finally:
            client.stop_channels()
            await kernel.shutdown_kernel(now=True)


@contextmanager
def tinyproxy(port: int) -> Iterator[str]:
    """Yields the URL of a proxy that tunnels to this port alone."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = spare.getsockname()
    with tempfile.NamedTemporaryFile("w") as settings:
        settings.write(f"Listen 127.0.0.1\nPort {address[1]}\nConnectPort {port}\n")
        settings.write("LogLevel Critical\nMaxClients 100\nTimeout 60\n")
        settings.flush()
        with subprocess.Popen(["tinyproxy", "-d", "-c", settings.name], stdout=subprocess.DEVNULL) as proxy:
            try:
                while proxy.poll() is None:
                    with socket.socket() as probe:
                        if probe.connect_ex(address) == 0:
                            break
                    time.sleep(0.01)
                yield f"http://127.0.0.1:{address[1]}"
            finally:
                proxy.kill()
