"""Valid policies, proxy requests and TLS hellos, damaged at random: cut, spliced and overwritten."""

import random
from contextlib import suppress

import pytest
import trio

from cavetrio.egress.hello import Incomplete, is_tls, server_name
from cavetrio.errors import PolicyError
from cavetrio.policy import load_policy
from tests.egress.harness import BROKEN, client_hello, named, proxy_world, read_all
from tests.trust.harness import EFFORT

pytestmark = pytest.mark.host_only
world = pytest.fixture(proxy_world)

POLICY = b"""
extends: [strict]
sources: {include: ["a/*.txt"], roots: [.], preload: [json]}
filesystem: {read: {only: [.]}, write: [./out], workspaces: [.], read_only: [out/a], deny: ["**/*.pem"]}
network:
  allow: [a.test, "*.b.test:8443", "[::1]:80",
    {host: c.test, port: 1, private: true, methods: [GET], paths: ["/*"]}]
credentials: {KEY: {host: a.test, header: Authorization, format: "Bearer {}"}, WORD: {expose: true}}
env: {A: b}
subprocesses: [git]
side_effects: false
syscalls: {allow: [sched_setattr], deny: [mkdir]}
limits: {timeout: 30s, memory: 1GiB, processes: 64}
tools: {fetch: {network: false}}
"""
SPLICES = [
    *(b"", b"\0", b"\xff", b"\r\n", b"\n", b" ", b":", b"@", b"[", b"]", b"{}", b"~", b"-1", b"9" * 5000),
    *(
        b"%2e",
        b"/../",
        b".nan",
        b"1e999",
        b"\\ud800",
        b"!!binary ",
        b"? ",
        b"\xef\xbb\xbf",
        b"\xc4\xb0",
        b"*",
    ),
]


def damaged(chance, original):
    data = bytearray(original)
    for _ in range(chance.randint(1, 3)):
        at, source = chance.randrange(len(data) + 1), chance.randrange(len(original))
        pieces = [
            chance.choice(SPLICES),
            chance.randbytes(1),
            original[source : source + chance.randint(1, 20)],
        ]
        data[at : at + chance.choice([0, 0, 1, 1, 2, 8])] = chance.choice(pieces)
    return bytes(data)


def check_policy(path, data):
    """Whether it loaded."""
    path.write_bytes(data)
    try:
        policy = load_policy(path)
    except PolicyError as error:
        assert error.message
        return False
    assert load_policy(policy.to_mapping()) == policy
    return True


def test_policies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chance, path = random.Random(1), tmp_path / "policy.yaml"
    assert check_policy(path, POLICY)
    assert {check_policy(path, damaged(chance, POLICY)) for _ in range(100 * EFFORT)} == {True, False}


def name_in(hello):
    try:
        return server_name(hello) if is_tls(hello) else None
    except Incomplete:
        return Incomplete
    except ValueError:
        return ValueError


def check_hello(hello, cut):
    """However little of it has come, the answer is to wait or is the final one."""
    assert name_in(hello[:cut]) in (Incomplete, name_in(hello))
    return name_in(hello)


def test_hellos():
    chance, hello = random.Random(1), client_hello("api.test")
    names = {check_hello(damaged(chance, hello), chance.randint(1, 600)) for _ in range(2000 * EFFORT)}
    assert names > {"api.test", Incomplete, ValueError}


async def test_requests_to_the_proxy(world):
    reached = []

    async def answer(stream):
        reached.append(stream.socket.getsockname()[1])
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 204 No Content\r\n\r\n")

    port, other_port = await world.listen(answer), await world.listen(answer)
    call = await world.call(named(port))
    inner = b"GET /a HTTP/1.1\r\nHost: api.test\r\nContent-Length: 1\r\n\r\na"
    forms = [
        b"CONNECT api.test:%d HTTP/1.1\r\nHost: x\r\n\r\n" + inner,
        inner.replace(b"/a", b"http://api.test:%d/a"),
    ]
    chance = random.Random(1)
    for _ in range(100 * EFFORT):
        data = b"".join(form % chance.choice([port, other_port]) for form in chance.choices(forms, k=2))
        async with await call.to_proxy(damaged(chance, data)) as stream:
            with trio.fail_after(20), suppress(*BROKEN):
                await stream.send_eof()
                await read_all(stream)
    assert len(reached) > 10
    assert (set(reached), set(world.resolver.asked)) == ({port}, {"api.test"})
