"""What every benchmark shares: a ratio against a peer that is measured in the same run."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Ratio:
    name: str
    ours: float
    peer: float
    target: float | None
    unit: str = "s"

    @property
    def value(self) -> float:
        return self.ours / self.peer

    @property
    def met(self) -> bool:
        return self.target is None or self.value <= self.target


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def interleave(*samplers: Callable[[], float], rounds: int) -> list[float]:
    """Return each sampler's median. They take turns, so that noise falls on all alike."""
    samples = [[sample() for sample in samplers] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]
