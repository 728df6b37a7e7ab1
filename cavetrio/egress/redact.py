"""Masks secrets in bytes. Imported for policies without network too, so it imports little."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import quote, quote_plus

_WORD_BYTES = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+/=%.~_-\\"
_SHORTEST_ENCODED = 6  # the base64 of anything shorter turns up by chance
_SHORTEST_SECRET = 8
_SHORTEST_WORD_OR_NUMBER = 16
# Accented, Greek and Cyrillic letters take two bytes in UTF-8. Quotation marks and dashes take three.
# A dot or a hyphen between two letters or digits is part of the word, as in `0.1234` and `test-data.csv`.
_ON_ITS_OWN = (
    rb"%(form)b(?<!\w%(form)b)(?<!\w[.-]%(form)b)(?<![\xc3-\xdf][\x80-\xbf]%(form)b)"
    rb"(?=[^\w\xc3-\xdf.-]|[.-][^\w\xc3-\xdf])"
)
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_JOINED = re.compile(r"([A-Za-z_.:/ -]|[0-9](?![A-Za-z]))+")
_UNLIKE_A_WORD = re.compile(r"(?i)[^aeiouy0-9]{5}|[a-z]{14}|[0-9]{9}")
_ODD_CASE = re.compile(r"[A-Z]{2}[a-z]|[a-z][A-Z](?![a-z]{2})|^[a-z][A-Z]")
_MOST_PIECES = 3


def is_short(secret: str) -> bool:
    """Whether it could occur by chance, as `test`, `admin123`, `my_password` or `2024-01-01` could."""
    if cannot_be_hidden(secret):
        return True
    pieces = _PIECE.findall(secret)
    looks_random = _ODD_CASE.search(secret) or any(map(_UNLIKE_A_WORD.search, pieces))
    if looks_random or len(pieces) > _MOST_PIECES or not _JOINED.fullmatch(secret):
        return False
    if len(secret) < _SHORTEST_WORD_OR_NUMBER:
        return True
    # A long one may be a key that happens to have few digits, or a passphrase.
    return pieces == re.split(r"[\W_]", secret) and sum(len(piece) > 2 for piece in pieces) < _MOST_PIECES


def cannot_be_hidden(secret: str) -> bool:
    """Whether ordinary answers would hold it, and so give it away when they were masked."""
    is_word = secret.isalpha() and (secret.islower() or secret.isupper() or secret.istitle())
    return len(secret) < (_SHORTEST_WORD_OR_NUMBER if is_word or secret.isdigit() else _SHORTEST_SECRET)


class Redactor:
    """Overwrites each value, as it is or in a common encoding, with `*`.

    Each of `words` is overwritten only where it is a whole word, and only before the first NUL byte, which
    shows that the data is not text. The length never changes, so a Content-Length stays true.
    """

    def __init__(self, values: Iterable[str], words: Sequence[str] = ()) -> None:
        values = [value for value in values if value]
        texts = {text for value in values for text in (*_escapes(value), value.lower())}
        self.forms = _to_bytes(texts.union(*map(_encodings, [*values, *words])))
        self.words = {
            form: re.compile(_ON_ITS_OWN % {b"form": re.escape(form)})
            for word in words
            for form in _to_bytes(_escapes(word))
        }
        self.longest = max(map(len, self.forms), default=0)

    def redact(self, data: bytes) -> bytes:
        if self.words:
            stream = self.stream()
            return stream.feed(data) + stream.flush()
        return _mask(self.forms, data, data)

    def redact_text(self, text: str) -> str:
        return self.redact(text.encode(errors="surrogatepass")).decode(errors="surrogatepass")

    def stream(self, *, whole_words: bool = False) -> RedactingStream:
        return RedactingStream(self.forms, self.words, self.longest if whole_words else 0)


class RedactingStream:
    """Redacts data that comes in pieces, by holding back an end that may be the start of a secret.

    It also holds back any unfinished word, up to `longest_word` bytes. Without that, a reader who can have
    guesses echoed would learn the secret a letter at a time, from which of them are held back.
    """

    def __init__(
        self, forms: frozenset[bytes], words: Mapping[bytes, re.Pattern[bytes]], longest_word: int
    ) -> None:
        self._forms = forms
        self._words = words
        self._longest_word = longest_word
        self._held = self._held_masked = b""
        self._before = b""  # the two bytes before those held, which show whether a word starts there
        self.has_masked = False

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def feed(self, chunk: bytes) -> bytes:
        data = self._held + chunk
        masked = self._mask_words(data, _mask(self._forms, data, self._held_masked + chunk))
        cut = max(len(data.rstrip(_WORD_BYTES)), len(data) - self._longest_word)
        for form in (*self._forms, *(word + end for word in self._words for end in (b". ", b"- "))):
            cut = min(cut, _unfinished_at(form, data))
        return self._release(data, masked, cut)

    def flush(self) -> bytes:
        """The rest, once the data has ended."""
        masked = self._mask_words(self._held + b" ", self._held_masked)
        return self._release(self._held, masked, len(masked))

    def _release(self, data: bytes, masked: bytes, cut: int) -> bytes:
        self.has_masked = self.has_masked or masked != data
        self._before = (self._before + data[max(cut - 2, 0) : cut])[-2:]
        self._held, self._held_masked = data[cut:], masked[cut:]
        return masked[:cut]

    def _mask_words(self, data: bytes, output: bytes) -> bytes:
        if not self._words:
            return output
        text, nul, _ = (self._before + data).partition(b"\0")
        masked, offset = bytearray(output), len(self._before)
        for word, pattern in self._words.items():
            for match in pattern.finditer(text, offset):
                masked[match.start() - offset : match.end() - offset] = b"*" * len(word)
        if nul:
            self._words = {}
        return bytes(masked)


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


def _to_bytes(texts: Iterable[str]) -> frozenset[bytes]:
    return frozenset(text.encode(errors="surrogateescape") for text in texts)


def _encodings(value: str) -> set[str]:
    """`value` in hexadecimal and in base64."""
    raw = value.encode(errors="surrogateescape")
    if len(raw) < _SHORTEST_ENCODED:
        return set()
    texts = {raw.hex(), raw.hex().upper()}
    for offset in range(3):
        # In a longer text, as in Basic's user:password, these letters depend on the secret alone.
        letters = slice((offset * 8 + 5) // 6, (offset + len(raw)) * 8 // 6)
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            texts |= _escapes(encode(bytes(offset) + raw)[letters].decode())
    return texts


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
