"""What the tests that reach the proxy from real workers share."""

from tests.egress.harness import World

PYTHON_CLIENTS = """
import asyncio, urllib.request, aiohttp, httpx, requests

async def with_aiohttp(url):
    async with aiohttp.ClientSession() as session, session.get(url, headers=headers) as response:
        return await response.text()

result = []
for url in urls:
    result += [requests.get(url, headers=headers).text, httpx.get(url, headers=headers).text]
    result += [urllib.request.urlopen(urllib.request.Request(url, headers=headers)).read().decode()]
    result += [asyncio.run(with_aiohttp(url))]
"""


async def host_world(nursery, tmp_path, monkeypatch):
    """A fixture: this process resolves only made-up names, trusts the servers, and has no upstream proxy."""
    world = World(nursery, tmp_path)
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)
    monkeypatch.setenv("SSL_CERT_FILE", str(world.roots))
    return world


def entry_for(port, host="api.test"):
    return {"host": host, "port": port, "private": True}
