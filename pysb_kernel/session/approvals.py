"""What a person may do about a denial. Adapters call this; nothing that a worker sends does."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from pysb_kernel.policy.choice import (
    Choice,
    is_about_a_path,
    is_asked_by,
    key_of,
)
from pysb_kernel.policy.denial import Denial, Refusal
from pysb_kernel.policy.errors import ProfileError, RuleRefused, UnknownProfile
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.wording import printable
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.session.denial_record import CellKey, DenialRecord, Run
from pysb_kernel.session.learning import Learning
from pysb_kernel.session.offers import Offers
from pysb_kernel.session.withheld import GONE, KeptDisplays
from pysb_kernel.store.log import DecisionLog
from pysb_kernel.wire.frames import Message

__all__ = ["ApprovalError", "Approvals", "Ask", "CellKey", "DenialRecord", "answered_elsewhere"]

SCOPES = ("once", "session", "saved")
MAX_RECORDS = 2000
#: After this many refusals for one key, a run of a cell asks no more about that key.
MAX_REFUSALS = 3
_REFUSED_BEFORE = "You refused this before, so you were not asked again"
_REFUSED_OFTEN = f"You were not asked, after {MAX_REFUSALS} refusals in this cell"

Ask = Callable[[Denial], Awaitable[str | None]]


async def answered_elsewhere(denial: Denial) -> str | None:
    """The `ask` of an adapter that calls `accept` and `refuse` by itself, with every choice."""
    return await asyncio.Future[str | None]()


class ApprovalError(ValueError):
    """Nothing was granted. The message says why."""


class Approvals:
    def __init__(
        self,
        resolver: ProfileResolver,
        log: DecisionLog,
        notify: Callable[[Message], None],
        reapply: Callable[[], Awaitable[None]],
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        """`reapply` brings every worker under the rules as they now stand."""
        self._resolver = resolver
        self._log = log
        self._notify = notify
        self._reapply = reapply
        self.offers = Offers(resolver, environ)
        self.choices = self.offers.choices
        self._records: dict[str, DenialRecord] = {}
        self._held: dict[str, DenialRecord] = {}
        self._refused: list[tuple[str, tuple[str, ...]]] = []  # a profile, and a question
        self._once: list[tuple[CellKey, str, str]] = []
        self._last_taken: list[tuple[CellKey, str, str]] = []
        #: From then on, a connection that no rule allows may have to be held.
        self.has_met_a_person = False
        self.learner = Learning(resolver)
        self.displays = KeptDisplays()

    def record(self, denial_id: object) -> DenialRecord:
        record = self._records.get(denial_id) if isinstance(denial_id, str) else None
        if record is None:
            raise ApprovalError("This kernel knows no such denial. Run the cell again.")
        return record

    def is_held(self, denial_id: object) -> bool:
        return self.record(denial_id).verdict is not None

    def pending(self) -> list[DenialRecord]:
        """The denials that a person could still accept, oldest first."""
        return [
            record for record in self._records.values() if record.denial.rule and not record.scope
        ]

    def held(self) -> list[DenialRecord]:
        """The denials whose calls wait for an answer, oldest first."""
        return list(self._held.values())

    async def accept(
        self, denial_id: object, scope: object, folder: bool = False, choice: object = None
    ) -> None:
        """Accept a denial's rule, or with `folder` that for its file's folder, or else the choice
        that has this index."""
        record = self.record(denial_id)
        if scope not in SCOPES:
            raise ApprovalError(f"The scope must be one of {', '.join(SCOPES)}.")
        if record.scope and not record.settled_by_another:
            raise ApprovalError("That denial has been accepted already.")
        chosen = self._chosen(record, folder, choice)
        if not chosen.rules:
            self.refuse(denial_id)
        elif record.is_for_one_call:
            if record.verdict is None:
                raise ApprovalError("That is no longer waiting. Run the cell again to be asked.")
            self._note_acceptance(record, chosen, "once")
            self.release(record, allowed=True)
        else:
            await self._grant(record, chosen, str(scope))
        self._notify({"event": "changed"})

    async def _grant(self, record: DenialRecord, chosen: Choice, scope: str) -> None:
        if scope == "once" and self.displays.state(record) == "gone":
            raise ApprovalError(GONE)
        is_held, name = record.verdict is not None, record.profile.name
        with _as_approval_error():
            self._resolver.refresh()
            widened = self._resolver.widen(record.profile, chosen.rules)
            if scope != "once":
                self._keep(name, chosen.rules, scope)
            elif is_held:
                record.run.once += chosen.rules
            elif not record.has_display:
                self._keep_for_next_run(record, chosen.rules)
        self._note_acceptance(record, chosen, scope)
        self._refused = [
            (profile, question)
            for profile, question in self._refused
            if profile != name or not is_asked_by(question, record.denial)
        ]
        if record.has_display:
            self._show_displays(record, widened.outputs)
        if scope == "once" and not is_held:
            return
        try:
            await self._reapply()
            # Other held calls that the new rules allow need no answer of their own.
            for other in self.held():
                is_reached = other.profile.name == name and (
                    other.run is record.run or scope != "once"
                )
                if is_reached and self.offers.allows(other, chosen.rules):
                    self.release(other, allowed=True)
        finally:
            self.release(record, allowed=False)  # The person chose something else in its place.

    def _note_acceptance(self, record: DenialRecord, chosen: Choice, scope: str) -> None:
        record.scope, record.accepted, record.settled_by_another = scope, chosen, False
        record.refused = False
        for rule in chosen.rules:
            fields = {"id": record.denial.id, "profile": record.profile.name}
            self._log.write("accepted", **fields, rule=rule, scope=scope)

    def propose(self, rule: str) -> DenialRecord:
        """Put a rule for the default profile before a person. Nothing is granted."""
        with _as_approval_error():
            self._resolver.refresh()
            profile = self._resolver.default()
            self._resolver.widen(profile, [rule])
        for record in reversed(self.pending()):
            if (record.denial.profile, record.denial.rule) == (profile.name, rule):
                return record
        # No refusal stands behind it to say how much it opens, so it is rated at the worst.
        message = f'An agent proposes {printable(rule)} for the profile "{profile.name}"'
        record = self.open(
            Refusal("profile", "propose", rule, rule, message, "high", "os"), profile, None
        )
        self._log.write("proposed", **record.denial.to_json())
        return record

    def refuse(self, denial_id: object, *, remember: bool = True) -> None:
        record = self.record(denial_id)
        if record.verdict is None or record.scope:
            return
        self._log.write("refused", id=record.denial.id, profile=record.profile.name)
        record.refused = True
        record.run.refusals[key_of(record.denial)] += 1
        # Stopping one cell says nothing of the next that runs long.
        is_lasting = record.denial.kind != "budget" and not record.is_for_one_call
        if remember and is_lasting and record.run.is_attended:
            self._refused = [*self._refused[-MAX_RECORDS:], (record.profile.name, record.question)]
        self.release(record, allowed=False)

    async def revoke(self, profile: str, rule: str) -> None:
        with _as_approval_error():
            self._resolver.revoke(profile, rule)
        self._log.write("revoked", profile=profile, rule=rule)
        await self.apply_changes()

    async def trust(self, digest: str | None = None) -> None:
        with _as_approval_error():
            self._resolver.trust(digest)
            self._resolver.refresh()
        self._log.write("trusted", digest=digest, file=self._resolver.describe()["file"])
        await self.apply_changes()

    @property
    def learning(self) -> bool:
        return self.learner.active

    def start_learning(self) -> None:
        with _as_approval_error():
            self._resolver.refresh()
        if not self._resolver.may_learn:
            raise ApprovalError(
                "Learning is forbidden here: by learn=false, or by a pin with no ceiling."
            )
        self.learner.start()
        self._log.write("learning", active=True)
        self._notify({"event": "changed"})

    def stop_learning(self) -> None:
        self.learner.active = False
        self._log.write("learning", active=False)
        self._notify({"event": "changed"})

    def proposals(self) -> dict[str, list[str]]:
        return self.learner.proposals()

    def discard_proposals(self) -> None:
        self.learner.forget()
        self._notify({"event": "changed"})

    async def accept_proposals(
        self, scope: object, chosen: Mapping[str, Sequence[str]] | None = None
    ) -> None:
        if scope not in SCOPES[1:]:
            raise ApprovalError("Learned rules are accepted for the session, or saved.")
        with _as_approval_error():
            self._resolver.refresh()
            proposals = self.proposals() if chosen is None else chosen
            for name, rules in proposals.items():
                self._resolver.widen(self._resolver.choose(name), rules)
            for name, rules in proposals.items():
                self._keep(name, rules, str(scope))
                for rule in rules:
                    self._log.write("accepted", profile=name, rule=rule, scope=scope)
        self.learner.forget()
        await self.apply_changes()

    # The rest is the engine's side.

    def open(
        self, refused: Refusal, profile: Profile, cell: CellKey | None, run: Run | None = None
    ) -> DenialRecord:
        denial = Denial.of(
            refused, id=os.urandom(12).hex(), profile=profile.name, home=os.path.expanduser("~")
        )
        record = self._records[denial.id] = DenialRecord(denial, profile, cell, run or Run())
        if len(self._records) > MAX_RECORDS:
            del self._records[next(key for key, old in self._records.items() if not old.verdict)]
        if is_about_a_path(denial) and not denial.notice:
            self.offers.explain_a_closed_folder(record)
        if denial.rule:
            has_choices = record.run.has_choices and not denial.notice
            first = self.choices(record)[:1] if has_choices else []
            record.question = (*(first[0].rules if first else ()), denial.rule)
        return record

    def announce(self, record: DenialRecord) -> None:
        self._log.write("denied", **record.denial.to_json())
        self._notify({"event": "held" if record.verdict else "denial", "id": record.denial.id})

    def learn(self, profile: Profile, refusals: Sequence[Refusal]) -> bool:
        new = self.learner.admit(profile, refusals)
        for refused in new or ():
            self._log.write(
                "learned", profile=profile.name, target=refused.target, rule=refused.rule
            )
        return new is not None

    def hold(self, record: DenialRecord) -> None:
        """Make the call wait for a person, unless nobody could accept it, or they have refused."""
        denial, run = record.denial, record.run
        if denial.rule is None or (denial.kind == "budget" and not run.is_attended):
            return
        if not self.offers.is_usable(record, Choice("", (denial.rule,), denial.risk)):
            return
        if run.is_attended and (reason := self._why_not_to_ask(record)):
            record.refused = True
            record.explain(reason)
            return
        may_share = self.offers.may_share
        waiting = next((one for one in self.held() if one.run is run and may_share(one)), None)
        record.card = (waiting.card or waiting.denial.id) if waiting and may_share(record) else None
        record.verdict = asyncio.get_running_loop().create_future()
        self._held[denial.id] = record

    async def decide(
        self, record: DenialRecord, ask: Ask | None, say: Callable[[str], None]
    ) -> bool:
        """Wait for the answer, from `ask` or from any other way of accepting."""
        if (verdict := record.verdict) is None:
            return record.let_through
        if ask and not record.asked:
            record.asked = True
            asking = asyncio.ensure_future(self._ask(record, ask, say))
            verdict.add_done_callback(lambda _: asking.cancel())
        return await asyncio.shield(verdict)

    def release(self, record: DenialRecord, *, allowed: bool) -> None:
        if (verdict := record.verdict) is not None:
            record.verdict, record.let_through = None, allowed
            del self._held[record.denial.id]
            verdict.set_result(allowed)
            self._notify({"event": "released", "id": record.denial.id})

    def take_once(self, cell: CellKey, profile: str) -> list[str]:
        """Remove and return the rules that were accepted for this one run."""
        taken = [grant for grant in self._once if grant[1] == profile and grant[0].matches(cell)]
        self._once = [grant for grant in self._once if grant not in taken]
        self._last_taken = [
            *taken,
            *(g for g in self._last_taken if g[0] == cell and g[1] != profile),
        ]
        return [rule for _, _, rule in taken]

    async def _ask(self, record: DenialRecord, ask: Ask, say: Callable[[str], None]) -> None:
        try:
            if scope := await ask(record.denial):
                await self.accept(record.denial.id, scope)
            else:
                self.refuse(record.denial.id)
        except ApprovalError as error:
            say(f"The rule was not accepted. {error}")
        finally:
            self.release(record, allowed=False)

    def _show_displays(self, record: DenialRecord, level: str) -> None:
        shown = set(self.displays.show(record, level, whole_cell=record.scope != "once"))
        for settled in [each for each in self._records.values() if each in shown]:
            settled.scope, settled.accepted = record.scope, record.accepted
            settled.settled_by_another = settled is not record

    def _chosen(self, record: DenialRecord, folder: bool, index: object) -> Choice:
        rule = record.denial.rule
        if rule is None:
            raise ApprovalError("No rule can allow that.")
        if index is not None:
            choices = self.choices(record)
            if type(index) is not int or not 0 <= index < len(choices):
                raise ApprovalError(f"That denial has {len(choices)} choices, numbered from 0.")
            return choices[index]
        if folder:
            from pysb_kernel.profiles.learning import folder_rule

            if (rule := folder_rule(rule)) is None:
                raise ApprovalError("That rule cannot be widened to a folder.")
        return Choice("", (rule,), record.denial.risk)

    def _why_not_to_ask(self, record: DenialRecord) -> str | None:
        name, denial = record.profile.name, record.denial
        if any(one == name and is_asked_by(question, denial) for one, question in self._refused):
            return _REFUSED_BEFORE
        return _REFUSED_OFTEN if record.run.refusals[key_of(denial)] >= MAX_REFUSALS else None

    def _keep(self, profile: str, rules: Sequence[str], scope: str) -> None:
        if scope == "saved":
            self._resolver.save(profile, rules)
            self._resolver.refresh()
        else:
            for rule in rules:
                self._resolver.grant(profile, rule)

    def _keep_for_next_run(self, record: DenialRecord, rules: Sequence[str]) -> None:
        """The next run also needs what took the last one this far."""
        if (cell := record.cell) is None:
            raise ApprovalError("That did not happen in a cell, so there is no next run.")
        again = [grant for grant in self._last_taken if grant[0] == cell]
        new = [(cell, record.profile.name, rule) for rule in (*record.run.once, *rules)]
        self._once = list(dict.fromkeys([*self._once[-MAX_RECORDS:], *again, *new]))

    async def apply_changes(self) -> None:
        await self._reapply()
        self._notify({"event": "changed"})


@contextmanager
def _as_approval_error() -> Iterator[None]:
    try:
        yield
    except (ProfileError, RuleRefused, UnknownProfile) as error:
        raise ApprovalError(str(error)) from None
    except OSError as error:
        raise ApprovalError(f"Nothing was changed: {error}") from None
