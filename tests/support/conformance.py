"""What the conformance suite shares: the providers under test, a project, and reruns."""

import os
import pwd
import subprocess
import sys
from pathlib import Path

from pysb_kernel import Session
from tests.support.sessions import value
from tests.support.users import NOBODY, REPOSITORY, ordinary_environment, ordinary_home

EVERY_PROVIDER = ("landlock", "bwrap", "unshare", "firejail", "qemu")
#: Names with commas between. "auto=landlock" asks for the first, and expects the second.
UNDER_TEST = os.environ.get("PYSB_CONFORMANCE", ",".join(EVERY_PROVIDER)).split(",")
SUITE = [
    REPOSITORY / f"tests/conformance/test_{name}.py"
    for name in (
        "files",
        "life",
        "notebook",
        "state",
        "home",
        "names",
        "moved_folder",
        "interrupt",
        "programs",
        "own_ports",
        "callers",
        "undo_variables",
    )
]
#: firejail refuses "nobody". scripts/test makes this account.
LOGIN_ACCOUNT = "pysb-test"

#: No profile of the suite has a Python guard, and each refusal is met in libc or in a child.
HELPERS = """
import ctypes, errno, os, signal, socket, struct, subprocess, sys, time
libc = ctypes.CDLL(None, use_errno=True)
def native(name, *args):
    words = [os.fsencode(a) if isinstance(a, str) else a for a in args]
    return "ok" if getattr(libc, name)(*words) >= 0 else errno.errorcode[ctypes.get_errno()]
def sh(command):
    return subprocess.run(command, shell=True, capture_output=True, text=True).stdout
def write(path, text):
    with open(path, "w") as file:
        file.write(text)
kept = "kept"
"""


def environment_for(provider: str) -> dict[str, str]:
    return {"PYSB_PROVIDER": provider.partition("=")[0], "PYSB_QEMU_ACCELERATOR": "emulate"}


def open_session(project, provider, environ=(), **options) -> Session:
    host = {key: text for key, text in os.environ.items() if not key.lower().endswith("_proxy")}
    host |= environment_for(provider) | dict(environ)
    session = Session(project.config, cwd=project.folder, environ=host, **options)
    try:
        result = session.run(HELPERS)
        assert result.ok, result.error
        assert result.provider == provider.rpartition("=")[2]
    except BaseException:
        session.close()
        raise
    return session


def allowed(session, code, **options):
    """The value of code that meets no denial."""
    result = session.run(code, **options)
    assert result.ok, (result.error, result.denials)
    assert not result.denials
    return result.value


def refused(session, code, **options):
    """The value of code that catches its refusals, and the rules that they offer."""
    result = session.run(code, **options)
    assert result.ok, result.error
    return result.value, [denial.rule for denial in result.denials]


def still_has_its_variables(session) -> bool:
    return value(session, "kept") == "kept"


def rerun(provider, *arguments, prelude="", environ=(), account=None):
    """Run the suite as an ordinary user, after the Python in `prelude`."""
    with ordinary_home() as home:
        options = ["-q", "-p", "no:cacheprovider", f"--rootdir={REPOSITORY}", "-m", "not slow"]
        options += [f"--basetemp={home}/tests", *map(str, arguments or SUITE)]
        program = f"{prelude}\nimport pytest, sys\nsys.exit(pytest.main(sys.argv[1:]))"
        chosen = {"PYSB_CONFORMANCE": provider, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(
            [sys.executable, "-P", "-c", program, "-p", "pytest_timeout", *options],
            cwd=home,
            env=ordinary_environment(home) | chosen | dict(environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            **_identity(account, home),
        )
    assert done.returncode == 0, done.stdout + done.stderr


def _identity(account: str | None, home: Path) -> dict[str, object]:
    if os.getuid():
        return {}
    user = group = NOBODY
    if account:
        try:
            _, _, user, group, *_ = pwd.getpwnam(account)
        except KeyError:
            raise AssertionError(f"Run scripts/test once: it adds the account {account}.") from None
    os.chown(home, user, group)
    return {"user": user, "group": group, "extra_groups": []}
