"""What a `Session` and its `Files` need in order to make its requests."""

from __future__ import annotations

from functools import partial

from ..audit.records import Kind, Subject
from ..supervisor.arguments import Arguments, StepArguments, check_env
from ..supervisor.sessions.state import SessionState
from ..workspace import Workspace
from .client import Client


class SessionClient:
    """A client together with one session, and with the arguments that it was opened with."""

    def __init__(
        self, client: Client, state: SessionState, workspace: Workspace, arguments: Arguments
    ) -> None:
        self.client = client
        self.state = state
        self.workspace = workspace
        self.admission = client.supervisor.admission
        # Copies, and a path that has been resolved once.
        self._arguments: Arguments = {
            "workspace": workspace.host_path,
            "env": check_env(arguments.get("env")),
            "secrets": dict(arguments.get("secrets") or {}),
        }

    def subject(self, kind: Kind, name: object = None) -> Subject:
        return Subject(kind, name, self.state.id, self.state.labels)

    def inherit(self, arguments: StepArguments) -> Arguments:
        """A request's arguments, with the session's workspace, variables and secrets."""
        self.state.home.check_alive()
        return {**self._arguments, **arguments}

    async def close(self) -> None:
        if self.state.is_open:
            await self.client.bridge.run(
                partial(self.client.dispatcher.close_session, self.state), shield=True
            )
