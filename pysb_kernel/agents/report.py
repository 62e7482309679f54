"""A result as a model should read it: short, free of colour codes, with each denial's rule."""

import re
from collections.abc import Iterator

from pysb_kernel.api.results import Result
from pysb_kernel.session.requests import DENIAL_MIME_TYPE
from pysb_kernel.wire.frames import Message
from pysb_kernel.wire.messages import as_unicode

MAX_CHARACTERS = 20_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")

HOW_IT_WORKS = (
    "Run Python code in a sandbox, as a notebook cell. Variables last from call to call, and the "
    "last expression is shown. If the sandbox refuses something, the reply says what, and which "
    "rule would allow it. Only a person can add a rule: find another way, or ask them."
)


def shortened(text: str) -> str:
    text = _COLOUR.sub("", text)
    if (extra := len(text) - MAX_CHARACTERS) <= 0:
        return text
    half = MAX_CHARACTERS // 2
    return f"{text[:half]}\n[{extra:,} characters left out]\n{text[-half:]}"


def bundles(result: Result) -> Iterator[Message]:
    """What the code displayed or evaluated to."""
    for output in result.outputs:
        if "data" in output and DENIAL_MIME_TYPE not in output["data"]:
            yield output["data"]


def value_text(result: Result) -> str | None:
    shown = [o["data"] for o in result.outputs if o["output_type"] == "execute_result"]
    return shortened(str(shown[-1].get("text/plain", ""))) if shown else None


def failure_text(result: Result) -> str:
    """The error, and every denial, including those that the code caught."""
    lines = [f"Refused: {denial.message}" for denial in result.denials]
    if error := result.error:
        lines.insert(0, shortened("\n".join(error.traceback) or str(error)))
    return shortened("\n".join(lines))


def as_text(result: Result) -> str:
    shown = "\n".join(str(bundle.get("text/plain", "")) for bundle in bundles(result))
    parts = [shortened(result.stdout), shortened(result.stderr), shortened(shown)]
    text = "\n".join(part.rstrip("\n") for part in [*parts, failure_text(result)] if part)
    return as_unicode(text) or "The code ran and showed nothing."
