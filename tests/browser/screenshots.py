"""Takes the pictures of docs/extension.md: `python -m tests.browser.screenshots`."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

from tests.support.lab import NotebookPage, chromium, jupyter_server

IMAGES = Path(__file__).parents[2] / "docs/images"
PROFILES = """\
version: 1
default: analysis
profiles:
  analysis:
    extends: notebook
    expose-rw: [out]
  agent:
    extends: notebook
    on-denial: ask
    eval-timeout: 5s
    eval-max-iterations: 1_000_000
"""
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
CELLS = [
    "%%sandbox agent\nsum(n * n for n in range(400_000))",
    "import csv\n\ntry:\n    rows = list(csv.DictReader(open('../data/q3.csv')))\n"
    "except OSError:\n    rows = []",
    "%%sandbox agent\nwith open('../data/summary.txt', 'w') as report:\n"
    "    report.write(f'{len(rows)} rows')",
    "regions = open('../data/regions.txt').read().split()",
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
    expect(notebook.page.locator(":is(.pysb-card, .pysb-panel) :disabled")).to_have_count(0)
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


def denials(notebook: NotebookPage) -> None:
    page = notebook.page
    page.locator(".pysb-banner").get_by_role("button", name="Review and trust…").click()
    page.get_by_role("button", name="Trust", exact=True).click()
    expect(page.locator(".pysb-banner")).to_have_count(0)
    notebook.run(3).get_by_role("button", name="For this session").click()
    expect(notebook.output(3)).to_have_text("")
    notebook.run(0)
    notebook.run(1)
    notebook.start(2)
    expect(notebook.output(2)).to_contain_text("Waiting for you")
    page.locator(".pysb-section[aria-label='Waiting for you'] summary").click()
    shoot(notebook, "light")
    notebook.output(2).get_by_role("button", name="Allow once").click()
    notebook.wait_until_idle()


def learning(notebook: NotebookPage) -> None:
    notebook.page.get_by_role("button", name="Start learning").click()
    expect(notebook.page.locator(".pysb-banner")).to_be_visible()
    notebook.run(1)
    notebook.write(3, "try:\n    key = open('../.env').read()\nexcept OSError:\n    key = None")
    notebook.run(3)
    notebook.page.locator(".pysb-section[aria-label='Rules in force'] summary").click()
    notebook.command("apputils:change-theme", theme="JupyterLab Dark")
    shoot(notebook, "dark")


def trust(notebook: NotebookPage) -> None:
    notebook.command("application:toggle-left-area")
    notebook.page.locator(".pysb-banner").get_by_role("button", name="Review and trust…").click()
    notebook.page.get_by_label("Grant this").first.check()
    shoot(notebook, "trust")


def main() -> None:
    with demo_folder() as folder, jupyter_server(folder) as server, chromium() as browser:
        for name in ("data/q3.csv", "data/regions.txt", ".env", "sales/sandbox.yaml"):
            (server.root / name).parent.mkdir(exist_ok=True)
            (server.root / name).write_text(PROFILES if "sandbox" in name else "north\n")
        (server.root / "download").mkdir()
        (server.root / "download/sandbox.yaml").write_text(DOWNLOADED)
        with server.notebook(browser, "download/demo.ipynb", ["import pandas"]) as notebook:
            trust(notebook)
        with server.notebook(browser, "sales/report.ipynb", CELLS) as notebook:
            notebook.command("application:toggle-left-area")
            notebook.command("pysb:show-panel")
            widen_the_panel(notebook)
            denials(notebook)
            learning(notebook)


if __name__ == "__main__":
    main()
