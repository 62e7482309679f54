"""Each parser of hostile input, with its seeds and the property that any bytes must keep.

A check returns whether its input got past the parser, as far as the property. Any error that it
does not expect is a fault. No check opens a connection or writes a file.
"""

import asyncio
import copy
import errno
import json
import os
import re
import socket
import ssl
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import h11
import yaml

from pysb_kernel.broker.inet import address as inet_address
from pysb_kernel.broker.inet import names as inet_names
from pysb_kernel.broker.sockets import SocketCalls
from pysb_kernel.gateway.tls_hello import BadHello, HelloReader
from pysb_kernel.output.filter import MalformedOutput, OutputFilter
from pysb_kernel.policy.errors import ProfileError, RuleRefused
from pysb_kernel.policy.network_hosts import parse_name
from pysb_kernel.policy.network_http import normal_path
from pysb_kernel.profiles.editing import with_rules
from pysb_kernel.session import selector
from pysb_kernel.vm.packets import Packets
from pysb_kernel.vm.protocol import FIRST_GUEST_STREAM
from pysb_kernel.vm.streams import Streams
from pysb_kernel.vm.supervisor import claims, fuse
from pysb_kernel.wire import frames, values
from tests.fuzz import aws, postgres
from tests.gateway import test_addresses, test_postgres_parts, test_protocols, test_stages
from tests.output import test_filter
from tests.session import test_selector
from tests.support import filtering, hostile_outputs
from tests.support.codec import cross, decode_node
from tests.support.network import SECRET, client_hello
from tests.support.policy import catalogue_of, loads
from tests.vm import test_claims
from tests.wire import test_values, test_values_numpy, test_values_pandas


class Target(NamedTuple):
    check: Callable[[bytes], bool]
    seeds: list[bytes]


def as_json(*seeds: object) -> list[bytes]:
    return [json.dumps(seed).encode() for seed in seeds]


def from_json(check: Callable[[object], bool]) -> Callable[[bytes], bool]:
    """For what arrives inside a frame."""

    def parsed(data: bytes) -> bool:
        text = b'{"value":%s}' % data
        try:
            [frame] = frames.FrameReader().feed(struct.pack("!IH", len(text), 0) + text)
        except frames.FrameError:
            return False
        return check(frame.message["value"])

    return parsed


def halves(data: bytes) -> tuple[bytes, bytes]:
    cut = sum(data) % (len(data) + 1)
    return data[:cut], data[cut:]


def frame(message: frames.Message, *buffers: bytes) -> bytes:
    return b"".join(frames.encode(message, buffers))


def any_frames(data: bytes) -> bool:
    """A split changes nothing, and a frame that was read can be sent on."""

    def read(*pieces: bytes) -> list[bytes] | None:
        reader = frames.FrameReader()
        try:
            found = [one for piece in pieces for one in reader.feed(piece)]
        except frames.FrameError:
            return None
        return [frame(one.message, *one.buffers) for one in found]

    whole = read(data)
    assert whole == read(*halves(data))
    assert whole is None or read(*whole) == whole
    return bool(whole)


def encoded(*examples: object) -> list[bytes]:
    pairs = [pair for pair in map(values.encode, examples) if "value" in pair[0]]  # The small ones.
    return as_json(*([head["value"], b"".join(buffers).hex()] for head, buffers in pairs))


@from_json
def any_value(sent: object) -> bool:
    """What was decoded crosses again, and keeps its type."""
    match sent:
        case [node, str(digits)] if re.fullmatch("([0-9a-f]{2})*", digits):
            try:
                value = decode_node(node, *filter(None, [bytes.fromhex(digits)]))
            except values.MalformedValue:
                return False
            assert type(cross(value)) is type(value)
            return True
    return False


YAML = [
    b"""version: 1  # kept
default: p
provider: auto
profiles:
  q: &q {extends: notebook, env: {A: "${A:-b}", "L*": x}, unenv: [B*]}
  p:
    extends: q
    expose-ro: [~/a, b]  # kept
    expose-rw:
      - out
    # kept
    ignore: ["*.pem", raw/*.csv, '/nowhere/**/k']
    net:
      - {host: a.org, methods: [GET], paths: /v1/*, headers: {x: y}, query: {k: [v]}}
      - DENY|tcp|10.0.0.0/8|80-90,443|OUT
      - "[::1]:80"
    secrets: {K: {from-env: A, hosts: ["*.a.org"]}}
  r: *q
""",
    b"""---
profiles:
  p:
    python-import:
    - DENY: os
    - math
    python-api: [ALLOW:threads, DENY:os.system]
    eval-syntax: [arith, loop,]
    eval-attribute: !!str str-methods
    eval-timeout: 5s
    max-memory: 1.5GiB
    net: >-
      a.org
    ? state
    : private
...
""",
    b'{"profiles": {"p": {"expose-ro": "a", "net": [], "max-disk": 9, "checkpoint": true}}}',
    b"profiles:\n p:\n  net:\n   host: a.org  # kept\n   paths: [/a]\n  python-import: {DENY: a}\n",
    b"profiles:\r\n  p:\r\n  notebook: ~\r\nlearn: no\r\n",
    "# kept\nprofiles: {p: {net: {host: é.org}}, q: }".encode("utf-16"),
]
LINES = [
    b"""# kept
os-sandbox=landlock
expose-ro=a  # kept
expose-ro=/nowhere/b c
expose-rw=${A:-${B:-out}}
ignore=*.pem
env=A*=${A*}
unenv=B
net=ALLOW|tcp,udp|10.0.0.0/8|80-|OUT
net=DENY|*|*.a.org|*|*
include "more.py-sandboxes"
""",
    b"""python-import=math, json
python-api=DENY:threads,os.system
eval-syntax:p=arith,compare
eval-timeout=5s # kept
eval-call=DENY:a*
max-memory=1GB
qemu.memory=1G
py-sandbox=true
include-platform=linux "other"
""",
]
SAVED = [
    ["expose-ro=/nowhere/b c", "expose-rw=/nowhere/project/a"],
    ["net=b.org:80", "max-memory=8GB"],
    ["python-import=csv", "eval-syntax=func", "eval-timeout=60s"],
]


def any_edit(name: str, data: bytes) -> bool:
    """A rule is refused for a stated reason, or is added with every comment kept."""
    try:
        old = catalogue_of(data, name)
    except ProfileError:
        return False
    try:
        source, _ = with_rules(old, "p" if "p" in old.names else old.default, SAVED[len(data) % 3])
    except RuleRefused as refused:
        assert not re.search("would not mean|cannot be written", str(refused))
        return False
    assert _comments(name, source.text) == _comments(name, old.document.main.text)
    return True


def _comments(name: str, text: str) -> int:
    """How often `# kept` stands outside a YAML value."""
    tokens = yaml.scan(text, yaml.CBaseLoader) if name.endswith(".yaml") else ()
    spans = [text[token.start_mark.index : token.end_mark.index] for token in tokens]
    return text.count("# kept") - sum(span.count("# kept") for span in spans)


def any_selector(data: bytes) -> bool:
    """The body is the cell's own end, and the line can be written again."""
    source = data.decode(errors="surrogateescape")
    try:
        read = selector.parse(source)
    except selector.SelectorError:
        return False
    assert source.endswith(read.body) and (read.name or read.limits or read.body == source)
    if read.name:
        lists = {"in": read.inputs, "out": read.outputs}
        options = " ".join(f"{key}={','.join(names)}" for key, names in lists.items() if names)
        again = selector.parse(f"%%sandbox {read.name} {options}\n{read.body}")
        assert replace(again, skipped_lines=read.skipped_lines, limits=read.limits) == read
    return bool(read.name)


def any_inet_address(data: bytes) -> bool:
    """An error is one of Linux's, and an address packs to itself."""
    found = []
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            endpoint = inet_address.unpack(data, family)
        except OSError as error:
            assert error.errno in (errno.EINVAL, errno.EAFNOSUPPORT)
        else:
            assert not endpoint or inet_address.unpack(endpoint.pack(family), family) == endpoint
            found.append(endpoint)
    return any(found)


def any_unix_address(data: bytes) -> bool:
    """A path is just the bytes before the first NUL. An abstract name is refused."""
    call = SimpleNamespace(args=(0, 0, len(data)), read=lambda _, size: data[:size])
    sockets = SimpleNamespace(_refused=lambda *_: LookupError())
    try:
        path = SocketCalls._address(sockets, call, "connect")
    except LookupError:
        assert data[2:3] in (b"", b"\0")
    except OSError as error:
        assert error.errno == errno.EINVAL
    else:
        assert path and os.fsencode(path) == data[2:].split(b"\0")[0]
        return True
    return False


_SERVER = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)


def any_hello(data: bytes) -> bool:
    """A split changes nothing, and OpenSSL finds no other name than the one that is judged."""

    def read(*pieces: bytes) -> list[str | None]:
        reader = HelloReader()
        with suppress(BadHello):
            if any(map(reader.feed, pieces)):
                return [reader.server_name]
        return []

    ours, theirs = read(data), []
    assert ours == read(*halves(data))
    if ours and (ours[0] or "").isascii():
        _SERVER.sni_callback = lambda _, name, __: theirs.append(name)
        incoming = ssl.MemoryBIO()
        incoming.write(data)
        with suppress(ssl.SSLError):
            _SERVER.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
        assert theirs[:1] in ([], ours)
    return bool(theirs)


def any_query(data: bytes) -> bool:
    """A question names only a host, and its answer repeats it."""
    if question := inet_names.read_question(data):
        assert question.name is None or parse_name(question.name) == question.name
        answer = inet_names.Names().answer(question)
        assert answer[:2] == data[:2] and answer[12:].startswith(question.packet[12:])
    return bool(question)


REQUESTS = [
    test_stages.GET * 2,
    b"POST /v1/%2e/a/../b?c=d HTTP/1.1\r\nHost: a.org:443\r\nContent-Length: 2\r\n\r\nhi",
    b"POST https://a.org/v1/x HTTP/1.1\r\nHost: a.org\r\nTransfer-Encoding: chunked\r\n\r\n"
    b"2;x\r\nhi\r\n0\r\nA: b\r\n\r\nGET /v2 HTTP/1.0\r\nHost: b.org\r\n\r\n",
    b"GET /v1/ HTTP/1.1\r\nHost: a.org\r\nConnection: upgrade\r\nUpgrade: websocket\r\n"
    b"Authorization: Basic YTpi\r\nX-Key: KEY\r\nExpect: 100-continue\r\n\r\n",
]
REPLIES = [
    b"HTTP/1.1 100 Continue\r\n\r\n" + test_stages.OK,
    b"HTTP/1.1 200 KEY\r\nA: KEY\r\nTransfer-Encoding: chunked\r\n\r\n"
    b"1\r\na\r\n0\r\nB: KEY\r\n\r\n",
    b"HTTP/1.1 200 OK\nA \t: KEY\n KEY :\nContent-Length : 9\n"
    b"Transfer-Encoding: chunked\n\n0\r\n\r\n",
    b"HTTP/1.0 304 OK\r\nContent-Encoding: gzip\r\n\r\nKEY",
    b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\n\r\n\x81\x02hi\x01\x7e\x00\x30KEY",
    b"HTTP/1.1 101 KEY\r\nUpgrade: websocket\r\n\r\n\x89%cKEY\x01\x05%s\x89\0\x80%c%s"
    % (len(SECRET), SECRET[:5].encode(), len(SECRET) - 5, SECRET[5:].encode()),
]


def any_request(data: bytes) -> bool:
    """Read anew, all that reaches the server is for the allowed host and paths."""
    test_stages.Wire(size=7).up(data)
    wire = test_stages.Wire(test_stages.V1_ONLY, secret=True)
    passed = b"".join(map(wire.up, halves(data.replace(b"KEY", wire.placeholder))))
    has_passed = bool(passed)
    while passed:
        server = h11.Connection(h11.SERVER)
        server.receive_data(passed)
        request = server.next_event()
        path = re.sub(rb"(?i)^https?://a\.org\.?(:[0-9]*)?|\?.*", b"", request.target)
        assert normal_path(path.decode()).startswith("/v1/")
        assert re.fullmatch(
            rb"(?i)a\.org\.?(:[0-9]*)?", dict(request.headers).get(b"host", b"a.org")
        )
        while isinstance(event := server.next_event(), h11.Data):
            pass
        passed = b"" if event is h11.NEED_DATA else server.trailing_data[0]
    return has_passed


def any_reply(data: bytes) -> bool:
    """The secret is nowhere in the HTTP that comes back, nor in a WebSocket message."""
    wire = test_stages.Wire(secret=True)
    wire.up((test_stages.GET + REQUESTS[-1])[len(data) % 2 * len(test_stages.GET) :])
    passed = b"".join(map(wire.down, halves(data.replace(b"KEY", SECRET.encode()))))
    passed += wire.lanes.inbound.finish()
    upgraded = _after_upgrade(passed)
    for text in (passed.removesuffix(upgraded), *_websocket_messages(upgraded)):
        assert SECRET.encode() not in text
    return bool(passed)


def any_call(rule: dict[str, object], is_harmless: Callable[[Any], bool], data: bytes) -> bool:
    """Read as the most lenient of servers would, what arrives asks for nothing but `get`."""

    def lenient(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key.casefold(): value for key, value in pairs}

    wire = test_stages.Wire(rule)
    passed = b"".join(map(wire.up, halves(test_protocols.post(data))))
    if not passed:
        assert wire.objections and json.loads(wire.lanes.farewell.partition(b"\r\n\r\n")[2])
        return wire.objections[0].action != "connect"
    assert passed.endswith(b"\r\n\r\n" + data)
    content = json.loads(data, object_pairs_hook=lenient)
    assert all(map(is_harmless, content if isinstance(content, list) else [content]))
    return True


def _runs_only_get(message: dict[str, Any]) -> bool:
    return message.get("method") != "tools/call" or message["params"]["name"].startswith("get")


def _only_reads(entry: dict[str, Any]) -> bool:
    """With another lexer than the gateway's: no definition starts with `mutation`."""
    text = re.sub(
        r'"""(?:\\"""|.)*?"""|"(?:\\.|[^"\\])*"|#[^\n\r]*', " ", entry["query"], flags=re.S
    )
    while (outer := re.sub(r"\{[^{}]*\}", ";", text)) != text:
        text = outer
    return not re.search(r"(^|;)[\s,\ufeff]*mutation\b", text)


GRAPHQL_URLS = [
    b"query=%7Ba%7D&variables=%7B%7D&key=1",
    b"operationName=A&query=query+A{a}%23%0A&extensions={}&a=mutation{b};b",
    b"query={a}&Query=mutation{a}",
]


def any_graphql_url(data: bytes) -> bool:
    """Split at either mark and in any case, no `query` in a URL that arrives has a mutation."""
    if not re.fullmatch(rb"[!-~]*", data):
        return False
    passed = test_stages.Wire(test_protocols.GRAPHQL).up(
        test_protocols.request(f"GET /?{data.decode()}")
    )
    for text in (data.decode(), data.decode().replace(";", "&")) if passed else ():
        queries = [value for name, value in parse_qsl(text) if name.lower() == "query"]
        assert queries and all(_only_reads({"query": each}) for each in queries)
    return bool(passed)


def _call_target(rule: dict[str, object], is_harmless: Callable[[Any], bool]) -> Target:
    cases = (*test_protocols.ALLOWED, *test_protocols.OFFERED)
    bodies = [case[1].partition(b"\r\n\r\n")[2] for case in cases if case[0] is rule]
    return Target(partial(any_call, rule, is_harmless), list(filter(None, bodies)))


def _after_upgrade(replies: bytes) -> bytes:
    """What a client would take for WebSocket frames."""
    while replies:
        client = h11.Connection(h11.CLIENT)
        client.send(h11.Request(method="GET", target="/", headers=[("Host", ""), ("Upgrade", "a")]))
        client.receive_data(replies)
        try:
            while (event := client.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
                if isinstance(event, h11.EndOfMessage):
                    break
        except h11.RemoteProtocolError:
            break
        if client.their_state is h11.SWITCHED_PROTOCOL:
            return client.trailing_data[0]
        replies = b"" if event is h11.NEED_DATA else client.trailing_data[0]
    return b""


def _websocket_messages(data: bytes) -> Iterator[bytes]:
    """Each control frame's payload, and each message with its fragments joined (RFC 6455)."""
    message = b""
    while len(data) >= 2:
        first, length = data[0], data[1] & 0x7F
        start = {126: 4, 127: 10}.get(length, 2)
        end = start + (int.from_bytes(data[2:start]) if start > 2 else length)
        payload, data = data[start:end], data[end:]
        if first & 0x08:
            yield payload
        else:
            yield (message := message + payload)
            message = b"" if first & 0x80 else message


def any_file_request(data: bytes) -> bool:
    """The requests are the stream's own bytes, and a short body is EINVAL."""
    reader, size = fuse.RequestReader(), 0
    with suppress(fuse.ProtocolError):
        for request in (one for piece in halves(data) for one in reader.feed(piece)):
            size += 40 + len(request.body)
            assert data[:size].endswith(request.body)
            try:
                request.fields("Q")
                assert "\0" not in "".join(request.texts(8, 2))
            except OSError as error:
                assert error.errno == errno.EINVAL
    return size > 0


def any_packets(data: bytes) -> bool:
    """What a guest sends is carried, or ends its link. No descriptor is left open."""

    heard = []

    async def carry() -> None:
        with ExitStack() as stack:
            pairs = (*socket.socketpair(), *socket.socketpair(type=socket.SOCK_SEQPACKET))
            port, guest, line, _ = map(stack.enter_context, pairs)

            def on_message(sent: frames.Frame) -> None:
                if "packet" in sent.message:
                    packets.receive(sent)
                    heard.append(sent)

            streams = stack.enter_context(closing(Streams(port, on_message, str)))
            packets = stack.enter_context(closing(Packets(line, streams, in_guest=False)))
            guest.sendall(data)
            streams.port.poll()

    before = len(os.listdir("/proc/self/fd"))
    asyncio.run(carry())
    assert len(os.listdir("/proc/self/fd")) <= before
    return bool(heard)


@from_json
def any_claim(claimed: object) -> bool:
    """A guest's refusal is shown only in the host's own, printable words."""
    with suppress(frames.FrameError):
        message = claims.reworded(test_claims.closed_view(), claimed).message
        assert message.isprintable() and message.startswith('Profile "p" does not let this cell ')
        return True
    return False


def any_markup(data: bytes) -> bool:
    """Another parser finds nothing in the result that would run or load."""
    pages = []
    for mime in ("text/html", "text/markdown", "image/svg+xml", "text/latex"):
        shown, _ = filtering.display({mime: data.decode(errors="replace")})
        pages.append(shown.get("text/html", ""))
        assert not filtering.hazards(pages[-1])
    return any(pages)


@from_json
def any_output(sent: object) -> bool:
    """A message is filtered or refused, and never edited."""
    passed = []
    match copy.deepcopy(sent):
        case [str(kind), content]:
            for level in ("text", "safe", "scripts", "trusted"):
                outputs = OutputFilter()
                check = outputs.reply if kind.endswith("_reply") else outputs.message
                with suppress(MalformedOutput):
                    passed.append(json.dumps(check(level, kind, content).content, allow_nan=False))
            assert content == sent[1]
    return bool(passed)


_WIDGET = {"_model_module": "@jupyter-widgets/controls", "_model_name": "HTMLModel", "value": "<b>"}
_COMM = {"comm_id": "a", "target_name": "jupyter.widget", "data": {"state": _WIDGET}}
_PANDAS = [*test_values_pandas.SEEDS, *test_values_pandas.FRAMES.values()]
_PLACES = [("127.0.0.1", socket.AF_INET), ("::1", socket.AF_INET6), ("0.0.0.0", socket.AF_INET6)]
_UNIX = struct.pack("H", socket.AF_UNIX)
_STREAM = [
    frame({"packet": {"op": "stream"}, "socket": FIRST_GUEST_STREAM}),
    frame({"packet": {"op": "datagram"}}, b"a"),
    frame({"stream": FIRST_GUEST_STREAM}, b"a"),
    frame({"stream": FIRST_GUEST_STREAM, "credit": 1}),
    frame({"packet": "taken"}),
]

TARGETS = {
    "frames": Target(any_frames, [frame({"a": [1.5e300, None, "é"]}, b"ab", b""), *_STREAM]),
    "codec": Target(any_value, encoded(*test_values.EXAMPLES)),
    "codec-numpy": Target(any_value, encoded(*test_values_numpy.EXAMPLES.values())),
    "codec-pandas": Target(any_value, [seed for seed in encoded(*_PANDAS) if len(seed) < 2000]),
    "yaml": Target(partial(loads, "sandbox.yaml"), YAML),
    "yaml-editor": Target(partial(any_edit, "sandbox.yaml"), YAML),
    "lines": Target(partial(loads, ".py-sandboxes"), LINES),
    "lines-editor": Target(partial(any_edit, ".py-sandboxes"), LINES),
    "selector": Target(any_selector, [source.encode() for source in test_selector.READ]),
    "inet-address": Target(
        any_inet_address,
        [inet_address.Endpoint.of(host, 80).pack(family) for host, family in _PLACES],
    ),
    "unix-address": Target(any_unix_address, [_UNIX + b"/a/\xff\0b", _UNIX + b"\0a", _UNIX]),
    "tls-hello": Target(
        any_hello,
        [test_stages.HELLO, client_hello(None), test_stages.in_records(test_stages.HELLO, 99)],
    ),
    "dns": Target(
        any_query,
        [test_addresses.query(b"A.org"), test_addresses.query(b"1.0.0.127.in-addr.arpa", 12)],
    ),
    "http-request": Target(any_request, REQUESTS),
    "http-reply": Target(any_reply, REPLIES),
    "jsonrpc": _call_target(test_protocols.RPC, lambda call: call["method"].startswith("get")),
    "mcp": _call_target(test_protocols.MCP, _runs_only_get),
    "graphql": _call_target(test_protocols.GRAPHQL, _only_reads),
    "graphql-url": Target(any_graphql_url, GRAPHQL_URLS),
    "postgres": Target(test_postgres_parts.any_talk, test_postgres_parts.TALKS),
    "postgres-start": Target(test_postgres_parts.any_start, test_postgres_parts.STARTS),
    "postgres-sql": Target(postgres.any_sql, postgres.STATEMENTS),
    "postgres-login": Target(postgres.any_login, postgres.LOGINS),
    "aws-head": Target(aws.any_head, aws.HEADS),
    "aws-request": Target(aws.any_request, aws.REQUESTS),
    "aws-delete": Target(aws.any_deletion, aws.DELETIONS),
    "aws-chunks": Target(aws.any_chunks, aws.BODIES),
    "fuse": Target(any_file_request, [struct.pack("<II40x4s", 52, fuse.Op.RENAME, b"a\0b\0") * 2]),
    "packets": Target(any_packets, [b"".join(_STREAM), _STREAM[0] * 2, _STREAM[1] * 2]),
    "claims": Target(any_claim, as_json(*map(vars, test_claims.HONEST))),
    "markup": Target(any_markup, [text.encode() for text in hostile_outputs.MARKUP.values()]),
    "outputs": Target(any_output, as_json(*test_filter.SEEDS, ("comm_open", _COMM))),
}
