"""AWS Signature V4. What the worker has signed with a placeholder is signed again with the key."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from hashlib import sha256
from urllib.parse import quote, unquote_to_bytes

from pysb_kernel.gateway.http_messages import BadMessage, Fields, Outgoing, by_name, without
from pysb_kernel.gateway.inspector import Inspector, local_part
from pysb_kernel.gateway.protocols.aws import s3
from pysb_kernel.gateway.protocols.aws.chunks import SignedChunks
from pysb_kernel.gateway.protocols.aws.signature import (
    ALGORITHM,
    PRESIGNING,
    Claim,
    Query,
    canonical_request,
    read_claim,
    read_query,
    write_query,
)
from pysb_kernel.policy.network import Secret

#: These hand out credentials, or can be made to.
_NEVER_SIGNED = """
sts iam sso sso-oauth awsssoportal signin rolesanywhere cognito-identity eks-auth s3express
lakeformation ecr ecr-public codeartifact
"""
_WHO_AM_I = b"Action=GetCallerIdentity&Version=2011-06-15"
_AT_AWS = re.compile(r".*\.(amazon(aws|webservices)\.(com|com\.cn|eu)|aws)")
# Anyone can name a load balancer s3-mine, so all that follows that label counts too.
_S3_AT_AWS = re.compile(
    r"(.*\.)?s3(-[a-z0-9-]+)?(\.dualstack)?(\.[a-z-]+-[0-9]+)?(\.vpce)?"
    r"\.amazonaws\.(com|com\.cn|eu)"
)
_HASH, _TOKEN = b"x-amz-content-sha256", b"x-amz-security-token"
_SIGNED_CHUNKS = f"STREAMING-{ALGORITHM}-PAYLOAD"
_PAYLOADS = re.compile(
    f"[0-9a-f]{{64}}|UNSIGNED-PAYLOAD|STREAMING-UNSIGNED-PAYLOAD-TRAILER|{_SIGNED_CHUNKS}(-TRAILER)?"
)
# The gateway or a proxy may change these after they are signed.
_HOP_BY_HOP = b"connection expect proxy-authorization te transfer-encoding upgrade".split()


class _Read:
    """A request as the worker wrote it."""

    def __init__(self, request: Outgoing) -> None:
        self.method, self.headers = request.original.method, request.original.headers.raw_items()
        self.fields: Fields = by_name(self.headers)
        self.path, _, query = local_part(request.original.target.decode("latin-1")).partition("?")
        self.query = read_query(query)
        self.claim = read_claim(self.fields, self.query)


def needs_body(request: Outgoing) -> bool:
    read = _Read(request)
    if not (read.claim and request.length):
        return False
    return s3.deletes_many(read.query) or _stated_payload(read, read.claim) is None


def sign(request: Outgoing, body: bytes | None, inspector: Inspector) -> None:
    """A request that no placeholder has signed goes on as it is."""
    read = _Read(request)
    if not (claim := read.claim):
        return
    payload = _stated_payload(read, claim) or sha256(body or b"").hexdigest()
    pairs = {s: pair for s in inspector.policy.secrets if (pair := inspector.secrets.pair(s))}
    if not (found := _find_key(read, claim, payload, pairs)):
        return
    key, canonical_path = found
    used = [key]

    def real(text: bytes, *endings: str) -> bytes:
        """Only a name gives a secret its part, or a cell could have the key sent as the token."""
        for secret, (placeholder, value) in pairs.items():
            if text == placeholder:
                if secret.sign and not secret.name.upper().endswith(endings):
                    raise BadMessage(
                        f"it would send {secret.name}. A secret with sign: aws is sent there only "
                        f"if its name ends in {endings[0]}"
                    )
                used.append(secret)
                return value
        return text

    query, token = read.query, read.fields.get(_TOKEN)
    if claim.in_query:
        query, token = _without_presigning(query, claim)
    key_id = real(claim.key_id, "KEY_ID")
    token = token and real(token, "SESSION_TOKEN", "SECURITY_TOKEN")
    if not _PAYLOADS.fullmatch(payload):
        raise BadMessage("its x-amz-content-sha256 names a kind of body that cannot be signed")
    target = read.path + "?" * bool(query) + write_query(query)
    to = inspector.policy.destination
    store = s3.Store(to, key.named_hosts, inspector.policy.judges_requests)
    accesses = [(read.method.decode(), target)]
    accesses += _check_service(read, claim.scope.service, query, body, key, store)
    if not _is_for_s3(claim.scope.service, to.host):
        used.append(replace(key, hosts=key.naming))  # A wildcard beside those must not widen them.
    inspector.insist_on_signing(used, request.original, accesses)

    # With the worker's clock, a signature could be made to last beyond the profile.
    scope = replace(claim.scope, timestamp=time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()))
    headers = without(request.headers, b"authorization", b"x-amz-date", _TOKEN)
    if to.address is None:
        # A store that misses its own name in another spelling takes the bucket from the path.
        host = to.host if to.port in (80, 443) else str(to)
        headers = [(b"Host", host.encode()), *without(headers, b"host")]
    headers.append((b"X-Amz-Date", scope.timestamp.encode()))
    if token:
        headers.append((b"X-Amz-Security-Token", token))
    if _HASH not in read.fields and scope.service.startswith("s3"):
        headers.append((b"X-Amz-Content-SHA256", payload.encode()))
    wanted = {b"host", *claim.headers}.difference(_HOP_BY_HOP)
    names = sorted(n for n in by_name(headers) if n in wanted or n.startswith(b"x-amz-"))
    canonical = canonical_request(read.method, canonical_path, query, headers, names, payload)
    signature = scope.sign(pairs[key][1], "", sha256(canonical).hexdigest())
    authorization = f"{ALGORITHM} Credential=%s/{scope}, SignedHeaders=%s, Signature={signature}"
    headers.append((b"Authorization", authorization.encode() % (key_id, b";".join(names))))
    request.target, request.headers = target.encode("latin-1"), headers
    # S3 answers a wrong signature with all that was signed, as text and as bytes in hexadecimal.
    echoed = [signature.encode(), *filter(None, [token])]
    request.masked_in_errors = (*echoed, *(each.hex(" ").encode() for each in echoed))
    if payload.startswith(_SIGNED_CHUNKS):
        if body is not None:
            raise BadMessage("its body is in signed chunks, which a rule's protocol cannot read")
        request.body = SignedChunks(pairs[key][1], scope, signature, payload != _SIGNED_CHUNKS)


def _stated_payload(read: _Read, claim: Claim) -> str | None:
    """What stands for the body in the signature, if that is known without the body."""
    if _HASH in read.fields:
        return read.fields[_HASH].decode("latin-1")
    return "UNSIGNED-PAYLOAD" if claim.in_query and claim.scope.service.startswith("s3") else None


def _find_key(
    read: _Read, claim: Claim, payload: str, pairs: dict[Secret, tuple[bytes, bytes]]
) -> tuple[Secret, str] | None:
    """The secret whose placeholder made the signature, and the path as that signature has it."""
    query = [pair for pair in read.query if not (claim.in_query and pair[0] == PRESIGNING[-1])]
    # S3 signs a path with one round of escapes, and other services with two.
    paths = (read.path, quote(unquote_to_bytes(read.path)), quote(read.path))
    for path in dict.fromkeys(paths):
        text = canonical_request(read.method, path, query, read.headers, claim.headers, payload)
        digest = sha256(text).hexdigest()
        for secret, (placeholder, _) in pairs.items():
            if secret.sign and claim.scope.sign(placeholder, "", digest) == claim.signature:
                return secret, path
    return None


def _without_presigning(query: Query, claim: Claim) -> tuple[Query, bytes]:
    """The signature moves to a header, so that no URL with a real one exists. Returns the token."""
    given = dict(query)
    try:
        start = datetime.fromisoformat(claim.scope.timestamp).timestamp()
        has_expired = time.time() - start > int(given.get("X-Amz-Expires", ""))
    except ValueError:
        raise BadMessage("its presigned URL has no valid date and duration") from None
    if has_expired:
        raise BadMessage("its presigned URL has expired")
    token = given.get("X-Amz-Security-Token", "")
    if not re.fullmatch("[!-~]*", token):
        raise BadMessage("the token in its presigned URL cannot go in a header")
    moved = (*PRESIGNING, "X-Amz-Date", "X-Amz-Expires", "X-Amz-Security-Token")
    return [pair for pair in query if pair[0] not in moved], token.encode()


def _check_service(
    read: _Read, service: str, query: Query, body: bytes | None, key: Secret, store: s3.Store
) -> Sequence[s3.Access]:
    """Return what else the request reaches. Only AWS is known to hold it to its `service`."""
    method, host = read.method.decode(), store.destination.host
    if not re.fullmatch("/[^#]*", read.path):
        raise BadMessage("its path has a fragment, or is no path")
    if method not in ("GET", "HEAD", "PUT", "POST", "DELETE", "PATCH"):
        raise BadMessage(f"the method {method[:20]} is not signed")
    asks_who = (service, method, read.path, query, body) == ("sts", "POST", "/", [], _WHO_AM_I)
    if service in _NEVER_SIGNED.split() and not asks_who:
        raise BadMessage(f"it is for {service}, which can return real credentials")
    if not _is_for_s3(service, host) and host not in store.named:
        raise BadMessage(
            "it is not for S3, and a wildcard allows only that. "
            f"Add {host} to the hosts of the secret {key.name}"
        )
    if asks_who or (_is_other_host(host) and service != "s3"):
        return ()
    return s3.accesses(store, method, read.path, query, read.fields, body)


def _is_for_s3(service: str, host: str) -> bool:
    return service == "s3" and not _is_other_host(host)


def _is_other_host(host: str) -> bool:
    """Anyone can have one under AWS's domains, such as an API Gateway, and read the token there."""
    return bool(_AT_AWS.fullmatch(host) and not _S3_AT_AWS.fullmatch(host))
