"""The broker's first step: try each provider in turn, until one confines the worker."""

import _signal  # type: ignore[import-not-found]
import _socket
import os
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from pysb_kernel.broker.tree import kill_and_reap_all
from pysb_providers.floor import Floor, self_opened
from pysb_providers.linux import libc
from pysb_providers.provider import HANDOFF_FD, Program, Provider, load_provider


def launch_worker(
    settings: Mapping[str, Any], meanwhile: Callable[[], object]
) -> tuple[Provider, _socket.socket]:
    """Return the provider, and the socket that brings its listener or the reason why it failed.

    The launch is the probe: a provider that fails has run nothing of the worker's.
    """
    *stronger, last = settings["providers"]
    for reference in stronger:
        provider, handoff = _launch(settings, reference)
        meanwhile()
        if handoff.recv(2, _socket.MSG_PEEK) == b".":
            return provider, handoff
        handoff.close()
        kill_and_reap_all()
    return _launch(settings, last)


def _launch(settings: Mapping[str, Any], reference: str) -> tuple[Provider, _socket.socket]:
    floor, program = Floor(*settings["floor"]), Program(*settings["program"])
    program = program._replace(devices=self_opened(settings["rules"]["devices"]))
    provider = load_provider(reference, settings["options"])
    provider.prepare(floor, program)
    handoff, worker_end = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    handoff.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 1)
    if not os.fork():
        _become_worker(provider, floor, program, settings["worker_fds"], worker_end.fileno())
    worker_end.close()
    return provider, handoff


def _become_worker(
    provider: Provider, floor: Floor, program: Program, fds: list[int], handoff: int
) -> NoReturn:
    try:
        libc.prctl(libc.PR_SET_PDEATHSIG, _signal.SIGKILL)
        libc.keep_only((0, *fds, handoff))
        handoff = HANDOFF_FD
        provider.launch(floor, program)
    except BaseException as error:
        os.write(handoff, (str(error) or repr(error)).encode(errors="replace"))
    finally:
        os._exit(126)
