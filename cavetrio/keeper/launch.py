"""Confines a child of the keeper, and turns it into the template."""

from __future__ import annotations

import os
import resource
import socket

from ..linux import capabilities, landlock, namespaces, prctl, processes, seccomp
from ..wire import layout, packets
from ..wire.frames import CHANNEL
from . import rights, root
from .scratch import Scratch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from ..wire.blueprint import Blueprint, View


def become_template(blueprint: Blueprint, view: View, control: int, keeper: socket.socket) -> NoReturn:
    limits = blueprint["limits"]
    # While /proc can still be written: if memory runs out, the kernel should pick us, not the host.
    namespaces.write_setting("/proc/self/oom_score_adj", "1000")
    # Mounts come first, as a process under Landlock can make none.
    root.enter_view(blueprint, view)
    Scratch(limits["disk"], root.private_folders(blueprint, view))
    os.chdir(layout.WORKSPACE)
    # Through a descriptor from the host's mounts, the device's mode could be changed.
    null = os.open("/dev/null", os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    _lower_limit(resource.RLIMIT_CORE, 1)  # unlike 0, this also stops a dump into the host's crash handler
    _lower_limit(resource.RLIMIT_FSIZE, limits["disk"])
    # What it takes to put a worker in a cell, and the worker drops them at once.
    capabilities.keep_across_exec(capabilities.SYS_ADMIN, capabilities.SYS_CHROOT)
    prctl.forbid_new_privileges()
    landlock.enforce(rights.template_ruleset(blueprint))
    packets.send(keeper, ("confined",), [seccomp.load_with_listener(blueprint["filter"])])
    os.dup2(control, CHANNEL)
    os.set_inheritable(CHANNEL, True)
    processes.close_all_but(CHANNEL)
    # A new interpreter, not this one: our /proc/self/exe leads to the host's writable mount, and the
    # start-up hooks of installed libraries should run confined.
    os.execve(blueprint["command"][0], blueprint["command"], blueprint["environment"])


def _lower_limit(kind: int, most: int) -> None:
    current = resource.getrlimit(kind)[1]
    value = most if current == resource.RLIM_INFINITY else min(most, current)
    resource.setrlimit(kind, (value, value))
