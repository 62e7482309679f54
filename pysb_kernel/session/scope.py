"""A stretch of a worker's time under one profile: a request, or the wait between two."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from pysb_kernel.output.filter import Withheld
from pysb_kernel.policy.denial import Denial, Refusal, refusal
from pysb_kernel.policy.profile import DEFAULT_LIMITS, Profile
from pysb_kernel.session.approvals import CellKey, DenialRecord
from pysb_kernel.session.limits import Deadline, Quota
from pysb_kernel.session.requests import DENIAL_MIME_TYPE, Requester
from pysb_kernel.session.services import Services, Tasks
from pysb_kernel.session.withheld import KeptDisplay
from pysb_kernel.wire.frames import Message

MAX_DENIALS = 200
MAX_SCRIPT_DENIALS = 10  # The last of them stands for all further outputs with script.

Locate = Callable[[], Awaitable[int | None]]
#: Gives a profile as it stands now, which an acceptance or an edit of the file changes.
Resolve = Callable[[], Profile]


@dataclass(frozen=True)
class Purpose:
    cell: CellKey | None = None
    count: int | None = None  # the cell's number, if its own code runs in this scope
    line_offset: int = 0
    pin: str | None = None  # the profile that the cell's text narrowed
    stays_awake: bool = False  # A worker that is due to be suspended afterwards may wait a moment.
    is_rest: bool = False  # the wait between two requests
    is_quiet: bool = False  # It shows no denial, and asks nobody.


@dataclass
class Denials:
    records: dict[tuple[object, ...], DenialRecord] = field(default_factory=dict)
    unlisted: int = 0  # those beyond `MAX_DENIALS`
    cleared: set[str] = field(default_factory=set)  # ids whose output the cell has cleared
    scripts: int = 0  # outputs with script since it last did so

    @property
    def standing(self) -> list[Denial]:
        return [record.denial for record in self.records.values() if not record.let_through]

    @property
    def spent_budget(self) -> Denial | None:
        spent = [denial for denial in self.standing if denial.kind == "budget"]
        # Cut output is the lesser news: the cell went on.
        return min(spent, key=lambda denial: denial.target == "max-output", default=None)


class Questions(Tasks):
    """The tasks that answer what the worker has asked."""

    held_bytes = 0


class ProfileScope:
    def __init__(
        self, services: Services, requester: Requester, resolve: Resolve, purpose: Purpose
    ) -> None:
        self.services = services
        self.requester = requester
        self.resolve = resolve
        self.purpose = purpose
        self.profile = resolve()
        self.deadline = Deadline()
        self.quota = Quota(self.profile.limits.output or DEFAULT_LIMITS.output or 0, self._on_cut)
        self.denials = Denials()
        self.questions = Questions()
        self.flush_text: Callable[[], None] = lambda: None  # keeps our words in their place
        self.shown_error: str | None = None
        self._finished = False
        self._waiting: set[asyncio.Task[object]] = set()

    def deny(self, kind: str, action: str, target: str, rule: str | None, detail: str = "") -> None:
        """Record a refusal of the host's own, which nobody can lift in mid-cell."""
        refused = refusal(self.profile.name, kind, action, target, rule, layer="os", detail=detail)
        if _key(refused) not in self.denials.records and (record := self._open(refused)):
            self._show(record)

    def deny_parts(
        self, display: KeptDisplay, parts: Sequence[Withheld], replaced: KeptDisplay | None = None
    ) -> None:
        """Record what a display lacks, so that accepting any of these denials shows it."""
        earlier = replaced.records if replaced and replaced.scope is self else {}
        for part in parts:
            if part.rule is None:
                self.deny("output", "display", part.target, None, part.detail)
            elif (
                record := display.records.get(part) or earlier.get(part) or self._record_part(part)
            ):
                display.records[part] = record

    def _record_part(self, part: Withheld) -> DenialRecord | None:
        """Each output with script has a denial of its own. Other repeats share one."""
        target, rule, detail = part
        refused = refusal(
            self.profile.name, "output", "display", target, rule, layer="os", detail=detail
        )
        key: tuple[object, ...] = part
        if rule == "outputs=scripts":
            self.denials.scripts += 1
            key = (*part, min(self.denials.scripts, MAX_SCRIPT_DENIALS))
        if (known := self.denials.records.get(key)) and not known.scope:
            known.denial = replace(known.denial, count=known.denial.count + 1)
            return known
        if known:  # Accepting it once did not cover outputs that were yet to come.
            self.denials.records[known.denial.id,] = self.denials.records.pop(key)
        if record := self._open(refused, key):
            record.has_display = True
            self._show(record)
        return record

    async def judge(
        self, refusals: Sequence[Refusal], *, held: bool, locate: Locate | None = None
    ) -> bool:
        """Record the refusals. Return True if learning or a person lets all of them through."""
        approvals = self.services.approvals
        if held and not self.purpose.is_quiet and approvals.learn(self.profile, refusals):
            return True
        may_ask = held and self.profile.on_denial == "ask" and not self.purpose.is_quiet
        task = asyncio.current_task()
        assert task
        if may_ask:
            self._waiting.add(task)  # Already now: an interrupt may come before the question.
        waiting: list[DenialRecord] = []
        try:
            records = [await self._record_refusal(refused, may_ask, locate) for refused in refusals]
            waiting = [record for record in records if record and record.verdict]
            return len(waiting) == len(records) and await self._wait_for_person(waiting)
        finally:
            self._waiting.discard(task)
            for record in waiting:
                approvals.release(record, allowed=False)

    async def _record_refusal(
        self, refused: Refusal, may_ask: bool, locate: Locate | None
    ) -> DenialRecord | None:
        key = _key(refused)
        if (known := self.denials.records.get(key)) and not known.let_through:
            known.denial = replace(known.denial, count=known.denial.count + 1)
            return known
        record = self._open(refused)
        if record is None:
            return None
        try:
            line = await locate() if locate and not self.purpose.is_quiet else refused.line
            if line is not None:
                record.denial = replace(record.denial, line=line + self.purpose.line_offset)
            if may_ask and self.requester.ask and not self._finished:
                self.services.approvals.hold(record, self.profile)
        finally:
            self._show(record)
        return record

    async def _wait_for_person(self, records: Sequence[DenialRecord]) -> bool:
        with self.deadline.paused():
            for record in records:
                if not await self.services.approvals.decide(record, self.requester.ask, self.say):
                    return False
        return True

    def stop_waiting(self) -> None:
        """End each wait for a person or a tool, as an interrupt does."""
        for task in self._waiting:
            task.cancel()
        self.questions.cancel()

    def finish(self) -> None:
        """The profile is about to change, so nothing may stay held under this one."""
        self._finished = True
        self.deadline.clear()
        for record in self.denials.records.values():
            self.services.approvals.release(record, allowed=False)
        self.questions.cancel()

    def report_losses(self) -> None:
        """Say what the cell's output does not show."""
        for denial in self.denials.standing:
            if denial.id in self.denials.cleared:
                self._display(denial)
        if unlisted := self.denials.unlisted:
            self.say(f"{unlisted:,} more denials are not listed; the limit is {MAX_DENIALS}.")
        if self.quota.cut:
            self.say(f"Output was cut: {self.quota.cut:,} bytes are not shown (max-output).")

    def say(self, text: str) -> None:
        self.flush_text()
        self.requester.publish("stream", {"name": "stderr", "text": f"{text}\n"}, {}, ())

    def note_output(self, kind: str, content: Message) -> None:
        if kind == "error":
            self.shown_error = content.get("ename")
        elif kind == "clear_output":
            self.denials.cleared = {record.denial.id for record in self.denials.records.values()}
            self.denials.scripts = 0
        elif kind == "execute_result" and self.purpose.count is not None:
            content["execution_count"] = self.purpose.count

    def _open(self, refused: Refusal, key: tuple[object, ...] = ()) -> DenialRecord | None:
        # What ended the cell is listed whatever came before it.
        ended_cell = refused.kind == "budget" and refused.layer == "os"
        if len(self.denials.records) >= MAX_DENIALS and not ended_cell:
            self.denials.unlisted += 1
            return None
        record = self.services.approvals.open(refused, self.profile, self.purpose.cell)
        self.denials.records[key or _key(refused)] = record
        return record

    def _show(self, record: DenialRecord) -> None:
        self.services.approvals.announce(record)
        if not self.purpose.is_quiet:
            self._display(record.denial)

    def _display(self, denial: Denial) -> None:
        self.flush_text()
        data = {DENIAL_MIME_TYPE: denial.to_json(), "text/plain": denial.message}
        self.requester.publish(
            "display_data", {"data": data, "metadata": {}, "transient": {}}, {}, ()
        )

    def _on_cut(self, rule: str) -> None:
        self.deny("budget", "exceed", "max-output", rule)


def _key(refused: Refusal) -> tuple[object, ...]:
    return refused.kind, refused.action, refused.target, refused.line
