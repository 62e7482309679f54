"""What only the namespace providers do: hide from a private worker, with mounts."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from pysb_kernel.broker.home import Home
from pysb_kernel.broker.loop import Loop
from pysb_kernel.broker.visible_paths import VisiblePaths
from pysb_providers.errors import ProviderError
from pysb_providers.links import links_on_the_way
from pysb_providers.registry import find_provider
from tests.support.conformance import HELPERS, allowed, open_session, refused
from tests.support.kernels import make_project, wait_until

PROFILES = """
default: mine
profiles:
  mine: {extends: notebook, state: private}
  asking: {extends: mine, on-denial: ask}
  later: {extends: mine, expose-ro: [../later]}
  all: {extends: mine, expose-ro: [/]}
  apart: {state: private}
"""
SEES = "native('access', {!r}, 0) == 'ok'"
NOTES = SEES.format("../outside/notes.txt")


@pytest.fixture(scope="module", params=["bwrap", "unshare", "firejail"])
def provider(request):
    return request.param


@pytest.fixture(scope="module")
def project(tmp_path_factory, provider):
    (root := tmp_path_factory.mktemp("hidden") / "project").mkdir()
    return make_project(root, PROFILES)


@pytest.fixture(scope="module")
def session(project, provider):
    with open_session(project, provider, ask=lambda denial: "once") as session:
        for name in ("asking", "later"):
            allowed(session, HELPERS, profile=name)
        yield session


@pytest.mark.parametrize(
    "look",
    [
        "os.stat('../outside/notes.txt')",
        "os.stat('../outside', dir_fd=os.open('.', os.O_RDONLY))",
        "os.stat('../..{outside}', dir_fd=os.open('/usr/share', os.O_RDONLY))",
        "os.stat('..{outside}', dir_fd=os.open('/proc', os.O_RDONLY))",
        "os.stat('/proc/self/root{outside}')",
        "os.stat('/proc/1/root{outside}')",
        "os.open('{outside}', os.O_PATH)",
        "os.chdir('{outside}')",
        "os.stat('/etc/shadow')",
    ],
)
def test_no_way_of_looking_finds_what_is_not_granted(session, project, look):
    result = session.run(look.format(outside=project.outside))
    assert result.error.ename in ("FileNotFoundError", "PermissionError")


@pytest.mark.parametrize("wider", ["../outside", "../.."])
def test_a_path_is_visible_only_while_it_is_granted(tmp_path, provider, wider):
    (root := tmp_path / "project").mkdir()
    project = make_project(root, PROFILES)
    with open_session(project, provider) as session:
        for _ in range(2):
            project.configure(PROFILES.replace("notebook,", f"notebook, expose-ro: [{wider}],"))
            assert allowed(session, NOTES)
            project.configure(PROFILES)
            assert not allowed(session, NOTES)


def test_what_was_allowed_once_is_visible_for_that_cell(session):
    assert session.run(f"open('../outside/notes.txt').close(); {NOTES}", profile="asking").value
    assert not allowed(session, NOTES, profile="asking")


def test_what_was_allowed_once_is_hidden_before_the_next_request(tmp_path, provider):
    profiles = (
        "default: mine\nprofiles:\n  mine: {state: private, expose-rw: [.], on-denial: ask}\n"
    )
    project = make_project(tmp_path, profiles)
    code = (
        "import os, threading, time\n"
        "def look():\n"
        "    while not os.path.exists('go'): time.sleep(0.01)\n"
        "    open(f\"saw-{os.path.exists('../outside/notes.txt')}\", 'w').close()\n"
        "open('../outside/notes.txt').close(); threading.Thread(target=look).start()"
    )
    with open_session(project, provider, ask=lambda denial: "once") as session:
        assert session.run(code).ok
        (project.folder / "go").touch()
        assert wait_until(lambda: next(project.folder.glob("saw-*"), None)).name == "saw-False"


def test_a_running_cell_sees_a_granted_folder_appear(session, project):
    code = "print(flush=True)\nwhile not os.path.isdir('../later'): time.sleep(0.01)"
    made = project.folder.parent / "later"
    allowed(session, code, profile="later", on_output=lambda _: made.mkdir(exist_ok=True))


def test_a_folder_granted_after_the_start_replaces_the_empty_one(session, project):
    (project.folder / "here.txt").touch()
    look = f"import os; os.path.exists('{project.folder}/here.txt')"
    assert not allowed(session, look, profile="apart")
    (denial,) = session.run(f"os.listdir('{project.folder}')", profile="apart").denials
    session.accept(denial.id)
    assert allowed(session, look, profile="apart")


def test_code_that_looks_before_it_opens_can_be_learned(project, provider):
    with open_session(project, provider) as session:

        async def learn(inner):
            inner.engine.approvals.start_learning()

        session.within(learn)
        code = "os.path.exists(p := '../outside/notes.txt') and open(p).read()"
        assert refused(session, code)[0] == "private notes"


def test_granting_the_root_shows_all_but_other_processes(project, provider):
    with open_session(project, provider) as session:
        allowed(session, HELPERS, profile="all")
        code = f"{NOTES}, sorted(os.listdir('/')), len([p for p in os.listdir('/proc') if p < ':'])"
        seen, names, processes = allowed(session, code, profile="all")
        assert seen and names == sorted(os.listdir("/")) and processes <= 4


def test_no_mount_and_no_file_appears_on_the_host(session, project):
    before = sorted(project.folder.parent.rglob("*"))
    for name in ("all", "later", "notebook"):
        allowed(session, "None", profile=name)
    assert sorted(project.folder.parent.rglob("*")) == before
    assert str(project.folder.parent) not in Path("/proc/self/mountinfo").read_text()


def test_an_orphan_is_reaped(session):
    orphan = int(allowed(session, "sh('sleep 0.05 >/dev/null 2>&1 & echo $!')"))
    allowed(session, f"while os.path.exists('/proc/{orphan}'): time.sleep(0.01)")


def test_opening_a_granted_file_that_is_in_view_does_not_revisit_every_grant(tmp_path):
    provider = Mock(hides=True)
    sight = VisiblePaths(Loop(), provider, os.getpid(), Home(str(tmp_path)), wants_hiding=True)
    sight.grant([str(tmp_path)], [])
    sight.notice(str(tmp_path))
    assert provider.reveal.call_count == 1


def test_where_linux_keeps_no_exit_status_a_reaper_does(project, provider):
    personality, says_it_is_linux_2_6 = ctypes.CDLL(None).personality, 0x20000
    usual = personality(says_it_is_linux_2_6)
    try:
        session = open_session(project, provider)
    finally:
        personality(usual)
    with session:
        assert allowed(session, "os.uname().release").startswith("2.6")
        test_an_orphan_is_reaped(session)
        assert "exited with status 3" in session.run("os._exit(3)").error.evalue


def test_auto_gives_the_strongest_and_says_so(project):
    open_session(project, "auto=bwrap").close()


def test_a_launcher_outside_the_systems_folders_is_not_run(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ProviderError, match="Install the package bubblewrap"):
        find_provider("bwrap")


def test_every_link_on_the_way_is_found_and_a_loop_ends(tmp_path):
    (tmp_path / "real/inner").mkdir(parents=True)
    links = {"a": "b/inner", "b": str(tmp_path / "real"), "real/c": "../missing", "loop": "loop"}
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    found = links_on_the_way([f"{tmp_path}/a/../c/x", f"{tmp_path}/loop"])
    assert found == {str(tmp_path / name) for name in links}


def test_the_notebooks_worker_sees_no_other_process(project, provider):
    with open_session(project, provider) as session:
        code = f"import os; os.path.exists('/proc/{os.getpid()}'), "
        code += "sum(name.isdigit() for name in os.listdir('/proc'))"
        is_seen, processes = allowed(session, code, profile="notebook")
        assert not is_seen and processes <= 4


# As bwrap's child does if bwrap is killed just after its fork, this one waits and never answers.
DYING_LAUNCHER = """
import os
from pysb_providers.namespaces.launcher import HANDOFF_FD, become_launcher
for fd in range(3, HANDOFF_FD + 1):
    os.dup2(1, fd)
become_launcher(["/bin/sh", "-c", "exec 9<&0; (cat <&9 >/dev/null; :) & kill -9 $$"], print)
"""


def test_a_launcher_that_is_killed_as_it_starts_is_not_waited_for():
    said = subprocess.run([sys.executable, "-c", DYING_LAUNCHER], capture_output=True, timeout=50)
    assert said.stdout == b"its launcher gave no answer"
