"""Starts a gateway process: a fresh interpreter that inherits nothing of the host's."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Collection
from importlib import _bootstrap

from pysb_kernel.policy.network_protocols import EXTRAS
from pysb_kernel.policy.profile import Profile
from pysb_providers.linux import libc
from pysb_providers.python_paths import site_folders

# A package's parent may be a folder that cells can write, so it is searched for that one alone.
_BOOTSTRAP = """\
import sys
from importlib.machinery import PathFinder
line, host, extras, sites, *packages = sys.argv[1:]
parents = dict(zip(packages[::2], packages[1::2]))
class ModuleFinder:
    def find_spec(name, *_):
        return PathFinder.find_spec(name, [parents[name]]) if name in parents else None
sys.meta_path.insert(0, ModuleFinder)
sys.path += filter(None, sites.split(":"))
from pysb_kernel.gateway.main import main
main(int(line), int(host), extras.split())
"""
_PACKAGES = ("pysb_kernel", "pysb_providers", "h11", "cryptography", "_cffi_backend")
_INHERITED_VARIABLES = ("LD_LIBRARY_PATH", "OPENSSL_CONF", "OPENSSL_MODULES")


class MissingExtra(ValueError):
    """A rule needs a package that is not installed."""


def check_extras(profile: Profile) -> None:
    users = {r.application.name: f"The rule net: {r}" for r in profile.net if r.application}
    users |= {each.sign: f"The secret {each.name}" for each in profile.secrets if each.sign}
    for extra, user in users.items():
        if extra in EXTRAS and not _with_parent(EXTRAS[extra]):
            raise MissingExtra(
                f"{user} cannot be enforced without the extra {extra}. Run "
                f"{sys.executable} -m pip install 'pysb-kernel[{extra}]' in a terminal."
            )


def spawn_gateway(line: socket.socket, extras: Collection[str] = ()) -> "subprocess.Popen[bytes]":
    names = (*_PACKAGES, *(EXTRAS[extra] for extra in extras))
    packages = [word for name in names for word in _with_parent(name)]
    host = libc.pidfd_open(os.getpid())
    arguments = [
        str(line.fileno()),
        str(host),
        " ".join(extras),
        ":".join(site_folders()),
        *packages,
    ]
    # VS Code interrupts every descendant of a kernel. The child inherits the mask, and keeps it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return subprocess.Popen(
            [sys.executable, "-I", "-S", "-X", "utf8", "-c", _BOOTSTRAP, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=(line.fileno(), host),
            cwd="/",
            env={name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ},
            start_new_session=True,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(host)


def _with_parent(name: str) -> tuple[str, ...]:
    """Where the host has or would find a package. `import_guard` watches over this search."""
    loaded = sys.modules.get(name)
    spec = loaded.__spec__ if loaded else vars(_bootstrap)["_find_spec"](name, None)
    if spec is None or not spec.origin:
        return ()
    location = next(iter(spec.submodule_search_locations or [spec.origin]))
    return name, os.path.dirname(os.path.abspath(location))
