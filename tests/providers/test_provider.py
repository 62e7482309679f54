"""Finding a provider, and refusing with the cure where none can work."""

import errno
import subprocess
import sys

import pytest

from pysb_providers.errors import ProviderError
from pysb_providers.linux import landlock
from pysb_providers.registry import find_provider
from tests.support.users import REPOSITORY, pytest_as_ordinary_user

_REFUSING = """
from pysb_providers.linux import libc, seccomp
from pysb_providers.linux.numbers import native
rules = dict.fromkeys(native().numbers, [seccomp.ALLOW])
rules |= {{name: [seccomp.fail(code)] for name, code in {!r}.items()}}
libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
seccomp.install(rules, listen=False)
"""
_START = """
from pysb_providers.errors import ProviderError
try:
    from pysb_kernel.session.launch import Launch, start
    start(Launch({!r}, None, [], {{}}, None, None))
except ProviderError as error:
    print(error)
"""
#: What the default profile of Docker, or of an older one, refuses of the calls that we might use.
LIKE_DOCKER = dict.fromkeys(
    ("pidfd_getfd", "kcmp", "unshare", "setns", "mount", "process_vm_readv"), errno.EPERM
) | {"clone3": errno.ENOSYS}


def refusal_under(prelude: str, provider: str = "auto") -> str:
    program = prelude + _START.format(provider)
    return subprocess.check_output([sys.executable, "-c", program], text=True)


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("landlock_create_ruleset", errno.ENOSYS, "Linux 5.14 or later"),
        ("landlock_create_ruleset", errno.EOPNOTSUPP, "lsm= boot parameter"),
        ("seccomp", errno.EINVAL, "seccomp user notification"),
        ("openat2", errno.EPERM, "in a container"),
    ],
)
def test_a_kernel_without_a_feature_is_refused_with_the_cure(name, code, words):
    assert words in refusal_under(_REFUSING.format({name: code}))


@pytest.mark.parametrize("provider", ["auto", "landlock", "qemu"])
@pytest.mark.parametrize(("platform", "name"), [("darwin", "macOS"), ("win32", "Windows")])
def test_another_system_is_refused_before_any_linux_module_is_imported(platform, name, provider):
    prelude = f"import os, sys; sys.platform = {platform!r}; del os.uname, os.O_PATH, os.sysconf\n"
    prelude += "sys.modules.update(ctypes=None)\n"
    prelude += "sys.modules.update(fcntl=None, resource=None)\n" * (platform == "win32")
    assert f"on {name}, and are never run unconfined" in refusal_under(prelude, provider)


def test_another_processor_is_refused():
    prelude = "import os; os.uname = lambda: os.uname_result(['', '', '', '', 'riscv64'])\n"
    assert "x86-64 or aarch64" in refusal_under(prelude, "landlock")


def test_an_unknown_provider_lists_the_known_ones():
    with pytest.raises(ProviderError, match=r"'landlok'.*landlock"):
        find_provider("landlok")


def test_a_named_provider_that_cannot_run_has_no_fallback(monkeypatch):
    def missing():
        raise OSError(errno.ENOSYS, "missing")

    monkeypatch.setattr(landlock, "abi_version", missing)
    with pytest.raises(ProviderError, match="Landlock"):
        find_provider("landlock")


@pytest.mark.timeout(900)
def test_the_brokers_tests_pass_for_an_ordinary_user_in_a_container_like_filter():
    names = ("files", "side_doors", "tools", "asking", "processes", "limits", "lifetime")
    names += ("boundary",)
    done = pytest_as_ordinary_user(
        *(REPOSITORY / f"tests/broker/test_{name}.py" for name in names),
        *("-k", "not test_watching_a_folder"),  # inotify needs pidfd_getfd
        prelude=_REFUSING.format(LIKE_DOCKER),
    )
    assert done.returncode == 0, done.stdout
