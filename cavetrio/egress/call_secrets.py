"""Which of a call's secrets go to a host, and what keeps them out of that host's answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ..policy.language.hosts import host_matches
from ..policy.language.model import Credential
from .dial import Route
from .redact import Redactor, cannot_be_hidden


class CallSecrets:
    """One call's credentials and their values. `note_masking` reports that an answer held one."""

    def __init__(
        self, credentials: Sequence[Credential], values: Mapping[str, str], note_masking: Callable[[], None]
    ) -> None:
        self.values = values
        self.note_masking = note_masking
        self._credentials = credentials
        self._redactors: dict[str | None, Redactor] = {}

    def credentials_for(self, host: str) -> list[Credential]:
        return [each for each in self._credentials if each.host and host_matches(each.host, host)]

    def redactor_for(self, route: Route) -> Redactor | None:
        """What masks the secrets that the worker must not see. None where no secret is sent.

        It does not matter whether this request carries one, since a server can repeat an earlier request's.
        """
        token = route.upstream.token if route.upstream and route.forwarded else None
        if not (token or self.credentials_for(route.host)):
            return None
        if token not in self._redactors:
            hidden = [self.values[each.name] for each in self._credentials if not each.expose]
            sent = [secret for secret in hidden if not cannot_be_hidden(secret)]
            self._redactors[token] = Redactor([*sent, token or ""])
        return self._redactors[token] if self._redactors[token].forms else None
