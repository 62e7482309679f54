"""What a profile takes from this machine: real paths, variables and installed providers."""

import os
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Self

from pysb_kernel.policy.context import Context
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.variables import MINIMAL
from pysb_kernel.store.places import home
from pysb_providers.links import real_path


@dataclass(frozen=True)
class HostContext(Context):
    _real_folders: dict[str, str] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, folder: str, environ: Mapping[str, str], *, trusted: bool = True) -> Self:
        harmless = {"HOME": home(environ), "PWD": folder}
        return cls(folder, {**environ, **harmless} if trusted else harmless, trusted)

    def absolute(self, path: str) -> str:
        if path == "~" or path.startswith("~/"):
            path = self.variables["HOME"] + path[1:]
        elif path.startswith("~"):
            path = os.path.expanduser(path)
        return os.path.join(self.folder, path)

    def real(self, absolute: str) -> str:
        """As `real_path`, but thousands of files in one folder resolve it once."""
        folder, name = os.path.split(absolute)
        if name in ("", ".", "..") or os.path.islink(absolute):
            return real_path(absolute)
        if folder not in self._real_folders:
            self._real_folders[folder] = real_path(folder)
        return os.path.join(self._real_folders[folder], name)

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def installed_providers(self) -> Set[str]:
        from importlib.metadata import entry_points

        return entry_points(group="pysb_kernel.providers").names


def worker_environment(profile: Profile, host_environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables under `profile`, without HOME and TMPDIR."""
    names = sorted(MINIMAL - profile.env.removed)
    minimal = {name: host_environ[name] for name in names if name in host_environ}
    if profile.state == "private":
        minimal.pop("JPY_SESSION_NAME", None)  # It is the notebook's path.
    if "PYTHONPATH" in minimal:
        # Whether the notebook's own folder is searched is for the profile to say.
        entries = [entry for entry in minimal["PYTHONPATH"].split(":") if entry not in ("", ".")]
        minimal["PYTHONPATH"] = ":".join(map(os.path.abspath, entries))
    return minimal | dict(sorted(profile.env.values))
