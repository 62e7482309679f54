"""The worker's certificate authority, and the host's trust in real servers."""

import encodings.idna  # noqa: F401  `ssl` would load it late, when system libraries are closed.
import hashlib
import ssl
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from pysb_kernel.policy import network_hosts as hosts
from pysb_providers.linux.libc import memfd_create

_PEM = serialization.Encoding.PEM


class Certificates:
    """One seed always gives the same authority. `trusted` has the host's certificates as PEM."""

    def __init__(self, seed: bytes, trusted: str) -> None:
        self._trusted = trusted
        self._key = ec.derive_private_key(int.from_bytes(seed), ec.SECP256R1())
        title = f"pysb-kernel gateway {hashlib.sha256(seed).hexdigest()[:16]}"
        self._name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, title)])
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        self.authority = (
            self._draft(self._name, self._key)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
            .sign(self._key, hashes.SHA256())
            .public_bytes(_PEM)
        )
        self.facing_client = lru_cache(maxsize=256)(self._facing_client)
        self.facing_server = cache(self._facing_server)

    def _facing_server(self, alpn: str, verify: bool) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if not verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif self._trusted:
            context.load_verify_locations(cadata=self._trusted)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.set_alpn_protocols([alpn])
        return context

    def _facing_client(self, names: frozenset[str], alpn: str) -> ssl.SSLContext:
        key = ec.generate_private_key(ec.SECP256R1())
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        subject = x509.Name([x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, "pysb-kernel")])
        leaf = (
            self._draft(subject, key)
            .add_extension(x509.SubjectAlternativeName(map(_general_name, names)), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
            .add_extension(issuer, critical=False)
            .sign(self._key, hashes.SHA256())
        )
        private = key.private_bytes(
            _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols([alpn])
        # `ssl` loads keys only by path, and this one must touch no disk.
        with open(memfd_create("leaf"), "wb", buffering=0) as file:
            file.write(private + leaf.public_bytes(_PEM))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context

    def _draft(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey
    ) -> x509.CertificateBuilder:
        now = datetime.now(UTC)
        return x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),
            not_valid_after=now + timedelta(days=365),
        ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)


def _general_name(host: str) -> x509.GeneralName:
    address = hosts.parse_address(host)
    return x509.DNSName(host) if address is None else x509.IPAddress(address)
