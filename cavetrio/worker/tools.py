"""A worker that runs the user's modules, and then serves one request: to describe the tools, or call one."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn

from ..wire import codec
from ..wire.keeper_messages import ForkWorker
from . import shutdown
from .api import MARK, tool
from .channel import STARTED, Channel, refusal
from .failures import describe_failure
from .inputs import apply_inputs
from .loading import Libraries
from .rehearsal import rehearse_libraries
from .signature import InvalidParameters, Signature

_ROUNDS_TO_SPECIALISE = 10

RunAsync = Callable[[Coroutine[Any, Any, Any]], Any]
Tools = dict[str, Callable[..., Any]]


def serve(libraries: Libraries, order: ForkWorker) -> NoReturn:
    channel = Channel()
    if order.has_time:
        rehearse_libraries(channel)
    libraries.adopt()
    # A call's own variables, workspace or network must be there when the user's modules run.
    request = _receive(channel, libraries, order) if order.imports_late else None
    Channel.current = channel if request else None  # an answer from the host would race with the request
    try:
        tools = _import_tools(libraries.entry)
        signatures = {name: Signature(tools[name]) for name in tools if name == order.likely_tool}
    except BaseException as error:
        _finish(channel, codec.encode(describe_failure("import_failed", error)))
    if request is None:
        for signature in signatures.values():
            signature.prepare()
        if not channel.has_message():
            _rehearse()
            apply_inputs(channel.rehearse(), order.workspace)
        request = _receive(channel, libraries, order)
    Channel.current = channel
    if request.get("is_kept"):
        _serve_a_session(channel, tools, order.workspace)
    name = request["tool"]
    if name is None:
        _finish(channel, _describe(tools))
    if name not in tools:
        _finish(channel, refusal("unknown", f"the entry did not define {name!r} this time"))
    _finish(channel, _call(channel, tools[name], signatures.get(name), request["params"]))


def _serve_a_session(channel: Channel, tools: Tools, workspace: str) -> NoReturn:
    """Serve call after call, as a session's interpreter serves steps, but with no copy to roll back to."""
    from .kept_tools import KeptTools

    def call(name: str, params: bytes, run_async: RunAsync) -> bytes:
        if name not in tools:
            return refusal("unknown", f"the entry did not define {name!r} this time")
        signatures[name] = signatures.get(name) or Signature(tools[name])
        return _call(channel, tools[name], signatures[name], params, run_async)

    signatures: dict[str, Signature] = {}
    KeptTools(channel, workspace, call).serve()


def _receive(channel: Channel, libraries: Libraries, order: ForkWorker) -> dict[str, Any]:
    request, _ = channel.receive()
    if refused := libraries.environment.apply(request) or apply_inputs(request, order.workspace):
        channel.finish(refused)
    return request


def _finish(channel: Channel, reply: bytes) -> NoReturn:
    shutdown.finish_writing()
    try:
        channel.finish(reply)
    except OSError:
        _exit("The result could not be sent: the tool has closed or replaced descriptor 3.")


def _import_tools(entry: str | None) -> Tools:
    """The tools that the entry defines or imports. For a package, those of its modules too."""
    if entry is None:
        return {}
    __import__(entry)
    modules = [sys.modules[entry]]
    if hasattr(modules[0], "__path__"):
        modules += [module for name, module in list(sys.modules.items()) if name.startswith(entry + ".")]
    tools: Tools = {}
    seen = set()
    for module in modules:
        for name, value in list(vars(module).items()):
            # Not getattr: mocks and lazy proxies have every attribute.
            if callable(value) and _is_marked(value) and id(value) not in seen:
                if name in tools:
                    raise TypeError(f"two tools are named {name!r}: rename the one in {module.__name__}")
                seen.add(id(value))
                tools[name] = value
    return tools


def _is_marked(value: object) -> bool:
    try:
        return MARK in object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return False


def _describe(tools: Tools) -> bytes:
    described = {}
    try:
        for name, function in tools.items():
            effect, timeout = getattr(function, MARK)
            described[name] = Signature(function).describe() | {"effect": effect, "timeout": timeout}
        return codec.encode({"type": "tools", "tools": described})
    except Exception as error:
        return codec.encode(describe_failure("import_failed", error))


def _call(
    channel: Channel,
    function: Callable[..., Any],
    signature: Signature | None,
    params: bytes,
    run_async: RunAsync | None = None,
) -> bytes:
    try:
        arguments, keywords = (signature or Signature(function)).bind(codec.decode(params))
    except InvalidParameters as error:
        return refusal("parameters", str(error))
    except Exception as error:  # a model's own validator
        return refusal("parameters", f"{type(error).__name__}: {error}")
    # After this frame the supervisor believes no refusal, so a tool cannot pass for one that never ran.
    channel.send(STARTED)
    try:
        value = function(*arguments, **keywords)
        if isinstance(value, Coroutine):
            value = _run_async(function, value, run_async)
    except SystemExit as leaving:
        _exit(leaving.code)
    except BaseException as error:
        return codec.encode(describe_failure("raised", error))
    return _encode_value(value)


def _encode_value(value: object) -> bytes:
    try:
        return b'{"type":"value","value":%b}' % codec.encode(value)
    except codec.Unsendable as error:
        return codec.encode({"type": "unsendable", "message": str(error)})


def _run_async(
    function: Callable[..., Any], coroutine: Coroutine[Any, Any, Any], under_asyncio: RunAsync | None
) -> Any:
    """Run a tool's coroutine under asyncio, unless its module has imported trio and not asyncio."""
    names = vars(sys.modules.get(function.__module__, sys))
    origins = {
        str(getattr(each, "__module__", None) or getattr(each, "__name__", "")) for each in names.values()
    }
    libraries = {origin.partition(".")[0] for origin in origins}
    if "trio" in libraries and "asyncio" not in libraries:

        async def wait() -> Any:
            return await coroutine

        return sys.modules["trio"].run(wait)
    import asyncio

    return (under_asyncio or asyncio.run)(coroutine)


def _exit(code: object) -> NoReturn:
    if not isinstance(code, int | None):
        with suppress(Exception):
            print(code, file=sys.stderr)
    shutdown.finish_writing()
    os._exit(0 if code is None else code & 0xFF if isinstance(code, int) else 1)


def _rehearsal(text: str, count: int = 1) -> dict[str, Any]:
    return {"text": text, "counts": [count, 0.5]}


_REHEARSAL = Signature(_rehearsal)


def warm_up() -> None:
    """Run a call's code in the template. Python fills its caches then, which in a worker would copy pages."""
    # The package binds its names on first use, a cost that each worker would otherwise pay.
    vars(sys.modules["cavetrio"])["tool"] = tool
    for _ in range(_ROUNDS_TO_SPECIALISE):
        Signature(tool(_rehearsal)).prepare()
        _rehearse()


def _rehearse() -> None:
    """Go through a dummy call, so that the page faults of a new process come before the real one."""
    arguments, keywords = _REHEARSAL.bind(codec.decode(b'{"text": "a b", "count": 2}'))
    isinstance(value := _rehearsal(*arguments, **keywords), Coroutine)
    _encode_value(value)
    shutdown.open_files()
    shutdown.flush_output()
