"""Hosts that refuse user namespaces, at one step or another. scripts/test runs more on two."""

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
TRY_EACH = """
import cavetrio

for level in ("auto", "namespaces"):
    try:
        with cavetrio.open_sandbox_sync(policy={"isolation": level}) as box:
            print(box.isolation, box.run(["echo", "ran"]).stdout.decode().strip())
    except cavetrio.IsolationError as error:
        print(error.code, repr(error.message))
"""
TRY_USER_NAMESPACE = "from cavetrio.linux import namespaces; namespaces.unshare(namespaces.USER)"


def outcomes_on(host):
    done = python_on(host, TRY_EACH)
    assert done.stderr == ""
    return done.stdout.splitlines()


def test_auto_takes_namespaces_where_it_can():
    assert outcomes_on("") == ["namespaces ran"] * 2


@pytest.mark.parametrize("host", HOSTS)
def test_auto_takes_the_landlock_level_and_one_that_was_asked_for_is_never_swapped(host):
    chosen, asked = outcomes_on(host)
    assert chosen == "landlock ran"
    assert asked.startswith("cave_sandbox_os_network_isolation_unavailable") and HOSTS[host] in asked


@pytest.mark.parametrize("host", ["docker no_capabilities", "ubuntu"])
def test_the_doctor_passes(host):
    done = python_on(host, MAIN, "doctor", "--json")
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert [probe for probe in report["probes"] if not probe["passed"]] == []
    assert (done.returncode, report["isolation"]) == (0, "landlock")


@pytest.mark.parametrize("host", HOSTS)
def test_only_docker_refuses_the_user_namespace_itself(host):
    assert ("PermissionError" in python_on(host, TRY_USER_NAMESPACE).stderr) == ("docker" in host)
