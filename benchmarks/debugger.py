"""What the debugger and subshells cost a notebook that does not use them, and one that does."""

import functools
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.harness import Ratio, interleave, seconds
from benchmarks.kernels import OURS, PEER, Kernel, scratch, started

ROUNDS = 9
STEPS = 20
LOOP = f"def count():\n    for n in range({STEPS}):\n        last = n\ncount()"
_numbers = itertools.count(1)


def measure() -> Iterator[Ratio]:
    with scratch() as (folder, environ):
        memory: dict[tuple[str, bool], list[float]] = {}

        def launch(name: str, offered: bool) -> float:
            """With `offered`, the client says what JupyterLab says to a kernel that has both."""
            start = time.perf_counter()
            with started(name, folder, **environ) as kernel:
                if offered:
                    _debug(kernel, "debugInfo")
                    _control(kernel, "create_subshell_request", {})
                kernel.run("1+1")
                elapsed = time.perf_counter() - start
                memory.setdefault((name, offered), []).append(kernel.megabytes())
            return elapsed

        cases = [(OURS, True), (OURS, False), (PEER, True)]
        samplers = [functools.partial(launch, *case) for case in cases]
        interleave(*samplers, rounds=1)  # fills the caches of both
        offered, bare, peer = interleave(*samplers, rounds=ROUNDS)
        sizes = [statistics.median(memory[case]) for case in cases]
        yield Ratio("unused: launch, against a client that never asks", offered, bare, 1.05)
        yield Ratio("unused: memory, against a client that never asks", *sizes[:2], 1.02, "MB")
        yield Ratio("unused: launch, against ipykernel", offered, peer, 1.1)
        yield Ratio("unused: memory, against ipykernel", sizes[0], sizes[2], 1.4, "MB")

        with started(OURS, folder, **environ) as ours, started(PEER, folder, **environ) as other:
            kernels = ours, other
            yield Ratio(
                "switching it on", *(seconds(functools.partial(_attach, k)) for k in kernels), None
            )
            yield Ratio("one step", *map(_step_seconds, kernels), None)


def _control(kernel: Kernel, kind: str, content: dict[str, Any]) -> dict[str, Any]:
    kernel.client.control_channel.send(kernel.client.session.msg(kind, content))
    reply: dict[str, Any] = kernel.client.get_control_msg(timeout=300)["content"]
    return reply


def _debug(kernel: Kernel, command: str, **arguments: object) -> Any:
    request = {"type": "request", "seq": next(_numbers), "command": command}
    response = _control(kernel, "debug_request", request | {"arguments": arguments})
    assert response["success"], response
    return response.get("body")


def _attach(kernel: Kernel) -> None:
    _debug(kernel, "initialize", adapterID="python", linesStartAt1=True, pathFormat="path")
    _debug(kernel, "attach")


def _step_seconds(kernel: Kernel) -> float:
    def wait_for_a_pause() -> None:
        while kernel.client.get_iopub_msg(timeout=300)["content"].get("event") != "stopped":
            pass

    def step() -> None:
        _debug(kernel, "next", threadId=1)
        wait_for_a_pause()

    source = {"path": _debug(kernel, "dumpCell", code=LOOP)["sourcePath"]}
    _debug(kernel, "setBreakpoints", source=source, breakpoints=[{"line": 2}])
    cell = kernel.client.execute(LOOP)
    wait_for_a_pause()
    _debug(kernel, "setBreakpoints", source=source, breakpoints=[])
    median = statistics.median(seconds(step) for _ in range(STEPS))
    _debug(kernel, "continue", threadId=1)
    kernel.wait_until_idle(cell)
    return median
