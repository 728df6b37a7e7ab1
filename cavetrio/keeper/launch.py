"""Confines a child of the keeper, and turns it into the template."""

from __future__ import annotations

import os
import resource

from ..linux import landlock, namespaces, prctl, processes, seccomp
from ..linux.sockets import Socket
from ..wire import packets
from ..wire.frames import CHANNEL
from ..wire.keeper_messages import TemplateConfined

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from ..wire.blueprint import Blueprint
    from .protocols import IsolationLevel


def become_template(
    level: IsolationLevel, blueprint: Blueprint, control: int, keeper: Socket, lifeline: Socket
) -> NoReturn:
    # While /proc can still be written: if memory runs out, the kernel should pick us, not the host.
    namespaces.write_setting("/proc/self/oom_score_adj", "1000")
    # Mounts and capabilities come first, as a process under Landlock can mount nothing.
    ruleset, environment = level.prepare_template()
    # After the mounts: through a descriptor from the host's, the device's mode could be changed.
    null = os.open("/dev/null", os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    _lower_limit(resource.RLIMIT_CORE, 1)  # unlike 0, this also stops a dump into the host's crash handler
    prctl.forbid_new_privileges()
    landlock.enforce(ruleset)
    packets.send(keeper, TemplateConfined(), [seccomp.load_with_listener(blueprint["filter"])])
    os.dup2(control, CHANNEL)
    os.set_inheritable(CHANNEL, True)
    os.set_inheritable(lifeline.fileno(), False)  # it stays only to report a failure of the exec
    processes.close_all_but(CHANNEL, lifeline.fileno())
    # A new interpreter, not this one: our /proc/self/exe leads to the host's writable mount, and the
    # start-up hooks of installed libraries should run confined.
    try:
        os.execve(blueprint["command"][0], blueprint["command"], blueprint["environment"] | environment)
    except (FileNotFoundError, PermissionError) as error:
        raise RuntimeError(f"the interpreter did not start: {error}") from None


def _lower_limit(kind: int, most: int) -> None:
    current = resource.getrlimit(kind)[1]
    value = most if current == resource.RLIM_INFINITY else min(most, current)
    resource.setrlimit(kind, (value, value))
