"""The network needs no privilege, and none of the syscalls that Docker's default filter refuses."""

from pathlib import Path

from tests.support.users import pytest_as_ordinary_user

LIKE_DOCKER = """
import errno
from pysb_providers.linux import libc, numbers, seccomp
rules = dict.fromkeys(numbers.native().numbers, (seccomp.ALLOW,))
rules |= dict.fromkeys(("pidfd_getfd", "kcmp", "unshare", "setns"), (seccomp.fail(errno.EPERM),))
libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
seccomp.install(rules, listen=False)
"""


def test_sockets_work_for_an_ordinary_user_without_pidfd_getfd():
    chosen = "as_unconfined or listening or its_callers or (nothing_without and closed)"
    sockets = Path(__file__).with_name("test_sockets.py")
    environ = {"PYSB_PROVIDER": "landlock"}
    run = pytest_as_ordinary_user(sockets, "-k", chosen, environ=environ, prelude=LIKE_DOCKER)
    assert run.returncode == 0, run.stdout
