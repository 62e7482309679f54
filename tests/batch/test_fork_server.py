"""A worker that is forked from the fork server is as confined as, and behaves like, a cold one."""

import ast

import pytest

from tests.support.batch import command, printed, rows_of, write_notebook

FACTS = """\
import os, random, signal, sys, tempfile
status = dict(line.split(':\\t') for line in open('/proc/self/status').read().splitlines())
print(repr({
    'warm': 'pysb_kernel.reaper.fork_server' in sys.orig_argv,
    'random': random.random(),
    'start': open('/proc/self/environ').read(),
    'status': [status[key] for key in ('NoNewPrivs', 'Seccomp', 'CapEff', 'CapPrm', 'SigIgn')],
    'descriptors': sorted(os.readlink(e.path)[:5] for e in os.scandir('/proc/self/fd')),
    'variables': sorted(os.environ.keys() - {'COLD'}),
    'tmp': tempfile.gettempdir() == os.environ['TMPDIR'],
    'streams': [sys.__stdout__.seekable(), sys.__stdout__.encoding, sys.stdin.read()],
    'path': [entry.removeprefix(os.environ['TMPDIR']) for entry in sys.path],
}))
"""
AT_EXIT = """\
import atexit, os
name = os.environ.get('COLD', 'warm')
atexit.register(lambda: open(name + '.txt', 'w').write('ran'))
"""
PROFILES = """\
profiles:
  warm: {extends: workspace}
  cold: {extends: workspace, env: {COLD: cold}}
  no-programs: {python-api: ["DENY:process-exec"]}
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("fork-server")
    (root / "c.yaml").write_text(PROFILES)
    for name in "ab":
        write_notebook(root / f"in/{name}.ipynb", FACTS, AT_EXIT)
    environ = {"PYSB_PROVIDER": "landlock", "HOST_SECRET": "hunter2"}
    for profile in ("warm", "cold"):
        options = f"--out={profile}", f"--profile={profile}", "--config=c.yaml", "-j1"
        result = command("run", "in", *options, cwd=root, environ=environ)
        assert result.returncode == 0, result.stdout
    return root


def facts(path):
    return ast.literal_eval(printed(path)[0])


def test_it_differs_from_a_cold_one_only_in_how_it_began(root):
    warm, cold = facts(root / "warm/a.ipynb"), facts(root / "cold/a.ipynb")
    assert (warm["warm"], cold["warm"]) == (True, False)
    differing = {key for key in warm if warm[key] != cold[key]}
    assert differing == {"warm", "random", "start"}, (warm, cold)
    assert "hunter2" not in warm["start"]


def test_two_of_them_draw_different_random_numbers(root):
    assert facts(root / "warm/a.ipynb")["random"] != facts(root / "warm/b.ipynb")["random"]


def test_exit_handlers_run(root):
    assert [(root / f"in/{name}.txt").read_text() for name in ("warm", "cold")] == ["ran", "ran"]


def test_its_first_exec_is_judged_like_any_other(root):
    native = "import ctypes; print(ctypes.CDLL(None).execl(b'/bin/true', b'true', None))"
    write_notebook(root / "exec.ipynb", native)
    command("run", "exec.ipynb", "--out=exec", "--profile=no-programs", "--config=c.yaml", cwd=root)
    (denial,) = rows_of(root / "exec/report.json")["exec.ipynb"]["denials"]
    assert (denial["kind"], denial["layer"]) == ("exec", "os")
    assert printed(root / "exec/exec.ipynb") == ["-1\n"]
