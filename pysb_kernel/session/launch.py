"""Starts a confined worker. Its imports are few, so that the host can call it before its own."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from pysb_kernel.policy.profile import Profile
from pysb_kernel.profiles.host import worker_environment
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.session.confinement.interface import Confinement, Launch
from pysb_kernel.session.import_guard import distrust
from pysb_kernel.store.packages import Layer
from pysb_kernel.store.places import home
from pysb_providers.registry import find_providers

if TYPE_CHECKING:
    from pysb_kernel.session.confinement.fork_server import ForkServer

# -P: a file in the notebook's folder must not stand in for a module of ours.
WORKER_COMMAND = (sys.executable, "-P", "-m", "pysb_kernel.worker")
INSTALLER_COMMAND = (sys.executable, "-P", "-m", "pysb_kernel.worker.installer")


class Launched(NamedTuple):
    confinement: Confinement
    launch: Launch


class Launcher(Protocol):
    def __call__(
        self,
        resolver: ProfileResolver,
        environ: Mapping[str, str],
        profile: Profile,
        *,
        private: bool,
    ) -> Launched: ...


def start(launch: Launch) -> Confinement:
    """Raise ProviderError, with the cure, if no provider of that name can run here."""
    providers = find_providers(launch.provider, launch.options)
    from pysb_kernel.session.confinement.local import LocalConfinement  # Only Linux can import it.

    confinement: Confinement = (providers[0].handle or LocalConfinement)(launch, *providers)
    return confinement


def provider_for(resolver: ProfileResolver, profile: Profile) -> str:
    own = profile.provider if profile.state == "private" else None
    return own or resolver.provider


def start_worker(
    resolver: ProfileResolver,
    environ: Mapping[str, str],
    profile: Profile,
    *,
    private: bool,
    keeps_cache: bool = True,
    fork_server: "ForkServer | None" = None,
) -> Launched:
    launch = _plan(resolver, environ, profile, private=private)._replace(
        keeps_cache=keeps_cache,
        fork_server=fork_server,
        packages=Layer.of(resolver.project, environ).serve(make=keeps_cache),
    )
    distrust(profile.files.writable, launch.protected)
    return Launched(start(launch), launch)


def start_installer(
    resolver: ProfileResolver, environ: Mapping[str, str], profile: Profile, draft: str
) -> Confinement:
    """It starts outside the project, and has nothing that a cell has written."""
    launch = _plan(resolver, environ, profile, private=True)
    return start(launch._replace(folder=Path("/"), argv=INSTALLER_COMMAND, cache=draft))


def _plan(
    resolver: ProfileResolver, environ: Mapping[str, str], profile: Profile, *, private: bool
) -> Launch:
    provider = provider_for(resolver, profile) if private else resolver.provider
    return Launch(
        provider=provider,
        # A private worker can do without a folder that is gone.
        folder=Path("/") if private and not resolver.folder.is_dir() else resolver.folder,
        argv=WORKER_COMMAND,
        environ=worker_environment(profile, environ),
        profile=profile,
        protected=resolver.protected,
        private=private,
        options={**resolver.provider_options, **_options(provider, environ)},
        user=_account() | ({} if private else {"home": home(environ)}),
        search_paths={
            name: f"{environ.get(name, '')}:{os.environ.get(name, '')}".strip(":")
            for name in ("LD_LIBRARY_PATH", "PYTHONPATH")
        },
    )


def _account() -> dict[str, str]:
    """The user's entries in /etc/passwd and /etc/group, even if a directory service has them."""
    entries = {}
    with suppress(ImportError, KeyError):
        import grp
        import pwd

        name, _, *rest = pwd.getpwuid(os.getuid())
        entries["passwd"] = ":".join(map(str, (name, "x", *rest)))
        entries["group"] = f"{grp.getgrgid(os.getgid()).gr_name}:x:{os.getgid()}:"
    return entries


def _options(provider: str, environ: Mapping[str, str]) -> dict[str, str]:
    """`PYSB_PROVIDER_KEY` overrides the option `provider.key`."""
    prefix = f"PYSB_{provider.upper()}_"
    return {
        f"{provider}.{name.removeprefix(prefix).lower()}": value
        for name, value in environ.items()
        if name.startswith(prefix) and value
    }


def start_first_worker(resolver: ProfileResolver, environ: Mapping[str, str]) -> Launched | None:
    """If this fails, the first cell tries again and reports why."""
    with suppress(Exception):
        resolver.refresh()
        profile = resolver.default()
        return start_worker(resolver, environ, profile, private=profile.state == "private")
    return None
