"""Ordinary programs work under the presets as they are, and leave nothing in `denials`."""

import io
import multiprocessing
import zipfile

import pytest

import cavetrio

POOLS = """
import multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.shared_memory import SharedMemory

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    with context.Pool(2) as pool, ProcessPoolExecutor(2, context) as executor, context.Manager() as manager:
        print(pool.map(abs, [-1, -2]), executor.submit(abs, -3).result(), manager.list([4])[0])
    memory = SharedMemory(create=True, size=4096)
    memory.close()
    memory.unlink()
"""
FILES = {
    "pools.py": POOLS,
    "test_server.py": """
import http.server, threading, urllib.request

def test_served(tmp_path):
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    assert urllib.request.urlopen(f"http://localhost:{server.server_port}/Makefile").status == 200
""",
    "main.c": '#include <stdio.h>\nint main(void) { puts("built"); }\n',
    "Makefile": "all: main\n\t@./main\n",
    "main.js": """
const answer = Buffer.from("0061736d010000000105016000017f03020100070501016600000a06010400412a0b", "hex");
console.log(require("child_process").execSync("echo child").toString().trim());
WebAssembly.instantiate(answer).then(({instance}) => console.log(instance.exports.f()));
""",
    "package.json": '{"name": "app", "version": "1.0.0", "scripts": {"greet": "echo hello"}}',
    "Main.java": """
class Main {
    public static void main(String[] arguments) throws Exception {
        System.out.println(new ProcessBuilder("sh", "-c", "exit 7").start().waitFor());
    }
}
""",
}
# Each one's script, and what it prints.
PROGRAMS = {
    "pipelines": ("seq 3 | sort -r | paste -s -d+; yes | head -1 || true; cat <<< text", "3+2+1 y text"),
    "process substitution": ("diff <(echo a) <(echo a) && tee >(tr a b) <<< a >/dev/null | cat", "b"),
    "git": (
        "git init -q app; cd app; echo a > a; git add a; git commit -qm first; echo b >> a;"
        "git status --short; git diff | tail -1; git clone -q . ../copy; cat ../copy/a",
        "M a +b a",
    ),
    "venv": (
        "python -m venv env; env/bin/pip install -q ./tiny-1-py3-none-any.whl; env/bin/python -m tiny",
        "installed",
    ),
    **{method: (f"python pools.py {method}", "[1, 2] 3 4") for method in ("fork", "spawn", "forkserver")},
    "gcc and make": ("make -s -j2", "built"),
    "node": ("node main.js", "child 42"),
    "npm": ("npm run --silent greet", "hello"),
    "java": ("javac Main.java; java Main", "7"),
    "tar": ("tar --owner=1234 -czf a.tgz main.c; mkdir out; tar -C out -xzf a.tgz; ls out", "main.c"),
    "moves": (
        "mkdir -p a/b c; mv main.c a/b; mv a c; mv c $TMPDIR; mv $TMPDIR/c ~; mv ~/c/a/b/main.c .; ls *.c",
        "main.c",
    ),
    "own process": (
        "cat /proc/self/comm; echo out > /dev/stdout; echo in | cat /dev/stdin; echo fd > /dev/fd/1",
        "cat out in fd",
    ),
    "no terminal": ("tty || true; bash -ic 'echo ran' 2>/dev/null", "not a tty ran"),
    "own terminal": ("script -qec 'test -t 0 && echo terminal' /dev/null", "terminal"),
    "perl": ("perl -MFile::Temp=tempfile -e 'tempfile(); fork ? wait : print q(child)'", "child"),
    "file tools": (
        "cp -a main.c a; install -m 600 a b; ln b c; mkfifo d; flock a timeout 5 nice stat -c '%a %h' c",
        "600 2",
    ),
}


def wheel_of(source):
    parts = {
        "tiny.py": source,
        "tiny-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n",
        "tiny-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "tiny-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return content.getvalue()


@pytest.fixture(scope="module")
def box():
    with cavetrio.open_sandbox_sync() as box:
        yield box


def output_of(box, script, **arguments):
    files = FILES | {"tiny-1-py3-none-any.whl": wheel_of("print('installed')")}
    result = box.run(["bash", "-e", "-c", script], files=files, collect=[], **arguments)
    assert (result.exit_code, result.stderr.decode(), result.denials) == (0, "", ())
    return " ".join(result.stdout.decode().split())


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(box, name):
    script, expected = PROGRAMS[name]
    assert output_of(box, script) == expected


def test_pytest_with_a_server_on_its_own_loopback(box):
    assert "1 passed" in output_of(box, "python -m pytest -q", env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})


@pytest.mark.parametrize("name", ["git", "gcc and make", "moves", "tar"])
def test_program_in_a_host_folder_under_the_coding_preset(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script, expected = PROGRAMS[name]
    with cavetrio.open_sandbox_sync(policy="coding") as box:
        assert output_of(box, script, workspace=".") == expected


def test_a_process_pool_in_a_tool(tmp_path):
    (entry := tmp_path / "tools.py").write_text(
        "import multiprocessing\n"
        "from concurrent.futures import ProcessPoolExecutor\n"
        "from cavetrio import tool\n"
        "def double(number): return 2 * number\n"
        "@tool\n"
        "def spread(method: str):\n"
        "    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:\n"
        "        return list(pool.map(double, [1, 2]))\n"
    )
    with cavetrio.open_sandbox_sync(entry, policy={"subprocesses": True}) as box:
        for method in multiprocessing.get_all_start_methods():
            result = box.call("spread", {"method": method})
            assert (result.value, result.denials) == ([2, 4], ())
