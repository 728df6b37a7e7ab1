"""Large containers are examined a level at a time, which must give what item by item gives."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cavetrio.wire.codec import Unsendable, encode
from cavetrio.worker.signature import InvalidParameters, Signature


class Text(str):
    pass


keys = st.sampled_from(["a", "b", "1", 1, None, Text("c"), "\ud800"])
items = st.recursive(
    st.sampled_from([None, True, 1, 1.5, math.nan, "a", "\ud800", b"a", 10**40, Text("a")]),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(keys, inner),
    max_leaves=4,
)


@settings(derandomize=True, database=None, max_examples=200, deadline=None)
@given(items)
def test_an_item_is_sent_alike_alone_and_among_many(item):
    def sent(padding):
        try:
            return encode([item, *padding]).replace(b',"padding"', b"")
        except Unsendable as error:
            return str(error)

    assert sent(["padding"] * 40) == sent([])


def test_a_large_list_that_holds_itself_is_refused():
    loop = []
    loop += [loop] * 100
    with pytest.raises(Unsendable, match="contains itself"):
        encode(loop)


def test_rows_are_checked_and_converted_to_the_last():
    def take(rows: list[dict[str, list[float]]]):
        pass

    rows = [{"a": [0.5]}] * 100
    assert Signature(take).bind({"rows": rows})[1] == {"rows": rows}
    assert repr(Signature(take).bind({"rows": [*rows, {"a": [1]}]})[1]["rows"][-1]) == "{'a': [1.0]}"
    for wrong, where in (({"a": ["1"]}, r"\.a\[0\]"), ({"a": "1"}, r"\.a"), ([], "")):
        with pytest.raises(InvalidParameters, match=rf"^rows\[100\]{where}: expected"):
            Signature(take).bind({"rows": [*rows, wrong]})
