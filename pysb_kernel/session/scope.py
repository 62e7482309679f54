"""A stretch of a worker's time under one profile: a request, or the wait between two."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Sequence

from pysb_kernel.output.filter import Withheld
from pysb_kernel.policy.denial import Denial, Refusal, refusal
from pysb_kernel.policy.profile import DEFAULT_LIMITS, Profile
from pysb_kernel.session.approvals import CellKey, DenialRecord
from pysb_kernel.session.budgets import doubled
from pysb_kernel.session.deadline import Deadline
from pysb_kernel.session.quota import Quota
from pysb_kernel.session.requests import DENIAL_MIME_TYPE, Requester
from pysb_kernel.session.services import Services, Tasks
from pysb_kernel.session.withheld import KeptDisplay
from pysb_kernel.wire.frames import Message

MAX_DENIALS = 200
MAX_SCRIPT_DENIALS = 10  # The last of them stands for all further outputs with script.

Locate = Callable[[], Awaitable[int | None]]


class ProfileScope:
    def __init__(
        self,
        services: Services,
        origin: Requester,
        resolve: Callable[[], Profile],
        cell: CellKey | None = None,
        *,
        quiet: bool = False,
    ) -> None:
        """`resolve` gives the profile, anew after each acceptance. `quiet` shows no denial."""
        self.services = services
        self.origin = origin
        self.profile = resolve()
        self.deadline = Deadline()
        self._output_limit = self.profile.limits.output or DEFAULT_LIMITS.output or 0
        self.quota = Quota(self._output_limit, self._output_was_cut)
        self.flush_text: Callable[[], None] = lambda: None  # keeps our words in their place
        self.questions = Tasks()
        self.question_bytes = 0
        self.cell = cell
        self.pin: str | None = None  # the profile that the cell's text narrowed
        self.count: int | None = None  # the cell's number
        self.is_rest = False  # the wait between two requests
        self.line_offset = 0
        self.shown_error: str | None = None
        self.unlisted = 0
        self.resolve = resolve
        self._quiet = quiet
        self._finished = False
        self._cases: dict[tuple[object, ...], DenialRecord] = {}
        self._cleared: set[str] = set()
        self._scripts = 0  # outputs with script since the cell's output was last cleared
        self._waiting: set[asyncio.Task[object]] = set()

    @property
    def denials(self) -> list[Denial]:
        return [case.denial for case in self._cases.values() if not case.let_through]

    @property
    def spent_budget(self) -> Denial | None:
        spent = [denial for denial in self.denials if denial.kind == "budget"]
        # Cut output is the lesser news: the cell went on.
        return min(spent, key=lambda denial: denial.target == "max-output", default=None)

    def deny(self, kind: str, action: str, target: str, rule: str | None, detail: str = "") -> None:
        """Record a refusal of the host's own, which nobody can lift in mid-cell."""
        refused = refusal(self.profile.name, kind, action, target, rule, layer="os", detail=detail)
        if _key(refused) not in self._cases and (case := self._open(refused)):
            self._show(case)

    def deny_parts(
        self, display: KeptDisplay, parts: Sequence[Withheld], replaced: KeptDisplay | None = None
    ) -> None:
        """Record what a display lacks, so that accepting any of these denials shows it."""
        earlier = replaced.cases if replaced and replaced.scope is self else {}
        for part in parts:
            if part.rule is None:
                self.deny("output", "display", part.target, None, part.detail)
            elif case := display.cases.get(part) or earlier.get(part) or self._case_of(part):
                display.cases[part] = case

    def _case_of(self, part: Withheld) -> DenialRecord | None:
        """Each output with script has a denial of its own. Other repeats share one."""
        target, rule, detail = part
        refused = refusal(
            self.profile.name, "output", "display", target, rule, layer="os", detail=detail
        )
        key: tuple[object, ...] = part
        if rule == "outputs=scripts":
            self._scripts += 1
            key = (*part, min(self._scripts, MAX_SCRIPT_DENIALS))
        if (known := self._cases.get(key)) and not known.scope:
            known.denial = dataclasses.replace(known.denial, count=known.denial.count + 1)
            return known
        if known:  # Accepting it once did not cover outputs that were yet to come.
            self._cases[known.denial.id,] = self._cases.pop(key)
        if case := self._open(refused, key):
            case.has_display = True
            self._show(case)
        return case

    async def judge(
        self, refusals: Sequence[Refusal], *, held: bool, locate: Locate | None = None
    ) -> bool:
        """Record the refusals. Return True if learning or a person lets all of them through."""
        approvals = self.services.approvals
        if held and not self._quiet and approvals.learn(self.profile, refusals):
            return True
        may_ask = held and self.profile.on_denial == "ask" and not self._quiet
        task = asyncio.current_task()
        assert task
        if may_ask:
            self._waiting.add(task)  # Already now: an interrupt may come before the question.
        waiting: list[DenialRecord] = []
        try:
            cases = [await self._case_for(refused, may_ask, locate) for refused in refusals]
            waiting = [case for case in cases if case and case.verdict]
            return len(waiting) == len(cases) and await self._wait_for_person(waiting)
        finally:
            self._waiting.discard(task)
            for case in waiting:
                approvals.release(case, allowed=False)

    async def _case_for(
        self, refused: Refusal, may_ask: bool, locate: Locate | None
    ) -> DenialRecord | None:
        key = _key(refused)
        if (known := self._cases.get(key)) and not known.let_through:
            known.denial = dataclasses.replace(known.denial, count=known.denial.count + 1)
            return known
        case = self._open(refused)
        if case is None:
            return None
        try:
            line = await locate() if locate and not self._quiet else refused.line
            if line is not None:
                case.denial = dataclasses.replace(case.denial, line=line + self.line_offset)
            if may_ask and self.origin.ask and not self._finished:
                self.services.approvals.hold(case, self.profile)
        finally:
            self._show(case)
        return case

    async def _wait_for_person(self, cases: Sequence[DenialRecord]) -> bool:
        with self.deadline.paused():
            for case in cases:
                if not await self.services.approvals.decide(case, self.origin.ask, self.say):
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
        for case in self._cases.values():
            self.services.approvals.release(case, allowed=False)
        self.questions.cancel()

    def report_losses(self) -> None:
        """Say what the cell's output does not show."""
        for denial in self.denials:
            if denial.id in self._cleared:
                self._display(denial)
        if self.unlisted:
            self.say(f"{self.unlisted:,} more denials are not listed; the limit is {MAX_DENIALS}.")
        if self.quota.cut:
            self.say(f"Output was cut: {self.quota.cut:,} bytes are not shown (max-output).")

    def say(self, text: str) -> None:
        self.flush_text()
        self.origin.publish("stream", {"name": "stderr", "text": f"{text}\n"}, {}, ())

    def note_output(self, kind: str, content: Message) -> None:
        if kind == "error":
            self.shown_error = content.get("ename")
        elif kind == "clear_output":
            self._cleared = {case.denial.id for case in self._cases.values()}
            self._scripts = 0
        elif kind == "execute_result" and self.count is not None:
            content["execution_count"] = self.count

    def _open(self, refused: Refusal, key: tuple[object, ...] = ()) -> DenialRecord | None:
        if len(self._cases) >= MAX_DENIALS and not self._has_room_for(refused):
            self.unlisted += 1
            return None
        case = self.services.approvals.open(refused, self.profile, self.cell)
        self._cases[key or _key(refused)] = case
        return case

    def _has_room_for(self, refused: Refusal) -> bool:
        # What ended the cell is listed whatever came before it.
        return refused.kind == "budget" and refused.layer == "os"

    def _show(self, case: DenialRecord) -> None:
        self.services.approvals.announce(case)
        if not self._quiet:
            self._display(case.denial)

    def _display(self, denial: Denial) -> None:
        self.flush_text()
        data = {DENIAL_MIME_TYPE: denial.to_json(), "text/plain": denial.message}
        self.origin.publish("display_data", {"data": data, "metadata": {}, "transient": {}}, {}, ())

    def _output_was_cut(self) -> None:
        self.deny("budget", "exceed", "max-output", doubled("max-output", self._output_limit))


def _key(refused: Refusal) -> tuple[object, ...]:
    return refused.kind, refused.action, refused.target, refused.line
