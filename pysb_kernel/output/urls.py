"""The addresses that may stay in an output: links to click, and media that holds its own bytes."""

import binascii
import re

_LINK = re.compile(r"(?:https?://|mailto:|[^\x00-\x1f:/?#]*+(?!:))[^\x00-\x1f]*+", re.IGNORECASE)
_IMAGE = re.compile(r"data:image/(?:png|jpe?g|gif|webp|bmp|avif|svg\+xml)[;,]", re.IGNORECASE)
_RECORDING = re.compile(r"data:(?:audio|video)/[\w.+-]+;base64,\s{0,8}([A-Za-z0-9+/]{16})")
_FRAGMENT = re.compile(r"#[\w.:-]+")


def is_link(url: str) -> bool:
    """Whether following it opens a page rather than runs script."""
    return _LINK.fullmatch(url) is not None


def is_fragment(url: str) -> bool:
    return _FRAGMENT.fullmatch(url) is not None


def is_inline_image(url: str) -> bool:
    """A browser runs no script and loads nothing for an image, even an SVG."""
    return _IMAGE.match(url) is not None


def is_inline_recording(url: str) -> bool:
    start = _RECORDING.match(url)
    return start is not None and not is_playlist(binascii.a2b_base64(start[1]))


def is_playlist(start: bytes) -> bool:
    """A media player recognises one whatever its stated type, and fetches what it lists."""
    return b"#EXT" in start
