"""Git's configuration as text: its settings, which of them are harmless, and which name something to run."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress

Setting = tuple[str, str | None]  # the key as `git config --list` spells it, and its value if it has one

_SPACE = re.compile(r"(?:[ \t\n]|[#;][^\n]*)*+")
_SECTION = re.compile(r'\[([A-Za-z0-9.-]+)(?:[ \t]+"((?:[^"\\\n]|\\.)*+)")?\]')
_KEY = re.compile(r"([A-Za-z][A-Za-z0-9-]*)[ \t]*(=|\n)")
_PIECE = re.compile(r'[^"\\ \t\n#;]+|\\.|.', re.DOTALL)
_ESCAPES = {"\n": "", "t": "\t", "b": "\b", "n": "\n", "\\": "\\", '"': '"'}

_ANY = r"(?s:.*)"
_FALSE = "(?i:false|no|off|0)"
_WORD = r"[a-z][a-z-]*"
# Another scheme, or `name::address`, makes Git run a helper of that name.
_PLACE = r"(?:https?|ssh|git|file)://[^-\s]\S*|(?!-)(?!.*::)(?!.*://).+"
# Each key that cannot make Git run a program, with the values for which that holds.
_HARMLESS = {
    r"core\.(repositoryformatversion|bare|filemode|logallrefupdates|ignorecase|precomposeunicode|symlinks"
    r"|autocrlf|safecrlf|eol|quotepath|whitespace|abbrev|commentchar|compression|longpaths|preloadindex"
    r"|sparsecheckout|sparsecheckoutcone|untrackedcache|trustctime|checkstat|fsync|fsyncobjectfiles)": _ANY,
    r"(core\.fsmonitor|commit\.gpgsign|tag\.gpgsign)": _FALSE,
    r"(user|author|committer)\.(name|email|useconfigonly)": _ANY,
    r"extensions\.(objectformat|worktreeconfig|refstorage|relativeworktrees|partialclone)": _WORD + r"\d*",
    r"(remote|submodule)\..+\.(url|pushurl)|branch\..+\.(remote|pushremote)|remote\.pushdefault": _PLACE,
    r"remote\..+\.(fetch|push|tagopt|prune|prunetags|mirror|promisor|partialclonefilter|gh-resolved)": _ANY,
    r"branch\..+\.(merge|rebase|description|vscode-merge-base)|branch\.(autosetup(merge|rebase)|sort)": _ANY,
    r"submodule\.(active|recurse|.+\.(active|branch|ignore|shallow|fetchrecursesubmodules))": _ANY,
    r"submodule\..+\.update": "checkout|rebase|merge|none",
    r"pull\.(rebase|ff)|push\.(default|autosetupremote|followtags)|fetch\.(prune|prunetags)": _ANY,
    r"merge\.(ff|conflictstyle|renames)|rebase\.(autostash|autosquash|updaterefs)": _ANY,
    r"diff\.(renames|algorithm|colormoved|noprefix|context)|log\.(date|decorate|follow)|tag\.sort": _ANY,
    r"(color|advice|column|status|rerere|index|pack|feature)\..+": _ANY,
    r"init\.defaultbranch|gc\.(auto|autodetach)|maintenance\.auto|commit\.verbose|apply\.whitespace": _ANY,
    r"lfs\.repositoryformatversion|safe\.directory|blame\.ignorerevsfile|http\.postbuffer": _ANY,
    r"receive\.denycurrentbranch": "ignore|warn|refuse",
    r"alias\.[^.]+": _WORD,
}
_COMMANDS = re.compile(
    r"core\.(fsmonitor|pager|editor|sshcommand|askpass|gitproxy|alternaterefscommand)|(pager|alias)\..+"
    r"|.+\.(editor|external|textconv|command|clean|smudge|process|driver|cmd|path|program|helper|difffilter"
    r"|uploadpack|receivepack|update)"
)
_TOP = re.compile(r"\$\(git rev-parse --show-toplevel\)|\$\{?PWD\}?")
_BEFORE_A_PROGRAM = re.compile(r"\w+=.*|env|exec|command|time|if|then|else|do|!")
_INTERPRETERS = re.compile(
    r"(ba|da|z|k)?sh|source|\.|python[\d.]*|node|deno|bun|uv|perl|ruby|php|lua|awk|sed"
)
_INCLUDES = re.compile(r"include\.path|includeif\..*\.path")


def parse(text: str) -> list[Setting]:
    """Parse a configuration file into its settings.

    Raises ValueError for what Git would refuse, and for what its versions read differently.
    """
    text = text.removeprefix("\ufeff").replace("\r\n", "\n") + "\n"
    if re.search(r"[\0\r\v\f]", text):
        raise ValueError("it holds a control character")
    settings: list[Setting] = []
    section, at = "", 0
    while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        if found := _SECTION.match(text, at):
            subsection = "" if found[2] is None else "." + re.sub(r"\\(.)", r"\1", found[2])
            section, at = found[1].lower() + subsection, found.end()
        elif section and (found := _KEY.match(text, at)):
            value, at = _value(text, found.end()) if found[2] == "=" else (None, found.end())
            settings.append((f"{section}.{found[1].lower()}", value))
        else:
            raise ValueError(f"line {text.count(chr(10), 0, at) + 1} is neither a section nor a setting")
    return settings


def _value(text: str, start: int) -> tuple[str, int]:
    """The value that starts there, and where the text goes on."""
    parts: list[str] = []
    spaces, is_quoted = "", False
    for found in _PIECE.finditer(text, start):
        piece = found[0]
        if piece == "\n" and is_quoted:
            raise ValueError("a quote is never closed")
        if not is_quoted and piece in "\n#;":
            return "".join(parts), found.start()
        if not is_quoted and piece in " \t":
            spaces += piece if parts else ""
            continue
        if piece == '"':
            is_quoted, piece = not is_quoted, ""
        elif piece[0] == "\\":
            if piece[1:] not in _ESCAPES:
                raise ValueError(f"{piece!r} is not an escape")
            piece = _ESCAPES[piece[1:]]
        parts += filter(None, (spaces, piece))
        spaces = ""
    if is_quoted:
        raise ValueError("a quote is never closed")
    return "".join(parts), len(text)


def is_harmless(setting: Setting) -> bool:
    key, value = setting
    return any(
        re.fullmatch(keys, key) and re.fullmatch(values, "true" if value is None else value)
        for keys, values in _HARMLESS.items()
    )


def included(settings: list[Setting]) -> list[str]:
    """The files that the settings include, under any condition."""
    return [value for key, value in settings if value and _INCLUDES.fullmatch(key)]


def scripts(settings: list[Setting]) -> Iterator[str]:
    """The paths of the programs and scripts that the commands in the settings start."""
    for key, value in settings:
        if not value or not _COMMANDS.fullmatch(key) or _INCLUDES.fullmatch(key):
            continue
        if key.startswith("alias.") and not value.startswith("!"):
            continue
        if key.endswith((".program", ".path", ".askpass", ".fsmonitor")) and "/" in value:
            yield value  # these may be a path as it is, spaces and all
        line = _TOP.sub(".", value.removeprefix("!")).replace("$HOME", "~").replace("\n", ";")
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        with suppress(ValueError):  # the shell would refuse it too
            yield from _started_by(words)


def _started_by(words: Iterable[str]) -> Iterator[str]:
    is_program, is_script = True, False
    for word in words:
        if not word.strip(";&|(){}") or (is_program and _BEFORE_A_PROGRAM.fullmatch(word)):
            is_program, is_script = True, False
        elif is_program:
            yield from [word] * ("/" in word)
            is_program, is_script = False, bool(_INTERPRETERS.fullmatch(word.rpartition("/")[2]))
        elif is_script and not word.startswith("-") and word != "run":
            yield word
            is_script = False
