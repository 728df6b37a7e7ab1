"""Generics, qualifiers and deferred annotations. The newest Python's pass runs the newer syntax."""

import sys
import textwrap
import types

import pytest
from jsonschema import Draft7Validator, Draft202012Validator

from cavetrio.supervisor.host_functions import HostFunctions, call_here
from cavetrio.worker.schemas import subschemas
from cavetrio.worker.signature import InvalidParameters, Signature

PRELUDE = """
import enum, msgspec, pydantic, attrs
from dataclasses import dataclass
from typing import *
from typing_extensions import ReadOnly, TypedDict as Extended, TypeVar as Defaulted
if TYPE_CHECKING:
    from pandas import DataFrame
T = TypeVar("T")
"""
FUTURE = "from __future__ import annotations"


def since(minor, *values, id):
    is_older = sys.version_info < (3, minor)
    return pytest.param(*values, id=id, marks=pytest.mark.skipif(is_older, reason=f"needs Python 3.{minor}"))


@pytest.fixture(params=["", FUTURE], ids=["evaluated", "as text"])
def load(request, monkeypatch):
    def load(source):
        module = types.ModuleType("hinted")
        monkeypatch.setitem(sys.modules, "hinted", module)
        exec(request.param + PRELUDE + textwrap.dedent(source), vars(module))
        return module.f

    load.defers = bool(request.param) or sys.version_info >= (3, 14)
    return load


# Each defines `f(value)`, then has a value that fits and one that does not.
CASES = [
    since(
        11,
        """
        class Options(Extended):
            a: ReadOnly[NotRequired[int]]
            b: Annotated[ReadOnly[Annotated[NotRequired[int], "b"]], "c"]
        def f(value: Options): ...
        """,
        {},
        {"a": "1"},
        id="NotRequired inside ReadOnly",
    ),
    since(
        11,
        """
        class Options(Extended, total=False):
            a: ReadOnly[Required[int]]
        def f(value: Options): ...
        """,
        {"a": 1},
        {},
        id="Required inside ReadOnly",
    ),
    since(
        11,
        """
        class Base(Extended, extra_items=int):
            a: str
        class Options(Base): ...
        def f(value: Options): ...
        """,
        {"a": "", "b": 1},
        {"a": "", "b": ""},
        id="extra_items",
    ),
    since(
        11,
        """
        D = Defaulted("D", default=int)
        @dataclass
        class Box(Generic[D]):
            item: D
        def f(value: Box): ...
        """,
        {"item": 1},
        {"item": "1"},
        id="the default of typing_extensions' TypeVar",
    ),
    since(
        11,
        """
        @dataclass
        class Page(Generic[T]):
            items: list[T]
        @dataclass
        class Labelled(Page[int], Generic[T]):
            label: T
        def f(value: Labelled[str]): ...
        """,
        {"items": [1], "label": "a"},
        {"items": ["a"], "label": "a"},
        id="one variable in a class and in its base",
    ),
    since(
        11,
        """
        class Page(TypedDict, Generic[T]):
            items: list[T]
        class Labelled(Page[int], Generic[T]):
            label: T
        def f(value: Labelled[str]): ...
        """,
        {"items": [1], "label": "a"},
        {"items": ["a"], "label": "a"},
        id="one variable in a TypedDict and in its base",
    ),
    since(
        11,
        """
        class Hook(Generic[T]): ...
        @dataclass
        class Job(Hook[Callable[[], int]]):
            size: int
        def f(value: Job): ...
        """,
        {"size": 1},
        {"size": "1"},
        id="a base's argument that no field uses",
    ),
    since(12, "def f[T: int](value: list[T]) -> T: ...", [1], ["1"], id="a generic function"),
    since(12, "def f[U](value: list[U]) -> U: ...", [1, "a"], 1, id="a generic function with no bound"),
    since(
        12,
        """
        class Service[U: int]:
            def method[V: str](self, value: tuple[U, V]): ...
        class Child(Service): ...
        f = Child().method
        """,
        [1, "a"],
        ["a", 1],
        id="a generic method",
    ),
    *(
        since(
            13,
            f"""
            {decorator}
            class Box[U = int, V = list[U]]({base}):
                one: U
                many: V
            {decorator}
            class Child(Box): ...
            def f(value: tuple[Box, Box[str], Child]): ...
            """,
            [{"one": 1, "many": [1]}, {"one": "a", "many": ["a"]}, {"one": 1, "many": [1]}],
            bad,
            id=f"defaults of {decorator or base}, {place}",
        )
        for decorator, base in [
            ("@dataclass", ""),
            ("@attrs.define", ""),
            ("", "TypedDict"),
            ("", "msgspec.Struct"),
            ("", "pydantic.BaseModel"),
        ]
        for place, bad in {
            "bare": [{"one": "a", "many": [1]}, {"one": "a", "many": ["a"]}, {"one": 1, "many": [1]}],
            "in part": [{"one": 1, "many": [1]}, {"one": "a", "many": [1]}, {"one": 1, "many": [1]}],
            "inherited": [{"one": 1, "many": [1]}, {"one": "a", "many": ["a"]}, {"one": 1, "many": ["a"]}],
        }.items()
    ),
    since(
        13,
        """
        type Pair[U = int, V = U] = tuple[U, V]
        def f(value: tuple[Pair, Pair[str]]): ...
        """,
        [[1, 2], ["a", "b"]],
        [[1, 2], ["a", 2]],
        id="defaults of an alias",
    ),
    since(
        12,
        """
        type Tree[U] = U | list[Tree[U]]
        def f(value: Tree[int]): ...
        """,
        [1, [2]],
        [1, ["2"]],
        id="a recursive generic alias",
    ),
    since(15, "def f(value: frozendict[str, int]): ...", {"a": 1}, {"a": "1"}, id="frozendict"),
]


@pytest.mark.parametrize(("source", "good", "bad"), CASES)
def test_the_check_and_the_schema_read_a_hint_as_a_type_checker_does(load, source, good, bad):
    signature = Signature(load(source))
    schema = Draft202012Validator(signature.describe()["input_schema"])
    assert [schema.is_valid({"value": each}) for each in (good, bad)] == [True, False]
    assert list(signature.bind({"value": good})[1]) == ["value"]
    with pytest.raises(InvalidParameters):
        signature.bind({"value": bad})


async def test_a_name_that_only_type_checkers_know_may_be_returned_but_not_taken(load):
    quote = "" if load.defers else '"'
    function = load(f"def f(value: int) -> {quote}list[DataFrame] | None{quote}: return value")
    described = Signature(function).describe()
    assert described["input_schema"]["properties"] == {"value": {"type": "integer"}}
    assert described["output_schema"] is None
    assert await HostFunctions({"f": function}, call_here).answer("f", [1], {}, 100) == {"value": b"1"}
    with pytest.raises(TypeError, match=r"parameter 'value'.*'DataFrame'.*outside `if TYPE_CHECKING`"):
        Signature(load(f"def f(value: {quote}DataFrame{quote}): ...")).describe()


def test_a_starred_tuple_is_refused_rather_than_read_as_a_nested_one(load):
    with pytest.raises(TypeError, match="use a list or a plain tuple"):
        Signature(load("def f(value: tuple[int, *tuple[str, ...]]): ...")).describe()


@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        ("tuple[int, int]", [1, 2], [1, "a"]),
        ("tuple[int, str]", [1, "a"], ["a", 1]),
        ("tuple[()]", [], [1]),
        ("dict[str, tuple[tuple[int, str], bool] | None]", {"a": [[1, "a"], True]}, {"a": [[1, "a"]]}),
        ("Row", [1, "a"], [1, 2]),
        ("Packed", [1, "a"], [1, 2]),
        ("Size", [1, 2], [1, 3]),
        ("Model", {"pair": [1, "a"]}, {"pair": [1, 2]}),
    ],
)
def test_every_array_has_items_that_an_older_draft_reads_rightly(load, hint, good, bad):
    source = f"""
        class Row(NamedTuple):
            number: int
            name: str = ""
        class Packed(msgspec.Struct, array_like=True):
            number: int
            name: str
        class Size(enum.Enum):
            SMALL = (1, 2)
        class Model(pydantic.BaseModel):
            pair: tuple[int, str]
        def f(value: {hint}) -> {hint}: ...
    """
    described = Signature(load(source)).describe()
    for schema, wrap in (
        (described["input_schema"], lambda value: {"value": value}),
        (
            described["output_schema"],
            lambda value: value,
        ),
    ):
        arrays = [part for part in subschemas(schema) if part.get("type") == "array"]
        assert arrays and all(isinstance(part.get("items"), dict) for part in arrays)
        Draft7Validator.check_schema(schema)
        assert Draft7Validator(schema).is_valid(wrap(good))
        assert [Draft202012Validator(schema).is_valid(wrap(each)) for each in (good, bad)] == [True, False]
