"""Placeholders for the worker, and the real values for the request's headers."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Mapping, Sequence

from ..errors import CallRefused
from ..policy.language.model import Credential

Headers = list[tuple[bytes, bytes]]

_LONGEST_SECRET = 64 << 10


def placeholder(name: str) -> str:
    return f"cavetrio-{name}-placeholder"


def resolve_secrets(credentials: Iterable[Credential], supplied: Mapping[str, str]) -> dict[str, str]:
    """The values of these credentials and no others. No error quotes a value."""
    secrets = {}
    for credential in credentials:
        name = credential.name
        value = supplied.get(name)
        if value is None or value == "":
            raise CallRefused(
                "cave_sandbox_credential_missing",
                f"the credential {name} ({credential.origin}) has no value",
                f'pass secrets={{"{name}": ...}}, or set ${name} and pass --secret {name}',
            )
        if fault := _fault(credential, value):
            raise CallRefused(
                "cave_sandbox_credential_invalid",
                f"the value of the credential {name} {fault}",
                "pass the secret alone, as a str; if it comes from a file, strip the line ending and any BOM",
            )
        secrets[name] = value
    return secrets


def _fault(credential: Credential, value: object) -> str | None:
    if not isinstance(value, str):
        return f"is of type {type(value).__name__}"
    if len(value) > _LONGEST_SECRET:
        return f"is longer than {_LONGEST_SECRET} characters"
    if any(character == "\0" or "\ud800" <= character <= "\udfff" for character in value):
        return "holds a NUL character or is not valid Unicode"
    if credential.host is not None and (not value.isprintable() or value != value.strip()):
        return "cannot go in a header: it has a line break, a control character or a space at one end"
    return None


def holds_placeholder(headers: Headers, credential: Credential) -> bool:
    mark = placeholder(credential.name).encode()
    return any(mark in (_basic_pair(value) or value) for _, value in headers)


def inject(headers: Headers, credentials: Sequence[Credential], secrets: Mapping[str, str]) -> Headers:
    """Sets each credential's header. Whatever else the tool wrote there is dropped."""
    for header in dict.fromkeys(credential.header.lower().encode() for credential in credentials):
        candidates = [each for each in credentials if each.header.lower().encode() == header]
        written = next(((name, value) for name, value in headers if name.lower() == header), (header, b""))
        named = [each for each in candidates if holds_placeholder([written], each)]
        chosen = (named or candidates)[0]
        pair = _basic_pair(written[1])
        if named and pair:
            value = _basic(_fill(pair, named, secrets))
        elif named and chosen.format == "{}":
            value = _fill(written[1], named, secrets)
        elif chosen.format.lower().startswith("basic ") and ":" in chosen.format + secrets[chosen.name]:
            value = _basic(chosen.format[6:].replace("{}", secrets[chosen.name]).encode())
        else:
            value = chosen.format.replace("{}", secrets[chosen.name]).encode()
        headers = with_header(headers, chosen.header.encode(), value)
    return headers


def with_header(headers: Headers, name: bytes, value: bytes) -> Headers:
    """Sets a header, in the place and the letter case of the first that has this name."""
    at = next((at for at, each in enumerate(headers) if each[0].lower() == name.lower()), None)
    if at is None:
        return [*headers, (name, value)]
    rest = (each for each in headers[at:] if each[0].lower() != name.lower())
    return [*headers[:at], (headers[at][0], value), *rest]


def _fill(text: bytes, credentials: Iterable[Credential], secrets: Mapping[str, str]) -> bytes:
    for credential in credentials:
        # Once only: a header full of placeholders must not grow by the secret's length for each.
        text = text.replace(placeholder(credential.name).encode(), secrets[credential.name].encode(), 1)
    return text


def _basic(pair: bytes) -> bytes:
    return b"Basic " + base64.b64encode(pair)


def _basic_pair(value: bytes) -> bytes | None:
    scheme, _, encoded = value.partition(b" ")
    try:
        return base64.b64decode(encoded.strip(), validate=True) if scheme.lower() == b"basic" else None
    except ValueError:
        return None
