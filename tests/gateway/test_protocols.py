"""Rules for MCP, JSON-RPC and GraphQL, on the bytes of a connection. No socket."""

import gzip
import hashlib
import json
from urllib.parse import quote

import pytest

from pysb_kernel.gateway import bodies
from pysb_kernel.policy.network import parse_net_rule
from tests.gateway.test_stages import OK, Wire, any_split, policy_of

MCP = {"host": "a.org", "protocol": "mcp", "tools": ["get*"]}
RPC = {"host": "a.org", "protocol": "jsonrpc", "calls": ["get*"]}
GRAPHQL = {"host": "a.org", "protocol": "graphql", "read-only": True}
JSON = "Content-Type: application/json"
ACCEPT = "Accept: application/json, text/event-stream"


def request(start, *headers, body=b""):
    length = [f"Content-Length: {len(body)}"] * bool(body)
    return (
        "\r\n".join([f"{start} HTTP/1.1", "Host: a.org", *headers, *length, "", ""]).encode() + body
    )


def post(content, *headers, at="/", kind=JSON):
    body = content if isinstance(content, bytes) else json.dumps(content).encode()
    return request(f"POST {at}", *filter(None, [kind]), ACCEPT, *headers, body=body)


def rpc(method, **keys):
    return {"jsonrpc": "2.0", "id": 7, "method": method, **keys}


def tool(name, **params):
    return rpc("tools/call", params={"name": name, **params})


def query(text, **keys):
    return {"query": text, **keys}


def stored(text):
    return {"persistedQuery": {"version": 1, "sha256Hash": hashlib.sha256(text).hexdigest()}}


def answer_of(wire):
    head, _, body = wire.lanes.farewell.partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)


def short(value):
    return (
        value["protocol"] if isinstance(value, dict) and "protocol" in value else repr(value)[-50:]
    )


ALLOWED = [
    (RPC, post(rpc("getBalance", params=["x" * 200, {"method": "send", "Method": 1}]))),
    (RPC, post([rpc("getA"), {"method": "getB"}], at="/rpc?key=1")),
    (RPC, post(rpc("get"), kind="content-type: Application/JSON; charset=UTF-8")),
    (MCP, post(rpc("initialize", params={"clientInfo": {"name": "x" * 200}}), at="/mcp")),
    (
        MCP,
        post(tool("get", arguments={"name": "x" * 200}), "Mcp-Method: tools/call", "Mcp-Name: get"),
    ),
    (MCP, post(tool("geté"), "Mcp-Name: =?base64?Z2V0w6k=?=")),
    (MCP, post([rpc("tools/list"), {"jsonrpc": "2.0", "id": 1, "result": {}}])),
    (MCP, post(rpc("tasks/update", params={"taskId": "1", "inputResponses": {}}))),
    (MCP, request("GET /mcp", "Accept: text/event-stream")),
    (MCP, request("DELETE /mcp", "Mcp-Session-Id: 1")),
    (GRAPHQL, post(query('{ mutation(a: "mutation { a }") } # mutation' + "x" * 200))),
    (GRAPHQL, post(query("# no mutation\r\n{a}\r\n"))),
    (GRAPHQL, post([query("query A { ...F } fragment F on T { a }", operationName="A")] * 2)),
    (GRAPHQL, post(query("subscription { a }", variables={"a": "x" * 200}, operationName=None))),
    (GRAPHQL, post(query("{a}", extensions=stored(b"{a}") | {"clientLibrary": {}}))),
    (GRAPHQL, request("GET /graphql?query=%7Ba%7D&variables=%7B%7D&key=1")),
]
WRITES = {"protocol": "graphql", "paths": ["/"]}
OFFERED = [
    (RPC, post(rpc("send")), {"protocol": "jsonrpc", "calls": ["send"], "paths": ["/"]}),
    (
        RPC,
        post([rpc("get"), {"method": "send"}, rpc("drop")]),
        {"protocol": "jsonrpc", "calls": ["send", "drop"], "paths": ["/"]},
    ),
    (
        RPC,
        post(b'{"method":"\\u0073end"}'),
        {"protocol": "jsonrpc", "calls": ["send"], "paths": ["/"]},
    ),
    (
        RPC,
        post(rpc("get"), at="/v3/k"),
        {"protocol": "jsonrpc", "calls": ["get"], "paths": ["/v3/k"]},
    ),
    (MCP, post(tool("drop")), {"protocol": "mcp", "tools": ["drop"], "paths": ["/"]}),
    (
        MCP,
        post([tool("get"), tool("drop")]),
        {"protocol": "mcp", "tools": ["drop"], "paths": ["/"]},
    ),
    (MCP, post(rpc("ping"), at="/x"), {"protocol": "mcp", "tools": [], "paths": ["/x"]}),
    (
        MCP,
        post(rpc("Tools/Call")),
        {"protocol": "jsonrpc", "calls": ["Tools/Call"], "paths": ["/"]},
    ),
    (MCP, request("GET /health"), {"methods": ["GET"], "paths": ["/health"]}),
    (GRAPHQL, post(query("mutation { a }")), WRITES),
    (GRAPHQL, post(query("\ufeff,# query\r mutation{a}")), WRITES),
    (GRAPHQL, post(query("#\r{\nmutation{a} #\r}")), WRITES),
    (GRAPHQL, post(query("query A {a} mutation B {b}", operationName="B")), WRITES),
    (GRAPHQL, post(query("query A {a} mutation B {b}", operationName="A")), WRITES),
    (GRAPHQL, post([query("{a}"), query("mutation{a}")]), WRITES),
    (GRAPHQL, post(query('#\r{a(b: """\nmutation{a} #""")}')), WRITES),
    (GRAPHQL, request("GET /?query=" + quote("mutation{a}")), WRITES),
    (GRAPHQL, post({"extensions": stored(b"mutation{a}")}), WRITES),
    (GRAPHQL, post(query("{a}", extensions=stored(b"mutation{a}"))), WRITES),
    (GRAPHQL, post(query("{a}", documentId="1")), WRITES),
    (GRAPHQL, request("GET /?extensions=" + quote(json.dumps(stored(b"{a}")))), WRITES),
    (GRAPHQL, request("GET /?query={a}&doc_id=1"), WRITES),
    (GRAPHQL, post(query("{a}"), at="/repos/a/forks"), GRAPHQL | {"paths": ["/repos/a/forks"]}),
]
HARMLESS = [(RPC, rpc("get")), (MCP, tool("get")), (GRAPHQL, query("{a}"))]
UNCLEAR = [
    *(
        (rule, sent, why)
        for rule, content in HARMLESS
        for body in [json.dumps(content).encode()]
        for sent, why in (
            (post(body[:-1]), "not valid JSON"),
            (post(body + body), "not valid JSON"),
            (post(body.decode().encode("utf-16")), "not valid JSON"),
            (post(body[:-1] + b',"params":NaN}'), "not valid JSON"),
            (post(body[:-1] + b"," + body[1:]), "a key twice"),
            (post(b"[" * 100_000), "nested too deeply"),
            (post([]), "neither an object"),
            (post([[content]]), "neither an object"),
            (post([content] * 1001), "more than 1,000"),
            (post(content | {"Method": "send", "Query": "mutation{a}"}), "unknown key"),
            (post(gzip.compress(body, mtime=0), "Content-Encoding: gzip"), "compressed"),
            (post(body, "Content_Encoding: br"), "compressed"),
            (post(body, kind=None), "Content-Type"),
            (post(body, kind="Content_Type: application/json"), "Content-Type"),
            (post(body, kind="Content-Type: application/x-www-form-urlencoded"), "Content-Type"),
            (post(body, kind="Content-Type: multipart/form-data; boundary=a"), "Content-Type"),
            (post(body, kind=f"{JSON}; charset=utf-7"), "Content-Type"),
            (post(body, "Content-Type: application/graphql"), "Content-Type"),
            (post(body, "Connection: content-type"), "drop its Content-Type"),
            (post(body, "X-HTTP-Method-Override: GET"), "overrides"),
            (post(body, at="/?_method=DELETE"), "overrides"),
            (post(body, at="/?a;Method=send;QUERY[]=mutation{a}"), "its URL has"),
            (request("PUT /", JSON, body=body), "not POST"),
            (request("GET /", JSON, ACCEPT, body=body), "not POST"),
            (request("GET /?query={a}", ACCEPT, "Upgrade: WebSocket"), "WebSocket"),
        )
    ),
    (RPC, request("GET /?method=send"), "its URL has"),
    (RPC, post(rpc(["get"])), "no name"),
    (RPC, post(rpc("get\0")), "no name"),
    (RPC, post(tool("drop") | {"method": "get", "query": "mutation{a}"}), "unknown key"),
    (MCP, request("GET /mcp?method=tools/call", ACCEPT), "its URL has"),
    (MCP, request("DELETE /mcp"), "not POST"),
    (MCP, post(tool("get", Name="drop")), "exactly one tool"),
    (MCP, post(tool("get", **{"name\0x": "drop"})), "exactly one tool"),
    (MCP, post(rpc("tools/call", params=["drop"])), "exactly one tool"),
    (MCP, post(tool("drop") | {"result": 1}), "unknown key"),
    (MCP, post(tool("get"), "Mcp-Name: drop"), "Mcp-Name"),
    (MCP, post(rpc("ping"), "Mcp-Method: tools/call"), "Mcp-Method"),
    (GRAPHQL, post(query("{a")), "not valid"),
    (GRAPHQL, post(query("{a}#\u2028mutation{a}")), "different ways"),
    (GRAPHQL, post(query("{a}", operationName="Stored")), "operationName"),
    (GRAPHQL, post(query(["{a}"])), "no query"),
    (GRAPHQL, post(query("{a} type A {a: A}")), "defines types"),
    (GRAPHQL, post(query("{a" * 5000)), "nested too deeply"),
    (GRAPHQL, post([query("{a}" + " " * 300_000)] * 2), "longer than"),
    (GRAPHQL, request("GET /?query={a}&query=mutation{a}"), "a field twice"),
    (GRAPHQL, request("GET /?query={a}&Query=mutation{a}"), "its URL has"),
]


@any_split
@pytest.mark.parametrize(("rule", "sent"), ALLOWED, ids=short)
def test_what_a_rule_allows_arrives_unchanged_and_the_next_request_too(rule, sent, size):
    wire = Wire(rule, size=size)
    assert wire.up(sent * 2) == sent * 2
    assert wire.down(OK * 2) == OK * 2
    assert not wire.objections


@pytest.mark.parametrize(("rule", "sent", "offered"), OFFERED, ids=short)
def test_a_refused_call_sends_nothing_and_offers_the_narrowest_rule(rule, sent, offered):
    wire = Wire(rule)
    assert wire.up(sent) == b""
    assert [each.rule for each in wire.objections] == [parse_net_rule({"host": "a.org"} | offered)]
    assert Wire([rule, str(wire.objections[0].rule)]).up(sent) == sent


@pytest.mark.parametrize(("rule", "sent", "why"), UNCLEAR, ids=short)
def test_what_a_server_could_read_otherwise_is_refused_with_no_rule_on_offer(rule, sent, why):
    wire = Wire(rule)
    assert wire.up(sent) == b""
    (objection,) = wire.objections
    assert why in objection.detail and objection.rule is None
    status, content = answer_of(wire)
    assert status == 400 and why in json.dumps(content)
    unjudged = Wire({"host": "a.org", "paths": ["*"]}).up(sent)
    assert unjudged.replace(b"Connection: close\r\n", b"") == sent


def test_a_star_in_a_name_or_an_overridden_path_is_offered_no_rule():
    for sent in (post(tool("*")), post(tool("get"), "X-Original-URL: /admin")):
        wire = Wire(MCP)
        assert wire.up(sent) == b""
        assert [each.rule for each in wire.objections] == [None]


def test_the_refusal_has_the_form_of_its_protocol():
    def answer(rule, sent):
        wire = Wire(rule)
        wire.up(sent)
        return answer_of(wire)

    error = {"jsonrpc": "2.0", "id": 7, "error": {"code": -32050, "message": ""}}
    assert answer(MCP, post(tool("drop"))) == (200, error)
    batch = [rpc("get"), {"method": "get"}, rpc("send", id="a")]
    assert answer(RPC, post(batch)) == (200, [error, error | {"id": "a"}])
    assert answer(RPC, post({"method": "send"})) == (403, error | {"id": None})
    status, (first, second) = answer(GRAPHQL, post([query("{a}"), query("mutation{a}")]))
    assert (status, first) == (200, second)
    assert first["errors"][0]["extensions"] == {"code": "FORBIDDEN"}


def test_under_the_older_transport_the_server_gets_only_the_id_of_a_refused_call():
    wire = Wire(MCP)
    passed = wire.up(post(tool("drop", arguments={"a": 1}), at="/messages/?session_id=1"))
    assert passed == post(rpc("pysb-kernel/refused"), at="/messages/?session_id=1")
    assert wire.up(post(tool("drop"), at="/other?session_id=1")) == b""
    assert len(wire.objections) == 2
    for naming in ("Mcp-Method: tools/call", "Mcp-Name: drop"):
        assert Wire(MCP).up(post(tool("drop"), naming, at="/messages/?session_id=1")) == b""


def test_a_second_rule_adds_only_what_it_names():
    rules = [MCP, MCP | {"tools": ["put"]}, RPC | {"calls": ["own/*"]}, GRAPHQL]
    sent = post([tool("get"), tool("put"), rpc("own/a")])
    assert Wire(rules).up(sent) == sent
    wire = Wire([*rules, MCP | {"tools": ["drop"], "paths": ["/other"]}])
    assert wire.up(post(tool("drop"))) == b""
    assert wire.objections[0].rule.application.names == ("drop",)


def test_a_person_is_asked_about_every_call_of_a_batch():
    wire, names, asked = Wire(RPC), [f"send{number}" for number in range(20)], []
    wire.inspector._report = lambda _, __, ___, calls: asked.extend(call.name for call in calls)
    sent = post(list(map(rpc, names)))
    assert (wire.up(sent), asked) == (sent, names)


@any_split
def test_a_chunked_body_is_judged_whole_and_its_client_is_told_to_go_on(size):
    head = request("POST /", JSON, "Transfer-Encoding: chunked", "Expect: 100-continue")
    for body, passes in ((b'{"method":"get"}', True), (b'{"method":"put"}', False)):
        wire = Wire(RPC, size=size)
        assert wire.up(head) == b""
        assert wire.lanes.interim == b"HTTP/1.1 100 Continue\r\n\r\n"
        passed = wire.up(b"9\r\n%s\r\n7\r\n%s\r\n0\r\nA: b\r\n\r\n" % (body[:9], body[9:]))
        assert passed == request("POST /", JSON, body=body) * passes


def test_a_body_is_refused_past_its_own_limit_or_that_of_all_together(monkeypatch):
    def problem(wire, sent):
        assert wire.up(sent) == b""
        return "".join(each.detail for each in wire.objections)

    limit = bodies.MAX_BODY_BYTES
    assert "over 16 MiB" in problem(
        Wire(RPC), request("POST /", JSON, f"Content-Length: {limit + 1}")
    )
    chunked = request("POST /", JSON, "Transfer-Encoding: chunked") + b"fffffff\r\n"
    assert "over 16 MiB" in problem(Wire(RPC), chunked + bytes(limit + 1))
    monkeypatch.setattr(bodies.HeldBody, "_total", bodies.MAX_HELD_BYTES - 1000)
    first = Wire(RPC)
    assert not problem(first, chunked + bytes(600))
    assert "under way" in problem(Wire(RPC), chunked + bytes(600))
    first.lanes.outbound.close()
    assert not problem(Wire(RPC), chunked + bytes(600))


def test_the_profile_that_counts_is_that_in_force_when_the_body_is_whole():
    wire, sent = Wire(MCP), post(tool("get"))
    wire.up(sent[:-1])
    assert wire.inspector.follow(policy_of(MCP | {"tools": []}, False))
    assert wire.up(sent[-1:]) == b"" and wire.objections


@pytest.mark.parametrize(
    ("before", "after", "holds"),
    [
        (MCP, MCP, True),
        (MCP, "a.org", True),
        (MCP, MCP | {"tools": ["put"]}, False),
        ("a.org", MCP, False),
    ],
)
def test_a_call_under_way_goes_on_only_if_the_next_profile_is_seen_to_allow_it(
    before, after, holds
):
    wire = Wire(before, secret=True)
    wire.up(post(tool("get")))
    assert wire.inspector.follow(policy_of(after, True)) == holds
