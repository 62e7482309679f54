"""The interface that every provider implements."""

from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any, NamedTuple, NoReturn

from pysb_providers.floor import Floor

#: The worker's descriptors 0 to 4 are in place before a provider starts. This one leads to the
#: broker, and is closed before the worker runs.
HANDOFF_FD = 5


class Program(NamedTuple):
    argv: tuple[str, ...]
    environ: dict[str, str]
    folder: str
    #: The real paths that its first profile exposes.
    granted: tuple[str, ...] = ()
    #: Whether paths that are not granted should be invisible, as to a private worker.
    wants_hiding: bool = False
    #: Whether it is root's, and must keep CAP_DAC_OVERRIDE to reach its own files by name.
    passes_closed_folders: bool = False
    #: The devices that it may open by itself: see `floor.SELF_OPENED`.
    devices: tuple[str, ...] = ()


class Provider:
    """Confines a worker.

    One instance is made in the host, for `check`, and one in the broker, for the rest.
    """

    name: str
    #: Whether the worker has a root of its own, with each host path that it shows at that path.
    hides = False
    #: Whether a `devices` rule can reach the host's devices.
    has_devices = True
    #: For a worker that does not share this kernel: what makes the host's handle on it, from the
    #: launch and this provider. No broker runs here then, and only `check` is called.
    handle: Callable[..., Any] | None = None

    def __init__(self, options: Mapping[str, str]) -> None:
        self.options = options

    def check(self) -> None:
        """Raise ProviderError, with the cure, if something is missing. Every launch pays for it."""
        from pysb_providers.linux.probe import check_kernel

        check_kernel()

    def prepare(self, floor: Floor, program: Program) -> None:
        """Called in the broker, before it forks for `launch`."""

    def explain(self, failure: str) -> str:
        """Add the cure to the reason why a launch failed."""
        return failure

    def launch(self, floor: Floor, program: Program) -> NoReturn:
        """Become the worker: in a new child of the broker, end in `enter.enter(floor, program)`.

        The worker may be this process or a descendant, with descriptors 0 to HANDOFF_FD kept.
        """
        raise NotImplementedError

    def reveal(self, worker_pid: int, paths: Iterable[str]) -> None:
        """Let the running worker see these real paths as they now are, and no other grant.

        It is first called before the worker runs, and then often. A symlink stands for itself,
        and "/" for everything.
        """


def load_provider(reference: str, options: Mapping[str, str]) -> Provider:
    """Make the provider that "module:class" names."""
    module, _, attribute = reference.partition(":")
    provider: Provider = getattr(import_module(module), attribute)(options)
    return provider
