"""Runs the examples of a page under docs/."""

import re
import subprocess
import sys
from pathlib import Path

from tests.support import CLI, write_files

DOCS = Path(__file__).parents[2] / "docs"


def run_examples(page, folder):
    """In order. A block that opens with `# NAME.py` or `# NAME.yaml` is saved under that name instead."""
    blocks = re.findall(r"^```(python|yaml|sh)\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)
    assert blocks
    for language, text in blocks:
        if name := re.match(r"# (\w+\.(?:py|yaml))\n", text):
            write_files(folder, {name[1]: text})
        elif language == "sh":
            for line in text.splitlines():
                subprocess.run([*CLI, *line.split()[1:]], cwd=folder, check=True)
        else:
            subprocess.run([sys.executable, "-c", text], cwd=folder, check=True)
