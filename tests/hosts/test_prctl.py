"""scripts/test runs this with the extra `prctl`, and without."""

from importlib.util import find_spec
from pathlib import Path

import cavetrio
from tests.support import descendants


def test_the_keeper_uses_python_prctl_exactly_when_it_is_installed():
    earlier = descendants()
    with cavetrio.open_sandbox_sync() as box:
        status = box.run(["cat", "/proc/self/status"]).stdout
        keeper = Path(f"/proc/{next(pid for pid in descendants() if pid not in earlier)}")
        assert b"cavetrio.keeper.main" in (keeper / "cmdline").read_bytes()
        assert ("/_prctl." in (keeper / "maps").read_text()) == bool(find_spec("_prctl"))
    assert b"NoNewPrivs:\t1" in status and b"CapEff:\t0000000000000000" in status
