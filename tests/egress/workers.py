"""What the tests that reach the proxy from real workers share."""

from tests.egress.harness import World


async def host_world(nursery, tmp_path, monkeypatch):
    """A fixture: this process resolves only made-up names, trusts the servers, and has no upstream proxy."""
    world = World(nursery, tmp_path)
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)
    monkeypatch.setenv("SSL_CERT_FILE", str(world.roots))
    with world.resolving():
        yield world


def entry_for(port, host="api.test"):
    return {"host": host, "port": port, "private": True}
