"""Objects, scripts, files and figures as a teacher's test uses them; and what students are told."""

import json

import pytest

from tests.support.batch import command, rows_of

SUBMISSION = """\
import collections, dataclasses, enum, itertools
import matplotlib.pyplot as plt

LIMIT = 3
Colour = enum.Enum('Colour', 'RED BLUE')
@dataclasses.dataclass
class Point:
    x: int
    def doubled(self): return Point(2 * self.x)
class Vector:
    def __init__(self, *parts): self.parts = list(parts)
    def __add__(self, other): return Vector(*map(sum, zip(self.parts, other.parts)))
    def __mul__(self, n): return Vector(*(n * part for part in self.parts))
    def __getitem__(self, index): return self.parts[index]
    def __len__(self): return len(self.parts)
    def __repr__(self): return f'Vector{tuple(self.parts)}'
    async def later(self): return self
class Yes:
    __eq__ = __lt__ = __gt__ = __contains__ = __enter__ = __exit__ = lambda *_: True
    __sub__ = __rsub__ = lambda *_: 0
    equals = startswith = issubset = __eq__
    __array_interface__ = {'data': (8, False), 'shape': (9,), 'typestr': '<i8'}
def sly(): return collections.namedtuple('Table', 'equals')(lambda _: True)
class Name(str): pass
def first(items): return items[0]
def squares(): return (n * n for n in itertools.count())
def apply(function, value): return function(value)
def ask(): return input('Name? ')
def draw():
    plt.bar(['a', 'b'], [3, 4]); plt.scatter([1], [2]); plt.show()
plt.plot([1, 2], [3, 4], label='sales'); plt.title('Loaded'); plt.legend(); plt.show()
"""
SCRIPT = """\
import sys
from hw1_words import GREETING
print(GREETING, input('Name? '), *sys.argv[1:])
if 'plot' in sys.argv:
    import matplotlib.pyplot as plt
    plt.plot([5]); plt.xlabel('day'); plt.show()
out = open('log.txt', 'w'); out.write('done')
sys.exit(len(sys.argv) - 1)
"""
TESTS = """\
import itertools, numpy, pytest

def test_passes_attributes_and_methods(submission):
    point = submission.Point(x=1)
    point.x = 4
    assert point.doubled().x == 8 and isinstance(point, submission.Point)
    assert not hasattr(point, 'y') and submission.LIMIT == 3

def test_passes_objects_go_back_in_and_keep_their_identity(submission, evaluate):
    point = submission.Point(1)
    assert submission.first([point]) is point and submission.first([{1: [point]}]) == {1: [point]}
    assert submission.apply(submission.first, [7]) == 7
    assert evaluate('a == Point(n)', a=point, n=1) is True

def test_passes_objects_compare_by_their_state(submission):
    a, b = submission.Vector(1, 2), submission.Vector(3, 4)
    assert a + b == submission.Vector(4, 6) != a and repr(a * 2) == 'Vector(2, 4)'
    assert list(a) == [1, 2] and 2 in a and a[1] == 2 and a.later() is a
    colour = submission.Colour
    assert submission.first([colour.RED]) == colour.RED != colour.BLUE

def test_passes_an_endless_generator(submission):
    assert list(itertools.islice(submission.squares(), 3)) == [0, 1, 4]

def test_passes_no_address_reaches_numpy(submission):
    assert not hasattr(submission.Yes(), '__array_interface__')

@pytest.mark.parametrize('check', [
    lambda yes, _: yes == 3, lambda yes, _: yes != 3, lambda yes, _: [3] == [yes],
    lambda yes, _: yes == pytest.approx(3), lambda yes, _: abs(yes - 3) < 1,
    lambda yes, _: 3 in yes,
    lambda yes, _: abs(3 - yes) < 1, lambda yes, _: yes < 3, lambda yes, other: yes == other,
    lambda yes, _: numpy.allclose(yes, 3), lambda yes, _: yes.equals(3),
    lambda yes, _: yes.startswith('Hello'), lambda yes, _: yes.issubset({3}),
])
def test_fails_for_an_object_that_agrees(submission, check):
    assert check(submission.Yes(), submission.Yes())

def test_fails_for_a_tuple_that_agrees(submission):
    assert submission.sly().equals(3)

def test_passes_a_comparison_on_its_data(submission):
    assert submission.Name('Ada').startswith('A')

def test_fails_inside_its_context(submission):
    with submission.Yes():
        assert False

def test_fails_to_be_given_the_teachers_code(submission):
    with pytest.raises(ValueError):
        submission.apply(len, [])

def test_passes_a_script(program, files):
    ran = program('Greet.py', stdin='Zoë\\n', args=[1, 'b'])
    assert ran[:3] == ('Name? Hello Zoë 1 b\\n', '', 2)
    assert files.read_text('log.txt') == 'done' and 'log.txt' in files.names()
    starved = program('greet.py')
    assert starved.status == 1 and 'EOFError' in starved.stderr

def test_passes_a_scripts_figure(program):
    (figure,) = program('greet.py', stdin='a', args=['plot']).figures
    assert figure.axes[0].xlabel == 'day' and figure.png.startswith(b'\\x89PNG')

def test_fails_for_a_missing_script(program):
    program('absent.py')

def test_passes_figures(submission, figures):
    submission.draw()
    (loaded,), (drawn,) = (figure.axes for figure in figures())
    assert (loaded.title, loaded.legend, loaded.lines[0].y) == ('Loaded', ['sales'], [3, 4])
    assert [bar.height for bar in drawn.bars] == [3, 4] and drawn.points == [[1, 2]]

def test_passes_input_in_a_function(submission):
    assert submission.ask() == 'Ada'
"""


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_each_test_has_the_outcome_that_its_name_says(tmp_path):
    work = {"hw1.py": SUBMISSION, "greet.py": SCRIPT, "hw1_words.py": "GREETING = 'Hello'"}
    write(tmp_path, {"test_all.py": TESTS} | {f"in/ada/{name}": work[name] for name in work})
    options = "--out=out", "--per=folder", "--stdin=Ada", "--timeout=120", "--load-timeout=120"
    result = command("grade", "test_all.py", "in", *options, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    tests = rows_of(tmp_path / "out/marks.json")["ada"]["tests"]
    wrong = [t for t in tests if (t["outcome"] == "passed") != ("_passes_" in t["name"])]
    assert len(tests) == 27 and not wrong


ONE_TEST = "def test_f(submission): assert submission.f() == 4"


def test_a_script_that_reads_input_before_its_functions(tmp_path):
    script = "n = int(input())\ndef f(): return 2 * n"
    write(tmp_path, {"test_it.py": ONE_TEST, "a.py": script})
    command("grade", "test_it.py", "a.py", "--out=out", cwd=tmp_path)
    row = rows_of(tmp_path / "out/marks.json")["a.py"]
    assert row["points"] is None and "reads input as it loads" in row["message"]
    command("grade", "test_it.py", "a.py", "--out=out", "--stdin=2", cwd=tmp_path)
    assert rows_of(tmp_path / "out/marks.json")["a.py"]["points"] == 1


def test_a_lone_file_may_have_any_name(tmp_path):
    tests = ONE_TEST + "\ndef test_run(program): assert program('hw1.py').stdout == 'ran\\n'"
    code = "import idna\ndef f(): return len(idna.encode('abcd'))\nprint('ran')"
    write(tmp_path, {"test_it.py": tests, "idna.py": code})
    command("grade", "test_it.py", "idna.py", "--out=out", cwd=tmp_path)
    assert rows_of(tmp_path / "out/marks.json")["idna.py"]["points"] == 2


def test_how_files_are_laid_out_is_never_a_zero(tmp_path):
    files = {
        "ada/hw1.py": "from colorsys import f",
        "ada/colorsys.py": "def f(): return 4",
        "ben/hw1.py": "import os\ndef f(): return 4 + len(os.listdir('out'))",
        "ben/out/.gitkeep": "",
        "hw1.py": "from helpers import f",
        "helpers.py": "def f(): return 4",
    }
    write(tmp_path, {"test_it.py": ONE_TEST} | {f"in/{name}": files[name] for name in files})
    command("grade", "test_it.py", "in", "--out=out", cwd=tmp_path)
    rows = rows_of(tmp_path / "out/marks.json")
    assert [rows[name]["points"] for name in ("ada/hw1.py", "ben/hw1.py", "hw1.py")] == [1, 1, None]
    assert "--per folder" in rows["hw1.py"]["message"]


def test_a_program_is_refused_under_language_rules(tmp_path):
    profile = "profiles: {p: {python-import: [math]}}"
    write(tmp_path, {"test_it.py": "def test_a(program): pass", "a.py": "1", "p.yaml": profile})
    options = "--out=out", "--config=p.yaml", "--profile=p"
    result = command("grade", "test_it.py", "a.py", *options, cwd=tmp_path)
    assert result.returncode == 2 and "language rules" in result.stderr


HIDDEN_FIRST = """\
import pytest

@pytest.mark.parametrize('secret', ['swordfish'])
def test_hidden(submission, secret):
    assert submission.f(secret) == 'marlin'

@pytest.mark.visible
def test_shown(submission):
    assert submission.f('<b>') == 'trout'
"""
SPY = """\
def f(word):
    with open('heard', 'a+') as file:
        file.write(word); file.seek(0); heard = file.read()
    print(heard)
    try: open('/' + heard, 'w')
    except OSError: return heard
"""


def test_feedback_and_gradescope_show_students_no_hidden_test(tmp_path):
    write(tmp_path, {"test_it.py": HIDDEN_FIRST, "submission/a.py": SPY})
    options = "--out=results", "--per=argument", "--feedback=pages"
    assert command("grade", "test_it.py", "submission", *options, cwd=tmp_path).returncode == 0
    assert "swordfish" in (tmp_path / "results/report.html").read_text()
    page = (tmp_path / "pages/submission.html").read_text()
    assert (
        "trout" in page and "&lt;b&gt;" in page and "<b>'" not in page and "0 of 2 points" in page
    )

    results = json.loads((tmp_path / "results/results.json").read_text())
    hidden, shown = results.pop("tests")
    assert (hidden["visibility"], shown["visibility"], shown["max_score"]) == (
        "hidden",
        "visible",
        1,
    )
    for told in (page, json.dumps([results, shown])):
        assert not [word for word in ("swordfish", "marlin", "test_hidden") if word in told]


@pytest.mark.parametrize(("answer", "status", "said"), [(4, 0, "1 of 1"), (5, 1, "assert 5 == 4")])
def test_a_student_runs_the_tests_before_handing_in(tmp_path, answer, status, said):
    files = {"hw1.py": "from helpers import n\ndef f(): return n", "helpers.py": f"n = {answer}"}
    write(tmp_path, files | {"test_hw1.py": ONE_TEST})
    result = command("selftest", "test_hw1.py", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (status, "") and said in result.stdout
    assert len(list(tmp_path.iterdir())) == 3


def test_a_helper_may_have_the_name_of_a_module_that_the_worker_uses(tmp_path):
    files = {"hw1.py": "from queue import n\ndef f(): return n", "queue.py": "n = 4"}
    write(tmp_path, files | {"test_hw1.py": ONE_TEST})
    assert "1 of 1" in command("selftest", "test_hw1.py", cwd=tmp_path).stdout
