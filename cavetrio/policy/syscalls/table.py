"""Every system call of x86-64 and aarch64, in named groups, with a reason a line.

A call that can be allowed is followed by a letter for each argument, which gives the bits that the kernel
reads: `s` 16, `i` 32, `l` 64. A condition must look at just those, or setting a higher bit would evade it.
"""

from __future__ import annotations

from errno import ENOSYS, EOPNOTSUPP
from typing import Literal, NamedTuple

# needed: cannot be denied. allowed: can be denied. off: can be allowed. forbidden: cannot be allowed.
Standing = Literal["needed", "allowed", "off", "forbidden"]


class Call(NamedTuple):
    """One system call, with its group and whether a policy may allow or deny it."""

    name: str
    signature: str
    group: str
    standing: Standing
    reason: str
    quiet_errno: int  # if not 0, the call is refused with this and no denial, so that the caller falls back

    @property
    def masks(self) -> list[int]:
        """For each argument, the bits that the kernel reads."""
        return [(1 << {"s": 16, "i": 32, "l": 64}[letter]) - 1 for letter in self.signature]


CALLS: dict[str, Call] = {}
GROUPS: dict[str, list[Call]] = {}


def _group(group: str, standing: Standing, lines: dict[str, str], quiet_errno: int = 0) -> None:
    for entries, reason in lines.items():
        for entry in entries.split():
            name, _, signature = entry.partition(":")
            CALLS[name] = Call(name, signature, group, standing, reason, quiet_errno)
            GROUPS.setdefault(group, []).append(CALLS[name])


# fmt: off
_group("@core", "needed", {
    "read:ill write:ill writev:ili pread64:illl lseek:ili": "reads and writes open files",
    "openat:ilis close:i close_range:iii": "opens and closes files",
    "fstat:il newfstatat:illi getdents64:ili": "finds the modules to import",
    "dup:i dup2:ii dup3:iii fcntl:iii ioctl:iii pipe2:li": "sets up descriptors",
    "chdir:l getcwd:ll": "enters the workspace",
    "brk:l mmap:lliiil munmap:ll mremap:lllil mprotect:lli": "allocates memory and loads libraries",
    "futex:liilli set_robust_list:ll rseq:liii": "is how the C library runs threads",
    "rt_sigaction:illl rt_sigprocmask:illl rt_sigreturn restart_syscall": "handles signals",
    "clone:illll wait4:ilil waitid:iilil exit:i exit_group:i": "starts and ends workers and threads",
    "getpid gettid setsid pidfd_open:ii pidfd_send_signal:iili": "keeps track of workers",
    "socketpair:iiil sendmsg:ili recvmsg:ili sendto:illili recvfrom:illill": "carries requests and results",
    "getsockname:ill getsockopt:iiill": "adopts the socket that a request arrives on",
    "poll:lii ppoll:lilll": "waits for a request",
    "capget:ll capset:ll prctl:illll prlimit64:iill seccomp:iil": "gives up privileges",
    "landlock_create_ruleset:lli landlock_add_rule:iili landlock_restrict_self:ii": "confines the worker",
    "getrandom:lli clock_gettime:il": "seeds generators and reads the clock",
})
_group("@file-io", "allowed", {
    "open:lis creat:ls": "opens files, which Landlock checks",
    "readv:ili pwrite64:illl preadv:ilill pwritev:ilill": "reads and writes open files",
    "preadv2:ililli pwritev2:ililli": "reads and writes open files",
    "sendfile:iill copy_file_range:ililli splice:ililli tee:iili": "copies between open files",
    "pipe:l flock:ii fchdir:i umask:i": "works on the process's own descriptors",
    "fadvise64:illi readahead:ill": "gives hints to the page cache",
    "fsync:i fdatasync:i sync_file_range:illi msync:lli syncfs:i sync": "flushes written data",
})
_group("@file-info", "allowed", {
    "stat:ll lstat:ll statx:iliil statfs:ll fstatfs:il getdents:ili": "describes files that are in view",
    "access:li faccessat:ili faccessat2:ilii readlink:lli readlinkat:illi": "looks up paths that are in view",
    "getxattr:llll lgetxattr:llll fgetxattr:illl getxattrat:ililll": "reads extended attributes",
    "listxattr:lll llistxattr:lll flistxattr:ill listxattrat:ilill": "lists extended attributes",
})
_group("@file-names", "allowed", {
    "mkdir:ls mkdirat:ils rmdir:l unlink:l unlinkat:ili": "makes and removes names, which Landlock checks",
    "rename:ll renameat:ilil renameat2:ilili": "moves files, which Landlock checks",
    "link:ll linkat:ilili symlink:ll symlinkat:lil": "makes links, which Landlock checks",
    "mknod:lsi mknodat:ilsi": "makes named pipes; a device needs a capability",
})
_group("@file-attributes", "allowed", {
    "chmod:ls fchmod:is fchmodat:ils fchmodat2:ilsi": "sets modes, on writable mounts",
    "chown:lii fchown:iii lchown:lii fchownat:iliii": "sets groups; a new owner needs a capability",
    "utime:ll utimes:ll futimesat:ill utimensat:illi": "sets times, on writable mounts",
    "truncate:ll ftruncate:il": "sets sizes, on writable mounts",
    "setxattr:lllli lsetxattr:lllli fsetxattr:illli setxattrat:ililll": "sets unprivileged attributes",
    "removexattr:ll lremovexattr:ll fremovexattr:il removexattrat:ilil": "removes extended attributes",
})
_group("@file-watch", "allowed", {
    "inotify_init inotify_init1:i inotify_add_watch:ili inotify_rm_watch:ii": "watches files in view",
})
_group("@events", "allowed", {
    "select:illll pselect6:illlll epoll_create:i epoll_create1:i epoll_ctl:iiil": "runs event loops",
    "epoll_wait:ilii epoll_pwait:iliill epoll_pwait2:ililll": "runs event loops",
    "eventfd:i eventfd2:ii signalfd:ill signalfd4:illi": "wakes event loops",
})
_group("@sockets", "allowed", {
    "socket:iii bind:ili listen:ii accept:ill accept4:illi": "serves on the call's own loopback",
    "connect:ili": "is made by the keeper, which checks the address",
    "getpeername:ill setsockopt:iiili shutdown:ii sendmmsg:ilii recvmmsg:iliil": "uses open sockets",
})
_group("@programs", "allowed", {
    "fork vfork execve:lll execveat:illli": "starts programs, as far as `subprocesses` allows",
})
_group("@process", "allowed", {
    "arch_prctl:il set_tid_address:l map_shadow_stack:lli": "is how the C library starts a program",
    "futex_waitv:liili futex_wake:llii futex_wait:lllili futex_requeue:liii": "synchronises threads",
    "membarrier:iii sched_yield rseq_slice_yield": "synchronises threads",
    "getppid getpgrp getpgid:i setpgid:ii getsid:i": "runs a shell's jobs",
    "getrlimit:il setrlimit:il getrusage:il times:l": "reads usage and lowers limits",
    "uname:l sysinfo:l getcpu:lll": "describes the machine",
})
_group("@identity", "allowed", {
    "getuid geteuid getgid getegid getresuid:lll getresgid:lll getgroups:il": "reads the process's ids",
    "setuid:i setreuid:ii setresuid:iii setfsuid:i": "can only keep the user, without a capability",
    "setgid:i setregid:ii setresgid:iii setfsgid:i setgroups:il": "can only keep the groups, likewise",
})
_group("@signals", "allowed", {
    "kill:ii tkill:ii tgkill:iii rt_sigqueueinfo:iil rt_tgsigqueueinfo:iiil": "signals the call's processes",
    "rt_sigpending:ll rt_sigsuspend:ll rt_sigtimedwait:llll sigaltstack:ll pause": "waits for signals",
})
_group("@time", "allowed", {
    "time:l gettimeofday:ll clock_getres:il nanosleep:ll clock_nanosleep:iill": "reads clocks and sleeps",
    "alarm:i getitimer:il setitimer:ill timer_create:ill timer_delete:i": "runs the process's timers",
    "timer_settime:iill timer_gettime:il timer_getoverrun:i": "runs the process's timers",
    "timerfd_create:ii timerfd_settime:iill timerfd_gettime:il": "runs an event loop's timers",
})
_group("@memory", "allowed", {
    "madvise:lli mincore:lll mseal:lll": "tunes the process's own memory",
    "mlock:ll mlock2:lli munlock:ll mlockall:i munlockall": "keeps secrets out of swap, up to an rlimit",
    "pkey_alloc:ll pkey_free:i pkey_mprotect:llii": "protects a JIT compiler's code",
})
_group("@scheduling", "allowed", {
    "sched_getaffinity:iil sched_setaffinity:iil": "sizes and pins thread pools",
    "sched_getparam:il sched_getscheduler:i sched_getattr:ilii": "reads priorities",
    "sched_get_priority_max:i sched_get_priority_min:i sched_rr_get_interval:il": "reads priorities",
    "getpriority:ii ioprio_get:ii": "reads priorities",
    "setpriority:iii ioprio_set:iii sched_setparam:il sched_setscheduler:iil": "lowers priorities",
})

_group("@tuning", "off", {
    "sched_setattr:ili": "sets scheduling attributes, which few programs need",
    "personality:i": "can switch address randomisation off",
    "modify_ldt:ill get_thread_area:l set_thread_area:l": "serves 16-bit and 32-bit code",
    "remap_file_pages:lllll": "is an obsolete way to rearrange a mapping",
})
_group("@aio", "off", {
    "io_setup:il io_destroy:l io_submit:lll io_cancel:lll": "draws on a pool that the whole host shares",
    "io_getevents:lllll io_pgetevents:llllll": "is of use only with io_setup",
})
_group("@numa", "off", {
    "mbind:llilli get_mempolicy:lllll set_mempolicy:ill": "places memory, which libraries do without",
    "set_mempolicy_home_node:llll": "places memory, which libraries do without",
}, quiet_errno=ENOSYS)

_group("@probed", "forbidden", {
    "clone3 openat2": "hides its flags from the filter, which would void every promise that rests on them",
    "io_uring_setup io_uring_enter io_uring_register": "works unseen by the filter, so could reach the host",
    "memfd_create memfd_secret": "holds pages outside the memory limit, and programs outside `subprocesses`",
    "vmsplice": "pins pages outside the memory limit",
    "statmount listmount listns": "would show the host's mounts and namespaces",
    "name_to_handle_at": "would name files apart from their paths, which the grants rest on",
    "cachestat": "would show which files the host and other calls have read",
    "file_getattr file_setattr": "handles file system flags, which could change files outside the grants",
    "lsm_get_self_attr lsm_set_self_attr lsm_list_modules": "could change the host's security label",
}, quiet_errno=ENOSYS)
_group("@preallocation", "forbidden", {
    "fallocate": "takes disk space that the disk limit does not count",
}, quiet_errno=EOPNOTSUPP)
_group("@namespaces", "forbidden", {
    "unshare setns": "would leave the namespaces that keep the host out of reach",
})
_group("@mounts", "forbidden", {
    "mount umount2 pivot_root chroot move_mount mount_setattr": "would uncover files that the policy hides",
    "open_tree open_tree_attr fsopen fsconfig fsmount fspick": "would uncover files that the policy hides",
    "open_by_handle_at": "would open files outside the grants",
    "fanotify_init fanotify_mark": "would watch files outside the grants",
})
_group("@debugging", "forbidden", {
    "ptrace process_vm_readv process_vm_writev": "could read or steer processes outside the call",
    "pidfd_getfd kcmp get_robust_list": "could reach the descriptors and addresses of other processes",
    "process_madvise process_mrelease move_pages migrate_pages": "could act on other processes' memory",
    "bpf perf_event_open": "could observe the host and other calls",
    "userfaultfd": "could stall the keeper and the kernel, past the call's time limit",
})
_group("@ipc", "forbidden", {
    "shmget shmat shmdt shmctl semget semop semtimedop semctl": "leaves objects for the next call to find",
    "msgget msgsnd msgrcv msgctl mq_open mq_unlink": "leaves messages for the next call to find",
    "mq_timedsend mq_timedreceive mq_notify mq_getsetattr": "leaves messages for the next call to find",
})
_group("@keyring", "forbidden", {
    "add_key request_key keyctl": "would read the host's keys, and leave keys for the next call to find",
})
_group("@system", "forbidden", {
    "reboot kexec_load kexec_file_load init_module finit_module delete_module": "would change the kernel",
    "settimeofday clock_settime adjtimex clock_adjtime": "would change the host's clock",
    "swapon swapoff acct quotactl quotactl_fd sethostname setdomainname": "would change the host's settings",
    "iopl ioperm vhangup": "would reach the host's hardware and terminals",
    "syslog ustat sysfs lookup_dcookie": "would read the host's log and file systems",
    "uselib": "would load code past `subprocesses`",
})

# From 424 on, a call has one number on every architecture. Many are newer than the host's libseccomp.
SHARED_NUMBERS = dict(zip((
    "pidfd_send_signal", "io_uring_setup", "io_uring_enter", "io_uring_register", "open_tree", "move_mount",
    "fsopen", "fsconfig", "fsmount", "fspick", "pidfd_open", "clone3", "close_range", "openat2",
    "pidfd_getfd", "faccessat2", "process_madvise", "epoll_pwait2", "mount_setattr", "quotactl_fd",
    "landlock_create_ruleset", "landlock_add_rule", "landlock_restrict_self", "memfd_secret",
    "process_mrelease", "futex_waitv", "set_mempolicy_home_node", "cachestat", "fchmodat2",
    "map_shadow_stack", "futex_wake", "futex_wait", "futex_requeue", "statmount", "listmount",
    "lsm_get_self_attr", "lsm_set_self_attr", "lsm_list_modules", "mseal", "setxattrat", "getxattrat",
    "listxattrat", "removexattrat", "open_tree_attr", "file_getattr", "file_setattr", "listns",
    "rseq_slice_yield",
), range(424, 472), strict=True))
# fmt: on
