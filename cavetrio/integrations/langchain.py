"""`create_agent(model, as_tools(box))`, for LangChain and LangGraph."""

from __future__ import annotations

from typing import Any, NoReturn

from .. import Sandbox
from . import needing_extra
from .replies import call_for_model, tools_of

with needing_extra("langchain"):
    from langchain_core.tools import BaseTool, ToolException


def as_tools(box: Sandbox) -> list[BaseTool]:
    # Not StructuredTool, which would take a parameter named `config` or `run_manager` for its own.
    class SandboxedTool(BaseTool):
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
            return [{"type": "text", "text": reply.text}, *images] if images else reply.text

    return [
        SandboxedTool(
            name=tool.name,
            description=tool.description,
            args_schema=tool.input_schema,
            handle_tool_error=True,
        )
        for tool in tools_of(box)
    ]
