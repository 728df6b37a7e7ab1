"""`Agent(model, tools=as_tools(box))`, for pydantic-ai."""

from __future__ import annotations

from typing import Any

from . import needing_extra
from .replies import Sandbox, call_for_model, tools_of

with needing_extra("pydantic-ai"):
    from pydantic_ai import BinaryContent, Tool
    from pydantic_ai.exceptions import ToolFailed


def as_tools(box: Sandbox) -> list[Tool[Any]]:
    def caller(name: str) -> Any:
        async def call(**params: Any) -> Any:
            reply = await call_for_model(box, name, params)
            if reply.is_error:
                raise ToolFailed(reply.text)  # not ModelRetry: a second failure would end the whole run
            images = [BinaryContent(image.data, media_type=image.media_type) for image in reply.images]
            return [reply.text, *images] if images else reply.text

        return call

    tools = [
        Tool.from_schema(caller(tool.name), tool.name, tool.description, tool.input_schema)
        for tool in tools_of(box)
    ]
    for each in tools:
        # Left to guess, it asks for strict mode even with an untyped parameter, which OpenAI refuses.
        each.strict = False
    return tools
