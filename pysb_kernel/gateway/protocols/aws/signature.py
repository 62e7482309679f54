"""Reads the Signature V4 that a request claims, and has botocore work out one for a key."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from pysb_kernel.gateway.http_messages import BadMessage, Fields, Headers

ALGORITHM = "AWS4-HMAC-SHA256"
#: The parameters of a presigned URL that stand for the Authorization header, in its order.
PRESIGNING = ("X-Amz-Algorithm", "X-Amz-Credential", "X-Amz-SignedHeaders", "X-Amz-Signature")

Query = list[tuple[str, str]]

_AUTHORIZATION = re.compile(
    ALGORITHM + r" +Credential=([^/,\s]+)/[0-9]{8}/([\w.-]*)/([a-z0-9-]+)/aws4_request"
    r", *SignedHeaders=([^,\s]+), *Signature=([0-9a-f]{64})",
    re.ASCII,
)


@dataclass(frozen=True)
class Scope:
    """What a signature holds for, besides its request."""

    region: str
    service: str
    timestamp: str

    def __str__(self) -> str:
        return f"{self.timestamp[:8]}/{self.region}/{self.service}/aws4_request"

    def sign(self, key: bytes, kind: str, *lines: str) -> str:
        text = "\n".join([ALGORITHM + kind, self.timestamp, str(self), *lines])
        request = AWSRequest()
        request.context["timestamp"] = self.timestamp
        signer = SigV4Auth(Credentials("", key.decode()), self.service, self.region)
        return str(signer.signature(text, request))


@dataclass(frozen=True)
class Claim:
    key_id: bytes
    scope: Scope
    headers: frozenset[bytes]
    signature: str
    #: Whether it came in a presigned URL.
    in_query: bool


def read_claim(fields: Fields, query: Query) -> Claim | None:
    given = dict(query)
    text = fields.get(b"authorization", b"").decode("latin-1")
    timestamp = fields.get(b"x-amz-date", b"").decode("latin-1")
    if in_query := not text:
        form = "{} Credential={}, SignedHeaders={}, Signature={}"
        text = form.format(*(given.get(name, "") for name in PRESIGNING))
        timestamp = given.get("X-Amz-Date", "")
    match = _AUTHORIZATION.fullmatch(text) if text.isascii() else None
    if not match or not re.fullmatch("[0-9]{8}T[0-9]{6}Z", timestamp):
        return None
    key_id, region, service, names, signature = match.groups()
    headers = frozenset(names.encode().split(b";"))
    return Claim(key_id.encode(), Scope(region, service, timestamp), headers, signature, in_query)


def read_query(text: str) -> Query:
    """Bytes that are not UTF-8 are kept, so that what is sent is what was read."""
    return parse_qsl(text, keep_blank_values=True, errors="surrogateescape")


def write_query(query: Query) -> str:
    return urlencode(query, errors="surrogateescape", quote_via=quote)


class _Exact(SigV4Auth):  # type: ignore[misc]
    """Signs the path, the headers and the payload's hash that it is given."""

    def _normalize_url_path(self, path: str) -> str:
        return path

    def headers_to_sign(self, request: Any) -> Any:
        return request.headers

    def payload(self, request: Any) -> Any:
        return request.data


def canonical_request(
    method: bytes, path: str, query: Query, headers: Headers, names: Iterable[bytes], payload: str
) -> bytes:
    request = AWSRequest(method.decode(), f"//host{path}?{write_query(query)}", data=payload)
    signed = set(names)
    try:
        for name, value in headers:
            if name.lower() in signed:
                request.headers[name.lower().decode()] = value.decode()
        return str(_Exact(None, "", "").canonical_request(request)).encode()
    except UnicodeError:
        raise BadMessage("a header that it signs is not UTF-8") from None
