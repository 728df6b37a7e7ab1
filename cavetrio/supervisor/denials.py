"""Works out what the policy refused, and the YAML that would allow it.

The kernel does not say which paths it refused. So when a call fails, the paths that its exception or its
error messages name are held to the plan.
"""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterable, Iterator

from ..policy.access import exec_hint, explain_path, is_private
from ..policy.paths import is_beneath
from ..policy.plan import Plan
from ..policy.syscalls import syscall_hint
from ..wire import layout

_REFUSALS = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)
_PHRASES = {os.strerror(number).lower(): number for number in _REFUSALS} | {
    "directory nonexistent": errno.ENOENT,  # dash
    "no such file": errno.ENOENT,
}
_STDERR_TAIL = 8192
_MOST_PATHS = 16
_PATH = re.compile(r"""['"\u2018`]([^'"\u2019\n]+)['"\u2019]|([^\s:'"()]+)(?=: | \(|$)""")
_WRITING = re.compile(r"\b(creat|writ|touch|mkdir|remov|lock|renam|move)", re.IGNORECASE)


def from_keeper(plan: Plan, kind: str, target: str) -> tuple[str, str, str]:
    if kind == "exec":
        return kind, target, exec_hint(plan, target)
    if kind == "fork":
        return "exec", "a child process", exec_hint(plan, None)
    if kind == "connect":
        return (
            "network",
            target,
            "no rule can allow a host's socket file; serve it on a port, and list that in network.allow",
        )
    return kind, target, syscall_hint(target)


def paths_in_messages(stderr: bytes, start: str) -> Iterator[tuple[int, str]]:
    """The errno and path of each complaint such as `cat: /etc/shadow: No such file or directory`."""
    for line in os.fsdecode(stderr[-_STDERR_TAIL:]).splitlines():
        number = next((number for phrase, number in _PHRASES.items() if phrase in line.lower()), None)
        if number is None:
            continue
        is_writing = number == errno.ENOENT and _WRITING.search(_PATH.sub("", line))
        for match in _PATH.finditer(line):
            name = match[1] or match[2]
            # The first word is the program's own name, and a bare word is a path only if it was refused.
            if match.start() and ("/" in name or number != errno.ENOENT):
                yield errno.EROFS if is_writing else number, os.path.join(start, name)


def from_paths(
    plan: Plan, workspace: str | None, paths: Iterable[tuple[int, str]]
) -> Iterator[tuple[str, str, str]]:
    for number, path in list(dict.fromkeys(paths))[-_MOST_PATHS:]:
        if number not in _REFUSALS or "\0" in path or not path.startswith("/"):
            continue
        path = os.path.normpath(path)
        if is_beneath(path, layout.SCRATCH) or is_beneath(path, "/proc"):
            continue
        if is_private(plan, path) and not _is_the_hosts(path):
            continue  # the call's own /tmp: the file really is missing
        reading = explain_path(plan, "read", path, workspace)
        # A new file in a folder that is not there fails as a missing file does.
        is_new = number == errno.ENOENT and not os.path.lexists(path) and not reading.allowed
        if number in (errno.EROFS, errno.EBUSY) or (reading.allowed and number != errno.ENOENT):
            if not (writing := explain_path(plan, "write", path, workspace)).allowed:
                yield "write", path, writing.hint
        elif is_new and os.path.isdir(os.path.dirname(path)):
            yield "write", path, explain_path(plan, "write", path, workspace).hint
        elif not reading.allowed:
            yield "read", path, reading.hint


def _is_the_hosts(path: str) -> bool:
    folder = os.path.dirname(path)
    return os.path.lexists(path) or (folder not in layout.SHARED_FOLDERS and os.path.isdir(folder))
