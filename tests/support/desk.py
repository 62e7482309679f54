"""Fixtures and steps for the tests of the extension. A module shares a server and a browser."""

import runpy
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from playwright.sync_api import Browser, expect

from tests.support.lab import JupyterServer, chromium, jupyter_server

SESSION = "Allow for this session"
REPOSITORY = Path(__file__).parents[2]
USER_PROFILES = """\
version: 1
profiles:
  failing: {extends: notebook, on-denial: fail}
  metered: {extends: notebook, eval-timeout: 60s, eval-max-iterations: 1000}
"""


@dataclass(frozen=True)
class Desk:
    """One test's folders: the notebook's, and `data` beside it, which no profile exposes."""

    server: JupyterServer
    browser: Browser
    name: str

    @property
    def folder(self) -> Path:
        return self.server.root / self.name / "work"

    @property
    def data(self) -> Path:
        return self.server.root / self.name / "data"

    def open(self, *cells, **options):
        return self.server.notebook(self.browser, f"{self.name}/work/n.ipynb", cells, **options)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    hook = runpy.run_path(str(REPOSITORY / "labextension/hatch_build.py"))
    stamp = Path(sys.prefix, hook["INSTALLED_AS"], hook["STAMP"])
    assert stamp.exists() and stamp.read_text() == hook["digest"](REPOSITORY, hook["SOURCES"]), (
        "The installed extension is missing or out of date: run `pip install -e .` with npm on PATH"
    )
    folder = tmp_path_factory.mktemp("lab")
    with jupyter_server(folder) as server, chromium() as browser:
        yield server, browser


@pytest.fixture
def desk(lab, tmp_path):
    desk = Desk(*lab, tmp_path.name)
    desk.folder.mkdir(parents=True)
    desk.data.mkdir()
    for name in "abc":
        (desk.data / f"{name}.txt").write_text(f"text of {name}")
    yield desk
    user_file(desk).unlink(missing_ok=True)
    settings_file(desk).unlink(missing_ok=True)


@pytest.fixture
def profiles(desk):
    user_file(desk).parent.mkdir(parents=True, exist_ok=True)
    user_file(desk).write_text(USER_PROFILES)


@pytest.fixture
def failing(desk):
    """The default profile holds no call."""
    user_file(desk).parent.mkdir(parents=True, exist_ok=True)
    user_file(desk).write_text(
        f"{USER_PROFILES}  notebook: {{extends: notebook, on-denial: fail}}\n"
    )


def user_file(desk):
    return desk.server.root.parent / "config/pysb-kernel/sandbox.yaml"


def settings_file(desk):
    return desk.server.root.parent / "settings/pysb-kernel/plugin.jupyterlab-settings"


def card(notebook, index):
    return notebook.cell(index).locator(".pysb-card")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def click(within, name):
    button(within, name).click()


def section(notebook, title):
    notebook.command("pysb:show-panel")
    return notebook.page.locator(f".pysb-section[aria-label='{title}']")


def press(notebook, index, *keys):
    expect(notebook.cell(index).locator(".pysb-badge")).to_be_visible()
    notebook.cell(index).locator(".jp-InputPrompt").click()
    for key in keys:
        notebook.page.keyboard.press(key)


def held(notebook, index):
    """Run a cell until it waits for an answer, and return its card."""
    notebook.start(index)
    waiting = notebook.cell(index).locator(".pysb-card[data-status='held']")
    expect(waiting).to_be_visible()
    return waiting


def denied(notebook, index):
    """Run a cell whose refused call fails at once, and return its card."""
    notebook.run(index)
    expect(card(notebook, index)).to_have_attribute("data-status", "open")
    return card(notebook, index)


def prompt(notebook, index):
    return notebook.cell(index).locator(".jp-InputPrompt")


def choose(within, rule):
    """Tick the choice that grants this rule. Only the ticked one shows its rules."""
    for choice in within.get_by_role("radio").all():
        choice.check()
        if within.locator(".pysb-rule").all_inner_texts() == [rule]:
            return
    raise AssertionError(f"No choice grants {rule}")
