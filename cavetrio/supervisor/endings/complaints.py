"""Finds the paths that a failure complains of, and what was being done to each. It only reads text."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Literal, NamedTuple

Deed = Literal["read", "write", "make folder", "fill folder", "use database", "remove", None]

REFUSALS = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)
_NO_FOLDER = "into a non-existent directory"  # pandas
_PHRASES = {os.strerror(number).lower(): number for number in REFUSALS} | {
    "directory nonexistent": errno.ENOENT,  # dash
    "no such file": errno.ENOENT,
    ": not found": errno.ENOENT,
    "no files found": errno.ENOENT,  # DuckDB
    _NO_FOLDER: errno.ENOENT,
    "filenotfounderror: ": errno.ENOENT,
    "permissionerror: ": errno.EACCES,
    "nosuchfileexception: ": errno.ENOENT,  # Java
    "accessdeniedexception: ": errno.EACCES,
}
_SQLITE = re.compile(r"unable to open database file|attempt to write a readonly database")
_DATABASE_ENDINGS = (".db", ".db3", ".sqlite", ".sqlite3", ".duckdb")
_IN_QUOTES = re.compile(r"""(?<=['"])[^'"\n]+(?=['"])""")
_DATABASE_URL = re.compile(r"^(file:(//(?=/))?|sqlite[+\w]*:///)|\?.*")
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception): ")
_FROM_A_GLOB_ON = re.compile(r"/[^/]*\*.*")
_QUOTED = re.compile(r"""(?<!\w)['"\u2018`]([^'"\u2019`]+)['"\u2019`]""")
_LINK_TARGET = re.compile(r"(?<=symlink )'[^']*' -> ")  # text for a new link to hold, and no path to reach
_BARE = re.compile(r"(?<= )/[^:()]*[^\s:()](?=: | \(|$)|(?<= )[^\s:()]+(?=: | \(|$)")
_SHELL = re.compile(r"\S*sh: ")
_REMOVING = re.compile(r"(?<![a-z])(remov|unlink|rmdir|rmtree|renam|mov[ei]|replace\()|^(\S*/)?(rm|mv):")
_MAKING_FOLDER = re.compile(r"(?<![a-z])(mkdir|makedirs|create directory)")
_WRITING = re.compile(
    r"(?<![a-z])(creat|writ|touch|lock|chmod|utime|truncat|symlink|save|changing"
    r"|to_(csv|parquet|excel|json|pickle|feather|html)|basefilename)"  # the last is in logging's handlers
    r"""|^(\S*/)?tee:|(, ?|open\(|mode ?= ?)['"]([wax][bt+]*(:\w*)?|r[bt]?\+[bt]?)['"]|o_(wronly|rdwr)"""
)
_READING = re.compile(r"(?<![a-z])(read(?!-only)|execute|listdir|scandir)")
_NO_COMMAND = re.compile(r"(?m) ([\w.+-]{1,100}): (?:command )?not found$")
_CHANGE_OF_FOLDER = re.compile(r"""\bcd\s+['"]?([^\s'";&|()<>`]+)""")
_MOST_FOLDERS = 4
_IN_ETC = re.compile(r"(?<![\w./-])/etc(?:/[\w.+@-]*[\w+])+")
_FAILING = re.compile(
    r"(?i)\b(can(no|')t|could( no|n')t|unable to|failed to) (open|read|find|load|locate|access|stat)"
    r"|not (found|exist)|no such|missing|permission denied"
)
_STRING = re.compile(r"""(?P<mode>(['"])[rwaxbt+]{1,3}(:\w*)?\2)|(['"]).*?\4""")


class Complaint(NamedTuple):
    """An errno, the path that it was about, and what was being done to that."""

    number: int
    path: str
    deed: Deed


def complaints_in(lines: list[str], start: str, command: str) -> Iterator[Complaint]:
    """Each one such as `cat: /etc/shadow: No such file or directory`."""
    for index, line in enumerate(lines):
        phrase = next((phrase for phrase in _PHRASES if phrase in line.lower()), None)
        if phrase is None or (phrase == ": not found" and not _SHELL.match(line)):  # as of a URL's path
            continue
        if index and lines[index - 1].startswith('  File "') and line.startswith("    "):
            continue  # a line of code in a traceback
        number = _PHRASES[phrase]
        if index >= 3 and lines[index - 1] == "Caused by:":  # as Rust programs word it
            line = f"{lines[index - 3]}: {line.strip()}"
        line = _LINK_TARGET.sub("", line)
        names = _QUOTED.findall(line) or [name for name in _BARE.findall(line) if name.lower() not in phrase]
        # Of bare words, the others are the program's name, a line number and the like.
        for name in [name for name in names if "/" in name] or names[-1:]:
            deed: Deed
            if phrase == _NO_FOLDER:
                deed = "fill folder"
            elif "Error: [Errno " in line:
                deed = deed_in_traceback(lines[: index + 1], name)
            elif _EXCEPTION.match(line):
                # A native library opened it. Its Python code says little, and it may write in order to read.
                deed = deed_in_traceback(lines[: index + 1], name, code_depth=0)
                deed = _deed_in(line.replace(name, "")) if deed in (None, "read") else deed
                name = _FROM_A_GLOB_ON.sub("", name)
            elif re.search(rf""">\s*['"]?{re.escape(name)}""", command):
                deed = "write"
            else:
                deed = _deed_in(line.replace(name, "")) or ("read" if _SHELL.match(line) else None)
                name = _FROM_A_GLOB_ON.sub("", name)  # a shell leaves a pattern that matches nothing as it is
            yield Complaint(number, os.path.join(start, name), deed)


def settings_in(lines: list[str]) -> Iterator[Complaint]:
    """The paths in /etc that lines about a failure name. Programs word those in too many ways to list."""
    for line in lines:
        if "/etc/" in line and _FAILING.search(line) and _deed_in(_IN_ETC.sub("", line)) in (None, "read"):
            yield from (Complaint(errno.ENOENT, path, "read") for path in _IN_ETC.findall(line))


def folders_entered(command: str, start: str) -> list[str]:
    """Where the first few `cd`s of a command may lead, each from `start` or from the one before."""
    names = _CHANGE_OF_FOLDER.findall(command)[:_MOST_FOLDERS]
    return [*(os.path.join(start, name) for name in names), *accumulate(names, os.path.join, initial=start)]


def missing_commands(text: str) -> list[str]:
    """The names that a shell says it did not find on PATH."""
    return _NO_COMMAND.findall(text)


def is_database(path: str) -> bool:
    return path.lower().removesuffix(".wal").endswith(_DATABASE_ENDINGS)


def sqlite_has_failed(report: str) -> bool:
    """Whether it could not open or change a file. Its errors do not say which."""
    return bool(_SQLITE.search(report))


def databases_in(texts: Iterable[str], start: str) -> list[str]:
    """The database files that these texts are, or have in quotes, as paths or as URLs."""
    names = (_DATABASE_URL.sub("", name) for text in texts for name in _IN_QUOTES.findall(text) or [text])
    return [os.path.join(start, name) for name in names if is_database(name)]


def deed_in_traceback(lines: list[str], path: str, code_depth: int = 2) -> Deed:
    """By the frames of the exception that names the path, from the innermost to the user's own.

    Of a library's frames, only the innermost `code_depth` are judged by more than their function's name.
    """
    name = os.path.basename(path)
    end = next((at for at, line in enumerate(lines) if name in line and "[Errno " in line), len(lines))
    frames = [at for at in range(end) if lines[at].startswith('  File "')]
    # `Path.write_text` and its like call an `open` whose mode is a variable: their own name must tell.
    for depth, at in enumerate(reversed(frames)):
        code = lines[at + 1] if at + 1 < end and lines[at + 1].startswith("    ") else ""
        is_library = "/lib/python" in lines[at] or "<frozen " in lines[at]
        code = "" if is_library and depth >= code_depth else _STRING.sub(r"\g<mode>", code)
        deed = _deed_in(code + (lines[at].rpartition(",")[2] if is_library else ""))
        if deed or not is_library:
            return deed
    return None


def _deed_in(text: str) -> Deed:
    text = text.lower()
    if _REMOVING.search(text):
        return "remove"
    if _MAKING_FOLDER.search(text):
        return "make folder"
    return "write" if _WRITING.search(text) else "read" if _READING.search(text) else None
