"""A student logs in to a real hub with examples/jupyterhub, and stays under its ceiling."""

import json
import os
import socket
import subprocess
import sys
import uuid
from contextlib import ExitStack, closing, suppress

import psutil
import pytest
import requests
import websocket

from tests.support.batch import wait_until
from tests.support.users import REPOSITORY, ordinary_environment, ordinary_home, ordinary_identity

EXAMPLE = REPOSITORY / "examples/jupyterhub"
# Only what a test cannot have is replaced: the accounts, and the usual ports.
SETTINGS = """\
load_subconfig({example!r})
c.JupyterHub.authenticator_class = "dummy"
c.DummyAuthenticator.password = "for-the-test"
c.Authenticator.allowed_users = {{"student"}}
c.Authenticator.allow_all = False
c.JupyterHub.spawner_class = "simple"
c.SimpleLocalProcessSpawner.home_dir_template = {home!r}
c.Spawner.http_timeout = 120
c.JupyterHub.log_level = "WARN"
c.JupyterHub.bind_url = "http://127.0.0.1:{0}"
c.JupyterHub.hub_bind_url = "http://127.0.0.1:{1}"
c.ConfigurableHTTPProxy.api_url = "http://127.0.0.1:{2}"
c.ConfigurableHTTPProxy.command = [{proxy!r}]
"""


class Student:
    def __init__(self, hub, home):
        self.home, self.url = home, f"{hub}/user/student"
        self.browser = browser = requests.Session()
        browser.trust_env = False
        wait_until(lambda: self._answers(f"{hub}/hub/login"))
        form = {"username": "student", "password": "for-the-test"}
        browser.post(f"{hub}/hub/login", form | {"_xsrf": browser.cookies["_xsrf"]})
        wait_until(lambda: browser.get(f"{self.url}/lab").url == f"{self.url}/lab")
        browser.headers["X-XSRFToken"] = browser.cookies.get("_xsrf", path="/user/student/")

    def _answers(self, url):
        with suppress(requests.ConnectionError):
            return self.browser.get(url).ok

    def request(self, method, path, body=None):
        return self.browser.request(method, f"{self.url}/{path}", json=body)

    def upload(self, path, text):
        body = {"type": "file", "format": "text", "content": text}
        return self.request("PUT", f"api/contents/{path}", body)

    def connect(self):
        kernel = self.request("POST", "api/kernels", {"path": ""}).json()
        url = f"{self.url}/api/kernels/{kernel['id']}/channels"
        headers = self.browser.prepare_request(requests.Request("GET", url)).headers
        port = int(url.split(":")[2].split("/")[0])
        line = socket.create_connection(("127.0.0.1", port), timeout=120)
        return websocket.create_connection(
            url.replace("http", "ws", 1), cookie=headers["Cookie"], socket=line, timeout=120
        )


def exchange(line, kind, content, answer):
    header = {"msg_id": uuid.uuid4().hex, "msg_type": kind, "session": "s", "version": "5.3"}
    message = {"header": header, "parent_header": {}, "metadata": {}, "content": content}
    line.send(json.dumps(message | {"channel": "shell"}))
    while answer:
        reply = json.loads(line.recv())
        is_ours = reply["parent_header"].get("msg_id") == header["msg_id"]
        if is_ours and reply["header"]["msg_type"] == answer:
            return reply
    return None


def execute(line, code):
    reply = exchange(line, "execute_request", {"code": code, "silent": False}, "execute_reply")
    return reply["content"]["status"], reply["metadata"]["pysb"]


def accept(line, denial, scope="session"):
    comm = {"comm_id": uuid.uuid4().hex}
    exchange(line, "comm_open", comm | {"target_name": "pysb", "data": {"version": 1}}, None)
    data = {"op": "accept", "id": denial["id"], "scope": scope}
    return exchange(line, "comm_msg", comm | {"data": data}, "comm_msg")["content"]["data"]["op"]


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


@pytest.fixture(scope="module")
def student():
    with ordinary_home() as root:
        ports, home = free_ports(3), root / "student"
        proxy = os.path.join(os.path.dirname(sys.executable), "configurable-http-proxy")
        names = {"example": str(EXAMPLE / "jupyterhub_config.py"), "home": str(home)}
        (root / "settings.py").write_text(SETTINGS.format(*ports, proxy=proxy, **names))
        words = [sys.executable, "-m", "jupyterhub", "--config=settings.py"]
        environ = ordinary_environment(root)
        with subprocess.Popen(words, cwd=root, env=environ, **ordinary_identity()) as hub:
            try:
                yield Student(f"http://127.0.0.1:{ports[0]}", home)
            finally:
                for process in [*psutil.Process(hub.pid).children(), hub]:
                    process.kill()


@pytest.fixture(scope="module")
def kernel(student):
    wide = "default: class\nprofiles: {class: {expose-rw: /}}"
    assert student.upload("sandbox.yaml", wide).ok
    assert student.upload("traitlets.py", "raise SystemExit").ok
    (student.home / "private.txt").write_text("private")
    with closing(student.connect()) as line:
        yield line


def test_the_default_kernel_is_pinned_and_reads_the_students_files(kernel):
    status, facts = execute(kernel, "open('sandbox.yaml').read()")
    assert (status, facts["profile"]) == ("ok", "class")


def test_a_rule_under_the_ceiling_can_be_accepted(student, kernel):
    code = f"open('{student.home}/scratch/a.txt', 'w').close()"
    status, facts = execute(kernel, code)
    assert (status, accept(kernel, facts["denials"][0])) == ("error", "accepted")
    assert execute(kernel, code)[0] == "ok"


@pytest.mark.parametrize(
    "code",
    [
        "open('../private.txt')",
        "import ctypes; assert ctypes.CDLL(None).open(b'../private.txt', 0) >= 0",
        "import os; os.symlink('..', 'way-out')",
        "import socket; socket.create_connection(('127.0.0.1', PORT))",
    ],
    ids=["file", "native", "link", "hub"],
)
def test_a_rule_past_the_ceiling_cannot(student, kernel, code):
    code = code.replace("PORT", student.url.split(":")[2].split("/")[0])
    for scope in ("once", "session", "saved"):
        status, facts = execute(kernel, code)
        assert (status, accept(kernel, facts["denials"][0], scope)) == ("error", "error")
    assert execute(kernel, code)[0] == "error"


def test_another_profile_is_cut_to_the_ceiling_even_if_accepted(student, kernel):
    code = "%%sandbox workspace\nopen('new.txt', 'w')"
    accept(kernel, execute(kernel, code)[1]["denials"][0])
    assert execute(kernel, code)[0] == "error"
    assert not (student.home / "work/new.txt").exists()


def test_there_is_no_other_kernel_even_by_name(student):
    assert list(student.request("GET", "api/kernelspecs").json()["kernelspecs"]) == ["pysb"]
    assert not student.request("POST", "api/kernels", {"name": "python3"}).ok
    assert {kernel["name"] for kernel in student.request("GET", "api/kernels").json()} <= {"pysb"}


@pytest.mark.parametrize("path", ["api/terminals", "lsp/status", "api/nbconvert", "formgrader"])
def test_nothing_else_that_runs_programs_is_served(student, path):
    assert student.request("GET", path).status_code == 404


def test_lab_cannot_install_packages(student):
    page = student.request("GET", "lab").text
    assert '"can_install": false' in page


@pytest.mark.parametrize("path", ["..%2Fplanted.py", ".local/planted.py"])
def test_an_upload_stays_in_the_work_folder(student, path):
    assert not student.upload(path, "").ok
    assert not list(student.home.rglob("planted.py"))
