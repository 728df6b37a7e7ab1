"""The base of the messages that trusted processes send one another."""

from __future__ import annotations

import marshal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import ClassVar, dataclass_transform
else:

    def dataclass_transform(**_):  # `typing` and `dataclasses` would double the keeper's start
        return lambda cls: cls


_KINDS: dict[str, type[Message]] = {}


@dataclass_transform(eq_default=False, frozen_default=True)
class Message:
    """A frozen record whose fields are its annotations. Their values must be what `marshal` takes."""

    _fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        cls._fields += tuple(cls.__annotations__)
        _KINDS[cls.__name__] = cls

    if not TYPE_CHECKING:

        def __init__(self, *values, **named):
            self.__dict__.update(zip(self._fields, values, strict=False), **named)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.__dict__})"


def encode(message: Message) -> bytes:
    return marshal.dumps((type(message).__name__, message.__dict__))


def decode(data: bytes) -> Message:
    """Read a message from a trusted sender. `marshal` is not safe against hostile data."""
    name, fields = marshal.loads(data)
    return _KINDS[name](**fields)
