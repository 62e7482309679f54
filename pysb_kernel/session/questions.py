"""Answers what a worker asks while it runs: input, variables, language violations and tools."""

import asyncio
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from pysb_kernel.policy.denial import MAX_WORKER_TEXT, Refusal, from_worker, refusal
from pysb_kernel.policy.environment import passing_on, why_never_passed, withheld_variables
from pysb_kernel.session.own_setup import OwnSetup
from pysb_kernel.session.scope import MAX_DENIALS, ProfileScope
from pysb_kernel.wire.frames import MAX_FRAME_BYTES, Frame, FrameError
from pysb_kernel.wire.link import Link

MAX_OPEN_QUESTIONS = 1024
MAX_PROMPT_LENGTH = 100_000
# An interrupt reaches the asker as a signal, which must not be overtaken by the answer.
_SIGNAL_SECONDS = 0.2
_STAND_IN = "It got a stand-in address, which serves only to connect to that host"
_UNANSWERED = Frame({"value": None, "allowed": False, "error": "The call was abandoned."})


def receive(op: str, question: Frame, size: int, scope: ProfileScope, link: Link) -> None:
    if len(scope.questions.running) + link.backlog > MAX_OPEN_QUESTIONS:
        raise FrameError(f"more than {MAX_OPEN_QUESTIONS:,} questions are open")
    kept = size if op == "tool" else 0  # Of the others, only a bounded part is kept.
    if scope.questions.held_bytes + kept > MAX_FRAME_BYTES:
        raise FrameError("its open tool calls hold more than 1 GiB")
    question_id = question.message["id"]

    def send(answer: Frame) -> None:
        address = {"op": "answer", "id": question_id}
        try:
            link.send(answer.message | address, answer.buffers)
        except FrameError as error:
            link.send(_UNANSWERED.message | address | {"error": str(error)})

    def conclude(task: asyncio.Task[Frame]) -> None:
        scope.questions.held_bytes -= kept
        if task.cancelled() or task.exception():
            task.get_loop().call_later(_SIGNAL_SECONDS, send, _UNANSWERED)
        else:
            send(task.result())

    scope.questions.start(_answering(op, question, scope)).add_done_callback(conclude)
    scope.questions.held_bytes += kept


def _answering(op: str, question: Frame, scope: ProfileScope) -> Coroutine[Any, Any, Frame]:
    message = question.message
    if op == "sync":
        return asyncio.sleep(0, Frame({"value": None}))
    if op == "tool":
        return scope.services.tools.call(scope.profile.name, scope.purpose.pin, question)
    if op == "packages":
        from pysb_kernel.session.packages import orders

        return orders.answer(scope, message)
    if op == "startup":
        return _offer_startup_files(scope)
    if op == "input":
        return _read_line(scope, message["prompt"][:MAX_PROMPT_LENGTH], message["password"])
    if op == "variable":
        return _pass_variable(scope, message["name"], message["line"] % 2**31 or None)
    if op == "address":
        host, line = message["name"][:MAX_WORKER_TEXT], message["line"] % 2**31 or None
        refused = refusal(
            scope.profile.name,
            "net",
            "look up",
            host,
            None,
            layer="os",
            line=line,
            detail=_STAND_IN,
        )
        return _judge(scope, [replace(refused, risk="low")], is_whole=False)
    listed = message["violations"]
    try:
        refusals = [from_worker(scope.profile, one) for one in listed[: 2 * MAX_DENIALS]]
    except ValueError:
        raise FrameError("a language denial is not valid") from None
    return _judge(scope, refusals, is_whole=len(refusals) == len(listed))


async def _judge(scope: ProfileScope, refusals: list[Refusal], *, is_whole: bool) -> Frame:
    return Frame({"value": None, "allowed": await scope.judge(refusals, held=is_whole)})


async def _pass_variable(scope: ProfileScope, name: str, line: int | None) -> Frame:
    profile, environ = scope.profile, scope.services.environ
    withheld = withheld_variables(profile, environ)
    if profile.state == "private" or name not in ("*", *withheld):
        return _UNANSWERED
    reason = why_never_passed(profile, name)
    rule, detail = (None, f"No rule can allow it: {reason}") if reason else (passing_on(name), "")
    refused = refusal(profile.name, "env", "read", name, rule, layer="os", line=line, detail=detail)
    if name == "*":
        message = (
            f"os.environ lacks {len(withheld)} of the variables that Jupyter has, because the "
            "profile withholds them. Read one by its name to be offered a rule for it"
        )
        refused = replace(refused, message=message, risk="low", notice=True)
    allowed = await scope.judge([refused], held=rule is not None)
    return Frame({"value": environ[name] if allowed else None})


async def _offer_startup_files(scope: ProfileScope) -> Frame:
    is_wanted = scope.run.is_attended and scope.profile.state != "private"
    if is_wanted and (notice := OwnSetup(scope.services.environ).startup_notice()):
        await scope.judge([notice], held=False)
    return _UNANSWERED


async def _read_line(scope: ProfileScope, prompt: str, password: bool) -> Frame:
    if scope.requester.read_line is None:
        return _UNANSWERED
    with scope.deadline.paused():
        return Frame({"value": await scope.requester.read_line(prompt, password)})
