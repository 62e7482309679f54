"""Judges each cell of a sandboxed run against two runs of the same notebook on ipykernel."""

import ast
import base64
import re
from html.parser import HTMLParser
from pathlib import PurePath

from IPython.core.inputtransformer2 import TransformerManager

SAME = "same"
VARIES = "varies on ipykernel"
PARSED = "same once its HTML is parsed"
MAGIC = "same, but lists %%sandbox among the magics"
DISKS = "df: the same disks, in another order or with other figures"
DENIED = "shows a denial"
FOLLOWS = "follows from a denied cell"
SILENT = "DIFFERS IN SILENCE"

# %timeit's report is one word, and so are the folder of a kernel's cells, a time and a UUID.
_WORD = re.compile(r"\d\S* \w?s ± .* each\)|/[\w/-]*ipykernel_\d+|[\w.:-]+|\W")
_SVG_IMAGE = re.compile(r'<img src="data:image/svg\+xml;base64,([^"]*)">')
_OUR_MAGIC = re.compile(r"%%sandbox(:\n.*\n|  )")
_SCOPE = re.compile(r":where\(\.pysb-scope-\w+\)|:root|\bhtml\b|\bbody\b")


class _Parsed(HTMLParser):
    """Elements, attributes, text and style rules, one to a line, less the filter's container."""

    def __init__(self, markup):
        super().__init__()
        self.lines, self.sheet, self.in_sheet = [], "", False
        self.feed(markup)
        self.close()
        # A sheet that comes alone is meant for other outputs, so confining it is a difference.
        sheet = _SCOPE.sub("", self.sheet) if self.lines else self.sheet
        self.lines += re.sub(r"(?s)/\*.*?\*/|[\s;]", "", sheet).split("}")

    def handle_starttag(self, tag, attrs):
        self.in_sheet = tag == "style"
        kept = {
            key.removeprefix("xlink:"): (value or "").removeprefix("pysb-output-")
            for key, value in attrs
            if value != "noopener noreferrer"
        }
        if "style" in kept:
            kept["style"] = re.sub(r"[\s;]", "", kept["style"])
        if tag not in ("pysb-box", "style"):
            self.lines.append(f"<{tag}> {sorted(kept.items())}")

    def handle_endtag(self, tag):
        self.in_sheet = False

    def handle_data(self, data):
        if self.in_sheet:
            self.sheet += data
        elif data.strip():
            self.lines.append(repr(data))


def _with_html_parsed(value, key=None):
    if isinstance(value, dict):
        if image := _SVG_IMAGE.fullmatch(value.get("text/html", "")):
            value = value | {"image/svg+xml": base64.b64decode(image[1]).decode()}
            del value["text/html"]
        unseen = "text/markdown" if "text/html" in value else None  # Front ends prefer HTML.
        return {key: _with_html_parsed(item, key) for key, item in value.items() if key != unseen}
    if isinstance(value, list):
        return [_with_html_parsed(item) for item in value]
    return "\n".join(_Parsed(value).lines) if key == "text/html" else value


def _without_our_magic(value):
    if isinstance(value, dict):
        return {key: _without_our_magic(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_our_magic(item) for item in value]
    return _OUR_MAGIC.sub("", value) if isinstance(value, str) else value


def differences(ours, first, second, place=""):
    """List where `ours` departs from what the two ipykernel runs agree on."""
    if ours in (first, second):
        return []
    kinds = {type(ours), type(first), type(second)}
    if kinds == {dict} and first.keys() == second.keys() == ours.keys():
        parts = [(key, ours[key], first[key], second[key]) for key in ours]
    elif kinds == {list} and len(first) == len(second) == len(ours):
        parts = zip(range(len(ours)), ours, first, second, strict=True)
    elif first != second and len(kinds) == 1 and _fits(ours, first, second):
        return []
    else:
        return [(place, ours, first)]
    return [found for key, *values in parts for found in differences(*values, f"{place}/{key}")]


def _fits(ours, first, second):
    """Text may differ only in the words that also differ between the two ipykernel runs."""
    if not isinstance(ours, str):
        return not isinstance(ours, dict | list)
    words = [_WORD.findall(text) for text in (ours, first, second)]
    return len(set(map(len, words))) == 1 and all(
        mine == one or one != other for mine, one, other in zip(*words, strict=True)
    )


def _made_by(cell):
    """The names that a cell binds, and the files that it wrote on ipykernel."""
    names = {PurePath(path).name.partition(".")[0] for path in cell["result"]["files"]}
    try:
        tree = ast.parse(TransformerManager().transform_cell(cell["source"]))
    except SyntaxError:
        return names
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
    return names


def _disks(result):
    """Free space changes by the minute, and each mount namespace has its own order."""
    text = "".join(output.get("stdout", str(output)) for output in result["outputs"])
    return sorted(re.sub(r"\s+[\d.]+[KMGT%]?(?= )", "", line) for line in text.splitlines())


def _compare(source, ours, first, second):
    """Return the strictest sense in which the results agree, or else their differences."""
    if not differences(ours, first, second):
        return SAME if first == second else VARIES, []
    if not differences(_without_our_magic(ours), first, second):
        return MAGIC, []
    if re.search(r"(?m)^!?df -h$", source) and _disks(ours) == _disks(first):
        return DISKS, []
    found = differences(*map(_with_html_parsed, (ours, first, second)))
    return SILENT if found else PARSED, found


def verdicts(ours, first, second):
    """Yield each cell's verdict, and its differences.

    A cell follows from a denied one only if that one came out differently, for another reason
    than a withheld output, and this one names a variable or a file that it should have made.
    """
    spoiled = set()
    for mine, one, other in zip(ours, first, second, strict=True):
        verdict, found = _compare(mine["source"], mine["result"], one["result"], other["result"])
        follows = spoiled & set(re.findall(r"\w+", mine["source"]))
        if found and (follows or any(denial["kind"] != "output" for denial in mine["denials"])):
            spoiled |= _made_by(one) | {"debug"}  # %debug opens the latest error.
        if mine["denials"]:
            verdict = DENIED
        elif found and follows:
            verdict = FOLLOWS
        yield verdict, found
