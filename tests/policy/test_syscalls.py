"""Checking, explaining and comparing system call rules."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cavetrio.policy.language.loader import load_policy
from cavetrio.policy.language.model import Condition, Origin, Rules, SyscallRule
from cavetrio.policy.syscalls.checks import (
    MAX_CONDITIONS,
    explain_syscall,
    syscall_hint,
    syscall_problems,
    syscall_widenings,
)
from cavetrio.policy.syscalls.conditions import all_hold, can_hold
from cavetrio.policy.syscalls.table import CALLS, GROUPS

MANUAL = Path(__file__).parents[2] / "docs/syscalls.md"
HERE = Origin("policy.yaml", 3, 11)


def rule(name, *conditions):
    return SyscallRule(name, tuple(Condition(*condition) for condition in conditions), HERE)


def allowing(*rules):
    return Rules(allow_syscalls=rules)


def denying(*rules):
    return Rules(deny_syscalls=rules)


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        (allowing(rule("sched_setatr")), "Did you mean `sched_setattr`?"),
        (denying(rule("MKDIR")), "Did you mean `mkdir`?"),
        (denying(rule("sockets")), "Did you mean `@sockets`?"),
        (denying(rule("@zzzzzzzz")), "The groups are @core, "),
        (allowing(rule("io_uring_setup")), "cannot be allowed: it works unseen by the filter"),
        (allowing(rule("@ipc")), "`shmget`, which is in @ipc, cannot be allowed"),
        (allowing(rule("setns")), "cannot be allowed"),
        (allowing(rule("execve")), "set `subprocesses`"),
        (allowing(rule("connect")), "set `network.allow`"),
        (allowing(rule("ioctl", (1, "==", 0x5412))), "limits that no rule lifts"),
        (allowing(rule("socket")), "limits that no rule lifts"),
        (allowing(rule("kill", (1, "==", 15))), "would restrict nothing"),
        (denying(rule("write")), "the worker needs it"),
        (denying(rule("write", (0, ">=", 0))), "the worker needs it"),
        (denying(rule("@core")), "the worker needs it"),
        (denying(rule("@signals", (0, "==", 1))), "Put the conditions on single calls"),
        (denying(rule("ptrace", (0, "==", 1))), "refused whatever its arguments"),
        (denying(rule("write", (3, "==", 1))), "has no argument 3"),
        (denying(rule("kill", (-1, "==", 1))), "has no argument -1"),
        (denying(rule("kill", (0, "!=", 1, 3))), "takes no mask"),
        (denying(rule("kill", (0, "<", -1))), "compared as unsigned"),
        (denying(rule("kill", (0, "<", 2**64 - 1))), "compared as unsigned"),
        (denying(rule("kill", (0, "==", 1 << 32))), "has 32 bits"),
        (denying(rule("mkdir", (1, "==", 0, 1 << 16))), "has 16 bits"),
        (denying(rule("kill", (0, "==", 4, 3))), "no arguments meet"),
        (denying(rule("kill", (1, "==", 9), (1, "==", 15))), "no arguments meet"),
        (denying(rule("kill", *[(0, "!=", value) for value in range(13)])), "at most 12 conditions"),
        (denying(*(rule("kill", (0, "==", n)) for n in range(10 * MAX_CONDITIONS))), "conditions in all"),
    ],
)
def test_a_rule_that_cannot_be_enforced_is_named(rules, expected):
    [(culprit, message, suggestion)] = syscall_problems(rules.allow_syscalls, rules.deny_syscalls)
    assert culprit.origin == HERE
    assert expected in f"{message} {suggestion}"


def test_sound_rules_have_no_problems():
    allow = [rule("sched_setattr"), rule("@aio"), rule("read"), rule("personality", (0, "==", -1))]
    deny = [rule("mkdir"), rule("@sockets"), rule("ptrace"), rule("@aio"), rule("ioctl", (1, "==", 0x541B))]
    assert syscall_problems(allow, [*deny, rule("kill", (0, "==", 2**64 - 1))]) == []


def test_explain_names_the_deciding_rule():
    both = Rules(allow_syscalls=(SyscallRule("@aio"),), deny_syscalls=(rule("io_setup"),))
    assert explain_syscall(both, "io_setup") == (False, "`syscalls.deny` lists io_setup", HERE)
    assert explain_syscall(both, "io_submit") == (True, "`syscalls.allow` lists @aio", Origin())
    no_programs = Rules(origins={"subprocesses": HERE})
    assert explain_syscall(no_programs, "execve") == (False, "`subprocesses` is false", HERE)
    assert explain_syscall(Rules(), "setns")[0] is False
    assert "Did you mean `mkdir`" in explain_syscall(Rules(), "mkdri")[1]


def test_explain_without_arguments_tells_both_sides():
    allowed, reason, origin = explain_syscall(denying(rule("kill", (0, "==", -1))), "kill")
    assert (allowed, origin) == (True, HERE)
    assert "depends on the arguments" in reason and "kill when arg0 == -1" in reason
    assert explain_syscall(denying(rule("kill", (0, "==", -1))), "kill", [-1, 9])[0] is False
    shadowed = Rules(
        allow_syscalls=(rule("personality", (0, "==", 8)),),
        deny_syscalls=(rule("personality", (0, "<", 9)),),
    )
    assert explain_syscall(shadowed, "personality")[0] is False


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (Rules(), allowing(rule("sched_setattr"))),
        (allowing(rule("io_setup")), allowing(rule("@aio"))),
        (allowing(rule("personality", (0, "==", 8))), allowing(rule("personality", (0, "<", 9)))),
        (denying(rule("mkdir")), Rules()),
        (denying(rule("@sockets")), denying(rule("bind"))),
        (denying(rule("kill", (1, ">", 8))), denying(rule("kill", (1, "==", 9)))),
        (denying(rule("socket", (0, "==", 10))), Rules()),
    ],
)
def test_a_widening_is_reported_one_way(narrow, wide):
    assert {origin for _, origin in syscall_widenings(wide, narrow)} == {HERE}
    assert syscall_widenings(narrow, wide) == []


def test_dropping_a_deny_of_what_stays_refused_is_no_widening():
    ceiling = denying(rule("ptrace"), rule("sched_setattr"), rule("execve"), rule("socket", (0, "==", 40)))
    assert syscall_widenings(Rules(), ceiling) == []
    assert len(syscall_widenings(Rules(subprocesses=True), ceiling)) == 1


def test_hints():
    assert "syscalls: {allow: [sched_setattr]}" in syscall_hint("sched_setattr")
    assert "No policy can allow bpf" in syscall_hint("bpf")
    assert "subprocesses: true" in syscall_hint("vfork")
    assert "type into the host's terminal" in syscall_hint("ioctl")
    assert "`syscalls.deny` lists mkdir or @file-names" in syscall_hint("mkdir")


nibbles = st.integers(0, 15)
signs = st.sampled_from(["==", "!=", "<", "<=", ">", ">="])


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(st.builds(Condition, st.integers(0, 1), signs, nibbles, st.just(15) | nibbles), max_size=4))
def test_can_hold_agrees_with_trying_everything(conditions):
    tried = any(all_hold(conditions, divmod(both, 16)) for both in range(256))
    assert can_hold(conditions) == tried


def test_each_call_is_in_one_group():
    assert sum(map(len, GROUPS.values())) == len(CALLS)


def test_the_manual_lists_every_group_with_its_standing():
    rows = dict(re.findall(r"^\| `(@[\w-]+)` \| (\w+) \|", MANUAL.read_text(), re.MULTILINE))
    assert rows == {group: calls[0].standing for group, calls in GROUPS.items()}


def test_the_example_in_the_manual_does_what_it_says(tmp_path):
    (tmp_path / "policy.yaml").write_text(re.findall(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[0])
    rules = load_policy(tmp_path / "policy.yaml").base
    assert syscall_problems(rules.allow_syscalls, rules.deny_syscalls) == []
    for name, allowed, refused in [
        ("personality", [0xFFFFFFFF], [0x40000]),
        ("socket", [2, 1], [10, 1]),
        ("kill", [5, 9], [-1, 9]),
        ("fchmodat", [0, 0, 0o644], [0, 0, 0o646]),
    ]:
        assert explain_syscall(rules, name, allowed)[0] and not explain_syscall(rules, name, refused)[0]
