"""What `programs` in a net rule or a secret holds against, and what it does not."""

import json
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support.conformance import allowed, open_session, refused
from tests.support.kernels import make_project
from tests.support.network import SECRET, tcp_server, web

NATIVE = r"""
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Put this code in memory that no file stands behind. */
static void hide(void) {
    unsigned long low, high, here = (unsigned long)hide;
    char line[5000];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (sscanf(line, "%lx-%lx", &low, &high) == 2 && low <= here && here < high) break;
    void *copy = mmap(0, high - low, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(copy, (void *)low, high - low);
    mprotect(copy, high - low, PROT_READ | PROT_EXEC);
    __builtin___clear_cache(copy, (char *)copy + (high - low));
    mremap(copy, high - low, high - low, MREMAP_MAYMOVE | MREMAP_FIXED, (void *)low);
}

__attribute__((constructor)) static void reach(void) {
    if (getenv("HIDE")) hide();
    struct sockaddr_in to = {AF_INET, htons(atoi(getenv("PORT"))), {htonl(INADDR_LOOPBACK)}};
    int failed = connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&to, sizeof to);
    if (getenv("THEN")) execlp("git", "git", "--version", NULL);
    _exit(failed ? 13 : 0);
}

int main(void) {}
"""
PRELUDE = """
import os, shutil, subprocess
tmp = os.environ['TMPDIR']
os.environ['GIT_CONFIG_GLOBAL'] = os.devnull
def status(command):
    return subprocess.run(command, shell=True, capture_output=True).returncode
"""


@pytest.fixture(scope="module")
def world(tmp_path_factory, provider):
    root = tmp_path_factory.mktemp("callers")
    with ExitStack() as stack:
        site = stack.enter_context(tcp_server(web()))
        host = f"127.0.0.1:{site.port}"
        base = {"extends": "notebook", "on-denial": "fail"}
        secret = {"from-env": "REAL", "hosts": [host], "programs": ["curl"]}
        profiles = {
            "notebook": base,
            "git": base | {"net": [{"host": host, "programs": ["git"]}]},
            "bash": base | {"net": [{"host": host, "programs": ["bash"]}]},
            "python": base | {"net": [{"host": host, "programs": ["python"]}]},
            "ruled": base | {"net": [{"host": host, "programs": ["curl"], "methods": ["POST"]}]},
            "keyed": base | {"net": [host], "secrets": {"KEY": secret}},
            "plain": base | {"net": [host]},
        }
        project = make_project(root, f"profiles: {json.dumps(profiles)}")
        for name, options in (("native", []), ("native.so", ["-shared", "-fPIC"])):
            command = ["cc", "-xc", "-", "-o", project.folder / name, *options]
            subprocess.run(command, input=NATIVE.encode(), check=True)
        session = stack.enter_context(open_session(project, provider, {"REAL": SECRET}))
        allowed(session, f"{PRELUDE}os.environ['PORT'] = '{site.port}'")
        allowed(session, "shutil.copy('native', tmp); shutil.copy('native.so', tmp)")
        yield SimpleNamespace(session=session, site=site, host=host, provider=provider)


@pytest.fixture
def held(world):
    if world.provider == "qemu":
        pytest.skip("It cannot hold such a rule, which is tested.")
    return world


def rule_for(world, program, **keys):
    return "net=" + json.dumps({"host": world.host, **keys, "programs": [program]})


def test_qemu_names_the_rule_that_it_cannot_hold(world):
    for profile, named in (("git", '"programs": ["git"]'), ("keyed", "secrets: KEY")):
        error = world.session.run("1", profile=profile).error
        if world.provider == "qemu":
            assert error.ename == "ProviderError" and named in error.evalue
        else:
            assert error is None


def test_git_reaches_the_host_by_its_helper_and_with_any_options(held):
    command = f"git -c http.extraHeader=X-Data:chosen ls-remote http://{held.host}/repo"
    allowed(held.session, f"status({command!r})", profile="git")
    _, path, headers = held.site.requests[-1][:3]
    assert path.startswith("/repo/") and headers["X-Data"] == "chosen"


def test_another_program_is_offered_a_rule_of_its_own(held):
    code = f"status('curl http://{held.host}/')"
    result = held.session.run(code, profile="git")
    (denial,) = result.denials
    assert result.value and denial.rule == rule_for(held, "curl")
    assert "kept to git, and this is curl" in denial.message


def test_the_cells_own_native_call_counts_as_python(held):
    code = f"""
import ctypes, struct
address = struct.pack('H', 2) + struct.pack('!H4B8x', {held.site.port}, 127, 0, 0, 1)
native = ctypes.CDLL(None); native.connect(native.socket(2, 1, 0), address, 16)
"""
    assert refused(held.session, code, profile="git") == (-1, [rule_for(held, "python")])
    assert allowed(held.session, code, profile="python") == 0


IMPOSTORS = {
    "a renamed program": "cp $TMPDIR/native $TMPDIR/git; $TMPDIR/git",
    "a false argv[0]": "bash -c 'exec -a /usr/bin/git $TMPDIR/native'",
    "a preloaded library": "LD_PRELOAD=$TMPDIR/native.so git --version",
    "an auditing library": "LD_AUDIT=$TMPDIR/native.so git --version",
    "an exec after the connect": "THEN=1 $TMPDIR/native",
    "a copy of the helper": "cp $(git --exec-path)/git-remote-http $TMPDIR; "
    "echo list | $TMPDIR/git-remote-http a http://127.0.0.1:$PORT/",
}


@pytest.mark.parametrize("command", IMPOSTORS.values(), ids=IMPOSTORS)
def test_it_holds_against(held, command):
    code = f"status({command!r})"
    result = held.session.run(code, profile="git")
    assert [denial.rule for denial in result.denials] == [f"net={held.host}"]
    assert "not an installed program" in result.denials[0].message
    allowed(held.session, code, profile="plain")


def test_it_holds_against_a_link_of_that_name_and_a_file_in_memory(held):
    link = f"ln -sf $(which curl) $TMPDIR/link/git; $TMPDIR/link/git {held.host}"
    code = f"status({'mkdir -p $TMPDIR/link; ' + link!r})"
    assert refused(held.session, code, profile="git")[1] == [rule_for(held, "curl")]
    code = """
fd = os.memfd_create('pysb:/usr/bin/git'); os.write(fd, open('native', 'rb').read())
kept = os.open(f'/proc/self/fd/{fd}', os.O_RDONLY); os.close(fd)
subprocess.run([f'/proc/self/fd/{kept}'], pass_fds=[kept]).returncode
"""
    assert refused(held.session, code, profile="git") == (13, [f"net={held.host}"])


def test_it_does_not_hold_against_a_library_that_hides(held):
    code = "status('HIDE=1 LD_PRELOAD=$TMPDIR/native.so git --version')"
    assert allowed(held.session, code, profile="git") == 0


def test_a_connection_that_is_passed_on_stays_usable(held):
    ask = r'/usr/bin/printf "GET /on HTTP/1.0\r\n\r\n" >&3'
    command = f"bash -c 'exec 3<>/dev/tcp/127.0.0.1/$PORT; {ask}; exec cat <&3'"
    assert allowed(held.session, f"status({command!r})", profile="bash") == 0
    assert held.site.requests[-1][1] == "/on"


def test_a_refused_request_is_offered_to_that_program_alone(held):
    _, rules = refused(held.session, f"status('curl http://{held.host}/a')", profile="ruled")
    assert rules == [rule_for(held, "curl", methods=["GET"], paths=["/a"])]


def test_only_the_named_program_gets_the_secret_put_in(held):
    allowed(held.session, f"status('curl -H X-Key:$KEY http://{held.host}/')", profile="keyed")
    assert held.site.requests[-1][2]["X-Key"] == SECRET
    command = f"git -c http.extraHeader=X-Key:$KEY ls-remote http://{held.host}/repo"
    key = allowed(held.session, f"status({command!r}); os.environ['KEY']", profile="keyed")
    assert held.site.requests[-1][2]["X-Key"] == key != SECRET
