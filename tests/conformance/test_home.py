"""What a cell has of the person who started Jupyter: their home, variables and search paths."""

import itertools
import os
import subprocess

import pytest

from pysb_kernel import Session
from tests.support.conformance import allowed, environment_for, open_session, refused
from tests.support.kernels import make_project

pytestmark = pytest.mark.timeout(900)  # A virtual machine is prepared on first use.

PROFILES = """
default: usual
profiles:
  usual: {extends: workspace, on-denial: fail, expose-ro: [~/datasets]}
  home: {extends: usual, expose-rw: ["~"]}
  tool: {extends: usual, expose-rw: [~/.tool/real], expose-ro: [~/.cache/models]}
  dotfiles: {expose-rw: ["~"]}
  asking: {extends: usual, on-denial: ask}
"""
FILES = {
    "datasets/a.csv": "a",
    "letters/b.txt": "b",
    ".tool/real": "mine",
    ".tool/other": "mine",
    ".cache/models/weights": "w",
    ".config/matplotlib/matplotlibrc": "lines.linewidth: 7",
    ".config/dask/dask.yaml": "a: 1",
    "dotfiles/toolrc": "linked",
}
VARIABLES = {"DATA_VERSION": "v3", "LATER": "4", "ONCE": "1", "JUPYTER_TOKEN": "t", "USER": "ada"}
_numbers = itertools.count()


@pytest.fixture(scope="module")
def project(tmp_path_factory, provider):
    return make_project(tmp_path_factory.mktemp("person"), PROFILES)


@pytest.fixture(scope="module")
def home(project):
    home = project.folder.parent / "home"
    for name, text in FILES.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    (home / ".toolrc").symlink_to("dotfiles/toolrc")
    return home


@pytest.fixture(scope="module")
def session(project, provider, home):
    environ = {"HOME": str(home), "LOGNAME": "ada", **VARIABLES}
    with open_session(project, provider, environ, ask=lambda denial: "once") as session:
        allowed(session, "from pathlib import Path; from os.path import expanduser")
        yield session


SAVES = {
    "expanduser": "write(expanduser('~/{0}'), 'x')",
    "pathlib": "Path('~/{0}').expanduser().write_text('x')",
    "Path.home": "(Path.home() / '{0}').write_text('x')",
    "a shell": "sh('printf x > ~/{0}')",
    "a shell at home": "sh('cd; printf x > {0}')",
    "C code": "libc.write(libc.creat(os.environb[b'HOME'] + b'/{0}', 0o600), b'x', 1)",
}


@pytest.mark.parametrize("way", SAVES)
def test_a_file_saved_at_home_is_a_denial_and_once_allowed_is_there(session, home, way):
    name = f"results{next(_numbers)}.csv"
    (denial,) = session.run(code := SAVES[way].format(name)).denials
    assert denial.rule == f"expose-rw={home / name}" and not (home / name).exists()
    session.accept(denial.id)
    assert allowed(session, f"{code}; (Path.home() / '{name}').stat().st_size") == 1
    assert (home / name).read_text() == "x"


@pytest.mark.parametrize("read", ["open(expanduser('~/{}')).read()", "sh('cat ~/{}')"])
def test_a_file_at_home_is_read_or_offered(session, home, read):
    assert allowed(session, read.format("datasets/a.csv")) == "a"
    (denial,) = session.run(read.format("letters/b.txt")).denials
    assert denial.rule == f"expose-ro={home}/letters/b.txt"


def test_python_spells_the_path_as_it_will_be_after_a_restart(session, home):
    code = "expanduser('~/a/b'), str(Path('~/a/b').expanduser())"
    assert allowed(session, code) == (f"{home}/a/b", f"{home}/a/b")
    assert allowed(session, "(Path.home() / 'datasets').resolve()") == home / "datasets"


def test_the_next_cell_sees_what_the_person_has_made_or_removed(session, home):
    for change, exists in (((home / "new").mkdir, True), ((home / "new").rmdir, False)):
        change()
        assert allowed(session, "os.path.lexists(Path.home() / 'new')") is exists


def test_a_running_cell_sees_it_too(session, home):
    code = "print(flush=True)\nwhile not (Path.home() / 'flag').exists(): time.sleep(0.01)"
    allowed(session, code, on_output=lambda _: (home / "flag").touch())


def test_renaming_and_removing_reach_the_real_files(session, home):
    code = "sh('cd; mkdir made; echo x > made/a; mv made moved; echo x > gone; rm gone; ls')"
    assert "moved" in allowed(session, code, profile="home").split()
    assert (home / "moved/a").exists() and not {"made", "gone"} & set(os.listdir(home))


@pytest.mark.parametrize(
    "move",
    ["import shutil; shutil.move(Path.home() / 'only.csv', '{0}')", "sh('mv ~/only.csv {0}')"],
)
def test_a_file_that_is_moved_to_another_file_system_arrives_whole(session, home, move):
    (home / "only.csv").write_text("only")
    there = f"/dev/shm/moved-{os.getpid()}-{next(_numbers)}"
    assert (
        allowed(session, f"{move.format(there)}; open('{there}').read()", profile="home") == "only"
    )
    assert not (home / "only.csv").exists()


@pytest.mark.parametrize(
    "move",
    ["native('rename', expanduser('~/kept'), expanduser('~/.kept'))", "sh('cd; mv kept .k')"],
)
def test_a_file_cannot_be_moved_into_the_private_dotfiles(session, home, move):
    (home / "kept").touch()
    (denial,) = session.run(move, profile="home").denials
    assert "It would be lost" in denial.message and (home / "kept").exists()


def test_a_link_at_home_leads_where_the_person_last_pointed_it(session, home):
    for target in ("datasets", "letters"):
        (home / "next").symlink_to(target)
        (home / "next").replace(home / "current")
        assert allowed(session, "sh('cd -P ~/current; pwd')") == f"{home / target}\n"


def test_no_tool_takes_a_file_at_home_for_a_link(session, project, home):
    code = """
sh('cp -r ~/datasets copy; ln -s ~/datasets link')
walk = os.walk(Path.home())
next(walk)[1][:] = ['datasets']
walked = [files for _, _, files in walk]
(Path.home() / 'datasets').is_symlink(), sh('cd; find datasets -type f'), walked"""
    assert allowed(session, code, profile="home") == (False, "datasets/a.csv\n", [["a.csv"]])
    assert not (project.folder / "copy").is_symlink()
    assert (project.folder / "link").readlink() == home / "datasets"


@pytest.mark.parametrize("between", ["//", "/./", "/.//"])
def test_a_link_into_the_home_leads_there_however_it_is_spelled(session, project, home, between):
    link = f"link{next(_numbers)}"
    code = f"sh('ln -s ~{between}datasets {link}; cat {link}/a.csv')"
    assert allowed(session, code) == "a"
    assert (project.folder / link).readlink() == home / "datasets"
    assert allowed(session, f"expanduser('~{between}datasets')") == f"{home}{between}datasets"


def test_dotfiles_that_a_profile_opens_with_the_home_are_the_real_ones(session, home):
    (home / ".myrc").write_text("old ")
    code = "open(p := expanduser('~/.myrc'), 'a').write('new'); os.path.exists(p)"
    assert allowed(session, code, profile="dotfiles")
    assert (home / ".myrc").read_text() == "old new"


def test_a_cell_cannot_change_what_is_on_the_workers_path(tmp_path):
    project = make_project(tmp_path, PROFILES)
    (project.folder / "src").mkdir()
    environ = os.environ | {"PYTHONPATH": str(project.folder / "src")}
    with Session(profile="workspace", cwd=project.folder, environ=environ) as session:
        for code in ("open('src/sitecustomize.py', 'w')", "import os; os.rmdir('src')"):
            assert session.run(code).error.ename == "PermissionError"


def test_the_names_at_home_cannot_be_listed_by_any_way(session, home):
    assert refused(session, "native('open', expanduser('~'), 0)") == (
        "EACCES",
        [f"expose-ro={home}"],
    )
    code = """
from pysb_kernel.worker.direct_imports import DIRECT_READ
pinned = os.open(Path.home(), os.O_PATH)
native('open', expanduser('~'), DIRECT_READ), native('open', f'/proc/self/fd/{pinned}', 0)"""
    assert session.run(code).value == ("EACCES", "EACCES")


def test_a_tools_dotfiles_are_private_and_ask_nothing(session, home):
    code = """
for _ in range(2): os.makedirs(expanduser('~/.new/cache'), exist_ok=True)
write(expanduser('~/.new/cache/a'), 'x')
sh('cd ~/.new/cache && cat a'), os.listdir(Path.home() / '.new')"""
    assert allowed(session, code) == ("x", ["cache"])
    assert not (home / ".new").exists()


def test_a_dotfile_that_a_rule_names_is_the_real_one_under_that_profile(session, home):
    allowed(session, "sh('mkdir -p ~/.tool; printf private > ~/.tool/real; printf c > ~/.cache/c')")
    look = "os.path.getsize(p := expanduser('~/.tool/real')), open(p).read()"
    assert allowed(session, look, profile="tool") == (4, "mine")
    assert allowed(session, "sh('cat ~/.cache/models/weights ~/.cache/c')", profile="tool") == "wc"
    assert allowed(session, look) == (7, "private")
    allowed(session, "write(expanduser('~/.tool/real'), 'ours')", profile="tool")
    assert (home / ".tool/real").read_text() == "ours"


def test_a_cells_umask_does_not_shut_the_way_to_such_a_dotfile(session):
    allowed(session, "sh('rm -rf ~/.tool; umask 177; mktemp')")
    assert allowed(session, "sh('stat -c %a ~/.tool')", profile="tool") == "700\n"


def test_a_link_of_the_workers_does_not_lead_the_broker_out(project, provider, home):
    with open_session(project, provider, {"HOME": str(home)}) as session:
        allowed(session, f"os.symlink('{project.outside}', os.path.expanduser('~/.tool'))")
        assert allowed(session, "sh('cat ~/.tool/real')", profile="tool")
    assert os.listdir(project.outside) == ["notes.txt"]


#: As each tool finds its settings, what it has without them, the file, and what it has with it.
SETTINGS = {
    "matplotlib": (
        "p = Path.home() / '.config/matplotlib/matplotlibrc'; p.read_text() if p.exists() else ''",
        "",
        ".config/matplotlib/matplotlibrc",
        "lines.linewidth: 7",
    ),
    "dask": ("os.listdir(expanduser('~/.config/dask'))", [], ".config/dask", ["dask.yaml"]),
    "by a link": ("sh('cat ~/.toolrc')", "", "dotfiles/toolrc", "linked"),
    "any other": ("sh('cat ~/.tool/other')", "", ".tool/other", "mine"),
}


@pytest.mark.parametrize("tool", SETTINGS)
def test_settings_that_are_not_used_get_one_notice_that_offers_them(session, home, tool):
    code, without, name, with_them = SETTINGS[tool]
    result = session.run(code, profile="asking")
    (notice,) = result.denials
    assert result.value == without and notice.notice and notice.rule == f"expose-ro={home / name}"
    assert allowed(session, code, profile="asking") == without
    session.accept(notice.id)
    assert allowed(session, code, profile="asking") == with_them


def test_a_private_worker_has_a_home_of_its_own_and_hears_of_no_variable(session, home):
    code = """
import os
open(os.path.expanduser('~/a'), 'w').close()
os.path.exists(os.path.expanduser('~/datasets')), os.getenv('DATA_VERSION')"""
    assert allowed(session, code, profile="untrusted") == (False, None)
    assert not (home / "a").exists()


@pytest.mark.parametrize(
    ("look", "without"),
    [
        ("os.getenv('DATA_VERSION', 'v1')", "v1"),
        ("os.environ.get('DATA_VERSION')", None),
        ("os.environb.get(b'DATA_VERSION')", None),
        ("'DATA_VERSION' in os.environ", False),
        ("os.path.expandvars('$' + 'DATA_VERSION')", "$DATA_VERSION"),
        ("sh('printf %s ${DATA_VERSION}')", ""),
    ],
)
def test_a_look_for_a_withheld_variable_is_a_denial(session, look, without):
    assert refused(session, look) == (without, ["env=DATA_VERSION=${DATA_VERSION}"])


def test_the_value_stays_out_of_the_worker_until_the_rule_is_accepted(session):
    code = "\nos.getenv('LATER'), b'LATER=4' in open('/proc/self/environ', 'rb').read()"
    result = session.run(code)
    (denial,) = result.denials
    assert (result.value, denial.kind, denial.line) == ((None, False), "env", 2)
    session.accept(denial.id)
    assert allowed(session, "os.getenv('LATER'), sh('printf $LATER')") == ("4", "4")


@pytest.mark.parametrize("file", ["sandbox.yaml", ".py-sandboxes"])
def test_a_saved_rule_names_the_variable_and_never_holds_its_value(tmp_path, provider, file):
    (config := tmp_path / file).write_text("# Rules\n" if "yaml" in file else "python-import=os\n")
    environ = os.environ | environment_for(provider) | {"DATA_VERSION": "v3"}
    for is_saved in (False, True):
        with Session(config, cwd=tmp_path, environ=environ) as session:
            result = session.run("import os; os.getenv('DATA_VERSION')")
            assert result.value == ("v3" if is_saved else None)
            for denial in result.denials:
                session.accept(denial.id, scope="saved")
    assert "${DATA_VERSION}" in config.read_text() and "v3" not in config.read_text()


def test_a_look_can_be_held_and_once_is_for_that_cell(session):
    assert session.run("os.environ['ONCE']", profile="asking").value == "1"
    assert refused(session, "os.getenv('ONCE')") == (None, ["env=ONCE=${ONCE}"])


def test_a_variable_that_is_not_set_or_that_a_library_probes_for_is_not_reported(session):
    probe = "import argparse, shutil; os.getenv('NEVER_SET'); shutil.get_terminal_size(); None"
    allowed(session, probe)
    allowed(session, "import configparser, urllib.request; urllib.request.getproxies()")


def test_jupyters_token_is_never_offered(session):
    assert refused(session, "os.getenv('JUPYTER_TOKEN')") == (None, [None])


def test_going_through_all_variables_gets_one_notice(session):
    (notice,) = session.run(code := "dict(os.environ).get('DATA_VERSION')").denials
    assert notice.notice
    allowed(session, code)


def test_a_stand_in_address_that_the_cell_gets_to_see_is_a_denial(session):
    (denial,) = session.run("socket.gethostbyname('nothing.invalid')").denials
    assert (denial.action, denial.target) == ("look up", "nothing.invalid")
    assert allowed(session, "socket.gethostbyname('localhost')") == "127.0.0.1"


def test_the_user_has_their_name(session):
    assert allowed(session, "import getpass; getpass.getuser()") == "ada"


def test_a_user_from_a_directory_service_has_their_entry(project, provider, monkeypatch):
    entry = ("ldap-user", "secret hash", os.getuid(), os.getgid(), "", "/nowhere", "/bin/sh")
    monkeypatch.setattr("pwd.getpwuid", lambda uid: entry)
    with open_session(project, provider) as session:
        code = "import pwd; pwd.getpwuid(os.getuid())[:2], sh('whoami')"
        assert allowed(session, code) == (("ldap-user", "x"), "ldap-user\n")


def test_modules_and_libraries_on_the_hosts_search_paths_load(project, provider, tmp_path):
    (tmp_path / "on_the_path.py").write_text("ANSWER = 42")
    (tmp_path / "notes.txt").touch()
    build = ["cc", "-shared", "-x", "c", "-o", tmp_path / "libanswer.so.1", "-"]
    subprocess.run(build, input=b"int answer(void) { return 7; }", check=True)
    environ = {"PYTHONPATH": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path)}
    with open_session(project, provider, environ) as session:
        code = "import on_the_path; on_the_path.ANSWER, ctypes.CDLL('libanswer.so.1').answer()"
        assert allowed(session, code) == (42, 7)
        assert refused(session, f"native('open', '{tmp_path}/notes.txt', 0)")[0] == "EACCES"
