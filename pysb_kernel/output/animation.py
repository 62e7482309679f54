"""matplotlib's `to_jshtml()`, which would need `trusted` only for the icons on its buttons.

With plain characters in their place, it plays in a sealed frame. Nothing here is trusted: what
comes out is checked like any other HTML.
"""

import re

_ICON_FONT = re.compile(r'\s*+<link rel="stylesheet"\s++href="[^"<>]*/font-awesome\.min\.css">')
_ICONS = {
    "minus": "\N{MINUS SIGN}",
    "fast-backward": "|◄◄",
    "step-backward": "|◄",
    "play": "►",
    "flip-horizontal": "◄",
    "pause": "||",
    "step-forward": "►|",
    "fast-forward": "►►|",
    "plus": "+",
}
_SHEET = "".join(f'.fa-{name}::before {{content: "{icon}"}}' for name, icon in _ICONS.items())


def self_contained(source: str) -> str:
    link = _ICON_FONT.match(source)
    if link is None or '<div class="animation">' not in source:
        return source
    rest = source[link.end() :].replace(' action="#n"', "")
    return f"{rest}<style>.fa {{font-style: normal; white-space: nowrap}}{_SHEET}</style>"
