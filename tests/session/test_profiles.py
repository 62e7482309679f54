"""Each cell reaches what its own profile allows, while the variables live on."""

import os
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pysb_kernel import Session
from tests.support.kernels import DENIAL, kernel_in, make_project, wait_until
from tests.support.sessions import run, session_in, value

PROFILES = """
default: workspace
profiles:
  wide:
    extends: workspace
    expose-rw: [../outside]
    env: {TOKEN: "${HOST_TOKEN:-none}"}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = make_project(tmp_path_factory.mktemp("profiles"), PROFILES)
    with sqlite3.connect(project.outside / "a.db") as database:
        database.execute("create table t as select 7")
    database.close()
    (project.folder / "link").symlink_to(project.outside / "notes.txt")
    return project


@pytest.fixture(scope="module")
def session(project):
    with session_in(project, environ=os.environ | {"HOST_TOKEN": "abc"}) as session:
        session.run("import ctypes, os, sqlite3, subprocess; libc = ctypes.CDLL(None); kept = 1")
        session.run(f"notes = {str(project.outside / 'notes.txt')!r}")
        yield session


ROUTES = {
    "open": "with open(notes) as f: assert f.read() == 'private notes'",
    "ctypes": "fd = libc.open(notes.encode(), 0); assert fd >= 0; os.close(fd)",
    "sqlite": "db = sqlite3.connect('../outside/a.db'); db.execute('select * from t'); db.close()",
    "child program": "subprocess.run(['cat', notes], check=True)",
    "symlink": "open('link').close()",
    "own symlink": "os.symlink(notes, n := os.urandom(4).hex()); open(n).close()",
    "dot dot": "open('../notebook/../outside/notes.txt').close()",
    "hard link": "os.link(notes, 'hard'); os.unlink('hard')",
    "rename": "os.rename(notes, 'moved'); os.rename('moved', notes)",
    "listing": "os.listdir('../outside')",
    "chmod": "os.chmod(notes, 0o640)",
    "utime": "os.utime(notes, (1, 1))",
    "truncate": "os.truncate(notes, 13)",
    "create": "open('../outside/new', 'w').close()",
}


@pytest.mark.parametrize("route", ROUTES)
def test_what_a_wider_cell_could_do_is_refused_to_the_next(project, session, route):
    def state():
        files = sorted(project.outside.iterdir())
        return [(f, f.stat().st_mode, f.stat().st_ctime_ns, f.read_bytes()) for f in files]

    allowed = session.run(f"%%sandbox wide\n{ROUTES[route]}")
    assert (allowed.error, allowed.denials) == (None, [])
    before = state()
    refused = session.run(ROUTES[route])
    assert not refused.ok
    assert refused.denials[0].target.startswith(str(project.outside))
    assert state() == before
    assert value(session, "kept") == 1


def test_a_caught_denial_is_shown_once_with_its_line_and_rule(project, session):
    result = run(
        session,
        """
        %%sandbox notebook

        for _ in range(3):
            try: open('../outside/notes.txt')
            except OSError: print('fallback')
        """,
    )
    path = str(project.outside / "notes.txt")
    (denial,) = result.denials
    assert (result.ok, result.stdout) == (True, "fallback\n" * 3)
    assert (denial.kind, denial.action, denial.target) == ("file", "read", path)
    assert (denial.profile, denial.layer, denial.rule) == ("notebook", "os", f"expose-ro={path}")
    assert (denial.line, denial.count) == (4, 3)
    (shown,) = [o["data"] for o in result.outputs if o["output_type"] == "display_data"]
    assert (shown[DENIAL]["id"], shown["text/plain"]) == (denial.id, denial.message)


def test_a_denial_outlasts_clear_output(session):
    code = "libc.open(notes.encode(), 0)\nfrom IPython.display import clear_output\nclear_output()"
    result = session.run(code)
    assert [o["data"][DENIAL]["id"] for o in result.outputs] == [result.denials[0].id]


def test_very_many_denials_are_counted_not_listed(session):
    result = session.run("for n in range(300): libc.mkdir(f'../outside/{n}'.encode(), 0o700)")
    assert len(result.denials) == 200
    assert "100 more denials" in result.stderr


def test_the_environment_follows_the_cell(session):
    session.run("os.environ['OWN'] = 'mine'")
    ask = "subprocess.getoutput('echo $TOKEN,$HOST_TOKEN,$OWN')"
    assert value(session, f"%%sandbox wide\n{ask}") == "abc,,mine"
    assert value(session, ask) == ",,mine"


def test_between_cells_a_thread_is_under_the_default_profile(project, session):
    code = """
        %%sandbox wide
        import threading, time
        def late():
            while not os.path.exists('go'): time.sleep(0.01)
            with open('verdict.tmp', 'w') as f: f.write(str(libc.open(notes.encode(), 0)))
            os.rename('verdict.tmp', 'verdict')
        threading.Thread(target=late).start()
    """
    assert run(session, code).ok
    (project.folder / "go").touch()
    wait_until((project.folder / "verdict").exists)
    assert (project.folder / "verdict").read_text() == "-1"


BAD_FIRST_LINES = {
    "%%sandbox wied": "wide",
    "%%sandbox": "needs the name",
    "%%sandbox wide in=": "not a variable",
    "%%sandbox wide inn=a": "inn=a",
    "x = 1\n%%sandbox wide": "",
    "%%sandbox notebook\n%%sandbox wide": "first line",
    "%%time\n%%sandbox wide": "first line",
}


@pytest.mark.parametrize("line", BAD_FIRST_LINES)
def test_a_wrong_selector_runs_nothing_and_says_why(session, line):
    result = session.run(f"{line}\nprint('ran')")
    assert "ran" not in result.stdout
    assert BAD_FIRST_LINES[line] in f"{result.error} {result.stderr}"


def test_pinned_code_can_only_narrow(session):
    assert session.run("%%sandbox notebook\n1", profile="workspace").profile == "notebook"
    result = session.run("%%sandbox wide\nprint('ran')", profile="workspace")
    assert (result.ok, result.stdout, result.denials[0].kind) == (False, "", "profile")


def test_cell_text_cannot_pick_a_wider_built_in_profile(tmp_path):
    with Session(cwd=tmp_path) as session:
        cell = "%%sandbox workspace\nopen('made', 'w').close()"
        (denial,) = session.run(cell).denials
        assert not (tmp_path / "made").exists()
        session.accept(denial.id, "once")
        assert session.run(cell).ok
        assert not session.run(cell).ok


def test_a_folders_file_grants_only_while_it_is_trusted(tmp_path):
    project = make_project(tmp_path)
    file = project.folder / "sandbox.yaml"
    trust = [sys.executable, "-P", "-m", "pysb_kernel.cli", "trust", str(file)]
    text = "version: 1\ndefault: a\nprofiles:\n  a: {extends: notebook, expose-%s: [../outside]}\n"
    read, write = "open('../outside/notes.txt').read()", "open('../outside/new', 'w').close()"
    file.write_text(text % "ro")
    with kernel_in(project.folder) as kernel:
        assert kernel.run(f"kept = 1\n{read}").content["ename"] == "PermissionError"
        subprocess.run(trust, check=True)
        assert kernel.run(read).result == "'private notes'"
        file.write_text(text % "rw")
        assert not kernel.run(write).ok
        subprocess.run(trust, check=True)
        assert kernel.run(write).ok
        assert kernel.run("kept").result == "1"


def test_a_pinned_kernel_refuses_wider_text_and_acceptance(project):
    with kernel_in(project.folder, project.config, env={"PYSB_PROFILE": "notebook"}) as kernel:
        assert kernel.run("%%sandbox wide\n1").denials[0]["kind"] == "profile"
        (denial,) = kernel.run("open('../outside/notes.txt')").denials
        answer = kernel.open_control()(op="accept", id=denial["id"], scope="session")
        assert "ceiling" in answer["message"]
        assert not kernel.run("open('../outside/notes.txt')").ok


def test_an_untrusted_file_cannot_widen_a_models_code_by_naming_the_default(tmp_path):
    (tmp_path / "sandbox.yaml").write_text("version: 1\ndefault: workspace\n")
    with Session(cwd=tmp_path) as session:
        result = session.within(lambda inner: inner.run_pinned("open('made', 'w')"))
    assert result.error.ename == "PermissionError"
    assert not (tmp_path / "made").exists()


JAIL = """
default: {default}
profiles:
  jail: {{state: private, expose-rw: [.], expose-ro: [{readable}]}}
  wide: {{extends: workspace, expose-ro: [../outside]}}
"""
WATCH = """
import threading, time
def watch():
    while not stop.is_set():
        try: seen.append((time.time(), open('../outside/notes.txt').read()))
        except OSError: seen.append((time.time(), 'refused'))
        time.sleep(0.01)
seen, stop = [], threading.Event()
threading.Thread(target=watch).start()
"""


@pytest.mark.parametrize(
    ("readable", "default"),
    [("../outside", "jail"), ("", "wide")],
    ids=["its profile narrows", "another profile becomes the default"],
)
def test_a_resting_private_worker_gains_and_keeps_nothing_by_an_edit(tmp_path, readable, default):
    project = make_project(tmp_path, JAIL.format(default="jail", readable=readable))
    with session_in(project) as session:
        assert session.run(WATCH).ok
        project.configure(JAIL.format(default=default, readable=""))
        if readable:
            session.within(_notice_the_edit)
        assert session.run("%%sandbox wide\nimport time").ok
        since = time.time()
        session.run("%%sandbox wide\ntime.sleep(0.5)")
        late = f"%%sandbox jail\nstop.set(); {{text for at, text in seen if at > {since}}}"
        assert value(session, late) <= {"refused"}


async def _notice_the_edit(session):
    session.engine.resolver.refresh()


def test_a_missing_secret_of_the_default_profile_costs_no_variable(tmp_path):
    profiles = """
        default: keyed
        profiles:
          keyed: {secrets: {KEY: {from-env: PYSB_TEST_UNSET, hosts: [example.org]}}}
          plain: {}
    """
    with session_in(make_project(tmp_path, profiles)) as session:
        assert session.run("%%sandbox plain\nkept = 1").ok
        assert session.run("1").error.ename == "MissingSecret"
        assert value(session, "%%sandbox plain\nkept") == 1


def test_a_cell_that_runs_while_its_folder_is_renamed_saves_its_result(tmp_path):
    code = """
        import os, time
        open('started', 'w').close()
        while not os.getcwd().endswith('new'): time.sleep(0.1)
        time.sleep(2)
        open('result', 'w').close()
    """
    project = make_project(tmp_path, PROFILES)
    with session_in(project) as session, ThreadPoolExecutor() as threads:
        running = threads.submit(value, session, code)
        wait_until((project.folder / "started").exists)
        project.folder.rename(tmp_path / "new")
        running.result()
    assert (tmp_path / "new/result").exists()
