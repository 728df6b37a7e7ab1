"""Masks secrets in bytes. Imported for policies without network too, so it imports little."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

_WORD_BYTES = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+/=%.~_-\\"
_SHORTEST_ENCODED = 6  # the base64 of anything shorter turns up by chance


class Redactor:
    """Overwrites each value, as it is or in a common encoding, with `*`.

    The length never changes, so a Content-Length or another length prefix stays true.
    """

    def __init__(self, values: Iterable[str]) -> None:
        self.forms = frozenset(form for value in values if value for form in _forms(value))
        self.longest = max(map(len, self.forms), default=0)

    def redact(self, data: bytes) -> bytes:
        return _mask(self.forms, data, data)

    def redact_text(self, text: str) -> str:
        return self.redact(text.encode(errors="surrogatepass")).decode(errors="surrogatepass")

    def stream(self, *, whole_words: bool = False) -> RedactingStream:
        return RedactingStream(self.forms, self.longest if whole_words else 0)


class RedactingStream:
    """Redacts data that comes in pieces, by holding back an end that may be the start of a secret.

    It also holds back any unfinished word, up to `longest_word` bytes. Without that, a reader who can have
    guesses echoed would learn the secret a letter at a time, from which of them are held back.
    """

    def __init__(self, forms: frozenset[bytes], longest_word: int) -> None:
        self._forms = forms
        self._longest_word = longest_word
        self._held = self._held_masked = b""

    def feed(self, chunk: bytes) -> bytes:
        data = self._held + chunk
        masked = _mask(self._forms, data, self._held_masked + chunk)
        cut = max(len(data.rstrip(_WORD_BYTES)), len(data) - self._longest_word)
        for form in self._forms:
            cut = min(cut, _unfinished_at(form, data))
        self._held, self._held_masked = data[cut:], masked[cut:]
        return masked[:cut]

    def flush(self) -> bytes:
        """The rest, once the data has ended."""
        rest, self._held, self._held_masked = self._held_masked, b"", b""
        return rest


def _mask(forms: frozenset[bytes], data: bytes, output: bytes) -> bytes:
    """Searches `data` and writes over `output`, so that masking one secret cannot hide an overlapping one."""
    masked = bytearray(output)
    for form in forms:
        start = -1
        while (start := data.find(form, start + 1)) >= 0:
            masked[start : start + len(form)] = b"*" * len(form)
    return bytes(masked)


def _unfinished_at(form: bytes, data: bytes) -> int:
    start = max(len(data) - len(form), -1)
    while (start := data.find(form[0], start + 1)) >= 0:
        if form.startswith(data[start:]):
            return start
    return len(data)


def _forms(value: str) -> set[bytes]:
    raw = value.encode(errors="surrogateescape")
    texts = _escapes(value) | {value.lower()}
    if len(raw) >= _SHORTEST_ENCODED:
        texts |= {raw.hex(), raw.hex().upper()}
        for offset in range(3):
            # In a longer text, as in Basic's user:password, these letters depend on the secret alone.
            letters = slice((offset * 8 + 5) // 6, (offset + len(raw)) * 8 // 6)
            for encode in (base64.b64encode, base64.urlsafe_b64encode):
                texts |= _escapes(encode(bytes(offset) + raw)[letters].decode())
    return {text.encode(errors="surrogateescape") for text in texts}


def _escapes(text: str) -> set[str]:
    """`text` as the usual URL, JSON, HTML and Python encoders write it."""
    raw = text.encode(errors="surrogateescape")
    urls = {quote(raw), quote(raw, safe=""), quote(raw, safe="!'()*"), quote_plus(raw)}
    in_json = json.dumps(text)[1:-1]
    in_html = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return {
        text,
        *urls,
        *(re.sub("%..", lambda match: match[0].lower(), url) for url in urls),
        in_json,
        json.dumps(text, ensure_ascii=False)[1:-1],
        in_json.replace("/", "\\/"),  # PHP
        re.sub("[<>&]", lambda match: f"\\u{ord(match[0]):04x}", in_json),  # Go
        re.sub("[<>&'=]", lambda match: f"\\u{ord(match[0]):04x}", in_json),  # Gson
        re.sub("[<>&'+]", lambda match: f"\\u{ord(match[0]):04X}", in_json),  # .NET
        in_html,
        in_html.replace('"', "&quot;").replace("'", "&#x27;"),
        in_html.replace('"', "&#34;").replace("'", "&#39;"),
        repr(text)[1:-1],
        repr(raw)[2:-1],
    }
