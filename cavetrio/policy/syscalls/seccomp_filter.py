"""Compiles a policy's system call rules to a seccomp program.

libseccomp checks the architecture and finds the call's number. It does not get the argument conditions:
its rules have no order, and it drops those that overlap. For such a call it returns a marker instead,
which becomes a jump to the call's clauses, tested in order.
"""

from __future__ import annotations

import errno
import functools
import os
import struct
import sys
import threading
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal

import attrs

from ...errors import IsolationError, PolicyError
from ..language.model import Condition, Rules
from .brokering import brokered, with_writes_brokered
from .checks import syscall_problems
from .clauses import Clause, Decisions, Handling
from .table import CALLS, SHARED_NUMBERS

Architecture = Literal["x86_64", "aarch64"]
Instruction = tuple[int, int, int, int]  # struct sock_filter: code, jump if true, jump if false, operand

_INSTRUCTION = struct.Struct("<HBBI")
_LOAD, _AND, _JUMP, _IF_EQUAL, _IF_ABOVE, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x05, 0x15, 0x25, 0x35, 0x06
_ALLOW, _NOTIFY, _ERRNO, _KILL_PROCESS = 0x7FFF0000, 0x7FC00000, 0x00050000, 0x80000000
_MARKER = 0x7FF00000  # SECCOMP_RET_TRACE, with a block's index as its data
_NUMBER_OFFSET, _ARGUMENTS_OFFSET = 0, 16  # in struct seccomp_data
_WORD = 0xFFFFFFFF
_UNAVAILABLE = "cave_sandbox_os_network_isolation_unavailable"
_import_lock = threading.Lock()


@attrs.frozen
class Filter:
    """A program, and for each number that it sends to the keeper, the call's name, kind and errno.

    The kinds are "syscall" (refuse it), "connect", "fork", "exec", "watch" and "broker". A number that
    is not in `notified` is an unknown call, and gets ENOSYS.
    """

    program: bytes
    notified: Mapping[int, tuple[str, str, int]]


def compile_filter(
    rules: Rules,
    *,
    watched: frozenset[str] = frozenset(),
    landlock_abi: int | None = None,
    refers_writes: bool = False,
    architecture: Architecture | None = None,
) -> Filter:
    """The filter that a template loads. Calls in `watched` go to the keeper where they would be allowed.

    With `landlock_abi`, it is the landlock level's filter for that ABI. `refers_writes` is for a plan that
    can change the host's files, whose guards must hear of each call that may.
    """
    relevant = Rules(
        allow_syscalls=rules.allow_syscalls,
        deny_syscalls=rules.deny_syscalls,
        subprocesses=rules.subprocesses if isinstance(rules.subprocesses, bool) else (),
    )
    return _compile(relevant, watched, landlock_abi, refers_writes, architecture)


@functools.cache
def worker_filter(architecture: Architecture | None = None) -> bytes:
    """The second filter, which refuses `setns` once a worker has joined its cell.

    It need not check the architecture: the first filter kills the process for any other.
    """
    setns = _libseccomp().resolve_syscall(_token(architecture), "setns")
    refuse = [(_IF_EQUAL, 0, 1, setns), _return(_ERRNO | errno.EPERM)]
    return _pack([(_LOAD, 0, 0, _NUMBER_OFFSET), *refuse, _return(_ALLOW)])


@functools.lru_cache(maxsize=64)
def _compile(
    rules: Rules,
    watched: frozenset[str],
    landlock_abi: int | None,
    refers_writes: bool,
    architecture: Architecture | None,
) -> Filter:
    for rule, message, suggestion in syscall_problems(rules.allow_syscalls, rules.deny_syscalls):
        raise PolicyError("cave_sandbox_profile_invalid", f"{rule.origin}: {message}", suggestion)
    seccomp, token, decisions = _libseccomp(), _token(architecture), Decisions(rules)
    notified: dict[int, tuple[str, str, int]] = {}
    actions: dict[str, int] = {}
    recent: list[Instruction] = [(_LOAD, 0, 0, _NUMBER_OFFSET)]
    blocks = [recent]  # the first takes every number that libseccomp was not given
    for name, call in CALLS.items():
        number = SHARED_NUMBERS.get(name) or seccomp.resolve_syscall(token, name)
        if number < 0:  # it exists only on the other architecture
            continue
        # How a new worker joins its cell. Containers would refuse `setns` before the keeper heard of it.
        if name == "setns" and landlock_abi is None:  # the worker then loads worker_filter
            actions[name] = _ALLOW
            continue
        if name == "mq_notify" and landlock_abi is not None:
            notified[number] = (name, "broker", errno.EPERM)
            continue
        clauses = decisions.clauses(call)
        if landlock_abi is not None:
            clauses = brokered(call, clauses, landlock_abi)
        elif refers_writes:
            clauses = with_writes_brokered(call, clauses)
        if name == "ioctl" and landlock_abi is not None:
            # The keeper lets none of these go on, so it can be sent the refused ones too, and report them.
            notified[number] = (name, "broker", errno.ENOTTY)
        else:
            clauses = _for_keeper(clauses, name in watched)
        for clause in clauses:
            if _action(clause) == _NOTIFY:
                notified.setdefault(number, (name, clause.outcome, clause.errno))
        action = _action(clauses[0])
        if len(clauses) > 1:
            action = _MARKER | len(blocks)
            blocks.append([instruction for clause in clauses for instruction in _clause_code(clause)])
        if name not in SHARED_NUMBERS:
            actions[name] = action
        elif action != _NOTIFY:
            recent += [(_IF_EQUAL, 0, 1, number), _return(action)]
    recent.append(_return(_NOTIFY))
    return Filter(_link(_dispatch(token, actions), blocks), MappingProxyType(notified))


def _for_keeper(clauses: list[Clause], watch: bool) -> list[Clause]:
    """Give all the clauses that notify one outcome, since the keeper goes by the call's number alone."""
    outcomes = {clause.outcome for clause in clauses}
    if watch and outcomes <= {"allow", "quiet", "syscall", "broker"}:
        seen: Handling = "broker" if "broker" in outcomes else "watch"
        clauses = [clause._replace(outcome=seen) if clause.allowed else clause for clause in clauses]
    if all(clause.outcome in ("allow", "quiet", "syscall") for clause in clauses):
        return clauses
    # The keeper may let this number through, so the filter itself must answer what is refused.
    return [clause._replace(outcome="quiet") if clause.outcome == "syscall" else clause for clause in clauses]


def _action(clause: Clause) -> int:
    if clause.outcome == "quiet":
        return _ERRNO | clause.errno
    return _ALLOW if clause.outcome == "allow" else _NOTIFY


def _return(action: int) -> Instruction:
    return _RETURN, 0, 0, action


def _clause_code(clause: Clause) -> list[Instruction]:
    """Compile a clause. The code returns its action if the conditions hold, and otherwise falls through."""
    code = [_return(_action(clause))]
    for condition in reversed(clause.conditions):
        code = _condition_code(condition, len(code)) + code
    return code


def _condition_code(condition: Condition, skip: int) -> list[Instruction]:
    """Compile a condition. The code falls through if it holds, and otherwise skips `skip` instructions."""
    mask, value = condition.mask or 0, condition.value
    offset = _ARGUMENTS_OFFSET + 8 * condition.index  # both architectures put the low half first
    test = {"==": _IF_EQUAL, "!=": _IF_EQUAL, ">": _IF_ABOVE, "<=": _IF_ABOVE}.get(
        condition.operator, _IF_AT_LEAST
    )
    true, false = (0, skip) if condition.operator in ("==", ">", ">=") else (skip, 0)
    low = [*_load(offset, mask & _WORD), (test, true, false, value & _WORD)]
    if (mask | value) <= _WORD:
        return low
    high = _load(offset + 4, mask >> 32)
    if test != _IF_EQUAL:
        high.append((_IF_ABOVE, 1 + len(low) + true, 0, value >> 32))
    return [*high, (_IF_EQUAL, 0, len(low) + false, value >> 32), *low]


def _load(offset: int, mask: int) -> list[Instruction]:
    return [(_LOAD, 0, 0, offset)] if mask == _WORD else [(_LOAD, 0, 0, offset), (_AND, 0, 0, mask)]


def _dispatch(token: int, actions: Mapping[str, int]) -> list[Instruction]:
    """Have libseccomp compile the search for a call's number.

    Calls that only notify go to the first block.
    """
    seccomp = _libseccomp()
    search = seccomp.SyscallFilter(_MARKER)
    if token != seccomp.system_arch():
        search.add_arch(token)
        search.remove_arch(seccomp.Arch.NATIVE)
    search.set_attr(seccomp.Attr.ACT_BADARCH, _KILL_PROCESS)  # x32 too; the default kills just one thread
    search.set_attr(seccomp.Attr.CTL_OPTIMIZE, 2)
    for name, action in actions.items():
        if action != _NOTIFY:
            search.add_rule(action, name)
    # A pipe, because the host may itself be denied memfd_create. The search is far smaller than its buffer.
    reader, writer = os.pipe()
    with open(reader, "rb") as exported:
        with open(writer, "wb") as sink:
            search.export_bpf(sink)
        return list(_INSTRUCTION.iter_unpack(exported.read()))


def _link(search: list[Instruction], blocks: list[list[Instruction]]) -> bytes:
    """Puts the blocks after the search, and turns each marker into a jump to its block."""
    program, starts = list(search), {}
    for index, block in enumerate(blocks):
        starts[_return(_MARKER | index)] = len(program)
        program += block
    return _pack(
        [
            (_JUMP, 0, 0, starts[instruction] - position - 1) if instruction in starts else instruction
            for position, instruction in enumerate(program)
        ]
    )


def _pack(program: list[Instruction]) -> bytes:
    return b"".join(_INSTRUCTION.pack(*instruction) for instruction in program)


def _token(architecture: Architecture | None) -> int:
    seccomp = _libseccomp()
    tokens: dict[str, int] = {"x86_64": seccomp.Arch.X86_64, "aarch64": seccomp.Arch.AARCH64}
    token: int = tokens[architecture] if architecture else seccomp.system_arch()
    if token not in tokens.values():
        message = f"there is no system call filter for this interpreter on {os.uname().machine}"
        raise IsolationError(_UNAVAILABLE, message, "Use a 64-bit Python on x86-64 or aarch64.")
    return token


@functools.cache
def _libseccomp() -> Any:
    if sys.platform != "linux":
        message = f"seccomp is part of Linux, and this host runs {sys.platform}"
        raise IsolationError(_UNAVAILABLE, message, "Run in a Linux virtual machine or container.")
    import ctypes.util

    # pyseccomp looks for its two libraries by starting ldconfig twice, which is slower than all the rest of
    # compiling and fails where there is none. The loader finds them by their well-known names.
    sonames = {"c": "libc.so.6", "seccomp": "libseccomp.so.2"}
    with _import_lock:
        find_library = ctypes.util.find_library
        ctypes.util.find_library = lambda name: sonames.get(name) or find_library(name)
        try:
            import pyseccomp
        except (ImportError, OSError) as error:
            raise IsolationError(
                _UNAVAILABLE,
                f"libseccomp could not be loaded: {error}",
                "Install libseccomp 2.5 or later (`apt install libseccomp2`, `dnf install libseccomp`) "
                "and the Python package pyseccomp.",
            ) from error
        finally:
            ctypes.util.find_library = find_library
    return pyseccomp
