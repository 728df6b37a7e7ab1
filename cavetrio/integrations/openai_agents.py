"""`Agent(name=..., tools=as_tools(box))`, for the OpenAI Agents SDK."""

from __future__ import annotations

from functools import partial

from ..errors import CallRefused
from ..wire import codec
from . import needing_extra
from .replies import Sandbox, call_for_model, tools_of, word_error

with needing_extra("openai-agents"):
    from agents import FunctionTool, Tool, ToolOutputImage, ToolOutputText


def as_tools(box: Sandbox) -> list[Tool]:
    # Strict schemas can have neither optional parameters nor open maps. The sandbox checks the arguments.
    return [
        FunctionTool(
            tool.name,
            tool.description,
            tool.input_schema,
            partial(_call, box, tool.name),
            strict_json_schema=False,
        )
        for tool in tools_of(box)
    ]


async def _call(box: Sandbox, name: str, _context: object, arguments: str) -> object:
    try:
        params = codec.decode(arguments.encode(errors="backslashreplace") or b"{}")
    except codec.Malformed as error:
        return word_error(CallRefused("cave_sandbox_request_invalid", f"the arguments are {error}", "")).text
    reply = await call_for_model(box, name, params)
    images = [
        ToolOutputImage(image_url=f"data:{each.media_type};base64,{each.base64}") for each in reply.images
    ]
    return [ToolOutputText(text=reply.text), *images] if images else reply.text
