import dataclasses
import enum
import inspect
import subprocess
import sys
from typing import Annotated, TypedDict, Unpack

import attrs
import msgspec
import pydantic
import pytest

from cavetrio.worker.signature import InvalidParameters, Signature

STYLES = {
    "Google": """Find files.

        Links are not followed.

        Args:
            pattern (str): A glob: such as
                `*.py`.
            limit: How many.
            gone: No longer a parameter.

        Raises:
            if anything goes wrong

        Note:
            It is slow.
        """,
    "Google, with keywords": """Find files.
        Args:
            pattern: A glob: such as
                `*.py`.
        Keyword Args:
            limit (int, optional): How many.
        """,
    "Google, from the first line": """Args:
            pattern: A glob: such as
                `*.py`.
            limit: How many.
        """,
    "Google, with no summary": """
        Args:
            pattern: A glob: such as
                `*.py`.
            limit: How many.
        """,
    "NumPy": """Find files.

        Parameters
        ----------
        pattern : str
            A glob: such as
            `*.py`.
        limit, gone : int, optional
            How many.

        Returns
        -------
        limit : int
            Not the parameter.
        """,
    "NumPy, with no summary": """
        Parameters
        ----------
        pattern
            A glob: such as
            `*.py`.
        limit : int, default: 3
            How many.
        """,
    "Sphinx": """Find files.

        :class:`Path` is not taken.

        :param pattern: A glob: such as
            `*.py`.
        :type pattern: str
        :param int | None limit: How many.

        Links are not followed.

        :raises OSError, ValueError: Sometimes.
        :
        """,
}


def notes(schema):
    return {name: each.get("description") for name, each in schema["properties"].items()}


def definition(hint):
    def function(value): ...

    function.__annotations__ = {"value": hint}
    return Signature(function).describe()["input_schema"]["$defs"][hint.__name__]


@pytest.mark.parametrize("style", STYLES)
def test_the_description_is_whole_and_each_parameter_has_its_own(style):
    def find(pattern: str, limit: int | None = 3, other=0): ...

    find.__doc__ = STYLES[style]
    described = Signature(find).describe()
    assert described["description"] == inspect.cleandoc(STYLES[style]).strip()
    assert notes(described["input_schema"]) == {
        "pattern": "A glob: such as\n`*.py`.",
        "limit": "How many.",
        "other": None,
    }


def test_a_section_that_cannot_be_read_stays_in_the_description():
    def find(pattern: str):
        """Find files.

        Args:
            pattern - a glob
        """

    assert Signature(find).describe()["description"].endswith("pattern - a glob")


def test_a_hints_own_description_wins_and_unpacked_fields_have_theirs():
    class Options(TypedDict):
        """
        Attributes:
            depth: How far down.
        """

        depth: int

    def find(pattern: Annotated[str, "From the hint."], **options: Unpack[Options]):
        """:param pattern: From the docstring."""

    assert notes(Signature(find).describe()["input_schema"]) == {
        "pattern": "From the hint.",
        "depth": "How far down.",
    }


def test_classes_describe_their_fields_through_bases_and_aliases():
    @dataclasses.dataclass
    class Shape:
        """A shape.

        Attributes:
            name: What it is called.
            size: Of the base.
        """

        name: str

    @dataclasses.dataclass
    class Square(Shape):
        """A square.

        Its sides are equal.

        :ivar size: In metres.
        """

        size: int

    @attrs.define
    class Private:
        """:ivar _side_length: In metres."""

        _side_length: int

    class Renamed(msgspec.Struct, rename="camel"):
        """:ivar side_length: In metres."""

        side_length: int

    class Aliased(pydantic.BaseModel):
        """:ivar side_length: In metres."""

        side_length: int = pydantic.Field(alias="side")

    assert "Its sides are equal." in definition(Square)["description"]
    assert notes(definition(Square)) == {"name": "What it is called.", "size": "In metres."}
    for cls, key in (Private, "side_length"), (Renamed, "sideLength"), (Aliased, "side"):
        assert notes(definition(cls)) == {key: "In metres."}


def test_an_enums_docstring_is_read_and_its_errors_still_list_the_choices():
    class Speed(enum.Enum):
        """`fast` skips the checks."""

        FAST = "fast"

    def go(speed: Speed | None): ...

    assert definition(Speed) == {
        "description": "`fast` skips the checks.",
        "type": "string",
        "enum": ["fast"],
    }
    assert Signature(go).bind({"speed": "fast"})[1] == {"speed": Speed.FAST}
    with pytest.raises(InvalidParameters, match='expected one of "fast" or null'):
        Signature(go).bind({"speed": 1})


def test_the_parser_is_loaded_only_to_describe_a_docstring_with_sections():
    script = r"""
import sys
from cavetrio.worker.signature import Signature
def plain(a: int): "Two\n\nparagraphs: no more."
def full(a: int): ":param a: A number."
Signature(plain).describe(); Signature(full).bind({"a": 1})
print("docstring_parser" in sys.modules)
Signature(full).describe()
print("docstring_parser" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "True"]
