"""The files and variables that make a worker's programs trust a bundle of certificates. No I/O."""

from __future__ import annotations

import base64
import hashlib
import re
import struct

BUNDLE = "/etc/cavetrio-trust.pem"
_JAVA_STORE = "/etc/cavetrio-trust.jks"
_WGET_SETTINGS = "/etc/cavetrio-wgetrc"
_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
)
VARIABLES = dict.fromkeys(_BUNDLE_VARIABLES, BUNDLE) | {
    "SYSTEM_WGETRC": _WGET_SETTINGS,
    "JAVA_TOOL_OPTIONS": f"-Djavax.net.ssl.trustStore={_JAVA_STORE}",
}

# Not OpenSSL's TRUSTED CERTIFICATE, whose limits on use Java would not heed.
_PLAIN_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]+)")
_JKS_MAGIC, _JKS_VERSION, _JKS_TRUSTED_CERTIFICATE = 0xFEEDFEED, 2, 2
# Given a password, Java checks the store against a digest of it and a fixed phrase. This is its usual one.
_JKS_SALT = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"


def files(bundle: bytes) -> dict[str, bytes]:
    return {
        BUNDLE: bundle,
        _JAVA_STORE: _java_store(bundle),
        _WGET_SETTINGS: f"ca_certificate = {BUNDLE}\n".encode(),
    }


def _java_store(bundle: bytes) -> bytes:
    """In the JKS format, which every Java reads. Unlike PKCS #12, it needs no certificate to be parsed."""
    certificates = [base64.b64decode(text) for text in _PLAIN_CERTIFICATE.findall(bundle)]
    parts = [struct.pack("!III", _JKS_MAGIC, _JKS_VERSION, len(certificates))]
    for number, certificate in enumerate(certificates):
        # The kind of entry, its alias, its date, the kind of certificate, and that.
        fields = (_JKS_TRUSTED_CERTIFICATE, 8, b"%08d" % number, 0, 5, b"X.509", len(certificate))
        parts += struct.pack("!IH8sQH5sI", *fields), certificate
    store = b"".join(parts)
    return store + hashlib.sha1(_JKS_SALT + store, usedforsecurity=False).digest()
