"""The part of a namespace provider that does not depend on its launcher."""

import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, NoReturn

from pysb_providers.errors import ProviderError
from pysb_providers.floor import Floor
from pysb_providers.links import real_path
from pysb_providers.provider import Program, Provider

if TYPE_CHECKING:
    from pysb_providers.namespaces.view import MountTree

_SYSTEM_FOLDERS = ("/usr/", "/bin/", "/sbin/", "/nix/store/", "/run/wrappers/")


class NamespaceProvider(Provider):
    hides = True
    #: The Debian package of the launcher, whose name is the provider's.
    package: str
    _view: "MountTree"

    def options_for_launcher(self) -> list[str]:
        """They must give a command new user, mount, PID, IPC and network namespaces, and /proc."""
        raise NotImplementedError

    def check(self) -> None:
        super().check()
        self.launcher()

    def launcher(self) -> str:
        return self._installed(self.name, self.package)

    def prepare(self, floor: Floor, program: Program) -> None:
        self.hides = program.wants_hiding
        if self.hides:
            from pysb_providers.namespaces.view import MountTree

            self._view = MountTree(floor, program)

    def launch(self, floor: Floor, program: Program) -> NoReturn:
        from pysb_providers.namespaces.joining import join_holder
        from pysb_providers.namespaces.launcher import become_launcher

        # `cat` holds the namespaces open, and the worker joins them. That spares a second Python.
        cat = self._installed("cat", "coreutils")
        become_launcher(
            [self.launcher(), *self.options_for_launcher(), cat],
            lambda line, pid: join_holder(pid, line, cat, floor, program),
        )

    def explain(self, failure: str) -> str:
        from pysb_providers.namespaces.remedies import remedy_for

        return f"{failure.rstrip('.')}. {remedy_for(self.name, failure)}".rstrip()

    def reveal(self, worker_pid: int, paths: Iterable[str]) -> None:
        if self.hides:
            self._view.show(worker_pid, paths)

    def _installed(self, program: str, package: str) -> str:
        """It runs unconfined, so a folder on PATH that a cell might write does not count."""
        trusted = (*_SYSTEM_FOLDERS, real_path(os.path.dirname(sys.executable)) + "/")
        for folder in filter(os.path.isabs, os.get_exec_path()):
            path = os.path.join(real_path(folder), program)
            if path.startswith(trusted) and os.path.isfile(path) and os.access(path, os.X_OK):
                return path
        raise ProviderError(
            f'The provider "{self.name}" needs the program {program}, which is in no system folder '
            f"on PATH. Install the package {package}."
        )
