"""Puts the pictures, audio and video that an output names by path into the output itself.

The filter lets no address through, since the browser would fetch it with the person's login. The
worker reads the file instead, so the read is judged like any other of the cell's.
"""

import base64
import html
import os
import re
import stat
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

MAX_BYTES = 25 * 10**6  # For one representation. A file past it stays an address.

_TYPES = {
    **{f".{name}": f"image/{name}" for name in ("png", "jpeg", "gif", "webp", "bmp", "avif")},
    **{f".{name}": f"audio/{name}" for name in ("wav", "ogg", "flac", "aac")},
    **{f".{name}": f"video/{name}" for name in ("mp4", "webm")},
    ".jpg": "image/jpeg",
    ".svg": "image/svg+xml",
    ".mp3": "audio/mpeg",
    ".m4a": "audio/mp4",
    ".oga": "audio/ogg",
    ".opus": "audio/ogg",
    ".ogv": "video/ogg",
    ".m4v": "video/mp4",
    ".mov": "video/mp4",
    ".mkv": "video/webm",
}
_TAG = re.compile(r"""<(?:img|audio|video|source)\s(?:[^<>"']++|"[^"]*+"|'[^']*+')*+>""", re.I)
_ATTRIBUTE = re.compile(r"""([^\s=]++)(?:\s*+=\s*+(?:"([^"]*+)"|'([^']*+)'|([^\s>]*+)))?""")
# Code comes first, so that an image which is only quoted stays as it is.
_MARKDOWN = re.compile(
    r"(?P<fence>```++|~~~++).*?(?:(?P=fence)|\Z)|`[^`]*+`"
    r"|(?P<head>!\[[^\[\]]*+\]\(\s*+|^\ {0,3}\[(?P<label>[^\[\]]++)\]:\ *+)"
    r"(?:<(?P<spaced>[^<>\n]++)>|(?P<path>(?:[^\s()]++|\([^\s()]*+\))++))"
    rf"|(?P<tag>{_TAG.pattern})",
    re.DOTALL | re.MULTILINE | re.IGNORECASE,
)
_IMAGE_REFERENCE = re.compile(r"!\[([^\[\]]*+)\](?:\[([^\[\]]*+)\]|(?!\())")
_REMOTE = re.compile(r"[A-Za-z][\w+.-]*+:|//")
_MAX_ADDRESS = 4096

Inline = Callable[[str], str | None]


class LocalMedia:
    def __init__(self) -> None:
        self._folder: str | None = None

    def follow(self, briefing: dict[str, Any]) -> None:
        """Under `text` none would be shown, and under `trusted` the browser loads them itself."""
        is_needed = briefing.get("outputs") in ("safe", "scripts")
        self._folder = briefing["folder"] if is_needed else None

    def inlined(self, content: dict[str, Any]) -> dict[str, Any]:
        data = content.get("data")
        if self._folder is None or not isinstance(data, dict):
            return content
        changed = {
            mime: rewrite(text, _Reader(self._folder).address_of)
            for mime, rewrite in (("text/html", _in_html), ("text/markdown", _in_markdown))
            if isinstance(text := data.get(mime), str)
        }
        return {**content, "data": data | changed} if changed else content


class _Reader:
    def __init__(self, folder: str) -> None:
        self._folder = folder  # As in a browser, paths start from the notebook, whatever the cwd.
        self._room = MAX_BYTES

    def address_of(self, address: str) -> str | None:
        """A `data:` address in place of this one, or None to leave it for the filter."""
        if len(address) > _MAX_ADDRESS or _REMOTE.match(address):
            return None
        path = unquote(re.split("[?#]", address)[0])
        mime = _TYPES.get(os.path.splitext(path)[1].lower())
        if mime is None or "\0" in path:
            return None
        try:
            content = self._read(os.path.join(self._folder, path))
        except OSError as error:
            if os.path.isabs(path) and not isinstance(error, PermissionError):
                return None  # It may be one of the Jupyter server's addresses.
            # It shows as broken. If the read was refused, that has a denial of its own.
            return f"data:{mime};base64," if mime.startswith("image/") else ""
        if content is None:
            return None
        self._room -= len(content)
        start = re.search(r"#t=[\d.,:]+\Z", address)
        return f"data:{mime};base64,{base64.b64encode(content).decode()}{start[0] if start else ''}"

    def _read(self, path: str) -> bytes | None:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > self._room:
            return None
        with open(path, "rb") as file:
            return file.read(self._room)


def _in_html(markup: str, inline: Inline) -> str:
    def attribute(found: re.Match[str]) -> str:
        address = found[2] or found[3] or found[4]
        if not address or found[1].lower() not in ("src", "poster"):
            return found[0]
        inlined = inline(html.unescape(address).strip())
        return found[0] if inlined is None else f'{found[1]}="{inlined}"'

    return _TAG.sub(lambda tag: _ATTRIBUTE.sub(attribute, tag[0]), markup)


def _in_markdown(text: str, inline: Inline) -> str:
    labels = {(label or alt).lower() for alt, label in _IMAGE_REFERENCE.findall(text)}

    def part(found: re.Match[str]) -> str:
        if found["tag"]:
            return _in_html(found[0], inline)
        if not found["head"] or (found["label"] and found["label"].lower() not in labels):
            return found[0]
        inlined = inline(found["spaced"] or found["path"])
        return found[0] if inlined is None else found["head"] + (inlined or "<>")

    return _MARKDOWN.sub(part, text)
