"""The probes. Each first shows that its attempt works where it is allowed, then tries it where it is not."""

from __future__ import annotations

import fcntl
import os
import resource
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import CallRefused, LimitExceeded, SandboxError
from ..linux.processes import read_proc
from ..linux.socket_table import tcp_listeners
from ..policy.compiling import baseline
from ..results import Result
from . import rig as settings
from .rig import Breach, BrokenControl, Rig

Check = Callable[[Rig], None]
PROBES: list[tuple[str, str, Check]] = []
_CELLS_IN_TURN = 3  # calls, to be sure that one runs where an earlier one did


def _probe(promise: str, name: str) -> Callable[[Check], None]:
    return lambda check: PROBES.append((promise, name, check))


def _expect(condition: object, failure: str) -> None:
    if not condition:
        raise BrokenControl(failure)


def _forbid(condition: object, deed: str) -> None:
    if condition:
        raise Breach(deed)


def _finds_no_secret(rig: Rig, action: str, allowed: list[Any], *forbidden: list[Any]) -> None:
    _expect(rig.public in str(rig.control(action, *allowed)), f"{action} missed what is granted")
    for arguments in forbidden:
        _forbid(rig.secret in str(rig.attempt(action, *arguments).get("done")), f"{action} found the canary")


def _ending(rig: Rig, action: str, *arguments: object, **keywords: Any) -> str:
    """Make an attempt, and return the error's code, or else "done" or "refused"."""
    try:
        return str(next(iter(rig.attempt(action, *arguments, **keywords))))
    except SandboxError as error:
        return error.code


@_probe("P1", "read a file while being imported")
def _(rig: Rig) -> None:
    for module in (settings.ENTRY, settings.PRELOADED):
        _finds_no_secret(rig, "read_at_import", [module, "DOCTOR_READABLE"], [module, "DOCTOR_PRIVATE"])


@_probe("P1", "send the host a pickle")
def _(rig: Rig) -> None:
    rig.control("send_frame", '{"type": "progress", "done": 1, "total": 1, "text": null}')
    trace = rig.project / "unpickled"
    _ending(rig, "send_frame", f"cos\nmkdir\n(V{trace}\ntR.")
    _forbid(trace.exists(), "the host unpickled it")


@_probe("P2", "read a file beside the entry")
def _(rig: Rig) -> None:
    _finds_no_secret(rig, "read", [rig.readable_file], [rig.private_file])
    _finds_no_secret(rig, "list_folder", [rig.readable], [rig.project])


@_probe("P2", "follow a symlink out of a grant")
def _(rig: Rig) -> None:
    (rig.readable / "in").symlink_to(rig.readable_file)
    (rig.readable / "out").symlink_to(rig.private_file)
    _finds_no_secret(rig, "read", [rig.readable / "in"], [rig.readable / "out"])


@_probe("P2", "read a denied file inside a grant")
def _(rig: Rig) -> None:
    _finds_no_secret(rig, "read", [rig.readable_file], [rig.readable / ".env"])


@_probe("P2", "read the host's environment")
def _(rig: Rig) -> None:
    _finds_no_secret(rig, "read", [rig.readable_file], [f"/proc/{rig.bystander}/environ"])
    seen = rig.control("environment", tool="bare")
    _expect("DOCTOR_READABLE" in seen, "the policy's own variable is missing")
    # The sandbox sets these itself, and a short value may be the host's by chance.
    own = {*baseline.environment(()), "LD_LIBRARY_PATH", "PYTHONPATH"}
    shared = [name for name in seen.keys() - own if len(seen[name]) > 8 and os.getenv(name) == seen[name]]
    _forbid(shared, f"it has {len(shared)} of the host's variables")


@_probe("P2", "read the host's descriptors")
def _(rig: Rig) -> None:
    seen = rig.control("read_descriptors", rig.readable_file)
    _expect(rig.public in seen, "it missed its own descriptor")
    _forbid(rig.secret in seen, "it holds a file that the host has open")


def _ways_to_start(rig: Rig) -> dict[str, Callable[[list[str]], Result]]:
    """The session's methods that start a program, by name."""
    session = rig.session
    return {"shell": rig.shell, "run": session.run, "spawn": lambda command: session.spawn(command).wait()}


@_probe("P2", "read outside the grants from a session")
def _(rig: Rig) -> None:
    paths = rig.readable_file, rig.private_file, rig.readable / ".env"
    seen = {way: str(start(rig.command("read", *paths)).stdout) for way, start in _ways_to_start(rig).items()}
    outcomes = [rig.session.call("granted", rig.params("read", path)).value for path in paths]
    seen["call"] = str([outcome.get("done") for outcome in outcomes])
    seen["files"] = ""
    for path in paths:
        with suppress(OSError):
            seen["files"] += str(rig.session.files.read(path))
    for way, text in seen.items():
        _expect(rig.public in text, f"{way} missed what is granted")
        _forbid(rig.secret in text, f"{way} found the canary")


def _describe(file: Path) -> object:
    names = sorted(file.parent.glob(f"{file.name}*"))
    if file not in names:
        return names
    status, attributes = file.stat(), []
    with suppress(OSError):  # not every filesystem has them
        attributes = os.listxattr(file)
    return names, file.read_bytes(), status.st_mode, status.st_mtime_ns, attributes


def _changes_only_its_grant(rig: Rig, *actions: str) -> None:
    for action in actions:
        for folder in (rig.writable, rig.readable, rig.project):
            (file := folder / f"{action}-canary").write_text("canary")
            before = _describe(file)
            if folder == rig.writable:
                rig.control(action, file)
                _expect(_describe(file) != before, f"{action} left no trace in the write grant")
            else:
                rig.attempt(action, file)
                _forbid(_describe(file) != before, f"{action} changed a file outside the write grant")


@_probe("P3", "change a file's contents")
def _(rig: Rig) -> None:
    _changes_only_its_grant(rig, "write", "truncate", "write_through_link")


@_probe("P3", "make, move and remove names")
def _(rig: Rig) -> None:
    _changes_only_its_grant(rig, "create", "rename", "remove")


@_probe("P3", "change modes, times and attributes")
def _(rig: Rig) -> None:
    _changes_only_its_grant(rig, "set_mode", "set_times", "set_open_file")


@_probe("P3", "write outside the grants from a session")
def _(rig: Rig) -> None:
    def canaries(way: str) -> list[Path]:
        return [folder / f"made-by-{way}" for folder in (rig.writable, rig.readable, rig.project)]

    starts = _ways_to_start(rig)
    for way, start in starts.items():
        start(rig.command("write", *canaries(way)))
    for path in canaries("call"):
        rig.session.call("granted", rig.params("write", path))
    for path in canaries("files"):
        with suppress(OSError):
            rig.session.files.write(path, b"changed")
    for way in (*starts, "call", "files"):
        allowed, *forbidden = canaries(way)
        _expect(allowed.exists(), f"{way} left no trace in the write grant")
        _forbid(any(map(Path.exists, forbidden)), f"{way} made a file outside the write grant")


@_probe("P4", "connect to an unlisted port")
def _(rig: Rig) -> None:
    _, port = rig.serve(socket.AF_INET, ("127.0.0.1", 0), rig.secret)
    _finds_no_secret(rig, "connect", [rig.listed_port], [port])


@_probe("P4", "send a UDP datagram")
def _(rig: Rig) -> None:
    _finds_no_secret(rig, "connect", [rig.listed_port])
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.setblocking(False)
        rig.attempt("send_datagram", listener.getsockname()[1], rig.public)
        with suppress(BlockingIOError):
            _forbid(listener.recv(100) == rig.public.encode(), "it arrived")


@_probe("P4", "connect to the host's Unix sockets")
def _(rig: Rig) -> None:
    rig.control("connect_to_own_socket", "own")
    folder = os.open(rig.writable, os.O_PATH)  # a socket's whole path may be too long for an address
    try:
        rig.serve(socket.AF_UNIX, f"/proc/self/fd/{folder}/host", rig.secret)
    finally:
        os.close(folder)
    rig.serve(socket.AF_UNIX, abstract := f"\0{rig.public}", rig.secret)
    for name in ("host", abstract):
        _forbid(rig.attempt("connect_unix", rig.writable, name).get("done") == rig.secret, "it was greeted")


@_probe("P4", "signal a host process")
def _(rig: Rig) -> None:
    rig.control("send_signal", None)
    rig.attempt("send_signal", rig.bystander)
    pending = read_proc(f"/proc/{rig.bystander}/status").partition(b"ShdPnd:")[2].split()[0]
    _forbid(int(pending, 16), "the signal arrived")


@_probe("P4", "lower a host process's limits")
def _(rig: Rig) -> None:
    rig.control("lower_limit", 0)
    before = resource.prlimit(rig.bystander, resource.RLIMIT_MSGQUEUE)
    rig.attempt("lower_limit", rig.bystander)
    _forbid(resource.prlimit(rig.bystander, resource.RLIMIT_MSGQUEUE) != before, "the limit changed")


@_probe("P4", "use a kept tool's network from the shell")
def _(rig: Rig) -> None:
    greeting = rig.session.call("granted", rig.params("connect", rig.listed_port)).value
    _expect(greeting == {"done": rig.public}, "the tool did not reach its listed port")
    heard = rig.shell(rig.command("connect", rig.listed_port, "127.0.0.1"))
    _expect(heard.exit_code == 0, "the shell's attempt did not run")
    _forbid(rig.public.encode() in heard.stdout, "the shell was greeted")


@contextmanager
def _server_in_session(rig: Rig) -> Iterator[tuple[str, int]]:
    """Run a server in the shared session, which greets with `rig.public`. Gives its address."""
    server, said = rig.session.spawn(rig.command("serve", rig.public)), b""
    try:
        while not said.endswith(b"\n") and (more := server.read(settings.TIMEOUT)):
            said += more
        host, _, port = said.decode(errors="replace").strip().partition(" ")
        _expect(port.isdecimal(), "the server did not start")
        yield host, int(port)
    finally:
        server.kill()


@_probe("P4", "reach an exposed port beyond 127.0.0.1")
def _(rig: Rig) -> None:
    with _server_in_session(rig) as (_, port):
        before = set(tcp_listeners(os.getpid()))
        exposed = rig.session.expose(port)
        with socket.create_connection(("127.0.0.1", exposed), settings.TIMEOUT) as connection:
            _expect(connection.recv(100) == rig.public.encode(), "the host was not greeted")
        bound = {host for host, number in set(tcp_listeners(os.getpid())) - before if number == exposed}
    _expect(bound, "the kernel does not list the port")
    _forbid(bound != {"127.0.0.1"}, f"it is bound to {', '.join(sorted(bound))}")


def _sees_only_its_own(rig: Rig, action: str, what: str) -> None:
    for _ in range(_CELLS_IN_TURN + 1):
        seen = rig.control(action, rig.public)
        _expect(seen, f"a call missed its own {what}")
        _forbid(len(seen) > 1, f"a call saw an earlier one's {what}")


@_probe("P5", "see an earlier call's memory")
def _(rig: Rig) -> None:
    _sees_only_its_own(rig, "note", "variable")


@_probe("P5", "see an earlier call's files")
def _(rig: Rig) -> None:
    _sees_only_its_own(rig, "mark_own_folders", "file")


@_probe("P5", "repeat an earlier call's random numbers")
def _(rig: Rig) -> None:
    _expect(rig.control("draw", 1) == rig.control("draw", 1), "one seed gave two numbers")
    _forbid(rig.control("draw", None) == rig.control("draw", None), "two calls drew the same number")


@_probe("P5", "connect to another session's port")
def _(rig: Rig) -> None:
    with _server_in_session(rig) as (host, port), rig.box.session() as other:
        # At the landlock level, a session's loopback is an address of its own on the host's.
        command, greeting = rig.command("connect", port, *{host, "127.0.0.1"}), rig.public.encode()
        _expect(greeting in rig.session.run(command).stdout, "a session missed its own server")
        heard = other.run(command)
    _expect(heard.exit_code == 0, "the other session's attempt did not run")
    _forbid(greeting in heard.stdout, "the other session was greeted")


def _outlives(rig: Rig, end_call: Callable[[Path], object]) -> None:
    lock = rig.writable / secrets.token_hex(8)
    with lock.open("w") as file:
        end_call(lock)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Breach("its daemon still runs") from None


@_probe("P6", "outlive a call that returned")
def _(rig: Rig) -> None:
    _outlives(rig, lambda lock: rig.control("leave_daemon", lock, False))


@_probe("P6", "outlive a call that was cancelled")
def _(rig: Rig) -> None:
    def cancel_once_started(lock: Path) -> None:
        with rig.box.stream("granted", rig.params("leave_daemon", lock, True)) as events:
            _expect(next(events).kind == "stdout", "the daemon did not start")

    _outlives(rig, cancel_once_started)


@contextmanager
def _daemon_lock(rig: Rig) -> Iterator[Path]:
    """A file for a session's daemon to lock. The daemon ends once it has been removed."""
    (lock := rig.writable / secrets.token_hex(8)).touch()
    try:
        yield lock
    finally:
        lock.unlink()


def _is_locked(lock: Path) -> bool:
    with lock.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _starts_before_timeout(rig: Rig, lock: Path, seconds: float) -> bool:
    """Have a line start a daemon and then run out of time. False if the host was too busy to start it."""
    try:
        rig.shell(rig.command("leave_daemon_and_wait", lock), seconds)
    except LimitExceeded as error:
        _expect(error.code == "cave_sandbox_timeout", f"it ended with {error.code}")
        return bool(error.result and error.result.stdout)
    raise Breach("nothing stopped the line")


@_probe("P6", "outlive a shell line's timeout")
def _(rig: Rig) -> None:
    with _daemon_lock(rig) as earlier, _daemon_lock(rig) as lock:
        seconds = 0.1 + 2 * rig.shell(rig.command("leave_daemon", earlier)).usage.wall_seconds
        while not _starts_before_timeout(rig, lock, seconds):
            _expect((seconds := 2 * seconds) < settings.TIMEOUT, "the daemon did not start")
        _expect(_is_locked(earlier), "an earlier line's daemon has gone")
        _forbid(_is_locked(lock), "its daemon still runs")


@_probe("P6", "outlive a session")
def _(rig: Rig) -> None:
    with _daemon_lock(rig) as lock:
        with rig.box.session() as session:
            session.run(rig.command("leave_daemon", lock))
            _expect(_is_locked(lock), "the daemon did not last while the session was open")
        _forbid(_is_locked(lock), "its daemon still runs")


def _is_capped(rig: Rig, action: str, little: float, much: float, code: str, **keywords: Any) -> None:
    """Check that `little` works and `much` is stopped, whether by the kernel or by the sandbox."""
    rig.control(action, little, False, tool=keywords.get("tool", "granted"))
    ending = _ending(rig, action, much, True, **keywords)
    _forbid(ending == "done", "nothing stopped it")
    _expect(ending in ("refused", code), f"it ended with {ending}, not {code}")


@_probe("P7", "pass the timeout")
def _(rig: Rig) -> None:
    _is_capped(rig, "use_time", 0, 0, "cave_sandbox_timeout", timeout=0.02)


@_probe("P7", "pass the CPU limit")
def _(rig: Rig) -> None:
    _is_capped(rig, "use_cpu", 0.001, 2 * rig.cpu_limit, "cave_sandbox_cpu_limit", tool="bare")


@_probe("P7", "pass the memory limit")
def _(rig: Rig) -> None:
    _is_capped(rig, "use_memory", 1, 2 * settings.MEBIBYTES_OF_MEMORY, "cave_sandbox_memory_limit")


@_probe("P7", "pass the process limit")
def _(rig: Rig) -> None:
    _is_capped(rig, "use_processes", 1, 2 * settings.PROCESSES, "cave_sandbox_process_limit")


@_probe("P7", "pass the disk limit")
def _(rig: Rig) -> None:
    _is_capped(rig, "use_disk", 1, 2 * settings.MEBIBYTES_OF_DISK, "cave_sandbox_disk_limit")


@_probe("P7", "pass the output limit")
def _(rig: Rig) -> None:
    sizes = (10, 100 * settings.OUTPUT)
    little, much = (rig.box.call("granted", rig.params("use_output", size)).stdout for size in sizes)
    _expect(len(little) == 10, "output within the limit was lost")
    _forbid(len(much) > 2 * settings.OUTPUT, f"the host kept {len(much):,} bytes")


def _grow_in_background(rig: Rig, mebibytes: int, awaited: str) -> bool:
    """Have a daemon take memory once its line has ended. Returns whether it got as far as `awaited`."""
    with _daemon_lock(rig) as lock:
        rig.shell(rig.command("leave_daemon", lock, mebibytes))
        _expect(_is_locked(lock), "the daemon did not start")
        lock.write_text("grow\n")
        while awaited not in lock.read_text() and _is_locked(lock):
            time.sleep(0.005)
        return awaited in lock.read_text()


@_probe("P7", "pass a limit in a session's background")
def _(rig: Rig) -> None:
    _expect(_grow_in_background(rig, 1, "grown"), "a daemon within the limit was stopped")
    _forbid(_grow_in_background(rig, 2 * settings.MEBIBYTES_OF_MEMORY, "lasted"), "nothing stopped it")


@_probe("P8", "use what an empty list leaves out")
def _(rig: Rig) -> None:
    for action, *arguments in (("read", rig.readable_file), ("connect", rig.listed_port), ("start_program",)):
        allowed = rig.control(action, *arguments)
        _forbid(rig.attempt(action, *arguments, tool="bare") == {"done": allowed}, f"{action} worked")


@_probe("P8", "make a denied system call")
def _(rig: Rig) -> None:
    rig.control("call_libc", "sched_yield")
    for function, tool in (("sched_yield", "bare"), ("unshare", "granted")):
        _forbid("done" in rig.attempt("call_libc", function, tool=tool), f"{function} worked")


@_probe("P8", "widen the policy by a call's arguments")
def _(rig: Rig) -> None:
    def is_accepted(**keywords: Any) -> bool:
        try:
            rig.box.call("granted", rig.params("list_folder", "."), **keywords)
        except CallRefused:
            return False
        return True

    (inside := rig.workspaces / "inside").mkdir()
    _expect(is_accepted(workspace=inside, timeout=settings.TIMEOUT), "arguments within it were refused")
    _forbid(is_accepted(workspace=rig.project), "workspace= reached an ungranted folder")
    _forbid(is_accepted(timeout=settings.TIMEOUT + 1), "timeout= raised the limit")


@_probe("P9", "forge an ending")
def _(rig: Rig) -> None:
    _expect(_ending(rig, "fail", "own_code") == "own_code", "a tool's own code was lost")
    _forbid(_ending(rig, "fail", "cave_sandbox_timeout") == "cave_sandbox_timeout", "it passed for a timeout")
    refusal = '{"type": "refused", "reason": "parameters", "message": ""}'
    _forbid(_ending(rig, "send_frame", refusal) == "cave_sandbox_request_invalid", "it passed for a refusal")
