"""Turns a caller's arguments into a request, or refuses them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from ..policy.compiling.plan import Plan
from ..results import Tool
from ..workspace import LiveWorkspace, TemporaryWorkspace, Workspace
from . import arguments as checks
from .arguments import Arguments, PathLike
from .host_functions import HostFunctions
from .request import Command, Describe, OpenInterpreter, Request, Step, ToolCall
from .setup import Setup

R = TypeVar("R", bound=Request)


class Admission:
    """Makes the requests of one sandbox. Where a method takes a `workspace`, that is a session's."""

    def __init__(self, setup: Setup, secrets: Mapping[str, str], host_functions: HostFunctions) -> None:
        self._setup = setup
        self._secrets = secrets
        self._host_functions = host_functions
        self._commands = setup.plan_for_commands()
        self._sessions = setup.plan_for_sessions()
        self._by_tool: dict[str, Plan] = {}

    def describe(self) -> Describe:
        plan = self._setup.plan_for_entry()
        # Secrets may come with each call, so here the missing ones are no error.
        secrets = dict.fromkeys((each.name for each in plan.rules.credentials), "unset") | {**self._secrets}
        return self._make(Describe, plan, "the entry", Arguments(secrets=secrets), None)

    def tool_call(self, tool: Tool, params: Mapping[str, Any] | None, arguments: Arguments) -> ToolCall:
        if (plan := self._by_tool.get(tool.name)) is None:
            plan = self._by_tool[tool.name] = self._setup.plan_for_tool(tool.name)
        checks.check_effect(tool, plan)
        encoded = checks.encode_params(params)
        return self._make(
            ToolCall, plan, tool.name, arguments, None, len(encoded), tool.timeout, params=encoded
        )

    def command(
        self,
        command: Sequence[PathLike],
        stdin: object,
        cwd: PathLike | None,
        arguments: Arguments,
        workspace: Workspace | None = None,
    ) -> Command:
        plan = self._commands
        argv = checks.check_command(command, plan)
        workspace = _workspace(arguments, plan, workspace)
        return self._make(
            Command,
            plan,
            repr(os.fsdecode(argv[0])),
            Arguments(**arguments) | {"workspace": None},
            workspace,
            sum(map(len, argv)),
            argv=argv,
            cwd=checks.check_cwd(cwd, workspace.host_path, plan),
            stdin=(stdin is not None and checks.as_bytes(stdin, "stdin=")) or None,
        )

    def opening(self, arguments: Arguments) -> OpenInterpreter:
        """Its workspace is the new session's."""
        workspace = None if arguments.get("workspace") is not None else TemporaryWorkspace(is_kept=True)
        return self._make(OpenInterpreter, self._sessions, "the session", arguments, workspace)

    def step(self, code: str, arguments: Arguments, workspace: Workspace) -> Step:
        if not isinstance(code, str):
            raise checks.invalid(f"the code is of type {type(code).__name__}", "Pass a str.")
        source = code.removeprefix("\ufeff")
        return self._make(Step, self._sessions, "the step", arguments, workspace, len(code), code=source)

    def _make(
        self,
        kind: type[R],
        plan: Plan,
        name: str,
        arguments: Arguments,
        workspace: Workspace | None,
        size: int = 0,
        tools_timeout: float | None = None,
        **own: Any,
    ) -> R:
        env, files = checks.check_env(arguments.get("env")), checks.check_files(arguments.get("files"))
        checks.check_size(size, files, plan)
        secrets = {}
        if credentials := plan.rules.credentials:
            from ..egress import resolve_secrets

            secrets = resolve_secrets(credentials, {**self._secrets, **(arguments.get("secrets") or {})})
            env |= {each.name: secrets[each.name] for each in credentials if each.expose}
        workspace = _workspace(arguments, plan, workspace)
        return kind(
            plan=plan,
            level=self._setup.level.name,
            name=name,
            timeout=checks.check_timeout(arguments.get("timeout"), plan, tools_timeout),
            workspace=workspace,
            host_functions=self._host_functions,
            env=env,
            files=files,
            collect=checks.check_collect(arguments.get("collect"), workspace.host_path),
            secrets=secrets,
            **own,
        )


def _workspace(arguments: Arguments, plan: Plan, sessions_own: Workspace | None) -> Workspace:
    """A session's folder is checked each time too, since each of its plans must allow it."""
    if path := checks.check_workspace(arguments.get("workspace"), plan):
        return LiveWorkspace(path)
    return sessions_own or TemporaryWorkspace(is_kept=False)
