"""Finds rules that load, and yet do not do what their writer most likely meant."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from ..compiling.toolchain_grants import OUT_OF_REACH, listed_toolchains, software_for, why_untrusted
from ..language.document import ListNode, is_blank
from ..language.hosts import host_matches
from ..language.keys import KEYS, RESTRICTIONS
from ..language.loader import Policy
from ..language.model import Credential, Destination, Origin, Rules
from ..language.reader import Section
from ..syscalls.clauses import calls_named
from .ceiling import widenings

Finding = tuple[Origin, str, str]  # with a message and a suggestion

_PLAIN_HTTP = 80


def idle_rules(policy: Policy) -> Iterator[Finding]:
    found = [
        finding
        for section, inherited in _with_inherited(policy)
        for key in section.written
        if KEYS[key].is_collection
        for finding in _in_key(key, section, inherited)
    ]
    yield from found
    warned = {origin for origin, _, _ in found if origin.line}
    yield from (finding for finding in _lifted_limits(policy) if finding[0] not in warned)
    yield from _unused_credentials(policy)
    yield from _untrusted_toolchains(policy)
    for rules in policy.sections().values():
        for rule in rules.allow_syscalls:
            if (calls := calls_named(rule.name)) and all(call.standing != "off" for call in calls):
                message = f"{rule.name} is on the default allowlist, so this neither adds nor narrows"
                yield rule.origin, message, "remove it; `syscalls.deny` takes calls off the allowlist"


def _with_inherited(policy: Policy) -> Iterator[tuple[Section, Rules]]:
    """Each written section, and the policy's own top level, with the rules that it is merged over."""
    if len(policy.layers) < 2:
        return
    *extended, own = policy.layers
    rules = Rules()
    for layer in extended:
        rules = layer.base.apply(rules)
    yield own.base, rules
    merged: dict[str, Rules] = {}
    for layer in policy.layers[1:]:
        named = {f"tools.{name}": section for name, section in layer.tools.items()}
        for name, section in {"commands": layer.commands, "sessions": layer.sessions, **named}.items():
            yield section, (inherited := merged.get(name, policy.base))
            merged[name] = section.apply(inherited)


def _in_key(key: str, section: Section, inherited: Rules) -> Iterator[Finding]:
    node, field = section.written[key], KEYS[key].field
    held, after = getattr(inherited, field), section.apply(inherited)
    if key in RESTRICTIONS:
        if held and isinstance(node, ListNode) and not node.items:
            yield node.origin, f"an empty `{key}` lifts none of the inherited rules", "remove it"
    elif is_blank(node):
        if held:
            nothing = "{}" if KEYS[key].kind in ("credentials", "variables") else "[]"
            message = f"`{key}` has nothing under it, so it keeps all that is inherited"
            yield node.origin, message, f"write {nothing} to allow nothing, or remove it"
    elif key in section.emptied | section.replacing:
        if key == "filesystem.read" and after.write and "filesystem.write" not in section.written:
            message = f"this leaves {after.write[0].value} readable, since an inherited write grant covers it"
            yield node.origin, message, "narrow `filesystem.write` here too"
    elif isinstance(node, ListNode):
        listed = getattr(section.apply(Rules()), field)
        idle = _covered(key, listed, inherited, after)
        limiting = [each for each in idle if _limits_requests(each)]
        if idle and (limiting or len(idle) == len(listed)):
            message = f"this narrows nothing: `{key}` adds to the inherited rules, which allow it already"
            suggestion = "write {only: [...]} to allow no more than these"
            if key == "filesystem.read" and not _covered(key, listed, Rules(read=held), Rules()):
                suggestion = "it stays writable; narrow `filesystem.write` with [] or {only: [...]}"
            yield (limiting or idle)[0].origin, message, suggestion


def _limits_requests(entry: object) -> bool:
    return isinstance(entry, Destination) and (entry.methods is not None or entry.paths is not None)


def _covered(key: str, listed: tuple[Any, ...], inherited: Rules, after: Rules) -> list[Any]:
    """Those of the listed entries that add nothing to what is inherited."""
    field = KEYS[key].field
    if not isinstance(held := getattr(inherited, field), tuple):
        return []  # a list replaces true, false and auto
    kept: dict[str, Any] = {field: held}
    before = Rules(**kept)
    if key == "filesystem.read":
        before = attrs.evolve(before, write=tuple(rule for rule in inherited.write if rule in after.write))
    added: dict[str, Any] = {field: (*held, *listed)}
    wanted = attrs.evolve(before, **added)
    ours, theirs = (Policy(each, each, each, {}, {}, ()) for each in (wanted, before))
    new = {widening.origin for widening in widenings(ours, theirs)}
    return [entry for entry in listed if entry.origin not in new] if held or before.write else []


def _lifted_limits(policy: Policy) -> Iterator[Finding]:
    """Find the entries whose `methods` or `paths` a wider entry of the same file makes useless everywhere."""
    lifting: dict[tuple[Destination, Origin], Destination | None] = {}
    for network in {id(rules.network): rules.network for rules in policy.sections().values()}.values():
        for entry in filter(_limits_requests, network):
            wider = next((other for other in network if _lifts(other, entry)), None)
            lifting[entry, entry.origin] = lifting.get((entry, entry.origin), wider) and wider
    for (_, origin), wider in lifting.items():
        if wider:
            message = f"this narrows nothing: the entry at {wider.origin} allows these requests and more"
            yield origin, message, "a request passes if any entry allows it; remove the wider one, or this"


def _lifts(other: Destination, entry: Destination) -> bool:
    if other.origin.file != entry.origin.file or not host_matches(other.host, entry.host):
        return False
    is_covered = _covered("network.allow", (entry,), Rules(network=(other,)), Rules())
    return bool(is_covered) and not _covered("network.allow", (other,), Rules(network=(entry,)), Rules())


def _untrusted_toolchains(policy: Policy) -> Iterator[Finding]:
    sections = policy.sections().values()
    software = software_for(sections)
    for rule in dict.fromkeys(rule for rules in sections for rule in listed_toolchains(rules)):
        for each in software.installations(rule.value):
            if each.changeable_by:
                yield rule.origin, f"a toolchain is left out: {why_untrusted(each)}", OUT_OF_REACH


def _unused_credentials(policy: Policy) -> Iterator[Finding]:
    """Find the credentials whose host is listed for TLS in none of the sections that hold them."""
    ports: dict[tuple[Credential, Origin], set[int]] = {}
    for rules in policy.sections().values():
        for credential in rules.credentials:
            if host := credential.host:
                ports.setdefault((credential, credential.origin), set()).update(
                    entry.port
                    for entry in rules.network
                    if host_matches(host, entry.host) or host_matches(entry.host, host)
                )
    for (credential, origin), listed in ports.items():
        unsent = f"{credential.name} is never sent, since `network.allow`"
        if not listed:
            message = f"{unsent} does not list {credential.host}"
            yield origin, message, "a credential grants no network; list its host, or remove it"
        elif listed == {_PLAIN_HTTP}:
            message = f"{unsent} lists {credential.host} only for plain HTTP, on port {_PLAIN_HTTP}"
            yield origin, message, "a credential is sent only over TLS; list its host without a port"
