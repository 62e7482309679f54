"""Comms that the filter withheld, kept so that accepting opens them with no rerun."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from pysb_kernel.output.filter import Withheld
from pysb_kernel.output.review import TRUSTED, is_strings
from pysb_kernel.policy.profile import Profile
from pysb_kernel.session.requests import Requester
from pysb_kernel.wire.frames import Buffer, Message

MAX_COMMS = 10_000
MAX_BYTES = 100 * 10**6

_PREFIX = "IPY_MODEL_"
# anywidget names a child in the second way.
_REFERENCE = re.compile(rf'"(?:{_PREFIX}|anywidget:)([^"\\]{{1,128}})"')
_MAX_BOXES, _MAX_BOX_BYTES = 1000, 50_000
_MESSAGE_BYTES = 500  # What keeping one costs beyond its own size.


@dataclass(frozen=True)
class CommMessage:
    kind: str
    content: Message
    metadata: Message
    buffers: Sequence[Buffer]
    size: int
    requester: Requester  # The worker's choice.
    cell: Requester  # The request that was running when it came.
    profile: Profile

    @property
    def comm_id(self) -> str:
        return str(self.content["comm_id"])

    @property
    def state(self) -> Message:
        match self.content.get("data"):
            case {"state": dict(state)}:
                return state
        return {}

    def references(self) -> list[str]:
        return _REFERENCE.findall(json.dumps(self.content.get("data")))


@dataclass(eq=False)
class Ticket:
    """Stands for one opening of a comm, without keeping its messages."""

    comm_id: str
    is_lost: bool = False  # It gave way to newer ones.


@dataclass(eq=False)
class KeptComm:
    opening: CommMessage
    part: Withheld
    ticket: Ticket
    later: dict[object, CommMessage] = field(default_factory=dict)


class KeptComms:
    """One for each worker. `emit` filters a message at a level, and sends what is left."""

    def __init__(self, emit: Callable[[CommMessage, str], None]) -> None:
        self._emit = emit
        self._kept: dict[str, KeptComm] = {}  # oldest first
        self._bytes = 0
        self._boxes: dict[str, CommMessage] = {}  # The updates that give boxes their children back.
        self._granted: dict[str, set[str]] = {}  # by the name of the profile

    def get(self, comm_id: object) -> KeptComm | None:
        return self._kept.get(comm_id) if isinstance(comm_id, str) else None

    def granted(self, profile: Profile) -> Collection[str]:
        """The comms that a person let open, and that this profile may therefore go on using."""
        return self._granted.get(profile.name, ())

    def keep(self, opening: CommMessage, part: Withheld) -> KeptComm:
        """One that is made of withheld widgets shares their denial."""
        parts = (kept.part for name in opening.references() if (kept := self.get(name)))
        shared = next((each for each in parts if each.rule == part.rule), part)
        self.forget(opening.comm_id)
        kept = KeptComm(_owned(opening), shared, Ticket(opening.comm_id))
        self._kept[opening.comm_id] = kept
        self._grow(opening.size + _MESSAGE_BYTES)
        return kept

    def add(self, kept: KeptComm, message: CommMessage) -> None:
        if message.kind == "comm_close":
            self.forget(message.comm_id)
            return
        # An update makes an earlier one of the same traits needless.
        key = (message.profile.name, *sorted(message.state)) if message.state else object()
        if replaced := kept.later.pop(key, None):
            self._bytes -= replaced.size + _MESSAGE_BYTES
        kept.later[key] = _owned(message)
        self._grow(message.size + _MESSAGE_BYTES)

    def note_children(self, message: CommMessage) -> None:
        """The filter takes a withheld widget out of its box."""
        children = message.state.get("children")
        if message.kind == "comm_close" or children is not None:
            self._boxes.pop(message.comm_id, None)
        if self._kept and children and is_strings(children):
            names = [child.removeprefix(_PREFIX) for child in children]
            fits = len(self._boxes) < _MAX_BOXES and sum(map(len, children)) <= _MAX_BOX_BYTES
            if fits and any(map(self.get, names)):
                data = {"method": "update", "state": {"children": children}, "buffer_paths": []}
                content = {"comm_id": message.comm_id, "data": data}
                update = replace(message, kind="comm_msg", content=content, metadata={}, buffers=())
                self._boxes[message.comm_id] = update

    def forget(self, comm_id: str) -> None:
        if kept := self._kept.pop(comm_id, None):
            messages = (kept.opening, *kept.later.values())
            self._bytes -= sum(message.size + _MESSAGE_BYTES for message in messages)

    def release(self, tickets: Sequence[Ticket], level: str) -> bool:
        """Open these at `level`, with the withheld widgets that they are made of.

        Return False if any of them was lost.
        """
        wanted = set(tickets)
        found = self._with_parts([kept for kept in self._kept.values() if kept.ticket in wanted])
        for kept in found:
            self.forget(kept.opening.comm_id)
            self._emit(kept.opening, level)
            if level == TRUSTED:
                self._granted.setdefault(kept.opening.profile.name, set()).add(kept.opening.comm_id)
        for kept in found:
            for message in kept.later.values():
                # Accepting speaks for the cell that made the widget, not for those that followed.
                is_own = message.cell is kept.opening.cell
                self._emit(message, level if is_own else message.profile.outputs)
        opened = {kept.opening.comm_id for kept in found}
        for update in list(self._boxes.values()):
            if not opened.isdisjoint(update.references()):
                self._emit(update, update.profile.outputs)
        return not any(ticket.is_lost for ticket in tickets)

    def _with_parts(self, comms: Sequence[KeptComm]) -> list[KeptComm]:
        """In the order in which they were opened, since each may name earlier ones."""
        waiting, found = list(comms), set()
        while waiting:
            kept = waiting.pop()
            if kept in found:
                continue
            found.add(kept)
            for message in (kept.opening, *kept.later.values()):
                parts = filter(None, map(self.get, message.references()))
                profile = kept.opening.profile.name
                if message.profile.name == profile:
                    waiting += [part for part in parts if part.opening.profile.name == profile]
        return [kept for kept in self._kept.values() if kept in found]

    def _grow(self, size: int) -> None:
        self._bytes += size
        while len(self._kept) > MAX_COMMS or self._bytes > MAX_BYTES:
            oldest = next(iter(self._kept.values())).ticket
            oldest.is_lost = True
            self.forget(oldest.comm_id)


def _owned(message: CommMessage) -> CommMessage:
    return replace(message, buffers=[bytes(buffer) for buffer in message.buffers])
