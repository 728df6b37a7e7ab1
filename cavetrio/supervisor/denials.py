"""Works out what the policy refused, and the YAML that would allow it.

The kernel does not say which paths it refused. So when a call fails, the paths that its exception or its
error messages name are held to the plan. Reading and writing a path that is not there fail alike, so the
words around the complaint must tell which was meant. With no sign of a write, none is suggested.

Whoever reads the denials must learn no more of the host than the tool could. So a path that the tool cannot
look up is judged by its spelling alone.
"""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Literal, NamedTuple

import attrs

from ..errors import CallRefused, SandboxError, ToolFailed
from ..linux.pathnames import is_beneath
from ..policy import hints
from ..policy.access import Verdict, explain_path, explain_unseen, first_unseen, is_scratch
from ..policy.model import Origin
from ..policy.plan import Grant, Plan
from ..wire import layout

if TYPE_CHECKING:
    from .job import Job

Denied = tuple[str, str, str]  # a kind, a target and a hint
Deed = Literal["read", "write", "make folder", "remove", None]

_REFUSALS = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)
_PHRASES = {os.strerror(number).lower(): number for number in _REFUSALS} | {
    "directory nonexistent": errno.ENOENT,  # dash
    "no such file": errno.ENOENT,
    ": not found": errno.ENOENT,
}
_DEEPER = (
    "make the folder in the workspace or, if it holds only output, list its whole path in filesystem.write"
)
_NO_REPOSITORY = b"not a git repository"
_COMPLAINT = re.compile(rb"(?i)permission denied|read-only file|resource busy|" + _NO_REPOSITORY)
_TAIL = 8192  # of a text, the part that is searched
_MOST_PATHS = 16
_REMEMBERED = 256
_QUOTED = re.compile(r"""(?<!\w)['"\u2018`]([^'"\u2019`]+)['"\u2019`]""")
_LINK_TARGET = re.compile(r"(?<=symlink )'[^']*' -> ")  # text for a new link to hold, and no path to reach
_BARE = re.compile(r"(?<= )/[^:()]*[^\s:()](?=: | \(|$)|(?<= )[^\s:()]+(?=: | \(|$)")
_POSSIBLE_PATH = re.compile("/[^\0\ud800-\udc7f\udd00-\udfff]{0,4095}")  # a worker may send any text
_SHELL = re.compile(r"\S*sh: ")
_REMOVING = re.compile(r"(?<![a-z])(remov|unlink|rmdir|rmtree|renam|mov[ei]|replace\()|^(\S*/)?(rm|mv):")
_MAKING_FOLDER = re.compile(r"(?<![a-z])(mkdir|makedirs|create directory)")
_WRITING = re.compile(
    r"(?<![a-z])(creat|writ|touch|lock|chmod|utime|truncat|symlink|save|to_csv|changing)"
    r"""|^(\S*/)?tee:|(, |open\(|mode=)['"]([wax][bt+]*|r[bt]?\+[bt]?)['"]|o_(wronly|rdwr)"""
)
_READING = re.compile(r"(?<![a-z])(read(?!-only)|execute|listdir|scandir)")
_STRING = re.compile(r"""(['"])(?![rwaxbt+]{1,3}\1).*?\1""")  # any but a mode for `open`


class _Complaint(NamedTuple):
    number: int
    path: str
    deed: Deed


def plan_of(job: Job) -> Plan:
    """The job's plan, with hints for its own section of the policy."""
    return job.lane.plan.for_tool(job.name) if job.kind == "call" else job.lane.plan


def from_keeper(plan: Plan, kind: str, target: str) -> Denied:
    """A program may repeat a refused call without end, so its hint is worked out once."""
    if "denials" not in plan.memo:
        plan.memo["denials"] = lru_cache(_REMEMBERED)(partial(_explain_refusal, plan))
    denied: Denied = plan.memo["denials"](kind, target)
    return denied


def _explain_refusal(plan: Plan, kind: str, target: str) -> Denied:
    if kind == "exec":
        return kind, target, hints.exec_hint(plan, None if is_scratch(target) else target)
    if kind == "fork":
        return "exec", "a child process", hints.exec_hint(plan, None)
    if kind == "connect":
        hint = "no rule can allow a host's socket file; serve it on a port, and list that in network.allow"
        return "network", target, hint
    return kind, target, hints.syscall_hint(plan, target)


def from_guard(job: Job, kind: str, path: str, hint: str | None) -> Denied:
    from ..guards import explain_refusal

    return kind, path, hint or explain_refusal(_plan_with_repository(job), kind, path, job.workspace)


def _plan_with_repository(job: Job) -> Plan:
    """A worktree's repository is granted with it."""
    from ..guards import reachable_repository

    plan = plan_of(job)
    if not job.workspace or not (repository := reachable_repository(plan, job.workspace)):
        return plan
    grant = Grant("write" if plan.rules.side_effects else "read", Origin("workspace="))
    return attrs.evolve(plan, grants={**plan.grants, repository: grant})


def from_success(job: Job, stderr: bytes) -> Iterator[Denied]:
    """A program may complain of a guarded file, and go on to succeed without it."""
    if stderr and (job.workspace or job.lane.plan.trees) and _COMPLAINT.search(stderr[-_TAIL:]):
        guards = job.lane.plan.guards
        for denied in from_failure(job, None, (), stderr):
            if denied[1].endswith(".git") or guards.verdict(denied[1]):
                yield denied


def from_failure(
    job: Job, error: SandboxError | None, paths: Iterable[tuple[int, str]], stderr: bytes
) -> Iterator[Denied]:
    """`paths` are the errno and path of each exception that the worker reported."""
    start = os.path.join(job.workspace or layout.WORKSPACE, job.request.get("cwd") or "")
    arguments = [os.fsdecode(each) for each in job.request.get("argv", ())]
    traceback = error.traceback if isinstance(error, ToolFailed) else error.message if error else ""
    code = traceback[-_TAIL:].splitlines()
    reported = islice(paths, _MOST_PATHS)
    complaints = [_Complaint(number, path, _deed_in_traceback(code, path)) for number, path in reported]
    if isinstance(error, CallRefused) and error.code.startswith("cave_sandbox_program_"):
        complaints.append(_Complaint(errno.ENOENT, os.path.join(start, arguments[0]), "read"))
    command = " ".join(arguments)[-_TAIL:]
    complaints += _complaints_in(os.fsdecode(stderr[-_TAIL:]).splitlines(), start, command)
    if job.workspace and _NO_REPOSITORY in stderr[-_TAIL:] + traceback[-_TAIL:].encode(errors="replace"):
        from ..guards import repository_refusal

        if refusal := repository_refusal(_plan_with_repository(job), job.workspace):
            yield "read", *refusal
    for complaint in list(dict.fromkeys(complaints))[-_MOST_PATHS:]:
        if denied := _judge(job, complaint, command):
            yield denied


def _complaints_in(lines: list[str], start: str, command: str) -> Iterator[_Complaint]:
    """Each one such as `cat: /etc/shadow: No such file or directory`."""
    for index, line in enumerate(lines):
        phrase = next((phrase for phrase in _PHRASES if phrase in line.lower()), None)
        if phrase is None or (phrase == ": not found" and not _SHELL.match(line)):  # as of a URL's path
            continue
        number = _PHRASES[phrase]
        if index >= 3 and lines[index - 1] == "Caused by:":  # as Rust programs word it
            line = f"{lines[index - 3]}: {line.strip()}"
        line = _LINK_TARGET.sub("", line)
        names = _QUOTED.findall(line) or [name for name in _BARE.findall(line) if name.lower() not in phrase]
        # Of bare words, the others are the program's name, a line number and the like.
        for name in [name for name in names if "/" in name] or names[-1:]:
            if "Error: [Errno " in line:
                deed = _deed_in_traceback(lines[: index + 1], name)
            elif re.search(rf""">\s*['"]?{re.escape(name)}""", command):
                deed = "write"
            else:
                deed = _deed_in(line.replace(name, "")) or ("read" if _SHELL.match(line) else None)
            yield _Complaint(number, os.path.join(start, name), deed)


def _deed_in_traceback(lines: list[str], path: str) -> Deed:
    """By the innermost frames of the exception that names the path."""
    name = os.path.basename(path)
    end = next((at for at, line in enumerate(lines) if name in line and "[Errno " in line), len(lines))
    frames = [at for at in range(end) if lines[at].startswith('  File "')]
    # `Path.write_text` and its like call an `open` whose mode is a variable: their own name must tell.
    for at in frames[:-3:-1]:
        code = lines[at + 1] if at + 1 < end and lines[at + 1].startswith("    ") else ""
        is_library = "/lib/python" in lines[at] or "<frozen " in lines[at]
        deed = _deed_in(_STRING.sub("", code) + (lines[at].rpartition(",")[2] if is_library else ""))
        if deed or not is_library:
            return deed
    return None


def _deed_in(text: str) -> Deed:
    text = text.lower()
    if _REMOVING.search(text):
        return "remove"
    if _MAKING_FOLDER.search(text):
        return "make folder"
    return "write" if _WRITING.search(text) else "read" if _READING.search(text) else None


def _judge(job: Job, complaint: _Complaint, command: str) -> Denied | None:
    number, path, deed = complaint
    if number not in _REFUSALS or not _POSSIBLE_PATH.fullmatch(path):
        return None
    path = os.path.normpath(path)
    if is_scratch(path) or is_beneath(path, "/proc"):
        return None
    if number == errno.EBUSY:
        deed = "remove"
    elif number == errno.EROFS and deed in (None, "read"):
        deed = "write"
    plan, complaint = (
        _plan_with_repository(job) if job.workspace else plan_of(job),
        _Complaint(number, path, deed),
    )
    # At the landlock level, a tool can `stat` any path for itself.
    if job.lane.level.name == "namespaces" and (unseen := first_unseen(plan, path, job.workspace)):
        return _judge_unseen(plan, complaint, unseen, command)
    return _judge_seen(plan, job.workspace, complaint)


def _judge_unseen(plan: Plan, complaint: _Complaint, unseen: str, command: str) -> Denied | None:
    number, path, deed = complaint
    if is_scratch(unseen) or is_beneath(unseen, "/proc"):
        return None
    if deed in (None, "read"):
        hint = explain_unseen(plan, "read", unseen).hint
        return "read", path, hint + "  # if the host has it" * hints.is_rule(hint)
    if deed == "make folder" and number == errno.EROFS:
        # `mkdir -p` stops at the first folder that the sandbox lacks, which may be as wide as /home.
        if not (wanted := re.search(rf"""{re.escape(path)}(/[^\s'";&|]+|(?=[\s'";&|]|$))""", command)):
            return "write", path, _DEEPER
        path = unseen = os.path.normpath(wanted[0])
    verdict = explain_unseen(plan, "write", unseen)
    if deed == "make folder":
        return "write", path, _folder_hint(plan, unseen, verdict, by_spelling=True)
    names_a_folder = deed == "write" and hints.is_rule(verdict.hint)
    return "write", path, verdict.hint + "  # or the file alone, if the host has it" * names_a_folder


def _folder_hint(plan: Plan, folder: str, verdict: Verdict, *, by_spelling: bool) -> str:
    """Where the folder above cannot be granted, the new one may be: the sandbox makes it as it opens."""
    if hints.is_rule(verdict.hint) or plan.guards.scope_at(folder, True).verdict:
        return verdict.hint
    return hints.path_hint(plan, "write", folder, folder, by_spelling=by_spelling)


def _judge_seen(plan: Plan, workspace: str | None, complaint: _Complaint) -> Denied | None:
    number, path, deed = complaint
    reading, exists = explain_path(plan, "read", path, workspace), os.path.exists(path)
    if number == errno.ENOENT and (reading.allowed or not exists):
        return None  # it really is missing
    if deed is None and number != errno.ENOENT and (reading.allowed or not exists):
        deed = None if _is_closed_by_its_mode(path) else "write"
    if deed in (None, "read"):
        return ("read", path, reading.hint) if exists and not reading.allowed else None
    writing = explain_path(plan, "write", path, workspace, by_name=deed == "remove")
    if writing.allowed:
        return None
    is_new_folder = deed == "make folder" and not exists
    return (
        "write",
        path,
        _folder_hint(plan, path, writing, by_spelling=False) if is_new_folder else writing.hint,
    )


def _is_closed_by_its_mode(path: str) -> bool:
    try:
        return not os.stat(path).st_mode & stat.S_IRUSR
    except OSError:
        return False
