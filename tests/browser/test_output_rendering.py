"""In real JupyterLab, ordinary outputs render under the default profile, with no denial."""

import re

import pytest
from playwright.sync_api import Locator, expect

from tests.support.lab import NotebookPage, chromium, jupyter_server
from tests.support.lab_outputs import run_all

pytestmark = pytest.mark.timeout(600)

CELLS = {
    "table": "import pandas as pd\nframe = pd.DataFrame({'a': [1, 5], 'b': ['<i>', 'y']})\nframe",
    "styled": "frame.style.bar('a').set_properties('b', color='red')",
    "png": "import matplotlib.pyplot as plt\nplt.figure(figsize=(3, 1)); plt.plot([1, 3, 2]);",
    "svg": "%config InlineBackend.figure_format = 'svg'\nplt.subplots(figsize=(3, 1));",
    "tqdm": "from tqdm.notebook import tqdm\nfor _ in tqdm(range(3), desc='<steps>'): pass",
    "latex": "from IPython.display import *\nMath(r'\\int_0^1 x^2\\,dx')",
    "markdown": "display(Markdown('**plain** $a_1$'), Markdown('<u>marked</u> *up* $b_1*c*d$'))",
    "widgets": (
        "import ipywidgets as w\n"
        "button, out = w.Button(description='Press'), w.Output()\n"
        "button.on_click(out.capture()(lambda _: display(frame.style.highlight_max('a'))))\n"
        "slider, number = w.IntSlider(7, description='$n$'), w.IntText()\n"
        "w.jslink((slider, 'value'), (number, 'value'))\n"
        "w.VBox([w.HBox([slider, number, button]), w.HTML('<b>bold</b>'), out])"
    ),
    "plotly": "import plotly.express as px\npx.bar(x=['<5', \"it's\"], y=[1, 2], height=250)",
    "script": "HTML('<div style=\"height:100px\" id=a></div><script>a.innerHTML = 6 * 7</script>')",
    "framed plotly": "HTML(px.bar(y=[1, 2, 3], height=250).to_html(full_html=False))",
    "vega-lite": (
        "display({'application/vnd.vegalite.v5+json': {'data': {'values': [{'a': 1}]},"
        " 'mark': 'bar', 'encoding': {'x': {'field': 'a', 'type': 'quantitative'}}}}, raw=True)"
    ),
    "cover": "HTML('<style>.jp-Cell {display: none}</style><p style=position:fixed;inset:0>a')",
}


def sealed(output: Locator):
    return output.frame_locator("iframe").frame_locator("iframe")


def check_tables_and_figures(out: dict[str, Locator]) -> None:
    expect(out["table"].locator("td").nth(1)).to_have_text("<i>")
    expect(out["styled"].locator("td.row1.col0")).to_have_css(
        "background-image", re.compile("gradient")
    )
    expect(out["styled"].locator("td.row1.col1")).to_have_css("color", "rgb(255, 0, 0)")
    for name in ("png", "svg"):
        expect(out[name].locator("img")).not_to_have_js_property("naturalWidth", 0)
    expect(out["latex"].locator("mjx-container")).to_be_visible()
    expect(out["markdown"].locator("mjx-container")).to_have_count(2)
    expect(out["markdown"].locator("strong, u, em")).to_have_text(["plain", "marked", "up"])
    expect(out["plotly"].locator(".xtick")).to_have_text(["<5", "it's"])
    expect(out["vega-lite"].locator(".marks")).to_be_visible()


def check_widgets(out: dict[str, Locator]) -> None:
    expect(out["tqdm"]).to_contain_text("3/3")
    expect(out["widgets"].locator("input[type=number]")).to_have_value("7")
    expect(out["widgets"].locator("b")).to_have_text("bold")


def check_frames(notebook: NotebookPage, out: dict[str, Locator]) -> None:
    expect(sealed(out["script"]).locator("#a")).to_have_text("42")
    expect(sealed(out["framed plotly"]).locator(".bars .point")).to_have_count(3)
    out["cover"].scroll_into_view_if_needed()
    assert notebook.evaluate("document.elementFromPoint(700, 300).tagName") != "P"
    expect(notebook.cell(0)).to_be_visible()


def test_ordinary_outputs_render_with_no_denial(tmp_path):
    with (
        jupyter_server(tmp_path) as server,
        chromium() as browser,
        server.notebook(browser, "work/a.ipynb", list(CELLS.values())) as notebook,
    ):
        run_all(notebook)
        out = {name: notebook.output(index) for index, name in enumerate(CELLS)}
        check_tables_and_figures(out)
        check_widgets(out)
        out["widgets"].get_by_role("button", name="Press").click()
        expect(out["widgets"].locator("td.row1.col0")).to_have_css(
            "background-color", "rgb(255, 255, 0)"
        )
        check_frames(notebook, out)
        notebook.page.set_viewport_size({"width": 1100, "height": 3200})
        notebook.cell(0).scroll_into_view_if_needed()
        notebook.page.screenshot(path=tmp_path / "outputs.png")

        notebook.reload()
        check_widgets(out)
        assert "application/vnd.pysb.denial" not in notebook.path.read_text()
