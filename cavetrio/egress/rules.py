"""Where an HTTP request is going, whether it may, and which of its headers go with it. No I/O."""

from __future__ import annotations

import json
import re
import string
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

import attrs

from ..policy.language.hosts import decode_path, format_authority, host_matches, path_matches
from ..policy.language.model import Credential, Destination
from .addresses import read_authority
from .credentials import Headers
from .refusal import PolicyRefusal, Refusal

if TYPE_CHECKING:
    import h11  # a call that only uses tunnels never loads it

_URL = re.compile(r"(https?)://([^/?#]*)(.*)", re.IGNORECASE)
_HOP_BY_HOP = {
    b"connection",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"upgrade",
}
_OF_THE_CONNECTION = {b"connection", b"keep-alive", b"te"}
_FRAMING = {b"content-length", b"transfer-encoding"}
# Common frameworks let these stand in for the request line.
_METHOD_OVERRIDES = {b"x-http-method-override", b"x-http-method", b"x-method-override"}
_PATH_OVERRIDES = {b"x-original-url", b"x-rewrite-url"}


@attrs.frozen
class HttpSite:
    """What a connection to a server is for."""

    host: str
    port: int
    tls: bool


@attrs.frozen
class Target:
    """Where one request goes."""

    site: HttpSite
    authority: str  # as the client spelt it, which a signature may cover
    path: bytes  # with the query, as the client wrote it


def intercepts(destinations: Iterable[Destination], credentials: Iterable[Credential]) -> bool:
    """Whether the proxy may have to open TLS, to check a request or to add a credential to it."""
    hosts = [each.host for each in credentials if each.host is not None]
    return any(
        limits_requests(entry) or any(_overlap(entry.host, host) for host in hosts) for entry in destinations
    )


def limits_requests(entry: Destination) -> bool:
    return entry.methods is not None or entry.paths is not None


def _overlap(host: str, other: str) -> bool:
    return host_matches(host, other) or host_matches(other, host)


def read_target(request: h11.Request, site: HttpSite | None) -> Target:
    """Where a request goes. `site` is where its connection leads; None if it was made to the proxy."""
    if {name for name, _ in request.headers} >= _FRAMING:
        raise Refusal(400, "the request has both Content-Length and Transfer-Encoding")
    path = request.target.decode("latin-1")
    claims = [value.decode("ascii", "replace") for name, value in request.headers if name == b"host"]
    if url := _URL.fullmatch(path):
        tls = url[1].lower() == "https"
        site = site or HttpSite(*read_authority(url[2], 443 if tls else 80), tls)
        claims.append(url[2])
        path = url[3] if url[3].startswith("/") else f"/{url[3]}"
    if site is None:
        raise Refusal(400, "this is a proxy: send CONNECT, or a whole http:// URL")
    if request.method.upper() == b"CONNECT" or not (path.startswith("/") or path == "*"):
        raise Refusal(400, "the request's target is not a path")
    authority = format_authority(site.host, site.port)
    for claim in claims:
        if (named := read_authority(claim, site.port)) != (site.host, site.port):
            hint = f"the request names this host on a connection to {authority}; connect to the host it names"
            raise PolicyRefusal(format_authority(*named), hint)
    return Target(site, claims[0] if claims else authority, path.encode("latin-1"))


def check_request(entries: Sequence[Destination], request: h11.Request, target: Target) -> None:
    """Raises unless one entry allows both the method and the path."""
    methods = {request.method.decode()}
    path = quote(target.path.partition(b"?")[0], safe=string.punctuation)
    readings = _readings(path)
    for name, value in request.headers:
        name = name.replace(b"_", b"-")
        if name in _METHOD_OVERRIDES:
            methods.add(value.decode("ascii", "replace").upper())
        elif name in _PATH_OVERRIDES:
            readings = None
    if any(_allows(entry, methods, readings) for entry in entries):
        return
    site = target.site
    if readings is None and any(entry.paths is not None for entry in entries):
        hint = "servers differ on what this path means; send it without dot segments or X-Original-URL"
    else:
        rule = f'host: "{site.host}", port: {site.port}, methods: {json.dumps(sorted(methods))}'
        hint = f"network: {{allow: [{{{rule}, paths: {json.dumps([path])}}}]}}"
    raise PolicyRefusal(f"{request.method.decode()} {format_authority(site.host, site.port)}{path}", hint)


def check_trailers(end: h11.EndOfMessage) -> None:
    """Raises if one could undo a check, since some servers merge trailers into the headers."""
    for name, _ in end.headers:
        if name.replace(b"_", b"-") in {
            b"host",
            *_METHOD_OVERRIDES,
            *_PATH_OVERRIDES,
            *_FRAMING,
            *_HOP_BY_HOP,
        }:
            raise Refusal(400, f"{name.decode()} cannot be a trailer; send it as a header")


def _allows(entry: Destination, methods: set[str], readings: tuple[str, str] | None) -> bool:
    if entry.methods is not None and not methods <= set(entry.methods):
        return False
    if entry.paths is None:
        return True
    return readings is not None and any(
        path_matches(pattern, readings[0]) and path_matches(_loosely(pattern), readings[1])
        for pattern in entry.paths
    )


def _readings(path: str) -> tuple[str, str] | None:
    """The path as the strictest and as the loosest server reads it; None if it could lead anywhere."""
    strict = decode_path(path)
    decoded = _decode_fully(strict)
    if "#" in path or re.search(r"[\x00-\x1f\x7f\ud800-\udfff]|%[0-9a-fA-F]{2}|%u[0-9a-fA-F]{4}", decoded):
        return None
    if any(re.match(r" *\.\.? *($|[;?#])", segment) for segment in decoded.split("/")):
        return None
    return strict, _loosely(strict)


def _decode_fully(path: str) -> str:
    for _ in range(3):  # each server in a chain may decode once more
        path = unicodedata.normalize("NFKC", unquote(path, errors="surrogateescape"))
    return path.replace("\\", "/")


def _loosely(path: str) -> str:
    without_parameters = re.sub(r";[^/]*|[?#].*", "", _decode_fully(path))
    return re.sub("//+", "/", without_parameters)


def tokens(headers: Headers, header: bytes) -> list[bytes]:
    """The items of a comma-separated header, in lower case."""
    joined = b",".join(value for name, value in headers if name.lower() == header)
    return joined.lower().replace(b",", b" ").split()


def without(headers: Headers, *names: bytes) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]


def end_to_end(headers: Headers, *, upgrade: bool, tunnelled: bool) -> Headers:
    """Drops the headers that were meant for the proxy alone.

    In a tunnel the two ends do not know of the proxy, so their usual words about the connection pass.
    """
    options = set(tokens(headers, b"connection"))
    dropped = (_HOP_BY_HOP | options) - _FRAMING
    if upgrade:
        dropped.remove(b"upgrade")
    if tunnelled and options - {b"close", b"keep-alive", b"te"} == ({b"upgrade"} if upgrade else set()):
        return without(headers, *dropped - _OF_THE_CONNECTION)
    kept = without(headers, *dropped)
    return [*kept, (b"Connection", b"Upgrade")] if upgrade else kept
