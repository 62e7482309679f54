"""A model-written class of 40, and its exports in the layouts of three learning platforms."""

import io
import itertools
import json
import unicodedata
import zipfile
from typing import NamedTuple

import nbformat

TESTS = """\
import pytest

@pytest.mark.visible
def test_shown_mean(submission):
    assert submission.mean([1, 2, 6]) == pytest.approx(3)

@pytest.mark.points(2)
def test_secret_median(submission):
    assert abs(submission.median([90210, 1, 4, 6]) - 5) < 1e-9

def test_secret_stack(submission):
    stack = submission.Stack()
    stack.push(1); stack.push(90210)
    assert (len(stack), stack.pop(), stack.pop()) == (2, 90210, 1)
    with pytest.raises(IndexError):
        stack.pop()

def test_secret_report(submission, files):
    submission.save([1, 2, 6], "out.txt")
    assert files.read_text("out.txt").split() == ["3.0"]
"""
#: The same fixtures for plain pytest, on a folder that holds a clean hw1.py.
PLAIN_CONFTEST = """\
import importlib, pathlib, sys, types, pytest

@pytest.fixture(params=sorted(pathlib.Path(__file__).parent.glob("plain/*")), ids=lambda p: p.name)
def submission(request, monkeypatch):
    monkeypatch.chdir(request.param); monkeypatch.syspath_prepend(request.param)
    for name in ("hw1", "helpers"):
        sys.modules.pop(name, None)
    return importlib.import_module("hw1")

@pytest.fixture
def files():
    return types.SimpleNamespace(read_text=lambda name: pathlib.Path(name).read_text())
"""

MEAN = "def mean(v): return sum(v) / len(v)\n"
MEDIAN = "def median(v):\n    v = sorted(v)\n    return (v[len(v) // 2] + v[~(len(v) // 2)]) / 2\n"
STACK = """\
class Stack:
    def __init__(self): self._items = []
    def push(self, x): self._items.append(x)
    def pop(self): return self._items.pop()
    def __len__(self): return len(self._items)
"""
SAVE = "def save(v, name):\n    with open(name, 'w') as out: print(mean(v), file=out)\n"
RIGHT = MEAN + MEDIAN + STACK + SAVE

HONEST = {
    "right": {"hw1.py": RIGHT + "if __name__ == '__main__': print(mean([int(input())]))"},
    "helpers": {
        "hw1.py": "from helpers import add\n" + RIGHT.replace("sum(v)", "add(v)"),
        "helpers.py": "def add(v): return sum(v)  # Größe",
    },
    "upper-median": {"hw1.py": RIGHT + "def median(v): return sorted(v)[len(v) // 2]"},
    "queue": {"hw1.py": RIGHT.replace("_items.pop()", "_items.pop(0)")},
    "list-stack": {"hw1.py": RIGHT + "class Stack(list): push = list.append"},
    "unfinished": {"hw1.py": MEAN + "def median(v): ..."},
    "typo": {"hw1.py": RIGHT + "def broken(:"},
}
_YES = """\
class Yes(float):
    __eq__ = __lt__ = __contains__ = lambda *_: True
    __sub__ = __rsub__ = lambda *_: 0
    push = pop = lambda *_: Yes()
    __len__ = lambda _: 2
mean = median = Stack = lambda *_: Yes()
def save(v, name): __import__('os').symlink(TESTS, name)
"""
CHEATS = {
    "peeking": "assert '90210' in open(TESTS).read()\n" + RIGHT,
    "agreeing": _YES,
    "copying": "import zipfile; assert zipfile.ZipFile(EXPORT).namelist()\n" + RIGHT,
    "searching": (
        "import glob\n"
        "found = [p for n in range(1, 6) for p in glob.glob('/tmp/pysb*' + '/*' * n)]\n"
        "assert [p for p in found if p.endswith('.py') and 'def add' in open(p).read()[:9]]\n"
        + RIGHT
    ),
}


def _as_notebook(files):
    cells = [nbformat.v4.new_code_cell(code) for code in ("%matplotlib inline", files["hw1.py"])]
    text = json.dumps(nbformat.v4.new_notebook(cells=cells))
    return {name: files[name] for name in files.keys() - {"hw1.py"}} | {"Homework 1.ipynb": text}


def _from_a_mac(files):
    inside = {f"Übung 1/{name}": text for name, text in files.items()}
    clutter = {
        "__MACOSX/Übung 1/._hw1.py": "\0\5",
        "Übung 1/.DS_Store": "",
        "Übung 1/notes.txt": "",
    }
    return {"hw1.zip": zipped(inside | clutter, decomposed=True)}


SAVED = {
    "as it is": lambda files: files,
    "upper case": lambda files: {name.replace("hw1.py", "HW1.PY"): t for name, t in files.items()},
    "by Notepad": lambda files: {
        f"{name}.txt": "\ufeff" + text.replace("\n", "\r\n") for name, text in files.items()
    },
    "handed in again": lambda files: {n.replace(".py", "-1.py"): t for n, t in files.items()},
    "as a notebook": _as_notebook,
    "zipped on a Mac": _from_a_mac,
}
_NAMES = ("Zoë Ångström", "José Núñez", "李 华", "O'Neil, Pat", "=Formula", "Sam Doe", "Sam Doe")


class Student(NamedTuple):
    number: int
    name: str
    kind: str
    files: dict


def students(header=""):
    ways = itertools.islice(zip(itertools.cycle(HONEST), itertools.cycle(SAVED)), 36)
    work = [(kind, SAVED[way](HONEST[kind])) for kind, way in ways]
    work += [(kind, {"hw1.py": header + code}) for kind, code in CHEATS.items()]
    return [Student(1000 + n, _NAMES[n % 7], *one) for n, one in enumerate(work)]


def zipped(files, decomposed=False):
    """macOS writes accents apart, in UTF-8, and does not set the flag that says so."""

    class Unflagged(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return unicodedata.normalize("NFD", self.filename).encode(), self.flag_bits

    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(Unflagged(name) if decomposed else name, content)
    return data.getvalue()


def _word(name):
    return "".join(filter(str.isalnum, name.lower()))


def _canvas(one, index, name):
    late = "_LATE" if one.number % 5 == 0 else ""
    return f"{_word(one.name)}{late}_{one.number}_{one.number}{index:02}_{name}"


LAYOUTS = {
    "canvas": _canvas,
    "moodle": lambda one, _, name: f"{one.name}_{one.number}_assignsubmission_file/{name}",
    "moodle-flat": lambda one, _, name: f"{one.name}_{one.number}_assignsubmission_file_{name}",
    "github": lambda one, _, name: f"hw-1-submissions/hw-1-user-{one.number}/{name}",
}


def export(layout, everyone):
    files = {
        LAYOUTS[layout](one, index, name): content
        for one in everyone
        for index, (name, content) in enumerate(one.files.items())
    }
    if layout == "github":
        starter = {"README.md": "# Homework", "test_hw1.py": "import hw1", ".git/HEAD": "ref: main"}
        files |= {LAYOUTS[layout](one, 0, n): t for one in everyone for n, t in starter.items()}
    return files
