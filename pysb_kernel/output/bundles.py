"""Outputs and their MIME bundles: which representations each level lets through."""

import importlib
import re
from collections.abc import Callable
from typing import Any

from pysb_kernel.output import altair, bokeh
from pysb_kernel.output.review import (
    MAX_DEPTH,
    SAFE,
    SCRIPTS,
    TEXT,
    TRUSTED,
    Content,
    MalformedOutput,
    NothingToShow,
    OutputRefused,
    Review,
    field,
    is_shallow,
    is_strings,
)

HTML = "text/html"
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"

_RESERVED = "application/vnd.pysb."
# By these the host finds a withheld display again, so no worker may send either.
HOST_ID_PREFIX = "pysb-withheld-"
WITHHELD_MARK = f"{_RESERVED}withheld"

_PLAIN = {"text/plain", "application/vnd.jupyter.stdout", "application/vnd.jupyter.stderr"}
# Source code and tables, which front ends show as text.
_SOURCE = re.compile(r"text/(?:x-[a-z0-9.+-]{1,60}|csv|tab-separated-values)")
# How VS Code's completions and Variables view get their answers. Nothing renders these.
_ANSWER = re.compile(r"application/vnd\.vscode\.bg\.execution\.\d{1,12}(?:\.result|\.error)?")
_RASTER = {f"image/{name}" for name in ("png", "jpeg", "gif", "webp", "bmp")}

# The module that checks each type, imported on first use. Its `check(review, mime, value)` returns
# the type and value to send, or raises OutputRefused.
_TEXT_CHECKERS = {
    HTML: "html",
    "application/mathml+xml": "html",
    "application/mathml-presentation+xml": "html",
    "text/mathml": "html",
    "text/markdown": "markdown",
    "text/latex": "tex",
    "image/svg+xml": "svg",
    "application/javascript": "frame",
    "text/javascript": "frame",
}
_CHECKERS = {
    **_TEXT_CHECKERS,
    "application/vnd.plotly.v1+json": "plotly",
    **{f"application/vnd.vegalite.v{major}{end}json": "vega" for major in "3456" for end in "+."},
}
_SAFE_TYPES = {*_CHECKERS, "application/json", WIDGET_VIEW}

_WORDS = re.compile(r"[\w .,%+#@-]*")
_REMEMBERED = 4096
_ENTRY_STEPS = 10


class BundleFilter:
    def __init__(self, is_shown: Callable[[str], bool]) -> None:
        self._is_shown = is_shown
        # An Output widget sends its outputs back through the worker, our own frames included.
        self._made: dict[bytes, None] = {}

    def output(self, review: Review, kind: str, content: Content) -> Content | None:
        """Rebuild an output from the fields that the protocol gives its kind."""
        if kind == "stream":
            if content.get("name") not in ("stdout", "stderr"):
                raise MalformedOutput("a stream is neither stdout nor stderr")
            return {"name": content["name"], "text": field(content, "text", str)}
        if kind == "error":
            names = {key: field(content, key, str, "") for key in ("ename", "evalue")}
            return {**names, "traceback": traceback_lines(content.get("traceback"))}
        if kind not in ("display_data", "update_display_data", "execute_result"):
            raise MalformedOutput("a message is of a kind that a worker does not send")
        display_id = display_id_of(content)
        if str(display_id).startswith(HOST_ID_PREFIX):
            if kind == "update_display_data":
                review.withhold("an update", "only the host may use its display id", needs=None)
                return None
            display_id = None
        output = self.display(review, content)
        if field(content, "data", dict) and not output["data"]:
            return None
        if kind == "execute_result":
            count = content.get("execution_count")
            output["execution_count"] = count if type(count) is int else None
        if "transient" in content:
            output["transient"] = {} if display_id is None else {"display_id": display_id}
        return output

    def display(self, review: Review, content: Content) -> Content:
        """Return the `data` and `metadata` of a display."""
        bundle = given = field(content, "data", dict, {})
        if review.level in (SAFE, SCRIPTS):
            bundle = altair.as_chart(bundle)
        if review.level != TRUSTED:
            bundle = bokeh.withheld(review, bundle)
        data: Content = {}
        for mime, value in bundle.items():
            if not self._admits(review, mime, value):
                continue
            try:
                sent, value = self._representation(review, mime, value)
            except OutputRefused as refusal:
                review.withhold(refusal.target or mime, str(refusal))
            except NothingToShow:
                continue
            else:
                # One that became HTML gives way to the author's own, which front ends prefer too.
                if sent == mime or sent not in bundle:
                    data.setdefault(sent, value)
        absent = (given.keys() | bundle.keys()) - data.keys()
        metadata = _metadata(review, field(content, "metadata", dict, {}), absent)
        return {"data": data, "metadata": metadata}

    def markup(self, review: Review, source: str) -> str:
        try:
            return str(self._representation(review, HTML, source)[1])
        except NothingToShow:
            return ""

    def _admits(self, review: Review, mime: str, value: object) -> bool:
        if is_reserved(mime):
            review.withhold(mime, "only the host may send this type", needs=None)
        elif not isinstance(value, str) and not is_shallow(value):
            review.withhold(mime, f"it is nested more than {MAX_DEPTH} deep", needs=None)
        elif (
            review.level == TRUSTED or _is_text(mime) or mime in _RASTER or _ANSWER.fullmatch(mime)
        ):
            return True
        elif mime not in _SAFE_TYPES:
            review.withhold(mime, "the filter cannot check this type")
        elif review.level == TEXT and _CHECKERS.get(mime) == "frame":
            review.withhold_script()
        elif review.level == TEXT:
            review.withhold(mime, "only text and raster images are shown", needs=SAFE)
        else:
            return True
        return False

    def _representation(self, review: Review, mime: str, value: Any) -> tuple[str, Any]:
        if review.level == TRUSTED or mime == "application/json" or _ANSWER.fullmatch(mime):
            return mime, value
        if mime == WIDGET_VIEW:
            return mime, self._widget_view(value)
        if _is_text(mime):
            return mime, _text(value)
        if mime in _RASTER:
            return mime, _raster(_text(value))
        if mime in _TEXT_CHECKERS:
            value = _text(value)
            review.spend(_ENTRY_STEPS)
            review.spend_on_text(value)
            if mime == HTML and self._is_echo(review, value):
                return mime, value
        checker = importlib.import_module(f"{__package__}.{_CHECKERS[mime]}")
        sent, checked = checker.check(review, mime, value)
        if sent == HTML and checked != value:
            self._made[digest(checked)] = None
            if len(self._made) > _REMEMBERED:
                del self._made[next(iter(self._made))]
        return sent, checked

    def _is_echo(self, review: Review, markup: str) -> bool:
        # A frame that was made under `scripts` must not run again under `safe`.
        may_pass = review.level == SCRIPTS or "<iframe" not in markup
        return may_pass and bool(self._made) and digest(markup) in self._made

    def _widget_view(self, view: object) -> Content:
        match view:
            case {"model_id": str(model_id)} if self._is_shown(model_id):
                return {"version_major": 2, "version_minor": 0, "model_id": model_id}
        raise OutputRefused("its widget was withheld")


def display_id_of(content: Content) -> str | int | None:
    transient = content.get("transient")  # Cell code may pass anything.
    display_id = transient.get("display_id") if isinstance(transient, dict) else None
    return display_id if isinstance(display_id, str | int) else None


def is_reserved(mime: str) -> bool:
    return mime.strip().lower().startswith(_RESERVED)


def traceback_lines(traceback: object) -> list[str]:
    """An exception may render its own traceback, and IPython sends whatever that returns."""
    lines = traceback if isinstance(traceback, list) else [traceback]
    return [line for line in lines if isinstance(line, str)]


def _is_text(mime: str) -> bool:
    return mime in _PLAIN or _SOURCE.fullmatch(mime) is not None


def digest(text: str) -> bytes:
    import hashlib  # Loads OpenSSL, which start-up does without.

    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest()


def _text(value: Any) -> str:
    if is_strings(value):
        return "".join(value)
    if not isinstance(value, str):
        raise OutputRefused("it is not text")
    return value


def _raster(encoded: str) -> str:
    # Exporters paste this into an attribute. Single-character searches run at memory speed.
    if '"' in encoded or "<" in encoded:
        raise OutputRefused("it is not base64")
    return encoded


def _metadata(review: Review, metadata: Content, absent: set[str]) -> Content:
    if not is_shallow(metadata):
        review.withhold("metadata", f"it is nested more than {MAX_DEPTH} deep", needs=None)
        return {}
    metadata = {k: v for k, v in metadata.items() if k not in absent and not is_reserved(k)}
    try:
        return metadata if review.level == TRUSTED else _hints(review, metadata)
    except OutputRefused as refusal:
        review.withhold("metadata", str(refusal))
        return {}


def _hints(review: Review, metadata: Content) -> Content:
    """Keep sizes, flags and plain words: nothing that a renderer could take for an address."""
    kept = {}
    for key, value in metadata.items():
        review.spend(1)
        if key == "isolated":
            continue  # It asks for a frame with the page's own rights; cleaned HTML needs none.
        if key == "filenames" or (key == "embed_options" and not _is_plain_embedding(value)):
            review.withhold(f"metadata {key}", "it can name something for the browser to load")
        elif isinstance(value, dict):
            kept[key] = _hints(review, value)
        elif _is_hint(review, value) or (key == "alt" and _is_caption(value)):
            kept[key] = value
        else:
            review.withhold(f"metadata {key}", "it is more than numbers and plain words")
    return kept


def _is_plain_embedding(options: object) -> bool:
    from pysb_kernel.output.vega import is_plain_embedding

    return is_plain_embedding(options)


def _is_hint(review: Review, value: object) -> bool:
    if isinstance(value, list):
        review.spend(len(value))
        return all(_is_hint(review, item) for item in value)
    if isinstance(value, str):
        review.spend(len(value) // 50)
        return _WORDS.fullmatch(value) is not None
    return not isinstance(value, dict)


def _is_caption(value: object) -> bool:
    return isinstance(value, str) and '"' not in value and "<" not in value
