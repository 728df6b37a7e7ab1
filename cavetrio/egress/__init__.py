"""The proxy, the only way to the network. Runs in the host and is trusted."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .addresses import PROXY_ADDRESS
    from .credentials import resolve_secrets
    from .proxy import CallEgress, Egress
    from .redact import Redactor

__all__ = ["PROXY_ADDRESS", "CallEgress", "Egress", "Redactor", "resolve_secrets"]

_MODULES = {
    "PROXY_ADDRESS": "addresses",
    "CallEgress": "proxy",
    "Egress": "proxy",
    "Redactor": "redact",
    "resolve_secrets": "credentials",
}


def __getattr__(name: str) -> object:
    # Loaded on demand, so that redacting output does not import the proxy.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
