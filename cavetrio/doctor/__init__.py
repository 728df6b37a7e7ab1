"""Has real workers try to break each promise on this host. It loads on any system, to say what is missing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

from ..errors import SandboxError
from .features import Features, find_features
from .fixes import host_fix, probe_fix
from .report import Probe, Report

if TYPE_CHECKING:
    from .rig import Rig

__all__ = ["Features", "Probe", "Report", "verify_conformance"]


def verify_conformance(isolation: str = "auto") -> Report:
    """Probe the level that a policy with this `isolation` would get. It blocks, on any thread."""
    if isolation not in ("auto", "namespaces", "landlock"):
        raise ValueError(f'isolation must be "auto", "namespaces" or "landlock", not {isolation!r}')
    features = find_features()
    if features.system != "linux":
        return _unopened(features, f"this host runs {features.system}", host_fix(features, isolation))
    from .rig import open_rig

    with ExitStack() as stack:
        try:
            rig = stack.enter_context(open_rig(isolation))
        except SandboxError as error:
            return _unopened(features, error.message, host_fix(features, isolation) or error.hint)
        except OSError as error:
            fix = "The probes need a writable temporary folder ($TMPDIR), a loopback and a child process."
            return _unopened(features, f"the canaries could not be made: {error}", fix)
        return Report(rig.box.isolation, tuple(_run_probes(rig, features)), features)


def _unopened(features: Features, cause: str, fix: str) -> Report:
    return Report(None, (Probe("P1", "start a confined worker", False, cause, fix),), features)


def _run_probes(rig: Rig, features: Features) -> Iterator[Probe]:
    from .probes import PROBES
    from .rig import Breach, BrokenControl

    for promise, name, probe in PROBES:
        try:
            probe(rig)
        except Breach as breach:
            fix = probe_fix(features, rig.box.isolation, was_contained=False)
            yield Probe(promise, name, False, f"not contained: {breach}", fix)
        except (BrokenControl, SandboxError, OSError) as error:
            fix = probe_fix(features, rig.box.isolation, was_contained=True)
            cause = f"{error.code}: {error.message}" if isinstance(error, SandboxError) else error
            yield Probe(promise, name, False, f"the control failed: {cause}", fix)
        else:
            yield Probe(promise, name, True)
