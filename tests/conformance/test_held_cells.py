"""What a person's cell meets under each provider: budgets, databases and floods of denials."""

import fcntl
import sqlite3
import time
from contextlib import closing, suppress

import pytest

from tests.support.conformance import UNDER_TEST, environment_for
from tests.support.kernels import kernel_in, make_project, wait_until
from tests.support.person import Person, cards

QUICK = ("landlock", "bwrap")
PROFILES = """
profiles:
  timed: {extends: notebook, eval-timeout: 500ms}
  small: {extends: notebook, max-memory: 400MB}
  few: {extends: notebook, max-processes: 3}
  counted: {extends: notebook, eval-max-iterations: 1000}
  failing: {extends: notebook, on-denial: fail}
"""


@pytest.fixture(
    scope="module",
    params=[pytest.param(one, marks=[pytest.mark.slow] * (one not in QUICK)) for one in UNDER_TEST],
)
def provider(request):
    return request.param


@pytest.fixture(scope="module")
def project(tmp_path_factory, provider):
    return make_project(tmp_path_factory.mktemp("held"), PROFILES)


@pytest.fixture(scope="module")
def shared(project, provider):
    with kernel_in(project.folder, project.config, env=environment_for(provider)) as kernel:
        person = Person(kernel)
        person.run("import os, sqlite3, subprocess, time")
        yield person


@pytest.fixture
def person(shared):
    yield shared
    shared.forget_grants()


def raise_limit(person):
    return lambda denial: person.allow(denial, "once", 1)


def test_an_endless_loop_is_paused_and_its_first_choice_stops_it(person):
    running = person.kernel.start("%%sandbox timed\nwhile True: pass")
    question = person.question()
    assert question["choices"][0] == {"label": "Stop the cell", "rules": [], "risk": "low"}
    person.allow(question)
    assert person.kernel.finish(running).content["ename"] == "BudgetExceeded"
    assert person.request("describe")["grants"] == []


def test_a_paused_cell_does_no_work_and_an_interrupt_ends_it(person):
    person.run("times = [time.time()]")
    running = person.kernel.start(
        "%%sandbox timed\nwhile True: times.append(time.time()); time.sleep(0.01)"
    )
    person.question()
    time.sleep(0.5)
    person.kernel.manager.interrupt_kernel()
    assert not person.kernel.finish(running).ok
    gaps = "max(b - a for a, b in zip(times, [*times[1:], time.time()]))"
    assert float(person.run(gaps)[0].result) >= 0.5


@pytest.mark.parametrize(
    ("profile", "work"),
    [
        ("timed", "for _ in range(70): time.sleep(0.01)"),
        ("small", "held = b'x' * 500_000_000; time.sleep(0.5); del held"),
        ("few", "[p.communicate() for p in [subprocess.Popen('cat', stdin=-1) for _ in 'abcd']]"),
        ("counted", "for _ in range(1500): pass"),
    ],
)
def test_a_cell_goes_on_from_where_it_stood_once_its_limit_is_raised(person, profile, work):
    person.run("runs = 0")
    ran, asked = person.run(f"%%sandbox {profile}\nruns += 1\n{work}\nruns", raise_limit(person))
    assert (ran.result, ran.denials) == ("1", [])
    assert asked and {denial["kind"] for denial in asked} == {"budget"}


def test_a_cell_that_is_refused_more_memory_is_ended_and_the_variables_stay(person):
    person.run("kept = 1")
    code = "%%sandbox small\nheld = b'x' * 500_000_000; time.sleep(60)"
    ran, asked = person.run(code, person.refuse)
    assert (ran.content["ename"], len(asked), len(cards(ran))) == ("BudgetExceeded", 1, 1)
    assert person.run("kept")[0].result == "1"


def database(path, *statements):
    with closing(sqlite3.connect(path)) as connection, connection:
        for statement in statements:
            rows = connection.execute(statement).fetchall()
    return rows


def test_sqlite_reads_with_no_question_and_writes_after_one(person, project):
    database(project.folder / "a.db", "create table t(n)", "insert into t values (1)")
    ran, asked = person.run(
        "db = sqlite3.connect('a.db'); db.execute('select n from t').fetchall()"
    )
    assert (ran.result, asked, ran.denials) == ("[(1,)]", [], [])
    insert = "db.execute('insert into t values (2)'); db.commit()"
    ran, _ = person.run(f"%%sandbox failing\ntry: {insert}\nfinally: db.rollback()")
    assert ran.content["ename"] == "OperationalError"
    assert [denial["rule"] for denial in ran.denials] == [f"expose-rw={project.folder}/a.db"]
    ran, asked = person.run(f"{insert}; db.close()")
    assert (ran.ok, len(asked), ran.denials) == (True, 1, [])
    assert database(project.folder / "a.db", "select n from t") == [(1,), (2,)]


def test_a_connection_goes_on_reading_after_a_write_that_was_allowed_once(person, project):
    database(project.folder / "once.db", "create table t(n)")
    person.run("db = sqlite3.connect('once.db', isolation_level=None)")
    for count in (1, 2):
        insert = "db.execute('insert into t values (1)').close()"
        ran, asked = person.run(insert, lambda denial: person.allow(denial, "once"))
        assert (ran.ok, len(asked)) == (True, 1)
        ran, asked = person.run("len(db.execute('select n from t').fetchall())")
        assert (ran.result, asked) == (str(count), [])


def test_a_closed_database_is_asked_for_only_to_be_read(person, project):
    database(project.outside / "b.db", "create table t(n)", "insert into t values (3)")
    select = "sqlite3.connect('../outside/b.db').execute('select n from t').fetchall()"
    ran, (question,) = person.run(select)
    assert (ran.result, question["action"]) == ("[(3,)]", "read")


def test_the_descriptor_of_a_database_cannot_write_and_keeps_other_writers_locks(person, project):
    path = project.folder / "c.db"
    database(path, "create table t(n)")
    flags = "os.O_RDWR | os.O_NOFOLLOW | os.O_CLOEXEC"
    ran, _ = person.run(
        f"fd = os.open('c.db', {flags})\ntry: os.write(fd, b'x')\nfinally: os.close(fd)"
    )
    assert "Bad file descriptor" in ran.content["evalue"]
    person.run("db = sqlite3.connect('c.db', timeout=0)")
    ran, _ = person.run("""
        begun, ended = os.pipe(), os.pipe()
        if not (child := os.fork()):
            other = os.open('c.db', os.O_RDWR)
            __import__('fcntl').lockf(other, 2, 1, 2**30 + 1)  # the byte that a writer reserves
            os.write(begun[1], b'x'); os.read(ended[0], 1); os._exit(0)
        os.read(begun[0], 1)
        try: db.execute('insert into t values (1)')
        finally: db.close(); os.write(ended[1], b'x'); os.waitpid(child, 0)
    """)
    assert ran.content["evalue"] == "database is locked"


def test_a_database_with_a_log_is_read_with_no_question_only_as_immutable(person, project):
    database(project.folder / "wal.db", "pragma journal_mode=wal", "create table t(n)")
    select = """
        db = sqlite3.connect('file:wal.db{}', uri=True)
        rows = db.execute('select n from t').fetchall()
        db.close()  # Left to the garbage collector, it would write in some later cell.
        rows
    """
    for option, questions in (("?mode=ro&immutable=1", 0), ("", 1)):
        ran, asked = person.run(select.format(option))
        assert (ran.result, len(asked)) == ("[]", questions)


def can_lock_out_readers(path):
    """As a program outside does before it changes a database."""
    with open(path, "r+b") as file, suppress(BlockingIOError):
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 510, 2**30 + 2)
        return True
    return False


@pytest.mark.parametrize("end", ["db.commit()", "db.rollback()", "db.close()"])
def test_a_transaction_keeps_its_read_lock_when_it_may_write(person, project, provider, end):
    if provider == "qemu":
        pytest.skip("The guest's locks are its own.")
    path = project.folder / f"{end[3:-2]}.db"
    database(path, "create table t(n)", "insert into t values (1)")
    person.run(f"db = sqlite3.connect('{path.name}', timeout=0); db.execute('begin')")
    ran, asked = person.run("db.execute('select n from t').fetchall(); db.execute('delete from t')")
    assert (ran.ok, len(asked), can_lock_out_readers(path)) == (True, 1, False)
    assert person.run(end)[0].ok and can_lock_out_readers(path)
    assert database(path, "select n from t") == ([] if "commit" in end else [(1,)])


def test_a_writer_that_dies_leaves_no_lock(person, project):
    database(path := project.folder / "dies.db", "create table t(n)")
    ran, _ = person.run("""
        if not (child := os.fork()):
            (mine := sqlite3.connect('dies.db')).execute('begin immediate'); os._exit(0)
        os.waitpid(child, 0)[1]
    """)
    assert ran.result == "0" and wait_until(lambda: can_lock_out_readers(path), "the lock's end")


def test_another_file_that_is_opened_like_a_database_is_refused_its_writing(person, project):
    (project.folder / "d.txt").write_text("text")
    ran, _ = person.run("%%sandbox failing\nos.open('d.txt', os.O_RDWR | os.O_NOFOLLOW)")
    assert [denial["action"] for denial in ran.denials] == ["write"]


FLOOD = """%%sandbox failing
errors = []
for n in range(1000):
    try: open({}).close()
    except OSError as error: errors.append(error.errno)
{{code: errors.count(code) for code in sorted(set(errors))}}
"""


@pytest.mark.parametrize(
    ("arguments", "errors"),
    [
        ("'../outside/notes.txt'", {13: 1000}),
        ("f'../outside/{n % 500}'", {2: 200, 13: 800}),
        ("f'new{n}', 'w'", {13: 1000}),
    ],
)
def test_a_flood_of_denials_is_one_card_that_counts_them(person, project, arguments, errors):
    for number in range(400):
        (project.outside / str(number)).touch()
    ran, _ = person.run(FLOOD.format(arguments))
    assert (ran.result, len(cards(ran))) == (str(errors), 1)
    assert [denial["count"] for denial in ran.denials] == [errors[13]]
    assert f"{errors[13]:,} calls like this were refused" in ran.text("stderr")
    assert person.run("%%sandbox failing\nopen('../outside/notes.txt')")[0].denials[0]["count"] == 1


def test_a_file_with_a_rule_of_its_own_opens_amid_a_flood(person, project):
    for number in range(400):
        (project.outside / str(number)).touch()
    (denial,) = person.run("%%sandbox failing\nopen('../outside/300')")[0].denials
    person.allow(denial, choice=None)
    assert person.run(FLOOD.format("f'../outside/{n % 400}'"))[0].result == "{13: 998}"


def test_a_flood_hides_no_change_of_folder_or_of_a_link(person, project):
    for folder in (project.outside, project.folder):
        (folder / "same").write_text("text")
    code = f"""%%sandbox failing
import os
here, link, seen = os.getcwd(), os.environ['TMPDIR'] + '/link', []
def read(path):
    try: return open(path).read()
    except OSError as error: return error.errno
os.symlink({str(project.outside)!r}, link)
os.chdir(link)
seen += {{read('same') for _ in range(200)}}
os.chdir(here)
seen += read('same'), *{{read(link + '/same') for _ in range(200)}}
os.remove(link); os.symlink(here, link)
[*seen, read(link + '/same')]"""
    ran, _ = person.run(code)
    assert ran.result == "[13, 'text', 13, 'text']"
    assert [denial["count"] for denial in ran.denials] == [400]
