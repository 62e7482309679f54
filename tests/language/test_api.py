import functools
import importlib
import sys

import pytest

from pysb_kernel.language.gates import Gate
from pysb_kernel.policy.language.registry import CATEGORIES, CATEGORY_OF, SPELLINGS
from tests.support.language import rules

NOTHING = rules(api="")
SETUP = """
import _thread, asyncio, concurrent.futures, ctypes, gc, importlib, io, marshal, multiprocessing
import os, pickle, posix, signal, subprocess, sys, threading
from os import umask
kept = [os.system, os.kill, pickle.loads, eval, gc.get_referrers]
"""
CALLS = [
    ("process-exec", "os.system", "os.system('true')"),
    ("process-exec", "os.system", "posix.system('true')"),
    ("process-exec", "os.system", "kept[0]('true')"),
    ("process-exec", "os.popen", "os.popen('true').close()"),
    ("process-exec", "subprocess.run", "subprocess.run(['true'])"),
    ("process-exec", "subprocess.check_output", "subprocess.check_output(['true'])"),
    ("process-exec", "subprocess.Popen", "subprocess.Popen(['true']).wait()"),
    (
        "process-exec",
        "multiprocessing.Process.start",
        "p = multiprocessing.get_context('fork').Process()\np.start()\np.join()",
    ),
    ("process-control", "os.kill", "kept[1](os.getpid(), 0)"),
    ("process-control", "os.nice", "os.nice(0)"),
    ("process-control", "signal.raise_signal", "signal.raise_signal(signal.SIGCHLD)"),
    ("privileges", "os.umask", "umask(umask(0o22))"),
    ("privileges", "os.seteuid", "os.seteuid(os.geteuid())"),
    ("threads", "threading.Thread.start", "threading.Thread().start()"),
    ("threads", "threading.Thread.start", "concurrent.futures.ThreadPoolExecutor().submit(int)"),
    ("threads", "_thread.start_new_thread", "_thread.start_new(int, ())"),
    ("native", "ctypes.CDLL", "ctypes.CDLL(None).getpid()"),
    ("native", "ctypes.CDLL", "ctypes.PyDLL(None)"),
    ("native", "ctypes.string_at", "ctypes.string_at(b'a')"),
    ("introspection", "sys.setprofile", "sys.setprofile(None)"),
    ("introspection", "gc.get_referrers", "kept[4](object())"),
    ("introspection", "importlib.reload", "import colorsys\nimportlib.reload(colorsys)"),
    ("dynamic-code", "builtins.eval", "eval('1')"),
    ("dynamic-code", "builtins.eval", "kept[3]('1')"),
    ("dynamic-code", "builtins.exec", "exec('1')"),
    ("dynamic-code", "builtins.compile", "compile('1', '', 'eval')"),
    ("deserialization", "pickle.loads", "pickle.loads(pickle.dumps(len))"),
    ("deserialization", "pickle._loads", "pickle._loads(pickle.dumps(len))"),
    ("deserialization", "pickle.Unpickler", "kept[2](pickle.dumps(len))"),
    (
        "deserialization",
        "pickle.Unpickler",
        "pickle.Unpickler(io.BytesIO(pickle.dumps(len))).load()",
    ),
    ("deserialization", "marshal.loads", "marshal.loads(marshal.dumps(1))"),
]


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize(("category", "function", "source"), CALLS)
def test_a_call_is_refused_until_its_one_rule_is_added(notebook, category, function, source):
    notebook.value(SETUP)
    for refusing in (NOTHING, rules(api=f"* DENY:{category}")):
        ran = notebook.run(source, refusing)
        assert isinstance(ran.error, PermissionError)
        assert ran.rules == [f"python-api=ALLOW:{function}"]
        assert "pysb_kernel" not in ran.output
    for allowing in (function, category, f"DENY:{category} {function}"):
        notebook.value(source, rules(api=allowing))


def test_every_category_has_a_case():
    assert {category for category, _, _ in CALLS} == set(CATEGORIES)


def test_every_registered_function_of_this_interpreter_has_a_gate(notebook):
    audited_only = {"pickle.Unpickler", "sqlite3.Connection.load_extension", "_interpreters.create"}
    ungated = []
    with notebook.introspecting(NOTHING), notebook.guard.kernel_work():
        for name in SPELLINGS.keys() - audited_only:
            for spelling in SPELLINGS[name]:
                module, *path = spelling.split(".")
                found = functools.reduce(
                    lambda o, n: getattr(o, n, None), path, sys.modules.get(module)
                )
                found = vars(found)["__init__"] if isinstance(found, type) else found
                found = getattr(found, "__func__", found)
                if found is not None and not isinstance(found, Gate):
                    ungated.append(spelling)
    assert ungated == []


def test_the_registry_holds_all_that_pysandboxes_registers():
    theirs = importlib.import_module("pysandboxes.guard_api").SENSITIVE_API
    expected = {name: category for category, names in theirs.items() for name in names}
    assert len(expected) == 152
    assert expected.items() <= CATEGORY_OF.items()


def test_a_function_denied_by_name_is_refused_inside_an_allowed_one(notebook):
    notebook.value(SETUP)
    ran = notebook.run("subprocess.run(['true'])", rules(api="process-exec DENY:subprocess.Popen"))
    assert (ran.targets, ran.rules) == (["subprocess.Popen"], [])


def test_an_allowed_function_does_not_cover_the_cells_callback(notebook):
    notebook.value(SETUP + "class Path:\n    def __fspath__(self): os.system('true')")
    ran = notebook.run("subprocess.run([Path()])", rules(api="subprocess.run"))
    assert ran.targets == ["os.system"]


@pytest.mark.parametrize(
    "source",
    [
        "concurrent.futures.ThreadPoolExecutor().submit(os.system, 'true').exception()",
        "asyncio.get_running_loop().call_soon(os.system, 'true')\nawait asyncio.sleep(0.01)",
        "!true",
    ],
    ids=["thread", "event loop", "shell"],
)
def test_a_call_made_for_the_cell_is_refused(notebook, source):
    notebook.value(SETUP)
    ran = notebook.run(source, rules(api="threads"))
    assert {CATEGORY_OF[target] for target in ran.targets} == {"process-exec"}


def test_import_time_code_is_exempt_only_in_installed_libraries(notebook, tmp_path, monkeypatch):
    for folder, module in (("site-packages", "installed"), ("work", "homemade")):
        (tmp_path / folder).mkdir()
        code = "import os\ndef later(): os.nice(0)\nlater()"
        (tmp_path / folder / f"{module}.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path / folder)
    notebook.value("import installed", NOTHING)
    assert notebook.run("installed.later()", NOTHING).targets == ["os.nice"]
    assert notebook.run("import homemade", NOTHING).targets == ["os.nice"]


def test_a_librarys_code_generation_is_exempt(notebook):
    source = (
        "import collections, dataclasses\n@dataclasses.dataclass\nclass A:\n    x: int\n"
        "collections.namedtuple('P', 'x')(A(1).x)"
    )
    assert notebook.value(source, NOTHING) == (1,)


def test_the_kernels_own_work_is_exempt(notebook):
    notebook.shell.user_ns["kernel_work"] = notebook.guard.kernel_work
    notebook.value("import os, json\nwith kernel_work(): os.nice(0)", NOTHING)


def test_a_person_is_asked_once_for_one_call(notebook):
    notebook.person = lambda violations: True
    ran = notebook.run("import subprocess\nsubprocess.run(['true']).returncode", NOTHING)
    assert (ran.value, ran.targets) == (0, ["subprocess.run"])
