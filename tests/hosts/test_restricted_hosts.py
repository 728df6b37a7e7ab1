"""Hosts that refuse user namespaces, at one step or another. scripts/test also runs the suite on two."""

import json

import pytest

from tests.hosts.launching import MAIN, python_on

# Each host, and the step at which it stops the namespaces level.
HOSTS = {
    "docker": "unshare",
    "docker no_capabilities": "unshare",
    "no_id_maps": "Operation not permitted",
    "ubuntu": "unshare",
    "no_mounts": "mount",
}
TRY_USER_NAMESPACE = "from cavetrio.linux import namespaces; namespaces.unshare(namespaces.USER)"


@pytest.mark.parametrize("host", HOSTS)
def test_auto_takes_the_landlock_level_and_it_passes(host):
    done = python_on(host, MAIN, "doctor", "--json")
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert [probe for probe in report["probes"] if not probe["passed"]] == []
    assert (done.returncode, report["isolation"]) == (0, "landlock")


def test_auto_takes_namespaces_where_it_can():
    done = python_on("", "import cavetrio\nwith cavetrio.open_sandbox_sync() as box: print(box.isolation)")
    assert (done.stdout, done.stderr) == ("namespaces\n", "")


@pytest.mark.parametrize("host", HOSTS)
def test_a_level_that_was_asked_for_is_never_swapped(host):
    done = python_on(host, MAIN, "run", "--", "echo", "ran", level="namespaces")
    assert (done.returncode, done.stdout) == (125, "")
    assert "cave_sandbox_os_network_isolation_unavailable" in done.stderr and HOSTS[host] in done.stderr


@pytest.mark.parametrize("host", HOSTS)
def test_only_docker_refuses_the_user_namespace_itself(host):
    assert ("PermissionError" in python_on(host, TRY_USER_NAMESPACE).stderr) == ("docker" in host)
