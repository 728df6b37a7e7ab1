"""Serves the small function over MCP with no sandbox, on the SDK's low-level server, which is its fastest."""

import json
from typing import Any

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

from ..guest.counting import word_count

_TOOL = types.Tool(
    name="word_count",
    input_schema={"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
    output_schema={"type": "object", "additionalProperties": {"type": "integer"}},
)


async def list_tools(*_: object) -> types.ListToolsResult:
    return types.ListToolsResult(tools=[_TOOL])


async def call_tool(_: object, request: types.CallToolRequestParams) -> types.CallToolResult:
    value = word_count(**(request.arguments or {}))
    return types.CallToolResult(content=[types.TextContent(text=json.dumps(value))], structured_content=value)


async def main() -> None:
    server: Server[Any] = Server("plain", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


if __name__ == "__main__":
    anyio.run(main)
