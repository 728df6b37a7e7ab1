"""Keeps a secret from being fetched a few bytes at a time, which masking could not see. No I/O.

The server is asked for a margin on either side of the range, and that is cut off after the masking.
"""

from __future__ import annotations

import math
import re

from .credentials import Headers
from .refusal import Refusal
from .rules import tokens, without

_RANGE_HEADERS = (b"range", b"x-ms-range")
_ONE_RANGE = re.compile(rb"bytes=(\d{1,18})-(\d{0,18})|bytes=-(\d{1,18})")
_SENT = re.compile(rb"bytes (\d{1,18})-(\d{1,18})/(\d{1,18}|\*)")
_OF_THE_PART = (b"content-range", b"content-length", b"transfer-encoding", b"content-md5", b"content-digest")


class Window:
    """One request's range. Send `headers` with the request."""

    def __init__(self, method: bytes, headers: Headers, margin: int) -> None:
        self._margin = margin
        self._has_body = method != b"HEAD"
        self._asked: tuple[int, float] | None = None  # the first byte, from the end if negative, and the last
        self._position, self._start, self._stop = 0, 0, math.inf
        self.headers = headers
        asked = {value.lower() for name, value in headers if name.lower() in _RANGE_HEADERS}
        if method not in (b"GET", b"POST") or not any(value.startswith(b"bytes") for value in asked):
            return
        self.headers = without(headers, *_RANGE_HEADERS)  # several ranges get the whole, as HTTP allows
        if len(asked) == 1 and (match := _ONE_RANGE.fullmatch(asked.pop())):
            first, last, suffix = (int(each) if each else None for each in match.groups())
            if first is not None and (last is None or last >= first):
                self._asked = first, math.inf if last is None else last
                wider = f"{max(first - margin, 0)}-{'' if last is None else last + margin}"
            elif suffix:
                self._asked, wider = (-suffix, math.inf), f"-{suffix + margin}"
            else:
                return
            self.headers = [
                (name, f"bytes={wider}".encode() if name.lower() in _RANGE_HEADERS else value)
                for name, value in headers
            ]

    def narrow(self, status: int, headers: Headers) -> tuple[int, Headers]:
        """The status and the headers that go with what `cut` leaves."""
        described = b" ".join(tokens(headers, b"content-range")) or b"bytes"
        if status != 206 or not self._has_body or not described.startswith(b"bytes"):
            return status, headers
        sent = _SENT.fullmatch(described)
        if not (sent and self._asked) or set(tokens(headers, b"content-encoding")) - {b"identity"}:
            raise Refusal(502, "a partial response cannot be searched for secrets; ask for one plain Range")
        begins, ends = int(sent[1]), int(sent[2])
        size = None if sent[3] == b"*" else int(sent[3])
        first = self._asked[0] if self._asked[0] >= 0 else max((size or ends + 1) + self._asked[0], 0)
        last = int(min(self._asked[1], ends if ends + 1 == size else ends - self._margin))
        kept = without(headers, *_OF_THE_PART)
        if size is not None and first >= size:
            self._stop = 0
            return 416, [*kept, (b"Content-Range", b"bytes */%d" % size), (b"Content-Length", b"0")]
        if begins > max(first - self._margin, 0) or last < first:
            raise Refusal(502, "the server sent too little of the range for it to be searched for secrets")
        self._position, self._start, self._stop = begins, first, last + 1
        part = (b"Content-Range", b"bytes %d-%d/%b" % (first, last, sent[3]))
        return status, [*kept, part, (b"Content-Length", b"%d" % (last + 1 - first))]

    def cut(self, data: bytes) -> bytes:
        """What was asked for, of the next piece of the masked body."""
        begins, self._position = self._position, self._position + len(data)
        return data[max(self._start - begins, 0) : max(int(min(self._stop, self._position)) - begins, 0)]
