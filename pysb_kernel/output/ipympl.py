"""ipympl's canvas and toolbar under `safe`. Its installed front end only draws pictures."""

import json
import re
from typing import Any

from pysb_kernel.output.review import Content, OutputRefused, is_strings, words

MODULE = "jupyter-matplotlib"
CANVAS, TOOLBAR = "MPLCanvasModel", "ToolbarModel"

_PICTURE = "data:image/png;base64,"
_NAME = re.compile(r"[\w-]*")
_NAMED_KEYS = words("_current_action _cursor _image_mode button_style position toolbar_position")
_MESSAGES = words("binary capture_scroll draw history_buttons navigate_mode resize rubberband save")
_FORMATS = words("avif eps gif jpeg jpg pdf pgf png ps raw rgba svg svgz tif tiff webp")
_MAX_MESSAGE = 1000


def checked(key: str, value: Any) -> Any:
    """A trait's value, once it is known that the front end will not take it for an address."""
    if key == "_data_url" and value is not None:
        if not isinstance(value, str):
            raise OutputRefused("it is not a picture")
        # With no front end yet, ipympl leaves the head out, which would make it an address.
        return _PICTURE + value.removeprefix(_PICTURE)
    if key in _NAMED_KEYS and not (isinstance(value, str) and _NAME.fullmatch(value)):
        raise OutputRefused("it is not a plain name")
    if key == "toolitems" and not (isinstance(value, list) and all(map(_is_button, value))):
        raise OutputRefused("it is not a list of buttons")
    return value


def asks_to_save(data: object) -> bool:
    """Whether a message from the page says that the person pressed the Download button."""
    match data:
        case {"content": {"type": "toolbar_button", "name": "save_figure"}}:
            return True
    return False


def message(content: object, may_save: bool) -> tuple[Content, bool]:
    """Rebuild a message to the canvas, and say whether it starts a download."""
    match _parsed(content):
        case {"type": "save", "format": str(form)} if may_save and form in _FORMATS:
            return {"data": json.dumps({"type": "save", "format": form})}, True
        case {"type": "save"}:
            raise OutputRefused("it would download a file that nobody asked for, or no picture")
        case {"type": str(kind)} as fields if kind in _MESSAGES:
            return {"data": json.dumps(fields)}, False
    raise OutputRefused("it is not one of ipympl's messages")


def _parsed(content: object) -> object:
    match content:
        case {"data": str(text)} if len(text) <= _MAX_MESSAGE and text.count("[") < 10:
            try:
                return json.loads(text)
            except ValueError:
                pass
    return None


def _is_button(item: Any) -> bool:
    return is_strings(item) and len(item) == 4 and all(map(_NAME.fullmatch, item[2:]))
