"""What the gateway needs of the user's environment and files: secrets, and whom to trust."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from pysb_kernel.policy.network import Secret

CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
#: Each names the authorities that some client trusts.
TRUST_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "AWS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
)

_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_HASHED_NAME = "[0-9a-f]" * 8 + ".[0-9]"


class MissingSecret(ValueError):
    """The host has no usable value for a secret of the profile."""


class Placeholders:
    """The random texts that stand for secrets in one worker."""

    def __init__(self, host_environ: Mapping[str, str]) -> None:
        self._environ = host_environ
        self._texts: dict[tuple[str, str], str] = {}

    def of(self, secret: Secret) -> str:
        self._value(secret)
        fresh = f"pysb-secret-{os.urandom(16).hex()}"
        return self._texts.setdefault((secret.name, secret.from_env), fresh)

    def with_values(self, secrets: Iterable[Secret]) -> list[tuple[str, str, str, str]]:
        """The name, variable, placeholder and value of each secret that has a value."""
        found = []
        for secret in secrets:
            with suppress(MissingSecret):
                found.append((secret.name, secret.from_env, self.of(secret), self._value(secret)))
        return found

    def _value(self, secret: Secret) -> str:
        value = self._environ.get(secret.from_env, "").strip()
        if not value:
            raise MissingSecret(
                f"The secret {secret.name} comes from the variable {secret.from_env}, which is "
                "not set. Set it where Jupyter or your program starts, then start again."
            )
        if not value.isprintable():
            raise MissingSecret(
                f"The secret {secret.name} cannot go in an HTTP header: the variable "
                f"{secret.from_env} holds a line break or another control character."
            )
        return value


def trusted_certificates(environ: Mapping[str, str]) -> bytes:
    """Those that OpenSSL trusts on the host, and those that its variables give to any client."""
    import ssl

    defaults = ssl.get_default_verify_paths()
    systems = [path for path in (defaults.openssl_cafile, *_SYSTEM_BUNDLES) if os.path.isfile(path)]
    named = [environ.get(name, "") for name in TRUST_VARIABLES]
    folders = (environ.get("SSL_CERT_DIR") or defaults.openssl_capath).split(":")
    places = (*([] if environ.get("SSL_CERT_FILE") else systems[:1]), *named, *folders)
    return _certificates_in(
        file
        for place in map(Path, filter(os.path.exists, places))
        for file in (sorted(place.glob(_HASHED_NAME)) if place.is_dir() else [place])
    )


def _certificates_in(files: Iterable[Path]) -> bytes:
    """Whatever else the files hold, such as a key, is left out."""
    found = []
    for file in files:
        with suppress(OSError):
            found += CERTIFICATE.findall(file.read_bytes())
    return b"".join(certificate + b"\n" for certificate in dict.fromkeys(found))
