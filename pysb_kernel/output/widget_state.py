"""The state of one core widget under `safe`. What cannot be cleaned is left out of the update."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pysb_kernel.output import css, ipympl, tex, urls
from pysb_kernel.output import widget_models as models
from pysb_kernel.output.bundles import BundleFilter, is_reserved
from pysb_kernel.output.review import MalformedOutput, OutputRefused, Review, has_markup, is_strings
from pysb_kernel.wire.frames import Buffer

State = dict[str, Any]

_KEY = re.compile(r"_?[A-Za-z]\w*")
_MEDIA_FORMAT = re.compile(r"[A-Za-z0-9.-]{1,40}")
_UNSURE = re.compile(r"[=\\]|&(?:#|bsol)")
_ICON = re.compile(r"[\w-]*+(?: fa-[\w-]++)*+")
# No output's style sheet reaches a widget, so any other class could only borrow the page's rules.
_CLASSES = ("widget-interact",)
_REFERENCE = "IPY_MODEL_"
_SVG = "svg+xml"
_LINKED_NUMBERS = ("index", "selected_index", "min", "max", "step", "disabled", "playing")


@dataclass(slots=True)
class Widget:
    """What the front end holds. `model` is None for anything but a core widget."""

    model: str | None
    shown: bool
    format: object = None
    code: dict[str, bytes] = field(default_factory=dict)  # Digests, for one that is not core.


class StateFilter:
    def __init__(self, bundles: BundleFilter, widgets: Mapping[str, Widget]) -> None:
        self._bundles = bundles
        self._widgets = widgets

    def clean(self, review: Review, model: str, state: State) -> State:
        if not models.keeps_identity(model, state):
            raise OutputRefused("it changes which code draws the widget")
        kept = {}
        for key, value in state.items():
            review.spend(2)
            try:
                kept[key] = self._value(review, model, key, value)
            except OutputRefused as refusal:
                review.withhold(f"{model.removesuffix('Model')}.{key}", str(refusal))
        if model in models.LINK_MODELS:
            self._check_link(model, kept)  # An end that is left out keeps its earlier value.
        return kept

    def outputs(self, review: Review, outputs: object) -> list[State]:
        """An Output widget's outputs. They pass through the worker, so they hold no denial."""
        if not isinstance(outputs, list):
            raise OutputRefused("it is not a list of outputs")
        cleaned = (self._output(review, output) for output in outputs)
        return [output for output in cleaned if output is not None]

    def _output(self, review: Review, output: Any) -> State | None:
        match output:
            case {"data": dict(data)} if any(map(is_reserved, data)):
                # Most likely one of the host's, captured by the widget and echoed.
                output = {**output, "data": {k: v for k, v in data.items() if not is_reserved(k)}}
            case {"text": list(lines)} if is_strings(lines):
                output = {**output, "text": "".join(lines)}
        try:
            kind = output.get("output_type") if isinstance(output, dict) else None
            cleaned = self._bundles.output(review, str(kind), output)
        except MalformedOutput:  # The list is the cell's to fill, so this is no forged frame.
            review.withhold("Output.outputs", "an entry is not an output", needs=None)
            return None
        return cleaned and {"output_type": kind, **cleaned}

    def _value(self, review: Review, model: str, key: str, value: Any) -> Any:
        if not _KEY.fullmatch(key):
            raise OutputRefused("it is not the name of a trait")
        if (model, key) == ("OutputModel", "outputs"):
            return self.outputs(review, value)
        if key == "value" and model in models.HTML_MODELS:
            return self._bundles.markup(review, _string(value))
        if key == "value" and model in models.INPUT_MODELS:
            return value if is_strings(value) else _string(value)
        if model in (ipympl.CANVAS, ipympl.TOOLBAR):
            value = ipympl.checked(key, value)
        if key == "description":
            return _description(review, _string(value))
        if key in models.TEXT_KEYS or (model, key) == ("LabelModel", "value"):
            _require(review, value, tex.is_harmless)
            return value
        # The front end shows an error's text as HTML, and errors quote the state that caused them.
        _require(review, value, lambda text: not has_markup(text) and tex.is_harmless(text))
        if models.is_css(model) and not key.startswith("_"):
            _require(review, _string(value or ""), lambda text: css.loads_nothing(review, text))
        if key == "_dom_classes":
            _require_each(value, _CLASSES.__contains__)
        if key == "icons":
            _require_each(value, _ICON.fullmatch)
        if key == "children" and isinstance(value, list):
            # One missing child would keep the whole box from being drawn.
            return [child for child in value if (found := self._find(child)) is None or found.shown]
        return value

    def _find(self, reference: object) -> Widget | None:
        if not isinstance(reference, str) or not reference.startswith(_REFERENCE):
            return None
        return self._widgets.get(reference.removeprefix(_REFERENCE))

    def _check_link(self, model: str, state: State) -> None:
        """A link copies state inside the browser, where this filter never sees it."""
        if "source" not in state and "target" not in state:
            return
        source, target = self._end(state.get("source")), self._end(state.get("target"))
        if not _may_flow(source, target) or (
            model == "LinkModel" and not _may_flow(target, source)
        ):
            raise OutputRefused("it links unchecked text to where the page would interpret it")

    def _end(self, end: object) -> tuple[str, str]:
        match end:
            # A withheld widget's id may yet be opened as one of another kind.
            case [reference, str(key)] if (widget := self._find(reference)) and widget.shown:
                if widget.model:
                    return widget.model, key
        raise OutputRefused("it links something other than a core widget")


def _may_flow(source: tuple[str, str], target: tuple[str, str]) -> bool:
    (source_model, source_key), (target_model, target_key) = source, target
    if target_model in models.INPUT_MODELS and target_key == "value":
        return True
    free_text = (*models.INPUT_MODELS, *models.HTML_MODELS, *models.MEDIA_MODELS, "LabelModel")
    if source_key not in _LINKED_NUMBERS and (source_key != "value" or source_model in free_text):
        return False
    if models.is_css(target_model):
        return target_key.endswith("_color")
    if target_key == "value":
        return target_model not in (*models.MEDIA_MODELS, *models.HTML_MODELS)
    return target_key in _LINKED_NUMBERS


def clean_media(review: Review, widget: Widget, state: State, value: Buffer | None) -> State:
    """The format says how the bytes are read, so the page gets the two together or not at all.

    It drops an update that it cannot apply, and may hold an earlier one of either.
    """
    form = _string(state.get("format", widget.format))
    if "value" in state:
        raise OutputRefused("its value is not bytes")
    if form == "url":
        raise OutputRefused("the browser would load it from an address")
    is_svg = form == _SVG and widget.model == "ImageModel"
    if not is_svg and not _MEDIA_FORMAT.fullmatch(form):
        raise OutputRefused("its format is not a plain name")
    if value is not None and urls.is_playlist(bytes(value[:16])):
        raise OutputRefused("it is a playlist, which the browser would fetch from")
    if value is not None and is_svg:
        # Opened in a tab of its own, the image would be a document with the page's rights.
        from pysb_kernel.output import svg

        if not svg.is_inert(review, str(value, "utf-8", "replace")):
            raise OutputRefused("its SVG could run script or load something")
    widget.format = form
    if value is not None:
        return {**state, "format": form}
    return {key: item for key, item in state.items() if not (is_svg and key == "format")}


def _string(value: object) -> str:
    if not isinstance(value, str):
        raise OutputRefused("it is not text")
    return value


def _description(review: Review, text: str) -> str:
    """A later update can have it read as HTML, so it must be safe both ways."""
    review.spend_on_text(text)
    tex.require_harmless(text)
    if "<" not in text and "&" not in text:
        return text
    from pysb_kernel.output.html import clean_label

    losses = review.losses
    cleaned = clean_label(review, text)
    # With no attribute, the front end's own cleaning leaves nothing that could load.
    # It also drops some elements whole, which could join the halves of a TeX command.
    is_bare = review.losses == losses and not (has_markup(text) and _UNSURE.search(text))
    return text if is_bare else cleaned


def _require_each(names: Any, is_allowed: Callable[[str], object]) -> None:
    if not is_strings(names) or not all(map(is_allowed, names)):
        raise OutputRefused("a class of the page's own could lay it over the notebook")


def _require(review: Review, value: object, is_allowed: Callable[[str], bool]) -> None:
    review.spend(2)
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            # The page may join a list into one text, where another item opens the formula.
            _require(review, f"${item}" if isinstance(item, str) else item, is_allowed)
    elif isinstance(value, str):
        review.spend_on_text(value)
        if not is_allowed(value):
            raise OutputRefused("the page could run it, load it, or be covered by it")
