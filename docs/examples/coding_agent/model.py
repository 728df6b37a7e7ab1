"""A script that stands in for a language model."""

import re
from collections.abc import Generator
from typing import Any

# It yields a tool's name and arguments, is sent the tool's answer, and returns its last word.
Model = Generator[tuple[str, dict[str, Any]], str, str]

FETCH = "python -c 'import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())'"


def scripted_model() -> Model:
    yield "shell", {"line": "git log --format=%s && git ls-files"}
    yield "read", {"path": "shop.py"}
    yield "shell", {"line": "python3 -m venv .venv && . .venv/bin/activate"}
    yield "shell", {"line": "pip install -q -r requirements.txt"}
    yield "shell", {"line": "python -m unittest"}

    # A server in the foreground never returns. The timeout ends it, and the virtual environment stays active.
    yield "shell", {"line": "python serve.py", "timeout": 1}
    banner = yield "start", {"command": [".venv/bin/python", "serve.py"]}
    port = int(re.findall(r"port (\d+)", banner)[0])
    yield "shell", {"line": f"{FETCH} http://localhost:{port}"}

    yield "edit", {"path": "shop.py", "old": "sum(price for", "new": "sum(price * quantity for"}
    yield "preview", {"port": port}
    outcome = yield "shell", {"line": "python -m unittest && git commit -qam 'Count quantities in the total'"}
    return "Fixed and committed." if outcome.endswith("[exit 0]") else "I could not fix it."
