import dataclasses
import datetime as dt
import enum
import functools
import math
import subprocess
import sys
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    TypedDict,
    TypeVar,
    Unpack,
)
from uuid import UUID

import attrs
import jsonschema
import msgspec
import pydantic
import pytest

from cavetrio.wire.codec import decode, encode
from cavetrio.worker.signature import InvalidParameters, Signature

T = TypeVar("T")
Tree = int | list["Tree"]


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: int
    label: str = ""
    double: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.double = self.x * 2


@dataclasses.dataclass
class Page(Generic[T]):
    items: list[T]


@dataclasses.dataclass
class Counts(Page[int]):
    pass


class Options(TypedDict):
    depth: int
    note: "NotRequired[str]"


class Pair(NamedTuple):
    left: int
    right: int = 0


class Model(pydantic.BaseModel):
    point: Point
    data: bytes = pydantic.Field(b"", alias="Data")
    count: int = pydantic.Field(1, ge=1, description="How many")
    url: pydantic.HttpUrl | None = None
    day: dt.date | None = None

    @pydantic.field_validator("day", mode="before")
    @classmethod
    def read_day(cls, text):
        return text and text.replace("/", "-")


@attrs.define
class Holder:
    model: Model
    _size: int = attrs.field(default=1, validator=attrs.validators.gt(0))


class Cat(msgspec.Struct, tag=True, rename="camel"):
    kept_by: Holder | None = None


class Dog(msgspec.Struct, tag=True):
    friend: "Cat | Dog | None" = None


@dataclasses.dataclass
class Left:
    child: "Left | Right"


@dataclasses.dataclass
class Right:
    child: "Left | Right"


def taking(hint):
    def function(value): ...

    function.__annotations__ = {"value": hint, "return": hint}
    return Signature(function)


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Any, {"a": [None]}),
        (float, math.inf),
        (int | float, 3.0),
        (bytes | str, "abcd"),
        (Literal[1, True, "a"], True),
        (Colour, Colour.RED),
        (bytes, b"\xff"),
        (dt.datetime, dt.datetime(2030, 1, 2, tzinfo=dt.UTC)),
        (tuple[dt.date, dt.time, dt.timedelta], (dt.date(2030, 1, 2), dt.time(3), dt.timedelta(-1, 5))),
        (tuple[Decimal, UUID, Path], (Decimal("0.10"), UUID(int=1), Path("a/b"))),
        (tuple[int, ...], (1, 2)),
        (tuple[()], ()),
        (frozenset[Colour], frozenset({Colour.RED})),
        (Sequence[NewType("Id", int)], [10**30]),
        (dict[int, Point], {1: Point(2)}),
        (dict[Colour, "Options"], {Colour.RED: {"depth": 1}}),
        (Pair, Pair(1, 2)),
        (Page[Point], Page([Point(1)])),
        ("Tree", [1, [[2]]]),
        (Cat | Dog, Dog(Cat(Holder(Model(point=Point(1), Data=b"\xff", url="http://a.example/"), 2)))),
        (pydantic.RootModel[list[Point]], pydantic.RootModel[list[Point]]([Point(1)])),
        (pydantic.HttpUrl, pydantic.HttpUrl("http://a.example/")),
        (Annotated[float, msgspec.Meta(multiple_of=0.5, gt=0)], 1.5),
        (Annotated[str | None, pydantic.Field(min_length=1)], None),
    ],
)
def test_a_value_survives_the_trip_and_fits_its_schemas(hint, value):
    signature = taking(hint)
    params = decode(encode({"value": value}))
    described = signature.describe()
    for schema, instance in (
        (described["input_schema"], params),
        (described["output_schema"], params["value"]),
    ):
        jsonschema.validate(instance, schema or {}, jsonschema.Draft202012Validator)
    assert repr(signature.bind(params)) == repr(((), {"value": value}))


@pytest.mark.parametrize(
    ("hint", "value", "message"),
    [
        (int, "3", "value: expected integer, got string '3'"),
        (int, True, "got boolean"),
        (int, 3.5, "got number"),
        (bool, 1, "expected boolean"),
        (list[str], "abc", "expected array"),
        (list[int], [1, None], r"value\[1\]: expected integer, got null"),
        (set[int], [1, 1], "all differ"),
        (tuple[int, int], [1], "expected 2 items"),
        (Literal[1], True, "one of 1"),
        (Colour, "RED", 'one of "red"'),
        (int | None, "x", "expected integer or null"),
        (dict[int, int], {"a": 1}, "bad key"),
        (Point, {"x": 1, "lable": ""}, "value.lable: unknown field; did you mean 'label'"),
        (Options, {}, "value.depth: missing"),
        (Counts, {"items": ["1"]}, r"items\[0\]: expected integer"),
        (Cat | Dog, {"type": "Cow"}, "fits no member"),
        (Model, {"point": {"x": 1}, "count": "2"}, "value.count: expected integer"),
        (Model, {"point": {"x": 1}, "count": 0}, "value.count: .*greater than or equal to 1"),
        (Holder, {"model": {"point": {"x": 1}, "cuont": 1}}, "value.model.cuont: .*'count'"),
        (Annotated[int, msgspec.Meta(le=5)], 6, "must be at most 5"),
        (Annotated[str, pydantic.Field(pattern="^a")], "b", "must match"),
        (pydantic.conlist(int, max_length=1), [1, 2], "length of at most 1"),
        (pydantic.PositiveInt, 0, "greater than 0"),
    ],
)
def test_the_check_and_the_schema_refuse_the_same(hint, value, message):
    signature = taking(hint)
    with pytest.raises(InvalidParameters, match=message):
        signature.bind({"value": value})
    assert not jsonschema.Draft202012Validator(signature.describe()["input_schema"]).is_valid(
        {"value": value}
    )


@pytest.mark.parametrize(
    ("hint", "value", "message"),
    [
        (float, 2**53 + 1, "exactly"),
        (float, 10**400, "exactly"),
        (int, math.nan, "expected integer"),
        (bytes, "not base64!", "base64"),
        (dt.date, "2030-02-30", "a date such as"),
        (Point, {"x": 1, "double": 5}, "cannot be set"),
        (Holder, {"model": {"point": {"x": 1}}, "size": 0}, "must be > 0"),
        (Model, {"point": {"x": 1}, "url": "nowhere"}, "value.url"),
        (pydantic.FiniteFloat, math.inf, "finite"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_faults_that_a_schema_cannot_see(hint, value, message):
    with pytest.raises(InvalidParameters, match=message):
        taking(hint).bind({"value": value})


def test_whole_numbers_take_the_hinted_type():
    assert repr(taking(tuple[int, float]).bind({"value": [3.0, 3]})[1]) == "{'value': (3, 3.0)}"


def test_pydantic_validators_run_once_on_what_they_expect():
    assert taking(Model).bind({"value": {"point": {"x": 1}, "day": "2030/01/02"}})[1]["value"].day.day == 2
    doubled = Annotated[int, pydantic.AfterValidator(lambda number: number * 2)]
    model = pydantic.create_model("Twice", numbers=(list[doubled], ...))
    assert taking(doubled).bind({"value": 1})[1] == {"value": 2}
    assert taking(model).bind({"value": {"numbers": [1]}})[1]["value"].numbers == [2]


def test_recursive_unions_do_not_take_exponential_time():
    value = functools.reduce(lambda child, _: {"child": child}, range(80), 0)
    with pytest.raises(InvalidParameters, match="expected Left or Right"):
        taking(Left).bind({"value": value})


def test_description_and_schema():
    async def count(text: Annotated[str, "What to count"], top: int = 3, colour=Colour.RED) -> "list[int]":
        """Count the words
        of a text.

        More."""

    assert Signature(count).describe() == {
        "description": "Count the words\nof a text.\n\nMore.",
        "input_schema": {
            "type": "object",
            "properties": {
                "text": {"type": "string", "description": "What to count"},
                "top": {"type": "integer", "default": 3},
                "colour": {"default": "red"},
            },
            "required": ["text"],
            "additionalProperties": False,
        },
        "output_schema": {"type": "array", "items": {"type": "integer"}},
    }
    with pytest.raises(InvalidParameters, match="txet: unknown parameter; did you mean 'text'"):
        Signature(count).bind({"txet": ""})
    with pytest.raises(InvalidParameters, match="expected object, got array"):
        Signature(count).bind([])


def test_kinds_of_parameter():
    def mixed(a=1, b=2, /, c: int = pydantic.Field(7, gt=0), *, d, **rest: int): ...
    def unpacked(**options: Unpack[Options]): ...

    assert Signature(mixed).bind({"b": 5, "d": 0, "e": 1}) == ((1, 5), {"c": 7, "d": 0, "e": 1})
    assert Signature(unpacked).bind({"depth": 1}) == ((), {"depth": 1})
    for function, params in (mixed, {"d": 0, "e": ""}), (mixed, {"d": 0, "c": 0}), (unpacked, {}):
        with pytest.raises(InvalidParameters):
            Signature(function).bind(params)


def test_methods_partials_and_wrappers():
    class Service:
        def __call__(self, colour: "Colour"): ...

    def plain(first, colour: "Colour"): ...

    wrapped = functools.lru_cache(Service().__call__)
    for function in Service(), Service().__call__, functools.partial(plain, 1), wrapped:
        assert Signature(function).bind({"colour": "red"}) == ((), {"colour": Colour.RED})


@pytest.mark.parametrize(
    ("hint", "message"), [("Missing", "cannot be evaluated"), (Callable[[], int], "not a type that JSON")]
)
def test_a_hint_that_cannot_be_served(hint, message):
    signature = taking(hint)
    signature.prepare()
    with pytest.raises(TypeError, match=f"parameter 'value' of function.*{message}"):
        signature.describe()

    def returning(): ...

    returning.__annotations__ = {"return": hint}
    assert Signature(returning).describe()["output_schema"] is None


def test_functions_that_cannot_be_served():
    with pytest.raises(TypeError, match="generator"):
        Signature(lambda: (yield))
    with pytest.raises(TypeError, match=r"a list instead of \*paths"):
        Signature(lambda *paths: None).describe()


def test_no_model_library_is_imported():
    script = """
import sys
from cavetrio.worker.signature import Signature
def f(a: list[int], b: bytes = b"") -> dict: ...
Signature(f).describe(); Signature(f).bind({"a": [1]})
print({"numpy", "pydantic", "attr", "trio"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
