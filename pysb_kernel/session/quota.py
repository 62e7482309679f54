"""Counts a cell's output against `max-output`."""

from collections.abc import Callable

# A cell whose output was cut may still say why it failed.
_SPARE_ERROR_BYTES = 2**16
# A message waits in the host for a slow client, at a cost far above that of one flushed byte.
FREE_TEXT_MESSAGES, _ENVELOPE_BYTES = 100_000, 256


class Quota:
    def __init__(self, limit: int, on_first_cut: Callable[[], None]) -> None:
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
            self._on_first_cut()
