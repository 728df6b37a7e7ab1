"""A worker uses a key without holding it."""

import base64
import json
import logging
import os
import re
import secrets
from pathlib import Path

import pytest
import trio

import cavetrio
from tests.egress.harness import Site
from tests.egress.workers import PYTHON_CLIENTS, entry_for, host_world
from tests.support import CLI, cli, descendants, snippet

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

    code = f"import os, cavetrio; headers = {{'X-Seen': os.environ['KEY']}}\n{PYTHON_CLIENTS}"
    code += f"import ctypes; ctypes.CDLL(None).prctl(15, b'{marker}'); cavetrio.host.inspect()"
    async with cavetrio.open_sandbox(
        snippet_entry,
        policy=keyed(entry_for(port)),
        secrets={"KEY": KEY},
        host_functions={"inspect": inspect},
    ) as box:
        result = await snippet(box, code, given={"urls": [f"https://api.test:{port}/"]})
    assert [(each["authorization"], each["x-seen"]) for each in site.requests] == [
        (f"Bearer {KEY}", "cavetrio-KEY-placeholder")
    ] * 4
    assert [json.loads(each)["authorization"] for each in result.value] == [f"Bearer {MASK}"] * 4
    assert holders == {KEY: False, MASK: True}
    assert KEY not in repr(result) + caplog.text


async def test_git_and_node_send_it(world):
    port = await world.listen(site := Site(), "api.test")
    policy = keyed(entry_for(port), credentials={"KEY": {"host": "api.test", "format": "Basic git:{}"}})
    url = f"https://api.test:{port}/"
    async with cavetrio.open_sandbox(policy=policy, secrets={"KEY": KEY}) as box:
        await box.run(["node", "-e", "fetch(process.argv[1]).then(response => response.text())", url])
        await box.run(["git", "ls-remote", url])
    expected = "Basic " + base64.b64encode(f"git:{KEY}".encode()).decode()
    assert [each["authorization"] for each in site.requests[:2]] == [expected] * 2


async def test_it_goes_only_to_its_host_over_verified_tls(world):
    site, impostor = Site(), Site()
    other, plain = await world.listen(site, "other.test"), await world.listen(impostor)
    misnamed = await world.listen(impostor, "other.test")
    policy = keyed(entry_for(other, "other.test"), entry_for(plain), entry_for(misnamed))
    script = """curl -sk -o /dev/null -w '%{http_code}' -H "Authorization: Bearer $KEY" $0"""
    async with cavetrio.open_sandbox(policy=policy, secrets={"KEY": KEY}) as box:
        for url, status in [
            (f"https://other.test:{other}/", b"200"),
            (f"http://api.test:{plain}/", b"403"),
            (f"https://api.test:{misnamed}/", b"502"),
        ]:
            assert (await box.run(["sh", "-c", script, url])).stdout == status
    assert [each["authorization"] for each in site.requests] == ["Bearer cavetrio-KEY-placeholder"]
    assert impostor.requests == []


async def test_each_call_uses_its_own_secret(world):
    port = await world.listen(site := Site(), "api.test")

    async def fetch(path, **arguments):
        await box.run(["curl", "-s", f"https://api.test:{port}/{path}"], **arguments)

    async with cavetrio.open_sandbox(policy=keyed(entry_for(port)), secrets={"KEY": "shared"}) as box:
        async with trio.open_nursery() as nursery:
            for name in ("first", "second", "third"):
                nursery.start_soon(lambda name=name: fetch(name, secrets={"KEY": name}))
        await fetch("shared")
    assert len(site.requests) == 4
    assert all(each["authorization"] == f"Bearer {each['target'][1:]}" for each in site.requests)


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
        async with box.stream_run(["sh", "-c", "echo $KEY"]) as events:
            assert [event.data async for event in events if event.kind == "stdout"] == [f"{MASK}\n".encode()]


async def test_an_exposed_value_belongs_to_its_tool_and_its_call(snippet_entry):
    read = "import os; result = os.environ['KEY'][::-1]"
    async with cavetrio.open_sandbox(snippet_entry, policy={"tools": {"snippet": EXPOSED}}) as box:
        for value in ("first-key", "second-key"):
            assert (await snippet(box, read, secrets={"KEY": value})).value == value[::-1]
        assert (await box.run(["printenv", "KEY"], secrets={"KEY": KEY})).exit_code == 1


async def test_the_error_codes(monkeypatch):
    monkeypatch.setenv("KEY", KEY)  # a policy's say-so takes nothing from the host
    async with cavetrio.open_sandbox(policy=keyed("api.test")) as box:
        for given, code in ({}, "missing"), ({"KEY": KEY + "\n"}, "invalid"):
            with pytest.raises(cavetrio.CallRefused) as caught:
                await box.run(["true"], secrets=given)
            assert caught.value.code == f"cave_sandbox_credential_{code}"
            assert KEY not in str(caught.value)
        assert (await box.run(["true"], secrets={"KEY": KEY})).exit_code == 0
    with pytest.raises(cavetrio.SandboxError) as caught:
        async with cavetrio.open_sandbox(policy={"credentials": {"LD_PRELOAD": {"expose": True}}}):
            pass
    assert caught.value.code == "cave_sandbox_credential_env_not_allowlisted"


async def test_the_command_line_takes_a_secret_from_the_variable_it_is_told(world, tmp_path, monkeypatch):
    port = await world.listen(site := Site(), "127.0.0.1")
    policy = keyed(f"127.0.0.1:{port}", credentials={"KEY": {"host": "127.0.0.1"}})
    (path := tmp_path / "policy.yaml").write_text(json.dumps(policy))
    monkeypatch.setenv("KEY", KEY)
    command = ["--policy", str(path), "curl", "-sS", f"https://127.0.0.1:{port}/"]
    done = await trio.run_process([*CLI, "run", "--secret", "KEY", *command], capture_stdout=True)
    assert (site.requests[0]["authorization"], json.loads(done.stdout)["authorization"]) == (KEY, MASK)
    assert "cave_sandbox_credential_missing" in cli("run", *command).stderr


def test_an_exposed_value_is_masked_on_a_terminal_too(tmp_path, monkeypatch):
    (path := tmp_path / "policy.yaml").write_text(json.dumps(EXPOSED))
    monkeypatch.setenv("KEY", KEY)
    master, slave = os.openpty()
    with open(master, "rb", buffering=0) as screen, open(slave, "rb") as terminal:
        arguments = ("run", "--policy", path, "--secret", "KEY", "sh", "-c", "test -t 1 && printf $KEY")
        cli(*arguments, capture_output=False, stdin=terminal, stdout=terminal)
        os.write(slave, b"\n")
        assert screen.readline().strip() == MASK.encode()
