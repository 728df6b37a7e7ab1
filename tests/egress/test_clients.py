"""Real programs, set up by nothing but the variables that a worker gets."""

import os
import shutil
import sys

import h2.config
import h2.connection
import h2.events
import pytest
import trio

from cavetrio.egress import PROXY_ADDRESS
from cavetrio.policy.model import Credential, Destination
from tests.egress.harness import SECRET, SERVER_CA, Site, named

PYTHON = """
import os, sys, httpx, requests, urllib.request
url, headers = sys.argv[1], {"Authorization": "Bearer " + os.environ["KEY"]}
print(requests.get(url, headers=headers).text, httpx.get(url, headers=headers).text)
print(urllib.request.urlopen(urllib.request.Request(url, headers=headers)).read())
"""
# The port that stands in for the keeper is not the server's, so the Host header leaves it out.
NODE = """
const headers = {Authorization: "Bearer " + process.env.KEY, Host: "127.0.0.1"};
require("https").get(process.argv[1], {headers}, response => response.pipe(process.stdout));
"""


async def run(call, *command, check=True):
    bundle = call.world.folder / "bundle.pem"
    bundle.write_bytes(call.egress.trust_bundle)
    front = f"127.0.0.1:{await call.front(*PROXY_ADDRESS)}"
    environment = {
        name: value.replace("{}:{}".format(*PROXY_ADDRESS), front)
        for name, value in call.egress.environment(str(bundle)).items()
    }
    environment |= {"PATH": os.defpath, "HOME": str(call.world.folder)}
    done = await trio.run_process(command, env=environment, capture_stdout=True, check=check)
    return done.stdout.decode()


@pytest.mark.parametrize(
    ("command", "requests"),
    [
        ([sys.executable, "-c", PYTHON], 3),
        (["sh", "-c", 'curl -sS --compressed -H "Authorization: Bearer $KEY" "$0"'], 1),
    ],
    ids=["python", "curl"],
)
async def test_clients_that_use_the_proxy(world, command, requests):
    site = Site()
    port = await world.listen(site, "api.test")
    call = await world.call(named(port), credentials=[Credential("KEY", "api.test")])
    output = await run(call, *command, f"https://api.test:{port}/")
    assert [each["authorization"] for each in site.requests] == [f"Bearer {SECRET}"] * requests
    assert output.count("*" * len(SECRET)) == requests


async def test_node_which_knows_no_proxy(world):
    site = Site()
    port = await world.listen(site, "127.0.0.1")
    call = await world.call(Destination("127.0.0.1", port), credentials=[Credential("KEY", "127.0.0.1")])
    front = await call.front("127.0.0.1", port)
    output = await run(call, shutil.which("node"), "-e", NODE, f"https://127.0.0.1:{front}/")
    assert site.requests[0]["authorization"] == f"Bearer {SECRET}"
    assert "*" * len(SECRET) in output


async def test_git(world):
    site = Site()
    port = await world.listen(site, "api.test")
    call = await world.call(named(port), credentials=[Credential("KEY", "api.test", format="Basic git:{}")])
    await run(call, "git", "ls-remote", f"https://api.test:{port}/repo", check=False)
    assert site.requests[0]["target"] == "/repo/info/refs?service=git-upload-pack"
    assert site.requests[0]["authorization"] == "Basic Z2l0OnNrLWxpdmUvOWY4ZSs3ZDZjNWI0YT0zMjEw"


async def test_http2_through_a_tunnel(world):
    async def server(stream):
        connection = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        connection.initiate_connection()
        async for data in stream:
            for event in connection.receive_data(data):
                if isinstance(event, h2.events.RequestReceived):
                    connection.send_headers(event.stream_id, [(":status", "200")], end_stream=True)
            await stream.send_all(connection.data_to_send())

    context = SERVER_CA.context_for("api.test")
    context.set_alpn_protocols(["h2"])
    port = await world.listen(server, context)
    call = await world.call(named(port))
    output = await run(call, "curl", "-sS", "-w", "%{http_version} %{http_code}", f"https://api.test:{port}/")
    assert output == "2 200"
