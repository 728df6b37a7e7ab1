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

import attrs

from ...errors import CallRefused, SandboxError, ToolFailed
from ...linux.pathnames import is_beneath
from ...policy.compiling.guards import is_default_secret
from ...policy.compiling.plan import Grant, Plan
from ...policy.explaining import hints
from ...policy.explaining.access import Verdict, explain_path, explain_unseen, first_unseen, is_scratch
from ...policy.explaining.toolchain_hints import hint_for_program
from ...policy.language.model import Origin
from ...wire.layout import SHARED_FOLDERS
from ...workspace import place
from ..request import Command, FileOperation, Request, ShellLine
from .complaints import (
    REFUSALS,
    Complaint,
    Deed,
    complaints_in,
    databases_in,
    deed_in_traceback,
    folders_entered,
    is_database,
    missing_commands,
    settings_in,
    sqlite_has_failed,
)
from .virtual_environments import environments_in

Denied = tuple[str, str, str]  # a kind, a target and a hint

_DEEPER = (
    "make the folder in the workspace or, if it holds only output, list its whole path in filesystem.write"
)
_IF_THERE = "  # if the host has it"
_A_SECRET = "this shows a secret; or else pass just the settings that are needed, in env"
_ELSEWHERE = "it is hidden as a secret. To show it, list its full path in filesystem.read."
_NO_PERMISSION = b"Permission denied"
_NO_REPOSITORY = b"not a git repository"
_COMPLAINT = re.compile(rb"(?i)permission denied|read-only file|resource busy|" + _NO_REPOSITORY)
_DEEDS: dict[str, Deed] = {"write": "write", "mkdir": "make folder", "move": "remove", "remove": "remove"}
_PYTHON_ALONE = re.compile(r'\["([^"]+)/bin/python[^"/]*"\]')
_TAIL = 8192  # of a text, the part that is searched
_MOST_PATHS = 16
_REMEMBERED = 256
_POSSIBLE_PATH = re.compile("/[^\0\ud800-\udc7f\udd00-\udfff]{0,4095}")  # a worker may send any text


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
    if kind == "udp":
        return (
            "network",
            target,
            "no rule can allow UDP, but for name look-ups and a call's own sockets; use TCP",
        )
    if kind == "untraced":
        is_private = any(is_beneath(target, folder) for folder in SHARED_FOLDERS)
        other_way = "use $TMPDIR" if is_private else "take the executable bit off the hidden files"
        hint = f"at the landlock level this needs `ptrace`, which this host refuses; allow it, or {other_way}"
        return "exec", target, hint
    if kind == "connect":
        hint = "no rule can allow a host's socket file; serve it on a port, and list that in network.allow"
        return "network", target, hint
    return kind, target, hints.syscall_hint(plan, target)


def from_guard(request: Request, kind: str, path: str, hint: str | None) -> Denied:
    from ...workspace.guards import explain_refusal

    hint = hint or explain_refusal(_plan_with_repository(request), kind, path, request.workspace.host_path)
    return _with_caution(request.plan, (kind, path, hint))


def _plan_with_repository(request: Request) -> Plan:
    return with_repository(request.plan, request.workspace.host_path)


def with_repository(plan: Plan, workspace: str | None) -> Plan:
    """The plan with the repository of a worktree, which is granted along with it."""
    if not (repository := place(plan, workspace).repository):
        return plan
    grant = Grant("write" if plan.rules.side_effects else "read", Origin("workspace="))
    return attrs.evolve(plan, grants={**plan.grants, repository: grant})


def from_file_operation(request: FileOperation, number: int) -> list[Denied]:
    deed = _DEEDS.get(request.operation, "read")
    paths = [request.path, *([str(request.argument)] if request.operation == "move" else [])]
    complaints = (Complaint(number, os.path.join(request.workspace.directory, path), deed) for path in paths)
    return [denied for complaint in complaints if (denied := _judge(request, complaint, ""))]


def complaints_of(request: Request, stdout: bytes, stderr: bytes, *, has_failed: bool) -> bytes:
    """The output that holds a request's error messages."""
    is_merged = stdout and any("2>&1" in each or "|&" in each for each in request.clues(_TAIL).arguments)
    if is_merged:
        return stdout[-_TAIL:] + b"\n" + stderr[-_TAIL:]
    if has_failed and _NO_PERMISSION in stdout[-_TAIL:]:  # Maven and pytest report on stdout
        lines = (line for line in stdout[-_TAIL:].splitlines() if _NO_PERMISSION in line)
        return b"\n".join([*lines, stderr[-_TAIL:]])
    return stderr


def from_success(request: Request, stderr: bytes) -> Iterator[Denied]:
    """A program may complain of a guarded file, and go on to succeed without it."""
    if stderr and (request.workspace.host_path or request.plan.trees) and _COMPLAINT.search(stderr[-_TAIL:]):
        guards = request.plan.guards
        for denied in from_failure(request, None, (), stderr):
            if denied[1].endswith(".git") or guards.verdict(os.path.join("/", denied[1])):
                yield denied
    if b"not found" in stderr[-_TAIL:]:  # as in a pipeline
        yield from _missing_programs(request, missing_commands(os.fsdecode(stderr[-_TAIL:])))


def from_environments(request: Request) -> Iterator[Denied]:
    """The virtual environments that a command may have used, and whose interpreter it cannot read."""
    workspace = request.workspace.host_path
    sees_the_host = workspace or request.plan.rules.read or request.plan.rules.write
    if not (sees_the_host and isinstance(request, Command | ShellLine)):
        return
    cwd, arguments, _ = request.clues(_TAIL)
    search_path = request.env.get("PATH") or dict(request.plan.rules.env).get("PATH", "")
    command = f"{' '.join(arguments)[-_TAIL:]} {search_path[:_TAIL]}:"
    for folder in environments_in(command, os.path.join(request.workspace.directory, cwd)):
        mark, python = f"{folder}/pyvenv.cfg", f"{folder}/bin/python"
        is_one = _POSSIBLE_PATH.fullmatch(mark) and os.path.isfile(mark)
        if not is_one or not explain_path(request.plan, "read", mark, workspace).allowed:
            continue
        unseen = first_unseen(request.plan, python, workspace)
        if unseen and (denied := _judge(request, Complaint(errno.ENOENT, unseen, "read"), "")):
            hint = _PYTHON_ALONE.sub(r'["\1/bin", "\1/lib"]', denied[2])
            yield (
                "read",
                python,
                _with_remark(hint, "for the Python that this virtual environment was made from"),
            )


def _with_remark(hint: str, remark: str) -> str:
    """Add a YAML comment to a rule. Advice stays as it is."""
    if not hints.is_rule(hint):
        return hint
    return f"{hint}, {remark}" if hint.endswith(_IF_THERE) else f"{hint}  # {remark}"


def _with_caution(plan: Plan, denied: Denied) -> Denied:
    """Say so, if the rule that a hint proposes may show a secret."""
    kind, path, hint = denied
    if kind == "read" and is_default_secret(path):
        return kind, path, _with_remark(hint, _A_SECRET)
    if kind == "read" and (
        '"/etc/' in hint or any(is_beneath(path, each.folder) for each in plan.toolchains)
    ):
        return kind, path, _with_remark(hint, "unless it holds a password")
    return denied


def _missing_programs(request: Request, names: Iterable[str]) -> Iterator[Denied]:
    for name in list(dict.fromkeys(names))[-_MOST_PATHS:]:
        if _POSSIBLE_PATH.fullmatch(f"/{name}") and (hint := hint_for_program(request.plan, name)):
            yield "exec", name, hint


def from_failure(
    request: Request, error: SandboxError | None, paths: Iterable[tuple[int, str]], stderr: bytes
) -> Iterator[Denied]:
    """`paths` are the errno and path of each exception that the worker reported."""
    cwd, arguments, text = request.clues(_TAIL)
    start = os.path.join(request.workspace.directory, cwd)
    traceback = error.traceback if isinstance(error, ToolFailed) else error.message if error else ""
    code = traceback[-_TAIL:].splitlines()
    reported = islice(paths, _MOST_PATHS)
    complaints = [Complaint(number, path, deed_in_traceback(code, path)) for number, path in reported]
    if isinstance(error, CallRefused) and error.code.startswith("cave_sandbox_program_"):
        complaints.append(Complaint(errno.ENOENT, os.path.join(start, arguments[0]), "read"))
    command = " ".join(arguments)[-_TAIL:]
    if isinstance(error, ToolFailed) and not complaints:  # native libraries give the path only in the message
        complaints += complaints_in(code, start, command)
    printed = os.fsdecode(stderr[-_TAIL:])
    complaints += complaints_in(printed.splitlines(), start, command)
    named = {os.path.normpath(each.path) for each in complaints}
    complaints += (each for each in settings_in(printed.splitlines()) if each.path not in named)
    if sqlite_has_failed(report := f"{traceback[-_TAIL:]}\n{printed}"):
        texts = [text, *arguments, *command.split(), report]
        databases = databases_in(texts, start) or filter(is_database, request.plan.grants)
        complaints += [Complaint(errno.EACCES, path, "use database") for path in databases]
    workspace = request.workspace.host_path
    if workspace and _NO_REPOSITORY in stderr[-_TAIL:] + traceback[-_TAIL:].encode(errors="replace"):
        from ...workspace.guards import repository_refusal

        if refusal := repository_refusal(_plan_with_repository(request), workspace):
            yield "read", *refusal
    yield from _missing_programs(request, [*missing_commands(printed), *_bare_names(complaints, start)])
    for complaint in list(dict.fromkeys(complaints))[-_MOST_PATHS:]:
        hidden = _hidden_elsewhere(request, complaint, start, command)
        if denied := hidden or _judge(request, complaint, command):
            yield _with_caution(request.plan, denied)


def _bare_names(complaints: Iterable[Complaint], start: str) -> Iterator[str]:
    """The missing names that had no folder, and so may have been looked up on PATH."""
    for number, path, _ in complaints:
        folder, name = os.path.split(path)
        # At the landlock level, a temporary workspace has another path than `start`.
        if number == errno.ENOENT and (folder == os.path.normpath(start) or is_scratch(folder)):
            yield name


def _hidden_elsewhere(request: Request, complaint: Complaint, start: str, command: str) -> Denied | None:
    """The denial of a secret that was named from another folder than the one in which the command started."""
    number, path, deed = complaint
    if number != errno.EACCES or deed not in (None, "read") or not _POSSIBLE_PATH.fullmatch(path):
        return None
    workspace, name = request.workspace.host_path, os.path.relpath(path, start)
    if not workspace or not path.startswith(start) or not is_default_secret(name):
        return None
    for folder in (start, *folders_entered(command, start)):
        meant = os.path.normpath(os.path.join(folder, name))
        if not _POSSIBLE_PATH.fullmatch(meant) or first_unseen(request.plan, meant, workspace):
            return None
        if os.path.lexists(meant):
            return _judge(request, Complaint(number, meant, deed), command)
    return "read", name, _ELSEWHERE


def _judge(request: Request, complaint: Complaint, command: str) -> Denied | None:
    number, path, deed = complaint
    if number not in REFUSALS or not _POSSIBLE_PATH.fullmatch(path):
        return None
    path = os.path.normpath(path)
    if is_scratch(path) or is_beneath(path, "/proc"):
        return None
    if number == errno.EBUSY:
        deed = "remove"
    elif number == errno.EROFS and deed in (None, "read"):
        deed = "write"
    plan, workspace = _plan_with_repository(request), request.workspace.host_path
    complaint = Complaint(number, path, deed)
    # At the landlock level, a tool can `stat` any path for itself.
    if request.level == "namespaces" and (unseen := first_unseen(plan, path, workspace)):
        return _judge_unseen(plan, complaint, unseen, command)
    return _judge_seen(plan, workspace, complaint)


def _judge_unseen(plan: Plan, complaint: Complaint, unseen: str, command: str) -> Denied | None:
    number, path, deed = complaint
    if is_scratch(unseen) or is_beneath(unseen, "/proc"):
        return None
    if deed == "fill folder":
        return "write", path, explain_unseen(plan, "write", f"{unseen}/file").hint
    if deed in (None, "read", "use database"):
        hint = explain_unseen(plan, "read", unseen).hint
        return (
            "read",
            path,
            hint + _IF_THERE * (hints.is_rule(hint) and "filesystem: " in hint),
        )
    if deed == "make folder" and number == errno.EROFS:
        # `mkdir -p` stops at the first folder that the sandbox lacks, which may be as wide as /home.
        if not (wanted := re.search(rf"""{re.escape(path)}(/[^\s'";&|]+|(?=[\s'";&|]|$))""", command)):
            return "write", path, _DEEPER
        path = unseen = os.path.normpath(wanted[0])
    verdict = explain_unseen(plan, "write", unseen)
    if deed == "make folder":
        return "write", path, _folder_hint(plan, unseen, verdict, by_spelling=True)
    names_a_folder = deed == "write" and hints.is_rule(verdict.hint) and not is_database(path)
    return "write", path, verdict.hint + "  # or the file alone, if the host has it" * names_a_folder


def _folder_hint(plan: Plan, folder: str, verdict: Verdict, *, by_spelling: bool) -> str:
    """Where the folder above cannot be granted, the new one may be: the sandbox makes it as it opens."""
    if hints.is_rule(verdict.hint) or plan.guards.scope_at(folder, True).verdict:
        return verdict.hint
    return hints.path_hint(plan, "write", folder, folder, by_spelling=by_spelling)


def _judge_seen(plan: Plan, workspace: str | None, complaint: Complaint) -> Denied | None:
    number, path, deed = complaint
    reading, exists = explain_path(plan, "read", path, workspace), os.path.exists(path)
    if number == errno.ENOENT and (reading.allowed or not exists):
        return None  # it really is missing
    if deed == "use database":
        deed = "read" if exists and not reading.allowed else "write"
    if deed is None and number != errno.ENOENT and (reading.allowed or not exists):
        deed = None if _is_closed_by_its_mode(path) else "write"
    if deed in (None, "read"):
        return ("read", path, reading.hint) if exists and not reading.allowed else None
    # A database makes a journal beside its file.
    writing = explain_path(plan, "write", path, workspace, by_name=deed == "remove" or is_database(path))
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
