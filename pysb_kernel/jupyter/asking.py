"""Decides who is asked about a request's held calls, and asks those who have only a prompt."""

import asyncio
import functools
from collections.abc import Callable, Sequence

from pysb_kernel.jupyter.control_comm import ControlComm
from pysb_kernel.jupyter.people import People
from pysb_kernel.jupyter.prompts import Prompts
from pysb_kernel.jupyter.sockets import Request
from pysb_kernel.output.bundles import HOST_ID_PREFIX
from pysb_kernel.session.approvals import (
    ApprovalError,
    Ask,
    DenialRecord,
    answered_elsewhere,
)
from pysb_kernel.session.engine import Engine
from pysb_kernel.session.requests import DENIAL_MIME_TYPE
from pysb_kernel.session.services import Tasks
from pysb_kernel.wire.frames import Message

#: Calls that are held within this time share a prompt.
GATHER_SECONDS = 0.05
_OF_A_NEW_CONSOLE = ("history_request", "is_complete_request")

Publish = Callable[[str, Message, Message], None]  # message type, content, parent header


class Asking:
    def __init__(
        self,
        engine: Engine,
        comm: ControlComm,
        prompts: Prompts,
        publish: Publish,
        unfinished: Callable[[], Sequence[Request]],
    ) -> None:
        """`unfinished` gives the request that is being served, and then those in the queue."""
        self._approvals, self._comm, self._prompts = engine.approvals, comm, prompts
        self._publish, self._unfinished = publish, unfinished
        self._people = People()
        self._with_comm: set[int] = set()  # the identities of people's requests
        self._with_prompt: set[int] = set()
        self._prompting: dict[int, tuple[asyncio.Task[None], list[DenialRecord]]] = {}
        self._tasks = Tasks()
        #: A program's cell for which a held call was failed. That failure must not abort it.
        self.spared: Request | None = None
        engine.subscribe(self._on_event)
        comm.on_close = self._spare_a_program

    @property
    def is_waiting(self) -> bool:
        return bool(self._approvals.held())

    def note(self, request: Request) -> bool:
        """Call it as a request comes, so that a Run All stays a person's if the tab is closed.

        Return True if it needs an empty reply now: a new console is stuck until it has one, and
        so could not be asked.
        """
        session = request.header.get("session")
        if not (unfinished := self._unfinished()):
            self._with_comm.clear()
            self._with_prompt.clear()
        is_typed = self._people.is_at_a_prompt(request)
        for known, fits in (
            (self._with_comm, self._comm.has_person(session)),
            (self._with_prompt, is_typed and not self._comm.watches(session)),
        ):
            (known.add if fits else known.discard)(id(request))
        if self.is_waiting and request.kind == "execute_request":
            asyncio.get_running_loop().call_soon(self._on_arrival)
        is_new = bool(unfinished) and unfinished[0].header.get("session") != session
        return is_new and self.is_waiting and request.kind in _OF_A_NEW_CONSOLE

    def is_person(self, request: Request) -> bool:
        if request.kind not in ("execute_request", "comm_msg") or request.content.get("silent"):
            return False
        has_comm = self._comm.has_person(request.header.get("session"))
        return has_comm or id(request) in self._with_comm or id(request) in self._with_prompt

    def asker(self, request: Request) -> Ask | None:
        """With nobody to see a question, there is nobody to ask, and the answer is no."""
        is_seen = self.is_person(request) or _has_stdin(request)
        is_seen = is_seen or self._comm.may_answer_for(request.header.get("session"))
        return answered_elsewhere if is_seen else None

    def _on_arrival(self) -> None:
        """A cell has come in behind a question."""
        self._spare_a_program()
        self._prompt_everyone()

    def _spare_a_program(self) -> None:
        """Fail the calls that wait for a closed tab, if a program's cell waits behind them."""
        unfinished = self._unfinished()
        is_unseen = unfinished and id(unfinished[0]) in self._with_comm and not self._comm.is_open
        program = next(filter(self._is_a_programs_cell, unfinished[1:]), None)
        if is_unseen and program and self.is_waiting:
            self.spared = program
            for record in self._approvals.held():
                self._approvals.release(record, allowed=False)

    def _is_a_programs_cell(self, request: Request) -> bool:
        """Front ends send cells of their own too, but keep those out of the history."""
        content = request.content
        is_cell = request.kind == "execute_request" and content.get("store_history", True)
        return bool(is_cell) and not content.get("silent") and not self.is_person(request)

    def _on_event(self, event: Message) -> None:
        if event["event"] == "released":
            for task, records in self._prompting.values():
                if records and not any(record.verdict for record in records):
                    task.cancel()
        if event["event"] == "held":
            asyncio.get_running_loop().call_soon(self._spare_a_program)
        if event["event"] in ("held", "released"):
            self._prompt_everyone()

    def _prompt_everyone(self) -> None:
        """Ask the cell's own client, and each other one that has a person's cell in the queue."""
        if not self.is_waiting:
            return
        sessions = set()
        for place, request in enumerate(self._unfinished()):
            session = str(request.header.get("session"))
            if session in sessions or request.kind != "execute_request":
                continue
            sessions.add(session)
            is_own = place == 0 and _has_stdin(request) and id(request) not in self._with_comm
            has_prompt = is_own or id(request) in self._with_prompt
            if (
                has_prompt
                and not self._comm.watches(session)
                and id(request) not in self._prompting
            ):
                records: list[DenialRecord] = []
                task = self._tasks.start(self._prompt(request, records))
                self._prompting[id(request)] = task, records
                task.add_done_callback(functools.partial(self._after_prompt, id(request)))

    def _after_prompt(self, key: int, task: asyncio.Task[None]) -> None:
        del self._prompting[key]
        if not task.cancelled() and task.exception():
            for record in self._approvals.held():
                self._approvals.release(record, allowed=False)
        self._prompt_everyone()

    async def _prompt(self, request: Request, records: list[DenialRecord]) -> None:
        from pysb_kernel.jupyter.prompt_text import MAX_LISTED, read_answer, word_prompt

        await asyncio.sleep(GATHER_SECONDS)
        approvals = self._approvals
        waiting = [record for record in approvals.held() if not record.scope]
        plain = [record for record in waiting if approvals.offers.may_share(record)]
        records += plain[:MAX_LISTED] if waiting and waiting[0] in plain else waiting[:1]
        if not records:
            return
        offers = [(record.denial, approvals.offers.at_a_prompt(record)) for record in records]
        answer = read_answer(await self._prompts.read_line(request, word_prompt(offers)), offers)
        asked = list(records)
        records.clear()  # Nothing cancels this task from here on.
        for record, (_, choices), index in zip(asked, offers, answer.indices, strict=True):
            if record.verdict is None or record.scope:
                continue
            if answer.scope is None:
                approvals.refuse(record.denial.id, remember=answer.is_understood)
                continue
            try:
                choice = approvals.choices(record).index(choices[index])
                await approvals.accept(record.denial.id, answer.scope, choice=choice)
            except (ApprovalError, ValueError) as error:
                said = {"name": "stderr", "text": f"The rule was not accepted. {error}\n"}
                self._publish("stream", said, request.header)
                approvals.release(record, allowed=False)
            else:
                self._show_acceptance(request, record)

    def _show_acceptance(self, request: Request, record: DenialRecord) -> None:
        """Else the notebook would go on saying that the call is not allowed."""
        if record.accepted and record.run.has_choices:
            text = f"Allowed ({record.scope}): {record.accepted.label}"
            content = {
                "data": {DENIAL_MIME_TYPE: record.denial.to_json(), "text/plain": text},
                "metadata": {},
                "transient": {"display_id": HOST_ID_PREFIX + record.denial.id},
            }
            self._publish("update_display_data", content, request.header)


def _has_stdin(request: Request) -> bool:
    return request.kind == "execute_request" and bool(request.content.get("allow_stdin"))
