"""The one exit for all that a worker sends towards a browser."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from pysb_kernel.output.bundles import BundleFilter, traceback_lines
from pysb_kernel.output.review import (
    MAX_DEPTH,
    TRUSTED,
    Content,
    MalformedOutput,
    Review,
    Withheld,
    field,
    is_shallow,
    is_strings,
)
from pysb_kernel.output.widgets import CommFilter
from pysb_kernel.wire.frames import Buffer

__all__ = ["Filtered", "MalformedOutput", "OutputFilter", "Withheld"]

_COMMS = ("comm_open", "comm_msg", "comm_close")
_REPLIES = ("execute", "inspect", "complete", "history", "is_complete", "comm_info", "kernel_info")


class Filtered(NamedTuple):
    """What to forward, if anything. `shown` holds display_data contents to publish first."""

    content: Content | None
    buffers: Sequence[Buffer] = ()
    withheld: Sequence[Withheld] = ()
    shown: Sequence[Content] = ()


class OutputFilter:
    """One for each worker, since it remembers that worker's widgets. It never edits its input."""

    def __init__(self) -> None:
        self._bundles = BundleFilter(lambda model_id: self._comms.is_shown(model_id))
        self._comms: CommFilter = CommFilter(self._bundles)

    def message(
        self,
        level: str,
        msg_type: str,
        content: Content,
        buffers: Sequence[Buffer] = (),
        granted: Container[str] = (),
    ) -> Filtered:
        """Filter a message for the iopub channel."""
        review = Review(level, granted)
        if not isinstance(content, dict):
            raise MalformedOutput("a message's content is not an object")
        if msg_type == "clear_output":
            return Filtered({"wait": bool(content.get("wait"))})
        if msg_type in _COMMS:
            return Filtered(*self._comms.check(review, msg_type, content, buffers), review.withheld)
        return Filtered(self._bundles.output(review, msg_type, content), (), review.withheld)

    def note_from_page(self, content: Content) -> None:
        """See a client's comm message on its way to the worker."""
        self._comms.note_from_page(content)

    def reply(self, level: str, msg_type: str, content: Content) -> Filtered:
        """Filter a reply. There is always content, since a client waits for it."""
        review = Review(level)
        if not isinstance(content, dict) or msg_type.removesuffix("_reply") not in _REPLIES:
            raise MalformedOutput("a reply is of an unknown kind")
        reply = dict(content)
        shown: list[Content] = []
        if "data" in reply or msg_type == "inspect_reply":
            reply |= self._bundles.display(review, reply)
        if "payload" in reply:
            payloads = (self._payload(review, p, shown) for p in field(reply, "payload", list, []))
            reply["payload"] = [payload for payload in payloads if payload is not None]
        if "user_expressions" in reply:
            results = field(reply, "user_expressions", dict, {})
            reply["user_expressions"] = {
                name: self._expression(review, field(results, name, dict)) for name in results
            }
        if "traceback" in reply:
            reply["traceback"] = traceback_lines(reply["traceback"])
        if not is_strings(reply.get("matches", [])):
            raise MalformedOutput("a reply's matches are not a list of strings")
        if not all(map(is_shallow, _unreviewed(reply))):
            raise MalformedOutput(f"a reply is nested more than {MAX_DEPTH} deep")
        return Filtered(reply, (), review.withheld, shown)

    def _expression(self, review: Review, result: Content) -> Content:
        if result.get("status") == "ok":
            return {"status": "ok", **self._bundles.display(review, result)}
        return {"status": "error", **(self._bundles.output(review, "error", result) or {})}

    def _payload(self, review: Review, payload: object, shown: list[Content]) -> Content | None:
        match payload:
            case {"source": "page", "data": dict(data), **rest}:
                start = rest.get("start")
                data = self._bundles.display(review, {"data": data})["data"]
                return {"source": "page", "data": data, "start": start if type(start) is int else 0}
            case {"source": "ask_exit", **rest}:
                return {"source": "ask_exit", "keepkernel": bool(rest.get("keepkernel"))}
            case dict() if review.level == TRUSTED and _is_passable(payload):
                return payload
            case {"source": "set_next_input", "text": str(text)}:
                review.withhold("set_next_input", "it would write a cell, so its text is shown")
                shown.append({"data": {"text/plain": text}, "metadata": {}, "transient": {}})
            case dict() if _is_passable(payload):
                review.withhold("payload", "it asks the front end for an unknown action")
            case _:
                review.withhold("payload", "it is malformed", needs=None)
        return None


def _is_passable(payload: Content) -> bool:
    return payload.get("source") != "page" and is_shallow(payload)


def _unreviewed(reply: Content) -> list[object]:
    return [v for key, v in reply.items() if key not in ("data", "payload", "user_expressions")]
