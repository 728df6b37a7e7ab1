"""Reads lists, mappings, and the entries with keys of their own: destinations, credentials, system calls."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import attrs

from . import hosts, values
from .document import ListNode, MappingNode, Node, ScalarNode, is_blank
from .keys import DOCUMENT_KEYS, KEYS
from .model import Destination, SyscallRule
from .problems import NOT_ALLOWLISTED, UNBOUNDED, Mistake, Problems, closest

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


@attrs.frozen
class CollectionReader:
    """A reader of lists and mappings, which notes each bad entry in `problems` and goes on."""

    problems: Problems

    def pairs(self, node: Node, suggestion: str) -> list[tuple[ScalarNode, Node]]:
        """The entries of a mapping, less the repeated ones."""
        found: dict[str, tuple[ScalarNode, Node]] = {}
        with self.problems.noting():
            if not isinstance(node, MappingNode) and not is_blank(node):
                raise values.expected("a mapping", node, suggestion)
        for key, value in node.entries if isinstance(node, MappingNode) else ():
            if key.text == "<<":
                self.problems.add(key.origin, "YAML 1.2 has no merge key", "share settings with `extends`")
            elif key.text in found:
                first = found[key.text][0].origin
                self.problems.add(key.origin, f"{key.text!r} is repeated", f"join it with the one at {first}")
            else:
                found[key.text] = key, value
        return list(found.values())

    def table(self, node: Node, known: Collection[str]) -> dict[str, Node]:
        """The entries of a mapping whose keys are fixed."""
        found = {}
        for key, value in self.pairs(node, f"write KEY: VALUE under it; the keys are {', '.join(known)}"):
            if key.text in known:
                found[key.text] = value
            else:
                self.problems.add(key.origin, f"unknown key {values.describe(key)}", _advice(key.text, known))
        return found

    def items(self, node: Node, read: Callable[[Node], T]) -> tuple[T, ...]:
        if not isinstance(node, ListNode) and not is_blank(node):
            single = isinstance(node, ScalarNode) and re.fullmatch(r"[^-\s\"][^\s\"]{0,80}", node.text)
            suggestion = (
                f'write ["{single[0]}"]' if single else "write [a, b], or a dash and a space before each"
            )
            raise values.expected("a list", node, suggestion)
        found = []
        for item in node.items if isinstance(node, ListNode) else ():
            with self.problems.noting():
                found.append(read(item))
        return tuple(dict.fromkeys(found))


def _advice(key: str, known: Collection[str]) -> str:
    if ":" in key:
        return "put a space after the colon"
    if key in KEYS and "." in key:
        return "write {}: {{{}: ...}}".format(*key.split("."))
    if homes := [dotted.partition(".")[0] for dotted in KEYS if dotted.endswith(f".{key}")]:
        return f"it belongs under {' or '.join(f'`{home}`' for home in homes)}; check the indentation"
    if key in DOCUMENT_KEYS:
        return "it belongs at the top level; check the indentation"
    match = closest(key, known)
    return f"did you mean `{match}`?" if match else f"the keys here are {', '.join(known)}"


def refuse_everything(node: Node) -> None:
    if isinstance(node, ScalarNode) and re.fullmatch(
        r"true|yes|on|all|any|\*+|.*/0", node.text, re.IGNORECASE
    ):
        raise Mistake(node.origin, "a policy cannot allow the whole network", _LIST_HOSTS, UNBOUNDED)


def has_destinations(node: Node) -> bool:
    """Whether the value of `network` is a mapping, as opposed to `false`."""
    for item in node.items if isinstance(node, ListNode) else [node]:
        refuse_everything(item)
    if not isinstance(node, MappingNode) and values.as_boolean(node) is None:
        raise values.expected("false or a mapping", node, f"write false, or {_LIST_HOSTS}")
    return isinstance(node, MappingNode)


def _checked(check: Callable[[str], T], node: Node, what: str) -> T:
    return values.checked(check, values.text(node, what), node, f"write {what}")


def _host_and_port(node: Node) -> tuple[str, int, bool]:
    """Read a host and its port, and whether the port was written."""
    refuse_everything(node)
    host, port = _checked(hosts.parse_destination, node, "a host, such as api.example.com")
    return host, port, bool(re.fullmatch(r"(\[.*\]|[^:]*):\d+", values.text(node, "a host")))


def destination(reader: CollectionReader, node: Node) -> Destination:
    if not isinstance(node, MappingNode):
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


def credential_fields(reader: CollectionReader, key: ScalarNode, node: Node) -> dict[str, Any] | None:
    """The fields of `Credential` that were written, or None for `false`, which withdraws it."""
    if _STEERING_NAME.fullmatch(name := values.variable_name(key)):
        message = f"{name} steers the runtime, so it cannot hold a credential"
        raise Mistake(key.origin, message, "choose a name such as SERVICE_TOKEN", NOT_ALLOWLISTED)
    if values.as_boolean(node) is False:
        return None
    suggestion = "write {host: api.example.com} or {expose: true}; the value comes from secrets= or --secret"
    if not isinstance(node, MappingNode):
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
        if not isinstance(form, ScalarNode) or not re.fullmatch(
            r"(?! )[ -z|~]*\{\}[ -z|~]*(?<! )", form.text
        ):
            raise values.expected(
                "ASCII text with one {} for the secret", form, 'write "Bearer {}", in quotes'
            )
        fields["format"] = form.text
    return fields


def syscall(reader: CollectionReader, node: Node) -> SyscallRule:
    fields = reader.table(node, ("name", "args")) if isinstance(node, MappingNode) else {"name": node}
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
    if not isinstance(fields["args"], MappingNode) or not 0 < len(tests) == len(fields["args"].entries):
        raise Mistake(fields["args"].origin, "`args` needs one condition an argument", f"write {example}")
    return SyscallRule(name, tuple(values.condition(i, tests[i]) for i in sorted(tests)), node.origin)
