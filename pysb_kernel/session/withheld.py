"""Displays that the filter cut down, kept so that accepting shows them with no rerun."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from pysb_kernel.output.bundles import HOST_ID_PREFIX, WITHHELD_MARK
from pysb_kernel.output.filter import OutputFilter, Withheld
from pysb_kernel.output.review import LEVELS, as_one
from pysb_kernel.policy.profile import Profile
from pysb_kernel.session.requests import Publish
from pysb_kernel.wire.frames import Message

MAX_KEPT = 100
_MAX_ID_LENGTH = 256
MAX_KEPT_BYTES = 100 * 10**6
_LIMIT = f"The kernel keeps the latest {MAX_KEPT}, up to {MAX_KEPT_BYTES // 10**6} MB in all."
GONE = (
    f"That withheld output was cleared or replaced, or is no longer kept. {_LIMIT} "
    "Accept the rule for the session, and run the cell again."
)
_SOME_GONE = f"Some withheld outputs are no longer kept. {_LIMIT} Run the cell again to see them."


@dataclass(eq=False, kw_only=True)
class DisplayStatus:
    """The part of a denial's record that tells of the displays which wait for its acceptance."""

    has_display: bool = False
    was_shown: bool = False
    lost_display: bool = False  # One of them gave way to newer ones.


class Scope(Protocol):
    """Where a display was made."""

    profile: Profile

    def say(self, text: str) -> None: ...
    def deny_parts(self, display: KeptDisplay, parts: Sequence[Withheld]) -> None: ...


@dataclass(eq=False)
class KeptDisplay:
    source: (
        str  # As JSON, so that its length is what it costs. Empty for a comm, which has no place.
    )
    level: str  # at which it is shown now
    publish: Publish
    scope: Scope
    filter: OutputFilter
    display_id: str | int
    mark: str
    # Sends what the display needs in the page, given the level: its widget, or its library.
    prepare: Callable[[str], None] = lambda level: None
    # The denials that wait to show it.
    records: dict[Withheld, DisplayStatus] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        content: Message | None,
        own_id: str | int | None,
        publish: Publish,
        scope: Scope,
        filter: OutputFilter,
    ) -> KeptDisplay:
        """It keeps the cell's own display id, if it has one, so that the cell's updates work."""
        source = json.dumps({k: content.get(k) for k in ("data", "metadata")}) if content else ""
        mark = HOST_ID_PREFIX + os.urandom(12).hex()
        display_id = mark if own_id is None else own_id
        return cls(source, scope.profile.outputs, publish, scope, filter, display_id, mark)

    def show(self, level: str) -> Sequence[Withheld]:
        """Publish it in its place, and return what it still lacks."""
        self.level = level
        self.prepare(level)
        if not self.source:
            return ()
        filtered = self.filter.message(level, "display_data", json.loads(self.source))
        self.publish("update_display_data", self.marked(filtered.content), {}, ())
        return as_one(filtered.withheld)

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
        if len(display.source) > MAX_KEPT_BYTES or len(str(display.display_id)) > _MAX_ID_LENGTH:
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

    def forget_cleared(self, scope: Scope) -> None:
        self._kept = {k: d for k, d in self._kept.items() if d.scope is not scope or not d.source}

    def holds(self, display: KeptDisplay) -> bool:
        return self._kept.get(str(display.display_id)) is display

    def state(self, record: DisplayStatus) -> str | None:
        """`kept`, `shown` or `gone`. None if the denial is not of a display that was kept."""
        if not record.has_display:
            return None
        if self._waiting_on(record):
            return "kept"
        return "shown" if record.was_shown else "gone"

    def show(self, record: DisplayStatus, level: str, *, whole_cell: bool) -> list[DisplayStatus]:
        """Publish the denial's displays at `level`. Return the denials that this settles."""
        displays = self._waiting_on(record)
        if displays and record.lost_display:
            displays[0].scope.say(_SOME_GONE)
        if whole_cell:
            cells = {display.scope for display in displays}
            displays = [d for d in self._kept.values() if d.scope in cells]
        covered = [each for display in displays for each in self._show(display, level)]
        settled = [each for each in covered if not self._waiting_on(each)]
        for each in settled:
            each.was_shown = True
        return settled

    def _waiting_on(self, record: DisplayStatus) -> list[KeptDisplay]:
        return [d for d in self._kept.values() if record in d.records.values()]

    def _show(self, display: KeptDisplay, level: str) -> list[DisplayStatus]:
        rules = [f"outputs={lower}" for lower in LEVELS[: LEVELS.index(level) + 1]]
        covered = [
            display.records.pop(part) for part in list(display.records) if part.rule in rules
        ]
        if covered:
            # What a higher level would add may only now come to light, as script does after `text`.
            display.scope.deny_parts(display, display.show(level))
            if not display.records:
                self.forget(display.display_id)
        return covered


def _lose(display: KeptDisplay) -> None:
    for record in display.records.values():
        record.lost_display = True
