"""The suite again: as an ordinary user, where namespaces are refused, and for a plug-in."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.conformance import LOGIN_ACCOUNT, SUITE, rerun
from tests.support.users import REPOSITORY, ordinary_home, run_as_ordinary_user

pytestmark = pytest.mark.timeout(3600)

#: Each user namespace has this limit of its own, so the machine's stays as it is.
NO_USER_NAMESPACES = """
import os
from pysb_providers.linux import libc, mounts
ids = {"uid_map": f"{os.getuid()} {os.getuid()} 1", "gid_map": f"{os.getgid()} {os.getgid()} 1"}
mounts.leave(mounts.NEW_USERS)
for name, text in {"setgroups": "deny", **ids, "../sys/user/max_user_namespaces": "0"}.items():
    with open(f"/proc/self/{name}", "w") as file:
        file.write(text)
libc.drop_capabilities()
"""
#: What Docker's default profile refuses a container that has no extra capability.
LIKE_DOCKER = """
import errno
from pysb_providers.linux import libc, seccomp
from pysb_providers.linux.numbers import native
refuse = seccomp.fail(errno.EPERM)
rules = dict.fromkeys(native().numbers, [seccomp.ALLOW])
rules |= dict.fromkeys('''unshare setns mount umount2 pivot_root open_tree move_mount fsopen
fsconfig fsmount fspick mount_setattr pidfd_getfd kcmp bpf keyctl perf_event_open io_uring_setup
userfaultfd get_mempolicy set_mempolicy mbind move_pages'''.split(), [refuse])
rules["clone"] = [seccomp.When(0, 0, seccomp.ALLOW, mask=0x7E020000), refuse]
rules["clone3"] = [seccomp.fail(errno.ENOSYS)]
libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
seccomp.install(rules, listen=False)
"""
PLACES = {
    "no user namespaces": (NO_USER_NAMESPACES, "user.max_user_namespaces"),
    "like Docker": (LIKE_DOCKER, "seccomp=unconfined"),
}
IN_THE_LONG_RUN = ("unshare", "firejail", "qemu")


@pytest.mark.parametrize(
    "name", ["bwrap", *(pytest.param(name, marks=pytest.mark.slow) for name in IN_THE_LONG_RUN)]
)
def test_the_suite_passes_for_an_ordinary_user(name):
    rerun(name, account=LOGIN_ACCOUNT if name == "firejail" else None)


@pytest.mark.parametrize("name", ["unshare", "firejail"])
def test_files_are_confined_for_an_ordinary_user(name):
    rerun(name, SUITE[0], account=LOGIN_ACCOUNT if name == "firejail" else None)


@pytest.mark.parametrize(
    "place", [pytest.param("no user namespaces", marks=pytest.mark.slow), "like Docker"]
)
def test_without_namespaces_auto_gives_landlock_and_the_suite_passes_for_that_user(place):
    rerun("auto=landlock", prelude=PLACES[place][0])


START = """
from pysb_kernel import Session
for name in {}:
    with Session(environ=os.environ | {{"PYSB_PROVIDER": name}}) as session:
        print(session.run("1 + 1").error)
"""


def errors_of(names, prelude=""):
    with ordinary_home() as home:
        program = f"import os\n{prelude}{START.format(names)}"
        done = run_as_ordinary_user([sys.executable, "-c", program], home)
    assert done.returncode == 0, done.stdout
    return dict(zip(names, done.stdout.splitlines(), strict=True))


@pytest.mark.parametrize("place", PLACES)
def test_a_named_provider_that_is_refused_namespaces_is_an_error_with_the_cure(place):
    prelude, cure = PLACES[place]
    for name, error in errors_of(["bwrap", "unshare", "firejail"], prelude).items():
        assert error.startswith(f'ProviderError: The provider "{name}"') and cure in error


def test_a_user_whom_firejail_refuses_is_told_so():
    """Under root, the ordinary user is "nobody". Anyone else is served, and so is not told."""
    assert ("firejail.users" in errors_of(["firejail"])["firejail"]) == (os.getuid() == 0)


@pytest.mark.parametrize(
    "files",
    [pytest.param(SUITE, marks=pytest.mark.slow, id="all"), pytest.param(SUITE[:1], id="files")],
)
def test_the_provider_in_the_manual_passes_the_suite(files):
    page = (REPOSITORY / "docs/providers.md").read_text()
    source, table = (
        re.search(f"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("python", "toml")
    )
    name, module, attribute = re.search(r'(\w+) = "(\w+):(\w+)"', table).groups()
    with ordinary_home() as site:
        site.chmod(0o755)
        (site / f"{module}.py").write_text(source)
        (record := site / f"{module}-1.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
        entry = f"[pysb_kernel.providers]\n{name} = {module}:{attribute}\n"
        (record / "entry_points.txt").write_text(entry)
        subprocess.run(["chmod", "-R", "a+rX", site], check=True)
        rerun(name, *files, environ={"PYTHONPATH": str(site)})
