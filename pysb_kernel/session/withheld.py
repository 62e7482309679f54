"""Displays that the filter cut down, kept so that accepting shows them with no rerun."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pysb_kernel.output.bundles import HOST_ID_PREFIX, WITHHELD_MARK
from pysb_kernel.output.filter import OutputFilter, Withheld
from pysb_kernel.output.review import LEVELS
from pysb_kernel.wire.frames import Message

if TYPE_CHECKING:
    from pysb_kernel.session.approvals import DenialRecord
    from pysb_kernel.session.requests import Publish
    from pysb_kernel.session.scope import ProfileScope

MAX_KEPT = 100
MAX_KEPT_BYTES = 100 * 10**6
_LIMIT = f"The kernel keeps the latest {MAX_KEPT}, up to {MAX_KEPT_BYTES // 10**6} MB in all."
GONE = (
    f"That withheld output was cleared or replaced, or is no longer kept. {_LIMIT} "
    "Accept the rule for the session, and run the cell again."
)
_SOME_GONE = f"Some withheld outputs are no longer kept. {_LIMIT} Run the cell again to see them."


@dataclass(eq=False)
class KeptDisplay:
    source: str  # As JSON, so that its length is what it costs.
    level: str  # at which it is shown now
    publish: Publish
    scope: ProfileScope
    display_id: str | int
    mark: str
    cases: dict[Withheld, DenialRecord] = field(
        default_factory=dict
    )  # the denials that wait to show it

    @classmethod
    def of(
        cls, content: Message, own_id: str | int | None, publish: Publish, scope: ProfileScope
    ) -> KeptDisplay:
        """It keeps the cell's own display id, if it has one, so that the cell's updates work."""
        source = json.dumps({key: content.get(key) for key in ("data", "metadata")})
        mark = HOST_ID_PREFIX + os.urandom(12).hex()
        return cls(
            source,
            scope.profile.outputs,
            publish,
            scope,
            mark if own_id is None else own_id,
            mark,
        )

    def marked(self, shown: Message | None) -> Message:
        """What to publish. If nothing may be shown, an empty display holds the place."""
        shown = shown or {"data": {}, "metadata": {}}
        mark = {WITHHELD_MARK: {"id": self.mark, "level": self.level}}
        transient = {"display_id": self.display_id}
        return shown | {"metadata": shown["metadata"] | mark, "transient": transient}


class KeptDisplays:
    """One for each session, since a display id means the same in all of its workers."""

    def __init__(self) -> None:
        self._kept: dict[str, KeptDisplay] = {}  # by display id, oldest first

    def add(self, display: KeptDisplay) -> None:
        if len(display.source) > MAX_KEPT_BYTES:
            _lose(display)
            return
        self._kept[str(display.display_id)] = display
        size = sum(len(kept.source) for kept in self._kept.values())
        while len(self._kept) > MAX_KEPT or size > MAX_KEPT_BYTES:
            oldest = self._kept.pop(next(iter(self._kept)))
            size -= len(oldest.source)
            _lose(oldest)

    def forget(self, display_id: object) -> KeptDisplay | None:
        """A newer display has taken its place, which accepting must not overwrite."""
        return self._kept.pop(str(display_id), None)

    def forget_cleared(self, scope: ProfileScope) -> None:
        self._kept = {key: d for key, d in self._kept.items() if d.scope is not scope}

    def state(self, case: DenialRecord) -> str | None:
        """`kept`, `shown` or `gone`. None if the denial is not of a display that was kept."""
        if not case.has_display:
            return None
        if self._waiting_on(case):
            return "kept"
        return "shown" if case.was_shown else "gone"

    def show(self, case: DenialRecord, level: str, *, whole_cell: bool) -> list[DenialRecord]:
        """Publish the denial's displays at `level`. Return the denials that this settles."""
        displays = self._waiting_on(case)
        if displays and case.lost_display:
            displays[0].scope.say(_SOME_GONE)
        if whole_cell:
            cells = {display.scope for display in displays}
            displays = [d for d in self._kept.values() if d.scope in cells]
        covered = [each for display in displays for each in self._show(display, level)]
        settled = [each for each in covered if not self._waiting_on(each)]
        for each in settled:
            each.was_shown = True
        return settled

    def _waiting_on(self, case: DenialRecord) -> list[KeptDisplay]:
        return [d for d in self._kept.values() if any(case is c for c in d.cases.values())]

    def _show(self, display: KeptDisplay, level: str) -> list[DenialRecord]:
        rules = [f"outputs={lower}" for lower in LEVELS[: LEVELS.index(level) + 1]]
        covered = [display.cases.pop(part) for part in list(display.cases) if part.rule in rules]
        if covered:
            display.level = level
            filtered = OutputFilter().message(level, "display_data", json.loads(display.source))
            display.publish("update_display_data", display.marked(filtered.content), {}, ())
            # What a higher level would add may only now come to light, as script does after `text`.
            display.scope.deny_parts(display, filtered.withheld)
            if not display.cases:
                self.forget(display.display_id)
        return covered


def _lose(display: KeptDisplay) -> None:
    for case in display.cases.values():
        case.lost_display = True
