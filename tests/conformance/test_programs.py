"""Programs outside the floor, devices, and talking to oneself over loopback."""

import os
import shutil
import socket
import subprocess
import tty

import pytest

from tests.support.conformance import allowed, open_session, refused, still_has_its_variables
from tests.support.kernels import make_project

pytestmark = pytest.mark.timeout(900)  # A virtual machine is prepared on first use.

PROFILES = """
default: workspace
profiles:
  workspace: {extends: workspace, on-denial: fail}
  runs: {extends: workspace, exec: [., node_modules/.bin]}
  links: {extends: workspace, exec: [node_modules/.bin]}
  alone: {state: private, exec: [.]}
  banning: {extends: runs, exec: ["DENY:sleep", "DENY:./show.sh", "DENY:linked"]}
  ignoring: {extends: runs, ignore: [show.sh]}
  deaf: {extends: runs, net: ["DENY|tcp|127.0.0.0/8|*|IN"]}
  asking: {extends: workspace, on-denial: ask}
"""
FILES = {
    "show.sh": '#!/bin/sh -e\nprintf "%s|" "$0" "$@"\n',
    "peek.sh": "#!/bin/sh\ncat ../outside/notes.txt || echo closed\n",
    "bare": "echo no first line\n",
    "nested": "#!./show.sh one argument\n",
    "circle": "#!./circle\n",
    "orphan": "#!/nowhere/sh\n",
    "node_modules/tool/cli": "#!/usr/bin/env sh\necho $0\n",
    "Makefile": "all:\n\t./show.sh made\n\t@build/app\n",
    "lib.c": "int answer(void) { return 42; }\n",
    "app.c": r"""
#include <stdio.h>
#include <unistd.h>
int answer(void);
int main(int count, char **words) {
    char self[4096] = "";
    if (count == 3) execl("/proc/self/exe", "again", NULL);
    if (count == 2) return !printf(fopen(words[1], "r") ? "open" : "closed");
    if (readlink("/proc/self/exe", self, 4095) < 0) return 1;
    return !printf("%s %d %s", *words, answer(), self);
}
""",
}
BUILD = (
    "mkdir -p {0} && cc -shared -fPIC -o {0}/libanswer.so lib.c && "
    "cc -o {0}/app app.c -L{0} -lanswer '-Wl,-rpath,$ORIGIN'"
)
SPAWN = """
def spawn(*words):
    try:
        return subprocess.run(words, capture_output=True, text=True).stdout
    except OSError as error:
        return errno.errorcode[error.errno]
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory, provider):
    project = make_project(tmp_path_factory.mktemp("programs"), PROFILES)
    (project.folder / "node_modules/.bin").mkdir(parents=True)
    for name, text in FILES.items():
        (path := project.folder / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(0o644 if name.endswith(".c") else 0o755)
    shutil.copy(project.folder / "show.sh", project.outside / "mine")
    (project.folder / "node_modules/.bin/tool").symlink_to("../tool/cli")
    (project.folder / "node_modules/.bin/mine").symlink_to(project.outside / "mine")
    subprocess.run(BUILD.format("build"), shell=True, cwd=project.folder, check=True)
    return project


@pytest.fixture(scope="module")
def asked():
    return []


@pytest.fixture(scope="module")
def session(project, provider, asked):
    def ask(denial):
        asked.append(denial.rule)
        return "once"

    home = project.outside / "home"
    (home / ".local/bin").mkdir(parents=True)
    for name in ("first", "second"):
        shutil.copy(project.folder / "show.sh", home / ".local/bin" / name)
    (home / ".local/bin/linked").symlink_to(shutil.which("bash"))
    environ = {"HOME": str(home), "PATH": f"{os.environ['PATH']}:{home}/.local/bin"}
    with open_session(project, provider, environ, ask=ask) as session:
        allowed(session, SPAWN)
        yield session


@pytest.mark.parametrize("name", ["show.sh", "build/app"])
def test_a_program_in_the_project_is_refused_with_its_rule(session, project, name):
    outcome = refused(session, f"spawn('./{name}')", profile="links")
    assert outcome == ("EACCES", [f"exec={project.folder}/{name}"])


@pytest.mark.parametrize(
    ("code", "printed"),
    [
        ("spawn('./show.sh', 'a b', '')", "./show.sh|a b||"),
        ("spawn('./show.sh', *['x'] * 20000).count('x')", 20000),
        ("sh('cd build; ../show.sh')", "../show.sh|"),
        ("sh('./bare')", "no first line\n"),
        ("spawn('./bare')", "ENOEXEC"),
        ("spawn('./nested', 'last')", "./show.sh|one argument|./nested|last|"),
        ("spawn('./circle'), spawn('./orphan'), spawn('./lib.c')", ("ELOOP", "ENOENT", "EACCES")),
        ("spawn('build/app')", "build/app 42 {}/build/app"),
        ("spawn('build/app', 'run', 'itself')", "again 42 {}/build/app"),
        ("sh('make -s')", "./show.sh|made|build/app 42 {}/build/app"),
        ("os.waitpid(os.posix_spawn('build/app', ['a', 'lib.c'], {}), 0)[1]", 0),
    ],
)
def test_an_allowed_program_runs_as_it_would_outside(session, project, code, printed):
    expected = printed.format(project.folder) if isinstance(printed, str) else printed
    assert allowed(session, code, profile="runs") == expected


def test_a_program_that_the_cell_compiles_runs_and_so_does_its_next_version(session, provider):
    # An emulated compiler takes minutes.
    build = "cp -r build fresh" if provider == "qemu" else BUILD.format("fresh")
    code = f"sh({build!r}); first = spawn('fresh/app'); sh('cp /bin/echo fresh/app')"
    allowed(session, code, profile="runs")
    first, second = allowed(session, "first, spawn('fresh/app', 'new')", profile="runs")
    assert first.startswith("fresh/app 42") and second == "new\n"


@pytest.mark.parametrize("words", ["'./peek.sh'", "'build/app', '../outside/notes.txt'"])
def test_a_program_cannot_read_what_the_cell_cannot(session, project, words):
    outcome = refused(session, f"spawn({words}).strip()", profile="runs")
    assert outcome == ("closed", [f"expose-ro={project.outside}/notes.txt"])


def test_a_folder_of_links_allows_only_targets_that_can_be_read(session, project):
    code = "spawn('node_modules/.bin/tool'), spawn('node_modules/.bin/mine')"
    assert refused(session, code, profile="links") == (
        ("node_modules/.bin/tool\n", "EACCES"),
        [f"exec={project.outside}/mine"],
    )


def test_a_private_worker_runs_them_too(session, project):
    code = "import subprocess; subprocess.getoutput('./show.sh; build/app')"
    printed = f"./show.sh|build/app 42 {project.folder}/build/app"
    assert allowed(session, code, profile="alone") == printed


@pytest.mark.parametrize("command", ["first", "~/.local/bin/second"])
def test_a_program_of_the_persons_takes_one_question_and_goes_on(session, project, asked, command):
    asked.clear()
    real = f"{project.outside}/home/.local/bin/{os.path.basename(command)}"
    printed = allowed(session, f"sh('{command} x')", profile="asking")
    assert printed.endswith(f"home/.local/bin/{os.path.basename(real)}|x|")
    assert asked == [f"exec={real}"]


def test_a_link_of_the_persons_is_run_by_its_own_name(session, project):
    """By that, a virtual environment's Python finds its packages."""
    printed = allowed(session, "sh('~/.local/bin/linked -c \\'echo $0\\'')", profile="runs")
    assert printed == f"{project.outside}/home/.local/bin/linked\n"


@pytest.mark.parametrize(
    ("profile", "code"),
    [
        ("banning", "spawn('sleep', '0')"),
        ("banning", "spawn('./show.sh')"),
        ("banning", "spawn('./nested')"),
        ("banning", "sh('ln -s /bin/sleep $TMPDIR/z'); spawn(os.environ['TMPDIR'] + '/z', '0')"),
        ("banning", "spawn(os.path.expanduser('~/.local/bin/linked'), '-c', '')"),
        ("ignoring", "spawn('./show.sh')"),
    ],
)
def test_a_ban_or_an_ignored_name_offers_no_rule(session, profile, code):
    outcome, rules = refused(session, code, profile=profile)
    assert outcome == "EACCES" and set(rules) == {None}


SERIAL = """
import fcntl
try:
    port = os.open({path!r}, os.O_RDWR | os.O_NOCTTY)
    os.write(port, b'hello')
    fcntl.ioctl(port, 0x540C)  # TIOCEXCL
    outcome = fcntl.ioctl(port, 0x80045440, bytes(4))[0], native('ioctl', port, 0x540D)
except OSError as error:
    outcome = errno.errorcode[error.errno]
outcome
"""


def test_a_device_opens_with_its_own_requests_and_no_others(tmp_path, provider):
    """A pty of this process stands for a serial port."""
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    path = os.ttyname(theirs)
    project = make_project(tmp_path, f"profiles: {{serial: {{devices: [{path}]}}}}")
    with open_session(project, provider) as session, open(ours, "rb", 0) as far, open(theirs):
        code = SERIAL.format(path=path)
        if provider == "qemu":
            said = str(session.run(code, profile="serial").error)
            assert f"devices: {path}" in said and "another provider" in said
            assert still_has_its_variables(session)
            assert refused(session, "native('open', '/dev/nvidiactl', 2)") == ("ENOENT", [None])
            return
        assert refused(session, code) == ("EACCES", [f"devices={path}"])
        assert allowed(session, code, profile="serial") == (1, "ok")
        assert far.read(5) == b"hello"
        typing = "native('ioctl', port, 0x5412, b'x')"
        assert refused(session, typing, profile="serial") == ("ENOTTY", [None])
        assert refused(session, "native('ioctl', port, 0x540D)") == ("EACCES", [f"devices={path}"])


CHILD = "import socket, sys; socket.create_connection(('localhost', sys.argv[1])).send(b'hi')"


@pytest.mark.parametrize("finds_port_first", [False, True])
def test_a_cell_talks_to_its_children_over_loopback_with_no_rule(session, finds_port_first):
    code = f"""
with socket.create_server(('127.0.0.1', 0)) as server:
    port = server.getsockname()[1]
    if {finds_port_first}:
        server.close()
        server = socket.create_server(('127.0.0.1', port))
    spawn(sys.executable, '-S', '-c', {CHILD!r}, str(port))
    heard = server.accept()[0].recv(2)
    server.close()
heard, socket.socket().connect_ex(('127.0.0.1', port))
"""
    assert allowed(session, code, profile="runs") == (b"hi", 111)


def test_another_program_is_turned_away_from_such_a_port_with_a_denial(session, provider):
    if provider == "qemu":
        pytest.skip("Nothing outside the machine can reach its ports.")
    code = "server = socket.create_server(('127.0.0.1', 0)); server.getsockname()[1]"
    port = allowed(session, code, profile="runs")
    with socket.create_connection(("127.0.0.1", port)) as stranger:
        code = """
own = socket.create_connection(server.getsockname())
connection, peer = server.accept()
connection.send(b'secret'); server.close()
peer == own.getsockname()
"""
        is_own, (rule,) = refused(session, code, profile="runs")
        assert is_own and rule.startswith("net=") and "IN" in rule
        assert stranger.recv(6) == b""


@pytest.mark.parametrize(("profile", "host"), [("deaf", "127.0.0.1"), ("runs", "0.0.0.0")])
def test_a_deny_rule_closes_such_ports_and_other_addresses_need_a_rule(session, profile, host):
    result = session.run(f"socket.create_server(({host!r}, 0))", profile=profile)
    assert result.error.ename == "PermissionError" and result.denials[0].action == "listen"
