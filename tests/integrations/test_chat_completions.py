"""What each framework's real OpenAI client sends, read by a server on the loopback interface."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import cavetrio
from cavetrio.integrations import langchain, openai_agents
from cavetrio.integrations import pydantic_ai as pydantic_adapter
from cavetrio.worker.schemas import subschemas
from tests.support import write_files

MODEL = "gpt-4o"
TOOLS = """
import dataclasses, pathlib
from cavetrio import tool

@dataclasses.dataclass
class Area:
    '''Counted in pixels.'''
    corner: tuple[int, int]

@tool
def draw(untyped):
    pathlib.Path("chart.png").write_bytes(b"\\x89PNG\\r\\n\\x1a\\npixels")

@tool
def crop(area: Area, label: tuple[int, str]):
    ''':param area: What to keep.'''
"""


class Completions(BaseHTTPRequestHandler):
    """Asks for two drawings at once, and then finishes."""

    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        function = {"name": "draw", "arguments": '{"untyped": 1}'}
        calls = [{"id": name, "type": "function", "function": function} for name in ("one", "two")]
        said = {"tool_calls": calls} if len(self.server.requests) == 1 else {"content": "done"}
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **said}}
        answer = {"id": "a", "object": "chat.completion", "created": 1, "model": MODEL, "choices": [choice]}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


async def with_pydantic_ai(box, client):
    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=client))
    await pydantic_ai.Agent(model, tools=pydantic_adapter.as_tools(box)).run("go")


async def with_openai_agents(box, client):
    model = agents.OpenAIChatCompletionsModel(MODEL, client)
    await agents.Runner.run(agents.Agent(name="a", model=model, tools=openai_agents.as_tools(box)), "go")


async def with_langchain(box, client, middleware=()):
    from langchain_openai import ChatOpenAI  # the pass with the lowest versions has none that fits

    model = ChatOpenAI(
        model=MODEL, api_key="unused", root_async_client=client, async_client=client.chat.completions
    )
    await create_agent(model, langchain.as_tools(box), middleware=middleware).ainvoke({"messages": ["go"]})


async def with_langchain_showing_images(box, client):
    await with_langchain(box, client, [langchain.show_images()])


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Completions) as server:
        server.requests = []
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.mark.parametrize(
    ("converse", "images"),
    [(with_pydantic_ai, 2), (with_openai_agents, 0), (with_langchain, 0), (with_langchain_showing_images, 2)],
)
def test_nothing_is_sent_that_openai_refuses(server, tmp_path, converse, images):
    async def main():
        url, direct = f"http://127.0.0.1:{server.server_port}", DefaultAsyncHttpxClient(trust_env=False)
        async with (
            cavetrio.open_sandbox(write_files(tmp_path, {"tools.py": TOOLS}) / "tools.py") as box,
            AsyncOpenAI(base_url=url, api_key="unused", http_client=direct) as client,
        ):
            await converse(box, client)

    asyncio.run(main())
    _, request = server.requests
    draw, crop = (each["function"] for each in request["tools"])
    assert not draw.get("strict")
    arrays = [part for part in subschemas(crop["parameters"]) if part.get("type") == "array"]
    assert len(arrays) == 2 and all(part.get("items") for part in arrays)
    assert all(words in json.dumps(crop["parameters"]) for words in ("What to keep.", "Counted in pixels."))
    _, _, *replies = request["messages"]
    assert [each["role"] for each in replies[:2]] == ["tool", "tool"]
    assert "chart.png" in json.dumps(replies[0]) and "image_url" not in json.dumps(replies[:2])
    assert json.dumps(replies[2:]).count("data:image/png;base64,") == images
