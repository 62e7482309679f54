"""Files: a profile means the same under every provider, and allowed code notices none."""

import itertools
import os

import pytest

from tests.support.conformance import allowed, open_session, refused
from tests.support.kernels import make_project

pytestmark = pytest.mark.timeout(900)  # A virtual machine is prepared on first use.

PROFILES = """
default: usual
profiles:
  usual:
    extends: workspace
    on-denial: fail
    expose-ro: [../read-only, ../single/in.txt, ../single/later.txt, ../alias/data]
    expose-rw: [../results, ../single/out.txt, ../single/made]
    ignore: ["*.pem"]
  wide: {extends: usual, expose-rw: [../outside]}
  asking: {extends: usual, on-denial: ask}
  apart: {state: private}
"""
_numbers = itertools.count()


@pytest.fixture(scope="module")
def project(tmp_path_factory, provider):
    root = tmp_path_factory.mktemp("files")
    project = make_project(root, PROFILES)
    for name in ("read-only", "single", "results", "elsewhere/data"):
        (root / name).mkdir(parents=True)
    for name in ("read-only/a.txt", "single/in.txt", "single/other.txt", "elsewhere/data/a.txt"):
        (root / name).write_text("text")
    for name in (".env", "key.pem"):
        (project.folder / name).write_text("closed")
    (root / "alias").symlink_to("elsewhere")
    (project.folder / "way-out").symlink_to(project.outside)
    (project.folder / "local_module.py").write_text("ANSWER = 42")
    return project


@pytest.fixture(scope="module")
def root(project):
    return project.folder.parent


@pytest.fixture(scope="module")
def session(project, provider):
    with open_session(project, provider, ask=lambda denial: "once") as session:
        yield session


@pytest.fixture
def fresh(project):
    """A file that no test has been granted."""
    path = project.outside / f"file{next(_numbers)}"
    path.write_text("fresh")
    return path


# The call; then the key and the file of the rule that allows it.
CALLS = {
    "read": ("'open', {0}, os.O_RDONLY", "expose-ro", ""),
    "write": ("'open', {0}, os.O_WRONLY", "expose-rw", ""),
    "create": ("'creat', {0} + '.new', 0o600", "expose-rw", ".new"),
    "make a folder": ("'mkdir', {0} + '.new', 0o700", "expose-rw", ".new"),
    "truncate": ("'truncate', {0}, ctypes.c_long(0)", "expose-rw", ""),
    "change the mode": ("'chmod', {0}, 0o600", "expose-rw", ""),
    "change the times": ("'utimes', {0}, None", "expose-rw", ""),
    "delete": ("'unlink', {0}", "expose-rw", ""),
    "move away": ("'rename', {0}, 'taken'", "expose-rw", ""),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_a_denial_with_its_rule_until_a_profile_allows_it(session, fresh, name):
    call, key, ending = CALLS[name]
    code, before = f"native({call.format(repr(str(fresh)))})", fresh.stat()
    assert refused(session, code) == ("EACCES", [f"{key}={fresh}{ending}"])
    assert fresh.stat().st_ctime_ns == before.st_ctime_ns
    assert allowed(session, code, profile="wide") == "ok"


@pytest.mark.parametrize(
    ("command", "rule"),
    [
        ("cat ../outside/notes.txt", "expose-ro={}/outside/notes.txt"),
        ("cat way-out/notes.txt", "expose-ro={}/outside/notes.txt"),
        ("cat ../single/other.txt", "expose-ro={}/single/other.txt"),
        ("cat .env", "expose-ro={}/notebook/.env"),
        ("cat key.pem", None),
        ("echo x >> ../read-only/a.txt && echo done", "expose-rw={}/read-only/a.txt"),
    ],
)
def test_a_child_program_is_held_to_the_profile(session, root, command, rule):
    assert refused(session, f"sh({command!r})") == ("", [rule and rule.format(root)])


def test_a_closed_folder_cannot_be_listed(session, project):
    code = "native('open', '../outside', os.O_DIRECTORY)"
    assert refused(session, code) == ("EACCES", [f"expose-ro={project.outside}"])
    assert "notes.txt" in allowed(session, "os.listdir('../outside')", profile="wide")


def test_an_accepted_rule_applies_at_once(session, fresh):
    code = f"sh('cat {fresh}'), os.path.isfile('{fresh}')"
    (denial,) = session.run(code).denials
    session.accept(denial.id)
    assert allowed(session, code) == ("fresh", True)


def test_ask_holds_a_call_and_once_is_not_for_later(session, fresh):
    assert session.run(f"sh('cat {fresh}')", profile="asking").value == "fresh"
    assert refused(session, f"sh('cat {fresh}')") == ("", [f"expose-ro={fresh}"])


def test_a_private_worker_has_neither_the_files_nor_the_tmp_of_another(session, project):
    theirs = allowed(session, "write(t := os.environ['TMPDIR'] + '/mine', 'x'); t")
    code = "import os, subprocess; os.getcwd(), subprocess.getoutput('echo ran | cat {} - 2>&-')"
    for path in (project.folder / "local_module.py", theirs):
        assert allowed(session, code.format(path))[1].endswith(("42ran", "xran"))
        seen, _ = refused(session, code.format(path), profile="apart")
        assert seen[0] != str(project.folder) and seen[1] == "ran"


ORDINARY = {
    "getcwd": ("os.getcwd() == sh('pwd -P').strip() == '{root}/notebook'", True),
    "stat": (
        "[os.stat(f'../{{p}}').st_size for p in ('read-only/a.txt', 'single/in.txt')]",
        [4, 4],
    ),
    "stat of an open file": (
        "with open('../single/in.txt') as f: same = os.path.samestat(os.fstat(f.fileno()), "
        "os.stat(f.name))\nsame",
        True,
    ),
    "a granted symlink": ("os.path.getsize('../alias/data/a.txt')", 4),
    "chdir": (
        "os.chdir('../read-only'); seen = os.getcwd(), open('a.txt').read()\n"
        "os.chdir('../notebook'); seen == ('{root}/read-only', 'text')",
        True,
    ),
    "fchdir": (
        "os.fchdir(os.open('../read-only', os.O_RDONLY)); seen = os.getcwd()\n"
        "os.chdir('../notebook'); seen == '{root}/read-only'",
        True,
    ),
    "a local import": ("import local_module; local_module.ANSWER", 42),
    "a rename between folders": (
        "write('moving', 'abc'); os.rename('moving', '../results/moved')\n"
        "os.path.exists('moving'), os.path.getsize('../results/moved')",
        (False, 3),
    ),
    "a granted file that is made, replaced and removed": (
        "p = '../single/out.txt'; write(p, 'a'); sizes = [os.path.getsize(p)]\n"
        "write('new', 'abc'); os.replace('new', p); sizes += [os.path.getsize(p)]\n"
        "os.remove(p); sizes, os.path.exists(p)",
        ([1, 3], False),
    ),
    "a granted folder that is made and removed": (
        "import shutil; os.makedirs('../single/made/a/b'); write('../single/made/a/b/c', '')\n"
        "names = [files for _, _, files in os.walk('../single/made')]\n"
        "shutil.rmtree('../single/made'); names, os.path.exists('../single/made')",
        ([[], [], ["c"]], False),
    ),
    "a database": (
        "import sqlite3; db = sqlite3.connect('../results/a.db'); db.execute('create table t(x)')\n"
        "db.execute('insert into t values (7)'); db.commit()\n"
        "row = db.execute('select x from t').fetchone(); db.close(); row",
        (7,),
    ),
    "tmp": ("sh('f=$(mktemp) && echo hi > $f && cat $f && rm $f')", "hi\n"),
    "devices": ("sh('head -c 3 /dev/zero | wc -c >/dev/stdout 2>/dev/null')", "3\n"),
    "a pty": (
        "master, slave = os.openpty(); os.write(slave, b'hi')\n"
        "os.read(master, 2), os.ttyname(slave).startswith('/dev/pts/')",
        (b"hi", True),
    ),
    "shared memory": (
        "import multiprocessing; lock = multiprocessing.get_context('fork').Lock(); lock.acquire()",
        True,
    ),
    "identity": (
        "write('owned', ''); os.getuid(), os.getgid(), os.stat('owned').st_uid",
        (os.getuid(), os.getgid(), os.getuid()),
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_allowed_code_behaves_as_it_would_unconfined(session, root, name):
    code, expected = ORDINARY[name]
    assert allowed(session, code.format(root=root)) == expected


@pytest.mark.parametrize("name", ["single/in.txt", "single/later.txt", "read-only/b.txt"])
def test_the_next_cell_sees_a_file_that_the_host_has_made_or_replaced(session, root, name):
    for text in ("longer text", "text"):
        (root / "next").write_text(text)
        (root / "next").replace(root / name)
        code = f"os.path.getsize('../{name}'), open('../{name}').read()"
        assert allowed(session, code) == (len(text), text)
