"""The real values of secrets, and the placeholders that stand for them in the worker."""

import base64
import binascii
import json
import re
import threading
from collections.abc import Iterable, Sequence
from urllib.parse import quote, quote_plus

from pysb_kernel.gateway.http_messages import BadMessage
from pysb_kernel.policy.network import Secret

_MAX_BASIC_FORMS = 256


class Secrets:
    def __init__(self) -> None:
        self._placeholders: dict[tuple[str, str], bytes] = {}
        self._values: dict[bytes, bytes] = {}
        self._basic: set[tuple[bytes, bytes]] = set()
        self._lock = threading.Lock()
        #: By placeholder.
        self._spellings: dict[bytes, tuple[bytes, ...]] = {}

    def add(self, name: str, variable: str, placeholder: str, value: str) -> None:
        self._values[placeholder.encode()] = value.encode()
        self._watch_for(value, placeholder.encode())
        self._placeholders[name, variable] = placeholder.encode()

    def pair(self, secret: Secret) -> tuple[bytes, bytes] | None:
        """Its placeholder and its value, unless the host has no value."""
        placeholder = self._placeholders.get((secret.name, secret.from_env))
        return (placeholder, self._values[placeholder]) if placeholder else None

    def spellings(self, secrets: Iterable[Secret]) -> tuple[bytes, ...]:
        """Each form of these secrets that a reply is searched for."""
        pairs = filter(None, map(self.pair, secrets))
        return tuple(form for placeholder, _ in pairs for form in self._spellings[placeholder])

    def swap(self, value: bytes, secrets: Sequence[Secret]) -> bytes:
        """Return a header's value with these secrets in place of their placeholders."""
        if (credentials := _basic_credentials(value)) is None:
            return self._replace(value, secrets)
        real = self._replace(credentials, secrets)
        if real == credentials:
            return value
        token = base64.b64encode(real)
        if (credentials, token) not in self._basic:
            if len(self._basic) >= _MAX_BASIC_FORMS:  # Each is searched for in every reply.
                raise BadMessage(
                    f"secrets have gone in {_MAX_BASIC_FORMS} different Basic logins already, and "
                    "no more can be masked until the kernel restarts"
                )
            for placeholder in list(self._values):
                if placeholder in credentials:
                    self._watch_for(token.rstrip(b"=").decode(), placeholder)
            self._basic.add((credentials, token))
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

    def _watch_for(self, value: str, placeholder: bytes) -> None:
        with self._lock:
            known = self._spellings.get(placeholder, ())
            self._spellings[placeholder] = tuple(sorted({*known, *spellings_of(value)}))


def spellings_of(value: str) -> tuple[bytes, ...]:
    """As it is, and as the usual libraries write it in JSON and in URLs."""
    in_json = {json.dumps(value, ensure_ascii=only)[1:-1] for only in (True, False)}
    in_urls = {quote(value), quote(value, ""), quote_plus(value)}
    plain = json.dumps(value, ensure_ascii=False)[1:-1]
    forms = {
        value,
        *in_json,
        *(form.replace("/", "\\/") for form in in_json),  # PHP
        re.sub("[&<>]", lambda found: f"\\u{ord(found[0]):04x}", plain),  # Go
        re.sub(r"""["&'+<>`]|[^ -~]""", _in_dotnet, value.replace("\\", "\\\\")),
        *in_urls,
        *(re.sub("%..", lambda found: found[0].lower(), form) for form in in_urls),
    }
    return tuple(sorted(form.encode() for form in forms))


def _in_dotnet(found: re.Match[str]) -> str:
    return "\\u" + found[0].encode("utf-16-be").hex(" ", 2).upper().replace(" ", "\\u")


def _basic_credentials(value: bytes) -> bytes | None:
    if value[:6].lower() != b"basic ":
        return None
    try:
        return base64.b64decode(value[6:].strip(), validate=True)
    except binascii.Error:
        return None
