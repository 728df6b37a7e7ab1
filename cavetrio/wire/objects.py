"""How objects that are not JSON types are sent. A library is consulted only if it is already imported."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Mapping, Set, ValuesView
from enum import Enum
from os import PathLike, fsdecode
from typing import Any

import msgspec

_SENT_AS_TEXT = (
    ("decimal", "Decimal"),
    ("uuid", "UUID"),
    ("ipaddress", "_IPAddressBase"),
    ("pydantic_core", "Url"),
    ("pydantic_core", "MultiHostUrl"),
    ("pydantic.networks", "_BaseUrl"),
    ("pydantic.networks", "_BaseMultiHostUrl"),
)


def loaded_class(module: str, name: str) -> Any:
    """A class for `isinstance` and `issubclass`. Nothing matches it while its module is not imported."""
    return getattr(sys.modules.get(module), name, ())


def simplify(value: Any) -> Any:
    """Take `value` one step towards JSON types, or raise with advice."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, (loaded_class("numpy", "ndarray"), loaded_class("numpy", "generic"))):
        return _from_numpy(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, (bytes, bytearray, memoryview)):
        return msgspec.to_builtins(bytes(value))
    if (fields := _fields(value)) is not None:
        return fields
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, (set, frozenset)):
        try:
            return sorted(value)  # the same set gives the same JSON in every process
        except TypeError:
            return list(value)
    if isinstance(value, (list, tuple, deque, range, Set, ValuesView)):
        return list(value)
    if isinstance(value, tuple(loaded_class("datetime", name) for name in ("date", "time", "timedelta"))):
        return value.isoformat() if hasattr(value, "isoformat") else msgspec.to_builtins(value)
    if isinstance(value, PathLike):
        return fsdecode(value)
    if isinstance(value, tuple(loaded_class(*where) for where in _SENT_AS_TEXT)):
        return str(value)
    for method in ("to_dicts", "to_dict", "to_list", "get_secret_value"):
        if hasattr(type(value), method):
            raise TypeError(f"convert it first, for example with .{method}()")
    raise TypeError("convert it to a dict, list, string or number first")


def _fields(value: Any) -> Any:
    """The fields of a dataclass or of an attrs, msgspec or pydantic model; None for anything else."""
    kind = type(value)
    if hasattr(kind, "__dataclass_fields__"):
        return {field.name: getattr(value, field.name) for field in sys.modules["dataclasses"].fields(kind)}
    if hasattr(kind, "__attrs_attrs__"):
        return {field.alias: getattr(value, field.name) for field in kind.__attrs_attrs__}
    if isinstance(value, msgspec.Struct):
        config = kind.__struct_config__
        fields = {} if config.tag is None else {config.tag_field: config.tag}
        fields.update(zip(kind.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True))
        if config.array_like:
            return list(fields.values())
        return {key: item for key, item in fields.items() if item is not msgspec.UNSET}
    if isinstance(value, loaded_class("pydantic.main", "BaseModel")):
        return value.model_dump(by_alias=True)  # its JSON mode would turn NaN into null
    return None


def _from_numpy(value: Any) -> Any:
    numpy = sys.modules["numpy"]
    dtype = value.dtype
    if dtype.names:
        return list(value) if value.ndim else {name: value[name] for name in dtype.names}
    if dtype.kind == "M":  # tolist() would turn nanoseconds into bare integers, and NaT into None
        return numpy.datetime_as_string(value).tolist()
    if dtype.kind == "m" or dtype.char == "g":
        if dtype.kind == "m" and numpy.datetime_data(dtype)[0] in ("Y", "M", "generic"):
            raise TypeError("its unit has no fixed length")
        narrow = value.astype("timedelta64[us]" if dtype.kind == "m" else "float64")
        if not numpy.array_equal(narrow, value, equal_nan=dtype.kind == "f"):
            raise TypeError(f"{dtype} does not fit {narrow.dtype} exactly")
        return narrow.tolist()
    if dtype.kind == "c":
        raise TypeError("send the real and imaginary parts")
    return value.tolist()
