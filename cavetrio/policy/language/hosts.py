"""Hosts, ports, methods and paths, each with one spelling for the policy, the check and the dial."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import unquote

from .globs import Glob
from .model import Destination

TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")  # an HTTP method or header name

_LABEL = re.compile(r"[a-z0-9_-]{1,63}")
_NUMBER = re.compile(r"0x[0-9a-f]*|[0-9]+")
_AUTHORITY = re.compile(r"(?:\[(?P<ipv6>[^\]]*:[^\]]*)\]|(?P<host>[^:\[\]]*))(?::(?P<port>[^:]*))?")
# Anyone can register a name below these: a top-level domain, or the likes of co.uk.
_PUBLIC_SUFFIX = re.compile(r"[^.]+|(ac|co|com|edu|go|gov|ne|net|or|org)\.[a-z]{2}")
_PRIVATE_SUFFIXES = {"corp", "example", "home", "internal", "lan", "local", "test"}


class Unbounded(ValueError):
    """The error for an entry that would allow hosts which anyone can set up."""


def canonical_host(text: str) -> str:
    """A lower-case ASCII name, or an address in its usual form. `localhost` is 127.0.0.1."""
    if len(text) > 1024:
        raise ValueError("the host name is too long")
    if ":" in text:
        return _canonical_ipv6(text[1:-1] if text[0] + text[-1] == "[]" else text)
    name = (text.lower() if text.isascii() else _to_ascii(text)).removesuffix(".")
    labels = name.split(".")
    if len(name) > 253 or not all(map(_LABEL.fullmatch, labels)):
        raise ValueError(f"{text!r} is not a host name or an address")
    if _NUMBER.fullmatch(labels[-1]):
        return _canonical_ipv4(labels)
    return "127.0.0.1" if name == "localhost" else name


def _to_ascii(name: str) -> str:
    import idna  # its tables are slow to load, and few policies need them

    try:
        return idna.encode(name, uts46=True).decode()
    except UnicodeError as error:
        raise ValueError(f"{name!r} is not a host name: {error}") from None


def _canonical_ipv6(text: str) -> str:
    try:
        address = ipaddress.IPv6Address(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a host name or an address") from None
    if address.scope_id:
        raise ValueError(f"{text!r} names a network interface; leave out the part from the %")
    return str(address.ipv4_mapped or address)


def _canonical_ipv4(labels: list[str]) -> str:
    """Read an address as the C library does: with octal or hexadecimal parts, the last filling the rest."""
    try:
        if len(labels) > 4 or not all(map(_NUMBER.fullmatch, labels)):
            raise ValueError
        *first, last = (int(part, 16 if "x" in part else 8 if part[0] == "0" else 10) for part in labels)
        return ".".join(map(str, bytes(first) + last.to_bytes(4 - len(first))))
    except (ValueError, OverflowError):
        raise ValueError(f"{'.'.join(labels)!r} is not an IPv4 address") from None


def is_address(host: str) -> bool:
    """Whether a canonical host is an address rather than a name."""
    return ":" in host or host.rpartition(".")[2].isdigit()


def _split_authority(text: str, default_port: int) -> tuple[str, int]:
    match = _AUTHORITY.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not HOST or HOST:PORT; an IPv6 address goes in brackets, as [::1]:443")
    host, port = match["ipv6"] or match["host"], match["port"]
    if port is None:
        return host, default_port
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise ValueError(f"{text!r} needs a port from 1 to 65535; list each port in an entry of its own")
    return host, int(port)


def parse_authority(text: str, default_port: int) -> tuple[str, int]:
    """The canonical host and the port of `HOST[:PORT]` in a request."""
    host, port = _split_authority(text, default_port)
    return canonical_host(host), port


def format_authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_destination(text: str) -> tuple[str, int]:
    """The canonical host, which may start with `*.`, and the port of an entry of `network.allow`."""
    text = text.strip()
    if url := re.match(r"(\w+)://(?:[^/]*@)?([^/?#]*)", text):
        port_80 = ":80" if url[1].lower() == "http" and not re.search(r":\d+$", url[2]) else ""
        raise ValueError(f"this is a URL; write the host alone, as {url[2] + port_80!r}, and use `paths`")
    if re.fullmatch(r"[*.]+(:.*)?|[\[\]0-9a-fA-F:.]+/[01](:.*)?", text):
        raise Unbounded(f"{text!r} would allow any host; list the hosts that the tool needs")
    if "/" in text:
        raise ValueError(f"{text!r} has a path or is a range; list each host, and put paths in `paths`")
    bare_ipv6 = text.count(":") > 1 and "[" not in text
    host, port = (text, 443) if bare_ipv6 else _split_authority(text, 443)
    if "*" in host.removeprefix("*.") or host.startswith("."):
        raise ValueError(f"{text!r} is not a host; for subdomains, write '*.example.org'")
    if host.startswith("*."):
        return _wildcard(host), port
    canonical = canonical_host(host)
    if canonical in ("0.0.0.0", "::"):
        raise Unbounded(f"{text!r} stands for any address; for this machine, write 127.0.0.1:{port}")
    if is_address(canonical) and re.fullmatch(r"\d{1,5}|(.*\.)?0\d+(\..*)?", host):
        raise ValueError(f"{text!r} would be read as {canonical}; write four numbers without leading zeros")
    return canonical, port


def _wildcard(host: str) -> str:
    parent = canonical_host(host[2:])
    if is_address(parent):
        raise ValueError(f"{host!r}: an address has no subdomains")
    if _PUBLIC_SUFFIX.fullmatch(parent) and parent not in _PRIVATE_SUFFIXES:
        raise Unbounded(f"anyone can register a name that {host!r} allows; name a domain below it")
    return f"*.{parent}"


def check_method(text: str) -> str:
    """Check an HTTP method, and return it in upper case."""
    if not TOKEN.fullmatch(text) or "*" in text:
        raise ValueError(f"{text!r} is not an HTTP method such as GET; leave `methods` out to allow all")
    return text.upper()


def decode_path(path: str) -> str:
    """Undoes percent-encoding, but for `%2F` and `%25`, which must stay apart from `/` and from an escape."""
    return unquote(re.sub(r"%2[Ff5]", lambda m: "%25" + m[0][1:].upper(), path), errors="surrogateescape")


def check_path_pattern(text: str) -> str:
    """Check a path pattern, and return it as it is matched.

    A last `*` stands for the rest; any other stays within its segment.
    """
    if not text.startswith("/"):
        raise ValueError(f"the path {text!r} must start with /")
    if "?" in text or "#" in text:
        raise ValueError(f"{text!r} has a query or fragment; rules see the path alone")
    pattern = decode_path(text)
    if pattern.count("*") != text.count("*") or "\\" in pattern or not pattern.isprintable():
        raise ValueError(f"{text!r} has a backslash, a control character or an encoded *")
    if "//" in pattern or {".", ".."} & set(pattern.split("/")):
        raise ValueError(f"{text!r} has an empty, . or .. segment; write the path that it stands for")
    if "**" in pattern.rstrip("*"):
        raise ValueError(f"{text!r} has ** in the middle; write * for each segment, or end with *")
    return re.sub(r"\*+", "*", pattern)


def path_matches(pattern: str, path: str) -> bool:
    """Whether a decoded path matches, both for servers that read `%2F` as a slash and for the others."""
    return _segments_match(pattern, path) and _segments_match(
        pattern.replace("%2F", "/"), path.replace("%2F", "/")
    )


def _segments_match(pattern: str, path: str) -> bool:
    glob, segments = _path_glob(pattern), path.split("/")
    return glob.covers(segments) if pattern.endswith("*") else glob.matches(segments)


@lru_cache(maxsize=4096)
def _path_glob(pattern: str) -> Glob:
    """Compile the pattern of a URL's path, in which `*` is the only wildcard."""
    return Glob(re.sub(r"[\[?]", r"[\g<0>]", re.sub(r"\*+", "*", pattern)).split("/"))


def host_matches(pattern: str, host: str) -> bool:
    """Whether a canonical host is the one named, or lies below a `*.` pattern."""
    return host.endswith(pattern[1:]) if pattern.startswith("*.") else host == pattern


def find_destinations(destinations: Iterable[Destination], host: str, port: int) -> tuple[Destination, ...]:
    """The entries that list this canonical host and port. What any of them allows is allowed."""
    return tuple(entry for entry in destinations if entry.port == port and host_matches(entry.host, host))


def covers(ceiling: Destination, destination: Destination) -> bool:
    """Whether `ceiling` allows everything that `destination` does."""
    if not find_destinations([ceiling], destination.host, destination.port):
        return False
    if destination.private and not ceiling.private and not is_address(destination.host):
        return False
    if ceiling.methods is not None and (
        destination.methods is None or not set(destination.methods) <= set(ceiling.methods)
    ):
        return False
    # Read as a path, a pattern's own stars can only be matched by the ceiling's.
    return ceiling.paths is None or (
        destination.paths is not None
        and all(any(path_matches(wide, path) for wide in ceiling.paths) for path in destination.paths)
    )


def allow_hint(host: str, port: int) -> str:
    """The YAML that would allow a canonical host and port, or why none can."""
    if host in ("0.0.0.0", "::") or not port:
        return "no rule can list that. Connect to one address, such as 127.0.0.1, and a port from 1 to 65535."
    return f'network: {{allow: ["{format_authority(host, port).removesuffix(":443")}"]}}'
