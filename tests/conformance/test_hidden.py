"""Code that looks before it opens gets a denial to accept, also where closed paths are hidden."""

import itertools

import pytest

from tests.support.conformance import UNDER_TEST, allowed, open_session
from tests.support.kernels import make_project

pytestmark = pytest.mark.timeout(900)  # A virtual machine is prepared on first use.

PROFILES = """
default: workspace
profiles:
  asking: {extends: workspace, on-denial: ask}
"""
#: What pandas does in `to_csv`, without the import, which takes long in a virtual machine.
SAVE = """
from pathlib import Path
def save(name):
    if not (parent := Path(name).parent).is_dir():
        raise OSError(f"Cannot save file into a non-existent directory: '{parent}'")
    write(name, "new")
"""
_numbers = itertools.count()


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.slow] * (name == "qemu")) for name in UNDER_TEST],
)
def provider(request):
    return request.param


@pytest.fixture(scope="module")
def project(tmp_path_factory, provider):
    return make_project(tmp_path_factory.mktemp("looks"), PROFILES)


@pytest.fixture(scope="module")
def session(project, provider):
    with open_session(project, provider, ask=lambda denial: "once") as session:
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
    "%%bash": ("%%bash\nls {0}\n", "expose-ro={0}"),
    "a write that has its own denial": ("!echo x > {0}/a.txt", "expose-rw={0}/a.txt"),
}


@pytest.mark.parametrize("name", LOOKS)
def test_there_is_one_denial_and_accepting_it_mends_the_cell(session, project, closed, name):
    code, rule = (text.format(closed) for text in LOOKS[name])
    result = session.run(code)
    allowed(session, f"os.chdir('{project.folder}')")
    assert [(denial.rule, denial.count) for denial in result.denials] == [(rule, 1)]
    session.accept(result.denials[0].id)
    allowed(session, code)


def test_saving_under_a_computed_name_offers_writing(session, closed):
    (denial,) = session.run(f"name = 'new'; save(f'{closed}/{{name}}')").denials
    assert denial.rule in (f"expose-rw={closed}", f"expose-rw={closed}/new")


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
        "raise FileNotFoundError('no such \\0 or \\ud800/' + 'x' * 100_000)",
    ],
)
def test_a_path_that_is_missing_or_only_mentioned_gets_no_denial(session, closed, code):
    assert session.run(code.format(closed)).denials == []


def test_asking_tells_the_cell_nothing_and_once_is_for_its_next_run(session, closed):
    code = f"""
from pysb_kernel.wire.open_flags import ONLY_ASK
[native('open', '{closed}/' + name, ONLY_ASK) for name in ('a.txt', 'missing', 'a.txt/x')]"""
    result = session.run(code, profile="asking")
    assert result.value == ["ENOENT"] * 3
    (denial,) = result.denials
    session.accept(denial.id, scope="once")
    assert allowed(session, code, profile="asking") == ["ENOENT"] * 3
