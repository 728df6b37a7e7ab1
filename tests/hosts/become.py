"""Runs a command as it would run on another host: `python become.py TRAIT... -- COMMAND...`.

The traits are the functions in TRAITS, applied in the order given. The kernel enforces each of them, for the
command and all its descendants.
"""

import errno
import os
import pwd
import struct
import sys

import pyseccomp
from pyseccomp import ALLOW, ERRNO, MASKED_EQ, Arg

from cavetrio.linux import namespaces, prctl
from cavetrio.linux.libc import syscall

OTHER_NAMESPACES = [getattr(namespaces, kind) for kind in ("MOUNT", "CGROUP", "UTS", "IPC", "PID", "NETWORK")]
MOUNT_CALLS = "mount umount2 pivot_root open_tree move_mount mount_setattr fsopen fsconfig fsmount fspick"
# Docker's default profile is an allowlist. These are the calls that it leaves out, or ties to a capability
# that a container does not get.
REFUSED_BY_DOCKER = f"""
    {MOUNT_CALLS} unshare setns sethostname setdomainname
    kcmp pidfd_getfd process_madvise userfaultfd bpf perf_event_open fanotify_init open_by_handle_at
    io_uring_setup io_uring_enter io_uring_register add_key keyctl request_key
    get_mempolicy set_mempolicy set_mempolicy_home_node mbind migrate_pages move_pages
    acct quotactl quotactl_fd swapon swapoff reboot kexec_load kexec_file_load syslog vhangup iopl ioperm
    init_module finit_module delete_module settimeofday clock_settime lookup_dcookie sysfs ustat uselib
"""
# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP, NET_BIND_SERVICE, NET_RAW, SYS_CHROOT,
# MKNOD, AUDIT_WRITE and SETFCAP.
DOCKERS_CAPABILITIES = 0xA804_25FB


def refusing(names, error=errno.EPERM):
    rules = pyseccomp.SyscallFilter(ALLOW)
    rules.set_attr(pyseccomp.Attr.CTL_NNP, not may_administer())  # the hosts imitated here do not set it
    for name in names.split():
        rules.add_rule(ERRNO(error), name)
    return rules


def may_administer():
    with open("/proc/self/status") as status:
        (effective,) = (int(line.split()[1], 16) for line in status if line.startswith("CapEff"))
    return bool(effective & 1 << 21)


def docker():
    """Default Docker's seccomp profile and, for root, its capabilities."""
    rules = refusing(REFUSED_BY_DOCKER)
    rules.add_rule(ERRNO(errno.ENOSYS), "clone3")
    for flag in (namespaces.USER, *OTHER_NAMESPACES):
        rules.add_rule(ERRNO(errno.EPERM), "clone", Arg(0, MASKED_EQ, flag, flag))
    rules.load()
    if may_administer():
        keep_capabilities(DOCKERS_CAPABILITIES)


def no_capabilities():
    """`docker run --cap-drop ALL --security-opt no-new-privileges`."""
    if os.geteuid() == 0:
        keep_capabilities(0)
    prctl.forbid_new_privileges()


def keep_capabilities(kept):
    with open("/proc/sys/kernel/cap_last_cap") as last:
        for capability in range(int(last.read()) + 1):
            if not kept >> capability & 1:
                prctl.drop_from_bounding_set(capability)
    syscall("capset", struct.pack("Ii", 0x2008_0522, 0), struct.pack("6I", kept, kept, 0, 0, 0, 0))


def ubuntu():
    """As under AppArmor's restriction, a user namespace can be made, and then gives no power."""
    rules = refusing(f"{MOUNT_CALLS} sethostname")
    for flag in OTHER_NAMESPACES:
        rules.add_rule(ERRNO(errno.EPERM), "unshare", Arg(0, MASKED_EQ, flag | namespaces.USER, flag))
    rules.load()


def no_mounts():
    """Every namespace can be made, and the refusal comes later still, as under a container's AppArmor."""
    refusing(MOUNT_CALLS, errno.EACCES).load()


def no_id_maps():
    """The user namespace is made, and its `uid_map` is refused: root needs CAP_SETFCAP to map itself."""
    if (user := os.geteuid()) != 0:
        group = os.getegid()
        namespaces.unshare(namespaces.USER)
        for name, value in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
            namespaces.write_setting(f"/proc/self/{name}", value)
    keep_capabilities(DOCKERS_CAPABILITIES & ~(1 << 31))


def no_tracing():
    """A service whose seccomp profile leaves out the calls for debugging."""
    refusing("ptrace process_vm_readv process_vm_writev").load()


def no_landlock():
    """A kernel that was started without it."""
    refusing("landlock_create_ruleset landlock_add_rule landlock_restrict_self", errno.EOPNOTSUPP).load()


def before_5_3():
    """A kernel, or gVisor, with no process descriptors either."""
    no_landlock()
    refusing("pidfd_open close_range openat2", errno.ENOSYS).load()


def ordinary_user():
    """`nobody`, unless this is an ordinary user already."""
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        os.setgroups([])
        os.setgid(nobody.pw_gid)
        os.setuid(nobody.pw_uid)
        os.environ.update(USER="nobody", LOGNAME="nobody")


TRAITS = (
    docker,
    no_capabilities,
    ubuntu,
    no_mounts,
    no_id_maps,
    no_tracing,
    no_landlock,
    before_5_3,
    ordinary_user,
)

if __name__ == "__main__":
    end = sys.argv.index("--")
    for name in sys.argv[1:end]:
        {trait.__name__: trait for trait in TRAITS}[name]()
    os.execvp(sys.argv[end + 1], sys.argv[end + 1 :])
