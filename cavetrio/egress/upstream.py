"""The host's own proxy settings, as a corporate network has them."""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from urllib.parse import unquote_to_bytes, urlsplit

import attrs

from ..policy.language.hosts import format_authority, is_address, parse_authority
from . import limits
from .peer import Peer
from .refusal import PolicyRefusal, Refusal


@attrs.frozen
class UpstreamProxy:
    """A proxy through which the host itself reaches the network."""

    host: str
    port: int
    token: str | None = attrs.field(repr=False)  # user:password, in base64

    async def open_tunnel(self, peer: Peer, host: str, port: int) -> None:
        target = format_authority(host, port)
        login = f"Proxy-Authorization: Basic {self.token}\r\n" if self.token else ""
        await peer.send_all(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n".encode())
        while not (end := re.search(rb"\n\r?\n", peer.unread)):
            if len(peer.unread) > limits.HEAD_BYTES or not await peer.read_ahead():
                raise Refusal(502, f"the upstream proxy gave no proper answer for {target}")
        status = re.match(rb"HTTP/1\.[01] (\d{3})", peer.unread)
        if not status or not status[1].startswith(b"2"):
            raise refused_by_upstream(target, status[1].decode() if status else "no status")
        peer.unread = peer.unread[end.end() :]


def refused_by_upstream(target: str, status: str) -> PolicyRefusal:
    hint = f"the upstream proxy answered {status}; check the host's HTTPS_PROXY, HTTP_PROXY and NO_PROXY"
    return PolicyRefusal(target, hint, status=502)


class UpstreamSettings:
    """The host's HTTP_PROXY, HTTPS_PROXY and NO_PROXY."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._urls = {name: _setting(environment, name) for name in ("HTTP_PROXY", "HTTPS_PROXY")}
        self._exempt_networks: list[IPv4Network | IPv6Network] = []
        self._exempt_hosts: list[tuple[str, int]] = []
        for entry in _setting(environment, "NO_PROXY").replace(",", " ").split():
            if entry == "*":
                self._urls.clear()
            try:
                self._exempt_networks.append(ip_network(entry, strict=False))
            except ValueError:
                with suppress(ValueError):  # every program reads this list, and some have words of their own
                    self._exempt_hosts.append(parse_authority(entry.lstrip("*."), 0))

    def choose(self, host: str, port: int, *, plain_http: bool) -> UpstreamProxy | None:
        name = "HTTP_PROXY" if plain_http else "HTTPS_PROXY"
        url = self._urls.get(name)
        if not url or self._is_exempt(host, port):
            return None
        try:
            return _parse_url(url)
        except ValueError:
            hint = f"the host's {name} must have the form http://[USER:PASSWORD@]HOST[:PORT]"
            raise PolicyRefusal(format_authority(host, port), hint, status=502) from None

    def _is_exempt(self, host: str, port: int) -> bool:
        if is_address(host) and any(ip_address(host) in network for network in self._exempt_networks):
            return True
        return any(f".{host}".endswith(f".{name}") and only in (0, port) for name, only in self._exempt_hosts)


def _setting(environment: Mapping[str, str], name: str) -> str:
    return environment.get(name.lower(), environment.get(name, "")).strip()


def _parse_url(text: str) -> UpstreamProxy:
    url = urlsplit(text if "://" in text else f"http://{text}")
    if url.scheme != "http":
        raise ValueError
    login, _, authority = url.netloc.rpartition("@")
    pair = unquote_to_bytes(login if ":" in login else f"{login}:")
    return UpstreamProxy(*parse_authority(authority, 80), base64.b64encode(pair).decode() if login else None)
