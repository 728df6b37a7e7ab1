"""A coding agent in one session. Run `python agent.py FOLDER`, with a folder that does not exist yet."""

import asyncio
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from fixtures import make_repository, package_index
from model import Model, scripted_model

import cavetrio


class Tools:
    """What the model may do. Each answers with text."""

    def __init__(self, session: cavetrio.Session) -> None:
        self._session = session

    async def shell(self, line: str, timeout: float = 60) -> str:
        result = await self._session.shell(line, timeout=timeout)
        refused = "".join(f"[refused: {denial.kind} {denial.target}]\n" for denial in result.denials)
        return f"{(result.stdout + result.stderr).decode(errors='replace')}{refused}[exit {result.exit_code}]"

    async def read(self, path: str) -> str:
        return (await self._session.files.read(path)).decode(errors="replace")

    async def edit(self, path: str, old: str, new: str) -> str:
        content = await self._session.files.read(path)
        if (count := content.count(old.encode())) != 1:
            return f"The text occurs {count} times, and must occur once."
        await self._session.files.write(path, content.replace(old.encode(), new.encode()))
        return "Edited."

    async def start(self, command: list[str]) -> str:
        """Leave a program running, and give its first output."""
        process = await self._session.spawn(command)
        return (await process.read(timeout=30)).decode(errors="replace")

    async def preview(self, port: int) -> str:
        """Fetch a server's front page from the host, as the user's browser would."""
        return await asyncio.to_thread(fetch, await self._session.expose(port))


def fetch(port: int) -> str:
    # Not urllib, which would follow the untrusted server's redirects with the host's own network.
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", "/")
        return connection.getresponse().read(100_000).decode(errors="replace")


async def converse(model: Model, tools: Tools) -> str:
    offered = {
        tool.__name__: tool for tool in (tools.shell, tools.read, tools.edit, tools.start, tools.preview)
    }
    answer = None
    while True:
        try:
            name, arguments = model.send(answer)
        except StopIteration as finished:
            return finished.value
        try:
            answer = await offered[name](**arguments)
        except cavetrio.SandboxError as error:
            answer = f"{error.code}: {error.message}\n{error.hint}"
        except OSError as error:
            answer = str(error)
        print(f"> {name} {arguments}\n{answer.rstrip()}\n", flush=True)


async def main(repository: Path, index: str) -> None:
    policy = {
        "extends": "coding",
        "filesystem": {"workspaces": {"only": [str(repository)]}},
        "commands": {"network": {"allow": [index]}},
    }
    env = {"PIP_INDEX_URL": f"http://{index}", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    for role in ("AUTHOR", "COMMITTER"):
        env |= {f"GIT_{role}_NAME": "Agent", f"GIT_{role}_EMAIL": "agent@example.com"}
    async with (
        cavetrio.open_sandbox(policy=policy) as box,
        box.session(workspace=repository, env=env) as session,
    ):
        print(await converse(scripted_model(), Tools(session)))


if __name__ == "__main__":
    if len(sys.argv) != 2 or (folder := Path(sys.argv[1]).resolve()).exists():
        sys.exit(__doc__)
    make_repository(folder)
    with package_index() as address:
        asyncio.run(main(folder, address))
