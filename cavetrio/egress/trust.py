"""The roots that the host trusts, and the TLS contexts on either side of an opened connection."""

from __future__ import annotations

import base64
import re
import ssl
from collections.abc import Mapping
from pathlib import Path

from .. import loops
from ..errors import IsolationError

_CERTIFICATE = re.compile(rb"-----BEGIN ((?:TRUSTED )?CERTIFICATE)-----([\w+/=\s]+)-----END \1-----")
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_MOST_CONTEXTS = 256


class Trust:
    """One plan's trusted roots and TLS contexts.

    Making one reads files and, with `intercepts`, makes keys: do it on a thread.
    """

    def __init__(self, environment: Mapping[str, str], *, intercepts: bool) -> None:
        own_roots = environment.get("SSL_CERT_FILE")
        system = (ssl.get_default_verify_paths().openssl_cafile, *_SYSTEM_BUNDLES)
        self._file = own_roots or next((path for path in system if Path(path).is_file()), None)
        self._folder = environment.get("SSL_CERT_DIR")
        self._verifying: ssl.SSLContext | None = None
        self._serving: dict[str, ssl.SSLContext] = {}
        self._threads = loops.Semaphore(2)
        self.bundle: bytes | None = None
        try:
            if own_roots or intercepts:
                self.bundle = _certificates(self._file) if self._file else b""
            if intercepts:
                self._verifying = self._load_roots()
        except (OSError, ValueError) as error:
            raise IsolationError(
                "cave_sandbox_trust_roots_invalid",
                f"the certificates in {self._file} cannot be used: {error}",
                "point SSL_CERT_FILE at a file of PEM certificates, or unset it",
            ) from None
        if intercepts:
            from .authority import Authority  # cryptography is slow to import

            self._authority = Authority()
            self.bundle = (self.bundle or b"") + self._authority.certificate

    async def verifying_context(self) -> ssl.SSLContext:
        if self._verifying is None:
            self._verifying = await loops.in_limited_thread(self._threads, self._load_roots)
        return self._verifying

    async def serving_context(self, host: str) -> ssl.SSLContext:
        if host not in self._serving:
            context = await loops.in_limited_thread(self._threads, lambda: self._authority.context_for(host))
            if len(self._serving) >= _MOST_CONTEXTS:
                self._serving.clear()
            self._serving[host] = context
        return self._serving[host]

    def _load_roots(self) -> ssl.SSLContext:
        # Not create_default_context, which obeys SSLKEYLOGFILE and would write the keys to disk.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self._file or self._folder:
            context.load_verify_locations(self._file, self._folder or None)
        context.set_alpn_protocols(["http/1.1"])
        return context


def _certificates(path: str) -> bytes:
    """The certificates alone: workers read the result, and such a file may also hold a private key."""
    found = []
    for match in _CERTIFICATE.finditer(Path(path).read_bytes()):
        base64.b64decode(match[2])  # one that is damaged would spoil the others
        found.append(match[0] + b"\n")
    if not found:
        raise ValueError("none is in PEM form")
    return b"".join(found).replace(b"\r", b"")
