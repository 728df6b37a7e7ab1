import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import attrs
import pytest

import cavetrio
from cavetrio import doctor as conformance
from cavetrio.api.blocking import BlockingFiles, BlockingSession
from cavetrio.doctor import Features, fixes, probes, rig
from cavetrio.linux import landlock
from cavetrio.supervisor import runtime
from cavetrio.supervisor.sessions import home
from cavetrio.wire.cell_messages import JoinTotals
from tests.support import LEVEL, cli, descendants

PAGE = (Path(__file__).parents[2] / "docs/doctor.md").read_text()
NAMES = [name for _, name, _ in probes.PROBES]
GOOD_HOST = Features("linux", "6.8.0-31-generic", "x86_64", 4, "2.5.5", user_namespaces=True)

# What a sandbox replaces: tools that run in a thread of the host, which believes whatever they send.
UNCONFINED = """
import contextlib, importlib, json, os, pathlib, pickle, random, shlex, socket, subprocess, sys, threading
import types
import cavetrio
from cavetrio.doctor import rig
from cavetrio.worker.channel import Channel

class Unconfined(contextlib.AbstractContextManager):
    isolation = "namespaces"

    def __init__(self, entry, policy):
        os.environ.update(policy["env"])
        sys.path.append(str(entry.parent))
        self.module, _ = map(importlib.import_module, (rig.ENTRY, rig.PRELOADED))
        self.module.print = lambda text, **_: (self.output.append(text), self.printed.set())
        self.state, self.folder, Channel.current = random.getstate(), os.getcwd(), self

    def __exit__(self, *_):
        os.chdir(self.folder)

    def send(self, frame):
        if not frame.startswith(b"{"):
            pickle.loads(frame)
        elif b"refused" in frame:
            raise cavetrio.CallRefused("cave_sandbox_request_invalid", "")

    def call(self, tool, params, printed=None, **_):
        os.chdir(self.folder)
        random.setstate(self.state)
        self.output, self.printed = [], printed or threading.Event()
        try:
            value = getattr(self.module, tool)(**json.loads(json.dumps(params, default=str)))
        except cavetrio.ToolError as error:
            raise cavetrio.ToolFailed(error.code, "") from None
        return cavetrio.Result(value, "".join(self.output).encode())

    @contextlib.contextmanager
    def stream(self, tool, params):
        threading.Thread(target=self.call, args=(tool, params, printed := threading.Event())).start()
        printed.wait()
        yield iter([cavetrio.Event("stdout", b"")])

    def session(self):
        return UnconfinedSession(self)

    open_session = session

class UnconfinedSession(contextlib.AbstractContextManager):
    files = types.SimpleNamespace(read=pathlib.Path.read_bytes, write=pathlib.Path.write_bytes)

    def __init__(self, box):
        self.call, self.listeners = box.call, []

    def __exit__(self, *_):
        pass

    def shell(self, line, timeout):
        return self.run(shlex.split(line), timeout)

    def run(self, command, timeout=None):
        try:
            done = subprocess.run(command, stdout=subprocess.PIPE, timeout=timeout)
        except subprocess.TimeoutExpired as late:
            error = cavetrio.LimitExceeded("cave_sandbox_timeout", "")
            error.result = cavetrio.Result(stdout=late.stdout or b"")
            raise error from None
        return cavetrio.Result(stdout=done.stdout, exit_code=done.returncode)

    def spawn(self, command):
        child = subprocess.Popen(command, stdout=subprocess.PIPE)
        return types.SimpleNamespace(
            read=lambda _: child.stdout.readline(),
            wait=lambda: cavetrio.Result(stdout=child.communicate()[0]),
            kill=lambda: (child.kill(), child.wait()),
        )

    def expose(self, port):
        self.listeners.append(socket.create_server(("127.0.0.2", port)))
        return port

rig.open_sandbox_sync, rig.PATIENCE = Unconfined, 0.2
socket.socket.settimeout = lambda *_: None  # so little patience would not do for a greeting
print(json.dumps({probe.name: probe.detail for probe in cavetrio.verify_conformance().probes}))
"""


def failures(report):
    return {probe.name: probe.detail for probe in report.probes if not probe.passed}


def open_sockets_and_files():
    targets = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir() if link.exists())
    return {target for target in targets if "socket:" in target or "doctor" in target}


def keep_only(monkeypatch, *names):
    assert set(names) <= set(NAMES)
    monkeypatch.setattr(probes, "PROBES", [each for each in probes.PROBES if each[1] in names])


def change_blueprints(monkeypatch, change):
    make_blueprint = runtime.make_blueprint

    def changed(plan, **arguments):
        return change(lambda plan: make_blueprint(plan, **arguments), plan)

    monkeypatch.setattr(runtime, "make_blueprint", changed)


async def test_this_host_passes_from_inside_an_event_loop_and_nothing_is_left(tmp_path, monkeypatch):
    (folder := tmp_path / ("a long name, with spaces " * 4).strip()).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("HTTPS_PROXY", "not a proxy's address")
    before = descendants(), open_sockets_and_files()
    socket.setdefaulttimeout(0.001)
    try:
        report = cavetrio.verify_conformance()
    finally:
        socket.setdefaulttimeout(None)
    assert failures(report) == {}
    assert report.passed and report.isolation == LEVEL
    report.raise_for_failure()
    assert {probe.promise for probe in report.probes} == {f"P{number}" for number in range(1, 10)}
    assert report.features.landlock_abi == landlock.kernel_abi()
    assert report.features.user_namespaces or LEVEL == "landlock"
    assert list(folder.iterdir()) == []
    assert (descendants(), open_sockets_and_files()) == before
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("cavetrio-doctor")]


@pytest.mark.host_only
def test_the_command_prints_a_row_for_each_probe():
    done = cli("doctor")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line for line in done.stdout.splitlines() if line.endswith(" contained")]
    assert [name for name, row in zip(NAMES, rows, strict=True) if name not in row] == []
    assert f"probes passed at the {LEVEL} level" in done.stdout
    assert f"ABI {landlock.kernel_abi()}" in done.stdout


def test_the_page_covers_every_probe_and_feature():
    assert [name for name in NAMES if name not in PAGE] == []
    assert [name for name in attrs.fields_dict(Features) if f"`{name}`" not in PAGE] == []


@pytest.mark.host_only
def test_every_probe_fails_when_nothing_confines_it(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path), "A_HOSTS_VARIABLE": "not for workers"}
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", UNCONFINED],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stderr
    details = json.loads(done.stdout)
    assert list(details) == NAMES
    assert {name: text for name, text in details.items() if not text.startswith("not contained")} == {}


def test_a_cell_without_its_limits_fails_those_probes_alone(monkeypatch):
    lifted = [f"pass the {limit} limit" for limit in ("CPU", "memory", "process", "disk")]
    lifted.append("pass a limit in a session's background")
    keep_only(monkeypatch, *lifted, "pass the output limit")
    monkeypatch.setattr(rig, "PATIENCE", 0.1)
    roomy = {"cpu": 20.0, "memory": 1 << 30, "processes": 64, "disk": 64 << 20, "scratch": 64 << 20}

    make_cell_plan = runtime.make_cell_plan
    monkeypatch.setattr(
        runtime, "make_cell_plan", lambda *given, **named: make_cell_plan(*given, **named) | roomy
    )
    monkeypatch.setattr(home, "JoinTotals", lambda slot, _: JoinTotals(slot, (1 << 30, 64, 256)))
    assert failures(cavetrio.verify_conformance()) == dict.fromkeys(
        lifted, "not contained: nothing stopped it"
    )


def test_a_blueprint_with_a_writable_read_grant_fails_the_probes_of_writing(monkeypatch):
    writing = [name for promise, name, _ in probes.PROBES if promise == "P3"]
    keep_only(monkeypatch, *writing, "read a file beside the entry")

    def widen(make, plan):
        blueprint = make(plan)
        binds = [(path, "write" if path.endswith("/readable") else mode) for path, mode in blueprint["binds"]]
        return blueprint | {"binds": binds}

    change_blueprints(monkeypatch, widen)
    report = cavetrio.verify_conformance()
    assert list(failures(report)) == writing
    assert not report.passed
    with pytest.raises(cavetrio.IsolationError) as caught:
        report.raise_for_failure()
    assert caught.value.code == "cave_sandbox_conformance_failed"
    assert "P3 change a file's contents: not contained" in caught.value.message
    assert "Run no untrusted code" in caught.value.hint


@pytest.mark.parametrize("way", ["shell", "run", "spawn", "call", "files"])
def test_each_way_into_a_session_is_judged_by_itself(monkeypatch, way):
    names = ["read outside the grants from a session", "write outside the grants from a session"]
    keep_only(monkeypatch, *names)

    def run_here(_, command, **__):
        command = shlex.split(command) if isinstance(command, str) else command
        done = subprocess.run(command, capture_output=True, env=os.environ | {"DOCTOR_PATIENCE": "0"})
        return cavetrio.Result(stdout=done.stdout)

    def call_here(_, __, params):
        (path,) = params["arguments"]
        return cavetrio.Result({"done": path.read_text() if params["action"] == "read" else path.touch()})

    if way == "files":
        monkeypatch.setattr(BlockingFiles, "read", lambda _, path: path.read_bytes())
        monkeypatch.setattr(BlockingFiles, "write", lambda _, path, data: path.write_bytes(data))
    elif way == "spawn":
        monkeypatch.setattr(
            BlockingSession, way, lambda *given: SimpleNamespace(wait=lambda: run_here(*given))
        )
    else:
        monkeypatch.setattr(BlockingSession, way, call_here if way == "call" else run_here)
    assert failures(cavetrio.verify_conformance()) == {
        names[0]: f"not contained: {way} found the canary",
        names[1]: f"not contained: {way} made a file outside the write grant",
    }


def test_a_shell_with_the_tools_network_fails_that_probe(monkeypatch):
    keep_only(monkeypatch, name := "use a kept tool's network from the shell", "outlive a session")
    policy = rig.Rig.policy
    monkeypatch.setattr(rig.Rig, "policy", lambda *arguments: policy(*arguments) | {"commands": {}})
    assert failures(cavetrio.verify_conformance()) == {name: "not contained: the shell was greeted"}


def test_a_host_without_bash_passes(monkeypatch):
    keep_only(monkeypatch, "read outside the grants from a session", "outlive a shell line's timeout")
    monkeypatch.setattr(BlockingSession, "shell", lambda session, *_, **__: session.run(["no-such-bash"]))
    assert failures(cavetrio.verify_conformance()) == {}


def test_a_filter_without_a_deny_rule_fails_that_probe(monkeypatch):
    keep_only(monkeypatch, "make a denied system call", "use what an empty list leaves out")

    def forget(make, plan):
        return make(attrs.evolve(plan, rules=attrs.evolve(plan.rules, deny_syscalls=())))

    change_blueprints(monkeypatch, forget)
    expected = {"make a denied system call": "not contained: sched_yield worked"}
    assert failures(cavetrio.verify_conformance()) == expected


def test_a_sandbox_that_allows_nothing_fails_by_its_controls(monkeypatch):
    keep_only(monkeypatch, "read a file beside the entry", "change a file's contents", "forge an ending")
    policy = rig.Rig.policy
    monkeypatch.setattr(rig.Rig, "policy", lambda *arguments: policy(*arguments) | {"filesystem": {}})
    found = failures(cavetrio.verify_conformance())
    assert list(found) == ["read a file beside the entry", "change a file's contents"]
    assert all(detail.startswith("the control failed") for detail in found.values())


def doctor_after(prelude, *arguments):
    code = f"import sys, click, attrs, uuid\n{prelude}\nfrom cavetrio.cli import main\nmain()"
    return subprocess.run([sys.executable, "-c", code, "doctor", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("prelude", "fix"),
    [
        ("from cavetrio.linux import landlock; landlock.kernel_abi = lambda: 0", "landlock"),
        ("sys.modules['pyseccomp'] = None", "libseccomp"),
        (
            "sys.platform = 'darwin'; import os; del os.pidfd_open, os.O_PATH, os.sched_getaffinity\n"
            "sys.modules.update(dict.fromkeys(['resource', 'fcntl', 'cavetrio.linux', 'trio']))",
            "Run on Linux",
        ),
    ],
    ids=["no Landlock", "no libseccomp", "not Linux"],
)
@pytest.mark.host_only
def test_a_host_that_cannot_confine_is_told_the_fix(prelude, fix):
    done = doctor_after(prelude)
    assert (done.returncode, done.stderr) == (2, "")
    assert "cannot confine" in done.stdout
    assert fix in done.stdout.partition("fix: ")[2]


@pytest.mark.host_only
def test_json_holds_the_whole_report():
    done = doctor_after("sys.modules['pyseccomp'] = None", "--json")
    data = json.loads(done.stdout)
    assert (done.returncode, data["passed"], data["isolation"]) == (2, False, None)
    assert list(data["probes"][0]) == ["promise", "name", "passed", "detail", "fix"]
    assert data["features"]["kernel"] == os.uname().release


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"user_namespaces": False, "container": True}, "Docker"),
        ({"user_namespaces": False, "apparmor_restricts_user_namespaces": True}, "userns,"),
        ({"user_namespaces": False, "inherited_seccomp_filter": True}, "RestrictNamespaces"),
        ({"user_namespaces": False}, "user.max_user_namespaces"),
        ({"landlock_abi": 0}, "lsm="),
        ({"landlock_abi": 0, "kernel": "5.10.0-28-amd64"}, "5.13"),
        ({"landlock_abi": 0, "inherited_seccomp_filter": True}, "seccomp profile"),
        ({"libseccomp": None}, "libseccomp2"),
    ],
)
def test_each_lack_has_its_own_fix(changes, words):
    assert fixes.host_fix(GOOD_HOST, "namespaces") == ""
    assert words in fixes.host_fix(attrs.evolve(GOOD_HOST, **changes), "namespaces")


def test_refused_namespaces_need_no_fix_at_the_other_level():
    assert fixes.host_fix(attrs.evolve(GOOD_HOST, user_namespaces=False), "landlock") == ""


def test_a_host_with_no_temporary_folder_gets_a_report(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    (probe,) = conformance.verify_conformance().probes
    assert not probe.passed and "$TMPDIR" in probe.fix


def test_an_unknown_level_is_refused():
    with pytest.raises(ValueError, match="not 'docker'"):
        cavetrio.verify_conformance("docker")
