import pytest

from tests.support.filtering import display, hazards

UNCHANGED = [
    ("text/markdown", '# A\n\n*b* "c" [d](https://e.org/f?g=1 "h"), a < b\n\n| a |\n|---|\n| 1 |'),
    ("text/markdown", "$x_1 * y_2$ and $$\\frac{a}{b}$$\n\n```python\nprint('a')\n```"),
    ("text/markdown", "[a][b]\n\n[b]: https://example.org"),
    ("text/markdown", "```python\ndef f(a: list[int]):\n    for b in a[1:]:\n        pass\n```"),
    ("text/latex", r"$\displaystyle \int_0^1 \color{red}{x}\,dx$"),
    ("text/latex", r"$\require{cancel}\newcommand{\a}[1]{\bf #1}\href{https://a.org}{\a{b}}$"),
]


@pytest.mark.parametrize(("mime", "text"), UNCHANGED)
def test_ordinary_text_is_sent_as_it_is(mime, text):
    assert display({mime: text}) == ({mime: text}, [])


@pytest.mark.parametrize(
    "text",
    [
        "a ![b](http://c/d 'e') f",
        "a ![b][c] f\n\n[c]: http://c/d",
        "a ![b] f\n\n[B]:\n  http://c/d\n  'e'",
    ],
)
def test_markdown_loses_a_remote_image_and_its_definition(text):
    data, withheld = display({"text/markdown": text})
    assert data["text/markdown"].strip() == "a b f"
    assert [w[:2] for w in withheld] == [("http://c/d", "outputs=trusted")]


RENDERED = {
    "markup": ("<b>a</b> *b* $c_1*d*e$", "<b>a</b> <em>b</em> $c_1*d*e$", []),
    "an inline image": ("![a](data:image/png;base64,AAAA)", 'src="data:image/png;base64,AAAA"', []),
    "an image as code": ("`![a](//b)`", "<code>![a](//b)</code>", []),
    "an image beside markup": ("<b>a</b> ![b](//c)", "<b>a</b>", ["//c"]),
    "a script link": ("[a](javascript&#58;b)", ">a</a>", ["javascript:b"]),
    "a script autolink": ("<javascript:b>", ">javascript:b</a>", ["javascript:b"]),
    "a defined script link": ("[a]\n\n[a]: javascript:b", ">a</a>", ["javascript:b"]),
    "a quoted script link": ("[a]\n\n> [a]:\n> javascript:b", ">a</a>", ["javascript:b"]),
    "a diagram": ("```mermaid\na\n```", "<pre>", ["mermaid"]),
    "TeX as a language": ("```$ jp-Dialog $\na", '<pysb-box style="display: block; contain', []),
    "TeX in a title": ('[a](b "$" onclick="c" d="$")', "&quot; onclick=&quot;c", []),
}


@pytest.mark.parametrize(("text", "part", "targets"), RENDERED.values(), ids=RENDERED)
def test_other_markdown_is_rendered_by_the_host(text, part, targets):
    data, withheld = display({"text/markdown": text})
    assert list(data) == ["text/html"]
    assert part in data["text/html"] and hazards(data["text/html"]) == []
    assert [w.target for w in withheld] == targets


@pytest.mark.parametrize("mime", ["text/latex", "text/markdown", "text/html"])
@pytest.mark.parametrize(
    "formula",
    [
        r"\style{cursor: url(//a)}{b}",
        r"\let\a=\style{color: red}",
        r"\def\a#1{\style{#1}{b}}",
        r"\unicode[a; cursor: url(//a)]{x41}",
        r"\mmlToken{mi}[style='a']{b}",
        r"\fcolorbox{red; cursor: url(//a)}{red}{b}",
        r"\href{javascript:a}{b}",
        r"\require{../a}",
        "\\sty\0le{cursor: url(//a)}{b}",
    ],
)
def test_tex_that_could_load_something_is_withheld(mime, formula):
    data, [withheld] = display({mime: f"${formula}$"})
    assert (data, withheld[:2]) == ({}, (mime, "outputs=trusted"))
