"""A certificate authority that lives in memory, and that only one sandbox's workers trust."""

from __future__ import annotations

import datetime
import os
import ssl
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ..linux.processes import memory_file
from ..policy.language.hosts import is_address

_PEM = serialization.Encoding.PEM
_SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=True,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=True,
    encipher_only=False,
    decipher_only=False,
)


class Authority:
    """A signing key and its root certificate."""

    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        # A name of its own, as a sandbox inside another trusts two of these.
        self._name = _common_name(f"cavetrio sandbox {os.urandom(8).hex()}")
        self.certificate = self._sign(
            self._name,
            self._key,
            critical=[x509.BasicConstraints(ca=True, path_length=0), _SIGNS_CERTIFICATES],
            others=[],
        )

    def context_for(self, host: str) -> ssl.SSLContext:
        """A server's context, with a new certificate for a canonical host."""
        names = [x509.IPAddress(ip_address(host)) if is_address(host) else x509.DNSName(host)]
        if host == "127.0.0.1":
            names.append(x509.DNSName("localhost"))
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = self._sign(
            _common_name("cavetrio proxy"),
            key,
            critical=[x509.BasicConstraints(ca=False, path_length=None)],
            others=[
                x509.SubjectAlternativeName(names),
                x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
            ],
        )
        private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        # The ssl module loads keys only by path.
        with open(memory_file("certificate"), "wb", buffering=0) as file:
            file.write(private + certificate)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context

    def _sign(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        critical: list[x509.ExtensionType],
        others: list[x509.ExtensionType],
    ) -> bytes:
        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(days=1),
            not_valid_after=now + datetime.timedelta(days=3650),
        )
        identifiers = [  # strict verification, the default from Python 3.13, wants both
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ]
        for extension in (*critical, *others, *identifiers):
            builder = builder.add_extension(extension, critical=extension in critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _common_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])
