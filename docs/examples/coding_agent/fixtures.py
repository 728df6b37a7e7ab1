"""What a real agent would find in place: a repository to work in, and a package index."""

import shutil
import subprocess
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HERE = Path(__file__).parent


def make_repository(folder: Path) -> None:
    shutil.copytree(HERE / "project", folder)
    git = ["git", "-C", folder, "-c", "user.name=Owner", "-c", "user.email=owner@example.com"]
    for words in (["init", "-q", "-b", "main"], ["add", "."], ["commit", "-qm", "Add the shop"]):
        subprocess.run([*git, *words], check=True)


def build_wheel(folder: Path) -> None:
    info = "tinyhtml-1.0.dist-info"
    files = {
        "tinyhtml.py": (HERE / "dependency/tinyhtml.py").read_text(),
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: tinyhtml\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
    folder.mkdir()
    with zipfile.ZipFile(folder / "tinyhtml-1.0-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def package_index() -> Iterator[str]:
    """Serve the wheel on the host's loopback, and yield the address. pip needs only folder listings."""
    with tempfile.TemporaryDirectory() as folder:
        build_wheel(Path(folder, "tinyhtml"))
        with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=folder)) as server:
            threading.Thread(target=server.serve_forever).start()
            try:
                yield f"127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()
