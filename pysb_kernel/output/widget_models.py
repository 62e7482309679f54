"""The core ipywidgets models and ipympl's, and what the front end does with each one's state."""

import re
from typing import Any

from pysb_kernel.output import ipympl
from pysb_kernel.output.review import words

_BASE, _CONTROLS, _OUTPUT = (f"@jupyter-widgets/{name}" for name in ("base", "controls", "output"))

_NAMESAKES = words(
    """Accordion Audio Box Button Checkbox ColorPicker ColorsInput Combobox Controller
    ControllerAxis ControllerButton DatePicker Datetime Dropdown FileUpload FloatLogSlider
    FloatRangeSlider FloatSlider FloatText FloatsInput GridBox HBox HTML HTMLMath Image
    IntRangeSlider IntSlider IntText IntsInput Label Password Play RadioButtons Select
    SelectMultiple SelectionRangeSlider SelectionSlider Stack Tab TagsInput Text Textarea Time
    ToggleButton ToggleButtons VBox Valid Video"""
)
_STYLED = words(
    """Button Checkbox Description HTML HTMLMath Label Progress Slider String Text
    ToggleButton ToggleButtons"""
)

# Model: its module, and the one view that may draw it. Another would read its state as HTML.
MODELS: dict[str, tuple[str, str | None, str | None]] = {
    **{f"{name}Model": (_CONTROLS, _CONTROLS, f"{name}View") for name in _NAMESAKES},
    **{f"{name}StyleModel": (_CONTROLS, _BASE, "StyleView") for name in _STYLED},
    "BoundedFloatTextModel": (_CONTROLS, _CONTROLS, "FloatTextView"),
    "BoundedIntTextModel": (_CONTROLS, _CONTROLS, "IntTextView"),
    "FloatProgressModel": (_CONTROLS, _CONTROLS, "ProgressView"),
    "IntProgressModel": (_CONTROLS, _CONTROLS, "ProgressView"),
    "NaiveDatetimeModel": (_CONTROLS, _CONTROLS, "DatetimeView"),
    "DirectionalLinkModel": (_CONTROLS, _CONTROLS, None),
    "LinkModel": (_CONTROLS, _CONTROLS, None),
    "LayoutModel": (_BASE, _BASE, "LayoutView"),
    "OutputModel": (_OUTPUT, _OUTPUT, "OutputView"),
    ipympl.CANVAS: (ipympl.MODULE, ipympl.MODULE, "MPLCanvasView"),
    ipympl.TOOLBAR: (ipympl.MODULE, ipympl.MODULE, "ToolbarView"),
}

HTML_MODELS = ("HTMLModel", "HTMLMathModel")
MEDIA_MODELS = ("ImageModel", "AudioModel", "VideoModel")
LINK_MODELS = ("LinkModel", "DirectionalLinkModel")
# Their value is only ever the content of an input or a tag, and is not typeset.
INPUT_MODELS = ("TextModel", "TextareaModel", "PasswordModel", "ComboboxModel", "TagsInputModel")
# Shown as text, or typeset.
TEXT_KEYS = words(
    """_figure_label _message _options_labels allowed_tags options placeholder readout titles
    tooltip tooltips"""
)
IDENTITY_KEYS = ("_model_name", "_model_module", "_view_name", "_view_module")

_VERSION = re.compile(r"[\^~]?[012]\.\d{1,3}(?:\.\d{1,3})?")


def is_css(model: str) -> bool:
    return model == "LayoutModel" or model.endswith("StyleModel")


def core_model(state: dict[str, Any]) -> str | None:
    """The model that a widget's opening state declares, if it is a core one."""
    model = state.get("_model_name")
    if not isinstance(model, str) or model not in MODELS or "_model_module" not in state:
        return None
    return model if keeps_identity(model, state) else None


def keeps_identity(model: str, state: dict[str, Any]) -> bool:
    module, view_module, view = MODELS[model]
    identity = zip(IDENTITY_KEYS, (model, module, view, view_module), strict=True)
    # Version 1 of the controls takes every description for HTML.
    major = {_OUTPUT: "1", ipympl.MODULE: "0"}.get(module, "2")
    versions = (state.get(f"_{part}_module_version", f"{major}.0.0") for part in ("model", "view"))
    return all(state.get(key, value) == value for key, value in identity) and all(
        isinstance(version, str)
        and _VERSION.fullmatch(version)
        and version.lstrip("^~")[0] == major
        for version in versions
    )
