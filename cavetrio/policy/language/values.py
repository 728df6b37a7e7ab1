"""The single values of a policy, each read one way or refused, and written back the same way."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from ..installed.toolchains import OTHER_NAMES, TOOLCHAINS
from .document import ListNode, MappingNode, Node, ScalarNode, is_blank
from .globs import check_glob
from .hosts import Unbounded
from .model import Condition
from .problems import INVALID, UNBOUNDED, Mistake, closest

T = TypeVar("T")

SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}
BYTES = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
BYTES |= {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
ISOLATION_LEVELS = ("auto", "namespaces", "landlock")
MAX_SECONDS = 365 * 24 * 3600
MAX_SIZE = 1 << 50
MAX_COUNT = 1 << 22  # the most process ids that Linux has

_QUANTITY = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?([A-Za-z]*)")
_INTEGER = r"-?(?:0x[0-9a-fA-F]{1,16}|0o[0-7]{1,22}|0|[1-9][0-9]{0,19})"
_CONDITION = re.compile(rf"(?:& *({_INTEGER}) *(?===))?(==|!=|<=|>=|<|>)? *({_INTEGER})")
_VARIABLE = re.compile(r"\$\{?[A-Za-z_]\w*|%[A-Z_]{3,}%")


def describe(node: Node) -> str:
    if not isinstance(node, ScalarNode):
        return "a list" if isinstance(node, ListNode) else "a mapping"
    return "nothing" if is_blank(node) or node.form == "none" else repr(node.text[:80])


def expected(what: str, node: Node, suggestion: str) -> Mistake:
    return Mistake(node.origin, f"expected {what}, found {describe(node)}", suggestion)


def text(node: Node, what: str) -> str:
    """Read a name, path or pattern. What would make it silently match nothing is refused."""
    if isinstance(node, MappingNode):
        raise expected(what, node, "remove the space after the colon, or put the value in quotes")
    if isinstance(node, ListNode):
        raise expected(what, node, "remove the brackets, or put the value in quotes")
    plain = node.form == "plain"
    if not node.text.strip() or node.form in ("boolean", "none") or (plain and node.text.lower() == "null"):
        raise expected(what, node, "fill it in or remove it")
    if not node.text.isprintable() and (plain or re.search("[\0-\x1f\ud800-\udfff]", node.text)):
        raise Mistake(node.origin, f"{describe(node)} holds an invisible character", "type it again")
    if plain and node.text[0] in "\u2018\u2019\u201c\u201d\u201e\u00ab":
        raise Mistake(node.origin, f"{describe(node)} is in typographic quotes", 'use straight ones: "')
    if plain and (node.text.endswith((",", ";")) or ", " in node.text):
        message = f"{describe(node)} would be one entry, with its punctuation"
        raise Mistake(node.origin, message, "write one entry after each dash, or put it in quotes")
    if node.text != node.text.strip():
        raise Mistake(node.origin, f"{describe(node)} starts or ends with a space", "remove the space")
    return node.text


def checked(check: Callable[[str], T], written: str, node: Node, suggestion: str) -> T:
    """Run a check, and turn its ValueError into a mistake at `node`.

    The error's text is a message, and maybe "; " and a suggestion.
    """
    try:
        return check(written)
    except ValueError as error:
        message, _, own_suggestion = str(error).partition("; ")
        code = UNBOUNDED if isinstance(error, Unbounded) else INVALID
        raise Mistake(node.origin, message, own_suggestion or suggestion, code) from None


def as_boolean(node: Node) -> bool | None:
    if isinstance(node, ScalarNode) and node.form in ("plain", "boolean"):
        return {"true": True, "false": False}.get(node.text.lower())
    return None


def boolean(node: Node) -> bool:
    if (value := as_boolean(node)) is None:
        raise expected(
            "true or false", node, "write true or false, without quotes; yes, no, on and off are text"
        )
    return value


def choice(node: Node, options: tuple[str, ...]) -> str:
    listed = ", ".join(options)
    if (word := text(node, f"one of {listed}")) not in options:
        raise expected(f"one of {listed}", node, f"write {closest(word, options) or options[0]}")
    return word


def toolchain(node: Node) -> str:
    if (name := text(node, "a toolchain's name")) in TOOLCHAINS:
        return name
    if name == "auto":
        raise Mistake(node.origin, "`auto` is not an entry of a list", "write `toolchains: auto`")
    meant = closest(name, (*TOOLCHAINS, *OTHER_NAMES))
    known = f"the toolchains are {', '.join(TOOLCHAINS)}; grant any other with filesystem.read"
    suggestion = f"did you mean `{OTHER_NAMES.get(meant, meant)}`?" if meant else known
    raise Mistake(node.origin, f"unknown toolchain {describe(node)}", suggestion)


def every_toolchain(node: Node) -> str:
    if not isinstance(node, ScalarNode) or node.text != "auto":
        raise expected("auto or a list of toolchains", node, "write auto, [rustup, nvm], or [] for none")
    return node.text


def integer(node: Node, lowest: int, highest: int) -> int:
    written = node.text if isinstance(node, ScalarNode) else ""
    if not re.fullmatch(_INTEGER, written) or not lowest <= int(written, 0) <= highest:
        suggestion = "write it in digits, with no separator or leading zero"
        raise expected(f"a whole number from {lowest} to {highest}", node, suggestion)
    return int(written, 0)


def count(node: Node) -> int:
    return integer(node, 1, MAX_COUNT)


def _quantity(node: Node, units: Mapping[str, float], bare: bool, example: str) -> float:
    match = _QUANTITY.fullmatch(node.text) if isinstance(node, ScalarNode) else None
    if not match:
        raise expected(f"a number and a unit, such as {example}", node, f"the units are {', '.join(units)}")
    number, unit = match.groups()
    factor = {name.lower(): factor for name, factor in units.items()}.get(unit.lower(), bare and not unit)
    if not factor:
        guesses = [number + name for name in units if name.lower().startswith(unit[:1].lower())]
        message = f"{describe(node)} has {'an unclear' if unit else 'no'} unit"
        raise Mistake(
            node.origin, message, f"write {' or '.join(guesses if unit and guesses else [example])}"
        )
    return (float(number) if "." in number else int(number)) * factor


def duration(node: Node) -> float:
    seconds = round(float(_quantity(node, SECONDS, True, "30s")), 6)
    if not 0.001 <= seconds <= MAX_SECONDS:
        raise expected("a time from 1ms to a year", node, "a limit cannot be turned off; raise it instead")
    return seconds


def size(node: Node) -> int:
    # In a file, `memory: 512` is far more likely to mean megabytes than bytes. Code counts in bytes.
    from_code = isinstance(node, ScalarNode) and node.form == "number"
    amount = round(_quantity(node, BYTES, from_code, "512MiB"))
    if not 1 <= amount <= MAX_SIZE:
        raise expected("a size from 1B to 1024TiB", node, "a limit cannot be turned off; raise it instead")
    return amount


def format_limit(name: str, amount: float) -> str | int:
    """A field of `Limits` as a policy would write it."""
    if name in ("processes", "threads"):
        return int(amount)
    if name in ("timeout", "cpu"):
        return f"{amount / 60:.0f}m" if amount % 60 == 0 else f"{amount:f}".rstrip("0").rstrip(".") + "s"
    unit = max((unit for unit in BYTES if amount % BYTES[unit] == 0), key=BYTES.__getitem__)
    return f"{int(amount) // BYTES[unit]}{unit}"


def condition(index: int, node: Node) -> Condition:
    match = _CONDITION.fullmatch(node.text) if isinstance(node, ScalarNode) else None
    if not match or not all(-(1 << 63) <= int(number, 0) < 1 << 64 for number in (match[1] or "0", match[3])):
        suggestion = 'write a 64-bit number (octal as 0o644), "<= 5" or "& 0xff == 3"; only == takes a mask'
        raise expected("a condition on the argument", node, suggestion)
    mask = int(match[1], 0) if match[1] else None
    return Condition(index, match[2] or "==", int(match[3], 0), mask)  # type: ignore[arg-type]


def format_condition(test: Condition) -> str | int:
    if test.mask is not None:
        return f"& {test.mask:#x} == {test.value:#x}"
    return test.value if test.operator == "==" else f"{test.operator} {test.value}"


def variable_name(key: ScalarNode) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key.text):
        raise expected("a variable's name", key, "write NAME: value, with a space after the colon")
    return key.text


def variable_value(node: Node) -> str:
    if not isinstance(node, ScalarNode) or is_blank(node) or node.form == "none":
        raise expected("text", node, 'put the value in quotes; "" is the empty one')
    if node.form == "boolean" or (node.form == "number" and "." in node.text):
        raise Mistake(node.origin, "a bool or float has several spellings as text", "pass a string")
    if re.search("[\0\ud800-\udfff]", node.text):
        raise Mistake(node.origin, "a variable cannot hold a NUL or half a character", "remove it")
    if node.form == "plain" and (_VARIABLE.search(node.text) or node.text.lower() in ("~", "null")):
        suggestion = "put it in quotes to pass this very text; the host's values come through `credentials`"
        raise Mistake(node.origin, f"{describe(node)} would be passed as it is written", suggestion)
    return node.text


def _split_path(node: Node, folder: str) -> tuple[str, str]:
    """The folder that a path starts at, and what was written of the rest."""
    written = text(node, "a path")
    if len(written) > 4096:
        raise Mistake(node.origin, "the path is longer than 4,096 characters", "name a folder above it")
    if _VARIABLE.match(written) or "${" in written:
        raise Mistake(node.origin, "variables are not expanded in paths", "write the path out; ~ is the home")
    if os.sep == "/" and "\\" in written:
        raise Mistake(node.origin, f"{describe(node)} has a backslash", "separate folders with /")
    if not written.startswith("~"):
        return folder, written
    first, _, rest = written.partition("/")
    if not os.path.isabs(home := os.path.expanduser(first)):
        raise Mistake(node.origin, f"{first} is no user's home", f"write ~/{written[1:]} or ./{written}")
    return home, rest.lstrip("/")


def _join(folder: str, rest: str) -> str:
    joined = os.path.normpath(os.path.join(folder, rest))
    return joined[1:] if joined.startswith("//") else joined


def path(node: Node, folder: str) -> str:
    """Read the path of one file or folder. Wildcards pass only in a name that exists, such as `app/[id]`."""
    start, rest = _split_path(node, folder)
    absolute = _join(start, rest)
    wildcard = re.match(r".*(?:[*?]|\[[^/\[]*\]|\{[^/{,]*,[^/{]*\})[^/]*", rest)
    if wildcard and not os.path.lexists(_join(start, wildcard[0])):
        suggestion = "name a folder or file; globs work in `deny`, `read_only` and `sources.include`"
        raise Mistake(node.origin, f"{describe(node)} is a glob, and this key takes none", suggestion)
    return absolute


def pattern(node: Node, folder: str, anywhere: bool = True) -> str:
    """Read a glob, and make it absolute. With `anywhere`, a leading `**/` is not tied to the folder."""
    start, rest = _split_path(node, folder)
    if rest:
        checked(check_glob, rest, node, "correct the glob")
    if anywhere and text(node, "a glob").startswith("**/"):
        return _join("/", rest)
    return _join(glob.escape(start), rest)


def module(node: Node) -> str:
    name = text(node, "a module's name")
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise expected("a module's name", node, "write it as `import` takes it, such as matplotlib.pyplot")
    return name


def program(node: Node, folder: str) -> str:
    name = text(node, "a program")
    if "/" in name:
        return path(node, folder)
    if re.search(r"[\s*?~$\\]", name) or name in (".", ".."):
        raise expected("a program's name or path", node, "list each program, without arguments or wildcards")
    return name
