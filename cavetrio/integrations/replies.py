"""Words a result or an error for a model: what happened, and what it can do about it."""

from __future__ import annotations

import base64
import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import attrs

from ..errors import CallRefused, LimitExceeded, SandboxError, ToolFailed
from ..results import Result, Tool

# The adapters load on every system, and `api` on Linux alone.
if sys.platform == "linux":
    from ..api.sandbox import Sandbox as Sandbox
else:
    from ..other_systems import stand_in

    Sandbox = stand_in("Sandbox")

_LONGEST_OUTPUT = 30_000  # characters: a model's context is far smaller than limits.output
_MOST_NAMES = 20
_MOST_IMAGES = 8
_LARGEST_IMAGE = 3_750_000  # 5 MB in base64, past which providers refuse the whole request
_IMAGE_TYPES = {b"\x89PNG\r\n\x1a\n": "image/png", b"\xff\xd8\xff": "image/jpeg"}
_ONLY_A_NAME = re.compile(r"(<[^\n]*>|[\w.]+\(\.\.\.\))?")  # as `<HTML object>` and `alt.Chart(...)` are
_READABLE = ("text/markdown", "text/latex", "application/json", "text/html", "image/svg+xml")
_NOT_SHOWN = "cannot be shown here ({}). To see it, draw it with matplotlib or display it as a PNG."
# An error's own hint is for the developer, who can change the policy and the tool. A model cannot.
_ADVICE = {
    "cave_sandbox_request_invalid": "Correct the arguments, and call it again.",
    "cave_sandbox_program_not_found": "Check the name, or use another program.",
    "cave_sandbox_session_lost": "Its variables and temporary files are gone. The next call starts afresh.",
    "cave_sandbox_failed": "The process ended before it had a result.",
    "cave_sandbox_tool_failed": "",
}
_ON_LIMITS = "The same call would fail again. Do less in one call, or ask the user to raise the limit."
_ON_DENIALS = "Retrying will not help. Do without, or ask the user to change the policy."


@attrs.frozen
class Image:
    """An image to show to a model."""

    media_type: str
    data: bytes

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()


@attrs.frozen
class Reply:
    """What a model is told about a call."""

    text: str
    images: tuple[Image, ...] = ()
    is_error: bool = False


def tools_of(box: Sandbox) -> list[Tool]:
    if not isinstance(box, Sandbox):
        raise TypeError("pass the sandbox from `async with open_sandbox(...)`, so that a run can cancel it")
    return list(box.tools.values())


async def call_for_model(box: Sandbox, tool: str, params: Mapping[str, Any]) -> Reply:
    try:
        return word_value(await box.call(tool, params))
    except SandboxError as error:
        if error.code == "cave_sandbox_closed":
            raise  # the host's mistake, which no model can mend
        return word_error(error)


def word_value(result: Result) -> Reply:
    """Word a tool's result. Its value is never cut: the tool chose it."""
    value = result.value
    return _reply([value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)], result, [])


def word_output(result: Result) -> Reply:
    """Word the result of a command or of a session's step."""
    status = f"killed by signal {result.signal}" if result.signal else f"exit code {result.exit_code}"
    head = _shorten(result.text or "") if result.exit_code is None else status
    return _reply([head], result, [], is_error=bool(result.exit_code))


def word_error(error: SandboxError, aside: str = "") -> Reply:
    head = [f"Error {error.code}: {_shorten(error.message)}"]
    if isinstance(error, ToolFailed) and error.code == "cave_sandbox_tool_failed":
        head.append(_shorten(error.traceback))
    result = error.result or Result()
    return _reply(head, result, [_advice(error, result), aside], is_error=True)


def _advice(error: SandboxError, result: Result) -> str:
    if error.code in _ADVICE:
        return _ADVICE[error.code]
    if isinstance(error, LimitExceeded):
        return _ON_LIMITS
    is_tools_own = not error.code.startswith("cave_")
    if is_tools_own or result.denials:
        return ""
    return error.hint if isinstance(error, CallRefused) else f"For the tool's author: {error.hint}"


def _reply(head: list[str], result: Result, tail: list[str], *, is_error: bool = False) -> Reply:
    found = list(_images(result))
    images = [image for image in found if len(image.data) <= _LARGEST_IMAGE][:_MOST_IMAGES]
    parts = [*head, *_details(result), _denials(result, is_error), *tail]
    if left_out := len(found) - len(images):
        parts.append(f"{left_out} images are not shown: at most {_MOST_IMAGES}, of {_LARGEST_IMAGE:,} bytes.")
    return Reply(sendable("\n\n".join(filter(None, parts)) or "(no output)"), tuple(images), is_error)


def _details(result: Result) -> Iterator[str]:
    for name, output in (("stdout", result.stdout), ("stderr", result.stderr)):
        if output:
            yield f"{name}:\n{_shorten(output.decode(errors='backslashreplace'))}"
    if shown := [text for text in map(_word_display, result.displays) if text and text != result.text]:
        yield "displayed:\n" + _shorten("\n".join(shown))
    if result.files:
        yield "Files written: " + _list(
            [f"{name!r} ({len(data):,} B)" for name, data in result.files.items()]
        )
    if cut := [repr(name) for name in result.truncated if name != "value"]:  # a step is read by its text
        yield f"Cut or left out for their size: {_list(cut)}"
    if result.masked:
        yield f"A secret was masked with asterisks in: {_list(list(map(repr, result.masked)))}"


def _word_display(bundle: Mapping[str, Any]) -> str:
    """A display's plain text or, where that only names an object, the form that a model can best read."""
    plain = text if isinstance(text := bundle.get("text/plain"), str) else ""
    if "image/png" in bundle or "image/jpeg" in bundle or not _ONLY_A_NAME.fullmatch(plain):
        return plain
    for kind in _READABLE:
        if (form := bundle.get(kind)) is not None and not (kind == "text/html" and "<script" in str(form)):
            return form if isinstance(form, str) else json.dumps(form, ensure_ascii=False)
    kinds = _list([kind for kind in bundle if kind != "text/plain"])
    return f"{plain} {_NOT_SHOWN.format(kinds)}".lstrip() if kinds else plain


def _denials(result: Result, is_error: bool) -> str:
    """Word the last few denials.

    After a success they are a remark, as libraries try what they can do without.
    """
    lines = [f"- {each.kind} {each.target!r} (the rule: {each.hint})" for each in result.denials[-5:]]
    if is_error:
        return "\n".join(lines and ["The sandbox's policy refused:", *lines, _ON_DENIALS])
    return "\n".join(lines and ["It finished, though the sandbox's policy refused:", *lines])


def _images(result: Result) -> Iterator[Image]:
    """Find the images among a result's displays and files.

    They are known by their first bytes, as a provider refuses an image that is not of its stated type.
    """
    contents = []
    for bundle in result.displays:
        with suppress(ValueError, TypeError):
            contents.append(base64.b64decode(bundle.get("image/png") or bundle.get("image/jpeg") or ""))
    for data in (*contents, *result.files.values()):
        yield from (Image(kind, data) for start, kind in _IMAGE_TYPES.items() if data.startswith(start))


def _list(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def _shorten(text: str) -> str:
    """Cut the middle out of a long text, since the cause of a failure is mostly at one end."""
    text, half = text.rstrip("\n"), _LONGEST_OUTPUT // 2
    if (excess := len(text) - _LONGEST_OUTPUT) <= 0:
        return text
    return f"{text[:half]}\n[{excess:,} characters left out]\n{text[-half:]}"


def sendable(text: str) -> str:
    """Escape lone surrogates, which UTF-8 lacks, and which would break the message that carried them."""
    return text.encode(errors="backslashreplace").decode()
