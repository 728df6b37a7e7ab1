"""The supervisor of one sandbox. It runs on trio, whichever interface the caller uses."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import trio

from ..audit import records
from ..errors import PolicyError
from ..linux import landlock
from ..policy.language.model import Rules
from ..results import Result, Tool, Usage
from . import endings, requests
from .call import run_call
from .job import Job, Kind
from .keeper import Keeper, cannot_confine
from .lane import Lane
from .requests import Arguments, PathLike, StepArguments
from .setup import Options, Setup, prepare
from .threads import in_thread
from .transcript import Transcript

if TYPE_CHECKING:
    from ..audit.log import AuditLog, Record
    from ..wire.blueprint import Role
    from .host_functions import HostFunctions
    from .session import SessionState

Runner = Callable[[Job, Transcript], Awaitable[Result]]


class Supervisor:
    setup: Setup
    nursery: trio.Nursery

    def __init__(self, options: Options, host_functions: HostFunctions) -> None:
        self.options = options
        self.host_functions = host_functions
        self.tools: Mapping[str, Tool] = {}
        self._slots = trio.Semaphore(options.concurrency)
        self._lanes: dict[tuple[Role, Rules], Lane] = {}
        self._lanes_by_tool: dict[str, Lane] = {}
        self.jobs: set[Job] = set()
        self.on_close: set[Callable[[], None]] = set()
        self._closing = trio.Event()
        self._quiet = trio.Event()
        self._owner = os.getpid()
        self._audit: AuditLog | None = None

    async def serve(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Hold the keepers and pools until `close`. Returns when every process has gone."""
        # Shielded, so that a cancelled caller's calls can finish cleaning up before the keepers go.
        with trio.CancelScope(shield=True):
            async with trio.open_nursery() as self.nursery:
                task_status.started()
                await self._closing.wait()
                for job in self.jobs:
                    job.stop("closed")
                if self.jobs:
                    await self._quiet.wait()
                for close in (*(lane.close for lane in self._lanes.values()), *self.on_close):
                    close()
                self.nursery.cancel_scope.cancel()
            for lane in self._lanes.values():
                await lane.wait_for_guards()
            if audit := self._audit:
                self._audit = None
                await audit.aclose()

    def close(self) -> None:
        self._closing.set()

    async def open(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            await self._open()
        except OSError as error:
            raise endings.host_exhausted(error) from None

    async def _open(self) -> None:
        if not landlock.kernel_abi():
            raise cannot_confine("this kernel has no Landlock")
        if self.options.audit is not None:
            from ..audit.log import AuditLog

            self._audit = AuditLog(self.options.audit)
        keeper = Keeper()  # first, so that its interpreter starts while the policy is compiled
        try:
            self.setup = setup = await in_thread(prepare, self.options)
            has_entry = self.options.entry is not None
            lane = (
                self.lane("tools", setup.policy.base)
                if has_entry
                else self.lane("commands", setup.policy.commands)
            )
        except BaseException:
            await keeper.aclose()
            raise
        await lane.keeper(keeper)
        self.tools = MappingProxyType(await self._describe(lane) if has_entry else {})
        for name, origin in setup.policy.tool_origins.items():
            if has_entry and name not in self.tools:
                message = f"{origin}: the policy has settings for {name!r}, but the entry has no such tool"
                hint = requests.unknown_tool_hint(name, list(self.tools))
                raise PolicyError("cave_sandbox_profile_invalid", message, hint)
        if setup.lock:
            setup.lock.check_tools(self.tools)

    def lane(self, role: Role, rules: Rules) -> Lane:
        if (lane := self._lanes.get((role, rules))) is None:
            plan = self.setup.plans[role, rules]
            lane = self._lanes[role, rules] = Lane(
                plan, self.setup.level, self.nursery, self.options.concurrency + 8, self.options.observer
            )
        return lane

    async def _describe(self, lane: Lane) -> dict[str, Tool]:
        # Secrets may come with each call, so here the missing ones are no error.
        secrets = dict.fromkeys((each.name for each in lane.plan.rules.credentials), "unset")
        job = self.make_job(
            lane, "describe", "the entry", {"tool": None}, Arguments(secrets=secrets | self.options.secrets)
        )
        described = (await self.run(job)).value
        try:
            return {
                name: _read_tool(name, fields)
                for name, fields in endings.field({"tools": described}, "tools", dict).items()
            }
        except endings.BadReply as error:
            raise endings.invalid_output(str(error)) from None

    def tool_job(self, name: str, params: Mapping[str, Any] | None, arguments: Arguments) -> Job:
        self.check_open()
        tool = requests.find_tool(self.tools, name)
        if (lane := self._lanes_by_tool.get(name)) is None:
            lane = self._lanes_by_tool[name] = self.lane("tools", self.setup.policy.for_tool(name))
        requests.check_effect(tool, lane.plan)
        request = {"tool": name, "params": requests.encode_params(params)}
        return self.make_job(
            lane, "call", name, request, arguments, size=len(request["params"]), tools_own=tool.timeout
        )

    def command_job(
        self, command: Sequence[PathLike], stdin: object, cwd: PathLike | None, arguments: Arguments
    ) -> Job:
        self.check_open()
        lane = self.lane("commands", self.setup.policy.commands)
        argv = requests.check_command(command, lane.plan)
        request = {"argv": argv, "terminal": []}
        job = self.make_job(
            lane, "run", repr(os.fsdecode(argv[0])), request, arguments, size=sum(map(len, argv))
        )
        job.request["cwd"] = requests.check_cwd(cwd, job.workspace, lane.plan)
        job.stdin = (stdin is not None and requests.as_bytes(stdin, "stdin=")) or None
        return job

    def step_job(self, session: SessionState, code: str, arguments: StepArguments) -> Job:
        self.check_open()
        if not isinstance(code, str):
            raise requests.invalid(f"the code is of type {type(code).__name__}", "Pass a str.")
        lane = self.lane("sessions", self.setup.policy.sessions)
        request = {"code": code.removeprefix("\ufeff"), "room": lane.plan.rules.limits.message}
        job = self.make_job(lane, "step", "the step", request, session.inherit(arguments), size=len(code))
        job.request["env"] = {}  # set once, so that a step's own changes last
        return job

    def make_job(
        self,
        lane: Lane,
        kind: Kind,
        name: str,
        request: dict[str, Any],
        arguments: Arguments,
        *,
        size: int = 0,
        tools_own: float | None = None,
    ) -> Job:
        plan, secrets = lane.plan, {}
        env, files = requests.check_env(arguments.get("env")), requests.check_files(arguments.get("files"))
        requests.check_size(size, files, plan)
        if plan.rules.credentials:
            from ..egress import resolve_secrets

            secrets = resolve_secrets(
                plan.rules.credentials, {**self.options.secrets, **(arguments.get("secrets") or {})}
            )
            env |= {each.name: secrets[each.name] for each in plan.rules.credentials if each.expose}
        workspace = requests.check_workspace(arguments.get("workspace"), plan.for_tool(name))
        return Job(
            lane,
            kind,
            name,
            request | {"env": env, "files": files},
            requests.check_timeout(arguments.get("timeout"), plan, tools_own),
            self.host_functions,
            workspace,
            requests.check_collect(arguments.get("collect"), workspace),
            secrets,
        )

    def check_open(self) -> None:
        if self._closing.is_set() or os.getpid() != self._owner:
            raise endings.closed()

    async def admit(
        self, kind: Kind, subject: object, make_job: Callable[[], Job], session: SessionState | None = None
    ) -> Job:
        """Make a job for the tool or program `subject`. A refusal is recorded."""
        try:
            if self._audit:
                self._audit.check()
            try:
                job = make_job()
            except OSError as error:
                raise endings.host_exhausted(error) from None
        except Exception as error:
            tracer = records.find_tracer()
            if (tracer or self._audit) and records.is_recorded(kind) and os.getpid() == self._owner:
                record = self._begin_record(kind, subject, session)
                with records.span_for(tracer, record):
                    records.complete(record, error, None, None)
                if self._audit:
                    await self._audit.write(record)
            raise
        job.session = session
        return job

    @trio.lowlevel.enable_ki_protection
    async def run(self, job: Job, runner: Runner = run_call, transcript: Transcript | None = None) -> Result:
        """Give the job one of the slots, run it, and record how it ends."""
        transcript = transcript or Transcript(job)
        tracer = records.find_tracer()
        self.jobs.add(job)
        try:
            if not ((tracer or self._audit) and records.is_recorded(job.kind)):
                return await self._run_in_slot(job, runner, transcript)
            subject = job.request["argv"][0] if job.kind == "run" else job.request.get("tool")
            record = self._begin_record(job.kind, subject, job.session)
            try:
                with records.span_for(tracer, record):
                    try:
                        result = await self._run_in_slot(job, runner, transcript)
                    except BaseException as error:
                        records.complete(record, error, job, transcript)
                        raise
                    records.complete(record, result, job, transcript)
                    return result
            finally:
                if self._audit:
                    await self._audit.write(record)
        finally:
            self.forget(job)

    def forget(self, job: Job) -> None:
        """Closing waits for every one of `jobs`."""
        self.jobs.discard(job)
        if self._closing.is_set() and not self.jobs:
            self._quiet.set()

    def _begin_record(self, kind: Kind, subject: object, session: SessionState | None) -> Record:
        name, setup = records.name_of(kind, subject), self.setup
        return records.begin(
            kind, name, session.name if session else None, setup.policy_hash, setup.level.name
        )

    async def _run_in_slot(self, job: Job, runner: Runner, transcript: Transcript) -> Result:
        await trio.lowlevel.checkpoint_if_cancelled()
        self.check_open()
        held: list[trio.Semaphore] = []
        try:
            # The turn comes first, so that steps that wait for one another hold no slot.
            for queue in (job.session.turn, self._slots) if job.session else (self._slots,):
                if not await _take(queue, job):
                    if job.session:
                        job.session.check_alive()
                    return endings.conclude(job, None, transcript, Usage(), {})
                held.append(queue)
            return await runner(job, transcript)
        except (BaseExceptionGroup, OSError) as error:
            raise _for_the_caller(error) from None
        finally:
            for queue in held:
                queue.release()


def _for_the_caller(error: BaseException) -> BaseException:
    """It expects one of our errors, or its own Cancelled or KeyboardInterrupt, and not a nursery's group."""
    if not isinstance(error, BaseExceptionGroup):
        return endings.host_exhausted(error) if isinstance(error, OSError) else error
    rest = error.split(trio.Cancelled)[1]
    if rest and len(rest.exceptions) > 1 and rest.split(OSError)[1]:
        return rest
    return _for_the_caller((rest or error).exceptions[0])


async def _take(queue: trio.Semaphore, job: Job) -> bool:
    """False if the job was stopped first."""
    if queue.value:
        queue.acquire_nowait()  # `acquire` would also yield to other tasks
        return True
    with job.stoppable():
        await queue.acquire()
        return True
    return False


def _read_tool(name: str, fields: Any) -> Tool:
    kinds = {
        "description": str,
        "input_schema": dict,
        "output_schema": dict | None,
        "effect": str,
        "timeout": int | float | None,
    }
    tool = Tool(name, **{key: endings.field(fields, key, kind) for key, kind in kinds.items()})
    if tool.timeout is not None and (tool.timeout is True or not tool.timeout > 0):
        raise endings.BadReply("a tool's timeout is not a positive number")
    if tool.effect not in ("read", "write", "external"):
        raise endings.BadReply("a tool's effect is unknown")
    return tool
