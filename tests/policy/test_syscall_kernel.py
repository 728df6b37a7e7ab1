"""The compiled filter on the real kernel."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pyseccomp
import pytest

from cavetrio.policy.language.model import Condition, Rule, Rules, SyscallRule
from cavetrio.policy.syscalls.checks import MAX_CONDITIONS, explain_syscall
from cavetrio.policy.syscalls.clauses import Decisions
from cavetrio.policy.syscalls.seccomp_filter import compile_filter, worker_filter
from cavetrio.policy.syscalls.table import CALLS, GROUPS, SHARED_NUMBERS
from tests.policy import syscall_harness

NUMBERS = {name: SHARED_NUMBERS.get(name) or pyseccomp.resolve_syscall(0, name) for name in CALLS}
NATIVE = {name: number for name, number in NUMBERS.items() if number >= 0}
HIGH = 1 << 32
# CLONE_PTRACE, CLONE_PARENT, CLONE_NEWNS, CLONE_UNTRACED and the other namespaces
FORBIDDEN_FLAGS = (0x2000, 0x8000, 0x20000, 0x800000, *(1 << bit for bit in range(25, 31)))


def harness(programs, cwd=None, **job):
    return subprocess.run(
        [sys.executable, "-IS", syscall_harness.__file__],
        input=json.dumps({"programs": [program.hex() for program in programs], **job}),
        capture_output=True,
        text=True,
        cwd=cwd,
        env={"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(cwd)},
    )


def report(*args, **job):
    done = harness(*args, **job)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def walk(rules, calls, *, in_worker=True):
    """For each (number, args): "allow", the errno of a quiet refusal, or the keeper's entry for it."""
    compiled = compile_filter(rules)
    programs = [compiled.program, worker_filter()] if in_worker else [compiled.program]
    calls = [(number, [*args, 0, 0, 0, 0, 0, 0][:6]) for number, args in calls]
    allowed, notified = (report(programs, calls=calls, hear=hear) for hear in ("allowed", "notified"))
    return [
        "allow"
        if first == syscall_harness.HEARD
        else compiled.notified.get(number, "unknown")
        if second == syscall_harness.HEARD
        else second
        for (number, _), first, second in zip(calls, allowed, notified, strict=True)
    ]


def telling_arguments(rules, name):
    """Zeroes, and for each clause, arguments on and around its conditions."""
    yield []
    for clause in Decisions(rules).clauses(CALLS[name]):
        base = [0] * 6
        for test in clause.conditions:
            base[test.index] = test.mask if test.operator == "!=" else test.value
        for test in clause.conditions:
            value = test.value
            for near in (value - 1, value, value + 1, value ^ HIGH, test.mask & -test.mask, test.mask):
                yield [near % 2**64 if index == test.index else other for index, other in enumerate(base)]


CUSTOM = Rules(
    subprocesses=(Rule("git"),),
    allow_syscalls=(
        SyscallRule("@aio"),
        SyscallRule("personality", (Condition(0, "==", -1),)),
        SyscallRule("mbind", (Condition(1, "<=", 3 * HIGH + 7),)),
    ),
    deny_syscalls=(
        SyscallRule("@file-watch"),
        SyscallRule("io_cancel"),
        SyscallRule("fchmodat2"),
        SyscallRule("socket", (Condition(0, "==", 10),)),
        SyscallRule("connect", (Condition(0, "==", 77),)),
        SyscallRule("execveat", (Condition(4, "==", 0x1000, 0x1000),)),
        SyscallRule("ftruncate", (Condition(0, "!=", 3), Condition(1, ">", HIGH + 5))),
    ),
)


@pytest.mark.parametrize(
    "rules", [Rules(), Rules(subprocesses=True), CUSTOM], ids=["default", "sub", "custom"]
)
def test_explain_agrees_with_the_kernel_call_by_call(rules):
    calls = [(name, args) for name in NATIVE for args in telling_arguments(rules, name)]
    seen = walk(rules, [(NATIVE[name], args) for name, args in calls])
    keeper_permits = {"connect", "broker", "exec"} if rules.subprocesses else {"connect", "broker"}
    for (name, args), outcome in zip(calls, seen, strict=True):
        assert outcome != "unknown", name
        if isinstance(outcome, tuple):
            assert outcome[0] == name
        permitted = outcome == "allow" or (isinstance(outcome, tuple) and outcome[1] in keeper_permits)
        assert explain_syscall(rules, name, args)[0] == permitted, (name, args, outcome)


def test_numbers_outside_the_table_go_to_the_keeper():
    # The kernel keeps 335 and 336, its own probe trampolines, away from every filter.
    numbers = sorted({*range(600), 0x3FFFFFFF} - {*NATIVE.values(), 335, 336})
    assert set(walk(Rules(), [(number, []) for number in numbers])) == {"unknown"}


def refused(name, code=errno.EPERM):
    return name, "syscall", code


def test_what_the_promises_rest_on():
    expected = [
        ("clone", [0x3D0F00], "allow"),  # a thread
        ("clone", [signal.SIGCHLD], ("clone", "fork", errno.EPERM)),
        *(("clone", [flag | 0x3D0F00], errno.EPERM) for flag in FORBIDDEN_FLAGS),
        *(("clone", [flag | signal.SIGCHLD], errno.EPERM) for flag in FORBIDDEN_FLAGS),
        ("execve", [], ("execve", "exec", errno.EPERM)),
        ("connect", [], ("connect", "connect", errno.EPERM)),
        *((name, [], errno.ENOSYS) for name in ("clone3", "io_uring_setup", "memfd_create", "openat2")),
        ("fallocate", [], errno.EOPNOTSUPP),
        ("setns", [], errno.EPERM),
        *((name, [], refused(name)) for name in ("ptrace", "mount", "unshare", "bpf", "keyctl", "shmget")),
        *(("socket", args, "allow") for args in ([1, 1], [1, 0x80005], [2, 1, 6], [10, 0x802], [16, 3])),
        *((name, [1, kind], errno.EAFNOSUPPORT) for name in ("socket", "socketpair") for kind in (2, 3)),
        *(
            ("socket", args, refused("socket", errno.EAFNOSUPPORT))
            for args in ([40, 1], [17, 3], [38, 5], [2, 3], [2, 1, 262], [10, 1, 132], [2, 5], [16, 3, 15])
        ),
        ("sendto", [3, 0, 0, 0x4000], "allow"),
        ("sendto", [3, 0, 0, 0x20004000], errno.EOPNOTSUPP),
        *(("ioctl", [0, request], "allow") for request in (0x5401, 0x541B, 0x8912, 0xFFFFFFFF80045430)),
        *(
            ("ioctl", [0, request], refused("ioctl", errno.ENOTTY))
            for request in (0x5412, HIGH | 0x5412, 0x541C, 0x5423, 0x40086602, 0x40305828, 0xC0045877)
        ),
        ("fchmod", [3, 0o775], "allow"),
        ("fchmod", [3, 0o2775], ("fchmod", "broker", errno.EPERM)),
        ("fchmod", [3, 0o4755], errno.EPERM),
        ("fchmodat2", [3, 0, 0o4755], errno.EPERM),
        ("openat", [3, 0, os.O_RDONLY, 0o6755], "allow"),
        ("openat", [3, 0, os.O_CREAT, 0o755], "allow"),
        ("openat", [3, 0, os.O_CREAT, 0o2755], refused("openat")),
        ("openat", [3, 0, os.O_TMPFILE, 0o4755], refused("openat")),
        ("prlimit64", [0, 7, 1], "allow"),
        ("prlimit64", [HIGH | 1, 7, HIGH], refused("prlimit64")),
        ("seccomp", [1, 1], "allow"),
        ("seccomp", [1, 9], refused("seccomp")),
    ]
    seen = walk(Rules(), [(NATIVE[name], args) for name, args, _ in expected])
    assert [
        (name, args, outcome) for (name, args, _), outcome in zip(expected, seen, strict=True)
    ] == expected


def test_the_template_keeps_setns_even_if_the_policy_denies_it():
    rules = Rules(deny_syscalls=(SyscallRule("@namespaces"),))
    assert walk(rules, [(NATIVE["setns"], [])], in_worker=False) == ["allow"]


def test_the_kernel_takes_the_largest_policy():
    conditions = [Condition(1, "<", HIGH + step) for step in range(MAX_CONDITIONS)]
    rules = Rules(deny_syscalls=tuple(SyscallRule("ftruncate", (condition,)) for condition in conditions))
    calls = [(NATIVE["ftruncate"], [3, HIGH + MAX_CONDITIONS - less]) for less in (1, 2)]
    assert walk(rules, calls) == ["allow", refused("ftruncate")]


if os.uname().machine == "x86_64":

    def test_an_x32_call_kills_the_process():
        calls = [(0x40000000 | NATIVE["getpid"], [0] * 6)]
        done = harness([compile_filter(Rules()).program], calls=calls, hear="notified")
        assert done.returncode == -signal.SIGSYS


def run_script(script, folder):
    compiled = compile_filter(Rules(subprocesses=True))
    return report([compiled.program], cwd=folder, notified=dict(compiled.notified), script=script)


PYTHON = """
import asyncio, multiprocessing, os, pty, shutil, socket, sqlite3
with multiprocessing.get_context("forkserver").Pool(1) as pool:
    assert pool.apply(abs, [-1]) == 1
asyncio.run(asyncio.to_thread(shutil.copytree, "a", "b"))
assert os.isatty(pty.openpty()[1]) and socket.if_nametoindex("lo")
server = socket.create_server(("127.0.0.1", 0))
socket.create_connection(server.getsockname()).sendall(b"x")
sqlite3.connect("db").executescript("pragma journal_mode=wal; create table t(x)")
"""


@pytest.mark.parametrize(
    "script",
    [
        "cat <(seq 3) | sort -r >f; mkfifo p; mkdir -m 2775 a; mv f a; cp -a a b; tar c b | tar xp -C a",
        "git init -q --shared; touch f; git add f; git -c user.name=t -c user.email=t@t.test commit -m f",
        "echo 'int main(){}' >m.c; make m; ./m",
        """node -e 'require("child_process").execSync("true"); new WebAssembly.Memory({initial: 1})'""",
        f"mkdir a; touch a/f; python -c '{PYTHON}'",
    ],
    ids=["shell", "git", "make", "node", "python"],
)
def test_ordinary_programs_meet_no_denial(script, tmp_path):
    seen = run_script(script, tmp_path)
    assert (seen["status"], seen["refused"]) == (0, []), seen["output"]


def test_a_refused_program_fails_with_a_denial(tmp_path):
    seen = run_script("perl -e 'sysopen F, $_, 65, oct or die for qw(0700 4700)'", tmp_path)
    assert seen["status"] != 0
    assert [name for name, *_ in seen["refused"]] == ["openat"]
    assert os.listdir(tmp_path) == ["0700"]


def test_python_lives_on_the_needed_calls_alone():
    optional = (SyscallRule(group) for group, calls in GROUPS.items() if calls[0].standing == "allowed")
    code = """
import os, runpy, sys
runpy.run_path(sys.argv[1])["load"](bytes.fromhex(sys.argv[2]))
import decimal, socket, threading
ours, theirs = socket.socketpair()
if os.fork() == 0:
    threading.Thread(target=socket.socket(fileno=theirs.detach()).sendall, args=[b"alive"]).start()
else:
    os.wait()
    print(ours.recv(5), os.access("/", os.F_OK))
"""
    program = compile_filter(Rules(subprocesses=True, deny_syscalls=tuple(optional))).program
    command = [sys.executable, "-IS", "-c", code, syscall_harness.__file__, program.hex()]
    assert subprocess.run(command, capture_output=True, timeout=20).stdout == b"b'alive' False\n"
