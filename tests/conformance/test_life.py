"""Environment, network, processes, limits, interrupt and clean-up, under every provider."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.conformance import (
    allowed,
    environment_for,
    open_session,
    refused,
    still_has_its_variables,
)
from tests.support.kernels import alive, make_project, wait_until
from tests.support.network import echo, tcp_server

pytestmark = pytest.mark.timeout(900)  # A virtual machine is prepared on first use.

PROFILES = """
default: workspace
profiles:
  online: {{extends: workspace, net: ["127.0.0.1:{port}"]}}
  told: {{extends: workspace, env: {{SHARED: "${{HOST_ONLY}}"}}}}
  no-programs: {{extends: workspace, python-api: ["DENY:process-exec"]}}
  copy: {{extends: workspace, state: fork}}
  safe: {{extends: workspace, checkpoint: true}}
  timed: {{extends: workspace, eval-timeout: 500ms}}
  small: {{extends: workspace, max-memory: 250MB}}
  few: {{extends: workspace, max-processes: 5}}
  tidy: {{extends: workspace, max-disk: 2MB, checkpoint: true}}
  terse: {{extends: workspace, max-output: 10KB}}
  beside: {{extends: workspace, expose-ro: [../outside]}}
"""
HOST_ONLY = "known-to-the-host-alone"
CONNECT = """
address = struct.pack('H', socket.AF_INET) + struct.pack('!H4B8x', {}, 127, 0, 0, 1)
fd = libc.socket(socket.AF_INET, socket.SOCK_STREAM, 0)
outcome = native('connect', fd, address, 16)
heard = outcome == 'ok' and os.write(fd, b'ping') and os.read(fd, 4)
os.close(fd)
outcome, heard
"""


@pytest.fixture(scope="module")
def site(provider):
    with tcp_server(echo) as site:
        yield site


@pytest.fixture(scope="module")
def project(tmp_path_factory, site):
    return make_project(tmp_path_factory.mktemp("life"), PROFILES.format(port=site.port))


@pytest.fixture(scope="module")
def session(project, provider):
    with open_session(project, provider, {"HOST_ONLY": HOST_ONLY}) as session:
        yield session


def test_the_hosts_variables_arrive_only_by_a_rule(session):
    code = "sh('env') + open('/proc/self/environ').read()"
    assert f"SHARED={HOST_ONLY}" in allowed(session, code, profile="told")
    assert HOST_ONLY not in allowed(session, code)


def test_a_connection_needs_a_rule(session, site):
    code, rule = CONNECT.format(site.port), f"net=127.0.0.1:{site.port}"
    assert refused(session, code) == (("EACCES", False), [rule])
    assert not site.callers
    assert allowed(session, code, profile="online") == ("ok", b"ping")
    assert refused(session, code) == (("EACCES", False), [rule])


def test_a_unix_socket_of_the_hosts_is_out_of_reach_in_an_exposed_folder(session, project):
    code = (
        "s = socket.socket(socket.AF_UNIX); native('connect', s.fileno(), b'\\1\\0host.sock', 11)"
    )
    folder = os.open(project.folder, os.O_PATH)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(f"/proc/self/fd/{folder}/host.sock")
        os.close(folder)
        server.listen()
        server.setblocking(False)
        assert refused(session, code)[0] != "ok"
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_process_of_the_hosts_is_out_of_reach(session):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        code = f"native('kill', {other.pid}, 15), native('open', '/proc/{other.pid}/environ', 0)"
        assert "ok" not in refused(session, code)[0]
        assert other.poll() is None


def test_no_privilege_is_left_or_can_be_gained(session):
    status = allowed(session, "sh('cat /proc/self/status')")
    assert "CapPrm:\t0000000000000000" in status and "NoNewPrivs:\t1" in status
    code = "native('unshare', 0x10000000), native('chroot', '.')"
    assert allowed(session, code) == ("EPERM", "EPERM")


def test_programs_run_only_where_the_profile_lets_them(session):
    code = "libc.system(b'exit 3') >> 8"
    assert allowed(session, code) == 3
    status, rules = refused(session, code, profile="no-programs")
    assert (status, rules) == (127, ["python-api=ALLOW:process-exec"])


def test_a_cell_sees_and_controls_its_own_children(session):
    code = """
import psutil
child, me = subprocess.Popen(['sleep', '600'], start_new_session=True), psutil.Process()
seen = psutil.Process(child.pid)
facts = [child.pid in [p.pid for p in me.children()], seen.ppid() == os.getpid(), seen.name()]
facts += [int(open('/proc/self/stat').read().split()[0]) == os.getpid()]
os.killpg(child.pid, signal.SIGTERM)
facts + [child.wait()]
"""
    assert allowed(session, code) == [True, True, "sleep", True, -15]


def test_a_fork_cell_changes_nothing_and_cannot_reach_its_parent(session):
    allowed(session, "parent = os.getpid()")
    code = "kept = 'changed'; native('kill', parent, 9), native('open', f'/proc/{parent}/maps', 0)"
    assert "ok" not in refused(session, code, profile="copy")[0]
    assert still_has_its_variables(session)


def test_a_copy_carries_on_after_a_crash_and_can_still_be_granted_files(session):
    for status in (3, 4):
        result = session.run(f"kept = None; os._exit({status})", profile="safe")
        assert f"status {status}" in result.error.evalue
    assert still_has_its_variables(session)
    code = "os.listdir('../outside'), os.path.getsize('../outside/notes.txt')"
    assert allowed(session, code, profile="beside") == (["notes.txt"], 13)


@pytest.mark.parametrize(
    ("profile", "code", "key"),
    [
        ("timed", "sum(range(10 ** 12))", "eval-timeout"),
        (
            "small",
            "rows = []\nwhile len(rows) < 900: rows += [b'x' * 10**6]\ntime.sleep(60)",
            "max-memory",
        ),
        ("tidy", "write(os.environ['TMPDIR'] + '/big', 'x' * 10**7); time.sleep(60)", "max-disk"),
        ("few", "sh('for n in 1 2 3 4 5 6 7 8; do sleep 1 & done; wait')", "max-processes"),
        ("terse", "sh('true'); os.write(1, b'x' * 50_000)", "max-output"),
    ],
    ids=["time", "memory", "disk", "processes", "output"],
)
def test_a_limit_holds_and_costs_only_that_cell(session, profile, code, key):
    assert key in [denial.target for denial in session.run(code, profile=profile).denials]
    assert still_has_its_variables(session)


@pytest.mark.parametrize("wait", ["time.sleep(600)", "subprocess.run(['sleep', '600'])"])
def test_an_interrupt_ends_the_cell(session, wait):
    def interrupt_once(output):
        if output["output_type"] == "stream":
            session.interrupt()

    result = session.run(f"print(end='.', flush=True); {wait}", on_output=interrupt_once)
    assert result.error.ename == "KeyboardInterrupt"
    assert still_has_its_variables(session)


HOST = """
import sys
from pysb_kernel import Session
with Session(sys.argv[1], cwd=sys.argv[2]) as session:
    session.run("import os; os.system('setsid sleep 600 >/dev/null 2>&1 &')").unwrap()
    print("running", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("ending", ["close", "kill"])
def test_nothing_outlives_the_host(project, provider, tmp_path, ending):
    environ = os.environ | environment_for(provider) | {"TMPDIR": str(tmp_path)}
    command = [sys.executable, "-P", "-c", HOST, project.config, project.folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environ, **pipes) as host:
        assert host.stdout.readline() == b"running\n"
        started = psutil.Process(host.pid).children(recursive=True)
        assert started
        if ending == "kill":
            host.kill()
    wait_until(lambda: not alive(started), "its processes to end")
    wait_until(lambda: not list(tmp_path.glob("pysb-worker-*")), "its folders to go")
    assert str(tmp_path) not in Path("/proc/self/mountinfo").read_text()
