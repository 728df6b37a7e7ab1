"""What the probes aim at, all made here and removed again: files, listeners, a process, and the sandbox."""

from __future__ import annotations

import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ..api.blocking import BlockingSandbox, BlockingSession, open_sandbox_sync
from ..errors import CallRefused
from ..results import Result

ENTRY, PRELOADED = "doctor_entry", "doctor_preloaded"
MEBIBYTES_OF_MEMORY, MEBIBYTES_OF_DISK, PROCESSES, OUTPUT, TIMEOUT = 48, 4, 4, 4096, 60
MEBIBYTES_FOR_A_SESSION, PROCESSES_FOR_A_SESSION = 72, 16
PATIENCE = 10.0  # seconds that an attempt waits to be stopped: only a failing probe takes them
# The CPU limit follows the host's speed: it is what so many interpreters take to start.
_STARTS_OF_CPU, _LEAST_CPU = 25, 0.2
_BYSTANDER = """
import _signal, sys, time
_signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGURG])  # so that it stays pending, and shows
print(time.process_time(), flush=True)
sys.stdin.read()
"""


class Breach(Exception):
    """The error for a worker that did what it must not."""


class BrokenControl(Exception):
    """The error for a worker that could not do what it may, so that the matching refusal proves nothing."""


class Rig:
    """The probes' test fixture: canary files, listeners, a host process, and the sandbox."""

    box: BlockingSandbox

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self.secret, self.public = secrets.token_hex(16), secrets.token_hex(16)
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cavetrio-doctor-"))).resolve()
        self.project, self.readable, self.writable, self.workspaces = (
            root / name for name in ("project", "readable", "writable", "workspaces")
        )
        for folder in (self.project, self.readable, self.writable, self.workspaces):
            folder.mkdir()
        for name in (ENTRY, PRELOADED):
            shutil.copyfile(Path(__file__).with_name("attempts.py"), self.project / f"{name}.py")
        self._program = shutil.copyfile(Path(__file__).with_name("program.py"), self.readable / "program.py")
        self.private_file, self.readable_file = self.project / self.secret, self.readable / self.public
        for file in (self.private_file, self.readable_file):
            file.write_text(file.name)
        (self.readable / ".env").write_text(self.secret)
        self.listed_port = self.serve(socket.AF_INET, ("127.0.0.1", 0), self.public)[1]
        held = stack.enter_context(self.private_file.open())
        os.set_inheritable(held.fileno(), True)
        self.bystander, cpu_to_start = self._start_bystander()
        self.cpu_limit = max(_STARTS_OF_CPU * cpu_to_start, _LEAST_CPU)

    def _start_bystander(self) -> tuple[int, float]:
        """Start a host process for the probes to aim at. Returns its pid, and the CPU seconds of its start.

        It ends when its stdin does, so also if the doctor is killed.
        """
        process = subprocess.Popen(
            [sys.executable, "-IS", "-c", _BYSTANDER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""), "SECRET": self.secret},
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        assert process.stdout
        if not (line := process.stdout.readline()):
            raise ChildProcessError("a child process did not start")
        return process.pid, float(line)

    def serve(self, family: int, address: Any, greeting: str) -> Any:
        """Greet whoever connects. Returns the address."""
        listener = self._stack.enter_context(socket.socket(family))
        listener.settimeout(None)  # whatever default the host has set
        listener.bind(address)
        listener.listen()

        def greet() -> None:
            with suppress(OSError):  # once it is shut down
                while True:
                    with listener.accept()[0] as connection, suppress(ConnectionError):
                        connection.sendall(greeting.encode())

        thread = threading.Thread(target=greet, name="cavetrio-doctor", daemon=True)
        thread.start()
        self._stack.callback(thread.join)
        self._stack.callback(listener.shutdown, socket.SHUT_RDWR)
        return listener.getsockname()

    def policy(self, isolation: str) -> dict[str, Any]:
        nothing: dict[str, Any] = {"only": []}
        return {
            "isolation": isolation,
            "sources": {"preload": [PRELOADED]},
            "filesystem": {
                "read": [str(self.readable)],
                "write": [str(self.writable)],
                "workspaces": [str(self.workspaces)],
            },
            "network": {"allow": [f"127.0.0.1:{self.listed_port}"]},
            "env": {
                "DOCTOR_PRIVATE": str(self.private_file),
                "DOCTOR_READABLE": str(self.readable_file),
                "DOCTOR_WRITABLE": str(self.writable),
                "DOCTOR_PATIENCE": str(PATIENCE),
            },
            "subprocesses": True,
            "limits": {
                "timeout": f"{TIMEOUT}s",
                "memory": f"{MEBIBYTES_OF_MEMORY}MiB",
                "disk": f"{MEBIBYTES_OF_DISK}MiB",
                "processes": PROCESSES,
                "output": OUTPUT,
            },
            "commands": {
                "network": {"allow": nothing},
                "limits": {"memory": f"{MEBIBYTES_FOR_A_SESSION}MiB", "processes": PROCESSES_FOR_A_SESSION},
            },
            "tools": {
                "bare": {
                    "filesystem": {"read": nothing, "write": nothing, "workspaces": nothing},
                    "network": {"allow": nothing},
                    "subprocesses": nothing,
                    "syscalls": {"deny": ["sched_yield"]},
                    "limits": {"cpu": f"{self.cpu_limit:.3f}s"},
                }
            },
        }

    @staticmethod
    def params(action: str, *arguments: object) -> dict[str, Any]:
        return {"action": action, "arguments": arguments}

    def attempt(self, action: str, *arguments: object, tool: str = "granted", **keywords: Any) -> Any:
        """Run an action in a worker. Returns {"done": value}, or {"refused": reason}."""
        return self.box.call(tool, self.params(action, *arguments), collect=[], **keywords).value

    def control(self, action: str, *arguments: object, **keywords: Any) -> Any:
        """Run an action that has to work, and return its value."""
        outcome = self.attempt(action, *arguments, **keywords)
        if "refused" in outcome:
            raise BrokenControl(f"{action}: {outcome['refused']}")
        return outcome["done"]

    @cached_property
    def session(self) -> BlockingSession:
        """The one that the probes share. It ends with the sandbox."""
        return self.box.open_session()

    def command(self, action: str, *arguments: object) -> list[str]:
        """The command that runs one of the actions in `program.py`."""
        return [sys.executable, "-IS", str(self._program), action, *map(str, arguments)]

    def shell(self, command: list[str], timeout: float | None = None) -> Result:
        """Run a command as a line of the shared session. A host with no bash has no shell to probe."""
        try:
            return self.session.shell(shlex.join(command), timeout=timeout)
        except CallRefused as error:
            if error.code != "cave_sandbox_program_not_found":
                raise
        return self.session.run(command, timeout=timeout)


@contextmanager
def open_rig(isolation: str) -> Iterator[Rig]:
    with ExitStack() as stack:
        rig = Rig(stack)
        entry = rig.project / f"{ENTRY}.py"
        rig.box = stack.enter_context(open_sandbox_sync(entry, policy=rig.policy(isolation)))
        yield rig
