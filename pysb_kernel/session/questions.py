"""Answers what a worker asks while it runs: input, language violations and tool calls."""

import asyncio

from pysb_kernel.policy.denial import from_worker
from pysb_kernel.session.activity import MAX_DENIALS, Activity
from pysb_kernel.session.link import Link
from pysb_kernel.wire.frames import Frame, FrameError

MAX_OPEN_QUESTIONS = 1024
MAX_PROMPT_LENGTH = 100_000
_UNANSWERED = Frame({"value": None, "allowed": False, "error": "The call was abandoned."})


def receive(op: str, question: Frame, activity: Activity, link: Link) -> None:
    if len(activity.questions.running) + link.backlog > MAX_OPEN_QUESTIONS:
        raise FrameError(f"more than {MAX_OPEN_QUESTIONS:,} questions are open")
    if op == "violations":
        listed = question.message["violations"]
        try:
            refusals = [from_worker(activity.profile, one) for one in listed[: 2 * MAX_DENIALS]]
        except ValueError:
            raise FrameError("a language denial is not valid") from None
        question = Frame({**question.message, "refusals": refusals})
    activity.questions.start(_answer(op, question, activity, link))


async def _answer(op: str, question: Frame, activity: Activity, link: Link) -> None:
    answer = _UNANSWERED
    try:
        answer = await _find_answer(op, question, activity)
    except asyncio.CancelledError:
        # An interrupt reaches the asker as a signal, which must not be overtaken by this answer.
        asyncio.get_running_loop().call_later(0.2, _send, link, question, answer)
        raise
    _send(link, question, answer)


def _send(link: Link, question: Frame, answer: Frame) -> None:
    link.send({**answer.message, "op": "answer", "id": question.message["id"]}, answer.buffers)


async def _find_answer(op: str, question: Frame, activity: Activity) -> Frame:
    message = question.message
    if op == "tool":
        return await activity.services.tools.call(activity.profile.name, question)
    if op == "violations":
        is_whole = len(message["refusals"]) == len(message["violations"])
        return Frame({"allowed": await activity.judge(message["refusals"], held=is_whole)})
    if activity.origin.read_line is None:
        return _UNANSWERED
    with activity.deadline.paused():
        prompt = message["prompt"][:MAX_PROMPT_LENGTH]
        return Frame({"value": await activity.origin.read_line(prompt, message["password"])})
