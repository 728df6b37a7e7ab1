"""Turns a caller's arguments into a request, or refuses them."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import attrs

from ..errors import CallRefused
from ..policy.compiling.plan import Plan
from ..results import Tool
from ..workspace import LiveWorkspace, TemporaryWorkspace, Workspace
from . import arguments as checks
from .arguments import Arguments, PathLike
from .host_functions import HostFunctions
from .request import Command, Describe, FileOperation, OpenSession, Request, ShellLine, Spawn, Step, ToolCall
from .setup import Setup

R = TypeVar("R", bound=Request)

_PORT_PATIENCE = 5.0  # seconds for a server to start listening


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

    def tool_call(
        self,
        tool: Tool,
        params: Mapping[str, Any] | None,
        arguments: Arguments,
        workspace: Workspace | None = None,
    ) -> ToolCall:
        if (plan := self._by_tool.get(tool.name)) is None:
            plan = self._by_tool[tool.name] = self._setup.plan_for_tool(tool.name)
        checks.check_effect(tool, plan)
        encoded = checks.encode_params(params)
        return self._make(
            ToolCall, plan, tool.name, arguments, workspace, len(encoded), tool.timeout, params=encoded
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
        argv, is_in_session = checks.check_command(command, plan), workspace is not None
        workspace = _workspace(arguments, plan, workspace)
        return self._make(
            Command,
            plan,
            repr(os.fsdecode(argv[0])),
            Arguments(**arguments) | {"workspace": None},
            workspace,
            sum(map(len, argv)),
            argv=argv,
            cwd=checks.check_cwd(cwd, workspace.host_path, plan, is_in_session=is_in_session),
            stdin=(stdin is not None and checks.as_bytes(stdin, "stdin=")) or None,
        )

    def opening(self, arguments: Arguments) -> OpenSession:
        """Its workspace is the new session's, which the plan for steps or the one for commands must allow."""
        workspace, shows_workspace = TemporaryWorkspace(is_kept=True), True
        try:
            shown = _workspace(arguments, self._commands, workspace)
        except CallRefused:
            shown, shows_workspace = _workspace(arguments, self._sessions, workspace), False
        checks.check_env(arguments.get("env"))
        # Which credentials it needs depends on what it is asked to do.
        plan = self._commands
        return OpenSession(
            plan=plan,
            level=self._setup.level.name,
            name="the session",
            timeout=plan.rules.limits.timeout,
            workspace=shown,
            host_functions=self._host_functions,
            env={},
            files={},
            collect=None,
            secrets={},
            steps_plan=self._sessions,
            shows_workspace=shows_workspace,
        )

    def shell_line(self, line: str, arguments: Arguments, workspace: Workspace) -> ShellLine:
        if not isinstance(line, str):
            raise checks.invalid(
                f"the line is of type {type(line).__name__}", "Pass a str, or use run() for a list."
            )
        checks.check_command(["bash"], self._commands)
        text = checks.as_text(line.removeprefix("\ufeff"), "the line")
        return self._make(
            ShellLine, self._commands, "the shell line", arguments, workspace, len(text), line=text
        )

    def spawn(self, command: Command, has_timeout: bool, **own: Any) -> Spawn:
        """It has no time limit but one that its caller has given."""
        fields = attrs.asdict(command, recurse=False)
        return Spawn(**{**fields, "timeout": command.timeout if has_timeout else math.inf}, **own)

    def file_operation(
        self,
        operation: str,
        path: PathLike,
        argument: object,
        arguments: Arguments,
        workspace: Workspace,
        method: str,
    ) -> FileOperation:
        """It has no time limit, as it waits for nothing but the disk and the host."""
        own: dict[str, Any] = {"operation": operation, "path": checks.check_path(path), "argument": argument}
        made = self._make(FileOperation, self._commands, f"files.{method}", arguments, workspace, **own)
        return attrs.evolve(made, timeout=math.inf)

    def exposure(self, port: object, arguments: Arguments, workspace: Workspace) -> Request:
        if type(port) is not int or not 0 < port < 1 << 16:
            raise checks.invalid(f"{port!r:.50} is not a port", "Pass a whole number from 1 to 65535.")
        return self._make(
            Request,
            self._commands,
            "expose",
            arguments,
            workspace,
            tools_timeout=None if arguments.get("timeout") else _PORT_PATIENCE,
        )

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
