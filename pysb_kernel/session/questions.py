"""Answers what a worker asks while it runs: input, variables, language violations and tools."""

import asyncio
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from pysb_kernel.policy.denial import MAX_WORKER_TEXT, Refusal, from_worker, refusal
from pysb_kernel.policy.environment import passing_on, why_never_passed, withheld_variables
from pysb_kernel.session.activity import MAX_DENIALS, Activity
from pysb_kernel.session.link import Link
from pysb_kernel.wire.frames import MAX_FRAME_BYTES, Frame, FrameError

MAX_OPEN_QUESTIONS = 1024
MAX_PROMPT_LENGTH = 100_000
# An interrupt reaches the asker as a signal, which must not be overtaken by the answer.
_SIGNAL_SECONDS = 0.2
_STAND_IN = "It got a stand-in address, which serves only to connect to that host"
_UNANSWERED = Frame({"value": None, "allowed": False, "error": "The call was abandoned."})


def receive(op: str, question: Frame, size: int, activity: Activity, link: Link) -> None:
    if len(activity.questions.running) + link.backlog > MAX_OPEN_QUESTIONS:
        raise FrameError(f"more than {MAX_OPEN_QUESTIONS:,} questions are open")
    kept = size if op == "tool" else 0  # Of the others, only a bounded part is kept.
    if activity.question_bytes + kept > MAX_FRAME_BYTES:
        raise FrameError("its open tool calls hold more than 1 GiB")
    question_id = question.message["id"]

    def send(answer: Frame) -> None:
        address = {"op": "answer", "id": question_id}
        try:
            link.send(answer.message | address, answer.buffers)
        except FrameError as error:
            link.send(_UNANSWERED.message | address | {"error": str(error)})

    def conclude(task: asyncio.Task[Frame]) -> None:
        activity.question_bytes -= kept
        if task.cancelled() or task.exception():
            task.get_loop().call_later(_SIGNAL_SECONDS, send, _UNANSWERED)
        else:
            send(task.result())

    activity.questions.start(_answering(op, question, activity)).add_done_callback(conclude)
    activity.question_bytes += kept


def _answering(op: str, question: Frame, activity: Activity) -> Coroutine[Any, Any, Frame]:
    message = question.message
    if op == "tool":
        return activity.services.tools.call(activity.profile.name, activity.pin, question)
    if op == "input":
        return _read_line(activity, message["prompt"][:MAX_PROMPT_LENGTH], message["password"])
    if op == "variable":
        return _pass_variable(activity, message["name"], message["line"] % 2**31 or None)
    if op == "address":
        host, line = message["name"][:MAX_WORKER_TEXT], message["line"] % 2**31 or None
        refused = refusal(
            activity.profile.name,
            "net",
            "look up",
            host,
            None,
            layer="os",
            line=line,
            detail=_STAND_IN,
        )
        return _judge(activity, [replace(refused, risk="low")], is_whole=False)
    listed = message["violations"]
    try:
        refusals = [from_worker(activity.profile, one) for one in listed[: 2 * MAX_DENIALS]]
    except ValueError:
        raise FrameError("a language denial is not valid") from None
    return _judge(activity, refusals, is_whole=len(refusals) == len(listed))


async def _judge(activity: Activity, refusals: list[Refusal], *, is_whole: bool) -> Frame:
    return Frame({"value": None, "allowed": await activity.judge(refusals, held=is_whole)})


async def _pass_variable(activity: Activity, name: str, line: int | None) -> Frame:
    profile, environ = activity.profile, activity.services.environ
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
    allowed = await activity.judge([refused], held=rule is not None)
    return Frame({"value": environ[name] if allowed else None})


async def _read_line(activity: Activity, prompt: str, password: bool) -> Frame:
    if activity.origin.read_line is None:
        return _UNANSWERED
    with activity.deadline.paused():
        return Frame({"value": await activity.origin.read_line(prompt, password)})
