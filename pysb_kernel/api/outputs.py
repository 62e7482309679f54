"""Turns a cell's messages into outputs, as a notebook front end does."""

import io
import json

from pysb_kernel.output.bundles import WITHHELD_MARK
from pysb_kernel.wire.frames import Message

MAX_REPEATED_BYTES = 256 * 10**6

_TOO_LARGE = "[This display is shown elsewhere, and is too large to repeat.]"
_FIELDS = {
    "stream": ("name", "text"),
    "display_data": ("data", "metadata"),
    "execute_result": ("data", "metadata", "execution_count"),
    "error": ("ename", "evalue", "traceback"),
}


def as_output(kind: str, content: Message) -> Message | None:
    if kind not in _FIELDS:
        return None
    return {"output_type": kind, **_fields(kind, content)}


def _fields(kind: str, content: Message) -> Message:
    fields = {key: content[key] for key in _FIELDS[kind]}
    if WITHHELD_MARK in fields.get("metadata", ()):  # Only a live page has a use for it.
        fields["metadata"] = {k: v for k, v in fields["metadata"].items() if k != WITHHELD_MARK}
    return fields


class Displays:
    """The latest data and metadata under each display id. The areas of one notebook share it."""

    def __init__(self) -> None:
        self._latest: dict[str, Message] = {}
        self._sizes: dict[str, int] = {}  # of each that was taken; 0 until it is taken again
        self._room = MAX_REPEATED_BYTES

    def update(self, display_id: str, content: Message) -> None:
        self._latest[display_id] = _fields("display_data", content)

    def take(self, display_id: str) -> Message:
        """For one output, after the last update. `max-output` has counted only the first copy."""
        if (latest := self._latest.get(display_id)) is None:
            return {}
        size = self._sizes.get(display_id)
        size = self._sizes[display_id] = 0 if size is None else size or len(json.dumps(latest))
        if size > self._room:
            return {"data": {"text/plain": _TOO_LARGE}, "metadata": {}}
        self._room -= size
        return latest


class Area:
    """The outputs of a cell, or of an Output widget."""

    def __init__(self, displays: Displays) -> None:
        self._displays = displays
        self._outputs: list[tuple[Message, str]] = []  # each with its display id
        self._clears_at_next_output = False
        self._given: list[Message] | None = None  # what `to_json` last returned
        self._given_by_id: list[tuple[Message, str]] = []

    def publish(self, kind: str, content: Message) -> None:
        display_id = str((content.get("transient") or {}).get("display_id") or "")
        if display_id:
            self._displays.update(display_id, content)
        if self._given is not None:
            self._amend(self._given, kind, content, display_id)
        if kind == "clear_output":
            self._clear(wait=bool(content.get("wait")))
        elif output := as_output(kind, content):
            if self._clears_at_next_output:
                self._clear(wait=False)
            if kind == "stream":
                self._stream(output["name"]).write(output["text"])
            else:
                self._outputs.append((output, display_id))

    def to_json(self) -> list[Message]:
        """The list stays up to date, so that a display that is accepted later appears in it."""
        self._given = [
            output | {"text": output["text"].getvalue()}
            if "text" in output
            else output | self._displays.take(display_id)
            for output, display_id in self._outputs
        ]
        ids = (display_id for _, display_id in self._outputs)
        self._given_by_id = list(zip(self._given, ids, strict=True))
        return self._given

    def _amend(self, given: list[Message], kind: str, content: Message, display_id: str) -> None:
        if output := as_output(kind, content):
            given.append(output)
        elif kind == "update_display_data" and display_id:
            for output, shown_id in self._given_by_id:
                if shown_id == display_id:
                    output.update(_fields("display_data", content))

    def _clear(self, *, wait: bool) -> None:
        self._clears_at_next_output = wait
        if not wait:
            self._outputs.clear()

    def _stream(self, name: str) -> io.StringIO:
        if not self._outputs or self._outputs[-1][0].get("name") != name:
            output = {"output_type": "stream", "name": name, "text": io.StringIO(newline="")}
            self._outputs.append((output, ""))
        text: io.StringIO = self._outputs[-1][0]["text"]
        return text
