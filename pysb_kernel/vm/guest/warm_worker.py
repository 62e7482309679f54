"""Runs in the guest, in place of the worker's own entry point, and ends in it.

Time before the snapshot is spent once, and time after it at every start, under emulation. So this
loads what a worker would otherwise put off until its first result or its first traceback.
"""

import runpy
from contextlib import suppress
from importlib import import_module

from pysb_kernel.vm.protocol import WORKER_MODULE

_NEEDED_SOON = (
    *("IPython.core.logger", "pysb_kernel.wire.values", "pysb_kernel.wire.values_python"),
    *("stack_data", "pygments.formatters.terminal256", "pygments.styles.default"),
)


def main() -> None:
    for name in _NEEDED_SOON:
        with suppress(ImportError):
            import_module(name)
    import_module("pygments.lexers").get_lexer_by_name("python3")  # compiles its patterns
    runpy.run_module(WORKER_MODULE, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
