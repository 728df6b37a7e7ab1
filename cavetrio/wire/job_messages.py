"""The messages about a session's jobs: those to and from its cell, and then those to its launcher.

A job is one command, shell line, process or file operation, with all that it starts.
"""

from __future__ import annotations

from .cell_messages import Figures, LimitPassed, Paused
from .message import Message

# Where the launcher holds the pipes that the shell opens for each line's stdout and stderr.
SHELL_PIPES = (60, 61)
DROP_THE_LINE = 62  # the signal that the shell traps


class KeepJobs(Message):
    """From now until `End`, the cell's worker is a launcher, and its limits are held job by job."""


class BeginJob(Message):
    """A job starts. Past its deadline, by `time.monotonic`, it is frozen."""

    job: int
    deadline: float
    shell: int  # the pid of the shell, which lasts from job to job, or 0


class ResumeJob(Message):
    """Let a frozen job go on until a new deadline."""

    job: int
    deadline: float


class FinishJob(Message):
    """The job has its result, and what it left running has no deadline. With `measure`, it is answered."""

    job: int
    measure: bool


class KillJob(Message):
    """Kill all that the job has started, but for the shell."""

    job: int


class JobMeasured(Figures):
    """The answer to `FinishJob` or `KillJob`."""

    job: int


class JobOverLimit(LimitPassed):
    """The job has caused a limit to be passed, and has been killed."""

    job: int


class JobPaused(Paused):
    """The job has been frozen at its deadline."""

    job: int


# Each order to the launcher comes with a channel of its own, on which it is answered as a worker would.


class StartProgram(Message):
    """Start a program. After the channel come stdout, stderr and any stdin, or else stdin alone."""

    argv: list[bytes]
    cwd: str | None
    env: dict[str, str]
    files: dict[str, bytes]
    terminal: tuple[int, int] | None  # rows and columns of one that is to be its stdin and stdout
    keeps_stderr: bool  # rather than that terminal too
    sends_handles: bool  # its pidfd, and the terminal's other end


class OperateOnFile(Message):
    """Have a child do one file operation, and exit with its errno. With a socket for the data."""

    operation: str
    path: str
    argument: str | int | bool | None


class PrepareLine(Message):
    """Write a shell line's files. If two pipes come after the channel, hold them at `SHELL_PIPES`."""

    files: dict[str, bytes]


class ConnectTo(Message):
    """Start a connection within the session, and send its socket."""

    host: str
    port: int
