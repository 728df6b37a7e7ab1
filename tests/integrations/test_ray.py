"""The Ray example, on a local Ray in a network namespace that has a loopback and nothing else."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT = Path(__file__).parents[2]
ALONE = """
from cavetrio.linux import namespaces, network
namespaces.enter_user_namespace()
namespaces.unshare(namespaces.NETWORK)
network.raise_loopback()

import os, runpy, sys, unittest, ray, cavetrio
from ray.cluster_utils import Cluster
from tests.support import eventually, running

raises = unittest.TestCase().assertRaises
entry, marker = sys.argv[1], os.environ["MARKER"]
cluster = Cluster()
try:
    cluster.add_node(
        num_cpus=2, num_gpus=0, resources={"TPU": 0}, object_store_memory=80 << 20,
        include_dashboard=False, include_log_monitor=False, no_monitor=True,
    )
    ray.init(cluster.address, log_to_driver=False)
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    example = runpy.run_path("docs/examples/integrations/ray_pool.py")
    first, second = actors = example["start_actors"](entry, 2)
    assert example["count_words"](actors, ["a b a", "c", "d d"]) == [{"a": 2, "b": 1}, {"c": 1}, {"d": 2}]

    with raises(cavetrio.ToolFailed) as caught:
        ray.get(first.call.remote("evaluate", {"code": "print('so far') or 1 / 0"}))
    error = caught.exception
    assert (error.code, error.result.stdout) == ("cave_sandbox_tool_failed", b"so far\\n") and error.hint

    call = first.call.remote("hang", {"marker": marker})
    eventually(lambda: running(marker))
    ray.cancel(call)
    with raises(ray.exceptions.TaskCancelledError):
        ray.get(call)
    eventually(lambda: not running(marker))
    assert ray.get(first.call.remote("word_count", {"text": "e"})).value == {"e": 1}
    ray.get(first.close.remote())

    call = second.call.remote("hang", {"marker": marker})
    eventually(lambda: running(marker))
    ray.kill(second)
    eventually(lambda: not running(marker))
finally:
    ray.shutdown()
    cluster.shutdown()
print("finished")
"""


def test_a_pool_of_actors_returns_raises_and_cancels(entry, marker):
    with tempfile.TemporaryDirectory() as home:  # short, as Ray's sockets go in it
        # Without this file Ray asks cloud metadata services where it runs, even with its statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": home,
            "MARKER": marker,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps the node on 127.0.0.1
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        done = subprocess.run(
            [sys.executable, "-c", ALONE, entry],
            cwd=PROJECT,
            env=environment,
            capture_output=True,
            text=True,
            timeout=100,
        )
    assert done.stdout.endswith("finished\n"), done.stderr
