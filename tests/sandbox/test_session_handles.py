"""Opening, finding and closing sessions; their ports, their tools and their limits."""

import json
import socket
import time
import urllib.request

import anyio
import pytest

import cavetrio
from cavetrio import CallRefused, LimitExceeded
from tests.support import eventually, running, snippet, write_files

POLICY = {"subprocesses": True}
ECHO = """
import socket, sys
with socket.create_server(("127.0.0.1", 8000)) as server, server.accept()[0] as link:
    link.sendall(b"first")
    link.sendall(b"%d" % sum(iter(lambda: len(link.recv(1 << 16)), 0)))
"""
KILL_WITH_THE_COPY = """
import os
for pid in [*open(f"/proc/self/task/{os.getpid()}/children").read().split(), os.getpid()]:
    os.kill(int(pid), 9)
"""
TOOLS = """
import asyncio, os, socket, time
from cavetrio import tool

state = {"count": 0}

@tool
def count():
    state["count"] += 1
    return state["count"]

@tool
def wait(ignoring: bool = False):
    while True:
        try:
            time.sleep(60)
        except KeyboardInterrupt:
            if not ignoring:
                raise

@tool
async def same_loop():
    return state.setdefault("loop", asyncio.get_running_loop()) is asyncio.get_running_loop()

@tool
def reach(port: int):
    connects = socket.socket().connect_ex(("127.0.0.1", port)) == 0
    return [connects, len(os.environ.get("KEY", "")), os.listdir()]
"""


@pytest.fixture
def entry(tmp_path):
    return write_files(tmp_path, {"tools.py": TOOLS}) / "tools.py"


def answers(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def test_a_server_is_reached_by_commands_steps_and_the_host():
    with cavetrio.open_sandbox_sync(policy=POLICY) as box:
        with box.session() as session:
            session.files.write("page", "hello")
            session.spawn(["python", "-m", "http.server", "8000", "--bind", "127.0.0.1"])
            port = session.expose(8000, timeout=20)
            assert session.expose(8000) == port
            assert session.shell("curl -s localhost:8000/page").stdout == b"hello"
            fetch = "import urllib.request as u; u.urlopen('http://localhost:8000/page').read().decode()"
            assert session.exec(fetch).value == "hello"
            assert (
                urllib.request.build_opener(urllib.request.ProxyHandler({}))
                .open(f"http://127.0.0.1:{port}/page")
                .read()
                == b"hello"
            )
            assert not answers("127.0.0.2", port)
        assert not answers("127.0.0.1", port)


def test_an_exposed_port_carries_any_tcp_and_is_not_probed():
    with cavetrio.open_sandbox_sync(policy=POLICY) as box, box.session() as session:
        server = session.spawn(["python", "-Sc", ECHO])
        port = session.expose(8000, timeout=20)
        with socket.create_connection(("127.0.0.1", port), 20) as link:
            assert link.recv(5) == b"first"
            link.sendall(bytes(10_000_000))
            link.shutdown(socket.SHUT_WR)
            assert link.makefile("rb").read() == b"10000000"
        server.wait()
        with pytest.raises(ConnectionResetError), socket.create_connection(("127.0.0.1", port), 20) as link:
            link.recv(1)


def test_a_port_that_only_the_host_listens_on_cannot_be_exposed():
    with (
        socket.create_server(("127.0.0.1", 0)) as own,
        cavetrio.open_sandbox_sync() as box,
        box.session() as session,
    ):
        with pytest.raises(CallRefused, match="cave_sandbox_port_closed"):
            session.expose(own.getsockname()[1], timeout=0.1)
        with pytest.raises(CallRefused, match="is not a port"):
            session.expose(70_000)


def test_background_work_is_served_while_no_request_runs(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(20)
        port, audit = server.getsockname()[1], tmp_path / "audit"
        policy = POLICY | {"network": {"allow": [f"127.0.0.1:{port}"]}}
        with cavetrio.open_sandbox_sync(policy=policy, audit=audit) as box, box.session() as session:
            session.shell(f"(sleep 0.5; echo job >/dev/tcp/127.0.0.1/{port}) &")
            send = f"socket.create_connection({server.getsockname()}).send(b'thread')"
            code = f"lambda: print('x' * 3_000_000) or {send}"
            session.exec(f"import socket, threading; threading.Timer(0.5, {code}).start()")
            heard = set()
            for _ in range(2):
                with server.accept()[0] as link:
                    heard.add(link.recv(9))
            assert heard == {b"job\n", b"thread"}
            result = session.exec("print('own')")
            assert (result.stdout[-6:], result.truncated) == (b"x\nown\n", ("stdout",))
    last = json.loads(audit.read_text().splitlines()[-1])
    assert (last["kind"], last["connections"]) == ("background", [{"host": "127.0.0.1", "port": port}])


def test_a_tools_module_stays_loaded_for_its_session_alone(entry):
    policy = {"tools": {"wait": {"limits": {"timeout": "20s"}}}}
    with (
        cavetrio.open_sandbox_sync(entry, policy=policy) as box,
        box.session() as one,
        box.session() as other,
    ):
        assert [user.call("count").value for user in (one, one, other, box, one)] == [1, 2, 1, 1, 3]
        assert [one.call("same_loop").value for _ in range(2)] == [True, True]
        with pytest.raises(CallRefused, match="cave_sandbox_request_invalid"):
            one.call("count", {"extra": 1})
        with pytest.raises(LimitExceeded, match="modules stay loaded"):
            one.call("wait", timeout=0.1)
        assert one.call("count").value == 4
        with pytest.raises(LimitExceeded, match="loads their modules again"):
            one.call("wait", {"ignoring": True}, timeout=0.1)
        again = one.call("count")
        assert (again.value, b"loaded again" in again.stderr) == (1, True)


def test_p4_a_tools_network_and_credentials_reach_no_other_process(entry):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        own = {"network": {"allow": [f"127.0.0.1:{port}"]}, "credentials": {"KEY": {"expose": True}}}
        options = {"policy": POLICY | {"tools": {"reach": own}}, "secrets": {"KEY": "sk-q7Zr2xW9pL4m"}}
        with cavetrio.open_sandbox_sync(entry, **options) as box, box.session() as session:
            session.files.write("shared", b"")
            assert session.call("reach", {"port": port}).value == [True, 15, ["shared"]]
            refused = session.shell(f"echo >/dev/tcp/127.0.0.1/{port}")
            assert refused.exit_code and [denial.kind for denial in refused.denials] == ["network"]
            assert (
                session.shell("cat /proc/*/environ 2>/dev/null | grep -ac KEY=; echo x$KEY").stdout
                == b"0\nx\n"
            )


def test_sessions_are_found_by_id_and_their_labels_are_recorded(run_async):
    async def main():
        async with cavetrio.open_sandbox(audit=records.append) as box:
            session, left_open = await box.open_session(labels={"user": "42"}), await box.open_session()
            assert box.sessions == {session.id: session, left_open.id: left_open}
            await box.sessions[session.id].shell("true")
            await session.files.write("private-name", b"")
            for _ in range(2):
                await session.close()
            assert (list(box.sessions), session.closed) == ([left_open.id], True)
            for use in (
                session.shell("true"),
                session.files.read("a"),
                session.spawn(["true"]),
                session.expose(1),
            ):
                with pytest.raises(CallRefused, match="the session was closed"):
                    await use
            for options in ({"labels": {"user": 42}}, {"idle_timeout": 0}):
                with pytest.raises(CallRefused, match="cave_sandbox_request_invalid"):
                    await box.open_session(**options)
        assert (left_open.closed, box.sessions) == (True, {})
        return session.id

    records = []
    session = run_async(main)
    assert [(each["kind"], each["name"]) for each in records[:2]] == [("shell", None), ("file", "write")]
    assert {(each["session"], each["labels"]["user"]) for each in records} == {(session, "42")}


def test_an_idle_session_is_closed_and_one_in_use_is_not(marker):
    with cavetrio.open_sandbox_sync(policy=POLICY) as box:
        session = box.open_session(idle_timeout=1)
        assert box.sessions[session.id] is session
        session.shell(f"(exec -a {marker} sleep 60) & sleep 1.5")
        assert session.shell("true").exit_code == 0
        eventually(lambda: not box.sessions)
        assert running(marker) == []
        with pytest.raises(CallRefused, match="after 1s without use"):
            session.shell("true")


@pytest.mark.host_only
def test_sleeping_steps_keep_nobody_else_waiting(run_async, snippet_entry, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})

    async def sleep(box):
        async with box.session() as session, session.stream("import time; print(); time.sleep(60)") as events:
            asleep.append(await anext(events))
            await anyio.sleep_forever()

    async def main():
        async with cavetrio.open_sandbox(snippet_entry) as box, anyio.create_task_group() as tasks:
            for _ in range(8):
                tasks.start_soon(sleep, box)
            with anyio.fail_after(25):
                while len(asleep) < 8:
                    await anyio.sleep(0.01)
                async with box.session() as ninth:
                    assert (await ninth.exec("1 + 1")).value == (await snippet(box, "result = 2")).value
            tasks.cancel_scope.cancel()

    asleep = []
    run_async(main)


HOG = "python -Sc \"import time; held = b'x' * ({} << 20); open('held', 'w'); time.sleep(60)\""


@pytest.mark.parametrize(
    ("limit", "line"),
    [
        ("memory", HOG.format(400)),
        ("cpu", "sh -c 'while :; do :; done'"),
        ("processes", "sh -c 'for i in $(seq 60); do sleep 60 & done; wait'"),
        (
            "disk",
            "sh -c 'for i in $(seq 200); do head -c 1000000 /dev/zero >>big; sleep 0.01; done; sleep 60'",
        ),
    ],
)
def test_p7_a_limit_ends_what_caused_it_and_says_so(marker, limit, line):
    limits = {"memory": "128MiB", "cpu": "1s", "processes": 20, "disk": "16MiB"}
    with cavetrio.open_sandbox_sync(policy=POLICY | {"limits": limits}) as box, box.session() as session:
        session.exec("kept = 1")
        bystander = session.spawn(
            ["bash", "-c", f"exec -a {marker} bash -c 'while sleep 0.01; do echo; done'"]
        )
        session.shell("kept=1")
        with pytest.raises(LimitExceeded, match=f"limits.{limit}"):
            session.shell(line)
        for ask in (lambda: session.shell("true", collect=[]), session.background):
            session.shell(f"rm -f big; {{ until rmdir go 2>&-; do sleep 0.01; done; {line}; }} &")
            session.files.mkdir("go")  # only now, or the limit might end the line itself
            eventually(lambda ask=ask: f"passed limits.{limit}".encode() in ask().stderr)
        assert session.shell("rm -f big; echo $kept").stdout == b"1\n"
        assert bystander.running and session.exec("kept").value == 1


def test_p7_the_section_for_sessions_sizes_the_scratch_space_of_commands_too():
    policy = {"sessions": {"limits": {"disk": "4MiB"}}, "commands": {"limits": {"disk": "64MiB"}}}
    with cavetrio.open_sandbox_sync(policy=policy) as box, box.session() as session:
        command = ["sh", "-c", "head -c 20000000 /dev/zero >big; sleep 0.1"]
        assert box.run(command).exit_code == 0
        with pytest.raises(LimitExceeded, match="filled the session's scratch space"):
            session.run(command)


def test_p7_memory_is_limited_for_the_session_as_a_whole():
    policy = POLICY | {"limits": {"memory": "256MiB"}}
    take = "import time; held = b'x' * (160 << 20); time.sleep(0.5); del held"
    with cavetrio.open_sandbox_sync(policy=policy) as box, box.session() as session:
        session.exec(take)
        time.sleep(0.5)
        hog = session.spawn(["sh", "-c", HOG.format(160)])
        session.shell("until [ -e held ]; do sleep 0.05; done; sleep 0.3")
        with pytest.raises(LimitExceeded, match="cave_sandbox_memory_limit"):
            session.exec(take)
        assert hog.running
        hog.kill()
        session.shell("sleep 0.3")
        session.exec(take)


def test_losing_the_interpreter_loses_neither_files_nor_processes(marker):
    with cavetrio.open_sandbox_sync(policy=POLICY) as box, box.session() as session:
        session.shell(f"echo a >file; (exec -a {marker} sleep 60) &")
        session.exec("x = 1")
        with pytest.raises(cavetrio.WorkerFailed):
            session.exec(KILL_WITH_THE_COPY)
        assert session.exec("open('file').read(), 'x' in globals()").value == ["a\n", False]
        assert len(running(marker)) == 1
