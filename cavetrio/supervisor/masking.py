"""Takes exposed secrets out of what a worker returns."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..egress.redact import RedactingStream, Redactor, is_short

_IN_BASE64 = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


class Masker:
    """Data loses only the secrets that cannot be there by chance. Messages lose short ones too.

    Each method returns the very object that it was given if there was nothing to mask in it.
    """

    def __init__(self, secrets: Sequence[str]) -> None:
        short = [each for each in secrets if is_short(each)]
        long = [each for each in secrets if not is_short(each)]
        self._long = Redactor(long)
        self._has_number = any(each.isdigit() for each in long)
        self.messages = Redactor(long, words=short) if short else self._long

    def data(self, value: Any) -> Any:
        """Masks JSON, in which bytes may stand for text."""
        if not self._long.forms:
            return value
        masked: Any
        if isinstance(value, list):
            masked = [self.data(each) for each in value]
            return value if all(map(operator.is_, masked, value)) else masked
        if isinstance(value, dict):
            keys, items = list(value), list(value.values())
            new_keys, new_items = self.data(keys), self.data(items)
            if new_keys is keys and new_items is items:
                return value
            return dict(zip(_kept_apart(keys, new_keys), new_items, strict=True))
        if isinstance(value, str):
            masked = self._long.redact_text(value)
        elif isinstance(value, bytes):
            masked = self._long.redact(value)
        elif self._has_number and isinstance(value, int | float):
            masked = self._long.redact_text(text := str(value))
            return value if masked == text else masked
        else:
            return value
        return value if masked == value else masked

    def data_stream(self) -> RedactingStream:
        """`data`, for bytes that come in pieces."""
        return self._long.stream()

    def displays(self, bundles: list[Any]) -> list[Any]:
        """Masks MIME bundles. An image that holds a secret is left out, since no program could open it."""
        masked: list[Any] = self.data(bundles)
        for before, after in zip(bundles, masked, strict=True):
            if after is not before and isinstance(after, dict):
                for kind in _IN_BASE64:
                    if after.get(kind) is not before.get(kind):
                        after.pop(kind, None)
        return masked


def _kept_apart(keys: list[str], masked_keys: list[str]) -> list[str]:
    """Numbers each masked key that would otherwise replace another, as in `**** (2)`."""
    taken = {key for key, masked in zip(keys, masked_keys, strict=True) if key == masked}
    counts: Counter[str] = Counter()
    names = []
    for key, masked in zip(keys, masked_keys, strict=True):
        name = masked
        while key != masked and name in taken:
            counts[masked] += 1
            name = f"{masked} ({counts[masked] + 1})"
        taken.add(name)
        names.append(name)
    return names
