"""The floor, as data: what a worker may reach whatever its profile."""

import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from pysb_providers.links import real_path

_SYSTEM = """
/bin /sbin /lib /lib32 /lib64 /nix/store
/usr/bin /usr/sbin /usr/lib /usr/lib32 /usr/lib64 /usr/libexec /usr/share /usr/include
/usr/local/bin /usr/local/sbin /usr/local/lib /usr/local/lib64 /usr/local/libexec
/usr/local/share /usr/local/include /var/cache/fontconfig /var/lib/texmf
"""
#: These are often missing, in folders that a profile may well open for writing.
ADD_ONS = """
/usr/local/cuda /opt/rocm /opt/amdgpu /opt/pyca/cryptography/openssl/openssl.cnf
"""
_ETC = """
ld.so.cache ld.so.conf ld.so.conf.d ld.so.preload alternatives passwd group localtime timezone
locale.alias locale.conf os-release lsb-release debian_version fedora-release redhat-release
mime.types magic protocols services host.conf gai.conf shells inputrc terminfo fonts papersize
matplotlibrc texmf ImageMagick-6 ImageMagick-7 gitconfig gitattributes manpath.config groff perl R
ssl/certs ssl/cert.pem ssl/openssl.cnf pki/tls/certs pki/tls/cert.pem pki/tls/openssl.cnf
pki/ca-trust ca-certificates crypto-policies gnutls/config pki/java java .java nvidia
"""
_KERNEL_FACTS = """
/proc/cpuinfo /proc/meminfo /proc/stat /proc/vmstat /proc/loadavg /proc/uptime /proc/version
/proc/diskstats /proc/filesystems /proc/cgroups /proc/sys/vm /proc/sys/crypto
/proc/sys/fs/pipe-max-size /proc/sys/kernel/osrelease /proc/sys/kernel/ostype
/proc/sys/kernel/pid_max /proc/sys/kernel/ngroups_max /proc/sys/kernel/cap_last_cap
/proc/sys/kernel/random/uuid /proc/sys/net/core/somaxconn /sys/devices/system/cpu
/sys/devices/system/node /sys/kernel/mm/transparent_hugepage /sys/kernel/mm/hugepages
"""
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
#: ROCm's node serves only the process that opened it, so the broker cannot do that for a worker.
SELF_OPENED = ("/dev/kfd",)


class Floor(NamedTuple):
    """Real paths, each with all that lies below it."""

    #: The worker reads and executes these by itself.
    readable: tuple[str, ...]
    #: The worker's own HOME, tmp and caches. It reads them by itself; the broker writes them.
    #: Only the broker lists the first, HOME, which has the names of the person's files.
    private: tuple[str, ...]
    #: The broker opens these for reading.
    served: tuple[str, ...]
    #: The broker lists these folders, but nothing below them.
    listable: tuple[str, ...]
    #: Other names of what is readable, which lead through symlinks.
    aliases: tuple[str, ...] = ()


def plan_floor(
    private: Iterable[str] = (), hidden: Iterable[str] = (), environ: Mapping[str, str] = os.environ
) -> Floor:
    """Plan for a worker that runs this Python. The `hidden` real paths are left out."""
    from pysb_providers.python_paths import python_paths

    trees, import_roots = python_paths(environ)
    trees += system_paths()
    passwords = (f"{folder}/management/jmxremote.password" for folder in _java_settings())
    hidden = [*hidden, *filter(os.path.exists, passwords)]
    real = {path: real_path(path) for path in trees if os.path.exists(path)}
    aliases = tuple(path for path in real if path != real[path])
    holes, listable = set(hidden), {"/proc", *map(real_path, import_roots)}
    outermost = _outermost(set(real.values()))
    readable = tuple(part for path in outermost for part in _carve(path, holes, listable))
    return Floor(
        readable, tuple(private), tuple(_KERNEL_FACTS.split()), tuple(sorted(listable)), aliases
    )


def system_paths() -> list[str]:
    """The names that every floor is planned from, be they there or not."""
    settings = [f"/etc/{name}" for name in (*_ETC.split(), f"python3.{sys.version_info.minor}")]
    return (_SYSTEM + ADD_ONS).split() + settings + _java_settings()


def self_opened(devices: Collection[str]) -> tuple[str, ...]:
    """What Landlock lets a worker open, if its first profile has these `devices` rules."""
    return tuple(path for path in SELF_OPENED if "gpu" in devices or path in devices)


def device_paths(devices: Collection[str]) -> set[str]:
    """What a private worker must see, for programs to find the devices of these rules."""
    if "gpu" not in devices:
        return set(devices)
    return {*devices, *SELF_OPENED, *_named_like("/dev", "nvidia"), "/dev/dri", "/sys"} - {"gpu"}


def _java_settings() -> list[str]:
    """Debian keeps those of /usr/lib/jvm/java-17-openjdk-amd64 in /etc/java-17-openjdk."""
    names = [os.path.basename(path) for path in _named_like("/usr/lib/jvm", "java-")]
    return [f"/etc/{one}" for name in names for one in (name, name.rpartition("-")[0])]


def _named_like(folder: str, start: str) -> list[str]:
    names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    return [f"{folder}/{name}" for name in names if name.startswith(start)]


def _outermost(paths: set[str]) -> Iterator[str]:
    last = None
    for path in sorted(f"{path}/" for path in paths):
        if last is None or not path.startswith(last):
            last = path
            yield path[:-1]


def _carve(tree: str, holes: set[str], listable: set[str]) -> Iterator[str]:
    """Landlock has no exceptions, so a tree with a hole is given as its other parts."""
    if tree in holes:
        return
    if not any(hole.startswith(f"{tree}/") for hole in holes):
        yield tree
        return
    listable.add(tree)
    for entry in os.scandir(tree):
        if not entry.is_symlink():
            yield from _carve(entry.path, holes, listable)
