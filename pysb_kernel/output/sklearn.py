"""scikit-learn's diagrams, which need their script only to pick a theme and to copy names.

The style sheet picks the theme instead, and the extension does the copying. Nothing here is
trusted: what comes out is checked like any other HTML.
"""

import re

_DIAGRAM = 'class="sk-top-container'
_SCRIPT = re.compile(r"<script>[^<(]{0,300}function copyToClipboard\(")
_HANDLER = re.compile(r'onclick="[^"<>]{0,200}?copy(?:FeatureNames)?ToClipboard\([^"<>]{0,500}+"')
_THEMED = re.compile(r"(\.sk-global|#sk-container-id-\d{1,9})\.(light|dark) \{")
_DARK_PAGES = ('body[data-jp-theme-light="false"]', "body.vscode-dark", "body.vscode-high-contrast")


def without_script(source: str) -> str:
    if _DIAGRAM not in source:
        return source
    first, *rest = _SCRIPT.split(source)
    source = first + "".join(piece.partition("</script>")[2] for piece in rest)
    return _THEMED.sub(_for_the_pages_theme, _HANDLER.sub("", source))


def _for_the_pages_theme(rule: re.Match[str]) -> str:
    if rule[2] == "light":
        return f"{rule[1]} {{"
    return ", ".join(f"{page} {rule[1]}" for page in _DARK_PAGES) + " {"
