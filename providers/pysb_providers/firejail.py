"""PID, IPC and network namespaces that firejail makes, with user and mount ones inside them."""

import os
import sys
from typing import NoReturn

from pysb_providers.floor import Floor
from pysb_providers.namespaces.base import NamespaceProvider
from pysb_providers.provider import Program

# The package's parent may be a repository that cells can write, so it does not stay on the path.
_BOOTSTRAP = (
    "import sys; sys.path.append(sys.argv[1]); import pysb_providers; sys.path.pop(); "
    "from pysb_providers.namespaces.jailed import main; main()"
)


class FirejailProvider(NamespaceProvider):
    name = "firejail"
    package = "firejail"

    def options_for_launcher(self) -> list[str]:
        # The worker's root is cut from firejail's, so that must show the host's files as they are.
        unchanged = ("allusers", "keep-var-tmp", "writable-var", "writable-var-log")
        options = ["noprofile", "quiet", "net=none", "ipc-namespace", *unchanged]
        if libraries := os.environ.get("LD_LIBRARY_PATH"):
            options.append(f"env=LD_LIBRARY_PATH={libraries}")  # A set-id program loses it.
        return [f"--{option}" for option in options]

    def launch(self, floor: Floor, program: Program) -> NoReturn:
        from pysb_providers.namespaces.jailed import hand_over
        from pysb_providers.namespaces.launcher import become_launcher

        # firejail's namespaces are root's, so they cannot be joined from outside.
        parent = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        python = [sys.executable, "-I", "-S", "-X", "utf8", "-c", _BOOTSTRAP, parent]
        become_launcher(
            [self.launcher(), *self.options_for_launcher(), *python],
            lambda line, pid: hand_over(line, floor, program),
        )
