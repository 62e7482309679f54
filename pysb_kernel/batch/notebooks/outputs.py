"""Puts a run's messages into the notebook, as a front end would."""

import base64
from collections.abc import Sequence
from typing import Any

from pysb_kernel.api.outputs import Area, Displays
from pysb_kernel.session.requests import DENIAL_MIME_TYPE
from pysb_kernel.wire.frames import Buffer, Message

WIDGET_STATE = "application/vnd.jupyter.widget-state+json"


class Widget:
    def __init__(self) -> None:
        self.state: Message = {}
        self.area: Area | None = None
        self._buffers: dict[tuple[object, ...], bytes] = {}

    def update(self, data: Message, buffers: Sequence[Buffer]) -> None:
        self.state |= data["state"]
        if "outputs" in data["state"] and self.area:
            self.area = None
        paths = data.get("buffer_paths")
        for path, buffer in zip(paths if isinstance(paths, list) else (), buffers, strict=False):
            if isinstance(path, list) and all(isinstance(step, str | int) for step in path):
                self._buffers[tuple(path)] = bytes(buffer)

    def capture(self, kind: str, displays: Displays) -> Area:
        if kind == "clear_output":
            self.state["outputs"] = []
        self.area = self.area or Area(displays)
        return self.area

    def to_json(self) -> Message:
        state = dict(self.state)
        if self.area:
            given = state.get("outputs")
            state["outputs"] = [*(given if isinstance(given, list) else ()), *self.area.to_json()]
        names = ("model_name", "model_module", "model_module_version")
        model = {name: state.get(f"_{name}") for name in names} | {"state": state}
        if self._buffers:
            model["buffers"] = [
                {"path": list(path), "encoding": "base64", "data": base64.b64encode(data).decode()}
                for path, data in self._buffers.items()
            ]
        return model


class Collector:
    """What the cells of one notebook share: displays that can be updated, and widgets."""

    def __init__(self) -> None:
        self.displays = Displays()
        self._widgets: dict[str, Widget] = {}
        self._capturing: dict[str, Widget] = {}  # the innermost is last

    def publish(
        self, area: Area, request_id: str, kind: str, content: Message, buffers: Sequence[Buffer]
    ) -> None:
        if kind.startswith("comm_"):
            self._follow_widget(kind, content, buffers)
            return
        if DENIAL_MIME_TYPE not in content.get("data", ()):
            captors = [w for w in self._capturing.values() if w.state["msg_id"] == request_id]
            area = captors[-1].capture(kind, self.displays) if captors else area
        area.publish(kind, content)

    def _follow_widget(self, kind: str, content: Message, buffers: Sequence[Buffer]) -> None:
        key, data = content["comm_id"], content.get("data")
        if kind == "comm_open" and content.get("target_name") == "jupyter.widget":
            self._widgets[key] = Widget()
        elif kind == "comm_close":
            self._widgets.pop(key, None)
            self._capturing.pop(key, None)
        widget = self._widgets.get(key)
        if widget and isinstance(data, dict) and isinstance(data.get("state"), dict):
            widget.update(data, buffers)
            if "msg_id" in data["state"]:
                self._capturing.pop(key, None)
                if widget.state["msg_id"] and widget.state.get("_model_name") == "OutputModel":
                    self._capturing[key] = widget

    def save_widgets(self, metadata: Any) -> None:
        if self._widgets:
            state = {key: widget.to_json() for key, widget in self._widgets.items()}
            saved = {"version_major": 2, "version_minor": 0, "state": state}
            metadata["widgets"] = {WIDGET_STATE: saved}
