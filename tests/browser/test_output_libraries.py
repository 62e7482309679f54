"""In real JupyterLab with no profile file, libraries look as they do on ipykernel."""

import functools
import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import Locator, expect

from tests.support.lab import NotebookPage, chromium, jupyter_server
from tests.support.lab_outputs import run_all
from tests.support.media import PICTURE, SOUND

pytestmark = pytest.mark.timeout(900)

MODULES = Path(__file__).parents[2] / "node_modules"
SHOW = {"role": "button", "name": "Show this output"}
SHOWN = ".jp-OutputArea-child > .jp-OutputArea-output:not(.pysb-DenialOutput)"

# Each is a cell, and what is in its output once it is drawn. `CDN` is a server on loopback.
ORDINARY = {
    "html": ("HTML('<img src=\"pic.png\">')", "img"),
    "markdown": ("Markdown('A picture: ![a](pic.png)')", "img"),
    "image": ("Image(url='pic.png', width=100)", "img"),
    "audio": ("Audio(url='a.wav')", "audio"),
    "video": ("Video('a.mp4')", "video"),
    "sklearn": (
        """from sklearn import compose, linear_model, pipeline, preprocessing as p
scaled = pipeline.make_pipeline(*[p.StandardScaler() for _ in range(7)])
columns = compose.make_column_transformer((scaled, [0]), (p.OneHotEncoder(), [1]))
pipeline.make_pipeline(columns, linear_model.Ridge(2)).fit([[0, 1], [1, 0]], [0, 1])""",
        ".sk-container",
    ),
    "xarray": (
        "import xarray\nxarray.Dataset({'a': ('x', [1, 2])}, {'x': [3, 4]}, {'unit': 'm'})",
        ".xr-wrap",
    ),
    "altair": (
        """import altair as alt, pandas as pd
alt.renderers.enable('default', base_url=CDN)
rows = pd.DataFrame({'kind': list('abcab'), 'width': [1, 2, 3, 4, 5]})
limit = alt.param(value=1, bind=alt.binding_range(min=0, max=5, step=1, name='From '))
alt.Chart(rows, title='Images per class', height=120).mark_bar(clip=True).encode(
    alt.X('width', title="Fisher's width"), y='kind', color='kind', tooltip='width'
).transform_filter(alt.datum.width > limit).add_params(limit)""",
        "svg.marks",
    ),
    "ipympl": (
        """%matplotlib widget
import matplotlib.pyplot as plt
plt.subplots(figsize=(3, 1.5))[1].plot([1, 3, 2]);""",
        "canvas[width='300']",
    ),
}
WITH_A_CARD = {
    "remote": ("Image(url=f'{CDN}/pic.png')", "img[src]"),
    "bokeh": ("plot = figure(height=160); plot.line([1, 2], [1, 3]); show(plot)", ".bk-Figure"),
    "folium": (
        """import folium
folium.Map.default_js = [('leaflet', f'{CDN}/leaflet/leaflet.js')]
folium.Map.default_css = [('leaflet_css', f'{CDN}/leaflet/leaflet.css')]
folium.Map((0, 0), width=300, height=150, tiles=f'{CDN}/pic.png', attr='A')""",
        "iframe",
    ),
    "anywidget": (
        """import anywidget, traitlets
class Counter(anywidget.AnyWidget):
    _esm = '''export default {render({model, el}) {
        const button = el.appendChild(document.createElement('button'));
        const draw = () => button.textContent = `Count ${model.get('value')}`;
        button.onclick = () => model.send('add');
        model.on('change:value', draw), draw();
    }}'''
    value = traitlets.Int().tag(sync=True)
counter = Counter()
counter.on_msg(lambda *_: setattr(counter, 'value', counter.value + 1))
counter.value = 3
counter""",
        "button:text('Count 3')",
    ),
}
CELLS = ORDINARY | WITH_A_CARD
START = """from IPython.display import *
from bokeh.io import output_notebook, show
from bokeh.plotting import figure
from bokeh.resources import Resources
CDN = {!r}
output_notebook(Resources('server', root_url=f'{{CDN}}/bokeh/', components=['bokeh']))"""
ANIMATION = """from matplotlib.animation import FuncAnimation
from matplotlib.figure import Figure
axes = Figure().subplots()
HTML(FuncAnimation(axes.figure, lambda n: axes.set_title(n), frames=2).to_jshtml())"""


class Files(SimpleHTTPRequestHandler):
    extensions_map = {"": "text/javascript"}  # noqa: RUF012

    def translate_path(self, path: str) -> str:
        name, _, rest = path.partition("?")[0].lstrip("/").partition("/")
        library = name.partition("@")[0]
        if library.startswith("vega"):
            return str(MODULES / library / "build" / f"{library}.min.js")
        if name == "leaflet":
            return str(MODULES / "leaflet/dist" / rest)
        if name == "bokeh":
            return str(Path(find_spec("bokeh").origin).parent / "server" / rest)
        return super().translate_path(path)

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Files, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def outputs(notebook: NotebookPage) -> dict[str, Locator]:
    return {name: notebook.output(index) for index, name in enumerate(CELLS, 1)}


def wait_until_drawn(notebook: NotebookPage) -> None:
    for name, output in outputs(notebook).items():
        expect(output.locator(CELLS[name][1]).first).to_be_visible()
    tile = outputs(notebook)["folium"].frame_locator("iframe").locator(".leaflet-tile-loaded")
    expect(tile.first).to_have_css("opacity", "1")
    for name in ("audio", "video"):
        expect(outputs(notebook)[name].locator(name)).to_have_js_property("duration", 2.048)


def picture(notebook: NotebookPage, name: str) -> np.ndarray:
    notebook.page.mouse.move(0, 0)
    shown = outputs(notebook)[name].locator(SHOWN).first
    # On a whole pixel, or the same text would be smoothed in two ways.
    shown.evaluate(
        """node => {
            node.scrollIntoView({block: 'center'});
            node.style.cssText += 'position: relative; top: 0';
            node.style.top = `${-(node.getBoundingClientRect().top % 1)}px`;
        }"""
    )
    pixels = np.asarray(Image.open(io.BytesIO(shown.screenshot())).convert("RGB"))[1:-1]
    # An edge may be a neighbouring output's, and a blank margin below is not the library's.
    [drawn] = (pixels != pixels[0, -1]).any(axis=(1, 2)).nonzero()
    return pixels[: drawn[-1] + 1]


def differing(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The share of the pixels that are not background in either, and that differ."""
    if ours.shape[1] != theirs.shape[1] or abs(len(ours) - len(theirs)) > 1:
        return 1
    # With no margin below it, an output's last row was cut off as an edge.
    ours, theirs = ours[: len(theirs)], theirs[: len(ours)]
    drawn = (ours != ours[0, -1]).any(axis=2) | (theirs != theirs[0, -1]).any(axis=2)
    return (abs(ours.astype(int) - theirs).max(axis=2) > 16).sum() / drawn.sum()


def compare(pages: list[NotebookPage], name: str, file: Path) -> None:
    for _ in range(5):  # A player's controls and a canvas settle with no event to wait for.
        pair = [picture(page, name) for page in pages]
        if (share := differing(*pair)) < 0.005:
            break
        pages[0].page.wait_for_timeout(1000)
    Image.fromarray(np.vstack(pair)).save(file)
    assert share < 0.005, f"{[each.shape for each in pair]}: see {file}"


def check_that_they_respond(notebook: NotebookPage) -> None:
    out, page = outputs(notebook), notebook.page
    out["anywidget"].get_by_text("Count 3").click()
    expect(out["anywidget"]).to_contain_text("Count 4")

    out["altair"].locator("input[type=range]").fill("4")
    expect(out["altair"].locator(".mark-rect path")).to_have_count(1)

    out["ipympl"].locator("canvas").last.hover()
    expect(out["ipympl"]).to_contain_text("(x, y) = ")
    with page.expect_download() as download:
        out["ipympl"].get_by_title("Download plot").click()
    assert download.value.suggested_filename == "Figure 1.png"

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    ridge = out["sklearn"].locator(".sk-estimator", has_text="Ridge")
    ridge.locator("label").get_by_text("Ridge", exact=True).click()
    ridge.get_by_text("Parameters", exact=True).click()
    ridge.locator(".copy-paste-icon").first.click()
    assert page.evaluate("navigator.clipboard.readText()") == "ridge__alpha"


def check_animation(output: Locator) -> None:
    expect(output.locator(".pysb-card")).to_contain_text("outputs=scripts")
    output.get_by_role(**SHOW).click()
    sealed = output.frame_locator("iframe").frame_locator("iframe")
    first = sealed.locator("img[src]").get_attribute("src")
    output.evaluate("node => node.scrollIntoView()")
    expect(sealed.get_by_text("Reflect")).to_be_in_viewport()
    sealed.get_by_title("Next frame").click()
    expect(sealed.locator("img")).not_to_have_attribute("src", first)


@pytest.mark.slow
def test_libraries_look_as_on_ipykernel(tmp_path, subtests):
    (folder := tmp_path / "root/work").mkdir(parents=True)
    for name, content in {"pic.png": PICTURE, "a.wav": SOUND, "a.mp4": SOUND}.items():
        (folder / name).write_bytes(content)
    with serving(folder) as cdn, jupyter_server(tmp_path) as server, chromium() as browser:
        cells = [START.format(cdn), *(cell for cell, _ in CELLS.values())]
        with (
            server.notebook(browser, "work/a.ipynb", [*cells, ANIMATION]) as ours,
            server.notebook(browser, "work/b.ipynb", cells, kernel="python3") as theirs,
        ):
            pages = [ours, theirs]
            for page in pages:
                page.page.set_viewport_size({"width": 1100, "height": 1100})
                run_all(page)
            expect(ours.page.locator(".pysb-card")).to_have_count(len(WITH_A_CARD) + 1)
            for name in WITH_A_CARD:
                outputs(ours)[name].get_by_role(**SHOW).click()
            for page in pages:
                wait_until_drawn(page)

            for theme in ("Light", "Dark"):
                for page in pages if theme == "Dark" else ():
                    page.command("apputils:change-theme", theme="JupyterLab Dark")
                    expect(page.page.locator("body[data-jp-theme-light=false]")).to_be_attached()
                    expect(page.page.locator("#jupyterlab-splash")).to_have_count(0)
                if theme == "Dark":
                    theirs.run(list(CELLS).index("sklearn") + 1)  # Its script asks only once.
                for name in CELLS:
                    with subtests.test(f"{name}, {theme}"):
                        compare(pages, name, tmp_path / f"{name}-{theme}.png")

            with subtests.test("they respond"):
                check_that_they_respond(ours)
            with subtests.test("an animation plays in a frame that fits it"):
                check_animation(ours.output(len(cells)))
                ours.page.screenshot(path=tmp_path / "animation.png")
            assert (
                ours.evaluate("panel.model.cells.get(panel.model.cells.length - 1).executionCount")
                == len(cells) + 1
            )
            with subtests.test("widgets are back after a reload"):
                ours.reload()
                expect(outputs(ours)["anywidget"]).to_contain_text("Count 4")
                expect(outputs(ours)["ipympl"].locator("canvas").first).to_be_visible()
