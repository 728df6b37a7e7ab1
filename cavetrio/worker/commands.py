"""A worker that starts one command and reports how it ended. It runs none of the user's code itself."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import os
from _socket import socket

from ..linux import prctl
from ..wire import packets
from ..wire.keeper_messages import ForkWorker
from .channel import Channel, refusal
from .inputs import apply_inputs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    EncodedVariables = dict[bytes, bytes]

_IGNORED_BY_PYTHON = (13, 25)  # SIGPIPE, SIGXFSZ
_ENVIRONMENT = dict(os.environb)
_LONGEST_FIRST_LINE = 256
_NEVER_OPEN = 63
_SIGNALS = _signal.valid_signals()


def serve(order: ForkWorker) -> NoReturn:
    channel = Channel()
    prctl.adopt_orphans()  # so that having no children means that nothing is left
    # A script's `pkill python` is meant for its own processes.
    prctl.set_name("cavetrio")
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _SIGNALS)
    environment = _ENVIRONMENT | _encoded(order.variables)
    if not channel.has_message():
        _rehearse(channel, environment)
    request, descriptors = channel.receive()
    channel.finish(apply_inputs(request, order.workspace) or _run(request, descriptors, environment))


def _rehearse(channel: Channel, environment: EncodedVariables) -> None:
    """Touch the pages that starting a command takes, so that their faults come before the call."""
    channel.rehearse()
    _find(b"/", b"")
    try:
        _start(b"/", environment | _encoded({}), {"argv": [b"/"]}, [_NEVER_OPEN])  # it fails before its exec
    except OSError:
        _wait_for(0)


def _run(request: dict[str, Any], descriptors: list[int], environment: EncodedVariables) -> bytes:
    name = request["argv"][0]
    try:
        if request["cwd"]:
            os.chdir(request["cwd"])
    except OSError as error:
        return refusal("cwd", f"cwd {request['cwd']!r} cannot be entered: {error.strerror}")
    environment |= _encoded(request["env"])
    program = _find(name, environment.get(b"PATH", b""))
    if program is None:
        return refusal("missing", f"there is no program {os.fsdecode(name)!r} in the sandbox")
    try:
        start = _start_on_terminal if request["terminal"] else _start
        command = start(program, environment, request, descriptors)
    except OSError as error:
        reason, cause = _explain(program, error)
        return refusal(reason, f"{os.fsdecode(program)!r} cannot be started: {cause}")
    for stdin in descriptors:
        os.dup2(stdin, 0)  # so that the cell can tell when the command waits for the host to fill it
    packets.close_all(descriptors)
    return _wait_for(command)


def _encoded(variables: dict[str, str]) -> EncodedVariables:
    return {os.fsencode(name): os.fsencode(text) for name, text in variables.items()}


def _explain(program: bytes, error: OSError) -> tuple[str, str | None]:
    if error.errno == errno.ENOENT:
        with open(program, "rb") as file:
            if file.readline(_LONGEST_FIRST_LINE).endswith(b"\r\n"):
                return "unstartable", "its #! line ends in CRLF"
        return "missing", "its interpreter is missing"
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


def _start(
    program: bytes, environment: EncodedVariables, request: dict[str, Any], descriptors: list[int]
) -> int:
    """Start the command. The one descriptor, if there is any, is its stdin."""
    moves = [(os.POSIX_SPAWN_DUP2, stdin, 0) for stdin in descriptors]
    if request.get("merge_output"):
        moves.append((os.POSIX_SPAWN_DUP2, 2, 1))
    # Not exec: that would make the caller wait while this interpreter is torn down.
    # A group of its own, not a session: portable builds of Python lack `setsid` here.
    return os.posix_spawn(
        program,
        request["argv"],
        environment,
        file_actions=moves,
        setpgroup=0,
        setsigmask=(),
        setsigdef=_IGNORED_BY_PYTHON,
    )


def _start_on_terminal(
    program: bytes, environment: EncodedVariables, request: dict[str, Any], descriptors: list[int]
) -> int:
    """Start the command on a terminal of the cell's own, so that its input never reaches the host's.

    The one descriptor is a socket to send the terminal's other end on.
    """
    master, slave = os.openpty()
    link = socket(fileno=descriptors.pop())
    packets.send_bytes(link, b"+", [master])
    os.close(master)
    link.recv(1)  # the host has set its size and modes
    link.close()
    failure, failing = os.pipe()
    if not (command := os.fork()):  # posix_spawn cannot ask for a controlling terminal
        try:
            stderr = os.dup(2)
            os.login_tty(slave)
            if 2 not in request["terminal"]:
                os.dup2(stderr, 2)
            for number in _IGNORED_BY_PYTHON:
                _signal.signal(number, _signal.SIG_DFL)
            _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
            os.execve(program, request["argv"], environment)
        except OSError as error:
            os.write(failing, b"%d" % (error.errno or 0))
        finally:
            os._exit(1)
    os.close(failing)
    if cause := os.read(failure, 8):
        raise OSError(int(cause), os.strerror(int(cause)))
    return command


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
