"""A worker uses a key without holding it."""

import base64
import json
import logging
import os
import re
import secrets
from functools import partial
from pathlib import Path

import pytest
import trio

import cavetrio
from tests.egress.harness import Site
from tests.egress.workers import entry_for, host_world
from tests.support import cli, descendants, snippet

world = pytest.fixture(host_world)

KEY = "sk-" + secrets.token_hex(12)
MASK = "*" * len(KEY)
BEARER = {"KEY": {"host": "api.test", "format": "Bearer {}"}}
EXPOSED = {"credentials": {"KEY": {"expose": True}}}


def keyed(*entries, credentials=BEARER):
    return {"network": {"allow": list(entries)}, "credentials": credentials}


def memory_holds(pid, text):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for start, end in re.findall(r"(?m)^(\w+)-(\w+) rw", Path(f"/proc/{pid}/maps").read_text()):
            if text.encode() in os.pread(memory.fileno(), int(end, 16) - int(start, 16), int(start, 16)):
                return True
    return False


async def test_the_server_gets_the_value_and_no_worker_ever_holds_it(world, snippet_entry, marker, caplog):
    caplog.set_level(logging.DEBUG)
    port = await world.listen(site := Site(), "api.test")
    holders = {}

    def inspect():
        (worker,) = [pid for pid in descendants() if Path(f"/proc/{pid}/comm").read_text().strip() == marker]
        holders.update({text: memory_holds(worker, text) for text in (KEY, MASK)})

    code = f"""
        import ctypes, os, urllib.request, cavetrio
        request = urllib.request.Request("https://api.test:{port}/", headers={{"X-Seen": os.environ["KEY"]}})
        result = urllib.request.urlopen(request).read().decode()
        ctypes.CDLL(None).prctl(15, b"{marker}")
        cavetrio.host.inspect()
    """
    async with cavetrio.open_sandbox(
        snippet_entry,
        policy=keyed(entry_for(port)),
        secrets={"KEY": KEY},
        host_functions={"inspect": inspect},
    ) as box:
        result = await snippet(box, code)
    (seen,) = site.requests
    assert (seen["authorization"], seen["x-seen"]) == (f"Bearer {KEY}", "cavetrio-KEY-placeholder")
    assert json.loads(result.value)["authorization"] == f"Bearer {MASK}"
    assert result.masked == ("network",)
    assert holders == {KEY: False, MASK: True}
    assert KEY not in repr(result) + caplog.text


async def test_a_value_too_short_to_hide_is_never_sent(world):
    port = await world.listen(site := Site(), "api.test")
    policy = keyed(entry_for(port), credentials={"KEY": {"host": "api.test", "format": "Basic {}"}})
    command = ["curl", "-s", f"https://api.test:{port}/latest"]
    async with cavetrio.open_sandbox(policy=policy) as box:
        refused = await box.run(command, secrets={"KEY": "test"})
        assert ([each.kind for each in refused.denials], site.requests) == (["credential"], [])
        assert b"KEY is too short to hide" in refused.stdout
        result = await box.run(command, secrets={"KEY": "admin:test"})  # as the hint says
    assert base64.b64decode(site.requests[0]["authorization"][6:]) == b"admin:test"
    assert json.loads(result.stdout)["target"] == "/latest"


async def test_programs_trust_the_proxy_and_so_send_it(world):
    port = await world.listen(site := Site(), "api.test")
    policy = keyed(entry_for(port), credentials={"KEY": {"host": "api.test", "format": "Basic git:{}"}})
    expected = "Basic " + base64.b64encode(f"git:{KEY}".encode()).decode()
    async with cavetrio.open_sandbox(policy=policy, secrets={"KEY": KEY}) as box:
        for command in [
            ["node", "-e", "require('https').get(process.argv[1], response => response.resume())"],
            ["git", "ls-remote"],
            ["wget", "-O-"],
            ["keytool", "-J-XX:TieredStopAtLevel=1", "-printcrl", "-file"],  # Java, with nothing to compile
        ]:
            result = await box.run([*command, f"https://api.test:{port}/"])
            assert {each["authorization"] for each in site.requests} == {expected}, result.stderr
            site.requests.clear()


@pytest.mark.host_only
async def test_each_calls_own_secret_goes_only_where_the_policy_says(world):
    site, bystander, impostor = Site(), Site(), Site()
    port, other = await world.listen(site, "api.test"), await world.listen(bystander, "other.test")
    plain, misnamed = await world.listen(impostor), await world.listen(impostor, "other.test")
    limited = entry_for(port) | {"methods": ["GET"], "paths": ["/v1/*"]}
    policy = keyed(limited, entry_for(other, "other.test"), entry_for(plain), entry_for(misnamed))
    script = """curl -s --path-as-is -o /dev/null -w '%{http_code}' -H "Authorization: Bearer $KEY" $0"""

    async def fetch(how, status, **arguments):
        result = await box.run(["sh", "-c", script, how], **arguments)
        assert (int(result.stdout), len(result.denials)) == (status, status != 200), how

    async with cavetrio.open_sandbox(policy=policy, secrets={"KEY": "key-shared"}) as box:
        async with trio.open_nursery() as nursery:
            for name in ("first", "second"):
                nursery.start_soon(
                    partial(fetch, f"https://api.test:{port}/v1/{name}", 200, secrets={"KEY": f"key-{name}"})
                )
        await fetch(f"https://api.test:{port}/v1/shared", 200)
        await fetch(f"-XPUT https://api.test:{port}/v1/a", 403)
        await fetch(f"https://api.test:{port}/v1/../a", 403)
        await fetch(f"https://other.test:{other}/", 200)
        await fetch(f"http://api.test:{plain}/", 403)
        await fetch(f"https://api.test:{misnamed}/", 502)
    assert sorted((each["target"], each["authorization"]) for each in site.requests) == [
        (f"/v1/{name}", f"Bearer key-{name}") for name in ("first", "second", "shared")
    ]
    assert [each["authorization"] for each in bystander.requests] == ["Bearer cavetrio-KEY-placeholder"]
    assert impostor.requests == []


async def test_an_exposed_value_is_usable_and_masked_wherever_it_comes_back(snippet_entry):
    code = """
        import os, sys, cavetrio
        key = os.environ["KEY"]
        os.write(1, key[:5].encode()), cavetrio.progress(message=key), os.write(1, key[5:].encode())
        print(key, end="", file=sys.stderr, flush=True)
        with open(key, "w") as file:
            file.write(key)
        with open(key + "-large", "w") as file:
            file.truncate(20 << 20)
        result = {key: [key, key[::-1]]}
    """
    async with cavetrio.open_sandbox(snippet_entry, policy=EXPOSED, secrets={"KEY": KEY}) as box:
        result = await snippet(box, code)
        assert result.value == {MASK: [MASK, KEY[::-1]]}
        assert (result.stdout, result.stderr) == (MASK.encode(),) * 2
        assert (result.files, result.truncated) == ({MASK: MASK.encode()}, (f"{MASK}-large",))
        with pytest.raises(cavetrio.ToolFailed, match=re.escape(MASK)) as caught:
            await snippet(box, "import os; open('/' + os.environ['KEY'])")
        assert KEY not in f"{caught.value} {caught.value.traceback} {caught.value.result}"
        ask = "import os, socket; socket.gethostbyname(os.environ['KEY'] + '.test')"
        with pytest.raises(cavetrio.ToolFailed) as caught:
            await snippet(box, ask)
        assert [each.target for each in caught.value.result.denials] == [f"{MASK}.test"]
        assert KEY not in str(caught.value.result)
        async with box.stream_run(["sh", "-c", "echo $KEY"]) as events:
            assert [event.data async for event in events if event.kind == "stdout"] == [f"{MASK}\n".encode()]


async def test_an_exposed_value_belongs_to_its_tool_and_its_call(snippet_entry, monkeypatch):
    monkeypatch.setenv("KEY", KEY)  # a policy's say-so takes nothing from the host
    read = "import os; result = os.environ['KEY'][::-1]"
    async with cavetrio.open_sandbox(snippet_entry, policy={"tools": {"snippet": EXPOSED}}) as box:
        for value in ("first-key", "second-key"):
            assert (await snippet(box, read, secrets={"KEY": value})).value == value[::-1]
        assert (await box.run(["printenv", "KEY"], secrets={"KEY": KEY})).exit_code == 1
        for given, code in ({}, "missing"), ({"KEY": KEY + "\0"}, "invalid"):
            with pytest.raises(cavetrio.CallRefused) as caught:
                await snippet(box, read, secrets=given)
            assert caught.value.code == f"cave_sandbox_credential_{code}"
            assert KEY not in str(caught.value)


@pytest.mark.host_only
async def test_a_name_that_steers_the_runtime_is_refused():
    with pytest.raises(cavetrio.SandboxError) as caught:
        async with cavetrio.open_sandbox(policy={"credentials": {"LD_PRELOAD": {"expose": True}}}):
            pass
    assert caught.value.code == "cave_sandbox_credential_env_not_allowlisted"


@pytest.mark.host_only
def test_the_command_line_takes_the_variable_it_is_told_and_masks_it_on_a_terminal(tmp_path, monkeypatch):
    (path := tmp_path / "policy.yaml").write_text(json.dumps(EXPOSED))
    monkeypatch.setenv("KEY", KEY)
    master, slave = os.openpty()
    with open(master, "rb", buffering=0) as screen, open(slave, "rb") as terminal:
        arguments = ("run", "--policy", path, "--secret", "KEY", "sh", "-c", "test -t 1 && printf $KEY")
        cli(*arguments, capture_output=False, stdin=terminal, stdout=terminal)
        os.write(slave, b"\n")
        assert screen.readline().strip() == MASK.encode()
    assert "cave_sandbox_credential_missing" in cli("run", "--policy", path, "true").stderr
