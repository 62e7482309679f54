"""The real values of secrets, and the placeholders that stand for them in the worker."""

import base64
import binascii
import json
import threading
from collections.abc import Sequence
from urllib.parse import quote

from pysb_kernel.policy.network import Secret

_MAX_BASIC_FORMS = 256


class Secrets:
    def __init__(self) -> None:
        self._placeholders: dict[tuple[str, str], bytes] = {}
        self._values: dict[bytes, bytes] = {}
        self._basic: set[bytes] = set()
        self._lock = threading.Lock()
        #: Each spelling of a secret that a reply is searched for, longest first.
        self.spellings: tuple[bytes, ...] = ()

    def add(self, name: str, variable: str, placeholder: str, value: str) -> None:
        self._values[placeholder.encode()] = value.encode()
        self._placeholders[name, variable] = placeholder.encode()
        escaped = json.dumps(value)[1:-1]
        forms = (value, escaped, escaped.replace("/", "\\/"), quote(value), quote(value, ""))
        self._watch_for(*(form.encode() for form in forms))

    def pair(self, secret: Secret) -> tuple[bytes, bytes] | None:
        """Its placeholder and its value, unless the host has no value."""
        placeholder = self._placeholders.get((secret.name, secret.from_env))
        return (placeholder, self._values[placeholder]) if placeholder else None

    def swap(self, value: bytes, secrets: Sequence[Secret]) -> bytes:
        """Return a header's value with these secrets in place of their placeholders."""
        if (credentials := _basic_credentials(value)) is None:
            return self._replace(value, secrets)
        real = self._replace(credentials, secrets)
        if real == credentials:
            return value
        token = base64.b64encode(real)
        if token not in self._basic:
            if len(self._basic) >= _MAX_BASIC_FORMS:
                return value  # One more could not be masked at a bounded cost.
            self._watch_for(token.rstrip(b"="))
            self._basic.add(token)
        return value[:6] + token

    def is_in(self, value: bytes, secrets: Sequence[Secret]) -> bool:
        """Whether a header's value has the placeholder of one of these secrets."""
        text = _basic_credentials(value) or value
        return self._replace(text, secrets) != text

    def _replace(self, text: bytes, secrets: Sequence[Secret]) -> bytes:
        for secret in secrets:
            if not secret.sign and (pair := self.pair(secret)):
                text = text.replace(*pair)
        return text

    def _watch_for(self, *spellings: bytes) -> None:
        with self._lock:
            self.spellings = tuple(sorted({*self.spellings, *spellings}, key=len, reverse=True))


def _basic_credentials(value: bytes) -> bytes | None:
    if value[:6].lower() != b"basic ":
        return None
    try:
        return base64.b64decode(value[6:].strip(), validate=True)
    except binascii.Error:
        return None
