"""Undo as a person uses it in JupyterLab, with no profile file."""

import os
import re
from pathlib import Path

from playwright.sync_api import expect

from tests.support.desk import SESSION, button, click, held, press, section

TABLE = "month,region,sales\nJanuary,north,120\nFebruary,south,95\n"
CELLS = [
    "import pandas as pd\nsales = pd.read_csv('sales.csv')",
    "del sales['region']\nsales.to_csv('sales.csv', index=False)\n"
    "open('helpers.py', 'w').write('# <img src=x>')\nsales",
    "list(sales.columns)",
]


def photograph(notebook, name):
    """Set PYSB_SCREENSHOTS to a folder to see the page in both themes."""
    if folder := os.environ.get("PYSB_SCREENSHOTS"):
        for theme in ("Dark", "Light"):
            notebook.command("apputils:change-theme", theme=f"JupyterLab {theme}")
            expect(notebook.page.locator("body")).to_have_attribute(
                "data-jp-theme-name", f"JupyterLab {theme}"
            )
            notebook.page.wait_for_selector("#jupyterlab-splash", state="detached")
            notebook.page.screenshot(path=Path(folder, f"{name}-{theme.lower()}.png"))


def test_a_file_and_a_column_come_back(desk):
    (table := desk.folder / "sales.csv").write_text(TABLE)
    with desk.open(*CELLS) as notebook:
        notebook.run(0)
        click(held(notebook, 1), SESSION)
        line = notebook.cell(1).locator(".pysb-changes")
        click(line, "2 files changed")
        expect(line.locator("[data-change='-']").first).to_have_text("-month,region,sales")
        expect(line.locator(".pysb-file").first).to_contain_text("helpers.pya Python module")
        expect(line).to_contain_text("+# <img src=x>")
        assert "region" not in table.read_text()
        timeline = section(notebook, "Timeline")
        photograph(notebook, "changed")

        button(line, "Undo").dblclick()
        expect(line).to_contain_text("Undone")
        expect(notebook.cell(1)).to_have_class(re.compile("pysb-mod-undone"))
        expect(timeline.locator("li[data-undone='true']")).to_have_count(1)
        assert table.read_text() == TABLE and not (desk.folder / "helpers.py").exists()
        photograph(notebook, "undone")

        press(notebook, 2, "s", "y")
        expect(line).to_contain_text("2 files changed")
        assert "region" not in table.read_text()
        notebook.reload()
        notebook.page.get_by_title("Undo cell [2]: its variables and files").first.click()
        expect(line).to_contain_text("Undone")
        expect(notebook.run(2)).to_have_text(re.compile(r"\['month', 'region', 'sales'\]"))
        assert table.read_text() == TABLE


def test_going_back_several_cells_a_crash_and_a_stop_by_force(desk):
    stubborn = (
        "import signal; signal.signal(2, signal.SIG_IGN); print('deaf', flush=True)\nwhile 1: x = 9"
    )
    crash = "x = 3; open('half.txt', 'w').close(); import ctypes; ctypes.string_at(0)"
    with desk.open("x = 1", "x = 2", crash, stubborn, "x") as notebook:
        page = notebook.page
        notebook.run(0), notebook.run(1)
        click(held(notebook, 2), SESSION)
        click(notebook.cell(2), "Undo its files")
        expect(notebook.cell(2)).to_contain_text("1 file put back")
        assert not (desk.folder / "half.txt").exists()

        notebook.start(3)
        expect(notebook.output(3)).to_contain_text("deaf")
        notebook.command("notebook:interrupt-kernel")
        page.get_by_text("Force stop").click()
        click(page.locator(".jp-Dialog"), "Stop")
        expect(notebook.output(3)).to_contain_text("WorkerDied")
        expect(notebook.run(4).locator(".jp-OutputArea-output")).to_have_text("2")

        click(section(notebook, "Timeline").locator("li", has_text="x = 2"), "Undo")
        expect(page.locator(".jp-Dialog")).to_contain_text("also undoes 2 cells")
        click(page.locator(".jp-Dialog"), "Undo")
        expect(notebook.cell(1)).to_contain_text("Undone")
        expect(notebook.run(4).locator(".jp-OutputArea-output")).to_have_text("1")
