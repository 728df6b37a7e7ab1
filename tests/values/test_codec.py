import collections
import dataclasses
import datetime as dt
import decimal
import enum
import json
import math
import pathlib
import subprocess
import sys
import uuid

import attrs
import msgspec
import numpy as np
import pandas as pd
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cavetrio.wire.codec import MAX_DEPTH, Malformed, Unsendable, decode, encode

seeded = settings(derandomize=True, database=None, max_examples=100, deadline=None)
tricky_text = st.text('[]{}"\\ a\u00e9\x01')
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**40), 10**40) | st.floats() | tricky_text,
    lambda inner: st.lists(inner) | st.dictionaries(tricky_text, inner),
    max_leaves=12,
)


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: float


@attrs.define
class Private:
    _size: int


class Tagged(msgspec.Struct, tag=True, rename="camel"):
    first_name: str
    age: int | msgspec.UnsetType = msgspec.UNSET


class Model(pydantic.BaseModel):
    data: bytes = pydantic.Field(alias="Data")
    url: pydantic.AnyUrl
    anything: object


def nested(depth, core=0):
    for _ in range(depth):
        core = [core]
    return core


@seeded
@given(values)
def test_json_values_come_back_exactly(value):
    assert repr(decode(encode(value))) == repr(value)
    assert repr(json.loads(encode(value))) == repr(value)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ((1, {3, 2}, range(2), collections.deque([4])), [1, [2, 3], [0, 1], [4]]),
        ({1: 0, None: 0, 1.5: 0, False: 0}, {"1": 0, "null": 0, "1.5": 0, "false": 0}),
        ({Colour.RED: Colour.RED, dt.date(2030, 1, 2): b"\xff"}, {"red": "red", "2030-01-02": "/w=="}),
        (collections.Counter("aab"), {"a": 2, "b": 1}),
        ([dt.timedelta(seconds=90), dt.time(1, 2)], ["PT90S", "01:02:00"]),
        ([decimal.Decimal("1.10"), pathlib.Path("/a")], ["1.10", "/a"]),
        (uuid.UUID(int=0), "00000000-0000-0000-0000-000000000000"),
        ([Point(math.nan), Private(1)], [{"x": math.nan}, {"size": 1}]),
        (Tagged("a"), {"type": "Tagged", "firstName": "a"}),
        (
            Model(Data=b"\xff", url="http://a.example/", anything=math.inf),
            {"Data": "/w==", "url": "http://a.example/", "anything": math.inf},
        ),
        (np.array([[1, np.nan]]), [[1.0, math.nan]]),
        ({np.int64(1): np.bool_(True), np.str_("a"): np.uint64(2**64 - 1)}, {"1": True, "a": 2**64 - 1}),
        (np.array(["2030-01-02", "NaT"], "datetime64[ns]"), ["2030-01-02T00:00:00.000000000", "NaT"]),
        ([np.timedelta64(2_000_000_000, "ns"), np.longdouble(0.5)], ["PT2S", 0.5]),
        (np.array([(1, 2.0)], [("a", "i4"), ("b", "f8")]), [{"a": 1, "b": 2.0}]),
        (pd.Timestamp("2030-01-02 00:00:00.000000001"), "2030-01-02T00:00:00.000000001"),
        (["a\udcff", -(10**4299), math.nan], ["a\udcff", -(10**4299), math.nan]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_types_arrive_as_json_types(value, expected):
    assert repr(decode(encode(value))) == repr(expected)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"rows": [0, {"f": object()}]}, r"rows\[1\]\.f is of type object"),
        ({"a": {1: 0, "1": 0}}, "a is a dict with two keys"),
        ({(1, 2): 0}, "key of type tuple"),
        ({"\udcff": 0}, "not valid Unicode"),
        (["\ud83d\ude00"], r"\[0\] is a str with two surrogates"),
        ([10**4300], "more than 4300 digits"),
        (pd.DataFrame(), r"DataFrame.*\.to_dict\(\)"),
        (pydantic.SecretStr("x"), "get_secret_value"),
        (np.array([1j]), "imaginary"),
        (np.timedelta64(1, "ns"), "exactly"),
        (Point, "of type type"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_sent_is_named(value, message):
    with pytest.raises(Unsendable, match=message):
        encode(value)


def test_a_cycle_is_refused_but_sharing_is_not():
    point = Point(0)
    assert decode(encode([point, point])) == [{"x": 0}] * 2
    point.x = [point]
    with pytest.raises(Unsendable, match=r"x\[0\] is a Point that contains itself"):
        encode(point)


@seeded
@given(tricky_text)
def test_both_sides_agree_on_the_depth_whatever_strings_hold(text):
    deepest = [text, nested(MAX_DEPTH - 1, text)]
    assert decode(encode(deepest)) == deepest
    with pytest.raises(Unsendable, match="levels deep"):
        encode([deepest])
    with pytest.raises(Malformed, match="levels deep"):
        decode(json.dumps([deepest]).encode())


def test_depth_is_followed_through_long_messages():
    padding = ["[" * 70_000, [[]] * 70_000]
    assert decode(memoryview(encode(padding))) == padding
    with pytest.raises(Malformed, match="levels deep"):
        decode(json.dumps(nested(150, [*padding, nested(51)])).encode())


@pytest.mark.parametrize("data", [b"", b"{", b'"\xff"', b"1 2", b"9" * 5000, "[1]".encode("utf-16")], ids=len)
def test_rubbish_is_malformed(data):
    with pytest.raises(Malformed):
        decode(bytearray(data))


def test_limits_hold_in_a_host_that_lifted_its_own():
    script = """
import sys
from cavetrio.wire.codec import *
sys.setrecursionlimit(10**8); sys.set_int_max_str_digits(0)
for call, value in [(decode, b"[" * 10**6), (decode, b"9" * 10**5), (decode, b"[NaN,%s]" % (b"9" * 10**5)),
                    (encode, 10**5000), (encode, 10**4000)]:
    try: call(value); print("passed")
    except ValueError as error: print(type(error).__name__)
print({"numpy", "pydantic", "attr"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["Malformed"] * 3 + ["Unsendable", "passed", "set()"]
