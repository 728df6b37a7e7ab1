"""Values to JSON and back, with nothing changed silently. `decode` takes bytes from untrusted workers.

The JSON is Python's dialect: `NaN`, `Infinity` and `-Infinity` are written as such.
"""

from __future__ import annotations

import gc
import json
import sys
from collections.abc import Iterable, Mapping, Set
from itertools import accumulate
from math import isfinite
from typing import Any

import msgspec

from .objects import simplify

MAX_DEPTH = 200
MAX_DIGITS = 4300  # Python's own default: converting an integer to or from text takes quadratic time

_TOO_BIG = 10**MAX_DIGITS
_SCALARS: frozenset[type] = frozenset({str, int, bool, type(None)})
_CONTAINERS: frozenset[type] = frozenset({dict, list, tuple})
_PLAIN = _SCALARS | _CONTAINERS | {float}
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_CHUNK = 1 << 16
_MANY = 32  # items, from which it pays to examine a container a level at a time
_USUAL_DEPTH = 12
_MOST_IN_A_LEVEL = 1 << 22  # containers that hold themselves would multiply without end
_write = msgspec.json.Encoder().encode
_read = msgspec.json.Decoder().decode


class Unsendable(ValueError):
    """A value that JSON cannot carry. `path` holds the keys and indexes that lead to it."""

    def __init__(self, problem: str, path: tuple[str | int, ...] = ()) -> None:
        super().__init__(f"{place(path) or 'the value'} {problem}")
        self.problem = problem
        self.path = path


class Malformed(ValueError):
    """Bytes that are not JSON within the limits."""


def place(path: Iterable[str | int]) -> str:
    """Spell a path into a value, as in `rows[3].name`. Odd keys are quoted, and long paths shortened."""
    steps = [
        f".{step}" if isinstance(step, str) and step.isidentifier() and len(step) <= 60 else f"[{step!r:.60}]"
        for step in path
    ]
    if len(steps) > 12:
        steps[6:-6] = ["[...]"]
    return "".join(steps).removeprefix(".")


def encode(value: object) -> bytes:
    """Write `value` as JSON, or raise `Unsendable`."""
    try:
        if sys.get_int_max_str_digits() == MAX_DIGITS:
            try:
                return _write(_plain(value, _SCALARS, set(), 1))
            except Unsendable:
                raise
            except ValueError:
                pass  # a lone surrogate or a huge integer: go again, and look at every scalar
        return _write(_plain(value, frozenset(), set(), 1))
    except RecursionError:
        raise Unsendable("is nested too deeply") from None


def _plain(value: Any, trusted: frozenset[type], parents: set[int], depth: int) -> Any:
    """Copy `value` into what msgspec writes faithfully. Scalars of `trusted` types pass unexamined."""
    kind = type(value)
    if kind is not dict and kind is not list and kind is not tuple:
        if kind in trusted:
            return value
        if kind is float or kind in _SCALARS:
            return _scalar(value)
    elif len(value) >= _MANY and trusted and depth < MAX_DEPTH - _USUAL_DEPTH and _is_plain(value):
        return value
    identity = id(value)
    if identity in parents:
        raise Unsendable(f"is a {kind.__name__} that contains itself")
    parents.add(identity)
    result: Any
    step: Any
    if kind is dict:
        result = value.copy()
        for step in value:
            if type(step) is not str or not trusted:
                result = _with_text_keys(value)
                break
        items = result.items()
    elif kind is list or kind is tuple:
        result = list(value)
        items = enumerate(result)
    else:
        result = _plain(_simplify(value), trusted, parents, depth)
        parents.remove(identity)
        return result
    if depth > MAX_DEPTH:
        raise Unsendable(f"is nested more than {MAX_DEPTH} levels deep")
    try:
        for step, item in items:
            kind = type(item)
            if kind not in trusted and not (kind is float and isfinite(item)):
                result[step] = _plain(item, trusted, parents, depth + 1)
    except Unsendable as error:
        raise Unsendable(error.problem, (step, *error.path)) from None
    parents.remove(identity)
    return result


def _is_plain(container: Any) -> bool:
    """Whether `_plain` would change nothing. It takes a whole level at a time, so that its loops run in C."""
    level = [container]
    for _ in range(_USUAL_DEPTH):
        kinds = set(map(type, level))
        if not kinds <= _PLAIN:
            return False
        if float in kinds and not all(map(isfinite, _only({float}, level, kinds))):
            return False
        if not kinds & _CONTAINERS:
            return True
        containers = _only(_CONTAINERS, level, kinds)
        if (count := sum(map(len, containers))) > _MOST_IN_A_LEVEL:
            return False
        # A dict's keys are among its referents unless all of them are plain strings.
        if len(level := gc.get_referents(*containers)) != count:
            return False
    return False


def _only(wanted: Set[type], items: list[Any], kinds: set[type]) -> list[Any]:
    return items if kinds <= wanted else [each for each in items if type(each) in wanted]


def _simplify(value: object) -> Any:
    try:
        return simplify(value)
    except RecursionError:
        raise
    except Exception as error:  # an object's own properties and serialisers may raise anything
        kind = type(value)
        name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
        raise Unsendable(f"is of type {name}, which cannot be sent: {error}") from None


def _scalar(value: Any) -> Any:
    kind = type(value)
    if kind is float and not isfinite(value):
        return msgspec.Raw(json.dumps(value).encode())
    if kind is int and abs(value) >= _TOO_BIG:
        raise Unsendable(f"is an int of more than {MAX_DIGITS} digits: send it as hex() text")
    if kind is str and _has_surrogates(value):
        escaped = json.dumps(value)
        if json.loads(escaped) != value:
            raise Unsendable("is a str with two surrogates that JSON would join into one character")
        return msgspec.Raw(escaped.encode())
    return value


def _has_surrogates(text: str) -> bool:
    return not text.isascii() and text.encode(errors="ignore").decode() != text


def _with_text_keys(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, item in mapping.items():
        simple = key
        while type(simple) not in _SCALARS and type(simple) is not float:
            if isinstance(simple, (tuple, list, dict)):
                raise Unsendable(f"has a key of type {type(key).__name__}: use strings as keys")
            try:
                simple = _simplify(simple)
            except Unsendable as error:
                raise Unsendable(f"has a key that {error.problem}") from None
        text = simple if type(simple) is str else _write(_scalar(simple)).decode()
        if _has_surrogates(text):
            raise Unsendable(f"has the key {text!r:.60}, which is not valid Unicode")
        if text in result:
            raise Unsendable(f"is a dict with two keys that would both become {text!r:.60}")
        result[text] = item
    return result


def decode(data: bytes | bytearray | memoryview) -> Any:
    """Read JSON from anyone, or raise `Malformed`."""
    if len(data) > MAX_DEPTH:
        _check_depth(bytes(data))
    # The collector would walk a large value again and again as it grows, and find nothing to free.
    if pauses_collector := len(data) > _CHUNK and gc.isenabled():
        gc.disable()
    try:
        try:
            return _read(data)
        except msgspec.DecodeError:
            # msgspec refuses NaN, the infinities and lone surrogates. The slower json module takes them.
            guarded = 0 < sys.get_int_max_str_digits() <= MAX_DIGITS
            return json.loads(str(data, "utf-8"), parse_int=None if guarded else _bounded_int)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"not valid JSON: {error}") from None
    finally:
        if pauses_collector:
            gc.enable()


def _bounded_int(digits: str) -> int:
    if len(digits.lstrip("-")) > MAX_DIGITS:
        raise ValueError(f"an integer has more than {MAX_DIGITS} digits")
    return int(digits)


def _check_depth(data: bytes) -> None:
    """Refuse JSON that nests too deeply.

    Both parsers recurse on the C stack, which a raised recursion limit lets them overflow.
    """
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = data.translate(_STEPS, _NOT_STRUCTURE)  # quotes, and a signed byte for each bracket
    if marks.count(1) <= MAX_DEPTH:
        return
    marks = marks.replace(b'""', b"")
    depth = in_string = 0
    for start in range(0, len(marks), _CHUNK):
        pieces = marks[start : start + _CHUNK].split(b'"')
        steps = b"".join(pieces[in_string::2])
        in_string = (in_string + len(pieces) - 1) % 2
        if max(accumulate(memoryview(steps).cast("b"), initial=depth)) > MAX_DEPTH:
            raise Malformed(f"nested more than {MAX_DEPTH} levels deep")
        depth += 2 * steps.count(1) - len(steps)
