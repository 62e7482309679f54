"""Secrets and HTTP rules on live connections."""

import base64
import os
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.gateway.test_process import gateways
from tests.support.kernels import wait_until
from tests.support.network import (
    SECRET,
    Authority,
    open_session,
    rules_offered,
    tcp_server,
    value_of,
    web,
)

PRELUDE = """import os, requests
pool = requests.Session()
def bearer(url): return pool.get(url, headers={'Authorization': 'Bearer ' + key})
"""


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    authority, stranger = Authority(folder), Authority(tmp_path_factory.mktemp("stranger"))
    with ExitStack() as stack:
        api = stack.enter_context(tcp_server(web(), tls=authority.context()))
        other = stack.enter_context(tcp_server(web(), tls=authority.context()))
        forged = stack.enter_context(tcp_server(web(), tls=stranger.context()))
        clear = stack.enter_context(tcp_server(web()))
        hosts = [f"localhost:{site.port}" for site in (api, forged, clear, other)]
        profiles = {
            "keyed": {"net": hosts, "secrets": {"KEY": {"from-env": "REAL", "hosts": hosts[:3]}}},
            "plain": {"net": hosts},
            "own": {"net": hosts, "env": {"SSL_CERT_FILE": "/mine.pem"}},
            "curious": {"env": {"RE*": "${RE*}"}},
            "ruled": {"net": [{"host": hosts[0], "methods": ["GET"], "paths": ["/v1/*"]}]},
            "unset": {"secrets": {"KEY": {"from-env": "NOT_SET", "hosts": hosts}}},
        }
        environ = {"SSL_CERT_FILE": str(authority.path), "REAL": SECRET}
        before = set(psutil.Process().children(recursive=True))
        session = stack.enter_context(open_session(folder, profiles, environ, "keyed"))
        urls = {
            name: f"https://{host}" for name, host in zip(("api", "forged"), hosts, strict=False)
        }
        urls |= {"clear": f"http://{hosts[2]}", "other": f"https://{hosts[3]}"}
        key = value_of(session, f"{PRELUDE}globals().update({urls}); key = os.environ['KEY']; key")
        yield SimpleNamespace(**locals())


def authorization(site):
    return site.requests[-1][2]["Authorization"]


def test_the_listed_hosts_get_the_secret_and_another_the_placeholder(world):
    value_of(world.session, "[bearer(url).ok for url in (api, clear, other)]")
    assert authorization(world.api) == authorization(world.clear) == f"Bearer {SECRET}"
    assert authorization(world.other) == f"Bearer {world.key}"
    value_of(world.session, "pool.get(api, auth=('me', key)).ok")
    assert base64.b64decode(authorization(world.api)[6:]).decode() == f"me:{SECRET}"


def test_the_swap_ends_with_the_profile_even_on_a_kept_connection(world):
    value_of(world.session, "bearer(api).ok")
    connections = len(world.api.callers)
    assert value_of(world.session, "bearer(api); 'KEY' in os.environ", "plain") is False
    assert authorization(world.api) == f"Bearer {world.key}"
    assert len(world.api.callers) == connections


def test_a_server_that_cannot_be_verified_gets_nothing(world):
    result = world.session.run("bearer(forged)")
    assert result.error.ename == "SSLError"
    assert "SSL_CERT_FILE" in result.denials[0].message
    assert not world.forged.requests


def holds(pid, text):
    """A process may end meanwhile, as an earlier test's does, or free a part of its memory."""
    gone = suppress(FileNotFoundError, ProcessLookupError)
    with gone, open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, rights = line.split()[:2]
            start, end = (int(edge, 16) for edge in span.split("-"))
            with suppress(OSError):
                if rights.startswith("rw") and text in os.pread(
                    memory.fileno(), end - start, start
                ):
                    return True
    return False


def test_the_secret_is_nowhere_in_the_worker_its_outputs_or_the_log(world):
    code = """replies = [bearer(api + '/reflect'), pool.get(api + '/reflect', auth=('me', key))]
replies += [bearer(api + '/reflect?gzip')]
print([(reply.headers, reply.text) for reply in replies], os.environ)
[reply.status_code for reply in replies]"""
    result = world.session.run(code)
    curious = world.session.run("print(os.environ)", profile="curious")
    assert result.value == [200, 200, 502]
    assert "Bearer " + "*" * len(SECRET) in result.stdout
    assert SECRET not in repr((result, result.outputs, curious))
    ours = set(psutil.Process().children(recursive=True)) - world.before - set(gateways())
    assert any(holds(process.pid, world.key.encode()) for process in ours)
    for spelling in (SECRET.encode(), base64.b64encode(f"me:{SECRET}".encode())):
        assert not any(holds(process.pid, spelling) for process in ours)
    logs = [path for path in Path(os.environ["XDG_STATE_HOME"]).rglob("*") if path.is_file()]
    assert logs
    assert not any(SECRET.encode() in path.read_bytes() for path in logs)


def test_the_worker_gets_certificates_but_no_key(world):
    bundle = value_of(world.session, "open(os.environ['SSL_CERT_FILE']).read()")
    assert bundle.count("BEGIN CERTIFICATE") == bundle.count("BEGIN") >= 2
    assert value_of(world.session, "os.environ['SSL_CERT_FILE']", "own") == "/mine.pem"


def test_a_missing_secret_is_an_error_before_the_cell_runs(world):
    result = world.session.run("ran = True", profile="unset")
    assert "NOT_SET" in result.error.evalue
    assert value_of(world.session, "'ran' in globals()") is False


def test_each_request_of_a_connection_is_judged(world):
    before = len(world.api.requests)
    code = """tried = [('GET', '/v1/a'), ('GET', '/v1/b'), ('DELETE', '/v1/a')]
tried += [('GET', '/v1/%2e%2e/x')]
[pool.request(method, api + path).status_code for method, path in tried]"""
    result = world.session.run(code, profile="ruled")
    host = world.hosts[0]
    assert result.value == [200, 200, 403, 403]
    assert [target for _, target, _ in world.api.requests[before:]] == ["/v1/a", "/v1/b"]
    assert rules_offered(result)[0] == (
        f"DELETE {host}/v1/a",
        f'net={{"host": "{host}", "methods": ["DELETE"], "paths": ["/v1/a"]}}',
    )
    world.session.accept(result.denials[0].id)
    assert world.session.run(code, profile="ruled").value == [200, 200, 200, 403]


def test_a_plain_connection_is_cut_when_a_profile_wants_its_requests_judged(tmp_path):
    with tcp_server(web()) as site:
        host = f"127.0.0.1:{site.port}"
        profiles = {"plain": {"net": host}, "ruled": {"net": {"host": host, "methods": "GET"}}}
        with open_session(tmp_path, profiles, default="plain") as session:
            post = f"pool.post('http://{host}').status_code"
            assert value_of(session, PRELUDE + post) == 200
            assert session.run(post, profile="ruled").value == 403


def test_no_thread_outlives_a_connection_that_is_cut_as_it_closes(world):
    before = set(threading.enumerate())
    for _ in range(10):
        value_of(world.session, "requests.get(api + '/bytes?300000', stream=True).close()")
        value_of(world.session, "kept = requests.get(api + '/bytes?30000000', stream=True)")
        value_of(world.session, "None", "closed")
    started = set(threading.enumerate()) - before
    wait_until(lambda: not any(t.is_alive() for t in started if t.name == "pysb-gateway"))
    assert not world.session.run("kept.content").ok
