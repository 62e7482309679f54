"""A cell's outputs as a model should read them: in order, short, and free of terminal codes."""

import binascii
import json
import posixpath
import re
from collections.abc import Iterator, Sequence

from pysb_kernel.policy.denial import Denial
from pysb_kernel.session.requests import DENIAL_MIME_TYPE
from pysb_kernel.wire.frames import Message
from pysb_kernel.wire.messages import as_unicode

MAX_CHARACTERS = 20_000
MAX_DENIALS = 5

_ESCAPES = re.compile(r"\x1b(\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b]{0,2000}(\x07|\x1b\\))")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_BARE_REPR = re.compile(r"<[^\n]{1,200}>|[\w.]{1,100}\(\.\.\.\)")
_LIBRARY_FRAME = re.compile(r"File (\S{0,500}(-packages/|/lib/python|\.px[di]|\.pyx)|<frozen)")
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
}
_READABLE = ("text/markdown", "application/json", "text/latex", "text/html", "image/svg+xml")
_TEMPORARY = ("/tmp", "/var/tmp")


def shortened(text: str, limit: int = MAX_CHARACTERS) -> str:
    if (extra := len(text) - limit) <= 0:
        return text
    return f"{text[: limit // 2]}\n[{extra:,} characters left out]\n{text[-limit // 2 :]}"


def plain(text: str) -> str:
    """What a terminal would leave standing: of a progress bar, its last frame."""
    lines = _ESCAPES.sub("", shortened(text, 100 * MAX_CHARACTERS)).split("\n")
    last_frames = (line.rstrip("\r").rpartition("\r")[2] for line in lines)
    return str(as_unicode(shortened(_CONTROLS.sub("", "\n".join(last_frames)))))


def image_type(content: bytes) -> str | None:
    return next((mime for mime, start in _SIGNATURES.items() if start.match(content)), None)


def image_in(bundle: Message) -> tuple[str, bytes] | None:
    """One image for a display, under the type that its bytes have."""
    for encoded in (bundle.get(mime) for mime in _SIGNATURES):
        if isinstance(encoded, str) and encoded.isascii():
            try:
                content = binascii.a2b_base64("".join(encoded.split()), strict_mode=True)
            except binascii.Error:
                continue
            if mime := image_type(content):
                return mime, content
    return None


def bundles(outputs: Sequence[Message]) -> Iterator[Message]:
    """What the code displayed or evaluated to."""
    for output in outputs:
        if "data" in output and DENIAL_MIME_TYPE not in output["data"]:
            yield output["data"]


def _says_nothing(text: str) -> bool:
    return not text or _BARE_REPR.fullmatch(text) is not None


def display_text(bundle: Message) -> str:
    text = str(bundle.get("text/plain", ""))
    if not _says_nothing(text):
        return text
    if image := image_in(bundle):
        return f"[Image: {image[0]}] {text}"
    for mime in _READABLE:
        if mime in bundle:
            return content if isinstance(content := bundle[mime], str) else json.dumps(content)
    others = [mime for mime in bundle if mime != "text/plain"]
    if any(mime in _SIGNATURES for mime in others):
        return "[An image that is damaged]"
    return f"[A display of {', '.join(others)}, which has no text] {text}" if others else text


def error_text(ename: str, evalue: str, traceback: Sequence[str]) -> str:
    """The lines of the code's own that led to the last exception, and that exception."""
    frames: list[str] = []
    for part in (_ESCAPES.sub("", shortened(part)) for part in traceback[-200:]):
        place, *lines = part.strip("\n").split("\n")
        if "Traceback (most recent call last)" in place:
            frames.clear()
        elif place.lstrip().startswith(("Cell In", "File ")) and not _LIBRARY_FRAME.match(place):
            marked = [line.lstrip("->") for line in lines if re.match(r"-*> *\d", line)]
            # A syntax error has no arrow, but its line and a caret.
            frames.append("\n".join([place.strip(), *(marked or lines[:2])]))
    return "\n".join([*frames[-10:], f"{ename}: {evalue}" if evalue else ename])


def worth_telling(denials: Sequence[Denial], outputs: Sequence[Message]) -> list[Denial]:
    """A richer form of a display is no loss to a model, if the display's text is whole."""
    shown = [bundle for bundle in bundles(outputs) if not image_in(bundle)]
    if shown and not any(_says_nothing(str(one.get("text/plain", ""))) for one in shown):
        return [
            denial for denial in denials if (denial.kind, denial.action) != ("output", "display")
        ]
    return list(denials)


def denial_text(denials: Sequence[Denial]) -> str:
    lines = [f"Refused: {_advice(denial)}" for denial in denials[:MAX_DENIALS]]
    if more := sum(denial.count for denial in denials[MAX_DENIALS:]):
        lines.append(f"[{more:,} more refusals are not listed]")
    return "\n".join(lines)


def _advice(denial: Denial) -> str:
    if denial.kind == "file" and posixpath.dirname(denial.target) in _TEMPORARY:
        return (
            f"{denial.target} is outside the sandbox. "
            "Its own folder for temporary files is tempfile.gettempdir()."
        )
    return denial.message


def output_text(outputs: Sequence[Message]) -> Iterator[str]:
    for output in outputs:
        if "text" in output:
            yield output["text"]
        yield from map(display_text, bundles([output]))
