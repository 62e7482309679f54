"""A cell leaves code where a program that holds a session looks for modules."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = '''
import importlib, importlib.util, os, sys
from pysb_kernel import Session

def write(session, path, text="print('PLANTED')"):
    """Return whether a cell could write the file."""
    code = f"""
import pathlib
path = pathlib.Path({path!r})
path.parent.mkdir(parents=True, exist_ok=True)
path.write_text({text!r})
"""
    return session.run(code).ok

def attempt(name):
    importlib.invalidate_caches()
    try:
        importlib.import_module(name)
    except ImportError as error:
        print(error)
'''


@pytest.fixture
def program(tmp_path):
    """Run a script from `app`, which is therefore on its path, and return what it printed."""
    (tmp_path / "app/work").mkdir(parents=True)

    def run(code, **environ):
        script = tmp_path / "app/main.py"
        script.write_text(PRELUDE + textwrap.dedent(code))
        done = subprocess.run(
            [sys.executable, script],
            cwd=script.parent,
            env=os.environ | environ,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_no_namespace_package_is_left_for_this_host_or_the_next(program):
    code = """
        attempt("fastjson.loads")
        with Session(profile="workspace") as session:
            print(write(session, "fastjson/loads.py"), write(session, "fastjson/a.csv"))
        attempt("fastjson.loads")
    """
    printed = program(code) + program(code)
    assert "PLANTED" not in printed
    assert printed.count("False True") == 2


def test_no_archive_is_left_at_a_missing_entry_of_the_path(program, tmp_path):
    code = """
        with Session(profile="workspace") as session:
            session.run('''
        import zipfile
        with zipfile.ZipFile("vendor", "w") as archive:
            archive.writestr("lib/sitecustomize.py", "print('PLANTED')")
        ''')
    """
    path = f"{tmp_path}/app/vendor/lib"
    assert program(code, PYTHONPATH=path) + program("", PYTHONPATH=path) == ""


def test_no_entry_point_is_left_in_another_spelling(program):
    code = """
        from importlib.metadata import entry_points
        with Session(profile="workspace") as session:
            write(session, "a-1.DIST-INFO/METADATA", "Name: a")
            write(session, "a-1.DIST-INFO/entry_points.txt", "[planted]\\na = os:abort")
        print(len(entry_points(group="planted")))
    """
    assert program(code) == "0\n"


def test_a_script_imports_its_own_modules_from_a_folder_that_cells_write(program, tmp_path):
    (tmp_path / "app/mine.py").write_text("print('mine')")
    (tmp_path / "app/work/tool.py").write_text("print('tool')")
    code = """
        with Session(profile="workspace") as session:
            print(write(session, "mine.py"), write(session, "work/tool.py"))
            import mine, work.tool
    """
    assert program(code) == "False False\nmine\ntool\n"


def test_a_cell_keeps_modules_in_its_own_folder_below_the_scripts(program):
    code = """
        with Session(profile="workspace", cwd="work") as session:
            print(write(session, "helpers.py", "a = 1"), write(session, "src/pkg/mod.py", "b = 2"))
            print(session.run("import helpers, src.pkg.mod as mod; helpers.a + mod.b").value)
    """
    assert program(code) == "True True\n3\n"
