import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

import cavetrio
from cavetrio import CallRefused, PolicyError, SandboxError, ToolFailed
from tests.sandbox.pages import run_examples
from tests.support import eventually, snippet

pytestmark = pytest.mark.host_only
VERSION_1 = Path(__file__).with_name("version1")


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_pages_examples_run(tmp_path):
    run_examples("audit.md", tmp_path)


def test_one_record_for_every_ending_and_none_holds_the_callers_text(run_async, snippet_entry, tmp_path):
    log, private = tmp_path / "audit.jsonl", "hunter2"

    async def main():
        async def cancel():
            scope.cancel()
            await anyio.sleep_forever()

        policy = {"credentials": {"KEY": {"expose": True}}}
        options = {"policy": policy, "secrets": {"KEY": private}, "host_functions": {"cancel": cancel}}
        async with cavetrio.open_sandbox(snippet_entry, audit=log, **options) as box, box.session() as python:
            for work, expected in [
                (lambda: snippet(box, f"print(result := {private!r})"), "call snippet ok"),
                (lambda: snippet(box, f"int({private!r})"), "call snippet cave_sandbox_tool_failed"),
                (lambda: snippet(box, "while 1: 0", timeout=0.02), "call snippet cave_sandbox_timeout"),
                (lambda: snippet(box, "import cavetrio; cavetrio.host.cancel()"), "call snippet cancelled"),
                (lambda: box.call("snippet", {private: 1}), "call snippet cave_sandbox_request_invalid"),
                (lambda: box.call("missing"), "call missing cave_sandbox_unknown_tool"),
                (lambda: box.run(["/bin/echo", private], stdin=private), "command echo ok"),
                (lambda: box.run([f"login {private}"]), "command None cave_sandbox_program_not_found"),
                (lambda: box.run(private), "command None cave_sandbox_request_invalid"),
                (lambda: python.exec(repr(private)), "step None ok"),
                (lambda: python.exec("import cavetrio; cavetrio.host.cancel()"), "step None cancelled"),
                (lambda: python.run(["false"]), "command false ok"),
            ]:
                before = len(read(log))
                with anyio.CancelScope() as scope, suppress(SandboxError):
                    await work()
                (record,) = read(log)[before:]
                assert "{kind} {name} {ending}".format(**record) == expected
            async with box.stream_run(["sh", "-c", "echo; sleep 60"]) as events:
                await anext(events)

    run_async(main)
    records = read(log)
    assert [records[-1]["ending"], records[-2]["exit_code"]] == ["cancelled", 1]
    assert records[3]["usage"]["cpu_seconds"] > 0
    assert [bool(each["session"]) for each in records] == [False] * 9 + [True] * 3 + [False]
    assert private not in log.read_text()
    assert log.stat().st_mode & 0o077 == 0


def shape(value):
    if isinstance(value, dict):
        return {key: shape(each) for key, each in value.items()}
    return [shape(each) for each in value] if isinstance(value, list) else type(value)


def test_a_record_has_the_denials_and_connections_in_the_form_of_version_1(snippet_entry):
    records = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        policy = {"network": {"allow": [f"127.0.0.1:{port}"]}}
        threading.Thread(target=lambda: server.accept()[0].close()).start()
        code = f"import os, socket; socket.create_connection(('127.0.0.1', {port})).recv(1); os.fork()"
        box = cavetrio.open_sandbox_sync(snippet_entry, policy=policy, audit=records.append)
        with box, pytest.raises(ToolFailed):
            snippet(box, code)
    (record,), (old,) = records, read(VERSION_1 / "audit.jsonl")
    assert record["connections"] == [{"host": "127.0.0.1", "port": port}]
    assert [denial["kind"] for denial in record["denials"]] == ["exec"]
    assert (record["version"], shape(record)) == (old["version"], shape(old))


def test_processes_share_a_file_and_a_torn_line_spoils_no_other(tmp_path):
    log = tmp_path / "audit.jsonl"
    log.write_text('{"version":1,"ti')
    code = f"""if 1:
        import cavetrio, contextlib
        with cavetrio.open_sandbox_sync(audit={str(log)!r}) as box:
            for _ in range(300):
                with contextlib.suppress(cavetrio.CallRefused): box.call("missing")
    """
    hosts = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(2)]
    assert [host.wait() for host in hosts] == [0, 0]
    lines = filter(None, log.read_text().splitlines()[1:])
    assert [json.loads(line)["name"] for line in lines] == ["missing"] * 600


def test_workers_cannot_change_the_log(tmp_path):
    log, policy = tmp_path / "logs" / "audit.jsonl", {"filesystem": {"write": [str(tmp_path)]}}
    log.parent.mkdir()
    with cavetrio.open_sandbox_sync(policy=policy, audit=log) as box:
        lines = ["touch logs/other", ": > logs/audit.jsonl", "rm logs/audit.jsonl", "mv logs away"]
        assert [box.run(["sh", "-c", line], cwd=tmp_path).exit_code == 0 for line in lines] == [1, 0, 0, 0]
    assert len(read(log)) == 4


def test_a_log_that_cannot_be_opened_keeps_the_sandbox_shut(tmp_path):
    os.mkfifo(tmp_path / "unread")
    for path in (tmp_path, tmp_path / "no" / "folder", tmp_path / "unread"):
        with pytest.raises(PolicyError, match=r"cave_sandbox_audit_failed.*cannot be opened"):
            cavetrio.open_sandbox_sync(audit=path)


def test_calls_are_refused_while_the_log_cannot_be_written_and_no_record_is_lost(tmp_path):
    def try_to_run():
        with suppress(CallRefused):
            return box.run(["true"])

    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with cavetrio.open_sandbox_sync(audit=pipe) as box:
        os.close(reader)
        box.run(["echo"])
        with pytest.raises(CallRefused, match="audit log cannot be written: Broken pipe"):
            eventually(lambda: not box.run(["true"]))
        reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
        eventually(try_to_run)
    with open(reader) as lines:
        endings = [(record["name"], record["ending"]) for record in map(json.loads, lines)]
    assert (endings[0], endings[-1]) == (("echo", "ok"), ("true", "ok"))
    assert ("true", "cave_sandbox_audit_failed") in endings


def test_a_function_that_stalls_or_raises_does_not_stop_calls(caplog):
    go, names = threading.Event(), []

    def stall(record):
        go.wait(60)
        names.append(record["name"])
        raise OSError("no collector")

    with cavetrio.open_sandbox_sync(audit=stall) as box:
        assert [box.run([name]).exit_code for name in ("true", "false", "echo")] == [0, 1, 0]
        go.set()
    assert names == ["true", "false", "echo"] and "no collector" in caplog.text


SPANS = """
import asyncio, json, sys, trio, cavetrio
from concurrent.futures import ThreadPoolExecutor
with cavetrio.open_sandbox_sync() as box:
    box.run(["true"])
assert "opentelemetry" not in sys.modules

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
provider, exporter = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
span = trace.get_tracer("host").start_as_current_span
functions, step = {"look": span("look")(lambda: 1)}, "import cavetrio; cavetrio.host.look(); int('hunter2')"

async def use(name):
    async with cavetrio.open_sandbox(host_functions=functions) as box, box.session() as python:
        with span(name):
            try: await python.exec(step)
            except cavetrio.ToolFailed: pass
            async with box.stream_run(["true"]) as events:
                [event async for event in events]

def use_in_thread(box):
    with box.session() as python, span("thread"):
        try: python.exec(step)
        except cavetrio.ToolFailed: box.run(["true"])

trio.run(use, "trio")
asyncio.run(use("asyncio"))
with cavetrio.open_sandbox_sync(host_functions=functions) as box:
    ThreadPoolExecutor().submit(use_in_thread, box).result()
print(json.dumps([json.loads(each.to_json()) for each in exporter.get_finished_spans()]))
"""


def test_spans_are_children_of_the_callers_under_each_interface():
    output = subprocess.check_output([sys.executable, "-c", SPANS], text=True)
    spans = json.loads(output)
    names = {span["context"]["span_id"]: span["name"] for span in spans}
    assert [(span["name"], names.get(span["parent_id"])) for span in spans] == [
        pair
        for host in ("trio", "asyncio", "thread")
        for pair in [
            ("look", "cavetrio step"),
            ("cavetrio step", host),
            ("cavetrio command true", host),
            (host, None),
        ]
    ]
    step, command = spans[1:3]
    assert (step["status"]["status_code"], step["attributes"]["error.type"]) == (
        "ERROR",
        "cave_sandbox_tool_failed",
    )
    assert (command["status"]["status_code"], command["attributes"]["cavetrio.exit_code"]) == ("UNSET", 0)
    assert "hunter2" not in output
