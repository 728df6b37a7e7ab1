"""Where nothing can be confined, policies can still be read, and a sandbox says why it will not open."""

import json

import pytest

from cavetrio.cli import _COMMANDS
from tests.hosts.launching import MAIN, python_on
from tests.support import write_files

UNAVAILABLE = "cave_sandbox_os_network_isolation_unavailable"
# As the loader fails where the library is not installed.
WITHOUT_LIBSECCOMP = """
import ctypes
load = ctypes.CDLL.__init__
ctypes.CDLL.__init__ = lambda self, name, *rest, **named: load(
    self, name and name.replace("libseccomp", "libseccomp-is-missing"), *rest, **named
)
"""
# The imitated host, what runs first there, and words from the cause and from the fix.
HOSTS = {
    "macOS": ("darwin", "", "runs darwin", "virtual machine"),
    "Windows": ("win32", "", "runs win32", "WSL 2"),
    "no Landlock": ("no_landlock", "", "no Landlock", "5.13"),
    "an old kernel": ("before_5_3", "", "no Landlock", "5.13"),
    "no libseccomp": ("", WITHOUT_LIBSECCOMP, "libseccomp could not be loaded", "apt install libseccomp2"),
}
OPEN_EVERY_WAY = """
import asyncio, json, trio
from cavetrio import *

async def enter(*entry) -> Sandbox | Result | None:
    async with open_sandbox(*entry):
        pass

for entry in ([], ["tools.py"]):
    for way in ("trio.run(enter, *entry)", "asyncio.run(enter(*entry))", "open_sandbox_sync(*entry)"):
        try:
            eval(way)
        except IsolationError as error:
            print(json.dumps([error.code, error.message, error.hint]))
"""
# One interpreter for many command lines, which is much quicker.
EACH_COMMAND = """
import json, sys
from click.testing import CliRunner
from cavetrio.cli import main

results = [CliRunner().invoke(main, line.split(), catch_exceptions=False) for line in sys.argv[1:]]
print(json.dumps([[result.exit_code, result.output] for result in results]))
"""


@pytest.fixture(params=HOSTS)
def host(request):
    return HOSTS[request.param]


@pytest.fixture
def run(host, tmp_path):
    files = {
        "tools.py": f"open('{tmp_path}/ran', 'w')\nimport cavetrio\n@cavetrio.tool\ndef nothing(): ...",
        "good.yaml": "filesystem: {read: [data]}\nnetwork: {allow: [example.com]}\nsyscalls: {deny: [mkdir]}",
        "bad.yaml": "netwrok: false",
        "data/file": "",
    }
    write_files(tmp_path, files)
    yield lambda code, *arguments: python_on(host[0], host[1] + code, *arguments, cwd=tmp_path)
    assert not (tmp_path / "ran").exists()


def test_opening_fails_with_the_cause_and_the_fix(host, run):
    done = run(OPEN_EVERY_WAY)
    assert (done.returncode, done.stderr) == (0, "")
    errors = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(errors) == 6
    for code, message, hint in errors:
        assert code == UNAVAILABLE and host[2] in message and host[3] in hint, errors


@pytest.mark.parametrize(("line", "status"), [("call tools.py nothing", 2), ("run -- touch ran", 125)])
def test_the_command_line_fails_likewise(host, run, line, status):
    done = run(MAIN, *line.split())
    assert (done.returncode, done.stdout) == (status, "")
    assert all(words in done.stderr for words in (UNAVAILABLE, *host[2:])), done.stderr
    assert "Traceback" not in done.stderr


def test_what_needs_no_kernel_works(run):
    expected = {
        "--help": (0, list(_COMMANDS)[-1]),
        "policy check good.yaml": (0, "no problems"),
        "policy check bad.yaml": (1, "network"),
        "policy show good.yaml": (0, "example.com"),
        "policy diff strict good.yaml": (1, "example.com"),
        "policy schema": (0, '"filesystem"'),
        "policy explain connect example.com good.yaml": (0, "allowed"),
        "policy explain connect example.org good.yaml": (1, "refused"),
        "policy explain syscall mkdir good.yaml": (1, "refused"),
        "policy explain read data/file good.yaml": (0, "allowed"),
        "policy explain read tools.py good.yaml --entry tools.py": (0, "allowed"),
        "doctor": (2, "cannot confine"),
        "tools tools.py --json": (2, f'"code": "{UNAVAILABLE}"'),
    }
    done = run(EACH_COMMAND, *expected)
    assert done.returncode == 0, done.stderr
    for (status, words), found in zip(expected.values(), json.loads(done.stdout), strict=True):
        assert found[0] == status and words in found[1], found


def test_a_module_of_tools_can_be_imported_for_its_own_tests(run):
    done = run("from cavetrio import tool\n@tool\ndef double(n: int): return 2 * n\nprint(double(2))")
    assert (done.stdout, done.stderr) == ("4\n", "")


@pytest.mark.parametrize(("system", "lacking"), [("darwin", "os.O_PATH"), ("win32", "os.geteuid")])
def test_the_imitation_takes_away_what_the_system_lacks(system, lacking):
    done = python_on(system, f"__name__ = 'cavetrio.example'\nimport os\nos.getpid()\n{lacking}")
    assert f"{system} has no {lacking}" in done.stderr
