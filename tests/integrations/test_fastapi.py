import http.client
import json
import runpy
import socket
import threading
from contextlib import closing
from pathlib import Path

import pytest
import uvicorn

from tests.support import eventually, running

EXAMPLE = Path(__file__).parents[2] / "docs/examples/integrations/fastapi_app.py"


@pytest.fixture(scope="module")
def post(entry):
    app = runpy.run_path(str(EXAMPLE))["make_app"](entry)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def post(tool, **params):
            connection = http.client.HTTPConnection(*listener.getsockname(), timeout=60)
            connection.request(
                "POST", f"/tools/{tool}", json.dumps(params), {"Content-Type": "application/json"}
            )
            return closing(connection)

        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            eventually(lambda: server.started)
            yield post
        finally:
            server.should_exit = True
            thread.join()


def answer(request):
    with request as connection, connection.getresponse() as response:
        return response.status, json.load(response)


def test_values_and_errors_are_answered(post):
    assert answer(post("word_count", text="a a")) == (200, {"value": {"a": 2}})
    assert answer(post("word_count", text="")) == (400, {"code": "empty_text", "message": "nothing to count"})


def test_a_client_that_disconnects_cancels_its_call(post, marker, caplog):
    with post("hang", marker=marker):
        eventually(lambda: running(marker))
    eventually(lambda: not running(marker))
    assert answer(post("word_count", text="a")) == (200, {"value": {"a": 1}})
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []
