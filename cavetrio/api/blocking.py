"""The API for hosts with no event loop. Each method drives its async twin, which here never has to yield."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from inspect import iscoroutinefunction
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar

import trio

from ..policy import PolicySource
from ..results import Event, Tool
from ..supervisor.arguments import PathLike
from ..supervisor.host_functions import HostFunctions
from ..supervisor.setup import Options
from .client import Client
from .dispatcher import Dispatcher
from .files import Files
from .process import Process
from .sandbox import Sandbox
from .session import Session
from .stream import Events
from .thread_host import BlockingBridge, SupervisorThread

if TYPE_CHECKING:
    from ..audit.log import AuditTarget

_MOST_HOST_THREADS = 256

T = TypeVar("T")
Twin = TypeVar("Twin")
P = ParamSpec("P")


def _drive(awaitable: Awaitable[T]) -> T:
    try:
        awaitable.__await__().send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    raise RuntimeError("a blocking call tried to yield")


class _Blocking(Generic[Twin]):
    """The blocking face of an async object."""

    def __init__(self, twin: Twin) -> None:
        self._twin = twin


def _method(
    twin: Callable[Concatenate[Twin, P], Awaitable[T]],
) -> Callable[Concatenate[_Blocking[Twin], P], T]:
    @functools.wraps(twin)
    def method(self: _Blocking[Twin], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _drive(twin(self._twin, *args, **kwargs))

    return method


def _wrapping(
    twin: Callable[Concatenate[Twin, P], Awaitable[Any]], wrap: Callable[[Any], T]
) -> Callable[Concatenate[_Blocking[Twin], P], T]:
    @functools.wraps(twin)
    def method(self: _Blocking[Twin], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return wrap(_drive(twin(self._twin, *args, **kwargs)))

    return method


def _block(
    twin: Callable[Concatenate[Twin, P], AbstractAsyncContextManager[Any]], wrap: Callable[[Any], T]
) -> Callable[Concatenate[_Blocking[Twin], P], AbstractContextManager[T]]:
    @functools.wraps(twin)
    @contextmanager
    def method(self: _Blocking[Twin], /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        manager = twin(self._twin, *args, **kwargs)
        entered = _drive(manager.__aenter__())
        try:
            yield wrap(entered)
        finally:
            _drive(manager.__aexit__(None, None, None))  # none of them looks at the exception

    return method


class BlockingEvents(_Blocking[Events]):
    """`Events`, as a plain iterator."""

    cancel = _method(Events.cancel)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        try:
            return _drive(anext(self._twin))
        except StopAsyncIteration:
            raise StopIteration from None


class BlockingProcess(_Blocking[Process]):
    """`Process`, without `await`."""

    read = _method(Process.read)
    read_stderr = _method(Process.read_stderr)
    write = _method(Process.write)
    close_stdin = _method(Process.close_stdin)
    signal = _method(Process.signal)
    resize = _method(Process.resize)
    set_terminal_modes = _method(Process.set_terminal_modes)
    is_interactive = _method(Process.is_interactive)
    kill = _method(Process.kill)
    wait = _method(Process.wait)

    @property
    def running(self) -> bool:
        return self._twin.running


class BlockingFiles(_Blocking[Files]):
    """`Files`, without `await`."""

    read = _method(Files.read)
    write = _method(Files.write)
    list = _method(Files.list)
    stat = _method(Files.stat)
    mkdir = _method(Files.mkdir)
    move = _method(Files.move)
    remove = _method(Files.remove)
    upload = _method(Files.upload)
    download = _method(Files.download)


class BlockingSession(_Blocking[Session]):
    """`Session`, without `await`."""

    shell = _method(Session.shell)
    run = _method(Session.run)
    exec = _method(Session.exec)
    call = _method(Session.call)
    stream_shell = _block(Session.stream_shell, BlockingEvents)
    stream_run = _block(Session.stream_run, BlockingEvents)
    stream = _block(Session.stream, BlockingEvents)
    stream_call = _block(Session.stream_call, BlockingEvents)
    spawn = _wrapping(Session.spawn, BlockingProcess)
    expose = _method(Session.expose)
    background = _method(Session.background)
    close = _method(Session.close)

    def __init__(self, twin: Session) -> None:
        super().__init__(twin)
        self.id, self.labels, self.directory = twin.id, twin.labels, twin.directory
        self.files = BlockingFiles(twin.files)

    @classmethod
    def of(cls, twin: Session) -> BlockingSession:
        """The same one for as long as anybody holds it."""
        return _faces.setdefault(twin.id, cls(twin))

    @property
    def closed(self) -> bool:
        return self._twin.closed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_faces: weakref.WeakValueDictionary[str, BlockingSession] = weakref.WeakValueDictionary()


class BlockingSandbox(_Blocking[Sandbox]):
    """An open sandbox, from `open_sandbox_sync`. Any number of threads may use it at once."""

    call = _method(Sandbox.call)
    run = _method(Sandbox.run)
    stream = _block(Sandbox.stream, BlockingEvents)
    stream_run = _block(Sandbox.stream_run, BlockingEvents)
    session = _block(Sandbox.session, BlockingSession.of)
    open_session = _wrapping(Sandbox.open_session, BlockingSession.of)

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._thread = SupervisorThread(dispatcher)
        bridge = BlockingBridge(self._thread)
        super().__init__(Sandbox(Client(dispatcher, bridge)))
        # A notebook cell that is run again drops its sandbox unclosed. Its sessions hold the bridge too.
        weakref.finalize(bridge, self._thread.begin_closing)
        try:
            _drive(bridge.run(dispatcher.open))
        except BaseException:
            self.close()
            raise

    @property
    def tools(self) -> Mapping[str, Tool]:
        return self._twin.tools

    @property
    def sessions(self) -> Mapping[str, BlockingSession]:
        return MappingProxyType({id: BlockingSession.of(each) for id, each in self._twin.sessions.items()})

    @property
    def isolation(self) -> str:
        return self._twin.isolation

    def close(self) -> None:
        """End the calls in flight, and wait until every process has gone."""
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_sandbox_sync(
    entry: PathLike | None = None,
    *,
    policy: PolicySource = None,
    root: PathLike | None = None,
    ceiling: PolicySource = None,
    secrets: Mapping[str, str] | None = None,
    host_functions: Mapping[str, Callable[..., Any]] | None = None,
    lock: PathLike | None = None,
    max_concurrency: int | None = None,
    audit: AuditTarget | None = None,
) -> BlockingSandbox:
    """The blocking twin of `open_sandbox`. Use it in a `with` block, or call its `close`.

    Host functions are plain functions here, and each runs in a thread.
    """
    for name, function in (host_functions or {}).items():
        if iscoroutinefunction(function):
            raise TypeError(
                f"the host function {name!r} is async, and there is no loop for it: use open_sandbox"
            )
    # Not trio's default limiter: functions that outlive their calls must not hold up the supervisor's work.
    limiter = trio.CapacityLimiter(_MOST_HOST_THREADS)
    in_a_thread = functools.partial(trio.to_thread.run_sync, abandon_on_cancel=True, limiter=limiter)
    options = Options(
        entry, policy, root, ceiling, dict(secrets or {}), max_concurrency, lock=lock, audit=audit
    )
    return BlockingSandbox(Dispatcher(options, HostFunctions(host_functions or {}, in_a_thread)))
