"""`create_agent(model, as_tools(box), middleware=[show_images()])`, for LangChain and LangGraph."""

from __future__ import annotations

from collections.abc import Iterable
from copy import deepcopy
from itertools import groupby
from typing import Any, NoReturn

from ..worker.schemas import subschemas
from . import needing_extra
from .replies import Sandbox, call_for_model, tools_of

with needing_extra("langchain"):
    from langchain_core.messages import BaseMessage, HumanMessage, ToolMessage
    from langchain_core.tools import BaseTool, ToolException

_IMAGES = "cavetrio_images"


def as_tools(box: Sandbox) -> list[BaseTool]:
    # Not StructuredTool, which would take a parameter named `config` or `run_manager` for its own.
    class SandboxedTool(BaseTool):
        """A LangChain tool that calls the sandbox's tool of the same name."""

        def _run(self, /, **_: Any) -> NoReturn:
            raise NotImplementedError("sandboxed tools are async: run the agent with ainvoke or astream")

        async def _arun(self, /, **params: Any) -> Any:
            reply = await call_for_model(box, self.name, params)
            if reply.is_error:
                raise ToolException(reply.text)
            images = [
                {"type": "image", "base64": each.base64, "mime_type": each.media_type}
                for each in reply.images
            ]
            # OpenAI's chat completions refuse a tool message whose content has an image.
            return reply.text, {_IMAGES: images} if images else None

    return [
        SandboxedTool(
            name=tool.name,
            description=tool.description,
            args_schema=_with_both_descriptions(tool.input_schema),
            handle_tool_error=True,
            response_format="content_and_artifact",
        )
        for tool in tools_of(box)
    ]


def with_images(messages: Iterable[BaseMessage]) -> list[BaseMessage]:
    """`messages`, with the images of sandboxed tools in a user message after each run of tool messages."""
    shown: list[BaseMessage] = []
    for _, run in groupby(messages, lambda message: isinstance(message, ToolMessage)):
        content: list[Any] = []
        for message in run:
            shown.append(message)
            if (
                isinstance(message, ToolMessage)
                and isinstance(message.artifact, dict)
                and _IMAGES in message.artifact
            ):
                label = f"Images from the tool call {message.tool_call_id}. The user did not send them."
                content += [{"type": "text", "text": label}, *message.artifact[_IMAGES]]
        if content:
            shown.append(HumanMessage(content))
    return shown


def show_images() -> Any:
    """Middleware for `create_agent` that applies `with_images` to what the model is sent."""
    from langchain.agents.middleware import AgentMiddleware

    class ShowImages(AgentMiddleware):
        """Middleware that adds the tools' images to each request to the model."""

        async def awrap_model_call(self, request: Any, handler: Any) -> Any:
            return await handler(request.override(messages=with_images(request.messages)))

    return ShowImages()


def _with_both_descriptions(schema: dict[str, Any]) -> dict[str, Any]:
    """Append each class's description to that of the parameters which refer to it.

    LangChain inlines each `$ref`, and a parameter's description would then hide its class's.
    """
    schema = deepcopy(schema)
    for part in subschemas(schema):
        if "$ref" in part and "description" in part:
            target = schema.get("$defs", {}).get(part["$ref"].removeprefix("#/$defs/"), {})
            if "description" in target:
                part["description"] += "\n\n" + target["description"]
    return schema
