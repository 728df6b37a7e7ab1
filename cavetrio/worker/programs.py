"""Finds and starts a program, or says why it cannot be started."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import os

from .channel import refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

EncodedVariables = dict[bytes, bytes]

_IGNORED_BY_PYTHON = (13, 25)  # SIGPIPE, SIGXFSZ
_LONGEST_FIRST_LINE = 256
_UTF8_INPUT = 0o40000  # IUTF8, which `termios` lacks


def encoded(variables: dict[str, str]) -> EncodedVariables:
    return {os.fsencode(name): os.fsencode(text) for name, text in variables.items()}


def start(
    name: bytes,
    cwd: str | None,
    variables: EncodedVariables,
    more_variables: dict[str, str],
    spawn: Callable[[bytes, EncodedVariables], int],
) -> int | bytes:
    """The pid that `spawn` gives for the program of that name, or else a refusal."""
    try:
        if cwd:
            os.chdir(cwd)
    except OSError as error:
        return refusal("cwd", f"cwd {cwd!r} cannot be entered: {error.strerror}")
    variables = variables | encoded(more_variables)
    if (program := find(name, variables.get(b"PATH", b""))) is None:
        return refusal("missing", f"there is no program {os.fsdecode(name)!r} in the sandbox")
    try:
        return spawn(program, variables)
    except OSError as error:
        reason, cause = _explain(program, error)
        return refusal(reason, f"{os.fsdecode(program)!r} cannot be started: {cause}")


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


def find(name: bytes, search_path: bytes) -> bytes | None:
    if b"/" in name:
        return name if os.access(name, os.F_OK) else None
    candidates = ((folder or b".") + b"/" + name for folder in search_path.split(b":"))
    return next((path for path in candidates if os.access(path, os.X_OK) and not os.path.isdir(path)), None)


def spawn(program: bytes, argv: list[bytes], variables: EncodedVariables, streams: list[int]) -> int:
    """`streams` become its stdin, stdout and stderr."""
    moves = [
        (os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate(streams) if source != target
    ]
    # A group of its own, not a session: portable builds of Python lack `setsid` here.
    return os.posix_spawn(
        program,
        argv,
        variables,
        file_actions=moves[::-1],
        setpgroup=0,
        setsigmask=(),
        setsigdef=_IGNORED_BY_PYTHON,
    )


def spawn_on_terminal(
    program: bytes, argv: list[bytes], variables: EncodedVariables, size: tuple[int, int], stderr: int | None
) -> tuple[int, int]:
    """Start it on a new terminal of the cell's own. Returns the pid, and the terminal's other end."""
    import termios

    master, slave = os.openpty()
    failure, failing = os.pipe()
    try:
        termios.tcsetwinsize(slave, size)
        modes = termios.tcgetattr(slave)
        termios.tcsetattr(slave, termios.TCSANOW, [modes[0] | _UTF8_INPUT, *modes[1:]])
        if not (child := os.fork()):  # posix_spawn cannot ask for a controlling terminal
            _exec_on_terminal(program, argv, variables, slave, stderr, failing)
    except BaseException:
        os.close(master)
        os.close(failure)
        raise
    finally:
        os.close(slave)
        os.close(failing)
    with open(failure, "rb", buffering=0) as report:
        if cause := report.read(8):
            os.close(master)
            raise OSError(int(cause), os.strerror(int(cause)))
    return child, master


def _exec_on_terminal(
    program: bytes,
    argv: list[bytes],
    variables: EncodedVariables,
    slave: int,
    stderr: int | None,
    failing: int,
) -> None:
    try:
        os.login_tty(slave)
        if stderr is not None:
            os.dup2(stderr, 2)
        for number in _IGNORED_BY_PYTHON:
            _signal.signal(number, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
        os.execve(program, argv, variables)
    except OSError as error:
        os.write(failing, b"%d" % (error.errno or 0))
    finally:
        os._exit(1)


def exit_frame(code: int, is_alone: bool, cpu_seconds: float, peak_kib: int) -> bytes:
    """`is_alone` says that the program has left no process."""
    report = b'{"type":"exited","code":%d,"alone":%b,"cpu":%f,"peak":%d}'
    return report % (code, b"true" if is_alone else b"false", cpu_seconds, peak_kib * 1024)
