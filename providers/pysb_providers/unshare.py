"""Namespaces that util-linux's unshare makes."""

from pysb_providers.namespaces.base import NamespaceProvider


class UnshareProvider(NamespaceProvider):
    name = "unshare"
    package = "util-linux"

    def options_for_launcher(self) -> list[str]:
        return [
            *("--user", "--map-current-user", "--mount", "--pid", "--ipc", "--net"),
            *("--mount-proc", "--propagation=slave", "--fork", "--kill-child"),
        ]
