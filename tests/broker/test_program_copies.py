"""The memory that copies of programs take, and a machine that lacks what they need."""

import errno
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.conformance import allowed, open_session, refused
from tests.support.kernels import make_project

PROFILES = "default: runs\nprofiles: {runs: {extends: workspace, exec: [.], max-memory: 300MB}}"
START = """
def start(name):
    try:
        return subprocess.Popen([f'./{name}', '60'])
    except PermissionError:
        return None
"""
WITHOUT_CALL = """
import json, sys
from pysb_providers.linux import libc, seccomp
from pysb_providers.linux.numbers import native
from pysb_kernel import Session
libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
rules = dict.fromkeys(native().numbers, (seccomp.ALLOW,))
seccomp.install(rules | {sys.argv[2]: (seccomp.fail(int(sys.argv[3])),)}, listen=False)
with Session(sys.argv[1]) as session:
    line = './tool 0 || cp tool $TMPDIR && $TMPDIR/tool 0 && echo ran'
    result = session.run(f'import subprocess; subprocess.getoutput({line!r})')
    print(json.dumps([result.value, [denial.message for denial in result.denials]]))
"""


def test_the_copies_together_stay_within_max_memory(tmp_path):
    project = make_project(tmp_path, PROFILES)
    for name in "abc":
        os.truncate(shutil.copy(shutil.which("sleep"), project.folder / name), 110_000_000)
    with open_session(project, "landlock") as session:
        allowed(session, f"{START}\nfirst, second = start('a'), start('b')")
        assert refused(session, "start('c')") == (None, [None])
        assert allowed(session, "first.kill(); first.wait(); bool(start('c'))")


@pytest.mark.parametrize(
    ("call", "code", "cause"),
    [
        ("ptrace", errno.EPERM, "forbids ptrace"),
        ("ptrace", errno.ENOSYS, "forbids ptrace"),
        ("inotify_init1", errno.EMFILE, "fs.inotify.max_user_instances"),
        ("inotify_add_watch", errno.ENOSPC, "fs.inotify.max_user_watches"),
    ],
)
def test_a_program_that_cannot_be_run_so_is_a_denial_whose_remedy_works(
    tmp_path, call, code, cause
):
    project = make_project(tmp_path, PROFILES)
    shutil.copy(shutil.which("sleep"), project.folder / "tool")
    command = [sys.executable, "-c", WITHOUT_CALL, str(project.config), call, str(code)]
    environ = os.environ | {"PYSB_PROVIDER": "landlock"}
    done = subprocess.run(command, cwd=project.folder, env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    printed, (denial,) = json.loads(done.stdout)
    assert printed.endswith("ran") and cause in denial
