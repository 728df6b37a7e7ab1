"""Speaks MCP on stdin and stdout."""

from __future__ import annotations

import json
import math
import sys
from functools import partial
from importlib.metadata import version
from typing import Any, cast

import attrs

from ...audit.records import find_tracer
from ...errors import SandboxError
from ...results import Progress, Result, Tool
from ...supervisor.arguments import find_tool
from .. import needing_extra
from ..replies import Reply, sendable, word_error, word_value
from .interpreter import RUN_COMMAND, RUN_PYTHON
from .schemas import as_object, as_object_schema, has_other_shape, only_checked
from .service import OnProgress, Service
from .stdio import Stdio

with needing_extra("mcp"):
    import pydantic_core
    from mcp import types
    from mcp.server import Server, ServerRequestContext
    from mcp.server.stdio import stdio_server

_SMALLEST_PROGRESS = 0.001


async def serve(service: Service) -> None:
    """Serve MCP until the client hangs up and the calls in flight have ended."""

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(
            tools=[_listing(tool, service.annotations[name]) for name, tool in service.tools.items()]
        )

    server: Server[Any] = Server(
        "cavetrio",
        version=version("cavetrio"),
        on_list_tools=list_tools,
        on_call_tool=partial(_call_tool, service),
    )
    if not find_tracer():
        server.middleware.clear()  # the SDK's one, which would make a span for each call and drop it
    async with Stdio() as stdio, stdio_server(cast(Any, stdio), cast(Any, stdio)) as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())
    if stdio.failure:
        raise stdio.failure


async def _call_tool(
    service: Service, context: ServerRequestContext[Any], request: types.CallToolRequestParams
) -> types.CallToolResult:
    params = request.arguments or {}
    on_progress = _reporter(context) if "progress_token" in (context.meta or {}) else None
    try:
        tool = find_tool(service.tools, request.name)
        if tool is RUN_PYTHON:
            return _answer(await service.run_python(params, on_progress))
        if tool is RUN_COMMAND:
            return _answer(await service.run_command(params))
        return _answer_with_value(tool, await service.call(tool, params, on_progress))
    except SandboxError as error:
        return _answer(word_error(error))


def _reporter(context: ServerRequestContext[Any]) -> OnProgress:
    position = -_SMALLEST_PROGRESS

    async def report(progress: Progress) -> None:
        nonlocal position
        # The protocol wants a number that grows with every report, even one that is only words.
        least = max(round(position + _SMALLEST_PROGRESS, 3), math.nextafter(position, sys.float_info.max))
        position = max(float(_finite(progress.done) or 0), least)
        message = progress.message and sendable(progress.message)
        await context.session.report_progress(position, _finite(progress.total), message)

    return report


def _finite(number: float | None) -> float | None:
    return number if number is not None and abs(number) <= sys.float_info.max else None


def _listing(tool: Tool, annotations: dict[str, Any]) -> types.Tool:
    fields = {
        "description": tool.description,
        "input_schema": tool.input_schema,
        "output_schema": tool.output_schema and as_object_schema(only_checked(tool.output_schema)),
    }
    fields = json.loads(json.dumps(fields, ensure_ascii=False).encode(errors="replace"))  # no lone surrogates
    return types.Tool(name=sendable(tool.name), annotations=types.ToolAnnotations(**annotations), **fields)


def _answer_with_value(tool: Tool, result: Result) -> types.CallToolResult:
    reply = word_value(result)
    if not tool.output_schema:
        return _answer(reply)
    structured = as_object(result.value, tool.output_schema)
    try:
        # As deep as it will lie in the message. The SDK would send null for NaN, and fail on a lone
        # surrogate. Its client would drop the message for its depth, and wait for ever.
        pydantic_core.from_json(json.dumps([[structured]], ensure_ascii=False, allow_nan=False).encode())
    except ValueError:
        fault = "holds NaN, infinity or broken text, or is nested too deeply, for MCP's JSON"
    else:
        if not has_other_shape(result.value, tool.output_schema):
            return _answer(reply, structured)
        fault = "is not of the type that it declares"
    text = f"The tool finished, but its result {fault}. It was:\n{reply.text}"
    return _answer(attrs.evolve(reply, text=text, is_error=True))


def _answer(reply: Reply, structured: dict[str, Any] | None = None) -> types.CallToolResult:
    images = (types.ImageContent(data=image.base64, mime_type=image.media_type) for image in reply.images)
    return types.CallToolResult(
        content=[types.TextContent(text=reply.text), *images],
        structured_content=structured,
        is_error=reply.is_error,
    )
