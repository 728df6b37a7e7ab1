"""What docstrings say of a function, a class and their parameters. It is read only to describe them."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

_GOOGLE_TITLES = (
    "Args",
    "Arguments",
    "Params",
    "Parameters",
    "Keyword Args",
    "Keyword Arguments",
    "Other Parameters",
    "Attributes",
)
_SPHINX_FIELD = (
    r"(?m)^:(?:param|parameter|arg|argument|key|keyword|attribute|ivar|var) "
    r"(?:[^:\n]* )?"  # a type, which the parser takes only if it is one word
    r"(\w+:.*(?:\n(?: .*)?$)*)"
)
_LIBRARIES = ("builtins", "typing", "typing_extensions", "abc", "pydantic", "msgspec")


def own_docstring(cls: object) -> str:
    """What the author wrote under this very class, if anything."""
    written = vars(cls).get("__doc__") if isinstance(cls, type) else None
    # Dataclasses and named tuples make one up from their fields. From Python 3.15 that is a descriptor.
    is_made_up = not isinstance(written, str) or written.startswith(f"{getattr(cls, '__name__', '')}(")
    return "" if is_made_up else str(written)


def docstrings_of(cls: type) -> tuple[str, ...]:
    """Those that may describe the fields of `cls`, the nearest first."""
    written = (each for each in cls.__mro__ if each.__module__.partition(".")[0] not in _LIBRARIES)
    return tuple(map(own_docstring, written))


def as_description(docstring: object) -> str:
    """All of it, without the source's indentation."""
    return inspect.cleandoc(docstring).strip() if isinstance(docstring, str) else ""


def parameter_notes(docstrings: Iterable[object]) -> dict[str, str]:
    """Each name's description, from the first docstring that has one in Google, NumPy or Sphinx style."""
    notes: dict[str, str] = {}
    for docstring in docstrings:
        for names, note in _entries(as_description(docstring)):
            for name in names.split(",") if note else ():  # NumPy's `x, y : int`
                notes.setdefault(name.strip(), note.strip())
    return notes


def _entries(text: str) -> Iterator[tuple[str, str]]:
    if not re.search(r"(?m):\s*$|^:|^---", text):
        return  # it has no section, so opening need not wait for the parser to load
    try:
        from docstring_parser import ParseError, google, numpydoc, rest
    except ImportError as error:
        if error.name == "docstring_parser":
            raise
        return  # the project has a module of its own named `textwrap`, say, and must still open

    # The parsers give up at any part that they cannot read, so each is shown only what is about parameters.
    sections = [google.Section(title, "param", google.SectionType.MULTIPLE) for title in _GOOGLE_TITLES]
    title, _, body = text.partition("\n")
    if title.endswith(":") and title[:-1] in _GOOGLE_TITLES and not body.startswith(" "):
        text = text.replace("\n", "\n    ")  # under a title on the first line, the indentation was lost
    readings = [
        (google.GoogleParser(sections).parse, text),
        (numpydoc.parse, text),
        *((rest.parse, f":param {field}") for field in re.findall(_SPHINX_FIELD, text)),
    ]
    for parse, part in readings:
        with suppress(ParseError):  # the description still has every word
            yield from ((each.arg_name, each.description or "") for each in parse("\n" + part).params)
