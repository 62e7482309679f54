"""The interface that every provider implements, and how one is found."""

import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import NamedTuple, NoReturn

from pysb_providers.errors import ProviderError
from pysb_providers.floor import Floor

ENTRY_POINT_GROUP = "pysb_kernel.providers"

#: Also entry points, but reading those costs more than the rest of a launch. Strongest first.
BUILT_IN = {"landlock": "pysb_providers.landlock:LandlockProvider"}

#: The worker's descriptors 0 to 4 are in place before a provider starts. This one leads to the
#: broker, and is closed before the worker runs.
HANDOFF_FD = 5


class Program(NamedTuple):
    argv: tuple[str, ...]
    environ: dict[str, str]
    folder: str


class Provider:
    """Confines a worker that shares this machine's kernel.

    One instance is made in the host, for `check`, and one in the broker, for the rest.
    """

    name: str

    def __init__(self, options: Mapping[str, str]) -> None:
        self.options = options

    def check(self) -> None:
        """Raise ProviderError, with the cure, unless this provider works here."""
        from pysb_providers.linux.probe import check_kernel

        check_kernel()

    def launch(self, floor: Floor, program: Program) -> NoReturn:
        """Become the worker: in a new child of the broker, end in `enter.enter(floor, program)`.

        The worker may be this process or a descendant, with descriptors 0 to HANDOFF_FD kept.
        """
        raise NotImplementedError

    def reveal(self, worker_pid: int, paths: Iterable[str]) -> None:
        """Make these granted paths visible to the running worker, if this provider hides any."""


def find_provider(name: str, options: Mapping[str, str] | None = None) -> Provider:
    """Return a provider that works here. "auto" is the strongest one; no other name falls back."""
    if sys.platform != "linux":
        system = {"darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform)
        raise ProviderError(
            f"Cells cannot be confined on {system}, and are never run unconfined. Run Jupyter on "
            "Linux: in Docker, in a virtual machine or, on Windows, in WSL 2."
        )
    *stronger, last = BUILT_IN if name == "auto" else [name]
    for candidate in stronger:
        try:
            return _checked(candidate, options or {})
        except ProviderError:
            continue
    return _checked(last, options or {})


def load_provider(reference: str, options: Mapping[str, str]) -> Provider:
    """Make the provider that "module:class" names."""
    module, _, attribute = reference.partition(":")
    provider: Provider = getattr(import_module(module), attribute)(options)
    return provider


def _checked(name: str, options: Mapping[str, str]) -> Provider:
    provider = load_provider(BUILT_IN.get(name) or _entry_point(name), options)
    provider.check()
    return provider


def _entry_point(name: str) -> str:
    from importlib.metadata import entry_points

    installed = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in installed:
        known = ", ".join(sorted({"auto", "qemu", *BUILT_IN, *installed}))
        raise ProviderError(f"There is no provider named {name!r}. Choose one of: {known}.")
    return installed[name]
