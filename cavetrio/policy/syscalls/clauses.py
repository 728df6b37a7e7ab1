"""What happens to one system call under a policy: a list of clauses, of which the first that holds decides.

The filter, `explain` and the comparison of policies all read these lists, so they cannot disagree.
"""

from __future__ import annotations

from collections.abc import Iterable
from errno import EAFNOSUPPORT, ENOTTY, EOPNOTSUPP, EPERM
from typing import Literal, NamedTuple

import attrs

from ..language.model import Condition, Origin, Rules, SyscallRule
from .table import CALLS, GROUPS, Call

# The filter answers "allow" and "quiet" itself. The others go to the keeper, under these names.
Handling = Literal["allow", "quiet", "syscall", "connect", "fork", "exec", "watch", "broker"]


class Clause(NamedTuple):
    """One case of a system call: conditions on its arguments, and what happens when they all hold."""

    conditions: tuple[Condition, ...]
    allowed: bool
    outcome: Handling
    errno: int
    reason: str
    origin: Origin = Origin()


def _allow(reason: str, *conditions: Condition) -> Clause:
    return Clause(conditions, True, "allow", 0, reason)


RLIMIT_LOCKS = 10
_IS_A_MARK = "the limit on file locks is the mark by which a call's processes are known"


def _refuse(reason: str, *conditions: Condition, errno: int = EPERM, quiet: bool = False) -> Clause:
    return Clause(conditions, False, "quiet" if quiet else "syscall", errno, reason)


def _equals(index: int, value: int, mask: int | None = None) -> Condition:
    return Condition(index, "==", value, mask)


def _any_bit(index: int, bits: int) -> Condition:
    return Condition(index, "!=", 0, bits)


def _requests(first: int, last: int) -> tuple[Condition, Condition]:
    return Condition(1, ">=", first), Condition(1, "<=", last)


# These values are the same on x86-64 and aarch64. They are spelt out because the host may not be Linux.
CLONE_THREAD = 0x10000
CLONE_NAMESPACES = 0x7E020000
CLONE_PARENT_OR_TRACER = 0x8000 | 0x2000 | 0x800000  # CLONE_PARENT, CLONE_PTRACE, CLONE_UNTRACED
FORBIDDEN_CLONE_FLAGS = CLONE_NAMESPACES | CLONE_PARENT_OR_TRACER
AF_UNIX, AF_INET, AF_NETLINK = 1, 2, 16
INET_OR_INET6 = _equals(0, AF_INET, mask=~8)  # AF_INET6 is 10
SOCK_STREAM, SOCK_DGRAM, SOCK_TYPE = 1, 2, 0xF
STREAM_OR_SEQPACKET = _equals(1, SOCK_STREAM, mask=SOCK_TYPE & ~4)  # SOCK_SEQPACKET is 5
IPPROTO_TCP, IPPROTO_UDP, NETLINK_ROUTE = 6, 17, 0
MSG_FASTOPEN = 0x20000000
O_CREAT_OR_TMPFILE = 0o100 | 0o20000000
S_ISUID, S_ISGID = 0o4000, 0o2000
F_SETLEASE, F_SETDELEG = 1024, 1040
SECCOMP_FILTER_FLAG_NEW_LISTENER = 8

_SET_ID = "a set-user-ID or set-group-ID program would lend its owner's rights to whoever runs it on the host"
_UNIX_SOCKETS = (
    _allow("makes a Unix stream socket", _equals(0, AF_UNIX), STREAM_OR_SEQPACKET),
    _refuse(
        "a Unix datagram socket could send to a host socket by its path",
        _equals(0, AF_UNIX),
        errno=EAFNOSUPPORT,
        quiet=True,  # the C library tries one for syslog and for interface names
    ),
)
_OTHER_SOCKETS = _refuse(
    "sockets other than TCP, UDP, Unix stream and routing ones could reach the host", errno=EAFNOSUPPORT
)
_TERMINAL = "controls a terminal or a descriptor"


def _no_set_id(mode: int, *conditions: Condition) -> tuple[Clause]:
    return (_refuse(_SET_ID, _any_bit(mode, S_ISUID | S_ISGID), *conditions),)


def _set_id_on_folders(mode: int) -> tuple[Clause, ...]:
    # git, tar and cp set S_ISGID on folders, which a filter cannot tell from files.
    reason = "the keeper sets the set-group-ID bit on a folder, and leaves it off a file"
    return (
        _refuse(_SET_ID, _any_bit(mode, S_ISUID), quiet=True),
        Clause((_any_bit(mode, S_ISGID),), True, "broker", EPERM, reason),
    )


def _no_fast_open(flags: int) -> tuple[Clause]:
    reason = "TCP Fast Open would connect without the keeper's check"
    return (_refuse(reason, _any_bit(flags, MSG_FASTOPEN), errno=EOPNOTSUPP, quiet=True),)


# Limits on the arguments of allowed calls. No policy lifts them.
ARGUMENT_LIMITS: dict[str, tuple[Clause, ...]] = {
    "clone": (
        _refuse(
            "a new namespace, or another parent or tracer, would take a process out of the call",
            _any_bit(0, FORBIDDEN_CLONE_FLAGS),
            quiet=True,  # so that a notification for clone is always an ordinary fork
        ),
    ),
    "socket": (
        *_UNIX_SOCKETS,
        *(
            _allow(f"makes a {name} socket", INET_OR_INET6, _equals(1, kind, SOCK_TYPE), _equals(2, protocol))
            for name, kind, number in (("TCP", SOCK_STREAM, IPPROTO_TCP), ("UDP", SOCK_DGRAM, IPPROTO_UDP))
            for protocol in (0, number)
        ),
        _allow("lists network interfaces", _equals(0, AF_NETLINK), _equals(2, NETLINK_ROUTE)),
        _OTHER_SOCKETS,
    ),
    "socketpair": (*_UNIX_SOCKETS, _OTHER_SOCKETS),
    "sendto": _no_fast_open(3),
    "sendmsg": _no_fast_open(2),
    "sendmmsg": _no_fast_open(3),
    # An allowlist, since each file system and driver adds requests of its own.
    "ioctl": (
        _allow(_TERMINAL, *_requests(0x5401, 0x5411)),  # TCGETS to TIOCOUTQ; TIOCSTI is next
        _allow(_TERMINAL, *_requests(0x5413, 0x5415)),  # TIOCGWINSZ, TIOCSWINSZ, TIOCMGET
        _allow(_TERMINAL, _equals(1, 0x541B)),  # FIONREAD; TIOCLINUX is next
        _allow(_TERMINAL, *_requests(0x5420, 0x5422)),  # TIOCPKT, FIONBIO, TIOCNOTTY; TIOCSETD is next
        _allow(_TERMINAL, *_requests(0x5424, 0x5429)),  # TIOCGETD to TIOCGSID
        _allow(_TERMINAL, *_requests(0x5450, 0x5452)),  # FIONCLEX, FIOCLEX, FIOASYNC
        _allow(_TERMINAL, _equals(1, 0x802C542A)),  # TCGETS2
        _allow(_TERMINAL, *_requests(0x402C542B, 0x402C542D)),  # TCSETS2, TCSETSW2, TCSETSF2
        _allow("opens a pseudo-terminal", _equals(1, 0x80045430)),  # TIOCGPTN
        _allow("opens a pseudo-terminal", _equals(1, 0x40045431)),  # TIOCSPTLCK
        _allow("opens a pseudo-terminal", _equals(1, 0x5441)),  # TIOCGPTPEER
        # SIOCATMARK to SIOCOUTQNSD, with SIOCGIF*. Those among them that set anything need a capability.
        # The gap is SIOCGIFBR and SIOCSIFBR, which would load the bridge module for anyone.
        _allow("describes a socket or a network interface", *_requests(0x8905, 0x893F)),
        _allow("describes a socket or a network interface", *_requests(0x8942, 0x894B)),
        _allow("reads a file's flags", _equals(1, 0x80086601)),  # FS_IOC_GETFLAGS
        _allow("reads a file's flags", _equals(1, 0x801C581F)),  # FS_IOC_FSGETXATTR
        *(
            _refuse(
                "programs do without cloning a file or mapping its blocks",
                _equals(1, request),
                errno=EOPNOTSUPP,
                quiet=True,
            )
            for request in (0x40049409, 0x4020940D, 0xC020660B)  # FICLONE, FICLONERANGE, FS_IOC_FIEMAP
        ),
        _refuse(
            "requests other than the usual ones for terminals, descriptors and sockets could type into the "
            "host's terminal or change its file systems",
            errno=ENOTTY,
        ),
    ),
    "fcntl": tuple(
        _refuse("a lease would stall the host when it opens the file", _equals(1, command))
        for command in (F_SETLEASE, F_SETDELEG)
    ),
    "open": _no_set_id(2, _any_bit(1, O_CREAT_OR_TMPFILE)),
    "openat": _no_set_id(3, _any_bit(2, O_CREAT_OR_TMPFILE)),
    "creat": _no_set_id(1),
    "mknod": _no_set_id(1),
    "mknodat": _no_set_id(2),  # mkdir needs no guard: the kernel drops both bits from its mode
    "chmod": _set_id_on_folders(1),
    "fchmod": _set_id_on_folders(1),
    "fchmodat": _set_id_on_folders(2),
    "fchmodat2": _set_id_on_folders(2),
    # The kernel lets any process set the limits of another with the same user, whatever its capabilities.
    "prlimit64": (
        _refuse("process 1 ends the call, so its limits must stay", _equals(0, 1), Condition(2, "!=", 0)),
        _refuse(_IS_A_MARK, _equals(1, RLIMIT_LOCKS), Condition(2, "!=", 0), quiet=True),
    ),
    "setrlimit": (_refuse(_IS_A_MARK, _equals(0, RLIMIT_LOCKS), quiet=True),),
    "seccomp": (
        _refuse(
            "a second listener could answer in the keeper's place",
            _any_bit(1, SECCOMP_FILTER_FLAG_NEW_LISTENER),
        ),
    ),
}


def calls_named(name: str) -> list[Call]:
    """The call of that name, or the members of that group. Empty if there is neither."""
    return [CALLS[name]] if name in CALLS else GROUPS.get(name, [])


def narrowed(call: Call, conditions: Iterable[Condition]) -> tuple[Condition, ...]:
    """The conditions with unsigned values, and masks that cover only the bits which the kernel reads."""
    return tuple(
        attrs.evolve(
            condition,
            value=condition.value & call.masks[condition.index],
            mask=call.masks[condition.index] & (-1 if condition.mask is None else condition.mask),
        )
        for condition in conditions
    )


class Decisions:
    """The clauses of each call, for rules in which `syscall_problems` finds nothing."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.allows = _by_call(rules.allow_syscalls)
        self.denies = _by_call(rules.deny_syscalls)

    def clauses(self, call: Call) -> list[Clause]:
        """The call's clauses, in order. The last one, and only the last, has no conditions."""
        clauses = []
        for clause in self._in_order(call):
            if clause.conditions:
                clauses.append(clause._replace(conditions=narrowed(call, clause.conditions)))
            else:
                return [*clauses, clause]
        raise AssertionError(f"nothing decides {call.name}")

    def _in_order(self, call: Call) -> Iterable[Clause]:
        refusal: Handling = "quiet" if call.quiet_errno else "syscall"
        errno = call.quiet_errno or EPERM
        if call.standing == "forbidden":
            yield Clause((), False, refusal, errno, f"no policy can allow it: it {call.reason}")
        for rule in self.denies.get(call.name, ()):
            reason = f"`syscalls.deny` lists {describe(rule)}"
            yield Clause(rule.conditions, False, refusal, errno, reason, rule.origin)
        if call.standing == "off":
            for rule in self.allows.get(call.name, ()):
                reason = f"`syscalls.allow` lists {describe(rule)}"
                yield Clause(rule.conditions, True, "allow", 0, reason, rule.origin)
            yield Clause((), False, refusal, errno, f"it is off by default ({call.group}): it {call.reason}")
        yield from ARGUMENT_LIMITS.get(call.name, ())
        if call.name == "clone":
            yield _allow("starts a thread", _any_bit(0, CLONE_THREAD))
        if call.name == "clone" or call.group == "@programs":
            yield self._subprocess_clause("exec" if call.name.startswith("exec") else "fork")
        reason = f"it is allowed by default ({call.group}): it {call.reason}"
        yield Clause((), True, "connect", EPERM, reason) if call.name == "connect" else _allow(reason)

    def _subprocess_clause(self, kind: Handling) -> Clause:
        setting = self._rules.subprocesses
        origin = self._rules.origins.get("subprocesses", Origin())
        if setting is False:
            return Clause((), False, kind, EPERM, "`subprocesses` is false", origin)
        if setting is True:
            return Clause((), True, "allow", 0, "`subprocesses` is true", origin)
        outcome: Handling = "exec" if kind == "exec" else "allow"
        return Clause((), True, outcome, EPERM, "`subprocesses` lists the programs that may start", origin)


def _by_call(rules: Iterable[SyscallRule]) -> dict[str, list[SyscallRule]]:
    found: dict[str, list[SyscallRule]] = {}
    for rule in dict.fromkeys(rules):
        for call in calls_named(rule.name):
            found.setdefault(call.name, []).append(rule)
    return found


def describe(rule: SyscallRule) -> str:
    tests = (
        f"arg{test.index}{'' if test.mask is None else f' & {test.mask:#x}'} {test.operator} {test.value}"
        for test in rule.conditions
    )
    return f"{rule.name} when {' and '.join(tests)}" if rule.conditions else rule.name
