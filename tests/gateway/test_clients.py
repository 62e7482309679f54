"""Unmodified clients work when allowed, and are refused with the right rule in the next cell."""

import subprocess
import zipfile
from contextlib import ExitStack
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from tests.support.network import (
    SECRET,
    Authority,
    open_session,
    rules_offered,
    tcp_server,
    value_of,
    web,
    websocket_server,
)
from tests.support.postgres import PASSWORD, postgres_server

RUN = """
import subprocess, sys, tempfile
def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
"""
CLIENTS = {
    "urllib": "import urllib.request\nurllib.request.urlopen(url).read().decode()",
    "requests": "import requests\nrequests.get(url).text",
    "httpx": "import httpx\nhttpx.get(url).text",
    "httpx async": """import httpx
async with httpx.AsyncClient() as client:
    reply = await client.get(url)
reply.text""",
    "aiohttp": """import aiohttp
async with aiohttp.ClientSession() as client, client.get(url) as reply:
    text = await reply.text()
text""",
    "curl": "run('curl', '-fsS', url)",
    "git": """clone = tempfile.mkdtemp()
run('git', 'clone', '-q', url + '/files/repo/.git', clone)
open(clone + '/greeting').read()""",
    "openai": """import openai, httpx
client = openai.OpenAI(base_url=url + '/v1', api_key='none', max_retries=0)
text = ''
for part in client.chat.completions.create(model='m', messages=[], stream=True):
    text += part.choices[0].delta.content
    httpx.get(url + '/release')
text""",
}
WEBSOCKET = """import websockets
async with websockets.connect(url, max_size=None) as connection:
    await connection.send('x' * 3_000_000)
    size = len(await connection.recv())
size"""


def publish(folder):
    """A git repository and a package index."""
    repository = folder / "files/repo"
    repository.mkdir(parents=True)
    (repository / "greeting").write_text("hello")
    git = ["git", "-C", repository, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for command in ("init -q", "add greeting", "commit -qm start", "update-server-info"):
        subprocess.run([*git, *command.split()], check=True)
    for name, needs in (("layered", "Requires-Dist: h11\n"), ("trustme", "")):
        (folder / "simple" / name).mkdir(parents=True)
        info = f"{name}-99.0.dist-info"
        with zipfile.ZipFile(folder / f"simple/{name}/{name}-99.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "ANSWER = 42")
            metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: 99.0\n{needs}"
            wheel.writestr(f"{info}/METADATA", metadata)
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    authority = Authority(folder)
    publish(folder)
    with ExitStack() as stack:
        ports = {
            "http": stack.enter_context(tcp_server(web(folder))).port,
            "https": stack.enter_context(tcp_server(web(folder), tls=authority.context())).port,
            "ws": stack.enter_context(websocket_server(None)),
            "wss": stack.enter_context(websocket_server(authority.context())),
        }
        listed = [f"localhost:{port}" for port in ports.values()]
        profiles = {
            "plain": {"net": listed},
            "intercepted": {
                "net": [{"host": host, "methods": ["GET", "POST"]} for host in listed],
                "secrets": {"KEY": {"hosts": listed}},
            },
        }
        environ = {"SSL_CERT_FILE": str(authority.path), "KEY": SECRET}
        session = stack.enter_context(open_session(folder, profiles, environ, "plain"))
        value_of(session, RUN, "plain")
        yield SimpleNamespace(session=session, ports=ports)


def assert_refused(session, code, port):
    result = session.run(code, profile="closed")
    assert not result.ok
    # curl and c-ares know the addresses of localhost without asking, and try both.
    hosts = ["127.0.0.1", "[::1]"] if len(result.denials) == 2 else ["localhost"]
    assert sorted(rules_offered(result)) == [(f"{h}:{port}", f"net={h}:{port}") for h in hosts]


@pytest.mark.parametrize("client", CLIENTS)
def test_an_http_client_follows_the_cell(world, client):
    for scheme, profile in (("http", "plain"), ("https", "plain"), ("https", "intercepted")):
        code = f"url = '{scheme}://localhost:{world.ports[scheme]}'\n{CLIENTS[client]}"
        assert value_of(world.session, code, profile) == "hello"
    assert_refused(world.session, code, world.ports["https"])


@pytest.mark.parametrize("scheme", ["ws", "wss"])
def test_a_websocket_follows_the_cell(world, scheme):
    code = f"url = '{scheme}://localhost:{world.ports[scheme]}'\n{WEBSOCKET}"
    for profile in ("plain", "intercepted"):
        assert value_of(world.session, code, profile) == 3_000_000
    assert_refused(world.session, code, world.ports[scheme])


def test_a_secret_is_masked_on_a_websocket(world):
    code = f"""import os, websockets
headers = {{'Authorization': 'Bearer ' + os.environ['KEY']}}
url = 'wss://localhost:{world.ports["wss"]}'
async with websockets.connect(url, additional_headers=headers) as c:
    await c.send('who')
    seen = await c.recv()
seen"""
    assert value_of(world.session, code, "intercepted") == "Bearer " + "*" * len(SECRET)


@pytest.mark.parametrize("profile", ["plain", "intercepted"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_large_uploads_and_downloads_arrive_whole(world, scheme, profile):
    code = f"""import os, requests
url, data = '{scheme}://localhost:{world.ports[scheme]}', os.urandom(9_000_001)
with requests.Session() as client, tempfile.NamedTemporaryFile('w') as file:
    file.write('y' * 2_000_000); file.flush()
    same = [
        client.post(url, data).content == data,
        client.post(url, iter([data[:7], data[7:]])).content == data,
        client.get(url + '/bytes?8388608').content == bytes(range(256)) * 32768,
        run('curl', '-fsS', '-H', 'Expect: 100-continue', '-d', '@' + file.name, url).count('y'),
    ]
same"""
    assert value_of(world.session, code, profile) == [True, True, True, 2_000_000]


@pytest.mark.parametrize("profile", ["plain", "intercepted"])
def test_a_kept_alive_connection_does_not_outlive_its_grant(world, profile):
    get = f"pool.get('https://localhost:{world.ports['https']}').text"
    opened = value_of(world.session, f"import requests\npool = requests.Session()\n{get}", profile)
    assert opened == "hello"
    assert_refused(world.session, get, world.ports["https"])


def test_a_client_that_was_refused_first_trusts_the_gateway_later(tmp_path):
    authority = Authority(tmp_path)
    with tcp_server(web(), tls=authority.context()) as site:
        profiles = {"ruled": {"net": {"host": f"localhost:{site.port}", "methods": "GET"}}}
        with open_session(tmp_path, profiles, {"SSL_CERT_FILE": str(authority.path)}) as session:
            code = f"url = 'https://localhost:{site.port}'\n{CLIENTS['urllib']}"
            assert_refused(session, code, site.port)
            assert value_of(session, code, "ruled") == "hello"


def test_pip_installs_into_a_layer_of_the_sandbox(world):
    index = f"https://localhost:{world.ports['https']}/simple/"
    code = f"%pip install -q --retries 0 --disable-pip-version-check -U -i {index} layered trustme"
    refused = world.session.run(code, profile="closed")
    assert [denial.rule for denial in refused.denials] == [f"net=localhost:{world.ports['https']}"]
    value_of(world.session, code, "plain")
    used = """import layered, trustme
in_child = run(sys.executable, '-c', 'import layered; print(layered.ANSWER)')
layered.ANSWER, trustme.ANSWER, in_child"""
    assert list(value_of(world.session, used)) == [42, 42, "42\n"]
    assert find_spec("layered") is None
    assert find_spec("trustme").origin.endswith("__init__.py")


@pytest.fixture
def postgres():
    with postgres_server() as server:
        yield server.port


def test_psycopg_follows_the_cell(tmp_path, postgres):
    login = f"user='owner', password={PASSWORD!r}, dbname='postgres', sslmode='disable'"
    connect = f"db = psycopg.connect(host='localhost', port={postgres}, {login})"
    query = "db.execute('select 6 * 7').fetchone()[0]"
    profiles = {"one": {"net": f"localhost:{postgres}"}, "any": {"net": "localhost:*"}}
    with open_session(tmp_path, profiles, default="one") as session:
        assert value_of(session, f"import psycopg\n{connect}\n{query}", "one") == 42
        assert value_of(session, query, "any") == 42
        assert session.run(query, profile="closed").error.ename == "OperationalError"
        assert_refused(session, connect, postgres)
