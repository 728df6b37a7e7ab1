"""A worker that starts one command and reports how it ended. It runs none of the user's code itself."""

from __future__ import annotations

import errno
import os
from _signal import SIG_BLOCK, pthread_sigmask, valid_signals  # type: ignore[import-not-found]
from _socket import socket

from ..linux import prctl
from ..wire import packets
from .channel import Channel, refusal
from .inputs import apply_inputs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_IGNORED_BY_PYTHON = (13, 25)  # SIGPIPE, SIGXFSZ
_ENVIRONMENT = dict(os.environb)
_LONGEST_FIRST_LINE = 256
_SIGNALS = valid_signals()


def serve(options: dict[str, Any]) -> NoReturn:
    channel = Channel()
    prctl.adopt_orphans()  # so that having no children means that nothing is left
    # A script's `pkill python` is meant for its own processes.
    prctl.set_name("cavetrio")
    pthread_sigmask(SIG_BLOCK, _SIGNALS)
    request, descriptors = channel.receive()
    channel.finish(apply_inputs(request, options["workspace"]) or _run(request, descriptors))


def _run(request: dict[str, Any], descriptors: list[int]) -> bytes:
    arguments = request["argv"]
    try:
        if request["cwd"]:
            os.chdir(request["cwd"])
    except OSError as error:
        return refusal("cwd", f"cwd {request['cwd']!r} cannot be entered: {error.strerror}")
    environment = _ENVIRONMENT | {
        os.fsencode(name): os.fsencode(text) for name, text in request["env"].items()
    }
    program = _find(arguments[0], environment.get(b"PATH", b""))
    if program is None:
        return refusal("missing", f"there is no program {os.fsdecode(arguments[0])!r} in the sandbox")
    actions = _connect_streams(request["terminal"], descriptors)
    if request.get("merge_output"):
        actions.append((os.POSIX_SPAWN_DUP2, 2, 1))
    try:
        # Not exec: that would make the caller wait while this interpreter is torn down.
        command = os.posix_spawn(
            program,
            arguments,
            environment,
            file_actions=actions,
            setsid=True,
            setsigmask=(),
            setsigdef=_IGNORED_BY_PYTHON,
        )
    except OSError as error:
        reason, cause = _explain(program, error)
        return refusal(reason, f"{os.fsdecode(program)!r} cannot be started: {cause}")
    packets.close_all(descriptors)
    return _wait_for(command)


def _explain(program: bytes, error: OSError) -> tuple[str, str | None]:
    if error.errno == errno.ENOENT:
        with open(program, "rb") as file:
            has_crlf = file.readline(_LONGEST_FIRST_LINE).endswith(b"\r\n")
        return (
            ("unstartable", "its #! line ends in CRLF")
            if has_crlf
            else ("missing", "its interpreter is missing")
        )
    if error.errno != errno.EACCES:
        return "unstartable", error.strerror
    if os.path.isdir(program):
        return "unstartable", "it is a folder"
    if not os.access(program, os.X_OK):
        return "unstartable", "it is not executable"
    return "unlisted", "the policy does not allow it, or its interpreter"


def _find(name: bytes, search_path: bytes) -> bytes | None:
    if b"/" in name:
        return name if os.access(name, os.F_OK) else None
    candidates = ((folder or b".") + b"/" + name for folder in search_path.split(b":"))
    return next((path for path in candidates if os.access(path, os.X_OK) and not os.path.isdir(path)), None)


def _connect_streams(terminal: list[int], descriptors: list[int]) -> list[tuple[Any, ...]]:
    """The descriptors are a pipe for stdin, if there is one, and then a socket to send a terminal on."""
    actions: list[tuple[Any, ...]] = []
    if len(descriptors) > bool(terminal):
        actions.append((os.POSIX_SPAWN_DUP2, descriptors[0], 0))
    if terminal:
        # A terminal of the cell's own: what is typed into it never reaches the host's.
        master, slave = os.openpty()
        link = socket(fileno=descriptors.pop())
        packets.send_bytes(link, b"+", [master])
        os.close(master)
        link.recv(1)  # the host has set its size and modes
        link.close()
        # Opening it after setsid makes it the controlling terminal.
        actions.append((os.POSIX_SPAWN_OPEN, terminal[0], os.ttyname(slave), os.O_RDWR, 0))
        actions += [(os.POSIX_SPAWN_DUP2, terminal[0], stream) for stream in terminal[1:]]
    return actions


def _wait_for(command: int) -> bytes:
    cpu_seconds, peak_kib, ending, flags = 0.0, 0, 0, 0
    while True:
        try:
            pid, status, usage = os.wait4(-1, flags)
        except ChildProcessError:
            is_alone = b"true"
            break
        if pid == 0:
            is_alone = b"false"
            break
        cpu_seconds += usage.ru_utime + usage.ru_stime
        peak_kib = max(peak_kib, usage.ru_maxrss)
        if pid == command:
            ending, flags = os.waitstatus_to_exitcode(status), os.WNOHANG
    report = b'{"type":"exited","code":%d,"alone":%b,"cpu":%f,"peak":%d}'
    return report % (ending, is_alone, cpu_seconds, peak_kib * 1024)
