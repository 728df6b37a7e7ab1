"""The system calls that `cavetrio learn` observes, and where each one has its paths."""

# For each path: the argument with its folder's descriptor (None for the working directory), the path's
# argument, and what is done to it, or else the argument that holds `open`'s flags. "name" is making or
# removing it; "from" and "to" are the ends of a move or a hard link.
PathArgument = tuple[int | None, int, str | int]

FORKS = ("clone", "fork", "vfork")
WATCHED: dict[str, tuple[PathArgument, ...]] = {
    "open": ((None, 0, 1),),
    "openat": ((0, 1, 2),),
    "execve": ((None, 0, "exec"),),
    "execveat": ((0, 1, "exec"),),
    **dict.fromkeys(("stat", "lstat", "statfs", "access", "readlink", "chdir"), ((None, 0, "look"),)),
    **dict.fromkeys(("newfstatat", "statx", "faccessat", "faccessat2", "readlinkat"), ((0, 1, "look"),)),
    "creat": ((None, 0, "create"),),
    **dict.fromkeys(("truncate", "chmod", "chown", "lchown", "utime", "utimes"), ((None, 0, "write"),)),
    **dict.fromkeys(("fchmodat", "fchownat", "utimensat"), ((0, 1, "write"),)),
    **dict.fromkeys(("mkdir", "rmdir", "unlink", "mknod"), ((None, 0, "name"),)),
    **dict.fromkeys(("mkdirat", "unlinkat", "mknodat"), ((0, 1, "name"),)),
    **dict.fromkeys(("rename", "link"), ((None, 0, "from"), (None, 1, "to"))),
    **dict.fromkeys(("renameat", "renameat2", "linkat"), ((0, 1, "from"), (2, 3, "to"))),
    "symlink": ((None, 1, "name"),),
    "symlinkat": ((1, 2, "name"),),
}
