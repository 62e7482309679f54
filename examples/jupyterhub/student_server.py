"""A student's Jupyter server, with every way to run code removed but the sandboxed kernel.

It is a program, not a configuration file, because Jupyter carries on when one of those fails.
"""

import os
import sys
from pathlib import Path

from jupyter_client.kernelspec import KernelSpecManager, NoSuchKernel
from jupyter_server.serverapp import ServerApp
from jupyterhub.singleuser.extension import JupyterHubSingleUser

KERNEL = "pysb"
# Others run programs unconfined: terminals, language servers, nbgrader's Validate.
EXTENSIONS = ("jupyterlab",)
SETTINGS = (
    f"--MappingKernelManager.default_kernel_name={KERNEL}",
    "--ServerApp.terminals_enabled=False",
    "--LabApp.extension_manager=readonly",  # The usual one runs pip.
    "--LabApp.lock_all_plugins=True",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
)


class SandboxOnly(KernelSpecManager):
    """`allowed_kernelspecs` alone only hides the others: a request by name still starts them."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.kernel_dirs = [os.path.join(sys.prefix, "share", "jupyter", "kernels")]
        self.allowed_kernelspecs = {KERNEL}

    def get_kernel_spec(self, kernel_name):
        if kernel_name != KERNEL:
            raise NoSuchKernel(kernel_name)
        return super().get_kernel_spec(kernel_name)


class StudentServer(ServerApp):
    # Exporting runs pandoc, LaTeX or a browser on the notebook's text.
    default_services = tuple(name for name in ServerApp.default_services if name != "nbconvert")

    def find_server_extensions(self):
        self.jpserver_extensions = dict.fromkeys(("jupyterhub", *EXTENSIONS), True)

    def init_configurables(self):
        self.kernel_spec_manager_class = SandboxOnly
        super().init_configurables()


def main():
    for variable in ("PYSB_CONFIG", "PYSB_PROFILE", "PYSB_CEILING"):
        if not os.environ.get(variable):
            sys.exit(f"{variable} is not set. Set it in c.Spawner.environment.")
    for name in ("work", "scratch"):
        (Path.home() / name).mkdir(exist_ok=True)
    JupyterHubSingleUser.serverapp_class = StudentServer
    JupyterHubSingleUser.launch_instance([*SETTINGS, *sys.argv[1:]])


if __name__ == "__main__":
    main()
