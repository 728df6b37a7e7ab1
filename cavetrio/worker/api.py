"""What code inside the sandbox imports from `cavetrio`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar, overload

from ..errors import ToolError

Effect = Literal["read", "write", "external"]
MARK = "__cavetrio_tool__"
_LONGEST_PROGRESS = 4000

_Parameters = ParamSpec("_Parameters")
_Value = TypeVar("_Value")


@overload
def tool(function: Callable[_Parameters, _Value], /) -> Callable[_Parameters, _Value]: ...
@overload
def tool(
    *, effect: Effect = "read", timeout: float | None = None
) -> Callable[[Callable[_Parameters, _Value]], Callable[_Parameters, _Value]]: ...
def tool(function: Any = None, /, *, effect: Effect = "read", timeout: float | None = None) -> Any:
    """Offer a function, sync or async, as a tool. It stays an ordinary function.

    `effect` says what it does besides computing: a policy with `side_effects: false` refuses all but
    "read". `timeout`, in seconds, lowers the policy's.
    """
    if effect not in ("read", "write", "external"):
        raise ValueError(f'effect must be "read", "write" or "external", not {effect!r}')
    if timeout is not None and (type(timeout) not in (int, float) or not 0 < timeout < float("inf")):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")

    def mark(function: Any) -> Any:
        if not callable(function):
            raise TypeError(f"@tool takes a function, and options by keyword, not {function!r}")
        setattr(function, MARK, (effect, timeout))
        return function

    return mark if function is None else mark(function)


def progress(done: float | str | None = None, total: float | None = None, message: str | None = None) -> None:
    """Tell a caller that streams this call how far it has come.

    Outside a sandbox, and in a process that the call has started, it does nothing.
    """
    from ..wire import codec
    from .channel import Channel

    if isinstance(done, str):
        done, message = None, done
    numbers = [
        None if each is None else each if isinstance(each, int) else float(each) for each in (done, total)
    ]
    if Channel.current and Channel.current.owner == os.getpid():
        text = None if message is None else str(message)[:_LONGEST_PROGRESS]
        Channel.current.send(
            codec.encode({"type": "progress", "done": numbers[0], "total": numbers[1], "text": text})
        )


class _HostCaller:
    """The type of `cavetrio.host`, whose attributes call the host's `host_functions`."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *arguments, **keywords: _ask_host(name, arguments, keywords)


def _ask_host(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    import _signal  # type: ignore[import-not-found]  # `signal` turns each mask into enums, which is slow

    from ..wire import codec
    from .channel import Channel

    if (channel := Channel.current) is None:
        raise RuntimeError("cavetrio.host works only inside a sandbox, once the call has begun")
    if channel.owner != os.getpid():
        raise RuntimeError("cavetrio.host works only in the call's own process, not in one that it started")
    question = codec.encode({"type": "host_call", "name": name, "args": arguments, "kwargs": keywords})
    with channel.asking:
        # If a handler raised while we wait, this answer would be taken for the next question's.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            channel.send(question)
            answer, _ = channel.receive()
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    if "code" in answer:
        raise ToolError(answer["code"], answer["message"])
    return codec.decode(answer["value"])


host = _HostCaller()
