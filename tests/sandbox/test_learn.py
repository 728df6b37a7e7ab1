"""`cavetrio learn`: what it prints passes, lies within the ceiling, and has no rule to spare."""

import copy
import http.server
import json
import os
import threading

import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from cavetrio import SandboxError, open_sandbox_sync
from cavetrio.cli import main
from tests.support import write_files

TOOLS = """
import ctypes, os, socket, subprocess, sys, urllib.request
from cavetrio import tool

@tool
def do(code: str, top: str = ""):
    names = {**globals(), "top": top}
    exec(code, names)
    return names.get("result")

@tool(effect="external")
def notify():
    pass
"""
WIDE = {"filesystem": {"write": ["."]}, "subprocesses": True}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    files = ["data/a.csv", "data/b.csv", "data/c.csv", "conf/app.ini", "conf/other.ini", "out/old", "notes"]
    folder = write_files(tmp_path / "project", {"tools.py": TOOLS, **dict.fromkeys(files, "text")})
    monkeypatch.chdir(folder)
    return folder


def invoke(ceiling, *arguments):
    with open("ceiling.yaml", "w") as file:
        json.dump(ceiling, file)
    return CliRunner().invoke(
        main, ["learn", "--ceiling", "ceiling.yaml", *arguments], catch_exceptions=False
    )


def learn(ceiling, *arguments, verify="--no-verify"):
    done = invoke(ceiling, *filter(None, [verify]), *arguments)
    assert done.exit_code == 0, done.output
    return YAML(typ="safe").load(done.stdout), done.stderr


def calling(code):
    return "tools.py", "do", json.dumps({"code": code, "top": os.getcwd()})


def passes(policy, code):
    with open_sandbox_sync("tools.py", policy=policy, ceiling="ceiling.yaml") as box:
        try:
            return box.call("do", {"code": code, "top": os.getcwd()}) is not None
        except SandboxError:
            return False


def each_with_one_rule_less(data, root=None):
    root = data if root is None else root
    for value in data.values():
        if isinstance(value, dict):
            yield from each_with_one_rule_less(value, root)
        elif isinstance(value, list):
            for index in range(len(value)):
                taken = value.pop(index)
                yield copy.deepcopy(root)
                value.insert(index, taken)


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.hits += 1
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listening:
        listening.hits = 0
        threading.Thread(target=listening.serve_forever, args=[0.01], daemon=True).start()
        yield listening
        listening.shutdown()


def test_a_tool_that_needs_nothing_gets_strict():
    policy, notes = learn(
        WIDE, *calling("import decimal, tempfile; tempfile.mkstemp(); open('f', 'w')"), verify=None
    )
    assert policy == {"extends": "strict"}
    assert "verified: it ran again" in notes


def test_a_tools_files_program_system_call_and_destination(server):
    place = f"127.0.0.1:{server.server_port}"
    code = f"""if True:
        for name in ("data/a.csv", "data/b.csv", "data/c.csv", "conf/app.ini"):
            open(os.path.realpath(f"{{top}}/{{name}}")).read()
        os.path.exists(top + "/missing")
        os.makedirs(top + "/out", exist_ok=True)
        open(top + "/out/report", "w").close()
        subprocess.run(["true"], check=True)
        assert ctypes.CDLL(None).personality(0xFFFFFFFF) != -1
        urllib.request.urlopen("http://{place}")
    """
    ceiling = WIDE | {"network": {"allow": [place, "unused.invalid"]}, "syscalls": {"allow": ["@tuning"]}}
    policy, notes = learn(ceiling, *calling(code), verify=None)
    assert policy == {
        "filesystem": {"read": ["./conf/app.ini", "./data"], "write": ["./out"]},
        "network": {"allow": [place]},
        "subprocesses": ["true"],
        "syscalls": {"allow": ["personality"]},
    }
    assert server.hits == 1 and "ran only once, because it wrote to the host's files and it used" in notes
    assert passes(policy, code)


@pytest.mark.host_only
def test_symlinks_and_lifted_defaults_with_no_rule_to_spare(project):
    (project / "latest").symlink_to("data")
    (project / "conf/.env").write_text("key")
    code = "os.listdir(top + '/latest'), os.listdir(top + '/conf')[2], open(top + '/conf/.env')"
    policy, _ = learn({"filesystem": {"read": [".", "conf/.env"]}}, *calling(code), verify="--verify")
    assert policy == {"filesystem": {"read": ["./conf", "./conf/.env", "./latest"]}}
    assert not any(passes(smaller, code) for smaller in each_with_one_rule_less(policy))


def test_a_command_gets_its_own_section(project):
    command = ["sh", "-c", f"mkdir -p {project}/out && cat {project}/notes > {project}/out/copy"]
    policy, _ = learn(WIDE, "--", *command, verify="--verify")
    grants = {"read": ["./notes"], "write": ["./out"]}
    assert policy == {"commands": {"filesystem": grants, "subprocesses": ["cat", "mkdir", "sh"]}}


@pytest.mark.host_only
def test_a_workspace_with_a_preset_as_the_ceiling():
    arguments = ["learn", "--ceiling", "coding", "--workspace", "data", "--json", "--", "cat", "a.csv"]
    done = CliRunner().invoke(main, arguments)
    said = json.loads(done.stdout)
    assert said["policy"] == {"commands": {"filesystem": {"workspaces": ["./data"]}, "subprocesses": ["cat"]}}
    assert said["verified"] and said["stdout"] == "text"


@pytest.mark.host_only
def test_the_ceilings_restrictions_are_kept():
    files = {"read": ["."], "deny": ["**/*.pem", "./data/c.csv", "./conf/other.ini"]}
    narrow = {"side_effects": False, "limits": {"timeout": "20s"}, "syscalls": {"deny": ["mknodat"]}}
    policy, _ = learn({"filesystem": files, **narrow}, *calling("os.listdir(top + '/data')"))
    assert policy == {"filesystem": {"read": ["./data"], "deny": ["**/*.pem", "./data/c.csv"]}, **narrow}


@pytest.mark.host_only
def test_a_ceiling_with_sections():
    ceiling = {"subprocesses": False, "tools": {"do": {"filesystem": {"read": ["."]}}, "other": {}}}
    policy, _ = learn(ceiling, *calling("open(top + '/notes')"))
    own = {"do": {"filesystem": {"read": ["./notes"]}}}
    assert policy == {"commands": {"subprocesses": False}, "tools": own}


def test_a_move_keeps_its_ends_in_one_grant(project):
    write_files(project, {"queue/in/job": "", "queue/done/old": ""})
    policy, _ = learn(WIDE, *calling("os.rename(top + '/queue/in/job', top + '/queue/done/job')"))
    assert policy == {"filesystem": {"write": ["./queue"]}}


@pytest.mark.host_only
def test_appending_to_a_file_does_not_grant_the_project():
    policy, notes = learn(
        WIDE, *calling("print(file=open(top + '/notes', 'a'), flush=True)"), verify="--verify"
    )
    assert policy == {"filesystem": {"write": ["./notes"]}}
    assert "verified: it ran again" in notes


@pytest.mark.host_only
@pytest.mark.parametrize(
    "code", ["subprocess.run([sys.executable, '-ISc', ''], check=True)", "os.fork() or os._exit(0)"]
)
def test_the_interpreter_as_a_program_and_a_fork(code):
    policy, notes = learn(WIDE, *calling(code), verify=None)
    assert len(policy["subprocesses"]) == 1 and "verified: it ran again" in notes


@pytest.mark.host_only
def test_programs_are_chosen_from_the_ceilings_list():
    policy, _ = learn({"subprocesses": ["ls", "env", "cat"]}, "--", "env", "cat")
    assert policy["commands"] == {"subprocesses": ["env", "cat"]}


def test_a_program_that_the_run_made_cannot_be_listed():
    policy, _ = learn(WIDE, *calling("os.system('cp /bin/true made') or subprocess.run('./made')"))
    assert policy == {"subprocesses": True}


@pytest.mark.host_only
def test_only_the_credentials_that_were_supplied_and_could_be_used(monkeypatch):
    monkeypatch.setenv("HELD", "value-1")
    monkeypatch.setenv("IDLE", "value-2")
    credentials = {"HELD": {"expose": True}, "IDLE": {"host": "a.invalid"}, "ABSENT": {"expose": True}}
    ceiling = {"credentials": credentials, "network": {"allow": ["a.invalid"]}}
    policy, _ = learn(ceiling, "--secret", "HELD", "--secret", "IDLE", *calling("os.environ['HELD']"))
    assert policy == {"credentials": {"HELD": {"expose": True}}}


@pytest.mark.host_only
def test_limits_only_where_the_default_would_not_do():
    ceiling = {"subprocesses": True, "limits": {"output": "64MiB", "timeout": "5m", "processes": 200}}
    line = "head -c 1500000 /dev/zero; for i in $(seq 70); do sleep 9 & done; sleep 0.2"
    policy, _ = learn(ceiling, "--", "sh", "-c", line, verify=None)
    assert policy["commands"]["limits"] == {"output": "4MiB", "processes": 200}


@pytest.mark.host_only
def test_a_declared_effect_is_not_repeated():
    assert (
        "only once, because the tool is declared 'external'"
        in learn(WIDE, "tools.py", "notify", verify=None)[1]
    )


@pytest.mark.host_only
def test_a_failure_under_the_ceiling_says_why(project):
    narrow = {"filesystem": {"read": ["data"]}}
    for arguments in (calling("open(top + '/notes')"), ["--", "cat", f"{project}/notes"]):
        done = invoke(narrow, *arguments)
        assert (done.exit_code, done.stdout) == (1, "")
        assert f'read: ["{project}/notes"]' in done.stderr


@pytest.mark.host_only
def test_a_second_run_that_fails_is_reported():
    done = invoke(WIDE, "--verify", *calling("os.mkdir(top + '/out/once')"))
    assert done.exit_code == 1 and "not under what was learned" in done.stderr


@pytest.mark.host_only
def test_names_stay_text(project):
    names = ["conf/\x1b[2J", "data/\u202eok", "[id]", "a: #b", "né"]
    write_files(project, dict.fromkeys(names, ""))
    policy, _ = learn(WIDE, *calling(f"for name in {names!a}: open(top + '/' + name)"))
    assert policy == {"filesystem": {"read": ["./[id]", "./a: #b", "./conf", "./data", "./né"]}}


@pytest.mark.host_only
@pytest.mark.parametrize("arguments", [[], ["tools.py"], ["tools.py", "do", "--", "ls"], ["--"]])
def test_neither_a_call_nor_a_command(arguments):
    done = invoke(WIDE, *arguments)
    assert done.exit_code == 2 and "Give ENTRY TOOL" in done.stderr


def test_a_folder_of_the_hosts_programs_is_not_granted_for_brevity(project, monkeypatch):
    write_files(project, {f"{folder}/{name}": "" for folder in ("bin", "logs") for name in "abc"})
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{project}/bin")
    code = "[open(f'{top}/{folder}/{name}', 'a').close() for folder in ('bin', 'logs') for name in 'abc']"
    policy, notes = learn(WIDE, *calling(code))
    assert policy["filesystem"]["write"] == ["./bin/a", "./bin/b", "./bin/c", "./logs"]
    assert "bin/a', from which the host runs code" in notes and "logs" not in notes
