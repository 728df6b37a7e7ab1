"""Each adapter, through its framework's own agent loop, with a scripted model."""

import ast
import asyncio
import base64
import json
import re
import runpy
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import agents
import agents.testing
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic_ai.models.function import FunctionModel

import cavetrio
from cavetrio.integrations import langchain, openai_agents
from cavetrio.integrations import pydantic_ai as pydantic_adapter
from tests.hosts.launching import python_on
from tests.support import eventually, running

DOCS = Path(__file__).parents[2] / "docs"
PNG = b"\x89PNG\r\n\x1a\npixels"


class PydanticAI:
    """Each of these scripts a model to make `calls` in turn, and reads what that model was sent."""

    adapter = pydantic_adapter

    def __init__(self, *calls):
        parts = iter([*(pydantic_ai.ToolCallPart(*call) for call in calls), pydantic_ai.TextPart("done")])

        async def respond(messages, info):
            self.offered = {t.name: (t.description, t.parameters_json_schema) for t in info.function_tools}
            self.returns = [p for each in messages for p in each.parts if p.part_kind == "tool-return"]
            return pydantic_ai.ModelResponse([next(parts)])

        self.model = FunctionModel(respond)

    async def run(self, tools):
        return await pydantic_ai.Agent(self.model, tools=tools).run("go")

    def replies(self, result):
        return [
            [getattr(each, "data", each) for each in part.content]
            if isinstance(part.content, list)
            else part.content
            for part in self.returns
        ]

    def failed(self, result):
        return [part.outcome == "failed" for part in self.returns]


class OpenAIAgents:
    adapter = openai_agents

    def __init__(self, *calls):
        steps = [[agents.testing.function_call(*call, call_id=str(n))] for n, call in enumerate(calls)]
        self.model = agents.testing.ScriptedModel([*steps, [agents.testing.assistant_message("done")]])

    async def run(self, tools):
        result = await agents.Runner.run(agents.Agent(name="agent", model=self.model, tools=tools), "go")
        self.offered = {t.name: (t.description, t.params_json_schema) for t in self.model.last_call.tools}
        return result

    def replies(self, result):
        def read(part):
            return part.get("text") or base64.b64decode(part["image_url"].split("image/png;base64,")[1])

        outputs = [item["output"] for item in self.model.last_call.input if "output" in item]
        return [output if isinstance(output, str) else list(map(read, output)) for output in outputs]

    def failed(self, result):
        return [reply.startswith("Error ") for reply in self.replies(result)]  # it has no flag for that


class LangChain:
    adapter = langchain

    def __init__(script, *calls):
        class Scripted(GenericFakeChatModel):
            def bind_tools(self, tools, **_):
                functions = [convert_to_openai_tool(tool)["function"] for tool in tools]
                script.offered = {f["name"]: (f.get("description"), f["parameters"]) for f in functions}
                return self

        requests = [{"name": name, "args": args, "id": str(n)} for n, (name, args) in enumerate(calls)]
        script.model = Scripted(messages=iter([*(AIMessage("", tool_calls=[r]) for r in requests), "done"]))

    async def run(self, tools):
        return await create_agent(self.model, tools).ainvoke({"messages": ["go"]})

    def replies(self, result):
        def read(message):
            _, *shown = langchain.with_images([message])
            images = [base64.b64decode(part["base64"]) for each in shown for part in each.content[1:]]
            return [message.content, *images] if images else message.content

        return [read(each) for each in result["messages"] if isinstance(each, ToolMessage)]

    def failed(self, result):
        return [each.status == "error" for each in result["messages"] if isinstance(each, ToolMessage)]


@pytest.fixture(params=[PydanticAI, OpenAIAgents, LangChain])
def framework(request):
    return request.param


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module")
def box(entry, run):
    stack = AsyncExitStack()
    yield run(stack.enter_async_context(cavetrio.open_sandbox(entry)))
    run(stack.aclose())


@pytest.fixture
def converse(box, run):
    return lambda script: run(script.run(script.adapter.as_tools(box)))


def test_schemas_values_and_images_reach_the_model(framework, converse):
    taken_names = {"config": "a", "name": "b", "self": "c", "run_manager": "d"}
    script = framework(("word_count", {"text": "é b é"}), ("echo", taken_names), ("draw", {}))
    counted, echoed, drawn = script.replies(converse(script))
    assert (counted, echoed) == ('{"é": 2, "b": 1}', "abcd")
    assert drawn == ["drawn\n\nFiles written: 'chart.png' (14 B)", PNG]
    description, schema = script.offered["word_count"]
    assert description.startswith("Count the words of a text.\n\nLetter case matters.")
    assert schema["required"] == ["text"]
    assert schema["properties"]["top"] == {
        "type": "integer",
        "default": 3,
        "description": "How many to look at.",
    }


def test_the_run_goes_on_after_failures_that_the_model_can_read(framework, converse):
    script = framework(*[("word_count", {"text": text}) for text in ("", 3, "", "a")])
    result = converse(script)
    own, mistyped, _, good = script.replies(result)
    assert own == "Error empty_text: nothing to count"
    assert "text: expected string" in mistyped and mistyped.endswith("call it again.")
    assert good == '{"a": 1}'
    assert script.failed(result) == [True, True, True, False]


def test_cancelling_the_run_kills_the_worker(framework, box, run, marker):
    async def main():
        script = framework(("hang", {"marker": marker}))
        task = asyncio.create_task(script.run(script.adapter.as_tools(box)))
        await asyncio.to_thread(eventually, lambda: running(marker))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await asyncio.to_thread(eventually, lambda: not running(marker))
        assert (await box.call("word_count", {"text": "a"})).value == {"a": 1}

    run(main())


def test_the_example_on_the_page_runs_and_its_closed_sandbox_then_fails_a_run(framework, run, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "integrations.md").read_text(), re.DOTALL)
    (code,) = (block for block in blocks if framework.adapter.__name__ in block)
    monkeypatch.chdir(DOCS / "examples/integrations")
    script = framework(("word_count", {"text": "a b a", "top": 1}))
    names = {"model": script.model}
    run(eval(compile(code, "integrations.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names))
    assert list(map(json.loads, script.replies(names["result"]))) == [{"a": 2}]
    with pytest.raises((cavetrio.CallRefused, agents.UserError), match="cave_sandbox_closed"):
        run(framework(("word_count", {"text": "a"})).run(framework.adapter.as_tools(names["box"])))


def test_arguments_that_are_not_a_json_object_go_back_to_the_model(converse):
    script = OpenAIAgents(("word_count", '{"text": '), ("word_count", "[1]"), ("report", ""))
    broken, listed, empty = script.replies(converse(script))
    assert broken.startswith("Error cave_sandbox_request_invalid")
    assert listed.startswith("Error cave_sandbox_request_invalid")
    assert empty == "null"


def test_a_blocking_sandbox_is_refused():
    with cavetrio.open_sandbox_sync() as box, pytest.raises(TypeError, match="async with open_sandbox"):
        langchain.as_tools(box)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    ("library", "extra"),
    [("pydantic_ai", "pydantic-ai"), ("agents", "openai-agents"), ("langchain_core.tools", "langchain")],
)
def test_a_missing_extra_is_named(library, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=re.escape(f"pip install 'cavetrio[{extra}]'")):
        runpy.run_module(f"cavetrio.integrations.{extra.replace('-', '_')}")


def test_off_linux_the_adapters_load_and_the_server_says_why_it_cannot():
    code = """
import sys, unittest.mock
for name in "pydantic_ai pydantic_ai.exceptions agents langchain_core.messages langchain_core.tools".split():
    sys.modules[name] = unittest.mock.Mock()
from cavetrio.integrations import langchain, openai_agents, pydantic_ai
print("loaded")
import cavetrio.integrations.mcp.server
"""
    done = python_on("win32", code)
    assert done.stdout == "loaded\n", done.stderr
    assert "a sandbox needs Linux" in done.stderr
