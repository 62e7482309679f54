"""Finds providers by name, and checks that they can run here."""

import sys
from collections.abc import Mapping
from contextlib import suppress

from pysb_providers.errors import ProviderError
from pysb_providers.provider import Provider, load_provider

ENTRY_POINT_GROUP = "pysb_kernel.providers"

#: Also entry points, but reading those costs more than the rest of a launch.
BUILT_IN = {
    "bwrap": "pysb_providers.bwrap:BwrapProvider",
    "unshare": "pysb_providers.unshare:UnshareProvider",
    "firejail": "pysb_providers.firejail:FirejailProvider",
    "landlock": "pysb_providers.landlock:LandlockProvider",
}
#: What "auto" tries, strongest first. firejail is set-id, and works only where unshare does.
AUTOMATIC = ("bwrap", "unshare", "landlock")


def find_provider(name: str, options: Mapping[str, str] | None = None) -> Provider:
    """Return the first provider that a launch would try."""
    return find_providers(name, options)[0]


def find_providers(name: str, options: Mapping[str, str] | None = None) -> list[Provider]:
    """Return those to try in turn, until one confines the worker. Only "auto" gives several."""
    if sys.platform != "linux":
        system = {"darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform)
        raise ProviderError(
            f"Cells cannot be confined on {system}, and are never run unconfined. Run Jupyter on "
            "Linux: in Docker, in a virtual machine or, on Windows, in WSL 2."
        )
    *stronger, last = AUTOMATIC if name == "auto" else [name]
    found = []
    for candidate in stronger:
        with suppress(ProviderError):
            found.append(_checked(candidate, options or {}))
    return [*found, _checked(last, options or {})]


def provider_names() -> list[str]:
    return list(BUILT_IN | _entry_points())


def _checked(name: str, options: Mapping[str, str]) -> Provider:
    reference = BUILT_IN.get(name) or _entry_point(name)
    try:
        provider = load_provider(reference, options)
    except (ImportError, AttributeError) as error:
        raise ProviderError(
            f'The provider "{name}" cannot be loaded from {reference}: {error}. '
            "Install its package again."
        ) from error
    provider.check()
    return provider


def _entry_points() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}


def _entry_point(name: str) -> str:
    installed = _entry_points()
    if name not in installed:
        known = ", ".join(sorted({"auto", *BUILT_IN, *installed}))
        raise ProviderError(f"There is no provider named {name!r}. Choose one of: {known}.")
    return installed[name]
