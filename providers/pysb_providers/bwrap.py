"""Namespaces that bubblewrap makes."""

from pysb_providers.namespaces.base import NamespaceProvider


class BwrapProvider(NamespaceProvider):
    name = "bwrap"
    package = "bubblewrap"

    def options_for_launcher(self) -> list[str]:
        return [
            *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-net"),
            *("--dev-bind", "/", "/", "--proc", "/proc", "--as-pid-1", "--die-with-parent"),
        ]
