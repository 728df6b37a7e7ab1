"""The functions that the host hands to sandboxed code."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from ..errors import ToolError
from ..wire import codec

# Runs a function, sync or async, where the host's own code runs. Cancelling it cancels the function.
OnHost = Callable[[Callable[[], Any]], Awaitable[Any]]

_logger = logging.getLogger("cavetrio")
_FAILED = "cave_sandbox_host_function_failed"


class HostFunctions:
    """The host's functions by name, with the checks of their arguments."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]], on_host: OnHost) -> None:
        self._functions = dict(functions)
        self._on_host = on_host
        self._signatures = {}
        for name, function in self._functions.items():
            from ..worker.signature import Signature

            if not (isinstance(name, str) and name.isidentifier()) or name.startswith("_"):
                raise ValueError(f"{name!r} cannot name a host function: use an identifier with no leading _")
            if not callable(function):
                raise TypeError(f"the host function {name!r} is a {type(function).__name__}, not a function")
            self._signatures[name] = Signature(function)
            self._signatures[name].describe()  # raises now for hints that cannot be checked

    @property
    def names(self) -> list[str]:
        return list(self._functions)

    async def answer(
        self, name: str, arguments: list[Any], keywords: dict[str, Any], limit: int
    ) -> dict[str, Any]:
        """The message for the worker: a value, or a code and a message.

        Only a `ToolError`'s text leaves the host: another exception's may hold a password or a URL's key.
        """
        if name not in self._functions:
            known = ", ".join(self._functions) or "none"
            return _failure(
                "cave_sandbox_unknown_tool", f"no host function is named {name!r:.100}; there are: {known}"
            )
        function, signature = self._functions[name], self._signatures[name]
        try:
            positional, named = signature.bind(signature.by_name(arguments, keywords))
        except Exception as error:  # a model's own validator may raise anything
            return _failure("cave_sandbox_request_invalid", f"host.{name}: {error}")
        try:
            returned = await self._on_host(partial(function, *positional, **named))
        except ToolError as error:
            return _failure(str(error.code), error.message)
        except (Exception, SystemExit) as error:
            _logger.warning("the host function %s failed", name, exc_info=True)
            return _failure(
                _FAILED, f"host.{name} raised {type(error).__name__}; the host's log has the rest"
            )
        try:
            value = codec.encode(returned)
        except codec.Unsendable as error:
            return _failure("cave_sandbox_result_not_serializable", f"host.{name}'s result: {error}")
        if len(value) > limit:
            return _failure(
                "cave_sandbox_input_limit", f"host.{name} returned more than limits.message allows"
            )
        return {"value": value}


def _failure(code: str, message: str) -> dict[str, Any]:
    return {"code": code, "message": message}


async def call_here(function: Callable[[], Any]) -> Any:
    value = function()
    return await value if inspect.isawaitable(value) else value
