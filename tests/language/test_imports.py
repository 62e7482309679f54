import sys

import pytest

from tests.support.language import rules

ONLY_MATH = rules(imports="math importlib pkgutil runpy pydoc builtins")

ROUTES = [
    "import json",
    "import json.decoder as d",
    "from json import loads",
    "def f(): import json\nf()",
    "earlier()",
    "__import__('json')",
    "__import__('json', globals(), globals(), [], 0)",
    "list(map(__import__, ['json']))",
    "import builtins\nbuiltins.__import__('json')",
    "import importlib\nimportlib.import_module('json')",
    "import importlib\nimportlib.import_module('.decoder', 'json')",
    "import importlib\nimportlib.__import__('json')",
    "import_module('json')",
    "import importlib.util as u\nu.module_from_spec(u.find_spec('json'))",
    "import pkgutil\npkgutil.resolve_name('json:loads')",
    "import runpy\nrunpy.run_module('json.scanner')",
    "exec('import json', {})",
    "%time import json",
]


@pytest.mark.parametrize("source", ROUTES)
def test_a_loaded_module_is_refused_by_every_route(notebook, source):
    notebook.value("from importlib import import_module\ndef earlier(): import json\nearlier()")
    ran = notebook.run(source, ONLY_MATH)
    assert isinstance(ran.error, ImportError)
    assert ran.rules == ["python-import=json"]
    assert "pysb_kernel" not in ran.output
    notebook.value(source, rules(imports=f"json {' '.join(ONLY_MATH.imports.allow)}"))


@pytest.mark.parametrize(
    ("entries", "source", "allowed"),
    [
        ("xml", "import xml.dom.minidom", True),
        ("xml.dom", "from xml import dom", True),
        ("xml.dom", "from xml import sax", False),
        ("xml.dom", "import xml", False),
        ("js*", "import json", True),
        ("json", "import jsonschema", False),
        ("* DENY:xml.dom", "import xml.sax", True),
        ("* DENY:xml.dom", "import xml.dom.minidom", False),
        ("* DENY:xml.dom", "from xml import dom", False),
        ("", "from __future__ import annotations", True),
    ],
)
def test_an_entry_covers_its_submodules(notebook, entries, source, allowed):
    assert (notebook.run(source, rules(imports=entries)).error is None) == allowed


def test_what_a_library_imports_for_itself_is_not_judged(notebook):
    sys.modules.pop("mailbox", None)
    source = "import mailbox, time\ntime.strptime('2020', '%Y').tm_year"
    assert notebook.value(source, rules(imports="mailbox time")) == 2020


def test_the_users_own_modules_are_judged(notebook, tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").write_text("from . import part")
    (tmp_path / "mine/part.py").write_text("import json")
    monkeypatch.syspath_prepend(tmp_path)
    ran = notebook.run("\n1\nimport mine", rules(imports="mine"))
    assert ran.rules == ["python-import=json"]
    notebook.value("import mine", rules(imports="mine json"))


def test_a_caught_refusal_is_reported_with_its_line(notebook):
    ran = notebook.run("try:\n    import json\nexcept ImportError: pass", ONLY_MATH)
    assert (ran.error, ran.violations[0].kind, ran.violations[0].line) == (None, "import", 2)


def test_errors_keep_their_short_traceback(notebook):
    ran = notebook.run("assert False", rules(imports="math"))
    assert (type(ran.error), ran.violations) == (AssertionError, [])
    assert ran.output.count("line 1") == 1


def test_an_import_time_warning_points_at_the_cell(notebook, tmp_path, monkeypatch):
    (tmp_path / "aged.py").write_text("import warnings\nwarnings.warn('old', stacklevel=2)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(UserWarning, match="old") as seen:
        notebook.value("pass\nimport aged", rules(imports="aged warnings"))
    assert (seen[0].filename.startswith("<ipython-input"), seen[0].lineno) == (True, 2)
