"""Starts programs that lie in a private folder, and refuses hidden ones, which Landlock's rules cover.

The kernel looks the path up again after the keeper has. So while a hidden file could be started, the new
program is checked once more, after it has been loaded and before it runs.
"""

from __future__ import annotations

import errno
import os
import stat
import struct

from ...linux import processes
from ...linux.pathnames import trace
from ...linux.paths import locate
from ...linux.processes import Descriptor
from ...linux.remote_memory import read_memory
from .. import arguments
from .places import Places, path_of, reopen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...linux.ptrace import Argument
    from ...linux.seccomp import Notification
    from ..guard_link import GuardLink
    from .tracing import Tracer

_LONGEST_CHAIN = 8  # of interpreters; the kernel follows fewer
_SCRIPT_HEAD = 256
_LONGEST_PATH = 4096
_LARGEST_TABLE = 1 << 16
_MOST_DETOURS = 40
_PT_INTERP = 3
_MOST_ARGUMENTS = 1 << 18
_OWN_FOLDERS = ("/proc/self", "/proc/thread-self")
# By the size of an entry: where an ELF header has its table of segments, and an entry its kind and extent.
_ELF_LAYOUTS = {56: ("=32xQ14xHH", "=I4xQ16xQ16x"), 32: ("=28xI10xHH", "=II8xI12x")}


def start_program(
    places: Places, tracer: Tracer, guard: GuardLink | None, call: Notification, name: str
) -> None:
    rules = places.path_rules
    folder_index, path_index = (0, 1) if name == "execveat" else (None, 0)
    written = arguments.read_text(call, path_index)
    if not written and name == "execveat":
        path, changes = arguments.start_link(call, folder_index), {}
    else:
        path = places.absolute(call, folder_index, written)
        changes = _changes_for_private_files(places, call, path, path_index)
        path = places.redirects.moved(path) or path
    if rules.may_hide_programs:
        _check_chain(places, guard, call, path)
    if not (changes or rules.may_hide_programs):
        return call.proceed()

    def check_program(pid: int) -> None:
        with places.backend.brokering:
            _check_loaded(places, pid)

    return tracer.repeat(
        call,
        changes,
        written,
        check_program=check_program,
        can_do_without=lambda: not rules.hides_a_program(),
    )


def _changes_for_private_files(
    places: Places, call: Notification, path: str, index: int
) -> dict[int, Argument]:
    """The path and the arguments to use, if the program or a script's interpreter is in a private folder.

    Such a script's interpreter is started in its place, so that it gets the name that the caller knows.
    """
    first, moved = places.redirects.moved(path), places.redirects.moved
    program, words, is_moved = first or path, [arguments.read_text(call, index)], first is not None
    for _ in range(_LONGEST_CHAIN):
        if not (line := _first_line(places, program)):
            break
        words = [*line, *words]
        interpreter = places.absolute(call, None, line[0])
        program, is_moved = moved(interpreter) or interpreter, is_moved or moved(interpreter) is not None
    if not is_moved:
        return {}
    os.stat(program)  # a search of PATH goes on from here, without being traced
    if len(words) == 1:
        return {index: os.fsencode(program)}
    given = _addresses_at(call, call.arguments[index + 1])
    return {index: os.fsencode(program), index + 1: [*map(os.fsencode, words), *given[1:]]}


def _first_line(places: Places, path: str) -> list[str]:
    """The interpreter and any argument that an executable script names. Empty for all else."""
    if places.backend.lists_programs or not os.access(path, os.X_OK):
        return []
    try:
        with Descriptor(locate(path, 0)) as file:
            if not stat.S_ISREG(os.fstat(file).st_mode):
                return []
            places.check_file(file, writing=False)
            with Descriptor(reopen(file, os.O_RDONLY)) as opened:
                return _words_of(os.read(opened, _SCRIPT_HEAD))
    except OSError:
        return []


def _words_of(head: bytes) -> list[str]:
    line = head[2:].split(b"\n")[0].split(b"\0")[0].strip(b" \t") if head.startswith(b"#!") else b""
    name = line.replace(b"\t", b" ").split(b" ")[0]
    return [os.fsdecode(word) for word in (name, line[len(name) :].lstrip(b" \t")) if word]


def _addresses_at(call: Notification, address: int) -> list[int]:
    """A null-terminated array in the caller's memory."""
    found: list[int] = []
    while address and len(found) < _MOST_ARGUMENTS:
        page = read_memory(call.thread, address + 8 * len(found), _LONGEST_PATH)
        if not (more := memoryview(page[: len(page) & ~7]).cast("Q").tolist()):
            raise OSError(errno.EFAULT, "no end to it")
        if 0 in more:
            return found + more[: more.index(0)]
        found += more
    if found:
        raise OSError(errno.E2BIG, "too many arguments")
    return found


def _check_chain(places: Places, guard: GuardLink | None, call: Notification, path: str) -> None:
    """Raise unless the program, and each interpreter that the kernel would load for it, is shown."""
    paths = [path if path.startswith(f"/proc/{call.thread}/") else _as_the_caller_means(call, path)]
    for each in paths:
        with Descriptor(each) as file:
            if not stat.S_ISREG(os.fstat(file).st_mode):
                raise OSError(errno.EACCES, "not a program")
            if guard:
                guard.note_if_hidden(path_of(file))
            places.check_file(file, writing=False)
            named = [places.absolute(call, None, name) for name in _interpreters(file)]
            paths += [_as_the_caller_means(call, places.redirects.moved(name) or name) for name in named]
        if len(paths) > _LONGEST_CHAIN:
            raise OSError(errno.ELOOP, "too many interpreters")


def _check_loaded(places: Places, pid: int) -> None:
    """Raise unless the program and the loader that a stopped process has mapped are shown."""
    with Descriptor(f"/proc/{pid}/exe") as program:
        places.check_file(program, writing=False)
        own = path_of(program)
    with open(f"/proc/{pid}/maps", "rb") as maps:
        rows = [line.rstrip(b"\n").split(None, 5) for line in maps]
    for real in {os.fsdecode(row[5]) for row in rows if row[4] != b"0"} - {own.replace("\n", "\\012")}:
        # That table escapes a line break, so such a name cannot be judged.
        if (
            "\\" in real
            or places.path_rules.has_a_hidden_name(real)
            or places.path_rules.mode(real) == "hidden"
        ):
            raise OSError(errno.EACCES, "a hidden loader")


def _as_the_caller_means(call: Notification, path: str) -> str:
    """A path that leads us where this one leads the caller, to whom /proc/self is another folder."""
    for _ in range(_MOST_DETOURS):
        detour = next(((step, list(left)) for step, left in trace(path) if step in _OWN_FOLDERS), None)
        if detour is None:
            return path
        own = f"/proc/{processes.status_field(call.thread, b'Tgid')}"
        own += f"/task/{call.thread}" if detour[0] == "/proc/thread-self" else ""
        path = os.path.join(own, *reversed(detour[1]))
    raise OSError(errno.ELOOP, "too many links")


def _interpreters(file: int) -> list[str]:
    """What a script's first line or an ELF file's header names. An unreadable program is refused."""
    with Descriptor(reopen(file, os.O_RDONLY)) as opened:
        head = os.pread(opened, _SCRIPT_HEAD, 0).ljust(_SCRIPT_HEAD, b"\0")
        names = []
        if head.startswith(b"#!"):
            return _words_of(head)[:1]
        if head.startswith(b"\x7fELF"):
            # The kernel goes by the size of an entry, whichever class the header claims.
            for size, (header, entry) in _ELF_LAYOUTS.items():
                start, entry_size, count = struct.unpack_from(header, head)
                if entry_size == size and size * count <= _LARGEST_TABLE:
                    table = os.pread(opened, size * count, start).ljust(size * count, b"\0")
                    named = [each[1:] for each in struct.iter_unpack(entry, table) if each[0] == _PT_INTERP]
                    names += [os.pread(opened, min(length, _LONGEST_PATH), at) for at, length in named[:1]]
    return [os.fsdecode(text) for each in names if (text := each.split(b"\0")[0])]
