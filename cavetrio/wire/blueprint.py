"""The shapes of what the supervisor sends. Other processes import this for type checking alone."""

from __future__ import annotations

from typing import Literal, TypedDict

from ..linux.identity import Identity as Identity

# "staged" shows the sandbox's own copy of a folder, where a system folder would show the host's.
BindMode = Literal["read", "write", "device", "staged"]
Level = Literal["namespaces", "landlock"]
Role = Literal["tools", "commands", "sessions"]


class CellPlan(TypedDict):
    """The part of a plan that one cell applies. Plans that differ only in this share a template."""

    cpu: float
    memory: int
    processes: int
    threads: int
    disk: int
    scratch: int  # the size of the scratch filesystem, which a session's other cells use too
    addresses: frozenset[tuple[str, int]]  # connections to these go to the supervisor
    stand_in_ports: frozenset[int]  # and to these ports of a stand-in address


class Blueprint(TypedDict):
    """A runtime, as the keeper sets it up. Paths have no symlinks in them."""

    files: dict[str, bytes]  # written into the root: staged sources and a small /etc
    links: dict[str, str]
    folders: list[str]
    readable: list[str]  # the folders that hold `files`
    binds: list[tuple[str, BindMode]]  # parents first
    executable: list[str] | None  # what Landlock lets run; None for all that can be read
    programs: list[str]  # of those, what may be started by name: not loaders or script interpreters
    interpreter: list[str]  # what it takes to start the template
    role: Role
    level: Level
    workspaces: list[str]
    secret_words: list[str]  # a path with none of these, and no `.env` near its end, is no default secret
    temporary_folders: list[str]  # where the landlock level may keep its files, best first
    watched: frozenset[str]  # the system calls to report, for `cavetrio learn`
    landlock_abi: int
    filter: bytes
    notified: dict[int, tuple[str, str, int]]
    templates_plan: CellPlan  # for the template itself, as it loads
    command: list[str]
    environment: dict[str, str]


# A masked file: its identity, its folder's, a number that changes whenever it may have been replaced,
# its mode, its size and its modification time.
Stamp = tuple[Identity, Identity, int, int, int, int]
# What a call is about to do to a path. "make" is a folder, a symlink or a FIFO; "link" replaces nothing.
Verb = Literal["write", "make", "link", "rename", "remove"]


class Masks(TypedDict):
    """The guarded paths in a cell's host folders."""

    hidden: dict[str, Stamp]
    read_only: dict[str, Stamp]
    writable: dict[str, Stamp]  # exceptions inside `read_only`
    pinned: dict[str, Stamp]  # folders and symlinks that must not be renamed or removed
    # False while folders are moving. A guarded file may then be missing here, so no mask is to be taken away.
    complete: bool


class View(TypedDict):
    """The folders that set one cell's files apart from the plan's."""

    workspace: tuple[str, BindMode] | None
    repository: str | None  # of a workspace that is a linked worktree or a submodule; it has the same mode
    masks: Masks  # at first; the cell's link to the guard brings the changes


class Program(TypedDict):
    """The description of what a template loads."""

    role: Role
    level: Level
    entry: str | None
    library_paths: list[str]
    import_paths: list[str]  # where the staged sources are
    shadowed: list[str]  # libraries whose names the user's modules take
    code: dict[str, bytes]
    libraries: list[str]  # imported if they can be
    preload: list[str]  # must import
    worker_filter: bytes
