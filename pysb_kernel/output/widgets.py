"""Comms. Under `safe` only the core widgets have one, and only for what their protocol defines."""

import json
from collections import ChainMap, OrderedDict
from collections.abc import Sequence
from typing import Any

from pysb_kernel.output import ipympl
from pysb_kernel.output import widget_models as models
from pysb_kernel.output.bundles import BundleFilter, digest
from pysb_kernel.output.review import (
    MAX_DEPTH,
    SAFE,
    TEXT,
    TRUSTED,
    Content,
    MalformedOutput,
    OutputRefused,
    Review,
    field,
    is_shallow,
)
from pysb_kernel.output.widget_state import State, StateFilter, Widget, clean_media
from pysb_kernel.wire.frames import Buffer

HOST_TARGET = "pysb"
WIDGET_TARGET = "jupyter.widget"
MAX_COMMS = 200_000  # Open at once. As many closed ones are remembered.
MAX_WITHHELD = 10_000  # The host hears no more of these, not even that they close.

_MAX_ID = 128
_UPDATES = ("update", "echo_update")
# What picks a custom widget's code and style. The last two are anywidget's.
_CODE_KEYS = (
    *models.IDENTITY_KEYS,
    *("_model_module_version", "_view_module_version", "_dom_classes", "_esm", "_css"),
)
_PROTOTYPES = ("__proto__", "constructor", "prototype")
_NO_WIDGETS = "only text and raster images are shown"

Passed = tuple[Content | None, Sequence[Buffer]]
Attachments = list[tuple[list[Any], Buffer]]

_NOTHING: Passed = (None, ())


class CommFilter:
    def __init__(self, bundles: BundleFilter) -> None:
        self._open: dict[str, Widget] = {}
        self._closed: dict[str, Widget] = {}
        self._withheld: OrderedDict[str, Widget] = OrderedDict()
        self._may_save = False  # The person has pressed the Download button of an ipympl figure.
        self._states = StateFilter(bundles, ChainMap(self._open, self._withheld))

    def is_shown(self, comm_id: str) -> bool:
        return comm_id in self._open or comm_id in self._closed

    def note_from_page(self, content: Content) -> None:
        toolbar = self._open.get(str(content.get("comm_id")))
        if toolbar and toolbar.model == ipympl.TOOLBAR and ipympl.asks_to_save(content.get("data")):
            self._may_save = True

    def check(
        self, review: Review, kind: str, content: Content, buffers: Sequence[Buffer]
    ) -> Passed:
        comm_id, data = field(content, "comm_id", str), content.get("data", {})
        if len(comm_id) > _MAX_ID or not is_shallow(data):
            detail = f"its id is too long, or it is nested more than {MAX_DEPTH} deep"
            review.withhold("comm", detail, needs=None)
            return _NOTHING
        if kind == "comm_open":
            opened = self._opening(review, comm_id, content, buffers)
            self._set_aside_if_withheld(comm_id)
            return opened
        widget = self._open.get(comm_id) or self._withheld.get(comm_id)
        if kind == "comm_close":
            self._close(comm_id)
            if review.level != TRUSTED:
                data, buffers = {}, ()
        # A withheld comm was reported when it opened.
        if widget is not None and not widget.shown:
            return _NOTHING
        if kind == "comm_msg" and not _is_granted(review, comm_id, widget, data):
            try:
                data, buffers = self._message(review, widget, data, buffers)
            except OutputRefused as refusal:
                _report(review, widget, refusal)
                return _NOTHING
        return {"comm_id": comm_id, "data": data}, buffers

    def _opening(
        self, review: Review, comm_id: str, content: Content, buffers: Sequence[Buffer]
    ) -> Passed:
        target, data = field(content, "target_name", str), content.get("data", {})
        state = data.get("state") if isinstance(data, dict) and target == WIDGET_TARGET else None
        widget = Widget(models.core_model(state) if isinstance(state, dict) else None, shown=False)
        earlier = self._open.get(comm_id) or self._closed.get(comm_id)
        if earlier is not None and earlier.model != widget.model:
            # The front end might keep the first, and read the second's text as HTML.
            review.withhold("comm", "its id belongs to another kind of widget", needs=None)
            return _NOTHING
        if len(self._open) >= MAX_COMMS:
            review.withhold("comm", f"more than {MAX_COMMS:,} are open", needs=None)
            return _NOTHING
        widget = self._open[comm_id] = earlier or widget
        if target == HOST_TARGET:
            review.withhold(f"comm {target}", "only the host may use this target", needs=None)
            return _NOTHING
        if review.level != TRUSTED and widget.model is None:
            name = state.get("_model_module") if isinstance(state, dict) else target
            target = f"comm {name}" if isinstance(name, str) else "comm"
            review.withhold(target, "only the core widgets may talk to the page")
            return _NOTHING
        try:
            data, buffers = self._update(review, widget, data, buffers)
        except OutputRefused as refusal:
            _report(review, widget, refusal)
            return _NOTHING
        widget.shown = True
        if widget.model is None and isinstance(state, dict):
            widget.code = {key: digest(json.dumps(state.get(key))) for key in _CODE_KEYS}
        opened = {"comm_id": comm_id, "target_name": target, "data": data}
        if "target_module" in content:  # It names script for the classic notebook to load.
            module = content["target_module"]
            trusted = review.level == TRUSTED and isinstance(module, str)
            opened["target_module"] = module if trusted else None
        return opened, buffers

    def _set_aside_if_withheld(self, comm_id: str) -> None:
        self._withheld.pop(comm_id, None)
        if comm_id in self._open and not self._open[comm_id].shown:
            self._withheld[comm_id] = self._open.pop(comm_id)
            if len(self._withheld) > MAX_WITHHELD:
                self._withheld.popitem(last=False)

    def _close(self, comm_id: str) -> None:
        if comm_id in self._open:
            self._closed[comm_id] = self._open.pop(comm_id)
        if len(self._closed) > MAX_COMMS:
            self._closed = dict(list(self._closed.items())[MAX_COMMS // 2 :])

    def _message(
        self, review: Review, widget: Widget | None, data: Any, buffers: Sequence[Buffer]
    ) -> tuple[Any, Sequence[Buffer]]:
        match data:
            case {"method": "update_states", "states": dict()} if widget is None:
                return self._all_states(review, data, buffers)
            case {"method": method} if method in _UPDATES and widget is not None:
                update, buffers = self._update(review, widget, data, buffers)
                return {**update, "method": method}, buffers
            case _ if review.level == TRUSTED:
                return data, buffers
            case {"method": "custom", "content": {"do": "focus" | "blur" as action}} if (
                widget is not None and widget.model and review.level != TEXT
            ):
                return {"method": "custom", "content": {"do": action}}, ()
            case {"method": "custom", "content": content} if (
                widget is not None and widget.model == ipympl.CANVAS and review.level != TEXT
            ):
                content, saves = ipympl.message(content, self._may_save)
                self._may_save &= not saves
                return {"method": "custom", "content": content}, buffers
        raise OutputRefused("it is not a message of the core widgets")

    def _update(
        self, review: Review, widget: Widget, data: Any, buffers: Sequence[Buffer]
    ) -> tuple[Any, Sequence[Buffer]]:
        state = data.get("state") if isinstance(data, dict) else None
        if review.level == TRUSTED:
            if isinstance(state, dict):
                data = {**data, "state": self._trusted_state(review, widget, state)}
            return data, buffers
        if not isinstance(state, dict):
            raise OutputRefused("it has no state")
        state, attached = self._safe_state(review, widget, state, _attachments(data, buffers))
        paths = [path for path, _ in attached]
        return {"state": state, "buffer_paths": paths}, [buffer for _, buffer in attached]

    def _trusted_state(self, review: Review, widget: Widget, state: State) -> State:
        """Unfiltered, but a later cell under `safe` must be judged by what the page then holds."""
        if widget.model and not models.keeps_identity(widget.model, state):
            widget.model = None
        if widget.model in models.MEDIA_MODELS:
            widget.format = _format(state, widget)
        if isinstance(state.get("outputs"), list) and widget.model == "OutputModel":
            return {**state, "outputs": self._states.outputs(review, state["outputs"])}
        return state

    def _safe_state(
        self, review: Review, widget: Widget, state: State, attached: Attachments
    ) -> tuple[State, Attachments]:
        if widget.model is None:
            raise OutputRefused("only the core widgets may talk to the page")
        if review.level == TEXT:
            raise OutputRefused(_NO_WIDGETS)
        if widget.model in models.MEDIA_MODELS:
            if [path for path, _ in attached] not in ([], [["value"]]):
                raise OutputRefused("it puts bytes where the widget takes none")
            state = clean_media(review, widget, state, attached[0][1] if attached else None)
        elif attached and (
            widget.model != "FileUploadModel" or not all(_is_upload(path) for path, _ in attached)
        ):
            raise OutputRefused("it puts bytes where the widget takes none")
        return self._states.clean(review, widget.model, state), attached

    def _all_states(
        self, review: Review, data: Content, buffers: Sequence[Buffer]
    ) -> tuple[Content, Sequence[Buffer]]:
        """The answer to a reloaded page, which asks for every widget on a comm that it opens."""
        attached: dict[str, Attachments] = {}
        for (comm_id, *path), buffer in _attachments(data, buffers):
            attached.setdefault(str(comm_id), []).append((path[1:], buffer))
        states: Content = {}
        kept: Attachments = []
        for comm_id, entry in data["states"].items():
            widget = self._open.get(comm_id)
            if widget is None or not isinstance(entry, dict):
                continue
            own = attached.get(comm_id, [])
            try:
                update = {"state": entry.get("state"), "buffer_paths": [path for path, _ in own]}
                if widget.code and _is_granted(review, comm_id, widget, update):
                    states[comm_id] = _entry_of(entry["state"])
                else:
                    states[comm_id] = self._entry(review, widget, entry, own)
            except OutputRefused as refusal:
                _report(review, widget, refusal)
            else:
                kept += [([comm_id, "state", *path], b) for path, b in own]
        paths = [path for path, _ in kept]
        answer = {"method": "update_states", "states": states, "buffer_paths": paths}
        return answer, [buffer for _, buffer in kept]

    def _entry(
        self, review: Review, widget: Widget, entry: Content, attached: Attachments
    ) -> Content:
        state = entry.get("state")
        if not isinstance(state, dict):
            raise OutputRefused("it has no state")
        if review.level == TRUSTED:
            return {**entry, "state": self._trusted_state(review, widget, state)}
        if models.core_model(state) is None or "_model_module_version" not in state:
            raise OutputRefused("only the core widgets may talk to the page")
        return _entry_of(state) | {"state": self._safe_state(review, widget, state, attached)[0]}


def _entry_of(state: State) -> Content:
    names = ("model_name", "model_module", "model_module_version")
    return {name: state.get(f"_{name}") for name in names} | {"state": state}


def _is_granted(review: Review, comm_id: str, widget: Widget | None, data: Any) -> bool:
    """Whether it is for a custom widget that a person let open, and leaves its code as it was."""
    if comm_id not in review.granted or widget is None or widget.model or review.level == TRUSTED:
        return False
    if not widget.code:
        return True  # Its comm is no widget's.
    match data:
        case {"state": dict(state), "buffer_paths": list(paths)}:
            given = {key: digest(json.dumps(state[key])) for key in _CODE_KEYS if key in state}
            is_same = given.items() <= widget.code.items() and "__proto__" not in state
            return is_same and all(map(_leads_to_a_value, paths))
        case {"method": "custom"}:
            return True
    return False


def _leads_to_a_value(path: object) -> bool:
    """The page follows a buffer's path blindly, and reads the step `["_esm"]` as `"_esm"`."""
    if not isinstance(path, list) or not path or path[0] in _CODE_KEYS:
        return False
    return all(isinstance(step, str | int) and step not in _PROTOTYPES for step in path)


def _report(review: Review, widget: Widget | None, refusal: OutputRefused) -> None:
    if str(refusal) == _NO_WIDGETS:
        review.withhold("widgets", _NO_WIDGETS, needs=SAFE)
    else:
        name = widget.model.removesuffix("Model") if widget and widget.model else "comm"
        review.withhold(name, str(refusal))


def _format(state: State, widget: Widget) -> object:
    form = state.get("format", widget.format)
    # Only a short name is worth keeping; the rest are refused alike.
    return form if form is None or (isinstance(form, str) and len(form) <= _MAX_ID) else "url"


def _attachments(data: Content, buffers: Sequence[Buffer]) -> Attachments:
    try:
        paths = field(data, "buffer_paths", list, [])
    except MalformedOutput:
        raise OutputRefused("its buffer paths are not a list") from None
    if len(paths) != len(buffers) or not all(isinstance(path, list) and path for path in paths):
        raise OutputRefused("its buffers do not match their paths")
    return list(zip(paths, buffers, strict=True))


def _is_upload(path: list[Any]) -> bool:
    return len(path) == 3 and path[::2] == ["value", "content"] and type(path[1]) is int
