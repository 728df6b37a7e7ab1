"""Marks that tell processes apart, and that a process can neither shed nor keep from its children.

They are the two values of its limit on file locks, which the kernel passes on and otherwise ignores, and
which the seccomp filter will not let it change.
"""

from __future__ import annotations

import resource

RLIMIT_LOCKS = 10


def cell_mark(pid: int) -> int:
    """Which cell it is in, at the landlock level. 0 for a process that has gone, or is another user's."""
    return _limits_of(pid)[1]


def job_mark(pid: int) -> int:
    """Which of a session's jobs has started it. 0 as for `cell_mark`."""
    return _limits_of(pid)[0]


def set_job_mark(pid: int, job: int) -> None:
    resource.prlimit(pid, RLIMIT_LOCKS, (job, resource.prlimit(pid, RLIMIT_LOCKS)[1]))


def _limits_of(pid: int) -> tuple[int, int]:
    try:
        return resource.prlimit(pid, RLIMIT_LOCKS) if pid > 0 else (0, 0)
    except OSError:
        return 0, 0
