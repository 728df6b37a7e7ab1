"""Which of the calls that a policy allows go to the keeper, or fail.

Most are for the landlock level, which has no namespaces to isolate a call.
"""

from __future__ import annotations

from errno import ENOSYS, EOPNOTSUPP, EPERM

from ..language.model import Condition
from .clauses import Clause, narrowed
from .table import GROUPS, Call

_FIRST_ABI_WITH_SIGNAL_SCOPE = 6
_AT_FDCWD = -100
_WRITING_FLAGS = 0o103  # O_WRONLY, O_RDWR, O_CREAT
_F_SETOWN, _F_SETOWN_EX = 8, 15
_PR_SET_DUMPABLE = 4
_SOL_IP, _SOL_SOCKET, _SOL_TCP, _SOL_IPV6 = 0, 1, 6, 41
_SO_BINDTODEVICE, _SO_BINDTOIFINDEX, _TCP_FASTOPEN_CONNECT = 25, 62, 30
_SIGCHLD = 17
_PEEK_AND_TRUNCATE = 0x22
_PRIO_PROCESS, _IOPRIO_WHO_PROCESS = 0, 1


def _is(index: int, value: int, mask: int | None = None) -> Condition:
    return Condition(index, "==", value, mask)


def _keeper(*conditions: Condition) -> Clause:
    return Clause(conditions, True, "broker", EPERM, "the keeper answers it")


def _plain(*conditions: Condition) -> Clause:
    return Clause(conditions, True, "allow", 0, "it concerns the caller alone")


def _fail(errno: int, *conditions: Condition) -> Clause:
    return Clause(conditions, False, "quiet", errno, "it would reach the host")


def _each(names: str, *clauses: Clause) -> dict[str, tuple[Clause, ...]]:
    return dict.fromkeys(names.split(), clauses)


_ALWAYS = {
    **_each("open openat creat", _keeper()),
    **{call.name: (_keeper(),) for call in GROUPS["@file-names"]},
    # A worker's rules cannot be changed, and may cover a program that is hidden.
    **_each("execve execveat", _keeper()),
    # Landlock covers none of these.
    **_each("chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat utimensat truncate", _keeper()),
    **_each("utime utimes futimesat", _fail(ENOSYS)),  # C libraries use utimensat
    **_each("setxattr lsetxattr fsetxattr setxattrat removexattr lremovexattr", _fail(EOPNOTSUPP)),
    **_each("fremovexattr removexattrat getxattr lgetxattr getxattrat", _fail(EOPNOTSUPP)),
    **_each("listxattr llistxattr listxattrat", _fail(EOPNOTSUPP)),
    **_each("inotify_init inotify_init1 inotify_add_watch", _keeper()),
    # These may name a private folder or a stand-in. From a folder's descriptor, most are right as they are.
    **_each("stat lstat statfs access readlink readlinkat chdir getcwd", _keeper()),
    **_each("newfstatat statx faccessat faccessat2", _keeper(_is(0, _AT_FDCWD))),
    "rt_sigaction": (_keeper(_is(0, _SIGCHLD), Condition(1, "!=", 0)),),  # a shell's must restart these calls
    "umask": (_keeper(),),  # the keeper remembers it, for the files that it makes
    **_each("socket bind listen getsockname", _keeper()),
    # UDP and netlink sockets are imitated, so the keeper deals with their addresses.
    **_each("sendto recvfrom", _keeper(Condition(4, "!=", 0))),
    "sendmsg": (_keeper(_is(2, 0)),),
    "recvmsg": (_keeper(_is(2, 0, mask=~_PEEK_AND_TRUNCATE)),),
    "setsockopt": (
        *(_keeper(_is(1, level)) for level in (_SOL_IP, _SOL_IPV6)),
        # A device would put packets on the host's network.
        *(_fail(EPERM, _is(1, _SOL_SOCKET), _is(2, each)) for each in (_SO_BINDTODEVICE, _SO_BINDTOIFINDEX)),
        # With this option, the kernel would connect after the keeper's check.
        _fail(EOPNOTSUPP, _is(1, _SOL_TCP), _is(2, _TCP_FASTOPEN_CONNECT)),
    ),
    # These requests would describe the host's network interfaces.
    "ioctl": (_keeper(Condition(1, ">=", 0x8910), Condition(1, "<=", 0x894A)),),
    # It succeeds and does nothing: the keeper could neither serve nor meter the process. No core is dumped.
    "prctl": (_fail(0, _is(0, _PR_SET_DUMPABLE)),),
    **_each("setsid setpgid", _keeper()),  # refused while a call is being killed, one group at a time
    "prlimit64": (_plain(_is(0, 0)), _keeper()),
    **_each(
        "sched_setaffinity sched_setparam sched_setscheduler sched_setattr", _plain(_is(0, 0)), _keeper()
    ),
    **{
        name: (_plain(_is(0, one), _is(1, 0)), _keeper(_is(0, one)), _fail(EPERM))
        for name, one in (("setpriority", _PRIO_PROCESS), ("ioprio_set", _IOPRIO_WHO_PROCESS))
    },
}
_WITHOUT_SIGNAL_SCOPE = {
    "kill": (_plain(_is(0, 0)), _keeper()),
    **_each("tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo", _keeper()),
    "pidfd_send_signal": (_fail(ENOSYS),),  # a socket can yield the pidfd of its peer, the host
    "fcntl": (_fail(EPERM, _is(1, _F_SETOWN)), _fail(EPERM, _is(1, _F_SETOWN_EX))),  # SIGIO to anyone
}
_WRITES = {
    "open": (_keeper(Condition(1, "!=", 0, _WRITING_FLAGS)),),
    "openat": (_keeper(Condition(2, "!=", 0, _WRITING_FLAGS)),),
    **_each(" ".join(["creat", *(call.name for call in GROUPS["@file-names"])]), _keeper()),
    # A removal from a folder's descriptor, as by `rm -r`, is not sent: it leaves nothing to be judged.
    "unlinkat": (_keeper(_is(0, _AT_FDCWD)),),
}


def with_writes_brokered(call: Call, clauses: list[Clause]) -> list[Clause]:
    """Add the clauses that send the keeper each change to a name, and each `open` for writing.

    They are for the namespaces level.
    """
    return _overlaid(call, clauses, _WRITES.get(call.name, ()))


def brokered(call: Call, clauses: list[Clause], landlock_abi: int) -> list[Clause]:
    """Put the landlock level's own clauses before each of the call's clauses that allows it."""
    overlay = _ALWAYS.get(call.name, ())
    if landlock_abi < _FIRST_ABI_WITH_SIGNAL_SCOPE:
        overlay = _WITHOUT_SIGNAL_SCOPE.get(call.name, overlay)
    return _overlaid(call, clauses, overlay)


def _overlaid(call: Call, clauses: list[Clause], overlay: tuple[Clause, ...]) -> list[Clause]:
    result = []
    for clause in clauses:
        for own in overlay if clause.outcome == "allow" else ():
            result.append(own._replace(conditions=clause.conditions + narrowed(call, own.conditions)))
            if not own.conditions:
                break
        else:
            result.append(clause)
    return result
