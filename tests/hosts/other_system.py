"""`python other_system.py darwin|win32 CODE` runs CODE while cavetrio sees that system's standard library.

Other packages see the real one, as they do work there. Paths stay those of POSIX.
"""

import builtins
import sys
import types

# For each module, how the names begin that the system lacks. An empty beginning removes the module.
LINUX_ONLY = {
    "os": "O_PATH O_TMPFILE O_NOATIME O_DIRECT$ pidfd_ P_PIDFD memfd_ eventfd sched_ splice pipe2 getrandom "
    "getxattr setxattr listxattr removexattr unshare setns CLONE_ copy_file_range posix_fa getresuid",
    "select": "epoll EPOLL",
    "signal": "pidfd_ SIGRT sigtimedwait sigwaitinfo",
    "socket": "AF_NETLINK SO_PEERCRED SO_PASSCRED SOCK_CLOEXEC SOCK_NONBLOCK MSG_CMSG_CLOEXEC TCP_CORK",
    "resource": "prlimit",
    "fcntl": "F_SETPIPE F_GETPIPE F_SEAL F_ADD_SEALS",
    "pyseccomp": "",
}
UNIX_ONLY = {
    "os": "O_NONBLOCK O_CLOEXEC O_NOFOLLOW O_DIRECTORY O_NOCTTY O_ACCMODE fork getuid geteuid getgid getegid "
    "uname sysconf confstr statvfs fstatvfs killpg getpgid setsid wait3 wait4 WNOHANG pread pwrite mkfifo "
    "chown environb posix_spawn register_at_fork",
    "select": "poll POLL",
    "signal": "SIGKILL SIGHUP SIGSTOP SIGCONT SIGPIPE SIGCHLD SIGWINCH SIGXFSZ SIGSYS SIGQUIT pthread_",
    "socket": "AF_UNIX SCM_ CMSG_ MSG_DONTWAIT MSG_NOSIGNAL send_fds recv_fds",
    **dict.fromkeys(("fcntl", "resource", "pwd", "grp", "termios", "tty", "pty"), ""),
}
SYSTEMS = {"darwin": ("posix", [LINUX_ONLY]), "win32": ("nt", [LINUX_ONLY, UNIX_ONLY])}


def imitate(platform):
    os_name, tables = SYSTEMS[platform]
    replaced = {("sys", "platform"): platform, ("os", "name"): os_name}
    real_import = builtins.__import__

    def lacks(module, name):
        lists = [table[module] for table in tables if module in table]
        return any(f"{name}$".startswith(tuple(names.split() or [""])) for names in lists)

    class Reduced(types.ModuleType):
        def __getattr__(self, name):
            if lacks(self.__name__, name):
                raise AttributeError(f"{platform} has no {self.__name__}.{name}")
            return replaced.get((self.__name__, name)) or getattr(sys.modules[self.__name__], name)

    def import_as_there(name, importer=None, locals=None, fromlist=(), level=0):
        is_ours = level == 0 and (importer or {}).get("__name__", "").startswith("cavetrio")
        if is_ours and lacks(name, ""):
            raise ModuleNotFoundError(f"{platform} has no {name}", name=name)
        module = real_import(name, importer, locals, fromlist, level)
        return Reduced(name) if is_ours and name in {"sys", *LINUX_ONLY} else module

    builtins.__import__ = import_as_there


if __name__ == "__main__":
    _, platform, *sys.argv = sys.argv
    imitate(platform)
    exec(sys.argv[0], {"__name__": "__main__"})
