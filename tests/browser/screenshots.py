"""Takes the pictures of docs/extension.md: `python -m tests.browser.screenshots`."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

from pysb_kernel.profiles.resolver import ProfileResolver
from tests.support.lab import NotebookPage, chromium, jupyter_server

IMAGES = Path(__file__).parents[2] / "docs/images"
DOWNLOADED = """\
version: 1
profiles:
  notebook:
    extends: notebook
    expose-ro: [data, models]
    expose-rw: [out, ../.ssh]
    net: [pypi.org]
    max-memory: 2GB
  plots:
    expose-ro: [., ../data]
"""
SALES = "region,revenue\nnorth,120\nsouth,95\nnorth,80\nwest,143\n"
CELLS = [
    "import pandas as pd\n\nsales = pd.read_csv('../data/q3.csv')",
    "totals = sales.groupby('region').revenue.sum()\ntotals.to_csv('totals.csv')",
    "totals.idxmax()",
]
CARELESS = [
    "import pandas as pd\n\nsales = pd.read_csv('sales.csv')",
    "del sales['region']\nsales.to_csv('sales.csv', index=False)",
]
LEARNED = [
    "quarters = [pd.read_csv(f'../data/q{n}.csv') for n in (1, 2, 3)]\nsales = pd.concat(quarters)",
    "try:\n    key = open('../.env').read()\nexcept OSError:\n    key = None",
]


@contextmanager
def demo_folder() -> Iterator[Path]:
    """A short, fixed path, since the pictures show it."""
    folder = Path(tempfile.gettempdir(), "demo")
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def shoot(notebook: NotebookPage, name: str) -> None:
    expect(notebook.page.locator(".pysb-card :disabled")).to_have_count(0)
    notebook.page.mouse.move(0, 0)
    notebook.page.wait_for_timeout(1000)
    notebook.page.screenshot(path=IMAGES / f"extension-{name}.png")


def widen_the_panel(notebook: NotebookPage) -> None:
    mouse, panel = notebook.page.mouse, notebook.page.locator("#pysb-panel")
    expect(panel).to_contain_text("Provider")
    edge = panel.evaluate("node => node.getBoundingClientRect().left") - 1
    mouse.move(edge, 400)
    mouse.down()
    mouse.move(edge - 130, 400, steps=2)
    mouse.up()


def question(notebook: NotebookPage) -> None:
    notebook.evaluate("void app.commands.execute('notebook:run-all-cells')")
    notebook.output(0).get_by_role("button", name="Save to profile").click()
    expect(notebook.output(1)).to_contain_text("Waiting for you")
    notebook.page.locator(".pysb-section[aria-label='Waiting for you'] summary").click()
    shoot(notebook, "light")
    notebook.output(1).get_by_role("button", name="Allow once").click()
    expect(notebook.output(2)).to_contain_text("north")


def learning(notebook: NotebookPage) -> None:
    page = notebook.page
    page.get_by_role("button", name="Remove").click()
    page.get_by_role("button", name="Start learning").click()
    expect(page.locator(".pysb-banner")).to_be_visible()
    notebook.write(0, LEARNED[0])
    notebook.write(2, LEARNED[1])
    notebook.run(0)
    notebook.run(1)
    notebook.start(2)
    expect(notebook.output(2)).to_contain_text("Waiting for you")
    for title in ("Waiting for you", "Rules in force", "Session grants"):
        page.locator(f".pysb-section[aria-label='{title}'] summary").click()
    notebook.command("apputils:change-theme", theme="JupyterLab Dark")
    shoot(notebook, "dark")


def undo(notebook: NotebookPage) -> None:
    notebook.run(0)
    notebook.run(1)
    notebook.cell(1).get_by_role("button", name="1 file changed").click()
    expect(notebook.cell(1)).to_contain_text("-region,revenue")
    shoot(notebook, "undo")


def trust(notebook: NotebookPage) -> None:
    notebook.command("application:toggle-left-area")
    notebook.page.locator(".pysb-banner").get_by_role("button", name="Review and trust…").click()
    notebook.page.get_by_label("Grant this").first.check()
    shoot(notebook, "trust")


def main() -> None:
    with demo_folder() as folder, jupyter_server(folder) as server, chromium() as browser:
        for name in ("data/q1.csv", "data/q2.csv", "data/q3.csv", ".env"):
            (file := server.root / "sales" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(SALES)
        (server.root / "download").mkdir()
        (server.root / "download/sandbox.yaml").write_text(DOWNLOADED)
        with server.notebook(browser, "download/demo.ipynb", ["import pandas"]) as notebook:
            trust(notebook)
        (server.root / "cleaning").mkdir()
        (server.root / "cleaning/sales.csv").write_text(SALES)
        (server.root / "cleaning/sandbox.yaml").write_text("default: workspace\n")
        trusting = {"XDG_STATE_HOME": str(folder / "state")}
        ProfileResolver(server.root / "cleaning", trusting).trust()
        with server.notebook(browser, "cleaning/sales.ipynb", CARELESS) as notebook:
            notebook.page.set_viewport_size({"width": 1200, "height": 600})
            notebook.command("application:toggle-left-area")
            notebook.command("pysb:show-panel")
            widen_the_panel(notebook)
            undo(notebook)
        with server.notebook(browser, "sales/notebooks/report.ipynb", CELLS) as notebook:
            notebook.command("application:toggle-left-area")
            notebook.command("pysb:show-panel")
            widen_the_panel(notebook)
            question(notebook)
            learning(notebook)


if __name__ == "__main__":
    main()
