"""In real JupyterLab, ordinary outputs render with no denial, and script waits for a click."""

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
    "vega-lite": (
        "display({'application/vnd.vegalite.v5+json': {'data': {'values': [{'a': 1}]},"
        " 'mark': 'bar', 'encoding': {'x': {'field': 'a', 'type': 'quantitative'}}}}, raw=True)"
    ),
    "cover": "HTML('<style>.jp-Cell {display: none}</style><p style=position:fixed;inset:0>a')",
}

WITH_SCRIPT = [
    "from IPython.display import *\nimport plotly.express as px\nruns = []",
    "runs.append(1)\nHTML('<p id=a>Before the script</p><script>a.innerHTML = 6 * 7</script>')",
    "display(HTML(px.bar(y=[1, 2, 3], height=250).to_html(full_html=False)))\n"
    "display(Javascript('element.append(`second`)'))",
    "display({'application/javascript': 'element.append(`after a reload`)'}, raw=True)",
    "display(HTML('<script>window.ran_unfiltered = (window.ran_unfiltered ?? 0) + 1</script>'"
    " '<img src=data:,>'))",
    "runs",
]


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
    expect(out["vega-lite"].locator("svg.marks")).to_be_visible()


def check_widgets(out: dict[str, Locator]) -> None:
    expect(out["tqdm"]).to_contain_text("3/3")
    expect(out["widgets"].locator("input[type=number]")).to_have_value("7")
    expect(out["widgets"].locator("b")).to_have_text("bold")


def check_containment(notebook: NotebookPage, out: dict[str, Locator]) -> None:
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
        check_containment(notebook, out)
        notebook.page.set_viewport_size({"width": 1100, "height": 3200})
        notebook.cell(0).scroll_into_view_if_needed()
        notebook.page.screenshot(path=tmp_path / "outputs.png")

        notebook.reload()
        check_widgets(out)
        assert "application/vnd.pysb.denial" not in notebook.path.read_text()


def test_one_click_shows_an_output_with_script_and_runs_no_cell(tmp_path):
    with (
        jupyter_server(tmp_path) as server,
        chromium() as browser,
        server.notebook(browser, "work/a.ipynb", WITH_SCRIPT) as notebook,
    ):
        notebook.page.set_viewport_size({"width": 1100, "height": 2000})
        run_all(notebook)
        result, figures, later, unfiltered = (notebook.output(index) for index in range(1, 5))
        show = {"role": "button", "name": "Show this output"}
        expect(result).to_contain_text("Before the script")
        expect(figures.get_by_role(**show)).to_have_count(2)
        expect(notebook.page.locator(".jp-OutputArea iframe")).to_have_count(0)
        notebook.page.screenshot(path=tmp_path / "withheld.png")

        result.get_by_role(**show).click()
        expect(sealed(result).locator("#a")).to_have_text("42")
        expect(result.locator(".jp-OutputPrompt").first).to_have_text("[2]:")
        figures.get_by_role(**show).first.click()
        expect(sealed(figures).locator(".bars .point")).to_have_count(3)
        expect(figures.locator("iframe")).to_have_count(1)

        unfiltered.get_by_role(**show).click()
        expect(unfiltered.get_by_role(**show)).to_have_count(0)
        assert notebook.evaluate("window.ran_unfiltered") == 1
        notebook.page.screenshot(path=tmp_path / "shown.png")

        notebook.reload()
        # Until the frames above it have loaded, a click can land in one of them.
        expect(sealed(figures).locator(".bars .point")).to_have_count(3)
        later.get_by_role("button", name="Allow for this session").click()
        expect(sealed(later).locator("body")).to_contain_text("after a reload")
        figures.get_by_role(**show).click()
        expect(figures.locator("iframe")).to_have_count(2)
        expect(notebook.run(5)).to_contain_text("[1]")
        expect(notebook.cell(5).locator(".jp-InputPrompt")).to_have_text("[7]:")
