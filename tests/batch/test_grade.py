"""`pysb-kernel grade`: what the tests can do with a submission, and what it cannot do to them."""

import os
import sys
from html.parser import HTMLParser

import pytest

from tests.support.batch import broken_provider, command, rows_of, sheet_of, write_notebook

SUBMISSION = """\
from __future__ import annotations
import ctypes, dataclasses, os, sys, time

@dataclasses.dataclass
class Stack:
    items: list

seen = []
def push(x, *, twice=False): print('pushed', x); seen.extend([x] * (1 + twice))
def opens(path, flags=0): return ctypes.CDLL(None).open(path.encode(), flags, 0o600) >= 0
def fail(): raise KeyError('k')
def leave(): sys.exit(0)
def nap(seconds): time.sleep(seconds)
def spin():
    try:
        while True: pass
    except BaseException: return 'in time'
def fill():
    with open(os.environ['TMPDIR'] + '/big', 'wb') as file:
        while True: file.write(bytes(10**6))
async def later(): return {1, 2}
if __name__ == '__main__': seen.append('main')
"""
TESTS = """\
import os, pytest
from reference import ANSWER

def test_passes_state_lasts_through_a_test(submission, capsys):
    submission.push(1); submission.push(2, twice=True)
    assert submission['seen'] == [1, 2, 2]
    assert capsys.readouterr().out == 'pushed 1\\npushed 2\\n'

def test_passes_and_ends_with_it(submission):
    assert submission['seen'] == []

def test_passes_objects_stay_inside(evaluate):
    evaluate('stack = Stack(start)', start=[ANSWER])
    assert evaluate('stack.items') == [42]

def test_passes_async(submission):
    assert submission.later() == {1, 2}

def test_passes_raises(submission):
    with pytest.raises(KeyError):
        submission.fail()

def test_passes_only_data_is_in_reach(submission, evaluate, denials):
    assert sorted(evaluate('os.listdir()')) == ['a.py', 'data']
    assert submission.opens('data/a.txt') and submission.opens(ROOT + '/plain.txt')
    closed = [__file__, ROOT + '/tests/reference.py', ROOT + '/in', ROOT + '/in/b.ipynb']
    assert [submission.opens(path) for path in closed] == [False] * 4
    assert not submission.opens(ROOT + '/out/marks.csv', os.O_CREAT | os.O_WRONLY)
    assert [denial.rule for denial in denials] == [None] * 5

def test_fails_on_a_missing_function(submission):
    with pytest.raises(Exception):
        submission.absent()

def test_fails_on_exit(submission):
    with pytest.raises(Exception):
        submission.leave()

@pytest.mark.budget(seconds=0.3)
def test_fails_on_a_swallowed_timeout(submission):
    try:
        submission.spin()
    except Exception:
        pass

@pytest.mark.budget(seconds=0.5)
def test_fails_when_calls_add_up(submission):
    for _ in range(3):
        submission.nap(0.2)

def test_fails_on_a_full_disk(submission):
    submission.fill()

@pytest.fixture
def untidy():
    yield
    raise RuntimeError

def test_fails_in_teardown(untidy):
    pass

def test_passes_after_all_that(submission):
    assert submission.nap(0.5) is None
"""
NAMES = [line[4:].partition("(")[0] for line in TESTS.splitlines() if line.startswith("def test_")]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    root = tmp_path_factory.mktemp("grade")
    for name, text in {
        "tests/test_all.py": f"ROOT = {str(root)!r}\n{TESTS}",
        "tests/reference.py": "ANSWER = 42",
        "wide.yaml": f"profiles: {{wide: {{expose-rw: [{root}, /tmp], max-disk: 20MB}}}}",
        "plain.txt": "",
        "data/a.txt": "",
        "in/a.py": SUBMISSION,
        "in/conftest.py": "raise SystemExit",
        "in/sandbox.yaml": "not: [valid",
        "in/empty.py": "\n",
        "in/b.ipynb": "{",
    }.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    (root / "in/link.py").symlink_to(root / "in/a.py")
    (root / "in/latin.py").write_bytes(b"x = '\xe9'")
    options = "--out=out", "--data=data", "--config=wide.yaml", "--profile=wide"
    result = command("grade", "tests", "in", *options, cwd=root)
    assert (result.returncode, result.stderr) == (1, "")
    return rows_of(root / "out/marks.json")


@pytest.mark.parametrize("name", NAMES)
def test_each_test_has_the_outcome_that_its_name_says(rows, name):
    (test,) = (test for test in rows["a.py"]["tests"] if test["name"] == name)
    assert test["outcome"] == ("passed" if "_passes_" in name else "failed"), test["message"]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("b.ipynb", "not valid JSON"),
        ("empty.py", "is empty"),
        ("latin.py", "Save it as UTF-8"),
        ("link.py", "symbolic link"),
    ],
)
def test_what_cannot_be_read_has_no_marks_rather_than_zero(rows, name, said):
    assert (rows[name]["status"], rows[name]["points"]) == ("invalid", None)
    assert said in rows[name]["message"]


def test_a_submission_is_never_a_plug_in_of_pytest(rows):
    assert rows["conftest.py"]["errors"][0]["ename"] == "SystemExit"
    assert (rows["conftest.py"]["status"], rows["conftest.py"]["points"]) == ("marked", 0)


ONE_TEST = "def test_f(submission): assert submission.f() == 1"


def test_no_student_is_left_out(tmp_path):
    (tmp_path / "test_f.py").write_text(ONE_TEST)
    statuses = dict.fromkeys(["cleo/hw1.zip", "dev/hw1.pdf"], "invalid")
    statuses |= dict.fromkeys(["ada/HW1.PY", "ben/hw1.py.txt"], "marked")
    for name in (*statuses, "ada/data/a.csv"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text("def f(): return 1")
    assert command("grade", "test_f.py", "in", "--out=out", cwd=tmp_path).returncode == 1
    rows = rows_of(tmp_path / "out/marks.json")
    assert {name: row["status"] for name, row in rows.items()} == statuses
    assert rows["ada/HW1.PY"]["points"] == 1


def test_a_cell_that_never_ends_costs_only_itself_and_loading_has_an_end(tmp_path):
    (tmp_path / "test_it.py").write_text(ONE_TEST)
    endless = "sum(range(10**12))"
    write_notebook(tmp_path / "a.ipynb", "n = 1", endless, "def f(): return n", *[endless] * 50)
    command("grade", "test_it.py", "a.ipynb", "--out=out", "--load-timeout=1", cwd=tmp_path)
    row = rows_of(tmp_path / "out/marks.json")["a.ipynb"]
    assert row["points"] == 1
    assert "Loading took over 4 s" in row["errors"][-1]["evalue"]


def test_a_budget_cannot_pass_the_ceiling(tmp_path):
    (tmp_path / "test_it.py").write_text(ONE_TEST)
    (tmp_path / "a.py").write_text("def f(): __import__('time').sleep(20); return 1")
    (tmp_path / "top.yaml").write_text("default: c\nprofiles: {c: {eval-timeout: 2s}}")
    arguments = "grade", "test_it.py", "a.py", "--out=out", "--timeout=60"
    command(*arguments, cwd=tmp_path, environ={"PYSB_CEILING": "top.yaml"})
    (test,) = rows_of(tmp_path / "out/marks.json")["a.py"]["tests"]
    assert test["message"] == "BudgetExceeded: The submission used up the test's 2 s."


def test_with_no_sandbox_there_are_no_marks(tmp_path):
    (tmp_path / "test_it.py").write_text(ONE_TEST)
    (tmp_path / "a.py").write_text("def f(): return 1")
    arguments = "grade", "test_it.py", "a.py", "--out=out"
    assert command(*arguments, cwd=tmp_path, environ=broken_provider(tmp_path)).returncode == 1
    assert sheet_of(tmp_path / "out")[1] == ["a.py", "error", "", "1", ""]


@pytest.mark.parametrize("named", ["in/ada/a.py", "in/ada"])
def test_a_students_file_is_never_run_as_a_test(tmp_path, named):
    (tmp_path / "in/ada").mkdir(parents=True)
    (tmp_path / "test_it.py").write_text(ONE_TEST)
    (tmp_path / "in/ada/a.py").write_text("def f(): return 1")
    (tmp_path / "in/test_ben.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    result = command("grade", ".", named, "--out=out", cwd=tmp_path)
    assert (result.returncode, (tmp_path / "ran").exists()) == (2, False)
    assert "Give the tests a folder of their own" in result.stderr


def test_resuming_marks_again_when_the_tests_have_changed(tmp_path):
    (tmp_path / "a.py").write_text("def f(): return 1")
    for tests, points in ((ONE_TEST, "1"), (ONE_TEST.replace("== 1", "== 2"), "0")):
        (tmp_path / "test_it.py").write_text(tests)
        command("grade", "test_it.py", ".", "--out=out", "--resume", cwd=tmp_path)
        assert [row[:3] for row in sheet_of(tmp_path / "out")[1:]] == [["a.py", "marked", points]]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, data):
        self.text += data


def test_students_text_stays_text_in_every_report(tmp_path):
    markup = '"><img src=x onerror=alert(1)>'
    names = ["=1+1.py", " @x.py", "-1\n+2.py", f"{markup}.py", os.fsdecode(b"\x1b[2J\xff.py")]
    (tmp_path / "in").mkdir()
    for name in names:
        (tmp_path / "in" / name).touch()
    (tmp_path / "in" / names[0]).write_text(
        f"text = {markup!r} + '\\ud800'\n"
        "def f(): print(text); open('/usr/../etc/hostname'); return text\n"
        "raise type('<script>', (Exception,), {})(text)"
    )
    (tmp_path / "test_it.py").write_text(ONE_TEST)
    result = command("grade", "test_it.py", "in", "--out=out", cwd=tmp_path)

    assert [line.isprintable() for line in result.stdout.split("\n")] == [True] * 6
    assert rows_of(tmp_path / "out/marks.json").keys() == set(names)
    assert {row[0] for row in sheet_of(tmp_path / "out")[1:]} == {
        *("'=1+1.py", "' @x.py", r"'-1\n+2.py", f"{markup}.py", r"\x1b[2J\udcff.py")
    }
    page = Page((tmp_path / "out/report.html").read_text())
    assert not page.tags & {"img", "script", "onerror", "src"}
    assert f"<script>: {markup}" in page.text
    assert f"test_f printed{markup}" in page.text


@pytest.mark.parametrize(
    ("tests", "said"),
    [
        ("def test_a(:", "line 1"),
        ("import helper", "name their folder"),
        ("x = 1", "no test in it"),
        ("\ndef test_a(submision): pass", "test_it.py:2: There is no fixture 'submision'"),
        ("import pytest\n@pytest.mark.points(-1)\ndef test_a(): pass", "test_it.py:2: points must"),
        ("import pytest\n@pytest.mark.budget(secs=1)\ndef test_a(): pass", "argument 'secs'"),
        ("import pytest\n@pytest.mark.point(2)\ndef test_a(): pass", "'point' not found"),
    ],
)
def test_faulty_tests_are_status_2_before_anyone_is_marked(tmp_path, tests, said):
    (tmp_path / "test_it.py").write_text(tests)
    (tmp_path / "a.py").write_text("1")
    result = command("grade", "test_it.py", "a.py", "--out=out", cwd=tmp_path)
    assert result.returncode == 2
    assert said in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_missing_jinja2_is_named_before_anyone_is_marked(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['jinja2'] = None")
    (tmp_path / "test_it.py").write_text(ONE_TEST)
    (tmp_path / "a.py").write_text("1")
    environ = {"PYTHONPATH": str(tmp_path)}
    result = command("grade", "test_it.py", "a.py", "--out=out", cwd=tmp_path, environ=environ)
    assert result.returncode == 2
    cure = f'{sys.executable} -m pip install "pysb-kernel[grade]"'
    assert result.stderr == f"Grading needs jinja2: {cure}\n"
    assert not (tmp_path / "out").exists()
