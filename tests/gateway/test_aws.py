"""What the gateway signs, and what it refuses to. No socket."""

import time

import pytest
from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from pysb_kernel.gateway import interface
from pysb_kernel.gateway.http_exchange import Exchange
from pysb_kernel.gateway.inspector import Inspector
from pysb_kernel.gateway.relay import Lanes
from pysb_kernel.gateway.secrets import Secrets
from pysb_kernel.policy.network import parse_net_rule, parse_secret
from pysb_kernel.policy.network_decisions import Destination
from pysb_kernel.policy.network_routes import policy_for
from pysb_kernel.policy.profile import Profile
from tests.gateway.test_stages import ROUTE, Wire, any_split
from tests.support.signing import CHUNKS, chunked, is_signed_by, parts, signed

KEY, TOKEN = "real/key+0123456789abcdefghij", "real/token+9876543210zyxwvutsr=="
REAL = {
    "AWS_SECRET_ACCESS_KEY": KEY,
    "AWS_SESSION_TOKEN": TOKEN,
    "AWS_ACCESS_KEY_ID": "AKIAREAL",
    "OTHER_KEY": "another/real+key0123456789",
}
PLACEHOLDER = "for-AWS_SECRET_ACCESS_KEY"
WITH_TOKEN = {"x-amz-security-token": "for-AWS_SESSION_TOKEN"}
IN_CHUNKS = {"x-amz-content-sha256": CHUNKS}
WITH_TRAILER = {"x-amz-content-sha256": CHUNKS + "-TRAILER"}
CHECKSUM = b"x-amz-checksum-crc32:sOO8/Q=="
TEAM = [
    {"paths": ["/data/team/*"]},
    {"paths": ["/data", "/data/"], "query": {"prefix": "team/*"}},
    {"paths": ["/data", "/data/"], "query": {"delete": ""}},
]
VIRTUAL = "data.s3.eu-west-1.amazonaws.com"


class Store(Wire):
    """`net` narrows the net rules and `kept` the secrets' hosts."""

    def __init__(self, net=({},), kept=({},), host="a.org", named=None, tls=True, size=10**6):
        interface.load(["aws"])
        secrets, hosts = Secrets(), [{"host": named or host, **keys} for keys in kept]
        hosts.append({"host": "data.a.org"})  # So a.org has the bucket in the path.
        for name, value in REAL.items():
            secrets.add(name, name, f"for-{name}", value)
        profile = Profile(
            "p",
            net=tuple(parse_net_rule({"host": host, **keys}) for keys in net),
            secrets=tuple(parse_secret(name, {"hosts": hosts, "sign": "aws"}) for name in REAL),
        )
        self.route = ROUTE._replace(destination=Destination(host, 443))
        self.host, self.objections, self.lanes, self.size = host, [], Lanes(), size
        self.inspector = Inspector(policy_for(profile, self.route), tls, secrets, self.report)
        Exchange(self.lanes, self.inspector)

    def report(self, detail, host, request, calls):
        return super().report(detail, "a.org", request, calls)

    def send(self, line, headers=None, body=b"", key=PLACEHOLDER, **options):
        return self.up(signed(key, self.host, line, headers, body, **options))

    def refusal(self, *request, **options):
        assert self.send(*request, **options) == b""
        assert self.lanes.farewell.startswith((b"HTTP/1.1 403", b"HTTP/1.1 400"))
        (objection,) = self.objections
        return f"{objection.target} {objection.detail}"


def deleting(*keys, start="<Delete>"):
    objects = "".join(f"<Object><Key>{key}</Key></Object>" for key in keys)
    return "POST /data?delete=", None, f"{start}{objects}<Quiet>true</Quiet></Delete>".encode()


def copying(source, name="x-amz-copy-source"):
    return "PUT /data/team/copy", {name: source}


SIGNED = [
    ("GET /data/team/a",),
    ("GET /data/team/a%20b%2Bc%3D%C3%A9%25?versionId=1", WITH_TOKEN),
    ("GET /data/team//a",),
    ("GET /data?list-type=2&prefix=team%2Fa%20b%3B&delimiter=%2F",),
    ("PUT /data/team/a", {"x-amz-meta-note": "é  b", "content-type": "text/csv"}, b"hello"),
    ("PUT /data/team/a", {"x-amz-content-sha256": None}, b"hello"),
    ("PUT /data/team/a", {"x-amz-content-sha256": "STREAMING-UNSIGNED-PAYLOAD-TRAILER"}, b"0\r\n"),
    ("PUT /data/team/a", IN_CHUNKS, chunked([b"hello", b"x" * 300])),
    ("PUT /data/team/a", WITH_TRAILER, chunked([b"hello"], CHECKSUM)),
    ("PUT /data/team/a", WITH_TRAILER, chunked([], CHECKSUM + b"\n")),
    ("POST /data/team/a?uploads=",),
    ("PUT /data/team/a?partNumber=1&uploadId=2&x-id=UploadPart",),
    copying("data/team/a%20b?versionId=3"),
    copying("/data/team//a"),
    deleting("team/a", "team/b &amp; é"),
    deleting("team/a", start='<?xml version="1.0" encoding="UTF-8"?>\n<Delete>'),
    deleting("team/a", start='<Delete xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'),
]
REFUSED = [
    (("GET /data/other/a",), "/data/other/a"),
    (("GET /data/team/../other/a",), ""),
    (("GET /data/other/../team/a",), ". or .. segment"),
    (("GET /data/other/%2e%2E/team/a",), ". or .. segment"),
    (("GET /data/team/..%2Fother/a",), "hides a .. segment"),
    (("GET /data/./team/a",), ". or .. segment"),
    (("GET /data//team/a",), "/data//team/a"),
    (("GET /data?list-type=2",), "/data"),
    (("GET /data?prefix=other/",), "/data"),
    (("GET /data?marker=a;prefix=team/",), "/data"),
    (("GET /data?prefix=team/&Prefix=other/",), "a name twice"),
    (("GET /data?prefix=team/../other/",), ".. segment"),
    (("GET /data/team/a?versionId=../../other/a",), ".. segment"),
    (copying("data/team/a?versionId=..%2F..%2Fother/a"), ".. segment"),
    (deleting("team/a</Key><VersionId>../a</VersionId></Object><Object><Key>team/b"), ".. segment"),
    (("GET /data?policy&prefix=team/",), "not a listing"),
    (("DELETE /data?prefix=team/",), "not a listing"),
    (("PUT /data?policy&delete",), "not a POST to a bucket"),
    (("POST /data/team/a?delete", *deleting("other/a")[1:]), "not a POST to a bucket"),
    (("TRACE /data/team/a",), "is not signed"),
    (("get /data/team/a",), "is not signed"),
    (copying("data/other/a"), "/data/other/a"),
    (copying("private/team/a"), "adding private.a.org"),
    (("PUT /data/team/a?policy",), "/data"),
    (("PUT /data/team/a?compose",), "/data"),
    (("GET /data/team/a?uploads",), "/data"),
    (("GET /data/team/?list-type=2",), "/data"),
    (("GET /data/team/a", {"x-forwarded-host": "private.a.org"}), "no rule has judged"),
    (copying("data/other/a", "x-goog-copy-source"), "no rule has judged"),
    (deleting("team/a", start='<Delete xmlns:a="long">'), "plain XML"),
    (deleting("team/" + "a" * 4096), "more than 4,096"),
    (copying("data/team/../other/a"), ". or .. segment"),
    (copying("data/team/%2E%2E%2Fother/a"), "hides a .. segment"),
    (copying("data//team/a"), "/data//team/a"),
    (copying("data/team/a, data/other/a"), "not one BUCKET/KEY"),
    (copying("arn:aws:s3:us-east-1:1:accesspoint/a/object/team/a"), "not one BUCKET/KEY"),
    (copying("data/other/a", "x_amz_copy_source"), "no rule has judged"),
    (copying("data/other/a", "x-amz-rename-source"), "no rule has judged"),
    (copying("true", "x-amz-meta-snowball-auto-extract"), "no rule has judged"),
    (("PUT /data/team/a?X-Amz-Copy-Source=data/other/a",), "no rule has judged"),
    (deleting("team/a", "other/a"), "/data/other/a"),
    (deleting("/team/a"), "/data//team/a"),
    (deleting("team/../other/a"), ". or .. segment"),
    (deleting("team/&#46;./other/a"), ". or .. segment"),
    (deleting("team/a</Key><Key>other/a"), "plain XML"),
    (deleting("team/a</Key><key>other/a</key></Object><Object><Key>team/b"), "plain XML"),
    (deleting("team/a<b/>other/a"), "plain XML"),
    (deleting("team/<!-- -->other/a"), "plain XML"),
    (deleting("team/<![CDATA[a]]>"), "plain XML"),
    (deleting("&a;", start='<!DOCTYPE a [<!ENTITY a "team/a">]><Delete>'), "plain XML"),
    (deleting("team/a", start='<?xml version="1.0" encoding="UTF-7"?><Delete>'), "plain XML"),
    (deleting("team/a", start=""), "plain XML"),
    (deleting(*["team/a"] * 1001), "more than 1,000"),
    (("POST /data?delete", {"content-encoding": "gzip"}, b"\x1f\x8b"), "compressed"),
    (("POST /data?delete", {"content-length": str(2**30)}), "over 16 MiB"),
    (("POST /data/team/a", {"content-type": "multipart/form-data; boundary=a"}), "a form"),
    (("GET /data/team/a", {"x-amz-security-token": PLACEHOLDER}), "ends in SESSION_TOKEN"),
    (("PUT /data/team/a", {"x-amz-content-sha256": "STREAMING-OTHER"}), "kind of body"),
    (("PUT /data/team/a", {"x-amz-content-sha256": None}, b"GET /data"), "like a request"),
]
narrowed = pytest.mark.parametrize("where", ["net", "kept"])


@any_split
@narrowed
@pytest.mark.parametrize("case", SIGNED, ids=range(len(SIGNED)))
def test_an_allowed_request_arrives_as_written_and_signed_with_the_key(case, where, size):
    store = Store(**{where: TEAM}, size=size)
    passed = store.send(*case)
    assert not store.objections
    assert is_signed_by(KEY, passed) and KEY.encode() not in passed
    line, headers, body = parts(passed)
    assert line == case[0] and len(body) == int(headers["content-length"])
    assert b"chunk-signature" in body or body == b"".join(case[2:])


@narrowed
@pytest.mark.parametrize(("case", "words"), REFUSED, ids=range(len(REFUSED)))
def test_what_could_reach_past_the_prefix_is_refused(case, words, where):
    assert words in Store(**{where: TEAM}).refusal(*case)


def test_the_rule_on_offer_is_for_the_object_that_a_request_implies():
    store = Store(TEAM)
    store.refusal(*copying("data/other/a"))
    offered = {"host": "a.org", "methods": ["GET"], "paths": ["/data/other/a"]}
    assert store.objections[0].rule == parse_net_rule(offered)
    assert is_signed_by(KEY, Store([*TEAM, offered]).send(*copying("data/other/a")))


LOG = b'GET /a HTTP/1.1" 200\n10.0.0.1 "GET /b HTTP/1.1" 200\n'


@any_split
@pytest.mark.parametrize(
    ("rules", "query"), [([{}], ""), (TEAM, "?partNumber=2&uploadId=1")], ids=["whole", "part"]
)
@pytest.mark.parametrize("headers", [None, {"x-amz-content-sha256": None}], ids=["stream", "held"])
def test_an_access_log_can_be_uploaded(headers, rules, query, size):
    store = Store(rules, size=size)
    passed = store.send(f"PUT /data/team/log{query}", headers, LOG)
    assert not store.objections and is_signed_by(KEY, passed) and parts(passed)[2] == LOG
    assert (parts(passed)[1].get("connection") == "close") == bool(query)
    assert b"Connection: close" in store.down(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")


def test_without_http_rules_any_key_is_signed_as_it_is():
    passed = Store().send("GET /data//a/../b")
    assert parts(passed)[0] == "GET /data//a/../b" and is_signed_by(KEY, passed)


def test_a_host_that_names_its_bucket_keeps_copies_and_deletions_to_it():
    rules = [{"paths": ["/team/*"]}, {"paths": ["/"], "query": {"delete": ""}}]
    for case in (
        ("PUT /team/b", {"x-amz-copy-source": "data/team/a"}),
        ("POST /?delete", *deleting("team/a")[1:]),
    ):
        assert is_signed_by(KEY, Store(rules, host=VIRTUAL).send(*case))
    for narrow in (rules, [{}]):
        store = Store(narrow, host=VIRTUAL)
        assert "bucket team" in store.refusal("PUT /team/b", {"x-amz-copy-source": "team/a"})
    for host in (VIRTUAL, "data.store.example"):
        assert Store(rules, host=host).refusal("POST /team/?delete", *deleting("a")[1:])


@pytest.mark.parametrize("rules", [[{}], [{"paths": ["/team", "/team/*"]}]])
@pytest.mark.parametrize("named", [None, "*.store.example"])
@pytest.mark.parametrize("host", ["data.store.example", "s3-data.store.example"])
def test_no_copy_is_signed_where_the_host_may_name_a_bucket(host, named, rules):
    store = Store(rules, host=host, named=named)
    assert f"adding team.{host}" in store.refusal("PUT /team/b", {"x-amz-copy-source": "team/a"})


@pytest.mark.parametrize(
    "case", [("POST /team?delete=", *deleting("a")[1:]), ("PUT /team/a?policy=",)]
)
def test_nor_is_a_call_to_a_bucket_whose_path_may_be_a_mere_prefix(case):
    host = "data.store.example"
    assert "adding team." in Store([{"paths": ["/team", "/team/*"]}], host=host).refusal(*case)
    assert is_signed_by(KEY, Store(host=host).send(*case))


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "localhost", "s3.example.org", "s3-eu-west-1.amazonaws.com"]
)
def test_a_copy_is_judged_by_its_path_where_the_host_can_name_no_bucket(host):
    assert is_signed_by(KEY, Store(TEAM, host=host).send(*copying("data/team/a")))
    assert "/private/team/a" in Store(TEAM, host=host).refusal(*copying("private/team/a"))


@pytest.mark.parametrize("spelling", [VIRTUAL + ".", VIRTUAL.upper(), VIRTUAL + ":1"])
def test_the_store_gets_its_host_in_one_spelling(spelling):
    passed = Store(host=VIRTUAL).send("GET /private/a", {"host": spelling})
    assert parts(passed)[1]["host"] == VIRTUAL and is_signed_by(KEY, passed)


def test_a_path_that_a_proxy_would_cut_short_is_not_signed():
    request = signed(PLACEHOLDER, "a.org", "POST /", None, b"Action=AssumeRole")
    store = Store()
    assert not store.up(request.replace(b"POST / ", b"POST /#a "))
    assert "fragment" in store.objections[0].detail


def test_each_placeholder_stands_for_its_own_secret_and_only_in_its_own_place():
    headers = WITH_TOKEN | {"x-amz-meta-a": "for-AWS_SESSION_TOKEN " + PLACEHOLDER}
    passed = Store().send("GET /", headers, key="for-OTHER_KEY", key_id="for-AWS_ACCESS_KEY_ID")
    assert is_signed_by(REAL["OTHER_KEY"], passed)
    arrived = parts(passed)[1]
    assert arrived["x-amz-security-token"] == TOKEN
    assert arrived["x-amz-meta-a"] == headers["x-amz-meta-a"]
    assert "Credential=AKIAREAL/" in arrived["authorization"]
    assert "ends in KEY_ID" in Store().refusal("GET /", key_id=PLACEHOLDER)


def test_a_session_token_is_kept_to_its_place_even_if_the_profile_does_not_say_so():
    assert parse_secret("AWS_SESSION_TOKEN", {"hosts": ["a.org"]}).sign == "aws"


def test_a_request_in_the_clear_or_with_a_key_of_its_own_is_left_alone():
    assert is_signed_by(PLACEHOLDER, Store(tls=False).send("GET /", WITH_TOKEN))
    passed = Store().send("GET /", WITH_TOKEN, key="the cell's own")
    assert is_signed_by("the cell's own", passed) and TOKEN.encode() not in passed


def test_a_signature_is_dated_by_the_gateway():
    passed = Store().send("GET /", stamp="29990101T000000Z")
    assert is_signed_by(KEY, passed) and b"29990101" not in passed


FORM = {"content-type": "application/x-www-form-urlencoded"}
STS, BEDROCK = "sts.amazonaws.com", "bedrock-runtime.us-east-1.amazonaws.com"


@pytest.mark.parametrize(
    ("host", "service", "case"),
    [
        (STS, "sts", ("POST /", FORM, b"Action=GetSessionToken&Version=2011-06-15")),
        (STS, "sts", ("POST /?Action=AssumeRole", FORM, b"Action=GetCallerIdentity")),
        ("iam.amazonaws.com", "iam", ("GET /?Action=CreateAccessKey",)),
        (VIRTUAL, "s3express", ("GET /?session",)),
        ("a.org", "s3", ("GET /?session",)),
        ("a.org", "s3", ("POST /", None, b"Action=AssumeRole")),
        ("a.org", "other", ("POST /data?delete", FORM, b"Action=CreateAccessKey")),
        ("a.org", "other", ("GET /?Action=CreateAccessKey",)),
        ("a.org", "s3", ("PUT /minio/admin/v3/add-service-account",)),
        ("1.s3-control.amazonaws.com", "s3", ("GET /v20180820/accessgrantsinstance/dataaccess",)),
    ],
)
def test_a_call_that_can_return_real_credentials_is_not_signed(host, service, case):
    assert "real credentials" in Store(host=host).refusal(*case, service=service)


@pytest.mark.parametrize(
    ("host", "service", "case"),
    [
        (STS, "sts", ("POST /", FORM, b"Action=GetCallerIdentity&Version=2011-06-15")),
        (BEDROCK, "bedrock", ("POST /model/a%3A0/converse", WITH_TOKEN, b"{}")),
        ("athena.us-east-1.amazonaws.com", "athena", ("POST /", None, b"{}")),
    ],
)
def test_another_service_is_signed_for_if_the_secret_names_its_host(host, service, case):
    assert is_signed_by(KEY, Store(host=host).send(*case, service=service))


def test_a_wildcard_signs_only_for_s3():
    assert is_signed_by(KEY, Store(host=VIRTUAL, named="*.amazonaws.com").send("GET /a"))
    store = Store(host=BEDROCK, named="*.amazonaws.com")
    assert f"Add {BEDROCK} to" in store.refusal("GET /", service="bedrock")


@pytest.mark.parametrize(
    ("host", "named"), [("127.0.0.1", "localhost"), ("localhost", "127.0.0.1")]
)
def test_localhost_and_its_address_name_each_other(host, named):
    """Which of them a connection goes by depends on whether a lookup came just before it."""
    assert is_signed_by(KEY, Store(host=host, named=named).send("GET /a", service="sqs"))
    store = Store(kept=[{"host": "127.0.0.0/8"}, {"host": "[::1]"}], host=host)
    assert store.refusal("GET /a", service="sqs")


def test_a_wildcard_does_not_widen_the_rule_that_names_another_service():
    kept = [{"host": "*.amazonaws.com"}, {"methods": ["GET"]}]
    assert is_signed_by(KEY, Store(kept=kept, host=BEDROCK).send("GET /a", service="bedrock"))
    store = Store(kept=kept, host=BEDROCK)
    assert "not among the hosts" in store.refusal("POST /a", service="bedrock")


@pytest.mark.parametrize(
    "anyones",
    [
        "abc.execute-api.us-east-1.amazonaws.com",
        "s3-mine-123.us-east-1.elb.amazonaws.com",
        "s3-mine-123.elb.us-east-1.amazonaws.com",
        "abc.execute-api.eusc-de-east-1.amazonaws.eu",
    ],
)
@pytest.mark.parametrize("service", ["s3", "sts"])
def test_a_wildcard_sends_no_token_to_a_host_that_anyone_can_have(anyones, service):
    case = ("POST /", FORM | WITH_TOKEN, b"Action=GetCallerIdentity&Version=2011-06-15")
    case = case if service == "sts" else ("GET /", WITH_TOKEN)
    store = Store(host=anyones, named="*." + ".".join(anyones.split(".")[-2:]))
    assert f"Add {anyones} to" in store.refusal(*case, service=service)


@pytest.mark.parametrize(
    "host",
    [
        "s3.amazonaws.com",
        "my.data.s3-us-gov-west-1.amazonaws.com",
        "data.s3-fips.dualstack.us-east-1.amazonaws.com",
        "data.s3-accelerate.dualstack.amazonaws.com",
        "point-1.s3-accesspoint.ap-southeast-2.amazonaws.com",
        "bucket.vpce-1a-2b.s3.us-east-1.vpce.amazonaws.com",
        "data.s3.cn-north-1.amazonaws.com.cn",
        "data.s3.eusc-de-east-1.amazonaws.eu",
    ],
)
def test_a_wildcard_signs_for_each_form_of_the_host_of_s3(host):
    store = Store(host=host, named="*." + host.partition(".")[2])
    assert is_signed_by(KEY, store.send("GET /a"))


def test_a_key_that_comes_while_a_request_is_judged_does_not_sign_it():
    """Its reply would not be masked."""
    store = Store(TEAM)
    keyed = store.inspector.policy
    store.inspector.follow(keyed._replace(secrets=[]))
    store.inspector._report = lambda *_: setattr(store.inspector, "policy", keyed)
    assert is_signed_by(PLACEHOLDER, store.send("GET /data/other/a", WITH_TOKEN))


def presigned(path):
    request = AWSRequest("GET", f"https://a.org{path}")
    credentials = Credentials("for-AWS_ACCESS_KEY_ID", PLACEHOLDER, "for-AWS_SESSION_TOKEN")
    S3SigV4QueryAuth(credentials, "s3", "us-east-1", expires=600).add_auth(request)
    return f"GET {request.url} HTTP/1.1\r\nHost: a.org\r\n\r\n".encode()


def test_a_presigned_url_works_from_the_worker_until_it_expires(monkeypatch):
    request, now = presigned("/data/team/a?versionId=1"), time.time()
    passed = Store(TEAM).up(request)
    assert parts(passed)[0] == "GET /data/team/a?versionId=1" and is_signed_by(KEY, passed)
    assert parts(passed)[1]["x-amz-security-token"] == TOKEN
    assert not Store(kept=TEAM).up(presigned("/data/other/a"))
    monkeypatch.setattr(time, "time", lambda: now + 601)
    store = Store(TEAM)
    assert not store.up(request) and "expired" in store.objections[0].detail


@any_split
def test_an_error_that_quotes_what_was_signed_shows_neither_token_nor_signature(size):
    store = Store(size=size)
    passed = store.send("GET /", WITH_TOKEN)
    signature = parts(passed)[1]["authorization"][-64:]
    body = b"<Text>%s</Text><Bytes>%s</Bytes>" % (passed, passed.hex(" ").encode())
    reply = b"HTTP/1.1 403 Forbidden\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    shown = store.down(reply)
    assert len(shown) == len(reply)
    for secret in (TOKEN.encode(), signature.encode()):
        assert secret not in shown and secret.hex(" ").encode() not in shown


@pytest.mark.parametrize(("status", "passes"), [(b"200 OK", True), (b"403 Forbidden", False)])
def test_an_object_may_be_compressed_but_not_an_error(status, passes):
    store = Store()
    store.send("GET /", WITH_TOKEN)
    reply = b"HTTP/1.1 %s\r\nContent-Encoding: gzip\r\nContent-Length: 1\r\n\r\n\x1f" % status
    assert (store.down(reply) == reply, not store.objections) == (passes, passes)


@pytest.mark.parametrize(
    ("headers", "body", "words"),
    [
        (IN_CHUNKS, b"200001;chunk-signature=%s\r\n" % (b"0" * 64), "over 2 MiB"),
        (IN_CHUNKS, b"x" * 200, "malformed"),
        (IN_CHUNKS, chunked([b"hello"])[:-1], "malformed"),
        (IN_CHUNKS, chunked([b"hello"]).partition(b"0;chunk")[0], "malformed"),
        (IN_CHUNKS, chunked([b"hello"]).replace(b"hello", b"hello!"), "malformed"),
        (IN_CHUNKS, chunked([b"hello"]) + chunked([b"more"]), "malformed"),
        (IN_CHUNKS, chunked([b"hello"], CHECKSUM), "malformed"),
        (WITH_TRAILER, chunked([b"hello"], b"x-amz-copy-source:a/b"), "malformed"),
    ],
    ids=range(8),
)
def test_a_bad_body_of_signed_chunks_never_arrives_whole(headers, body, words):
    store = Store()
    assert len(parts(store.send("PUT /a/b", headers, body))[2]) < len(body)
    assert words in store.objections[0].detail


def test_signed_chunks_go_on_one_by_one():
    body = chunked([bytes(2**16)] * 8)
    request, store = signed(PLACEHOLDER, "a.org", "PUT /a/b", IN_CHUNKS, body), Store()
    assert len(store.up(request[: len(request) // 2])) > 3 * 2**16
