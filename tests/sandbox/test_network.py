"""Real workers reach the test's loopback servers through the keeper and the proxy. Every name is made up."""

import gzip
import json
import os
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import pytest
import trio
import trio.testing

import cavetrio
from cavetrio.egress.authority import Authority
from tests.egress.harness import SERVER_CA, Site, echo, read_until, replying
from tests.egress.workers import entry_for, host_world
from tests.sandbox.test_programs import wheel_of
from tests.support import eventually, running, snippet, write_files

world = pytest.fixture(host_world)

PYTHON_CLIENTS = """
import asyncio, urllib.request, aiohttp, httpx, requests

async def with_aiohttp(url):
    async with aiohttp.ClientSession() as session, session.get(url) as response:
        return await response.text()

result = []
for url in urls:
    result += [requests.get(url).text, httpx.get(url).text]
    result += [urllib.request.urlopen(url).read().decode()]
    result += [asyncio.run(with_aiohttp(url))]
"""
TALK = """
import socket
with socket.create_connection((host, port), 10) as connection:
    connection.sendall(b"hello")
    connection.shutdown(socket.SHUT_WR)
    result = connection.makefile().read()
"""


def allowing(*entries, **more):
    return {"network": {"allow": list(entries)}, **more}


async def talk(box, host, port):
    return await snippet(box, TALK, given={"host": host, "port": port})


async def denials_of(call):
    with pytest.raises(cavetrio.ToolFailed) as caught:
        await call
    assert "Timeout" not in caught.value.exception_type
    return caught.value.result.denials


async def test_python_clients_need_no_set_up(world, snippet_entry):
    site = Site()
    plain, tunnelled = await world.listen(site), await world.listen(site, "api.test")
    opened = await world.listen(site, "keyed.test")
    urls = [f"http://api.test:{plain}/", f"https://api.test:{tunnelled}/", f"https://keyed.test:{opened}/"]
    entries = entry_for(plain), entry_for(tunnelled), entry_for(opened, "keyed.test")
    policy = allowing(*entries, credentials={"KEY": {"host": "keyed.test"}})
    async with cavetrio.open_sandbox(snippet_entry, policy=policy, secrets={"KEY": "hunter2-key"}) as box:
        result = await snippet(box, PYTHON_CLIENTS, given={"urls": urls})
    assert "network" not in {each.kind for each in result.denials}
    assert [each["host"] for each in site.requests] == [url.split("/")[2] for url in urls for _ in range(4)]
    assert [each.get("authorization") for each in site.requests] == [None] * 8 + ["hunter2-key"] * 4
    assert [json.loads(each).get("authorization") for each in result.value] == [None] * 8 + ["*" * 11] * 4


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A text file, a git repository that holds it, and a package index."""
    wheel = "tiny-1-py3-none-any.whl"
    files = {"a": "fetched", "simple/tiny/index.html": f'<a href="/{wheel}">{wheel}</a>'}
    folder = write_files(tmp_path_factory.mktemp("published"), files)
    (folder / wheel).write_bytes(wheel_of("print('fetched')"))
    script = "git init -q; git add a; git -c user.name=a -c user.email=a@a.test commit -qm a\n"
    script += "git update-server-info"
    subprocess.run(["sh", "-ec", script], cwd=folder, env={"PATH": os.defpath}, check=True)
    return folder


async def test_programs_need_no_set_up(world, published):
    async def serve(stream):
        target = (await read_until(stream)).split()[1].decode().partition("?")[0]
        file = published / re.sub("/$", "/index.html", target)[1:]
        status, body = (200, file.read_bytes()) if file.is_file() else (404, b"")
        head = f"HTTP/1.0 {status} -\r\nContent-Type: text/html\r\nContent-Length: {len(body)}\r\n\r\n"
        await stream.send_all(head.encode() + body)

    port = await world.listen(serve, "api.test")
    async with cavetrio.open_sandbox(policy=allowing(entry_for(port))) as box:
        for script in [
            "curl -fsS $0/a",
            "git clone -q $0/.git copy && cat copy/a",
            "python -m pip download -q --disable-pip-version-check -i $0/simple tiny && echo fetched",
        ]:
            result = await box.run(["sh", "-c", script, f"https://api.test:{port}"], collect=[])
            assert (result.stdout.strip(), result.denials) == (b"fetched", ()), result.stderr


@pytest.mark.parametrize("keyed", ["other.test", "api.test"])
async def test_an_archive_served_as_gzip_is_downloaded_as_it_is(world, keyed):
    archive, targets = gzip.compress(b"a member " * 99, compresslevel=1, mtime=7), []

    async def serve(stream):
        targets.append((await read_until(stream)).split()[1].decode())
        head = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n" % len(archive)
        await stream.send_all(head + archive)

    port = await world.listen(serve, "api.test")
    policy = allowing(entry_for(port) | {"methods": ["GET"]}, credentials={"KEY": {"host": keyed}})
    async with cavetrio.open_sandbox(policy=policy, secrets={"KEY": "hunter2-key"}) as box:
        url = f"https://api.test:{port}/a.tar.gz?q=café"
        saved = await box.run(["curl", "-fsS", "-o", "a.tar.gz", url])
        unpacked = await box.run(["curl", "-fsS", "--compressed", url])
    assert (saved.files, saved.masked) == ({"a.tar.gz": archive}, ()), saved.stderr
    assert unpacked.stdout == gzip.decompress(archive)
    assert {unquote(target) for target in targets} == {"/a.tar.gz?q=café"}


@pytest.fixture
def redis(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--logfile", "log"]
    (log := tmp_path / "log").touch()
    with subprocess.Popen(command, cwd=tmp_path) as server:
        try:
            eventually(lambda: "Ready to accept" in log.read_text())
            yield port
        finally:
            server.kill()


async def test_redis_by_address_and_by_name(world, redis):
    async def ask(box, host, *words):
        return await box.run(["redis-cli", "-h", host, "-p", str(redis), *words])

    policy = allowing(f"127.0.0.1:{redis}", entry_for(redis, "db.test"))
    async with cavetrio.open_sandbox(policy=policy) as box:
        assert (await ask(box, "127.0.0.1", "set", "key", "stored")).stdout == b"OK\n"
        for name in ("localhost", "db.test"):
            assert (await ask(box, name, "get", "key")).stdout == b"stored\n"
        assert [each.target for each in (await ask(box, "other.test", "ping")).denials] == ["other.test"]


async def test_p4_what_is_not_listed_fails_at_once_with_the_rule_to_add(world, snippet_entry):
    listed, other = await world.listen(echo), await world.listen(site := Site())
    policy = allowing(entry_for(listed), f"public.test:{other}")
    fetch = "import urllib.request; urllib.request.urlopen(url, timeout=10)"
    async with cavetrio.open_sandbox(snippet_entry, policy=policy) as box:
        assert (await talk(box, "API.test.", listed)).value == "hello"
        for code, given, target, rule in [
            (TALK, {"host": "denied.test", "port": listed}, "denied.test", '["denied.test"]'),
            (TALK, {"host": "api.test", "port": other}, f"api.test:{other}", f'["api.test:{other}"]'),
            (TALK, {"host": "api.test", "port": 9}, "api.test:9", '["api.test:9"]'),
            (TALK, {"host": "public.test", "port": other}, f"public.test:{other}", "private: true"),
            (TALK, {"host": "127.0.0.1", "port": listed}, f"127.0.0.1:{listed}", f'["127.0.0.1:{listed}"]'),
            (fetch, {"url": "https://denied.test/"}, "denied.test:443", '["denied.test"]'),
        ]:
            try:  # a reset may pass for an empty answer
                denials = (await snippet(box, code, given=given)).denials
            except cavetrio.ToolFailed as error:
                denials = error.result.denials
            assert [(each.kind, each.target) for each in denials] == [("network", target)]
            assert rule in denials[0].hint
    assert site.connections == 0
    assert "denied.test" not in world.resolver.asked


async def test_p4_the_default_is_no_network(world, snippet_entry):
    port = await world.listen(site := Site())
    async with cavetrio.open_sandbox(snippet_entry) as box:
        assert [each.target for each in await denials_of(talk(box, "api.test", port))] == ["api.test"]
        await denials_of(talk(box, "127.0.0.1", port))
        if box.isolation == "namespaces":  # waiting for a server of one's own to start is no denial
            with socket.socket() as unused:
                unused.bind(("127.0.0.1", 0))
                assert await denials_of(talk(box, *unused.getsockname())) == ()
    assert (site.connections, world.resolver.asked) == (0, [])


async def test_p4_tools_that_run_together_keep_their_own_lists(world, tmp_path):
    ports = {name: await world.listen(replying(b"HTTP/1.0 200 OK\r\n\r\n")) for name in "ab"}
    source = """
        import socket, urllib.request
        from cavetrio import host, tool

        def reaches(name, port):
            reached = []
            for opener in (urllib.request.build_opener(), urllib.request.build_opener(NO_PROXY)):
                try:
                    reached.append(opener.open(f"http://{name}.test:{port}/", timeout=10).status == 200)
                except OSError:
                    reached.append(False)
            return reached

        NO_PROXY = urllib.request.ProxyHandler({})

        @tool
        def a(ports: dict):
            host.meet()
            return {name: reaches(name, port) for name, port in ports.items()}

        @tool
        def b(ports: dict):
            return a(ports)
    """
    entry = write_files(tmp_path / "app", {"tools.py": source}) / "tools.py"
    policy = {"tools": {name: allowing(entry_for(port, f"{name}.test")) for name, port in ports.items()}}
    arrivals, together, values = [], trio.Event(), {}

    async def meet():
        arrivals.append(None)
        if len(arrivals) == 2:
            together.set()
        await together.wait()

    async def call(name):
        values[name] = (await box.call(name, {"ports": ports})).value

    async with (
        cavetrio.open_sandbox(entry, policy=policy, host_functions={"meet": meet}) as box,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(call, "a")
        nursery.start_soon(call, "b")
    assert values == {tool: {name: [name == tool] * 2 for name in "ab"} for tool in "ab"}


async def test_p5_what_a_call_leaves_unserved_does_not_fall_to_the_next(world, snippet_entry, marker):
    port = await world.listen(site := Site())
    (signals := world.folder / "signals").mkdir()
    policy = allowing(f"127.0.0.1:{port}", filesystem={"read": [str(signals)]})
    leave = f"""
import ctypes, os, socket, time
print("ready", flush=True)
while not os.listdir("{signals}"):
    time.sleep(0.005)
kept = [socket.create_connection(("127.0.0.1", {port})) for _ in range(8)]
ctypes.CDLL(None).prctl(15, b"{marker}")
time.sleep(20)
"""
    async with cavetrio.open_sandbox(snippet_entry, policy=policy) as box:
        async with box.stream("snippet", {"code": leave}) as events:
            await anext(events)
            (signals / "go").touch()
            eventually(lambda: running(marker))  # blocks the supervisor, so that the connections queue up
        await trio.testing.wait_all_tasks_blocked(0.05)
        served = site.connections
        for _ in range(6):  # enough to come round to the same cell
            await snippet(box, "import time; time.sleep(0.01)")
    assert site.connections == served < 8


@pytest.mark.level("namespaces")
async def test_p4_the_proxy_listens_on_no_address_of_the_hosts(world, snippet_entry):
    def listeners():
        tables = [Path(f"/proc/net/{name}").read_text() for name in ("tcp", "tcp6")]
        rows = [row.split() for table in tables for row in table.splitlines()]
        ours = {os.path.realpath(link).rpartition("/")[2] for link in Path("/proc/self/fd").iterdir()}
        return [int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in ours]

    port = await world.listen(echo)
    policy, functions = allowing(entry_for(port)), {"listeners": listeners}
    code = TALK + "    import cavetrio; result = cavetrio.host.listeners()"
    async with cavetrio.open_sandbox(snippet_entry, policy=policy, host_functions=functions) as box:
        assert (await snippet(box, code, given={"host": "api.test", "port": port})).value == [port]


async def test_a_module_may_connect_as_it_loads(world, tmp_path):
    port = await world.listen(echo)
    source = f"""
        import socket
        from cavetrio import tool

        connection = socket.create_connection(("api.test", {port}), 10)

        @tool
        def ask(text: str):
            connection.sendall(text.encode())
            return connection.recv(100).decode()
    """
    entry = write_files(tmp_path / "app", {"tools.py": source}) / "tools.py"
    async with cavetrio.open_sandbox(entry, policy=allowing(entry_for(port))) as box:
        for text in "abcdef":
            assert (await box.call("ask", {"text": text})).value == text


@pytest.mark.host_only
async def test_an_upstream_proxy_and_only_the_authorities_that_the_host_trusts(world, monkeypatch):
    heads, site = [], Site()

    async def upstream(stream):
        heads.append(await read_until(stream))
        await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
        await site(trio.SSLStream(stream, SERVER_CA.context_for("api.invalid"), server_side=True))

    monkeypatch.setenv("HTTPS_PROXY", f"http://user:hunter2@127.0.0.1:{await world.listen(upstream)}")
    monkeypatch.setenv("NO_PROXY", "exempt.invalid")
    stranger = await world.listen(site, Authority().context_for("api.test"))
    script = "curl -fsS https://api.invalid/a && ! curl -s https://exempt.invalid/ && env"
    policy = allowing("api.invalid", "exempt.invalid", entry_for(stranger))
    async with cavetrio.open_sandbox(policy=policy) as box:
        result = await box.run(["sh", "-c", script])
        assert b"certificate" in (await box.run(["curl", "-sS", f"https://api.test:{stranger}/"])).stderr
    assert (result.exit_code, len(site.requests), len(heads)) == (0, 1, 1)
    assert heads[0].startswith(b"CONNECT api.invalid:443 ") and b"dXNlcjpodW50ZXIy" in heads[0]
    assert b"hunter2-key" not in result.stdout


async def test_cancelling_mid_download_closes_the_upstream_connection(world):
    flowing, closed = trio.Event(), trio.Event()

    async def download(stream):
        await read_until(stream)
        await stream.send_all(b"HTTP/1.1 200 OK\r\nContent-Length: 99999999\r\n\r\n" + bytes(8 << 20))
        flowing.set()
        with suppress(trio.BrokenResourceError):
            await stream.receive_some()
        closed.set()

    port = await world.listen(download)
    async with cavetrio.open_sandbox(policy=allowing(entry_for(port))) as box:
        for route in ([], ["--proxytunnel"], ["--noproxy", "*"]):
            flowing, closed = trio.Event(), trio.Event()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(box.run, ["curl", *route, "-so/dev/null", f"http://api.test:{port}/"])
                await flowing.wait()
                assert not closed.is_set()
                nursery.cancel_scope.cancel()
            with trio.fail_after(10):
                await closed.wait()


@pytest.mark.host_only
async def test_too_many_connections_are_refused_and_the_call_goes_on(world, snippet_entry):
    port = await world.listen(echo)
    code = """
        import socket
        kept, result = [], 0
        for _ in range(140):
            try:
                kept.append(socket.create_connection(("127.0.0.1", port), 10))
                kept[-1].sendall(b"x")
                result += len(kept[-1].recv(1))
            except ConnectionError:
                pass
    """
    async with cavetrio.open_sandbox(snippet_entry, policy=allowing(f"localhost:{port}")) as box:
        result = await snippet(box, code, given={"port": port})
        assert (result.value, [each.target for each in result.denials]) == (128, ["a further connection"])
        assert (await talk(box, "localhost", port)).value == "hello"


@pytest.mark.host_only
def test_a_call_without_network_loads_nothing_of_the_proxy(snippet_entry):
    host = """
import sys, cavetrio
with cavetrio.open_sandbox_sync(sys.argv[1]) as box:
    box.call("snippet", {"code": "pass"}), box.run(["true"])
print([name for name in sys.modules if name.startswith(("cavetrio.egress", "h11", "cryptography"))])
"""
    assert subprocess.check_output([sys.executable, "-c", host, snippet_entry]) == b"[]\n"
