"""The fuzz targets of the AWS signer. Most sign their input, or it would not be read."""

import posixpath
import re
from urllib.parse import parse_qs, unquote
from xml.dom import minidom

from tests.gateway import test_aws
from tests.gateway.test_aws import KEY, PLACEHOLDER, TEAM, Store
from tests.support.signing import chunked, is_signed_by, parts, signed

REQUESTS = [
    b"GET /data/team/a%20b//c?versionId=1",
    b"GET /data?list-type=2&prefix=team%2Fa&delimiter=%2F",
    b"PUT /data/team/b\ndata/team/a%2Bb?versionId=3",
    b"PUT /data/team/b?partNumber=1&uploadId=a\n/data/team/a",
]
DELETIONS = [
    test_aws.deleting(f"team/{'a' * 300}", f"team/{'é/b.' * 100}", start=start)[2]
    for start in ("<Delete>", '<?xml version="1.0" encoding="UTF-8"?><Delete>')
]
BODIES = [chunked([b"a" * 30, b"b" * 7]), chunked([b"a"], test_aws.CHECKSUM), b"|a|b\r\n0;|c"]
_STAMP = "20260101T000000Z"
HEADS = [
    signed(PLACEHOLDER, "a.org", "GET /data/team/a?a=%FF", test_aws.WITH_TOKEN, stamp=_STAMP),
    signed(PLACEHOLDER, "a.org", "GET /", {"x-a": "é"}, service="other", stamp=_STAMP),
    test_aws.presigned("/data/team/a?versionId=1"),
]


def any_head(data: bytes) -> bool:
    """With any signature or none, the key is not sent, and the token only in its own header."""
    store = Store()
    passed = store.up(data)
    store.lanes.outbound.close()
    rest = passed.replace(b"\r\nX-Amz-Security-Token: %s\r\n" % test_aws.TOKEN.encode(), b"")
    assert KEY.encode() not in rest and test_aws.TOKEN.encode() not in rest
    return bool(passed)


def _is_the_teams(path: str) -> bool:
    """To a store that takes a key as it is, and to one that takes it for a file's path."""
    return path.startswith("/data/team/") and f"{posixpath.normpath(path)}/".startswith(
        "/data/team/"
    )


def any_request(data: bytes) -> bool:
    """A first line, and on a second the source of a copy. Only the prefix is signed for."""
    line, _, source = data.decode("ascii", "ignore").partition("\n")
    if not re.fullmatch(r"\w+ /[!-~]*", line) or not source.isprintable():
        return False
    passed = Store(kept=TEAM).send(line, {"x-amz-copy-source": source} if source else None)
    if not passed or is_signed_by(PLACEHOLDER, passed):
        return False
    line, headers, _ = parts(passed)
    path, _, query = line.split(" ")[1].partition("?")
    if is_signed := is_signed_by(KEY, passed):
        (prefix,) = parse_qs(query).get("prefix", [""])
        is_listing = path in ("/data", "/data/") and _is_the_teams(f"/data/{prefix}")
        assert _is_the_teams(unquote(path)) or is_listing
        source = headers.get("x-amz-copy-source", "data/team/").partition("?")[0]
        assert _is_the_teams("/" + unquote(source).removeprefix("/"))
    return is_signed


def any_deletion(data: bytes) -> bool:
    """Read as a tree or by a pattern, what arrives names only keys in the prefix."""
    if not (passed := Store(TEAM).send("POST /data?delete", None, data)):
        return False
    assert is_signed_by(KEY, passed) and passed.endswith(data)
    nodes = minidom.parseString(data).getElementsByTagNameNS("*", "Key")
    keys = ["".join(part.data for part in node.childNodes) for node in nodes]
    assert len(keys) == len(re.findall(rb"(?i)<(?:[^<>\s:/]+:)?key[\s/>]", data))
    assert all(_is_the_teams(f"/data/{key}") for key in keys)
    return True


def any_chunks(data: bytes) -> bool:
    """However it is split, a body is cut short or arrives with only its signatures changed."""
    if data.startswith(b"|"):  # Few mutations keep the sizes true, so these are framed afterwards.
        data = chunked(list(filter(None, data.split(b"|"))))
    headers = test_aws.WITH_TRAILER if b"trailer" in data else test_aws.IN_CHUNKS
    request, arrived = signed(PLACEHOLDER, "a.org", "PUT /a/b", headers, data), []
    for store in (Store(), Store(size=1 + len(data) % 97)):
        passed = store.up(request)
        arrived.append(bool(data) and len(parts(passed)[2]) == len(data))
        if arrived[-1]:
            assert is_signed_by(KEY, passed) and not store.objections
            unsigned = re.compile(rb"(?<=signature[=:])[0-9a-f]{64}")
            assert unsigned.sub(b"", parts(passed)[2]) == unsigned.sub(b"", data)
        else:
            assert store.objections or not data
    assert arrived[0] == arrived[1]
    return arrived[0]
