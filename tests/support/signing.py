"""Signature V4 as AWS documents it, written without botocore to check the gateway against."""

import hmac
import re
import time
from hashlib import sha256
from urllib.parse import parse_qsl, quote

CHUNKS = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"


def signature(key, stamp, scope, kind, *lines):
    derived = b"AWS4" + key.encode()
    for part in scope.split("/"):
        derived = hmac.digest(derived, part.encode(), "sha256")
    text = "\n".join([f"AWS4-HMAC-SHA256{kind}", stamp, scope, *lines])
    return hmac.digest(derived, text.encode(), "sha256").hex()


def _of_request(key, method, target, headers, body, scope):
    path, _, query = target.partition("?")
    pairs = parse_qsl(query, keep_blank_values=True, encoding="latin-1")
    escaped = sorted(tuple(quote(t, "", "latin-1") for t in pair) for pair in pairs)
    lines = [
        method.upper(),
        path if "/s3/" in scope else quote(path),
        "&".join(map("=".join, escaped)),
        *(f"{name}:{' '.join(headers[name].split())}" for name in sorted(headers)),
        "",
        ";".join(sorted(headers)),
        headers.get("x-amz-content-sha256", sha256(body).hexdigest()),
    ]
    digest = sha256("\n".join(lines).encode()).hexdigest()
    return signature(key, headers["x-amz-date"], scope, "", digest)


def signed(key, host, line, headers=None, body=b"", service="s3", key_id="ID", stamp=None):
    """The bytes of a request. A header that is None is left out."""
    method, target = line.split(" ", 1)
    stamp = stamp or time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    usual = {"host": host, "x-amz-date": stamp, "content-length": str(len(body))}
    if service == "s3":
        usual["x-amz-content-sha256"] = sha256(body).hexdigest()
    headers = {n: value for n, value in (usual | (headers or {})).items() if value is not None}
    scope = f"{stamp[:8]}/us-east-1/{service}/aws4_request"
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={key_id}/{scope}, SignedHeaders={';'.join(sorted(headers))}, "
        f"Signature={_of_request(key, method, target, headers, body, scope)}"
    )
    fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{line} HTTP/1.1\r\n{fields}\r\n".encode() + body


def chunked(pieces, trailer=b""):
    """A body of signed chunks. The gateway does not check the worker's signatures of them."""
    unchecked = b"0" * 64
    body = b"".join(b"%x;chunk-signature=%s\r\n%s\r\n" % (len(p), unchecked, p) for p in pieces)
    ending = trailer and b"%s\r\nx-amz-trailer-signature:%s\r\n" % (trailer, unchecked)
    return body + b"0;chunk-signature=%s\r\n%s\r\n" % (unchecked, ending)


def parts(request):
    """The first line, the headers and the body."""
    head, _, body = request.partition(b"\r\n\r\n")
    line, *fields = head.decode().split("\r\n")
    pairs = (field.split(": ", 1) for field in fields)
    return line.removesuffix(" HTTP/1.1"), {name.lower(): value for name, value in pairs}, body


def is_signed_by(key, request):
    line, headers, body = parts(request)
    scope, names, previous = re.search(
        r"/(\S+), SignedHeaders=(\S+), Signature=(\w+)", headers["authorization"]
    ).groups()
    covered = {name: headers[name] for name in names.split(";")}
    assert {"host", *(name for name in headers if name.startswith("x-amz-"))} <= set(covered)
    holds = previous == _of_request(key, *line.split(" ", 1), covered, body, scope)
    stamp, is_chunked = headers["x-amz-date"], CHUNKS in headers.get("x-amz-content-sha256", "")
    while is_chunked and (chunk := re.match(rb"(\w+);chunk-signature=(\w+)\r\n", body)):
        size, body = int(chunk[1], 16), body[chunk.end() :]
        hashes = sha256().hexdigest(), sha256(body[:size]).hexdigest()
        previous = signature(key, stamp, scope, "-PAYLOAD", previous, *hashes)
        holds, body = holds and chunk[2].decode() == previous, body[size and size + 2 :]
    if is_chunked and body != b"\r\n":
        checksum, claimed = body.decode().split()
        digest = sha256(checksum.encode() + b"\n").hexdigest()
        holds &= claimed.endswith(signature(key, stamp, scope, "-TRAILER", previous, digest))
    return holds
