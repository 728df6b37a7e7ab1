import subprocess
import sys
from pathlib import Path

from tests.support import LEVEL


def test_a_short_soak():
    script = Path(__file__).parents[2] / "scripts/soak.py"
    loop = "trio" if LEVEL == "namespaces" else "asyncio"
    command = [sys.executable, "-Werror", script, "--calls=400", "--loop", loop]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    assert f"Every result was right at the {LEVEL} level" in done.stdout
