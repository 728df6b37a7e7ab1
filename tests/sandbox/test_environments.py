"""A session is one environment: its steps and commands reach one another, and nothing else reaches them."""

import pytest

from cavetrio import open_sandbox_sync

SERVE = """
import socket, threading
def serve(listener):
    while True:
        with listener.accept()[0] as connection:
            connection.sendall(b"hello")
for address, family in ((("127.0.0.1", 8123), socket.AF_INET), ("at", socket.AF_UNIX)):
    listener = socket.create_server(address, family=family)
    threading.Thread(target=serve, args=[listener], daemon=True).start()
"""
FETCH = "import socket; link = socket.socket({}); link.connect({!r}); print(link.recv(9).decode())"
OVER_TCP = ["python", "-Sc", FETCH.format("", ("127.0.0.1", 8123))]
OVER_A_FILE = ["python", "-Sc", FETCH.format("socket.AF_UNIX", "at")]


@pytest.mark.parametrize("policy", [{}, {"commands": {"subprocesses": True, "env": {"A": "b"}}}])
def test_p4_p5_a_command_reaches_its_own_sessions_servers_and_no_others(policy):
    with open_sandbox_sync(policy=policy) as box:
        with box.session() as own, box.session() as other:
            own.exec(SERVE)
            assert [own.run(fetch).stdout for fetch in (OVER_TCP, OVER_A_FILE)] == [b"hello\n"] * 2
            for stranger in (other, box):
                assert b"ConnectionRefusedError" in stranger.run(OVER_TCP).stderr
        with box.session() as later:
            assert b"ConnectionRefusedError" in later.run(OVER_TCP).stderr


def test_a_name_has_one_address_in_a_session_and_each_section_its_own_list():
    policy = {
        "commands": {"network": {"allow": ["both.invalid", "commands.invalid"]}},
        "sessions": {"network": {"allow": ["steps.invalid", "both.invalid"]}},
    }
    look_up = "import socket; print(socket.gethostbyname({!r}))".format
    with open_sandbox_sync(policy=policy) as box, box.session() as session:
        by_step = [session.exec(look_up(name)).stdout for name in ("steps.invalid", "both.invalid")]
        by_command = [
            session.run(["python", "-Sc", look_up(name)]) for name in ("commands.invalid", "both.invalid")
        ]
        assert by_step[1] == by_command[1].stdout
        assert len({*by_step, by_command[0].stdout}) == 3
        for line, target in (
            ("echo >/dev/tcp/steps.invalid/443", "steps.invalid:443"),
            ("getent hosts no.invalid", "no.invalid"),
        ):
            refused = session.shell(line + "; sleep 0.2")
            assert [denial.target for denial in refused.denials] == [target]
