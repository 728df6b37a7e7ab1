"""Serves a sandbox's tools over MCP on stdin and stdout."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, aclosing
from importlib.metadata import version
from typing import Any, cast

import attrs

from ..errors import LimitExceeded, PolicyError, SandboxError
from ..supervisor.records import find_tracer
from ..supervisor.requests import find_tool
from ..supervisor.result import Result, Tool
from ..supervisor.sandbox import Events, Sandbox
from . import needing_extra
from .interpreter import (
    RUN_COMMAND,
    RUN_PYTHON,
    CommandArguments,
    Interpreter,
    PythonArguments,
    read_arguments,
)
from .replies import Reply, sendable, word_error, word_output, word_value
from .stdio import Stdio

with needing_extra("mcp"):
    from mcp import types
    from mcp.server import Server, ServerRequestContext
    from mcp.server.stdio import stdio_server

_SMALLEST_PROGRESS = 0.001


async def serve(
    box: Sandbox,
    *,
    python: bool,
    commands: bool,
    workspace: str | None,
    env: Mapping[str, str],
    timeout: float | None,
) -> None:
    """Returns when the client hangs up, once the calls in flight have ended."""
    own = [tool for tool, is_offered in ((RUN_PYTHON, python), (RUN_COMMAND, commands)) if is_offered]
    for tool in own:
        if tool.name in box.tools:
            message = f"the entry has a tool named {tool.name}, as the server has"
            raise PolicyError("cave_sandbox_profile_invalid", message, "Rename it, or leave out the flag.")
    interpreter = Interpreter(lambda: box.session(workspace=workspace, env=env))
    tools = {**box.tools, **{tool.name: tool for tool in own}}
    handlers = _Handlers(box, interpreter, tools, workspace, env, timeout)
    server: Server[Any] = Server(
        "cavetrio",
        version=version("cavetrio"),
        on_list_tools=handlers.list_tools,
        on_call_tool=handlers.call_tool,
    )
    if not find_tracer():
        server.middleware.clear()  # the SDK's one, which would make a span for each call and drop it
    async with aclosing(interpreter), Stdio() as stdio:
        if own:
            async with interpreter.turn():
                pass  # a bad workspace is for the user to hear of, now, and not for the model
        async with stdio_server(cast(Any, stdio), cast(Any, stdio)) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())
    if stdio.failure:
        raise stdio.failure


@attrs.frozen
class _Handlers:
    box: Sandbox
    interpreter: Interpreter
    tools: Mapping[str, Tool]
    workspace: str | None
    env: Mapping[str, str]
    timeout: float | None

    async def list_tools(self, *_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_listing(tool) for tool in self.tools.values()])

    async def call_tool(
        self, context: ServerRequestContext[Any], request: types.CallToolRequestParams
    ) -> types.CallToolResult:
        params = request.arguments or {}
        try:
            tool = find_tool(self.tools, request.name)
            if tool is RUN_PYTHON:
                return _answer(await self._run_python(context, read_arguments(params, PythonArguments)))
            if tool is RUN_COMMAND:
                return _answer(await self._run_command(read_arguments(params, CommandArguments)))
            return _answer_with_value(tool, await self._call(context, tool, params))
        except SandboxError as error:
            return _answer(word_error(error))

    async def _call(self, context: ServerRequestContext[Any], tool: Tool, params: dict[str, Any]) -> Result:
        arguments: Any = {"workspace": self.workspace, "env": self.env, "timeout": self.timeout}
        if _wants_progress(context):
            return await _follow(context, self.box.stream(tool.name, params, **arguments))
        return await self.box.call(tool.name, params, **arguments)

    async def _run_python(self, context: ServerRequestContext[Any], arguments: PythonArguments) -> Reply:
        timeout = self._lower(arguments.timeout)
        async with self.interpreter.turn() as session:
            try:
                if _wants_progress(context):
                    return word_output(
                        await _follow(context, session.stream(arguments.code, timeout=timeout))
                    )
                return word_output(await session.exec(arguments.code, timeout=timeout))
            except LimitExceeded as error:
                return word_error(error, "The variables are as they were before this call.")

    async def _run_command(self, arguments: CommandArguments) -> Reply:
        timeout = self._lower(arguments.timeout)
        async with self.interpreter.turn() as session:
            return word_output(await session.run(arguments.argv, stdin=arguments.stdin, timeout=timeout))

    def _lower(self, timeout: float | None) -> float | None:
        return min(filter(None, (timeout, self.timeout)), default=None)


def _wants_progress(context: ServerRequestContext[Any]) -> bool:
    return "progress_token" in (context.meta or {})


async def _follow(context: ServerRequestContext[Any], stream: AbstractAsyncContextManager[Events]) -> Result:
    position = -_SMALLEST_PROGRESS
    async with stream as events:
        while (event := await anext(events)).kind != "result":
            if event.kind == "progress":
                # The protocol wants a number that grows with every report, even one that is only words.
                position = max(_finite(event.data.done) or 0, round(position + _SMALLEST_PROGRESS, 3))
                message = event.data.message and sendable(event.data.message)
                await context.session.report_progress(position, _finite(event.data.total), message)
    return cast(Result, event.data)


def _finite(number: float | None) -> float | None:
    return number if number is not None and abs(number) <= sys.float_info.max else None


def _listing(tool: Tool) -> types.Tool:
    output_schema = tool.output_schema
    if output_schema and _is_wrapped(tool):
        inner = {key: value for key, value in output_schema.items() if key != "$defs"}
        definitions = {"$defs": output_schema["$defs"]} if "$defs" in output_schema else {}
        output_schema = {
            "type": "object",
            "properties": {"result": inner},
            "required": ["result"],
            **definitions,
        }
    hints = types.ToolAnnotations(read_only_hint=tool.effect == "read")
    if tool.effect != "read":
        hints.destructive_hint, hints.open_world_hint = True, tool.effect == "external"
    fields = {
        "description": tool.description,
        "input_schema": tool.input_schema,
        "output_schema": output_schema,
    }
    fields = json.loads(json.dumps(fields, ensure_ascii=False).encode(errors="replace"))  # no lone surrogates
    return types.Tool(name=sendable(tool.name), annotations=hints, **fields)


def _is_wrapped(tool: Tool) -> bool:
    """Most versions of the protocol want an object."""
    return (tool.output_schema or {}).get("type") != "object"


def _answer_with_value(tool: Tool, result: Result) -> types.CallToolResult:
    reply = word_value(result)
    if not tool.output_schema:
        return _answer(reply)
    try:
        json.dumps(result.value, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:  # the SDK would send null for NaN, and fail on a lone surrogate
        cause = "The tool finished, but its result holds NaN, infinity or broken text, which JSON cannot."
        return _answer(attrs.evolve(reply, text=f"{cause} It was:\n{reply.text}", is_error=True))
    if _is_wrapped(tool):
        return _answer(reply, {"result": result.value})
    if not isinstance(result.value, dict):
        cause = "The tool finished, but did not return the object that it declares."
        return _answer(attrs.evolve(reply, text=f"{cause} It was:\n{reply.text}", is_error=True))
    return _answer(reply, result.value)


def _answer(reply: Reply, structured: dict[str, Any] | None = None) -> types.CallToolResult:
    images = (types.ImageContent(data=image.base64, mime_type=image.media_type) for image in reply.images)
    return types.CallToolResult(
        content=[types.TextContent(text=reply.text), *images],
        structured_content=structured,
        is_error=reply.is_error,
    )
