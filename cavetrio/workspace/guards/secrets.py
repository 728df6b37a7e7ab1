"""Decides which files with a secret's name hold none of the user's secrets, and so need not be hidden."""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from ...linux.statx import status_of
from . import files, ledger
from .entries import Entry, EntryKey
from .files import NameInFolder
from .history import History

if TYPE_CHECKING:
    from ...wire.blueprint import Identity

_CLAIM_SECONDS = 0.5  # the longest wait for the system call that a claim announces
_CLOSING_SECONDS = 0.02
_MOST_CLAIMS = 64  # at one time; each holds a descriptor
_STAYS_SECRET = "secret"
# A setting that holds a login, unless its value comes from a variable; or a login or a token in an address.
_NPM_LOGIN = re.compile(
    rb"""(?:auth|token|password|secret|key|otp)["']?(?:\[\])?[ \t]*=[ \t]*+"""
    rb"""(?!(?:["']?\$\{\w+\??\}["']?|true|false)\s*$)"""
    rb"""|://[^/\s]*@|(?=[\w+=-]{20})[\w+=-]*\d|\0""",
    re.IGNORECASE | re.MULTILINE,
)


class WriteClaim:
    """A call's notice, given before its system call, that it will write a file with a secret's name."""

    def __init__(self, path: str, source: str | None) -> None:
        """`source` is what it moves or links there. Without one, it makes or opens the file."""
        self.name = NameInFolder(path)
        self._expiry = time.monotonic() + _CLAIM_SECONDS
        present, coming = self.name.status(), status_of(source) if source else None
        self._replaced = present.identity if present and source else None
        self.identity = coming.identity if coming else present.identity if present and not source else None
        self.writers = 1  # how many of the call's openings of the file are not yet closed
        self._all_closed: float | None = None
        self._before = None if source else self.name.read()

    def note_closed(self) -> None:
        self.writers -= 1
        if self.writers <= 0:
            self._all_closed = self._all_closed or time.monotonic()

    def advance(self, *, is_quiet: bool) -> bool:
        """Note the file as the call's own once it has been written. True when the claim is over."""
        has_expired = is_quiet or time.monotonic() > self._expiry
        found = self.name.status()
        if found is None or found.identity == self._replaced:
            return has_expired
        if found.identity != (self.identity or found.identity):
            return True  # the user has saved over it
        self.identity = found.identity
        if stat.S_ISDIR(found.mode):
            ledger.note_contents(found.identity, "own", b"")
            return True
        if self.name.is_being_written():
            # If the call still has it open, the close was the user's. The kernel reports one a little early.
            closed = self._all_closed
            return closed is not None and (is_quiet or time.monotonic() > closed + _CLOSING_SECONDS)
        if (contents := self.name.read()) is None or contents == self._before:
            return has_expired
        ledger.note_contents(found.identity, "own", contents.data)
        return bool(contents.data) or has_expired  # a new file is there just before it counts as open


# The claims of every guard in this process, since one folder may have several guards.
_claims: dict[EntryKey, WriteClaim] = {}
os.register_at_fork(after_in_child=_claims.clear)


class Secrets:
    """The verdicts on the entries that only a default hides.

    Each stays hidden until it is known to be public.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        self._own_claims: dict[EntryKey, WriteClaim] = {}
        self._verdicts: dict[Entry, bool] = {}  # whether each is shown
        self._claimed: set[Entry] = set()  # shown only while their claims last
        self._unsure: set[Entry] = set()  # hidden, until the history has been searched for them
        self._changing: set[Entry] = set()  # the same, but a write may be under way
        self._shown: dict[Identity, tuple[str, int]] = {}  # where each was shown, and a hash of its contents
        self._hidden: set[Identity] = set()

    def is_shown(self, entry: Entry) -> bool:
        return self._verdicts.get(entry, False)

    @property
    def is_waiting(self) -> bool:
        """Whether a claim needs another look soon."""
        return bool(self._own_claims or self._claimed)

    @property
    def is_settled(self) -> bool:
        return not (self._unsure or self._changing)

    def claim(self, path: str, source: str | None) -> None:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):  # the call's will fail too
            claim = WriteClaim(path, source)
            if (earlier := self._own_claims.get(claim.name.key)) and claim.name.is_being_written():
                claim.writers += earlier.writers
            self._end_claim(claim.name.key)
            if len(self._own_claims) >= _MOST_CLAIMS:
                self._end_claim(next(iter(self._own_claims)))
            _claims[claim.name.key] = self._own_claims[claim.name.key] = claim

    def note_closed(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if claim := self._own_claims.get(entry.seen.key):
                claim.note_closed()

    def _end_claim(self, key: EntryKey) -> None:
        if claim := self._own_claims.pop(key, None):
            claim.name.close()
            if _claims.get(key) is claim:
                del _claims[key]

    def close(self) -> None:
        for key in list(self._own_claims):
            self._end_claim(key)

    def review(self, entries: list[Entry] | None, modified: Iterable[Entry], *, is_quiet: bool) -> bool:
        """Judge what is new or modified, without the history. True if a verdict has changed.

        `entries` are all that there are, or None if they are the same as last time.
        """
        for key, claim in list(self._own_claims.items()):
            if claim.advance(is_quiet=is_quiet):
                self._end_claim(key)
        if entries is not None:
            self._verdicts = {entry: self._verdicts[entry] for entry in entries if entry in self._verdicts}
            for kept in (self._claimed, self._unsure, self._changing):
                kept.intersection_update(self._verdicts)
        new = [entry for entry in entries or () if entry not in self._verdicts]
        written = self._verdicts.keys() & modified
        self._changing |= {entry for entry in written if not self._verdicts[entry]}
        before = {entry: True for entry in (*self._claimed, *written) if self._verdicts[entry]}
        for entry in (*new, *before):
            self._decide(entry, self._is_plainly_public(entry, by_a_call=not is_quiet))
        self._unsure |= {entry for entry in new if not self._verdicts[entry]}
        self._changing |= (hidden := {entry for entry in before if not self._verdicts[entry]})
        return bool(new or hidden)

    def reconsider(self, top: str) -> None:
        """Have the entries of the work tree at `top` judged again, as the user's commits have changed."""
        inside = (entry for entry in self._verdicts if entry.path.startswith(top))
        self._changing |= {e for e in inside if not self._verdicts[e] or e.seen.identity in self._shown}

    def search_history(self, *, between_calls: bool) -> bool:
        """Judge the undecided entries by Git's history. True if a verdict has changed.

        A file that the user may be halfway through saving waits for the next call.
        """
        entries, self._unsure = self._unsure, set()
        if between_calls:
            entries, self._changing = entries | self._changing, set()
        before = {entry: self.is_shown(entry) for entry in entries}
        for entry in sorted(entries, key=lambda entry: entry.path):
            self._shown.pop(entry.seen.identity, None)
            contents = None if entry.seen.is_folder else files.read(entry.path)
            if contents and not contents.data and not between_calls:
                self._changing.add(entry)
            elif contents:
                is_public = self._is_plainly_public(entry, by_a_call=False) or _has_no_login(
                    entry, contents.data
                )
                if not is_public and (is_public := self._history.is_tracked(entry.path, contents)):
                    self._shown[entry.seen.identity] = entry.path, hash(contents.data)
                self._decide(entry, is_public)
            elif entry.seen.is_folder and not _is_in_a_home(entry):
                self._decide(entry, self._history.is_tracked(entry.path, None))
        return any(self.is_shown(entry) != was_shown for entry, was_shown in before.items())

    def forget_removed(self) -> None:
        """Forget the files that no longer exist.

        No folder may be moving, or a secret in it would be forgotten too.
        """
        present = {entry.seen.identity for entry in self._verdicts}
        self._hidden &= present
        self._shown = {identity: known for identity, known in self._shown.items() if identity in present}

    def _decide(self, entry: Entry, is_shown: bool) -> None:
        self._verdicts[entry] = is_shown
        (self._hidden.discard if is_shown else self._hidden.add)(entry.seen.identity)

    def _is_plainly_public(self, entry: Entry, *, by_a_call: bool) -> bool:
        identity = entry.seen.identity
        self._claimed.discard(entry)
        if entry.is_in_a_dependency:
            if identity in self._hidden:  # its folder has been moved there
                ledger.note(identity, _STAYS_SECRET)
            if _STAYS_SECRET not in ledger.facts(identity):
                return True
        claim = _claims.get(entry.seen.key)
        if claim and claim.identity in (None, identity):
            self._claimed.add(entry)
            return True
        if entry.symlink and is_own_symlink(entry.symlink.path):
            return True
        if entry.seen.is_folder:
            return ledger.has_contents(identity, "own", b"")
        if not (contents := files.read(entry.path)):
            return False
        path, digest = self._shown.get(identity, (None, None))
        if digest != hash(contents.data):
            return ledger.has_contents(identity, "own", contents.data) or (
                bool(contents.data) and _has_no_login(entry, contents.data)
            )
        if path != entry.path and by_a_call:  # the history does not have it at its new path
            ledger.note_contents(identity, "own", contents.data)
        return True


def is_own_symlink(path: str) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError), NameInFolder(path) as name:
        if (found := name.status()) and (contents := name.read()):
            return name.key in _claims or ledger.has_contents(found.identity, "own", contents.data)
    return False


def _has_no_login(entry: Entry, data: bytes) -> bool:
    """Whether it is an `.npmrc` without a login.

    No other secret's name is so often used for plain settings.
    """
    return entry.seen.key[1] == ".npmrc" and not entry.symlink and not _NPM_LOGIN.search(data)


def _is_in_a_home(entry: Entry) -> bool:
    """Whether it lies under a dot name in the user's home, where it is in use even if a commit has it."""
    return entry.path.startswith(os.path.realpath(os.path.expanduser("~")).rstrip("/") + "/.")
