"""The worker's entry point. The provider has confined this process already."""

import gc
import sys

from pysb_kernel.worker import closed_folders, deferred_imports, direct_imports, package_layer


def main() -> None:
    # Start-up makes almost no garbage, and frozen objects stay shared with forked copies.
    gc.disable()
    direct_imports.install()
    closed_folders.install()
    package_layer.add_project_layer()
    deferred_imports.import_ipykernel()
    import asyncio

    from pysb_kernel.worker.descriptors import keep_pairs_in_sequence
    from pysb_kernel.worker.server import Server

    keep_pairs_in_sequence()
    sys.argv[:] = ["pysb-kernel"]
    loop = asyncio.SelectorEventLoop()
    asyncio.set_event_loop(loop)
    server = Server(loop)
    gc.freeze()
    gc.enable()
    server.serve()


if __name__ == "__main__":
    main()
