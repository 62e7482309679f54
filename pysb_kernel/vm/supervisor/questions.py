"""The refusals that the host has been shown and has not yet answered."""

from collections.abc import Callable
from itertools import count

from pysb_kernel.broker.probes import is_harmless_probe
from pysb_kernel.policy.denial import Refusal
from pysb_kernel.vm.supervisor import claims
from pysb_kernel.vm.supervisor.view import View
from pysb_kernel.wire.frames import FrameError, Message

MAX_OPEN_QUESTIONS = 8192


class Questions:
    """The guest numbers its own from 1. Those of the file service count down from -1."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._own_numbers = count(-1, -1)
        self._open: dict[int, Refusal | None] = {}

    def show_own(self, refusal: Refusal) -> None:
        """The access has failed already, so it can only be shown."""
        harmless = is_harmless_probe(refusal.action, refusal.target)
        if not harmless and len(self._open) < MAX_OPEN_QUESTIONS // 2:
            self._show(next(self._own_numbers), refusal, held=False)

    def show_claimed(self, view: View, message: Message) -> None:
        hold = claims.number(message, "hold", 1)
        if hold in self._open or len(self._open) >= MAX_OPEN_QUESTIONS:
            raise FrameError(
                f"it repeated a refusal's number, or has {MAX_OPEN_QUESTIONS:,} waiting"
            )
        refusal = claims.reworded(view, message.get("refusal"))
        may_be_held = refusal.rule is not None and not refusal.notice
        self._show(hold, refusal, held=message.get("held") is True and may_be_held)

    def withdraw(self, hold: int) -> None:
        if hold in self._open:
            self._open[hold] = None
            self._send({"event": "withdrawn", "hold": hold})

    def decide(self, view: View, hold: int, allowed: bool | None) -> bool:
        """Return whether the guest is waiting for this verdict."""
        refusal = self._open.pop(hold, None)
        if allowed and refusal and refusal.kind == "file":
            view.accept(refusal.action, refusal.target)
        return hold > 0

    def _show(self, hold: int, refusal: Refusal, *, held: bool) -> None:
        self._open[hold] = refusal if held else None
        self._send({"event": "refusal", "hold": hold, "refusal": vars(refusal), "held": held})
