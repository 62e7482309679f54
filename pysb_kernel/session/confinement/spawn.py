"""Starts the reaper, with all that it, the broker and the worker need to know."""

import marshal
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from stat import S_ISDIR, S_IXOTH
from typing import TYPE_CHECKING

from pysb_kernel.broker.folders import PrivateFolders, cache_root
from pysb_kernel.policy.compiled import compile_rules
from pysb_providers.floor import plan_floor
from pysb_providers.links import with_parents
from pysb_providers.linux import libc
from pysb_providers.provider import Program, Provider
from pysb_providers.python_paths import site_folders, with_user_site

if TYPE_CHECKING:
    from pysb_kernel.session.confinement.interface import Launch

# A package's parent may be a repository that cells can write, so it does not stay on the path.
_BOOTSTRAP = """\
import sys
settings, sites, *packages = sys.argv[1:]
for name, parent in zip(packages[::2], packages[1::2]):
    sys.path.append(parent); __import__(name); sys.path.pop()
sys.path += filter(None, sites.split(":"))
from pysb_kernel.reaper.main import main
main(int(settings))
"""
_INHERITED_VARIABLES = ("PATH", "LD_LIBRARY_PATH")


def spawn_reaper(
    launch: "Launch",
    providers: Sequence[Provider],
    folders: PrivateFolders,
    cache: str | None,
    given: Mapping[str, int],
) -> "subprocess.Popen[bytes] | None":
    # The first become the worker's 1 to 4. All ends when one of the lifelines is readable.
    worker_fds = [given[name] for name in ("stdout", "stderr", "channel", "door")]
    broker_fds = {name: given[name] for name in ("control", "network", "board")}
    lifelines = [given["lifeline"], given["host"]]
    private = [folders.home, folders.tmp, *([cache] if cache else [])]
    hidden = [*launch.protected.unreadable, cache_root(), folders.root]
    floor = plan_floor(private, hidden, launch.search_paths)
    if launch.packages:
        floor = floor._replace(readable=(*floor.readable, launch.packages))
    module = type(providers[0]).__module__
    granted, folder = tuple(launch.profile.files.exposed), str(launch.folder)
    passes = not launch.private and _root_is_shut_out([folder, sys.prefix, *granted])
    program = Program(
        _command(launch), _environment(launch, folders), folder, granted, launch.private, passes
    )
    settings = {
        "providers": [f"{type(each).__module__}:{type(each).__name__}" for each in providers],
        "options": dict(launch.options),
        "floor": tuple(floor),
        "program": tuple(program),
        "rules": compile_rules(launch.profile, launch.protected),
        "root": folders.root,
        "cache_root": cache_root(),
        "worker_fds": worker_fds,
        "broker_fds": broker_fds,
        "lifelines": lifelines,
    }
    with open(libc.memfd_create("settings"), "w+b", buffering=0) as file:
        file.write(marshal.dumps(settings))
        file.seek(0)
        fds = [file.fileno(), *given.values()]
        if launch.fork_server and launch.fork_server.fork_reaper(settings, file.fileno(), fds):
            return None  # The fork server reaps it.
        arguments = [str(file.fileno()), ":".join(site_folders()), *_packages(module)]
        return subprocess.Popen(
            [sys.executable, "-I", "-S", "-X", "utf8", "-c", _BOOTSTRAP, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=fds,
            cwd="/",
            env={name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ},
            start_new_session=True,
        )


def _root_is_shut_out(paths: Sequence[str]) -> bool:
    """Whether this is root, and reaches one of these paths only by a capability."""
    if os.geteuid():
        return False
    for folder in {parent for path in paths for parent in with_parents(path)}:
        with suppress(OSError):
            status = os.stat(folder)
            if S_ISDIR(status.st_mode) and status.st_uid and not status.st_mode & S_IXOTH:
                return os.access(f"{folder}/.", os.F_OK)
    return False


def _packages(provider_module: str) -> list[str]:
    """Each package that the broker imports, followed by the folder that holds it."""
    found = []
    for name in dict.fromkeys(("pysb_kernel", "pysb_providers", provider_module.split(".")[0])):
        module = sys.modules[name]
        location = next(iter(getattr(module, "__path__", [module.__file__])))
        found += [name, os.path.dirname(os.path.abspath(location))]
    return found


def _command(launch: "Launch") -> tuple[str, ...]:
    program, *arguments = map(str, launch.argv)
    if not os.path.isabs(program):
        from shutil import which  # It loads three compression libraries.

        program = which(program, path=launch.environ.get("PATH")) or program
    return (program, *arguments)


def _environment(launch: "Launch", folders: PrivateFolders) -> dict[str, str]:
    own = {"HOME": folders.home, "TMPDIR": folders.tmp}
    layer = {"PYSB_PACKAGES": launch.packages} if launch.packages else {}
    return with_user_site({**launch.environ, **own, **layer})
