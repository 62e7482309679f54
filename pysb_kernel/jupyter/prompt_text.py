"""The words of a question at a prompt, and what an answer to it means.

VS Code shows a prompt on one line, so each line of it ends in a stop.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pysb_kernel.policy.choice import Choice
from pysb_kernel.policy.denial import Denial
from pysb_kernel.policy.wording import printable

MAX_LISTED = 8
_SCOPES = {"once": "once", "session": "session", "save": "saved", "saved": "saved"}
_NO = ("", "n", "no", "refuse", "stop")

Offer = tuple[Denial, Sequence[Choice]]


class Answer(NamedTuple):
    scope: str | None  # None refuses
    indices: list[int]  # of the choice for each denial
    is_understood: bool = True


def word_prompt(offers: Sequence[Offer]) -> str:
    if len(offers) > 1:
        lines = [f"{len(offers)} calls are waiting."]
        lines += (f"{_attempt(denial)}. Choice: {_line(each[0])}" for denial, each in offers)
        lines.append("Type once, session or save to allow them all; anything else refuses: ")
        return "\n".join(lines)
    ((denial, choices),) = offers
    if denial.kind == "packages":
        return f"{denial.message}\nType yes to go ahead; anything else refuses: "
    lines = [f"{_attempt(denial)}."]
    lines += (f"[{number}] {_line(choice)}" for number, choice in enumerate(choices, 1))
    if (usual := _usual(denial, choices)) is None:
        how = f'To allow it, type the number and once, session or save, as in "{len(choices)} once"'
    elif len(choices) - usual == 1:
        how = f"Type once, session or save to allow [{usual + 1}]"
    else:
        how = f'Type once, session or save to allow [{usual + 1}], or choose as in "2 session"'
    return "\n".join([*lines, f"{how}; anything else refuses: "])


def read_answer(text: str, offers: Sequence[Offer]) -> Answer:
    """A slip of the keys refuses too, but is not remembered."""
    (denial, choices), words = offers[0], text.lower().split()
    refusal = Answer(None, [0] * len(offers), " ".join(words) in _NO)
    if denial.kind == "packages" and words in (["y"], ["yes"]):
        return Answer("once", [0])
    numbers = {str(index + 1): index for index in range(len(choices) if len(offers) == 1 else 1)}
    indices = [numbers[word] for word in words if word in numbers]
    scopes = [_SCOPES[word] for word in words if word in _SCOPES]
    if not words or len(indices) > 1 or len(scopes) > 1 or len(indices + scopes) < len(words):
        return refusal
    index = indices[0] if indices else _usual(denial, choices)
    if index is None:
        return refusal
    if not choices[index].rules:
        return refusal._replace(is_understood=True)
    return Answer(scopes[0] if scopes else "session", [index] * len(offers))


def _usual(denial: Denial, choices: Sequence[Choice]) -> int | None:
    """What a word with no number allows. Habit must not open a home or a credential."""
    if denial.kind != "budget" and not choices[0].rules:
        return None
    return next(index for index, choice in enumerate(choices) if choice.rules)


def _attempt(denial: Denial) -> str:
    return denial.message.rpartition(". To allow it, ")[0] or denial.message


def _line(choice: Choice) -> str:
    if not choice.rules:
        return f"{choice.label}."
    return f"{choice.label} ({', '.join(map(printable, choice.rules))}; {choice.risk} risk)."
