"""Notices a `!` line that fails, which it does without raising.

The language layer looks past the frames of `shell_*` modules. Those of any other module of ours
would make the line the kernel's own work, which `python-api` does not govern.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from ipykernel import zmqshell
from IPython.core import interactiveshell


def watch(on_failure: Callable[[str], None]) -> None:
    # The shell's own methods count frames, so they stay as they are.
    _watch(zmqshell, "system", bool, on_failure)
    _watch(interactiveshell, "getoutput", lambda said: "No such file" in said, on_failure)


def _watch(
    module: Any, name: str, failed: Callable[[Any], bool], on_failure: Callable[[str], None]
) -> None:
    run = getattr(module, name)

    @wraps(run)
    def watched(command: str) -> Any:
        outcome = run(command)
        if failed(outcome):
            on_failure(command)
        return outcome

    setattr(module, name, watched)
