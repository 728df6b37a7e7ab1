"""The compiled filter of both architectures, under a small interpreter."""

import errno
import operator
import struct
import subprocess
import sys

import pyseccomp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cavetrio.errors import PolicyError
from cavetrio.policy.language.model import Condition, Rule, Rules, SyscallRule
from cavetrio.policy.syscalls.checks import explain_syscall, syscall_problems, syscall_widenings
from cavetrio.policy.syscalls.seccomp_filter import compile_filter, worker_filter
from cavetrio.policy.syscalls.table import CALLS, SHARED_NUMBERS

TOKENS = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
ALLOW, NOTIFY, ERRNO, KILL_PROCESS = 0x7FFF0000, 0x7FC00000, 0x50000, 0x80000000
JUMPS = {0x15: operator.eq, 0x25: operator.gt, 0x35: operator.ge}
each_architecture = pytest.mark.parametrize("architecture", TOKENS)


def evaluate(program, token, number, args=()):
    data = struct.pack("<IIQ6Q", number, token, 0, *[*args, 0, 0, 0, 0, 0, 0][:6])
    position = accumulator = 0
    while True:
        code, if_true, if_false, operand = struct.unpack_from("<HBBI", program, 8 * position)
        position += 1
        if code == 0x06:
            return operand
        if code == 0x20:
            (accumulator,) = struct.unpack_from("<I", data, operand)
        elif code == 0x54:
            accumulator &= operand
        elif code == 0x05:
            position += operand
        else:
            position += if_true if JUMPS[code](accumulator, operand) else if_false


def number_of(name, architecture):
    return SHARED_NUMBERS.get(name) or pyseccomp.resolve_syscall(TOKENS[architecture], name)


def outcome(rules, name, args=(), architecture="x86_64", watched=()):
    """The word "allow", the errno of a quiet refusal, or the kind of notification."""
    compiled = compile_filter(rules, watched=frozenset(watched), architecture=architecture)
    number = number_of(name, architecture)
    action = evaluate(compiled.program, TOKENS[architecture], number, args)
    if action == NOTIFY:
        assert compiled.notified[number][0] == name
        return compiled.notified[number][1]
    return "allow" if action == ALLOW else action - ERRNO


@each_architecture
def test_every_call_agrees_with_explain(architecture):
    rules = Rules(allow_syscalls=(SyscallRule("@numa"),), deny_syscalls=(SyscallRule("@file-names"),))
    names = [name for name in CALLS if number_of(name, architecture) >= 0 and name != "setns"]
    assert len(names) > 300
    for name in names:
        permitted = outcome(rules, name, architecture=architecture) in ("allow", "connect")
        assert explain_syscall(rules, name, [])[0] == permitted, name


@each_architecture
def test_the_table_has_every_call_that_libseccomp_knows(architecture):
    never_implemented = {"_sysctl", "create_module", "get_kernel_syms", "query_module", "nfsservctl"}
    never_implemented |= {"getpmsg", "putpmsg", "afs_syscall", "tuxcall", "security", "vserver"}
    never_implemented |= {"epoll_ctl_old", "epoll_wait_old"}
    known = 0
    for number in {*range(max(SHARED_NUMBERS.values()))} - {335, 336}:
        try:
            name = pyseccomp.resolve_syscall(TOKENS[architecture], number).decode()
        except ValueError:
            continue
        known += 1
        assert name in never_implemented or (name in CALLS and number_of(name, architecture) == number)
    assert known > 300


def test_every_call_of_the_table_exists_somewhere():
    assert [name for name in CALLS if all(number_of(name, each) < 0 for each in TOKENS)] == []


@each_architecture
def test_another_architecture_kills_the_process(architecture):
    program = compile_filter(Rules(), architecture=architecture).program
    getpid = number_of("getpid", architecture)
    assert evaluate(program, TOKENS[architecture], getpid) == ALLOW
    for token in {*TOKENS.values(), 0x40000003, 0x40000028} - {TOKENS[architecture]}:
        assert evaluate(program, token, getpid) == KILL_PROCESS


@each_architecture
def test_the_worker_filter_refuses_setns_alone(architecture):
    actions = {n: evaluate(worker_filter(architecture), TOKENS[architecture], n) for n in range(500)}
    refused = {number: action for number, action in actions.items() if action != ALLOW}
    assert refused == {number_of("setns", architecture): ERRNO | errno.EPERM}


@pytest.mark.parametrize(
    ("subprocesses", "fork", "execute"),
    [
        (False, "fork", "exec"),
        ((Rule("git"),), "allow", "exec"),
        ((), "allow", "exec"),
        (True, "allow", "allow"),
    ],
)
def test_subprocesses(subprocesses, fork, execute):
    rules = Rules(subprocesses=subprocesses)
    assert {outcome(rules, name, [17]) for name in ("fork", "vfork", "clone")} == {fork}
    assert {outcome(rules, name) for name in ("execve", "execveat")} == {execute}
    assert outcome(rules, "clone", [0x10000000 | 17]) == errno.EPERM


def test_watching_never_lets_a_refused_call_through():
    rules = Rules(deny_syscalls=(SyscallRule("mkdir"),))
    watched = ["stat", "openat", "mkdir", "ptrace", "execve", "clone", "connect"]
    seen = [outcome(rules, name, watched=watched) for name in watched]
    assert seen == ["watch", "watch", "syscall", "syscall", "exec", "fork", "connect"]
    assert outcome(rules, "openat", [0, 0, 0o100, 0o4755], watched=watched) == errno.EPERM
    assert outcome(rules, "lstat", watched=watched) == "allow"


def test_a_denied_argument_never_reaches_the_keeper_as_something_to_carry_out():
    for name, kind in [("connect", "connect"), ("clone", "fork"), ("execve", "exec")]:
        rules = Rules(deny_syscalls=(SyscallRule(name, (Condition(1, "==", 5),)),))
        assert (outcome(rules, name, [0, 5]), outcome(rules, name, [0, 6])) == (errno.EPERM, kind)
    assert outcome(Rules(deny_syscalls=(SyscallRule("connect"),)), "connect") == "syscall"


def test_a_rule_with_a_problem_does_not_compile():
    with pytest.raises(PolicyError, match="`ptrace` cannot be allowed"):
        compile_filter(Rules(allow_syscalls=(SyscallRule("ptrace"),)))


def test_only_system_call_rules_make_a_new_filter():
    assert compile_filter(Rules(read=(Rule("/srv"),))) is compile_filter(Rules())


def test_without_pyseccomp_only_compiling_fails():
    code = """
import sys
sys.modules["pyseccomp"] = None
from cavetrio.policy.language import model
from cavetrio.policy.syscalls import checks, seccomp_filter
print(checks.explain_syscall(model.Rules(), "read")[0])
seccomp_filter.compile_filter(model.Rules())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "True\n"
    assert "IsolationError" in done.stderr and "apt install libseccomp2" in done.stderr


# Random rules for sched_setattr(pid_t, pointer, unsigned int), which is off, and for
# readahead(int, loff_t, size_t), which is on, held to a plain reading of what they say.
BITS = {"sched_setattr": (32, 64, 32), "readahead": (32, 64, 64)}
halves = st.sampled_from([0, 1, 2, 3, 0x80000000, 0xFFFFFFFF])
words = halves | st.builds(lambda high, low: high << 32 | low, halves, halves)
arguments = st.lists(st.tuples(words, words, words), min_size=10, max_size=10)
COMPARE = dict(zip(["==", "!=", "<", "<=", ">", ">="], ["eq", "ne", "lt", "le", "gt", "ge"], strict=True))


@st.composite
def conditions(draw, name):
    index = draw(st.integers(0, 2))
    value, mask = (draw(words) % 2 ** BITS[name][index] for _ in range(2))
    sign = draw(st.sampled_from([*COMPARE, "masked"]))
    return Condition(index, "==", value & mask, mask) if sign == "masked" else Condition(index, sign, value)


def rule_lists(name):
    rule = st.lists(conditions(name), max_size=3).map(lambda tests: SyscallRule(name, tuple(tests)))
    return st.lists(rule, max_size=3).map(
        lambda rules: tuple(r for r in rules if not syscall_problems([], [r]))
    )


policies = st.builds(
    lambda allow, first, second: Rules(allow_syscalls=allow, deny_syscalls=first + second),
    rule_lists("sched_setattr"),
    rule_lists("sched_setattr"),
    rule_lists("readahead"),
)


def plainly_allowed(rules, name, args):
    def holds(test):
        argument = args[test.index] % 2 ** BITS[name][test.index]
        argument = argument if test.mask is None else argument & test.mask
        return getattr(operator, COMPARE[test.operator])(argument, test.value)

    def listed(entries):
        return any(rule.name == name and all(map(holds, rule.conditions)) for rule in entries)

    return (name == "readahead" or listed(rules.allow_syscalls)) and not listed(rules.deny_syscalls)


@settings(derandomize=True, database=None, deadline=None, max_examples=120)
@given(policies, arguments, st.sampled_from(list(TOKENS)))
def test_conditional_rules_mean_what_they_say(rules, samples, architecture):
    for name in BITS:
        for args in samples:
            expected = plainly_allowed(rules, name, args)
            assert outcome(rules, name, args, architecture) == ("allow" if expected else "syscall")
            assert explain_syscall(rules, name, args)[0] == expected
            assert explain_syscall(rules, name)[0] >= expected


@settings(derandomize=True, database=None, deadline=None, max_examples=80)
@given(policies, policies, arguments)
def test_no_widening_is_missed(rules, ceiling, samples):
    assert syscall_widenings(rules, rules) == []
    reported = " ".join(message for message, _ in syscall_widenings(rules, ceiling))
    for name in BITS:
        if any(plainly_allowed(rules, name, args) > plainly_allowed(ceiling, name, args) for args in samples):
            assert name in reported
