"""The entries that have keys of their own: destinations, credentials and system call rules."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from . import hosts, values
from .document import Items, Node, Scalar, Table
from .model import Destination, SyscallRule
from .problems import NOT_ALLOWLISTED, UNBOUNDED, Mistake

if TYPE_CHECKING:
    from .reader import Reader

T = TypeVar("T")

_LIST_HOSTS = "list the hosts: network: {allow: [api.example.com]}"
# What the loader, the C library, a shell, an interpreter or the sandbox's own proxy settings obey.
_STEERING_NAME = re.compile(
    r"(LD|DYLD|GLIBC|MALLOC|GCONV|LC|XDG|BASH|GIT_CONFIG|CAVE|CAVETRIO)_.*|PYTHON(?!ANYWHERE).*"
    r"|(HTTPS?|ALL|NO|FTP)_PROXY|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL|AWS)_CA_BUNDLE|OPENSSL_(CONF|MODULES)"
    r"|NODE_(OPTIONS|PATH|EXTRA_CA_CERTS)|PERL5?(LIB|OPT)|RUBY(LIB|OPT)|(_|JDK_)?JAVA_(TOOL_)?OPTIONS"
    r"|GIT_(SSH|SSH_COMMAND|EXEC_PATH|ASKPASS|SSL_CAINFO)|CLASSPATH|VIRTUAL_ENV|SSLKEYLOGFILE"
    r"|PATH|HOME|PWD|SHELL|SHELLOPTS|ENV|IFS|PS4|TMPDIR|TMP|TEMP|TZ|TZDIR|LANG|LOCPATH|NLSPATH|HOSTALIASES",
    re.IGNORECASE,
)
_FRAMING_HEADERS = {"host", "connection", "content-length", "transfer-encoding", "upgrade", "te", "trailer"}


def refuse_everything(node: Node) -> None:
    if isinstance(node, Scalar) and re.fullmatch(r"true|yes|on|all|any|\*+|.*/0", node.text, re.IGNORECASE):
        raise Mistake(node.origin, "a policy cannot allow the whole network", _LIST_HOSTS, UNBOUNDED)


def has_destinations(node: Node) -> bool:
    """Whether the value of `network` is a mapping, as opposed to `false`."""
    for item in node.items if isinstance(node, Items) else [node]:
        refuse_everything(item)
    if not isinstance(node, Table) and values.as_boolean(node) is None:
        raise values.expected("false or a mapping", node, f"write false, or {_LIST_HOSTS}")
    return isinstance(node, Table)


def _checked(check: Callable[[str], T], node: Node, what: str) -> T:
    return values.checked(check, values.text(node, what), node, f"write {what}")


def _host_and_port(node: Node) -> tuple[str, int, bool]:
    """Also tells whether the port was written."""
    refuse_everything(node)
    host, port = _checked(hosts.parse_destination, node, "a host, such as api.example.com")
    return host, port, bool(re.fullmatch(r"(\[.*\]|[^:]*):\d+", values.text(node, "a host")))


def destination(reader: Reader, node: Node) -> Destination:
    if not isinstance(node, Table):
        return Destination(*_host_and_port(node)[:2], origin=node.origin)
    fields = reader.table(node, ("host", "port", "private", "methods", "paths"))
    if "host" not in fields:
        raise Mistake(node.origin, "the entry has no `host`", "write HOST:PORT or {host: HOST, port: PORT}")
    host, port, has_port = _host_and_port(fields["host"])
    if "port" in fields:
        if has_port:
            raise Mistake(fields["port"].origin, "`host` has a port already", "give the port once")
        port = values.integer(fields["port"], 1, 65535)

    def listed(key: str, check: Callable[[str], str], what: str) -> tuple[str, ...] | None:
        return reader.items(fields[key], lambda item: _checked(check, item, what)) if key in fields else None

    methods = listed("methods", hosts.check_method, "a method, such as GET")
    paths = listed("paths", hosts.check_path_pattern, "a path, such as /v1/*")
    private = "private" in fields and values.boolean(fields["private"])
    return Destination(host, port, private, methods, paths, node.origin)


def credential_fields(reader: Reader, key: Scalar, node: Node) -> dict[str, Any] | None:
    """The fields of `Credential` that were written, or None for `false`, which withdraws it."""
    if _STEERING_NAME.fullmatch(name := values.variable_name(key)):
        message = f"{name} steers the runtime, so it cannot hold a credential"
        raise Mistake(key.origin, message, "choose a name such as SERVICE_TOKEN", NOT_ALLOWLISTED)
    if values.as_boolean(node) is False:
        return None
    suggestion = "write {host: api.example.com} or {expose: true}; the value comes from secrets= or --secret"
    if not isinstance(node, Table):
        raise Mistake(key.origin, f"{name} needs a mapping", suggestion)
    written = reader.table(node, ("host", "header", "format", "expose"))
    expose = "expose" in written and values.boolean(written.pop("expose"))
    if expose and written:
        message = f"an exposed credential goes wherever the tool sends it, so `{min(written)}` has no effect"
        raise Mistake(key.origin, message, suggestion)
    fields: dict[str, Any] = {"expose": expose, "origin": key.origin}
    if expose:
        return fields
    if "host" not in written:
        raise Mistake(key.origin, f"{name} needs `host` or `expose: true`", suggestion)
    fields["host"], _, has_port = _host_and_port(written["host"])
    if has_port:
        raise Mistake(written["host"].origin, "a credential's host has no port", "give it in `network.allow`")
    if "header" in written:
        fields["header"] = header = values.text(written["header"], "a header's name")
        if not hosts.TOKEN.fullmatch(header) or header.lower() in _FRAMING_HEADERS:
            raise values.expected(
                "a header that can carry a secret", written["header"], "write X-Api-Key or so"
            )
    if "format" in written:
        form = written["format"]
        if not isinstance(form, Scalar) or not re.fullmatch(r"(?! )[ -z|~]*\{\}[ -z|~]*(?<! )", form.text):
            raise values.expected(
                "ASCII text with one {} for the secret", form, 'write "Bearer {}", in quotes'
            )
        fields["format"] = form.text
    return fields


def syscall(reader: Reader, node: Node) -> SyscallRule:
    fields = reader.table(node, ("name", "args")) if isinstance(node, Table) else {"name": node}
    example = "{name: socket, args: {0: 16}}"
    if "name" not in fields:
        raise Mistake(node.origin, "the entry has no `name`", f"write {example}")
    name = values.text(fields["name"], "a system call")
    if not re.fullmatch(r"@[a-z][a-z0-9_-]*|[a-z_][a-z0-9_]*", name):
        raise values.expected(
            "a system call or @group", fields["name"], 'write it in lower case: mkdir, "@name"'
        )
    if "args" not in fields:
        return SyscallRule(name, origin=node.origin)
    tests = {
        values.integer(key, 0, 5): value for key, value in reader.pairs(fields["args"], f"write {example}")
    }
    if not isinstance(fields["args"], Table) or not 0 < len(tests) == len(fields["args"].entries):
        raise Mistake(fields["args"].origin, "`args` needs one condition an argument", f"write {example}")
    return SyscallRule(name, tuple(values.condition(i, tests[i]) for i in sorted(tests)), node.origin)
