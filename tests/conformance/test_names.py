"""Every way of looking at a closed path gives the notebook's worker the truth or a denial."""

import itertools
import os
import subprocess

import pytest

from tests.support.conformance import allowed, open_session, refused
from tests.support.kernels import make_project

pytestmark = pytest.mark.timeout(900)  # A virtual machine is prepared on first use.

PROFILES = "default: workspace"
#: What pandas does in `to_csv`, without the import, which takes long in a virtual machine.
SAVE = """
from pathlib import Path
def save(name):
    if not (parent := Path(name).parent).is_dir():
        raise OSError(f"Cannot save file into a non-existent directory: '{parent}'")
    write(name, "new")
"""
_numbers = itertools.count()


@pytest.fixture(scope="module")
def project(tmp_path_factory, provider):
    return make_project(tmp_path_factory.mktemp("looks"), PROFILES)


@pytest.fixture(scope="module")
def session(project, provider):
    with open_session(project, provider) as session:
        allowed(session, SAVE)
        yield session


@pytest.fixture
def closed(project):
    (folder := project.outside / f"folder{next(_numbers)}").mkdir()
    (folder / "a.txt").write_text("text")
    return folder


LOOKS = {
    "stat": ("os.stat('{0}/a.txt'); open('{0}/a.txt').close()", "expose-ro={0}/a.txt"),
    "chdir": (
        "here = os.getcwd(); os.chdir('{0}')\ntry: os.listdir()\nfinally: os.chdir(here)",
        "expose-ro={0}",
    ),
    "%cd": ("here = os.getcwd()\n%cd -q {0}\nn = os.listdir(); os.chdir(here)", "expose-ro={0}"),
    "a shell line": ("!ls {0}", "expose-ro={0}"),
    "a captured shell line": ("names = !ls '{0}'", "expose-ro={0}"),
    "a checked program": ("subprocess.run(['ls', '{0}'], check=True)", "expose-ro={0}"),
    "a test of a literal": (
        "assert os.path.exists('{0}/a.txt'); open('{0}/a.txt').close()",
        "expose-ro={0}/a.txt",
    ),
    "a test of a variable": (
        "p = Path('{0}') / 'a.txt'\nassert p.exists(); p.read_text()",
        "expose-ro={0}/a.txt",
    ),
    "an error's own words": (
        "p = '{0}' + '/a.txt'\nif not os.access(p, 0): raise ValueError(f'{{p}} was not found.')\n"
        "open(p).close()",
        "expose-ro={0}/a.txt",
    ),
    "a cause": (
        "try: os.stat('{0}')\nexcept OSError: raise KeyError\nos.listdir('{0}')",
        "expose-ro={0}",
    ),
    "saving a new file": ("save('{0}/new.csv')", "expose-rw={0}/new.csv"),
    "glob": ("assert list(Path('{0}').glob('*.txt'))", "expose-ro={0}"),
    "rglob": ("assert list(Path('{0}').rglob('*.txt'))", "expose-ro={0}"),
    "the glob module": ("import glob; assert glob.glob('{0}/*.txt')", "expose-ro={0}"),
    "walk": ("assert list(os.walk('{0}'))", "expose-ro={0}"),
    "a shell's pattern": ("assert sh('echo {0}/*').endswith('a.txt\\n')", "expose-ro={0}"),
    "%%bash": ("%%bash\nls {0}\n", "expose-ro={0}"),
    "a write that has its own denial": ("!echo x > {0}/a.txt", "expose-rw={0}/a.txt"),
}


@pytest.mark.parametrize("name", LOOKS)
def test_there_is_one_denial_and_accepting_it_mends_the_cell(session, project, closed, name):
    code, rule = (text.format(closed) for text in LOOKS[name])
    result = session.run(code)
    allowed(session, f"os.chdir('{project.folder}')")
    assert [denial.rule for denial in result.denials] == [rule]
    session.accept(result.denials[0].id)
    allowed(session, code)


@pytest.mark.parametrize(
    ("look", "truth"),
    [
        ("Path('{0}/a.txt').exists(), Path('{0}/b.txt').exists()", (True, False)),
        ("os.path.isfile('{0}/a.txt'), os.path.isdir('{0}')", (True, True)),
        ("os.stat('{0}/a.txt').st_size", 4),
        ("os.stat('a.txt', dir_fd=os.open('{0}', os.O_PATH)).st_size", 4),
        ("native('access', '{0}/a.txt', 0), native('access', '{0}/b', 0)", ("ok", "ENOENT")),
        ("sh('test -f {0}/a.txt && cd {0} && echo yes')", "yes\n"),
        ("os.path.exists('/etc/shadow')", True),
    ],
)
def test_a_look_gets_the_truth_and_no_denial(session, closed, look, truth):
    assert allowed(session, look.format(closed)) == truth


def test_a_dotenv_file_above_the_notebook_is_offered(session, project):
    (dotenv := project.folder.parent / ".env").write_text("A=1")
    find = "next(p / '.env' for p in Path.cwd().parents if os.path.isfile(p / '.env')).read_text()"
    (denial,) = session.run(find).denials
    assert denial.rule == f"expose-ro={dotenv}"
    session.accept(denial.id)
    assert allowed(session, find) == "A=1"


def test_git_in_a_repository_above_the_notebook_meets_a_denial(session, project):
    subprocess.run(["git", "init", "-q", root := project.folder.parent], check=True)
    said, rules = refused(session, "sh('git status --short')")
    assert said == "" and f"expose-ro={root}/.git/HEAD" in rules


@pytest.mark.parametrize(
    "code",
    [
        "os.stat('{0}/missing')",
        "!ls {0}/missing",
        "save('{0}/missing/new.csv')",
        "raise ValueError('{0}')",
        "path = '{0}'; 1 / 0",
        "!echo {0}",
        "os.path.exists('{0}')",
    ],
)
def test_a_path_that_is_missing_or_only_mentioned_gets_no_denial(session, closed, code):
    assert session.run(code.format(closed)).denials == []


@pytest.mark.skipif(os.getuid() != 0, reason="only root can enter another user's closed folder")
def test_root_sees_a_notebook_in_another_users_closed_folder(tmp_path, provider):
    project = make_project(tmp_path, PROFILES)
    os.chown(tmp_path, 65534, 65534)
    tmp_path.chmod(0o700)
    notes = project.outside / "notes.txt"
    with open_session(project, provider) as session:
        assert allowed(session, "write('a', ''); os.path.exists(os.path.abspath('a'))")
        assert refused(session, f"native('open', '{notes}', 0)") == (
            "EACCES",
            [f"expose-ro={notes}"],
        )
