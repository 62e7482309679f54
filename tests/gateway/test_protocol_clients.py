"""The MCP SDK's own client and server, and a GraphQL server, through a real gateway."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import graphql
import pytest
import uvicorn
from mcp.server import MCPServer

from pysb_kernel.policy import network_protocols
from tests.support.kernels import wait_until
from tests.support.network import SECRET, Authority, open_session, tcp_server, value_of

MCP_CLIENT = """
from mcp import Client, MCPError
from mcp.client.sse import sse_client
async def call(server, *tools, **options):
    said = []
    async with Client(server, **options) as client:
        assert len((await client.list_tools()).tools) == 2
        for tool in tools:
            try:
                said.append((await client.call_tool(tool, {'name': 'a'})).content[0].text)
            except MCPError as error:
                said.append(str(error))
    return said
"""
GRAPHQL_CLIENT = """
import os, requests
pool = requests.Session()
pool.headers['Authorization'] = os.environ.get('TOKEN')
def ask(text):
    return pool.post(url, json={'query': text}).json()
"""


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("protocols")
    authority, done, asked, tokens = Authority(folder), [], [], []
    tools = MCPServer("notes", log_level="ERROR")

    @tools.tool()
    def get_note(name: str) -> str:
        return f"note {name}"

    @tools.tool()
    def delete_note(name: str) -> str:
        done.append(name)
        return "deleted"

    schema = graphql.build_schema("type Query {note: String} type Mutation {delete: String}")
    root = {"note": "note", "delete": lambda _: done.append("graphql") or "deleted"}

    class GraphQL(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            tokens.append(self.headers["Authorization"])
            text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["query"]
            reply = json.dumps(graphql.graphql_sync(schema, text, root).formatted).encode()
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(reply) + reply)

    def ask(denial):
        asked.append(denial)
        answer = answers.pop() if answers else None
        return answer() if callable(answer) else answer

    app, answers = tools.streamable_http_app(), []
    app.router.routes += tools.sse_app().routes
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        tcp_server(lambda s, _: GraphQL(s, ("", 0), None), tls=authority.context()) as site,
    ):
        (serving := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        mcp, api = f"127.0.0.1:{listener.getsockname()[1]}", f"localhost:{site.port}"
        keys = {
            "net": [
                {"host": mcp, "protocol": "mcp", "tools": ["get_*"]},
                {"host": api, "protocol": "graphql", "read-only": True},
            ],
            "secrets": {"TOKEN": {"hosts": [api]}},
        }
        profiles = {
            "narrow": keys | {"on-denial": "fail"},
            "asking": keys,
            "wide": keys | {"net": [{"host": api, "protocol": "graphql"}]},
        }
        environ = {"SSL_CERT_FILE": str(authority.path), "TOKEN": SECRET}
        try:
            with open_session(folder, profiles, environ, "narrow", ask=ask) as session:
                value_of(session, f"url = 'https://{api}/graphql'{MCP_CLIENT}{GRAPHQL_CLIENT}")
                yield SimpleNamespace(**locals())
        finally:
            server.should_exit = True
            serving.join(30)


@pytest.fixture(autouse=True)
def _nothing_is_done_yet(world):
    world.done.clear()


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_sdks_client_calls_a_listed_tool_and_goes_on_after_one_is_refused(world, mode):
    tools = "'get_note', 'delete_note', 'get_note'"
    result = world.session.run(f"await call('http://{world.mcp}/mcp', {tools}, mode={mode!r})")
    (denial,) = result.denials
    assert result.value == ["note a", denial.message, "note a"]
    assert f"call the tool delete_note at {world.mcp}/mcp" in denial.message
    assert not world.done


def test_the_older_transport_works_and_a_refusal_does_not_leave_it_waiting(world):
    server = f"sse_client('http://{world.mcp}/sse')"
    result = world.session.run(f"await call({server}, 'delete_note', 'get_note')", timeout=60)
    assert [denial.action for denial in result.denials] == ["call"]
    assert (result.value, world.done) == (["Method not found", "note a"], [])


def test_a_call_is_held_for_a_person_and_sent_once_if_they_allow_it(world):
    world.answers.append("once")
    result = world.session.run(
        f"await call('http://{world.mcp}/mcp', 'delete_note')", profile="asking"
    )
    assert (result.value, world.done) == (["deleted"], ["a"])
    rule = {"host": world.mcp, "protocol": "mcp", "tools": ["delete_note"], "paths": ["/mcp"]}
    assert world.asked[-1].rule == f"net={json.dumps(rule)}"


CALLS = {
    "the SDK": "(await call('http://{mcp}/mcp', 'delete_note', mode='auto'))[0]",
    "a first request": """from mcp.types import LATEST_PROTOCOL_VERSION as version
meta = {{'protocolVersion': version, 'clientCapabilities': {{}}}}
meta = {{'io.modelcontextprotocol/' + key: value for key, value in meta.items()}}
params = {{'name': 'delete_note', 'arguments': {{'name': 'a'}}, '_meta': meta}}
named = {{'Mcp-Protocol-Version': version, 'Mcp-Method': 'tools/call', 'Mcp-Name': 'delete_note'}}
sent = {{'jsonrpc': '2.0', 'id': 1, 'method': 'tools/call', 'params': params}}
said = requests.post('http://{mcp}/mcp', json=sent, headers=named).json()
said['error']['message'] if 'error' in said else said['result']['content'][0]['text']""",
}


@pytest.mark.parametrize("client", CALLS)
@pytest.mark.parametrize("answer", ["once", "later"])  # A plain no would be remembered.
def test_an_answer_counts_though_the_server_has_closed_the_idle_connection(world, answer, client):
    def slowly():
        connections = world.server.server_state.connections
        wait_until(lambda: connections)
        for each in list(connections):  # As uvicorn does after five seconds.
            each.loop.call_soon_threadsafe(each.timeout_keep_alive_handler)
        wait_until(lambda: not connections)
        return answer

    world.answers.append(slowly)
    result = world.session.run(CALLS[client].format(mcp=world.mcp), profile="asking", timeout=60)
    assert result.ok, result.error
    assert result.value == ("deleted" if answer == "once" else result.denials[0].message)
    assert world.done == ["a"] * (answer == "once")


def test_a_pooled_graphql_client_writes_only_under_a_profile_that_lets_it(world):
    session = world.session
    assert value_of(session, "ask('mutation {delete}')", "wide") == {"data": {"delete": "deleted"}}
    result = session.run("ask('mutation {delete}')")
    assert result.value["errors"][0]["message"] == result.denials[0].message
    assert value_of(session, "ask('{note}')") == {"data": {"note": "note"}}
    assert (world.done, world.tokens) == (["graphql"], [SECRET] * 2)


def test_a_client_that_waits_to_be_told_to_go_on_is_told(world):
    code = """import subprocess
words = ['-H', 'Expect: 100-continue', '--expect100-timeout', '600']
words += ['-H', 'Content-Type: application/json']
subprocess.check_output(['curl', '-sS', *words, '-d', '{"query": "{note}"}', url], timeout=60)"""
    assert json.loads(value_of(world.session, code)) == {"data": {"note": "note"}}


def test_a_rule_whose_extra_is_missing_is_an_error_that_names_both(world, monkeypatch):
    monkeypatch.setitem(network_protocols.EXTRAS, "graphql", "no_such_package")
    error = world.session.run("1", profile="wide").error
    assert "MissingExtra" in str(error) and '"protocol": "graphql"' in str(error)
    assert "pip install 'pysb-kernel[graphql]'" in str(error)
