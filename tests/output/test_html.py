import datetime
import re

import nh3
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pysb_kernel.output.vocabulary import TAGS
from tests.support.filtering import display, hazards

FRAME = pd.DataFrame({"a": [1.5, 2], "b": ["<i> & '$'", datetime.date(2024, 1, 2)]})
PIXEL = "data:image/png;base64,AAAA"


def clean(markup: str) -> tuple[str, list[str]]:
    data, withheld = display({"text/html": markup})
    return data.get("text/html", ""), [w.target for w in withheld]


UNCHANGED = {
    "a data frame": FRAME._repr_html_(),
    "grouped columns": FRAME.groupby("b", sort=False).agg({"a": ["min", "max"]})._repr_html_(),
    "a cut frame": pd.DataFrame(0, range(99), range(99))._repr_html_(),
    "coloured text": '<span style="color: red; font-weight: bold">a &lt; b</span>',
    "a link": '<a href="https://example.org/?a=1&amp;b=2">a</a>',
    "a relative link": '<a href="a/b#c:d">a</a>',
    "an inline image": f'<img src="{PIXEL}" width="3">',
    "mathematics": r"<p>$\frac{a}{b}$ in C:\data</p>",
}


@pytest.mark.parametrize("markup", UNCHANGED.values(), ids=UNCHANGED)
def test_plain_markup_is_sent_as_it_is(markup):
    assert clean(markup) == (markup, [])


KEPT = {
    "a whole page": ("<!doctype html><html><meta charset=utf-8><title>t</title><body>a", "a"),
    "optional end tags": ("<ul>" + "<li>a" * 500, "<li>a</li><li>a</li>"),
    "a drawing": ("<svg viewbox='0 0 1 1'><path d='M0 0'/><g/></svg>", "</path><g></g></svg>"),
    "a recording": ("<audio controls><source src='data:audio/wav;base64,UklGRiQAAABXQVZF'>", "Ukl"),
    "a gradient": ("<p style='background: linear-gradient(red, rgb(1 2 3))'>", "rgb(1 2 3))"),
    "a media query": ("<style>@media print {p {color: red}}</style><p>", ") p {color: red;}"),
    "a nested rule": ("<style>p {color: red; & b {top: 0}}</style><p>", "& b {top: 0;}"),
    "a dark theme": ("<style>body.dark p {top: 0}</style><p>", "<style>body.dark :where(.pysb-"),
    "a formula's source": ("<math><semantics><mi>a</mi><annotation>a", "<annotation>a</annot"),
    "a lone surrogate": ("<p>a\ud800", "<p>a?</p>"),
}


@pytest.mark.parametrize(("markup", "part"), KEPT.values(), ids=KEPT)
def test_harmless_markup_loses_nothing(markup, part):
    cleaned, withheld = clean(markup)
    assert part in cleaned
    assert withheld == []


def test_a_styled_table_keeps_its_styles_inline_and_to_itself():
    styler = FRAME[["a"]].style.set_uuid("x").highlight_max().bar().set_sticky()
    cleaned, withheld = clean(styler.to_html())
    assert withheld == [] and "<iframe" not in cleaned
    assert "background-color: yellow" in cleaned and 'id="T_x_row1_col0"' in cleaned
    scope = re.search(r'class="(pysb-scope-\w+)"', cleaned)[1]
    heads = re.findall(r"([^{}>]+) \{", cleaned)
    assert heads and all(
        s.strip().startswith(f":where(.{scope}) ") for h in heads for s in h.split(",")
    )


LOST = {
    "a sheet for other outputs": ("<style>.k {color: green}</style>", "a style sheet"),
    "a remote image": ("<img src='http://a/b'>", "http://a/b"),
    "a file of the server": ("<img src='/api/contents'>", "/api/contents"),
    "a script link": ("<a href=' JaVa&#115;cript:a'>", "JaVascript:a"),
    "a split script link": ("<a href='java&#9;script:a'>", "java\tscript:a"),
    "a document link": ("<a href='data:text/html,a'>", "data:text/html,a"),
    "a command": ("<button data-commandlinker-command='console:create'>", "console:create"),
    "a password field": ("<input type=password>", "<input>"),
    "a redirect": ("<meta http-equiv=Refresh content='0;url=//a'>", "<meta>"),
    "a playlist": (
        "<video src='data:video/mp4;base64,I0VYVE0zVQojRVhU'>",
        "data:video/mp4;base64,I0VYVE0zVQojRVhU",
    ),
    "a style's address": ("<p style='color: red; cursor: URL(//a)'>", "CSS cursor"),
    "an import": ("<style>@\\69mport '//a';</style><p>", "CSS @import"),
    "a rule for the page": ("<style>p {body:has(&) b {top: 0}}</style><p>", "CSS selector"),
    "TeX behind a reference": ("$&#92;style{cursor:url(//a)}{b}$", "text/html"),
    "TeX joined by a dropped tag": ("$&bs<x>ol;style{cursor:url(//a)}{b}$", "text/html"),
    "TeX joined by a NUL": ("$\\sty\0le{cursor:url(//a)}{b}$", "text/html"),
    "TeX joined by a table": ("<table>$\\sty<tr><td>a</td></tr>le{b}{c}$</table>", "text/html"),
}


@pytest.mark.parametrize(("markup", "target"), LOST.values(), ids=LOST)
def test_what_is_removed_is_reported(markup, target):
    cleaned, withheld = clean(markup)
    assert (hazards(cleaned), withheld) == ([], [target])


@pytest.mark.parametrize(
    "markup",
    [
        "<svg transform='scale(99)'>",
        "<p style='position: fixed'>",
        "</div></div><p class=jp-Dialog>",
        "<style>* {top: 0}</style>",
        "<p id=jupyterlab-splash>",
        "</pysb-box><p class=a><pysb-box>",
        "<li><div><table><li></table></div></li>" * 2 + "<p style='position: fixed'>",
    ],
)
def test_what_could_cover_the_notebook_is_contained(markup):
    cleaned, _ = clean(markup)
    # Parsed once more, as in the page, nothing has left the two boxes.
    parsed = nh3.clean(cleaned, tags={*TAGS, "pysb-box"})
    assert re.fullmatch(r"(<pysb-box>){2}((?!pysb-box).)*(</pysb-box>){2}", parsed, re.DOTALL)
    assert re.match(r'<pysb-box style="[^"]*contain: paint', cleaned)


def test_a_label_cannot_press_a_control_of_the_page():
    cleaned, _ = clean("<input type=checkbox id=a><label for=a>")
    assert re.findall(r'(?:id|for)="(.*?)"', cleaned) == ["pysb-output-a"] * 2


def test_a_string_cannot_end_its_style_sheet():
    cleaned, _ = clean("<style>p::after {content: '\\3c/style><img src=a>'}</style>")
    assert cleaned.count("</style") == 1 and "<img" not in cleaned


WITH_SCRIPT = ["<script>a()</script>", "<input onclick=a()>", "<body onload=a()>"]


@pytest.mark.parametrize("markup", WITH_SCRIPT)
@pytest.mark.parametrize(
    ("rest", "shown"), [("<p>b</p>", {"text/html": "<p>b</p>"}), ("<div id=b> </div>", {})]
)
def test_safe_withholds_script_and_shows_the_rest_unless_it_is_empty(markup, rest, shown):
    data, withheld = display({"text/html": rest + markup, "text/plain": "c"})
    assert data == {"text/plain": "c", **shown}
    assert [part.rule for part in withheld] == ["outputs=scripts"]


def test_what_framed_script_would_load_is_reported():
    _, [withheld] = display({"text/html": "<script src='//a'></script>"}, "scripts")
    assert withheld[:2] == ("//a", "outputs=trusted")


def test_script_that_fetches_its_library_needs_more_than_a_frame():
    _, [withheld] = display({"text/html": "<script>import 'https://a/b'</script>"}, "scripts")
    assert withheld[:2] == ("https://a/b", "outputs=trusted")


@pytest.mark.parametrize("extra", ["<script>a()</script>", "<p onclick='a()'>"])
def test_a_diagram_loses_only_its_own_script_in_silence(extra):
    diagram = '<p class="sk-top-container">b<script>function copyToClipboard() {}</script>'
    assert clean(diagram)[1] == [] and "copyTo" not in clean(diagram)[0]
    assert clean(diagram + extra)[1] == ["an output's script"]


@pytest.mark.parametrize("markup", WITH_SCRIPT)
def test_script_is_sealed_in_two_frames(markup):
    data, withheld = display({"text/html": markup}, "scripts")
    cleaned = data["text/html"]
    assert withheld == [] and "a()" in cleaned
    assert re.findall(r"<\w+", cleaned) == ["<div", "<iframe"]
    assert "&lt;iframe sandbox=&quot;allow-scripts&quot;" in cleaned


PAST_A_LIMIT = {
    "nesting": ("text/html", "<div>" * 1_000_000, "100 deep"),
    "references": ("text/html", "&a" * 3_000_000, "too large"),
    "digits": ("text/html", "&#" + "1" * 9000, "cannot be read"),
    "an element that the parser copies": (
        "text/html",
        f"<p><b title={'a' * 20_000}>" + "<div>a</div>" * 2000,
        "too large",
    ),
    "sections that never end": ("text/markdown", "a <b>" + "<![CDATA[" * 10_000, "too large"),
    "CSS": ("text/html", "<style>" + "a{}" * 1_000_000, "too large"),
    "CSS nesting": ("text/html", "<style>" + "a{" * 5000, "16 deep"),
    "CSS digits": ("text/html", "<style>a{top:" + "1" * 9000, "cannot be parsed"),
    "Markdown": ("text/markdown", "<b>" * 200_000, "too large"),
    "one definition many times": (
        "text/markdown",
        "<b>" + "[a] " * 4000 + "\n\n[a]: " + "b" * 20_000,
        "too large",
    ),
}


@pytest.mark.parametrize(("mime", "text", "reason"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_past_a_limit_the_plain_text_is_shown(mime, text, reason):
    data, [withheld] = display({mime: text, "text/plain": "a"})
    assert data == {"text/plain": "a"}
    assert reason in withheld.detail


PIECES = st.sampled_from(
    [
        *"<>/=\"' \n\\&;{}()[]!$`*:\0",
        *("<a", "<p", "<img", "<svg>", "<math>", "<table>", "<style>", "</style>", "<title>"),
        *("</title>", "<noscript>", "<textarea>", "<!--", "-->", "<![CDATA[", "]]>", "</p>"),
        *("</svg>", "<use", "<video", "&lt;", "&#34;", "/*", "*/", " href=", " src=", " style="),
        *(" fill=", "url(", "url(//a)", "@import", "javascript:a", "//a", "a{", "b:", "![a]("),
        *("<img src=//a>", "<p style='background:url(//a)'>", "<a href=javascript:a>"),
    ]
)


@settings(max_examples=400)
@given(st.sampled_from(["text/html", "text/markdown"]), st.lists(PIECES, max_size=20).map("".join))
def test_no_markup_leaves_a_hazard_in_the_page(mime, markup):
    data, _ = display({mime: markup})
    assert hazards(data.get("text/html", "")) == []
    assert not re.search(r"<[A-Za-z]|!\[|\]\(javascript", data.get("text/markdown", ""))
