"""A stretch of a worker's time under one profile: a request, or the wait between two."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from pysb_kernel.output.bundles import HOST_ID_PREFIX
from pysb_kernel.output.filter import Withheld
from pysb_kernel.policy.choice import is_asked_by
from pysb_kernel.policy.denial import Denial, Refusal, refusal
from pysb_kernel.policy.errors import RuleRefused
from pysb_kernel.policy.profile import DEFAULT_LIMITS, Profile
from pysb_kernel.session.approvals import answered_elsewhere
from pysb_kernel.session.denial_record import CellKey, DenialRecord, Run
from pysb_kernel.session.failures import EXPECTED
from pysb_kernel.session.limits import Deadline, Quota
from pysb_kernel.session.requests import DENIAL_MIME_TYPE, Requester
from pysb_kernel.session.services import Services, Tasks
from pysb_kernel.session.withheld import KeptDisplay
from pysb_kernel.wire.frames import Message

MAX_DENIALS = 200
MAX_SCRIPT_DENIALS = 10  # The last of them stands for all further outputs with script.
MAX_OTHERS = 5
#: From this count on, the cell's output says how often a call was refused.
MANY_TIMES = 100
_UNDEFINED_NAME = re.compile(r"name '(\w{1,100})' is not defined")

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
    own_limits: frozenset[str] = frozenset()  # the keys that no rule raises: the cell set them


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
        self._resolve = resolve
        self.purpose = purpose
        self.profile = resolve()
        self.run = Run()
        self.requester = requester
        self.deadline = Deadline()
        self.quota = Quota(self.profile.limits.output or DEFAULT_LIMITS.output or 0, self._on_cut)
        self.denials = Denials()
        self.questions = Questions()
        self.effects: list[str] = []  # what the host did for the cell, and no undo takes back
        self.flush_text: Callable[[], None] = lambda: None  # keeps our words in their place
        self.shown_error: str | None = None
        self._waiting: set[asyncio.Task[object]] = set()

    @property
    def requester(self) -> Requester:
        return self._requester

    @requester.setter
    def requester(self, requester: Requester) -> None:
        self._requester, person, run = requester, requester.person, self.run
        run.has_choices = person and requester.ask is answered_elsewhere
        # Under `on-denial: ask`, a function that answers may be a program's own policy.
        run.is_attended = run.has_choices or (person and self.profile.on_denial != "ask")
        self.services.approvals.has_met_a_person |= person

    def resolve(self) -> Profile:
        """The profile as it stands now, with what was accepted for this run."""
        profile = self._resolve()
        if self.run.once:
            with suppress(RuleRefused):  # The file has changed since, and no longer admits them.
                return self.services.resolver.widen(profile, self.run.once)
        return profile

    @property
    def may_ask(self) -> bool:
        """Whether a refused call would now wait for an answer."""
        is_heard = self.requester.ask and not (self.purpose.is_quiet or self.run.finished)
        return bool(is_heard) and self.profile.asks(person=self.requester.person)

    def deny(self, kind: str, action: str, target: str, rule: str | None, detail: str = "") -> None:
        """Record a refusal of the host's own, which nobody can lift in mid-cell."""
        refused = refusal(self.profile.name, kind, action, target, rule, layer="os", detail=detail)
        known = self.denials.records.get(_key(refused))
        if (not known or known.let_through) and (record := self._open(refused)):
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
        may_ask = held and self.may_ask
        task = asyncio.current_task()
        assert task
        if may_ask:
            self._waiting.add(task)  # Already now: an interrupt may come before the question.
        try:
            while refusals := [r for r in refusals if not (held and self._was_just_allowed(r))]:
                records = await self._put(refusals, may_ask, locate)
                if records is None:
                    return False
                # Whoever shared a question that got a narrower answer asks again.
                pairs = zip(records, refusals, strict=True)
                refusals = [one for record, one in pairs if not self._is_answered(record, one)]
            return True
        finally:
            self._waiting.discard(task)

    async def _put(
        self, refusals: Sequence[Refusal], may_ask: bool, locate: Locate | None
    ) -> list[DenialRecord] | None:
        """Show the refusals, and wait for a person. Return their records if all were allowed."""
        approvals = self.services.approvals
        records: list[DenialRecord] = []
        opened: list[DenialRecord] = []
        try:
            for refused in refusals:
                if record := self.record_of(refused):
                    self.count(record, refused.target)
                elif record := self._open(refused):
                    opened.append(record)
                    if may_ask:  # At once, so that the calls that follow can wait with it.
                        approvals.hold(record)
                else:
                    continue
                record.callers += 1
                records.append(record)
            await self._show_with_lines(opened, locate)
            if not may_ask or len(records) < len(refusals):
                return None
            if not all(record.verdict or record.let_through for record in records):
                return None
            with self.deadline.paused():
                for record in records:
                    if not await approvals.decide(record, self.requester.ask, self.say):
                        return None
            return records
        finally:
            for record in records:
                record.callers -= 1
                if not record.callers:
                    approvals.release(record, allowed=False)

    async def _show_with_lines(self, records: list[DenialRecord], locate: Locate | None) -> None:
        found = None
        try:
            if records and locate and not self.purpose.is_quiet:
                found = await locate()
        finally:
            for record in records:
                if (line := record.denial.line if found is None else found) is not None:
                    record.denial = replace(record.denial, line=line + self.purpose.line_offset)
                self._show(record)

    def record_of(self, refused: Refusal) -> DenialRecord | None:
        """The denial into which this one is folded: the same, or one whose question covers it."""
        if (known := self.denials.records.get(_key(refused))) and not known.let_through:
            return known
        if self.run.has_choices and refused.layer == "os" and not refused.notice:
            for record in self.denials.records.values():
                is_unsettled = record.verdict or not (record.let_through or record.scope)
                is_like = is_unsettled and not record.denial.notice
                if is_like and is_asked_by(record.question, refused):
                    return record
        return None

    def count(self, record: DenialRecord | None, target: str | None, times: int = 1) -> None:
        if record is None:
            self.denials.unlisted += times
            return
        record.denial = replace(record.denial, count=record.denial.count + times)
        is_new = target and target not in (record.denial.target, *record.others)
        if target and is_new and len(record.others) < MAX_OTHERS:
            record.others.append(target)
            self.services.notify({"event": "changed"})

    def _is_answered(self, record: DenialRecord, refused: Refusal) -> bool:
        if (record.denial.rule, record.denial.target) == (refused.rule, refused.target):
            return True
        rules = record.accepted.rules if record.accepted else ()
        if self.services.approvals.offers.allows(record, rules, refused):
            return True
        record.denial = replace(record.denial, count=record.denial.count - 1)
        record.others = [target for target in record.others if target != refused.target]
        return False

    def _was_just_allowed(self, refused: Refusal) -> bool:
        """A call may be refused just before an accepted rule reaches the broker."""
        if refused.kind not in ("file", "net", "exec"):
            return False
        resolver, approvals = self.services.resolver, self.services.approvals
        for record in self.denials.records.values():
            if record.accepted and approvals.offers.allows(record, record.accepted.rules, refused):
                with suppress(RuleRefused, *EXPECTED):
                    profile = self.resolve()
                    if resolver.widen(profile, record.accepted.rules) is profile:
                        return True
        return False

    def stop_waiting(self) -> None:
        """End each wait for a person or a tool, as an interrupt does."""
        for task in self._waiting:
            task.cancel()
        self.questions.cancel()

    def finish(self) -> None:
        """The profile is about to change, so nothing may stay held under this one."""
        if self.run.has_choices and self.denials.records and not self.run.finished:
            self.services.notify({"event": "changed"})
        self.run.finished = True
        self.deadline.clear()
        for record in self.denials.records.values():
            self.services.approvals.release(record, allowed=False)
        self.questions.cancel()

    def report_losses(self) -> None:
        """Say what the cell's output does not show."""
        for denial in self.denials.standing:
            if denial.id in self.denials.cleared:
                self._display(denial)
            if denial.count >= MANY_TIMES and denial.kind != "output":
                self.say(f"{denial.count:,} calls like this were refused: {denial.message}")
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
            self._say_how_to_pass_a_name(content)
        elif kind == "clear_output":
            self.denials.cleared = {record.denial.id for record in self.denials.records.values()}
            self.denials.scripts = 0
        elif kind == "execute_result" and self.purpose.count is not None:
            content["execution_count"] = self.purpose.count

    def _say_how_to_pass_a_name(self, error: Message) -> None:
        name, lines = self.profile.name, error.get("traceback")
        is_apart = self.profile.state == "private" and self.purpose.count and not self.purpose.pin
        if is_apart and error.get("ename") == "NameError" and isinstance(lines, list):
            missing = _UNDEFINED_NAME.match(str(error.get("evalue")))
            if missing and name != self.services.resolver.default().name:
                lines.append(
                    f'Profile "{name}" does not see the notebook\'s variables. To pass this one, '
                    f"add in={missing[1]} to the first line: %%sandbox {name} in={missing[1]}"
                )

    def _open(self, refused: Refusal, key: tuple[object, ...] = ()) -> DenialRecord | None:
        # What ended the cell is listed whatever came before it.
        ended_cell = refused.kind == "budget" and refused.layer == "os"
        records = self.denials.records
        if len(records) >= MAX_DENIALS:
            self.denials.records = {k: one for k, one in records.items() if not one.let_through}
        if len(self.denials.records) >= MAX_DENIALS and not ended_cell:
            self.denials.unlisted += 1
            return None
        if refused.kind == "budget" and refused.target in self.purpose.own_limits:
            name, detail = self.profile.name, "The cell's first line sets this limit"
            refused = refusal(
                name, "budget", refused.action, refused.target, None, layer="os", detail=detail
            )
        record = self.services.approvals.open(refused, self.profile, self.purpose.cell, self.run)
        self.denials.records[key or _key(refused)] = record
        return record

    def _show(self, record: DenialRecord) -> None:
        self.services.approvals.announce(record)
        if not self.purpose.is_quiet:
            self._display(record.denial)

    def _display(self, denial: Denial) -> None:
        self.flush_text()
        data = {DENIAL_MIME_TYPE: denial.to_json(), "text/plain": denial.message}
        # By this, an answer at a prompt replaces the text.
        transient = {"display_id": HOST_ID_PREFIX + denial.id} if self.run.has_choices else {}
        self.requester.publish(
            "display_data", {"data": data, "metadata": {}, "transient": transient}, {}, ()
        )

    def _on_cut(self, rule: str) -> None:
        self.deny("budget", "exceed", "max-output", rule)


def _key(refused: Refusal) -> tuple[object, ...]:
    return refused.kind, refused.action, refused.target, refused.line
