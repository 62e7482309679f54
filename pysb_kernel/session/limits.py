"""The limits that the host itself counts, time and output, and the rule that raises a limit."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pysb_kernel.policy.profile import Profile

_UNITS = (("GB", 10**9), ("GiB", 2**30), ("MB", 10**6), ("MiB", 2**20), ("KB", 1000))
_SAMPLE_SECONDS = 0.25
# A cell whose output was cut may still say why it failed.
_SPARE_ERROR_BYTES = 2**16
# A message waits in the host for a slow client, at a cost far above that of one flushed byte.
FREE_TEXT_MESSAGES, _ENVELOPE_BYTES = 100_000, 256


def limits_of(profile: Profile) -> dict[str, float]:
    """The limits that the profile sets, by key."""
    language, limits = profile.language.effective(), profile.limits
    values = {
        "eval-timeout": language.timeout,
        "eval-max-iterations": language.max_iterations,
        "max-memory": limits.memory,
        "max-processes": limits.processes,
        "max-output": limits.output,
        "max-disk": limits.disk,
    }
    return {key: value for key, value in values.items() if value is not None}


def raised_limit(profile: Profile, key: str) -> str | None:
    """Nobody knows how much the cell would have needed, so the offer is twice as much."""
    limit = limits_of(profile).get(key)
    return None if limit is None else _doubled(key, limit)


def _doubled(key: str, limit: float) -> str:
    if key == "eval-timeout":
        seconds = 2 * limit
        return f"{key}={seconds:.0f}s" if seconds % 1 == 0 else f"{key}={1000 * seconds:.0f}ms"
    amount = int(2 * limit)
    if key != "max-processes":
        for unit, size in _UNITS:
            if amount % size == 0:
                return f"{key}={amount // size}{unit}"
    return f"{key}={amount}"


class Deadline:
    """A cell's time budget. While the cell waits for a person, only its work is counted."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._on_expiry: Callable[[], None] | None = None
        self._cpu_time: Callable[[], float] = float
        self._remaining = 0.0
        self._since = self._cpu_since = self._paused_at = 0.0
        self._waits = 0
        self.waited = 0.0

    def set(
        self, seconds: float, on_expiry: Callable[[], None], cpu_time: Callable[[], float]
    ) -> None:
        self.clear()
        self._remaining, self._on_expiry, self._cpu_time = seconds, on_expiry, cpu_time
        self._run()

    def clear(self) -> None:
        self._halt()
        self._on_expiry = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._halt()
        if not self._waits:
            self._paused_at = self._loop.time()
        self._waits += 1
        self._run()
        try:
            yield
        finally:
            self._halt()
            self._waits -= 1
            if not self._waits:
                self.waited += self._loop.time() - self._paused_at
            self._run()

    def _run(self) -> None:
        if self._on_expiry:
            self._since, delay = self._loop.time(), self._remaining
            if self._waits:
                self._cpu_since, delay = self._cpu_time(), min(delay, _SAMPLE_SECONDS)
            self._timer = self._loop.call_later(max(delay, 0.001), self._check)

    def _halt(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            spent = self._loop.time() - self._since
            if self._waits:
                # One thread may stand at the prompt while another runs on.
                spent = min(spent, max(0.0, self._cpu_time() - self._cpu_since))
            self._remaining -= spent
            if self._remaining <= 0:
                self._loop.call_soon(self._expire)

    def _check(self) -> None:
        self._halt()
        self._run()

    def _expire(self) -> None:
        if (on_expiry := self._on_expiry) and self._remaining <= 0:
            self.clear()
            on_expiry()


class Quota:
    """Counts a cell's output against `max-output`."""

    def __init__(self, limit: int, on_first_cut: Callable[[str], None]) -> None:
        """`on_first_cut` gets the rule to offer."""
        self.shown = 0
        self.cut = 0
        self.longest_error = max(limit, _SPARE_ERROR_BYTES)
        self._limit = limit
        self._text_messages = 0
        self._spare = _SPARE_ERROR_BYTES
        self._on_first_cut = on_first_cut

    @property
    def _room(self) -> int:
        return 0 if self.cut else self._limit - self.shown

    def admit(self, size: int, *, is_error: bool = False) -> bool:
        if is_error and size <= self._spare:
            self._spare -= size
        elif size <= self._room:
            self.shown += size
        else:
            self._cut(size)
            return False
        return True

    def admit_text(self, text: str, show: Callable[[str], None]) -> None:
        """Show as much of the text as fits."""
        size = len(text) if text.isascii() else len(text.encode("utf-8", "replace"))
        room = self._room
        if size > room:
            text = text[:room].encode("utf-8", "replace")[:room].decode("utf-8", "ignore")
        self.shown += min(size, room)
        if text:
            show(text)
        if size > room:
            self._cut(size - room)

    def count_text_message(self) -> None:
        self._text_messages += 1
        if self._text_messages > FREE_TEXT_MESSAGES and not self.cut:
            self.admit(_ENVELOPE_BYTES)

    def _cut(self, size: int) -> None:
        is_first = not self.cut
        self.cut += size
        if is_first:
            self._on_first_cut(_doubled("max-output", self._limit))
