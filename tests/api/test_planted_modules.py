"""A cell leaves code where a program that holds a session looks for modules."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = '''
import importlib.metadata, importlib.util, os, sys
from pysb_kernel import Session

def write(session, path, text="print('PLANTED')"):
    """Return whether a cell could write the file."""
    code = f"""
import pathlib
path = pathlib.Path({path!r})
if not path.is_absolute():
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


HOOK = """
        class Hook:
            def find_spec(name, path, target=None):
                if name == "hooked":
                    return importlib.util.spec_from_file_location(name, "../far/hooked.py")
"""
REFUSED = "is not imported, because sandboxed code may have written"


@pytest.mark.parametrize(
    "planting",
    [
        "write(Session(profile='workspace', cwd='../far'), 'hooked.py')",
        "write(Session(config='asks.yaml', ask=lambda _: 'once'), FILE)",
        "write(Session(config='asks.yaml', ask=lambda _: 'session'), FILE)",
        "s = Session(); s.accept(s.run(f'open({FILE!r}, \"w\")').denials[0].id); write(s, FILE)",
    ],
    ids=["by its profile", "let through once", "asked for", "granted later"],
)
def test_a_hook_cannot_import_what_a_cell_could_write(program, tmp_path, planting):
    (tmp_path / "far").mkdir()
    (tmp_path / "app/asks.yaml").write_text(
        "version: 1\ndefault: asks\nprofiles: {asks: {extends: notebook, on-denial: ask}}"
    )
    code = f"""
        FILE = os.path.abspath("../far/hooked.py")
        {planting}
        sys.meta_path.insert(0, Hook)
        attempt("hooked")
    """
    printed = program(HOOK + code)
    assert "PLANTED" in (tmp_path / "far/hooked.py").read_text()
    assert REFUSED in printed
    assert "PLANTED" not in printed


def test_a_hook_imports_what_no_cell_could_write(program, tmp_path):
    (tmp_path / "far").mkdir()
    (tmp_path / "far/hooked.py").write_text("print('mine')")
    code = """
        sys.meta_path.insert(0, Hook)
        with Session(profile="workspace"):
            import hooked
    """
    assert program(HOOK + code) == "mine\n"


@pytest.mark.parametrize(
    ("planting", "entry", "name"),
    [
        ("open('a.py', 'w').write(TEXT)", None, "work.a"),
        ("open('a.py', 'w').write(TEXT)", "work", "a"),
        ("open('b.py', 'w').write(TEXT); py_compile.compile('b.py', 'a.pyc')", "work", "a"),
        ("shutil.copy(_testbuffer.__file__, '_testbuffer.so')", "work", "_testbuffer"),
        ("with zipfile.ZipFile('a.zip', 'w') as z: z.writestr('a.py', TEXT)", "work/a.zip", "a"),
        ("os.symlink(os.path.dirname(os.__file__), 'lib')", "work/lib", "this"),
    ],
    ids=["namespace", "source", "bytecode", "extension", "zip", "symlink"],
)
def test_nothing_is_imported_from_a_cells_folder_after_the_session(program, planting, entry, name):
    module = pytest.importorskip("_testbuffer") if name == "_testbuffer" else os
    cell = f"import py_compile, shutil, zipfile, os, {module.__name__}\n"
    cell += f"TEXT = 'print(\"PLANTED\")'\n{planting}"
    code = f"""
        with Session(profile="workspace", cwd="work") as session:
            session.run({cell!r}).unwrap()
        sys.path[:0] = filter(None, [{entry!r}])
        attempt({name!r})
    """
    assert REFUSED in program(code)


def test_an_archive_that_joins_the_path_later_is_refused(program):
    code = """
        open("rules.yaml", "w").write("default: a\\nprofiles: {a: {expose-rw: [..]}}")
        with Session("rules.yaml", cwd="work") as session:
            zipping = "import zipfile; zipfile.ZipFile('../plugins', 'w').writestr('extra.py', '1')"
            print(session.run(zipping).ok)
        sys.path.append(os.path.abspath("plugins"))
        attempt("extra")
    """
    assert program(code).startswith("True\n'extra' is not imported")


def test_no_library_or_openssl_setting_is_left_where_the_host_loads_it(program, tmp_path):
    code = """
        with Session(profile="workspace") as session:
            names = ("libssl.so.3", "glibc-hwcaps/x86-64-v2/libz.so.1", "tls.cnf", "a.sounds.csv")
            print([write(session, name) for name in names])
    """
    environ = {"LD_LIBRARY_PATH": "/nonexistent:", "OPENSSL_CONF": str(tmp_path / "app/tls.cnf")}
    assert program(code, **environ) == "[False, False, False, True]\n"
